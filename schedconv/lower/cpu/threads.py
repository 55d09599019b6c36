"""Turns threads into plain loops. Where they would wait for each other, their loop is cut in two.

What is left are phases: loops over threads with no other in them, whose points are independent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from ...ir.bounds import Predicate, equal
from ...ir.expr import Access, Buffer
from ...ir.index import Index, IndexLike, Var, index
from ...ir.stmt import (
    Alias,
    Barrier,
    Body,
    Copy,
    Declare,
    Event,
    For,
    If,
    Section,
    Stmt,
    Store,
    Team,
    ThreadFor,
    all_accesses,
    buffers_of,
    find,
    inner,
    loops,
    map_bodies,
    substitute,
    transform,
    walk,
)
from ..passes.guards import sink
from .registers import each_element, in_lanes, with_buffers


def serialize_threads(body: Body, vectorized: set[Var]) -> Body:
    """The loops that it adds to save and restore registers may join the `vectorized` ones."""

    def serialized(body: Body) -> Body:
        done: Body = ()
        for stmt in body:
            if isinstance(stmt, ThreadFor) and any(map(_is_meeting, walk(stmt.body))):
                done += serialized(_cut(stmt, vectorized))
            elif isinstance(stmt, ThreadFor):
                done += _phase(stmt.vars, stmt.body)
            elif not isinstance(stmt, Event):
                done += (map_bodies(stmt, serialized),)
        return done

    return serialized(transform(_copies_for_teams(body), _plain))


def _plain(stmt: Stmt) -> Body:
    """One core runs the phases in order, which is all that barriers and most events ask for."""
    if isinstance(stmt, Barrier) or (isinstance(stmt, Event) and stmt.kind != "wait"):
        return ()
    if isinstance(stmt, Section):
        return (replace(stmt, comment=stmt.comment.replace("shared memory", "scratch memory")),)
    return (Store(stmt.target, stmt.source) if isinstance(stmt, Copy) else stmt,)


def _is_meeting(stmt: Stmt, var: Var | None = None) -> bool:
    """Whether the threads along this loop, or any, must all have come to the statement before one goes on."""
    return isinstance(stmt, ThreadFor | Event) and not (stmt.team and var in stmt.team.vars)


def _copies_for_teams(body: Body) -> Body:
    """Teams run one after another and can use the same buffer, unless they meet while it is in use."""
    events = find(body, Event)
    if len({stmt.team for stmt in events}) < 2:
        return body
    teams = {stmt.buffer: stmt.team for stmt in events if stmt.team and stmt.team.count > 1}
    for phase in find(body, ThreadFor):
        meetings = [stmt for stmt in walk(phase.body) if _is_meeting(stmt)]
        alone = {var for var in phase.vars if not any(_is_meeting(stmt, var) for stmt in meetings)}
        teams = {buffer: team for buffer, team in teams.items() if not alone.issuperset(team.vars)}
    new = {buffer: replace(buffer, shape=(index(team.count), *buffer.shape)) for buffer, team in teams.items()}
    return with_buffers(body, new, lambda element: (teams[element.buffer].number, *element.indices))


def _cut(phase: ThreadFor, vectorized: set[Var]) -> Body:
    """Moves the loops over threads inside the statements at which they meet, the innermost loops first."""
    meetings, body, saved = [stmt for stmt in walk(phase.body) if _is_meeting(stmt)], phase.body, False
    # With one more loop that no team has, all statements end up in phases, even those of a lone thread.
    alike = groupby((*phase.vars, Var("thread", index(1))), lambda var: [_is_meeting(stmt, var) for stmt in meetings])
    groups = [tuple(group) for _, group in alike]
    while groups:
        own = groups.pop()
        team = Team(tuple(var for group in groups for var in group), 0)

        def meets(stmt: Stmt, var: Var = own[0]) -> bool:
            return _is_meeting(stmt, var)

        runs: list[ThreadFor] = []
        body = _distributed(_sunk(body, own, meets), own, team, meets, (), runs)
        if not saved:
            body, saved = _with_saves(body, runs, phase.vars, vectorized), True
        body = transform(body, lambda stmt, runs=runs: _outer_loops(stmt, runs))  # type: ignore[misc]
    return body


def _outer_loops(stmt: Stmt, runs: Sequence[ThreadFor]) -> Body:
    """The loops of teams, which hold phases of their own, are no phase."""
    is_run = isinstance(stmt, ThreadFor) and any(stmt.vars is run.vars for run in runs)
    if isinstance(stmt, ThreadFor) and is_run and any(map(_is_meeting, walk(stmt.body))):
        return loops(stmt.vars, stmt.body)
    return (stmt,)


def _sunk(body: Body, own: Sequence[Var], meets: Callable[[Stmt], bool]) -> Body:
    """With no test on these threads round a statement at which they meet."""

    def may_enclose(test: Predicate, stmt: Stmt) -> bool:
        return not meets(stmt) or test.symbols.isdisjoint(own)

    done: Body = ()
    for stmt in body:
        if isinstance(stmt, If) and not all(may_enclose(t, each) for t in stmt.tests for each in walk(stmt.body)):
            done += _sunk(sink(stmt, may_enclose), own, meets)
        else:
            done += (stmt if meets(stmt) else map_bodies(stmt, lambda body: _sunk(body, own, meets)),)
    return done


def _distributed(
    body: Body, own: tuple[Var, ...], team: Team, meets: Callable[[Stmt], bool], aliases: Body, runs: list[ThreadFor]
) -> Body:
    """With a loop over the threads round each run of statements between their meetings."""
    done: Body = ()
    for together, group in groupby(body, lambda stmt: any(map(meets, walk((stmt,))))):
        run = tuple(group)
        if together:
            for stmt in run:
                inside = lambda body, known=aliases: _distributed(body, own, team, meets, known, runs)  # noqa: E731
                done += (stmt if meets(stmt) else map_bodies(stmt, inside),)
            continue
        named = tuple(stmt for stmt in run if isinstance(stmt, Alias))
        done += tuple(stmt for stmt in named if stmt.value.symbols.isdisjoint(own))
        if len(named) < len(run):
            runs.append(ThreadFor(own, aliases + run, team=team))
            done += (runs[-1],)
        aliases += tuple(stmt for stmt in named if not stmt.value.symbols.isdisjoint(own))
    return done


def _with_saves(body: Body, runs: Sequence[ThreadFor], threads: tuple[Var, ...], vectorized: set[Var]) -> Body:
    """Registers that outlive a run wait in the scratch memory.

    A later run loads them again, unless it touches so few that it does better to use them where they are.
    """
    homes = {stmt.buffer: run for run in runs for stmt in _in_scope(run.body) if isinstance(stmt, Declare)}
    lasting = [b for b, home in homes.items() if any(b in run.buffers for run in runs if run is not home)]
    lanes, counts = in_lanes(body, vectorized), tuple(var.extent for var in threads)
    # Whichever loop has the lanes runs along the last axis.
    saves = {
        b: Buffer(f"{b.name}_saved", b.dtype, counts + b.shape if b in lanes else b.shape + counts, "shared")
        for b in lasting
    }

    def place(buffer: Buffer, at: Sequence[IndexLike]) -> Access:
        return saves[buffer][[*threads, *at] if buffer in lanes else [*at, *threads]]

    def moved(buffer: Buffer, out: bool) -> Body:
        def store(at: list[Var]) -> Store:
            saved = place(buffer, at)
            return Store(saved, buffer[at]) if out else Store(buffer[at], saved)

        return each_element(buffer, store, vectorized if buffer in lanes else None)

    def visit(stmt: Stmt) -> Stmt:
        if not (isinstance(stmt, ThreadFor) and stmt in runs):
            return map_bodies(stmt, lambda body: tuple(map(visit, body)))
        needed = [buffer for buffer in lasting if buffer in stmt.buffers and homes[buffer] is not stmt]
        stay = {b: saves[b] for b in needed if _touches(stmt.body, b) < math.prod(b.fixed_shape)}
        own = with_buffers(stmt.body, stay, lambda old: place(old.buffer, old.indices).indices)
        written = {each.target.buffer for each in find(own, Store)}
        written |= {each.buffer for each in find(own, Declare) if each.value}
        loads = tuple(each for b in needed if b not in stay for each in (Declare(b), *moved(b, False)))
        stores = tuple(each for buffer in lasting if buffer in written for each in moved(buffer, True))
        return replace(stmt, body=loads + own + stores)

    return tuple(map(visit, body)) if lasting else body


def _touches(body: Body, buffer: Buffer) -> float:
    """The most elements of the registers that a thread reads and writes. Only a plain store can do without them."""

    def count(stmt: Stmt) -> float:
        if inner(stmt):
            return _touches(inner(stmt), buffer) * (stmt.var.extent.range[1] if isinstance(stmt, For) else 1)
        return sum(each.buffer is buffer for each in all_accesses((stmt,))) if type(stmt) is Store else math.inf

    return sum(count(stmt) for stmt in body if buffer in buffers_of(stmt))


def _in_scope(body: Body) -> Body:
    """The statements, with those under a comment among them."""
    return tuple(each for stmt in body for each in (_in_scope(stmt.body) if isinstance(stmt, Section) else (stmt,)))


def _phase(threads: tuple[Var, ...], body: Body) -> Body:
    """The phase, without a loop in which only the first thread has work. Nothing, if none has."""
    work = [stmt for stmt in body if not isinstance(stmt, Alias)]
    if not any(map(buffers_of, work)):
        return tuple(stmt for stmt in work if isinstance(stmt, Section) and not inner(stmt))
    guards = [stmt for stmt in work if isinstance(stmt, If) and not stmt.otherwise]
    first: dict[Var, Index] = {
        var: index(0) for var in threads if len(guards) == len(work) and all(equal(var, 0) in g.tests for g in guards)
    }
    kept = tuple(var for var in threads if var not in first and var.extent != 1)
    return (ThreadFor(kept, substitute(body, first) if first else body),)

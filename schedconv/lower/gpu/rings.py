"""Gives shared buffers their copies: one for each team, and under `pipeline` a ring that is filled ahead.

A ring counts its steps over the pipelined loop and all the serial loops round it. Each step waits for its own
buffers, passes one barrier, and starts the fill of those that the step before it used. Where `wgmma` may still be
reading those, an innermost ring of three or more lags: it fills those of the step before that.

A bulk copy that refills what threads have loaded or stored needs a proxy fence. That also waits for its thread's other
accesses, so only the thread that asks for the copy makes one, and not before a buffer's first fill.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ...ir.bounds import Predicate, Predicates, less, unproven
from ...ir.expr import Buffer
from ...ir.index import Index, Var, flatten, index, product, unflatten
from ...ir.stmt import (
    Alias,
    Barrier,
    Body,
    BulkCopy,
    Commit,
    Event,
    For,
    If,
    InitMbarrier,
    MmaWait,
    Nested,
    Pick,
    RefillFence,
    Routine,
    Run,
    Section,
    Stmt,
    Team,
    ThreadFor,
    Wait,
    find,
    guarded,
    inner,
    own_indices,
    substitute,
    transform,
    walk,
)
from ..passes.guards import sink
from ..stages.insert import after_aliases, is_wait
from .fences import described, in_flight, plainly_used


@dataclass(frozen=True)
class _Stage:
    wait: Event
    fill: Stmt
    mbarrier: Buffer | None
    live: Predicates  # of the steps that use it
    counters: tuple[Var, ...]  # those of the ring that its fill depends on
    plain: bool  # whether threads load or store its elements themselves

    @property
    def fence(self) -> Body:
        return (
            (ThreadFor((), (RefillFence(self.mbarrier),), team=self.wait.team),) if self.mbarrier and self.plain else ()
        )

    def picks(self, step: Index, depth: int) -> Body:
        return _picks(self.wait, self.mbarrier, step, depth)

    def routine(self, depth: int, aliases: list[Alias]) -> Routine:
        own, copy = {var: replace(var) for var in self.counters}, Var("copy", index(depth))
        body = substitute((*aliases, *self.picks(index(copy), depth), self.fill), own)
        return Routine(self.wait.buffer, (*own.values(), copy), body)


def build_rings(body: Body, depths: Mapping[Buffer, int]) -> Body:
    waiting = {buffer: depth for buffer, depth in depths.items() if depth > 1}
    mbarriers = {stmt.target: stmt.mbarrier for stmt in find(body, BulkCopy)}

    def pick(stmt: Stmt) -> Body:
        if isinstance(stmt, Event) and stmt.kind == "fill" and stmt.team and stmt.buffer not in waiting:
            return *_picks(stmt, mbarriers.get(stmt.buffer), index(0), 1), stmt
        if isinstance(stmt, BulkCopy) and stmt.mbarrier.shape and stmt.target in fenced:
            return RefillFence(stmt.mbarrier), stmt
        return (stmt,)

    lone = (mbarriers.keys() & depths.keys()) - waiting.keys()  # a ring of one buffer is refilled where it stands
    fenced = lone and lone & plainly_used(body)
    body = transform(body, pick)
    while waiting:
        # Outer rings first: an inner one moves guards down round their statements.
        body = _ring(body, min((next(_paths(body, buffer)) for buffer in waiting), key=len), waiting, mbarriers)
    first = next((n for n, stmt in enumerate(body) if _ring_mbarriers((stmt,))), 0)
    return *body[:first], *_init_mbarriers(body), *body[first:]


def _ring_mbarriers(body: Body) -> list[Buffer]:
    return list({stmt.mbarrier: None for stmt in find(body, BulkCopy) if stmt.mbarrier.shape})


def _init_mbarriers(body: Body) -> Body:
    copies = {stmt.buffer: stmt.copies for stmt in find(body, Pick)}
    opening: Body = ()
    for mbarrier in _ring_mbarriers(body):
        copy = Var("copy", index(copies.get(mbarrier, 1)))
        picks = (Pick(mbarrier, index(copy), copies[mbarrier]),) if mbarrier in copies else ()
        opening += (ThreadFor((copy,), (*picks, InitMbarrier(mbarrier))),)
    return (Section("Set up the mbarriers of the rings' bulk copies.", (*opening, Barrier())),) if opening else ()


def _picks(event: Event, mbarrier: Buffer | None, step: Index, depth: int) -> Body:
    """The `Pick` of a buffer for this step, and then that of its mbarrier if it has one."""
    team = event.team
    copy, copies = (team.number * depth if team else index(0)) + step % depth, (team.count if team else 1) * depth
    return tuple(Pick(buffer, copy, copies) for buffer in (event.buffer, mbarrier) if buffer and copies > 1)


def _paths(body: Body, buffer: Buffer) -> Iterator[list[Stmt]]:
    """The statements round an event of the buffer, outermost first."""
    for stmt in body:
        if isinstance(stmt, Event) and stmt.buffer is buffer:
            yield []
        yield from ([stmt, *rest] for rest in _paths(inner(stmt), buffer))


def _ring(body: Body, path: list[Stmt], waiting: dict[Buffer, int], mbarriers: Mapping[Buffer, Buffer]) -> Body:
    """Rebuilds the loop at the end of `path`, and takes its stages out of `waiting`."""
    loop = inner(path[-1])
    events = {n: stmt for n, stmt in enumerate(loop) if isinstance(stmt, Event) and stmt.buffer in waiting}
    fills = {event.buffer: loop[n + 1] for n, event in events.items() if event.kind == "fill"}
    rest = tuple(stmt for n, stmt in enumerate(loop) if n not in events and stmt not in fills.values())
    depth = max(waiting.pop(buffer) for buffer in fills)

    # A team's ring cannot start before its threads know their team.
    teams = {var for event in events.values() if event.team for var in event.team.vars}
    inside = max(
        (n for n, stmt in enumerate(path) if isinstance(stmt, ThreadFor) and teams & set(stmt.vars)), default=0
    )
    top = next(n for n, stmt in enumerate(path) if n >= inside and isinstance(stmt, For))
    counters = [stmt.var for stmt in path[top:] if isinstance(stmt, For)]
    threads = {var for stmt in path if isinstance(stmt, ThreadFor) for var in stmt.vars}
    tests = [test for stmt in path[top:] if isinstance(stmt, If) for test in stmt.tests]

    def uniform(test: Predicate, team: Team | None) -> bool:
        return test.symbols & threads <= set(team.vars if team else ())

    def stage_of(wait: Event) -> _Stage:
        fill, live = fills[wait.buffer], tuple(test for test in tests if uniform(test, wait.team))
        used = {symbol for stmt in walk((fill,)) for value in own_indices(stmt) for symbol in value.symbols}
        own = tuple(var for var in counters if var in used)
        return _Stage(wait, fill, mbarriers.get(wait.buffer), live, own, wait.buffer in plain)

    plain = plainly_used(loop)
    stages = [stage_of(event) for event in events.values() if event.kind == "wait"]

    step = flatten([index(var) // var.step for var in counters], [var.extent // var.step for var in counters])
    start = after_aliases(rest)
    aliases = [stmt for stmt in rest[:start] if isinstance(stmt, Alias)]
    filling = partial(_fill, stages, counters, depth, aliases)
    wraps, restarts = step.range[1] >= depth, any(isinstance(stmt, For) for stmt in path[:top])
    busy = wraps and in_flight(rest) and not described(rest).isdisjoint(fills)
    lag = int(busy and depth > 2 and not find(rest, Event))
    ahead, done = depth - 1 - lag, MmaWait(lag)
    which = "the next step" if ahead == 1 else f"the step {ahead} ahead"
    waits = Section("Wait for this step's buffers.", _waits(stages, step, depth, ahead))
    fill: Body = (Section(f"Start to fill those of {which}.", filling(step + ahead, "next_", wraps)),)
    if step.range[1] < ahead:  # the first fills serve every step
        fill = (Section("Close an empty group, which the wait counts.", (Commit(),)),) * _asynchronous(stages)
    picks = (stage.picks(step, depth)[0] for stage in stages)
    new: Body = (_with_body(path[-1], (*rest[:start], waits, *fill, *picks, *rest[start:], *(done,) * busy)),)

    def may_enclose(test: Predicate, stmt: Stmt) -> bool:
        """Whether a test may stay round a statement.

        The ring must see every step, and one phase's test means nothing to the threads of another.
        """
        if isinstance(stmt, ThreadFor) and waits in walk(stmt.body):
            return uniform(test, stmt.team)
        return stmt is not waits and stmt not in fill and stmt is not done

    def enclose(n: int, new: Body) -> Body:
        old = inner(path[n]) if n >= 0 else body
        at = next(place for place, stmt in enumerate(old) if stmt is path[n + 1])
        # The first fills need not stand behind the wait for another stage.
        early = next((place for place, stmt in enumerate(old[:at]) if n + 1 == top and is_wait(stmt)), at)
        return *old[:early], *(prologue if n + 1 == top else ()), *old[early:at], *new, *old[at + 1 :]

    first = Var("step", index(ahead))
    comment = f"Start to fill the first of {depth} buffers." if ahead == 1 else f"Start to fill {ahead} buffers."
    routines = (stage.routine(depth, aliases) for stage in stages)
    fences = (fence for stage in stages if restarts for fence in stage.fence)
    opening = Section(comment, (*fences, For(first, filling(index(first), "early_", False))))
    prologue = *routines, *_events("fill", stages), opening

    for n in reversed(range(len(path))):
        if n < len(path) - 1:
            new = (_with_body(path[n], enclose(n, new)),)
        if n > top and isinstance(guard := new[0], If):
            new = sink(guard, may_enclose)
        if n == top:
            new += _events("release", stages)
    return enclose(-1, new)


def _with_body(stmt: Stmt, body: Body) -> Stmt:
    assert isinstance(stmt, Nested)
    return replace(stmt, body=body)


def _events(kind: Literal["fill", "wait", "release"], stages: list[_Stage]) -> Body:
    return tuple(replace(stage.wait, kind=kind, waits=()) for stage in stages)


def _waits(stages: list[_Stage], step: Index, depth: int, ahead: int) -> Body:
    """One wait serves the asynchronous copies of all the stages."""
    body: Body = ()
    for stage in stages:
        if bulk := tuple(stmt for stmt in stage.wait.waits if stmt != Wait()):
            body += stage.picks(step, depth)[1:] + guarded(stage.live, bulk)
    return body + (Wait(pending=ahead - 1),) * _asynchronous(stages) + _events("wait", stages)


def _asynchronous(stages: list[_Stage]) -> bool:
    return any(Wait() in stage.wait.waits for stage in stages)


def _fill(
    stages: list[_Stage], counters: list[Var], depth: int, aliases: list[Alias], step: Index, prefix: str, again: bool
) -> Body:
    trips = [var.extent // var.step for var in counters]
    later = {var: value * var.step for var, value in zip(counters, unflatten(step, trips))}
    body: Body = tuple(Alias(prefix + var.name, value) for var, value in later.items())
    body += tuple(Alias(prefix + alias.name, alias.value.substitute(later)) for alias in aliases)
    for stage in stages:
        run = Run(stage.wait.buffer, (*(later[var] for var in stage.counters), step % depth), stage.wait.team)
        body += guarded(tuple(test.substitute(later) for test in stage.live), (*stage.fence * again, run))
    return guarded(unproven([less(step, product(trips))]), body) + (Commit(),) * _asynchronous(stages)

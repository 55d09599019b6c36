"""Moves a block of registers that would reach past the end of its row back, until it ends with the row.

It then makes some of its neighbour's outputs again, which costs less than a tail that goes lane by lane.
"""

from collections.abc import Iterator, Set
from dataclasses import replace

from ...ir import expr as ir
from ...ir.expr import Access, Expr
from ...ir.index import Fold, Index, Var, fold, index
from ...ir.regions import solved
from ...ir.stmt import (
    Alias,
    Body,
    For,
    If,
    Stmt,
    Store,
    ThreadFor,
    all_accesses,
    find,
    guarded,
    inner,
    map_exprs,
    map_indices,
    own_exprs,
    transform,
)


def shift_tails(body: Body, vectorized: Set[Var]) -> Body:
    return transform(body, lambda stmt: (_shifted(stmt, vectorized) if isinstance(stmt, ThreadFor) else stmt,))


def _shifted(phase: ThreadFor, vectorized: Set[Var]) -> ThreadFor:
    *names, last = phase.body
    lone = isinstance(last, If) and not last.otherwise and all(isinstance(stmt, Alias) for stmt in names)
    guard = last if isinstance(last, If) and lone else If((), phase.body)
    counters = {loop.var for loop in find(guard.body, For)}
    lanes = {var for var in counters & vectorized if not var.reduces}
    if len(parts := {var.extent for var in lanes}) != 1 or not _is_repeatable(guard.body):
        return phase
    (part,), (ends, *others) = parts, [*_ends(guard.body, lanes, ())] or [()]
    for live in (end for end in ends if end.symbols.isdisjoint(counters) and all(end in each for each in others)):
        for thread in (var for var in phase.vars if var.extent != 1 and live.terms.get(var) == -part.const):
            shift = fold("nearest", part - live, part * thread + 1)
            # A guard that lets this thread in must do so for those before it, whose outputs it takes on.
            lets_in = all(solved(t, thread, upper=True) is not None for t in guard.tests if thread in t.symbols)
            if lets_in and (moved := _moved(guard.body, thread, lanes, shift)):
                body = guarded(guard.tests, (Alias("shift", shift), *moved), optional=guard.optional)
                return replace(phase, body=(*names, *body) if lone else body)
    return phase


def _ends(body: Body, lanes: Set[Var], known: tuple[Index, ...]) -> Iterator[tuple[Index, ...]]:
    """For each store to memory, the bounds from which on no lane makes it."""
    for stmt in body:
        if isinstance(stmt, If):
            own = (solved(test, var, upper=True) for test in stmt.tests for var in lanes if var in test.symbols)
            yield from _ends(stmt.body, lanes, (*known, *(end for end in own if end is not None)))
            yield from _ends(stmt.otherwise, lanes, known)
        elif isinstance(stmt, Store) and stmt.target.buffer.space != "registers":
            yield known
        else:
            yield from _ends(inner(stmt), lanes, known)


def _is_repeatable(work: Body) -> bool:
    """Whether it reads nothing that it writes, but registers."""
    written = {stmt.target for stmt in find(work, Store) if stmt.target.buffer.space != "registers"}
    values = (stmt.value for stmt in find(work, Store))
    read = {node.buffer for value in values for node in ir.nodes(value) if isinstance(node, Access)}
    read |= {element.buffer for element in all_accesses(work) if element not in written}
    return read.isdisjoint(element.buffer for element in written)


def _moved(work: Body, thread: Var, lanes: Set[Var], shift: Index) -> Body | None:
    """The work for earlier points. None unless it knows the thread and the lane only by their place in the row."""
    sound, back = True, {var: index(var) - shift for var in lanes}
    traded = {thread: index(thread) - 1} | {var: var.extent + var for var in lanes}

    def position(value: Index) -> Index:
        nonlocal sound
        plain = all(isinstance(a, Var | Fold) or index(a).symbols.isdisjoint(lanes) for a in value.atoms())
        sound = sound and plain and value.substitute(traded) == value
        return value.substitute(back)

    def node(each: Expr) -> Expr:
        nonlocal sound
        if isinstance(each, Access) and each.buffer.space == "registers":
            sound = sound and all(at.atom in lanes or at.symbols.isdisjoint(traded) for at in each.indices)
            return each
        return ir.map_own_indices(each, position)

    def statement(stmt: Stmt) -> Body:
        if isinstance(stmt, Alias):
            return (replace(stmt, value=stmt.value.substitute(back)),)
        return (
            map_exprs(stmt, lambda root: ir.rewrite(root, node)) if own_exprs(stmt) else map_indices(stmt, position),
        )

    moved = transform(work, statement)
    return moved if sound else None

"""Blocks of vector registers: the order of their axes, copies of them, and the loops that are unrolled over them."""

import math
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from itertools import product

from ...ir import expr as ir
from ...ir.borders import unborder
from ...ir.bounds import Predicate, Predicates
from ...ir.expr import Access, Branch, Buffer, Expr, Op
from ...ir.hardware import Arch
from ...ir.index import Fold, Index, Var, index
from ...ir.ops import MATHEMATICS, is_float
from ...ir.regions import solved
from ...ir.stmt import (
    FULLY,
    Body,
    Declare,
    For,
    If,
    Rarely,
    Scatter,
    Select,
    Stmt,
    Store,
    all_accesses,
    find,
    guarded,
    inner,
    loops,
    map_accesses,
    map_bodies,
    own_exprs,
    transform,
)
from ...ir.text import axis_names
from ..passes.guards import in_bounds

_MOST_ELEMENTS = 1024  # of an array on the stack
_MOST_UNROLLED = 1024  # statements of one nest. A C compiler takes about a second over so many.
_MOST_REGISTERS = 64  # of a block, past which it is as good as memory
_STORE_LENGTH = 16  # since the compiler weighs each store to memory against all the others
_LONG, _LONG_LENGTH = (*MATHEMATICS, "floor_divide", "remainder"), 24


def lanes_last(body: Body, vectorized: Set[Var]) -> Body:
    """Moves the axis that a vectorized loop runs along to the end of each block of registers."""
    axes = {
        element.buffer: d
        for element in all_accesses(body)
        if element.buffer.space == "registers"
        for d, position in enumerate(element.indices[:-1])
        if position.atom in vectorized
    }

    def moved(values: tuple[Index, ...], d: int) -> tuple[Index, ...]:
        return *values[:d], *values[d + 1 :], values[d]

    new = {buffer: replace(buffer, shape=moved(buffer.shape, d)) for buffer, d in axes.items()}
    return with_buffers(body, new, lambda element: moved(element.indices, axes[element.buffer]))


def with_buffers(
    body: Body, new: dict[Buffer, Buffer], indices: Callable[[Access], tuple[Index, ...]] = lambda old: old.indices
) -> Body:
    """The statements with `new` buffers in the place of some, declared and indexed to suit."""

    def element(old: Access) -> Access:
        return replace(old, buffer=new[old.buffer], indices=indices(old)) if old.buffer in new else old

    def declared(stmt: Stmt) -> Body:
        return (replace(stmt, buffer=new.get(stmt.buffer, stmt.buffer)) if isinstance(stmt, Declare) else stmt,)

    return transform(map_accesses(body, element), declared) if new else body


def in_lanes(body: Body, vectorized: Set[Var]) -> set[Buffer]:
    """The buffers along whose last axis a vectorized loop runs."""
    return {each.buffer for each in all_accesses(body) if each.indices and each.indices[-1].atom in vectorized}


def each_element(buffer: Buffer, store: Callable[[list[Var]], Store], vectorized: set[Var] | None) -> Body:
    """An unrolled nest over a block of registers. Its last loop joins the `vectorized` ones, if they are given."""
    counters = [Var(name, extent) for name, extent in zip(axis_names(len(buffer.shape)), buffer.shape)]
    if vectorized is not None:
        vectorized.update(counters[-1:])
    return loops((var for var in counters if var.extent != 1), (store(counters),), FULLY)


def unroll_within_reason(body: Body, vectorized: set[Var], arch: Arch) -> Body:
    """Unrolls the loops that index registers or are asked to, from the innermost out, while the code stays short.

    A block that no loop could be unrolled over goes to the scratch memory.
    """

    body = _large_in_scratch(body, vectorized)
    lanes = in_lanes(body, vectorized)
    on_stack = {stmt.source.buffer for stmt in find(body, Select) if stmt.network.inputs > 2 * _MOST_REGISTERS}

    def fits(buffer: Buffer) -> bool:
        most = _MOST_REGISTERS * (arch.simd_bytes // 4 if buffer in lanes else 1)
        return buffer.space == "registers" and math.prod(buffer.fixed_shape) <= most

    def visit(stmt: Stmt) -> tuple[Stmt, int]:
        """The statement, and how many it unrolls to."""
        if isinstance(stmt, Rarely) or not inner(stmt):
            in_memory = isinstance(stmt, Store) and not fits(stmt.target.buffer)
            return stmt, _length(stmt) + _STORE_LENGTH * in_memory
        sizes: list[int] = []

        def within(body: Body) -> Body:
            done = [visit(each) for each in body]
            sizes.extend(size for _, size in done)
            return tuple(each for each, _ in done)

        stmt, size = map_bodies(stmt, within), sum(sizes)
        if not isinstance(stmt, For):
            return stmt, size
        registers = (e for e in all_accesses(stmt.body) if e.buffer.space == "registers" and e.buffer not in on_stack)
        indexes = any(stmt.var in position.symbols for element in registers for position in element.indices)
        unroll = FULLY if indexes and stmt.var.extent.fixed else stmt.unroll
        steps = stmt.var.extent.ceil_div(arch.simd_bytes // 4 if stmt.var in vectorized else stmt.stride).range[1]
        copies = 1 if unroll is None else int(min(steps, unroll or math.inf))
        if size * copies > _MOST_UNROLLED:
            return replace(stmt, unroll=None), size
        return replace(stmt, unroll=unroll), size * copies

    return tuple(visit(stmt)[0] for stmt in body)


def _length(stmt: Stmt) -> int:
    """Its code, in multiply-adds."""
    if isinstance(stmt, Select):
        return len(stmt.network.steps)
    operations = (node for root in own_exprs(stmt) for node in ir.nodes(root) if isinstance(node, Op))
    return max(sum(_LONG_LENGTH if _is_long(node) else 1 for node in operations) // 2, 1)


def _is_long(node: Op) -> bool:
    return node.name in _LONG or any(is_float(n.dtype) and n.dtype.itemsize == 2 for n in (node, *node.operands))


def _large_in_scratch(body: Body, vectorized: set[Var]) -> Body:
    declared = {stmt.buffer for stmt in find(body, Declare)} - {stmt.source.buffer for stmt in find(body, Select)}
    new = {each: replace(each, space="shared") for each in declared if math.prod(each.fixed_shape) > _MOST_ELEMENTS}
    lanes = in_lanes(body, vectorized) if new else set()

    def visit(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Declare) and (buffer := stmt.buffer) in new):
            return (stmt,)
        if (value := stmt.value) is None:
            return ()
        along = vectorized if buffer in lanes else None
        return each_element(buffer, lambda at: Store(buffer[list(map(index, at))], value), along)

    return with_buffers(transform(body, visit), new) if new else body


def repeat_last_output(body: Body, vectorized: Set[Var], facts: Predicates = ()) -> Body:
    """Lets the dead rows of a block of registers read what its last live one does, so that its sum needs no test."""
    done: Body = ()
    for stmt in body:
        known = facts + stmt.tests if isinstance(stmt, If) and not stmt.otherwise else facts
        if isinstance(stmt, If) and stmt.optional:
            stmt = replace(stmt, body=map_accesses(stmt.body, partial(_without_idle_border, facts=known)))
        if isinstance(stmt, If) and stmt.optional and not in_bounds(stmt.body, facts):
            done += _clamped(stmt, vectorized, facts)
        else:
            done += (map_bodies(stmt, partial(repeat_last_output, vectorized=vectorized, facts=known)),)
    return done


def _without_idle_border(read: Access, facts: Predicates) -> Access:
    """A border that only dead outputs cross would put tests in the sum."""
    plain, tests = unborder(read, facts)
    return plain if not tests and plain.indices == read.indices else read


def _clamped(guard: If, vectorized: Set[Var], facts: Predicates) -> Body:
    updates = [stmt for stmt in guard.body if isinstance(stmt, Store) and stmt.target.buffer.space == "registers"]
    rows = {at.atom for stmt in updates for at in stmt.target.indices if isinstance(at.atom, Var)} - vectorized
    sums = {stmt.target.buffer for stmt in updates}
    windows = any(each.buffer.space == "registers" and each.buffer not in sums for each in all_accesses(guard.body))
    if len(updates) < len(guard.body) or windows or find(guard.body, Scatter):
        return (guard,)
    last: dict[Var, Index] = {}
    first: dict[Predicate, Predicate] = {}  # each test that is done away with, and the same for the first row
    for test, row in product(guard.tests, rows):
        if (live := solved(test, row, upper=True)) is not None and live.symbols.isdisjoint({*rows, *vectorized}):
            last[row] = index(Fold("nearest", last.get(row, index(row)), live))
            first[test] = test.substitute({row: 0})
    others = () if in_bounds(guard.body, (*facts, *first)) else tuple(t for t in guard.tests if t not in first)

    def moved(node: Expr) -> Expr:
        own = isinstance(node, Access) and node.buffer in sums
        return node if own or ir.children(node) else ir.substitute(node, last)

    branches = any(isinstance(node, Branch) for stmt in updates for node in ir.nodes(stmt.value))
    if not last or branches or any(not test.symbols.isdisjoint(last) for test in others):
        return (guard,)
    return guarded((*first.values(), *others), tuple(Store(s.target, ir.rewrite(s.value, moved)) for s in updates))

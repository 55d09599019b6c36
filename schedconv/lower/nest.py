"""Builds a Func's statements from its loops: set-up, update and store, each a nest of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..algorithm.pipeline import replace_reads
from ..ir import expr as ir
from ..ir import ops
from ..ir.bounds import Tests, unproven
from ..ir.expr import Access, Buffer, Const, Op
from ..ir.index import Index, Var, index
from ..ir.stmt import FULLY, Alias, Body, Deal, Declare, For, Section, Store, guarded
from ..ir.stmt import loops as plain_loops
from ..ir.text import show_shape
from .loops import Loop, Loops
from .variant import Variant
from .vectorize import vector_store


@dataclass(frozen=True)
class Points:
    """Which values of the Func the cells of the target hold, in terms of the nest's loops."""

    coordinates: tuple[Index, ...]
    exists: Tests = ()  # no one uses a cell that fails these
    inside: Tests = ()  # a cell that fails these holds `fill`
    fill: Const | None = None
    computed: Tests = ()  # a cell that fails these is left to other statements


def build_nest(loops: Loops, target: Buffer, points: Points, variant: Variant) -> tuple[Body, dict[Var, str]]:
    """The statements, and the schedule's name for each of their loops."""
    definition, serial = loops.definition, loops.serial
    values = loops.values | dict(zip(definition.axes, points.coordinates))
    first = next((n for n, loop in enumerate(serial) if loop.reduces or loop.vectorized), len(serial))
    outer, inner = serial[:first], serial[first:]
    # Output loops inside the reduction make a thread hold one accumulator for each of their points.
    tile = [loop for loop in inner if not loop.reduces]
    tile_vars = {loop.var for loop in tile}
    live = unproven([*loops.tests[False], *points.computed])
    tile_tests = tuple(test for test in live if test.symbols & tile_vars)

    cells = _accumulators(loops, tile)
    body: Body = ()
    updates: Body = ()
    for reduction, cell in zip(definition.reductions, cells.values()):
        body += _set_up(cell, ops.identity(reduction.op, reduction.dtype), tile)
        term = ir.substitute(ir.fresh_reductions(reduction.term), values)
        updates += (Store(cell, Op(reduction.op, (cell, term), reduction.dtype)),)
    if updates:
        updates = guarded(tile_tests + points.exists + points.inside, updates, optional=True)
        body += _nest(inner, unproven(loops.tests[True]), lambda tests: guarded(tests, updates))

    if updates and tile:
        body += (Section(f"Store the thread's {show_shape(loop.extent for loop in tile)} results.", ()),)
    result = replace_reads(ir.substitute(ir.fresh_reductions(definition.result), values), dict(cells))
    result = ir.branch(points.inside, result, points.fill) if points.fill else result
    cell = target[[loops.values[axis] for axis in definition.axes]]
    names = {loop.var: loop.name for loop in serial}
    if vector := next((loop for loop in tile if loop.vectorized), None):
        lane_tests = tuple(test for test in tile_tests if vector.var in test.symbols)
        store = vector_store(vector, cell, result, lane_tests, points.exists, variant)
        names[store.var] = vector.name
        rest = [loop for loop in tile if loop is not vector]
        others = tuple(test for test in tile_tests if test not in lane_tests)
        body += _nest(rest, others, lambda tests: guarded(tests, (store,)))
    else:
        stores = guarded(points.exists, (Store(cell, result),), optional=True)
        body += _nest(tile, tile_tests, lambda tests: guarded(tests, stores))

    outer_tests = tuple(test for test in live if test not in tile_tests)
    aliases = _aliases(loops, points, {loop.var for loop in serial})
    whole = aliases + _nest(outer, outer_tests, lambda tests: guarded(tests, body))
    if target.space != "registers":
        whole = (Deal(tuple(loop.var for loop in loops.thread_loops), whole, one_each=not loops.dealt),)
    return whole, names


def _nest(loops: Sequence[Loop], tests: Tests, innermost: Callable[[Tests], Body]) -> Body:
    """The loops, with each test as far out as it can stand."""
    if not loops:
        return innermost(tests)
    waiting = tuple(test for test in tests if any(loop.var in test.symbols for loop in loops))
    loop = For(loops[0].var, _nest(loops[1:], waiting, innermost), loops[0].unroll)
    return guarded(tuple(test for test in tests if test not in waiting), (loop,))


def _accumulators(loops: Loops, tile: list[Loop]) -> dict[Buffer, Access]:
    for loop in tile:
        if not loop.extent.fixed:
            raise loops.last("reorder", "fuse", "slide").error(
                f"{loop.name} is inside the reduction, so a thread needs a register for each of its values, but "
                "its extent is known only at the call; split it, and move only the inner part inside"
            )
    shape = tuple(loop.extent for loop in tile)
    return {
        total: Buffer(total.name, total.dtype, shape, "registers")[[loop.var for loop in tile]]
        for total in loops.definition.totals
    }


def _set_up(cell: Access, identity: Const, tile: list[Loop]) -> Body:
    if not tile or not any(identity.bits):
        return (Declare(cell.buffer, identity),)
    return Declare(cell.buffer), *plain_loops((loop.var for loop in tile), (Store(cell, identity),), FULLY)


def _aliases(loops: Loops, points: Points, serial: set[Var]) -> Body:
    """Names the coordinates of the thread's first output."""
    aliases: Body = ()
    for axis, value in zip(loops.definition.axes, points.coordinates):
        first = value.rebuild(lambda atom: 0 if index(atom).symbols & serial else atom)
        aliases += (Alias(f"{loops.func if first == value else 'first'}_{axis.name}", first),)
    return aliases

"""Builds a Func's statements from its loops: set-up, update and store, each a nest of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

from ...ir import expr as ir
from ...ir.bounds import Predicates, unproven
from ...ir.expr import Access, Buffer, Const, Expr
from ...ir.index import Index, Var, index
from ...ir.regions import all_values, somewhere
from ...ir.stmt import FULLY, Alias, Body, For, MmaWait, Section, Store, Team, ThreadFor, Transpose, guarded
from ...ir.text import show_shape
from ...lang.algorithm.pipeline import replace_reads
from ..sums import in_type, narrowed
from ..variant import Variant
from .accumulators import accumulator_types, accumulators
from .combine import combine
from .loops import Loop, Loops
from .mma import Form, product_of, term_at
from .vectorize import vector_lanes, vector_store

_WORTH_TRANSPOSING = 4  # elements in a store
_LONGEST_STEM = 10  # letters of a Func's name that its coordinates repeat


@dataclass(frozen=True)
class Points:
    """Which values of the Func the elements of the target hold, in terms of the nest's loops."""

    coordinates: tuple[Index, ...]
    exists: Predicates = ()  # no one uses an element that fails these
    inside: Predicates = ()  # an element that fails these holds `fill`
    fill: Const | None = None
    computed: Predicates = ()  # an element that fails these is left to other statements
    corner: tuple[int, ...] = ()  # where in the target the first element lies, if not at its start
    wanted: Predicates = ()  # nothing reads an element that fails these, nor repeats it past an edge


@dataclass(frozen=True)
class Outlet:
    """Where results go in place of the target, and what then passes them on."""

    element: Access
    outside: int  # how many of the loops over a thread's results stand outside `around`
    around: Callable[[Body], Body]
    last: Body  # ends the nest


@dataclass
class Nest:
    """A Func's statements, and what stages need to know of them."""

    loops: Loops
    body: Body = ()
    serial: dict[Var, Loop] = field(default_factory=dict)  # the schedule's loop that each counter stands for
    lanes: list[tuple[Var, Var, Var]] = field(default_factory=list)  # a vectorized loop, as stores count it: in two


def build_nest(
    loops: Loops,
    target: Buffer,
    points: Points,
    team: Team | None,
    variant: Variant,
    unstaged: Callable[[Expr], Expr],
    outlet: Outlet | None = None,
) -> Nest:
    """Builds the statements that compute a Func into `target`.

    `unstaged` gives a value in a form that needs no stage.
    """
    definition, serial = loops.definition, loops.serial
    nest = Nest(loops, serial={loop.var: loop for loop in serial})
    values = loops.values | dict(zip(definition.axes, points.coordinates))
    outer, tile = loops.around_results
    inner = serial[len(outer) :]
    place = [loops.values[axis] + start for axis, start in zip(definition.axes, chain(points.corner, repeat(0)))]
    into, place = (outlet.element.buffer, list(outlet.element.indices)) if outlet else (target, place)
    vector, dtypes = None, accumulator_types(loops, variant)
    if loops.form:
        targets = [buffer[place] for buffer in (into, *definition.outputs[1:])]
        loops.form, vector = _widest_store(loops.form, targets, may_turn=dtypes[0].itemsize == 4)
    form = loops.form
    held = form.held if form else {}
    tile += [Loop(var, unroll=FULLY) for var in form.own] if form else []
    tile_vars = {*(loop.var for loop in tile), *held}
    live = unproven([*loops.tests[False], *points.computed])
    # Rows with no test round their arithmetic can share what they have in common.
    rows = {loop.var for loop in outer if loop.unroll == FULLY and tile and not definition.reductions}
    tile_tests = tuple(test for test in live if test.symbols & (tile_vars | rows))

    if loops.arch.simd_bytes:  # a core gains by skipping dead outputs, where a warp would only wait for the others
        ends = all_values(var for var in tile_vars | rows if var.extent.fixed)  # any other is refused below
        live += unproven(filter(None, (somewhere(test, ends) for test in tile_tests + points.wanted)))

    sums, wanted = accumulators(loops, tile, dtypes), tile_tests + points.exists + points.inside
    body = tuple(stmt for each in sums for stmt in each.set_up())
    carries: dict[Var, Body] = {}
    for each in sums:
        carries |= {var: carries.get(var, ()) + carry for var, carry in each.carry_within(inner, loops).items()}
    if form:
        body += _multiply(form, loops, sums[0].partial, values, inner, wanted, carries)
    elif sums:
        steps = tuple(each.update(term_at(ir.unguarded(each.reduction.term), values)) for each in sums)
        updates = guarded(wanted, steps, optional=True)
        body += _nest(inner, unproven(loops.tests[True]), lambda tests: guarded(tests, updates), heads=carries)
    body += tuple(stmt for each in sums for stmt in each.last_carry())

    stores, short = [], any(each.accumulator.dtype.itemsize < each.reduction.dtype.itemsize for each in sums)
    elements = {
        accumulator: in_type(each.accumulator, accumulator.dtype)
        for accumulator, each in zip(definition.accumulators, sums)
    }
    for buffer, result in ((into, definition.result), *definition.siblings):
        result = replace_reads(ir.substitute(ir.fresh_reductions(result), values), elements)
        result = narrowed(result) if short else result
        result = ir.branch(points.inside, result, points.fill) if points.fill else result
        element = buffer[[position.substitute(held) for position in place]]
        stores.append(Store(element, ir.substitute(result, held) if held else result))
    stored, exists = (tuple(test.substitute(held) for test in tests) for tests in (tile_tests, points.exists))
    if form and not any(loop.vectorized for loop in tile):
        tile = [replace(loop, vectorized=form.directive) if loop.var is vector else loop for loop in tile]
    finish = _store(nest, stores, tile[outlet.outside if outlet else 0 :], stored, exists, variant)
    if outlet:
        finish = _nest(tile[: outlet.outside], (), lambda _: outlet.around(finish))
    if sums and tile:
        finish = (Section(f"Store the thread's {show_shape(loop.extent for loop in tile)} results.", ()), *finish)
    outputs = {axis: values[axis].substitute(held) for axis in definition.axes}
    wanted = unproven(test.substitute(held) for test in wanted)
    mending = tuple(stmt for each in sums for stmt in each.mend_nans(outputs, wanted, unstaged))
    body += combine(loops, [each.accumulator.buffer for each in sums], team, mending + finish)

    # Under `persist`, a thread's first output is known only inside the loops over tiles.
    turns = max((n + 1 for n, loop in enumerate(outer) if loops.picks_tile(loop.var)), default=0)
    aliases = _aliases(loops, points, {*(loop.var for loop in serial[turns:]), *held})
    nest.body = _nest(
        outer[:turns],
        tuple(test for test in live if test not in tile_tests),
        lambda waiting: aliases + _nest(outer[turns:], waiting, lambda tests: guarded(tests, body)),
        later=outer[turns:],
    )
    nest.body += outlet.last if outlet else ()
    if target.space != "registers":
        nest.body = (
            ThreadFor(tuple(loop.var for loop in loops.thread_loops), nest.body, not loops.distributed, team=team),
        )
    return nest


def _multiply(
    form: Form,
    loops: Loops,
    element: Access,
    values: dict[Var, Index],
    inner: Sequence[Loop],
    outputs: Predicates,
    carries: Mapping[Var, Body],
) -> Body:
    """The update, in which an instruction stands for the loops that it took."""
    steps = unproven(loops.tests[True])
    accumulator = element.buffer[[*element.indices[:-2], 0, 0]]
    product = product_of(form, accumulator, values, steps, outputs)
    guards = tuple(test for test in steps + outputs if test.symbols.isdisjoint((*form.rows, form.term)))
    body = _nest(inner, guards, lambda tests: guarded(tests, (product,)), heads=carries)
    return (
        body
        + (MmaWait(0, element.buffer),) * form.instruction.asynchronous
        + (Transpose(element.buffer),) * form.turned
    )


def _widest_store(form: Form, elements: Sequence[Access], may_turn: bool) -> tuple[Form, Var | None]:
    """The loop over a thread's own rows or columns, if those are neighbours in the output, or can be made so."""
    for choice, least in ((form, 2), (form.transposed(), _WORTH_TRANSPOSING))[: 1 + may_turn]:
        held = [
            element.buffer[[position.substitute(choice.held) for position in element.indices]] for element in elements
        ]
        for var in choice.own:
            if all(vector_lanes(Loop(var), element) >= least for element in held):
                return choice, var
    return form, None


def _store(
    nest: Nest, stores: list[Store], tile: list[Loop], live: Predicates, exists: Predicates, variant: Variant
) -> Body:
    body: Body = guarded(exists, tuple(stores), optional=True)
    vector = next((loop for loop in tile if loop.vectorized), None)
    if vector and nest.loops.arch.simd_bytes:  # it stays a loop, whose lanes a later pass makes
        tile = [*(loop for loop in tile if loop is not vector), vector]
    elif vector:
        others = {loop.var for loop in tile if loop is not vector}
        lane_tests = tuple(test for test in live if vector.var in test.symbols or test.symbols.isdisjoint(others))
        body = ()
        for store in stores:
            loop, lane = vector_store(vector, store.target, store.value, lane_tests, exists, variant)
            nest.serial[loop.var] = vector
            nest.lanes.append((vector.var, loop.var, lane))
            body += (loop,)
        tile, live = [loop for loop in tile if loop is not vector], tuple(t for t in live if t not in lane_tests)
    return _nest(tile, live, lambda tests: guarded(tests, body))


def _nest(
    loops: Sequence[Loop],
    tests: Predicates,
    innermost: Callable[[Predicates], Body],
    later: Sequence[Loop] = (),
    heads: Mapping[Var, Body] | None = None,
) -> Body:
    """The loops, each starting with its `heads`, and each test as far out as it can stand.

    `innermost` adds the `later` ones.
    """
    if not loops:
        return innermost(tests)
    waiting = tuple(test for test in tests if any(loop.var in test.symbols for loop in (*loops, *later)))
    head = heads.get(loops[0].var, ()) if heads else ()
    loop = For(loops[0].var, head + _nest(loops[1:], waiting, innermost, later, heads), loops[0].unroll)
    return guarded(tuple(test for test in tests if test not in waiting), (loop,))


def _aliases(loops: Loops, points: Points, serial: set[Var]) -> Body:
    """Names the tile, and the coordinates of the thread's first output."""
    named = [("tile", loops.tile_number), *((var.name, value) for var, value in loops.tiles.items())]
    aliases: Body = tuple(Alias(name, value) for name, value in named if not value.symbols & serial)
    stem = loops.func if len(loops.func) <= _LONGEST_STEM else "out"
    for axis, value in zip(loops.definition.axes, points.coordinates):
        first = value.rebuild(lambda atom: 0 if index(atom).symbols & serial else atom)
        aliases += (Alias(f"{stem if first == value else 'first'}_{axis.name}", first),)
    return aliases

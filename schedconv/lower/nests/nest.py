"""Builds a Func's statements from its loops: set-up, update and store, each a nest of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat

from ...ir import expr as ir
from ...ir.bounds import Predicates, unproven
from ...ir.expr import Access, Buffer, Const, Expr
from ...ir.forms import SHORT_NAME
from ...ir.index import Index, Var, index
from ...ir.regions import all_values, somewhere
from ...ir.stmt import FULLY, Alias, Body, Section, Stmt, Store, Team, ThreadFor, find, guarded
from ...ir.text import show_shape
from ..variant import Variant
from .accumulators import accumulator_types
from .bins import check_scatter
from .looping import loop_nest
from .loops import Loop, Loops
from .mma import Form
from .reductions import make_reductions
from .states import States
from .vectorize import vector_lanes, vector_store

_WORTH_TRANSPOSING = 4  # elements in a store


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
    place = [loops.values[axis] + start for axis, start in zip(definition.axes, chain(points.corner, repeat(0)))]
    into, place = (outlet.element.buffer, list(outlet.element.indices)) if outlet else (target, place)
    vector, dtypes = None, accumulator_types(loops, variant)
    if loops.scatter:
        check_scatter(loops, variant)
    if loops.form:
        targets = [buffer[place] for buffer in (into, *definition.outputs[1:])]
        loops.form, vector = _widest_store(loops.form, targets, may_turn=dtypes[0].itemsize == 4)
    form = loops.form
    tile += [Loop(var, unroll=FULLY) for var in form.own] if form else loops.scattered
    tile_vars = {*(loop.var for loop in tile), *(form.held if form else ())}
    live = unproven([*loops.tests[False], *points.computed])
    # Rows with no test round their arithmetic can share what they have in common.
    plain = tile and not (definition.reductions or definition.recurrence)
    rows = {loop.var for loop in outer if loop.unroll == FULLY and plain}
    tile_tests = tuple(test for test in live if test.symbols & (tile_vars | rows))

    if loops.arch.simd_bytes:  # a core gains by skipping dead outputs, where a warp would only wait for the others
        ends = all_values(var for var in tile_vars | rows if var.extent.fixed)  # any other is refused below
        live += unproven(filter(None, (somewhere(test, ends) for test in tile_tests + points.wanted)))

    wanted = tile_tests + points.exists + points.inside
    reduced = make_reductions(loops, tile, values, wanted, dtypes, team, variant, unstaged)
    held, states = reduced.held, States(loops, variant) if definition.recurrence else None
    stores = []
    for buffer, result in ((into, definition.result), *definition.siblings):
        result = reduced.read(ir.substitute(ir.fresh_reductions(result), values))
        result = states.read(result) if states else result
        result = ir.branch(points.inside, result, points.fill) if points.fill else result
        element = buffer[[position.substitute(held) for position in place]]
        stores.append(Store(element, ir.substitute(result, held) if held else result))
    stored, exists = (tuple(test.substitute(held) for test in tests) for tests in (tile_tests, points.exists))
    body, tile, last = reduced.body, list(reduced.tile), tuple[Stmt, ...](stores)
    if states:
        body, last = states.steps(tile, stored, values, stores)
    if form and not any(loop.vectorized for loop in tile):
        tile = [replace(loop, vectorized=form.directive) if loop.var is vector else loop for loop in tile]
    finish = _store(nest, last, tile[outlet.outside if outlet else 0 :], reduced.exists + stored, exists, variant)
    if outlet:
        finish = loop_nest(tile[: outlet.outside], (), lambda _: outlet.around(finish))
    if definition.reductions and tile and loops.bins != "shared":
        finish = (Section(f"Store the thread's {show_shape(loop.extent for loop in tile)} results.", ()), *finish)
    body += reduced.around(finish)

    starts: dict[Var | None, Body] = {states.first: states.set_up(values)} if states and states.first else {}
    if not starts.keys() <= {loop.var for loop in outer}:
        body = starts.popitem()[1] + body
    # Under `persist`, a thread's first output is known only inside the loops over tiles.
    turns = max((n + 1 for n, loop in enumerate(outer) if loops.picks_tile(loop.var)), default=0)
    aliases = _aliases(loops, points, {*(loop.var for loop in serial[turns:] + loops.scattered), *held})

    def after_turns(waiting: Predicates) -> Body:
        return aliases + loop_nest(outer[turns:], waiting, lambda tests: guarded(tests, body), before=starts)

    tests = tuple(test for test in live if test not in tile_tests)
    nest.body = loop_nest(outer[:turns], tests, after_turns, later=outer[turns:], before=starts)
    nest.body += outlet.last if outlet else ()
    if target.space != "registers":
        nest.body = (
            ThreadFor(tuple(loop.var for loop in loops.thread_loops), nest.body, not loops.distributed, team=team),
        )
    return nest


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


def _store(nest: Nest, stores: Body, tile: list[Loop], live: Predicates, exists: Predicates, variant: Variant) -> Body:
    body: Body = guarded(exists, stores, optional=True)
    vector = next((loop for loop in tile if loop.vectorized), None)
    if vector and nest.loops.arch.simd_bytes:  # it stays a loop, whose lanes a later pass makes
        tile = [*(loop for loop in tile if loop is not vector), vector]
    elif vector:
        others = {loop.var for loop in tile if loop is not vector}
        lane_tests = tuple(test for test in live if vector.var in test.symbols or test.symbols.isdisjoint(others))
        body = ()
        for store in find(stores, Store):
            loop, lane = vector_store(vector, store.target, store.value, lane_tests, exists, variant)
            nest.serial[loop.var] = vector
            nest.lanes.append((vector.var, loop.var, lane))
            body += (loop,)
        tile, live = [loop for loop in tile if loop is not vector], tuple(t for t in live if t not in lane_tests)
    return loop_nest(tile, live, lambda tests: guarded(tests, body))


def _aliases(loops: Loops, points: Points, serial: set[Var]) -> Body:
    """Names the tile, and the coordinates of the thread's first output."""
    named = [("tile", loops.tile_number), *((var.name, value) for var, value in loops.tiles.items())]
    aliases: Body = tuple(Alias(name, value) for name, value in named if not value.symbols & serial)
    stem = loops.func if len(loops.func) <= SHORT_NAME else "out"
    for axis, value in zip(loops.definition.axes, points.coordinates):
        first = value.rebuild(lambda atom: 0 if index(atom).symbols & serial else atom)
        aliases += (Alias(f"{stem if first == value else 'first'}_{axis.name}", first),)
    return aliases

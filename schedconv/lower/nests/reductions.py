"""Builds the part of a nest that makes a Func's reductions: by accumulators, by bins, or as a rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...ir import expr as ir
from ...ir.bounds import Predicates, unproven
from ...ir.expr import Access, Branch, Buffer, DType, Expr
from ...ir.index import Index, Var
from ...ir.ops import in_type
from ...ir.stmt import Body, MmaWait, Team, Transpose, guarded
from ...lang.algorithm.pipeline import replace_reads
from ..sums import narrowed
from ..variant import Variant
from .accumulators import accumulators, check_tile
from .bins import SharedBins, in_global, scatter
from .combine import combine
from .looping import loop_nest
from .loops import Loop, Loops
from .mma import Form, product_of, term_at
from .ranks import by_counting, by_network, window_of


@dataclass(frozen=True)
class Reduced:
    """The statements that make a Func's reductions, and how their results are read and stored.

    After `body`, each accumulator has its one of the `values`, and `around` holds the stores of the results.
    Those run over `tile`, where `exists` holds. `held` gives the output loops that are not among its own.
    """

    body: Body
    values: Mapping[Buffer, Expr]
    tile: Sequence[Loop]
    around: Callable[[Body], Body] = lambda stores: stores
    held: Mapping[Var, Index] = field(default_factory=dict)
    exists: Predicates = ()

    def read(self, result: Expr) -> Expr:
        result = replace_reads(result, {named: in_type(value, named.dtype) for named, value in self.values.items()})
        return narrowed(result) if any(v.dtype.itemsize < n.dtype.itemsize for n, v in self.values.items()) else result


def make_reductions(
    loops: Loops,
    tile: Sequence[Loop],
    values: dict[Var, Index],
    wanted: Predicates,
    dtypes: Sequence[DType],
    team: Team | None,
    variant: Variant,
    unstaged: Callable[[Expr], Expr],
) -> Reduced:
    """Makes the reductions for the points of `tile`, of which only those that pass `wanted` are stored."""
    definition, inner = loops.definition, loops.serial[len(loops.around_results[0]) :]
    of_bins = tuple(test for test in wanted if any(loop.var in test.symbols for loop in loops.scattered))

    def each_term(steps: Body, heads: Mapping[Var, Body] | None = None) -> Body:
        updates = guarded(tuple(t for t in wanted if t not in of_bins), steps, optional=loops.bins != "global")
        return loop_nest(inner, unproven(loops.tests[True]), lambda tests: guarded(tests, updates), heads=heads)

    if loops.bins == "global":
        return Reduced(each_term(in_global(loops, values)), {}, (), lambda _: ())
    check_tile(loops, tile)
    if loops.bins == "shared":
        bins = SharedBins(loops, tile, dtypes, team)
        body, made = bins.around(each_term, values, of_bins), dict(zip(definition.accumulators, bins.results))
        return Reduced(body, made, [Loop(bins.turn)], bins.storing, bins.held, bins.exists)
    if definition.ranks:
        return _rank(loops, inner, tile, values, wanted, each_term, variant)

    sums, held = accumulators(loops, tile, dtypes), loops.form.held if loops.form else {}
    body = tuple(stmt for each in sums for stmt in each.set_up())
    carries: dict[Var, Body] = {}
    for each in sums:
        carries |= {var: carries.get(var, ()) + carry for var, carry in each.carry_within(inner, loops).items()}
    if loops.form:
        body += _multiply(loops.form, loops, sums[0].partial, values, inner, wanted, carries)
    elif loops.scatter:
        body += each_term(tuple(scatter(loops, each.reduction, each.partial, values, of_bins, False) for each in sums))
    elif sums:
        body += each_term(
            tuple(each.update(term_at(ir.unguarded(each.reduction.term), values)) for each in sums), carries
        )
    body += tuple(stmt for each in sums for stmt in each.last_carry())
    outputs = {axis: values[axis].substitute(held) for axis in definition.axes}
    live = unproven(test.substitute(held) for test in wanted)
    mending = tuple(stmt for each in sums for stmt in each.mend_nans(outputs, live, unstaged))

    def around(stores: Body) -> Body:
        return combine(loops, [each.accumulator.buffer for each in sums], team, mending + stores)

    return Reduced(
        body, {named: each.accumulator for named, each in zip(definition.accumulators, sums)}, tile, around, held
    )


def _rank(
    loops: Loops,
    inner: Sequence[Loop],
    tile: Sequence[Loop],
    values: Mapping[Var, Index],
    wanted: Predicates,
    each_term: Callable[[Body], Body],
    variant: Variant,
) -> Reduced:
    """A network leaves no loop inside it, so it serves only where the schedule needs none."""
    (rank,), (named,), own = loops.definition.reductions, loops.definition.accumulators, [loop.var for loop in tile]
    needed = (
        loop.name in loops.named or loops.is_default_site(loop) or (loop.reduces and loop.unroll) for loop in inner
    )
    outputs, cpu = {axis: values[axis] for axis in loops.definition.axes}, bool(loops.arch.simd_bytes)
    if not any(needed) and (window := window_of(replace(rank, term=term_at(rank.term, outputs)), cpu)):
        lanes = [loop.var for loop in tile if loop.vectorized and cpu]
        body, value = by_network(window, named.name, own, lanes, wanted, keyed=cpu)
    else:
        body, value = by_counting(replace(rank, term=term_at(rank.term, values)), named.name, own, each_term, variant)
    return Reduced(body, {named: value}, tile)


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
    tests = steps + outputs + _skipping(loops, inner, values)
    guards = tuple(test for test in tests if test.symbols.isdisjoint((*form.rows, form.term)))
    body = loop_nest(inner, guards, lambda tests: guarded(tests, (product,)), heads=carries)
    return (
        body
        + (MmaWait(0, element.buffer),) * form.instruction.asynchronous
        + (Transpose(element.buffer),) * form.turned
    )


def _skipping(loops: Loops, inner: Sequence[Loop], values: Mapping[Var, Index]) -> Predicates:
    """The conditions of the term that are the same for a whole step of a block, which is skipped where one fails.

    So each phase of a transposed layer takes only the taps that it has.
    """
    term = loops.definition.reductions[0].term
    tests = (test.substitute(values) for test in term.tests) if isinstance(term, Branch) and term.only_for_nan else ()
    varying = {loop.var for loop in (*loops.thread_loops, *inner) if not loop.reduces}
    return unproven(test for test in tests if test.symbols.isdisjoint(varying))

"""The accumulators of a scatter, in each of the three memories, and the statement that brings a term into one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from ...errors import listing
from ...ir import expr as ir
from ...ir.bounds import Predicates, less, unproven
from ...ir.expr import Access, Buffer, DType, Expr, Lookup, Op, Reduce
from ...ir.index import Index, Var, flatten, index, unflatten
from ...ir.ops import identity, in_type, is_float
from ...ir.program import Required
from ...ir.stmt import Body, Event, Scatter, Section, Store, Team, guarded
from ...ir.stmt import loops as plain_loops
from ...ir.text import show_index, show_shape
from ...lang.algorithm.conditions import conditions_of, only_where
from ...lang.algorithm.lookups import LONGEST
from ...transforms.scatter import for_atomics, solve
from ..variant import Variant
from .loops import Loop, Loops

_NEAR_BYTES = 16 * 1024  # of a core's copies of the bins


def check_scatter(loops: Loops, variant: Variant) -> None:
    assert loops.scatter
    error = loops.scatter.error
    if loops.form or any(loop.vectorized for loop in loops.serial):
        raise error(f"each term of {loops.func} has a place of its own, so it cannot use vectorize or tensor cores")
    for loop in loops.scattered:
        if loops.bins != "global" and not loop.extent.fixed:
            raise error(f'{loop.name} runs to {show_index(loop.extent)}, known only at the call, so use bins="global"')
        whole = any(value == index(loop.var) and a.extent == loop.extent for a, value in loops.values.items())
        if loops.bins == "global" and not (whole and variant.ask([Required(loop.extent, "<=", index(LONGEST))])):
            raise error(f'bins="global" takes whole axes of up to {LONGEST:,} values, and {loop.name} is none')


def scatter(
    loops: Loops, reduction: Reduce, element: Access, values: Mapping[Var, Index], live: Predicates, atomic: bool
) -> Scatter:
    """Brings the term into the `element` at which it solves the scattered loops."""
    assert loops.scatter
    op, unknowns = reduction.op, [loop.var for loop in loops.scattered]
    if not (solved := solve(op, ir.substitute(ir.fresh_reductions(reduction.term), values), unknowns, live)):
        raise loops.scatter.error(
            f"each reduction of {loops.func} needs an equality for {listing(var.name for var in unknowns)} in its "
            f"where=, as in where=value == {unknowns[0].name}, with no scattered loop in the value"
        )
    own = {var: replace(var, looked_up=True) for var in solved.at}
    target = element.buffer[[position.substitute(own) for position in element.indices]]
    old = Lookup(tuple(own.values()), tuple(solved.at.values()), target, target.dtype) if own else target
    conditions, value = conditions_of(op, solved.term)
    return Scatter(target, Op(op, (old, only_where(op, conditions, in_type(value, old.dtype))), old.dtype), atomic)


def in_global(loops: Loops, values: Mapping[Var, Index]) -> Body:
    """The steps into arrays that another kernel has cleared."""
    definition, atomic = loops.definition, loops.needs_atomics
    place = [values[axis] for axis in definition.axes]
    pairs = zip(definition.reductions, definition.outputs, strict=True)
    return tuple(scatter(loops, each, array[place], values, (), atomic) for each, array in pairs)


class SharedBins:
    """The threads that share a reduction share its bins, by atomics. Where those would not repeat, each has a copy.

    They take the elements in turn to clear them, and again to store the results: `held` gives each element's place.
    """

    def __init__(self, loops: Loops, tile: Sequence[Loop], dtypes: Sequence[DType], team: Team | None) -> None:
        assert loops.scatter
        self._loops, self._team, sharing = loops, team, loops.sharing
        counts, threads = [loop.extent.const for loop in tile], math.prod(var.extent.const for var in sharing)
        self.turn = Var("bin", index(-(-math.prod(counts) // threads)))
        number = index(self.turn) * threads + flatten(list(map(index, sharing)), [var.extent for var in sharing])
        self.held = dict(zip((loop.var for loop in tile), unflatten(number, counts)))
        self.exists = unproven([less(number, math.prod(counts))])
        owners = [*self.held, *(loop.var for loop in loops.thread_loops if not loop.reduces)]
        self._bins: list[tuple[Reduce, Access, list[Var]]] = []
        self.results: list[Expr] = []
        for reduction, named, dtype in zip(loops.definition.reductions, loops.definition.accumulators, dtypes):
            inexact = reduction.op == "add" and is_float(dtype)
            # A core's update of a bin waits for the last one, and neighbours mostly choose the same bin.
            apart = bool(loops.arch.simd_bytes) and math.prod(counts) * threads * dtype.itemsize <= _NEAR_BYTES
            copies = sharing if apart or (inexact and not loops.scatter.atomic) else []
            restore: Callable[[Expr], Expr] = lambda result: result  # noqa: E731
            if sharing and not copies:
                reduction, restore = for_atomics(reduction)
                dtype = dtype if reduction.op == "add" and not inexact else reduction.dtype
            shape = tuple(var.extent for var in owners + copies)
            element = Buffer(f"{named.name}_bins", dtype, shape, "shared")[owners + copies]
            self._bins.append((reduction, element, copies))
            result = ir.fresh_reductions(Reduce(reduction.op, tuple(copies), element, dtype)) if copies else element
            self.results.append(restore(result))

    def around(self, update: Callable[[Body], Body], values: Mapping[Var, Index], live: Predicates) -> Body:
        """The statements that fill the bins."""
        loops, clear, steps = self._loops, list[Body](), list[Scatter]()
        for reduction, element, copies in self._bins:
            store = Store(element, identity(reduction.op, element.dtype))
            if copies:
                clear.append(plain_loops(self.held, (store,)))
            else:
                store = Store(element.buffer[[at.substitute(self.held) for at in element.indices]], store.value)
                clear.append(plain_loops([self.turn], guarded(self.exists, (store,))))
            atomic = bool(loops.sharing) and not (copies or loops.arch.simd_bytes)
            steps.append(scatter(loops, reduction, element, values, live, atomic))
        comment = f"Clear {show_shape(var.extent for var in self.held)} bins in shared memory."
        cleared = *self._events("fill"), Section(comment, sum(clear, ())), *self._events("wait")
        return *cleared, *update(tuple(steps)), *self._events("wait")

    def storing(self, stores: Body) -> Body:
        return Section("Store the results of the bins.", ()), *stores, *self._events("release")

    def _events(self, kind: Literal["fill", "wait", "release"]) -> Body:
        return tuple(Event(kind, element.buffer, self._team) for _, element, _ in self._bins)

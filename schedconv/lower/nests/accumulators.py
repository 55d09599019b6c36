"""A thread's accumulators for one reduction: their set-up, their update, and what makes them final."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir import expr as ir
from ...ir import ops
from ...ir.bounds import Predicates, equal, unproven
from ...ir.expr import Access, Branch, Buffer, Const, DType, Expr, Op, Reduce
from ...ir.index import Index, Var, index
from ...ir.ops import in_type
from ...ir.stmt import FULLY, Alias, Body, Declare, MmaWait, Rarely, Section, Store, guarded
from ...ir.stmt import loops as plain_loops
from ...lang.algorithm.types import BOOL
from ...lang.schedule.directives import FuseDirective, ReorderDirective, SlideDirective
from ..sums import accumulator_type, longest_run
from ..variant import Variant
from .loops import Loop, Loops

_SHORTEST_RUN = 16  # terms that are worth a second set of registers


@dataclass(frozen=True)
class Accumulator:
    """Terms go into `partial`. In a long sum that is another register, carried into `accumulator` in runs."""

    reduction: Reduce
    accumulator: Access
    partial: Access
    tile: Sequence[Loop]  # the output loops that index both

    @property
    def carries(self) -> bool:
        return self.partial is not self.accumulator

    def set_up(self) -> Body:
        body: Body = ()
        for element in dict.fromkeys((self.accumulator, self.partial)):
            start = ops.identity(self.reduction.op, element.dtype)
            if not self.tile or not any(start.bits):
                body += (Declare(element.buffer, start),)
            else:
                body += Declare(element.buffer), *_unrolled(self.tile, (Store(element, start),))
        return body

    def update(self, term: Expr) -> Store:
        """Where a condition makes the term neutral, the register is left alone: one predicated instruction."""
        element, op = self.partial, self.reduction.op

        def updated(value: Expr) -> Expr:
            return Op(op, (element, in_type(value, element.dtype)), element.dtype)

        if isinstance(term, Op) and term.name == "select" and term.operands[2] == ops.identity(op, term.dtype):
            return Store(element, Op("select", (term.operands[0], updated(term.operands[1]), element), element.dtype))
        return Store(element, updated(term))

    def carry_within(self, inner: Sequence[Loop], loops: Loops) -> dict[Var, Body]:
        """The carry at the head of the innermost loop that is longer than a run, if one of `inner` is."""
        room = longest_run(self.reduction) // (loops.form.instruction.depth if loops.form else 1) if self.carries else 0
        for n, loop in reversed(list(enumerate(inner))) if room else ():
            if loop.reduces and (steps := max(loop.extent.range[1], 1)) <= room:
                room //= int(steps)
            elif loop.reduces:
                every = 1 << room.bit_length() - 1
                waits = (MmaWait(0, self.partial.buffer),) if loops.form and loops.form.instruction.asynchronous else ()
                outside = {each.var for each in inner[:n]}
                move = self._add_partial(), Store(self.partial, Const.of(0, self.partial.dtype))
                body = *waits, *_unrolled([each for each in self.tile if each.var not in outside], move)
                comment = f"Carry into 64 bits{f' every {every} steps' * (every > 1)}, so that a long sum stays right."
                return {loop.var: (Section(comment, guarded(unproven([equal(index(loop.var) % every, 0)]), body)),)}
        return {}

    def last_carry(self) -> Body:
        return _unrolled(self.tile, (self._add_partial(),)) if self.carries else ()

    def _add_partial(self) -> Store:
        accumulator = self.accumulator
        return Store(accumulator, Op("add", (accumulator, in_type(self.partial, accumulator.dtype)), accumulator.dtype))

    def mend_nans(self, outputs: Mapping[Var, Index], live: Predicates, unstaged: Callable[[Expr], Expr]) -> Body:
        """Makes again each sum that came out NaN, if the update took in terms that are to be left out."""
        if ir.unguarded(self.reduction.term) is self.reduction.term:
            return ()
        exact = ir.fresh_reductions(self.reduction)
        assert isinstance(exact, Reduce) and isinstance(exact.term, Branch)
        term = unstaged(ir.substitute(exact.term.then, outputs))
        tests = tuple(test.substitute(outputs) for test in exact.term.tests)

        def again(element: Access) -> Body:
            update = Store(element, Op("add", (element, in_type(term, element.dtype)), element.dtype))
            steps = plain_loops(exact.axes, guarded(tests, (update,)), unroll=1)
            named = (Alias(f"nan_{axis.name}", position) for axis, position in outputs.items())
            return *named, *guarded(
                live, (Rarely(_is_nan(element), (Store(element, Const.of(0, element.dtype)), *steps)),)
            )

        comment = "A NaN may come from a term that is to be left out, so such a sum is made again without those."
        if not self.tile:
            return (Section(comment, again(self.accumulator)),)
        # Rolled loops keep this short. They index a copy, since they would push the registers out to memory.
        accumulator, found = self.accumulator, Buffer("any_nan", BOOL, (), "registers")[()]
        copy = replace(accumulator, buffer=replace(accumulator.buffer, name=f"{accumulator.buffer.name}_copy"))
        look = guarded(live, (Store(found, Op("or", (found, _is_nan(accumulator)), BOOL)),))
        mend = (
            Declare(copy.buffer),
            *_unrolled(self.tile, (Store(copy, accumulator),)),
            *plain_loops((loop.var for loop in self.tile), again(copy), unroll=1),
            *_unrolled(self.tile, (Store(accumulator, copy),)),
        )
        body = Declare(found.buffer, Const.of(False, BOOL)), *_unrolled(self.tile, look), Rarely(found, mend)
        return (Section(comment, body),)


def accumulator_types(loops: Loops, variant: Variant) -> list[DType]:
    """One for each reduction. Tensor cores keep float32 at any length."""
    return [
        each.dtype if loops.form and ops.is_float(each.dtype) else accumulator_type(each, variant)
        for each in loops.definition.reductions
    ]


def check_tile(loops: Loops, tile: Sequence[Loop]) -> None:
    for loop in tile:
        if not loop.extent.fixed:
            raise loops.last(ReorderDirective, FuseDirective, SlideDirective).error(
                f"{loop.name} is inside the reduction, so a thread needs a register for each of its values, but "
                "its extent is known only at the call; split it, and move only the inner part inside"
            )


def accumulators(loops: Loops, tile: Sequence[Loop], dtypes: Sequence[DType]) -> list[Accumulator]:
    shape, element = [loop.extent for loop in tile], [index(loop.var) for loop in tile]
    if loops.form:
        shape[-2:], element[-2:] = map(index, loops.form.instruction.accumulators_shape), loops.form.register
    found = []
    for reduction, named, dtype in zip(loops.definition.reductions, loops.definition.accumulators, dtypes):
        accumulator = partial = Buffer(named.name, dtype, tuple(shape), "registers")[element]
        # One sum a thread waits for its loads, which hides slow arithmetic. A tile of them does not.
        if dtype != reduction.term.dtype and tile and not loops.scatter and longest_run(reduction) >= _SHORTEST_RUN:
            partial = Buffer(f"{named.name}_part", reduction.term.dtype, tuple(shape), "registers")[element]
        found.append(Accumulator(reduction, accumulator, partial, tile))
    return found


def _unrolled(tile: Sequence[Loop], body: Body) -> Body:
    return plain_loops((loop.var for loop in tile), body, FULLY)


def _is_nan(element: Access) -> Expr:
    return Op("not_equal", (element, element), BOOL)

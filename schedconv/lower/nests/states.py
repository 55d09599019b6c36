"""A thread's registers for the states of a recurrence: their start, and the statements of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir import expr as ir
from ...ir.bounds import Predicates
from ...ir.expr import Access, Buffer, Const, Expr, Op
from ...ir.index import Index, Var, index
from ...ir.ops import in_type
from ...ir.program import ShortSum
from ...ir.stmt import FULLY, Body, Declare, Store, guarded, substitute
from ...ir.stmt import loops as plain_loops
from ...lang.algorithm.recurrences import Carried, steps_back
from ...lang.algorithm.types import FLOAT32, FLOAT64
from ...lang.schedule.directives import ReorderDirective
from ..sums import SHORT_FLOAT_SUM
from ..variant import Variant
from .looping import loop_nest
from .loops import Loop, Loops


@dataclass(frozen=True)
class _Registers:
    """A carried value, with an element for this step and one for each of those before."""

    carried: Carried
    elements: list[Access]
    long_term: Expr | None  # of a running sum that is added up in 64 bits


class States:
    """Each output loop inside the first of the steps has a state for each of its values."""

    def __init__(self, loops: Loops, variant: Variant) -> None:
        recurrence, steps = loops.definition.recurrence, loops.steps
        assert recurrence
        self._loops, self._recurrence, self.first = loops, recurrence, steps[0].var if steps else None
        inside = loops.serial[loops.serial.index(steps[0]) :] if steps else []
        self._lines = [loop.var for loop in inside if loop not in steps]
        if endless := [var.name for var in self._lines if not var.extent.fixed]:
            raise loops.last(ReorderDirective).error(
                f"{endless[0]} is inside the steps of a recurrence, so a thread needs a state for each of its values, "
                "but its extent is known only at the call; split it, and move only the inner part inside"
            )
        self._held = {each.state: self._registers(each, variant) for each in recurrence.carried}

    def _registers(self, carried: Carried, variant: Variant) -> _Registers:
        name, shape, running = carried.state.name, tuple(var.extent for var in self._lines), carried.running
        short = ShortSum(self._recurrence.axis.extent, "<=", index(SHORT_FLOAT_SUM))
        long = running and (running[0], running[1].dtype) == ("add", FLOAT32) and not variant.ask([short])
        dtype = FLOAT64 if long else carried.state.dtype
        depth = steps_back(self._loops.definition.exprs, carried.state)
        names = [f"{name}_before{back if depth > 1 else ''}" for back in range(1, depth + 1)]
        earlier = [Buffer(each, dtype, shape, "registers")[self._lines] for each in names]
        now = Buffer(f"{name}_now", dtype, (), "registers")[()]
        return _Registers(carried, [now, *earlier], running[1] if running and long else None)

    def set_up(self, values: Mapping[Var, Index]) -> Body:
        """A running sum that threads share starts from an array, which has the number of the piece for its axis."""
        body: Body = ()
        for held in self._held.values():
            start = ir.substitute(held.carried.start, {**values, self._recurrence.axis: self._loops.piece_number})
            for element in held.elements[1:]:
                value = (
                    Const.of(start.value, element.dtype) if isinstance(start, Const) else in_type(start, element.dtype)
                )
                if isinstance(value, Const) and not (self._lines and any(value.bits)):
                    body += (Declare(element.buffer, value),)
                else:
                    body += Declare(element.buffer), *plain_loops(self._lines, (Store(element, value),), FULLY)
        return body

    def read(self, root: Expr) -> Expr:
        """The expression, reading the registers in place of the states."""

        def visit(node: Expr) -> Expr:
            if isinstance(node, Access) and (held := self._held.get(node.buffer)):
                return in_type(held.elements[node.indices[0].const], node.dtype)
            return node

        return ir.rewrite(root, visit)

    def steps(
        self, tile: Sequence[Loop], live: Predicates, values: Mapping[Var, Index], stores: Sequence[Store]
    ) -> tuple[Body, Body]:
        """A nest of steps ahead of that of the stores, and what the latter holds.

        Only a vector needs the first, for its results.
        """
        loops, vector = self._loops, next((loop for loop in tile if loop.vectorized), None)
        if not vector or (loops.arch.simd_bytes and vector not in loops.steps):
            return (), self._step(values, tuple(stores))
        shape, point = tuple(loop.extent for loop in tile), [loop.var for loop in tile]
        kept = [
            Buffer(f"{each.target.buffer.name}_steps", each.target.dtype, shape, "registers")[point] for each in stores
        ]
        body = guarded(live, self._step(values, tuple(Store(at, each.value) for at, each in zip(kept, stores))))
        if vector in loops.steps:  # which has no lanes, and may run backwards
            own = replace(vector, var=replace(vector.var), vectorized=None)
            body = substitute(body, {vector.var: own.extent - 1 - own.var if self._recurrence.backward else own.var})
            tile = [own if loop is vector else loop for loop in tile]
        body = *(Declare(at.buffer) for at in kept), *loop_nest(tile, (), lambda _: body)
        return body, tuple(Store(each.target, at) for at, each in zip(kept, stores))

    def _step(self, values: Mapping[Var, Index], stores: Body) -> Body:
        """The `stores`, after the values that they read, and before those are handed on."""
        made = () if self.first else self.set_up(values)  # with no loop of steps, each point has its own start
        moves: Body = ()
        for held in self._held.values():
            now, value = held.elements[0], held.long_term or held.carried.value
            value = self.read(ir.substitute(ir.fresh_reductions(value), values))
            value = Op("add", (held.elements[1], in_type(value, FLOAT64)), FLOAT64) if held.long_term else value
            made += Declare(now.buffer), Store(now, value)
            moves += tuple(map(Store, held.elements[:0:-1], held.elements[-2::-1]))
        return made + stores + moves

"""Prints values in C. One in which a lane is free is a vector."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...ir import expr as ir
from ...ir.expr import Access, Branch, Buffer, DType, Expr, IndexValue, Op
from ...ir.index import Index, LaneCount, Mod, Symbol, Var, index
from ..expressions import CHOICE, COMPARISON, COMPARISONS, LOGIC, PREFIX, STRUCTS, SUM, WHOLE, ExprPrinter, Text
from ..names import Names
from .gathers import FARTHEST, Offsets, gather_for, offsets_of
from .support import RESERVED, CType, Support

_NARROWEST_REGISTER = 16
_ON_MASKS = {"and": "&", "or": "|", "xor": "^"}


def lanes_of(buffer: Buffer) -> LaneCount | None:
    """The last axis of a buffer of vector registers."""
    return count if buffer.shape and isinstance(count := buffer.shape[-1].atom, LaneCount) else None


def _is_one_vector(element: Access) -> bool:
    return len(element.indices) == 1 and lanes_of(element.buffer) is not None and element.dtype.kind == "f"


class CValues(ExprPrinter):
    def __init__(self) -> None:
        super().__init__(wide=True)
        self.index_type, self.names, self.support = "idx", Names(RESERVED), Support()
        self.lane: Var | None = None  # which is free in the statements at hand
        self.gathers: set[Symbol] = set()  # the variables that are vectors of data
        self.unrolled: list[Var] = []  # the loops round those that are unrolled, back to the first that is not

    @contextmanager
    def freeing(self, lane: Var | None) -> Iterator[None]:
        earlier, self.lane = self.lane, lane
        yield
        self.lane = earlier

    def use(self, helper: str) -> str:
        return self.support.for_indices(helper)

    def ctype(self, dtype: DType) -> str:
        return self.support.type(CType(dtype))

    def symbol(self, symbol: Symbol) -> str:
        if symbol in self.gathers:
            return f"(idx){self.names[symbol]}[lane]"
        return self.support.count(symbol) if isinstance(symbol, LaneCount) else super().symbol(symbol)

    def is_vector(self, root: Expr) -> bool:
        return self.lane is not None and any(map(self._has_lane, ir.nodes(root)))

    def _has_lane(self, node: Expr) -> bool:
        return self._is_gathered(node) or any(self.lane in position.symbols for position in ir.own_indices(node))

    def _is_gathered(self, node: Expr) -> bool:
        return any(not self.gathers.isdisjoint(position.symbols) for position in ir.own_indices(node))

    def vector_type(self, dtype: DType) -> CType:
        count = self.lane.extent.atom if self.lane else None
        assert isinstance(count, LaneCount)
        return CType(dtype, count)

    def vector(self, node: Expr, at_least: int = CHOICE) -> str:
        """The value as a vector, even if its lanes are all alike."""
        if self.is_vector(node):
            return self.value(node, at_least)
        return f"{self.support.function('splat', self.vector_type(node.dtype))}({self.value(node)})"

    def is_whole(self, element: Access) -> bool:
        """Whether its lanes lie side by side."""
        assert self.lane
        if lanes_of(element.buffer):
            return not any(self.lane in position.symbols for position in element.indices[:-1])
        return self.lane not in (element.address - self.lane).symbols

    def whole(self, element: Access) -> str:
        """The vector that starts at the element of the first lane. In memory, a bool is a byte."""
        if lanes_of(element.buffer):
            return self.element(replace(element, indices=element.indices[:-1]))
        kind = self.vector_type(element.dtype)
        first = element.buffer[[position.substitute({self.lane: 0}) for position in element.indices]]
        return f"*({self.support.type(kind.of('uint8') if kind.dtype.kind == 'b' else kind)}*)&{self.element(first)}"

    def _text(self, node: Expr) -> Text:
        if not self.is_vector(node):
            if isinstance(node, Access) and node.dtype.kind == "b" and lanes_of(node.buffer):
                return f"{self.element(node)} != 0", COMPARISON
            return super()._text(node)
        kind = self.vector_type(node.dtype)
        match node:
            case Access() if self._is_gathered(node):
                return self._gathered(node, kind), WHOLE
            case Access() if self.is_whole(node):
                if node.dtype.kind == "b" and not lanes_of(node.buffer):
                    return f"{self.support.function('from', kind, kind.of('uint8'))}({self.whole(node)})", WHOLE
                if self._is_reused(node, kind):
                    return f"{self.support.function('held', kind)}({self.whole(node)})", WHOLE
                return self.whole(node), WHOLE if lanes_of(node.buffer) else PREFIX
            case Access() if self._is_every_other(node):
                first = node.buffer[[position.substitute({self.lane: 0}) for position in node.indices]]
                return f"{self.support.function('every_other', kind)}(&{self.element(first)})", WHOLE
            case Access():
                return self._gathered(node, kind), WHOLE
            case IndexValue(position) if node.dtype.itemsize == 4 and (own := self._offsets(position)):
                moved = self._summed(own)
                if own.start == 0:
                    return moved, SUM
                return (
                    f"{self.support.function('wrap_add', kind)}({self.vector(IndexValue(own.start))}, {moved})",
                    WHOLE,
                )
            case Op("cast", (IndexValue(position) as operand,)) if operand.dtype.itemsize == 8:
                # As a vector, the operand would be wider than the lanes.
                own = self._offsets(position)
                if own and own.range[1] < FARTHEST and node.dtype in (np.float32, np.float64):
                    return (
                        f"{self.support.function('counted', kind)}({self.index(own.start)}, {self._summed(own)})",
                        WHOLE,
                    )
            case Branch(tests, then, otherwise) if not self._has_lane(node):
                return self._either(self.tests(tests), then, otherwise)
            case Branch(tests, Access() as one, Access() as other) if _is_one_vector(one) and _is_one_vector(other):
                later = one.buffer.shape[0] + other.indices[0]
                at = f"{self.tests(tests)} ? {self.index(*one.indices)} : {self.index(later)}"
                places = f"{self.support.each_lane()}({self.support.type(kind.of(f'i{one.dtype.itemsize}'))}, {at})"
                both = f"{self.names[one.buffer]}, {self.names[other.buffer]}"
                return f"{self.support.function('shuffled', kind)}({both}, {places})", WHOLE
            case Op():
                return super()._text(node)
        return self._lane_by_lane(node), WHOLE

    def _is_every_other(self, load: Access) -> bool:
        assert self.lane
        in_memory = not lanes_of(load.buffer) and load.dtype.kind != "b"
        return in_memory and self.lane not in (load.address - index(self.lane) * 2).symbols

    def _is_reused(self, load: Access, kind: CType) -> bool:
        """Whether it fills a register, and an unrolled loop makes it again in each step."""
        assert kind.lanes
        size = load.dtype.itemsize
        fills = size == kind.lanes.itemsize and size * kind.lanes.range[1] >= _NARROWEST_REGISTER
        return fills and load.buffer.space != "registers" and not load.address.symbols.issuperset(self.unrolled)

    def _offsets(self, position: Index) -> Offsets | None:
        assert self.lane
        return offsets_of(position, self.lane, self.gathers)

    def _summed(self, own: Offsets) -> str:
        """The offsets, as a vector."""
        signed, unsigned = (self.vector_type(np.dtype(name)) for name in ("int32", "uint32"))

        def each(steps: Index, kind: CType) -> str:
            return f"{self.support.each_lane()}({self.support.type(kind)}, {self.index(steps)})"

        terms = [(self.names[symbol], factor) for symbol, factor in own.data.items()]
        for atom, phase, moved, factor in own.rounded:
            numerators = f"((unsigned)({self.index(phase)}) + {each(moved, unsigned)})"
            terms.append(
                (
                    f"({self.support.type(signed)})({numerators} {'/%'[isinstance(atom, Mod)]} {atom.divisor.const})",
                    factor,
                )
            )
        terms += [(each(own.steps, signed), 1)] * (own.steps != 0 or not terms)
        return " + ".join(text if factor == 1 else f"{text} * {factor}" for text, factor in terms)

    def _gathered(self, load: Access, kind: CType) -> str:
        assert self.lane
        buffer, count = load.buffer, math.prod(load.buffer.shape, start=index(1))
        own, name = self._offsets(load.address), gather_for(load, self.lane, self.gathers, count)
        if not (own and name and all(symbol in self.names for symbol in count.symbols)):
            return self._lane_by_lane(load)
        function = self.support.function(name, kind)
        array = self.names[buffer] if buffer.space == "global" else f"&{self.element(buffer[[0] * len(buffer.shape)])}"
        return f"{function}({array}, {self.index(count)}, {self.index(own.start)}, {self._summed(own)})"

    def _lane_by_lane(self, node: Expr) -> str:
        kind = self.support.type(self.vector_type(node.dtype))
        with self.freeing(None):
            value = f"-{self.value(node, WHOLE)}" if node.dtype.kind == "b" else self.value(node)
        return f"{self.support.each_lane()}({kind}, {value})"

    def _cast(self, operand: Expr, dtype: DType) -> Text:
        kind = self.vector_type(dtype) if self.is_vector(operand) else CType(dtype)
        function = self.support.function("from", kind, kind.of(operand.dtype))
        if function.startswith("("):
            return f"{function}{self.value(operand, PREFIX)}", PREFIX
        return f"{function}({self.value(operand)})", WHOLE

    def _function(self, name: str, operands: Sequence[Expr]) -> Text:
        dtype, in_lanes = operands[-1].dtype, any(map(self.is_vector, operands))
        function = self.support.function(name, self.vector_type(dtype) if in_lanes else CType(dtype))
        return f"{function}({', '.join(map(self.vector if in_lanes else self.value, operands))})", WHOLE

    def _operation(self, node: Op) -> Text:
        if not self.is_vector(node):
            return super()._operation(node)
        name, operands, kind = node.name, node.operands, self.vector_type(node.operands[-1].dtype)
        if name == "select" and not self.is_vector(operands[0]):
            return self._either(self.value(operands[0], LOGIC), *operands[1:])
        assert kind.lanes
        mask = kind.of(f"i{kind.lanes.itemsize}")
        own = mask if kind.dtype.kind == "b" else kind.of(f"i{kind.dtype.itemsize}")  # of a comparison of these
        if name == "select":
            pick = self.support.function("pick", mask if kind.dtype.kind == "b" else kind)
            test = operands[0]
            compares = isinstance(test, Op) and test.name in COMPARISONS and test.operands[0].dtype.name not in STRUCTS
            if isinstance(test, Op) and compares and test.operands[0].dtype == kind.dtype != np.bool_:
                test_text = super()._operation(test)[0]  # which already has the size
            else:
                test_text = self._resized(self.value(test), mask, own)
            return f"{pick}({test_text}, {', '.join(map(self.vector, operands[1:]))})", WHOLE
        if name in COMPARISONS and kind.dtype.name not in STRUCTS and own != mask:
            return self._resized(super()._operation(node)[0], own, mask), WHOLE
        if kind.dtype.kind == "b" and name in _ON_MASKS:
            return f" {_ON_MASKS[name]} ".join(self.vector(side, PREFIX) for side in operands), LOGIC
        if name == "invert":
            return f"~{self.value(operands[0], WHOLE)}", PREFIX
        return super()._operation(node)

    def _either(self, test: str, then: Expr, otherwise: Expr) -> Text:
        """One of two whole vectors. To GCC, a comparison does not quite have the type of a mask."""
        if then.dtype.kind != "b":
            return f"{test} ? {self.vector(then, LOGIC)} : {self.vector(otherwise)}", CHOICE
        mask = self.support.type(self.vector_type(then.dtype))
        return f"{test} ? ({mask}){self.vector(then, PREFIX)} : ({mask}){self.vector(otherwise, PREFIX)}", CHOICE

    def _resized(self, mask: str, source: CType, target: CType) -> str:
        return mask if source == target else f"{self.support.function('plain', target, source)}({mask})"

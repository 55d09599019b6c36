"""Turns any integer expression into an index. Each value from data gets a variable, with a range that it keeps."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import expr as ir
from ...ir.expr import Access, Buffer, Const, Expr, IndexValue, Op, Reduce
from ...ir.index import Index, Size, Var, index
from ...ir.ranges import fits, value_range
from . import types

LONGEST = 2**31 - 1  # of a variable's range
_NEAR = 1 << 20  # the most that data may move a read for that to count as a window


class Unbounded(Exception):
    """Nothing keeps this value inside any array."""


class _Bounds(NamedTuple):
    """A value's bounds. They hold if `high` is no less than `low`, which each call checks."""

    low: int
    high: Index


@dataclass
class Lookups:
    """The variables of one read, and their values."""

    values: dict[Var, Expr] = field(default_factory=dict)

    def position(self, node: Expr, name: str, mode: str | None, length: Index) -> Index:
        """The index for an axis of this length and border."""
        base, parts = _split(node)
        bounds = [_bounds(value) for value, _ in parts]
        reach = sum(_reach(each, factor) for each, (_, factor) in zip(bounds, parts))
        if mode and reach > _NEAR:
            return self._folded(node, name, mode, length)
        for (value, factor), each in zip(parts, bounds):
            if each is None:
                raise Unbounded
            # An output past the edge of its tile computes too, from values that obey no Func's range.
            safe = value if _bounds(by_type(value)) == each else _clamped(value, index(each.low), each.high)
            base += self._variable(name, safe, *each) * factor
        return base

    def around(self, read: Access) -> Expr:
        return ir.Lookup(tuple(self.values), tuple(self.values.values()), read, read.dtype) if self.values else read

    def _variable(self, name: str, value: Expr, low: int, high: Index) -> Index:
        taken = sum(var.name.startswith(name) for var in self.values)
        var, narrow = Var(name + "_" * taken, high - low + 1, looked_up=True), types.convert(value, types.INT32)
        self.values[var] = types.arithmetic("add" if low < 0 else "subtract", narrow, abs(low)) if low else narrow
        return index(var) + low

    def _folded(self, node: Expr, name: str, mode: str, length: Index) -> Index:
        """A value near the axis that its border takes to the same element."""
        if mode in ("nearest", "constant"):
            low, high = (0, length - 1) if mode == "nearest" else (-1, length)
            return self._variable(name, _clamped(node, index(low), high), low, high)
        period = {"wrap": length, "reflect": length * 2, "mirror": length * 2 - 2}[mode]
        rest = types.arithmetic("remainder", node, _value(period))  # which is 0 for a period of 0
        return self._variable(name, rest, 0, period - int(mode != "mirror"))


def _value(position: Index) -> types.Operand:
    return position.const if position.fixed else IndexValue(position)


def _clamped(node: Expr, low: Index, high: Index) -> Expr:
    wide = types.convert(node, types.widened(node.dtype))
    return types.extreme("minimum", types.extreme("maximum", wide, _value(low)), _value(high))


def _reach(bounds: _Bounds | None, factor: Index) -> float:
    known = bounds and bounds.high.fixed and factor.fixed
    return max(abs(bounds.low), abs(bounds.high.const)) * abs(factor.const) if bounds and known else _NEAR + 1


def _split(node: Expr, depth: int = 50) -> tuple[Index, list[tuple[Expr, Index]]]:
    """The value as an exact index, plus multiples of other values."""
    if isinstance(node, IndexValue):
        return node.index, []
    if isinstance(node, Const):
        return index(int(node.value)), []
    if not (isinstance(node, Op) and depth and node.dtype.kind == "i" and node.dtype.itemsize >= 4):
        return index(0), [(node, index(1))]
    if node.name == "cast" and node.operands[0].dtype.kind == "i" and node.operands[0].dtype <= node.dtype:
        return _split(node.operands[0], depth - 1)
    if node.name in ("add", "subtract", "negative", "multiply", "floor_divide", "remainder"):
        sides = [_split(side, depth - 1) for side in node.operands[: 2 - (node.operands[0] is node.operands[-1])]]
        (left, first), (right, second) = sides[0], sides[-1]
        match node.name:
            case "negative":
                return -left, [(value, -factor) for value, factor in first]
            case "add" | "subtract" if len(first + second) < 8:
                sign = 1 if node.name == "add" else -1
                return left + right * sign, first + [(value, factor * sign) for value, factor in second]
            case "multiply" if not (first and second):
                return left * right, [(value, factor * (right if first else left)) for value, factor in first + second]
            case "floor_divide" | "remainder" if not first + second and _is_length(right) and right.range[1] > 0:
                return left // right if node.name == "floor_divide" else left % right, []
    return index(0), [(node, index(1))]


def _is_length(value: Index) -> bool:
    return all(isinstance(symbol, Size) for symbol in value.symbols)


def _open_length(node: Expr) -> Index | None:
    """The value, if it is one that only the call tells."""
    unsigned = isinstance(node, Op) and node.name == "cast" and node.dtype.kind == "u" and node.dtype.itemsize >= 4
    value, parts = _split(node.operands[0] if unsigned and isinstance(node, Op) else node)
    return value if not parts and not value.fixed and _is_length(value) else None


def _bounds(node: Expr) -> _Bounds | None:
    low, high = value_range(node)
    found = _open_bounds(node) or (int(low), index(int(high)))
    small = abs(found[0]) < LONGEST and (not found[1].fixed or max(found[1].const - found[0], found[1].const) < LONGEST)
    return _Bounds(*found) if small else None


def _open_bounds(node: Expr, depth: int = 50) -> tuple[int, Index] | None:
    """Bounds of which the upper is a length: from a clamp or a remainder, here or in a Func that is read."""
    body = getattr(node.buffer, "body", None) if isinstance(node, Access) and "constant" not in node.modes else None
    if isinstance(node, ir.Lookup) and isinstance(node.value, IndexValue) and not node.vars[0].extent.fixed:
        return node.value.index.const, node.vars[0].extent - 1 + node.value.index.const  # the place of an extreme
    if body or not (isinstance(node, Op) and depth):
        return _open_bounds(body, depth - 1) if body and depth else None
    first, last = node.operands[0], node.operands[-1]
    if node.name == "cast" and first.dtype.kind in "iu" and node.dtype.itemsize >= 4:
        found = _open_bounds(first, depth - 1)
        return found if found and fits((found[0], LONGEST), node.dtype) else None
    if node.name == "remainder" and (length := _open_length(last)):
        return 0, length - 1
    for one, other in ((first, last), (last, first)) if node.name in ("minimum", "maximum", "add") else ():
        if node.name == "minimum" and (length := _open_length(other)):
            exact = one.index.range[0] if isinstance(one, IndexValue) else -math.inf
            return int(max(value_range(one)[0], exact)), length
        if isinstance(other, Const) and (found := _open_bounds(one, depth - 1)):
            (low, high), number = found, int(other.value)
            if node.name == "add" and abs(low) < LONGEST:
                return low + number, high + number
            if node.name == "maximum":
                return max(low, number), high
    return None


def by_type(root: Expr) -> Expr:
    """The expression, with nothing known of what it reads but the type."""

    def forgotten(node: Expr) -> Expr:
        moves = isinstance(node, IndexValue) and not _is_length(node.index)
        unknown = moves or isinstance(node, Access | Reduce | ir.Lookup)
        return Buffer("any", node.dtype, ())[()] if unknown else node

    return ir.rewrite(root, forgotten)

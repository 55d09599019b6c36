"""The least and the greatest value that an integer expression can take, whatever the data."""

import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from .expr import Access, Branch, Const, DType, Expr, IndexValue, Lookup, Named, Op, Reduce, children, nodes
from .index import Range

_ANY: Range = -math.inf, math.inf


def type_range(dtype: DType) -> Range:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1) if dtype.kind == "b" else _ANY


def fits(span: Range, dtype: DType) -> bool:
    low, high = type_range(dtype)
    return low <= span[0] and span[1] <= high


def value_range(root: Expr) -> Range:
    return _wrapped(unwrapped_ranges(root)[root], root.dtype)


def unwrapped_ranges(root: Expr) -> dict[Expr, Range]:
    """The range of each node's result before it is wrapped into the node's type."""

    def below(node: Expr) -> Sequence[Expr]:
        return children(node) if node.dtype.kind in "iu" else ()

    found: dict[Expr, Range] = {}
    for node in nodes(root, below):
        spans = [_wrapped(found[child], child.dtype) for child in below(node)]
        found[node] = _range(node, spans) if node.dtype.kind in "iu" else type_range(node.dtype)
    return found


def _wrapped(span: Range, dtype: DType) -> Range:
    return span if fits(span, dtype) else type_range(dtype)


def _range(node: Expr, spans: Sequence[Range]) -> Range:
    match node:
        case Const():
            return int(node.value), int(node.value)
        case IndexValue():
            return node.index.range
        case Access():
            stored = node.buffer.range or type_range(node.dtype)
            return _hull((*stored, int(node.border.fill.value))) if node.border and "constant" in node.modes else stored
        case Reduce(op="add"):
            counts = _hull((0, math.prod(max(axis.extent.range[1], 1) for axis in node.axes)))
            return _product(spans[0], counts)
        case Reduce(op="rank", place=place):  # past the last term, it is the type's highest
            inside = place is None or place.range[1] < math.prod(axis.extent.range[0] for axis in node.axes)
            return spans[0] if inside and all(a.extent.range[0] > 0 for a in node.axes) else type_range(node.dtype)
        case Reduce():  # over nothing, it is a limit of the type
            return spans[0] if all(axis.extent.range[0] > 0 for axis in node.axes) else type_range(node.dtype)
        case Branch() | Named():
            return _hull(end for span in spans for end in span)
        case Lookup():
            return spans[-1]
        case Op():
            return _operation(node.name, spans, 8 * node.dtype.itemsize)


def _operation(name: str, spans: Sequence[Range], bits: int) -> Range:
    (low, high), (least, most) = spans[0], spans[-1]
    match name:
        case "cast":
            return low, high
        case "add":
            return low + least, high + most
        case "subtract":
            return low - most, high - least
        case "multiply":
            return _product(*spans)
        case "negative":
            return -high, -low
        case "invert":
            return -high - 1, -low - 1
        case "abs":
            return max(low, -high, 0), max(high, -low)
        case "maximum":
            return max(low, least), max(high, most)
        case "minimum":
            return min(low, least), min(high, most)
        case "select":
            return _hull((*spans[1], *spans[2]))
        case "floor_divide" if least > 0:
            return _hull(a // b for a in (low, high) for b in (least, most))
        case "floor_divide":
            return _hull((low, high, 0, *((-low, -high) if least < 0 else ())))
        case "remainder":
            return min(least + 1, 0), max(most - 1, 0)
        case "and" if max(low, least) >= 0:
            return 0, min(end for start, end in spans if start >= 0)
        case "and" | "or" | "xor":
            size = 1 << int(max(high, most, -low - 1, -least - 1)).bit_length()
            return -size * (min(low, least) < 0), size - 1
        case "left_shift" | "right_shift" if least >= 0 and most < bits:
            shift = operator.lshift if name == "left_shift" else operator.rshift
            return _hull(shift(int(a), int(b)) for a in (low, high) for b in (least, most))
        case "right_shift":
            return min(low, 0), max(high, 0)
    return _ANY


def _hull(values: Iterable[float]) -> Range:
    ends = list(values)
    return min(ends), max(ends)


def _product(left: Range, right: Range) -> Range:
    return _hull(a * b if a and b else 0 for a in left for b in right)

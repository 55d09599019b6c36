"""Chooses the type in which a sum is added up, from how many terms the call gives it."""

from ..ir.expr import Const, DType, Expr, Op, Reduce, rewrite
from ..ir.index import index, product
from ..ir.ops import in_type, is_float
from ..ir.program import ShortSum
from ..ir.ranges import fits, type_range, value_range
from ..lang.algorithm.types import FLOAT32, FLOAT64, INT32, INT64, UINT32
from .variant import Variant

SHORT_FLOAT_SUM = 32768
FLOAT_RUN = 128  # roundings of 2^-24 each, which together stay under 1e-5


def accumulator_type(reduction: Reduce, variant: Variant) -> DType:
    """The term's type if the sum is short enough for that, and otherwise one of 64 bits."""
    if (short := _short_if(reduction)) is None or variant.ask([short]):
        return reduction.term.dtype
    return FLOAT64 if reduction.dtype == FLOAT32 else reduction.dtype


def _short_if(reduction: Reduce) -> ShortSum | None:
    """The test on the sizes under which it needs no more than its term's type; None if it never does."""
    if reduction.op != "add" or reduction.dtype == reduction.term.dtype != FLOAT32:
        return None
    most = SHORT_FLOAT_SUM if reduction.dtype == FLOAT32 else longest_run(reduction)
    return ShortSum(product(axis.extent for axis in reduction.axes), "<=", index(most))


def longest_run(reduction: Reduce) -> int:
    """How many terms of a long sum may be added in their own type, before that is carried into 64 bits."""
    if reduction.dtype == FLOAT32:
        return FLOAT_RUN
    limits = zip(type_range(reduction.term.dtype), value_range(reduction.term))
    return int(min((limit // end for limit, end in limits if limit * end > 0), default=2**31))


def narrowed(result: Expr) -> Expr:
    """What follows a short int64 sum, with its clamps and its casts to floats in 32 bits where ranges allow.

    In 64 they take several instructions each, which would slow the store of an int8 layer.
    """

    def cut(value: Expr, dtype: DType) -> Expr:
        match value:
            case Const():
                return Const.of(value.value.astype(dtype), dtype)
            case Op("cast", (small,)) if small.dtype == dtype:
                return small
        return in_type(value, dtype)

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.operands[0].dtype != INT64:
            return node
        if node.name == "cast" and not is_float(node.dtype):
            return cut(node.operands[0], node.dtype) if node.dtype.kind in "iu" else node
        spans = list(map(value_range, node.operands)) if node.name in ("cast", "maximum", "minimum") else []
        for dtype in (dtype for dtype in (INT32, UINT32) if spans and all(fits(span, dtype) for span in spans)):
            sides = tuple(cut(side, dtype) for side in node.operands)
            return in_type(sides[0] if node.name == "cast" else Op(node.name, sides, dtype), node.dtype)
        return node

    return rewrite(result, visit)

"""The place of a largest or a smallest term, as one maximum of each term's key with its place in the low bits."""

from dataclasses import replace

from ...ir import expr as ir
from ...ir.expr import Expr, IndexValue, Op
from ...ir.index import Var, index
from ...ir.keys import to_key
from ...ir.ops import is_float
from . import sums, types
from .types import FLOAT32, INT32, INT64, UINT32, arithmetic, comparison, convert


def first_extreme(op: str, term: Expr, axis: Var, where: Expr | None) -> Expr:
    """The first place of the "maximum" or the "minimum", or of a NaN. It is -1 if no term passes `where`."""
    if term.dtype.itemsize == 8:
        op, term = "maximum", _closeness(op, term, axis, where)
    if is_float(term.dtype):
        term = arithmetic("add", term, 0)  # which leaves only one of the two zeros
    key = to_key(term, nan_first=op == "minimum")
    key = convert(key if op == "maximum" else types.bitwise("invert", key), INT64)
    key = arithmetic("subtract", key, 2**31) if term.dtype == UINT32 else key
    low = convert(types.bitwise("invert", convert(IndexValue(index(axis)), UINT32)), INT64)
    best = sums.reduction("maximum", arithmetic("add", arithmetic("multiply", key, 2**32), low), (axis,), INT64, where)
    # As a variable it has a range, so it can index, and each call checks that the axis fits it.
    none = int(where is not None)
    place = Var(f"{axis.name}_best", axis.extent + none, looked_up=True)
    found = arithmetic("add", types.bitwise("invert", convert(best, INT32)), none)
    last = IndexValue(place.extent - 1)
    inside = types.extreme("minimum", types.extreme("maximum", found, 0), last)
    return ir.Lookup((place,), (inside,), IndexValue(index(place) - none), INT32)


def _closeness(op: str, term: Expr, axis: Var, where: Expr | None) -> Expr:
    """32 bits that are highest at the extreme. Computed again, a float may round otherwise, so the nearest wins."""
    other = replace(axis, name=f"{axis.name}_all")
    moved = where and ir.substitute(where, {axis: other})
    best = sums.reduction(op, ir.substitute(term, {axis: other}), (other,), term.dtype, moved)
    hit = comparison("greater_equal" if op == "maximum" else "less_equal", term, best)
    if not is_float(term.dtype):
        return hit
    gap = arithmetic("negative", arithmetic("abs", convert(arithmetic("subtract", term, best), FLOAT32)))
    gap = Op("select", (comparison("not_equal", gap, gap), convert(0, FLOAT32), gap), FLOAT32)
    wins = types.bitwise("or", hit, comparison("not_equal", term, term))
    return Op("select", (wins, convert(1, FLOAT32), gap), FLOAT32)

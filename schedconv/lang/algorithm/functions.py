"""The functions of the language: choices, casts, mathematics and reductions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import AlgorithmError
from ...ir import expr as ir
from ...ir.index import Index, Var, product
from ...ir.ops import complex_type, part, real_type
from . import sums, types
from .complexes import Parts, conjugate, refusal
from .places import first_extreme
from .values import Axis, Expr, ExprLike, build, to_axes, to_extent, typed


def select(condition: ExprLike, then: ExprLike, otherwise: ExprLike) -> Expr:
    """`then` where the condition holds. Both sides are evaluated, so a select does not guard a read."""
    return build(_select, _condition(condition, "the condition of sc.select"), then, otherwise)


def _condition(value: ExprLike, what: str) -> Expr:
    if (test := typed(value)).dtype != types.BOOL:
        raise AlgorithmError(f"{what} is {test.dtype}, not bool; compare it, as in `v != 0`")
    return test


def _select(test: ir.Expr, *sides: types.Operand) -> ir.Expr:
    dtype = types.joint_type(*sides)
    return ir.Op("select", (test, *(types.convert(side, dtype) for side in sides)), dtype)


def maximum(left: ExprLike, right: ExprLike) -> Expr:
    """The larger value, or NaN if either is."""
    return build(partial(types.extreme, "maximum"), left, right)


def minimum(left: ExprLike, right: ExprLike) -> Expr:
    """The smaller value, or NaN if either is."""
    return build(partial(types.extreme, "minimum"), left, right)


def clamp(value: ExprLike, low: ExprLike, high: ExprLike) -> Expr:
    """The nearest value from `low` to `high`, or `high` if that is the smaller. NaN spreads."""
    return minimum(maximum(value, low), high)


def abs(value: ExprLike) -> Expr:
    return typed(value).__abs__()


def isnan(value: ExprLike) -> Expr:
    return (number := typed(value)) != number


def real(value: ExprLike) -> Expr:
    return build(lambda node: part("real", node) if node.dtype.kind == "c" else node, typed(value))


def imag(value: ExprLike) -> Expr:
    return build(lambda node: Parts.of(node).filled(node.dtype)[1], typed(value))


def conj(value: ExprLike) -> Expr:
    return build(
        lambda node: conjugate(Parts.of(node)).joined(node.dtype) if node.dtype.kind == "c" else node, typed(value)
    )


def complex(real: ExprLike, imag: ExprLike) -> Expr:
    """A complex64 of two real numbers, or a complex128 if either is a float64."""

    def rule(*parts: types.Operand) -> ir.Expr:
        dtype = complex_type(types.joint_type(*parts))
        return Parts(*(types.convert(each, real_type(dtype)) for each in parts)).joined(dtype)

    return build(rule, real, imag)


def cast(value: ExprLike, dtype: Any, saturate: bool = False) -> Expr:
    """Converts a value. Integers truncate and wrap; with `saturate` it rounds to nearest even and clamps.

    "tf32" gives a float32 whose significand is cut to 10 bits, which is how tensor cores read one.
    """
    if types.is_tf32(dtype):
        if saturate:
            raise AlgorithmError('a cast to tf32 truncates, and cannot saturate; saturate to "float32" first')
        return build(partial(types.operation, "tf32", types.FLOAT32), value)
    return build(partial(_cast, types.find_type(dtype), saturate), value)


def _cast(target: ir.DType, saturate: bool, source: types.Operand) -> ir.Expr:
    if saturate:
        return types.saturate(types.exact(source) if isinstance(source, types.Number) else source, target)
    node = types.convert(source, target)
    # An index cast to int32 is an int32 from then on, and no longer exact.
    return ir.Op("cast", (node,), target) if isinstance(node, ir.IndexValue) else node


def _math(name: str, *values: ExprLike) -> Expr:
    return build(partial(types.math_function, name), *values)


def sqrt(value: ExprLike) -> Expr:
    return _math("sqrt", value)


def rsqrt(value: ExprLike) -> Expr:
    """1 / sqrt(value), to within the last bits."""
    return _math("rsqrt", value)


def exp(value: ExprLike) -> Expr:
    return _math("exp", value)


def expm1(value: ExprLike) -> Expr:
    """exp(value) - 1, accurate near 0."""
    return _math("expm1", value)


def log1p(value: ExprLike) -> Expr:
    """log(1 + value), accurate near 0."""
    return _math("log1p", value)


def log(value: ExprLike) -> Expr:
    return _math("log", value)


def sin(value: ExprLike) -> Expr:
    return _math("sin", value)


def cos(value: ExprLike) -> Expr:
    return _math("cos", value)


def tanh(value: ExprLike) -> Expr:
    return _math("tanh", value)


def erf(value: ExprLike) -> Expr:
    return _math("erf", value)


def sigmoid(value: ExprLike) -> Expr:
    """1 / (1 + exp(-value))."""
    number = typed(value)
    return 1 / (1 + exp(-cast(number, types.floating(number.dtype))))


def atan2(y: ExprLike, x: ExprLike) -> Expr:
    return _math("atan2", y, x)


def floor(value: ExprLike) -> Expr:
    return _math("floor", value)


def ceil(value: ExprLike) -> Expr:
    return _math("ceil", value)


def round(value: ExprLike) -> Expr:
    """The nearest whole number, with halves to even."""
    return _math("rint", value)


def sum(term: ExprLike, axes: Axis | Sequence[Axis], dtype: Any = None, *, where: ExprLike | None = None) -> Expr:
    """The sum of `term` over the axes, in any order, leaving out the terms that fail `where`.

    It has at least 32 bits, and 64 if integers might not fit in those. `dtype` asks for a type, which may then wrap.
    """
    value, over, test = typed(term), to_axes(axes, "the axes of sc.sum"), _where(where)
    asked = None if dtype is None else types.find_type(dtype)
    if asked is not None and asked.itemsize < 4:
        raise AlgorithmError(f'a sum has 32 or 64 bits, and {asked} has not; write sc.cast(sc.sum(...), "{asked}")')
    if (whole := asked or value.dtype).kind == "c":
        value = cast(value, whole)
        return complex(*(sum(each(value), axes, where=where) for each in (real, imag)))
    total, source = sums.total(value._node, over, asked, test), value._narrow or value._node
    narrow = types.widened(source.dtype) if asked is None else asked
    return Expr(total, sums.total(source, over, narrow, test) if value._narrow or narrow != total.dtype else None)


def max(term: ExprLike, axes: Axis | Sequence[Axis], *, where: ExprLike | None = None) -> Expr:
    """The largest `term` over the axes, of those that pass `where`. For the larger of two values, see `maximum`."""
    return _extreme("maximum", term, to_axes(axes, "the axes of sc.max"), _where(where))


def min(term: ExprLike, axes: Axis | Sequence[Axis], *, where: ExprLike | None = None) -> Expr:
    """The smallest `term` over the axes, of those that pass `where`. For the smaller of two values, see `minimum`."""
    return _extreme("minimum", term, to_axes(axes, "the axes of sc.min"), _where(where))


def _extreme(op: str, term: ExprLike, over: tuple[Var, ...], where: ir.Expr | None) -> Expr:
    return build(lambda node: sums.reduction(op, node, over, node.dtype, where), _ordered(term, f"a {op}"))


def rank(term: ExprLike, k: Expr | int, axes: Axis | Sequence[Axis], *, where: ExprLike | None = None) -> Expr:
    """The `term` at place `k` in rising order, from 0, of those that pass `where`. A NaN spreads."""
    over, place = to_axes(axes, "the axes of sc.rank"), to_extent(k, "the place of sc.rank")
    if place.range[0] >= (count := product(axis.extent for axis in over)).range[1]:
        raise AlgorithmError(f"sc.rank has {count.const} terms, and counts their places from 0, so none is at {k}")
    return _rank(term, over, place, _where(where))


def median(term: ExprLike, axes: Axis | Sequence[Axis], *, where: ExprLike | None = None) -> Expr:
    """The middle `term` of those that pass `where`, or the larger of two. A NaN spreads."""
    over = to_axes(axes, "the axes of sc.median")
    return _rank(term, over, product(axis.extent for axis in over) // 2 if where is None else None, _where(where))


def _rank(term: ExprLike, over: tuple[Var, ...], place: Index | None, where: ir.Expr | None) -> Expr:
    def rule(node: ir.Expr) -> ir.Expr:
        made = sums.reduction("rank", node, over, node.dtype, where)
        return replace(made, place=place) if over and isinstance(made, ir.Reduce) else made

    return build(rule, _ordered(term, "a rank"))


def argmax(term: ExprLike, axis: Axis, *, where: ExprLike | None = None) -> Expr:
    """The first place along the axis of the largest `term`, or of a NaN; -1 if none passes `where`."""
    return Expr(
        first_extreme("maximum", _ordered(term, "sc.argmax")._node, _one_axis(axis, "sc.argmax"), _where(where))
    )


def argmin(term: ExprLike, axis: Axis, *, where: ExprLike | None = None) -> Expr:
    """The first place along the axis of the smallest `term`, or of a NaN; -1 if none passes `where`."""
    return Expr(
        first_extreme("minimum", _ordered(term, "sc.argmin")._node, _one_axis(axis, "sc.argmin"), _where(where))
    )


def _ordered(term: ExprLike, what: str) -> Expr:
    if (value := typed(term)).dtype.kind == "c":
        raise refusal(what, value.dtype)
    return value


def _one_axis(axis: Axis, function: str) -> Var:
    if len(found := to_axes(axis, f"the axes of {function}")) != 1:
        raise AlgorithmError(
            f"{function} takes one axis, not {len(found)}; make one k of them, and read at k // W, k % W"
        )
    return found[0]


def _where(condition: ExprLike | None) -> ir.Expr | None:
    return None if condition is None else _condition(condition, "where=")._node

"""The operators that reduce along axes: products of matrices, means and normalisations."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...ir.index import product
from ...ir.ops import is_float
from ...lang.algorithm.values import wrap_extent
from ...library.normalise import shares, squares_around
from .model import Array
from .pointwise import combine, layer_type
from .shapes import broadcast, fixed, planar, shown
from .values import Builder, Open, Reshaped, Value, axes_for, shape_of, stretched

Turned = tuple[bool, bool]  # whether each factor is transposed
_WIDEST_WINDOW = 2**20


def gemm(
    build: Builder, name: str, left: Value, right: Value, bias: Value | None, alpha: float, beta: float, turned: Turned
) -> Value:
    """`alpha * left @ right + beta * bias`."""
    dtype = layer_type(left, right, bias)
    total = matmul(build, name, left, right, turned)
    if bias is None or beta == 0:
        return replace(total, value=_weighted_sum(dtype, [alpha], total.value))
    if broadcast(total.shape, shape_of(bias)) != total.shape:
        raise AlgorithmError(f"a bias of shape {shown(shape_of(bias))} does not fit its result, {shown(total.shape)}")
    return combine(build, name, functools.partial(_weighted_sum, dtype, [alpha, beta]), dtype, total, bias, role="bias")


def _weighted_sum(dtype: DType, factors: Sequence[float], *terms: sc.Expr) -> sc.Expr:
    """Integers stay integers under whole factors. Under others they are float64, as in ONNX's reference."""
    numbers: Sequence[sc.Expr | float] = factors
    if not is_float(dtype):
        if all(factor.is_integer() for factor in factors):
            numbers = [sc.cast(np.uint64(int(factor) % 2**64).astype(dtype), dtype) for factor in factors]
        else:
            terms = tuple(sc.cast(term, "float64") for term in terms)
    scaled = (term if factor == 1 else term * number for term, factor, number in zip(terms, factors, numbers))
    return functools.reduce(operator.add, scaled)


def matmul(build: Builder, name: str, left: Value, right: Value, turned: Turned = (False, False)) -> Open:
    """A matrix product. Both factors are stored with the summed axis last."""
    dtype, (turn_left, turn_right) = layer_type(left, right), turned
    orders = [planar(len(value.shape)) for value in (left, right)]
    orders = [(*o[:-2], *o[:-3:-1]) if turn else o for o, turn in zip(orders, (turn_left, not turn_right))]
    a, b = (tuple(shape_of(value)[axis] for axis in order) for value, order in zip((left, right), orders))
    if not (a and b) or a[-1] != b[-1]:
        raise AlgorithmError(f"the shapes {shown(shape_of(left))} and {shown(shape_of(right))} cannot be multiplied")
    if isinstance(left, Reshaped) and isinstance(right, np.ndarray) and len(a) == len(b) == 2 and not turn_left:
        left, right = _as_it_lies(build, left, right.transpose(orders[1]))
        orders[1] = planar(2)
    rows = build.factor(left, orders[0], f"{name}_rows", dtype)
    columns = build.factor(right, orders[1], f"{name}_weights", dtype)
    batch = sc.axes(**{f"b{d}": wrap_extent(length) for d, length in enumerate(broadcast(a[:-2], b[:-2]))})
    n, f = (sc.axes(**{loop: wrap_extent(s[-2])}) if len(s) > 1 else () for loop, s in (("n", a), ("f", b)))
    (k,) = sc.axes(k=wrap_extent(a[-1]))
    term = columns[(*stretched(batch, b[:-2]), *f, k)] * rows[(*stretched(batch, a[:-2]), *n, k)]
    over = (*batch, *n, *f)
    return Open(name, over, sc.sum(term, k), planar(len(over)), dtype, product=True)


def _as_it_lies(build: Builder, rows: Reshaped, weights: Array) -> tuple[Value, Value]:
    """Images are flattened with their channels last, and the weights are put in that order instead."""
    source = rows.source
    if source.shape[:1] != rows.shape[:1] or source.order[:1] != (0,):
        return rows, weights
    images = weights.reshape(len(weights), *fixed(source.shape[1:], "a flattened image's size"))
    return build.reshape(rows, source.order), images.transpose(source.order).reshape(weights.shape)


def mean(build: Builder, name: str, value: Value, along: Sequence[int], keep: bool) -> Open:
    source = build.stored(value, f"{name}_values")
    shape, summed = source.shape, [axis for axis in source.order if axis in along]
    window = axes_for(shape, "w")
    over = axes_for(tuple(product(()) if axis in summed else length for axis, length in enumerate(shape)))
    element = source[[window[axis] if axis in summed else at for axis, at in enumerate(over)]]
    terms, count = [window[axis] for axis in summed], wrap_extent(product(shape[axis] for axis in summed))
    average = sc.sum(element, terms) / count if is_float(source.dtype) else _whole_mean(element, terms, count)
    kept = [axis for axis in range(len(shape)) if keep or axis not in summed]
    order = tuple(kept.index(axis) for axis in source.order if axis in kept)
    return Open(name, tuple(over[axis] for axis in kept), average, order, source.dtype)


def _whole_mean(element: sc.Expr, terms: Sequence[sc.Axis], count: sc.Expr | int) -> sc.Expr:
    """The mean of integers: exact, and rounded towards zero.

    Quotients and remainders are summed apart, since no type holds the whole sum.
    """
    wide = "uint64" if element.dtype.kind == "u" else "int64"
    element, divisor = sc.cast(element, wide), sc.cast(count, wide)
    rest = sc.sum(element % divisor, terms)
    floor = sc.sum(element // divisor, terms) + rest // divisor
    return floor if wide == "uint64" else sc.select((floor < 0) & (rest % divisor != 0), floor + 1, floor)


def response_norm(build: Builder, name: str, image: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    if len(image.shape) < 2 or not 0 < size <= _WIDEST_WINDOW:
        raise AlgorithmError(f"it cannot take {size} channels at a time of {shown(shape_of(image))}")
    source = build.stored(image, f"{name}_image")
    over = axes_for(source.shape)
    base = squares_around(source.tensor, source.at(over), over[1], size, (size - 1) // 2) * (alpha / size) + bias
    # A general power spends most of its instructions on signs and extremes, which a positive bias rules out.
    scale = sc.exp(sc.log(base) * -beta) if bias > 0 <= alpha else base**-beta
    return Open(name, over, source[over] * scale, source.order, source.dtype)


def softmax(build: Builder, name: str, value: Value, along: Sequence[int]) -> Value:
    # A rounded score of 10 would move its share by a per cent.
    source = build.stored(value, f"{name}_scores", wide=True)
    over, window = axes_for(source.shape), axes_for(source.shape, "w")
    terms = [window[axis] if axis in along else at for axis, at in enumerate(over)]
    share = shares(source.tensor, source.at(over), source.at(terms), name, build.define)
    return Open(name, over, share, source.order, source.dtype)

"""The operators that reduce along axes: products of matrices, means and normalisations."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...ir.index import product
from ...ir.ops import is_float
from ...lang.algorithm import functions as fn
from ...lang.algorithm.tensors import border
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import Axis, Expr, axes, wrap_extent
from .model import GEMM_OF_ANY_RANK, Node
from .pointwise import combine, layer_type
from .shapes import axis_of, broadcast, fixed, integers, planar, shown
from .values import Builder, Open, Reshaped, Stored, Value, axes_for, shape_of, stretched

_WIDEST_WINDOW = 2**20


def matmul(build: Builder, node: Node, left: Value, right: Value) -> Value:
    return _product(build, node, left, right, False, False)


def gemm(build: Builder, node: Node, left: Value, right: Value, bias: Value | None = None) -> Value:
    if (len(left.shape) != 2 and build.opset < GEMM_OF_ANY_RANK) or len(right.shape) != 2:
        raise AlgorithmError(f"it multiplies matrices, not {shown(shape_of(left))} and {shown(shape_of(right))}")
    dtype, alpha, beta = layer_type(left, right, bias), node.get("alpha"), node.get("beta")
    total = _product(build, node, left, right, bool(node.get("transA")), bool(node.get("transB")))
    if bias is None or beta == 0:
        return replace(total, value=_weighted_sum(dtype, [alpha], total.value))
    if broadcast(total.shape, shape_of(bias)) != total.shape:
        raise AlgorithmError(f"a bias of shape {shown(shape_of(bias))} does not fit its result, {shown(total.shape)}")
    return combine(build, node, functools.partial(_weighted_sum, dtype, [alpha, beta]), dtype, total, bias, role="bias")


def _weighted_sum(dtype: DType, factors: Sequence[float], *terms: Expr) -> Expr:
    """Integers stay integers under whole factors. Under others they are float64, as in ONNX's reference."""
    numbers: Sequence[Expr | float] = factors
    if not is_float(dtype):
        if all(factor.is_integer() for factor in factors):
            numbers = [fn.cast(np.uint64(int(factor) % 2**64).astype(dtype), dtype) for factor in factors]
        else:
            terms = tuple(fn.cast(term, "float64") for term in terms)
    scaled = (term if factor == 1 else term * number for term, factor, number in zip(terms, factors, numbers))
    return functools.reduce(operator.add, scaled)


def _product(build: Builder, node: Node, left: Value, right: Value, turn_left: bool, turn_right: bool) -> Open:
    """A matrix product. Both factors are stored with the summed axis last."""
    dtype = layer_type(left, right)
    orders = [planar(len(value.shape)) for value in (left, right)]
    orders = [(*o[:-2], *o[:-3:-1]) if turn else o for o, turn in zip(orders, (turn_left, not turn_right))]
    a, b = (tuple(shape_of(value)[axis] for axis in order) for value, order in zip((left, right), orders))
    if not (a and b) or a[-1] != b[-1]:
        raise AlgorithmError(f"the shapes {shown(shape_of(left))} and {shown(shape_of(right))} cannot be multiplied")
    if isinstance(left, Reshaped) and isinstance(right, np.ndarray) and len(a) == len(b) == 2 and not turn_left:
        left, right = _as_it_lies(build, left, right.transpose(orders[1]))
        orders[1] = planar(2)
    rows = build.factor(left, orders[0], f"{node.name}_rows", dtype)
    columns = build.factor(right, orders[1], f"{node.name}_weights", dtype)
    batch = axes(**{f"b{d}": wrap_extent(length) for d, length in enumerate(broadcast(a[:-2], b[:-2]))})
    n, f = (axes(**{name: wrap_extent(s[-2])}) if len(s) > 1 else () for name, s in (("n", a), ("f", b)))
    (k,) = axes(k=wrap_extent(a[-1]))
    term = columns[(*stretched(batch, b[:-2]), *f, k)] * rows[(*stretched(batch, a[:-2]), *n, k)]
    over = (*batch, *n, *f)
    return Open(node.name, over, fn.sum(term, k), planar(len(over)), dtype, product=True)


def _as_it_lies(build: Builder, rows: Reshaped, weights: NDArray[Any]) -> tuple[Value, Value]:
    """Images are flattened with their channels last, and the weights are put in that order instead."""
    source = rows.source
    if source.shape[:1] != rows.shape[:1] or source.order[:1] != (0,):
        return rows, weights
    images = weights.reshape(len(weights), *fixed(source.shape[1:], "a flattened image's size"))
    return build.reshape(rows, source.order), images.transpose(source.order).reshape(weights.shape)


def global_average_pool(build: Builder, node: Node, image: Value) -> Value:
    return _mean(build, node, image, range(2, len(image.shape)), keep=True)


def reduce_mean(build: Builder, node: Node, value: Value, listed: Value | None = None) -> Value:
    rank, named = len(value.shape), node.get("axes") if listed is None else integers(listed, "axes")
    if not named and node.get("noop_with_empty_axes"):
        return value
    return _mean(build, node, value, [axis_of(axis, rank) for axis in named or range(rank)], node.get("keepdims"))


def _mean(build: Builder, node: Node, value: Value, along: Sequence[int], keep: bool) -> Open:
    source = build.stored(value, f"{node.name}_values")
    shape, summed = source.shape, [axis for axis in source.order if axis in along]
    window = axes_for(shape, "w")
    over = axes_for(tuple(product(()) if axis in summed else length for axis, length in enumerate(shape)))
    element = source[[window[axis] if axis in summed else at for axis, at in enumerate(over)]]
    terms, count = [window[axis] for axis in summed], wrap_extent(product(shape[axis] for axis in summed))
    mean = fn.sum(element, terms) / count if is_float(source.dtype) else _whole_mean(element, terms, count)
    kept = [axis for axis in range(len(shape)) if keep or axis not in summed]
    order = tuple(kept.index(axis) for axis in source.order if axis in kept)
    return Open(node.name, tuple(over[axis] for axis in kept), mean, order, source.dtype)


def _whole_mean(element: Expr, terms: Sequence[Axis], count: Expr | int) -> Expr:
    """The mean of integers: exact, and rounded towards zero.

    Quotients and remainders are summed apart, since no type holds the whole sum.
    """
    wide = "uint64" if element.dtype.kind == "u" else "int64"
    element, divisor = fn.cast(element, wide), fn.cast(count, wide)
    rest = fn.sum(element % divisor, terms)
    floor = fn.sum(element // divisor, terms) + rest // divisor
    return floor if wide == "uint64" else fn.select((floor < 0) & (rest % divisor != 0), floor + 1, floor)


def response_norm(build: Builder, node: Node, image: Value) -> Value:
    if len(image.shape) < 2 or not 0 < (size := node.get("size")) <= _WIDEST_WINDOW:
        raise AlgorithmError(f"it cannot take {node.get('size')} channels at a time of {shown(shape_of(image))}")
    source = build.stored(image, f"{node.name}_image")
    over, (wc,) = axes_for(source.shape), axes(wc=size)
    point = (over[0], over[1] + wc - (size - 1) // 2, *over[2:])
    neighbour = border(source.tensor, "constant")[tuple(point[axis] for axis in source.order)]
    alpha, beta, bias = map(node.get, ("alpha", "beta", "bias"))
    base = fn.sum(neighbour * neighbour, wc) * (alpha / size) + bias
    # A general power spends most of its instructions on signs and extremes, which a positive bias rules out.
    scale = fn.exp(fn.log(base) * -beta) if bias > 0 <= alpha else base**-beta
    return Open(node.name, over, source[over] * scale, source.order, source.dtype)


def softmax(build: Builder, node: Node, value: Value) -> Value:
    """A softmax. Before opset 13, it runs over all the axes from `axis` on."""
    rank, single = len(value.shape), build.opset >= 13
    first = axis_of(node.get("axis"), rank)
    # A rounded score of 10 would move its share by a per cent.
    source: Stored = build.stored(value, f"{node.name}_scores", wide=True)
    over, window = axes_for(source.shape), axes_for(source.shape, "w")
    along = [axis for axis in source.order if axis == first or (axis > first and not single)]
    rest, terms = tuple(over[axis] for axis in source.order if axis not in along), [window[axis] for axis in along]
    element = source[[window[axis] if axis in along else at for axis, at in enumerate(over)]]
    top = build.define(f"{node.name}_top", rest, fn.max(fn.cast(element, widened(source.dtype)), terms))
    total = build.define(f"{node.name}_total", rest, fn.sum(fn.exp(element - top[rest]), terms))
    return Open(node.name, over, fn.exp(source[over] - top[rest]) / total[rest], source.order, source.dtype)

"""ATen's convolutions, pools, products, reductions and normalisations, forward and back."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import schedconv as sc

from ....errors import AlgorithmError
from ....ir.ops import is_float
from ....library.windows import Slide
from ...graph import norms, reductions, resampling, views, windows
from ...graph.gradients import gradient
from ...graph.pointwise import arithmetic, cast
from ...graph.products import matmul
from ...graph.shapes import Order, as_shape, axes_of, axis_of, channels_last, planar
from ...graph.values import Open, Value, shape_of
from .pointwise import Op, Write

Numbers = Sequence[Any] | int


def _slides(op: Op, image: Value, rank: int, *options: Numbers, ceil: bool = False) -> list[Slide]:
    """From the taps, the strides, the padding and the dilation."""
    if len(lengths := windows.plane_of(image)) != rank:
        raise AlgorithmError("its input has no batch axis")
    taps, strides, pads, gaps = ((op.build.sizes.fixed(np.ravel(each).tolist()) * rank)[:rank] for each in options)
    return list(map(Slide, lengths, taps, strides or taps, zip(pads, pads), gaps, [ceil] * rank))


def _conv(op: Op, image: Value, weights: Value, *options: Any) -> Open:
    stride, padding, dilation, transposed, extras, groups = options
    slides = _slides(op, image, rank := len(weights.shape) - 2, shape_of(weights)[2:], stride, padding, dilation)
    more = (op.build.sizes.fixed(extras) * rank)[:rank] if transposed else None
    return windows.conv(op.build, op.name, image, weights, slides, op.build.sizes.fixed([groups])[0], more)


def _convolution(op: Op, image: Value, weights: Value, bias: Value | None, *options: Any) -> Value:
    return windows.biased(op.build, op.name, _conv(op, image, weights, *options), bias)


def _convolution_backward(op: Op, adjoint: Value, image: Value, weights: Value, bias: Any, *options: Any) -> Any:
    *settings, _ = options
    build, rank, layer = op.build, len(image.shape), lambda *factors: _conv(op, factors[0], factors[1], *settings)
    kind, adjoint = windows.kind_of(image, settings[-1]), build.shared(adjoint, op.name)
    found = [
        gradient(build, f"{op.name}_{role}", layer, (image, weights), n, adjoint, channels_last(rank), kind)
        if op.wanted[n]
        else None
        for n, role in enumerate(("image", "weights"))
    ]
    if op.wanted[2]:
        found.append(
            reductions.reduce(build, f"{op.name}_bias", adjoint, [0, *range(2, rank)], False, reductions.total)
        )
    return tuple(found)


def _max_pool(
    rank: int,
    op: Op,
    image: Value,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    dilation: Numbers = 1,
    ceil: bool = False,
) -> Any:
    slides = _slides(op, image, rank, size, stride, padding, dilation, ceil=ceil)
    return windows.max_pool(op.build, op.name, image, slides, op.wanted[1])


def _max_pool_backward(rank: int, op: Op, adjoint: Value, image: Value, *options: Any) -> Value:
    *window, ceil, places = options
    slides = _slides(op, image, rank, *window, ceil=ceil)
    return _back(lambda op, x: windows.at_places(op.build, op.name, x, slides, places), op, adjoint, image)


def _average_pool(
    rank: int,
    op: Op,
    image: Value,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    ceil: bool = False,
    padded: bool = True,
    divisor: int | None = None,
) -> Value:
    slides = _slides(op, image, rank, size, stride, padding, 1, ceil=ceil)
    return windows.average_pool(op.build, op.name, image, slides, padded, divisor)


def _adaptive_pool(rank: int, op: Op, image: Value, size: Any) -> Value:
    if len(image.shape) != rank + 2:
        raise AlgorithmError("its input has no batch axis")
    return windows.adaptive_pool(op.build, op.name, image, as_shape(size))


def _adaptive_pool_backward(rank: int, op: Op, adjoint: Value, image: Value) -> Value:
    return _back(partial(_adaptive_pool, rank), op, adjoint, image, shape_of(adjoint)[-rank:])


def _back(forward: Write, op: Op, adjoint: Value, image: Value, *options: Any) -> Value:
    """The gradient of a pool."""
    found = op.build.opened(adjoint, op.name)
    order: Order = found.order if found.order == planar(len(found.axes)) else channels_last(len(found.axes))
    return gradient(op.build, op.name, lambda x: forward(op, x, *options), [image], 0, found, order)


def _grid_sample(op: Op, image: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    kind, border = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return resampling.grid_sample(op.build, op.name, image, grid, kind, border, corners, rounds_last=True)


def _product(op: Op, left: Value, right: Value) -> Value:
    return matmul(op.build, op.name, left, right)


def _addmm(op: Op, bias: Value, left: Value, right: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    total = _product(op, left, right)
    if alpha == beta == 1:
        return arithmetic(op.build, op.name, operator.add, op.dtype, total, bias)
    if beta == 0:  # and a NaN in the bias does not spread
        return op.combine(operator.mul, total, alpha)
    return op.combine(lambda t, b, x, y: t * x + b * y, total, bias, alpha, beta)


def _along(value: Value, dims: Numbers | None) -> list[int]:
    rank, listed = len(value.shape), [dims] if isinstance(dims, int) else dims
    return sorted(axes_of(listed, rank)) if listed and rank else list(range(rank))


def _reduce(
    by: reductions.Reducer, op: Op, value: Value, dim: Numbers | None = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    source = cast(op.build, op.name, value, op.dtype)
    return reductions.reduce(op.build, op.name, source, _along(value, dim), keepdim, by)


def _any(op: Op, value: Value, dim: Numbers | None = None, keepdim: bool = False) -> Value:
    """Whether any element is not zero. For uint8 the answer is of that type."""
    return _reduce(reductions.largest, op, cast(op.build, op.name, value, np.dtype(bool)), dim, keepdim)


def _place(find: Callable[..., sc.Expr], op: Op, value: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not value.shape:
        value = views.reshape(op.build, op.name, value, as_shape([-1]))
    found = reductions.place_of_extreme(op.build, op.name, value, axis_of(dim or 0, len(value.shape)), False, find)
    return views.with_shape(op.build, op.name, found, op.shape)


def _extreme(
    by: reductions.Reducer,
    find: Callable[..., sc.Expr],
    op: Op,
    value: Value,
    dim: int | None = None,
    keepdim: bool = False,
) -> Any:
    value = op.build.shared(value, op.name)
    found = _reduce(by, op, value, dim, keepdim)
    return found, _place(find, op, value, dim, keepdim) if any(op.wanted[1:]) else None


def _var_mean(
    op: Op, value: Value, dim: Numbers | None = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    terms, mean, variance = norms.moments(op.build, op.name, value, _along(value, dim))
    if correction != 0:
        count = sc.cast(terms.count, variance.dtype)
        freedom = sc.maximum(count - (1 if correction is None else correction), 0)
        variance = terms.result(variance.name, variance.value * count / freedom, variance.dtype)
    return tuple(views.with_shape(op.build, op.name, op.result(each), op.shape) for each in (variance, mean))


def _softmax(log: bool, op: Op, value: Value, dim: int, half_to_float: bool) -> Value:
    return norms.softmax(op.build, op.name, op.result(value), _along(value, dim), log)


def _batch_norm(
    op: Op, value: Value, gain: Any, offset: Any, mean: Value, variance: Value, momentum: Any, epsilon: Any
) -> Any:
    """Its other results are empty, or on a GPU the mean and the inverse of the deviation, which nothing reads."""
    if not isinstance(epsilon, float) or not is_float(value.dtype):
        raise AlgorithmError("its epsilon is open, or its input is no float")
    shape = op.build.sizes.fixed(shape_of(mean))
    gain, offset = (np.full(shape, n, np.float32) if each is None else each for each, n in ((gain, 1), (offset, 0)))
    result = norms.batch_norm(op.build, op.name, value, gain, offset, mean, variance, epsilon=epsilon)
    return result, *[np.zeros(0, np.float32)] * 2


LAYERS: dict[str, Write] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices_backward": partial(_max_pool_backward, n) for n in (2, 3)},
    **{f"avg_pool{n}d": partial(_average_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d_backward": partial(_back, partial(_average_pool, n)) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": partial(_adaptive_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d_backward": partial(_adaptive_pool_backward, n) for n in (2, 3)},
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    **dict.fromkeys(("mm", "bmm"), _product),
    "addmm": _addmm,
    "sum": partial(_reduce, reductions.total),
    "mean": partial(_reduce, reductions.mean),
    "any": _any,
    "amax": partial(_reduce, reductions.largest),
    "amin": partial(_reduce, reductions.least),
    "argmax": partial(_place, sc.argmax),
    "argmin": partial(_place, sc.argmin),
    "max": partial(_extreme, reductions.largest, sc.argmax),
    "min": partial(_extreme, reductions.least, sc.argmin),
    **dict.fromkeys(("var", "var_mean"), _var_mean),
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "_native_batch_norm_legit_no_training": _batch_norm,
}

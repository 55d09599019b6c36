"""ATen's operators that make or move elements. Tracing has worked out the shapes of their results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import schedconv as sc

from ....errors import AlgorithmError
from ....ir.index import Index, index, product
from ....lang.algorithm.values import wrap_extent
from ....lang.arrays import is_torch_type
from ....library.parts import replaced
from ...graph import views
from ...graph.gradients import gradient
from ...graph.pointwise import combine
from ...graph.shapes import Order, Shape, as_shape, axis_of, order_by, planar, strides_of
from ...graph.values import Open, Value, axes_for, order_of, shape_of
from .pointwise import Op, Write

_END = 2**62


def _full(op: Op, like: Any, fill: Any = None, **options: Any) -> Value:
    return views.expand(op.build, op.name, op.result(op.tensor(like if fill is None else fill)), op.shape)


def _arange(op: Op, *bounds: Any, **options: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    exact = np.dtype("int64" if op.dtype.kind in "iu" else "float64")
    parts = views.counting(op.build, op.name, op.shape[0]), op.tensor(start, exact), op.tensor(step, exact)
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.asarray(parts[1] + parts[0] * parts[2]).astype(op.dtype)  # type: ignore[operator]
    return op.result(combine(op.build, op.name, lambda n, first, gap: first + n * gap, exact, *parts))


def _reshape(op: Op, value: Value, *size: Any, **options: Any) -> Value:
    if any(map(is_torch_type, size)):
        raise AlgorithmError("it reads the bits of one type as another")
    return views.with_shape(op.build, op.name, value, op.shape)


def _first(op: Op, value: Value, axis: int, start: Any) -> Index:
    sizes, length, start = op.build.sizes, shape_of(value)[axis], index(start or 0)
    return sizes.clamp(start + length if sizes.less(start, 0) else start, 0, length)


def _slice(op: Op, value: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    axis, (gap,) = axis_of(dim, len(op.shape)), op.build.sizes.fixed([step])
    return views.sliced(op.build, op.name, value, axis, _first(op, value, axis, start), op.shape[axis], gap)


def _select(op: Op, value: Value, dim: int, at: Any) -> Value:
    axis = axis_of(dim, len(value.shape))
    return _reshape(op, views.sliced(op.build, op.name, value, axis, _first(op, value, axis, at), index(1)))


def _slice_scatter(
    op: Op, base: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    axis, (gap,) = axis_of(dim, len(op.shape)), op.build.sizes.fixed([step])
    source, over = op.build.stored(op.result(part), f"{op.name}_part"), axes_for(op.shape)
    offset = over[axis] - wrap_extent(_first(op, base, axis, start))
    inside = (offset >= 0) & (offset % gap == 0) & (offset // gap < wrap_extent(source.shape[axis]))
    element = source.bordered(replaced([None] * len(over), axis, "constant"))[replaced(over, axis, offset // gap)]
    value = sc.select(inside, element, op.build.readable(base, op.name)[over])
    return Open(op.name, over, value, source.order, op.dtype)


def _flip(op: Op, value: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(dim, len(op.shape)) for dim in dims):
        value = views.between(op.build, op.name, value, axis, index(_END), index(-_END), -1)
    return value


def _cat(op: Op, parts: Sequence[Value], dim: int = 0) -> Value:
    found = [op.result(part) for part in parts if len(part.shape) == len(op.shape)]
    return views.concat(op.build, op.name, found, axis_of(dim, len(op.shape)))


def _repeat(op: Op, value: Value, repeats: Sequence[Any]) -> Value:
    whole = views.unsqueeze(op.build, op.name, value, range(len(repeats) - len(value.shape)))
    return views.tile(op.build, op.name, whole, as_shape(repeats))


def _pad(mode: str, op: Op, value: Value, amounts: Sequence[Any], fill: Any = 0) -> Value:
    numbers = [*op.build.sizes.fixed(amounts), *[0] * (2 * len(value.shape) - len(amounts))]
    return views.pad(op.build, op.name, value, list(zip(numbers[::2], numbers[1::2]))[::-1], mode, fill)


def _pad_backward(mode: str, op: Op, adjoint: Value, value: Value, amounts: Sequence[Any]) -> Value:
    order = order_of(adjoint := op.build.opened(adjoint, op.name))
    return gradient(op.build, op.name, lambda x: _pad(mode, op, x, amounts), [value], 0, adjoint, order)


def _index(op: Op, value: Value, places: Sequence[Value | None]) -> Value:
    if any(at is not None and at.dtype == np.uint8 for at in places):
        raise AlgorithmError("its indices are a mask")
    return views.indexed(op.build, op.name, value, places)


def _index_put(op: Op, base: Value, places: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    """Adding at some places is the gradient of reading there."""
    if not accumulate or op.dtype.kind in "biu":
        raise AlgorithmError("it overwrites, or adds integers")
    read = partial(_index, op, places=places)
    adjoint = op.build.opened(views.expand(op.build, op.name, values, shape_of(read(base))), op.name)
    order = adjoint.order if len(adjoint.order) == len(op.shape) else planar(len(op.shape))
    return op.combine(lambda a, b: a + b, gradient(op.build, op.name, read, [base], 0, adjoint, order), base)


def _dense_order(op: Op, shape: Shape, strides: Shape) -> Order:
    """The order of axes that fill their memory, from its start."""
    *steps, offset = strides
    order = order_by([0 if length == 1 else op.build.sizes.hint(step) for length, step in zip(shape, steps)])
    pairs = zip(shape, steps, strides_of(shape, order))
    if offset != 0 or not all(length == 1 or op.build.sizes.equal(a, b) for length, a, b in pairs):
        raise AlgorithmError("its tensor has gaps or repeats in memory")
    return order


def _restrided(op: Op, value: Value, strides: Shape, shape: Shape, new: Shape) -> Value:
    """The memory of a value with these strides, read with others."""
    before, after = _dense_order(op, shape_of(value), strides), _dense_order(op, shape, new)
    if not op.build.sizes.equal(product(shape), product(shape_of(value))):
        raise AlgorithmError("it takes only a part of its tensor's memory")
    live = [
        [(axis, own[axis]) for axis in order if own[axis] != 1]
        for own, order in ((shape_of(value), before), (shape, after))
    ]
    if shape == shape_of(value) and live[0] == live[1]:
        return value
    flat = views.with_shape(
        op.build, op.name, views.transpose(op.build, op.name, value, before), tuple(shape[d] for d in after)
    )
    return views.transpose(op.build, op.name, flat, [after.index(axis) for axis in range(len(shape))])


def _as_strided(op: Op, value: Value, size: Any, stride: Any, offset: Any = None) -> Value:
    return _restrided(op, value, op.strides(), op.shape, as_shape([*stride, offset or 0]))


def _as_strided_scatter(op: Op, base: Value, part: Value, size: Any, stride: Any, offset: Any = None) -> Value:
    return _restrided(op, op.result(part), as_shape([*stride, offset or 0]), op.shape, op.strides())


_PADS = {
    f"{name}_pad{rank}d": mode
    for name, mode in (("reflection", "mirror"), ("replication", "nearest"))
    for rank in (1, 2, 3)
}
VIEWS: dict[str, Write] = {
    **dict.fromkeys(("full", "full_like", "scalar_tensor"), _full),
    "arange": _arange,
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"), _reshape),
    "permute": lambda op, value, dims: views.transpose(op.build, op.name, value, dims),
    "expand": lambda op, value, size, implicit=False: views.expand(op.build, op.name, value, op.shape),
    "slice": _slice,
    "select": _select,
    "slice_scatter": _slice_scatter,
    "split_with_sizes": lambda op, value, sizes, dim=0: views.split(
        op.build, op.name, value, axis_of(dim, len(op.shape)), as_shape(sizes)
    ),
    "flip": _flip,
    "cat": _cat,
    "repeat": _repeat,
    "constant_pad_nd": partial(_pad, "constant"),
    **{name: partial(_pad, mode) for name, mode in _PADS.items()},
    **{f"{name}_backward": partial(_pad_backward, mode) for name, mode in _PADS.items()},
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "index_select": lambda op, value, dim, places: _reshape(
        op, _index(op, value, [*[None] * axis_of(dim, len(op.shape)), places])
    ),
    "embedding": lambda op, table, places, *options: _index(op, table, [places]),
    "gather": lambda op, value, dim, places, sparse_grad=False: views.taken_along(
        op.build, op.name, value, places, axis_of(dim, len(op.shape))
    ),
    "as_strided": _as_strided,
    "as_strided_scatter": _as_strided_scatter,
}

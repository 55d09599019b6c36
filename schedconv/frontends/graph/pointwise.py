"""The operators that combine or move single elements."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError, listing
from ...ir.expr import DType
from ...ir.index import index
from ...ir.ops import is_float
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import wrap_extent
from .folding import scale_and_shift
from .shapes import Shape, as_shape, axis_of, broadcast, fixed, planar, shown
from .values import Builder, Open, Reshaped, Stored, Value, axes_for, order_of, shape_of, stretched


def combine(
    build: Builder, name: str, function: Callable[..., sc.Expr], dtype: DType, *operands: Value, role: str = "constant"
) -> Open:
    """Goes on with the expression of an open operand that has the result's shape, and reads the others."""
    shape = broadcast(*map(shape_of, operands))
    whole = [build.opened(v, name) if isinstance(v, Reshaped) else v for v in operands]
    hosts = [value for value in whole if isinstance(value, Open) and value.shape == shape]
    if (host := max(hosts, key=lambda value: (value.product, value.reduces), default=None)) is None:
        orders = [order_of(v) for v in whole if len(v.shape) == len(shape) and not isinstance(v, np.ndarray)]
        host = Open(name, axes_for(shape), sc.cast(0, dtype), next(iter(orders), planar(len(shape))), dtype)
    elements = [host.value if value is host else _element(build, host, value, role) for value in whole]
    return replace(host, value=function(*elements), dtype=dtype)


def _element(build: Builder, host: Open, value: Value, role: str) -> sc.Expr:
    point = host.axes
    if isinstance(value, Open) and not value.reduces and value.shape == host.shape:
        return value[point]
    if not isinstance(value, np.ndarray):
        return build.stored(value, host.name)[stretched(point, shape_of(value))]
    if value.size == 1:
        return sc.cast(np.asarray(value, widened(value.dtype)).item(), widened(value.dtype))
    skipped = len(point) - value.ndim
    live = [axis for axis in host.order if axis >= skipped and value.shape[axis - skipped] != 1]
    elements = value.squeeze().transpose([sorted(live).index(axis) for axis in live])
    return build.constant(f"{host.name}_{role}", elements, value.dtype)[tuple(point[axis] for axis in live)]


def common_type(*operands: Value | None) -> DType:
    types = dict.fromkeys(value.dtype for value in operands if value is not None)
    if len(types) > 1:
        raise AlgorithmError(f"its inputs must have one type, and have {listing(types)}")
    return next(iter(types))


def layer_type(values: Value, *weights: Value | None) -> DType:
    """The type of a layer's operands.

    Constant floats may be of any width, since folded ones are wider than a 16-bit model's.
    """

    def may_differ(each: Value | None) -> bool:
        return isinstance(each, np.ndarray) and is_float(each.dtype) and is_float(values.dtype)

    return common_type(values, *(each for each in weights if not may_differ(each)))


def batch_norm(build: Builder, name: str, value: Value, *statistics: Value, epsilon: float) -> Value:
    channels = (*shape_of(value), index(1), index(1))[1]
    if wrong := [shown(shape_of(each)) for each in statistics if shape_of(each) != (channels,)]:
        raise AlgorithmError(f"its input has shape {shown(shape_of(value))}, which statistics of {wrong[0]} do not fit")
    column = (channels, *as_shape([1] * (len(value.shape) - 2)))
    columns = [with_shape(name, each, column) for each in statistics]
    if len(known := [each for each in columns if isinstance(each, np.ndarray)]) == len(columns):
        factors = (part.astype(widened(value.dtype)) for part in scale_and_shift(epsilon, *known))
        return combine(build, name, lambda element, scale, shift: element * scale + shift, value.dtype, value, *factors)

    def normalised(element: sc.Expr, gain: sc.Expr, offset: sc.Expr, mean: sc.Expr, variance: sc.Expr) -> sc.Expr:
        return (element - mean) / sc.sqrt(variance + epsilon) * gain + offset

    return combine(build, name, normalised, value.dtype, value, *columns)


def with_shape(name: str, value: Value, shape: Shape) -> Value:
    if isinstance(value, np.ndarray):
        return value.reshape(fixed(shape, "a constant's shape"))
    source = value.source if isinstance(value, Reshaped) else value
    return source if source.shape == shape else Reshaped(name, source, shape)


def concat(build: Builder, name: str, *parts: Value, axis: int) -> Value:
    dtype, found = common_type(*parts), [shape_of(part) for part in parts]
    axis = axis_of(axis, len(found[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in found}) > 1:
        raise AlgorithmError(f"the shapes {listing(map(shown, found))} differ on axes other than {axis}")
    *starts, end = accumulate((shape[axis] for shape in found), initial=index(0))
    over = axes_for((*found[0][:axis], end, *found[0][axis + 1 :]))
    sources = [build.stored(part, f"{name}_part") for part in parts]

    def element(source: Stored, start: sc.Expr | int) -> sc.Expr:
        # A select reads both of its sides, so each needs a border.
        point = (*over[:axis], over[axis] - start, *over[axis + 1 :])
        bordered = sc.border(source.tensor, ["constant" if each == axis else None for each in source.order])
        return bordered[source.at(point)]

    value = element(sources[0], 0)
    for source, start in zip(sources[1:], map(wrap_extent, starts[1:])):
        value = sc.select(over[axis] < start, value, element(source, start))
    return Open(name, over, value, sources[0].order, dtype)

"""The operators that combine or move single elements."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np

from ...errors import AlgorithmError, listing
from ...ir.expr import DType
from ...ir.index import index
from ...ir.ops import is_float
from ...lang.algorithm import functions as fn
from ...lang.algorithm.tensors import border
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import Expr, wrap_extent
from . import shapes
from .folding import scale_and_shift
from .model import Node
from .shapes import axis_of, broadcast, integers, planar, shown
from .values import Builder, Open, Reshaped, Stored, Value, axes_for, order_of, shape_of, stretched


def combine(
    build: Builder, node: Node, function: Callable[..., Expr], dtype: DType, *operands: Value, role: str = "constant"
) -> Open:
    """Goes on with the expression of an open operand that has the result's shape, and reads the others."""
    shape = broadcast(*map(shape_of, operands))
    whole = [build.opened(v, node.name) if isinstance(v, Reshaped) else v for v in operands]
    hosts = [value for value in whole if isinstance(value, Open) and value.shape == shape]
    if (host := max(hosts, key=lambda value: (value.product, value.reduces), default=None)) is None:
        orders = [order_of(v) for v in whole if len(v.shape) == len(shape) and not isinstance(v, np.ndarray)]
        host = Open(node.name, axes_for(shape), fn.cast(0, dtype), next(iter(orders), planar(len(shape))), dtype)
    elements = [host.value if value is host else _element(build, host, value, role) for value in whole]
    return replace(host, value=function(*elements), dtype=dtype)


def _element(build: Builder, host: Open, value: Value, role: str) -> Expr:
    point = host.axes
    if isinstance(value, Open) and not value.reduces and value.shape == host.shape:
        return value[point]
    if not isinstance(value, np.ndarray):
        return build.stored(value, host.name)[stretched(point, shape_of(value))]
    if value.size == 1:
        return fn.cast(np.asarray(value, widened(value.dtype)).item(), widened(value.dtype))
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


def add(build: Builder, node: Node, *terms: Value) -> Value:
    return combine(build, node, lambda *elements: functools.reduce(operator.add, elements), common_type(*terms), *terms)


def multiply(build: Builder, node: Node, left: Value, right: Value) -> Value:
    return combine(build, node, operator.mul, common_type(left, right), left, right)


def relu(build: Builder, node: Node, value: Value) -> Value:
    return combine(build, node, lambda element: fn.maximum(element, 0), value.dtype, value)


def sigmoid(build: Builder, node: Node, value: Value) -> Value:
    return combine(build, node, lambda element: 1 / (1 + fn.exp(-element)), value.dtype, value)


def clip(build: Builder, node: Node, value: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Clamps a value.

    A float's bounds are finite by default: those of float32 while they are attributes, and later its own type's.
    """
    dtype = common_type(value, low, high)
    for step, bound, name in ((fn.maximum, low, "min"), (fn.minimum, high, "max")):
        if name in node.attributes:
            bound = np.array(node.get(name), np.float32)
        elif bound is None and is_float(dtype):
            bound = np.array(getattr(ml_dtypes.finfo(dtype), name), dtype)  # type: ignore[no-untyped-call]
        if bound is not None:
            if any(length != 1 for length in shape_of(bound)) or len(bound.shape) > max(len(value.shape), 1):
                raise AlgorithmError(f"its {name} must be one number, and has shape {shown(shape_of(bound))}")
            value = combine(build, node, step, dtype, value, with_shape(build, node, bound, ()))
    return value


def batch_norm(build: Builder, node: Node, value: Value, *statistics: Value) -> Value:
    if node.get("training_mode") or any(node.outputs[1:]):
        raise AlgorithmError("it is in training mode; export the model for inference")
    channels = (*shape_of(value), index(1), index(1))[1]
    if wrong := [shown(shape_of(each)) for each in statistics if shape_of(each) != (channels,)]:
        raise AlgorithmError(f"its input has shape {shown(shape_of(value))}, which statistics of {wrong[0]} do not fit")
    column = (channels, *shapes.as_shape([1] * (len(value.shape) - 2)))
    columns = [with_shape(build, node, each, column) for each in statistics]
    if len(known := [each for each in columns if isinstance(each, np.ndarray)]) == len(columns):
        factors = (part.astype(widened(value.dtype)) for part in scale_and_shift(node, *known))
        return combine(build, node, lambda element, scale, shift: element * scale + shift, value.dtype, value, *factors)

    def normalised(element: Expr, gain: Expr, offset: Expr, mean: Expr, variance: Expr) -> Expr:
        return (element - mean) / fn.sqrt(variance + node.get("epsilon")) * gain + offset

    return combine(build, node, normalised, value.dtype, value, *columns)


def identity(build: Builder, node: Node, value: Value) -> Value:
    return value


def dropout(build: Builder, node: Node, value: Value, ratio: Any = None, training: Any = None) -> Sequence[Value]:
    if training is not None and (not isinstance(training, np.ndarray) or training.any()):
        raise AlgorithmError("it is in training mode; export the model for inference")
    dtype, shape = np.dtype(bool) if build.opset >= 10 else value.dtype, shape_of(value)
    return value, Open(f"{node.name}_mask", axes_for(shape), fn.cast(1, dtype), planar(len(shape)), dtype)


def with_shape(build: Builder, node: Node, value: Value, shape: shapes.Shape) -> Value:
    if isinstance(value, np.ndarray):
        return value.reshape(shapes.fixed(shape, "a constant's shape"))
    source = value.source if isinstance(value, Reshaped) else value
    return source if source.shape == shape else Reshaped(node.name, source, shape)


def flatten(build: Builder, node: Node, value: Value) -> Value:
    return with_shape(build, node, value, shapes.flattened(shape_of(value), node.get("axis")))


def reshape(build: Builder, node: Node, value: Value, shape: Value) -> Value:
    wanted = shapes.reshaped(shape_of(value), integers(shape, "shape"), node.get("allowzero", False))
    return with_shape(build, node, value, wanted)


def concat(build: Builder, node: Node, *parts: Value) -> Value:
    dtype, found = common_type(*parts), [shape_of(part) for part in parts]
    axis = axis_of(node.get("axis"), len(found[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in found}) > 1:
        raise AlgorithmError(f"the shapes {listing(map(shown, found))} differ on axes other than {axis}")
    *starts, end = accumulate((shape[axis] for shape in found), initial=index(0))
    over = axes_for((*found[0][:axis], end, *found[0][axis + 1 :]))
    sources = [build.stored(part, f"{node.name}_part") for part in parts]

    def element(source: Stored, start: Expr | int) -> Expr:
        # A select reads both of its sides, so each needs a border.
        point = (*over[:axis], over[axis] - start, *over[axis + 1 :])
        bordered = border(source.tensor, ["constant" if each == axis else None for each in source.order])
        return bordered[tuple(point[each] for each in source.order)]

    value = element(sources[0], 0)
    for source, start in zip(sources[1:], map(wrap_extent, starts[1:])):
        value = fn.select(over[axis] < start, value, element(source, start))
    return Open(node.name, over, value, sources[0].order, dtype)

"""The operators that combine single elements."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

import schedconv as sc

from ...ir.expr import Buffer, DType
from ...ir.ops import is_float
from ...lang.algorithm.pipeline import reads
from ...lang.algorithm.types import INT32, widened
from .builder import Builder
from .model import Array
from .shapes import Shape, channels_last, planar
from .values import Foldable, Open, Point, Reshaped, Value, axes_for, compact, shape_of
from .views import with_shape

_MOST_VECTORS = 2  # that join a product's store at once. Each takes registers for all of a thread's filters


def combine(
    build: Builder, name: str, function: Callable[..., sc.Expr], dtype: DType, *operands: Value, role: str = "constant"
) -> Value:
    """Goes on with the expression of an open operand that has the result's shape, and reads the others."""
    shape = build.sizes.broadcast(*map(shape_of, operands))
    if sources := _before_reshape(build, name, operands, shape):
        return with_shape(build, name, combine(build, name, function, dtype, *sources, role=role), shape)
    whole = [not isinstance(value, np.ndarray) and value.shape == shape for value in operands]
    opened = {value: build.opened(value, name) for value, is_whole in zip(operands, whole) if is_whole}
    operands = tuple(opened[value] if is_whole else value for value, is_whole in zip(operands, whole))
    blank = Open(name, axes_for(shape), sc.cast(0, dtype), _usual_order(operands, shape), dtype)
    host = max(opened.values(), key=_rank, default=blank)
    if host.product and _vectors(operands, host) > _MOST_VECTORS:
        others = (build.stored(host, name) if value is host else value for value in operands)
        return combine(build, name, function, dtype, *others, role=role)
    elements = [_element(build, host, value, role) for value in operands]
    own = name if host.is_view else host.name
    return Open(own, host.axes, function(*elements), host.order, dtype, host.product)


def _vectors(operands: Sequence[Value], host: Open) -> int:
    """How many more arrays of fewer axes the host's store would read."""

    def read(value: Value) -> set[Buffer]:
        found = reads(value.value._node) if isinstance(value, Open) else ()
        return {each.buffer for each in found if sum(length != 1 for length in each.buffer.shape) == 1}

    return len(set().union(*map(read, operands)) - read(host))


def _rank(value: Open) -> tuple[bool, int, bool, bool]:
    return value.product, len(value.sums), value.order != planar(len(value.order)), not value.is_view


def _usual_order(operands: Sequence[Value], shape: Shape) -> tuple[int, ...]:
    orders = (value.order for value in operands if hasattr(value, "order") and len(value.shape) == len(shape))
    return next(orders, planar(len(shape)) if len(shape) < 4 else channels_last(len(shape)))


def _before_reshape(build: Builder, name: str, operands: Sequence[Value], shape: Shape) -> list[Value] | None:
    """The operands in the shape from which one was reshaped, if all can be, and that lets them join its store."""
    waiting = [value for value in operands if isinstance(value, Reshaped) and value.shape == shape]
    if not waiting:
        return None
    # The best source is the same on the way down, so this never turns back.
    summed = sorted(
        (v.source for v in waiting if isinstance(v.source, Open) and v.source.sums), key=_rank, reverse=True
    )
    own_sums = (value for value in operands if isinstance(value, Open) and value.sums and value.shape == shape)
    if any(not summed or _rank(value) >= _rank(summed[0]) for value in own_sums):
        return None
    before, found = (summed[0] if summed else waiting[0].source).shape, []
    for value in operands:
        own = shape_of(value)
        tail = own[next((d for d, length in enumerate(own) if length != 1), len(own)) :]
        if own == shape and (summed or (isinstance(value, Reshaped) and value.source.shape == before)):
            found.append(with_shape(build, name, value, before))
        elif own != shape and (not tail or tail == before[-len(tail) :] == shape[-len(tail) :]):
            found.append(with_shape(build, name, value, tail))
        else:
            return None
    return found


def _element(build: Builder, host: Open, value: Value, role: str) -> sc.Expr:
    if isinstance(value, np.ndarray):
        return _of_constant(build, host, compact(value), role)
    if isinstance(value, Open) and value.shape == host.shape:
        together = value.sums <= host.sums and all(map(operator.is_, value.axes, host.axes))
        return value.value if together else build.readable(value, host.name)[host.axes]
    point = stretched(build, host.axes, shape_of(value))
    return build.readable(build.shared(value, host.name), host.name)[point]


def _of_constant(build: Builder, host: Open, value: Array, role: str) -> sc.Expr:
    if value.size == 1:
        return literal(value)
    skipped = len(host.axes) - value.ndim
    live = [axis for axis in host.order if axis >= skipped and value.shape[axis - skipped] != 1]
    elements = value.squeeze().transpose([sorted(live).index(axis) for axis in live])
    return build.constant(f"{host.name}_{role}", elements, value.dtype)[tuple(host.axes[axis] for axis in live)]


def literal(value: Array) -> sc.Expr:
    dtype = widened(value.dtype) if is_float(value.dtype) else value.dtype
    return sc.cast(np.asarray(value, dtype).item(), dtype)


def stretched(build: Builder, point: Sequence[sc.Axis], shape: Shape) -> Point:
    """Where a tensor of this shape is read, when it is broadcast to the point."""
    pairs = zip(point[len(point) - len(shape) :], shape)
    return [at if length == at._var.extent or not build.sizes.equal(length, 1) else 0 for at, length in pairs]


def cast(build: Builder, name: str, value: Value, dtype: DType) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, np.ndarray) and (is_float(dtype) or not is_float(value.dtype)):
        with np.errstate(all="ignore"):
            return np.broadcast_to(compact(value).astype(dtype), value.shape)
    if isinstance(value, Reshaped):
        return with_shape(build, name, cast(build, name, value.source, dtype), value.shape)
    source = build.opened(value, name)
    if dtype.kind == "b":
        return replace(source, value=source.value != 0, dtype=dtype, held=None, layer=None)
    if _may_stay_narrow(source.dtype, dtype):
        held = source.held or build.held_as(source.dtype)
        return replace(source, value=sc.cast(source.value, dtype), dtype=dtype, held=held, layer=None)
    return replace(source, value=sc.cast(source.value, dtype), dtype=dtype, held=None, layer=None)


def _may_stay_narrow(source: DType, target: DType) -> bool:
    """Whether a cast only widens, and a reader of the narrow array would compute just as with the wide one."""
    if target.itemsize <= source.itemsize or is_float(source) != is_float(target):
        return False
    return widened(source) == target if is_float(target) else np.can_cast(source, target) and widened(source) == INT32


def arithmetic(build: Builder, name: str, function: Callable[..., sc.Expr], dtype: DType, a: Value, b: Value) -> Value:
    """Python's operator on two values. A constant for each filter of a layer goes into its weights or its bias."""
    if isinstance(a, np.ndarray) and function in (operator.add, operator.mul):
        a, b = b, a
    shape = build.sizes.broadcast(shape_of(a), shape_of(b))
    if sources := _before_reshape(build, name, (a, b), shape):
        return with_shape(build, name, arithmetic(build, name, function, dtype, *sources), shape)
    if isinstance(a, Open) and a.layer and isinstance(b, np.ndarray) and a.dtype == dtype:
        numbers = _by_filter(a, a.layer, b)
        if numbers is not None and (folded := _folded(build, a, a.layer, function, numbers)):
            return folded
    return combine(build, name, function, dtype, a, b)


def _by_filter(value: Open, layer: Foldable, constant: Array) -> Array | None:
    after = len(value.axes) - 1 - next(d for d, axis in enumerate(value.axes) if axis is layer.filters)
    fits = (
        after < constant.ndim <= len(value.axes) and constant.size == constant.shape[-1 - after] == layer.filters.extent
    )
    return numbers if fits and np.isfinite(numbers := constant.astype(np.float64).ravel()).all() else None


def _folded(build: Builder, value: Open, layer: Foldable, function: object, numbers: Array) -> Open | None:
    constants, bias = build.constants, build.constants[layer.bias] if layer.bias else None
    if function in (operator.add, operator.sub):
        shift = numbers if function is operator.add else -numbers
        if layer.bias and bias:
            constants[layer.bias] = replace(bias, elements=bias.elements + shift)
            return value
        offsets = build.constant(f"{value.name}_bias", shift, widened(value.dtype))
        return replace(value, value=value.value + offsets[layer.filters], layer=replace(layer, bias=offsets.name))
    if function is not operator.mul and not (function is operator.truediv and numbers.all()):
        return None
    scale = numbers if function is operator.mul else 1 / numbers
    if (weights := constants[layer.weights].scaled(layer.spread(scale))) is None:
        return None
    constants[layer.weights] = weights
    if layer.bias and bias:
        constants[layer.bias] = replace(bias, elements=bias.elements * scale)
    return value

"""Integers that stand for real numbers, and the layers that multiply them as they are."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...lang.algorithm.types import FLOAT32, widened
from ...library.parts import replaced
from .builder import Builder
from .model import Array
from .pointwise import combine
from .shapes import Shape, as_shape, axis_of, shown
from .values import Value, compact, shape_of
from .views import moved, with_shape


@dataclass(frozen=True, eq=False)
class Quantized:
    """The numbers `(integers - zero) * scale`, by broadcasting."""

    name: str
    integers: Value
    scale: Value
    zero: Value
    dtype: DType

    @property
    def shape(self) -> Shape:
        return shape_of(self.integers)

    def real(self, build: Builder) -> Value:
        parts = [each for each in (self.integers, self.zero, self.scale) if isinstance(each, np.ndarray)]
        if len(parts) == 3:
            return np.asarray((parts[0].astype(np.int64) - parts[1]).astype(widened(self.dtype)) * parts[2], self.dtype)
        return combine(
            build,
            self.name,
            lambda q, zero, scale: (q - zero) * scale,
            self.dtype,
            self.integers,
            self.zero,
            self.scale,
        )


def spread(build: Builder, name: str, value: Value, numbers: Value, axis: int, block: int) -> Value:
    """A scale or a zero for the whole value, for each place along an axis or for each `block` there, to broadcast."""
    shape, own = shape_of(value), shape_of(numbers)
    if all(length == 1 for length in own):
        return with_shape(build, name, numbers, ())
    axis = axis_of(axis, len(shape))
    if not build.sizes.alike(own, replaced(shape, axis, shape[axis].ceil_div(block)) if block > 0 else (shape[axis],)):
        raise AlgorithmError(f"scales or zeros of shape {shown(own)} do not fit axis {axis} of {shown(shape)}")
    if block > 0 and isinstance(value, np.ndarray) and isinstance(numbers, np.ndarray):
        return numbers.take(np.arange(value.shape[axis]) // block, axis)
    if block > 0:
        return moved(build, name, numbers, shape, lambda *at: replaced(at, axis, at[axis] // block))
    return with_shape(build, name, numbers, (*own, *as_shape([1] * (len(shape) - 1 - axis))))


def quantize(build: Builder, name: str, value: Value, scale: Value, zero: Value) -> Value:
    def rounded(element: sc.Expr, scale: sc.Expr, offset: sc.Expr) -> sc.Expr:
        return sc.cast(sc.round(element / scale) + offset, zero.dtype, saturate=True)

    return combine(build, name, rounded, zero.dtype, value, scale, zero)


def integer_layer(
    build: Builder,
    name: str,
    image: Quantized,
    weights: Quantized,
    filters: int,
    layer: Callable[[Value, Array], Value],
    after: int,
) -> Value | None:
    """The `layer` of two 8-bit operands, whose weights have their filters along this axis. None if it needs floats.

    So many axes of its result come `after` the filters. It must pad with the image's zero, whose product with each
    filter's sum is then taken off.
    """
    known = [
        each
        for each in (image.scale, image.zero, weights.integers, weights.scale, weights.zero)
        if isinstance(each, np.ndarray)
    ]
    if len(known) < 5 or {image.integers.dtype.itemsize, known[2].itemsize} != {1}:
        return None
    image_scale, zero, integers, scale, offset = known
    others = tuple(axis for axis in range(integers.ndim) if axis != filters)
    scales = compact(np.broadcast_to(scale, integers.shape))
    centred = integers.astype(np.int16) - offset
    if (
        image_scale.ndim
        or zero.ndim
        or scales.size != scales.shape[filters]
        or not -128 <= centred.min() <= centred.max() < 128
    ):
        return None
    total = layer(image.integers, centred.astype(np.int8))
    column = (-1, *[1] * after)
    sums = (centred.sum(others, np.int32) * np.int32(zero)).reshape(column) if zero else np.array(0, np.int32)
    factors = (scales.astype(np.float64) * image_scale.astype(np.float64)).astype(FLOAT32).reshape(column)
    return combine(build, name, lambda t, s, f: (t - s if zero else t) * f, image.dtype, total, sums, factors)

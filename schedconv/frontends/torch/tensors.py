"""What a call needs to know of an array of PyTorch, CuPy or NumPy, and the views that it takes of one."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ...lang.arrays import is_cupy, is_torch, needs_gradient, permuted, type_name

Array: TypeAlias = Any
Step: TypeAlias = Callable[[Array], Array]

ROLES = ("input", "weight", "bias", "running_mean", "running_var")  # of a call's arrays, in order
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = (*FLOATS, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class ArrayView:
    """An array as a kernel is to see it: its shape after the `steps`, which copy nothing if it is dense."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    inverses: tuple[Step, ...] = ()  # of the steps, the last one's first
    start: tuple[int, ...] | None = None  # the shape before the steps, if there are any

    def permuted(self, order: Sequence[int]) -> ArrayView:
        if list(order := tuple(order)) == sorted(order):
            return self
        inverse = tuple(map(order.index, range(len(order))))
        shape = tuple(self.shape[axis] for axis in order)
        return self._then(shape, partial(permuted, order), partial(permuted, inverse))

    def moved(self, letters: str, wanted: str) -> ArrayView:
        """The same array, moved from one layout to another."""
        return self.permuted([letters.index(letter) for letter in wanted])

    def reshaped(self, shape: Sequence[int]) -> ArrayView:
        # As text, since to compare a tracer's symbolic lengths would tie its graph to the answer.
        if str(shape := tuple(shape)) == str(self.shape):
            return self
        return self._then(shape, lambda array: array.reshape(shape), lambda array: array.reshape(self.shape))

    def _then(self, shape: tuple[int, ...], step: Step, inverse: Step) -> ArrayView:
        return ArrayView(
            shape, (*self.steps, step), (inverse, *self.inverses), self.start if self.steps else self.shape
        )

    def of(self, array: Array) -> Array:
        for step in self.steps:
            array = step(array)
        return array

    def undone(self, array: Array) -> Array:
        for step in self.inverses:
            array = step(array)
        return array


@dataclass(frozen=True, eq=False)
class TensorFacts:
    """What the checks know of an array.

    Its lengths and strides are symbolic while PyTorch traces a call with dynamic shapes.
    """

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: str | None  # known for PyTorch's alone

    @property
    def view(self) -> ArrayView:
        return ArrayView(self.shape)

    def batched(self, rank: int) -> TensorFacts:
        """The same array, with a batch axis before the channels and the `rank` spatial axes, as PyTorch adds one."""
        if len(self.shape) not in (rank + 1, rank + 2):
            raise RuntimeError(
                f"{self.name} must have {rank + 2} axes, or {rank + 1} with no batch; it has shape {self.shape}"
            )
        if len(self.shape) == rank + 2:
            return self
        return replace(self, shape=(1, *self.shape), strides=(self.shape[0] * self.strides[0], *self.strides))

    @property
    def is_channels_last(self) -> bool:
        """Whether its channels are last.

        As PyTorch judges it when it picks a result's format, which it does for 4 axes and for 5.
        """
        if len(self.shape) not in (4, 5) or not all(self.shape) or not self.strides[1]:
            return False
        reach = 0
        for axis in self._from_channels:
            if self.strides[axis] < reach or (axis == 0 and reach == self.strides[1]):
                return False
            reach = self.strides[axis] * self.shape[axis]
        return True

    @property
    def lies_channels_last(self) -> bool:
        """Whether it is better read with its second axis last."""
        usual = range(len(self.shape) - 1, -1, -1)
        return self.is_channels_last or (self._is_dense(self._from_channels) and not self._is_dense(usual))

    @property
    def _from_channels(self) -> tuple[int, ...]:
        return 1, *range(len(self.shape) - 1, 1, -1), 0

    def _is_dense(self, fastest_first: Sequence[int]) -> bool:
        lengths = [self.shape[axis] for axis in fastest_first]
        return all(
            self.strides[axis] == math.prod(lengths[:n]) or lengths[n] == 1 for n, axis in enumerate(fastest_first)
        )

    def check_type(self, allowed: Sequence[str]) -> None:
        if self.dtype not in allowed:
            raise NotImplementedError(f"{self.name} is {self.dtype}, and this layer takes {', '.join(allowed)}")

    def check_like(self, other: TensorFacts) -> None:
        if self.dtype != other.dtype:
            raise RuntimeError(f"{self.name} is {self.dtype} and {other.name} is {other.dtype}; give them one type")
        if self.device and other.device and self.device != other.device:
            raise RuntimeError(f"{self.name} is on {self.device} and {other.name} on {other.device}; move one")


def describe(value: Array, name: str) -> TensorFacts:
    """The array as a check sees it. Plans are kept by its `signature`, which must hold all of this."""
    if isinstance(value, np.ndarray) or is_cupy(value):
        return TensorFacts(
            name, value.shape, tuple(n // (value.itemsize or 1) for n in value.strides), value.dtype.name, None
        )
    if not is_torch(value):
        raise TypeError(f"{name} must be a PyTorch tensor, or a CuPy or NumPy array, not {type(value).__name__}")
    if value.layout is not sys.modules["torch"].strided:
        raise RuntimeError(f"{name} must be a dense tensor; it is {value.layout}")
    return TensorFacts(name, tuple(value.shape), value.stride(), type_name(value.dtype), str(value.device))


def refuse_gradients(arrays: Sequence[Array], why: str) -> None:
    for name, value in zip(ROLES, arrays):
        if needs_gradient(value):
            raise RuntimeError(f"{name} requires a gradient, {why}")


def check_readable(arrays: Sequence[Array]) -> None:
    for name, value in zip(ROLES, arrays):
        if is_torch(value) and value.is_meta:
            raise RuntimeError(f"{name} is on the meta device, so it has no values")


def image_layout(image: TensorFacts, rank: int, channels_last: bool) -> str:
    """The library's letters for an image with or without a batch axis."""
    space = "DHW"[-rank:]
    return "N" * (len(image.shape) == rank + 2) + (f"{space}C" if channels_last else f"C{space}")


def channels_apart(image: TensorFacts, channels: tuple[int, ...]) -> tuple[str, ArrayView, ArrayView]:
    """Sees an image as it lies, with all its pixels on one axis and its channels in this shape.

    Gives the letters of those axes, the view, and the view that takes a result like it back.
    """
    rank, batch, pixels = len(image.shape), image.shape[0], math.prod(image.shape[2:])
    if not image.lies_channels_last:
        flat = batch, *channels, pixels
        return f"N{'C' * len(channels)}W", image.view.reshaped(flat), ArrayView(flat).reshaped(image.shape)
    flat, view = (batch, pixels, *channels), image.view.permuted((0, *range(2, rank), 1))
    back = ArrayView(flat).reshaped(view.shape).permuted((0, rank - 1, *range(1, rank - 1)))
    return f"NW{'C' * len(channels)}", view.reshaped(flat), back

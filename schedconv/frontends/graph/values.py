"""A model's tensors on their way to being Funcs.

A result stays open, as an expression, until something needs it in memory. So pointwise operators join the store of the
layer before them, and each array lies in the order that its reader wants.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

import schedconv as sc

from ...codegen.names import plain_word
from ...errors import AlgorithmError
from ...ir import expr as ir
from ...ir.expr import DType
from ...ir.index import Index, flatten, index
from ...ir.ops import is_float
from ...lang.algorithm.tensors import RESERVED
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import as_index, build, operand, wrap_extent
from ...library.parts import Source, define
from .model import Array
from .shapes import Order, Shape, as_shape, fixed, planar

T = TypeVar("T")
Point: TypeAlias = Sequence[sc.Expr | int]  # in the model's order of axes


@dataclass(frozen=True, eq=False)
class Stored:
    tensor: Source
    order: Order
    dtype: DType  # the model's, here and below
    at_edge: bool = False  # an input or an output, which has the caller's type

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor._buffer.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def at(self, point: Sequence[T]) -> tuple[T, ...]:
        """A point of the model's, in the tensor's own order."""
        return tuple(point[axis] for axis in self.order)

    def __getitem__(self, point: Point) -> sc.Expr:
        return self.tensor[self.at(point)]


@dataclass(frozen=True, eq=False)
class Open:
    name: str
    axes: tuple[sc.Axis, ...]
    value: sc.Expr
    order: Order  # that suits it
    dtype: DType
    product: bool = False  # whether it needs its own axes, as tensor cores do

    def __post_init__(self) -> None:
        """A float keeps its extra bits until it is stored. An integer wraps at each node, whatever its sum's type."""
        if not is_float(self.dtype):
            object.__setattr__(self, "value", sc.cast(self.value, self.dtype))

    @property
    def shape(self) -> Shape:
        return tuple(axis._var.extent for axis in self.axes)

    @property
    def reduces(self) -> bool:
        return any(isinstance(node, ir.Reduce) for node in ir.nodes(self.value._node))

    def __getitem__(self, point: Point) -> sc.Expr:
        places = {axis._var: _index(at) for axis, at in zip(self.axes, point)}
        return build(lambda node: ir.substitute(node, places), self.value)


@dataclass(frozen=True, eq=False)
class Reshaped:
    name: str
    source: Stored | Open
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.source.dtype


Value: TypeAlias = Stored | Open | Reshaped | Array


def shape_of(value: Value) -> Shape:
    return as_shape(value.shape)


def order_of(value: Value) -> Order:
    return value.order if isinstance(value, Stored | Open) else planar(len(value.shape))


def axes_for(shape: Shape, prefix: str = "") -> tuple[sc.Axis, ...]:
    """Axes for a shape, named as the library names an image's."""
    names = ["n", "c", *"zyx"[5 - len(shape) :]] if 2 <= len(shape) <= 5 else [f"i{d}" for d in range(len(shape))]
    return sc.axes(**{prefix + name: wrap_extent(length) for name, length in zip(names, shape)})


def stretched(point: Point, shape: Shape) -> Point:
    """Where a tensor of this shape is read, when it is broadcast to the point."""
    return [0 if length == 1 else at for at, length in zip(point[len(point) - len(shape) :], shape)]


def _index(position: sc.Expr | int) -> Index:
    found = as_index(operand(position))
    assert found is not None
    return found


class Builder:
    """Makes the Inputs and Funcs. The model's float32 is held as `compute`, and constants are added to `weights`."""

    def __init__(self, compute: DType, weights: dict[str, Array]) -> None:
        self.compute, self.weights = compute, weights
        self.funcs: dict[str, sc.Func] = {}
        self._taken = set(RESERVED)
        self._made: dict[tuple[Stored, Order], Stored] = {}

    def fresh(self, wish: str) -> str:
        """Names are plain words from the start, so that a schedule can be typed, and matches the CUDA."""
        stem = plain_word(wish)
        name = next(
            name for n in range(len(self._taken) + 1) if (name := f"{stem}_{n + 1}" if n else stem) not in self._taken
        )
        self._taken.add(name)
        return name

    def held_as(self, dtype: DType) -> DType:
        return self.compute if dtype == np.float32 else dtype

    def define(self, wish: str, over: Iterable[sc.Axis], value: sc.Expr) -> sc.Func:
        func = define(self.fresh(wish), tuple(over), value)
        self.funcs[func.name] = func
        return func

    def constant(self, wish: str, elements: Array, dtype: DType) -> sc.Input:
        name = self.fresh(wish)
        if name not in self.weights:
            try:
                with np.errstate(over="raise", under="ignore", invalid="ignore"):
                    self.weights[name] = elements.astype(dtype, order="C")
            except FloatingPointError:
                largest = np.abs(elements[np.isfinite(elements)]).max()
                raise AlgorithmError(
                    f'a weight of {largest:.3g} is too large for {dtype}; use dtype="bfloat16", or a float32 model'
                ) from None
            self.weights[name].flags.writeable = False
        return sc.Input(name, elements.shape, dtype)

    def store(self, value: Open, order: Order, dtype: DType) -> sc.Func:
        return self.define(value.name, (value.axes[axis] for axis in order), sc.cast(value.value, dtype))

    def opened(self, value: Value, wish: str) -> Open:
        if isinstance(value, Open):
            return value
        if isinstance(value, Reshaped):
            return self.reshape(value, planar(len(value.source.shape)))
        source, over = self.stored(value, wish), axes_for(shape_of(value))
        return Open(wish, over, source[over], source.order, source.dtype)

    def stored(self, value: Value, wish: str, wide: bool = False) -> Stored:
        """The value in memory, in any order and type.

        With `wide`, an open float keeps the bits that it was computed in.
        """
        if isinstance(value, Stored):
            return value
        if isinstance(value, np.ndarray):
            return Stored(self.constant(wish, value, value.dtype), planar(value.ndim), value.dtype)
        value = self.opened(value, wish)
        dtype = widened(value.dtype) if wide else self.held_as(value.dtype)
        return Stored(self.store(value, value.order, dtype), value.order, value.dtype)

    def factor(self, value: Value, order: Order, wish: str, dtype: DType) -> Source:
        """An operand of a product whose type in the model is `dtype`, as tensor cores want it."""
        dtype = self.held_as(dtype)
        if isinstance(value, np.ndarray):
            return self.constant(wish, value.transpose(order), dtype)
        if not isinstance(value, Stored):
            value = self.opened(value, wish)
            if value.order == order or not value.reduces:
                return self.store(value, order, dtype)
            value = self.stored(value, wish)
        if value.order == order and not (value.at_edge and dtype != value.dtype):
            return value.tensor
        if (value, order) not in self._made:
            copy = self.store(self.opened(value, f"{value.tensor.name}_arranged"), order, dtype)
            self._made[value, order] = Stored(copy, order, value.dtype)
        return self._made[value, order].tensor

    def reshape(self, value: Reshaped, order: Order) -> Open:
        """Takes the source with its axes in `order`. Any source but a product is computed in the new shape."""
        source, over = value.source, axes_for(value.shape)
        if isinstance(source, Open) and source.product:
            source = self.stored(source, source.name)
        rest, point = flatten(tuple(map(_index, over)), value.shape), [index(0)] * len(order)
        live = [axis for axis in order if source.shape[axis] != 1]
        for axis in reversed(live[1:]):
            (length,) = fixed([source.shape[axis]], "an inner axis of a tensor that is reshaped")
            rest, point[axis] = (rest // length, rest % length) if length else (rest, index(0))
        for axis in live[:1]:
            point[axis] = rest
        name = source.name if isinstance(source, Open) else value.name
        return Open(name, over, source[[wrap_extent(at) for at in point]], planar(len(over)), value.dtype)

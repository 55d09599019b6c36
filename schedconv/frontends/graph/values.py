"""A model's tensors on their way to being Funcs.

A result stays open, as an expression, until something needs it in memory. So pointwise operators join the store of the
layer before them, views are arithmetic on indices, and each array lies in the order that its reader wants.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError, listing
from ...ir import expr as ir
from ...ir.expr import DType
from ...ir.index import Index
from ...ir.ops import is_float
from ...lang.algorithm.pipeline import tensors_behind
from ...lang.algorithm.values import as_index, build, operand, wrap_extent
from ...library.parts import Source
from .model import Array
from .shapes import Order, Shape, as_shape, planar

T = TypeVar("T")
Point: TypeAlias = Sequence[sc.Expr | int]  # in the model's order of axes
INT64: DType = np.dtype("int64")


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

    def bordered(self, modes: Sequence[str | None], fill: object = 0) -> Stored:
        return Stored(sc.border(self.tensor, self.at(modes), fill), self.order, self.dtype)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Foldable:
    """A layer whose constants can take in a scale or a shift of each filter's results."""

    filters: sc.Axis
    weights: str
    spread: Callable[[Array], Array]  # from a number for each filter to one for each weight, by broadcasting
    bias: str | None = None


@dataclass(frozen=True, eq=False)
class Open:
    name: str
    axes: tuple[sc.Axis, ...]
    value: sc.Expr
    order: Order  # that suits it
    dtype: DType
    product: bool = False  # whether it needs its own axes, as tensor cores do
    held: DType | None = None  # the narrower type that it was cast from, and may be stored in
    layer: Foldable | None = None  # while it is just that layer's result, and has one reader

    def __post_init__(self) -> None:
        """A float keeps its extra bits until it is stored. An integer wraps at each node, whatever its sum's type."""
        if not is_float(self.dtype) and self.value.dtype != self.dtype:
            object.__setattr__(self, "value", sc.cast(self.value, self.dtype))

    @property
    def shape(self) -> Shape:
        return tuple(axis._var.extent for axis in self.axes)

    @cached_property
    def sums(self) -> frozenset[ir.Expr]:
        """Its reductions, of any kind."""
        return frozenset(node for node in ir.nodes(self.value._node) if isinstance(node, ir.Reduce))

    @cached_property
    def is_view(self) -> bool:
        """Whether it costs no more than one read, so that each reader may as well have a copy of it."""
        nodes = list(ir.nodes(self.value._node))
        plain = (isinstance(n, ir.Access) or (isinstance(n, ir.Op) and n.name == "cast") for n in nodes)
        return all(plain) or not any(isinstance(node, ir.Access | ir.Reduce) for node in nodes)

    def __getitem__(self, point: Point) -> sc.Expr:
        places = {axis._var: position(at) for axis, at in zip(self.axes, point) if at is not axis}
        return build(lambda node: ir.substitute(node, places), self.value) if places else self.value


@dataclass(frozen=True, eq=False)
class Reshaped:
    """A reshape that waits, since the next may undo it, and a product's store can join only in its own shape."""

    name: str
    source: Stored | Open
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.source.dtype


# An array is a constant. One of objects holds lengths, of which some are open.
Value: TypeAlias = Stored | Open | Reshaped | Array


def shape_of(value: Value) -> Shape:
    return as_shape(value.shape)


def constant_behind(factor: Source) -> str:
    """The name of the constant that a layer's weights are, or are truncated from."""
    return tensors_behind([factor._buffer])[0].name


def order_of(value: Value) -> Order:
    return value.order if isinstance(value, Stored | Open) else planar(len(value.shape))


def common_type(*operands: Value | None) -> DType:
    types = dict.fromkeys(INT64 if value.dtype == object else value.dtype for value in operands if value is not None)
    if len(types) > 1:
        raise AlgorithmError(f"its inputs must have one type, and have {listing(types)}")
    return next(iter(types))


def compact(elements: Array) -> Array:
    """The constant without the repeats of a broadcast."""
    return elements[(..., *(slice(None if stride else 1) for stride in elements.strides))]


def axes_for(shape: Shape, prefix: str = "") -> tuple[sc.Axis, ...]:
    """Axes for a shape, named as the library names an image's."""
    names = ["n", "c", *"zyx"[5 - len(shape) :]] if 2 <= len(shape) <= 5 else [f"i{d}" for d in range(len(shape))]
    return sc.axes(**{prefix + name: wrap_extent(length) for name, length in zip(names, shape)})


def position(at: sc.Expr | int) -> Index:
    found = as_index(operand(at))
    assert found is not None
    return found

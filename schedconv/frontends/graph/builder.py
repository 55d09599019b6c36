"""Makes the Inputs and Funcs behind a model's values, when an operator needs one in memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

import schedconv as sc

from ...codegen.names import plain_word
from ...ir import expr as ir
from ...ir.expr import DType
from ...ir.index import Index, flatten, index, product, unflatten
from ...ir.ops import is_float
from ...lang.algorithm.pipeline import tensors_behind
from ...lang.algorithm.tensors import RESERVED
from ...lang.algorithm.types import FLOAT32, widened
from ...lang.algorithm.values import wrap_extent
from ...library.parts import Source, define
from .constants import Constant
from .model import Array, Node
from .shapes import Order, Shape, order_by, planar
from .sizes import Sizes
from .values import Open, Point, Reshaped, Stored, Value, axes_for, position, shape_of


class Builder:
    """The model's float32 is held as `compute`. The kinds of product in `tf32`, "conv" or "matmul", truncate it."""

    def __init__(self, sizes: Sizes, compute: DType = FLOAT32, tf32: Collection[str] = ()) -> None:
        self.sizes, self.compute, self.tf32 = sizes, compute, tf32
        self.funcs: dict[str, sc.Func] = {}
        self.constants: dict[str, Constant] = {}
        self.concatenations: dict[object, Open] = {}  # by their axis, type and parts
        self.node: Node | None = None  # that is being written
        self._taken = set(RESERVED)
        self._made: dict[object, Stored] = {}

    def fresh(self, wish: str) -> str:
        """Names are plain words from the start, so that a schedule can be typed, and matches the CUDA."""
        stem = plain_word(wish)
        name = next(name for n in itertools.count(1) if (name := f"{stem}_{n}" if n > 1 else stem) not in self._taken)
        self._taken.add(name)
        return name

    def held_as(self, dtype: DType) -> DType:
        return self.compute if dtype == FLOAT32 else dtype

    def is_short(self, dtype: DType) -> bool:
        """Whether this type of the model's is held in 16 bits."""
        return self.held_as(dtype).itemsize == 2

    def define(self, wish: str, over: Iterable[sc.Axis], value: sc.Expr) -> sc.Func:
        func = define(self.fresh(wish), tuple(over), value)
        self.funcs[func.name] = func
        return func

    def constant(self, wish: str, elements: Array, dtype: DType) -> sc.Input:
        self.constants[name := self.fresh(wish)] = Constant(elements, dtype, self.node)
        return sc.Input(name, elements.shape, dtype)

    def weights(self, outputs: Sequence[Source]) -> dict[str, Array]:
        """The values of the constants that these tensors read."""
        read = {tensor.name for tensor in tensors_behind([output._buffer for output in outputs])}
        return {name: constant.values() for name, constant in self.constants.items() if name in read}

    def store(self, value: Open, order: Order, dtype: DType) -> sc.Func:
        return self.define(value.name, (value.axes[axis] for axis in order), sc.cast(value.value, dtype))

    def opened(self, value: Value, wish: str) -> Open:
        if isinstance(value, Open):
            return value
        if isinstance(value, Reshaped):
            return self.reshape(value, planar(len(value.source.shape)))
        source, over = self.stored(value, wish), axes_for(shape_of(value))
        return Open(wish, over, source[over], source.order, source.dtype)

    def readable(self, value: Value, wish: str) -> Open:
        """The value as an expression with no reduction, which may be read anywhere."""
        if isinstance(value, Reshaped) and isinstance(value.source, Open) and value.source.sums:
            value = self.shared(value, wish)
        found = self.opened(value, wish)
        return self.opened(self.stored(found, wish), wish) if found.sums else found

    def shared(self, value: Value, wish: str) -> Value:
        """The value for several readers, or for one that reads each element often."""
        if isinstance(value, Reshaped):
            return replace(value, source=self.shared(value.source, wish))  # type: ignore[arg-type]
        return self.stored(value, wish) if isinstance(value, Open) and not value.is_view else value

    def stored(self, value: Value, wish: str, wide: bool = False) -> Stored:
        """The value in memory, in any order and type.

        With `wide`, an open float keeps the bits that it was computed in.
        """
        if isinstance(value, Stored):
            return value
        if isinstance(value, np.ndarray):
            return Stored(self.constant(wish, value, value.dtype), planar(value.ndim), value.dtype)
        if value not in self._made:
            found = self.opened(value, wish)
            dtype = widened(found.dtype) if wide and is_float(found.dtype) else found.held or self.held_as(found.dtype)
            self._made[value] = self._whole(found) or Stored(self.store(found, found.order, dtype), found.order, dtype)
        return replace(self._made[value], dtype=value.dtype)

    def _whole(self, value: Open) -> Stored | None:
        """The array of which the value is a transpose at most."""
        read = value.value._node
        read = read.operands[0] if value.held and isinstance(read, ir.Op) and read.name == "cast" else read
        if not isinstance(read, ir.Access) or read.border or len(read.indices) != len(value.axes):
            return None
        own, buffer = [(index(axis._var), axis._var.extent) for axis in value.axes], read.buffer
        orders = (value.order, tuple(own.index(each) for each in zip(read.indices, buffer.shape) if each in own))
        order = next((o for o in orders if [own[axis] for axis in o] == [*zip(read.indices, buffer.shape)]), None)
        if order is None or len({*order}) < len(order):
            return None
        return Stored(
            self.funcs[buffer.name] if buffer.name in self.funcs else _input_of(buffer),
            order,
            value.dtype,
            buffer.name not in self.funcs,
        )

    def factor(self, value: Value, order: Order, wish: str, dtype: DType, kind: str = "") -> Source:
        """An operand, of a product of this `kind` whose type in the model is `dtype`, as tensor cores want it."""
        found = self._arranged(value, order, wish, self.held_as(dtype))
        if kind not in self.tf32 or found.dtype != FLOAT32:
            return found
        if (key := (found.name, "tf32")) not in self._made:
            over = found.axes if isinstance(found, sc.Func) else axes_for(found._buffer.shape)
            self._made[key] = Stored(
                self.define(f"{found.name}_tf32", over, sc.cast(found[over], "tf32")), order, dtype
            )
        return self._made[key].tensor

    def _arranged(self, value: Value, order: Order, wish: str, dtype: DType) -> Source:
        if isinstance(value, np.ndarray):
            return self.constant(wish, value.transpose(order), dtype)
        if not isinstance(value, Stored):
            found = self.opened(value, wish)
            if (whole := self._whole(found)) is None and (found.order == order or not found.sums):
                if (value, order, dtype) not in self._made:
                    self._made[value, order, dtype] = Stored(self.store(found, order, dtype), order, value.dtype)
                return self._made[value, order, dtype].tensor
            value = whole or self.stored(found, wish)
        # An edge has a copy under either of the caller's types, so that one schedule serves both.
        if value.order == order and value.tensor.dtype == dtype and not (value.at_edge and dtype != value.dtype):
            return value.tensor
        if (key := (value.tensor.name, value.order, order, dtype)) not in self._made:
            copy = self.store(self.opened(value, f"{value.tensor.name}_arranged"), order, dtype)
            self._made[key] = Stored(copy, order, value.dtype)
        return self._made[key].tensor

    def view(self, source: Stored | Open, name: str, shape: Shape, place: Callable[..., Point]) -> Open:
        """The source's element at `place(*point)`, for each point of `shape`. Its order follows the source's."""
        point = place(*(over := axes_for(shape)))
        address = flatten([position(point[a]) for a in source.order], [source.shape[a] for a in source.order])
        first = {axis._var: 0 for axis in over} | dict(self.sizes.values)
        lasts = [(axis._var, max(self.sizes.hint(length), 2) - 1) for axis, length in zip(over, shape)]
        order = order_by([abs(address.evaluate(first | {var: n}) - address.evaluate(first)) / n for var, n in lasts])
        opened = isinstance(source, Open)
        own = source.name if isinstance(source, Open) and not source.is_view else name
        return Open(own, over, source[point], order, source.dtype, held=source.held if opened else None)  # type: ignore[union-attr]

    def reshape(self, value: Reshaped, order: Order) -> Open:
        """Takes the source with its axes in `order`. A reduction other than a product is made in the new shape."""
        source = value.source
        if isinstance(source, Open) and source.product:
            source = self.stored(source, source.name)
        old = [source.shape[axis] for axis in order]

        def place(*over: sc.Axis) -> Point:
            point = [index(0)] * len(old)
            for before, after in _runs(old, value.shape):
                address = flatten([position(over[d]) for d in after], [value.shape[d] for d in after])
                for d, at in zip(before, unflatten(address, [old[d] for d in before])):
                    point[order[d]] = at
            return [wrap_extent(at) for at in point]

        return self.view(source, value.name, value.shape, place)


def _runs(old: Sequence[Index], new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, in each of two shapes, that have the same number of elements."""
    rest = [[d for d, length in enumerate(shape) if length != 1] for shape in (old, new)]
    runs = []
    while any(rest):
        counts = itertools.product(*(range(1, len(side) + 1) for side in rest))
        even = (
            c for c in counts if product(old[d] for d in rest[0][: c[0]]) == product(new[d] for d in rest[1][: c[1]])
        )
        a, b = next(even, map(len, rest))
        runs.append((rest[0][:a], rest[1][:b]))
        rest = [rest[0][a:], rest[1][b:]]
    return runs


def _input_of(buffer: ir.Buffer) -> sc.Input:
    found = sc.Input(buffer.name, (), buffer.dtype)
    found._declared = buffer
    return found

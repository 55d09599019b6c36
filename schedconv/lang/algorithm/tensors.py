"""What can be indexed: inputs, constants, Funcs, and any of them with a border."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ...errors import AlgorithmError, listing
from ...ir import expr as ir
from ...ir.index import Index, Size, Var, index
from ...ir.ops import is_float
from ...ir.ranges import fits, type_range, value_range
from ...ir.text import axis_names, show_indices
from . import slips, types
from .constants import constant_values
from .lookups import Lookups, Unbounded
from .recurrences import Recurrence, find_recurrence
from .values import Axis, Expr, ExprLike, as_index, modest, operand, to_axes, to_extent, typed, wrap_extent

MODES = ("constant", "nearest", "reflect", "mirror", "wrap")
RESERVED = ("out", "stream", "sizes", "options")


@dataclass(frozen=True, eq=False, kw_only=True)
class Defined(ir.Buffer):
    """A Func's values, with the expression that gives them."""

    axes: tuple[Var, ...]
    body: ir.Expr = field(repr=False)
    narrow: ir.Expr | None = field(repr=False)  # the body if no sum widens, where that is another
    recurrence: Recurrence | None = field(default=None, repr=False)  # which carries the body, if that reads a state

    @staticmethod
    def of(name: str, axes: tuple[Var, ...], body: ir.Expr, narrow: ir.Expr | None = None) -> Defined:
        shape, span = tuple(axis.extent for axis in axes), value_range(body) if body.dtype.kind in "iu" else None
        return Defined(name, body.dtype, shape, range=span, axes=axes, body=body, narrow=narrow)

    @cached_property
    def tensors(self) -> tuple[ir.Buffer, ...]:
        """The inputs and Funcs that it reads."""
        read = (node.buffer for node in ir.nodes(self.body) if isinstance(node, ir.Access))
        return tuple({buffer: None for buffer in read if buffer.space != "registers"})


@dataclass(frozen=True, eq=False, kw_only=True)
class _Undefined(ir.Buffer):
    """Stands for a Func that is read ahead of its definition, as a recurrence is."""

    func: Func


class Tensor(Expr):
    """Stands for its one value if it has no axes; otherwise it must be indexed."""

    name: str

    @property
    def _buffer(self) -> ir.Buffer:
        raise NotImplementedError

    @property
    def _node(self) -> ir.Expr:  # type: ignore[override]
        return self[()]._node

    @property
    def _narrow(self) -> ir.Expr | None:  # type: ignore[override]
        return self[()]._narrow

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._buffer.dtype

    @property
    def shape(self) -> tuple[Expr | int, ...]:
        return tuple(map(wrap_extent, self._buffer.shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __iter__(self) -> NoReturn:
        raise AlgorithmError(f"{self.name} cannot be iterated over; index it with axes, and add up with sc.sum")

    def __call__(self, *positions: object) -> NoReturn:
        inside = ", ".join(map(repr, positions)) or "()"
        raise AlgorithmError(f"a tensor is indexed with square brackets; write {self.name}[{inside}]")

    def __getitem__(self, key: ExprLike | tuple[ExprLike, ...]) -> Expr:
        positions = key if isinstance(key, tuple) else (key,)
        buffer, border = self._seen(len(positions))
        if len(positions) != len(buffer.shape):
            raise AlgorithmError(
                f"{self.name} has shape ({show_indices(buffer.shape)}), so it takes {len(buffer.shape)} "
                f"indices, not {len(positions)}"
            )
        lookups, names = Lookups(), axis_names(len(positions), stem=self.name)
        names = [f"{self.name}_index"] if len(names) == 1 else names
        modes = border.modes if border else (None,) * len(positions)
        indices = (self._index(lookups, *each) for each in zip(positions, names, modes, buffer.shape))
        read = ir.Access(buffer, tuple(indices), border)
        return Expr(lookups.around(read)) if lookups.values else Expr(read, _narrow_read(read))

    def _seen(self, rank: int) -> tuple[ir.Buffer, ir.Border | None]:
        """What a read with so many indices goes to."""
        return self._buffer, None

    def _index(self, lookups: Lookups, value: object, name: str, mode: str | None, length: Index) -> Index:
        node = operand(value) if isinstance(value, Expr | int | np.integer | slips.Single) else None
        if node is not None and (position := as_index(node)) is not None:
            return position
        if node is None or isinstance(node, types.Number) or node.dtype.kind not in "iu":
            advice = f'; it is {value.dtype}, so write sc.cast(value, "int32")' if isinstance(value, Expr) else ""
            raise AlgorithmError(f"{value!r} cannot index {self.name}: an index is a whole number{advice}")
        try:
            return modest(lookups.position(node, name, mode, length))
        except Unbounded:
            raise AlgorithmError(
                f"{self.name} is read at {value!r}, which data could take outside it; read sc.border({self.name}, "
                "mode), or keep the integer inside with sc.clamp or %. A float's clamp does not, since it may be NaN"
            ) from None


def _narrow_read(read: ir.Access) -> ir.Access | None:
    func, border = read.buffer, read.border
    if not isinstance(func, Defined) or func.narrow is None or (dtype := func.narrow.dtype) == func.dtype:
        return None
    if border:
        low, high = type_range(dtype)
        border = replace(border, fill=ir.Const.of(min(max(border.fill.value.item(), low), high), dtype))
    return ir.Access(ir.Buffer(func.name, dtype, func.shape), read.indices, border)


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise AlgorithmError(f"a name must be a string with something in it, not {name!r}")
    return name


class Input(Tensor):
    """An array given at the call, under this name. Shape `()` makes a scalar."""

    def __init__(self, name: str, shape: Sequence[Expr | int], dtype: Any) -> None:
        self.name = _checked_name(name)
        if name in RESERVED:
            raise AlgorithmError(f"an input cannot be named {name!r}: calls keep {listing(RESERVED)} for themselves")
        if not isinstance(shape, tuple | list):
            raise AlgorithmError(f"the shape of {name} must be a tuple, such as ({shape!r},)")
        extents = tuple(to_extent(extent, f"dimension {d} of {name}") for d, extent in enumerate(shape))
        self._declared = ir.Buffer(name, types.find_type(dtype), extents)

    @property
    def _buffer(self) -> ir.Buffer:
        return self._declared


class Constant(Input):
    """An input that the algorithm holds itself, made by `sc.constant`."""

    def __init__(self, name: str, values: NDArray[Any]) -> None:
        super().__init__(name, values.shape, values.dtype)
        buffer, whole = self._declared, values.size and values.dtype.kind in "iu"
        span = (int(values.min()), int(values.max())) if whole else None
        self._declared = ir.Known(name, buffer.dtype, buffer.shape, range=span, bits=values.tobytes())


_UNNAMED: WeakValueDictionary[str, ir.Buffer] = WeakValueDictionary()


def constant(array: Any, name: str | None = None, dtype: Any = None) -> Input:
    """A tensor of these values, which is read, placed and staged like an input, and is not given at the call.

    An array keeps its type, and Python's numbers are int32 or float32. With no `name`, it has one made from its values.
    """
    values = constant_values(array, dtype, name if isinstance(name, str) else "a constant")
    if name is not None:
        return Constant(name, values)
    mark = hashlib.sha256(f"{values.dtype} {values.shape}".encode() + values.tobytes()).hexdigest()
    made = Constant(f"constant_{mark[:6]}", values)
    made._declared = _UNNAMED.setdefault(mark, made._declared)  # or two of the same values would clash by name
    return made


class Func(Tensor):
    """An array defined once, by `func[y, x] = expression`, on the extents of those axes.

    With a `dtype`, its values are converted to that, and it may read its own earlier ones through a constant border.
    """

    def __init__(self, name: str, dtype: Any = None) -> None:
        self.name = _checked_name(name)
        self._declared = None if dtype is None else types.find_type(dtype)
        self._defined: Defined | None = None

    @staticmethod
    def _of(defined: Defined) -> Func:
        func = Func(defined.name)
        func._defined = defined
        return func

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._buffer.dtype if self._declared is None else self._declared

    def _seen(self, rank: int) -> tuple[ir.Buffer, ir.Border | None]:
        if self._defined or self._declared is None:
            return self._buffer, None
        return _Undefined(self.name, self._declared, (index(Size("length")),) * rank, func=self), None

    @property
    def _buffer(self) -> Defined:
        if self._defined is None:
            typed = f'. To read itself, it needs a type, as in sc.Func({self.name!r}, "float32")'
            raise AlgorithmError(
                f"{self.name} is used before it is defined; first write {self.name}[...] = ..."
                + typed * (self._declared is None)
            )
        return self._defined

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that define it."""
        return tuple(map(Axis, self._buffer.axes))

    if not TYPE_CHECKING:  # which would then take any misspelled attribute

        def __getattr__(self, name: str) -> NoReturn:
            raise slips.func_attribute(vars(self).get("name"), name)

    def __setitem__(self, key: Axis | tuple[Axis, ...], value: ExprLike) -> None:
        if self._defined is not None:
            raise AlgorithmError(f"{self.name} is already defined; add up with sc.sum, or make another Func")
        axes, value = to_axes(key, f"the indices that define {self.name}"), self._converted(value)
        body = value._node
        if early := any(isinstance(getattr(node, "buffer", None), _Undefined) for node in ir.nodes(body)):
            body = ir.rewrite(body, self._resolved)
        if stray := [axis.name for axis in ir.free_axes(body) if axis not in axes]:
            raise AlgorithmError(
                f"{self.name}[{', '.join(axis.name for axis in axes)}] uses {listing(stray)}, which is neither one "
                "of its axes nor reduced; add it on the left, or reduce over it with sc.sum"
            )
        _check_reductions(self.name, body, {axis.name for axis in axes})
        if early and self._declared and (recurrence := find_recurrence(self._seen(len(axes))[0], axes, body)):
            self._defined = replace(Defined.of(self.name, axes, recurrence.carried[0].value), recurrence=recurrence)
        else:
            self._defined = Defined.of(self.name, axes, body, None if early else value._narrow)

    def _converted(self, value: ExprLike) -> Expr:
        if (dtype := self._declared) is None:
            return typed(value)
        if isinstance(given := operand(value), types.Number):
            kept = types.holds(dtype, given)
        elif given.dtype.kind not in "biu" or (is_float(dtype) and dtype.itemsize < 4):
            kept = np.can_cast(given.dtype, dtype)
        else:
            kept = dtype.kind not in "biu" or fits(value_range(given), dtype)
        if not kept:
            raise AlgorithmError(
                f"{self.name} is declared {dtype}, which cannot hold every {typed(value).dtype} that it is given; "
                f'declare a wider type, or write sc.cast(value, "{dtype}")'
            )
        return Expr(types.convert(given, dtype))

    def _resolved(self, node: ir.Expr) -> ir.Expr:
        """The node, with another Func that was read ahead of its definition in its place."""
        if not (isinstance(node, ir.Access) and isinstance(node.buffer, _Undefined)) or node.buffer.func is self:
            return node
        other = node.buffer.func
        other[(0,) * len(node.indices)]  # which refuses the wrong number of indices
        return replace(node, buffer=other._buffer)


def _check_reductions(name: str, body: ir.Expr, taken: set[str]) -> None:
    for node in ir.nodes(body, ir.strict_children):
        if isinstance(node, ir.Reduce):
            reduced = {axis.name for axis in node.axes}
            if twice := sorted(reduced & taken):
                raise AlgorithmError(
                    f"{name} reduces over {listing(twice)} where an axis of that name is already in use; "
                    "make another with sc.axes"
                )
            _check_reductions(name, node.term, taken | reduced)


class Bordered(Tensor):
    def __init__(self, source: Input | Func, modes: Any, fill: ir.Const) -> None:
        self.name, self._source, self._modes, self._fill = source.name, source, modes, fill

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._source.dtype

    def _seen(self, rank: int) -> tuple[ir.Buffer, ir.Border]:
        buffer, _ = self._source._seen(rank)
        modes = self._modes if isinstance(self._modes, tuple) else (self._modes,) * len(buffer.shape)
        if len(modes) != len(buffer.shape):
            raise AlgorithmError(f"{self.name} has {len(buffer.shape)} axes, but its border has {len(modes)} modes")
        return buffer, ir.Border(modes, self._fill if "constant" in modes else ir.Const.of(0, self.dtype))

    @property
    def _buffer(self) -> ir.Buffer:
        return self._source._buffer


def border(tensor: Input | Func, mode: str | Sequence[str | None] | None, value: Any = 0) -> Tensor:
    """The tensor, readable at any index. One of SciPy's modes for all axes, or one (or None) for each."""
    if not isinstance(tensor, Input | Func):
        raise AlgorithmError(f"sc.border takes an Input or a Func, not {tensor!r}; give each axis its mode at once")
    dtype, several = tensor.dtype, isinstance(mode, tuple | list)
    modes: tuple[Any, ...] = tuple(mode) if isinstance(mode, tuple | list) else (mode,)
    for one in modes:
        if one is not None and (not isinstance(one, str) or one not in MODES):
            raise AlgorithmError(f"unknown border mode {one!r}; the modes are {listing(MODES)}")
    fill = operand(value)
    if not isinstance(fill, types.Number) or not types.holds(dtype, fill):
        raise AlgorithmError(
            f"the border value {value!r} is not a number that {tensor.name}'s type, {dtype}, holds; "
            "use one that it does, or put the border on a Func that casts to a wider type"
        )
    bordered = Bordered(tensor, modes if several else mode, ir.Const.of(fill, dtype))
    bordered._seen(len(modes))  # which refuses the wrong number of modes
    return bordered

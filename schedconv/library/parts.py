"""What the ready algorithms have in common: names, layouts, and checks on their arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..algorithm.pipeline import tensors_behind
from ..algorithm.tensors import Func, Input
from ..algorithm.values import Axis, Expr
from ..errors import AlgorithmError, listing

T = TypeVar("T")
Source: TypeAlias = Input | Func
Length: TypeAlias = Expr | int
Pair: TypeAlias = int | Sequence[int]
Then: TypeAlias = Callable[[Expr], Expr] | None

_LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC")


def unused_name(stem: str, *sources: Source | None) -> str:
    """`stem`, or `stem2` and so on if something behind the sources has that name."""
    taken = {tensor.name for tensor in tensors_behind([source._buffer for source in sources if source is not None])}
    names = (f"{stem}{n if n > 1 else ''}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def define(name: str, axes: Sequence[Axis], value: Expr, then: Then = None) -> Func:
    func = Func(name)
    func[tuple(axes)] = value if then is None else applied(then, "then=", value)
    return func


def applied(function: Callable[..., Expr], what: str, *values: Expr) -> Expr:
    try:
        return function(*values)
    except TypeError as error:
        raise AlgorithmError(
            f"{what} must be a function of {len(values)} sc.Expr, such as library.relu or sc.tanh ({error})"
        ) from error


def shape_of(tensor: object, what: str, rank: int | None = None) -> tuple[Length, ...]:
    if not isinstance(tensor, Input | Func):
        raise AlgorithmError(f"{what} must be an sc.Input or an sc.Func, not {type(tensor).__name__}")
    if rank is not None and len(tensor.shape) != rank:
        raise AlgorithmError(f"{what} must have {rank} axes here, and {tensor.name} has shape {tensor.shape}")
    return tensor.shape


def check_equal(found: Length, wanted: Length, what: str) -> None:
    if repr(found - wanted) != "0":
        raise AlgorithmError(f"{what}: {found} is not {wanted}; declare both with the same numbers or sizes")


def whole(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise AlgorithmError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def pair(value: Pair, what: str, least: int = 1) -> tuple[int, int]:
    """For the rows and the columns."""
    values = value if isinstance(value, tuple | list) else (value, value)
    if len(values) != 2:
        raise AlgorithmError(f"{what} takes one number, or one for the rows and one for the columns, not {value!r}")
    return whole(values[0], what, least), whole(values[1], what, least)


class Layout:
    """The order of an image batch's axes. Algorithms are written in the order N, C, H, W, with or without an N."""

    def __init__(self, letters: str) -> None:
        if letters not in _LAYOUTS:
            raise AlgorithmError(f"unknown layout {letters!r}; the layouts are {listing(_LAYOUTS)}")
        self._letters = letters

    def shape(self, tensor: Source) -> tuple[Length, ...]:
        return self._read(self._letters, shape_of(tensor, f"an {self._letters} image", len(self._letters)))

    def filter_shape(self, weights: Source) -> tuple[Length, ...]:
        return self._read("N" + self._letters[-3:], shape_of(weights, "the weights", 4))

    def at(self, n: T, c: T, y: T, x: T) -> tuple[T, ...]:
        return tuple(dict(zip("NCHW", (n, c, y, x)))[letter] for letter in self._letters)

    def filter_at(self, f: T, c: T, ky: T, kx: T) -> tuple[T, ...]:
        return f, *self.at(f, c, ky, kx)[-3:]

    @staticmethod
    def _read(letters: str, shape: Sequence[Length]) -> tuple[Length, ...]:
        lengths: Mapping[str, Length] = dict(zip(letters, shape))
        return tuple(lengths.get(letter, 1) for letter in "NCHW")

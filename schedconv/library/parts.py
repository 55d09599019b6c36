"""What the ready algorithms have in common: names, layouts, and checks on their arguments."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import AlgorithmError, listing
from ..ir.ops import complex_type, real_type
from ..lang.algorithm.constants import constant_values, number_type, numbers_of
from ..lang.algorithm.functions import cast
from ..lang.algorithm.pipeline import tensors_behind
from ..lang.algorithm.tensors import Func, Input, Tensor, border, constant
from ..lang.algorithm.types import FLOAT32, FLOAT64
from ..lang.algorithm.values import Axis, Expr, axes

T = TypeVar("T")
Source: TypeAlias = Input | Func
Weights: TypeAlias = Source | NDArray[Any] | Sequence[Any]
Length: TypeAlias = Expr | int
Then: TypeAlias = Callable[[Expr], Expr] | None

_LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC", "NCW", "NWC", "CW", "WC", "NCDHW", "NDHWC", "CDHW", "DHWC")


def unused_name(stem: str, *sources: Source | None) -> str:
    """`stem`, or `stem2` and so on if something behind the sources has that name."""
    taken = {tensor.name for tensor in tensors_behind([source._buffer for source in sources if source is not None])}
    names = (f"{stem}{n if n > 1 else ''}" for n in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def as_tensor(weights: Weights, stem: str, owner: str | None, image: Source, *others: Source | None) -> Source:
    """Makes a constant of an array or a list, named for the Func that will read it, if that has a name."""
    if isinstance(weights, Input | Func):
        return weights
    shape_of(image, "the image")
    name = f"{owner}_{stem}" if owner else unused_name(stem, image, *others)
    if not (isinstance(weights, list | tuple) or hasattr(weights, "shape")) or isinstance(weights, Expr):
        raise AlgorithmError(f"the {stem} must be an sc.Input, an sc.Func or an array, not {type(weights).__name__}")
    values, floats = numbers_of(weights, name), FLOAT64 if real_type(image.dtype) == FLOAT64 else FLOAT32
    # NumPy's 64 bits are seldom a choice, and would halve the speed. They stay for values that need them.
    if isinstance(weights, list | tuple) or real_type(image.dtype).itemsize < real_type(values.dtype).itemsize == 8:
        with contextlib.suppress(AlgorithmError):
            values = constant_values(values, number_type(values, floats), name)
    return constant(values, name)


def define(name: str, over: Sequence[Axis], value: Expr, then: Then = None) -> Func:
    func = Func(name)
    func[tuple(over)] = value if then is None else applied(then, "then=", value)
    return func


def in_precision(value: Expr, dtype: Any) -> Expr:
    """The value in this real type, or if it is complex, with parts of that."""
    return cast(value, complex_type(np.dtype(dtype)) if value.dtype.kind == "c" else dtype)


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


def check_alike(tensor: Source, other: Source, what: str) -> None:
    """Refuses a tensor that has not the other's shape."""
    for found, wanted in zip(shape_of(tensor, what, len(other.shape)), other.shape):
        check_equal(found, wanted, f"the shapes of {tensor.name} and {other.name}")


def whole(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise AlgorithmError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions)


def product(factors: Iterable[T]) -> T:
    return functools.reduce(operator.mul, factors)


class Layout:
    """The order of an array's axes. Algorithms are written in the order N, C, D, H, W, less those that it lacks."""

    def __init__(self, letters: str, usual: str | None = None) -> None:
        """For an array that is no image, `usual` has its letters in the order in which algorithms write them."""
        if usual is None and letters not in _LAYOUTS:
            raise AlgorithmError(f"unknown layout {letters!r}; the layouts are {listing(_LAYOUTS)}")
        if usual is not None and (not isinstance(letters, str) or sorted(letters) != sorted(usual)):
            raise AlgorithmError(f"a layout here has the letters {usual} in some order, not {letters!r}")
        self.letters, self.space = letters, "".join(letter for letter in "DHW" if letter in letters)
        self.rank = len(self.space)
        self.loops = "zyx"[-self.rank :]
        self._usual = usual or f"NC{self.space}"

    def shape(self, tensor: Source, what: str = "image") -> tuple[Length, ...]:
        lengths = dict(zip(self.letters, shape_of(tensor, f"the {self.letters} {what}", len(self.letters))))
        return tuple(lengths.get(letter, 1) for letter in self._usual)

    def at(self, *positions: T) -> tuple[T, ...]:
        return tuple(positions[self._usual.index(letter)] for letter in self.letters)

    def axes(self, lengths: Iterable[Length], prefix: str = "") -> tuple[Axis, ...]:
        """The spatial axes, named for their loops."""
        return axes(**{prefix + loop: length for loop, length in zip(self.loops, lengths)})

    def of_weights(self, letters: str | None, first: str, second: str) -> "Layout":
        """The weights' layout. Left out, their second axis is where the image's channels are."""
        like_image = first + self.letters.removeprefix("N").replace("C", second)
        return Layout(like_image if letters is None else letters, first + second + self.space)

    def of_output(self, letters: str | None) -> "Layout":
        if sorted((output := self if letters is None else Layout(letters)).letters) != sorted(self.letters):
            raise AlgorithmError(f"output_layout must have the axes of the image, {self.letters}, not {letters}")
        return output

    def terms(self, c: T, *taps: T) -> tuple[T, ...]:
        """The axes of a sum over channels and taps, in the image's order."""
        return (*taps, c) if self.letters.endswith("C") else (c, *taps)


def axes_of(shape: Sequence[Length], prefix: str = "") -> tuple[Axis, ...]:
    """An axis for each length. From the last, they are named x, y, z, a3, a4 and so on."""
    names = [prefix + ("xyz"[back] if back < 3 else f"a{back}") for back in reversed(range(len(shape)))]
    return axes(**dict(zip(names, shape)))


def axis_number(axis: Any, tensor: Source) -> int:
    rank = len(shape_of(tensor, "the values"))
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise AlgorithmError(f"{tensor.name} has {rank} axes, so axis= cannot be {axis!r}")
    return int(axis) % rank


def replaced(values: Sequence[Any], d: int, value: Any) -> tuple[Any, ...]:
    return *values[:d], value, *values[d + 1 :]


def along(mode: str, d: int, tensor: Source, value: float = 0) -> Tensor:
    """The tensor with a border on one axis."""
    return border(tensor, replaced([None] * len(tensor.shape), d, mode), value)

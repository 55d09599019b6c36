"""What a call of `ndimage` or `signal` asks for, once its arguments are checked."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from ...ir.expr import DType

Operation: TypeAlias = Literal["sum", "mean", "min", "max", "rank", "copy"]
Combination: TypeAlias = Literal["sum", "difference", "norm"]


class Data(NamedTuple):
    """All that a filter may depend on in the array that it filters, and in `output=`."""

    shape: tuple[int, ...]
    dtype: DType
    output: Any


@dataclass(frozen=True)
class Window:
    """One sweep: at each element, an operation on `lengths` elements along `axes`, of which `centres` lie before it."""

    operation: Operation
    axes: tuple[int, ...] = ()  # rising
    lengths: tuple[int, ...] = ()
    centres: tuple[int, ...] = ()
    mode: str | None = None  # of `sc.border`
    weights: Any = None  # NumPy's or on the GPU. For "min", "max" and "rank" they are the footprint
    flipped: bool = False
    conjugated: bool = False
    skips_zeros: bool = False  # whether a NaN under a zero weight is left out
    bell: bool = False  # whether the weights are a Gaussian's, which sum to 1
    heights: Any = None  # NumPy's, to add to the elements of a "min" or a "max"
    place: int = 0  # of a "rank"
    chain: int = 0  # the windows of each run in turn, from the input
    step: int = 0  # of a chain, such as an opening's erosion
    as_input: bool = False  # whether its result has the input's type


@dataclass(frozen=True)
class Filter:
    """Windows in turn, or several chains of them that are `combined`. Each one's result is cast to `dtype`."""

    windows: tuple[Window, ...]
    dtype: DType
    shape: tuple[int, ...]  # of the result
    fill: complex = 0  # the value of a "constant" border
    combined: Combination | None = None
    smooths: bool = False  # every window keeps a constant as it is, so but for rounding their order in a step is free
    promoted: bool = False  # sums are in `dtype`, and not as `ndimage` makes them
    warning: str | None = None

"""The functions of `schedconv.signal`, with SciPy's signatures, and their window."""

from typing import Any

import numpy as np

from ...errors import listing
from ...ir.expr import DType
from ...lang import arrays
from .calls import filtered
from .filters import Data, Filter, Window
from .scipy_arguments import TYPES, as_array

_BOUNDARIES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "reflect", "symmetric": "reflect"
}  # fmt: skip
_GROWTH = {"full": 1, "same": 0, "valid": -1}  # of the result, for each tap past the first


def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Convolves in the inputs' promoted type. `mode` is full, same or valid, and `boundary` fill, wrap or symm."""
    in1, in2 = as_array(in1), as_array(in2)
    if _needs_swap(in1.shape, in2.shape, mode):
        return filtered(_convolution, in2, _room(in1, in2), in1, mode, boundary, fillvalue, True)
    return filtered(_convolution, in1, None, in2, mode, boundary, fillvalue, True)


def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Correlates `in1` with the conjugate of `in2`. The arguments are those of `convolve2d`."""
    in1, in2 = as_array(in1), as_array(in2)
    if _needs_swap(in1.shape, in2.shape, mode):
        return arrays.flipped(filtered(_convolution, in2, _room(in1, in2), in1, mode, boundary, fillvalue, False))
    return filtered(_convolution, in1, None, in2, mode, boundary, fillvalue, False)


def _needs_swap(first: tuple[int, ...], second: tuple[int, ...], mode: str) -> bool:
    """Whether the inputs change places: in "valid" mode the smaller input slides over the larger."""
    if len(first) != 2 or len(second) != 2:
        raise ValueError(f"both inputs must be 2-D arrays, and their shapes are {tuple(first)} and {tuple(second)}")
    if mode != "valid" or (first[0] >= second[0] and first[1] >= second[1]):
        return False
    if first[0] > second[0] or first[1] > second[1]:
        raise ValueError(
            "for 'valid' mode, one input must be at least as large as the other on both axes, "
            f"and their shapes are {tuple(first)} and {tuple(second)}"
        )
    return True


def _room(small: Any, large: Any) -> Any:
    """An array for the "valid" result, of the small input's kind."""
    dtype = _promoted_type(arrays.numpy_type(small.dtype), arrays.numpy_type(large.dtype))
    return arrays.empty(small, [n - taps + 1 for n, taps in zip(large.shape, small.shape)], dtype)


def _convolution(data: Data, weights: Any, mode: Any, boundary: Any, fillvalue: Any, flipped: bool) -> Filter:
    if mode not in _GROWTH:
        raise ValueError(f"unknown mode {mode!r}; the modes are {listing(_GROWTH)}")
    if boundary not in _BOUNDARIES:
        raise ValueError(f"unknown boundary {boundary!r}; the boundaries are {listing(_BOUNDARIES)}")
    dtype, border = _promoted_type(data.dtype, arrays.numpy_type(weights.dtype)), _BOUNDARIES[boundary]
    fill = _fill(fillvalue, dtype) if border == "constant" else 0
    lengths = tuple(weights.shape)
    shape = tuple(n + _GROWTH[mode] * (taps - 1) for n, taps in zip(data.shape, lengths))
    if min(shape) < 0:
        raise ValueError(f"both inputs are empty on one axis: their shapes are {data.shape} and {lengths}")
    if not all(lengths):
        nothing = Window("sum", (0, 1), (1, 1), (0, 0), "constant", np.zeros((1, 1), dtype), skips_zeros=True)
        return Filter((nothing,), dtype, shape, promoted=True)
    if all(shape) and not all(data.shape) and border != "constant":
        raise ValueError(f"in1 is empty, so the boundary {boundary!r} has nothing to repeat")
    centres = tuple({"full": n - 1, "same": (n - (not flipped)) // 2, "valid": 0}[mode] for n in lengths)
    window = Window("sum", (0, 1), lengths, centres, None if mode == "valid" else border, weights, flipped, not flipped)
    return Filter((window,), dtype, shape, fill, promoted=True)


def _promoted_type(first: DType, second: DType) -> DType:
    try:
        dtype = np.promote_types(first, second)
    except TypeError:
        dtype = np.dtype(object)
    if dtype not in TYPES or dtype.kind == "b":
        raise ValueError(
            f"not available for {first} with {second}: together they must give an integer, float32, float64, "
            "complex64 or complex128"
        )
    return dtype


def _fill(fillvalue: Any, dtype: DType) -> complex:
    try:
        elements = np.array(fillvalue, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"could not cast fillvalue, {fillvalue!r}, to the result's type, {dtype}") from error
    if elements.size != 1:
        raise ValueError(f"fillvalue must be a scalar or an array with one element, not {elements.size}")
    value: complex = elements.item()
    return value

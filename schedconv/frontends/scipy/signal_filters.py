"""The window of `convolve2d` and `correlate2d`."""

from typing import Any

import numpy as np

from ...errors import listing
from ...ir.expr import DType
from ...lang.arrays import numpy_type
from .filters import Data, Filter, Window
from .scipy_arguments import TYPES

_BOUNDARIES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "reflect", "symmetric": "reflect"
}  # fmt: skip
_GROWTH = {"full": 1, "same": 0, "valid": -1}  # of the result, for each tap past the first


def convolution(data: Data, weights: Any, mode: Any, boundary: Any, fillvalue: Any, flipped: bool) -> Filter:
    if mode not in _GROWTH:
        raise ValueError(f"unknown mode {mode!r}; the modes are {listing(_GROWTH)}")
    if boundary not in _BOUNDARIES:
        raise ValueError(f"unknown boundary {boundary!r}; the boundaries are {listing(_BOUNDARIES)}")
    dtype, border = promoted_type(data.dtype, numpy_type(weights.dtype)), _BOUNDARIES[boundary]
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


def promoted_type(first: DType, second: DType) -> DType:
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

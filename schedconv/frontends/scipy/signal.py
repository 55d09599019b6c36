"""The direct convolutions and the medians of `schedconv.signal`, with SciPy's signatures."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import listing
from ...ir.expr import DType
from ...lang import arrays
from ...lang.arrays import untraced
from ...runtime import dask as chunks
from .calls import filtered
from .filters import Data, Filter, Window
from .ndimage import median_filter
from .running import lazy_or_array
from .scipy_arguments import TYPES, on_host

_BOUNDARIES = {
    "fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap", "symm": "reflect", "symmetric": "reflect"
}  # fmt: skip
_GROWTH = {"full": 1, "same": 0, "valid": -1}  # of the result, for each tap past the first


@untraced
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Convolves in the inputs' promoted type. `mode` is full, same or valid, and `boundary` fill, wrap or symm."""
    return _two_dimensional(in1, in2, mode, boundary, fillvalue, True)


@untraced
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Correlates `in1` with the conjugate of `in2`. The arguments are those of `convolve2d`."""
    return _two_dimensional(in1, in2, mode, boundary, fillvalue, False)


@untraced
def medfilt(volume: Any, kernel_size: Any = None) -> Any:
    """The median of an odd window on every axis, 3 long unless given, with zeros outside. A NaN spreads."""
    volume = lazy_or_array(volume)
    volume, dtype = volume if volume.ndim else volume.reshape(1), arrays.numpy_type(volume.dtype)
    if dtype not in TYPES or dtype.kind not in "iuf":
        raise ValueError(f"dtype={dtype} is not supported by medfilt")
    sizes = _odd_sizes(kernel_size, volume.ndim)
    if any(size > length for size, length in zip(sizes, volume.shape)):
        warnings.warn("kernel_size exceeds volume extent: the volume will be zero-padded.", stacklevel=3)
    return median_filter(volume, sizes, mode="constant")


@untraced
def medfilt2d(input: Any, kernel_size: Any = 3) -> Any:
    """`medfilt` of an image."""
    if arrays.numpy_type((input := lazy_or_array(input)).dtype) not in (np.uint8, np.float32, np.float64):
        return medfilt(input, kernel_size)
    if input.ndim != 2:
        raise ValueError(f"the input must be a 2-D array, and its shape is {tuple(input.shape)}")
    return median_filter(input, _odd_sizes(kernel_size, 2), mode="constant")


def _odd_sizes(given: Any, rank: int) -> tuple[int, ...]:
    sizes = on_host(3 if given is None else given)
    if sizes.shape not in ((), (rank,)) or (sizes % 2 != 1).any():
        raise ValueError(
            f"each element of kernel_size should be odd, with one for all {rank} axes or for each: {given!r}"
        )
    return tuple(np.broadcast_to(sizes, rank).tolist())


def _two_dimensional(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, flipped: bool) -> Any:
    in1, in2 = lazy_or_array(in1), lazy_or_array(in2)
    if in1.ndim != 2 or in2.ndim != 2:
        raise ValueError(
            f"both inputs must be 2-D arrays, and their shapes are {tuple(in1.shape)} and {tuple(in2.shape)}"
        )
    return direct(in1, in2, mode, boundary, fillvalue, flipped)


def direct(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, flipped: bool) -> Any:
    swapped, options = needs_swap(in1.shape, in2.shape, mode), (boundary, fillvalue, flipped)
    image, weights = (in2, in1) if swapped else (in1, in2)
    if chunks.is_lazy(weights) and weights.npartitions > 1:
        raise ValueError("the filter is a chunked Dask array, and each output needs all of it; pass its compute()")
    if chunks.is_lazy(image) and mode in ("full", "valid") and boundary in _BOUNDARIES:
        result = _lazily(image, on_host(weights), mode, *options)
        return np.flip(result) if swapped and not flipped else result
    weights = weights.compute() if chunks.is_lazy(weights) else weights
    room = _room(weights, image) if swapped and not any(map(arrays.needs_gradient, (in1, in2))) else None
    result = filtered(_convolution, image, room, weights, mode, *options)
    return arrays.flipped(result) if swapped and not flipped else result


def _lazily(image: Any, weights: Any, mode: str, boundary: str, fillvalue: Any, flipped: bool) -> Any:
    """The valid part of the result in "same" mode, whose pieces keep their shapes. For "full" the image is padded."""
    whole = _convolution(Data(image.shape, image.dtype, None), weights, mode, boundary, fillvalue, flipped)
    for d, taps in enumerate(weights.shape) if mode == "full" else ():
        if (border := _BOUNDARIES[boundary]) == "constant":
            widths = [(taps - 1, taps - 1) if axis == d else (0, 0) for axis in range(image.ndim)]
            image = np.pad(image.astype(whole.dtype) if whole.fill else image, widths, constant_values=whole.fill or 0)
        else:
            ends = np.pad(np.arange(image.shape[d]), taps - 1, "wrap" if border == "wrap" else "symmetric")
            parts = (
                image[(slice(None),) * d + (at,)]
                for at in (ends[: taps - 1], slice(None), ends[len(ends) - taps + 1 :])
            )
            image = np.concatenate(list(parts), d)
    starts = [(taps - (not flipped)) // 2 for taps in weights.shape]
    result = filtered(_convolution, image, None, weights, "same", "fill", 0, flipped)
    return result[tuple(slice(start, start + length) for start, length in zip(starts, whole.shape))]


def needs_swap(first: Sequence[int], second: Sequence[int], mode: str) -> bool:
    """Whether the inputs change places: in "valid" mode the smaller input slides over the larger."""
    if mode != "valid" or all(map(operator.ge, first, second)):
        return False
    if any(map(operator.gt, first, second)):
        raise ValueError(
            "for 'valid' mode, one input must be at least as large as the other on every axis, "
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
    lengths, axes = tuple(weights.shape), tuple(range(weights.ndim))
    shape = tuple(n + _GROWTH[mode] * (taps - 1) for n, taps in zip(data.shape, lengths))
    if min(shape) < 0:
        raise ValueError(f"both inputs are empty on one axis: their shapes are {data.shape} and {lengths}")
    if not all(lengths):
        ones, zeros = (1,) * len(axes), (0,) * len(axes)
        nothing = Window("sum", axes, ones, zeros, "constant", np.zeros(ones, dtype), skips_zeros=True)
        return Filter((nothing,), dtype, shape, promoted=True)
    if all(shape) and not all(data.shape) and border != "constant":
        raise ValueError(f"in1 is empty, so the boundary {boundary!r} has nothing to repeat")
    centres = tuple({"full": n - 1, "same": (n - (not flipped)) // 2, "valid": 0}[mode] for n in lengths)
    window = Window("sum", axes, lengths, centres, None if mode == "valid" else border, weights, flipped, not flipped)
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

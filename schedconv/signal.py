"""`convolve2d` and `correlate2d`, with the arguments, results and exception types of `scipy.signal`.

The inputs may be arrays of NumPy, CuPy or PyTorch, and the result is of the first one's kind.
"""

from typing import Any

from .dropins import arrays as _arrays
from .dropins.calls import filtered as _filtered
from .dropins.signal_filters import convolution as _convolution
from .dropins.signal_filters import promoted_type as _promoted_type
from .dropins.using import watch

__all__ = ["convolve2d", "correlate2d", "watch"]


def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Convolves in the inputs' promoted type. `mode` is full, same or valid, and `boundary` fill, wrap or symm."""
    in1, in2 = _arrays.as_array(in1), _arrays.as_array(in2)
    if _needs_swap(in1.shape, in2.shape, mode):
        return _filtered(_convolution, in2, _room(in1, in2), in1, mode, boundary, fillvalue, True)
    return _filtered(_convolution, in1, None, in2, mode, boundary, fillvalue, True)


def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Any:
    """Correlates `in1` with the conjugate of `in2`. The arguments are those of `convolve2d`."""
    in1, in2 = _arrays.as_array(in1), _arrays.as_array(in2)
    if _needs_swap(in1.shape, in2.shape, mode):
        return _arrays.flipped(_filtered(_convolution, in2, _room(in1, in2), in1, mode, boundary, fillvalue, False))
    return _filtered(_convolution, in1, None, in2, mode, boundary, fillvalue, False)


def _needs_swap(first: tuple[int, ...], second: tuple[int, ...], mode: str) -> bool:
    """In "valid" mode the smaller input slides over the larger."""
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
    """For the "valid" result, of the small input's kind."""
    dtype = _promoted_type(_arrays.numpy_type(small.dtype), _arrays.numpy_type(large.dtype))
    return _arrays.empty(small, [n - taps + 1 for n, taps in zip(large.shape, small.shape)], dtype)

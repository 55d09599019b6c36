"""Filters with the arguments, results and exception types of `scipy.signal`.

A signal may be an array of NumPy, CuPy, PyTorch or Dask, and the result is of its kind. `watch` shows their kernels.
"""

from .frontends.kernel_cache import watch
from .frontends.scipy.convolutions import choose_conv_method, convolve, correlate, fftconvolve, oaconvolve
from .frontends.scipy.line_filters import lfilter, resample_poly, sosfilt, sosfiltfilt, upfirdn
from .frontends.scipy.signal import convolve2d, correlate2d, medfilt, medfilt2d

__all__ = [
    "choose_conv_method", "convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "lfilter", "medfilt",
    "medfilt2d", "oaconvolve", "resample_poly", "sosfilt", "sosfiltfilt", "upfirdn", "watch",
]  # fmt: skip

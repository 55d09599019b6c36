"""Filters with the arguments, results and exception types of `scipy.ndimage`.

Each takes an array of NumPy, CuPy, PyTorch or Dask, and returns one of that kind. `watch` shows their kernels.
"""

from .frontends.kernel_cache import watch
from .frontends.scipy.ndimage import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    laplace,
    maximum_filter,
    minimum_filter,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d", "laplace",
    "maximum_filter", "minimum_filter", "prewitt", "sobel", "uniform_filter", "uniform_filter1d", "watch",
]  # fmt: skip

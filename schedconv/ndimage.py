"""Filters with the arguments, results and exception types of `scipy.ndimage`.

Each takes an array of NumPy, CuPy, PyTorch or Dask, and returns one of that kind. `watch` shows their kernels.
"""

from .frontends.kernel_cache import watch
from .frontends.scipy.binary import binary_closing, binary_dilation, binary_erosion, binary_opening
from .frontends.scipy.interpolation import (
    affine_transform,
    map_coordinates,
    rotate,
    shift,
    spline_filter,
    spline_filter1d,
    zoom,
)
from .frontends.scipy.morphology import (
    black_tophat,
    generate_binary_structure,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    morphological_gradient,
    white_tophat,
)
from .frontends.scipy.ndimage import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    maximum_filter,
    maximum_filter1d,
    median_filter,
    minimum_filter,
    minimum_filter1d,
    percentile_filter,
    prewitt,
    rank_filter,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "affine_transform", "binary_closing", "binary_dilation", "binary_erosion", "binary_opening", "black_tophat",
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "generate_binary_structure", "grey_closing", "grey_dilation",
    "grey_erosion", "grey_opening", "laplace", "map_coordinates", "maximum_filter", "maximum_filter1d", "median_filter",
    "minimum_filter", "minimum_filter1d", "morphological_gradient", "percentile_filter", "prewitt", "rank_filter",
    "rotate", "shift", "sobel", "spline_filter", "spline_filter1d", "uniform_filter", "uniform_filter1d", "watch",
    "white_tophat", "zoom",
]  # fmt: skip

"""The functions of `schedconv.ndimage`, with SciPy's signatures."""

import warnings
from typing import Any

from ...lang.arrays import untraced
from . import ndimage_filters
from .calls import filtered
from .scipy_arguments import on_host, whole


@untraced
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The sum of each window times the weights, conjugated if complex. Elements under a zero weight are not read."""
    return filtered(ndimage_filters.correlation, input, output, weights, mode, cval, origin, axes, False)


@untraced
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The sum of each window times the flipped weights. Elements under a zero weight are not read."""
    return filtered(ndimage_filters.correlation, input, output, weights, mode, cval, origin, axes, True)


@untraced
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Correlates along one axis. A NaN under a zero weight spreads."""
    return filtered(ndimage_filters.correlation1d, input, output, weights, axis, mode, cval, origin, False)


@untraced
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Convolves along one axis. A NaN under a zero weight spreads."""
    return filtered(ndimage_filters.correlation1d, input, output, weights, axis, mode, cval, origin, True)


@untraced
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Convolves each axis with a Gaussian, or its derivative of this `order`, cut off at `truncate` sigmas."""
    return filtered(ndimage_filters.gaussian, input, output, None, sigma, order, mode, cval, truncate, radius, axes)


@untraced
def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """`gaussian_filter` along one axis."""
    return filtered(ndimage_filters.gaussian1d, input, output, None, sigma, axis, order, mode, cval, truncate, radius)


@untraced
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean of `size` elements along each axis in turn."""
    return filtered(ndimage_filters.uniform, input, output, None, size, mode, cval, origin, axes)


@untraced
def uniform_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """The mean of `size` elements along one axis."""
    return filtered(ndimage_filters.uniform1d, input, output, None, size, axis, mode, cval, origin)


@untraced
def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The least of the elements in a box of `size`, or of those where `footprint` is true. A NaN spreads."""
    warn_if_both(size, footprint)
    return filtered(ndimage_filters.extreme, input, output, footprint, size, mode, cval, origin, axes, "min")


@untraced
def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The greatest of the elements in a box of `size`, or of those where `footprint` is true. A NaN spreads."""
    warn_if_both(size, footprint)
    return filtered(ndimage_filters.extreme, input, output, footprint, size, mode, cval, origin, axes, "max")


@untraced
def minimum_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """The least of `size` elements along one axis."""
    return filtered(ndimage_filters.extreme1d, input, output, None, size, axis, mode, cval, origin, "min")


@untraced
def maximum_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, origin: int = 0
) -> Any:
    """The greatest of `size` elements along one axis."""
    return filtered(ndimage_filters.extreme1d, input, output, None, size, axis, mode, cval, origin, "max")


@untraced
def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The middle element of a box of `size` or of a footprint, or the larger of two. A NaN spreads."""
    warn_if_both(size, footprint)
    options = size, mode, cval, origin, axes, None, None
    return filtered(ndimage_filters.ranked, input, output, on_host(footprint), *options)


@untraced
def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The element at place `rank` in rising order; a negative one counts from the largest. A NaN spreads."""
    warn_if_both(size, footprint)
    options = size, mode, cval, origin, axes, whole(rank, "rank"), None
    return filtered(ndimage_filters.ranked, input, output, on_host(footprint), *options)


@untraced
def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The element that has this percentage of its window below it. A NaN spreads."""
    warn_if_both(size, footprint)
    options = size, mode, cval, origin, axes, None, percentile
    return filtered(ndimage_filters.ranked, input, output, on_host(footprint), *options)


@untraced
def sobel(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    """Correlates `axis` with -1, 0, 1, and every other axis with 1, 2, 1."""
    return filtered(ndimage_filters.edges, input, output, None, axis, mode, cval, 2)


@untraced
def prewitt(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Any:
    """Correlates `axis` with -1, 0, 1, and every other axis with 1, 1, 1."""
    return filtered(ndimage_filters.edges, input, output, None, axis, mode, cval, 1)


@untraced
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Any:
    """The sum of the second differences along the axes."""
    return filtered(ndimage_filters.laplacian, input, output, None, mode, cval, axes)


@untraced
def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """The sum of the second derivatives of a Gaussian along the axes. It also takes `truncate` and `radius`."""
    options = sigma, mode, cval, axes, *_gaussian_options(**kwargs), 2
    return filtered(ndimage_filters.gaussian_derivatives, input, output, None, *options)


@untraced
def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """The norm of the first derivatives of a Gaussian along the axes. It also takes `truncate` and `radius`."""
    options = sigma, mode, cval, axes, *_gaussian_options(**kwargs), 1
    return filtered(ndimage_filters.gaussian_derivatives, input, output, None, *options)


def _gaussian_options(*, truncate: float = 4.0, radius: Any = None) -> tuple[float, Any]:
    return truncate, radius


def warn_if_both(size: Any, footprint: Any) -> None:
    if size is not None and footprint is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=4)

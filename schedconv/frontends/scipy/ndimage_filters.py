"""The windows of each function of `ndimage`. Each takes the data, the weights or None, and SciPy's other arguments."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...lang.arrays import numpy_type
from ...library.splines import prefilter_taps
from .filters import Data, Filter, Operation, Window
from .scipy_arguments import (
    border_mode,
    centre,
    centres,
    each,
    fill_value,
    one_axis,
    refuse_complex,
    result_type,
    rising,
    rising_origins,
    some_axes,
    spline_mode,
    whole,
)

MOST_RANKED = 1 << 20
_LEAST_SIGMA = 1e-15  # SciPy leaves an axis with no more than this alone


def correlation(data: Data, weights: Any, mode: Any, cval: Any, origin: Any, axes: Any, flipped: bool) -> Filter:
    window = _block("sum", data, _numbers(weights), mode, origin, some_axes(axes, data), flipped)
    return _filter(data, [window], cval, promotes=True)


def correlation1d(data: Data, weights: Any, axis: Any, mode: Any, cval: Any, origin: Any, flipped: bool) -> Filter:
    weights = _numbers(weights)
    if weights.ndim != 1 or not weights.shape[0]:
        fault = IndexError if flipped and not weights.ndim else RuntimeError
        raise fault(f"no filter weights given: they must be one row of numbers, not of shape {tuple(weights.shape)}")
    window = _row(one_axis(axis, data), weights, mode, origin, flipped)
    return _filter(data, [window], cval, promotes=True)


def gaussian(
    data: Data, _: None, sigma: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any, axes: Any
) -> Filter:
    rows = _by_axis(some_axes(axes, data), sigma=sigma, order=order, mode=mode, radius=radius)
    rows = [row for row in rows if row[1] > _LEAST_SIGMA]
    windows = [_gaussian_row(axis, sigma, order, truncate, radius, mode) for axis, sigma, order, mode, radius in rows]
    return _filter(data, windows, cval, smooths=not any(row[2] for row in rows))


def gaussian1d(
    data: Data, _: None, sigma: Any, axis: Any, order: Any, mode: Any, cval: Any, truncate: Any, radius: Any
) -> Filter:
    window = _gaussian_row(one_axis(axis, data), sigma, order, truncate, radius, mode)
    return _filter(data, [window], cval, promotes=True)


def uniform(data: Data, _: None, size: Any, mode: Any, cval: Any, origin: Any, axes: Any) -> Filter:
    return _filter(data, _box("mean", size, mode, origin, some_axes(axes, data)), cval, promotes=True, smooths=True)


def uniform1d(data: Data, _: None, size: Any, axis: Any, mode: Any, cval: Any, origin: Any) -> Filter:
    return _filter(data, [_one_run("mean", data, size, axis, mode, origin)], cval, promotes=True)


def extreme(
    data: Data, footprint: Any, size: Any, mode: Any, cval: Any, origin: Any, axes: Any, operation: Operation
) -> Filter:
    windows = _extremes(operation, data, footprint, size, None, mode, origin, axes)
    return _filter(data, windows, cval, smooths=all(window.weights is None for window in windows))


def extreme1d(
    data: Data, _: None, size: Any, axis: Any, mode: Any, cval: Any, origin: Any, operation: Operation
) -> Filter:
    refuse_complex(data.dtype)
    return _filter(data, [_one_run(operation, data, size, axis, mode, origin)], cval)


def ranked(
    data: Data, footprint: Any, size: Any, mode: Any, cval: Any, origin: Any, axes: Any, rank: Any, percentile: Any
) -> Filter:
    """The median, unless a rank or a percentile is given."""
    refuse_complex(data.dtype)
    filtered = some_axes(axes, data)
    if footprint is None and size is None:
        raise RuntimeError("no footprint or filter size provided")
    lengths = [whole(n, "size") for n in each(size, "size", len(filtered))] if footprint is None else footprint.shape
    if math.prod(lengths) > MOST_RANKED:
        raise ValueError(f"a rank's window may have {MOST_RANKED:,} elements, and this has {math.prod(lengths):,}")
    footprint = np.ones(lengths, bool) if footprint is None else footprint.astype(bool)
    count = int(footprint.sum())
    if percentile is not None:
        if not 0 <= (percentile := percentile + 100 * (percentile < 0)) <= 100:
            raise RuntimeError(f"invalid percentile: it must be from -100 to 100, not {percentile}")
        rank = min(int(float(count) * percentile / 100), count - 1)
    place = count // 2 if rank is None else rank + count * (rank < 0)
    if not 0 <= place < count:
        raise RuntimeError(
            f"rank not within filter footprint size: it is {rank}, and the footprint has {count} elements"
        )
    if place in (0, count - 1):
        # A full footprint becomes a box there, whose lengths follow the axes as they are listed.
        mode = mode if isinstance(mode, str) else rising(mode, "mode", filtered)
        origin = rising_origins(origin, filtered, len(data.shape))
        return extreme(data, footprint, None, mode, cval, origin, sorted(filtered), "max" if place else "min")
    return _filter(data, [replace(_block("rank", data, footprint, mode, origin, filtered), place=place)], cval)


def spline(data: Data, _: None, order: int, mode: Any, axis: Any) -> Filter:
    """Along one axis, or all if it is None."""
    axes = range(len(data.shape)) if axis is None else [one_axis(axis, data)] if order > 1 else []
    dtype, _warning = result_type(data, False, True)
    single = dtype in (np.float32, np.complex64)
    taps = prefilter_taps(order, "float32" if single else "float64") if axes else None
    windows = [_row(d, taps, spline_mode(mode)) for d in axes if data.shape[d] > 1]
    return _filter(data, windows, 0, promotes=True, smooths=True)


def morphology(
    data: Data, footprint: Any, size: Any, heights: Any, mode: Any, cval: Any, origin: Any, axes: Any, plan: str
) -> Filter:
    """The `plan` is a chain of erosions and dilations, such as "ed", or the difference of two, such as "-ed"."""
    if size is None and footprint is None and heights is None:
        raise ValueError("size, footprint, or structure must be specified")
    windows, chains = [], plan.split("-")
    for chain, steps in enumerate(chains):
        for step, letter in enumerate(steps or "="):
            operation: Operation = "min" if letter == "e" else "max"
            found = _extremes(operation, data, footprint, size, heights, mode, origin, axes, letter == "d")
            as_input = step < len(steps) - 1 or (len(chains) > 1 and len(steps) < 2)
            found = (found if steps else []) or [Window("copy")]
            windows += [replace(window, chain=chain, step=step, as_input=as_input) for window in found]
    flat = heights is None and all(window.weights is None for window in windows)
    return _filter(data, windows, cval, smooths=flat, combined="difference" if len(chains) > 1 else None)


def gaussian_derivatives(
    data: Data, _: None, sigma: Any, mode: Any, cval: Any, axes: Any, truncate: Any, radius: Any, order: int
) -> Filter:
    """The norm of the first derivatives along the axes, or the sum of the second ones."""
    axes, every, windows = some_axes(axes, data), range(len(data.shape)), list[Window]()
    if order == 1:
        refuse_complex(data.dtype)
    else:  # SciPy smooths only these axes for a Laplacian, and all for a gradient
        sigmas = dict(_by_axis(every if len(axes) == len(every) else axes, sigma=sigma))
        sigma = [sigmas.get(axis, 0) for axis in every]
    for chain, (axis, own) in enumerate(_by_axis(axes, mode=mode) if axes else ()):
        orders = [order * (other == axis) for other in every]
        found = gaussian(data, None, sigma, orders, own, cval, truncate, radius, None).windows
        windows += [replace(window, chain=chain) for window in found]
    return _filter(data, windows, cval, combined=("norm" if order == 1 else "sum") if axes else None)


def edges(data: Data, _: None, axis: Any, mode: Any, cval: Any, middle: int) -> Filter:
    """A difference along `axis`, then 1, `middle`, 1 along each of the others."""
    axis, modes = one_axis(axis, data), each(mode, "mode", len(data.shape))
    across = [_row(other, np.array([1.0, middle, 1]), modes[other]) for other in range(len(modes)) if other != axis]
    return _filter(data, [_row(axis, np.array([-1.0, 0, 1]), modes[axis]), *across], cval)


def laplacian(data: Data, _: None, mode: Any, cval: Any, axes: Any) -> Filter:
    axes = some_axes(axes, data)
    rows = _by_axis(axes, mode=mode) if axes else []
    windows = [replace(_row(axis, np.array([1.0, -2, 1]), mode), chain=n) for n, (axis, mode) in enumerate(rows)]
    return _filter(data, windows, cval, combined="sum" if rows else None)


def _extremes(
    operation: Operation,
    data: Data,
    footprint: Any,
    size: Any,
    heights: Any,
    mode: Any,
    origin: Any,
    axes: Any,
    flipped: bool = False,
) -> list[Window]:
    if footprint is None and size is None and heights is None:
        raise RuntimeError("no footprint provided; give size or footprint")
    if heights is not None:
        heights = heights.astype(float) * (-1 if operation == "min" else 1)
        footprint = np.ones(heights.shape) if footprint is None else footprint
        if heights.shape != footprint.shape:
            raise RuntimeError(f"structure has shape {heights.shape}, and footprint {footprint.shape}; they must agree")
    if isinstance(footprint, np.ndarray):  # to look at one on the GPU would make the host wait
        if not (footprint := footprint.astype(bool)).any():
            raise ValueError("an all-zero footprint is not supported")
        if footprint.all() and heights is None:
            size, footprint = footprint.shape, None
    refuse_complex(data.dtype)
    axes = some_axes(axes, data)
    if footprint is None:
        return _box(operation, size, mode, origin, axes, flipped)
    window = replace(_block(operation, data, footprint, mode, origin, axes, flipped), heights=heights)
    return [replace(window, weights=None, skips_zeros=False) if heights is not None and footprint.all() else window]


def _filter(data: Data, windows: Sequence[Window], cval: Any, promotes: bool = False, **traits: Any) -> Filter:
    sums = (window.weights for window in windows if window.operation == "sum")
    complex_weights = any(numpy_type(weights.dtype).kind == "c" for weights in sums)
    dtype, warning = result_type(data, complex_weights, promotes)
    fill = fill_value(cval, data, complex_weights) if windows else 0
    return Filter(tuple(windows) or (Window("copy"),), dtype, data.shape, fill, warning=warning, **traits)


def _by_axis(axes: Sequence[int], **options: Any) -> list[tuple[Any, ...]]:
    return list(zip(axes, *(each(value, name, len(axes)) for name, value in options.items())))


def _numbers(weights: Any) -> Any:
    if weights is None:
        raise RuntimeError("no filter weights given")
    return weights.astype(complex if weights.dtype.kind == "c" else float) if type(weights) is np.ndarray else weights


def _row(axis: int, weights: Any, mode: Any, origin: Any = 0, flipped: bool = False) -> Window:
    window = _run("sum", axis, weights.shape[0], mode, origin, flipped)
    return replace(window, weights=weights, flipped=flipped, conjugated=not flipped)


def _gaussian_row(axis: int, sigma: Any, order: Any, truncate: Any, radius: Any, mode: Any) -> Window:
    return replace(_row(axis, _bell(sigma, order, truncate, radius), mode), bell=not order)


def _run(operation: Operation, axis: int, length: int, mode: Any, origin: Any, flipped: bool = False) -> Window:
    return Window(operation, (axis,), (length,), (centre(origin, length, flipped),), border_mode(mode))


def _one_run(operation: Operation, data: Data, size: Any, axis: Any, mode: Any, origin: Any) -> Window:
    if size < 1:
        raise RuntimeError(f"incorrect filter size: it must be 1 or more, not {size!r}")
    return _run(operation, one_axis(axis, data), whole(size, "size"), mode, origin)


def _box(
    operation: Operation, size: Any, mode: Any, origin: Any, axes: Sequence[int], flipped: bool = False
) -> list[Window]:
    rows = _by_axis(axes, size=size, mode=mode, origin=origin)
    return [_run(operation, axis, int(size), mode, origin, flipped) for axis, size, mode, origin in rows if size > 1]


def _block(
    operation: Operation, data: Data, weights: Any, mode: Any, origin: Any, axes: Sequence[int], flipped: bool = False
) -> Window:
    if weights.ndim != len(axes) or not all(weights.shape):
        name = "weights" if operation == "sum" else "footprint"
        raise RuntimeError(
            f"{len(axes)} axes are filtered, so {name} must have as many, none of them empty; "
            f"the shape is {tuple(weights.shape)}"
        )
    taps = list(zip(sorted(axes), weights.shape, centres(origin, weights.shape, axes, len(data.shape), flipped)))
    swept, lengths, before = (tuple(tap[part] for tap in taps if tap[1] > 1) for part in range(3))
    return Window(operation, swept, lengths, before, border_mode(mode), weights, flipped, not flipped, True)


def _bell(sigma: Any, order: Any, truncate: Any, radius: Any) -> NDArray[np.float64]:
    """The taps that correlate with a derivative of the sampled Gaussian."""
    sigma = float(sigma)
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"the radius must be a nonnegative integer, not {radius!r}; sigma is {sigma}")
    if order < 0:
        raise ValueError(f"order must be non-negative, not {order!r}")
    if not (variance := sigma * sigma):
        raise ZeroDivisionError(f"sigma is {sigma}, which gives no Gaussian; gaussian_filter leaves such an axis alone")
    distances = np.arange(-int(radius), int(radius) + 1, dtype=float)
    bell = np.exp(distances**2 * (-0.5 / variance))
    # Each derivative is the bell times a Hermite polynomial, and those follow a recurrence.
    earlier, factor = np.zeros_like(bell), np.ones_like(bell)
    for n in range(whole(order, "order") if order else 0):
        earlier, factor = factor, (distances * factor - n * earlier) / variance
    taps: NDArray[np.float64] = factor * (bell / bell.sum())
    return taps

"""The interpolation of `schedconv.ndimage`, with SciPy's signatures."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...lang import arrays
from ...lang.arrays import untraced
from . import ndimage_filters, warps
from .calls import filtered
from .filters import Data
from .running import delivered, refuse_lazy, run
from .scipy_arguments import (
    TYPES,
    as_array,
    border_mode,
    checked_output,
    constant,
    each,
    fill_value,
    on_host,
    result_type,
    whole,
)


@untraced
def spline_filter1d(input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror") -> Any:
    """The coefficients along one axis of the spline that passes through the data."""
    return filtered(ndimage_filters.spline, input, output, None, _order(order), mode, whole(axis, "axis"))


@untraced
def spline_filter(input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror") -> Any:
    """The coefficients of the spline that passes through the data."""
    return filtered(ndimage_filters.spline, input, output, None, _order(order, 2), mode, None)


@untraced
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The input's spline at the points whose coordinates lie along the first axis of `coordinates`."""
    refuse_lazy("map_coordinates", coordinates=coordinates)
    call, places = _Interpolation("map_coordinates", input, output, order, mode, cval, prefilter), as_array(coordinates)
    checked_output(call.array, places)
    if (dtype := arrays.numpy_type(places.dtype)).kind == "c":
        raise TypeError("complex type not supported: coordinates are real numbers")
    if dtype not in TYPES:
        raise RuntimeError(f"coordinate array data type not supported: it is {dtype}")
    if places.ndim < 2 or places.shape[0] != call.rank:
        raise RuntimeError(
            f"invalid shape for coordinate array: it is {tuple(places.shape)}, and must start with the input's "
            f"{call.rank} axes and have at least one more"
        )
    return call("given", range(call.rank), places.shape[1:], {"coordinates": places}, coordinates=dtype)


@untraced
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The input's spline at `matrix @ o + offset` for each output `o`. The matrix may be a diagonal, or homogeneous."""
    call = _Interpolation("affine_transform", input, output, order, mode, cval, prefilter)
    if output_shape is None:
        output_shape = call.image.shape if call.array is None else call.array.shape
    shape, matrix, rank = [whole(n, "output_shape") for n in output_shape], on_host(matrix).astype(float), call.rank
    if matrix.ndim == 2 and matrix.shape[1] == rank + 1 and len(matrix) in (rank, rank + 1):
        if (matrix[rank:] != [0] * rank + [1]).any():
            raise ValueError(
                f"a homogeneous matrix must end with the row {[0] * rank + [1]}, not {matrix[rank].tolist()}"
            )
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    if not shape or matrix.shape not in ((rank, len(shape)), (rank,) * (rank == len(shape))) or not matrix.ndim:
        raise RuntimeError(
            f"no proper affine matrix provided: from {len(shape)} axes to {rank} it has shape {(rank, len(shape))}, "
            f"not {matrix.shape}"
        )
    offsets = [float(n) for n in each(on_host(offset), "offset", rank)]
    if matrix.ndim == 1:
        # SciPy shifts first, which decides on which side of an edge a place falls.
        lines = [(at / by, by, 0.0) if by else (0.0, by, at) for at, by in zip(offsets, matrix.tolist())]
        return call.scaled(shape, lines)
    return call.by_matrix(range(rank), shape, matrix, offsets)


@untraced
def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The input moved by so many elements along each axis."""
    call = _Interpolation("shift", input, output, order, mode, cval, prefilter)
    return call.scaled(call.image.shape, [(-float(n), 1.0, 0.0) for n in each(on_host(shift), "shift", call.rank)])


@untraced
def zoom(
    input: Any,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Any:
    """Scales so that the centres of the first and last elements stay, or with `grid_mode` their outer edges."""
    call = _Interpolation("zoom", input, output, order, mode, cval, prefilter)
    lengths = list(call.image.shape)
    shape = [round(n * float(factor)) for n, factor in zip(lengths, each(on_host(zoom), "zoom", call.rank))]
    if grid_mode and mode in ("constant", "wrap"):
        warnings.warn(
            f"It is recommended to use mode = grid-{mode} instead of {mode} when grid_mode is True.", stacklevel=3
        )
    ends, half = (0, 0.5) if grid_mode else (1, 0.0)
    scales = [(n - ends) / (m - ends) if m != ends else 1.0 for n, m in zip(lengths, shape)]
    return call.scaled(shape, [(half, scale, -half) for scale in scales], held=not grid_mode)


@untraced
def rotate(
    input: Any,
    angle: float,
    axes: Sequence[int] = (1, 0),
    reshape: bool = True,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """The input turned by `angle` degrees in the plane of two axes. With `reshape`, the result holds all of it."""
    refuse_lazy("rotate", input=input)
    rank, plane = (input := as_array(input)).ndim, list(axes)
    if rank < 2 or len(plane) != 2 or not all(float(d).is_integer() and -rank <= d < rank for d in plane):
        raise ValueError(f"invalid rotation plane: axes must be two of the input's {rank} axes, not {axes!r}")
    if len(plane := sorted({int(d) % rank for d in plane})) < 2:
        raise ValueError(f"invalid rotation plane: {axes!r} names one axis twice")
    call = _Interpolation("rotate", input, output, order, mode, cval, prefilter)
    quarters, rest = divmod(float(constant(angle)) + 45, 90)  # so that right angles are exact
    turn = 1j ** int(quarters % 4) * complex(math.cos(rest := math.radians(rest - 45)), math.sin(rest))
    matrix, lengths = np.array([[turn.real, turn.imag], [-turn.imag, turn.real]]), np.array(input.shape)[plane]
    made = (np.abs(matrix) @ lengths + 0.5).astype(int) if reshape else lengths
    shape = [int(dict(zip(plane, made)).get(d, n)) for d, n in enumerate(input.shape)]
    return call.by_matrix(plane, shape, matrix, ((lengths - 1) / 2 - matrix @ ((made - 1) / 2)).tolist())


def _order(order: Any, least: int = 0) -> int:
    if not least <= order <= 5:
        raise RuntimeError(f"spline order not supported: it must be from {least} to 5, not {order}")
    return whole(order, "order")


class _Interpolation:
    """The arguments that the functions share, checked."""

    def __init__(self, name: str, input: Any, output: Any, order: Any, mode: Any, cval: Any, prefilter: Any) -> None:
        refuse_lazy(name, input=input)
        self._order, self.image, self._mode = _order(order), as_array(input), mode
        self.rank, (output, self.array) = self.image.ndim, checked_output(output, self.image)
        self._data = Data(tuple(self.image.shape), arrays.numpy_type(self.image.dtype), output)
        border_mode(mode)
        if not self.rank:
            raise RuntimeError("input and output rank must be > 0")
        self._fill, self._prefilter = complex(fill_value(cval, self._data, False)), bool(prefilter) and order > 1

    def scaled(self, shape: Sequence[int], lines: Sequence[tuple[float, float, float]], held: bool = False) -> Any:
        """Scales and shifts each axis. One that stays as it is, is left alone, unless the spline would smooth it.

        Places are `held` to the last element if only rounding could take them past it.
        """
        exact, lengths = self._prefilter or self._order < 2, self.image.shape
        still = [
            exact and m == n and (by, before + after) == (1, 0)
            for m, n, (before, by, after) in zip(shape, lengths, lines)
        ]
        axes = [d for d in range(self.rank) if not still[d]]
        # The pass along the rows costs the most for each output, so it comes where they are fewest.
        axes = sorted(axes, key=lambda d: 1 if d == axes[-1] else 2 * (shape[d] >= lengths[d]))
        values = {f"{name}{d}": n for d in axes for name, n in zip(("before", "scale", "after"), lines[d])}
        values |= {f"most{d}": lengths[d] - 1.0 if held else math.inf for d in axes}
        return self("scaled", axes, shape, values)

    def by_matrix(self, axes: Sequence[int], shape: Sequence[int], matrix: Any, offsets: Sequence[float]) -> Any:
        values = {f"matrix{row}_{column}": float(n) for (row, column), n in np.ndenumerate(matrix)}
        values |= {f"most{d}": math.inf for d in axes}
        return self("matrix", axes, shape, values | {f"offset{row}": n for row, n in enumerate(offsets)})

    def __call__(
        self, kind: Any, axes: Sequence[int], shape: Sequence[int], values: dict[str, Any], **more: Any
    ) -> Any:
        shape, source = tuple(shape), self._data.dtype
        if min(shape) < 0:
            raise ValueError(f"negative dimensions are not allowed, and the result would have shape {shape}")
        dtype, warning = result_type(self._data._replace(shape=shape), False, True)
        if warning:
            warnings.warn(warning, stacklevel=5)
        if math.prod(shape) and not all(self._data.shape):
            raise ValueError(f"the input has shape {self._data.shape}, so there is nothing to interpolate")
        prefilter, target = self._prefilter and bool(axes), arrays.numpy_type(dtype)
        warp = warps.Warp(kind, tuple(axes), self._order, self._mode, prefilter, source, target, **more)
        shapes = {"N": self._data.shape, "M": shape if len(axes) == self.rank else [shape[d] for d in sorted(axes)]}
        with np.errstate(over="ignore"):
            if warp.takes_fill:
                values["cval"] = np.array(self._fill if source.kind == "c" else self._fill.real, warp.fill)
        call = partial(run, warps.algorithm, warp, shapes, image=self.image, **values)
        if self.array is None and any(map(arrays.needs_gradient, (self.image, values.get("coordinates")))):
            return call()
        return delivered(lambda out: call(out=out), self.image, self.array, shape, dtype)

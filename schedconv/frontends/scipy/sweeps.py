"""Parts a filter into what its kernel depends on, and the values that a call passes. The less the first, the better."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...ir.expr import DType
from ...ir.ops import complex_type, real_type
from ...ir.ranges import type_range
from ...lang import arrays
from ...lang.algorithm import types
from .filters import Filter, Operation, Window

# A window beyond either limit is padded to one of a few lengths.
_MOST_TAPS_IN_A_ROW, _MOST_TAPS = 65, 1024
_REACH_BITS = 3
_MOST_TAP_CHANGE = 2**-17  # as a share of the tap
_UINT8, _FLOAT64 = np.dtype("uint8"), np.dtype("float64")


class Argument(NamedTuple):
    """An input of the kernel, other than the image."""

    name: str
    shape: tuple[int, ...]
    dtype: DType


class Sweep(NamedTuple):
    """A window with its values taken out."""

    operation: Operation
    axes: tuple[int, ...]
    lengths: tuple[int, ...]
    centres: tuple[int, ...]
    mode: str | None
    work: DType  # what it computes in
    weights: Argument | None
    flipped: bool
    live: Argument | None  # taps where it is zero are left out
    fill: float | Argument
    divisor: int | Argument  # of a mean
    heights: Argument | None
    chain: int
    result: DType
    rank: tuple[int, bytes] | None  # the place and the footprint, which decide a network


class Sweeps:
    """The sweeps of one filter, on data of the type `source`."""

    def __init__(self, filter: Filter, source: DType) -> None:
        self._filter, self._target = filter, real_type(arrays.numpy_type(filter.dtype))
        self._arguments: dict[tuple[object, ...], Argument] = {}
        self.values: dict[str, Any] = {}  # of the arguments that the host holds
        self.device_weights: tuple[str, Callable[[Any], Any] | None] | None = None  # their name, and what readies them
        self.rounded = False

        windows, source = filter.windows, real_type(source)
        ordered = windows[0].operation in ("min", "max") and types.holds(source, filter.fill.real)
        if filter.smooths and source == self._target and (source.kind == "f" or ordered):
            quicker = sorted(windows, key=lambda window: window.axes, reverse=True)
            windows = tuple(sorted(quicker, key=lambda window: (window.chain, window.step)))
        sweeps: list[Sweep] = []
        for window, following in zip(windows, (*windows[1:], None)):
            result = source if window.as_input else arrays.numpy_type(filter.dtype)
            result = between(result) if following and following.chain == window.chain else result
            first = not sweeps or sweeps[-1].chain != window.chain
            sweeps.append(self._sweep(window, source if first else sweeps[-1].result, result))
        self.all = tuple(sweeps)

    def _sweep(self, window: Window, source: DType, result: DType) -> Sweep:
        work, fill = self._arithmetic(window, source := real_type(source))
        widths = _padding(window)
        self.rounded |= bool(widths)
        rank = (window.place, window.weights.tobytes()) if window.operation == "rank" else None
        weights, values = self._weights(window, work, widths)
        on_host, count, live = values is not None, math.prod(window.lengths), None
        learnt = window.operation == "sum" and arrays.needs_gradient(window.weights)  # a zero has a gradient too
        if window.skips_zeros and not (rank or learnt) and (widths or not on_host or not values.all()):
            live = weights
        elif widths and on_host and np.count_nonzero(values) == count:
            live = weights  # the padding is all that is zero
        elif widths:
            live = self._argument("live", arrays.padded(np.ones(window.lengths, bool), widths))
        pads = widths or [(0, 0)] * len(window.axes)
        return Sweep(
            window.operation,
            window.axes,
            tuple(before + length + after for length, (before, after) in zip(window.lengths, pads)),
            tuple(before + centre for centre, (before, _) in zip(window.centres, pads)),
            window.mode or ("constant" if widths else None),
            work,
            weights if window.operation == "sum" else None,
            window.flipped and weights is not None and not on_host and not widths,
            live,
            self._fill(window, fill, source, work),
            0 if window.operation != "mean" else self._argument("count", np.array(count, work)) if widths else count,
            None if window.heights is None else self._argument("heights", self._heights(window, widths).astype(work)),
            window.chain,
            result,
            rank,
        )

    def _heights(self, window: Window, widths: list[tuple[int, int]]) -> Any:
        return _readied(window.lengths, window.flipped, False, widths, window.heights)

    def _arithmetic(self, window: Window, source: DType) -> tuple[DType, complex]:
        """The type to compute in, and the border's value."""
        fill = self._filter.fill if window.mode == "constant" and window.axes else 0
        if self._filter.promoted:
            return types.widened(self._target), fill
        if window.operation not in ("sum", "mean"):
            work, fill = _ordering(window, source, source if window.as_input else self._target, fill.real)
            single = source == self._target == types.FLOAT32
            return work if window.heights is None else source if single else _FLOAT64, fill
        host = window.weights if isinstance(window.weights, np.ndarray) else None
        gain = float(np.abs(host).sum()) if host is not None else math.prod(window.lengths)
        if source == self._target == types.FLOAT32:
            in_range = all(not 0 < size < math.inf or 1e-37 < size < 1e38 for size in (gain, abs(fill)))
            return types.FLOAT32 if in_range else _FLOAT64, fill
        # Where every sum is a small whole number, int32 gives what float64 does, and sooner.
        whole = window.weights is None or (host is not None and host.dtype.kind == "f" and (host == host.round()).all())
        if whole and source.kind != "f" and types.holds(types.INT32, fill.real):
            return types.INT32 if max(gain, 1) * max(256**source.itemsize, abs(fill)) < 2**31 else _FLOAT64, fill
        return _FLOAT64, fill

    def _weights(self, window: Window, work: DType, widths: list[tuple[int, int]]) -> tuple[Argument | None, Any]:
        """The weights' argument, and their values, if the host holds them."""
        if (weights := window.weights) is None or window.operation == "rank":
            return None, None
        stem = "weights" if window.operation == "sum" else "footprint"
        on_host, dtype = isinstance(weights, np.ndarray), arrays.numpy_type(weights.dtype)
        flip, conjugate = window.flipped and (on_host or bool(widths)), window.conjugated and dtype.kind == "c"
        ready = functools.partial(_readied, window.lengths, flip, conjugate, widths)
        if on_host:
            weights = _summing_to_one(weights) if window.bell and work == types.FLOAT32 else weights
            own = complex_type(work) if dtype.kind == "c" else work
            values = np.array(ready(weights), own if window.operation == "sum" else bool)
            return self._argument(stem, values), values
        shape = tuple(map(sum, zip(window.lengths, map(sum, widths)))) if widths else window.lengths
        self.device_weights = stem, ready if widths or conjugate or weights.shape != shape else None
        return Argument(stem, shape, dtype), None

    def _fill(self, window: Window, fill: complex, source: DType, work: DType) -> float | Argument:
        """The border's value, or the argument that holds it.

        Only the values that many calls share are compiled in.
        """
        if fill == 0:
            return 0
        if window.operation in ("min", "max") and fill == identity(window.operation, source):
            return identity(window.operation, source)
        return self._argument("cval", np.array(fill, complex_type(work)) if fill.imag else np.array(fill.real, work))

    def _argument(self, stem: str, value: Any) -> Argument:
        key = stem, value.shape, value.dtype, value.tobytes()
        if key not in self._arguments:
            earlier = sum(other[0] == stem for other in self._arguments)
            self._arguments[key] = Argument(f"{stem}{earlier + 1 if earlier else ''}", value.shape, value.dtype)
            self.values[self._arguments[key].name] = value
        return self._arguments[key]


def between(dtype: DType) -> DType:
    """The type of a result before the last. SciPy's bools are bytes, which can hold more than 1."""
    return _UINT8 if dtype == types.BOOL else dtype


def identity(operation: str, dtype: DType) -> float:
    """The value that changes no result."""
    if operation not in ("min", "max"):
        return 0
    return type_range(dtype)[operation == "min"]


def _ordering(window: Window, source: DType, target: DType, fill: float) -> tuple[DType, float]:
    """Compares in the data's own type where that gives SciPy's result, since float64 would round 64-bit integers."""
    work, (low, high) = between(source), type_range(source)
    if source.kind == "f":
        with np.errstate(over="ignore"):
            narrowed = float(source.type(fill))
        alike = narrowed == fill or target == source or window.weights is not None
        return (source, narrowed) if alike else (_FLOAT64, fill)
    if window.weights is not None or window.heights is not None:  # SciPy then casts the value to the data's type
        if abs(fill) < 2**31:
            return work, np.array(int(fill)).astype(work).item()
        return work, 0 if math.isnan(fill) else int(min(max(fill, low), high))
    fill = min(fill, high) if window.operation == "min" else max(fill, low)  # beyond that it is never chosen
    if target == source and abs(fill) >= 2**63:  # SciPy's cast of it is undefined
        fill = min(max(fill, low), high)
    if low <= fill <= high and (target.kind != "f" or fill == int(fill)):
        return work, int(fill)
    return _FLOAT64, fill


def _padding(window: Window) -> list[tuple[int, int]]:
    """The dead taps before and after each axis, or nothing for a short window."""
    short = max(window.lengths, default=0) <= _MOST_TAPS_IN_A_ROW and math.prod(window.lengths) <= _MOST_TAPS
    if short or window.operation == "rank":
        return []

    def spare(reach: int) -> int:
        return -reach % (1 << max(reach.bit_length() - _REACH_BITS, 0))

    return [(spare(centre), spare(length - 1 - centre)) for length, centre in zip(window.lengths, window.centres)]


def _summing_to_one(bell: Any) -> Any:
    """A symmetric bell in float32. From the centre out, each tap takes up what rounding took from those before it."""
    half, owed = bell[len(bell) // 2 :].tolist(), 0.0
    for n, tap in enumerate(half):
        copies, most = 2 if n else 1, tap * _MOST_TAP_CHANGE
        half[n] = float(np.float32(tap + min(max(owed / copies, -most), most)))
        owed += (tap - half[n]) * copies
    return np.array(half[:0:-1] + half, np.float32)


def _readied(lengths: tuple[int, ...], flip: bool, conjugate: bool, widths: list[tuple[int, int]], weights: Any) -> Any:
    weights = weights.reshape(lengths)
    weights = arrays.flipped(weights) if flip else weights
    weights = arrays.padded(weights, widths) if widths else weights
    return weights.conj() if conjugate else weights

"""The recursive and the resampling filters of `schedconv.signal`, with SciPy's signatures."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import listing
from ...ir.expr import DType
from ...ir.ops import real_type
from ...lang import arrays
from ...lang.algorithm.recurrences import LONGEST_STEP
from ...lang.arrays import untraced
from ...library.parts import replaced
from ...library.recursive import Cascade, is_stable, tables
from ...runtime import dask as chunks
from . import lines
from .filters import Data
from .running import beside, lazy_or_array, refuse_lazy, run
from .scipy_arguments import TYPES, on_host, one_axis

_FEW_LINES, _LONG_LINE = 256, 1 << 16  # which then run in pieces
_PADDINGS = {"odd": "antireflect", "even": "reflect", "constant": "edge", None: "edge"}


@untraced
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """Filters along an axis by the transfer function `b / a`. Given a state `zi`, it also returns the next."""
    b, a, signal = np.atleast_1d(on_host(b)), np.atleast_1d(on_host(a)), _Signal("lfilter", x, axis)
    for name, taps in (("b", b), ("a", a)):
        if taps.ndim != 1 or not taps.size:
            raise ValueError(f"{name} must be one row of numbers, not empty, and its shape is {taps.shape}")
    if not a[0]:
        raise ValueError("a[0] must not be 0")
    if len(a) > LONGEST_STEP + 1:
        raise ValueError(f"a may have {LONGEST_STEP + 1} coefficients at most, and it has {len(a)}")
    state = None if zi is None else signal.state(zi)
    dtype = signal.promote([b, a], state)
    b, a = (each.astype(dtype)[None] / a[0].astype(dtype) for each in (b, a))
    if state is None:
        return signal.cascade(signal.array, b, a)
    shape = replaced(signal.shape, signal.d, max(b.size, a.size) - 1)
    fitting = (n == m or (n == 1 and d != signal.d) for d, (n, m) in enumerate(zip(state.shape, shape)))
    if len(state.shape) != len(shape) or not all(fitting):
        raise ValueError(f"unexpected shape for zi: expected {shape}, found {tuple(state.shape)}")
    whole = arrays.empty(state, shape, signal.dtype)
    whole[...] = state
    return signal.cascade(signal.array, b, a, whole)


@untraced
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    """Filters along an axis by second-order sections. Given a state `zi`, it also returns the next."""
    signal, rows = _Signal("sosfilt", x, axis), _sections(sos)
    state = None if zi is None else signal.state(zi)
    b, a = np.hsplit(rows.astype(signal.promote([rows], state)), 2)
    if state is None:
        return signal.cascade(signal.array, b, a)
    if tuple(state.shape) != (shape := (len(b), *replaced(signal.shape, signal.d, 2))):
        raise ValueError(
            f"invalid zi shape: for this input and {len(b)} sections it is {shape}, not {tuple(state.shape)}"
        )
    # A section at a time, since the next state needs the end of each one's result.
    result, final = signal.array, arrays.empty(signal.array, shape, signal.dtype)
    for n in range(len(b)):
        result, final[n] = signal.cascade(result, b[n : n + 1], a[n : n + 1], state[n])
    return result, final


@untraced
def sosfiltfilt(sos: Any, x: Any, axis: int = -1, padtype: str | None = "odd", padlen: int | None = None) -> Any:
    """Filters forwards and then backwards, which shifts no phase. Each end is first extended by `padlen` samples."""
    signal, rows = _Signal("sosfiltfilt", x, axis), _sections(sos)
    if padtype not in _PADDINGS:
        raise ValueError(f"unknown padtype {padtype!r}; it must be 'even', 'odd', 'constant' or None")
    taps = 2 * len(rows) + 1 - int(min((rows[:, 2] == 0).sum(), (rows[:, 5] == 0).sum()))
    edge = 0 if padtype is None else 3 * taps if padlen is None else max(int(padlen), 0)
    if signal.shape[signal.d] <= edge:
        raise ValueError(f"the length of the input vector x must be greater than padlen, which is {edge}")
    dtype = signal.promote([rows if rows.dtype.kind in "fc" else rows.astype(float)])
    b, a = np.hsplit(rows.astype(np.result_type(rows, float)), 2)
    if not a.sum(1).all():
        raise np.linalg.LinAlgError("the filter has a pole at 1, so it has no steady state to start from")
    gain, b, a = (np.array(each, dtype) for each in (np.prod(b.sum(1) / a.sum(1)), b, a))
    return signal.cascade(signal.array, b, a, None, (_PADDINGS[padtype], edge), gain=gain)


@untraced
def upfirdn(h: Any, x: Any, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: Any = 0) -> Any:
    """Puts `up - 1` zeros after each sample, filters by `h`, and keeps one sample in `down`."""
    if (taps := on_host(h)).ndim != 1 or not taps.size:
        raise ValueError(f"h must be 1-D with non-zero length, and its shape is {taps.shape}")
    if min(int(up), int(down)) < 1:
        raise ValueError(f"both up and down must be >= 1, not {up} and {down}")
    if (mode := mode.lower()) not in lines.EXTENSIONS:
        raise ValueError(f"unknown mode {mode!r}; the modes are {listing(lines.EXTENSIONS)}")
    return _Signal("upfirdn", x, axis).resampled(taps, int(up), int(down), None, mode, cval)


@untraced
def resample_poly(
    x: Any,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Any:
    """Resamples by `up / down` with no delay. `window` shapes the low-pass filter, or is that filter's taps."""
    if up != int(up) or down != int(down) or min(up, down) < 1:
        raise ValueError(f"up and down must be integers >= 1, not {up} and {down}")
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}")
    signal, common = _Signal("resample_poly", x, axis), math.gcd(int(up), int(down))
    if (up := int(up) // common) == (down := int(down) // common):
        return signal.array.copy() if chunks.is_lazy(signal.array) else arrays.copied(signal.array)
    if padtype not in (known := lines.BACKGROUNDS + lines.EXTENSIONS):
        raise ValueError(f"unknown padtype {padtype!r}; it must be one of {listing(known)}")
    if not (isinstance(window, list) or hasattr(window, "shape")):
        dtype = real_type(signal.dtype) if signal.dtype.kind in "fc" else np.dtype(float)
        taps = _low_pass(max(up, down), window).astype(dtype)
    elif (taps := on_host(window)).ndim != 1 or not taps.size:
        raise ValueError(f"window must be 1-D and not empty, and its shape is {taps.shape}")
    return signal.resampled(taps * up, up, down, (len(taps) - 1) // 2, padtype, cval or 0)


@functools.lru_cache(32)
def _low_pass(rate: int, window: Any) -> NDArray[np.float64]:
    places = np.arange(-10 * rate, 10 * rate + 1)
    if isinstance(window, tuple) and len(window) == 2 and window[0] == "kaiser":
        shape = np.kaiser(len(places), window[1])
    else:
        try:
            from scipy.signal import get_window
        except ImportError:
            raise ValueError(f"the window {window!r} needs SciPy; install that, or give the filter's taps") from None
        shape = get_window(window, len(places), fftbins=False)
    taps: NDArray[np.float64] = np.sinc(places / rate) * shape
    return taps / float(taps.sum())


def _sections(sos: Any) -> NDArray[Any]:
    rows: NDArray[Any] = np.atleast_2d(on_host(sos))
    if rows.shape[1:] != (6,) or not len(rows):
        raise ValueError(f"sos array must be shape (n_sections, 6), not {rows.shape}")
    if (rows[:, 3] != 1).any():
        raise ValueError("sos[:, 3] should be all ones")
    return rows


@functools.lru_cache(32)
def _tables(coefficients: bytes, longest: int) -> tuple[NDArray[np.float64], ...]:
    """Nothing, for a filter that grows."""
    b, a = np.hsplit(np.frombuffer(coefficients).reshape(-1, 6), 2)
    return tables(b, a, longest) if is_stable(a) else ()


class _Signal:
    """An array of lines along one axis. A kernel sees the axes before that as one, and those after it as another."""

    def __init__(self, function: str, x: Any, axis: Any) -> None:
        self.function, self.array = function, lazy_or_array(x)
        self.shape, self.dtype = tuple(self.array.shape), arrays.numpy_type(self.array.dtype)
        if not self.shape:
            raise ValueError("x must be at least 1-D")
        self.d, self._lazy = one_axis(axis, Data(self.shape, self.dtype, None)), chunks.is_lazy(self.array)

    def state(self, zi: Any) -> Any:
        refuse_lazy(f"{self.function} with a state", x=self.array, zi=zi)
        return beside(self.array, zi)

    def promote(self, coefficients: Sequence[NDArray[Any]], state: Any = None) -> DType:
        """Takes the type of the result, and gives that of the coefficients, which stay real if they are."""
        types = [arrays.numpy_type(each.dtype) for each in (*coefficients, state) if each is not None]
        self.dtype = np.result_type(self.dtype, *types)
        if self.dtype not in TYPES or self.dtype.kind not in "fc":
            raise NotImplementedError(f"input type '{self.dtype}' not supported; give float or complex coefficients")
        return self.dtype if any(map(np.iscomplexobj, coefficients)) else real_type(self.dtype)

    def _seen(self, array: Any) -> tuple[Any, tuple[int, ...], int]:
        """The array as a kernel takes it, that one's shape, and the number of the lines' axis."""
        if self._lazy:
            return array, tuple(array.shape), self.d
        before, after = math.prod(self.shape[: self.d]), math.prod(self.shape[self.d + 1 :])
        shape = *[before] * (before != 1), array.shape[self.d], *[after] * (after != 1)
        return array.reshape(shape), shape, int(before != 1)

    def _made(self, result: Any, d: int) -> Any:
        return result.reshape(replaced(self.shape, self.d, result.shape[d]))

    def cascade(self, array: Any, b: Any, a: Any, state: Any = None, both_ways: Any = None, **values: Any) -> Any:
        if self._lazy and self.array.numblocks[self.d] > 1 and a.shape[1] > 1:
            raise ValueError(
                f"x is chunked along axis {self.d}, and each result of {self.function} depends on its whole line; "
                f"call x.rechunk({{{self.d}: -1}}) first"
            )
        (x, shape, d), length, made = self._seen(array), self.shape[self.d], [b, a]
        few = 0 < math.prod(shape) < _FEW_LINES * length and length >= _LONG_LINE and b.dtype.kind != "c"
        if few and a.shape[1] > 1 and max(b.shape[1], a.shape[1]) in ((2, 3) if state is None else (3,)):
            b, a = (np.pad(each, ((0, 0), (0, 3 - each.shape[1]))) for each in made)
            longest = 1 << (length + 2 * (both_ways[1] if both_ways else 0)).bit_length()
            made = [b, a, *_tables(np.hstack([b, a]).astype(float).tobytes(), longest)]
        values |= dict(zip(Cascade._fields, map(np.ascontiguousarray, made)))
        values |= {} if state is None else {"zi": self._seen(state)[0]}
        source, held = arrays.numpy_type(x.dtype), None if state is None else arrays.numpy_type(values["zi"].dtype)
        recipe = lines.Recursive(d, source, self.dtype, b.dtype, tuple(each.shape for each in made), held, both_ways)
        if a.shape[1] == 1 and state is None:
            del values["a"]
        result = run(lines.recursive, recipe, {"N": shape}, x=x, **values)
        return self._made(result, d) if state is None else tuple(self._made(each, d) for each in result)

    def resampled(self, taps: NDArray[Any], up: int, down: int, delay: int | None, mode: str, cval: Any) -> Any:
        averaged = mode in ("mean", "median") and self.dtype.kind not in "fc"
        self.dtype = np.result_type(self.dtype, np.float64 if averaged else np.float32)
        taps = taps.astype(self.promote([taps]))
        if not (length := self.shape[self.d]) and delay is not None:
            mode, cval = "constant", 0
        if not length and (mode != "constant" or (delay is None and len(taps) + down <= up)):
            raise ValueError(f"x is empty along axis {self.d}, so {self.function} has nothing to extend")
        (x, shape, d), h = self._seen(self.array), np.pad(taps, (0, -len(taps) % up)).reshape(-1, up)
        mode = "zero" if mode == "constant" and cval == 0 else mode
        values = {"cval": np.array(cval, self.dtype)} if mode == "constant" else {}
        recipe = lines.Polyphase(d, arrays.numpy_type(x.dtype), self.dtype, h.dtype, up, down, len(taps), delay, mode)
        return self._made(run(lines.polyphase, recipe, {"N": shape}, x=x, h=h, **values), d)

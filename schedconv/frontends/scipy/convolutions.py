"""The convolutions of `schedconv.signal` in any number of dimensions, by FFT or directly, with SciPy's signatures."""

import contextlib
import math
import timeit
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...errors import listing
from ...ir.expr import DType
from ...ir.hardware import round_up
from ...ir.ops import complex_type, real_type
from ...lang import arrays
from ...lang.arrays import untraced
from ...library.fourier import Field
from ...library.overlap_save import Tiling, best_tilings, convolved, passes
from ...library.parts import axes_of
from ...runtime import dask as chunks
from .filters import Data
from .running import Shape, beside, lazy_or_array, run
from .scipy_arguments import TYPES, some_axes
from .signal import direct, needs_swap

_MODES, _METHODS = ("full", "same", "valid"), ("auto", "direct", "fft")
_POINT = 40  # multiply-adds of the direct sum that take as long as a point of a round of butterflies
_WORTHWHILE = 1 << 26  # multiply-adds, below which a transform's longer compilation would never pay
_EXACT = 2**44  # the largest sum of integers that rounding a float64 transform is sure to give back


class _Recipe(NamedTuple):
    """The larger input is the image. Along a carried axis, either may be `spread` from a length of 1."""

    tilings: tuple[tuple[int, Tiling], ...]  # by axis
    spread: tuple[tuple[bool, bool], ...]
    types: tuple[DType, DType]
    work: DType
    target: DType
    known: tuple[tuple[int, ...], ...] | None  # the taps, growths and starts, where a Dask array needs them fixed


@untraced
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """Convolves by FFT along some axes, and broadcasts along the others. A NaN spreads to the whole of its tiles."""
    in1, in2 = _operands(in1, in2, mode)
    if not (math.prod(in1.shape) and math.prod(in2.shape)):
        return arrays.empty(in1, (0,), np.dtype(float))
    return _by_fft(in1, in2, mode, axes, None)


@untraced
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """The same as `fftconvolve`, which takes tiles of the size that suits the filter."""
    return fftconvolve(in1, in2, mode, axes)


@untraced
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Convolves along all axes, in the inputs' promoted type. "auto" takes what `choose_conv_method` says."""
    in1, in2 = _operands(in1, in2, mode)
    if method not in _METHODS:
        raise ValueError(f"unknown method {method!r}; the methods are {listing(_METHODS)}")
    if not (math.prod(in1.shape) and math.prod(in2.shape)):
        raise ValueError(f"neither input may be empty, and their shapes are {tuple(in1.shape)} and {tuple(in2.shape)}")
    needs_swap(in1.shape, in2.shape, mode)
    dtype = np.result_type(*(arrays.numpy_type(each.dtype) for each in (in1, in2)))
    if not in1.ndim or (choose_conv_method(in1, in2, mode) if method == "auto" else method) == "fft":
        return _by_fft(in1, in2, mode, None, dtype)
    if dtype.kind != "b" and all(arrays.numpy_type(each.dtype) in TYPES for each in (in1, in2)):
        return direct(in1, in2, mode, "fill", 0, True)
    wide = np.result_type(dtype, np.float32)
    return _converted(direct(_converted(in1, wide), _converted(in2, wide), mode, "fill", 0, True), dtype)


@untraced
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Any:
    """Correlates `in1` with the conjugate of `in2`. The arguments are those of `convolve`."""
    in1, in2 = _operands(in1, in2, mode)
    in2 = np.flip(in2) if chunks.is_lazy(in2) else arrays.flipped(in2)
    return convolve(in1, in2.conj() if arrays.numpy_type(in2.dtype).kind == "c" else in2, mode, method)


@untraced
def choose_conv_method(in1: Any, in2: Any, mode: str = "full", measure: bool = False) -> Any:
    """Says "fft" where that is quicker, and "direct" elsewhere. With `measure` it times both.

    It also says "direct" unless a transform is sure to change no integer, and to spread no NaN or infinity.
    """
    in1, in2 = _operands(in1, in2, mode)
    if measure:

        def call(method: str) -> None:
            arrays.to_host(convolve(in1, in2, mode, method).reshape(-1)[:1])  # which waits for the GPU

        times = {method: min(timeit.repeat(partial(call, method), number=1, repeat=3)) for method in ("fft", "direct")}
        return min(times, key=times.__getitem__), times
    kinds = [arrays.numpy_type(each.dtype).kind for each in (in1, in2)]
    lengths = [_window(n, m, mode)[1] for n, m in zip(in1.shape, in2.shape)]
    larger, smaller = sorted((in1.shape, in2.shape), key=math.prod, reverse=True)
    dims = [d for d in range(in1.ndim) if min(larger[d], smaller[d]) > 1]
    work = math.prod(lengths) * math.prod(smaller if mode == "valid" else in2.shape) * 2 ** kinds.count("c")
    if work < _WORTHWHILE or not dims:
        return "direct"
    outputs, paired = tuple(lengths[d] for d in dims), "c" not in kinds
    points = passes(best_tilings(tuple(smaller[d] for d in dims), outputs, paired), outputs, paired)
    if work < _POINT * points * math.prod(lengths) / math.prod(outputs):
        return "direct"
    most = _largest(in1) * _largest(in2) * math.prod(smaller)
    if set(kinds) <= set("biu"):
        return "fft" if most <= _EXACT else "direct"
    limits = np.finfo(np.result_type(np.float32, *(arrays.numpy_type(each.dtype) for each in (in1, in2))))
    return "fft" if most * math.prod(larger) <= float(limits.max) else "direct"  # which bounds the spectra's product


def _operands(in1: Any, in2: Any, mode: Any) -> tuple[Any, Any]:
    in2 = beside(in1 := lazy_or_array(in1), in2)
    if in1.ndim != in2.ndim:
        raise ValueError(
            f"the inputs must have as many axes, and their shapes are {tuple(in1.shape)} and {tuple(in2.shape)}"
        )
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {listing(_MODES)}")
    if others := [t for t in map(arrays.numpy_type, (in1.dtype, in2.dtype)) if t not in (*TYPES, np.float16)]:
        raise ValueError(
            f"not available for {others[0]}: give bools, integers, or floats and complex numbers of up to 64 bits"
        )
    return in1, in2


def _converted(array: Any, dtype: DType) -> Any:
    return array.to(arrays.torch_type(dtype)) if arrays.is_torch(array) else array.astype(dtype)


def _largest(array: Any) -> float:
    """A bound on the magnitude of an array's values, or NaN if one is. If they cannot be read, it is the type's."""
    dtype = arrays.numpy_type(array.dtype)
    if chunks.is_lazy(array) or arrays.is_captured(array):
        return math.inf if dtype.kind in "fc" else 256.0**dtype.itemsize
    if dtype.kind == "c":
        return _largest(array.real) + _largest(array.imag)
    # PyTorch has no extremes of its wider unsigned types.
    values = arrays.to_host(array) if arrays.is_torch(array) and dtype.kind == "u" else arrays.detached(array)
    with values.device if arrays.is_cupy(values) else contextlib.nullcontext():
        return float(np.maximum(float(values.max()), -float(values.min())))


def _window(first: int, second: int, mode: str) -> tuple[int, int]:
    """Where the result starts in the full one, and its length."""
    if mode == "valid":
        return min(first, second) - 1, abs(first - second) + 1
    return (0, first + second - 1) if mode == "full" else ((second - 1) // 2, first)


def _by_fft(in1: Any, in2: Any, mode: str, axes: Any, target: DType | None) -> Any:
    """With no `target`, the result is a float, unless it is only the inputs' product."""
    named = some_axes(axes, Data(tuple(in1.shape), in1.dtype, None)) if axes is not None else range(in1.ndim)
    if in1.ndim and not named:
        raise ValueError("when provided, axes cannot be empty")
    if mode == "same":  # of a filter that slides over one element, only the centre counts
        centres = (
            slice((m - 1) // 2, (m + 1) // 2) if n == 1 and d in named else slice(m)
            for d, (n, m) in enumerate(zip(in1.shape, in2.shape))
        )
        in2 = in2[(*centres, ...)]
    pairs = list(zip(in1.shape, in2.shape))
    dims = [d for d in sorted(named) if min(pairs[d]) > 1]
    if any(d not in dims and n != m and min(n, m) > 1 for d, (n, m) in enumerate(pairs)):
        raise ValueError(f"incompatible shapes for in1 and in2: {tuple(in1.shape)} and {tuple(in2.shape)}")
    needs_swap([in1.shape[d] for d in dims], [in2.shape[d] for d in dims], mode)
    image, filter = sorted((in1, in2), key=lambda each: -math.prod(each.shape[d] for d in dims))
    windows, taps = [_window(*pairs[d], mode) for d in dims], [filter.shape[d] for d in dims]
    starts, lengths = [start for start, _ in windows], [length for _, length in windows]
    types = arrays.numpy_type(image.dtype), arrays.numpy_type(filter.dtype)
    if target is None:
        floats = (np.result_type(each, np.float32) if each.kind in "fc" else np.dtype(float) for each in types)
        target = np.result_type(*(floats if dims else types))
    work = np.result_type(target, np.float32) if target.kind in "fc" else np.dtype(float if dims else target)
    tilings = best_tilings(tuple(map(_rounded, taps)), tuple(lengths), work.kind != "c") if dims else []
    shapes = {
        "N": [image.shape[d] if d in dims else max(pair) for d, pair in enumerate(pairs)],
        "K": taps,
        "M": lengths,
        "S": starts,
    }
    known = None
    if chunks.is_lazy(image):
        known = tuple(taps), tuple(m - image.shape[d] for d, m in zip(dims, lengths)), tuple(starts)
        shapes |= {"K": [], "M": [], "S": []}
    spread = tuple((n == 1, m == 1) for n, m in zip(image.shape, filter.shape))
    recipe = _Recipe(tuple(zip(dims, tilings)), spread, types, work, target, known)
    return run(_algorithm, recipe, shapes, image=image, filter=filter)


def _rounded(taps: int) -> int:
    """One of four lengths for each doubling, so that similar filters share a kernel."""
    unit = 1 << max((taps - 2).bit_length() - 3, 0)
    return round_up(taps - 1, unit) + 1


def _algorithm(recipe: _Recipe, shape: Shape, taps: Shape, lengths: Shape, starts: Shape) -> sc.Func:
    tilings, names = dict(recipe.tilings), tuple(axis.name for axis in axes_of(shape))
    if recipe.known:
        taps, growths, starts = recipe.known
        lengths = [shape[d] + growth for d, growth in zip(tilings, growths)]

    def along(own: Shape, carried: Shape) -> tuple[Any, ...]:
        return tuple(dict(zip(tilings, own)).get(d, n) for d, n in enumerate(carried))

    def field(number: int, name: str, own: Shape, moves: Shape) -> Field:
        spread = [each[number] for each in recipe.spread]
        source = sc.Input(name, along(own, [1 if one else n for one, n in zip(spread, shape)]), recipe.types[number])
        padded, moved = (
            sc.border(source, ["constant" if d in tilings else None for d in range(len(shape))]),
            along(moves, [0] * len(shape)),
        )

        def element(at: Sequence[Any]) -> sc.Expr:
            value = padded[tuple(0 if one else position + move for one, position, move in zip(spread, at, moved))]
            return sc.cast(value, recipe.work if value.dtype.kind == "c" else real_type(recipe.work))

        return Field(names, source.shape if number else along(lengths, shape), complex_type(recipe.work), element)

    image, filter = field(0, "image", [shape[d] for d in tilings], starts), field(1, "filter", taps, [])
    made = (
        convolved(image, filter, tilings, recipe.work.kind != "c", "convolution") if tilings else image.times(filter.at)
    )
    return made.defined("convolution", partial(_stored, target=recipe.target))


def _stored(value: sc.Expr, target: DType) -> sc.Expr:
    if target.kind in "biu" and value.dtype.kind == "f":
        value = sc.cast(sc.round(value), "int64")
    return sc.cast(value, target)

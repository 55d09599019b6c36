"""Reads the arguments that `scipy.ndimage`'s functions share, and refuses bad ones with SciPy's exception types."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import listing
from ...ir.expr import DType
from ...lang.algorithm.tensors import MODES
from ...lang.arrays import autocast_type, is_cupy, is_torch, needs_gradient, numpy_type, refuse_tracers, to_host
from ...runtime.dask import refuse_lazy_out
from .filters import Data

_MODES = {mode: mode for mode in MODES} | {"grid-mirror": "reflect", "grid-wrap": "wrap", "grid-constant": "constant"}
TYPES = frozenset(map(np.dtype, "?bBhHiIqQfdFD"))
TYPE_NAMES = "bool, the integers, float32, float64, complex64 and complex128"


def whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def each(value: Any, name: str, count: int) -> list[Any]:
    """One value for all the axes, or one for each."""
    if isinstance(value, str) or not np.iterable(value):
        return [value] * count
    if len(values := list(value)) != count:
        raise RuntimeError(f"{name} has {len(values)} values, and {count} axes are filtered")
    return values


def one_axis(axis: Any, data: Data) -> int:
    return int(np.lib.array_utils.normalize_axis_index(whole(axis, "axis"), len(data.shape)))


def some_axes(axes: Any, data: Data) -> list[int]:
    rank = len(data.shape)
    if axes is None:
        return list(range(rank))
    if not isinstance(several := [axes] if np.isscalar(axes) else axes, Iterable):
        raise ValueError(f"axes takes an integer, several of them or None, not {axes!r}")
    given = [whole(axis, "each of axes") for axis in several]
    if outside := [axis for axis in given if not -rank <= axis < rank]:
        raise ValueError(f"axis {outside[0]} is out of range for an input with {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"axes must be unique, and {given} names one twice")
    return [axis % rank for axis in given]


def border_mode(mode: Any) -> str:
    if not isinstance(mode, str) and isinstance(mode, Iterable):
        raise RuntimeError(f"a sequence of modes is not supported here; give one mode, not {mode!r}")
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(f"boundary mode not supported: {mode!r}; the modes are {listing(_MODES)}")
    return _MODES[mode]


def spline_mode(mode: Any) -> str:
    """The border of the filter that gives a spline's coefficients."""
    border_mode(mode)
    return "wrap" if mode == "grid-wrap" else "reflect" if mode in ("nearest", "reflect", "grid-mirror") else "mirror"


def centre(origin: Any, length: int, flipped: bool = False) -> int:
    """How many of a window's elements lie before the output's own."""
    before = length // 2 + whole(origin, "origin")
    if not 0 <= before < length:
        raise ValueError(f"invalid origin {origin}: for {length} taps it is {-(length // 2)} to {(length - 1) // 2}")
    return length - 1 - before if flipped else before


def rising(value: Any, name: str, axes: Sequence[int]) -> list[Any]:
    """The value for `each` of the axes, in their rising order."""
    by_axis = dict(zip(axes, each(value, name, len(axes))))
    return [by_axis[axis] for axis in sorted(axes)]


def rising_origins(origin: Any, axes: Sequence[int], rank: int) -> list[Any]:
    """The origins of a block of weights, which lies on the axes in rising order.

    In SciPy they follow `axes`, unless that names them all.
    """
    return rising(origin, "origin", sorted(axes) if len(axes) == rank else axes)


def centres(origin: Any, lengths: Sequence[int], axes: Sequence[int], rank: int, flipped: bool = False) -> list[int]:
    """The `centre` on each axis of a block of weights."""
    return [centre(at, length, flipped) for at, length in zip(rising_origins(origin, axes, rank), lengths)]


def fill_value(cval: Any, data: Data, complex_weights: bool) -> complex:
    """The checked `cval`. A whole number stays an `int`, which keeps all 64 bits."""
    value = constant(cval).item() if getattr(cval, "ndim", None) == 0 else cval
    if isinstance(value, complex):
        if data.dtype.kind != "c":
            raise (ValueError if complex_weights else TypeError)(f"cval is complex, {cval!r}, and the input is real")
        return value
    if not hasattr(value, "__float__") or np.ndim(value):
        raise TypeError(f"cval must be a number, not {cval!r}")
    return value if isinstance(value, int) and abs(value) < 2**64 else float(value)


def is_type(output: Any) -> bool:
    """Whether `output=` names a type, of NumPy or PyTorch, and not an array."""
    return isinstance(output, type | np.dtype | str) or type(output).__name__ == "dtype"


def result_type(data: Data, complex_weights: bool, promotes: bool) -> tuple[DType, str | None]:
    """The result's type, and a warning if `output=` names a real type that `promotes` has to make complex."""
    output, warning, is_complex = data.output, None, complex_weights or data.dtype.kind == "c"
    if data.dtype not in TYPES:
        raise RuntimeError(f"array type not supported: the input is {data.dtype}; the types are {TYPE_NAMES}")
    if output is None:
        return np.promote_types(data.dtype, np.complex64) if is_complex else data.dtype, None
    if not is_type(output):
        dtype = numpy_type(output.dtype)
        if tuple(output.shape) != data.shape:
            raise RuntimeError(f"output shape not correct: it is {tuple(output.shape)}, and the input's {data.shape}")
    elif isinstance(output, str):
        if (dtype := np.dtype(output)).kind == "b":
            raise RuntimeError(f"an output type given as text must be numeric, not {output!r}; pass output=bool")
    else:
        dtype = np.dtype(output) if isinstance(output, type | np.dtype) else numpy_type(output)
        if is_complex and promotes and dtype.kind != "c":
            dtype, warning = np.promote_types(dtype, np.complex64), "promoting specified output dtype to complex"
    if is_complex and dtype.kind != "c":
        raise RuntimeError(f"output must have complex dtype, as the result has; it is {dtype}")
    if not is_complex and dtype.kind == "c":
        raise RuntimeError(f"array type not supported: output is {dtype}, and the result is real")
    if numpy_type(dtype) not in TYPES:
        raise RuntimeError(f"array type not supported: output is {dtype}; the types are {TYPE_NAMES}")
    return dtype, warning


def refuse_complex(*types: DType) -> None:
    if any(dtype.kind == "c" for dtype in types):
        raise TypeError("complex type not supported: this filter takes real numbers")


def as_array(value: Any) -> Any:
    """An array of NumPy, CuPy or PyTorch as it is, and anything else as NumPy reads it. Autocast widens a tensor."""
    if type(value) is np.ndarray or is_cupy(value):
        return value
    if not is_torch(value):
        return np.asarray(value)
    refuse_tracers([value])
    return value.float() if value.element_size() == 2 and autocast_type(value) else value


def checked_output(output: Any, *inputs: Any) -> tuple[Any, Any]:
    """`output=` for a result of these inputs: as a type, an array or None; and the array alone, or None."""
    if output is None or is_type(output):
        return output, None
    refuse_lazy_out(output)
    if any(map(needs_gradient, (output, *inputs))):
        raise RuntimeError(
            "a tensor requires a gradient, which an array as output= cannot carry; drop that, or detach()"
        )
    array = output if is_torch(output) else as_array(output)
    return array, array


def constant(value: Any) -> Any:
    """An argument that the host reads, and which so gets no gradient."""
    if needs_gradient(value):
        raise RuntimeError(
            "only the data, the weights of a convolution and coordinates get a gradient; detach() any other argument"
        )
    return value


def on_host(value: Any) -> Any:
    """NumPy's array of something that decides what is compiled, or None. For one on the GPU, the host waits."""
    return None if value is None else to_host(as_array(constant(value)))

"""Brings the values of a constant to an array of one of the language's types."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import AlgorithmError
from ...ir import ops
from ...ir.expr import DType
from .. import arrays
from . import types

MOST_BYTES = 1 << 30


def constant_values(given: Any, dtype: Any, name: str, floats: DType = types.FLOAT32) -> NDArray[Any]:
    """The values as an array of one of the language's types.

    With no `dtype`, those of Python's numbers that are not whole take the precision of `floats`.
    """
    values = numbers_of(given, name)
    if dtype is not None:
        target = types.find_type(dtype)
    elif isinstance(given, list | tuple | int | float | complex) and not isinstance(given, np.generic):
        target = number_type(values, floats)
    else:
        target = types.find_type(values.dtype)
    if values.size * target.itemsize > MOST_BYTES:
        raise AlgorithmError(f"{name} has more than {MOST_BYTES:,} bytes; declare an sc.Input, and bind it")
    if values.dtype.kind == "c" != target.kind:
        raise AlgorithmError(f"{name} is {target}, which cannot hold complex numbers; give another dtype=")
    with np.errstate(all="ignore"):
        converted: NDArray[Any] = np.asarray(ops.apply("cast", [values], target))
        kept = converted == values if target.kind in "biu" else np.isfinite(converted) == np.isfinite(values)
    if not kept.all():
        raise AlgorithmError(f"{name} is {target}, which cannot hold {values[~kept].flat[0]}; give another dtype=")
    return converted


def number_type(values: NDArray[Any], floats: DType) -> DType:
    """The type that these take where they are only numbers, whose width was not chosen."""
    return {"b": types.BOOL, "i": types.INT32, "u": types.INT32, "c": ops.complex_type(floats)}.get(
        values.dtype.kind, floats
    )


def numbers_of(given: Any, name: str) -> NDArray[Any]:
    """An array of any library, or lists of numbers, as a NumPy array."""
    if isinstance(given, np.ma.MaskedArray):
        raise AlgorithmError(f"{name} is a masked array, and its mask would be ignored; pass its filled(value)")
    try:
        values = np.asarray(arrays.to_host(given) if arrays.is_torch(given) or arrays.is_cupy(given) else given)
    except ValueError:
        raise AlgorithmError(f"{name} must be an array, or lists of numbers whose rows have one length") from None
    if values.dtype.kind not in "biuc" and not ops.is_float(values.dtype):
        raise AlgorithmError(f"{name} must hold numbers of at most 64 bits, not {given!r:.60}")
    return values

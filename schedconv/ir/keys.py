"""Integers of 32 or 64 bits that stand in the same order as some values. Atomics and vectors compare those sooner."""

import numpy as np

from .expr import Const, DType, Expr, Op
from .ops import in_type, is_float

_BOOL = np.dtype("bool")


def key_type(dtype: DType) -> DType:
    return dtype if dtype.kind in "iu" and dtype.itemsize >= 4 else np.dtype(f"i{max(dtype.itemsize, 4)}")


def to_key(value: Expr, nan_first: bool = False) -> Expr:
    """A NaN's key is the type's highest, or with `nan_first` its lowest."""
    dtype = key_type(value.dtype)
    if not is_float(value.dtype):
        return in_type(value, dtype)
    number, limits = in_type(value, np.dtype(f"f{dtype.itemsize}")), np.iinfo(dtype)
    nan, key = Const.of(limits.min if nan_first else limits.max, dtype), _turned(Op("reinterpret", (number,), dtype))
    return Op("select", (Op("not_equal", (number, number), _BOOL), nan, key), dtype)


def key_of(number: Const) -> Const:
    """The key of a number that is no NaN."""
    dtype = key_type(number.dtype)
    if not is_float(number.dtype):
        return Const.of(number.value, dtype)
    bits = int(np.array(number.value, f"f{dtype.itemsize}").view(dtype))
    return Const.of(bits ^ np.iinfo(dtype).max if bits < 0 else bits, dtype)


def from_key(key: Expr, dtype: DType) -> Expr:
    if is_float(dtype):
        key = Op("reinterpret", (_turned(key),), np.dtype(f"f{key.dtype.itemsize}"))
    return in_type(key, dtype)


def _turned(bits: Expr) -> Expr:
    """A negative float's bits count away from 0, so they are turned round."""
    dtype = bits.dtype
    flipped = Op("xor", (bits, Const.of(np.iinfo(dtype).max, dtype)), dtype)
    return Op("select", (Op("less", (bits, Const.of(0, dtype)), _BOOL), flipped, bits), dtype)

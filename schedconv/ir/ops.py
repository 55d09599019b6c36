"""What each operation means, in NumPy. The reference and the simulator both compute with this."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .expr import Const, DType, Expr, IndexValue, Op
from .index import Atom

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)


def is_float(dtype: DType) -> bool:
    """Whether it is a float type. `dtype.kind` cannot tell: it is "V" for bfloat16."""
    return dtype.kind == "f" or dtype == BFLOAT16


def real_type(dtype: DType) -> DType:
    """The type of a complex number's parts. Any other is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_type(dtype: DType) -> DType:
    """The narrowest that arithmetic on this type can meet."""
    return np.dtype("complex128" if real_type(dtype) == np.float64 else "complex64")


def _complex(real: Any, imag: Any) -> Any:
    made = np.empty(np.broadcast(real, imag).shape, complex_type(real.dtype))
    made.real, made.imag = real, imag
    return made


def _tf32(value: Any) -> Any:
    """What a tensor core reads of a float32: all but the low 13 bits."""
    return (np.asarray(value).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _erf(value: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(value).astype(value.dtype)


# The functions whose last bits differ between devices.
MATHEMATICS = ("rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "atan2", "pow")
OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "negative": np.negative,
    "abs": np.abs,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "invert": np.invert,
    "left_shift": np.left_shift,
    "right_shift": np.right_shift,
    "select": np.where,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "atan2": np.arctan2,
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "tf32": _tf32,
    # Complex numbers are only stored, chosen, made and taken apart. Their arithmetic is that of their parts.
    "complex": _complex,
    "real": np.real,
    "imag": np.imag,
}


def is_exp2(name: str, operands: Sequence[Expr]) -> bool:
    """Whether an operation is a power of 2, for which a GPU has an instruction."""
    return name == "pow" and isinstance(operands[0], Const) and bool(operands[0].value == 2)


def apply(name: str, operands: Sequence[Any], dtype: DType) -> Any:
    """The caller silences NumPy's warnings: overflow and NaN are ordinary results here."""
    if name == "reinterpret":
        return np.asarray(operands[0]).view(dtype)
    return _cast(np.asarray(operands[0]), dtype) if name == "cast" else OPS[name](*operands)


def _to_bfloat16(value: Any) -> Any:
    """Rounds once, where ml_dtypes may go through float32. An inexact float32 is made odd, so it passes for no tie."""
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        # The low bits, which a float64 may drop, are gathered into one that it keeps.
        gathered = (value >> 11 | 1) << 11
        value = np.where((np.abs(value.astype(np.float64)) > 1e15) & (value & 2047 != 0), gathered, value)
    exact = value.astype(np.float64)
    near = exact.astype(np.float32)
    toward_zero = near.view(np.uint32) - (np.abs(near) > np.abs(exact))
    return np.asarray(toward_zero | (near != exact)).view(np.float32).astype(BFLOAT16)


def _cast(value: Any, dtype: DType) -> Any:
    if dtype == BFLOAT16:
        return _to_bfloat16(value)
    if not is_float(value.dtype) or dtype.kind not in "iu":
        return value.astype(dtype)
    # C leaves a float outside the integer's range undefined. Here it clamps, and NaN gives 0.
    limits = np.iinfo(dtype)
    value = value.astype(np.float64)
    low, high = value <= limits.min, value >= float(limits.max)
    whole = np.where(low | high | np.isnan(value), 0, value).astype(dtype)
    return np.where(low, dtype.type(limits.min), np.where(high, dtype.type(limits.max), whole))


def in_type(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Op("cast", (value,), dtype)


def part(name: str, value: Expr) -> Expr:
    """The "real" or the "imag" part of a complex value."""
    dtype = real_type(value.dtype)
    if isinstance(value, Const):
        return Const.of(getattr(value.value, name), dtype)
    made = isinstance(value, Op) and value.name == "complex"
    return value.operands[name == "imag"] if isinstance(value, Op) and made else Op(name, (value,), dtype)


def choice_of(node: Expr) -> Atom | None:
    """The counter that alone decides between two complex values, if the node is such a choice."""
    match node:
        case Op("select", (Op(operands=(IndexValue(position), Const() | IndexValue())), *_), dtype) if (
            dtype.kind == "c"
        ):
            return position.atom
    return None


def identity(op: str, dtype: DType) -> Const:
    """The result of a reduction over nothing."""
    if op == "add":
        return Const.of(0, dtype)
    if dtype.kind == "b":
        return Const.of(op != "maximum", dtype)
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Const.of(low if op == "maximum" else high, dtype)

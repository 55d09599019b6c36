"""The type rules, as functions that build typed IR."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from ...errors import AlgorithmError, listing
from ...ir.expr import Const, DType, Expr, IndexValue, Op
from ...ir.ops import BFLOAT16, complex_type, is_float, real_type
from ...ir.ranges import fits
from . import complexes

REAL_NAMES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
REAL_NAMES += ("float16", "bfloat16", "float32", "float64")
NAMES = *REAL_NAMES, "complex64", "complex128"
BOOL, INT32, INT64, UINT32, UINT64 = map(np.dtype, ("bool", "int32", "int64", "uint32", "uint64"))
FLOAT32, FLOAT64 = map(np.dtype, ("float32", "float64"))
_TYPES: dict[DType, DType] = {dtype: dtype for dtype in map(np.dtype, NAMES)}
_VAGUE = None, int, float, complex, "int", "float", "complex"  # which NumPy would quietly make 64 bits wide

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Expr | Number  # a Python number has no type until it meets an expression


def is_tf32(spelling: Any) -> bool:
    return isinstance(spelling, str) and spelling == "tf32"


def find_type(spelling: Any) -> DType:
    """The type that a name or a NumPy type spells, in the machine's byte order."""
    if is_tf32(spelling):
        raise AlgorithmError('no array has the type tf32; declare it "float32", and read it as sc.cast(value, "tf32")')
    try:
        vague = not isinstance(spelling, np.dtype) and spelling in _VAGUE
        dtype = None if vague else _TYPES.get(np.dtype(spelling).newbyteorder("="))
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise AlgorithmError(f"unknown type {spelling!r}; the types are {listing(NAMES)}")
    return dtype


def holds(dtype: DType, number: Number) -> bool:
    """Whether the type can represent the number: exactly, or for a float type after rounding."""
    if dtype.kind == "c":
        return holds(real_type(dtype), number.real) and holds(real_type(dtype), number.imag)
    if not isinstance(number, int | float):
        return False
    if is_float(dtype):
        if isinstance(number, float) and (dtype.itemsize == 8 or not math.isfinite(number)):
            return True
        with np.errstate(over="ignore"):
            return abs(number) <= sys.float_info.max and bool(np.isfinite(dtype.type(float(number))))
    if isinstance(number, float) and not number.is_integer():
        return False
    return fits((number, number), dtype)


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` computes in."""
    return dtype if dtype.itemsize >= 4 else FLOAT32 if is_float(dtype) else INT32


def floating(dtype: DType) -> DType:
    return widened(dtype) if is_float(dtype) or dtype.kind == "c" else FLOAT32


def common(left: DType, right: DType) -> DType:
    """The type of a choice between two values. It has 64 bits only if one of them has."""
    if left == right:
        return left
    if "c" in (left.kind, right.kind):
        return max(map(complex_type, (left, right)), key=lambda dtype: dtype.itemsize)
    if is_float(left) or is_float(right):
        return max((floating(left), floating(right)), key=lambda dtype: dtype.itemsize)
    exact = np.promote_types(left, right)
    if exact.kind != "f" and exact.itemsize <= max(left.itemsize, right.itemsize, 4):
        return exact
    return left if left.kind == "u" else right  # as in C


def type_of(operand: Operand, beside: DType | None = None) -> DType:
    """An operand's type. A number takes the type of what it meets, if that holds it."""
    if not isinstance(operand, Number):
        return operand.dtype
    if not isinstance(operand, int | float):
        if not holds(own := complex_type(beside or FLOAT32), operand):
            raise AlgorithmError(f'{operand} does not fit {own}; write sc.cast({operand}, "complex128") for 64 bits')
        return own
    kinds = "biu" if isinstance(operand, bool) else "iu" if isinstance(operand, int) else ""
    if beside is not None and (is_float(beside) or beside.kind in f"{kinds}c") and holds(beside, operand):
        return beside
    own = BOOL if isinstance(operand, bool) else INT32 if isinstance(operand, int) else FLOAT32
    if not holds(own, operand):
        wide = "int64" if own == INT32 else "float64"
        raise AlgorithmError(f'{operand} does not fit {own}; write sc.cast({operand}, "{wide}") for 64 bits')
    return own


def joint_type(*operands: Operand, widen: bool = False) -> DType:
    result: DType | None = None
    for operand in sorted(operands, key=lambda operand: isinstance(operand, Number)):
        dtype = type_of(operand, result)
        dtype = widened(dtype) if widen else dtype
        result = dtype if result is None else common(result, dtype)
    assert result is not None
    return result


def convert(operand: Operand, dtype: DType) -> Expr:
    """A cast. Floats truncate, and integers wrap."""
    if isinstance(operand, Number):
        if holds(dtype, operand):
            return Const.of(operand, dtype)
        return convert(exact(operand), dtype)
    if operand.dtype == dtype:
        return operand
    if dtype.kind == "c":
        parts = (each and convert(each, real_type(dtype)) for each in complexes.Parts.of(operand))
        return complexes.Parts(*parts).joined(dtype)
    if operand.dtype.kind == "c":
        raise complexes.refusal(f"a cast to {dtype}", operand.dtype)
    if isinstance(operand, IndexValue) and (is_float(dtype) or dtype.itemsize == 8):
        return Op("cast", (operand if fits(operand.index.range, INT32) else IndexValue(operand.index, INT64),), dtype)
    if is_float(operand.dtype) and dtype.kind in "iu":
        operand = Op("cast", (convert(operand, widened(operand.dtype)),), _landing(dtype))
    return operand if operand.dtype == dtype else Op("cast", (operand,), dtype)


def exact(number: Number) -> Const:
    """A number about to be cast, with none of its digits lost."""
    for dtype in (INT32, INT64, UINT64) if isinstance(number, int) else (FLOAT64, complex_type(FLOAT64)):
        if holds(dtype, number):
            return Const.of(number, dtype)
    raise AlgorithmError(f"{number} does not fit 64 bits")


def _landing(dtype: DType) -> DType:
    """The integer type that a float becomes on its way to `dtype`, wide enough to wrap or clamp from."""
    return INT64 if dtype == UINT32 else widened(dtype)


def saturate(value: Expr, dtype: DType) -> Expr:
    """A cast that rounds to nearest even and clamps to the finite values of `dtype`."""
    if "c" in (dtype.kind, value.dtype.kind):
        raise complexes.refusal("a cast that saturates", common(dtype, value.dtype))
    if dtype.kind == "b":
        raise AlgorithmError("a cast to bool cannot saturate; compare with a threshold instead")
    if dtype == BFLOAT16 and not is_float(value.dtype):
        return convert(value, dtype)  # every integer is in range, and a stop at float32 would round twice
    value = convert(value, widened(value.dtype))
    if is_float(dtype):
        value = convert(value, common(value.dtype, widened(dtype)))
    elif is_float(value.dtype):
        value = convert(Op("rint", (value,), value.dtype), _landing(dtype))
    for op, limit, own in zip(("maximum", "minimum"), _limits(dtype), _limits(value.dtype)):
        if abs(limit) < abs(own) or (is_float(dtype) and limit == own):
            value = operation(op, value.dtype, value, limit)
    return convert(value, dtype)


def _limits(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        return float(info.min), float(info.max)
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def operation(name: str, dtype: DType, *operands: Operand, result: DType | None = None) -> Expr:
    if dtype.kind == "c":
        return complexes.operation(name, dtype, [convert(operand, dtype) for operand in operands])
    return Op(name, tuple(convert(operand, dtype) for operand in operands), dtype if result is None else result)


def arithmetic(name: str, *operands: Operand) -> Expr:
    return operation(name, joint_type(*operands, widen=True), *operands)


def math_function(name: str, *operands: Operand) -> Expr:
    return operation(name, floating(joint_type(*operands, widen=True)), *operands)


def bitwise(name: str, *operands: Operand) -> Expr:
    dtype = joint_type(*operands)
    if is_float(dtype):
        raise AlgorithmError(f"bitwise {name.replace('_', ' ')} needs bool or integers, not {dtype}; use sc.cast")
    return operation(name, dtype if dtype == BOOL else widened(dtype), *operands)


def shift(name: str, value: Operand, count: Operand) -> Expr:
    """A shift, in the type of `value`. A count that is negative or too large shifts every bit out."""
    bitwise(name, value, count)
    if not isinstance(count, Number) and widened(count.dtype) != (own := widened(type_of(value))):
        usable = bitwise("and", comparison("greater_equal", count, 0), comparison("less", count, 64))
        count = Op("select", (usable, convert(count, own), Const.of(64, own)), own)
    return operation(name, widened(type_of(value)), value, count)


def extreme(name: str, left: Operand, right: Operand) -> Expr:
    """A maximum or minimum. Of a signed and an unsigned integer, the first is unsigned and the second signed."""
    dtype = joint_type(left, right)
    if dtype.kind == "u" and "i" in (type_of(left, dtype).kind, type_of(right, dtype).kind):
        dtype = dtype if name == "maximum" else np.dtype(f"i{dtype.itemsize}")
        left, right = (saturate(convert(side, type_of(side, dtype)), dtype) for side in (left, right))
    return operation(name, dtype, left, right)


def comparison(name: str, left: Operand, right: Operand) -> Expr:
    """A comparison. Integers compare by value, where C would make a negative one a large unsigned one."""
    dtype = joint_type(left, right, widen=True)
    signed = [side for side in (left, right) if dtype.kind == "u" and type_of(side, dtype).kind == "i"]
    plain = operation(name, dtype, left, right, result=BOOL)
    if not signed:
        return plain
    smaller = "less" if signed[0] is left else "greater"
    if_negative = Const.of(name == "not_equal" or name.startswith(smaller), BOOL)
    return Op("select", (comparison("less", signed[0], 0), if_negative, plain), BOOL)

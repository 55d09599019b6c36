"""Every operation on the awkward values of every type: each device must agree with the reference."""

import itertools
import operator
from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
from filters import S, pointwise
from scipy import special

import schedconv as sc
from schedconv.ir.ops import is_float
from schedconv.lang.algorithm.types import REAL_NAMES

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sc.maximum, sc.minimum]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


def awkward(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        with np.errstate(over="ignore"):
            plain = [0, -0.0, 0.5, 1.5, 2.5, -2.5, -0.75, 3, 255.5, 300, -129, 2.0**31, -(2.0**31), 5e9, 1e19, 1e30]
            return np.array([*plain, inf, -inf, nan, info.max, info.smallest_subnormal], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, -1, 2, -3, 7, 31, 32, 64, 100, 300, 70000, info.min, info.max, info.max - 1]
    return np.array([value for value in values if info.min <= value <= info.max], dtype)


def agree(device, formulas, dtypes, tolerance=0):
    """One kernel computes all the formulas whose results have one type, as the rows of its output."""
    (N,) = sc.sizes("N")
    columns = zip(*itertools.product(*map(awkward, dtypes)))
    arrays = {name: np.array(column, dtype) for name, column, dtype in zip("ab", columns, dtypes)}
    (i,) = sc.axes(i=N)
    elements = [sc.Input(name, (N,), dtype)[i] for name, dtype in zip("ab", dtypes)]
    values = sorted((formula(*elements) for formula in formulas), key=lambda value: value.dtype.name)
    for _, group in itertools.groupby(values, key=lambda value: value.dtype):
        value, *others = group
        (row,) = sc.axes(row=1 + len(others))
        for n, other in enumerate(others, 1):
            value = sc.select(row == n, other, value)
        table = sc.Func("table")
        table[row, i] = value
        got, want = sc.compile(table, S, device=device)(**arrays), sc.reference(table, **arrays)
        assert got.dtype == want.dtype
        if got.dtype.name == "bfloat16":  # whose NaN NumPy may not know
            got, want = got.astype("float32"), want.astype("float32")
        if tolerance:
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=1e-37)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "dtypes",
    [(name, name) for name in REAL_NAMES]
    + [("uint32", "int32"), ("int8", "uint64"), ("int64", "float16"), ("float16", "bfloat16")],
    ids=str,
)
def test_binary_operations(device, dtypes):
    whole_numbers = not any("float" in name for name in dtypes)
    agree(device, [*ARITHMETIC, *COMPARISONS, operator.truediv, *BITWISE * whole_numbers], dtypes)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", REAL_NAMES)
def test_casts_and_signs(device, dtype):
    casts = [lambda a, to=to: sc.cast(a, to) for to in (*REAL_NAMES, "tf32")]
    casts += [lambda a, to=to: sc.cast(a, to, saturate=True) for to in REAL_NAMES[1:]]
    inverted = [] if "float" in dtype else [operator.invert]
    agree(device, [*casts, abs, operator.neg, sc.floor, sc.ceil, sc.round, sc.sqrt, *inverted], [dtype])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int32"])
def test_the_composed_functions_are_scipys(dtype):
    values = awkward(dtype)
    wide = values.astype("float64")
    with np.errstate(all="ignore"):
        expected = {sc.sigmoid: special.expit(wide), sc.erf: special.erf(wide), sc.isnan: np.isnan(wide)}
        expected |= {sc.rsqrt: 1 / np.sqrt(wide), lambda a: sc.clamp(a, 2, 100): np.clip(wide, 2, 100)}
        expected |= {sc.abs: np.abs(values), sc.log1p: np.log1p(wide)}
    for function, want in expected.items():
        np.testing.assert_allclose(sc.reference(pointwise(function, dtype), a=values), want, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_math_functions(device, dtype, tolerance):
    agree(device, [sc.exp, sc.log, sc.sin, sc.cos, sc.tanh, lambda a: a**3], [dtype], tolerance)
    agree(device, [sc.expm1, sc.log1p, sc.erf, sc.rsqrt, sc.sigmoid], [dtype], tolerance)
    agree(device, [sc.atan2, operator.pow], [dtype, dtype], tolerance)


@pytest.mark.parametrize(
    ("formula", "dtype", "values", "want"),
    [
        (lambda a: sc.cast(a, "int32"), "float32", [1.9, -1.9, 1e30, -inf, nan], [1, -1, 2**31 - 1, -(2**31), 0]),
        (lambda a: sc.cast(a, "uint8"), "float32", [255.9, 300, -1], [255, 44, 255]),
        (lambda a: sc.cast(a, "uint8", saturate=True), "float32", [0.5, 1.5, 2.5, -3, 300, nan], [0, 2, 2, 0, 255, 0]),
        (lambda a: sc.cast(a, "int8", saturate=True), "uint64", [5, 2**64 - 1], [5, 127]),
        (lambda a: sc.cast(a, "uint32", saturate=True), "int32", [-5, 2**31 - 1], [0, 2**31 - 1]),
        (lambda a: sc.cast(a, "float16", saturate=True), "float32", [1e9, -inf], [65504, -65504]),
        (lambda a: sc.cast(a, "bfloat16", saturate=True), "float32", [3.4e38, -inf], [255 * 2.0**120, -255 * 2.0**120]),
        (lambda a: sc.cast(a, "tf32"), "float32", [2049.9, -2051, 2.0**-137, -inf, nan], [2048, -2050, 0, -inf, nan]),
        (lambda a: a + 1, "int32", [2**31 - 1], [-(2**31)]),
        (lambda a: a + 1 > a, "int32", [2**31 - 1, 0], [False, True]),
        (lambda a: a > -1, "uint32", [0, 2**32 - 1], [True, True]),
        (lambda a: sc.maximum(a, -1), "uint32", [0, 2**32 - 1], [0, 2**32 - 1]),
        (lambda a: sc.minimum(sc.cast(2**63, "uint64"), a), "int8", [-8, 8], [-8, 8]),
        (lambda a: a >> sc.cast(1, "uint32"), "int32", [-8], [-4]),
        (lambda a: 1 << a, "int64", [3, 2**32, -1], [8, 0, 0]),
        (lambda a: sc.cast(a, "float32", saturate=True), "float16", [-inf, 2], [np.finfo("float32").min, 2]),
        (lambda a: a // 2, "int32", [-3, 3], [-2, 1]),
        (lambda a: a % -4, "int32", [-3, 3], [-3, -1]),
        (lambda a: 5 // a, "int32", [0], [0]),
        (lambda a: sc.maximum(a, 0), "float32", [nan, -1], [nan, 0]),
        (lambda a: sc.minimum(0, a), "float16", [nan, -1], [nan, -1]),
        (lambda a: a * 0.5, "float32", [2.0**-140], [2.0**-141]),
        (lambda a: a - (a - 1) - -a, "float32", [3], [4]),
    ],
)
def test_the_meaning_of_operations(device, formula, dtype, values, want):
    func, a = pointwise(formula, dtype), np.array(values, dtype)
    np.testing.assert_array_equal(sc.reference(func, a=a), np.array(want, func.dtype))
    np.testing.assert_array_equal(sc.compile(func, device=device)(a=a), np.array(want, func.dtype))


@pytest.mark.parametrize(
    ("dtype", "shifts"), [("float32", [1, 15]), ("float64", [1, 43]), ("int32", [22]), ("int64", [22, 44, 54])]
)
def test_a_cast_to_bfloat16_rounds_once(device, dtype, shifts):
    """At ties and beside them, by less than a float32 or a float64 on the way could tell."""
    cases = [(257, -1, 256), (257, 0, 256), (257, 1, 258), (259, -1, 258), (259, 0, 260), (259, 1, 260)]
    pairs = [(tie * 2**n + off, to * 2**n) for n in shifts for tie, off, to in cases]
    a, want = (np.array([*side, *(-v for v in side)], kind) for side, kind in zip(zip(*pairs), (dtype, float)))
    element = sc.Input("a", a.shape, dtype)
    (i,), plain, clamped = sc.axes(i=len(a)), sc.Func("plain"), sc.Func("clamped")
    plain[i], clamped[i] = sc.cast(element[i], "bfloat16"), sc.cast(element[i], "bfloat16", saturate=True)
    for got in (*sc.reference((plain, clamped), a=a), *sc.compile((plain, clamped), device=device)(a=a)):
        np.testing.assert_array_equal(got.astype(float), want)


def test_nan_spreads_through_max_and_dead_steps_give_its_identity(device):
    (N,) = sc.sizes("N")
    i, k = sc.axes(i=N, k=5)
    top = sc.Func("top")
    top[i] = sc.max(sc.Input("a", (N, 5), "float32")[i, k], k)
    a = np.array([[-5, -4, -3, -2, -9], [1, nan, 3, 4, 5]], "float32")
    kernel = sc.compile(top, S.tile(i=4).slice(k=3).stage("a", "shared"), device=device)
    np.testing.assert_array_equal(kernel(a=a), [-2, nan])

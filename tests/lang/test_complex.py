"""Complex types: their rules, their values on every device, and what they refuse."""

import dask.array as da
import numpy as np
import pytest
from scipy import signal

import schedconv as sc
from schedconv import library, testing

(N,) = sc.sizes("N")
(X,) = sc.axes(x=N)
RANDOM = np.random.default_rng(0)
each_type = pytest.mark.parametrize("dtype", ["complex64", "complex128"])


def defined(value, *axes):
    func = sc.Func("f")
    func[axes or X] = value
    return func


def numbers(shape, dtype):
    return (RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)).astype(dtype)


def of(dtype, name="a"):
    return sc.Input(name, (N,), dtype)[X]


def test_the_types_follow_the_widest_part():
    cases = {
        "complex64": [
            of("complex64") * 2.5,
            of("int64") * 1j,
            of("float16") + of("complex64"),
            sc.complex(of("uint8"), 1),
        ],
        "complex128": [of("complex64") * of("float64"), of("float64") - 1j, sc.complex(1, of("float64"))],
        "float32": [abs(of("complex64")), sc.real(of("complex64")), sc.imag(of("float32")), sc.conj(of("float32"))],
        "float64": [sc.imag(of("complex128"))],
        "bool": [of("complex64") == 0, sc.isnan(of("complex128"))],
    }
    assert {name: {each.dtype.name for each in found} for name, found in cases.items()} == {
        name: {name} for name in cases
    }


@each_type
def test_the_operations_are_numpys(device, dtype):
    def formula(xp, a, b, r, gain):
        return (
            (a * b - 2j) / b
            + xp.conj(a) ** 3 * abs(b)
            + (a + 9) ** -2 * b**0
            - xp.exp(-a) / r
            + gain * xp.real(a) * xp.imag(b)
            + (a != b)
        )

    inputs = {"a": numbers(99, dtype), "b": numbers(99, dtype), "r": RANDOM.random(99, np.float32) + 1, "gain": 2 - 1j}
    func = defined(formula(sc, of(dtype), of(dtype, "b"), of("float32", "r"), sc.Input("gain", (), dtype)))
    got = sc.compile(func, device=device)(**inputs)
    np.testing.assert_allclose(got, formula(np, **inputs), 0, 500 * np.finfo(dtype).eps)
    assert got.dtype == dtype


def test_magnitudes_and_quotients_hold_far_from_one(device):
    a = np.complex64([3e30 + 4e30j, 3e-30 - 4e-30j, 0, complex(np.inf, 1), complex(np.inf, np.inf)])
    np.testing.assert_allclose(sc.compile(defined(abs(of("complex64"))), device=device)(a=a), np.abs(a), 1e-6)
    np.testing.assert_allclose(sc.compile(defined((z := of("complex64")) / z), device=device)(a=a[:2]), 1, 1e-6)


def test_a_real_factor_makes_no_nan_of_an_infinity():
    assert sc.reference(defined(of("complex64") * 2), a=[complex(np.inf, 1)]).tolist() == [complex(np.inf, 2)]


@each_type
def test_a_filter_is_staged_and_stored_like_any_other(device, dtype):
    func = library.convolve(
        sc.Input("image", sc.sizes("H W"), dtype), sc.Input("w", (3, 4), dtype), "constant", value=1j
    )
    tiled = sc.Schedule().tile(y=8, x=32).per_thread(y=2, x=2).vectorize("x").place("w", "parameter")
    inputs = {"image": numbers((19, 70), dtype), "w": numbers((3, 4), dtype)}
    testing.check(func, tiled.stage("image", "shared", copy="bulk"), inputs, device=device)
    want = signal.convolve2d(*inputs.values(), fillvalue=1j)[1:-1, 2:-1]
    np.testing.assert_allclose(sc.compile(func, device=device)(**inputs), want, atol=1e-4)


def test_real_values_are_held_to_the_bounds_of_rounding():
    (k,), a = sc.axes(k=3), sc.border(sc.Input("a", (N,), "complex64"), "wrap")
    testing.check(defined(sc.select(sc.real(a[X] * a[X]) > 0, sc.sum(a[X + k] * a[X - k], k), 1j / 3)))


@each_type
def test_a_recurrence_may_be_complex(device, dtype):
    func, a = sc.Func("f", dtype), numbers(50, dtype)
    func[X] = (0.6 + 0.7j) * sc.border(func, "constant")[X - 1] + of(dtype)
    np.testing.assert_allclose(sc.compile(func, device=device)(a=a), signal.lfilter([1], [1, -0.6 - 0.7j], a), 1e-4)


def test_tensors_and_dask_arrays_keep_their_kind():
    torch = pytest.importorskip("torch")
    kernel, a = sc.compile(defined(of("complex64") * 1j)), numbers(20, "complex64")
    assert torch.equal(kernel(a=torch.from_numpy(a).conj()), torch.from_numpy(a.conj() * 1j))
    assert (kernel(a=da.from_array(a, 7)).compute() == a * 1j).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda z: z < 1,
        lambda z: z % 2,
        lambda z: z & 1,
        lambda z: z**0.5,
        lambda z: sc.sqrt(z),
        lambda z: sc.maximum(z, 0),
        lambda z: sc.max(z, X),
        lambda z: sc.median(z, X),
        lambda z: sc.argmax(z, X),
        lambda z: sc.cast(z, "float32"),
        lambda z: sc.cast(z, "uint8", saturate=True),
        lambda z: sc.sum(z, X, "float64"),
        lambda z: sc.complex(z, 1),
    ],
)
def test_what_needs_a_real_number_says_so(make):
    with pytest.raises(sc.AlgorithmError, match=r"takes real numbers, not complex64; use sc\.real"):
        make(of("complex64"))


def test_no_imaginary_part_is_dropped_unasked():
    with pytest.raises(sc.AlgorithmError, match="cannot hold complex numbers"):
        sc.constant([1j], dtype="float32")
    with pytest.raises(sc.AlgorithmError, match="cannot hold every complex64"):
        sc.Func("f", "float64")[X] = of("complex64")
    with pytest.raises(sc.ArgumentError, match="cannot hold 1j"):
        sc.reference(defined(of("float32")), a=[1j])


@each_type
def test_quotients_and_exponentials_overflow_only_where_numpys_do(dtype, device):
    edge = np.log(np.finfo(dtype).max) + 0.3
    divisors = np.array([np.inf, complex(1, -np.inf), 0, -3 + 1j, 1e30j, complex(np.nan, 0)], dtype)
    powers = np.array([1000, np.inf, -np.inf, edge + 1j, 1000 - 2j, 1 + 2j], dtype)
    with np.errstate(all="ignore"):
        cases = ((1 + 2j) / of(dtype), divisors, (1 + 2j) / divisors), (sc.exp(of(dtype)), powers, np.exp(powers))
    for value, given, want in cases:
        for got in (sc.reference(defined(value), a=given), sc.compile(defined(value), device=device)(a=given)):
            np.testing.assert_allclose(got.view(got.real.dtype), want.view(want.real.dtype), rtol=1e-6)

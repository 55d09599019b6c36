"""Lanes that do not lie side by side are permuted or gathered, with the same values on each instruction set."""

import numpy as np
import pytest

import schedconv as sc
from schedconv.runtime.cpu import compiler as compilers

pytestmark = pytest.mark.cpu
RANDOM = np.random.default_rng(0)
(N,) = sc.sizes("N")
(X,) = sc.axes(x=200)
PLACES = sc.Input("places", (200,), "int32")
ROW = sc.Schedule().tile(x=200)


@pytest.fixture(params=["", "-mno-avx512f", "-mno-avx"])
def instruction_set(request, monkeypatch):
    if request.param and not compilers._X86:
        pytest.skip("this processor has vectors of one width")
    monkeypatch.setenv("CC", f"{' '.join(compilers.compiler().command)} {request.param}")
    found = compilers.find_compiler.__wrapped__()
    monkeypatch.setattr(compilers, "find_compiler", lambda: found)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_uneven_reads_reach_the_first_and_the_last_element(instruction_set, dtype):
    positions = X // 2, X * 2 // 3 + X % 3, (X * 5 + 1) // 3, X % 7, 199 - X, X * 5 // 2
    lengths = 100, 134, 333, 7, 200, 498
    func, inputs = (
        sc.Func("f"),
        {f"a{n}": RANDOM.integers(0, 999, size).astype(dtype) for n, size in enumerate(lengths)},
    )
    func[X] = sum(sc.Input(name, array.shape, dtype)[at] for (name, array), at in zip(inputs.items(), positions))
    kernel = sc.compile(func, ROW, device="cpu")
    assert all(f"{name}_{dtype[0]}" in kernel.source for name in ("permuted", "gather", "look_up"))
    assert (kernel(**inputs) == sc.reference(func, **inputs)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_lookup_is_right_wherever_its_lanes_lie(instruction_set, dtype):
    func = sc.Func("f")
    func[X] = sc.border(sc.Input("table", (N,), dtype), "nearest")[PLACES[X]]
    kernel = sc.compile(func, ROW, device="cpu")
    for length in (1, 15, 16, 31, 32, 33, 500):
        for spread in (0, 3, 9, 20, 1 << 30):
            places = np.linspace(-3, length + 3, 200) + RANDOM.integers(-spread, spread + 1, 200)
            table, places = RANDOM.random(length).astype(dtype), places.astype("int32")
            assert (kernel(table=table, places=places) == table[places.clip(0, length - 1)]).all()


@pytest.mark.parametrize(("dtype", "length"), [("int8", 44), ("uint8", 77), ("uint16", 258), ("float64", 41)])
def test_each_element_of_a_small_table_is_found(instruction_set, dtype, length):
    table, func = RANDOM.permutation(2 * length).reshape(2, -1).astype(dtype), sc.Func("f")
    func[X] = sc.constant(table[0])[PLACES[X] % length] * 1000 + sc.constant(table)[1, PLACES[X] % length]
    for places in RANDOM.integers(0, length, (9, 200), "int32"):
        assert (
            sc.compile(func, ROW, device="cpu")(places=places) == table[0, places].astype(int) * 1000 + table[1, places]
        ).all()


@pytest.mark.parametrize("start", [0, 2**24 - 50, 2**30 - 50, 2**40])
def test_an_index_becomes_a_float_by_one_rounding(start):
    (x,), func = sc.axes(x=N), sc.Func("f")
    func[x] = sc.cast(3 * x + start, "float32")
    assert (sc.compile(func, ROW, device="cpu")(sizes={N: 99}) == (3 * np.arange(99) + start).astype("float32")).all()


def test_channels_share_a_lookup():
    (c, x), func = sc.axes(c=3, x=N), sc.Func("f")
    func[c, x] = (
        sc.Input("planes", (3, N), "float32")[c, x]
        * sc.Input("gain", (256,), "float32")[sc.Input("luma", (N,), "uint8")[x]]
    )
    source = sc.compile(func, device="cpu", arch="avx2").source
    assert source.index("= look_up_f32v(gain") < source.index("for (idx c = 0")
    sc.testing.check(func, device="cpu")

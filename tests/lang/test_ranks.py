"""Ranks, the places of extremes, and constant masks."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import schedconv as sc
from schedconv import testing
from schedconv.ir.networks import rank_network
from schedconv.ir.ops import BFLOAT16
from schedconv.runtime.cuda.nvrtc import compile_cubin

S = sc.Schedule
H, W = sc.sizes("H W")
y, x = sc.axes(y=H, x=W)
RANDOM = np.random.default_rng(0)
DISK = np.hypot(*np.ogrid[-2:3, -2:3]) <= 2.3
SCHEDULES = [
    None,
    S(),
    S().tile(y=8, x=16).per_thread(y=4, x=2).vectorize(x).stage("image", "shared"),
    S().tile(y=6, x=9).per_thread(y=3, x=3),
    S().tile(y=4, x=8).per_thread(x=2).unroll("ky", by=1),
    S().tile(y=4, x=8).slice(ky=2).stage("image", "shared"),
]


def filtered(reduce, dtype="float32", size=5):
    ky, kx = taps = sc.axes(ky=size, kx=size)
    f, padded = sc.Func("f"), sc.border(sc.Input("image", (H, W), dtype), "nearest")
    f[y, x] = reduce(padded[y + ky - size // 2, x - kx + size // 2], taps)
    return f


def windows(data, size=5):
    """With the flipped columns of `filtered`."""
    return sliding_window_view(np.pad(data, size // 2, "edge"), (size, size))[..., ::-1]


@pytest.mark.matrix
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_median_is_the_middle_of_its_window_and_a_nan_spreads(schedule, device):
    data = RANDOM.standard_normal((19, 37)).astype("float32")
    data[3, 4], data[9, 30], data[14:, :9], data[0, 20:25] = np.nan, -np.nan, np.inf, -np.inf
    wanted = np.median(windows(data), (2, 3))
    np.testing.assert_array_equal(sc.compile(f := filtered(sc.median), schedule, device=device)(image=data), wanted)
    np.testing.assert_array_equal(sc.reference(f, image=data), wanted)


@pytest.mark.matrix
@pytest.mark.parametrize("schedule", [None, SCHEDULES[4]])
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "uint32", "int64", "uint64", "float16", BFLOAT16, "float64"]
)
def test_every_type_keeps_its_order_and_all_its_bits(dtype, schedule, device):
    data = RANDOM.integers(0, 256, (9, 21, np.dtype(dtype).itemsize), "uint8")
    data = data[..., 0] > 99 if dtype == "bool" else data.view(dtype)[..., 0]
    data = np.where(data == data, data, data.dtype.type(0))
    exact = data.astype(float) if data.dtype == BFLOAT16 else data
    wanted = np.sort(windows(exact, 3).reshape(9, 21, -1))[..., 2]
    f = filtered(lambda term, taps: sc.rank(term, 2, taps), dtype, 3)
    np.testing.assert_array_equal(sc.compile(f, schedule, device=device)(image=data).astype(exact.dtype), wanted)


@pytest.mark.matrix
@pytest.mark.parametrize("schedule", SCHEDULES[:5])
def test_terms_that_fail_where_are_left_out_and_not_counted(schedule, device):
    data = RANDOM.standard_normal((11, 18)).astype("float32")
    data[2:9, 3:11:1][RANDOM.random((7, 8)) < 0.6] = np.nan
    data[5:, 12:] = np.nan
    ordered = np.sort(windows(data).reshape(11, 18, -1))
    counts = (ordered == ordered).sum(-1, keepdims=True)
    wanted = np.nan_to_num(np.take_along_axis(ordered, counts // 2, -1)[..., 0], nan=np.inf)
    f = filtered(lambda term, taps: sc.median(term, taps, where=~sc.isnan(term)))
    np.testing.assert_array_equal(sc.compile(f, schedule, device=device)(image=data), wanted)
    for reduce, plain in ((sc.median, np.median), (sc.min, np.min)):
        f = filtered(lambda term, taps, reduce=reduce: reduce(term, taps, where=sc.constant(DISK, "disk")[taps]))
        found = sc.compile(f, schedule, device=device)(image=data)
        np.testing.assert_array_equal(found, plain(windows(data)[..., DISK], -1))


def test_terms_that_a_constant_rules_out_are_not_in_the_machine_code():
    def size(mask):
        f = filtered(lambda term, taps: sc.sum(sc.exp(term), taps, where=sc.constant(mask, "mask")[taps] != 0), size=9)
        return len(compile_cubin(sc.compile(f, S().tile(x=32), device="simulator").source, "sm_90"))

    pytest.importorskip("cuda.bindings.nvrtc")
    assert size(np.eye(9)) < size(1 - np.eye(9)) / 2


@pytest.mark.parametrize("count", [0, 1, 6, 301])
def test_the_number_of_terms_may_be_a_size(count, device):
    stack, f, g = sc.Input("stack", (H, W), "int16"), sc.Func("f"), sc.Func("g")
    f[x], g[x] = sc.median(stack[y, x], y), sc.rank(stack[y, x], H // 4 + 1, y)
    data = RANDOM.integers(-999, 999, (count, 9), "int16")
    ordered = np.concatenate([np.sort(data, 0), np.full((2, 9), 32767)])
    found = sc.compile((f, g), device=device)(stack=data)
    np.testing.assert_array_equal(found, ordered[[count // 2, count // 4 + 1]])


@pytest.mark.parametrize("placement", [S.inline, S.compute_root, lambda s: s.compute_at("shared").per_thread(y=2)])
def test_a_rank_can_be_inlined_or_fused(placement, device):
    f, g, data = filtered(sc.median, size=3), sc.Func("g"), RANDOM.integers(0, 99, (13, 21)).astype("float32")
    g[y, x] = sc.border(f, "constant")[y - 1, x + 1] - f[y, x]
    middle = np.median(windows(data, 3), (2, 3))
    found = sc.compile(g, placement(S().tile(y=4, x=8).on(f)), device=device)(image=data)
    np.testing.assert_array_equal(found, np.pad(middle, 1)[:-2, 2:] - middle)


@pytest.mark.cpu
@pytest.mark.parametrize("size", [21, 33])
def test_large_windows_on_the_cpu(size):
    data = RANDOM.integers(0, 65536, (21, 150), "uint16")
    found = sc.compile(filtered(sc.median, "uint16", size), device="cpu")(image=data)
    np.testing.assert_array_equal(found, np.median(windows(data, size), (2, 3)))


@pytest.mark.parametrize("place", range(6))
def test_a_network_is_right_for_all_zeros_and_ones_and_so_for_any_values(place):
    network = rank_network((4, 4), (0, 1, 2, 4, 5, 6), (3, 2), (1, 1), place, True)
    values = list(np.array(list(itertools.product((0, 1), repeat=16)), "uint8").T)
    ordered = np.sort(sliding_window_view(np.reshape(values, (4, 4, -1)), (2, 3), (0, 1)).reshape(6, -1, 6))
    for name, left, right in network.steps:
        values.append(getattr(np, name)(values[left], values[right]))
    np.testing.assert_array_equal([values[n] for n in network.outputs], [*ordered[..., place], *ordered[..., -1]])


def test_neighbouring_outputs_share_most_of_their_work():
    def steps(rows, columns):
        schedule = S().tile(y=8, x=16).per_thread(y=rows, x=columns)
        report = sc.compile(filtered(sc.median, size=7), schedule).report(H=64, W=64)
        return report.launches[0].executed_flops

    assert steps(4, 4) < steps(1, 1) / 4


def test_what_is_refused():
    with pytest.raises(sc.AlgorithmError, match="has 25 terms"):
        filtered(lambda term, taps: sc.rank(term, 25, taps))
    with pytest.raises(sc.AlgorithmError, match="cannot be negative"):
        filtered(lambda term, taps: sc.rank(term, -1, taps))
    with pytest.raises(sc.AlgorithmError, match="takes one axis, not 2"):
        filtered(sc.argmax)
    with pytest.raises(sc.ScheduleError, match="one thread needs all the terms of a rank"):
        sc.compile(filtered(sc.median), S().threads("kx"))
    with pytest.raises(sc.ArgumentError, match="places count from 0"):
        sc.reference(filtered(lambda term, taps: sc.rank(term, H - 5, taps)), image=np.zeros((2, 2), "float32"))


def test_real_values_are_within_the_bounds_that_check_works_out():
    f = filtered(lambda term, taps: sc.median(term * 0.3 + 1, taps, where=term * 0.1 < 0.1), size=3)
    testing.check(f, SCHEDULES[3])


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["argmax", "argmin"])
def test_the_place_of_an_extreme_is_numpys(name, dtype, device):
    data = RANDOM.integers(-3, 4, (8, 150)).astype(dtype)
    if data.dtype.kind == "f":
        data[0, [40, 90]], data[1], data[1, 1::2], data[2], data[3] = np.nan, -0.0, 0.0, np.inf, -np.inf
        data[4] = 1 + np.finfo(dtype).eps * (np.arange(150) % 77 == 76)
    image, f, g = sc.Input("image", (H, W), dtype), sc.Func("f"), sc.Func("g")
    f[y] = getattr(sc, name)(image[y, x], x)
    g[y] = image[y, f[y]]  # with no clamp
    for schedule in (None, S().on(f).split(x, 64, outer="part").blocks("part").threads(x)):
        places, values = sc.compile((g, f), schedule, device=device)(image=data)[::-1]
        np.testing.assert_array_equal(places, getattr(data, name)(1))
        np.testing.assert_array_equal(values, getattr(data, name[3:])(1))


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_the_place_among_no_terms(dtype):
    image, f, g = sc.Input("image", (H, W), dtype), sc.Func("f"), sc.Func("g")
    f[y], g[y] = sc.argmin(image[y, x], x, where=image[y, x] > 0), sc.argmin(image[y, x], x)
    assert sc.compile(f)(image=[[0, 5, 2, 2], [0, -1, 0, 0]]).tolist() == [2, -1]
    with pytest.raises(sc.ArgumentError, match="among 0 values"):
        sc.reference(g, image=np.zeros((2, 0), dtype))

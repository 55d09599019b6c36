"""`scatter`: histograms with their bins in each memory, against NumPy."""

import math

import numpy as np
import pytest

import schedconv as sc
from schedconv.ir.index import Size

S = sc.Schedule
H, W, B = sc.sizes("H W B")
y, x = sc.axes(y=H, x=W)
RANDOM = np.random.default_rng(0)
labels, values = sc.Input("labels", (H, W), "int32"), sc.Input("values", (H, W), "float32")
LABELS = RANDOM.integers(-2, 22, (13, 70), "int32")
LABELS[0, :3] = -(2**31), 2**31 - 1, 65536 + 3


def shared_out(bins=None, **options):
    return (
        S()
        .scatter("b", bins=bins, **options)
        .split(y, 4, outer="part")
        .blocks("part")
        .split(x, 32, outer="step")
        .threads(x)
    )


SCHEDULES = [None, S(), S().scatter("b"), *map(shared_out, (None, "registers", "shared", "global"))]
SCHEDULES += [S().split("b", 8, outer="some").blocks("some").scatter("b").split(x, 8, outer="step").threads(x)]


def binned(reduce, count=19):
    f, (b,) = sc.Func("f"), sc.axes(b=count)
    f[b] = reduce(values[y, x], (y, x), where=labels[y, x] == b)
    return f


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_term_lands_in_its_bin_and_one_outside_is_dropped(schedule, device):
    f = binned(lambda _, axes, where: sc.sum(1, axes, where=where))
    found = sc.compile(f, schedule, device=device)(labels=LABELS)
    np.testing.assert_array_equal(found, [np.sum(b == LABELS) for b in range(19)])


@pytest.mark.matrix
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_floats_of_any_size_and_nans_stay_in_their_own_bins(name, schedule, device):
    data = (RANDOM.standard_normal(LABELS.shape) * 10.0 ** (LABELS % 19 * 4 - 39)).astype("float32")
    places = np.where(LABELS == 7, 8, LABELS)
    for label, odd in ((1, [np.nan]), (2, [np.inf]), (3, [np.inf, -np.inf]), (4, [-np.inf]), (20, [np.nan])):
        data.flat[np.flatnonzero(places == label)[: len(odd)]] = odd
    found = sc.compile(binned(getattr(sc, name)), schedule, device=device)(labels=places, values=data)
    start = {"sum": 0, "max": -np.inf, "min": np.inf}[name]
    with np.errstate(invalid="ignore"):
        wanted = [getattr(np, name)(data[places == b].astype(float), initial=start) for b in range(19)]
    np.testing.assert_allclose(found, wanted, rtol=1e-3 * (name == "sum"), atol=1e-44)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_float_sum_in_global_bins_is_the_same_in_any_order(dtype, device):
    f = binned(lambda term, axes, where: sc.sum(sc.cast(term, dtype), axes, where=where))
    data, kernel = (
        RANDOM.standard_normal(LABELS.shape).astype("float32"),
        sc.compile(f, shared_out("global"), device=device),
    )
    wanted = np.array([math.fsum(data[b == LABELS].tolist()) for b in range(19)], dtype)
    for order in (np.s_[:], np.s_[::-1, ::-1]):
        np.testing.assert_array_equal(kernel(labels=LABELS[order], values=data[order]), wanted)


@pytest.mark.parametrize("bins", ["shared", "global"])
def test_only_a_user_adds_floats_by_atomics(bins, device):
    f, data = binned(sc.sum), RANDOM.integers(0, 9, LABELS.shape).astype("float32")
    kernel = sc.compile(f, shared_out(bins, atomic=True), device=device)
    np.testing.assert_array_equal(kernel(labels=LABELS, values=data), [data[b == LABELS].sum() for b in range(19)])

    def float_atomics(schedule):
        lines = sc.compile(f, schedule, device="simulator").ir.splitlines()
        return any("atomically" in line and "add(" in line and "int64(" not in line for line in lines)

    assert float_atomics(shared_out(bins, atomic=True))
    assert not float_atomics(shared_out(bins)) and not float_atomics(None)


@pytest.mark.parametrize("count", [0, 1, 50_000])
def test_the_number_of_bins_may_be_a_size(count, device):
    data = RANDOM.integers(0, 9, LABELS.shape).astype("float32")
    found = sc.compile(binned(sc.sum, B), device=device)(labels=LABELS, values=data, sizes={"B": count})
    inside = (LABELS >= 0) & (count > LABELS)
    np.testing.assert_array_equal(found, np.bincount(LABELS[inside], data[inside], count))


def test_a_histogram_costs_one_step_a_pixel_with_no_schedule():
    f, (b,), image = sc.Func("f"), sc.axes(b=256), sc.Input("image", (H, W), "uint8")
    f[b] = sc.sum(image[y, x] == b, (y, x))
    assert sum(each.executed_flops for each in sc.compile(f).report(H=2048, W=2048).launches) < 1.1 * 2048**2


def test_two_axes_and_an_index_are_solved_together(device):
    f, (u, v) = sc.Func("f"), sc.axes(u=9, v=5)
    f[u, v] = sc.sum(values[y, x] * v, (y, x), where=(labels[y, x] + y == 2 * u - 1) & (x % 7 == v))
    data, kernel = RANDOM.integers(0, 9, LABELS.shape).astype("float32"), sc.compile(f, device=device)
    assert 'scatter("u", "v"' in str(kernel.schedule)
    np.testing.assert_array_equal(kernel(labels=LABELS, values=data), sc.reference(f, labels=LABELS, values=data))


@pytest.mark.parametrize(
    ("f", "schedule", "message"),
    [
        (
            binned(lambda term, axes, where: sc.sum(term, axes, where=~where)),
            S().scatter("b"),
            "needs an equality for b",
        ),
        (binned(sc.median), S().scatter("b"), "no sum, maximum or minimum of its own"),
        (binned(sc.sum), S().scatter("x"), "x is a reduction loop"),
        (binned(sc.sum), S().scatter("b").unroll("b"), "b is scattered"),
        (binned(sc.sum, B), S().scatter("b", bins="shared"), 'use bins="global"'),
        (binned(sc.sum), S().split("b", 4, outer="o").scatter("b", bins="global"), "takes whole axes"),
    ],
)
def test_what_is_refused(f, schedule, message):
    with pytest.raises(sc.ScheduleError, match=message):
        sc.compile(f, schedule)


@pytest.mark.parametrize("persists", [False, True])
def test_blocks_over_no_terms_are_not_launched_and_leave_the_bins_cleared(device, persists):
    values, (row, b), counts = sc.Input("values", (3, W), "uint8"), sc.axes(row=3, b=8), sc.Func("counts")
    counts[row, b] = sc.sum(1, x, where=values[row, x] == b)
    schedule = S().scatter(b, bins="global").split(x, 32, outer="part").blocks(row, "part").threads(x)
    kernel = sc.compile(counts, schedule.persist() if persists else schedule, device=device)
    np.testing.assert_array_equal(kernel(values=np.zeros((3, 0), "uint8")), np.zeros((3, 8)))
    program, sizes = kernel._variants.usual, {Size("W"): 0}
    assert all(min(program.launches[n].grid_at(sizes, 1)) for n in program.live(sizes, ()))  # as CUDA demands

"""A Func's own results, staged in shared memory on their way out."""

import pytest
from filters import S, correlation, source
from products import ARCHS, check, laid_out, layer, skip_unless_runs

import schedconv as sc
from schedconv import library, testing


def product(schedule, **options):
    schedule = schedule.stage("left", "shared", copy="bulk").stage("right", "shared", copy="bulk")
    return schedule.pipeline("k_slice", 3).stage("product", "shared", **options)


TILED = S.tile(i=128, j=64).slice(k=32)
PRODUCTS = {
    "whole": product(TILED.tensorize("i", "j", "k").threads("i_part"), copy="bulk"),
    "plain": product(TILED.tensorize("i", "j", "k").threads("i_part")),
    "turned": product(TILED.tensorize("j", "i", "k"), copy="bulk"),
    "by teams": product(TILED.tensorize("i", "j", "k").threads("i_part"), per="i_part", copy="bulk"),
    "by halves": product(TILED.persist().tensorize("i", "j", "k", columns=32), at="j_part", copy="bulk"),
    "parts": product(TILED.split("k_slice", 2, outer="part").blocks("part").tensorize("i", "j", "k"), copy="bulk"),
}


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("columns", [136, 70])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(device, name, columns, arch):
    func = laid_out(300, columns, 96, "NN")
    bulk = arch == "sm_90" and columns % 4 == 0 and name != "plain"
    assert ("bulk_store<" in source(func, PRODUCTS[name], arch)) == bulk
    check(func, PRODUCTS[name], device, arch)


def test_each_team_of_a_persistent_layer_sends_its_own_tile(device):
    schedule = (
        S.tile(y=8, x=8, f=48).persist(teams=2).tensorize(("y", "x"), "f", "c").stage("weights", "global")
        .stage("weights", "shared").stage("image", "shared", per="team", copy="bulk").pipeline("turn", 2)
    )  # fmt: skip
    func = layer(16, 48, shape=(1, 21, 19))
    check(func, schedule.stage("conv", "shared", per="team", copy="bulk"), device, "sm_90")
    with pytest.raises(sc.ScheduleError, match=r"fill no box of conv by themselves.*per="):
        source(func, schedule.stage("conv", "shared"))


@pytest.mark.parametrize("copy", [None, "bulk"])
@pytest.mark.parametrize("width", [40, 37])
def test_any_func_at_any_size(device, copy, width):
    schedule = S.tile(y=6, x=16).per_thread(y=3).stage("blur", "shared", copy=copy)
    testing.check(correlation(3, shape=(13, width)), schedule, device=device, arch="sm_90")


def test_it_is_counted_and_drawn():
    kernel = sc.compile(laid_out(256, 128, 64, "NN"), PRODUCTS["whole"], device="simulator", arch="sm_90")
    assert kernel.report().stored["global"] == 256 * 128 * 4
    assert kernel.draw().axes


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (S.stage("blur", "shared"), "fill no box"),
        (S.split("x", 24, outer="run").tile(y=4, x=16).stage("blur", "shared"), "fill no box"),
        (S.tile(y=4, x=16).stage("blur", "registers"), 'only in "shared"'),
        (S.tile(y=4, x=16).stage("blur", "shared", pad=1), "leave out pad="),
        (S.tile(y=4, x=16).stage("blur", "shared", at="kx"), "after the reduction"),
        (S.tile(y=4, x=16).stage("blur", "shared", per="row"), "no thread loop 'row'"),
    ],
)
def test_refusals(schedule, message):
    with pytest.raises(sc.ScheduleError, match=message):
        source(correlation(3), schedule)


def test_a_func_is_stored_in_the_nest_of_another(device):
    a, (i, k) = sc.Input("a", (9, 40), "int32"), sc.axes(i=9, k=40)
    low, high, far = sc.Func("low"), sc.Func("high"), sc.Func("far")
    low[i], high[i] = sc.min(a[i, k], k), sc.max(a[i, k], k)
    far[i] = sc.max(a[i, k] - low[i], k)
    func = library.elementwise(lambda *values: sum(values), low, high, far)
    joined = S.on(low).compute_with(high)
    assert source(func, joined).count("__global__") == 3
    testing.check(func, joined, device=device)
    with pytest.raises(sc.ScheduleError, match="neither may need the other"):
        source(func, S.on(far).compute_with(low))
    with pytest.raises(sc.ScheduleError, match="'a' is none of the other Funcs that have a kernel"):
        source(func, S.on(far).compute_with("a"))


@pytest.mark.parametrize("copy", [None, "bulk"])
def test_a_step_past_the_end_of_its_tile_sends_nothing(device, copy):
    func = library.elementwise(lambda v: v + 1, sc.Input("image", (9, 32), "float32"), name="next")
    schedule = S.tile(i0=2, i1=32).per_thread(i0=3, i1=2).vectorize("i1").stage("next", "shared", copy=copy)
    testing.check(func, schedule, device=device)


@pytest.mark.parametrize("copy", [None, "bulk"])
@pytest.mark.parametrize("period", [2, 3, 9])
def test_the_results_of_one_phase_go_out_a_period_apart(device, copy, period):
    func = correlation(3, shape=(40, 24))
    schedule = S.split("y", period, inner="phase").tile(y=4, x=16).stage("blur", "shared", copy=copy)
    assert ("bulk_store" in source(func, schedule)) == (copy == "bulk" and period <= 8)
    skip_unless_runs(device, "sm_90")
    testing.check(func, schedule, device=device, arch="sm_90")

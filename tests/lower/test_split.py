"""Blocks that share a reduction: partial results in one kernel, and their sum in a second."""

import re

import numpy as np
import pytest

import schedconv as sc
from schedconv import library, testing

S = sc.Schedule()
N, K = sc.sizes("N K")


def rows(reduce=sc.sum, dtype="float32"):
    a, (n, k), out = sc.Input("a", (N, K), dtype), sc.axes(n=N, k=K), sc.Func("out")
    out[n] = reduce(a[n, k], k)
    return out


def parts(size, schedule=S):
    return schedule.split("k", size, outer="k_block").blocks("k_block")


def launches(func, schedule, **sizes):
    return sc.compile(func, schedule, device="simulator").report(**sizes).launches


SCHEDULES = {
    "alone": parts(16),
    "each term": S.blocks("k"),
    "two loops": parts(4).split("k", 2, outer="k_pair").blocks("k_pair"),
    "tiled": parts(16, S.tile(n=4)).stage("a", "shared"),
    "with threads": parts(64).split("k", 32, outer="step").threads("k"),
    "persistent": parts(32, S.tile(n=8)).persist().slice(k=8).stage("a", "shared").pipeline("k_slice", 2),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("reduce", "dtype"), [(sc.sum, "float32"), (sc.max, "int8")])
def test_it_gives_the_reference(device, name, reduce, dtype):
    a = np.random.default_rng(0).integers(-100, 0, (9, 75)).astype(dtype)
    testing.check(rows(reduce, dtype), SCHEDULES[name], {"a": a}, device=device, tolerance=0)


def test_a_sum_of_no_terms_has_no_parts(device):
    got = sc.compile(rows(), parts(16), device=device)(a=np.ones((3, 0), "float32"))
    np.testing.assert_array_equal(got, np.zeros(3))


def test_parts_that_fit_32_bits_add_up_past_them(device):
    a = np.full((2, 40), 2**30, "int32")
    np.testing.assert_array_equal(sc.compile(rows(dtype="int32"), S.blocks("k"), device=device)(a=a), [40 * 2**30] * 2)


def test_many_parts_lose_no_precision(device):
    a = np.ones((1, 4000), "float32")
    a[0, 0] = 2**24  # to which float32 cannot add 1
    assert sc.compile(rows(), S.blocks("k"), device=device)(a=a)[0] == np.float32(2**24 + 3999)


def test_the_second_kernel_makes_the_results_of_several_reductions(device):
    a, scale = sc.Input("a", (N, K), "float32"), sc.Input("scale", (N,), "float32")
    (n, k), (weight, mean, spread) = sc.axes(n=N, k=K), map(sc.Func, ("weight", "mean", "spread"))
    weight[n] = scale[n] + 1
    mean[n] = sc.sum(a[n, k], k) * weight[n] + scale[n]
    spread[n] = sc.max(a[n, k], k) - sc.min(a[n, k], k)
    schedule = parts(8, S.tile(n=4)).stage(scale, "shared").on(weight).compute_at("shared")
    assert len(launches((mean, spread), schedule, N=8, K=64)) == 2
    testing.check((mean, spread), schedule, device=device)


def test_a_name_of_the_users_is_not_taken(device):
    a, (part, k), out = sc.Input("out_sum_partials", (N, K), "float32"), sc.axes(part=N, k=K), sc.Func("out")
    out[part] = sc.sum(a[part, k], k)
    testing.check(out, parts(2), device=device)


def test_tensor_cores_take_a_part_each(device):
    a, b = sc.Input("a", (40, 300), "float16"), sc.Input("b", (24, 300), "float16")
    (m, n, k), out = sc.axes(m=40, n=24, k=300), sc.Func("out")
    out[m, n] = sc.cast(sc.maximum(sc.sum(a[m, k] * b[n, k], k), 0), "float16")
    schedule = parts(128, S.tile(m=64, n=24)).slice(k=32).tensorize(m, n, k).stage(a, "shared").stage(b, "shared")
    testing.check(out, schedule.pipeline("k_slice", 2), device=device)
    report = sc.compile(out, schedule, device="simulator", arch="sm_90").report()
    assert report.launches[0].blocks == 3 and report.peak_teraflops > report.card.teraflops


def test_a_transposed_layer_spreads_no_nan(device):
    image, weights = sc.Input("image", (1, 4, 5, 5), "float32"), sc.Input("weights", (4, 2, 3, 3), "float32")
    layer, taps = library.conv_transpose(image, weights, stride=2), np.ones((4, 2, 3, 3), "float32")
    taps[1, 0, 0, 0] = np.inf
    inputs = {"image": np.ones((1, 4, 5, 5), "float32"), "weights": taps}
    got = sc.compile(layer, S.blocks("c"), device=device)(**inputs)
    np.testing.assert_array_equal(got, sc.reference(layer, **inputs))
    assert not np.isnan(got).any()


def test_a_fused_func_has_no_blocks_to_share_among():
    total, (n,), out = rows(), sc.axes(n=N), sc.Func("twice")
    out[n] = 2 * total[n]
    with pytest.raises(sc.ScheduleError, match=r"out is fused.*compute_root"):
        sc.compile(out, parts(8, S.tile(n=8).on(total).compute_at("shared")), device="simulator")


def test_the_profile_counts_the_work_once():
    a = np.ones((4, 64), "float32")
    whole, split = (sc.compile(rows(), each, device="simulator").profile(a=a).rows for each in (S, parts(16)))
    assert len(split) == 2 and sum(row.flops for row in split) == whole[0].flops


@pytest.mark.parametrize(
    ("shape", "kept"), [((2**24,), ()), ((4096, 4096), ()), ((96, 96, 96, 32), (3,)), ((32, 96, 96, 96), (0,))]
)
def test_with_no_schedule_a_long_sum_fills_the_chip(shape, kept):
    a, out = sc.Input("a", shape, "float16"), sc.Func("out")
    axes = sc.axes(**{f"i{d}": n for d, n in enumerate(shape)})
    out[tuple(axes[d] for d in kept)] = sc.sum(a[axes], tuple(x for d, x in enumerate(axes) if d not in kept))
    report = sc.compile(out, device="simulator", arch="sm_90").report()
    assert report.launches[0].blocks >= report.card.multiprocessors and not report.warnings


def test_with_no_schedule_short_rows_of_an_open_length_take_few_steps():
    a, (n, k), out = sc.Input("a", (64, K), "float32"), sc.axes(n=64, k=K), sc.Func("out")
    out[n] = sc.sum(a[n, k], k)
    assert sc.compile(out, device="simulator").report(K=100).serial_steps < 200


@pytest.mark.of_cuda
def test_with_no_schedule_a_sum_of_any_length_is_right(device):
    a, (k,), out = sc.Input("a", (K,), "uint8"), sc.axes(k=K), sc.Func("out")
    out[()] = sc.sum(a[k], k)
    kernel = sc.compile(out, device=device)
    assert ".blocks(" in str(kernel.schedule)
    for length in (0, 5, 300_001):
        values = np.random.default_rng(length).integers(0, 256, length).astype("uint8")
        assert kernel(a=values) == values.sum(dtype="uint64")


@pytest.mark.of_cuda
@pytest.mark.parametrize("columns", [40, 36, 39])
def test_a_ragged_tile_loads_its_vectors_by_one_path(device, columns):
    """With two, each step of the unrolled loop would wait for its loads."""
    a, (k, n), out = sc.Input("a", (21, columns), "float16"), sc.axes(k=21, n=columns), sc.Func("out")
    out[n] = sc.sum(a[k, n], k)
    schedule = S.split("k", 4, outer="step").threads("k").tile(n=32).per_thread(n=8).stage("a", "registers", at="step")
    assert len(re.findall(r"\ba\[", sc.compile(out, schedule, device="simulator").source)) == 1
    testing.check(out, schedule, device=device)

"""Threads that work together over time or in teams: rings, persistent blocks, `per=` and shared reductions."""

import numpy as np
import pytest
from filters import SLICED, S, arguments, correlation, layer, separable, source, whole

import schedconv as sc
from schedconv import library, testing

N, K = sc.sizes("N K")
GROUPS = S.tile(y=4, x=16).persist().split("turn", 3, inner="group").threads("group")
# A GPU holds thousands of small blocks at once, and each should still take several turns.
SHAPES = {"cuda": (1803, 2112), "simulator": (45, 112), "host": (45, 112), "cpu": (45, 112)}


def layer_inputs(channels, shape=(14, 28)):
    return {"image": whole((channels, *shape)), "weights": whole((4, channels, 3, 3), seed=1)}


@pytest.mark.parametrize("copy", ["plain", None, "bulk"])
@pytest.mark.parametrize(("channels", "depth"), [(1, 2), (7, 2), (7, 3), (3, 5)])
def test_a_ring_is_right_however_its_depth_compares_with_its_steps(device, copy, channels, depth):
    schedule = S.tile(f=4, y=3, x=8).slice(c=2).stage("image", "shared", copy=copy).stage("weights", "shared")
    testing.check(layer(channels), schedule.pipeline("c_slice", depth), layer_inputs(channels), device=device)


def test_ping_pong_starts_the_next_copy_before_the_arithmetic_and_needs_one_barrier():
    loop = source(layer(), SLICED.pipeline("c_slice", 2)).split("for (int c_slice")[1]
    steps = ["async_wait_but<0>()", "__syncthreads()", "fill_image_tile(", "async_commit()", "act_sum[f] +="]
    assert sorted(steps, key=loop.index) == steps
    assert (loop.count("__syncthreads"), source(layer(), SLICED).count("__syncthreads")) == (1, 2)


@pytest.mark.parametrize(("name", "elements"), [("c_slice", "2x5x16"), ("mine_slice", "2x5x16"), ("c_outer", "6x5x16")])
def test_a_split_whose_outer_part_is_named_as_a_slice_is_where_stages_are_filled(name, elements):
    schedule = S.tile(f=4, y=3, x=8).split("c", 2, outer=name).stage("image", "shared")
    assert f"Copy {elements} elements of image" in source(layer(6), schedule)


def test_a_card_with_no_asynchronous_copies_fills_a_ring_plainly(device):
    assert "async" not in source(layer(), SLICED.pipeline("c_slice", 2), "sm_75")
    testing.check(layer(), SLICED.pipeline("c_slice", 2), layer_inputs(5), device=device, arch="sm_75")


def test_the_hd_layer_takes_twice_its_stages():
    image, weights = sc.Input("X", (64, 184, 320), "float32"), sc.Input("W", (64, 64, 3, 3), "float32")
    conv = library.conv_layer(image, weights, padding=1, layout="CHW")
    schedule = S.tile(f=16, y=23, x=20).per_thread(f=16).slice(c=8).stage(image, "shared", vector=1)
    text = source(conv, schedule.stage(weights, "shared", order=(1, 2, 3, 0)).pipeline("c_slice", 2))
    assert all(part in text for part in ("460 threads", "44416 bytes", "[8][25][22]", "[8][3][3][16]"))


@pytest.mark.parametrize("copy", [None, "bulk"])
def test_a_ring_runs_on_across_the_loops_round_it(device, copy):
    schedule = S.tile(f=4, y=3, x=8).persist().slice(c=2).stage("image", "shared", copy=copy).pipeline("c_slice", 3)
    text = source(layer(), schedule)
    assert text.index("Start to fill 2 buffers") < text.index("for (int turn") and text.count("Start to fill") == 2
    testing.check(layer(), schedule, layer_inputs(5, SHAPES[device] if device != "cuda" else (603, 704)), device=device)


def test_rings_nest_under_the_guard_of_a_tail(device):
    by_hand = S.split("y", 2, outer="yo").split("x", 8, outer="xb").blocks("f", "xb").threads("y", "x").persist()
    for outer, inner in (("image", "weights"), ("weights", "image")):
        schedule = by_hand.stage(outer, "shared", at="c").stage(inner, "shared", at="kx").pipeline("kx", 2)
        testing.check(layer(), schedule.pipeline("c", 3), layer_inputs(5, (5, 12)), device=device)


def test_a_ring_for_the_result_round_one_for_the_reduction(device):
    values, weights, bias = sc.Input("v", (N, 6), "f4"), sc.Input("w", (4, 6), "f4"), sc.Input("b", (4,), "f4")
    schedule = S.split("n", 4, outer="nb").blocks("nb").split("k", 2, inner="lane").threads("lane")
    schedule = schedule.split("f", 3, outer="fo").reorder("fo", "f", "n").stage("b", "shared", at="n").pipeline("n", 3)
    for tensor in "vw":
        rings = schedule.stage(tensor, "shared", at="k", per="lane").pipeline("k", 2)
        testing.check(
            library.fully_connected(values, weights, bias),
            rings,
            {"v": whole((7, 6)), "w": whole((4, 6)), "b": whole(4)},
            device=device,
        )


def test_a_ring_in_a_fused_func_runs_under_dead_threads_of_its_reader(device):
    schedule = S.tile(y=5, x=8).per_thread(y=3).reorder("y", "k").on("rows").compute_at("shared", at="k")
    testing.check(separable(3), schedule.stage("image", "shared", at="k").pipeline("k", 2), device=device)


def test_with_only_a_reduction_bound_the_outputs_are_spread_over_the_grid():
    assert "grid of ((N + 7) // 8) blocks of 256 threads" in source(
        library.fully_connected(sc.Input("v", (32,), "f4"), sc.Input("w", (N, 32), "f4")), S.threads("k")
    )


def test_a_stage_goes_by_default_to_the_innermost_part_of_turn(device):
    schedule = S.tile(y=4, x=16).persist().split("turn", 2, outer="a", inner="b").stage("image", "shared")
    testing.check(correlation(3), schedule.pipeline("b", 2), arguments(SHAPES[device], 3), device=device)


def test_a_ring_over_an_empty_reduction(device):
    (i,), (k,) = sc.axes(i=N), sc.axes(k=K)
    total = sc.Func("total")
    total[i] = sc.sum(sc.Input("a", (N, K), "float32")[i, k], k)
    schedule = S.tile(i=4).persist().slice(k=4).stage("a", "shared", copy="bulk").pipeline("k_slice", 3)
    for length in (0, 1, 20):
        testing.check(total, schedule, {"a": whole((37, length))}, device=device)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("copy", [None, "bulk"])
def test_each_group_runs_its_own_ring(device, mode, copy):
    schedule = GROUPS.stage("image", "shared", per="group", copy=copy).pipeline("turn", 2)
    text = source(correlation(3, mode), schedule)
    assert "sync_warps<64, 3>(1)" in text and "__syncthreads" not in text[text.index("// Compute blur") :]
    testing.check(correlation(3, mode), schedule, arguments(SHAPES[device], 3), device=device)


@pytest.mark.parametrize(
    ("rows", "columns", "barrier"),
    [(6, 8, "sync_lanes<8>()"), (3, 32, "sync_lanes<32>()"), (4, 12, "__syncthreads()"), (16, 64, "__syncthreads()")],
)
def test_a_team_takes_the_narrowest_barrier_that_holds_it(device, rows, columns, barrier):
    schedule = S.tile(y=rows, x=columns).stage("image", "shared", at="ky", per="y")
    assert barrier in source(correlation(), schedule)
    testing.check(correlation(), schedule, arguments((35, 140)), device=device)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
def test_a_group_computes_a_fused_func_from_its_own_ring(device, mode):
    schedule = GROUPS.pipeline("turn", 2).on("rows").compute_at("shared", per="group").stage("image", "shared")
    inputs = {"image": whole(SHAPES[device]), "taps": whole(5)}
    testing.check(separable(5, mode, origin=1), schedule, inputs, device=device)


@pytest.mark.parametrize("length", [1, 130, 1000])
def test_a_warp_shares_a_dot_product_with_no_barrier(device, length):
    values, weights, bias = sc.Input("v", (K,), "f4"), sc.Input("w", (N, K), "f4"), sc.Input("b", (N,), "f4")
    dense = library.fully_connected(values, weights, bias, then=library.relu)
    schedule = S.split("f", 4, outer="fb").blocks("fb").split("k", 4, inner="k4").split("k", 32, inner="lane")
    schedule = schedule.threads("f", "lane").stage("w", "registers", at="k", vector=4).stage("v", "registers", at="k")
    text = source(dense, schedule)
    assert text.count("shuffle(dense_sum") == 5 and "__shared__" not in text and "float4" in text
    testing.check(dense, schedule, {"v": whole(length), "w": whole((7, length), seed=1), "b": whole(7)}, device=device)


def test_softmax_is_one_kernel_whose_dead_steps_give_the_identity(device):
    schedule = S.blocks("n").split("j", 256, outer="jo").threads("j")
    for func in ("softmax_top", "softmax_total"):
        schedule = schedule.on(func).compute_at("shared").split("k", 256, outer="ko").threads("k")
    softmax = library.softmax(sc.Input("z", (N, K), "float32"))
    assert source(softmax, schedule).count("__global__") == 1
    testing.check(softmax, schedule, {"z": whole((3, 1000)) - 200}, device=device)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "int64", "float64"])
@pytest.mark.parametrize("threads", [("i", "lane"), ("lane", "i")])
@pytest.mark.parametrize("lanes", [5, 16, 96])
def test_any_threads_share_any_reduction(device, dtype, threads, lanes):
    i, k = sc.axes(i=N, k=K)
    element, top = sc.Input("a", (N, K), dtype)[i, k], sc.Func("top")
    top[i] = sc.max(element, k) + sc.sum(element, k)
    schedule = S.split("i", 2, outer="block").blocks("block").split("k", lanes, inner="lane").threads(*threads)
    testing.check(top, schedule, {"a": whole((5, 203), dtype)}, device=device, tolerance=0)


def test_a_shared_maximum_keeps_a_nan(device):
    (k,) = sc.axes(k=64)
    top, elements = sc.Func("top"), whole(64)
    top[()] = sc.max(sc.Input("a", (64,), "float32")[k], k)
    elements[45] = np.nan
    assert np.isnan(sc.compile(top, S.threads("k"), device=device)(a=elements))


@pytest.mark.parametrize(
    ("func", "schedule", "message"),
    [
        (layer(), S.persist(), "put tile or blocks first"),
        (layer(), SLICED.persist().persist(), "already persist"),
        (layer(), SLICED.persist().blocks("turn"), "before persist"),
        (layer(), SLICED.pipeline("ky", 2), 'nothing to fill ahead.*at="ky"'),
        (layer(), SLICED.pipeline("c_slice", 2).pipeline("c_slice", 3), "keep one of the two"),
        (layer(), SLICED.pipeline("x", 2), "bound to threads"),
        (layer(), SLICED.pipeline("c_slice", 500), r"image_tile 500 x 2x5x16 x 4 = 320000.*sm_90 allows 232448"),
        (layer(), S.tile(c=8), "only threads"),
        (
            correlation(),
            GROUPS.stage("image", "shared"),
            r'image\[...\] to hold has no fixed size.*per="group" with one of at="turn", at="ky"',
        ),
        (correlation(), GROUPS.stage("image", "shared", per="ky"), 'per="group", per="y", per="x", no per='),
        (
            correlation(),
            S.tile(y=4, x=32).stage("image", "shared", per="y").stage("image", "shared", at="ky"),
            'add per="y" here too',
        ),
        (separable(), GROUPS.on("rows").compute_at("shared", per="k"), 'choices are per="group"'),
        (separable(), GROUPS.on("rows").compute_at("shared", at="z"), 'choices are no at=, at="turn", at="k"'),
        (
            separable(),
            GROUPS.on("rows").compute_at("shared", per="group").stage("image", "shared", at="k"),
            "128 points; each group has 64",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(func, schedule, message):
    with pytest.raises(sc.ScheduleError, match=message):
        source(func, schedule)


@pytest.mark.parametrize("side", [8, 16])
def test_a_ring_over_turns_serves_as_few_tiles_as_there_are_teams(side):
    image = sc.Input("image", (side, side), "float32")
    y, x = sc.axes(y=side, x=side)
    twice = sc.Func("twice")
    twice[y, x] = 2 * image[y, x]
    schedule = S.tile(y=8, x=8).persist(teams=4).stage(image, "shared", per="team").pipeline("turn", 2)
    testing.check(twice, schedule, device="simulator")

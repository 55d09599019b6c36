"""Stages in another shape than their source: `order=`, `pad=`, gathers, and repacking in global memory."""

import itertools
import pickle

import numpy as np
import pytest
from filters import MODES, SLICED, S, arguments, correlation, layer, pointwise, separable, source, whole

import schedconv as sc
from schedconv import library, testing

LAYER = {"image": whole((5, 14, 28)), "weights": whole((4, 5, 3, 3), seed=1)}
TILE = S.tile(y=8, x=16)


@pytest.mark.parametrize(
    ("options", "declared", "moves"),
    [
        ({"pad": 4}, "[12][28]", "float4"),
        ({"pad": 4, "copy": "bulk"}, "[12][28]", "bulk_copy("),
        ({"pad": 1, "copy": "bulk"}, "[12][21]", "async_copy<4>"),
        ({"order": (1, 0), "pad": 1, "copy": "async"}, "[20][13]", "async_copy<4>"),
    ],
)
def test_a_layout_takes_the_widest_copy_that_it_allows(device, options, declared, moves):
    schedule = TILE.stage("image", "shared", **options).stage("image", "registers", at="ky")
    text = source(correlation(5, "mirror"), schedule)
    assert f"image_tile{declared};" in text and moves in text
    testing.check(correlation(5, "mirror"), schedule, arguments((30, 72)), device=device)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_order_counts_the_tensors_axes_after_a_repack(device, order):
    schedule = S.tile(f=4, y=3, x=8).slice(c=2).stage("image", "global", order=(2, 0, 1))
    schedule = schedule.stage("image", "shared", order=order, vector=1)
    assert "image_tile" + "".join(f"[{(2, 5, 10)[d]}]" for d in order) in source(layer(), schedule)
    testing.check(layer(), schedule, LAYER, device=device)


@pytest.mark.parametrize("mode", MODES)
def test_the_padding_of_a_repack_does_not_move_its_border(device, mode):
    schedule = TILE.stage("image", "global", pad=3).stage("image", "shared")
    testing.check(correlation(5, mode, value=2), schedule, arguments((19, 37)), device=device)


def test_a_strided_layer_as_an_implicit_matrix_product(device):
    H, W = sc.sizes("H W")
    image, weights = sc.Input("image", (1, H, W, 3), "float16"), sc.Input("w", (4, 7, 7, 3), "float16")
    conv = library.conv_layer(image, weights, stride=2, padding=3, layout="NHWC")
    schedule = (
        S.split("y", 4, outer="yb").split("x", 8, outer="xb").blocks("n", "yb", "xb")
        .fuse("y", "x", into="pixel").split("pixel", 16, outer="group").threads("group", "pixel", "f")
        .fuse("ky", "kx", "c", into="k").split("k", 16, outer="k16")
        .stage("w", "global", gather=("f", "k16", "k")).stage("w", "shared", copy="async")
        .stage("image", "shared", vector=1).stage("image", "shared", gather=("pixel", "k16", "k"), per="group")
    )  # fmt: skip
    text = source(conv, schedule)
    assert all(part in text for part in ("[13][21][3]", "[16][10][16]", "[4][10][16]", "async_copy<16>", "sync_warps"))
    pixels = whole((1, 21, 40, 3), "float16")
    pixels[0, 9, 9, 1] = np.nan  # must reach only the outputs that read it
    testing.check(conv, schedule, {"image": pixels, "w": whole((4, 7, 7, 3), "float16")}, device=device)


def test_a_gather_follows_a_vectorized_loop_and_the_blocks_under_persist(device):
    image, weights, bias = sc.Input("a", (9, 5), "f4"), sc.Input("w", (24, 5), "f4"), sc.Input("b", (24,), "f4")
    schedule = S.tile(n=2, f=8).per_thread(f=8).vectorize("f").persist().stage("b", "registers", gather="f")
    schedule = schedule.stage("w", "global", gather=("f_block", "k", "f")).stage("w", "registers", at="k", gather="f")
    dense = library.fully_connected(image, weights, bias)
    assert "*(const float4*)&w_packed[" in source(dense, schedule)
    testing.check(dense, schedule, device=device)


@pytest.mark.of_cuda
def test_bind_repacks_once(device):
    schedule = SLICED.stage("weights", "global", order=(1, 2, 3, 0))
    kernel, weights = sc.compile(layer(), schedule, device=device), LAYER["weights"].copy()
    bound = kernel.bind(weights=weights)
    weights[...] = 0
    want = sc.reference(layer(), **LAYER)
    for call in (bound, pickle.loads(pickle.dumps(bound)), bound):
        np.testing.assert_array_equal(call(image=LAYER["image"]), want)
        assert not kernel(image=LAYER["image"], weights=weights).any()
    assert bound.simulate(image=LAYER["image"]).stored["global"] == want.nbytes
    assert kernel.simulate(**LAYER).stored["global"] == want.nbytes + weights.nbytes


def test_bind_names_the_arrays_that_disagree():
    kernel = sc.compile(pointwise(lambda a, b: a + b, "f4", "f4"), S.stage("a", "global", pad=1), device="simulator")
    with pytest.raises(sc.ArgumentError, match="N is 3 in a, but 4 in b"):
        kernel.bind(a=whole(3)).bind(b=whole(4))


def test_a_repack_whose_sizes_only_the_call_tells_runs_at_the_call(device):
    (N,) = sc.sizes("N")
    (i,), scaled = sc.axes(i=N), sc.Func("scaled")
    scaled[i] = sc.Input("a", (N,), "int32")[i] * sc.Input("w", (3,), "int32")[i % 3]
    schedule = S.tile(i=4).stage("w", "global", gather=("i_block", "i"))
    bound = sc.compile(scaled, schedule, device=device).bind(w=[1, 2, 3])
    assert [bound(a=np.ones(n, "int32")).tolist() for n in (2, 5)] == [[1, 2], [1, 2, 3, 1, 2]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: S.stage("a", "shared", order=(0, 0)), "each axis once"),
        (lambda: S.stage("a", "shared", order=2), "each axis once"),
        (lambda: S.stage("a", "shared", pad=-1), "0 or more"),
        (lambda: S.stage("a", "shared", gather=()), "tuple of loops"),
        (lambda: S.stage("a", "shared", gather=(1,)), "an axis, a tensor or a name"),
        (lambda: S.stage("a", "global", at="k"), "takes gather=, pad=, order="),
        (lambda: S.stage("a", "registers", per="y"), "and not per="),
        (lambda: S.compute_at("registers", per="y"), 'per= is for "shared"'),
        (lambda: S.pipeline("k", 0), "1 or more"),
    ],
)
def test_a_misspelt_option_is_refused_at_once(mistake, message):
    with pytest.raises(sc.ScheduleError, match=message):
        mistake()


def test_tuples_print_as_python():
    (k,) = sc.axes(k=3)
    schedule = S.stage("a", "shared", gather=[k], order=[np.int64(0)], pad=0).persist().pipeline(k, 2)
    assert eval(str(schedule)) == schedule and 'gather=("k",)' in str(schedule)


@pytest.mark.parametrize(
    ("func", "schedule", "message"),
    [
        (correlation(), TILE.stage("image", "shared", order=(0, 2, 1)), "3 numbers, and image has 2 axes"),
        (correlation(), TILE.stage("image", "shared", order=(1, 0), vector=4), "one at a time"),
        (correlation(), TILE.stage("image", "shared", pad=2, vector=4), "multiple of 4"),
        (correlation(), TILE.stage("image", "shared", gather=("y", "ky")), "also depends on kx, x"),
        (correlation(), TILE.stage("image", "shared", gather=("z",)), "the loops of blur are y_block, x_block, y"),
        (correlation(), TILE.stage("image", "registers", gather=("x", "ky", "kx")), "x stands still"),
        (correlation(), TILE.stage("weights", "shared", gather=("kx", "ky"), vector=4), "aligned vectors of 4"),
        (correlation(), S.stage("image", "global", gather=("y", "x", "ky", "kx")), "tile it first"),
        (correlation(), TILE.persist().stage("image", "global", gather="turn"), "own loops: y_block, x_block"),
        (correlation(), TILE.place("weights", "constant").stage("weights", "global"), "keep one of the two"),
        (correlation(), TILE.stage("image", "global").stage("image", "global", pad=1), "repacked, once"),
        (separable(), TILE.stage("rows", "global").on("rows").compute_at("shared"), "only an array in global memory"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(func, schedule, message):
    with pytest.raises(sc.ScheduleError, match=message):
        source(func, schedule)


def every_other(mode, strides=(2, 3)):
    H, W = sc.sizes("H W")
    image, (down, across) = sc.Input("image", (H, W, 4), "float32"), strides
    y, x, c, ky, kx = sc.axes(y=(H + down - 1) // down, x=(W + across - 1) // across, c=4, ky=3, kx=2)
    func = sc.Func("thin")
    func[y, x, c] = sc.sum(sc.border(image, mode)[y * down + ky - 1, x * across + kx - 1, c], (ky, kx))
    return func


@pytest.mark.parametrize("copy", ["plain", "async", "bulk"])
@pytest.mark.parametrize("mode", ["constant", "mirror"])
def test_a_box_leaves_out_the_rows_that_a_stride_skips(device, mode, copy):
    schedule = S.tile(y=4, x=8, c=4).stage("image", "shared", at="kx", copy=copy)
    text = source(every_other(mode), schedule)
    assert "image_tile[4][8][4]" in text and ("bulk_copy(" in text) == (copy == "bulk")
    testing.check(every_other(mode), schedule, {"image": whole((29, 77, 4))}, device=device)


def test_a_box_keeps_the_rows_that_some_tap_reads_and_the_bulk_engine_its_limit():
    stage = {"at": "ky", "copy": "bulk"}
    assert "image_tile[4][23][4]" in source(
        every_other("constant"), S.tile(y=4, x=8, c=4).stage("image", "shared", **stage)
    )
    far = source(every_other("constant", (9, 1)), S.tile(y=4, x=8, c=4).stage("image", "shared", **stage))
    assert "image_tile[4][9][4]" in far and "bulk_copy(" not in far


def test_the_report_counts_a_strided_bulk_copy_as_the_simulator_does():
    schedule = S.tile(y=4, x=8, c=4).stage("image", "shared", at="kx", copy="bulk")
    kernel = sc.compile(every_other("constant"), schedule, device="simulator")
    assert kernel.report(H=29, W=77).loaded == kernel.simulate(image=whole((29, 77, 4))).loaded


@pytest.mark.parametrize("channels", [4, 24, 6])
def test_a_repack_that_turns_rows_into_columns_stores_vectors(device, channels):
    func, schedule = layer(channels), S.stage("image", "global", order=(1, 2, 0))
    assert ("float4*)&image_packed[" in source(func, schedule)) == (channels % 4 == 0)
    inputs = {"image": whole((channels, 9, 23)), "weights": whole((4, channels, 3, 3), seed=1)}
    testing.check(func, schedule, inputs, device=device)


@pytest.mark.parametrize(("reduce", "neutral"), [(sc.sum, 0.0), (sc.max, -np.inf), (sc.sum, 1.0)])
def test_a_masked_term_leaves_its_total_alone(device, reduce, neutral):
    values, mask = sc.Input("values", (40,), "float32"), sc.Input("mask", (3,), "bool")
    (i, k), func = sc.axes(i=38, k=3), sc.Func("masked")
    func[i] = reduce(sc.select(mask[k], values[i + k] * 2, neutral), k)
    total = "masked_sum" if reduce is sc.sum else "masked_max"
    assert (f": {total};" in source(func, S)) == (neutral != 1)
    elements = whole((40,))
    elements[7] = np.nan
    testing.check(func, S, {"values": elements, "mask": np.array([True, False, True])}, device=device)

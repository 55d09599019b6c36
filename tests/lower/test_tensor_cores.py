"""`mma` and `tensorize`: each entry of the table, every kind of layer, and the loops that are refused."""

import numpy as np
import pytest
from filters import S, source, whole
from products import ARCHS, FEW_CHANNELS, GATHERED, MANY_CHANNELS, check, layer, matmul, patches, skip_unless_runs

import schedconv as sc
from schedconv import library

KINDS = [("float16",) * 2, ("bfloat16",) * 2, ("tf32",) * 2, ("int8",) * 2, ("uint8", "int8"), ("int8", "uint8")]
BYTES = {"float16": 2, "bfloat16": 2, "tf32": 4, "int8": 1, "uint8": 1}
STAGED = {"left": {}, "right": {}}
# The rows of the instruction, the operands that are staged, and what the kernel then calls.
WAYS = {
    "descriptors": (64, STAGED, "wgmma(product_sum, descriptor"),
    "registers": (64, {"right": {}}, "wgmma(product_sum, left_fragments"),
    "ldmatrix": (16, STAGED, "load_last("),
    "elements": (16, {}, " mma(product_sum, left_fragments"),
}


def staged(schedule, tensors, **options):
    for name, own in tensors.items():
        schedule = schedule.stage(name, "shared", **own, **options)
    return schedule


def body(func, schedule, arch="sm_90"):
    return source(func, schedule, arch).rsplit("__global__", 1)[1]


@pytest.mark.matrix
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_each_entry_of_the_table(device, kinds, way):
    rows, tensors, call = WAYS[way]
    func = matmul(rows, 24, 64 // BYTES[kinds[0]], kinds)
    schedule = staged(S.tile(i=rows, j=24).tensorize("i", "j", "k", rows=rows), tensors, copy="bulk")
    assert call in body(func, schedule)
    check(func, schedule, device, "sm_90" if rows == 64 else "sm_80")


@pytest.mark.matrix
@pytest.mark.parametrize("copy", ["bulk", "async", "plain"])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_each_swizzle_from_each_engine(device, swizzle, copy):
    func = matmul(70, 40, swizzle // 2)
    schedule = staged(S.tile(i=64, j=40).tensorize("i", "j", "k"), STAGED, copy=copy)
    text = body(func, schedule)
    assert text.count(f"descriptor<{swizzle}, {8 * swizzle}>") == 2 and ("proxy_fence()" in text) == (copy != "bulk")
    check(func, schedule, device, "sm_90")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_every_width_of_wgmma(kind):
    for columns in range(8, 257, 8 if kind == "int8" else 24):
        schedule = staged(S.tile(i=64, j=columns).tensorize("i", "j", "k"), STAGED)
        check(matmul(64, columns, 32, (kind, kind)), schedule, "cuda", "sm_90")


@pytest.mark.parametrize("arch", ARCHS)
def test_tf32_drops_the_same_bits_as_the_reference(device, arch):
    func, random = matmul(64, 8, 8, ("tf32", "tf32")), np.random.default_rng(0)
    inputs = {"left": random.uniform(1, 2, (64, 8)).astype("float32"), "right": np.eye(8, dtype="float32")}
    assert (sc.reference(func, **inputs) != inputs["left"]).mean() > 0.9
    check(func, staged(S.tile(i=64, j=8).tensorize("i", "j", "k"), STAGED, copy="bulk"), device, arch, inputs)


@pytest.mark.parametrize("arch", ARCHS)
def test_int8_sums_are_exact_and_requantise_with_saturation(device, arch):
    random = np.random.default_rng(0)
    inputs = {"image": random.integers(-128, 128, (1, 8, 8, 32), "int8"), "bias": whole(16) / 2}
    inputs["weights"] = random.integers(-128, 128, (16, 3, 3, 32), "int8")
    func = layer(32, 16, shape=(1, 8, 8), dtype="int8", then=lambda total: sc.cast(total / 512, "int8", saturate=True))
    assert {-128, 0, 127} <= set(sc.reference(func, **inputs).flat)
    check(func, patches(), device, arch, inputs)
    check(layer(32, 16, shape=(1, 8, 8), dtype="int8", then=None), patches(), device, arch, inputs)


def windowed(lengths, taps):
    """A layer over 1 or 3 dimensions."""
    image, weights = sc.Input("image", (*lengths, 16), "float16"), sc.Input("weights", (8, *taps, 16), "float16")
    *points, f = sc.axes(**dict(zip("zyx"[-len(taps) :], lengths)), f=8)
    *steps, c = sc.axes(**{f"k{d}": length for d, length in enumerate(taps)}, c=16)
    element = sc.border(image, "constant")[(*(p + k - 1 for p, k in zip(points, steps)), c)]
    func = sc.Func("conv")
    func[(*points, f)] = sc.sum(element * weights[(f, *steps, c)], (*steps, c))
    return func


def transposed():
    image, weights = sc.Input("image", (7, 9, 16), "float16"), sc.Input("weights", (16, 3, 3, 8), "float16")
    return library.conv_transpose(image, weights, layout="HWC")


def fused():
    image = sc.Input("image", (1, 9, 12, 16), "float16")
    first, second = sc.Input("first", (16, 3, 3, 16), "float16"), sc.Input("second", (8, 3, 3, 16), "float16")
    hidden = library.conv_layer(
        image, first, padding=1, layout="NHWC", then=lambda total: sc.cast(total > 0, "float16"), name="hidden"
    )
    schedule = (
        S.tile(y=8, x=8, f=8).tensorize(("y", "x"), "f", "c").stage(second, "shared")
        .on(hidden).compute_at("shared").tensorize(("y", "x"), "f", "c").stage(first, "shared").stage(image, "shared")
    )  # fmt: skip
    return library.conv_layer(hidden, second, padding=1, layout="NHWC"), schedule


SIZES = sc.sizes("M N K")
SLICED = S.tile(i=64, j=16).slice(k=32).tensorize("i", "j", "k")
LAYERS = {
    "matrix product": (matmul(*SIZES), staged(SLICED, STAGED, copy="bulk").pipeline("k_slice", 3)),
    "right matrix by rows": (matmul(70, 20, 80, turned=True), staged(SLICED, STAGED)),
    "threads over k": (matmul(20, 8, 64), S.tile(i=16, j=8).tensorize("i", "j", "k", rows=16).threads("k_step")),
    "1x1": (layer(32, 16, 1), patches()),
    "5x5": (layer(16, 8, 5), patches(8)),
    "strided": (layer(16, 16, stride=2), patches()),
    "dilated": (layer(16, 16, dilation=2), patches()),
    "grouped": (layer(32, 32, groups=2), patches()),
    "groups of 4": (layer(8, 8, 1, groups=2), patches(4)),
    "transposed": (transposed(), S.tile(y=8, x=8, f=8).tensorize(("y", "x"), "f", "c", rows=16)),
    "one term": (matmul(64, 8, 1), SLICED.stage("right", "global").stage("right", "shared")),
    "teams of other filters": (
        layer(3, 24, 1),
        S.tile(y=8, x=8, f=8)
        .persist(teams=2)
        .tensorize(("y", "x"), "f", ("kx", "c"))
        .stage("weights", "shared", at="ky"),
    ),
    "1D": (windowed((100,), (5,)), staged(S.tile(x=64, f=8).tensorize("x", "f", "c"), {"image": {}, "weights": {}})),
    "3D": (windowed((3, 8, 9), (2, 2, 3)), patches(8)),
    "1 channel": (layer(1, 1), patches(1)),
    "3 channels": (layer(3, 3), patches(3, ("ky", "kx", "c"))),
    "17 channels": (layer(17, 17), patches(17)),
    "two layers fused": fused(),
    "few channels": (layer(32, 32, shape=(1, 9, 20)), FEW_CHANNELS),
    "many channels": (layer(96, 64, shape=(1, 4, 13)), MANY_CHANNELS),
    "gathered": (layer(3, 16, 5, shape=(1, 14, 24), stride=2), GATHERED),
}


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", LAYERS)
def test_one_directive_serves_every_layer(device, name, arch):
    func, schedule = LAYERS[name]
    assert "mma(" in body(func, schedule, arch)
    if name == "matrix product":
        check(func, schedule, device, arch, {"left": whole((70, 136), "f2"), "right": whole((20, 136), "f2")})
        check(func, schedule, device, arch, {"left": whole((5, 37), "f2"), "right": whole((17, 37), "f2")})
    else:
        check(func, schedule, device, arch)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", ["3 channels", "17 channels", "groups of 4", "many channels", "gathered"])
def test_a_nan_reaches_only_the_outputs_that_read_it(device, name, arch):
    func, schedule = LAYERS[name]
    kernel = sc.compile(func, schedule, device="simulator", arch=arch)
    inputs = {b.name: whole(b.fixed_shape, b.dtype) for b in kernel._variants.pipeline.inputs}
    inputs["image"][0, 2, 5, -1], inputs["image"][0, 0, -1, 0], inputs["weights"][1, 0, 0, 0] = np.nan, np.inf, np.nan
    assert 0 < np.isnan(sc.reference(func, **inputs)).mean() < 0.5
    check(func, schedule, device, arch, inputs)


def test_a_halo_tile_is_read_in_place_and_stored_in_vectors():
    for schedule in (FEW_CHANNELS, patches(64)):
        text = body(layer(64, 64, shape=(1, 24, 24)), schedule)
        assert "descriptor<128, 1280>(image_tile, image_tile[ky][kx][c" in text
        assert "*(Vector<half, 8>*)&conv[" in text and "fragments" not in text and "proxy_fence" not in text


def test_totals_are_transposed_where_that_makes_four_neighbours():
    text = body(*LAYERS["many channels"])
    assert "transpose_blocks(conv_sum)" in text and "*(Vector<half, 4>*)&conv[" in text


def test_a_pitch_makes_rows_one_run_even_of_a_narrower_image():
    schedule = (
        S.tile(y=4, x=14, f=64).tensorize("f", ("y", "x"), "c", pitch=16)
        .stage("weights", "global").stage("weights", "shared").stage("image", "shared", copy="bulk")
    )  # fmt: skip
    func = layer(16, 64, shape=(1, 6, 11))
    assert "descriptor<32, 256>(image_tile" in body(func, schedule) and "[6][16][16]" in body(func, schedule)
    check(func, schedule, "simulator", "sm_90")


@pytest.mark.parametrize("arch", ARCHS)
def test_bind_packs_the_weights_once(device, arch):
    skip_unless_runs(device, arch)
    func, image = layer(16, 16), whole((1, 13, 13, 16), "float16")
    steady = {"weights": whole((16, 3, 3, 16), "float16"), "bias": whole(16)}
    kernel = sc.compile(func, patches(), device=device, arch=arch)
    bound = kernel.bind(**steady)
    np.testing.assert_array_equal(bound(image=image), sc.reference(func, image=image, **steady))
    assert kernel.simulate(image=image, **steady).stored["global"] == 13 * 13 * 16 * 2 + steady["weights"].nbytes
    assert bound.simulate(image=image).stored["global"] == 13 * 13 * 16 * 2


def test_unaligned_arrays_give_the_same(device):
    image = whole(13 * 13 * 16 + 1, "float16")[1:].reshape(1, 13, 13, 16)
    inputs = {"image": image, "weights": whole((16, 3, 3, 16), "float16"), "bias": whole(16)}
    check(layer(16, 16), patches(), device, "sm_90", inputs)


@pytest.mark.parametrize("depth", [3, 4])
@pytest.mark.parametrize("at", ["k_step", "k_slice"])
def test_a_stage_round_a_lagging_ring_is_refilled_only_after_the_last_wgmma(device, at, depth):
    schedule = (
        S.tile(i=64, j=16).persist(teams=2).slice(k=32).tensorize("i", "j", "k")
        .stage("left", "shared", at=at, per="team", copy="async")
        .stage("right", "shared", at="j_part", per="team", gather=("j", "k"), copy="bulk").pipeline("j_part", depth)
    )  # fmt: skip
    check(matmul(M=192, N=16), schedule, device, "sm_90")


def reduced(reduce, term):
    i, j, k = sc.axes(i=16, j=8, k=16)
    left, right = sc.Input("left", (16, 16), "float16"), sc.Input("right", (8, 16), "float16")
    func = sc.Func("product")
    func[i, j] = reduce(term(left[i, k], right[j, k]), k)
    return func


PLAIN = S.mma("i", "j", "k")
REFUSED = [
    (matmul(16, 8, 16, ("float32",) * 2), PLAIN, r'multiplies float32 by float32.*sc.cast\(v, "tf32"\)'),
    (matmul(16, 8, 16, ("float16", "bfloat16")), PLAIN, "multiplies float16 by bfloat16"),
    (matmul(16, 8, 16, ("float16", "int8")), PLAIN, "multiplies float16 by int8"),
    (reduced(sc.max, lambda a, b: a * b), PLAIN, "one sum, and the reductions of product are: maximum"),
    (reduced(sc.sum, lambda a, b: a - b), PLAIN, r"sum products, a \* b, and product sums subtract"),
    (matmul(65, 8, 16), PLAIN, r"i runs to 65, and an instruction's m is at most 64; put split\('i', 64"),
    (matmul(16, 300, 16), PLAIN, "j runs to 300, and an instruction's n is at most 256"),
    (matmul(16, 8, 17), PLAIN, "k is at most 16 for float16"),
    (matmul(*SIZES), PLAIN, "i runs to M, and"),
    (matmul(16, 8, 16), S.mma("i", "k", "j"), "two output loops and then a reduction loop, and k is a reduction"),
    (matmul(16, 8, 16), PLAIN.unroll("k"), "k is part of the tensor-core instruction"),
    (matmul(16, 8, 16), PLAIN.mma("i", "j", "k"), "already has mma"),
    (matmul(16, 8, 16), PLAIN.stage("left", "registers"), 'loads its own registers; keep it in "shared"'),
    (matmul(64, 8, 16), PLAIN, 'cannot read right: it is not one read of a shared stage; stage it in "shared"'),
    (matmul(64, 8, 16), PLAIN.stage("right", "shared", pad=8), "the rows of j lie 48 bytes apart"),
    (
        matmul(320, 256, 16),
        S.tile(i=320, j=256).tensorize("i", "j", "k").threads("i_part").stage("right", "shared"),
        "wgmma 64x256x16 needs 158 registers a thread, and each of 640 threads has 96",
    ),
    (matmul(*SIZES), S.tensorize("i", "j", "k"), r"put tile\(i=64\) first"),
    (matmul(), S.tile(i=16, j=8).mma("i", "j", "k"), "tensorize takes the loops of a tile"),
    (matmul(), S.tile(i=64, j=32).per_thread(i=2, j=2).tensorize("i", "j", "k"), "use no per_thread"),
    (
        layer(48, 64),
        S.tile(y=4, x=8, f=64).slice(c=24).tensorize("f", ("y", "x"), "c").stage("image", "shared"),
        "dead steps of c are not zero there; take them in multiples of 16",
    ),
    (
        layer(64, 256, shape=(1, 24, 24)),
        S.tile(y=8, x=8, f=32).persist(teams=2).tensorize(("y", "x"), "f", "c", rows=16).stage("weights", "shared"),
        'unless it has per="team"',
    ),
    (layer(16, 16, groups=16), patches(), r"image\[.*\] changes with both y_x and f.*in one group"),
    (layer(16, 16), S.tile(y=8, x=8).tensorize("y", "x", "c"), "changes with both y and x"),
    (layer(16, 16), S.tile(x=8, f=16).tensorize("x", "f", "c", pitch=9), "pitch= is for a pair"),
    (
        layer(16, 64),
        S.tile(y=4, x=13, f=64).tensorize("f", ("y", "x"), "c", pitch=14).stage("image", "shared"),
        "the 1x6x15x16 elements of image: .* not evenly spaced groups of 8 neighbours.*the box's width as the pitch",
    ),
]


@pytest.mark.parametrize(("func", "schedule", "message"), REFUSED, ids=[case[2][:40] for case in REFUSED])
def test_loops_that_make_no_instruction_are_refused_with_the_reason(func, schedule, message):
    with pytest.raises(sc.ScheduleError, match=rf"\.py:\d+: .*{message}"):
        source(func, schedule)


def test_other_refusals():
    with pytest.raises(sc.ScheduleError, match="need sm_80 or later, not sm_75"):
        source(matmul(16, 8, 16), PLAIN, "sm_75")
    for options, message in (({"rows": 32}, "rows= must be 16"), ({"columns": 20}, "a multiple of 8")):
        with pytest.raises(sc.ScheduleError, match=message):
            S.tensorize("i", "j", "k", **options)
    with pytest.raises(sc.ScheduleError, match="expected an axis"):
        S.tensorize((), "j", "k")


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("order", [("ky", "kx", "c_slice", "c"), ("c_slice", "ky", "kx", "c")])
def test_a_phase_skips_the_taps_that_it_lacks(device, order, persists, arch):
    image, weights = sc.Input("image", (1, 8, 8, 32), "float16"), sc.Input("weights", (32, 3, 3, 16), "float16")
    options = {"stride": 2, "padding": 1, "output_padding": 1, "layout": "NHWC", "plain": True}
    func, at = library.conv_transpose(image, weights, name="up", **options), order[-2]
    schedule = S.split("y", 2, inner="y_phase").split("x", 2, inner="x_phase").tile(y=8, x=8, f=16)
    schedule = (schedule.persist() if persists else schedule).slice(c=16).reorder(*order)
    schedule = schedule.tensorize(("y", "x"), "f", "c").stage("weights", "global", order=(1, 2, 3, 0))
    schedule = staged(schedule, {"image": {}, "weights": {}}, at=at, copy="bulk").pipeline(at, 3)
    inputs = {"image": whole((1, 8, 8, 32), "float16"), "weights": whole((32, 3, 3, 16), "float16")}
    check(func, schedule, device, arch, inputs)
    if at == "c_slice":  # of 16 steps, 9 fetch a box of the image
        filled = sc.compile(func, schedule, device="simulator", arch=arch).simulate(**inputs).stored["shared"]
        assert filled == 9 * (64 + 16) * 32 * 2
    inputs["image"][0, 3, 4, 5], inputs["weights"][7, 0, 2, 1] = np.inf, np.nan
    check(func, schedule, device, arch, inputs)


def test_no_mbarrier_lies_where_dead_rows_read():
    schedule = S.tile(y=3, x=3, f=16).slice(c=32).tensorize(("y", "x"), "f", "c", pitch=3, rows=16)
    schedule = schedule.stage("image", "shared", at="kx", copy="bulk").pipeline("kx", 2)
    (launch,) = sc.compile(layer(32, 16), schedule, device="simulator", arch="sm_90")._variants.usual.launches
    tile, mbarrier = launch.shared
    pitch = tile.buffer.nbytes // 9  # of the 16 rows that are read, each of 32 halves, 9 exist
    assert mbarrier.offset >= tile.offset + tile.stride + 15 * pitch + 32 * 2

"""Automatic schedules of contractions in any layout, of norms, and of fused layers."""

import pytest
from products import ARCHS, filter_gradient, gram, laid_out, layer, skip_unless_runs

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.ir.hardware import find_arch
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.search.auto import Designer, gpu
from schedconv.search.auto.choices import Goal

pytestmark = pytest.mark.of_cuda


def designer(func, arch="sm_90"):
    return Designer(pipeline_of(func), Goal(find_arch(arch), find_card("H100" if arch == "sm_90" else "A100")))


def source(func, arch="sm_90"):
    """That of the first design, which lowering must accept."""
    return sc.compile(func, designer(func, arch).design().schedule, device="simulator", arch=arch).source


def check(func, schedule, device, arch):
    skip_unless_runs(device, arch)
    testing.check(func, schedule, device=device, arch=arch)


def bank(frames, filters, taps, hop, dtype):
    s, c = sc.Input("s", ((frames - 1) * hop + taps,), dtype), sc.Input("c", (filters, taps), dtype)
    (t, f, k), func = sc.axes(t=frames, f=filters, k=taps), sc.Func("bank")
    func[t, f] = sc.sum(s[t * hop + k] * c[f, k], k)
    return func


def planar_gradient(taps, dtype="float16"):
    F, C = (24, 16) if taps > 1 else (136, 136)
    g, image = sc.Input("g", (3, F, 10, 12), dtype), sc.Input("image", (3, C, 10, 12), dtype)
    (f, c, ky, kx, n, y, x), func = sc.axes(f=F, c=C, ky=taps, kx=taps, n=3, y=10, x=12), sc.Func("gradient")
    element = sc.border(image, "constant")[n, c, y + ky - taps // 2, x + kx - taps // 2]
    func[f, c, ky, kx] = sc.sum(g[n, f, y, x] * element, (n, y, x))
    return func


def in_tf32():
    i, j, k = sc.axes(i=136, j=136, k=100)
    left, right = sc.Input("left", (100, 136), "float32"), sc.Input("right", (100, 136), "float32")
    func = sc.Func("product")
    func[i, j] = sc.sum(sc.cast(left[k, i], "tf32") * sc.cast(right[k, j], "tf32"), k)
    return func


CONTRACTIONS = {
    **{layout: lambda layout=layout: laid_out(200, 136, 600, layout) for layout in ("NN", "NT", "TN", "TT")},
    "odd rows": lambda: laid_out(131, 141, 333, "TT"),
    "TF32": in_tf32,
    "int8": lambda: laid_out(200, 136, 600, "NT", "int8"),
    "Gram": lambda: gram(700, 136),
    "gradient": lambda: filter_gradient((3, 16, 16), 64, 72),
    "gradient, odd map": lambda: filter_gradient((5, 7, 7), 40, 24),
    "gradient, 1x1": lambda: filter_gradient((5, 7, 7), 136, 136, taps=1),
    "gradient, strided": lambda: filter_gradient((2, 9, 12), 32, 16, stride=2),
    "gradient, 3 channels": lambda: filter_gradient((2, 12, 16), 3, 16, taps=7, stride=2),
    "gradient, int8": lambda: filter_gradient((2, 8, 16), 32, 16, dtype="int8"),
    "gradient, planar": lambda: planar_gradient(3),
    "gradient, planar 1x1": lambda: planar_gradient(1),
    "bank": lambda: bank(150, 130, 200, 32, "float16"),
    "groups": lambda: layer(64, 64, shape=(1, 12, 12), groups=4, stride=2),
    "small map": lambda: layer(128, 40, shape=(3, 7, 7)),
    "small map, 1x1": lambda: layer(200, 264, taps=1, shape=(3, 7, 7)),
}


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_each_contraction_gets_tensor_cores_and_is_right(device, name, arch):
    func = CONTRACTIONS[name]()
    assert "mma(" in source(func, arch)
    offered = designer(func, arch).design().choices
    (cut,) = [key for key in offered if key.endswith((".tile", ".cut"))] or [None]
    for n in offered[cut].options[:: 4 if device == "cuda" else 9] if cut else [0]:
        check(func, designer(func, arch).design({cut: n}).schedule, device, arch)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "make",
    [
        lambda: filter_gradient((3, 9, 12), 20, 24, dtype="float32"),
        lambda: planar_gradient(3, "float32"),
        lambda: gram(900, 136, "float32"),
        lambda: laid_out(150, 130, 900, "NT", "float32"),
        lambda: bank(150, 130, 200, 32, "float32"),
        lambda: bank(600, 40, 130, 1, "float32"),
    ],
)
def test_float32_contractions_are_staged_and_right(device, make):
    func = make()
    assert "to shared memory" in source(func)
    check(func, designer(func).design().schedule, device, "sm_90")


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_a_plain_product_is_one_kernel_in_any_layout(layout):
    assert source(laid_out(4096, 4096, 1024, layout)).count("__global__") == 1


@pytest.mark.parametrize(
    "func", [laid_out(256, 256, 65536, "NN"), filter_gradient((32, 56, 56), 64, 64), gram(65536, 256, "float32")]
)
def test_few_outputs_still_fill_the_chip(func):
    kernel = sc.compile(func, device="simulator", arch="sm_90")
    x, y, z = kernel._variants.usual.launches[0].grid_at({}, 132)
    assert x * y * z >= 100


def norm(shape, over, two_passes=False):
    a, here = sc.Input("a", tuple(shape.values()), "float16"), sc.axes(**shape)
    terms = dict(zip(over, sc.axes(**{f"r{axis}": shape[axis] for axis in over})))
    rest, along = tuple(axis for axis in here if axis.name not in over), tuple(terms.get(a.name, a) for a in here)
    top, spread, result = sc.Func("top"), sc.Func("spread"), sc.Func("norm")
    top[rest] = sc.max(a[along], tuple(terms.values()))
    spread[rest] = sc.sum(a[along] - top[rest] if two_passes else a[along] * a[along], tuple(terms.values()))
    result[here] = sc.cast(a[here], "float32") * top[rest] + spread[rest]
    return result


@pytest.mark.parametrize(
    ("shape", "over", "two_passes", "kernels"),
    [
        ({"n": 3, "c": 776}, "c", True, 1),
        ({"n": 2, "c": 2, "y": 30, "x": 24}, "yx", True, 1),
        ({"n": 2, "y": 9, "x": 11, "c": 24}, "yx", False, 2),
        ({"n": 2, "y": 9, "x": 11, "c": 24}, "yx", True, 3),
        ({"n": 2, "y": 40, "g": 3, "c": 8}, "yc", False, 2),
    ],
)
def test_norms_read_their_input_as_seldom_as_they_can(device, shape, over, two_passes, kernels):
    func = norm(shape, over, two_passes)
    assert source(func).count("__global__") == kernels
    check(func, designer(func).design().schedule, device, "sm_90")


def block(side, channels, middle, filters, groups, batch=1):
    shapes = {"image": (batch, side, side, channels), "first": (middle, 3, 3, channels // groups)}
    image, first = (sc.Input(name, shape, "float16") for name, shape in shapes.items())
    options = {"padding": 1, "groups": groups, "layout": "NHWC", "name": "hidden"}
    hidden = library.conv_layer(image, first, then=lambda total: sc.cast(total > 0, "float16"), **options)
    return library.conv_layer(hidden, sc.Input("mix", (filters, 1, 1, middle), "float16"), layout="NHWC")


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("sizes", [(64, 64, 128, 64), (144, 144, 24, 144), (40, 40, 16, 40), (64, 16, 64, 1)], ids=str)
def test_a_func_is_computed_into_a_layers_operand(device, sizes, arch):
    schedule = designer(func := block(11, *sizes), arch).design({"hidden.feeds": True}).schedule
    assert 'on("hidden").compute_at("shared"' in str(schedule)
    check(func, schedule, device, arch)


def test_it_is_fused_only_where_there_are_tiles_enough():
    many, few = (designer(block(56, 256, 256, 256, 256, batch)).design().choices["hidden.feeds"] for batch in (32, 1))
    assert many.value and not few.value


def test_a_step_that_may_be_dead_closes_its_own_group_of_instructions(device):
    func = laid_out(64, 64, 7 * 64, "NN")
    schedule = sc.Schedule().tile(i=64, j=64).slice(k=64).split("k_slice", 4, outer="part").blocks("part")
    schedule = (
        schedule.tensorize("i", "j", "k").stage("left", "shared", copy="bulk").stage("right", "shared", copy="bulk")
    )
    text = " ".join(
        sc.compile(func, schedule := schedule.pipeline("k_slice", 3), device="simulator", arch="sm_90").source.split()
    )
    assert "wgmma_commit(); wgmma_wait<1>(); } else { wgmma_wait<0>(); }" in text
    check(func, schedule, device, "sm_90")


@pytest.mark.parametrize(("taps", "way"), [(1, "fetched"), (3, "held")])
def test_rows_of_results_that_share_sectors_go_through_shared_memory(device, taps, way):
    func = layer(24, 72, taps, shape=(2, 13, 13))
    schedule = designer(func).design({"conv.filters": way}).schedule
    assert 'stage("conv", "shared"' in str(schedule)
    check(func, schedule, device, "sm_90")


def layer_of_a_slice(batch, first):
    """A 3x3 layer on 104 of 416 channels, which is no whole number of an instruction's steps."""
    image, weights = sc.Input("image", (batch, 14, 14, 416), "float16"), sc.Input("w", (104, 3, 3, 104), "float16")
    n, y, x, f, ky, kx, c = sc.axes(n=batch, y=14, x=14, f=104, ky=3, kx=3, c=104)
    padded, conv = sc.border(image, (None, "constant", "constant", None)), sc.Func("conv")
    element = padded[n, y + ky - 1, x + kx - 1, first + c]
    conv[n, y, x, f] = sc.cast(sc.sum(element * weights[f, ky, kx, c], (ky, kx, c)), "float16")
    return conv


@pytest.mark.parametrize("first", [0, 104, 312])
def test_a_slice_of_channels_is_an_instructions_columns_only_if_it_ends_the_array(device, first):
    own = designer(layer_of_a_slice(64, first))
    schedules = [own.design({"conv.tile": n}).schedule for n in own.design().choices["conv.tile"].options]
    as_columns = [each for each in schedules if '.tensorize("f"' in str(each)]
    assert bool(as_columns) == (first == 312)
    check(layer_of_a_slice(1, first), (as_columns or schedules)[0], device, "sm_90")


def test_a_refused_layer_takes_its_pixels_as_the_rows_of_tensor_cores():
    first, second = (designer(layer(256, 256, shape=(32, 14, 14))).design(refusals=n) for n in ({}, {"conv": 1}))
    assert '.tensorize("f"' in str(first.schedule) and ".tensorize((" in str(second.schedule)


@pytest.mark.parametrize("rule", ["tensor_schedule", "summed_schedule"])
def test_a_product_that_tensor_cores_always_refuse_keeps_its_stages(monkeypatch, rule):
    monkeypatch.setattr(gpu, rule, lambda *_: sc.Schedule().blocks("no such loop"))
    func = layer(32, 32, shape=(2, 9, 10)) if rule == "tensor_schedule" else planar_gradient(3)
    schedule = sc.compile(func, device="simulator", arch="sm_90").schedule
    assert '"shared"' in str(schedule) and "tensorize" not in str(schedule)
    check(func, schedule, "simulator", "sm_90")


def test_streamed_filters_of_an_odd_count_go_through_shared_memory_too(device):
    schedule = designer(layer(192, 387, 1, shape=(64, 28, 28))).design().schedule
    assert 'stage("conv", "shared"' in str(schedule) and "c_slice" in str(schedule)
    check(layer(192, 387, 1, shape=(3, 5, 6)), schedule, device, "sm_90")


@pytest.mark.parametrize("order", ["nco", "con"])
def test_a_reductions_threads_lie_along_its_inputs_rows_whichever_axis_is_last(device, order):
    image, mean = sc.Input("image", (4, 200, 64), "float16"), sc.Func("mean")
    n, c, o, k = sc.axes(n=4, c=64, o=1, k=200)
    mean[tuple({"n": n, "c": c, "o": o}[name] for name in order)] = sc.sum(image[n, k, c], k)
    schedule = designer(mean).design().schedule
    assert ".tile(c=" in str(schedule)
    check(mean, schedule, device, "sm_90")


def test_threads_share_the_sums_of_a_group_norm_of_a_small_map(device):
    image, total = sc.Input("image", (16, 49, 512), "float16"), sc.Func("total")
    n, group, pixel, c = sc.axes(n=16, group=32, pixel=49, c=16)
    total[n, group] = sc.sum(image[n, pixel, group * 16 + c], (pixel, c))
    schedule = designer(total).design().schedule
    assert '.threads("c_lane")' in str(schedule)
    check(total, schedule, device, "sm_90")

"""With no schedule, any algorithm compiles to an ordinary one, which is right and has the stages that make it fast."""

import os

import numpy as np
import odd_workloads as odd
import pipeline_workloads
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from layer_schedules import COLUMNS
from layer_workloads import SHAPES, Shape
from products import check
from random_algorithms import algorithms
from random_products import products
from random_workloads import workloads
from workloads import correlation

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import default_card
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.search import auto
from schedconv.search.auto.choices import Goal
from schedconv.search.auto.tensor.streams import Stream
from schedconv.tools import checking
from schedconv.tools.testing.strategies import accepted

pytestmark = pytest.mark.of_cuda
SHARDS = 8
EXAMPLES = {"simulator": 5, "host": 2, "cuda": 40}  # a shard
SCALE = float(os.environ.get("SCHEDCONV_TEST_SCALE", "1"))


def compiled(func, arch="sm_90", **options):
    return sc.compile(func, device="simulator", arch=arch, **options)


def usual_target(arch):
    return Goal(ARCHS[arch], default_card(ARCHS[arch]))


def directives(kernel):
    return [directive.name for directive in kernel.schedule._directives]


@pytest.mark.matrix
@pytest.mark.parametrize("shard", range(SHARDS))
def test_it_gives_the_reference_and_so_does_any_other_choice(device, shard):
    checked = set()

    @seed(f"{device} {shard}")
    @settings(max_examples=round(EXAMPLES[device] * SCALE))
    @given(st.data())
    def run(data):
        func = data.draw(st.one_of(workloads(), algorithms(), workloads(), products()))
        own = sc.compile(func, sc.Schedule(), device=device).arch
        arch = data.draw(st.sampled_from([own, own, "sm_75", "sm_80" if own == "sm_80" else min(own, "sm_86")]))
        inputs, pipeline = data.draw(testing.inputs(func)), pipeline_of(func)
        sizes = {size: inputs["sizes"][size.name] for size in pipeline.sizes}
        assume(checking.simulator_steps(pipeline, sizes) < 4e6 * (10 if device == "cuda" else 1))
        told = data.draw(st.sampled_from([None, inputs["sizes"]]))
        schedule = sc.compile(func, device=device, arch=arch, sizes=told).schedule
        assert sc.Schedule.parse(str(schedule)) == schedule
        if data.draw(st.booleans()):  # as the tuner would
            target = Goal(ARCHS[arch], sc.Card("small", arch, 2, 100, 1), sizes)
            choices = auto.Designer(pipeline, target).design().choices
            names = data.draw(st.lists(st.sampled_from(list(choices)), min_size=1, max_size=2))
            changes = {name: data.draw(st.sampled_from(choices[name].options)) for name in names}
            other = auto.Designer(pipeline, target).design(changes).schedule
            schedule = other if accepted(pipeline, other, target.arch) else schedule
        testing.check(func, schedule, inputs, device=device, arch=arch, tolerance=0)
        checked.add(schedule)

    run()
    assert len(checked) > 1


def test_lowering_seldom_refuses_the_first_design():
    verdicts = []

    @settings(max_examples=60)
    @given(workloads(), st.sampled_from(["sm_90", "sm_86", "sm_75"]))
    def run(func, arch):
        pipeline, target = pipeline_of(func), usual_target(arch)
        verdicts.append(accepted(pipeline, auto.Designer(pipeline, target).design().schedule, target.arch))

    run()
    assert sum(verdicts) >= 0.95 * len(verdicts) > 40


def test_a_refused_design_gives_way_to_a_modest_one():
    """The axis has the name that `tile` would give a loop, so nothing but the empty schedule lowers."""
    x, x_block = sc.axes(x=40, x_block=8)
    func = sc.Func("f")
    func[x_block, x] = x + x_block
    kernel = compiled(func)
    assert kernel.schedule == sc.Schedule()
    assert np.array_equal(kernel(), np.add.outer(range(8), range(40)))


def test_a_few_rows_share_weights_that_no_cache_holds():
    def on_tensor_cores(rows, length):
        values, weights = (
            sc.Input(name, (n, length), "float16") for name, n in (("values", rows), ("weights", length))
        )
        return "tensorize" in directives(compiled(library.fully_connected(values, weights)))

    assert [on_tensor_cores(*shape) for shape in ((1, 4096), (2, 4096), (8, 1024), (9, 1024))] == [0, 1, 0, 1]


@pytest.fixture
def rings_too_deep(monkeypatch):
    """The scheduler takes one more buffer for a ring than shared memory has room for."""
    monkeypatch.setattr(Stream, "depth", lambda stream, layer: stream.room(layer) // stream.buffer_bytes(layer)[0] + 1)


def test_a_refused_kernel_gives_way_alone(rings_too_deep):
    image = sc.Input("image", (8, 28, 28, 256), "float16")
    weights = sc.Input("weights", (256, 3, 3, 256), "float16")
    layer = library.conv_layer(image, weights, layout="NHWC", stride=2, padding=1)
    pipeline, target = pipeline_of(layer), usual_target("sm_90")
    assert not accepted(pipeline, auto.Designer(pipeline, target).design().schedule, target.arch)
    assert "tensorize" in directives(compiled(layer))


def test_many_refused_kernels_give_way_together(monkeypatch, rings_too_deep):
    designs, design = [], auto.Designer.design
    monkeypatch.setattr(auto.Designer, "design", lambda *given: designs.append(design(*given)) or designs[-1])
    image = sc.Input("image", (8, 28, 28, 256), "float16")
    weights = sc.Input("weights", (256, 3, 3, 256), "float16")
    layers = [library.conv_layer(image, weights, layout="NHWC", stride=2, padding=1, name=name) for name in "abcd"]
    assert directives(compiled(layers)).count("tensorize") == 4
    assert len(designs) == 2


def test_a_directive_that_is_refused_before_any_kernel_costs_the_others_no_fusion(monkeypatch):
    monkeypatch.setitem(auto.gpu._RULES, "reduction", lambda *_: sc.Schedule().blocks("no such loop"))
    blur = library.separable(sc.Input("image", (2048, 2048), "float32"), sc.Input("taps", (5,), "float32"))
    (y, x), total = sc.axes(y=2048, x=2048), sc.Func("total")
    total[y] = sc.sum(sc.Input("other", (2048, 2048), "float32")[y, x], x)
    schedule = str(compiled([blur, total]).schedule)
    assert "compute_at" in schedule and schedule.endswith('.on("total").tile(y=256)')


def test_a_kernel_that_is_long_however_plain_costs_the_others_nothing(monkeypatch):
    short = library.elementwise(abs, sc.Input("image", (2048, 2048), "float32"))
    i, long = *sc.axes(i=999), sc.Func("long")
    value = sc.Input("values", (999,), "float32")[i]
    for _ in range(300):
        value = value * value - value
    long[i] = value
    monkeypatch.setattr(auto, "MOST_STATEMENTS", 3 * 290)
    assert compiled([short, long]).schedule == compiled(short).schedule.on("long").tile(i=250)


def test_two_heads_of_one_shape_both_take_tensor_cores():
    image = sc.Input("image", (1, 9, 10, 16), "float16")
    banks = [sc.Input(name, (16, 3, 3, 16), "float16") for name in ("first", "second")]
    heads = [library.conv_layer(image, bank, layout="NHWC", padding=1, name=f"by_{bank.name}") for bank in banks]
    kernel = compiled(heads)
    assert directives(kernel).count("tensorize") == 2
    testing.check(heads, kernel.schedule, device="simulator", arch="sm_90")


def test_a_long_chain_of_filters_is_fused_into_short_kernels(device):
    """A fold reaches the window of a Func two stages back, and its edge elements must not unroll in registers."""
    func = sc.Input("image", sc.sizes("H W"), "int32")
    y, x, k = sc.axes(y=func.shape[0], x=func.shape[1], k=3)
    for n in range(6):
        behind, func = sc.border(func, "nearest"), sc.Func(f"f{n}")
        func[y, x] = sc.sum(behind[y + k - 1, x] if n % 2 else behind[y, x + k - 1], k)
    pipeline, target = pipeline_of(func), usual_target("sm_90")
    assert compiled(func).schedule == auto.Designer(pipeline, target).design().schedule
    assert "compute_at" in directives(compiled(func))
    inputs = {"image": np.arange(40 * 150, dtype="int32").reshape(40, 150) % 23}
    np.testing.assert_array_equal(sc.compile(func, device=device)(**inputs), sc.reference(func, **inputs))


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
@pytest.mark.parametrize(("channels", "window", "stride", "padding"), [(3, 2, 2, 0), (16, 3, 2, 1), (24, 3, 3, 0)])
def test_a_layer_can_share_its_pools_kernel(device, arch, channels, window, stride, padding):
    image = sc.Input("image", (2, 13, 19, channels), "float16")
    layer = library.conv_layer(image, sc.Input("weights", (12, 3, 3, channels), "float16"), padding=1, layout="NHWC")
    pool = library.max_pool(layer, window, stride, padding, layout="NHWC")
    design = auto.Designer(pipeline_of(pool), usual_target(arch)).design({"conv.fused": True})
    assert {"compute_at", "tensorize"} <= {directive.name for directive in design.schedule._directives}
    assert ("compute_at" in directives(compiled(pool, arch))) == (window == stride)
    check(pool, design.schedule, device, arch)


@pytest.mark.parametrize("name", pipeline_workloads.WORKLOADS)
def test_a_pipeline_is_one_kernel_that_stages_its_image(name):
    source = compiled(pipeline_workloads.WORKLOADS[name].func).source
    assert source.count("__global__") == 1 and "image_tile" in source and "image_window" in source


@pytest.mark.parametrize("column", ["float16", "mma.sync", "TF32", "int8"])
def test_a_layer_takes_tensor_cores_at_the_first_try(column):
    kind, arch, schedules = COLUMNS[column]
    shapes = [SHAPES[name] for name in schedules] if column != "float16" else odd.LAYERS.values()
    for shape in list(shapes)[:: 1 if column == "float16" else 3]:
        kernel = compiled(func := shape.func(kind), arch)
        first = auto.Designer(pipeline_of(func), usual_target(arch)).design()
        assert kernel.schedule == first.schedule
        assert ("tensorize" in directives(kernel)) == (shape.groups < shape.channels)


def test_float32_and_an_old_card_take_no_tensor_cores():
    for kind, arch in (("float32", "sm_90"), ("float16", "sm_75")):
        names = directives(compiled(SHAPES["res_3x3_28"].func(kind), arch))
        assert "tensorize" not in names and {"per_thread", "slice", "pipeline"} <= {*names}


def test_the_schedule_does_not_depend_on_names():
    H, W = sc.sizes("rows columns")
    image, weights = sc.Input("picture", (H, W), "float32"), sc.Input("row", (5, 5), "float32")
    y, x, ky, kx = sc.axes(row=H, größe=W, a=5, b=5)
    func = sc.Func("int")
    func[y, x] = sc.sum(weights[ky, kx] * sc.border(image, "reflect")[y + ky - 2, x + kx - 2], (ky, kx))
    ours, usual = (compiled(f).schedule._directives for f in (func, correlation(5)))
    numbers = [
        [(d.name, [n for n in d.keywords.values() if isinstance(n, int)]) for d in each] for each in (ours, usual)
    ]
    assert numbers[0] == numbers[1]


def test_told_sizes_make_enough_blocks_and_leave_the_kernel_general():
    small, large = compiled(correlation(11), sizes={"H": 256, "W": 256}), compiled(correlation(11))
    assert small.report(H=256, W=256).launches[0].blocks > large.report(H=256, W=256).launches[0].blocks
    inputs = {"image": np.arange(21000, dtype="float32").reshape(70, 300) % 7, "weights": np.eye(11, dtype="float32")}
    assert np.array_equal(small(**inputs), sc.reference(correlation(11), **inputs))
    with pytest.raises(sc.ArgumentError, match="unknown size 'D'"):
        compiled(correlation(11), sizes={"D": 3})


@pytest.mark.parametrize("taps", [(200, 200), (1, 20000), (3000, 1), ("K", "L")])
def test_a_filter_too_large_for_shared_or_constant_memory_is_sliced(taps):
    shape = [sc.sizes(n)[0] if isinstance(n, str) else n for n in taps]
    func = library.correlate(sc.Input("image", sc.sizes("H W"), "float32"), sc.Input("weights", shape, "float32"))
    kernel = compiled(func, "sm_75")
    assert "slice" in directives(kernel) and "image_tile" in kernel.source


@pytest.mark.matrix
@pytest.mark.parametrize(("channels", "filters", "wide"), [(24, 264, True), (136, 376, True), (200, 400, False)])
def test_blocks_persist_through_the_many_tiles_of_a_layer_with_no_taps(device, channels, filters, wide):
    func = Shape(4, channels, 21, 13, filters, 1, padding=0).func("float16")
    target = Goal(ARCHS["sm_90"], sc.Card("small", "sm_90", 2, 100, 1))
    design = auto.Designer(pipeline_of(func), target).design()
    assert "persist" in str(design.schedule) and ("conv.wide" in design.choices) == wide
    check(func, design.schedule, device, "sm_90")


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        (Shape(7, 24, 9, 9, 312, 1, padding=0), "tile(n=7, x=9, f=320)"),
        (Shape(7, 72, 17, 18, 264, 1, stride=2, padding=0), "tile(n=7, x=9, f=288)"),
        (Shape(7, 24, 7, 7, 376, 1, padding=1), "tile(n=7, x=9, f=384)"),
        (Shape(7, 24, 14, 9, 312, 1, padding=0), "tile(y=7, x=9, f=320)"),
    ],
)
def test_a_tile_with_no_halo_spans_images_if_that_saves_a_turn(device, shape, tile):
    func = shape.func("float16")
    schedule = (
        auto.Designer(pipeline_of(func), Goal(ARCHS["sm_90"], sc.Card("small", "sm_90", 2, 100, 1))).design().schedule
    )
    assert tile in repr(schedule)
    check(func, schedule, device, "sm_90")


def test_a_wide_halo_in_three_dimensions_is_not_fused_whole():
    volume = sc.Input("image", sc.sizes("D H W"), "float32")
    short, long = (library.separable(volume, sc.Input("weights", (taps,), "float32")) for taps in (3, 17))
    assert [compiled(func).source.count("__global__") for func in (short, long)] == [1, 2]


def test_threads_share_a_long_reduction():
    shapes = (6, 5000), (9000, 5000), (9000, 500), (9000, 20000)
    kernel, long, short, apart = (compiled(library.softmax(sc.Input("values", shape, "float32"))) for shape in shapes)
    assert directives(apart).count("threads") == 2 and "__shfl" in kernel.source
    assert [each.source.count("__global__") for each in (kernel, long, short, apart)] == [1, 1, 1, 3]
    values = np.random.default_rng(0).standard_normal((6, 5000), "float32")
    np.testing.assert_allclose(kernel(values=values).sum(axis=1), 1, rtol=1e-5)


LAYERS = {
    "fetched": Shape(1, 16, 20, 21, 16, 3),
    "held": Shape(1, 48, 9, 20, 40, 5, padding=2),
    "streamed": Shape(2, 136, 7, 7, 128, 3),
    "strided": Shape(1, 136, 13, 14, 128, 3, stride=2),
    "strided, no taps": Shape(1, 64, 13, 14, 320, 1, stride=2, padding=0),
    "runs": Shape(1, 3, 20, 21, 24, 5, stride=2, padding=2),
    "small groups": Shape(1, 16, 9, 10, 16, 3, groups=4),
}


@pytest.mark.matrix
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_each_kind(device, name):
    check(LAYERS[name].func("float16"), None, device, None if device == "cuda" else "sm_90")


@pytest.mark.parametrize(("taps", "channels", "store"), [(1, 32, 8), (1, 136, 2), (3, 32, None)])
def test_a_planar_layer_is_repacked_only_if_it_has_taps(device, taps, channels, store):
    image = sc.Input("image", (2, channels, 5, 72), "float16")
    weights = sc.Input("weights", (48, channels, taps, taps), "float16")
    func = library.conv_layer(image, weights, then=lambda total: sc.cast(total, "float16"))
    kernel = compiled(func)
    assert "tensorize" in directives(kernel) and ("image_packed" in kernel.source) == (taps > 1)
    assert not store or f"(Vector<half, {store}>*)&conv[" in kernel.source
    check(func, None, device, None if device == "cuda" else "sm_90")


def test_a_transpose_reads_and_writes_whole_sectors():
    source = sc.Input("source", (512, 256), "float32")
    y, x = sc.axes(y=256, x=512)
    turned = sc.Func("turned")
    turned[y, x] = source[x, y]
    elements = np.arange(512 * 256, dtype="float32").reshape(512, 256)
    kernel = compiled(turned)
    assert np.array_equal(kernel(source=elements), elements.T)
    assert "float4*)&source[" in kernel.source
    [store] = [access for access in kernel.report().launches[0].accesses if access.action == "store"]
    assert store.transactions == store.fewest


def test_a_long_resampling_filter_is_a_stencil_and_its_weights_a_table():
    rows, length = sc.sizes("R N")
    (y, x, k), weights, resampled = sc.axes(y=rows, x=length * 3 // 2, k=32), sc.Func("weights"), sc.Func("resampled")
    samples = sc.border(sc.Input("samples", (rows, length), "float32"), "constant")
    weights[k, x] = sc.sin(k * 3 + x * 2 % 3)
    resampled[y, x] = sc.sum(weights[k, x] * samples[y, x * 2 // 3 - k], k)
    schedule = str(sc.compile(resampled).schedule)
    assert 'threads("k' not in schedule and '.on("weights").compute_' in schedule

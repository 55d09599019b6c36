"""The cost model's kernels: right for any pipeline, alike for any spelling, and as lowering then finds them."""

import numpy as np
import pytest
import random_pipelines
import spellings

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.analysis.estimate import microseconds
from schedconv.analysis.load import load_of
from schedconv.codegen.variants import Variants
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import told_sizes
from schedconv.search.auto import Designer
from schedconv.search.auto.choices import Goal
from schedconv.search.auto.stencils.sketch import Sketcher

pytestmark = pytest.mark.of_cuda
ARCH, CARD = ARCHS["sm_90"], find_card("H100")
H, W = sc.sizes("H W")


def design(outputs, shapes=None):
    pipeline = pipeline_of(outputs)
    return Designer(pipeline, Goal(ARCH, CARD, told_sizes(pipeline, shapes) if shapes else {})).design()


def kernels(outputs, **options):
    return sc.compile(outputs, device="simulator", arch="sm_90", **options).source.count("__global__")


def chain(length, mode):
    func, (y, x) = sc.Input("image", (H, W), "float32"), sc.axes(y=H, x=W)
    for n in range(length):
        behind, func = sc.border(func, mode), sc.Func(f"step{n}")
        func[y, x] = behind[y - 1, x] + behind[y + 1, x] - behind[y, x - 1] - behind[y, x + 1]
    return func


@pytest.mark.matrix
@pytest.mark.parametrize("seed", range(12))
def test_a_random_pipeline_is_right_at_the_first_design(device, seed):
    outputs, shapes = random_pipelines.draw(seed, small=True)
    inputs = random_pipelines.make_inputs(outputs, shapes)
    results = sc.compile(outputs, design(outputs).schedule, device=device, arch="sm_90" if device != "cuda" else None)
    for got, want in zip(results(**inputs), sc.reference(outputs, **inputs)):
        np.testing.assert_allclose(np.float32(got), np.float32(want), atol=2e-3 * np.abs(want).max())


@pytest.mark.parametrize("name", ["Harris", "non-local means", "polyphase resampling", "bilateral filter", "SSIM"])
def test_a_real_pipeline_is_one_kernel(device, name):
    real = pytest.importorskip("real_pipelines", reason="its twins need PyTorch")
    work = real.PIPELINES[name]
    outputs = work.build(work.small)
    inputs, want = (inputs := real.make_inputs(outputs, work.small)), sc.reference(outputs, **inputs)
    assert kernels(outputs) == 1
    got = sc.compile(outputs, device=device)(**inputs)
    np.testing.assert_allclose(np.float64(got), want, atol=max(work.tolerance, 1e-4) * np.abs(want).max())


@pytest.mark.parametrize("pipeline", spellings.PIPELINES)
def test_spellings_get_one_kernel_of_much_the_same_cost(pipeline):
    designs = [design(spellings.spelled(pipeline, spelling)) for spelling in spellings.SPELLINGS]
    assert [len(each.sketches) for each in designs] == [1] * 4
    times = [each.sketches[0].microseconds for each in designs]
    assert max(times) < 1.2 * min(times)


@pytest.mark.parametrize("spelling", spellings.SPELLINGS)
def test_each_spelling_is_right(device, spelling):
    inputs = {
        "image": np.arange(23 * 75, dtype="float32").reshape(23, 75) % 7,
        "weights": np.arange(9, dtype="float32"),
    }
    testing.check(spellings.spelled("separable, 9 taps", spelling), None, inputs, device=device, tolerance=0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_layer_keeps_its_tensor_cores_beside_another_sum(order):
    a, b = (sc.Input(name, (1024, 256), "float16") for name in "ab")
    m, n, k = sc.axes(m=1024, n=1024, k=256)
    product, total = sc.Func("product"), sc.Func("total")
    product[m, n], total[m, n] = sc.sum(a[m, k] * b[n, k], k), sc.sum(a[m, k], k)
    assert ".tensorize(" in str(design((product, total)[::order]).schedule)


@pytest.mark.parametrize(("shifts", "batch"), [(8, 1), (8, 4), (8, 8), (7, 7)])
def test_a_batch_of_shifts_lies_between_two_barriers(device, shifts, batch):
    image = sc.Input("image", (H, W), "float32")
    d, y, x, k = sc.axes(d=shifts, y=H, x=W, k=9)
    rows, cost, best = map(sc.Func, ("rows", "cost", "best"))
    edged = sc.border(image, "nearest")
    rows[d, y, x] = sc.sum(abs(edged[y, x + k - 4] - edged[y, x + k - 4 - d]), k)
    cost[d, y, x] = sc.sum(sc.border(rows, "nearest")[d, y + k - 4, x], k)
    best[y, x] = sc.min(cost[d, y, x] - d, d)
    found = Designer(pipeline_of(best), Goal(ARCH, CARD)).design({"best.batch": batch, "best.rows.in registers": False})
    assert [sketch.tiling.batch for sketch in found.sketches] == [batch]
    testing.check(best, found.schedule, {"image": np.random.default_rng(0).random((19, 70), "float32")}, device=device)


def test_threads_that_read_different_rows_do_not_meet_in_one_bank():
    image, (y, x), turned = sc.Input("image", (H, W), "float32"), sc.axes(y=W, x=H), sc.Func("turned")
    turned[y, x] = sum(sc.border(image, "nearest")[x + i, y + j] for i in (-4, 0, 4) for j in (-4, 0, 4))
    (launch,) = Variants(pipeline_of(turned), design(turned).schedule, ARCH).usual.launches
    assert launch.shared[0].buffer.fixed_shape[-1] % 8 == 4


def test_a_small_plane_with_its_halo_is_copied_in_bulk(device):
    image, weights = sc.Input("image", (2, 3, 24, 24), "float16"), sc.Input("weights", (3, 1, 5, 5), "float16")
    layer = library.conv_layer(image, weights, None, layout="NCHW", padding=2, groups=3)
    schedule = sc.Schedule().tile(y=8, x=24).stage(image, "shared", copy="bulk")
    assert "bulk_copy(image_tile" in sc.compile(layer, schedule, device="simulator", arch="sm_90").source
    testing.check(layer, schedule, device=device)


def test_a_thread_asks_global_memory_before_shared_memory():
    image, other = (sc.Input(name, (H, W), "float32") for name in ("image", "other"))
    (y, x), out = sc.axes(y=H, x=W), sc.Func("out")
    out[y, x] = sc.border(image, "nearest")[y, x + 1] + image[y, x] * other[y, x]
    schedule = sc.Schedule().tile(y=8, x=64).per_thread(x=4).stage(image, "shared").stage(image, "registers")
    source = sc.compile(out, schedule.stage(other, "registers"), device="simulator").source
    assert source.index("of other to registers") < source.index("of image to registers")


def test_a_card_with_no_bulk_copies_is_asked_for_none():
    schedule = str(sc.compile(chain(1, "nearest"), device="simulator", arch="sm_80").schedule)
    assert 'copy="async"' in schedule and "bulk" not in schedule


def test_a_named_activation_joins_its_layers_kernel():
    image, weights = sc.Input("image", (2, 9, 10, 16), "float16"), sc.Input("weights", (16, 3, 3, 16), "float16")
    active = library.elementwise(library.relu, library.conv_layer(image, weights, layout="NHWC", padding=1))
    schedule = design(active).schedule
    assert {"compute_with", "tensorize"} <= {directive.name for directive in schedule._directives}
    testing.check(active, schedule, device="simulator", arch="sm_90")
    report = sc.compile(active, schedule, device="simulator", arch="sm_90").report(card="H100")
    assert report.bound == "memory"  # which it would not be at the rate of float32


@pytest.mark.parametrize("mode", ["nearest", "wrap", "reflect", "mirror", "constant"])
def test_a_long_chain_takes_a_few_kernels(mode):
    assert 1 < len(design(chain(24, mode)).sketches) <= 8


def test_the_search_grows_in_step_with_the_chain(monkeypatch):
    sketches, sketch = [], Sketcher.sketch
    monkeypatch.setattr(Sketcher, "sketch", lambda *given: sketches.append(1) or sketch(*given))
    counts = [design(chain(length, "nearest")) and len(sketches) for length in (12, 36)]
    assert counts[1] - counts[0] < 4 * counts[0]


def test_what_would_be_computed_many_times_over_is_stored():
    image, (y, x, k) = sc.Input("image", (H, W), "float32"), sc.axes(y=H, x=W, k=3)
    slow = library.correlate(image, sc.Input("weights", (7, 7), "float32"), name="slow")
    sparse, near = sc.Func("sparse"), sc.Func("near")
    sparse[y, x] = sc.sum(sc.border(slow, "nearest")[y + 64 * k, x + 64 * k], k)
    near[y, x] = sc.sum(sc.border(slow, "nearest")[y, x + k], k)
    assert (kernels(sparse), kernels(near)) == (2, 1)


def test_a_sketch_tells_what_lowering_finds():
    ratios = []
    for seed in range(20, 50):  # enough kernels that two or three cannot move the quantiles
        outputs, shapes = random_pipelines.draw(seed)
        chosen, sizes = design(outputs, shapes), told_sizes(pipeline_of(outputs), shapes)
        variants = Variants(pipeline_of(outputs), chosen.schedule, ARCH)
        launches = {launch.output: launch for launch in variants.program(variants.plain_call(sizes)).launches}
        for sketch in chosen.sketches:
            lowered = load_of(launches[sketch.group.root.func], sizes, CARD)
            lowered.registers = sketch.load.registers
            assert lowered.blocks == sketch.load.blocks
            own = sketch.load.threads, sketch.load.shared_bytes + 1, sketch.microseconds
            ratios.append(np.divide((lowered.threads, lowered.shared_bytes + 1, microseconds(lowered, CARD)), own))
    assert len(ratios) > 50
    threads, shared, time = np.quantile(np.exp(np.abs(np.log(ratios))), 0.8, axis=0)
    assert threads < 1.05 and shared < 1.1 and time < 1.35
    # Too low a guess would let the search count on a block that does not fit.
    assert np.quantile(np.array(ratios)[:, 1], 0.9) < 1.01

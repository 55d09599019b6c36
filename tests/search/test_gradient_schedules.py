"""Automatic schedules of what `sc.gradient` derives: layers of every kind, and losses made of stencils."""

from random import Random

import numpy as np
import pytest
from products import ARCHS, layer, skip_unless_runs

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.ir.hardware import find_arch
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.search.auto import Designer
from schedconv.search.auto.choices import Goal
from schedconv.transforms.gradient import gradients_of

pytestmark = pytest.mark.of_cuda


def designer(func, arch="sm_90"):
    return Designer(pipeline_of(func), Goal(find_arch(arch), find_card("H100" if arch == "sm_90" else "A100")))


def gradients(shape, channels, filters, taps=3, groups=1, dtype="float16", layout="NHWC", **options):
    """Of the image and of the weights."""
    (batch, *plane), last = shape, layout.endswith("C")
    shapes = {"image": (batch, channels, *plane), "weights": (filters, channels // groups, *[taps] * len(plane))}
    arrays = [sc.Input(name, (s[0], *s[2:], s[1]) if last else s, dtype) for name, s in shapes.items()]
    options = {"padding": taps // 2, "then": lambda v: sc.cast(v, dtype)} | options
    func = library.conv_layer(*arrays, groups=groups, layout=layout, **options)
    return sc.gradient(func, arrays, sc.Input("adjoint", func.shape, dtype))


# With what the schedule of the filter gradient must use.
LAYERS = {
    "depthwise": (lambda: gradients((3, 9, 12), 40, 40, groups=40), "per_thread"),
    "depthwise, strided 5x5": (lambda: gradients((3, 14, 13), 24, 24, 5, 24, stride=2), "per_thread"),
    "depthwise planes": (lambda: gradients((3, 12, 20), 5, 5, groups=5, layout="NCHW"), "per_thread"),
    "one plane": (lambda: gradients((1, 40, 70), 1, 1, 7, dtype="float32", layout="NCHW"), "per_thread"),
    "groups of 4": (lambda: gradients((2, 9, 12), 32, 32, groups=8), "per_thread"),
    "groups of 24": (lambda: gradients((2, 9, 12), 48, 48, groups=2), "tensorize"),
    "strided 1x1": (lambda: gradients((3, 14, 14), 64, 136, 1, stride=2), "tensorize"),
    "many channels": (lambda: gradients((2, 7, 7), 128, 128, 3, padding=0), "tensorize"),
}


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_gradients_are_staged_and_right(device, name, arch):
    skip_unless_runs(device, arch)
    make, directive = LAYERS[name]
    d_image, d_weights = make()
    testing.check(d_image, designer(d_image, arch).design().schedule, device=device, arch=arch)
    first = designer(d_weights, arch).design()
    for n in first.choices["d_weights.cut"].options[:: {"cuda": 4, "host": 99}.get(device, 13)]:
        schedule = designer(d_weights, arch).design({"d_weights.cut": n}).schedule
        assert directive in str(first.schedule) and "pipeline" in str(schedule)
        testing.check(d_weights, schedule, device=device, arch=arch)


@pytest.mark.gpu
def test_a_long_filter_gradient_loses_no_term_in_its_last_steps():
    """A block's steps all fit in the ring, and the last block has spare ones. Whole numbers make the sums exact."""
    random = np.random.default_rng(0)
    image, adjoint = (random.integers(-1, 2, (32, 55, 55, width)).astype("float16") for width in (128, 16))
    kernel = sc.compile(gradients((32, 55, 55), 128, 16, 1)[1], device="cuda")
    want = np.einsum("nyxf,nyxc->fc", adjoint, image, dtype="float32", optimize=True)
    for _ in range(10):
        np.testing.assert_array_equal(kernel(image=image, adjoint=adjoint)[:, 0, 0], want)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_odd_rows_may_be_padded_first(device, arch, which, layout):
    skip_unless_runs(device, arch)
    func = gradients((2, 6, 7), 27, 75, layout=layout)[which]
    settings = dict.fromkeys((f"{func.name}.padded", f"{func.name}.streamed.padded"), True)
    schedule = designer(func, arch).design(settings | {f"{func.name}.filters": "streamed"}).schedule
    assert '"global", pad=5' in str(schedule)
    testing.check(func, schedule, device=device, arch=arch)


def drawn(seed):
    random = Random(seed)
    rank, groups, each = random.choice((1, 2, 2, 2, 3)), random.choice((1, 1, 2, 3, 8, 20)), (1, 1, 2, 3, 8, 12, 32)
    shape = random.randint(1, 3), *(random.randint(5, (150, 18, 8)[rank - 1]) for _ in range(rank))
    counts = (groups * random.choice(each if groups < 8 else each[:4]) for _ in range(2))
    space, taps = "DHW"[-rank:], random.choice((1, 2, 3, 3, 5) if rank < 3 else (1, 3))
    options = {"stride": random.choice((1, 1, 2, 3)), "dilation": random.choice((1, 1, 1, 2)), "padding": taps - 1}
    kind = random.choice(("float16", "float32", "float64")), random.choice((f"N{space}C", f"NC{space}"))
    return gradients(shape, *counts, taps, groups, *kind, **options)


@pytest.mark.parametrize("seed", range(8))
def test_the_gradients_of_drawn_layers_are_right(device, seed):
    testing.check(drawn(seed), None, device=device)


def test_a_stride_that_skips_pixels_spends_no_sum_on_them():
    d_image, _ = gradients((32, 56, 56), 64, 128, 1, stride=2)
    (summed,) = [each for each in pipeline_of(d_image).definitions.values() if each.reductions]
    assert summed.buffer.fixed_shape == (32, 28, 28, 64) and "tensorize" in str(designer(d_image).design().schedule)


def test_a_data_gradient_reads_large_weights_as_they_lie_and_whole_rows_of_them_in_a_step():
    d_image, _ = gradients((1, 7, 7), 512, 512)
    kernel = sc.compile(d_image, designer(d_image).design().schedule, device="simulator", arch="sm_90")
    assert kernel.source.count("__global__") == 1 and '.reorder("ky", "kx", "f")' in str(kernel.schedule)


def test_an_adjoint_is_rounded_for_tensor_cores_only_if_it_came_in_16_bits():
    conv = layer(64, 64, then=None)
    image = next(each for each in pipeline_of(conv).given if each.name == "image")
    for dtype in ("float16", "float32"):
        result = library.elementwise(lambda v, dtype=dtype: sc.cast(sc.tanh(v), dtype), conv)
        (_, (d_image,)) = gradients_of([result._buffer], [image])
        assert {f.name: f.dtype.name for f in pipeline_of(sc.Func._of(d_image)).definitions}["d_conv"] == dtype


def test_a_loss_made_of_stencils_takes_two_passes_each_way(device):
    a, b = (sc.Input(name, (70, 90), "float32") for name in "ab")
    (y, x, k), ones = sc.axes(y=70, x=90, k=5), sc.constant([1.0] * 5)
    means = []
    for name, value in {"a": lambda u, v: u, "aa": lambda u, v: u * u, "ab": lambda u, v: u * v}.items():
        rows, both = sc.Func(f"rows_{name}"), sc.Func(f"mean_{name}")
        rows[y, x] = sc.sum(value(*(sc.border(each, "constant")[y, x + k - 2] for each in (a, b))) * ones[k], k)
        both[y, x] = sc.sum(sc.border(rows, "constant")[y + k - 2, x] * ones[k], k)
        means.append(both[y, x])
    score, loss = sc.Func("score"), sc.Func("loss")
    score[y, x] = sc.sin(means[0] * means[1] / 1e4) * sc.cos((means[0] + means[2]) / 1e2)
    loss[()] = sc.sum(score[y, x], (y, x))
    for func in (loss, sc.gradient(loss, a)):
        launches = sc.compile(func, device="simulator", arch="sm_90")._variants.usual.launches
        assert sum(len(launch.output.shape) == 2 for launch in launches) <= 2
        testing.check(func, None, device=device)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("side", "channels", "taps", "stride"), [(32, 3, 7, 2), (56, 3, 7, 7), (19, 3, 3, 1), (52, 4, 11, 4), (14, 6, 5, 1)]
)
def test_few_channels_fill_an_instruction_with_a_whole_window(device, arch, side, channels, taps, stride):
    skip_unless_runs(device, arch)
    _, d_weights = gradients((2, side, side), channels, 24, taps, stride=stride)
    first = designer(d_weights, arch).design()
    assert '.tensorize(("ky", "kx", "c"), "f"' in str(first.schedule)
    for n in first.choices["d_weights.cut"].options[:: 4 if device == "cuda" else 99]:
        testing.check(
            d_weights, designer(d_weights, arch).design({"d_weights.cut": n}).schedule, device=device, arch=arch
        )


@pytest.mark.parametrize(("batch", "way"), [(1, "threads"), (4, "tensorize"), (32, "tensorize")])
def test_a_dense_layers_data_gradient_takes_tensor_cores_for_few_rows(batch, way):
    d_image, _ = gradients((batch, 1, 1), 240, 960, 1)
    schedule = str(designer(d_image).design().schedule)
    assert way in schedule and ("tensorize" in schedule) == (way == "tensorize")


def test_an_adjoint_that_the_store_reads_twice_is_fetched_ahead(device):
    image, weights = sc.Input("image", (2, 16, 16, 32), "float16"), sc.Input("weights", (32, 3, 3, 32), "float16")
    conv = library.conv_layer(image, weights, padding=1, layout="NHWC")
    adjoint, gated = sc.Input("adjoint", conv.shape, "float16"), sc.Func("gated")
    at = sc.axes(n=2, y=16, x=16, f=32)
    gated[at] = sc.cast(sc.select(conv[at] > 0, adjoint[at], adjoint[at] / 4), "float16")
    schedule = designer(gated).design().schedule
    assert '.stage("adjoint", "registers")' in str(schedule)
    skip_unless_runs(device, "sm_90")
    testing.check(gated, schedule, device=device, arch="sm_90")

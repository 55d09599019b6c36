"""Automatic schedules for a CPU: they are right at the first design, under any choice, and use its vectors."""

import random

import numpy as np
import pytest
import random_pipelines
from filters import correlation
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from random_workloads import workloads

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import cpu_card
from schedconv.ir.hardware import ISAS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import given_sizes
from schedconv.search.auto import designer_for
from schedconv.search.auto.choices import Goal
from schedconv.tools import checking
from schedconv.tools.testing.strategies import accepted

pytestmark = pytest.mark.cpu
H, W = sc.sizes("H W")


def designer(func, isa="avx2", sizes=None):
    pipeline = pipeline_of(func)
    return designer_for(pipeline, Goal(ISAS[isa], cpu_card(ISAS[isa], 1), given_sizes(pipeline, sizes)))


def layer(channels=32, filters=48, taps=3, side=14, layout="NHWC", groups=1, **options):
    def arranged(first, second, length):
        return (first, length, length, second) if layout == "NHWC" else (first, second, length, length)

    image = sc.Input("image", arranged(2, channels, side), "float32")
    weights = sc.Input("weights", arranged(filters, channels // groups, taps), "float32")
    bias = sc.Input("bias", (filters,), "float32")
    return library.conv_layer(image, weights, bias, padding=taps // 2, layout=layout, groups=groups, **options)


def dense(rows):
    return library.fully_connected(sc.Input("a", (rows, 3000), "float32"), sc.Input("b", (70, 3000), "float32"))


KINDS = {
    "dense filter": correlation(5),
    "separable": library.separable(sc.Input("image", (H, W), "uint8"), sc.Input("taps", (9,), "float32")),
    "colour": library.correlate(sc.Input("image", (H, W, 3), "uint8"), sc.Input("w", (3, 3), "float32"), layout="yxc"),
    "layer": layer(),
    "pointwise layer": layer(taps=1, side=7),
    "first layer": layer(3, 32, 7, 32, stride=2),
    "planar layer": layer(4, 12, side=64, layout="NCHW"),
    "small planar maps": layer(side=7, layout="NCHW"),
    "groups": layer(filters=64, groups=2),
    "depthwise": layer(filters=32, groups=32),
    "one row": dense(1),
    "many rows": dense(50),
}


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_work_gets_one_kernel_of_whole_vectors(kind, isa):
    func = KINDS[kind]
    kernel = sc.compile(func, device="cpu", arch=isa)
    assert kernel.schedule == designer(func, isa).design().schedule
    *repacks, own = kernel.report(sizes={size.name: 1024 for size in kernel._pipeline.sizes}).launches
    assert all(each.name.endswith("_packed") for each in repacks)
    assert own.vectorized > 0.95 and own.gathered < 0.2 and own.lanes == ISAS[isa].simd_bytes // 4
    assert 4 <= own.accumulators < ISAS[isa].registers
    if isa == "avx2":
        testing.check(func, kernel.schedule, device="cpu", arch=isa)


@pytest.mark.parametrize("number", range(8))
def test_a_random_pipeline_is_right_at_the_first_design(number):
    outputs, shapes = random_pipelines.draw(number, small=True)
    inputs, schedule = random_pipelines.make_inputs(outputs, shapes), designer(outputs).design().schedule
    for got, want in zip(sc.compile(outputs, schedule, device="cpu")(**inputs), sc.reference(outputs, **inputs)):
        np.testing.assert_allclose(np.float32(got), np.float32(want), atol=2e-3 * np.abs(want).max())


@pytest.mark.parametrize("shard", range(4))
def test_it_gives_the_reference_and_so_does_any_other_choice(shard):
    @seed(shard)
    @settings(max_examples=8)
    @given(st.data())
    def run(data):
        func, isa = data.draw(workloads()), data.draw(st.sampled_from(list(ISAS)))
        inputs, pipeline = data.draw(testing.inputs(func)), pipeline_of(func)
        assume(checking.simulator_steps(pipeline, given_sizes(pipeline, inputs["sizes"])) < 4e6)
        made = designer(func, isa, data.draw(st.sampled_from([None, inputs["sizes"]])))
        first, chance = made.design(), random.Random(data.draw(st.integers(0, 99)))
        assert sc.Schedule.parse(str(first.schedule)) == first.schedule
        other = made.design(
            {name: chance.choice(c.options) for name, c in first.choices.items() if chance.random() < 0.3}
        )
        for schedule in {first.schedule, other.schedule}:
            if schedule is first.schedule or accepted(pipeline, schedule, ISAS[isa]):
                testing.check(func, schedule, inputs, device="cpu", arch=isa, tolerance=0)

    run()


def test_a_long_sum_is_shared_among_tasks():
    total, (y, x) = sc.Func("total"), sc.axes(y=H, x=W)
    total[()] = sc.sum(sc.Input("image", (H, W), "float32")[y, x], (y, x))
    kernel = sc.compile(total, device="cpu")
    assert kernel.report(H=2048, W=2048).launches[0].tasks >= 32
    assert kernel(image=np.full((1500, 2001), 0.1, "float32")) == pytest.approx(300150, rel=1e-5)

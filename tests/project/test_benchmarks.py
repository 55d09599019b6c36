"""The schedules that the benchmarks time are right, at small sizes, and each is one kernel."""

from dataclasses import replace

import chart
import pytest
from filters import whole
from layer_schedules import COLUMNS
from layer_workloads import SHAPES as LAYERS
from pipeline_workloads import WORKLOADS
from products import check

import schedconv as sc
from schedconv import testing

SHAPES = {1: (3100,), 2: (100, 268), 3: (19, 35, 136)}  # some blocks touch no border


@pytest.mark.matrix
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_pipeline(device, name):
    work = WORKLOADS[name]
    inputs = {"image": whole((70, 140, 3) if work.dtype == "uint8" else SHAPES[len(work.shape)], work.dtype)}
    inputs |= {"weights": whole(work.taps, seed=1)} if work.taps else {}
    assert sc.compile(work.func, work.schedule, device="simulator").source.count("__global__") == 1
    testing.check(work.func, work.schedule, inputs, device=device)


@pytest.mark.parametrize(
    ("column", "name"), [(column, name) for column in COLUMNS if column != "bfloat16" for name in COLUMNS[column][2]]
)
def test_a_layer_compiles_to_one_kernel_after_its_packing(column, name):
    kind, arch, schedules = COLUMNS[column]
    source = sc.compile(LAYERS[name].func(kind), schedules[name], device="simulator", arch=arch).source
    assert source.count("__global__") == 2 and "weights_packed_kernel" in source
    if column != "float32" and not name.startswith("depthwise"):
        assert len(schedules[name]) <= 10 and (" wgmma(" if arch == "sm_90" else " mma(") in source


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("column", "name"),
    [("float32", "hd_3x3"), ("TF32", "hd_3x3"), ("mma.sync", "res_3x3_56"), ("bfloat16", "res_1x1_56")]
    + [("float16", name) for name in ("res_stem", "res_3x3_14", "depthwise_3x3", "depthwise_7x7")],
)
def test_a_layer_of_each_kind(device, column, name):
    kind, arch, schedules = COLUMNS[column]
    shape = replace(LAYERS[name], batch=1, rows=9, columns=20)
    shape = replace(shape, filters=64, columns=9) if name == "res_3x3_14" else shape
    shape = replace(shape, channels=8) if column == "float32" else shape
    check(shape.func(kind), schedules[name], device, arch)


def test_the_chart_has_a_bar_for_each_recorded_workload():
    filters, layers = chart.chart((chart.DOCS / "performance.md").read_text()).axes
    assert len(filters.patches) == 6 + len(WORKLOADS) and len(layers.patches) == len(LAYERS)
    rows = chart.table(
        "## A\n\ntext\n\n| x | a | b |\n|---|---|---|\n| one | 1,000 | 250 (4.0) |\n| mean | | (4) |", "A"
    )
    assert chart.ratios(rows, "a", "b") == {"one": 4}

"""The schedules that the benchmarks time are right, at small sizes, and each is one kernel."""

from dataclasses import replace

import pytest
from filters import whole
from layer_workloads import LAYERS
from pipeline_workloads import WORKLOADS

import schedconv as sc
from schedconv import testing

SHAPES = {1: (3100,), 2: (100, 268), 3: (19, 35, 136)}  # some blocks touch no border


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_pipeline(device, name):
    work = WORKLOADS[name]
    inputs = {"image": whole((70, 140, 3) if work.dtype == "uint8" else SHAPES[len(work.shape)], work.dtype)}
    inputs |= {"weights": whole(work.taps, seed=1)} if work.taps else {}
    assert sc.compile(work.func, work.schedule, device="simulator").source.count("__global__") == 1
    testing.check(work.func, work.schedule, inputs, device=device)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(device, name):
    layer = replace(LAYERS[name], batch=1, rows=9, columns=20)
    testing.check(layer.func(), layer.schedule, device=device)

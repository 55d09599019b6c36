"""The real pipelines compute what their twins in PyTorch do, and the random ones repeat and stay in range."""

import numpy as np
import pytest
import random_pipelines

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of

try:
    import torch
except ImportError:
    NAMES = [pytest.param(None, marks=pytest.mark.skip(reason="PyTorch is not installed"))]
else:
    from real_pipelines import PIPELINES, by_hand, make_inputs

    NAMES = list(PIPELINES)


def several(values):
    return values if isinstance(values, tuple) else (values,)


@pytest.mark.parametrize("name", NAMES)
def test_a_real_pipeline_is_its_twin_in_pytorch(name):
    pipeline = PIPELINES[name]
    assert pipeline.shapes.keys() == pipeline.small.keys()
    outputs = pipeline.build(pipeline.small)
    inputs = make_inputs(outputs, pipeline.small)
    twins = pipeline.in_torch(**{name: torch.from_numpy(array) for name, array in inputs.items()})
    for got, twin in zip(several(sc.reference(outputs, **inputs)), several(twins), strict=True):
        want = twin.numpy()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert np.isfinite(want).all() and np.ptp(want) > 0
        close = np.abs(got.astype(np.float64) - want) <= pipeline.tolerance * np.abs(want).max()
        assert np.mean(~close) <= pipeline.may_differ


@pytest.mark.parametrize("name", NAMES)
def test_a_real_pipeline_takes_its_hand_schedule(name):
    outputs = PIPELINES[name].build(PIPELINES[name].shapes)
    assert "__shared__" in sc.compile(outputs, by_hand.SCHEDULES[name], device="simulator", arch="sm_90").source


@pytest.mark.parametrize("seed", range(30))
def test_a_random_pipeline_repeats_and_stays_in_range(seed):
    (outputs, shapes), (again, shapes_again) = (random_pipelines.draw(seed, small=True) for _ in range(2))
    assert shapes == shapes_again
    inputs = random_pipelines.make_inputs(outputs, shapes)
    for got, repeated in zip(sc.reference(outputs, **inputs), sc.reference(again, **inputs), strict=True):
        np.testing.assert_array_equal(got, repeated)
        assert got.dtype == np.float32 and 0.01 < np.abs(got).max() <= random_pipelines.LARGEST


@pytest.mark.parametrize("seed", range(30))
def test_a_random_pipeline_has_the_same_stages_at_full_size(seed):
    (full, shapes), (small, _) = random_pipelines.draw(seed), random_pipelines.draw(seed, small=True)
    names = [func.name for func in pipeline_of(full).funcs]
    assert names == [func.name for func in pipeline_of(small).funcs] and 2 <= len(names) <= 20
    assert 2e6 <= np.prod(shapes["image"]) <= 30e6

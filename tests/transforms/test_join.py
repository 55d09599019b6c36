"""Joining two Funcs into one nest keeps the reference's values."""

import numpy as np
import pytest
from filters import whole

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of, replace_reads
from schedconv.lang.algorithm.reference import tabulate
from schedconv.transforms.join import join_funcs

ROW = whole((9,))
row = sc.Input("row", ROW.shape, "float32")
x, k = sc.axes(x=7, k=3)
total = sc.Func("total")
total[x] = sc.sum(row[x + k], k)


def func_of(value, length=7, **reduced):
    """A Func over axes of its own."""
    func, axes = sc.Func("second"), sc.axes(i=length, **reduced)
    func[axes[0]] = value(*axes)
    return func


def joined(second):
    pipeline = pipeline_of((total, second))
    return pipeline, join_funcs(pipeline.definitions, *pipeline.outputs)


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(func_of(lambda i: row[i + 2] * 2), id="no reduction"),
        pytest.param(func_of(lambda i, k: sc.max(row[i + k], k), k=3), id="a reduction over like axes"),
        pytest.param(func_of(lambda i: total[i] - row[i]), id="reads the first at the same point"),
    ],
)
def test_one_nest_gives_both_outputs_from_the_input_alone(second):
    pipeline, funcs = joined(second)
    [nest] = funcs.values()
    assert nest.outputs == pipeline.outputs
    assert all(reduction.axes == nest.reduced for reduction in nest.reductions)
    results = [nest.result, *(result for _, result in nest.siblings)]
    for result, expected in zip(results, sc.reference((total, second), row=ROW), strict=True):
        value = replace_reads(result, dict(zip(nest.accumulators, nest.reductions)))
        np.testing.assert_array_equal(tabulate(value, nest.axes, {}, {pipeline.inputs[0]: ROW}), expected)


@pytest.mark.parametrize(
    "second",
    [
        pytest.param(func_of(lambda i: row[i], length=9), id="another shape"),
        pytest.param(func_of(lambda i, k: sc.sum(row[i + k], k), k=2), id="a shorter reduction"),
        pytest.param(func_of(lambda i, j: sc.sum(row[i + j], j), j=3), id="a reduction of another name"),
        pytest.param(func_of(lambda i: total[6 - i]), id="reads the first at another point"),
        pytest.param(func_of(lambda i, k: sc.sum(total[i] * row[k], k), k=3), id="reads the first in a reduction"),
    ],
)
def test_funcs_that_no_one_nest_computes_are_not_joined(second):
    assert joined(second)[1] is None

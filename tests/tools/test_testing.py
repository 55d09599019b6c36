"""`schedconv.testing` finds a planted compiler bug, and reports it in a form that can be pasted."""

import numpy as np
import pytest
from filters import S, arguments, correlation, pointwise, rolled
from hypothesis import given, settings
from hypothesis import strategies as st
from random_algorithms import algorithms

import schedconv as sc
from schedconv import lower, testing
from schedconv.ir import ops
from schedconv.ir.expr import Op
from schedconv.ir.stmt import Barrier, transform
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lower.nests.accumulators import Accumulator
from schedconv.tools import checking
from schedconv.tools.intervals import bounds


@pytest.fixture
def no_barriers(monkeypatch):
    place = lower.place_barriers
    monkeypatch.setattr(
        lower, "place_barriers", lambda body: transform(place(body), lambda s: () if isinstance(s, Barrier) else (s,))
    )


def reported(caught):
    return eval(str(caught.value).splitlines()[-1])


def test_a_users_algorithm_passes_on_random_schedules():
    testing.check_schedules(correlation(3, "reflect"), examples=15, device="simulator")


def test_a_failure_shrinks_to_a_few_directives_that_still_fail(no_barriers):
    with pytest.raises(AssertionError, match="race in") as caught:
        testing.check_schedules(correlation(3), sizes={"H": 6, "W": 9}, device="simulator")
    schedule = reported(caught)
    assert len(schedule) <= 3
    with pytest.raises(AssertionError):
        testing.check(correlation(3), schedule, device="simulator")


def test_check_cuts_a_long_schedule_down(no_barriers):
    with pytest.raises(AssertionError) as caught:
        testing.check(correlation(), rolled(8, 48), device="simulator")
    assert reported(caught) == S.tile(y=8, x=48).stage("image", "shared", copy="bulk")


def test_a_wrong_value_is_reported_with_its_place(monkeypatch):
    start = Accumulator.set_up
    monkeypatch.setattr(
        Accumulator, "set_up", lambda self: (*start(self), self.update(ops.Const.of(1, self.accumulator.dtype)))
    )
    data = {"image": np.ones((2, 3), "float32"), "weights": np.ones((1, 1), "float32")}
    with pytest.raises(
        AssertionError, match=r"6 of 6 elements differ, the first at \(0, 0\): 2.0, and the reference has 1.0"
    ):
        testing.check(correlation(1), S, data, device="simulator")


def test_lost_precision_is_found_though_small_whole_numbers_hide_it(monkeypatch):
    update = Accumulator.update
    monkeypatch.setattr(Accumulator, "update", lambda self, term: update(self, Op("tf32", (term,), term.dtype)))
    testing.check(correlation(), S, arguments((9, 9)), device="simulator")
    with pytest.raises(AssertionError, match=r"on real values, .* rounding allows"):
        testing.check(correlation(), S, device="simulator")


def test_the_bounds_are_close_and_allow_for_a_step_that_rounding_could_cross():
    a = np.float32([0.3, 1 / 3, 0])
    formulas = lambda a: sc.exp(a * 3), lambda a: sc.cast(a * 3, "uint8") + 5, lambda a: 1 / (a * 3)
    pipelines = [pipeline_of(pointwise(formula, "float32")) for formula in formulas]
    (smooth,), (step,), (pole,) = (bounds(each, {each.sizes[0]: 3}, {"a": a}) for each in pipelines)
    want = np.exp(a.astype(float) * 3)
    assert (smooth[0] < want).all() and (want < smooth[1]).all() and (smooth[1] - smooth[0] < 1e-5 * want).all()
    assert (step[0] == step[1]).tolist() == [True, False, True] and step[0][1] <= 5 and step[1][1] >= 6
    assert np.isnan(pole[0]).tolist() == [False, False, True]


def test_a_weighted_histogram_is_bounded_with_one_visit_to_each_term(monkeypatch):
    place, weight = sc.Input("place", (50,), "int32"), sc.Input("weight", (50,), "float32")
    (i, b), total, sizes = sc.axes(i=50, b=300), sc.Func("total"), []
    total[b] = sc.sum(weight[i] * 3, i, where=place[i] == b)
    inputs = {"place": np.arange(50, dtype="int32") * 7 % 11, "weight": np.linspace(1, 2, 50, dtype="float32")}
    want, apply = sc.reference(total, **inputs), ops.apply
    monkeypatch.setattr(ops, "apply", lambda *given: (sizes.append(np.size(made := apply(*given))), made)[1])
    ((low, high),) = bounds(pipeline_of(total), {}, inputs)
    assert max(sizes) == 50 and (low <= want).all() and (want <= high).all() and np.allclose(low, high, rtol=1e-4)


@given(st.data())
@settings(max_examples=25)
def test_no_right_kernel_leaves_the_bounds(data):
    func = data.draw(algorithms())
    kernel = sc.compile(func, data.draw(testing.schedules(func)), device="simulator")
    like = data.draw(testing.inputs(func, sizes={size.name: 13 for size in pipeline_of(func).sizes[1:]}))
    assert checking.lost_precision(kernel, checking.real_inputs(pipeline_of(func), like)) is None


def test_nan_and_infinity_equal_themselves():
    testing.check(pointwise(sc.log, "float32"), device="simulator")


def test_a_schedule_that_does_not_fit_is_an_error_and_no_failure():
    with pytest.raises(sc.ScheduleError, match="unknown loop"):
        testing.check(correlation(), S.tile(z=2), device="simulator")

"""No schedule changes the answer: random algorithms, sizes and schedules on each device."""

import contextlib
import os
from collections import Counter

import pytest
from hypothesis import given, reject, seed, settings
from hypothesis import strategies as st
from limits import limited
from random_algorithms import IMAGING, algorithms
from random_products import products

import schedconv as sc
from schedconv import testing
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.tools.testing.strategies import accepted, proposals

SHARDS = 8  # so that pytest-xdist can spread them
EXAMPLES = {"simulator": 18, "host": 9, "cpu": 5, "cuda": 220}  # a shard
PRODUCTS = {"simulator": 2, "host": 2, "cpu": 1, "cuda": 50}
MOST_STATEMENTS = 12_000
SCALE = float(os.environ.get("SCHEDCONV_TEST_SCALE", "1"))


@pytest.fixture(autouse=True)
def bounded():
    with limited(MOST_STATEMENTS * max(SCALE, 1), give_up=reject):
        yield


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_schedule_gives_the_reference(device, shard, record_property, monkeypatch):
    checked = set()
    if device == "cuda":  # or these small arrays would give each persistent block a single turn
        monkeypatch.setattr("schedconv.ir.program.MOST_PERSISTENT_BLOCKS", 3)

    @seed(f"{device} {shard}")
    @settings(max_examples=round(EXAMPLES[device] * SCALE))
    @given(st.data())
    def check(data):
        func = data.draw(algorithms(IMAGING * (shard % 2)))
        arch = sc.compile(func, sc.Schedule(), device=None if device == "cpu" else device).arch
        arch = data.draw(st.sampled_from([arch, arch, arch, "sm_75"]))
        schedule, inputs = data.draw(testing.schedules(func, arch=arch)), data.draw(testing.inputs(func))
        testing.check(func, schedule, inputs, device=device, arch=arch, tolerance=0)
        checked.add(schedule)

    check()
    record_property("schedules", "\n".join(map(str, checked)))
    assert len(checked) > EXAMPLES[device] * SCALE // 4


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_schedule_for_tensor_cores_gives_the_reference(device, shard, record_property, monkeypatch):
    checked = set()
    if device == "cuda":
        monkeypatch.setattr("schedconv.ir.program.MOST_PERSISTENT_BLOCKS", 3)

    @seed(f"{device} {shard}")
    @settings(max_examples=1 + round(PRODUCTS[device] * SCALE))
    @given(st.data())
    def check(data):
        func = data.draw(products())
        arch = sc.compile(func, sc.Schedule(), device=None if device == "cpu" else device).arch
        if arch == "sm_75":
            pytest.skip("sm_75 has none of these instructions")
        arch = data.draw(st.sampled_from([arch, arch, "sm_80" if arch == "sm_80" else "sm_86"]))
        schedule = data.draw(testing.schedules(func, arch=arch).filter(multiplies))
        sizes = {size.name: data.draw(st.sampled_from((16, 5, 32, 19, 1))) for size in pipeline_of(func).sizes}
        inputs = data.draw(testing.inputs(func, sizes=sizes))
        testing.check(func, schedule, inputs, device=device, arch=arch, tolerance=0)
        checked.add(schedule)

    check()
    record_property("schedules", "\n".join(map(str, checked)))
    assert checked


def multiplies(schedule):
    return any(directive.name in ("mma", "tensorize") for directive in schedule._directives)


class Enough(BaseException):
    """Ends a search early. Hypothesis would shrink an Exception."""


def test_most_drawn_schedules_are_accepted_and_every_directive_is_drawn():
    verdicts, rarer = Counter(), (algorithms(("histogram",)), algorithms(("recurrence",)))
    unseen = {name for name in vars(sc.Schedule) if not name.startswith("_") and name != "parse"}
    unseen |= {"stage shared", "stage registers", "compute_at shared", "compute_at registers", "place constant"}
    unseen |= {"place parameter", "copy=async", "copy=bulk", "block=input", "at=", "vector=", "pitch=", "by="}
    unseen |= {"stage global", "per=", "gather=", "pad=", "order=", "teams=", "rows=", "columns=", "keep="}
    unseen |= {"bins=shared", "bins=global", "in_place="}

    def forms(directive):
        yield from (directive.name, *(f"{directive.name} {value}" for value in directive.arguments[-1:]))
        yield from (word for key, value in directive.keywords.items() for word in (f"{key}=", f"{key}={value}"))

    @settings(max_examples=2000)  # the rarest forms come in about one schedule of three hundred
    @given(st.data())
    def draw(data):
        pipeline = pipeline_of(data.draw(st.one_of(algorithms(), products(), *rarer)))
        schedule = data.draw(proposals(pipeline, ARCHS["sm_90"]))
        drawn = {form for directive in schedule._directives for form in forms(directive)}
        if verdicts.total() < 150 or drawn & unseen:
            verdicts[legal := accepted(pipeline, schedule, ARCHS["sm_90"])] += 1
            unseen.difference_update(drawn if legal else ())
        if verdicts.total() >= 150 and not unseen:
            raise Enough

    with contextlib.suppress(Enough):
        draw()
    assert verdicts[True] > 0.8 * verdicts.total() and not unseen

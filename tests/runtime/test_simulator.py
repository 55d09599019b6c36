"""Plants faults in right programs, and expects the simulator to name each."""

import gc
import mmap
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from filters import LADDER, SLICED, S, arguments, correlation, layer, rolled, separable, sliding, whole
from products import GATHERED, MANY_CHANNELS
from products import layer as nhwc_layer

import schedconv as sc
from schedconv import reference
from schedconv.ir.bounds import less
from schedconv.ir.hardware import ARCHS
from schedconv.ir.program import THREAD_INDEX, Call
from schedconv.ir.stmt import (
    Barrier,
    Commit,
    Declare,
    If,
    InitMbarrier,
    MmaCommit,
    MmaFence,
    MmaWait,
    Pick,
    ProxyFence,
    RefillFence,
    Run,
    Section,
    Shuffle,
    Store,
    Wait,
    find,
    guarded,
    map_bodies,
    walk,
)
from schedconv.ir.text import show_tests
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import find_sizes, shape_of
from schedconv.lower import lower
from schedconv.runtime.simulator.machine import simulate
from schedconv.runtime.simulator.memory import SimulationFault

FUSED = S.tile(y=4, x=8).on("rows").compute_at("shared").per_thread(x=2).stage("image", "shared", copy="async")
CASES = {
    **{name: (correlation(), schedule, arguments((100, 108))) for name, schedule in LADDER.items()},
    "async": (correlation(7, "reflect"), sliding(12, 32), arguments((41, 104), 7)),
    "bulk": (correlation(5, "mirror"), rolled(8, 48), arguments((30, 152))),
    "sliced": (layer(), SLICED, {"image": whole((5, 14, 28)), "weights": whole((4, 5, 3, 3))}),
    "fused": (separable(), FUSED, {"image": whole((19, 28)), "taps": whole(5)}),
}
LAYER = {"image": whole((7, 14, 28)), "weights": whole((4, 7, 3, 3))}
TURNS = S.tile(y=4, x=8).persist().split("turn", 2, inner="group").threads("group")
TOGETHER = {
    "ring": (layer(7), SLICED.pipeline("c_slice", 3), LAYER),
    **{
        f"teams, {copy}": (
            correlation(3),
            TURNS.stage("image", "shared", per="group", copy=copy).pipeline("turn", depth),
            arguments((30, 44), 3),
        )
        for copy, depth in (("plain", 1), ("bulk", 2))
    },
    "shared sum": (layer(7), S.tile(x=3).threads("c").split("kx", 2, inner="lane").threads("lane"), LAYER),
    "wgmma ring": (nhwc_layer(96, 64, shape=(1, 3, 13)), MANY_CHANNELS, {"image": whole((1, 3, 13, 96), "float16")}),
    "wgmma gather": (nhwc_layer(3, 8, shape=(1, 8, 16)), GATHERED, {"image": whole((1, 8, 16, 3), "float16")}),
}
BY_WARPS = S.tile(y=4, x=8, f=8).slice(c=16).tensorize(("y", "x"), "f", "c", rows=16)
IN_PARTS = S.tile(y=4, x=32).persist().on("rows").compute_at("shared").split("k", 4, outer="part")
TOGETHER |= {
    "bulk ring": (
        layer(7),
        S.tile(y=4, x=8).slice(c=2).stage("image", "shared", copy="bulk").pipeline("c_slice", 2),
        LAYER,
    ),
    "bulk ring of one": (
        layer(7),
        S.tile(y=4, x=8).slice(c=2).stage("image", "shared", copy="bulk").pipeline("c_slice", 1),
        LAYER,
    ),
    "short bulk ring": (
        layer(7),
        S.tile(y=4, x=8).slice(c=4).stage("image", "shared", copy="bulk").pipeline("c_slice", 2),
        LAYER,
    ),
    "restarted ring": (
        separable(7, "constant"),
        IN_PARTS.stage("image", "shared", at="part", per="y", copy="bulk").pipeline("part", 2),
        {"image": whole((12, 64)), "taps": whole(7)},
    ),
    "ldmatrix ring": (
        nhwc_layer(48, 8, shape=(1, 4, 8)),
        BY_WARPS.stage("image", "shared", copy="bulk").pipeline("c_slice", 2),
        {"image": whole((1, 4, 8, 48), "float16"), "weights": whole((8, 3, 3, 48), "float16"), "bias": whole(8)},
    ),
}
TOGETHER["wgmma ring"][2].update(weights=whole((64, 3, 3, 96), "float16"), bias=whole(64))
TOGETHER["wgmma gather"][2].update(weights=whole((8, 3, 3, 3), "float16"), bias=whole(8))


class Planter:
    def __init__(self, case):
        func, schedule, self.inputs = (CASES | TOGETHER)[case]
        pipeline = pipeline_of(func)
        self.sizes = find_sizes(pipeline, {name: array.shape for name, array in self.inputs.items()}, None)
        self.program = lower(pipeline, schedule, ARCHS["sm_90"], Call(self.sizes, {}, frozenset(self.inputs)))
        *self.packing, self.launch = self.program.launches

    def all(self, kind):
        return [stmt for stmt in walk(self.launch.body) if isinstance(stmt, kind)]

    def planted(self, old, new):
        def change(body):
            return tuple(made for stmt in body for made in (new if stmt is old else (map_bodies(stmt, change),)))

        return replace(self.launch, body=change(self.launch.body))

    def run(self, old=None, new=(), **inputs):
        program = replace(self.program, launches=(*self.packing, self.planted(old, new)))
        output = np.empty(shape_of(self.launch.output, self.sizes), self.launch.output.dtype)
        inputs |= {packed.name: np.empty(packed.fixed_shape, packed.dtype) for packed in program.temporaries}
        simulate(program, self.inputs | inputs | {self.launch.output.name: output}, self.sizes)
        return output

    def fault(self, old=None, new=(), **inputs):
        with pytest.raises(SimulationFault) as caught:
            self.run(old, new, **inputs)
        return caught.value.kind, caught.value.name


@pytest.mark.parametrize("case", CASES | TOGETHER)
def test_the_programs_are_right_before_a_fault_is_planted(case):
    func, _, inputs = (CASES | TOGETHER)[case]
    np.testing.assert_array_equal(Planter(case).run(), reference(func, **inputs))


@pytest.mark.parametrize(
    ("case", "buffers"),
    [
        *((case, ["image_tile"]) for case in ("input tile", "output tile", "cached halo", "async", "bulk")),
        ("sliced", ["weights_tile", "weights_tile"]),
        ("fused", ["image_tile", "rows_tile"]),
        ("ring", ["weights_tile"]),
        ("teams, plain", ["image_tile", "image_tile"]),
        ("shared sum", ["act_sum_parts"]),
    ],
)
def test_each_barrier_is_missed(case, buffers):
    planter = Planter(case)
    assert [planter.fault(barrier) for barrier in planter.all(Barrier)] == [("race", name) for name in buffers]


@pytest.mark.parametrize(("case", "count"), [("async", 1), ("bulk", 2), ("fused", 1), ("teams, bulk", 1)])
def test_each_wait_is_missed(case, count):
    planter = Planter(case)
    assert [planter.fault(wait) for wait in planter.all(Wait)] == [("race", "image_tile")] * count


@pytest.mark.parametrize(
    ("case", "kind", "faults"),
    [
        ("wgmma ring", MmaFence, [("race", "conv_sum")]),
        ("wgmma ring", MmaCommit, [("race", "weights_tile")]),
        ("wgmma ring", InitMbarrier, [("uninitialised", f"{name}_arrived") for name in ("image", "weights_packed")]),
        ("wgmma gather", MmaWait, [("race", "conv_sum")]),
    ],
)
def test_each_step_of_a_wgmma_is_missed(case, kind, faults):
    planter = Planter(case)
    assert [planter.fault(stmt) for stmt in planter.all(kind)] == faults


def test_a_descriptor_sees_only_what_was_published():
    planter = Planter("wgmma gather")
    assert planter.fault(planter.all(ProxyFence)[-1]) == ("race", "image_tile")


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("bulk ring", 1),
        ("bulk ring of one", 1),
        ("teams, bulk", 1),
        ("ldmatrix ring", 1),
        ("restarted ring", 1),
        ("short bulk ring", 0),
        ("wgmma ring", 0),
    ],
)
def test_a_refill_has_a_proxy_fence_just_where_it_would_be_missed(case, count):
    planter = Planter(case)
    assert [planter.fault(fence) for fence in planter.all(RefillFence)] == [("race", "image_tile")] * count


def test_a_proxy_fence_before_the_barrier_is_too_early():
    planter = Planter("bulk ring")
    (fence,) = planter.all(RefillFence)
    planter.launch = planter.planted(fence, ())
    barrier = planter.all(Barrier)[-1]
    assert planter.fault(barrier, (fence, barrier)) == ("race", "image_tile")
    planter.run(barrier, (barrier, fence))


def test_a_rings_mbarriers_are_set_up_before_a_barrier():
    planter = Planter("teams, bulk")
    faults = [planter.fault(barrier) for barrier in planter.all(Barrier)]
    assert faults == [("uninitialised", "image_arrived"), ("race", "image_tile")]


def test_a_ring_is_not_refilled_under_a_wgmma():
    planter = Planter("wgmma ring")
    step, chunk, _ = planter.all(MmaWait)
    assert planter.fault(step, (replace(step, pending=2),)) == ("race", "weights_tile")
    assert planter.fault(chunk) == ("race", "image_tile")


def test_a_wait_after_its_barrier_is_too_late():
    planter = Planter("async")
    (wait,), (barrier,) = planter.all(Wait), planter.all(Barrier)
    swapped = tuple({id(wait): barrier, id(barrier): wait}.get(id(stmt), stmt) for stmt in planter.launch.body)
    planter.launch = replace(planter.launch, body=swapped)
    assert planter.fault() == ("race", "image_tile")


@pytest.mark.parametrize("case", CASES)
def test_each_test_of_each_guard_is_missed(case):
    planter, unnoticed = Planter(case), []
    want = planter.run()
    assert planter.all(If)
    for guard in planter.all(If):
        for test in guard.tests:
            rest = tuple(other for other in guard.tests if other is not test)
            try:
                if np.array_equal(planter.run(guard, guarded(rest, guard.body, guard.otherwise)), want):
                    unnoticed.append(show_tests((test,)))
            except SimulationFault as fault:
                assert fault.kind in ("out of bounds", "race", "deadlock")
    # Between the barriers of a slice, these only spare dead threads their arithmetic.
    assert unnoticed == (["act_y < H", "act_x < W"] if case == "sliced" else [])


def test_a_missing_copy_leaves_elements_uninitialised():
    planter = Planter("async")
    copies = [section for section in planter.all(Section) if section.comment.startswith("Copy")]
    assert [planter.fault(copy, find(copy.body, Declare)) for copy in copies] == [
        ("uninitialised", "image_tile"),
        ("uninitialised", "image_window"),
    ]


def test_a_missing_store_leaves_the_output_uninitialised():
    planter = Planter("basic")
    assert planter.fault(planter.all(Store)[-1]) == ("uninitialised", "blur")


@pytest.mark.parametrize("case", ["output tile", "async", "bulk"])
def test_a_wide_copy_from_a_shifted_array_is_misaligned(case):
    planter = Planter(case)
    image = planter.inputs["image"]
    assert planter.fault(image=np.zeros(image.size + 1, "float32")[1:].reshape(image.shape)) == ("misaligned", "image")


def test_a_barrier_under_a_divergent_guard_is_reported():
    planter = Planter("output tile")
    (barrier,) = planter.all(Barrier)
    assert planter.fault(barrier, (If((less(THREAD_INDEX, 5),), (barrier,)),)) == ("divergent barrier", "blur")


def test_a_ring_needs_each_commit_and_may_leave_no_more_pending():
    planter = Planter("ring")
    (wait,) = planter.all(Wait)
    assert wait.pending == 1
    assert planter.fault(wait, (Wait(pending=2),))[0] == "race"
    assert [planter.fault(commit)[0] for commit in planter.all(Commit)] == ["race", "race"]


def test_filling_the_buffer_in_use_is_a_race():
    planter = Planter("ring")
    ahead, in_use = planter.all(Run)[-1], planter.all(Pick)[-1]
    wrong = replace(ahead, arguments=(*ahead.arguments[:-1], in_use.copy))
    assert planter.fault(ahead, (wrong,)) == ("race", "image_tile")


def test_the_barrier_of_a_smaller_team_is_not_enough():
    planter = Planter("teams, plain")
    for barrier in planter.all(Barrier):
        assert planter.fault(barrier, (Barrier(replace(barrier.team, size=16)),)) == ("race", "image_tile")


def test_teams_may_not_share_a_copy():
    planter = Planter("teams, plain")
    (pick,) = planter.all(Pick)
    assert planter.fault(pick, (replace(pick, copy=pick.copy * 0),)) == ("race", "image_tile")
    assert planter.fault(pick, (replace(pick, copy=pick.copy + 1),)) == ("out of bounds", "image_tile")


def test_a_wait_for_a_bulk_copy_that_never_began_is_a_deadlock():
    planter = Planter("teams, bulk")
    assert [planter.fault(copy) for copy in planter.all(Run)] == [("deadlock", "image_arrived")] * 2


def test_a_shuffle_under_a_divergent_guard_is_reported():
    planter = Planter("shared sum")
    (shuffle,) = planter.all(Shuffle)
    assert planter.fault(shuffle, (If((less(THREAD_INDEX, 5),), (shuffle,)),)) == ("divergent shuffle", "act")


@pytest.mark.host
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_host_build_is_small_and_ends_with_its_kernel():
    def libraries():
        gc.collect()
        return {
            line.split(maxsplit=5)[5]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "kernels.so" in line
        }

    def pages():
        return int(Path("/proc/self/statm").read_text().split()[0])

    func, schedule, inputs = CASES["output tile"]
    kernel, earlier, before = sc.compile(func, schedule, device="host"), libraries(), pages()
    result = kernel(**inputs)
    assert (pages() - before) * mmap.PAGESIZE < 16 << 20 and len(libraries() - earlier) == 1
    del kernel
    assert libraries() <= earlier
    np.testing.assert_array_equal(result, reference(func, **inputs))

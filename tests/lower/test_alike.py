"""Layers that are equal but for their names are scheduled and lowered once, to what each would get by itself."""

import gc
import io
import itertools
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import pytest

import schedconv as sc
from schedconv import library, lower, progress
from schedconv.analysis.cards import find_card
from schedconv.codegen.variants import Variants
from schedconv.ir.forms import Form, form_of
from schedconv.ir.hardware import ARCHS, ISAS
from schedconv.ir.text import show_program
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lower import alike
from schedconv.search import auto
from schedconv.search.auto import design
from schedconv.search.auto.choices import Goal
from schedconv.search.auto.stencils import fusion
from schedconv.transforms import join

ARCH = ARCHS["sm_90"]
GOAL = Goal(ARCH, find_card("H100"))


@pytest.fixture(autouse=True)
def nothing_known():
    alike._known.cache_clear()


def alone():
    """Meanwhile no work is shared."""
    patches = [mock.patch.object(module, "FEWEST_KERNELS", 10**6) for module in (alike, design, fusion)]
    stack = ExitStack()
    for patch in patches:
        stack.enter_context(patch)
    return stack


def counting(owner, name):
    return mock.patch.object(owner, name, side_effect=getattr(owner, name), autospec=True)


def training(stems):
    """Layers with a norm over the batch, and the gradients of all their weights."""
    maps, weights = sc.Input("x", (4, 16, 16, 32), "float16"), []
    n, y, x, f = sc.axes(n=4, y=16, x=16, f=32)
    for stem in stems:
        weights.append(sc.Input(f"{stem}_w", (32, 3, 3, 32), "float16"))
        layer = library.conv_layer(maps, weights[-1], padding=1, layout="NHWC", name=stem)
        mean, maps = sc.Func(f"{stem}_mean"), sc.Func(f"{stem}_out")
        mean[f] = sc.sum(layer[n, y, x, f], (n, y, x)) / 1024
        maps[n, y, x, f] = sc.cast(sc.maximum(layer[n, y, x, f] - mean[f], 0), "float16")
    return pipeline_of((maps, *sc.gradient(maps, weights, sc.Input("adjoint", maps.shape, "float16"))))


def chain(count, repack=False, first="values"):
    """Each link has a kernel and an input of its own, and all read the taps."""
    (W,) = sc.sizes("W")
    (x, k), link, taps = sc.axes(x=W, k=4), sc.Input(first, (W,), "float32"), sc.Input("taps", (2, 4), "float32")
    schedule = sc.Schedule()
    for n in range(count):
        link, last, own = sc.Func(f"link{n:02}"), link, sc.Input(f"own{n:02}", (W,), "float32")
        link[x] = sc.sum(last[x] * taps[1, k], k) + own[x]
        schedule = schedule.on(link).tile(x=128).per_thread(x=4).vectorize("x").stage(own, "registers")
        schedule = schedule.stage(taps, "global", order=(1, 0)) if repack else schedule
    return pipeline_of(link), schedule


def seen(pipeline, schedule, arch, call=None):
    program = lower.lower(pipeline, schedule, arch, call or lower.usual_call(pipeline))
    stages = [(each.tensor.name, each.directive) for launch in program.launches for each in launch.stages]
    text = Variants.print(mock.Mock(arch=arch), program).text
    return text, show_program(program), program.outline, program.conditions, stages


@pytest.mark.parametrize("arch", [ARCH, ISAS["avx2"]], ids=str)
def test_schedules_and_programs_are_what_each_layer_would_get_by_itself(arch):
    pipeline = training(["a", "b", "größe", "f", "a_name_that_is_long", "another_long_name"])
    goal = replace(GOAL, arch=arch, card=GOAL.card if arch is ARCH else sc.compile(TINY, device="cpu")._code.card)
    made = auto.designer_for(pipeline, goal).design()
    shared = seen(pipeline, made.schedule, arch)
    assert alike._known.cache_info().hits
    with alone():
        own = auto.designer_for(pipeline, goal).design()
        assert (made.schedule, made.choices) == (own.schedule, own.choices)
        assert shared == seen(pipeline, made.schedule, arch)


def test_more_equal_layers_take_no_more_searches_or_lowerings():
    def work(count):
        alike._known.cache_clear()
        pipeline = training([f"layer{n}" for n in range(count)])
        with (
            counting(auto.gpu, "tensor_schedule") as layers,
            counting(fusion, "best_sketch") as stencils,
            counting(lower, "assemble") as kernels,
        ):
            lower.lower(pipeline, auto.Designer(pipeline, GOAL).design().schedule, ARCH, lower.usual_call(pipeline))
        return layers.call_count, stencils.call_count, kernels.call_count

    assert all(few := work(4)) and work(7) == few


def test_a_setting_reaches_only_its_own_layer():
    designer = auto.Designer(training(["a", "b", "c", "d"]), GOAL)
    usual = designer.design().choices
    name, choice = next((name, each) for name, each in usual.items() if name.startswith("b.") and each.options[1:])
    other = next(option for option in choice.options if option != choice.value)
    made = designer.design({name: other}).choices
    assert made[name].value == other and made[f"c{name[1:]}"] == choice


def test_another_variant_lowers_only_the_kernels_whose_answers_differ():
    pipeline, schedule = chain(10)
    usual, call = seen(pipeline, schedule, ARCH), replace(lower.usual_call(pipeline), offsets={"own05": 4})
    with counting(lower, "assemble") as kernels:
        unaligned = seen(pipeline, schedule, ARCH, call)
    assert kernels.call_count == 1 and unaligned[0] != usual[0]
    with alone():
        assert unaligned == seen(pipeline, schedule, ARCH, call)


@pytest.mark.parametrize("first", ["values", "taps_packed3"])
def test_repacks_of_one_tensor_keep_names_of_their_own(first):
    pipeline, schedule = chain(10, repack=True, first=first)
    shared = seen(pipeline, schedule, ARCH)
    with alone():
        assert shared == seen(pipeline, schedule, ARCH) and "taps_packed9" in shared[0]


def test_the_pieces_of_running_sums_find_their_starts():
    (x,), total = sc.axes(x=1 << 20), sc.Input("values", (1 << 20,), "int32")
    for n in range(4):
        total, last = sc.Func(f"total{n}", "int32"), total
        total[x] = sc.border(total, "constant")[x - 1] + last[(1 << 20) - 1 - x]
    schedule = auto.Designer(pipeline := pipeline_of(total), GOAL).design().schedule
    shared = seen(pipeline, schedule, ARCH)
    with alone():
        assert alike._known.cache_info().hits and shared == seen(pipeline, schedule, ARCH)


def test_a_refusal_names_the_real_func():
    pipeline, schedule = chain(10)
    with pytest.raises(sc.ScheduleError, match="link05 does not itself read own06"):
        lower.lower(pipeline, schedule.on("link05").stage("own06", "shared"), ARCH, lower.usual_call(pipeline))


def scaled(name="f", factor=2, length=8, dtype="float32", axis="x", same=True):
    (x,), func, image = sc.axes(**{axis: length}), sc.Func(name), sc.Input(f"{name}_in", (length,), dtype)
    func[x] = image[x] * factor + (image if same else sc.Input(f"{name}_on", (length,), dtype))[x]
    return func


TINY = scaled()


def test_a_form_holds_all_but_the_names_of_tensors():
    def key(**changes):
        return Form(list(pipeline_of(scaled(**changes)).definitions.values())).key

    changes = {"factor": 3}, {"length": 9}, {"dtype": "float64"}, {"axis": "y"}, {"same": False}
    assert key(name="g") == key() and len({key(), *(key(**each) for each in changes)}) == 1 + len(changes)
    assert form_of([io.StringIO()]) is None and Form(1).key != Form(True).key


def test_outputs_that_need_each_other_are_not_tried_together_and_no_nest_takes_too_many():
    (x,), values, outputs = sc.axes(x=8), sc.Input("values", (8,), "int32"), []
    for n in range(40):
        values, last, between = sc.Func(f"link{n}"), values, sc.Func(f"between{n}")
        between[x] = sc.sum(last[(k := sc.axes(k=8)[0])] * x, k, "int32")
        values[x] = between[7 - x]
        outputs.append(values)
    with counting(join, "_side_by_side") as tried:
        lower.siblings.join_outputs(
            plan := lower.make_plan(pipeline_of(outputs), sc.Schedule(), ARCH), plan.pipeline.definitions
        )
    assert not tried.call_count
    kernel = sc.compile([scaled(f"f{n}") for n in range(100)], sc.Schedule(), device="simulator")
    assert [len(launch.parameters) for launch in kernel._variants.usual.launches] == [96, 96, 8]


@pytest.mark.parametrize("seconds", [0, 1])
def test_only_slow_work_shows_a_bar(monkeypatch, seconds):
    pipeline, schedule = chain(10)
    monkeypatch.setattr(progress, "time", mock.Mock(monotonic=itertools.count(0, seconds).__next__))
    with mock.patch.object(progress, "progress") as bar:
        lower.lower(pipeline, schedule, ARCH, lower.usual_call(pipeline))
    assert bar.call_args_list == [mock.call("lowering", 10)] * seconds


def test_the_collector_is_on_again_after_a_refusal():
    pipeline, schedule = chain(12)
    with pytest.raises(sc.ScheduleError):
        Variants(pipeline, schedule.stage("own00", "shared"), ARCH)
    assert gc.isenabled()

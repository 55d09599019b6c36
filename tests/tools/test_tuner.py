"""`sc.tune`: with no GPU, a pretended one and a real one; and its search, its crop and its workers."""

import itertools
import math
import os
import pty
import signal
import subprocess
import sys
import time
import tracemalloc
from collections import deque
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filters import TILED, S, arguments, correlation, pointwise, separable, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_schedules import HALF
from layer_workloads import SHAPES
from random_algorithms import algorithms
from workloads import SCHEDULES

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.cache import in_hand
from schedconv.codegen.cuda import print_cuda
from schedconv.codegen.pickling import unpack
from schedconv.codegen.variants import Variants
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import given_sizes
from schedconv.lower.stages.footprint import View
from schedconv.lower.stages.repack import pipeline_for
from schedconv.progress import progress
from schedconv.runtime.cuda import nvrtc
from schedconv.runtime.devices import SIMULATOR, TARGETS
from schedconv.runtime.simulator.runner import SimulatedRunner
from schedconv.search.auto import Designer
from schedconv.search.auto.choices import Choices
from schedconv.search.auto.design import Design
from schedconv.tools import tuner
from schedconv.tools.tuner import contest, crop, workers
from schedconv.tools.tuner.build import Built, Job
from schedconv.tools.tuner.judge import Entry
from schedconv.tools.tuner.search import Search

ROOT = Path(__file__).parents[2]
CARD = sc.Card("Pretended GPU", "sm_90", 132, 3000, 60)
SIZES = {"H": 24, "W": 40}
pytestmark = pytest.mark.usefixtures("records")


def job_of(func, device="cuda", **sizes):
    pipeline = pipeline_of(func)
    return Job(pipeline, given_sizes(pipeline, sizes), ARCHS["sm_90"], find_card("H100"), device, "sm_90")


def designer(options):
    """Rules whose schedule is a tile of the values chosen. Each starts from its second option."""

    def design(*given):
        choices = Choices(given[-1], made := {})
        values = {name: choices.pick(name, each[1], each) for name, each in options.items()}
        return Design(S.tile(**values), made)

    return design


def tile_of(schedule):
    return dict(schedule._directives[0].sizes) if schedule else {}


class InProcess:
    """Stands in for the workers."""

    def __init__(self, job, count):
        self.build, self.tasks = job.build, deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, *task):
        self.tasks.append(task)

    def answer(self, seconds):
        return (self.tasks[0][0], self.build(*self.tasks.popleft())) if self.tasks else None


@pytest.fixture
def small_space(monkeypatch):
    """Six schedules, built in this process and with no NVRTC."""
    design = designer({"y": (2, 4), "x": (8, 16, 32)})
    monkeypatch.setattr(Designer, "design", design)
    monkeypatch.setattr(tuner, "automatic", lambda p, target: Variants(p, design({}).schedule, target.arch))
    monkeypatch.setattr(tuner, "Workers", InProcess)
    monkeypatch.setattr(nvrtc, "why_no_compiler", lambda _: "not here")


@pytest.fixture
def gpu(monkeypatch, small_space):
    """The simulator passes for a GPU, on which a tile takes `gpu.time(y, x)`. The automatic one is 4 x 16."""

    class Array(np.ndarray):
        def get(self):
            return np.array(self)

    def timed(call):
        gpu.timed.append(call.func.schedule)
        return gpu.time(**tile_of(call.func.schedule))

    gpu = SimpleNamespace(time=lambda y, x: 100.0 + y + abs(x - 32), timed=[], wait=lambda: None)
    timing = SimpleNamespace(
        random_array=lambda shape, dtype, low, high, seed: whole(shape, dtype, seed).view(Array),
        sets_past_the_cache=lambda _: 2,
        scribble=lambda array: array.fill(85),
        elements_at=np.take,
        sample_microseconds=lambda _: 1.0,
        queued_microseconds=lambda calls, _: timed(calls[0]),
        quickest_copy_microseconds=lambda *_: 1.0,
        multiply_adds_a_microsecond=lambda: 3e7,
        wait=lambda: gpu.wait(),
    )
    pretended = replace(SIMULATOR, device="cuda", card=lambda _: CARD, timing=lambda: timing)
    monkeypatch.setitem(TARGETS, "cuda", pretended)
    return gpu


def test_the_fastest_is_found_stored_and_then_compiled(gpu):
    inputs = arguments((24, 40))
    before = {name: array.copy() for name, array in inputs.items()}
    found = sc.tune(correlation(), inputs)
    assert (found.schedule, found.microseconds, found.automatic_microseconds) == (S.tile(y=2, x=32), 102, 120)
    assert found.counts == {"ranked": 6, "pruned": 0, "refused": 0, "wrong": 0} and found.sizes == SIZES
    assert "102 microseconds" in str(found) and "model" not in found._repr_html_() and found.path.exists()
    assert sc.compile(correlation()).schedule == found.schedule
    np.testing.assert_equal(found.kernel(**inputs), sc.reference(correlation(), **inputs))
    np.testing.assert_equal(inputs, before)


def test_a_lucky_first_time_does_not_win(gpu):
    steady = gpu.time
    gpu.time = lambda y, x: 60 if (y, x) == (4, 8) and gpu.timed.count(S.tile(y=4, x=8)) == 1 else steady(y, x)
    assert sc.tune(correlation(), sizes=SIZES).microseconds == 102


def test_tuning_again_keeps_a_better_record_even_when_the_card_is_slower(gpu):
    own, steady = S.tile(y=1, x=32), gpu.time
    found = sc.tune(correlation(), sizes=SIZES, schedules={"own": own, "vast": S.tile(y=64, x=64)})
    assert found.schedule == own and found.counts["refused"] == 1 and "4096 threads" in found.problems[0]
    gpu.time = lambda y, x: 2 * steady(y, x)
    again = sc.tune(correlation(), sizes=SIZES)
    assert (again.schedule, again.microseconds, again.path) == (own, 202, found.path)


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_wrong_schedule_is_dropped_untimed_and_reported(gpu, monkeypatch, on_gpu):
    def shifted(self, straight, real=View.read):
        return real(self, [position + 1 for position in straight])

    monkeypatch.setattr(View, "read", shifted)
    with pytest.warns(RuntimeWarning) as said:
        found = sc.tune(correlation(), sizes=SIZES, schedules=[TILED], device="cuda" if on_gpu else "simulator")
    assert found.counts["wrong"] == 1 and found.schedule != TILED and TILED not in gpu.timed
    assert found.problems[0].startswith(f"wrong: {TILED}") and "wrong result" in str(said[-1].message)
    if on_gpu:
        assert not sc.tune(correlation(), sizes=SIZES, schedules=[TILED], tolerance=10).problems and TILED in gpu.timed


def test_a_kernel_that_writes_nothing_does_not_pass_on_the_last_ones_result(gpu, monkeypatch):
    def idle(self, *given, real=SimulatedRunner.__call__):
        return None if self._variants.schedule == S.tile(y=2, x=32) else real(self, *given)

    monkeypatch.setattr(SimulatedRunner, "__call__", idle)
    with pytest.warns(RuntimeWarning, match="wrong result"):
        assert sc.tune(correlation(), sizes=SIZES).schedule == S.tile(y=4, x=32)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_interrupt_or_a_dead_gpu_keeps_the_best_so_far(gpu, error):
    def time(y, x, steady=gpu.time):
        if len(gpu.timed) == 5:
            gpu.wait = lambda: 1 / 0
            raise error
        return steady(y, x)

    steady, gpu.time = gpu.time, time
    with pytest.warns(RuntimeWarning, match="best so far is in"), pytest.raises(error):
        sc.tune(correlation(), sizes=SIZES)
    best = min(gpu.timed[:4], key=lambda schedule: steady(**tile_of(schedule)))
    assert sc.compile(correlation()).schedule == best != gpu.timed[0]


def test_a_launch_that_fails_costs_only_its_candidate(gpu):
    gpu.time = lambda y, x, steady=gpu.time: steady(y, x) / (x != 32)
    found = sc.tune(correlation(), sizes=SIZES)
    assert found.schedule == S.tile(y=2, x=16) and found.counts["refused"] == len(found.problems) == 2


def test_with_no_gpu_the_model_ranks_and_says_so_and_no_gpu_takes_its_word(gpu):
    with pytest.warns(RuntimeWarning, match="ranks by the model"):
        found = sc.tune(correlation(), sizes={"H": 64, "W": 64}, schedules=[TILED], device="simulator")
    assert found.microseconds is found.automatic_microseconds is None and found.checked and found.speedup > 1
    assert "nothing was timed" in str(found) and not gpu.timed
    assert sc.compile(correlation(), device="simulator").schedule == found.schedule
    assert sc.compile(correlation()).schedule != found.schedule


def test_with_no_time_nothing_is_stored_and_it_says_so(gpu, records):
    with pytest.warns(RuntimeWarning, match="time ran out"):
        found = sc.tune(correlation(), sizes=SIZES, seconds=1e-6)
    assert found.schedule == S.tile(y=4, x=16) and found.microseconds is found.path is None and not records.exists()


def test_compare_shares_the_bench(gpu, monkeypatch):
    found = sc.compare(correlation(), [S.tile(y=2, x=8), TILED], **SIZES)
    assert [(row.right, row.microseconds) for row in found] == [(True, 126), (True, 132)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seconds": 0}, "above 0"),
        ({"seconds": math.nan}, "above 0"),
        ({"seconds": "10"}, "above 0"),
        ({"tolerance": -1}, "0 or more"),
        ({"workers": 0}, "1 or more"),
        ({"arrays": whole((9, 9))}, "in a dictionary"),
        ({"arrays": {"picture": whole((9, 9))}}, "unknown input 'picture'"),
        ({"arrays": {"image": whole((9, 9), "float64")}}, "declared float32"),
        ({"arrays": {"weights": whole((5, 5))}}, "missing size H, W"),
        ({"sizes": {"H": 0, "W": 9}}, "nothing to tune"),
        ({"sizes": SIZES, "schedules": [None]}, "dictionary of schedules"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(sc.ArgumentError, match=cause):
        sc.tune(correlation(), device="simulator", **options)


# The search, by a clock that only building and timing move.

LANDSCAPE = dict.fromkeys("abcdefghij", (1, 2, 3, 4, 5, 6))


def landscape(tile):
    """a and b help only together, c in two steps, h only far away, and any other change hurts."""
    a, b, c, h = (tile.pop(name) for name in "abch")
    time = 100 - 8 * (a == b == 3) + 10 * abs(a - b) + 3 * (a not in (2, 3)) + 2 * abs(c - 4) - 5 * (h == 6)
    return time + sum(abs(value - 2) for value in tile.values()) + (h not in (2, 6))


def run_contest(monkeypatch, seconds, seed=0, built=lambda tile, most: Built("ranked", modelled=1)):
    now = [0.0]

    def spend(seconds, value):
        now[0] += seconds
        return value

    def admit(schedule, made, best):
        def stopwatch():
            return spend(0.02, landscape(tile_of(schedule)))

        return Entry(schedule, made, stopwatch(), stopwatch, 0.02)

    monkeypatch.setattr(contest, "clock", lambda: now[0])
    pool = InProcess(SimpleNamespace(build=lambda schedule, most: spend(0.1, built(tile_of(schedule), most))), 16)
    found = contest.Contest(search := Search(designer(LANDSCAPE), seed), pool, 24, seconds)
    found.start(search.visit({}))
    found.run(SimpleNamespace(admit=admit, shares_cores=False), lambda: None)
    found.settle(seconds)
    return found, now[0]


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_a_best_that_is_four_changes_away_in_time(monkeypatch, seed):
    found, taken = run_contest(monkeypatch, 40, seed)
    assert found.winner().microseconds == 87 and 38 < taken <= 40


def test_single_steps_come_first():
    search = Search(designer(LANDSCAPE), 0)
    first = tile_of(search.visit({}))
    steps = [sum(abs(n - first[name]) for name, n in tile_of(search.propose()).items()) for _ in range(20)]
    assert steps == [1] * 20


def test_a_small_space_is_searched_whole_and_then_left():
    search = Search(designer({"a": (1, 2, 3), "b": (1, 2, 3), "c": (1, 2)}), 0)
    seen = set()
    for schedule in itertools.chain([search.visit({})], iter(search.propose, None)):
        search.tell(schedule, None if len(seen) % 2 else 1.0 + len(seen))
        seen.add(schedule)
    assert len(seen) == 18


def test_what_spills_or_is_far_slower_by_the_model_is_pruned_but_not_a_small_loss(monkeypatch):
    def built(tile, most):
        modelled = 1000 if tile["j"] > 2 else 200 if tile["h"] == 6 else 100
        return Built("pruned") if modelled > most else Built("ranked", None, None, modelled, 8 * (tile["c"] == 4))

    found, _ = run_contest(monkeypatch, 30, built=built)
    tiles = [tile_of(schedule) for schedule, fate in found.fates.items() if fate == "pruned"]
    assert {(tile["j"] > 2, tile["c"] == 4) for tile in tiles} - {(True, True)} == {(True, False), (False, True)}
    assert (tile_of(found.winner().schedule)["h"], tile_of(found.winner().schedule)["c"] % 2) == (6, 1)


def test_the_model_prefers_a_staged_filter_and_prunes_before_compiling(monkeypatch):
    monkeypatch.setattr(nvrtc, "why_no_compiler", lambda _: "not here")
    job = job_of(correlation(7), H=4096, W=4096)
    good, tiled, plain = (job.build(each, math.inf).modelled for each in (SCHEDULES[7], TILED, S))
    assert good < tiled < plain
    monkeypatch.setattr(Job, "_compile", lambda *_: pytest.fail("compiled"))
    assert job.build(S, 3 * good).fate == "pruned"


def test_only_weights_are_bound_ahead():
    schedule = S.stage("image", "global").stage("weights", "global")
    assert job_of(correlation(), **SIZES).steady(schedule) == {"weights"}
    assert job_of(correlation(), H=2, W=2).steady(schedule) == {"weights", "image"}


# The crop.


@settings(max_examples=40)
@given(st.data())
def test_a_crop_is_the_reference_at_its_places(data):
    func = data.draw(algorithms())
    pipeline, inputs = pipeline_of(func), data.draw(testing.inputs(func))
    want = sc.reference(func, **inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crop, "_MOST_ELEMENTS", data.draw(st.sampled_from([1, 20, 300])))
        found = crop.Crop(pipeline, given_sizes(pipeline, inputs["sizes"]), inputs)
    assert found.fault(want if pipeline.several else [want]) is None


@pytest.mark.parametrize("element", [(0, 0), (0, 1499), (999, 0), (999, 1499), (130, 130)])
def test_a_crop_holds_several_tiles_and_every_corner(element):
    pipeline, inputs = pipeline_of(func := separable(3, "wrap")), {"image": whole((1000, 1500)), "taps": whole(3)}
    found, result = (
        crop.Crop(pipeline, given_sizes(pipeline, {"H": 1000, "W": 1500}), inputs),
        sc.reference(func, **inputs),
    )
    result[element] += 1
    assert f"1 of {found._parts['blur'].elements.size} elements differ, the first at {element}" in found.fault([result])


def test_a_large_layer_of_fixed_sizes_has_a_small_crop():
    pipeline = pipeline_of(SHAPES["hd_3x3_b16"].func("float16"))
    places = crop._affordable(pipeline, {})[pipeline.output]
    assert 50_000 < math.prod(map(len, places)) < 110_000 and [axis[-1] for axis in places] == [15, 183, 319, 63]
    assert job_of(SHAPES["hd_3x3_b16"].func("float16"), "simulator").check_sizes() is None


def test_the_crop_of_a_long_filter_over_a_func_takes_little_memory(monkeypatch):
    monkeypatch.setattr(crop, "_MOST_STEPS", 10**7)
    rectified = library.elementwise(abs, sc.Input("signal", (1 << 18,), "float32"))
    pipeline = pipeline_of(library.correlate(rectified, sc.Input("taps", (255,), "float32")))
    tracemalloc.start()
    try:
        needed, most = crop._affordable(pipeline, {}), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    (outputs,), (read,) = needed.values()
    assert most < 20e6 and 10_000 < len(outputs) < 20_000
    np.testing.assert_equal(read, np.arange(1 << 18))


# The workers.


def test_a_worker_hands_back_all_that_running_needs_with_no_cache(monkeypatch, tmp_path):
    real = pytest.importorskip("cupy", reason="CuPy is not installed").cuda.nvrtc
    monkeypatch.setenv("SCHEDCONV_CACHE", os.path.join(os.devnull, "cache"))
    job, schedule = job_of(SHAPES["hd_3x3"].func("float16")), HALF["hd_3x3"]
    with workers.Workers(job, 1) as pool:
        pool.submit(schedule, math.inf)
        _, built = pool.answer(300)
    assert built.fate == "ranked" and pool._processes[0].poll() is not None
    program = unpack(built.lowered, job.pipeline).usual
    packer = Variants(pipeline_for(program.repacks[0]), S, job.arch).usual
    monkeypatch.setattr(real, "createProgram", lambda *_: pytest.fail("compiled again"))
    with in_hand(built.codes):
        for each in (program, packer):
            assert nvrtc.compile_cubin(print_cuda(each).text, each.target("sm_90")).startswith(b"\x7fELF")


def test_a_worker_that_dies_costs_one_candidate_and_one_that_cannot_start_is_an_error(monkeypatch):
    deep = pointwise(lambda a: sum((a * n for n in range(1500)), a), "int32")
    with workers.Workers(job := job_of(deep, N=64), 1) as pool:
        for n in range(3):
            pool.submit(S.tile(i=4096), math.inf)
            assert pool.answer(300)[1].problem == ("the process that was compiling it died" if n == 1 else None)
            if n == 0:
                pool._processes[0].kill()
    monkeypatch.setattr(sys, "executable", "no such python")
    with workers.Workers(job, 1) as pool, pytest.raises(sc.Error, match="could not start 'no such python'"):
        pool.submit(S, math.inf)
        pool.answer(300)


SCRIPT = """
import signal
import schedconv as sc
from schedconv.tools.tuner import contest, workers

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored

def start(real=workers._start):
    print((process := real()).pid, flush=True)
    return process

def rank(self, *given, real=contest.Contest._rank):
    real(self, *given)
    if self.starters <= self.fates.keys():
        print("judged", flush=True)

workers._start, contest.Contest._rank = start, rank
sc.tune(sc.load(BLUR).algorithm, sizes={"H": 40, "W": 40}, seconds=600, workers=1, device="simulator")
""".replace("BLUR", repr(str(ROOT / "examples/blur.conv")))


def alive(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return bool(status.strip()) and "Z" not in status


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_guard_leaves_no_worker_however_it_ends(tmp_path, records, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    with subprocess.Popen([sys.executable, script], env=environment, stdout=-1, stderr=-1, text=True) as process:
        worker = int(process.stdout.readline())
        assert process.stdout.readline() == "judged\n" and alive(worker)
        process.send_signal(ending)
        _, said = process.communicate(timeout=300)  # the worker holds the pipe open too
    assert any(not alive(worker) or time.sleep(0.1) for _ in range(600))
    assert len(list(records.glob("*/*"))) == said.count("KeyboardInterrupt") == (ending == signal.SIGINT)


def test_progress_shows_in_a_terminal_and_a_notebook_and_nowhere_else(monkeypatch, capsys):
    pytest.importorskip("rich")

    def show(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        with progress("tuning", 60) as draw:
            draw(1, "7 tried")

    show(sys.stderr)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    near, far = pty.openpty()
    with open(near, "rb", 0) as screen, open(far, "w") as terminal:
        show(terminal)
        assert b"7 tried" in screen.read(1 << 16)
    shown = []
    element = SimpleNamespace(update=lambda what, **_: shown.append(what))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: element))
    show(SimpleNamespace(parent_header={}))
    assert "7 tried" in shown[0]._repr_mimebundle_([], [])["text/plain"]


DENSE = library.conv_layer(
    sc.Input("image", (2, 40, 40, 64), "float16"), sc.Input("w", (32, 3, 3, 64), "float16"), padding=1, layout="NHWC"
)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("func", "sizes"),
    [
        (correlation(), {"H": 1001, "W": 2003}),
        (DENSE, {}),
        ((blur := separable(), library.elementwise(abs, blur)), SIZES),
    ],
    ids=["filter", "layer", "two outputs"],
)
def test_on_a_gpu(monkeypatch, func, sizes):
    pytest.importorskip("lark")
    left = iter(range(10))
    monkeypatch.setattr(Search, "propose", lambda self, real=Search.propose: next((real(self) for _ in left), None))
    found = sc.tune(func, sizes=sizes, seconds=300, workers=2)
    assert (
        found.counts["ranked"] > 1 and not found.problems and found.microseconds < 1.01 * found.automatic_microseconds
    )
    assert sc.compile(func).schedule == found.schedule
    assert sc.compare(func, [found.schedule], sizes=sizes, check=func is not DENSE)["0"].problem is None

"""The CPU as a device: when it is chosen, its compiler, its pool of threads, and the tools on it."""

import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from filters import correlation

import schedconv as sc
from schedconv import library, ndimage
from schedconv.cli import main
from schedconv.runtime import code, devices
from schedconv.runtime.cpu import compiler as compilers
from schedconv.runtime.cpu import pool

pytestmark = pytest.mark.cpu
S = sc.Schedule()
BLUR = correlation(5)
RANDOM = np.random.default_rng(0)
IMAGE, WEIGHTS = RANDOM.random((700, 901), np.float32), RANDOM.random((5, 5), np.float32)
START = f"""
import os, sys; sys.path[:] = {sys.path!r}
import numpy as np, schedconv as sc
from filters import correlation
kernel = sc.compile(correlation(5), device="cpu").bind(weights=np.ones((5, 5), "float32"))
image = np.arange(700 * 901, dtype="float32").reshape(700, 901) % 7
def threads(): return len(os.listdir("/proc/self/task"))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")


@pytest.fixture(autouse=True)
def usual_threads():
    yield
    sc.set_threads(None)


def printed(program, **environment):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | environment
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_with_no_gpu_calls_run_on_the_cpu_and_the_rest_is_cudas(usual_devices, tmp_path):
    kernel, cuda = sc.compile(BLUR).bind(weights=WEIGHTS), sc.compile(BLUR, device="simulator").bind(weights=WEIGHTS)
    np.testing.assert_allclose(kernel(image=IMAGE), sc.reference(BLUR, image=IMAGE, weights=WEIGHTS), rtol=1e-5)
    assert (kernel.device, kernel.arch, kernel.schedule, kernel.source) == ("cpu", "sm_90", cuda.schedule, cuda.source)
    assert str(kernel.report(H=64, W=64)) == str(cuda.report(H=64, W=64))
    assert kernel.export(tmp_path)[0].suffix == ".cu"
    assert kernel.profile(image=IMAGE).microseconds > 0 and "CPU" in kernel.profile(image=IMAGE).card.name
    with pytest.raises(sc.ScheduleError, match="4096 threads"):
        sc.compile(BLUR, S.tile(y=64, x=64))
    assert "LANES" in sc.compile(BLUR, S.tile(y=64, x=64), device="cpu").source


def test_a_call_makes_only_the_cpus_schedule(usual_devices, monkeypatch):
    asked, automatic = [], code.automatic
    monkeypatch.setattr(code, "automatic", lambda pipeline, goal: asked.append(goal.arch) or automatic(pipeline, goal))
    kernel = pickle.loads(pickle.dumps(sc.compile(correlation(7)).bind(weights=np.ones((7, 7), "float32"))))
    assert kernel(image=np.ones((9, 9), "float32"))[4, 4] == 49
    assert asked and all(arch.simd_bytes for arch in asked)


def test_bound_weights_are_packed_for_each_target_in_its_own_way(usual_devices):
    image, weights = sc.Input("image", (1, 6, 6, 16), "float16"), sc.Input("weights", (32, 3, 3, 16), "float16")
    func = library.conv_layer(image, weights, padding=1, layout="NHWC")
    arrays = {each.name: RANDOM.integers(-2, 3, each.shape).astype("float16") for each in (image, weights)}
    kernel, want = sc.compile(func).bind(weights=arrays["weights"]), sc.reference(func, **arrays)
    np.testing.assert_array_equal(kernel(image=arrays["image"]), want)
    np.testing.assert_array_equal(kernel.simulate(image=arrays["image"]).output, want)


def test_checks_still_take_the_simulator(usual_devices, monkeypatch):
    monkeypatch.setitem(devices.TARGETS, "cpu", replace(devices.TARGETS["cpu"], runner=None))
    sc.testing.check(BLUR, S.tile(y=8, x=8))
    assert sc.compare(BLUR, [S], H=16, W=16).limit_microseconds is None


def test_a_missing_or_failing_compiler_is_named(monkeypatch):
    found = compilers.compiler()
    with pytest.raises(sc.Error, match="could not build the generated C"):
        found.build("this is no C")
    monkeypatch.setattr(compilers, "find_compiler", lambda: None)
    with pytest.raises(sc.ArgumentError, match=r"no C compiler.*\[cpu\]"):
        sc.compile(BLUR, device="cpu")


def test_a_broken_cc_is_passed_over(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler --flag")
    assert compilers.find_compiler.__wrapped__().macros


def test_the_cache_tells_processors_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDCONV_CACHE", str(tmp_path))
    found = compilers.compiler()
    for each in (found, found, replace(found, macros=found.macros + "#define __NEWER__ 1\n")):
        each.build("int one(void) { return 1; }")
    assert len(list(tmp_path.iterdir())) == 2


def test_results_do_not_depend_on_the_number_of_threads():
    y, x = sc.axes(y=700, x=901)
    total = sc.Func("total")
    total[()] = sc.sum(
        library.correlate(sc.Input("image", IMAGE.shape, "float32"), sc.Input("weights", (5, 5), "float32"))[y, x],
        (y, x),
    )
    results = set()
    for count in (1, 2, 3, 7):
        sc.set_threads(count)
        assert sc.get_threads() == count
        made = (sc.compile(func, device="cpu")(image=IMAGE, weights=WEIGHTS) for func in (BLUR, total))
        results.add(b"".join(result.tobytes() for result in made))
    assert len(results) == 1


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2", 10**6])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(sc.ArgumentError, match="whole number from 1"):
        sc.set_threads(count)


def test_python_threads_share_a_kernel_and_the_pool():
    sc.set_threads(4)
    kernel = sc.compile(BLUR, device="cpu").bind(weights=WEIGHTS)
    images = [IMAGE[: 700 - 50 * n] + n for n in range(6)]
    want = [kernel(image=image) for image in images]
    with ThreadPoolExecutor(6) as threads:
        for got, each in zip(threads.map(lambda image: kernel(image=image), images * 20), want * 20):
            np.testing.assert_array_equal(got, each)


def test_a_call_releases_the_gil():
    """With a switch interval this long, the other thread runs only if the call lets it."""
    kernel, ticks, done = sc.compile(BLUR, S, device="cpu").bind(weights=WEIGHTS), [], threading.Event()
    out, interval = kernel(image=IMAGE), sys.getswitchinterval()

    def tick():
        while not done.wait(1e-4):
            ticks.append(1)

    sys.setswitchinterval(100)
    try:
        (other := threading.Thread(target=tick)).start()
        for _ in range(2000):
            before = len(ticks)
            kernel(image=IMAGE, out=out)
            if moved := len(ticks) > before:
                break
    finally:
        done.set()
        sys.setswitchinterval(interval)
    other.join()
    assert moved


@on_linux
def test_small_work_starts_no_thread_and_a_forked_child_starts_its_own():
    program = """
sc.set_threads(3)
from schedconv.runtime.cpu.pool import POOL
kernel(image=image[:20, :20]); print(POOL._size - 1)
want = kernel(image=image); print(POOL._size - 1, flush=True)
if not (child := os.fork()):
    print((kernel(image=image) == want).all(), threads(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print((kernel(image=image) == want).all())"""
    assert printed(START + program, OMP_NUM_THREADS="1") == ["0", "2", "True", "3", "True"]


@on_linux
def test_idle_threads_sleep():
    sc.set_threads(3)
    sc.compile(BLUR, device="cpu")(image=IMAGE, weights=WEIGHTS)
    workers = [pool._Worker.from_address(address) for address in pool.POOL._shared.workers[:2]]
    for _ in range(1000):
        if all(worker.state == 1 for worker in workers):  # which is ASLEEP
            return
        time.sleep(0.01)
    pytest.fail("they are still awake")


@on_linux
def test_the_default_follows_the_mask_and_the_environment():
    cores, ask = pool.usable_cores(), "import schedconv as sc; print(sc.get_threads())"
    one = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert printed(one + ask, OMP_NUM_THREADS="8") == printed(ask, OMP_NUM_THREADS="1,4") == ["1"]
    assert printed(ask, OMP_NUM_THREADS="many") == [str(cores)]


def test_a_thread_may_make_the_first_call_after_the_main_one_has_ended():
    program = """
import threading, time, schedconv as sc
first, second, (i,) = sc.Func("first"), sc.Func("second"), sc.axes(i=3)
first[i] = i * i
second[i] = first[2 - i] + 1
def work():
    threading.main_thread().join()
    time.sleep(0.05)
    print(*sc.compile(second, sc.Schedule().on(first).compute_root(), device="cpu")())
threading.Thread(target=work).start()"""
    assert printed(program) == ["5", "2", "1"]


def test_a_drop_in_needs_no_gpu(usual_devices):
    with ndimage.watch() as kernels:
        got = ndimage.uniform_filter(np.full((40, 50), 7, "uint8"), 3)
    assert (got == 7).all() and {kernel.device for kernel in kernels} == {"cpu"}


def test_the_report_tells_what_changes_nothing_and_what_is_slow():
    def report(schedule):
        return sc.compile(BLUR, schedule, device="cpu", arch="avx2").report(H=960, W=1024)

    block = S.tile(y=12, x=256).per_thread(y=3, x=32).vectorize("x")
    good = report(block.place("weights", "constant").stage("image", "shared", copy="async"))
    (kernel,) = good.launches
    assert (kernel.tasks, kernel.scratch_bytes, kernel.lanes, kernel.accumulators) == (320, 16 * 272 * 4, 8, 12)
    assert (kernel.executed_flops, kernel.vectorized, kernel.gathered) == (good.flops, 1, 0)
    assert good.ignored == ('place("weights", "constant")', 'copy= of stage("image", "shared", copy="async")')
    assert not good.warnings and "change nothing" in str(good)
    for schedule, warning in {
        S.blocks("y"): "not in vectors",
        S.tile(y=8, x=256).per_thread(x=4): "lane by lane",
        S.tile(y=8, x=256): "waits for the last",
        S.tile(y=8, x=256).per_thread(y=8, x=32).vectorize("x"): "holds 32 vectors",
        S.tile(y=960, x=1024).stage("image", "shared"): "more than a core's cache",
    }.items():
        assert warning in " ".join(report(schedule).warnings)


def test_compare_times_schedules():
    table = sc.compare(BLUR, {"plain": S, "wide": S.tile(y=4, x=2048), "bad": S.tile(z=1)}, device="cpu", H=99, W=301)
    assert [row.right for row in table] == [True, True, None] and table["wide"].microseconds > 0
    assert "accumulators" in str(table) and "refused" in str(table)


def test_compare_does_not_time_cuda_on_the_cpu():
    table = sc.compare(BLUR, [S], device="cpu", arch="sm_86", check=False, H=16, W=16)
    assert table.limit_microseconds is None and table.rows[0].report.card.arch == "sm_86"


def test_compare_says_that_an_empty_call_is_empty():
    (n,) = sc.sizes("N")
    twice, (i,) = sc.Func("twice"), sc.axes(i=n)
    twice[i] = sc.Input("values", (n,), "float32")[i] * 2
    with pytest.raises(sc.ArgumentError, match="twice is empty"):
        sc.compare(twice, [S], device="cpu", check=False, N=0)


def test_the_tuner_stores_a_schedule_that_only_the_cpu_takes(records, usual_devices):
    func, sizes = correlation(3), {"H": 120, "W": 200}
    found = sc.tune(func, sizes=sizes, seconds=12, device="cpu", workers=2)
    assert found.microseconds > 0 and found.counts["ranked"] > 1 and not found.counts["wrong"] and found.path
    assert sc.compile(func, device="cpu", sizes=sizes).schedule == found.schedule != sc.compile(func).schedule


def test_the_command_line_shows_reports_and_exports_c(tmp_path, capsys, request):
    file = str(request.config.rootpath / "examples/blur.conv")
    for words, shown in (
        (["show"], "f32v"),
        (["report", "H=64", "W=64"], "tasks"),
        (["export", "-o", str(tmp_path)], ".c\n"),
    ):
        assert not main([words[0], file, *words[1:], "--device", "cpu"])
        assert shown in capsys.readouterr().out

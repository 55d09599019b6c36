"""Long chains of kernels: one block of temporaries, one graph, weights held once, and lowering kept on disk."""

import gc
import os
import pickle
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from filters import whole

import schedconv as sc
from schedconv import cache, library
from schedconv.codegen import variants
from schedconv.lower.arena import plan_arena
from schedconv.runtime.cuda import nvrtc

S = sc.Schedule()


def chain(count=12, place=None, again=4):
    """Each link is a kernel. The fourth is read again at the end."""
    (W,) = sc.sizes("W")
    links, taps = [sc.Input("values", (W,), "int32")], sc.Input("taps", (3,), "int32")
    (x, k), schedule = sc.axes(x=W, k=3), S.place(taps, place) if place else S
    for n in range(count):
        link = sc.Func(f"link{n}")
        total = sc.sum(sc.border(links[-1], "wrap")[x + k - 1] * taps[k], k, "int32") % 97
        link[x] = total + links[again][x] if n == count - 1 else total
        links.append(link)
        schedule = schedule.on(link).tile(x=64)
    return links[-1], schedule


CHAIN, TILED = chain()
TAPS = np.int32([1, 2, -3])


def case(seed, length=300):
    values = whole((length,), "int32", seed=seed)
    return values, sc.reference(CHAIN, values=values, taps=TAPS)


def test_temporaries_share_memory_but_never_while_both_are_live(device):
    kernel, (values, want) = sc.compile(CHAIN, TILED, device=device), case(0, 1280)
    np.testing.assert_array_equal(kernel(values=values, taps=TAPS), want)
    assert kernel.profile(values=values, taps=TAPS).temporary_bytes == 3 * values.nbytes


def test_an_arena_of_uneven_parts_has_no_overlap():
    random, (x,) = np.random.default_rng(0), sc.axes(x=1)
    for _ in range(20):
        funcs, schedule = [sc.Input("values", (1,), "int32")], S
        for n in range(9):
            func, (x,) = sc.Func(f"f{n}"), sc.axes(x=int(random.integers(1, 900)))
            func[x] = funcs[-1][0] + funcs[random.integers(len(funcs))][0] + x
            funcs, schedule = [*funcs, func], schedule.on(func).compute_root()
        program = sc.compile(func, schedule, device="simulator")._variants.usual
        arena = plan_arena(program, {}, ())
        for a, b in combinations(program.temporaries, 2):  # a is made first
            last_use = max(n for n, launch in enumerate(program.launches) if a in launch.arrays)
            apart = [
                arena.offsets[one.name] + one.nbytes <= arena.offsets[other.name] for one, other in ((a, b), (b, a))
            ]
            assert any(apart) or last_use < program.temporaries.index(b)
        assert arena.nbytes >= max(arena.offsets[each.name] + each.nbytes for each in program.temporaries)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDCONV_CACHE", str(tmp_path))
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *given: lowered.append(given) or lower(*given))
    return lowered


@pytest.mark.parametrize("schedule", [None, TILED], ids=["automatic", "given"])
@pytest.mark.of_cuda
def test_a_large_algorithm_is_lowered_once_and_for_all(own_cache, device, schedule):
    first, (values, want) = sc.compile(CHAIN, schedule, device=device), case(0, 301)
    first(values=values, taps=TAPS)
    own_cache.clear()
    again = sc.compile(chain()[0], schedule, device=device)
    np.testing.assert_array_equal(again(values=values, taps=TAPS), want)
    assert not own_cache and (again.source, again.schedule, again.ir) == (first.source, first.schedule, first.ir)
    assert again.report(W=999).loaded == first.report(W=999).loaded


def test_another_algorithm_schedule_or_architecture_is_lowered_anew(own_cache):
    sc.compile(CHAIN, TILED, device="simulator")
    sc.compile(CHAIN, TILED.per_thread(x=2), device="simulator")
    sc.compile(CHAIN, TILED, device="simulator", arch="sm_86")
    sc.compile(chain(13)[0], TILED, device="simulator")
    assert len(own_cache) == 4


@pytest.mark.parametrize("what", ["mask", "border"])
def test_algorithms_that_differ_only_in_a_mask_or_a_gradients_border_are_kept_apart(own_cache, what):
    values, (x, k) = sc.Input("values", (4,), "float32"), sc.axes(x=4, k=5)
    for other in (False, True):
        func = sc.Func("f")
        if what == "mask":
            func[x] = sc.sum(values[x] * k, k, where=sc.constant([True] * 4 + [other], "mask")[k])
        else:
            func[x] = sc.sum(sc.border(values, "wrap" if other else "reflect")[x + k - 2], k)
            func = sc.gradient(func, values, values)
        for n in range(12):
            func, last = sc.Func(f"g{n}"), func
            func[x] = last[x] + n
        got = sc.compile(func, S, device="simulator")(values=[1, 10, 100, 1000])
        np.testing.assert_array_equal(got, sc.reference(func, values=[1, 10, 100, 1000]))


def test_algorithms_that_differ_only_in_a_shared_reduction_are_kept_apart(own_cache):
    def algorithm(shared):
        values, (x, i, j) = sc.Input("values", (5, 4), "int32"), sc.axes(x=5, i=4, j=3)
        func, top = sc.Func("f"), sc.max(values[x, j], j)
        func[x] = sc.sum(values[x, i], i) * top + (top if shared else sc.max(values[x, j], j))
        for n in range(12):
            func, last = sc.Func(f"g{n}"), func
            func[x] = last[x] + n
        return func

    elements = whole((5, 4), "int32")
    for func in map(algorithm, (True, False, True)):
        np.testing.assert_array_equal(
            sc.compile(func, S, device="simulator")(values=elements), sc.reference(func, values=elements)
        )
    assert len(own_cache) == 2


def test_asking_for_registers_leaves_the_code_of_many_kernels_in_the_cache():
    if reason := nvrtc.why_no_compiler("sm_90"):
        pytest.skip(reason)
    kept = sc.compile(CHAIN, TILED, device="simulator")._variants
    with cache.in_hand(codes := {}):
        assert len(nvrtc.usage_of_kernels(source := kept.source(kept.usual), "sm_90")) == 12
        count = len(codes)
        assert len(nvrtc.compile_kernels(source, "sm_90", range(12))) == 3 and len(codes) == count


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("damage", ["cut", "foreign"])
def test_a_kept_program_that_is_damaged_or_foreign_costs_only_a_lowering(own_cache, tmp_path, damage):
    source = sc.compile(CHAIN, TILED, device="simulator").source
    (path,) = tmp_path.iterdir()
    foreign = zlib.compress(pickle.dumps(Touch(tmp_path / "touched")))
    path.write_bytes(path.read_bytes()[:99] if damage == "cut" else cache.hashlib.sha256(foreign).digest() + foreign)
    assert sc.compile(CHAIN, TILED, device="simulator").source == source
    assert len(own_cache) == 2 and not (tmp_path / "touched").exists()


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture
def driver_calls(monkeypatch):
    from schedconv.runtime.cuda import graph

    names, call = [], graph.call_driver
    monkeypatch.setattr(graph, "call_driver", lambda name, *given: names.append(name) or call(name, *given))
    return names


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 12])
def test_kernels_that_start_early_see_all_that_came_before(cp, count):
    """Each call reads the last one's result, and its temporaries take the same bytes."""
    func, schedule = chain(count, again=1)
    results = []
    for kernel in (sc.compile(func, schedule), sc.compile(func, schedule.overlap())):
        values, taps = cp.asarray(np.arange(3000, dtype="int32")), cp.asarray(TAPS)
        for _ in range(40):
            values = kernel(values=values, taps=taps)
        results.append(values.get())
    np.testing.assert_array_equal(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [None, "constant", "parameter"])
def test_a_call_is_one_graph_launch_whatever_its_arrays(cp, driver_calls, place):
    kernel, cases = sc.compile(*chain(place=place)), [case(seed) for seed in range(4)]
    results = [kernel(values=cp.asarray(values), taps=TAPS) for values, _ in cases]
    for result, (_, want) in zip(results, cases):
        np.testing.assert_array_equal(result.get(), want)
    assert driver_calls.count("cuGraphLaunch") == 4 and driver_calls.count("cuGraphAddKernelNode") == 12
    values, other = cases[0][0], np.int32([5, 0, 1])
    want = sc.reference(CHAIN, values=values, taps=other)
    np.testing.assert_array_equal(kernel(values=cp.asarray(values), taps=other).get(), want)
    np.testing.assert_array_equal(kernel(values=values, taps=other), want)


@pytest.mark.gpu
def test_bound_kernels_and_threads_take_turns_with_one_graph(cp):
    kernel = sc.compile(CHAIN, TILED)

    def work(seed):
        taps, values = np.int32([seed, 1, 2]), case(seed)[0]
        bound, stream = kernel.bind(taps=taps), cp.cuda.Stream(non_blocking=True)
        with stream:
            results = [bound(values=cp.asarray(values)) for _ in range(5)]
            stream.synchronize()
            return all((each.get() == sc.reference(CHAIN, values=values, taps=taps)).all() for each in results)

    assert work(0)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
def test_a_chain_joins_the_callers_own_graph(cp, driver_calls):
    kernel, (first, _), (second, want) = sc.compile(CHAIN, TILED).bind(taps=TAPS), case(0), case(1)
    with cp.cuda.Stream(non_blocking=True) as stream:
        out = kernel(values=(values := cp.asarray(first)))
        stream.begin_capture()
        kernel(values=values, out=out)
        captured = stream.end_capture()
        values[...] = cp.asarray(second)
        captured.launch(stream)
        stream.synchronize()
    np.testing.assert_array_equal(out.get(), want)
    assert driver_calls.count("cuGraphLaunch") == 1


@pytest.mark.gpu
def test_a_graph_ends_with_its_kernel(cp, monkeypatch):
    from cuda.bindings import driver

    ended = []
    for name in ("cuGraphDestroy", "cuGraphExecDestroy"):
        destroy = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda handle, n=name, real=destroy: ended.append((n, *real(handle))))
    sc.compile(CHAIN, TILED)(values=cp.asarray(case(0)[0]), taps=TAPS)
    gc.collect()
    assert sorted(ended) == [("cuGraphDestroy", 0), ("cuGraphExecDestroy", 0)]


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [True, False])
def test_weights_from_the_host_reach_the_gpu_only_packed(cp, on_host):
    image, weights = sc.Input("image", (1, 9, 9, 16), "float16"), sc.Input("weights", (24, 3, 3, 16), "float16")
    layer, data = library.conv_layer(image, weights, layout="NHWC"), whole(weights.shape, "float16")
    schedule = S.tile(y=4, x=8, f=8).stage(weights, "global", order=(1, 2, 3, 0))
    bound, elements = (
        sc.compile(layer, schedule).bind(weights=data if on_host else cp.asarray(data)),
        whole(image.shape, "float16"),
    )
    assert isinstance(bound._bound["weights"], np.ndarray) == on_host
    want = sc.reference(layer, image=elements, weights=data)
    for _ in range(3):
        np.testing.assert_array_equal(bound(image=cp.asarray(elements)).get(), want)
    assert not any(plan.sent for plan in bound._code.runner._plans._values.values())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bound))(image=elements), want)


@pytest.mark.host
def test_the_gpus_tests_of_graphs_networks_and_transfers_pass_on_a_stand_in():
    tests = Path(__file__).parents[1]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stand_in", "-p", "no:cacheprovider", "-m", "gpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests / "support"), str(tests.parent), *sys.path])}
    files = (
        __file__,
        tests / "frontends/test_onnx.py",
        *(tests / f"runtime/test_{name}.py" for name in ("transfers", "launcher")),
    )
    done = subprocess.run([*command, *files], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout.split(" passed")[0].split()[-1]) >= 45, done.stdout

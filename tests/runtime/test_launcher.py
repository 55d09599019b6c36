"""Repeated calls, and the launcher under them. test_graphs.py runs these on the stand-in too."""

import gc
import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from filters import S, arguments, correlation, rolled, whole

import schedconv as sc

pytestmark = pytest.mark.gpu
TAPS, WIDTH = np.int32([1, 2, -3]), 300


@cache
def chain(count, place=None):
    """Each link is a kernel. The first link and the last are outputs."""
    (W,) = sc.sizes("W")
    links, taps = [sc.Input("values", (W,), "int32")], sc.Input("taps", (3,), "int32")
    (x, k), schedule = sc.axes(x=W, k=3), S.place(taps, place) if place else S
    for n in range(count):
        link = sc.Func(f"link{n}")
        link[x] = sc.sum(sc.border(links[-1], "wrap")[x + k - 1] * taps[k], k, "int32") % 97
        links.append(link)
        schedule = schedule.on(link).tile(x=64)
    return (links[1], links[-1]), schedule


def check(results, count, values, taps=TAPS):
    for result, want in zip(results, sc.reference(chain(count)[0], values=values, taps=taps), strict=True):
        np.testing.assert_array_equal(result.tolist(), want)


def drawn(seed):
    return whole((WIDTH,), "int32", seed=seed)


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cupy", "torch"])
def upload(request, cp):
    if request.param == "cupy":
        return cp.asarray
    if hasattr(cp, "STAND_IN") or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return lambda array: torch.from_numpy(array).cuda()


@pytest.fixture
def driver_calls(monkeypatch):
    from schedconv.runtime.cuda import graph

    names, call = Counter(), graph.call_driver
    monkeypatch.setattr(graph, "call_driver", lambda name, *given: names.update([name]) or call(name, *given))
    return names


class Run:
    """The arrays of one call of a chain's launcher."""

    def __init__(self, cp, launcher, seed, taps=TAPS):
        self.launcher, self.values, self.taps = launcher, drawn(seed), taps
        self.results = [cp.asarray(np.full(WIDTH, -1, "int32")) for _ in range(2)]
        self.inputs = {"values": cp.asarray(self.values), "taps": cp.asarray(taps)}
        self.scratch = cp.empty((launcher.scratch_bytes,), "uint8")

    def __call__(self, stream=0):
        arrays = [*(self.inputs[name] for name in self.launcher.names[:-2]), *self.results]
        self.launcher([array.data.ptr for array in arrays], self.scratch.data.ptr, stream)
        return self.results


@pytest.mark.parametrize("count", [3, 6], ids=["launches", "graph"])
@pytest.mark.parametrize("place", [None, "constant", "parameter"])
def test_a_launcher_takes_bare_addresses(cp, count, place):
    kernel = sc.compile(*chain(count, place))
    free, bound = (each._launcher({"W": WIDTH}, 0) for each in (kernel, kernel.bind(taps=TAPS)))
    assert free.names == ("values", "taps", "link0", f"link{count - 1}") and free.scratch_bytes >= 4 * WIDTH
    assert bound.names == ("values", "link0", f"link{count - 1}")
    runs = [Run(cp, free, 0, TAPS * 2), Run(cp, bound, 1), Run(cp, free, 2, TAPS * 3), Run(cp, bound, 3)]
    for run in runs:
        run()
    for run in runs:
        check(run.results, count, run.values, run.taps)
    runs[0].inputs["taps"][...] = cp.asarray(TAPS)  # the same address, with other values
    check(runs[0](), count, runs[0].values)


def test_a_launcher_checks_its_sizes_and_its_count_of_addresses(cp):
    kernel = sc.compile(*chain(3))
    with pytest.raises(sc.ArgumentError, match="missing size W"):
        kernel._launcher({}, 0)
    with pytest.raises(sc.ArgumentError, match=r"values has shape \(300,\)"):
        kernel.bind(values=drawn(0))._launcher({"W": 5}, 0)
    with pytest.raises(sc.ArgumentError, match="the bound arrays lie on GPU 0"):
        kernel.bind(taps=TAPS)._launcher({"W": 5}, 1)
    with pytest.raises(sc.ArgumentError, match='needs device="cuda"'):
        sc.compile(*chain(3), device="simulator")._launcher({"W": 5}, 0)
    with pytest.raises(TypeError, match="expected 4 addresses, not 1"):
        kernel._launcher({"W": 5}, 0)([0], 0, 0)


def test_a_launcher_passes_over_empty_outputs(cp):
    (N, M), first, second = sc.sizes("N M"), sc.Func("first"), sc.Func("second")
    i, j = sc.axes(i=N, j=M)
    first[i], second[j] = sc.Input("a", (N,), "int32")[i] + 1, sc.Input("b", (M,), "int32")[j] * 2
    kernel, b, out = sc.compile((first, second), S), cp.asarray(np.int32([1, 2])), cp.empty((2,), "int32")
    kernel._launcher({"N": 0, "M": 0}, 0)([0, 0, 0, 0], 0, 0)
    kernel._launcher({"N": 0, "M": 2}, 0)([0, b.data.ptr, 0, out.data.ptr], 0, 0)
    assert out.tolist() == [2, 4]


@pytest.mark.parametrize("kind", ["repack", "tensor map"])
def test_a_launcher_repacks_and_maps_the_arrays_of_each_call(cp, kind):
    blur = correlation(5, "reflect")
    if kind == "tensor map" and int(sc.compile(blur, S).arch[3:]) < 90:
        pytest.skip("the card has no bulk copies")
    schedule = S.stage("weights", "global", order=(1, 0)) if kind == "repack" else rolled()
    launcher = sc.compile(blur, schedule)._launcher({"H": 40, "W": 128}, 0)
    assert bool(launcher.scratch_bytes) == (kind == "repack")
    scratch, held = cp.empty((launcher.scratch_bytes,), "uint8"), []
    for scale in (1, 2):
        data = {name: array * scale for name, array in arguments((40, 128)).items()}
        held.append(arrays := [*(cp.asarray(data[name]) for name in launcher.names[:2]), cp.empty((40, 128), "f")])
        launcher([array.data.ptr for array in arrays], scratch.data.ptr, 0)
        np.testing.assert_array_equal(arrays[2].get(), sc.reference(blur, **data))


@pytest.mark.parametrize("sets", [1, 3, 8, 9, 20])
def test_addresses_that_come_round_get_graphs_of_their_own(cp, driver_calls, sets):
    launcher = sc.compile(*chain(6)).bind(taps=TAPS)._launcher({"W": WIDTH}, 0)
    runs = [Run(cp, launcher, seed) for seed in range(sets)]
    for run in runs * 2:
        run()
    assert driver_calls["cuGraphInstantiate"] <= 8
    driver_calls.clear()
    for run in runs:
        run.results[1][...] = -1
        run()
    assert sets > 8 or driver_calls == {"cuGraphLaunch": sets}
    for run in runs:
        check(run.results, 6, run.values)


def test_a_new_address_rewrites_only_its_own_nodes(cp, driver_calls):
    run = Run(cp, sc.compile(*chain(6)).bind(taps=TAPS)._launcher({"W": WIDTH}, 0), 0)
    held = [cp.asarray(drawn(seed)) for seed in range(4)]
    run()
    driver_calls.clear()
    for seed, values in enumerate(held):
        run.inputs["values"] = values
        check(run(), 6, drawn(seed))
    assert driver_calls == {"cuGraphExecKernelNodeSetParams": 4, "cuGraphLaunch": 4}


def test_a_rewrite_that_fails_leaves_no_wrong_graph(cp, monkeypatch):
    from schedconv.runtime.cuda import graph

    launcher = sc.compile(*chain(6)).bind(taps=TAPS)._launcher({"W": WIDTH}, 0)
    first, second, call, left = Run(cp, launcher, 0), Run(cp, launcher, 1), graph.call_driver, [0, 0]
    first()
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(graph, "call_driver", lambda *given: left.pop() or call(*given))
        second()
    check(second(), 6, second.values)
    first.results[1][...] = -1
    check(first(), 6, first.values)


@pytest.mark.parametrize("place", [None, "constant"])
def test_threads_and_streams_share_a_launcher(cp, place):
    launcher = sc.compile(*chain(6, place))._launcher({"W": WIDTH}, 0)

    def work(seed):
        with cp.cuda.Stream(non_blocking=True) as stream:
            runs = [Run(cp, launcher, seed + n, TAPS + seed) for n in range(3)]
            for run in runs * 4:
                run(stream.ptr)
            stream.synchronize()
            for run in runs:
                check(run.results, 6, run.values, run.taps)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("place", [None, "constant", "parameter"])
def test_a_captured_launcher_outlives_its_kernel(cp, place, bound):
    kernel = sc.compile(*chain(6, place))
    launcher = (kernel.bind(taps=TAPS) if bound else kernel)._launcher({"W": WIDTH}, 0)
    with cp.cuda.Stream(non_blocking=True) as stream:
        run = Run(cp, launcher, 0)
        stream.begin_capture()
        run(stream.ptr)
        captured = stream.end_capture()
        assert run.results[1].tolist() == [-1] * WIDTH
        kernel(values=run.inputs["values"], taps=TAPS * 5)
        del kernel, launcher, run.launcher
        gc.collect()
        run.inputs["values"][...] = cp.asarray(drawn(1))
        captured.launch(stream)
        stream.synchronize()
        check(run.results, 6, drawn(1))


def test_a_repeated_call_with_several_outputs_takes_the_short_way(upload, monkeypatch):
    kernel, spare = sc.compile(*chain(6)).bind(taps=TAPS), [upload(drawn(0)) for _ in range(2)]
    outs = [None, tuple(spare), (None, spare[0]), [spare[1], None]]
    for out in outs:
        kernel(values=upload(drawn(0)), out=out)
    with monkeypatch.context() as patch:
        patch.setattr("schedconv.runtime.cuda.gpu.Arguments", None)
        for seed, out in enumerate(outs, 1):
            results = kernel(values=upload(drawn(seed)), out=out)
            assert type(results) is tuple and all(each is None or each is got for each, got in zip(out or (), results))
            check(results, 6, drawn(seed))
    check(kernel(values=(values := upload(drawn(9))), out=(values, spare[0])), 6, drawn(9))
    with pytest.raises(sc.ArgumentError, match="share memory"):
        kernel(values=values, out=(spare[0], spare[0]))
    with pytest.raises(sc.ArgumentError, match="out= takes a tuple"):
        kernel(values=values, out=spare[:1])


@pytest.mark.parametrize("place", [None, "constant", "parameter"])
def test_bound_copies_that_take_turns_with_the_same_arrays_keep_their_own_values(upload, place):
    kernel, values, out = sc.compile(*chain(6, place)), upload(drawn(0)), (upload(drawn(0)), upload(drawn(0)))
    copies = [(kernel.bind(taps=TAPS + n), TAPS + n) for n in range(3)]
    for bound, taps in copies * 3:
        check(bound(values=values, out=out), 6, drawn(0), taps)
        check(kernel(values=values, taps=-taps, out=out), 6, drawn(0), -taps)


def test_bound_arrays_end_with_their_kernel_and_a_calls_arrays_with_the_call(cp):
    kernel, values = sc.compile(*chain(6)), cp.asarray(drawn(0))
    bound, references = kernel.bind(taps=TAPS), sys.getrefcount(values)
    for _ in range(3):
        bound(values=values)
    assert sys.getrefcount(values) == references
    kept = weakref.ref(bound._bound["taps"].array)
    del bound
    assert kept() is None


def test_a_repeated_call_does_no_more_for_more_kernels_and_bound_arrays(cp):
    def python_steps(count):
        (x,), total, schedule = sc.axes(x=4), sc.Input("values", (4,), "int32"), S
        for n in range(count):
            last, total = total, sc.Func(f"total{n}")
            total[x] = last[x] + sc.Input(f"w{n}", (4,), "int32")[x]
            schedule = schedule.on(total).compute_root().tile(x=32)
        kernel = sc.compile(total, schedule).bind(**{f"w{n}": np.ones(4, "int32") for n in range(count)})
        values, out, steps, tracing = cp.asarray(np.zeros(4, "int32")), cp.empty((4,), "int32"), [], sys.gettrace()

        def trace(frame, event, _):
            steps[-1] += frame.f_globals.get("__name__", "").startswith("schedconv.runtime.cuda")
            return trace

        kernel(values=values, out=out)
        try:
            for _ in range(8):  # an allocator may move the temporaries at first
                steps.append(0)
                sys.settrace(trace)
                kernel(values=values, out=out)
        finally:
            sys.settrace(tracing)
        assert out.tolist() == [count] * 4
        return min(steps)

    assert 0 < python_steps(5) == python_steps(8)

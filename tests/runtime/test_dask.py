"""Kernels on Dask arrays give the one-piece result, on threads and on a cluster, and compile once in each process."""

import functools
import inspect
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from filters import MODES, S, correlation, layer, pointwise, separable, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from random_algorithms import algorithms
from scipy import ndimage

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.codegen.variants import Variants
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.runtime import dask as chunks
from schedconv.runtime.cpu.compiler import why_no_compiler
from schedconv.runtime.dask import Reach
from schedconv.runtime.devices import TARGETS
from schedconv.runtime.kernel import _unpickled
from schedconv.runtime.target import Target

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
tokenize = dask.base.tokenize
H, W = sc.sizes("H W")


@st.composite
def chunked(draw, array, most=4):
    """Cut anywhere, and sometimes twice in one place."""
    edges = (sorted(draw(st.lists(st.integers(0, n), min_size=1, max_size=most - 1))) for n in array.shape)
    return da.from_array(array, tuple(tuple(np.diff([0, *e, n]).tolist()) for e, n in zip(edges, array.shape)))


def check(func, inputs, lazy, kernel=None):
    """With no kernel, the reference runs on each piece, which tests the cutting alone and is far quicker."""
    if kernel:
        results = kernel(**inputs | lazy)
    else:
        given, run = inputs | lazy, functools.partial(sc.reference, func)
        results = chunks.call_lazily(run, pipeline_of(func), given, None, None, given.pop("sizes", None))
    wanted = sc.reference(func, **inputs)
    pairs = list(zip(results, wanted, strict=True)) if isinstance(func, tuple) else [(results, wanted)]
    for (result, want), got in zip(pairs, dask.compute(*(result for result, _ in pairs), scheduler="sync")):
        assert isinstance(result, da.Array) and (result.shape, result.dtype) == (want.shape, want.dtype)
        assert_array_equal(got, want, strict=True)
    return results


def define(name, axes, value):
    func = sc.Func(name)
    func[axes] = value
    return func


@st.composite
def chains(draw):
    """Filters of one axis, each with its own border, footprint and rate, and a length at which all have outputs."""
    tensor, length = sc.Input("image", (W,), "int64"), draw(st.integers(1, 90))
    elements, tensors = length, []
    for n in range(draw(st.integers(1, 3))):
        taps, dilation, origin = draw(st.integers(1, 5)), draw(st.integers(-3, 3)), draw(st.integers(-6, 6))
        up, down = draw(st.sampled_from([(1, 1), (1, 1), (1, 1), (1, 2), (2, 1), (3, 2)]))
        extra = max(draw(st.sampled_from([0, 0, 0, -4, 1, 7])), 1 - elements)
        extent, elements = (((size + extra) * up + down - 1) // down for size in (tensor.shape[0], elements))
        x, k = sc.axes(x=extent, k=taps)
        element = sc.border(tensor, draw(st.sampled_from(MODES)), 3)[x * down // up + k * dilation + origin]
        if tensors and draw(st.booleans()):
            element -= sc.border(tensor, draw(st.sampled_from(MODES)))[x * down // up - origin]
        tensors.append(tensor := define(f"f{n}", x, sc.sum(element * (7 * k + 1), k)))
    return tuple(tensors) if draw(st.booleans()) else tensor, length


@settings(max_examples=250)
@given(chains(), st.data())
def test_any_chain_of_borders_is_cut_anywhere(chain, data):
    func, length = chain
    image = np.random.default_rng(0).integers(-999, 999, length)
    lazy = data.draw(chunked(image, 6) | st.integers(1, 9).map(lambda size: da.from_array(image, size)))
    check(func, {"image": image}, {"image": lazy})
    assert chunks.reaches(func, "image", {"W": length}) != [None]


def draw_case(data):
    func = data.draw(algorithms())
    inputs = data.draw(testing.inputs(func))
    names = [name for name in inputs if name == "image" or (name != "sizes" and data.draw(st.integers(0, 3)) == 3)]
    return func, inputs, {name: data.draw(chunked(np.asarray(inputs[name]), 3)) for name in names}


@settings(max_examples=80)
@given(st.data())
def test_any_algorithm_is_cut_or_taken_whole(data):
    check(*draw_case(data))


def test_compiled_kernels_give_the_one_piece_result(device):
    @settings(max_examples={"simulator": 6, "cpu": 3, "host": 2, "cuda": 25}[device])
    @given(st.data())
    def run(data):
        func, inputs, lazy = draw_case(data)
        check(func, inputs, lazy, sc.compile(func, device=device))

    run()


@pytest.mark.parametrize("mode", MODES)
def test_a_filter_longer_than_a_chunk_and_than_an_axis(mode):
    image, weights = whole((3, 40)), whole((9, 9), seed=1)
    kernel = sc.compile(correlation(9, mode, value=2), S.tile(y=4, x=32), device="simulator").bind(weights=weights)
    result = kernel(image=da.from_array(image, (2, 3)))
    assert result.chunks == ((2, 1), (3,) * 13 + (1,))
    assert_array_equal(result.compute(), ndimage.correlate(image, weights, mode=mode, cval=2))


def test_the_halo_is_the_footprint_and_no_more():
    image, (y, x, k) = sc.Input("image", (H, W, 3), "int32"), sc.axes(y=H, x=W, k=3)
    rows = define("rows", (y, x), sc.sum(sc.border(image, "nearest")[y + 2 * k - 1, x, k], k))
    both = define("both", (y, x), sc.sum(sc.border(rows, ("mirror", "wrap"))[y - k, x + k], k))
    sizes = {"H": 100, "W": 100}
    assert chunks.reaches(rows, "image", sizes) == [Reach(1, 3), Reach(), None]
    assert chunks.reaches(both, "image", sizes)[:2] == [Reach(3, 5), Reach(0, 2, True)]


def test_a_drop_in_maps_its_own_function_and_computes_only_what_is_asked_for():
    image, weights, seen = whole((60, 12)), whole((5, 5), seed=1), []

    def twice(piece):
        seen.append(piece.shape)
        return ndimage.correlate(ndimage.correlate(piece, weights, mode="wrap"), weights, "float64", "mirror")

    first, second = (chunks.reaches(correlation(5, m), "image", {"H": 60, "W": 12})[0] for m in ("wrap", "mirror"))
    result = chunks.map_pieces(twice, da.from_array(image, 6), [first + second, None], "float64")
    assert result.chunks == ((6,) * 10, (12,)) and not seen
    result[30:36].compute(scheduler="sync")
    assert seen == [(14, 12)]
    assert_array_equal(result.compute(), twice(image), strict=True)


def test_inputs_may_differ_in_chunks_and_kind_and_change_after_the_call():
    func = pointwise(lambda a, b, c: a + b * c, *["float32"] * 3)
    a, b, c = (whole(50, seed=seed) for seed in range(3))
    want, kernel = a + b * c, sc.compile(func, S, device="simulator")
    lazy = {"a": da.from_array(a, 25), "b": da.from_array(b.astype(">f4"), 15)}
    results = kernel(**lazy, c=c), kernel.bind(c=c)(**lazy), kernel(**lazy, c=c.tolist())
    c[...] = 0
    for result in results:
        assert result.chunks == ((15, 15, 15, 5),)
        assert_array_equal(result.compute(), want)


def test_outputs_follow_their_own_axes():
    image, scale, (y, x) = sc.Input("image", (H, W), "float32"), sc.Input("scale", (), "float32"), sc.axes(y=H, x=W)
    bayer = define("bayer", (x, y), sc.select(y % 2 == 0, image[y, x], -image[y, x]) * scale)
    outputs = bayer, define("largest", y, sc.max(image[y, x], x)), define("twice", (), scale * 2)
    inputs = {"image": whole((20, 9)), "scale": np.array(3, "float32")}
    lazy = {name: da.from_array(value, 5) for name, value in inputs.items()}
    results = check(outputs, inputs, lazy, sc.compile(outputs, S, device="simulator"))
    assert [result.chunks for result in results] == [((9,), (5,) * 4), ((5,) * 4,), ()]


def test_a_piece_may_lie_past_the_end_of_a_shorter_output():
    image, (x, inner) = sc.Input("image", (W,), "float32"), sc.axes(x=W, inner=W - 5)
    outputs = define("same", x, image[x]), define("valid", inner, image[inner] + image[inner + 5])
    results = check(outputs, {"image": whole(12)}, {"image": da.from_array(whole(12), 2)})
    assert [result.chunks for result in results] == [((2,) * 6,), ((2, 2, 2, 1),)]


def test_layers_are_cut_along_all_but_the_channels():
    inputs = {"image": whole((5, 12, 20)), "weights": whole((4, 5, 3, 3), seed=1)}
    lazy = {"image": da.from_array(inputs["image"], (2, 6, 8))}
    assert check(layer(), inputs, lazy).chunks == ((4,), (6, 6), (8, 8, 4))
    pooled = library.max_pool(layer(), 3, 2, layout="CHW")
    assert check(pooled, inputs, lazy).chunks == ((4,), (3, 2), (4, 4, 1))


def test_sizes_come_from_small_inputs_and_from_the_call():
    (K,) = sc.sizes("K")
    image, taps, (x, k) = sc.Input("image", (W + K - 1,), "int32"), sc.Input("taps", (K,), "int32"), sc.axes(x=W, k=K)
    valid = define("valid", x, sc.sum(image[x + k] * taps[k], k))
    inputs = {"image": whole(30, "int32"), "taps": whole(7, "int32"), "sizes": {"W": 24}}
    lazy = {"image": da.from_array(inputs["image"], 10), "taps": da.from_array(inputs["taps"], 2)}
    assert check(valid, inputs, lazy, sc.compile(valid, S, device="simulator")).chunks == ((10, 10, 4),)


@pytest.mark.parametrize("shape", [(0, 9), (9, 0), (1, 1)])
def test_arrays_with_no_element_or_one(shape):
    inputs = {"image": whole(shape), "weights": whole((5, 5))}
    check(correlation(), inputs, {"image": da.from_array(inputs["image"], 4)})


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda a, y, x, k: a[y, x] * x, "f computes with the value of x"),
        (lambda a, y, x, k: a[y, x] * W, "f computes with the value of W"),
        (lambda a, y, x, k: a[y, x] - sc.max(a[y, k], k), "f reduces over W"),
        (lambda a, y, x, k: a[y, W - 1 - x], r"f reads a\[y, .*\], which does not move in step"),
        (lambda a, y, x, k: a[y, x] - a[y, 0], r"f reads a\[y, 0\]"),
        (lambda a, y, x, k: sc.border(a, "wrap")[y, 2 * x], r"f reads a\[y, x \* 2\]"),
    ],
)
def test_an_axis_that_cannot_be_cut_is_taken_whole_and_a_large_piece_is_warned_of(value, cause):
    y, x, k = sc.axes(y=H, x=W, k=W)
    func, a = define("f", (y, x), value(sc.Input("a", (H, W), "float32"), y, x, k)), whole((8, 12))
    warned = pytest.warns(da.PerformanceWarning, match=f"192 B: it holds all of axis 1, since {cause}")
    with dask.config.set({"array.chunk-size": 100}), warned:
        assert check(func, {"a": a}, {"a": da.from_array(a, 4)}).chunks == ((4, 4), (12,))


@pytest.mark.parametrize("shape", [(12, 12), (H, H)])
def test_fixed_and_shared_lengths_are_taken_whole(shape):
    inputs = {"image": whole((12, 12)), "weights": whole((5, 5))}
    assert check(correlation(shape=shape), inputs, {"image": da.from_array(inputs["image"], 4)}).npartitions == 1


def test_bad_calls_are_refused_before_anything_is_computed():
    kernel = sc.compile(correlation(), S, device="simulator").bind(weights=whole((5, 5)))
    image = da.from_delayed(dask.delayed(pytest.fail)("computed"), (8, 8), "float32").rechunk(4)
    for arguments, message in [
        ({"image": image, "out": whole((8, 8))}, "lazy and takes no out="),
        ({"image": whole((8, 8)), "out": image}, "out is a Dask array"),
        ({"image": image, "stream": object()}, "drop stream="),
        ({"image": image.astype("float64")}, "image is float64, but image is declared float32"),
        ({"image": image[0]}, r"image has shape \(8,\)"),
        ({"image": image[image[:, 0] > 0]}, "unknown length on axis 0; call compute_chunk_sizes"),
        ({"image": da.ma.masked_less(image, 0)}, "masked array"),
        ({"image": image, "sizes": {"H": 9}}, "H = 9"),
    ]:
        with pytest.raises(sc.ArgumentError, match=message):
            kernel(**arguments)


def test_an_out_that_numpy_can_only_copy_is_refused():
    kernel, values = sc.compile(pointwise(lambda a: a * 2, "float32"), S, device="simulator"), whole(6)
    with pytest.raises(sc.ArgumentError, match="only a copy"):
        kernel(a=values, out=pytest.importorskip("zarr").zeros(6, dtype="float32"))
    kernel(a=values, out=SimpleNamespace(__array_interface__=(held := whole(6, seed=1)).__array_interface__))
    assert_array_equal(held, values * 2)


def python(program, **environment):
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root), str(root / "tests/support"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", f"import pickle, sys, schedconv as sc\nfrom filters import *\n{program}"]
    return subprocess.check_output(command, env=os.environ | environment | {"PYTHONPATH": path})


def test_names_are_the_same_in_any_process_and_differ_with_any_value():
    def name(weights, mode="wrap", value=0, schedule=S):
        kernel = sc.compile(correlation(40, mode, value=value), schedule, device="simulator").bind(weights=weights)
        return tokenize(kernel), kernel(image=da.ones((9, 9), dtype="float32", chunks=5)).name

    weights, changed = whole((40, 40)), whole((40, 40))
    changed[20, 20] += 1  # where a printed array has dots
    names = [name(weights), name(changed), name(weights, schedule=S.tile(x=32))]
    names += [name(weights, "constant", value) for value in (0.0, -0.0)]
    assert len({part for pair in names for part in pair}) == 10
    elsewhere = """kernel = sc.compile(correlation(40, "wrap"), S, device="simulator").bind(weights=whole((40, 40)))
kernel(image=whole((1, 1)))
assert "dask" not in sys.modules
import dask.array as da
print(kernel(image=da.ones((9, 9), dtype="float32", chunks=5)).name)"""
    assert python(elsewhere).decode().strip() == names[0][1]


def test_the_graph_holds_the_kernel_once_and_is_unpickled_with_no_lowering(monkeypatch):
    weights = whole((20, 20))
    kernel = sc.compile(correlation(20), S, device="simulator").bind(weights=weights)
    graph = kernel(image=da.ones((90, 90), dtype="float32", chunks=30)).dask
    assert sum(pickle.dumps(task).count(weights.tobytes()) for key, task in graph.items() if "ones" not in key[0]) == 1
    monkeypatch.setattr("schedconv.codegen.variants.lower", lambda *arguments: pytest.fail("lowered"))
    assert pickle.loads(pytest.importorskip("cloudpickle").dumps(graph)).keys() == graph.keys()


def test_a_kernel_that_arrives_again_is_not_lowered_again_and_keeps_its_own_weights(monkeypatch):
    image, weights = whole((5, 4, 4)), [whole((4, 5, 3, 3), seed=seed) for seed in range(2)]
    schedule = S.stage("weights", "global", order=(1, 2, 3, 0))
    sent = [pickle.dumps(sc.compile(layer(), schedule, device="simulator").bind(weights=one)) for one in weights]
    first = pickle.loads(sent[0])
    monkeypatch.setattr("schedconv.codegen.variants.lower", lambda *arguments: pytest.fail("lowered again"))
    for kernel, one in zip([first, pickle.loads(sent[1])], weights):
        assert_array_equal(kernel(image=image), sc.reference(layer(), image=image, weights=one))


def test_a_deep_expression_pickles():
    func = pointwise(lambda a: functools.reduce(lambda value, n: value * 3 + n, range(700), a), "int32")
    a, kernel = whole(5, "int32"), sc.compile(func, S, device="simulator")
    assert_array_equal(pickle.loads(pickle.dumps(kernel))(a=a), sc.reference(func, a=a))


@pytest.mark.filterwarnings("ignore:kernels run on the simulator")
def test_a_kernel_with_no_device_named_takes_the_device_and_the_card_that_it_finds(monkeypatch):
    def runner(variants):
        if variants.arch.number > 80:
            raise sc.ArgumentError("the GPU is sm_80")

    def have(gpu):
        reason = None if gpu else "there is none"
        a100 = Target("cuda", runner, why_missing=lambda: reason, card=lambda _: find_card("A100"))
        monkeypatch.setitem(TARGETS, "cuda", a100)

    def send(kernel, gpu):
        have(gpu)
        return pickle.loads(pickle.dumps(kernel))

    have(gpu=False)
    monkeypatch.setattr("schedconv.runtime.kernel._unpickled", inspect.unwrap(_unpickled))  # with no cache
    tiled, chosen = sc.compile(correlation(), S.tile(x=32)), sc.compile(correlation())
    named = sc.compile(correlation(), S, device="simulator")
    monkeypatch.setattr("schedconv.runtime.code.automatic", lambda pipeline, target: Variants(pipeline, S, target.arch))
    arrived = send(tiled, gpu=True)
    assert (tiled.device, arrived.device, arrived.arch, arrived.schedule) == (
        "simulator",
        "cuda",
        "sm_80",
        tiled.schedule,
    )
    assert send(chosen, gpu=True).schedule == S != chosen.schedule
    assert send(arrived, gpu=False).device == send(named, gpu=True).device == "simulator"


@pytest.mark.gpu
def test_kernels_pass_between_processes_with_a_gpu_and_without():
    image, weights = whole((9, 9)), whole((5, 5))
    here = sc.compile(correlation(), S.tile(x=32)).bind(weights=weights)
    program = f"""kernel = pickle.loads({pickle.dumps(here)!r})
made = sc.compile(correlation(), S.tile(x=32)).bind(weights=whole((5, 5)))
pickle.dump((kernel.device, kernel(image=whole((9, 9))), made), sys.stdout.buffer)"""
    there, result, made = pickle.loads(python(program, CUDA_VISIBLE_DEVICES=""))
    assert (here.device, there, made.device) == ("cuda", "simulator" if why_no_compiler() else "cpu", "cuda")
    for got in (result, made(image=image)):
        assert_array_equal(got, ndimage.correlate(image, weights, mode="constant"))


@pytest.mark.gpu
def test_cupy_chunks_stay_on_the_gpu():
    import cupy

    image, taps = whole((150, 200)), whole(5, seed=1)
    lazy = da.from_array(image, (64, 90)).map_blocks(cupy.asarray, meta=cupy.empty((0, 0), "float32"))
    result = sc.compile(separable(5, "wrap"), device="cuda")(image=lazy, taps=cupy.asarray(taps))
    got = result.compute()
    assert isinstance(result._meta, cupy.ndarray) and isinstance(got, cupy.ndarray)
    assert_array_equal(got.get(), sc.reference(separable(5, "wrap"), image=image, taps=taps))


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": quiet, "memory_limit": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=3, processes=True, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.of_cuda
def test_each_worker_lowers_and_builds_once(client, device):
    def count(device):
        import importlib
        import time

        def watch(module, name, step):
            module = importlib.import_module(f"schedconv.{module}")
            real = vars(module).setdefault(f"real_{name}", getattr(module, name))
            # The pause lets any other thread that would compile too get started.
            setattr(module, name, lambda *arguments: (sys.steps.append(step), time.sleep(0.2), real(*arguments))[-1])

        sys.steps = []
        watch("codegen.variants", "lower", "lower")
        builder = ("runtime.cuda.gpu", "Module") if device == "cuda" else ("runtime.simulator.runner", "HostProgram")
        watch(*builder, "build")

    client.run(count, device)
    schedule = S.tile(y=8, x=32).stage("image", "shared")  # its copy is wide only where rows are aligned
    image, kernel = whole((48, 131)), sc.compile(correlation(3, "reflect"), schedule, device=device)
    for seed, worker in enumerate([None, *client.nthreads()]):
        weights = whole((3, 3), seed=seed)
        result = kernel.bind(weights=weights)(image=da.from_array(image, (16, 41)))
        assert_array_equal(client.compute(result, workers=worker).result(), ndimage.correlate(image, weights))
    steps = ["lower"] if device == "simulator" else ["lower", "build"]
    assert list(client.run(lambda: sys.steps).values()) == [steps, steps]


@pytest.mark.filterwarnings("ignore:kernels run on the simulator")
def test_a_worker_is_killed_midway(client, tmp_path):
    def die_once(block, block_id=None, marker=tmp_path / "killed"):
        if block_id == (2, 2) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    image, taps, before = whole((50, 50)), whole(5, seed=1), set(client.run(os.getpid).values())
    lazy = sc.compile(separable(5, "wrap"), S.tile(y=8, x=32))(image=da.from_array(image, 10), taps=taps)
    result = client.compute(lazy.map_blocks(die_once, meta=lazy._meta)).result(timeout=200)
    assert_array_equal(result, sc.reference(separable(5, "wrap"), image=image, taps=taps))
    client.wait_for_workers(2, timeout=200)
    assert before - set(client.run(os.getpid).values()) == {int((tmp_path / "killed").read_text())}

"""Machines that are not at hand, played by the stand-in. test_cards.py runs these, in a process of their own."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from filters import TILED, S, arguments, correlation, separable
from products import layer, patches
from stand_in import CALLS, H100, MACHINE, Device, Stream, asarray, cuda

import schedconv as sc
from schedconv.runtime.cuda import device, driver, tensor_map
from schedconv.runtime.cuda.streams import IN_USE

BLUR, DATA = correlation(3), arguments((8, 32), 3)
WANT = sc.reference(BLUR, **DATA)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDCONV_CACHE", str(tmp_path))
    before = dict(vars(MACHINE))
    yield
    vars(MACHINE).update(before)
    CALLS.clear()
    for cached in (device.why_no_gpu, driver.driver_version, tensor_map.encode):
        cached.cache_clear()


def card(capability, kilobytes=99, **facts):
    return H100 | {"capability": capability, "MaxSharedMemoryPerBlockOptin": kilobytes << 10} | facts


def on(gpu, make, *given):
    with Device(gpu):
        return make(*given)


STREAMS = {
    "CuPy's": lambda stream: stream,
    "PyTorch's": lambda stream: SimpleNamespace(cuda_stream=stream.ptr, device_index=stream.device_id),
    "of no known GPU": lambda stream: SimpleNamespace(__cuda_stream__=lambda: (0, stream.ptr)),
    "the default": lambda _: Stream.null,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_calls_go_to_and_fro_between_the_streams_of_two_gpus(kind):
    kernel, streams = sc.compile(BLUR, TILED), [on(gpu, Stream) for gpu in (0, 1)]
    for gpu in (0, 1, 1, 0, 1):
        stream = STREAMS[kind](streams[gpu])
        result = kernel(image=on(gpu, asarray, DATA["image"]), weights=DATA["weights"], stream=stream)
        assert result.data.device_id == gpu and MACHINE.current == 0
        np.testing.assert_array_equal(result.get(), WANT)
    pointers = [0 if kind == "the default" else stream.ptr for stream in streams]
    assert [CALLS["launch on", gpu, pointers[gpu]] for gpu in (0, 1)] == [2, 3]


def test_an_input_is_held_until_its_own_gpu_is_done():
    MACHINE.busy, image = True, on(1, asarray, DATA["image"])
    sc.compile(BLUR, S)(image=image, weights=DATA["weights"], stream=on(1, Stream))
    assert any(array.array is image for *_, arrays in IN_USE.held for array in arrays)


def test_host_arrays_go_to_the_gpu_of_the_stream():
    stream = on(1, Stream)
    np.testing.assert_array_equal(sc.compile(BLUR, S)(**DATA, stream=stream), WANT)
    assert CALLS["launch on", 1, stream.ptr] == 1


@pytest.mark.parametrize("kind", ["CuPy's", "PyTorch's"])
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_stream_of_another_gpu_than_the_arrays_is_refused(kind, gpu):
    stream, image = STREAMS[kind](on(gpu, Stream)), on(1 - gpu, asarray, DATA["image"])
    with pytest.raises(sc.ArgumentError, match=f"stream= is of GPU {gpu}, and the arrays lie on GPU {1 - gpu}"):
        sc.compile(BLUR, S)(image=image, weights=DATA["weights"], stream=stream)


def test_an_array_is_packed_on_its_own_gpu():
    flipped = on(1, asarray, DATA["image"][::-1])[::-1]
    result = sc.compile(BLUR, S)(image=flipped, weights=on(1, asarray, DATA["weights"]))
    assert result.data.device_id == 1
    np.testing.assert_array_equal(result.get(), WANT)


@pytest.mark.parametrize("schedule", [S, TILED], ids=["global", "constant"])
def test_a_pinned_array_is_read_before_the_call_returns(schedule):
    kernel, image = sc.compile(BLUR, schedule), asarray(DATA["image"])
    for scale, pinned in enumerate((True, False, False, True), 1):  # the last repeats a call that was not pinned
        weights = DATA["weights"] * scale
        MACHINE.pinned = [weights] * pinned
        np.testing.assert_array_equal(kernel(image=image, weights=weights).get(), WANT * scale)


@pytest.mark.parametrize(
    ("version", "rows", "cleared"), [(12080, 1, True), (13010, 127, True), (13010, 128, False), (13020, 1, False)]
)
def test_the_map_of_a_small_array_is_mended_for_the_drivers_that_need_it(version, rows, cleared):
    MACHINE.driver = version
    words = np.frombuffer(tensor_map.encode(256, 4, (rows, 256), 256, (1, 4), (1, 1), 0), "uint64")
    assert (~words[1:]).tolist() == [cleared << 21] + [0] * 14


def test_a_card_that_hides_its_memory_clock_gets_an_automatic_schedule():
    MACHINE.gpus = [card(110, 227, MultiProcessorCount=20, MemoryClockRate=0, GlobalMemoryBusWidth=0)]
    kernel = sc.compile(BLUR)
    np.testing.assert_array_equal(kernel(**DATA), WANT)
    assert kernel.report(H=64, W=64).card.gigabytes_per_second == 273
    MACHINE.gpus = [card(90, 227, MultiProcessorCount=66, ClockRate=0)]
    assert device.present_card().teraflops == 66.9 / 2


@pytest.mark.parametrize(
    ("gpu", "arch", "target"),
    [
        (card(120), "sm_120", "sm_120"),
        (card(121), "sm_121", "compute_120"),
        (card(103, 227), "sm_103", "compute_100"),
        (card(88), "sm_86", "compute_86"),
        (card(91, 227), "sm_89", "compute_90"),
        (card(130), "sm_121", "compute_120"),
    ],
)
def test_a_card_that_nvrtc_or_the_table_lacks_runs_what_came_before_it(gpu, arch, target):
    MACHINE.gpus = [gpu]
    kernel = sc.compile(BLUR)
    np.testing.assert_array_equal(kernel(**DATA), WANT)
    assert kernel.arch == arch and CALLS[f"-arch={target}"] == 1


def test_a_kernel_that_a_newer_card_cannot_run_says_why():
    MACHINE.gpus = [card(130)]
    with pytest.raises(sc.ArgumentError, match=r'GPU is sm_130, which has no wgmma; compile it with arch="sm_121"'):
        sc.compile(layer(16, 16), patches(), arch="sm_90")
    large = S.tile(y=128, x=256).per_thread(y=8, x=8).stage("image", "shared")
    with pytest.raises(sc.ArgumentError, match=r"cannot give a block its \d+ bytes of shared memory"):
        sc.compile(BLUR, large, arch="sm_80")


def test_a_card_that_is_too_old_is_named():
    MACHINE.gpus = [card(70)]
    with pytest.raises(sc.ArgumentError, match="the GPU is sm_70, and must be sm_75 or later"):
        sc.compile(BLUR, device="cuda")
    with pytest.warns(RuntimeWarning, match="the GPU is sm_70"):
        assert sc.compile(BLUR).device == "simulator"


@pytest.mark.parametrize(("gpu", "why"), [(card(61), "older than sm_75"), (card(130, 48), "unknown")])
def test_a_card_that_cannot_serve_is_named_beside_one_that_can(gpu, why):
    MACHINE.gpus = [gpu, H100]
    with pytest.raises(sc.ArgumentError, match=f"GPU 0 is sm_{gpu['capability']}, which is {why}"):
        sc.compile(BLUR)
    assert on(1, sc.compile, separable()).arch == "sm_90"


@pytest.mark.parametrize("version", ["13.6.0", "14.1.9", "9.0.0rc1"])
def test_an_old_cupy_is_named_with_the_extra_of_its_own_build(monkeypatch, version):
    monkeypatch.setattr(sys.modules["cupy"], "__version__", version)
    with pytest.raises(sc.ArgumentError, match=rf"CuPy is {version}, and must be 14.2 or later; .*\[cuda12\]"):
        sc.compile(BLUR, device="cuda")


def test_missing_bindings_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(sc.ArgumentError, match=r"cuda-bindings is not installed; .*\[cuda12\]"):
        sc.compile(BLUR, device="cuda")


def test_an_old_nvrtc_is_named(monkeypatch):
    monkeypatch.setattr(cuda.nvrtc, "getVersion", lambda: (12, 4))
    with pytest.raises(sc.Error, match=r"NVRTC is 12.4, and must be 12.8 or later; .* pip install"):
        sc.compile(BLUR, S)(**DATA)

"""The runtime on a GPU: kinds of array, streams, graphs, constant memory and huge arrays."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filters import CONSTANT, TILED, S, arguments, correlation, pointwise, rolled, separable, sliding, whole

import schedconv as sc

pytestmark = pytest.mark.gpu
BLUR = correlation(5, "reflect")
DATA = arguments((96, 640))
WANT = sc.reference(BLUR, **DATA)


@pytest.fixture
def cp():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return torch


@pytest.fixture
def stall(cp):
    """Keeps the current CuPy stream busy for about 0.3 s, so that what is queued behind it is still pending."""
    code = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 500000000;); }'
    spin = cp.RawKernel(code, "spin")
    spin.compile()
    return lambda: spin((1,), (1,), ())


class Foreign:
    """An array of a library that we know only through DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(array)


@pytest.mark.parametrize("schedule", [S, TILED, rolled()], ids=["global", "constant", "parameter"])
def test_the_result_is_of_the_inputs_kind(cp, torch, schedule):
    kernel, image, weights = sc.compile(BLUR, schedule), DATA["image"], DATA["weights"]
    kinds = [cp.asarray, lambda a: torch.from_numpy(a).cuda(), lambda a: Foreign(cp.asarray(a)), torch.from_numpy]
    for kind in kinds:
        for other in (kind, np.asarray):
            result = kernel(image=kind(image), weights=other(weights))
            assert type(result) is type(kind(image))
            assert getattr(result, "is_cuda", None) == getattr(kind(image), "is_cuda", None)
            np.testing.assert_array_equal(getattr(result, "array", result).tolist(), WANT)
    np.testing.assert_array_equal(kernel(image=kinds[1](image), weights=cp.asarray(weights)).cpu(), WANT)


@pytest.mark.parametrize("place", ["constant", "parameter"])
@pytest.mark.parametrize("library", ["cupy", "torch", "torch on the host", "dlpack"])
def test_bfloat16_arrays(request, cp, library, place):
    def upload(array):
        if "torch" not in library:
            return cp.asarray(array)
        tensor = request.getfixturevalue("torch").from_numpy(array.astype("float32")).bfloat16()
        return tensor.cuda() if library == "torch" else tensor

    (i, j), scaled = sc.axes(i=4, j=6), sc.Func("scaled")
    scaled[i, j] = sc.cast(sc.Input("a", (4, 6), "bfloat16")[i, j] * sc.Input("w", (6,), "bfloat16")[j], "bfloat16")
    a, w, wrap = whole((4, 6), "bfloat16"), whole(6, "bfloat16", 1), Foreign if library == "dlpack" else lambda a: a
    want, kernel = sc.reference(scaled, a=a, w=w), sc.compile(scaled, S.place("w", place))
    np.testing.assert_array_equal(sc.reference(scaled, a=upload(a), w=upload(w)), want, strict=True)
    fixed = kernel.bind(w=wrap(upload(w)))
    for array in (upload(a), upload(a.T.copy()).T) * 2:
        for result in (kernel(a=wrap(array), w=w), fixed(a=wrap(array)), fixed.simulate(a=array).output):
            result = result.array if isinstance(result, Foreign) else result
            assert result.dtype == array.dtype and result.tolist() == want.tolist()
    for out in (upload(np.zeros_like(a)), upload(np.zeros_like(a.T, order="C")).T, np.zeros_like(a)):
        assert fixed(a=upload(a), out=out) is out and out.tolist() == want.tolist()


def test_timings_get_random_bfloat16_arrays():
    from schedconv.runtime.cuda.timing import random_array

    assert set(random_array((999,), np.dtype("bfloat16"), -1, 1, 0).get().tolist()) == {-1, 0, 1}


def test_device_arrays_in_any_layout(cp, torch):
    kernel, weights = sc.compile(BLUR, sliding()), DATA["weights"]
    flipped = cp.asarray(DATA["image"][::-1].copy())[::-1]
    np.testing.assert_array_equal(kernel(image=flipped, weights=cp.asarray(weights.T.copy()).T).get(), WANT)
    transposed, out = torch.from_numpy(DATA["image"].T.copy()).cuda().T, torch.zeros(640, 96, device="cuda").T
    with torch.no_grad():
        assert kernel(image=transposed.requires_grad_(), weights=weights, out=out) is out
    np.testing.assert_array_equal(out.cpu(), WANT)
    with pytest.raises(sc.ArgumentError, match="image is bfloat16, but image is declared float32"):
        kernel(image=transposed.bfloat16(), weights=weights)
    with pytest.raises(sc.ArgumentError, match="broadcast"):
        kernel(image=flipped, weights=weights, out=cp.broadcast_to(cp.zeros(640, "float32"), (96, 640)))
    with pytest.raises(sc.ArgumentError, match=r"out has shape \(3, 3\)"):
        kernel(image=flipped, weights=weights, out=cp.zeros((3, 3), "float32"))


@pytest.mark.parametrize("schedule", [S, TILED, rolled()], ids=["global", "constant", "parameter"])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_call_that_differs_a_little_from_the_last_is_not_taken_for_it(cp, torch, schedule, library):
    kernel, weights = sc.compile(BLUR, schedule), DATA["weights"]
    upload = cp.asarray if library == "cupy" else lambda a: torch.from_numpy(a).cuda()
    elements = upload(whole(64 * 64 + 4))
    image = elements[:-4].reshape(64, 64)
    variations = [image, elements[1:-3].reshape(64, 64), image.T, image.reshape(32, 128)]
    for array in variations * 2:
        for taps in (weights, weights.T, weights.astype(">f4"), weights * 2, upload(weights), upload(weights).T):
            want = sc.reference(BLUR, image=array, weights=taps)
            out, same = upload(np.zeros_like(want)), upload(np.float32(array.tolist()))
            np.testing.assert_array_equal(kernel(image=array, weights=taps).tolist(), want)
            assert kernel(image=array, weights=taps, out=out) is out
            np.testing.assert_array_equal(out.tolist(), want)
            np.testing.assert_array_equal(kernel(image=same, weights=taps, out=same).tolist(), want)
    with pytest.raises(sc.ArgumentError, match="image is int32"):
        kernel(image=upload(whole((64, 64), "int32")), weights=weights)
    with pytest.raises(sc.ArgumentError, match="out has shape"):
        kernel(image=image, weights=weights, out=image.reshape(32, 128))


def test_each_call_sees_its_own_scalar(cp):
    kernel = sc.compile(pointwise(lambda a: a * sc.Input("gain", (), "int8"), "int32"))
    for gain in (2, 3, True, 4.0, np.int8(5), cp.asarray(6, "int8"), 7):
        assert kernel(a=cp.ones(3, "int32"), gain=gain).tolist() == [int(gain)] * 3
    with pytest.raises(sc.ArgumentError, match="cannot hold 300"):
        kernel(a=cp.ones(3, "int32"), gain=300)


def test_kernels_bound_to_arrays_of_different_shapes_keep_apart(cp):
    kernel, weights = sc.compile(BLUR, TILED), cp.asarray(DATA["weights"])
    for image in (whole((40, 40)), whole((50, 30))) * 2:
        result = kernel.bind(image=image)(weights=weights)
        np.testing.assert_array_equal(result.get(), sc.reference(BLUR, image=image, weights=weights))


def test_a_call_takes_no_device_memory_beyond_its_output(cp):
    kernel, image = sc.compile(BLUR, rolled()), cp.asarray(DATA["image"])
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        result = kernel(image=image, weights=DATA["weights"])
        kernel(image=image, weights=DATA["weights"], out=result)
    assert pool.total_bytes() == result.nbytes


@pytest.mark.parametrize("schedule", [S, TILED, rolled()], ids=["global", "constant", "parameter"])
@pytest.mark.parametrize("on_host", [False, True])
def test_a_call_is_ordered_on_the_stream_and_does_not_wait(cp, stall, schedule, on_host):
    kernel, source = sc.compile(BLUR, schedule), cp.asarray(DATA["image"])
    weights = DATA["weights"] if on_host else cp.asarray(DATA["weights"])
    with cp.cuda.Stream(non_blocking=True) as stream:
        image = cp.zeros_like(source)
        kernel(image=image, weights=weights)
        stall()
        image[...] = source
        result = kernel(image=image, weights=weights)
        del image
        overwritten = cp.zeros_like(source)
        assert not stream.done
        np.testing.assert_array_equal(result.get(), WANT)
    assert not overwritten.any()


def test_inputs_may_be_dropped_after_a_call_on_a_given_stream(cp, torch, stall):
    kernel = sc.compile(BLUR, sliding())
    for upload, zeros in (
        (cp.asarray, cp.zeros),
        (lambda a: torch.from_numpy(a).cuda(), lambda s, _: torch.zeros(s).cuda()),
    ):
        for stream in (cp.cuda.Stream(non_blocking=True), torch.cuda.Stream()):
            ours = stream if isinstance(stream, cp.cuda.Stream) else cp.cuda.Stream.from_external(stream)
            image = upload(DATA["image"])
            kernel(image=image, weights=DATA["weights"], stream=stream)
            cp.cuda.Device().synchronize()
            with ours:
                stall()
            result = kernel(image=image, weights=DATA["weights"], stream=stream)
            assert not ours.done
            del image
            zeros(WANT.shape, "float32")
            ours.synchronize()
            np.testing.assert_array_equal(result.tolist(), WANT)


def test_each_librarys_current_stream_is_respected(cp, torch, stall):
    kernel = sc.compile(BLUR, S)
    source, weights = torch.from_numpy(DATA["image"]).cuda(), cp.asarray(DATA["weights"])
    image, late = torch.zeros_like(source), cp.zeros_like(weights)
    kernel(image=image, weights=late)
    cp.cuda.Device().synchronize()
    with torch.cuda.stream(theirs := torch.cuda.Stream()), cp.cuda.Stream(non_blocking=True):
        with cp.cuda.Stream.from_external(theirs):
            stall()
        image.copy_(source)
        stall(), stall()
        late[...] = weights
        np.testing.assert_array_equal(kernel(image=image, weights=late).cpu(), WANT)


@pytest.mark.parametrize("bound", [False, True])
def test_threads_and_streams_that_share_a_kernel_see_their_own_weights(cp, bound):
    kernel, image = sc.compile(BLUR, CONSTANT), cp.asarray(np.tile(DATA["image"], (8, 2)))
    want = cp.asarray(sc.reference(BLUR, image=image, weights=DATA["weights"]))

    def work(scale):
        with cp.cuda.Stream(non_blocking=True):
            weights = DATA["weights"] * scale
            given = {"weights": cp.asarray(weights) if scale % 2 else weights}
            call, given = (kernel.bind(**given), {}) if bound else (kernel, given)
            results = [call(image=image, **given) for _ in range(30)]
            return all(bool((result == want * scale).all()) for result in results)

    cp.cuda.Device().synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(1, 9)))


@pytest.mark.parametrize("schedule", [S, TILED, rolled()], ids=["global", "constant", "parameter"])
@pytest.mark.parametrize("weights_in", ["host", "device", "bound"])
def test_a_call_can_be_captured_in_a_graph(torch, schedule, weights_in):
    kernel, image = sc.compile(BLUR, schedule), torch.zeros(96, 640, device="cuda")
    weights = DATA["weights"].copy()
    given = {"weights": torch.from_numpy(weights).cuda() if weights_in == "device" else weights}
    call, given = (kernel.bind(**given), {}) if weights_in == "bound" else (kernel, given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call(image=image, **given)
    weights[...] = 0
    kernel(image=image, weights=weights)
    del kernel, call
    gc.collect()
    image.copy_(torch.from_numpy(DATA["image"]))
    graph.replay()
    np.testing.assert_array_equal(result.cpu(), WANT)


def test_a_graph_keeps_its_temporaries(cp):
    data = {"image": whole((64, 64)), "taps": whole(5)}
    kernel, on_gpu = sc.compile(separable()), {name: cp.asarray(array) for name, array in data.items()}
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = kernel(**on_gpu)
        graph = stream.end_capture()
        later = cp.full((64, 64), 7, "float32")
        graph.launch(stream)
        np.testing.assert_array_equal(result.get(), sc.reference(separable(), **data))
        assert (later == 7).all()


def test_more_than_two_billion_elements(cp):
    if cp.cuda.Device().mem_info[0] < 14 << 30:
        pytest.skip("needs 14 GiB of GPU memory")
    blur = correlation(3, "wrap", "uint8")
    image = cp.resize(cp.arange(251, dtype="uint8"), (40000, 54016))
    weights = whole((3, 3))
    result = sc.compile(blur, S.tile(y=8, x=64).stage("image", "shared", copy="bulk"))(image=image, weights=weights)
    for rows in ([39999, 0, 1], [39998, 39999, 0], [39800, 39801, 39802]):
        np.testing.assert_array_equal(result[rows[1]].get(), sc.reference(blur, image=image[rows], weights=weights)[1])


def test_calls_go_on_after_device_memory_ran_out(cp):
    kernel, image = sc.compile(BLUR, CONSTANT), cp.asarray(DATA["image"])
    pool, held = cp.cuda.MemoryPool(), []
    pool.set_limit(size=4 * WANT.nbytes)
    with cp.cuda.using_allocator(pool.malloc):
        with pytest.raises(MemoryError):
            for _ in range(5):
                held.append(kernel(image=image, weights=DATA["weights"]))
        held.clear()
        np.testing.assert_array_equal(kernel(image=image, weights=DATA["weights"]).get(), WANT)


def test_a_hundred_thousand_calls_leave_no_memory_behind(cp):
    kernel, image, stream = sc.compile(BLUR, CONSTANT), cp.asarray(DATA["image"]), cp.cuda.Stream(non_blocking=True)
    pool = cp.cuda.MemoryPool()

    def held_after(calls):
        with cp.cuda.using_allocator(pool.malloc):
            for n in range(calls):
                result = kernel(image=image, weights=DATA["weights"] * (n % 4), stream=stream if n % 8 == 7 else None)
        stream.synchronize()
        np.testing.assert_array_equal(result.get(), 3 * WANT)
        gc.collect()
        return pool.total_bytes(), sys.getallocatedblocks()

    (device_bytes, objects), (later_bytes, later_objects) = held_after(4_000), held_after(100_000)
    assert later_bytes <= device_bytes + 4 * WANT.nbytes and later_objects < objects + 1_000


def test_a_result_repeats_exactly(cp):
    kernel, image = sc.compile(BLUR, rolled()), cp.random.default_rng(0).standard_normal((512, 1024), "float32")
    first, *others = (kernel(image=image, weights=DATA["weights"] / 3) for _ in range(5))
    assert all((other == first).all() for other in others)


def test_an_architecture_newer_than_the_card_is_refused():
    if sc.compile(BLUR).arch == "sm_121":
        pytest.skip("none is newer than this card")
    with pytest.raises(sc.ArgumentError, match="this kernel is for sm_121"):
        sc.compile(pointwise(abs, "int8"), arch="sm_121")


@pytest.mark.parametrize("schedule", [S, TILED], ids=["global", "constant"])
def test_a_registered_array_may_be_changed_right_after_the_call(cp, stall, schedule):
    kernel, image, weights = sc.compile(BLUR, schedule), cp.asarray(DATA["image"]), DATA["weights"] * 2
    with cp.cuda.Stream(non_blocking=True):
        kernel(image=image, weights=weights).get()
        weights[...] = DATA["weights"]
        cp.cuda.runtime.hostRegister(weights.ctypes.data, weights.nbytes, 0)
        try:
            stall()
            result = kernel(image=image, weights=weights)
            weights[...] = 0
            np.testing.assert_array_equal(result.get(), WANT)
        finally:
            cp.cuda.runtime.hostUnregister(weights.ctypes.data)


def test_a_pinned_view_may_be_changed_right_after_the_call(cp, stall):
    kernel, weights = sc.compile(BLUR, S), cp.asarray(DATA["weights"])
    image = pytest.importorskip("cupyx").empty_pinned(WANT.shape, "float32")
    image[...] = DATA["image"]
    with cp.cuda.Stream(non_blocking=True):
        kernel(image=image, weights=weights).get()
        stall()
        result = kernel(image=image, weights=weights)
        image[...] = 0
        np.testing.assert_array_equal(result.get(), WANT)


@pytest.mark.parametrize("schedule", [TILED, rolled()], ids=["constant", "bulk"])
def test_a_card_that_nvrtc_does_not_know_runs_ptx(monkeypatch, schedule):
    monkeypatch.setattr("schedconv.runtime.cuda.launch.machine_arch", lambda: "sm_999")
    real = pytest.importorskip("cupy").cuda.nvrtc
    own = int(sc.compile(BLUR).arch.removeprefix("sm_"))
    known = [number for number in real.getSupportedArchs() if number <= own]
    monkeypatch.setattr(real, "getSupportedArchs", lambda: known)
    try:
        result = sc.compile(BLUR, schedule)(**DATA)
    except RuntimeError as error:
        if "UNSUPPORTED_PTX_VERSION" not in str(error):
            raise
        pytest.skip("the driver is older than NVRTC, as that of a card which NVRTC does not know never is")
    np.testing.assert_array_equal(result, WANT)


def test_calls_go_to_and_fro_between_two_gpus(cp):
    if cp.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    kernel = sc.compile(BLUR, TILED)
    for gpu in (0, 1, 1, 0):
        with cp.cuda.Device(gpu):
            image, stream = cp.asarray(DATA["image"][::-1].copy())[::-1], cp.cuda.Stream()
        result = kernel(image=image, weights=DATA["weights"], stream=stream)
        stream.synchronize()
        assert result.device.id == gpu
        np.testing.assert_array_equal(result.get(), WANT)

"""Ranks, binary morphology, interpolation, recursive filters and resampling, against SciPy."""

import inspect

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from imaging_cases import KINDS, LARGE, Call, calls
from scipy_cases import unscheduled, uploader, values

from schedconv import ndimage, signal

each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
SOS = scipy.signal.butter(4, 0.2, output="sos")
RANDOM = np.random.default_rng(0)


@pytest.fixture
def on_cpu():
    with ndimage.watch(device="cpu") as kernels:
        yield kernels


@pytest.mark.parametrize(("ours", "theirs"), [(ndimage, scipy.ndimage), (signal, scipy.signal)])
def test_the_signatures_are_scipys(ours, theirs):
    for name in set(ours.__all__) - {"watch"}:
        got, want = (inspect.signature(getattr(module, name)).parameters.values() for module in (ours, theirs))
        assert [(p.name, p.kind, p.default) for p in got] == [(p.name, p.kind, p.default) for p in want], name


@each_kind
def test_the_algorithms_give_scipys_results(kind):
    with unscheduled():
        for call in calls(kind, 300):
            call.check()


@pytest.mark.matrix
@each_kind
def test_the_kernels_give_scipys_results(device, kind):
    upload = uploader("cupy" if device == "cuda" else "numpy")
    with ndimage.watch(device=device):
        for call in calls(kind, {"cuda": 40, "cpu": 10}.get(device, 2), first=1000):
            call.check(upload)
        for call in calls(kind, {"cuda": 10, "cpu": 3}.get(device, 0), LARGE, first=2000):
            call.check(upload)


@pytest.mark.cpu
@each_kind
def test_a_tensor_gives_a_tensor(on_cpu, kind):
    for call in calls(kind, 3, first=1000):
        call.check(uploader("torch cpu"))


@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "nearest", "constant"])
def test_a_rank_window_may_be_longer_than_the_signal(mode):
    padding = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge"}.get(mode, mode)
    for x in np.float32([4]), np.float32([4, -1, 7]):
        want = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(x, 5, padding), 11), 1)
        assert ndimage.median_filter(x, 11, mode=mode).tolist() == want.tolist()


def test_a_nan_reaches_only_the_medians_of_its_windows():
    assert np.isnan(ndimage.median_filter([1, 2, 3, np.nan, 5, 6], 3)).tolist() == [0, 0, 1, 1, 1, 0]


@pytest.mark.cpu
def test_a_median_may_span_the_channels(on_cpu):
    Call("median_filter", (values((21, 150, 3), "uint8", most=200), 3), {}).check()


@pytest.mark.parametrize("iterations", [1, 6, 0])
def test_morphology_in_place_is_as_out_of_place(iterations):
    image, mask = RANDOM.random((2, 14, 19)) < [[[0.02]], [[0.7]]]
    want = scipy.ndimage.binary_dilation(image, iterations=iterations, mask=mask)
    ndimage.binary_dilation(image, iterations=iterations, mask=mask, output=image)
    assert (image == want).all()


def test_the_last_sample_of_a_zoom_never_takes_the_fill():
    with unscheduled():
        for given in range(2, 30):
            for made in range(2, 60, 3):
                assert ndimage.zoom(np.ones(given), made / given, order=1, cval=9) == pytest.approx(1)


@pytest.mark.cpu
def test_a_place_on_the_edge_is_not_rounded_past_it(on_cpu):
    with pytest.warns(UserWarning, match="grid-constant"):
        assert ndimage.zoom(np.ones((8, 2)), (3, 1), order=1, grid_mode=True)[1:-1] == pytest.approx(1)


@pytest.mark.parametrize("quarters", range(-1, 5))
def test_a_right_angle_loses_no_pixel(quarters):
    image = values((5, 8), "uint8", most=256)
    assert (ndimage.rotate(image, 90 * quarters, order=1) == np.rot90(image, quarters)).all()


@pytest.mark.parametrize("mode", ["reflect", "mirror", "grid-wrap", "nearest"])
@pytest.mark.parametrize("order", [2, 3, 5])
def test_a_spline_passes_through_even_a_short_signal(order, mode):
    with unscheduled():
        assert ndimage.map_coordinates([3.0, -8], [[0, 1]], order=order, mode=mode) == pytest.approx([3, -8], 1e-12)


def test_a_complex_zoom_is_that_of_its_parts():
    z, options = values((7,), "complex128"), {"order": 1, "mode": "nearest", "grid_mode": True}
    real, imaginary = (scipy.ndimage.zoom(part, 2, **options) for part in (z.real, z.imag))
    np.testing.assert_allclose(ndimage.zoom(z, 2, **options), real + 1j * imaginary)


@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "mirror", "wrap", "grid-wrap", "grid-constant"])
def test_wild_coordinates_read_nothing_outside(mode):
    places = [[np.nan, np.inf, -np.inf, 1e300, -3e9, 1]]
    got = ndimage.map_coordinates([2.0, 3, 4], places, order=1, mode=mode, cval=2.5)
    np.testing.assert_equal(got[[0, -1]], [2.5 if mode == "constant" else np.nan, 3])
    assert not ((got < 2) | (got > 4)).any()


@pytest.mark.cpu
def test_a_stream_in_uneven_and_empty_pieces_is_one_call(on_cpu):
    x, (b, a) = RANDOM.normal(size=90), (3 * each for each in scipy.signal.butter(3, 0.3))
    for name, taps, state in ("lfilter", (b, a), np.zeros(3)), ("sosfilt", (SOS,), np.zeros((2, 2))):
        made = []
        for piece in np.split(x, [0, 1, 3, 3, 40]):
            result, state = getattr(signal, name)(*taps, piece, zi=state)
            made.append(result)
        np.testing.assert_allclose(np.concatenate(made), getattr(scipy.signal, name)(*taps, x), atol=1e-12)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_line_runs_in_pieces(on_cpu, dtype):
    x, sos = RANDOM.normal(size=(2, 100_003)).astype(dtype), SOS.astype(dtype)
    Call("sosfilt", (sos, x), {}, 1).check()
    Call("sosfilt", (sos, x), {"zi": values((2, 2, 2), dtype)}, 1).check()
    Call("sosfiltfilt", (SOS, x.astype(float)), {}, 1).check()
    assert all("states" in kernel.source for kernel in on_cpu)
    Call("lfilter", ([1.0], [1, -1.0001], x.astype(float)), {}, 2, 1e5).check()
    assert "states" not in on_cpu[-1].source  # since it grows


def test_a_line_keeps_what_came_before_a_nan():
    x = np.ones(70_000)
    x[50_000] = np.nan
    with unscheduled():
        assert (np.isnan(signal.sosfilt(SOS, x)) == (np.arange(len(x)) >= 50_000)).all()


class Labelled:
    """What a chunked xarray shows of itself."""

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def __dask_graph__(self):
        return self.data.__dask_graph__()

    def __array__(self, *_, **__):
        raise AssertionError("it was loaded whole")


@pytest.mark.matrix
@pytest.mark.cpu
@pytest.mark.parametrize("wrap", [lambda lazy: lazy, Labelled], ids=["dask", "xarray"])
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("median_filter", (None, 3), {}),
        ("binary_opening", (None,), {"iterations": 2}),
        ("spline_filter", (None,), {}),
        ("medfilt2d", (None,), {}),
        ("sosfilt", (SOS, None), {"axis": 0}),
        ("lfilter", ([1.0, 2, 3], [1.0], None), {}),
        ("upfirdn", (np.arange(7.0), None, 3, 2), {}),
        ("resample_poly", (None, 2, 3), {"axis": 1}),
        *[
            (name, (None, values((4, 3), float)), {"mode": mode, "boundary": boundary})
            for name in ("convolve2d", "correlate2d")
            for mode, boundary in (("full", "fill"), ("full", "wrap"), ("same", "symm"), ("valid", "fill"))
        ],
    ],
)
def test_a_chunked_array_stays_lazy(usual_devices, wrap, name, arguments, options):
    image, (ours, theirs) = (
        values((24, 50), float),
        (signal, scipy.signal) if hasattr(signal, name) else (ndimage, scipy.ndimage),
    )
    got, want = (
        getattr(module, name)(*(given if each is None else each for each in arguments), **options)
        for module, given in ((ours, wrap(da.from_array(image, (24 if name == "sosfilt" else 9, 20)))), (theirs, image))
    )
    assert got.npartitions > 1
    np.testing.assert_allclose(got.compute(scheduler="synchronous"), want, atol=1e-9)


LAZY = da.zeros((8, 8), chunks=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.sosfilt(SOS, LAZY), "chunked along axis 1.*rechunk"),
        (lambda: signal.lfilter([1], [1, 0.5], LAZY, zi=np.zeros((8, 1))), "x is a Dask array"),
        (lambda: signal.convolve2d(np.ones((9, 9)), LAZY), "the filter is a chunked Dask array"),
        (lambda: ndimage.rotate(Labelled(LAZY), 10), "input is a Dask array, and rotate"),
        (lambda: ndimage.map_coordinates(np.ones(3), LAZY), "coordinates is a Dask array"),
        (lambda: ndimage.binary_erosion(LAZY, iterations=0), "iterations of 1 or more"),
        (lambda: ndimage.median_filter(np.ones((3, 3)), 2000), "may have 1,048,576 elements"),
        (lambda: signal.lfilter([1.0], np.ones(300), np.ones(3)), "257 coefficients at most"),
    ],
)
def test_what_has_no_bound_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


IMAGE = np.ones((4, 5))


@pytest.mark.parametrize(
    "call",
    [
        Call("median_filter", (IMAGE,), {}),
        Call("rank_filter", (IMAGE, 9, 3), {}),
        Call("percentile_filter", (IMAGE, 101, 3), {}),
        Call("median_filter", (IMAGE * 1j, 3), {}),
        Call("binary_erosion", (IMAGE, np.ones(3)), {}),
        Call("binary_erosion", (IMAGE,), {"mask": np.ones(3)}),
        Call("binary_erosion", (IMAGE,), {"iterations": 1.5}),
        Call("zoom", (IMAGE, 2), {"order": 6}),
        Call("zoom", (IMAGE, [1, 2, 3]), {}),
        Call("shift", (IMAGE, 1), {"mode": "edge"}),
        Call("rotate", (IMAGE[0], 10), {}),
        Call("map_coordinates", (IMAGE, [[1.0]]), {}),
        Call("affine_transform", (IMAGE, np.ones((3, 3))), {}),
        Call("spline_filter", (IMAGE, 1), {}),
        Call("medfilt", (IMAGE, 2), {}),
        Call("sosfilt", (2 * SOS, IMAGE), {}),
        Call("sosfilt", (SOS, IMAGE), {"zi": np.ones(2)}),
        Call("sosfiltfilt", (SOS, IMAGE), {}),
        Call("lfilter", ([1], [0, 1], IMAGE), {}),
        Call("upfirdn", ([1], IMAGE, 0), {}),
        Call("resample_poly", (IMAGE, 1.5, 2), {}),
    ],
    ids=lambda call: call.name,
)
def test_errors_have_scipys_types(call):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as theirs:
        getattr(scipy.signal if hasattr(signal, call.name) else scipy.ndimage, call.name)(
            *call.arguments, **call.options
        )
    with pytest.raises(theirs.type):
        getattr(signal if hasattr(signal, call.name) else ndimage, call.name)(*call.arguments, **call.options)


@pytest.mark.parametrize("shape", [(0, 5), (4, 0)])
def test_an_empty_array_gives_an_empty_one(shape):
    empty = np.zeros(shape)
    made = (
        ndimage.median_filter(empty, 3),
        ndimage.binary_closing(empty),
        ndimage.shift(empty, 1),
        signal.sosfilt(SOS, empty),
    )
    assert [each.shape for each in made] == [shape] * 4


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_one_signal_meets_many_filters(mode):
    x, bank = values((1, 40), float), values((3, 6), float)
    with unscheduled():
        got = signal.fftconvolve(x, bank, mode, axes=1)
    np.testing.assert_allclose(got, [np.convolve(x[0], taps, mode) for taps in bank], atol=1e-12)


def test_many_short_axes_take_short_transforms():
    x = values((2,) * 7, float)
    with unscheduled():
        np.testing.assert_allclose(signal.fftconvolve(x, x), scipy.signal.convolve(x, x, method="direct"), atol=1e-9)


@pytest.mark.parametrize("axes", [(2, 0), (2, 0, 1)])
@pytest.mark.parametrize("rank", [0, -1])
def test_the_first_and_last_ranks_lay_their_window_as_the_others_do(axes, rank):
    image, count = RANDOM.random((5, 6, 7)), len(axes)
    options = {"axes": axes, "origin": [0, -1, 1][:count], "mode": ["wrap", "constant", "mirror"][:count]}
    with unscheduled():
        got, want = (each.rank_filter(image, rank, [2, 5, 3][:count], **options) for each in (ndimage, scipy.ndimage))
    np.testing.assert_array_equal(got, want)


def test_the_result_is_of_the_signals_kind():
    x, other = np.ones(3), uploader("torch cpu")(np.ones(3))
    with unscheduled():
        made = signal.fftconvolve(x, other), *signal.lfilter([1.0], [1, 0.5], x, zi=other[:1])
        made += ndimage.binary_dilation(x, iterations=6, mask=other), signal.upfirdn([1, 1], [], 2)
    assert all(type(each) is np.ndarray for each in made)


def test_an_fft_is_chosen_where_it_pays_and_changes_no_integer():
    image, large = np.ones((600, 600), "int64"), np.ones((41, 41), "int64")
    assert signal.choose_conv_method(image, large) == signal.choose_conv_method(image * 1.0, large << 40) == "fft"
    assert signal.choose_conv_method(image, large << 40) == signal.choose_conv_method(image, large[:5, :5]) == "direct"
    assert signal.choose_conv_method(image[:9, :9], large) == "direct"


@pytest.mark.parametrize(
    "library", ["numpy", "torch cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("cupy", "torch cuda"))]
)
@pytest.mark.parametrize("hole", [np.nan, -np.inf, np.finfo("float32").min, complex(0, np.nan)])
def test_no_fft_is_chosen_that_would_spread_a_hole(library, hole):
    upload, image = uploader(library), np.ones((600, 600), "complex64" if isinstance(hole, complex) else "float32")
    large = upload(image[:41, :41].copy())
    assert signal.choose_conv_method(upload(image), large) == "fft"
    image[300, 300] = hole
    image = upload(image)
    assert signal.choose_conv_method(image, large) == signal.choose_conv_method(large, image) == "direct"


def test_values_that_cannot_be_read_may_be_any_of_their_type(monkeypatch):
    image, large = np.ones((600, 600), "uint8"), np.ones((41, 41), "uint8")
    assert signal.choose_conv_method(da.from_array(image), large) == "fft"
    assert signal.choose_conv_method(da.from_array(image * 1.0), large * 0) == "direct"
    monkeypatch.setattr("schedconv.lang.arrays.is_captured", lambda array: True)
    assert signal.choose_conv_method(image * 1.0, large) == "direct"


@pytest.mark.cpu
def test_integers_by_fft_are_exact_and_both_methods_are_timed(on_cpu):
    x, taps = values((300_000,), "int32", most=2**15), values((3000,), "int16", most=2**15)
    assert (signal.convolve(x, taps) == np.convolve(x, taps)).all() and "twiddles" in on_cpu[0].source
    method, times = signal.choose_conv_method(x, taps, measure=True)
    assert times.keys() == {"fft", "direct"} and times[method] == min(times.values())

"""The library's scans, histograms, resampling and recursive filters, against NumPy, SciPy and Pillow."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, signal

import schedconv as sc
from schedconv import library

RANDOM = np.random.default_rng(0)
H, W = sc.sizes("H W")
IMAGE, PIXELS = sc.Input("image", (H, W), "float32"), RANDOM.random((18, 45), np.float32)


def run(func, device, **inputs):
    return sc.compile(func, device=device)(**inputs)


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (-1, False), (1, True)])
def test_a_running_sum_of_bytes_does_not_wrap(device, axis, reverse):
    image, way = RANDOM.integers(0, 256, (9, 70), np.uint8), slice(None, None, -1 if reverse else 1)
    got = run(library.cumsum(sc.Input("image", (H, W), "uint8"), axis, reverse=reverse), device, image=image)
    assert got.dtype == np.int64 and (got == image[:, way].cumsum(axis)[:, way]).all()


def test_an_infinity_leaves_the_earlier_sums(device):
    x = np.ones(5000, np.float32)
    x[[3000, 4000]] = np.inf
    assert (run(library.cumsum(sc.Input("x", (W,), "float32")), device, x=x) == x.cumsum()).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_on_an_edge_lands_in_the_bin_that_it_opens(device, dtype):
    edges = np.linspace(-0.3, 1.1, 38).astype(dtype)
    x = np.concatenate(
        [edges, np.nextafter(edges, -9), np.nextafter(edges, 9), np.array([np.nan, np.inf, -1e30], dtype)]
    )
    got = run(library.histogram(sc.Input("x", (W,), dtype), 37, (-0.3, 1.1)), device, x=x)
    assert (got == np.histogram(x, edges)[0]).all()


@pytest.mark.parametrize("end", [3e38, 1e-38])
def test_a_range_may_be_wider_or_narrower_than_float32_can_divide_by(end):
    func = library.histogram(sc.Input("x", (3,), "float32"), 100, (-end, end))
    assert sc.reference(func, x=np.float32([-0.65, 0.33, 0.67]) * end).nonzero()[0].tolist() == [17, 66, 83]


def test_whole_numbers_have_their_own_bins_and_may_be_weighed(device):
    labels = RANDOM.integers(-3, 12, PIXELS.shape, np.int32)
    func = library.histogram(sc.Input("labels", (H, W), "int32"), 10, weights=IMAGE)
    want = [PIXELS[labels == n].sum() for n in range(10)]
    np.testing.assert_allclose(run(func, device, labels=labels, image=PIXELS), want, 1e-5)


@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "mirror", "wrap"])
@pytest.mark.parametrize("order", [0, 1, 3])
def test_a_sample_is_scipys_spline(order, mode):
    places, coordinates = RANDOM.uniform(-60, 90, (2, 300)), [sc.Input(name, sc.sizes("N"), "float64") for name in "vu"]
    got = sc.reference(library.sample(IMAGE, coordinates, order, mode, value=2), image=PIXELS, v=places[0], u=places[1])
    mode = f"grid-{mode}" if mode in ("constant", "wrap") else mode
    np.testing.assert_allclose(got, ndimage.map_coordinates(PIXELS, places, None, order, mode, 2, False), atol=1e-5)


def test_a_sample_carries_the_channels(device):
    image, places = RANDOM.random((7, 9, 3), np.float32), RANDOM.uniform(0, 6, (2, 5, 40)).astype("float32")
    coordinates = [sc.Input(name, (5, 40), "float32") for name in "vu"]
    func = library.sample(sc.Input("image", (H, W, 3), "float32"), coordinates, layout="yxc")
    want = np.dstack([ndimage.map_coordinates(image[..., c], places, order=1) for c in range(3)])
    np.testing.assert_allclose(run(func, device, image=image, v=places[0], u=places[1]), want, atol=1e-5)


@pytest.mark.parametrize("scale", [2, 1 / 3, 0.6, 1.37, (0.5, 2.5)])
@pytest.mark.parametrize("filter", ["nearest", "linear", "cubic", "lanczos"])
def test_resizing_is_pillows_and_follows_the_scale(filter, scale):
    got, (tall, wide) = sc.reference(library.resize(IMAGE, scale, filter), image=PIXELS), np.broadcast_to(scale, 2)
    assert got.shape == (int(18 * tall), int(45 * wide))
    box = 12, 12, 12 + got.shape[1] / wide + 1e-6, 12 + got.shape[0] / tall + 1e-6
    kind = Image.Resampling[{"linear": "BILINEAR", "cubic": "BICUBIC"}.get(filter, filter.upper())]
    want = Image.fromarray(np.pad(PIXELS, 12, "edge")).resize(got.shape[::-1], kind, box)
    assert (np.abs(got - want) < 1e-4).mean() > (0.5 if filter == "nearest" else 0.9999)  # which may fall on a tie


def test_resizing_to_a_size(device):
    func = library.resize(sc.Input("image", PIXELS.shape, "float32"), size=(7, 100))
    np.testing.assert_allclose(run(func, device, image=PIXELS), sc.reference(func, image=PIXELS), atol=1e-5)
    assert func.shape == (7, 100)


@pytest.mark.parametrize(("axis", "reverse", "pieces"), [(0, False, False), (1, True, False), (1, True, True)])
def test_sections_filter_as_scipys_do(device, axis, reverse, pieces):
    sos, x = signal.butter(3, 0.1, output="sos"), RANDOM.random((3, 900), np.float32)
    got = run(
        library.iir(sc.Input("x", x.shape, "float32"), 2 * sos, axis, reverse=reverse, pieces=pieces), device, x=x
    )
    way = slice(None, None, -1 if reverse else 1)
    np.testing.assert_allclose(got, signal.sosfilt(sos, x[:, way], axis)[:, way], atol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("pieces", [False, True])
def test_a_low_cutoff_keeps_its_poles_on_float32_data(pieces):
    sos, x = signal.butter(4, 2, fs=48000, output="sos"), np.ones(60000, np.float32)
    got = run(library.iir(sc.Input("x", x.shape, "float32"), sos, pieces=pieces), "cpu", x=x)
    assert got.dtype == np.float32 and abs(got - signal.sosfilt(sos, x)).max() < 1e-5


@pytest.mark.cpu
def test_a_long_complex_running_sum_stays_accurate():
    got = run(library.cumsum(sc.Input("x", (W,), "complex64")), "cpu", x=np.full(10**6, 0.1 - 0.2j, "complex64"))
    assert got[-1] == pytest.approx(1e5 - 2e5j, 1e-6)


def test_weights_and_coordinates_may_be_arrays():
    row = sc.Input("row", (3,), "float32")
    counts, samples = library.histogram(row, 2, (0, 4), weights=[1, 2, 4]), library.sample(row, [np.array([0.5])])
    assert [each.tolist() for each in sc.reference((counts, samples), row=[1, 3, 4])] == [[1, 6], [2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: library.cumsum(IMAGE, 2), "axis= cannot be 2"),
        (lambda: library.cumsum(IMAGE, dtype="uint8"), "narrow its result with then="),
        (lambda: library.histogram(IMAGE, [0, 1, 5]), "the number of bins"),
        (lambda: library.histogram(IMAGE), "needs range="),
        (lambda: library.histogram(IMAGE, 9, (1, 1)), "the lower first"),
        (lambda: library.histogram(IMAGE, 9, (1, 1 + 1e-7)), "cannot tell 9 bins apart"),
        (lambda: library.sample(IMAGE, [IMAGE]), "an array for each"),
        (lambda: library.sample(IMAGE, [IMAGE] * 2, 6), "order= is 0 to 5"),
        (lambda: library.resize(IMAGE), "one of scale= and size="),
        (lambda: library.resize(IMAGE, 0), "a positive number"),
        (lambda: library.resize(IMAGE, True), "a positive number"),
        (lambda: library.resize(IMAGE, size=(3, 3)), "give scale="),
        (lambda: library.resize(IMAGE, 1e-7), "is the limit"),
        (lambda: library.resize(IMAGE, 2, "box"), "unknown filter"),
        (lambda: library.iir(IMAGE, [1, 2, 3]), "6 numbers"),
        (lambda: library.iir(IMAGE, np.array([1j, 0, 0, 1, 0, 0])), "which are real"),
        (lambda: library.iir(IMAGE, [[1, 0, 0, 1, 0, 0], [1]]), "rows have one length"),
        (lambda: library.iir(IMAGE, [1, 0, 0, 1, -2, 0], pieces=True), "a filter that grows"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        call()

"""Fourier transforms and convolution by them, against NumPy and SciPy."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage, signal

import schedconv as sc
from schedconv import library

RANDOM = np.random.default_rng(0)
H, W = sc.sizes("H W")
IMAGE = sc.Input("image", (H, W), "float32")


def numbers(shape, dtype="complex128"):
    made = RANDOM.normal(size=shape) + 1j * RANDOM.normal(size=shape)
    return (made if np.dtype(dtype).kind == "c" else made.real).astype(dtype)


def test_every_short_length_and_some_long_ones_are_numpys():
    for length in (*(n for n in range(1, 65) if 210**6 % n == 0), 125, 256, 360, 1000, 2401, 3 << 16):
        a, source = numbers(length), sc.Input("a", (length,), "complex128")
        for name in ("fft", "ifft"):
            want = getattr(np.fft, name)(a)
            np.testing.assert_allclose(
                sc.reference(getattr(library, name)(source), a=a), want, 0, 2e-15 * abs(want).max()
            )


@pytest.mark.parametrize(
    ("shape", "axes"), [((6, 20), (0, 1)), ((6, 9), (1, 0)), ((5, 4, 3), (0, 2)), ((7, 3), 0), ((2,), 0)]
)
def test_real_values_have_half_a_spectrum(shape, axes):
    a, listed = numbers(shape, "float64"), np.atleast_1d(axes).tolist()
    half, lengths = library.rfft(sc.Input("a", shape, "float64"), axes), [shape[d] for d in listed]
    np.testing.assert_allclose(sc.reference(half, a=a), np.fft.rfftn(a, lengths, listed), atol=1e-13)
    z = numbers(half.shape)
    back = library.irfft(sc.Input("z", z.shape, "complex128"), axes, lengths[-1])
    np.testing.assert_allclose(sc.reference(back, z=z), np.fft.irfftn(z, lengths, listed), atol=1e-13)


@pytest.mark.matrix
@pytest.mark.parametrize(("shape", "axes"), [((19, 60), -1), ((3, 512), 1), ((24, 20), (0, 1)), ((40, 35), 0)])
def test_a_transform_runs_with_no_schedule(device, shape, axes):
    a = numbers(shape, "complex64")
    open_shape = [n if d in np.atleast_1d(axes) % 2 else H for d, n in enumerate(shape)]
    got = sc.compile(library.fft(sc.Input("a", open_shape, "complex64"), axes, then=abs), device=device)(a=a)
    np.testing.assert_allclose(got, abs(np.fft.fftn(a, axes=np.atleast_1d(axes))), atol=1e-4)


@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "mirror", "wrap"])
@pytest.mark.parametrize(
    ("shape", "taps", "layout", "tile"),
    [
        ((700,), (31,), "x", None),
        ((3,), (8,), "x", 9),
        ((37, 90), (6, 9), "yx", (10, 48)),
        ((20, 21, 3), (5, 4), "yxc", None),
        ((50, 17), (7,), "yc", 12),
        ((2, 9, 12, 14), (3, 2, 5), "nzyx", 8),
    ],
)
def test_convolving_by_fft_is_convolving(mode, shape, taps, layout, tile):
    a, w, source = numbers(shape, "float64"), numbers(taps, "float64"), sc.Input("a", shape, "float64")
    got = sc.reference(library.fft_convolve(source, w, mode, value=2, tile=tile, layout=layout), a=a)
    want = sc.reference(library.convolve(source, w, mode, value=2, layout=layout), a=a)
    assert got.dtype == want.dtype and abs(got - want).max() <= 1e-14 * max(abs(a).max(), 2) * abs(w).sum()


@pytest.mark.matrix
@pytest.mark.parametrize(("dtype", "taps"), [("float32", (15, 11)), ("complex64", (4, 5)), ("uint8", (40,))])
def test_the_kernel_is_accurate(device, dtype, taps):
    shape, w = (45, 130) if len(taps) > 1 else (1500,), RANDOM.random(taps, np.float32)
    a = (abs(numbers(shape)) * 40 * (1 - 1j if dtype == "complex64" else 1)).astype(dtype)
    func = library.fft_convolve(
        sc.Input("a", (H, W)[: len(taps)], dtype), sc.Input("w", taps, "float32"), tile=32 * (3 - len(taps)) ** 3
    )
    got = sc.compile(func, device=device)(a=a, w=w)
    assert abs(got - ndimage.convolve(a.astype(np.result_type(a, float)), w)).max() <= 1e-6 * abs(a).max() * w.sum()


@pytest.mark.parametrize(
    "options", [{"device": "simulator", "arch": "sm_90"}, pytest.param({"device": "cpu"}, marks=pytest.mark.cpu)]
)
def test_a_small_tile_never_leaves_the_chip(options):
    kernel = sc.compile(library.fft_convolve(IMAGE, sc.Input("w", (15, 15), "float32"), then=library.relu), **options)
    assert [launch.output.name for launch in kernel._variants.usual.launches] == [
        "convolution_spectrum_x2",
        "convolution",
    ]


@pytest.mark.matrix
@pytest.mark.of_cuda
@pytest.mark.parametrize(
    ("shape", "taps", "tile"),
    [
        ((70, 140), (63, 63), 128),
        ((40, 30), (9, 20), (256, 96)),
        ((5, 20, 40), (2, 5, 9), (8, 96, 96)),
        ((900,), (200,), 12288),
    ],
)
def test_large_tiles_are_transformed_in_place_or_an_axis_at_a_time(device, shape, taps, tile):
    a, w = numbers(shape, "float32"), numbers(taps, "float32")
    func = library.fft_convolve(sc.Input("a", sc.sizes("D H W")[: len(taps)], "float32"), w, tile=tile)
    got = sc.compile(func, device=device, arch=None if device == "cuda" else "sm_90")(a=a)
    want = sc.reference(library.convolve(sc.Input("a", shape, "float64"), w), a=a.astype(float))
    assert abs(got - want).max() <= 1e-6 * abs(a).max() * abs(w).sum()


def test_bind_transforms_the_filter_once(device, tmp_path):
    a, w = numbers((30, 70), "float32"), numbers((5, 7), "float32")
    kernel = sc.compile(library.fft_convolve(IMAGE, sc.Input("w", w.shape, "float32"), tile=(16, 32)), device=device)
    bound = kernel.bind(w=w)
    for each in (bound, pickle.loads(pickle.dumps(bound))):
        np.testing.assert_allclose(each(image=a), ndimage.convolve(a, w), atol=1e-4)
        assert [len(one.report(H=30, W=70).launches) for one in (kernel, each)] == [2, 1 + (device == "simulator")]
    np.testing.assert_allclose(kernel.bind(w=2 * w)(image=a), 2 * bound(image=a), atol=1e-4)
    bound.export(tmp_path)
    assert any("spectrum_x2_kernel" in file.read_text() for file in tmp_path.glob("*.c*"))


def test_the_report_finds_no_bank_conflict_and_counts_a_butterfly_once():
    report = sc.compile(library.fft_convolve(IMAGE, np.ones((15, 15)), tile=64), arch="sm_90").report(H=8192, W=8192)
    assert report.bound == "memory" and not any("bank" in warning for warning in report.warnings)


@pytest.mark.cpu
def test_a_dask_array_is_cut_between_tiles(usual_devices):
    a, w = numbers((150, 400), "float32"), numbers((5, 7), "float32")
    lazy = sc.compile(library.fft_convolve(IMAGE, w, tile=(16, 48)))(image=da.from_array(a, (50, 130)))
    assert lazy.numblocks == (3, 4)
    np.testing.assert_allclose(lazy.compute(scheduler="synchronous"), ndimage.convolve(a, w), atol=1e-4)
    lazy = sc.signal.oaconvolve(da.from_array(a.ravel(), 20000), w.ravel())
    assert lazy.npartitions == 3
    np.testing.assert_allclose(
        lazy.compute(scheduler="synchronous"), signal.oaconvolve(a.ravel(), w.ravel()), atol=1e-4
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: library.fft(IMAGE), "must be a number"),
        (lambda: library.fft(sc.Input("a", (22,), "float32")), "is 22.*no prime factors but"),
        (lambda: library.fft(sc.Input("a", (0,), "float32")), "is 0"),
        (lambda: library.fft(sc.Input("a", (1 << 40,), "float32")), "up to 67,108,864"),
        (lambda: library.fft(IMAGE, (1, -1)), "each once"),
        (lambda: library.rfft(sc.Input("a", (8,), "complex64")), "takes real values"),
        (lambda: library.irfft(sc.Input("a", (8,), "complex64"), length=8), "have 5 frequencies"),
        (lambda: library.fft_convolve(IMAGE, np.ones((9, 9)), tile=8), "at least .9, 9."),
        (lambda: library.fft_convolve(IMAGE, sc.Input("w", (H, 3), "float32")), "a filter's length"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        call()

"""SciPy's conventions and its faults, the kinds of array, errors, and how few kernels `schedconv.ndimage` compiles."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.ndimage
from scipy_cases import MODES, Case, download, unscheduled, uploader, values

import schedconv as sc
from schedconv import ndimage

IMAGE, WEIGHTS = values((9, 12), "float32"), values((3, 2), "float32", seed=1) + 10
NAN = np.nan
equal = np.testing.assert_array_equal


@pytest.fixture
def algorithms():
    with unscheduled():
        yield


@pytest.fixture
def kernels():
    with ndimage.watch(device="simulator") as used:
        yield used


@pytest.mark.parametrize("name", sorted(set(ndimage.__all__) - {"watch"}))
def test_the_signature_is_scipys(name):
    ours, theirs = (inspect.signature(getattr(one, name)).parameters.values() for one in (ndimage, scipy.ndimage))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.usefixtures("algorithms")
class TestConventions:
    def test_an_even_filters_centre(self):
        assert ndimage.correlate([1, 2, 3], [1, 10], mode="constant").tolist() == [10, 21, 32]
        assert ndimage.convolve([1, 2, 3], [1, 10], mode="constant").tolist() == [12, 23, 30]

    def test_reflect_repeats_the_edge_and_mirror_does_not(self):
        assert ndimage.correlate1d([1, 2, 3], [1, 0, 0], mode="reflect").tolist() == [1, 1, 2]
        assert ndimage.correlate1d([1, 2, 3], [1, 0, 0], mode="mirror").tolist() == [2, 1, 2]

    def test_integers_truncate_after_each_axis(self):
        image = np.uint8([[1, 0], [0, 3]])
        assert ndimage.uniform_filter(image, 2, mode="wrap").tolist() == [[0, 0], [0, 0]]
        assert ndimage.uniform_filter(image, 2, float, "wrap").tolist() == [[1, 1], [1, 1]]
        photo = values((40, 50), "uint8", most=256)
        equal(ndimage.gaussian_filter(photo, 1.3), scipy.ndimage.gaussian_filter(photo, 1.3))

    @pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
    @pytest.mark.parametrize("size", [7, 49, 98])
    def test_a_mean_divides_once(self, dtype, size):
        assert ndimage.uniform_filter1d(np.ones(3, dtype), size).tolist() == [1, 1, 1]

    @pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
    def test_a_negative_sum_wraps(self, dtype):
        assert ndimage.correlate1d(np.array([3, 1], dtype), [-1, 0.5]).tolist() == [
            np.iinfo(dtype).max - n for n in (0, 1)
        ]

    def test_sums_too_large_for_int32(self):
        image = np.uint16([65535, 65535])
        assert ndimage.correlate1d(image, [30000, 30000], output=np.int64).tolist() == [65535 * 60000] * 2

    @pytest.mark.parametrize("length", [3, 71])
    def test_a_nan_under_a_zero_weight_spreads_only_in_the_1d_functions(self, length):
        image, weights = np.ones(200), np.ones(length)
        image[100], weights[0] = NAN, 0
        for name, count in (("correlate", length - 1), ("convolve", length - 1), ("correlate1d", length)):
            equal(result := getattr(ndimage, name)(image, weights), getattr(scipy.ndimage, name)(image, weights))
            assert np.isnan(result).sum() == count

    def test_padding_a_long_filter_spreads_no_nan(self):
        image = np.ones(200)
        image[100] = NAN
        assert np.isnan(ndimage.gaussian_filter(image, 9, radius=35)).sum() == 71
        assert np.isnan(ndimage.maximum_filter(image, 70)).sum() == 70
        assert np.isnan(ndimage.uniform_filter(np.ones(200), 71, mode="constant", cval=NAN)).sum() == 70

    def test_large_weights_and_footprints(self):
        image, weights = values((12, 15), "float32"), values((35, 38), "float32")
        Case("convolve", (image, weights), {"mode": "constant", "cval": 2, "origin": (3, -9)}).check()
        Case("minimum_filter", (image, None, weights > 7), {"mode": "wrap"}).check()

    def test_float32_holds_no_value_back(self):
        assert ndimage.correlate(np.float32([1e-30]), [1e45]) == pytest.approx(1e15)
        assert ndimage.correlate(np.float32([0]), [1e-30, 0], mode="constant", cval=1e50) == pytest.approx(1e20)
        assert ndimage.correlate1d(np.float32([2**24, 1]), [1, 1], output=float)[1] == 2**24 + 1

    @pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
    @pytest.mark.parametrize("dtype", ["int16", "complex64"])
    def test_no_axes_and_no_elements(self, shape, dtype):
        image = values(shape, dtype)
        Case("correlate", (image, np.full((1,) * len(shape), 2)), {}).check()
        Case("gaussian_filter", (image, 0), {}).check()
        Case("laplace", (image,), {}).check()


@pytest.mark.usefixtures("algorithms")
class TestWhereScipyIsWrong:
    @pytest.mark.parametrize("mode", MODES)
    def test_a_filter_many_times_the_axis(self, mode):
        weights = values((41,), "float64")
        equal(ndimage.correlate([1.0, 5], weights, mode=mode), scipy.ndimage.correlate1d([1.0, 5], weights, mode=mode))

    def test_tiny_weights_count(self):
        assert ndimage.correlate([2.0**70], [2.0**-70]).tolist() == [1]
        assert ndimage.correlate1d([2.0**70, 0], [2.0**-70, 0, 2.0**-69], mode="wrap").tolist() == [0, 3]

    @pytest.mark.parametrize("dtype", ["int64", "uint64"])
    @pytest.mark.parametrize("window", [{"size": 3}, {"footprint": [1, 1, 0]}, {"size": 71}])
    def test_extremes_keep_64_bits(self, dtype, window):
        image = np.full(3, large := 2**62 + 1, dtype)
        for cval in (0, 0.5, -np.inf, large):
            assert ndimage.maximum_filter(image, **window, mode="constant", cval=cval).tolist() == [large] * 3
        assert ndimage.minimum_filter(image, **window, mode="constant", cval=np.inf).tolist() == [large] * 3
        assert ndimage.minimum_filter(image, **window, mode="constant", cval=large - 2)[0] == large - 2

    def test_an_infinite_border_gives_the_types_limit(self):
        image = np.full(3, large := 2**62 + 1)
        assert ndimage.maximum_filter(image, 2, mode="constant", cval=np.inf).tolist() == [2**63 - 1, large, large]
        assert ndimage.minimum_filter(np.int8([5, 6]), 2, mode="constant", cval=-np.inf).tolist() == [-128, 5]

    def test_a_mean_forgets_a_nan(self):
        equal(ndimage.uniform_filter([1, NAN, 1, 1, 1], 3), [NAN, NAN, NAN, 1, 1])


LIBRARIES = ["numpy", "torch cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch cuda"))]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("shape", "dtype"), [((9, 12), "float32"), ((2, 3, 9, 12), "float32"), ((9, 12), "complex64")])
def test_output_in_any_layout_and_in_place(library, shape, dtype):
    upload, elements = uploader(library), values(shape, dtype)
    want = scipy.ndimage.correlate(elements, WEIGHTS, axes=(-2, -1))
    with ndimage.watch(device="cuda" if library in ("cupy", "torch cuda") else "simulator"):
        for _ in range(2):
            image, turned = upload(elements.copy()), upload(elements.swapaxes(0, -1).copy()).swapaxes(0, -1)
            equal(download(ndimage.correlate(turned, WEIGHTS, axes=(-2, -1))), want)
            for output in (upload(np.zeros_like(elements)), np.zeros_like(elements), turned, image):
                assert ndimage.correlate(image, WEIGHTS, output, axes=(-2, -1)) is output
                equal(download(output), want)


@pytest.mark.usefixtures("kernels")
class TestArrays:
    @pytest.mark.parametrize("dtype", ["f4", "c8"])
    def test_the_result_depends_on_values_alone(self, dtype):
        image = values((9, 12), dtype)
        want = scipy.ndimage.correlate(image, WEIGHTS)
        frozen = np.broadcast_to(image, image.shape)
        for same in (image.astype(f">{dtype}"), np.asfortranarray(image), image[::-1].copy()[::-1], frozen):
            equal(ndimage.correlate(same, WEIGHTS[::-1].astype(">f8")[::-1]), want, strict=True)
        equal(ndimage.correlate(image, WEIGHTS.tolist(), f">{dtype}"), want.astype(f">{dtype}"), strict=True)

    def test_weights_and_options_changed_in_place_are_seen(self):
        weights, origin = WEIGHTS.copy(), [0, 0]
        for _ in range(2):
            Case("correlate", (IMAGE, weights), {"origin": origin}).check()
            weights[0, 0] += 1
            Case("correlate", (IMAGE, weights), {"origin": origin}).check()
            origin[0] = 1

    @pytest.mark.parametrize(("good", "bad"), [(0, 0.0), ((0, 0), (0, 0.0))])
    def test_an_argument_is_not_taken_for_an_equal_one_of_another_type(self, good, bad):
        ndimage.correlate(IMAGE, WEIGHTS, origin=good)
        with pytest.raises(TypeError, match="origin must be an integer"):
            ndimage.correlate(IMAGE, WEIGHTS, origin=bad)

    def test_tensors_take_torchs_types(self):
        torch = pytest.importorskip("torch")
        tensor = torch.from_numpy(IMAGE).requires_grad_()
        assert ndimage.laplace(tensor, torch.float64).dtype is torch.float64
        with pytest.raises(RuntimeError, match="the input is bfloat16"):
            ndimage.laplace(tensor.detach().bfloat16())

    def test_warnings_come_at_every_call(self):
        for _ in range(2):
            with pytest.warns(UserWarning, match="ignoring size") as caught:
                ndimage.minimum_filter(IMAGE, 3, [[1, 0]])
            with pytest.warns(UserWarning, match="promoting") as more:
                assert ndimage.correlate(IMAGE * 1j, WEIGHTS, np.float32).dtype == np.complex64
            assert caught[0].filename == more[0].filename == __file__


class TestKernels:
    def test_a_call_shows_its_kernel(self, kernels):
        result = ndimage.correlate(IMAGE, WEIGHTS)
        (kernel,) = kernels
        assert isinstance(kernel.schedule, sc.Schedule) and "__global__" in kernel.source
        equal(pickle.loads(pickle.dumps(kernel))(image=IMAGE, weights=WEIGHTS), result)

    def test_sizes_ranks_and_weights_share_one(self, kernels):
        for n, shape in enumerate([(2, 9, 30), (3, 2, 8, 41), (2, 1, 2, 3, 33, 1)]):
            axes = (-3, -2) if shape[-1] == 1 else (-2, -1)
            Case(
                "convolve" if n else "correlate", (values(shape, "f4"), WEIGHTS[:, :1] * [1, 2, n + 1]), {"axes": axes}
            ).check()
        assert len(kernels) == 1

    @pytest.mark.parametrize(
        ("name", "sweep", "most"),
        [
            ("correlate1d", [{"weights": [1, 2], "mode": "constant", "cval": n / 3} for n in range(9)], 2),
            ("gaussian_filter", [{"sigma": 1 + n / 100} for n in range(9)], 1),
            ("gaussian_filter", [{"sigma": 10.3 + n / 4} for n in range(7)], 1),
            ("uniform_filter", [{"size": size} for size in range(68, 80)], 1),
            ("maximum_filter", [{"footprint": np.arange(5) != n} for n in range(5)], 1),
        ],
    )
    def test_a_sweep_shares_few(self, kernels, name, sweep, most):
        for options in sweep:
            Case(name, (values((30,), "float32"),), options).check()
        assert len(kernels) <= most

    def test_on_each_device(self, device):
        with ndimage.watch(device=device) as used:
            Case("gaussian_filter", (values((37, 131), "float32"), 1), {"mode": "constant", "cval": 2}).check()
            Case("maximum_filter", (values((37, 50, 3), "uint8"), 3), {"axes": (0, 1)}).check()
        assert [kernel.device for kernel in used] == [device] * 2


class TestDask:
    @pytest.fixture
    def lazy(self):
        da = pytest.importorskip("dask.array")
        return lambda image, chunks=(2, 5): da.from_array(image, chunks)

    @pytest.mark.parametrize("mode", [*MODES, ("wrap", "mirror")])
    def test_chunks_smaller_than_the_halo_give_the_one_piece_result(self, algorithms, lazy, mode):
        image = values((23, 31), "float32")
        for call in (
            lambda a: ndimage.gaussian_filter(a, 1.5, mode=mode, cval=3),
            lambda a: ndimage.minimum_filter(a, (8, 5), mode=mode, cval=-2, origin=(3, -2), output=np.int8),
        ):
            result = call(lazy(image, (4, 9)))
            assert result.chunks == lazy(image, (4, 9)).chunks
            equal(download(result), call(image), strict=True)

    def test_it_is_lazy_keeps_its_weights_and_takes_the_one_piece_kernel(self, kernels, lazy):
        weights, image = WEIGHTS.copy(), values((6, 40), "float32")
        result = ndimage.convolve(lazy(image, (4, 19)), weights)
        weights[...] = 0
        assert not kernels
        equal(download(pickle.loads(pickle.dumps(result))), ndimage.convolve(image, WEIGHTS))
        assert len(kernels) == 1

    @pytest.mark.parametrize("shape", [(), (0, 5), (1, 1)])
    def test_no_axes_and_no_elements(self, algorithms, lazy, shape):
        Case("uniform_filter", (values(shape, "float32"),), {}).check(lambda image: lazy(image, -1))

    def test_refusals(self, lazy):
        with pytest.raises(ValueError, match="give output= a type"):
            ndimage.laplace(lazy(IMAGE), np.empty_like(IMAGE))
        with pytest.raises(ValueError, match="Dask array, which cannot be written"):
            ndimage.laplace(IMAGE, lazy(IMAGE))
        with pytest.raises(ValueError, match="compute_chunk_sizes"):
            ndimage.laplace(lazy(IMAGE)[lazy(IMAGE)[:, 0] > 0])


ROW, AXIS_ERROR = [1, 2, 3], np.exceptions.AxisError


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("correlate", {"weights": ROW}, RuntimeError, "2 axes are filtered"),
        ("correlate", {"weights": [[]]}, RuntimeError, "none of them empty"),
        ("correlate", {"weights": [["a"]]}, ValueError, "could not convert"),
        ("correlate", {"weights": WEIGHTS, "mode": "edge"}, RuntimeError, "not supported: 'edge'"),
        ("correlate", {"weights": WEIGHTS, "mode": ["wrap"] * 2}, RuntimeError, "sequence of modes"),
        ("correlate", {"weights": WEIGHTS, "origin": 1}, ValueError, "for 2 taps it is -1 to 0"),
        ("convolve", {"weights": WEIGHTS, "origin": (0, 1)}, ValueError, "invalid origin"),
        ("convolve", {"weights": WEIGHTS, "origin": ROW}, RuntimeError, "origin has 3 values"),
        ("convolve", {"weights": WEIGHTS, "cval": 1j}, TypeError, "cval is complex"),
        ("convolve", {"weights": WEIGHTS * 1j, "cval": 1j}, ValueError, "cval is complex"),
        ("convolve", {"weights": WEIGHTS * 1j, "output": "f4"}, RuntimeError, "complex dtype"),
        ("correlate1d", {"weights": WEIGHTS}, RuntimeError, "one row"),
        ("correlate1d", {"weights": ROW, "axis": 2}, AXIS_ERROR, "axis 2"),
        ("correlate1d", {"weights": ROW, "axis": 0.0}, TypeError, "axis must be an integer"),
        ("convolve1d", {"weights": []}, RuntimeError, "no filter weights"),
        ("convolve1d", {"weights": 1}, IndexError, "no filter weights"),
        ("gaussian_filter", {"sigma": ROW}, RuntimeError, "sigma has 3 values"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, ValueError, "order"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.0}, ValueError, "radius"),
        ("gaussian_filter", {"sigma": 1, "axes": (0, -2)}, ValueError, "unique"),
        ("gaussian_filter", {"sigma": 1, "axes": (2,)}, ValueError, "out of range"),
        ("gaussian_filter", {"input": IMAGE * 1j, "sigma": 1, "output": float}, RuntimeError, "complex dtype"),
        ("gaussian_filter1d", {"sigma": 0}, ZeroDivisionError, "sigma is 0"),
        ("gaussian_filter1d", {"sigma": -1}, ValueError, "sigma is -1"),
        ("uniform_filter1d", {"size": 0}, RuntimeError, "filter size"),
        ("uniform_filter1d", {"size": 2.5}, TypeError, "size must be an integer"),
        ("uniform_filter", {"origin": 2}, ValueError, "invalid origin"),
        ("minimum_filter", {}, RuntimeError, "no footprint"),
        ("minimum_filter", {"footprint": [[0]]}, ValueError, "all-zero"),
        ("minimum_filter", {"footprint": [[0, 1]], "mode": ["wrap"] * 2}, RuntimeError, "sequence of modes"),
        ("maximum_filter", {"input": IMAGE * 1j, "size": 3}, TypeError, "complex"),
        ("sobel", {"axis": -3}, AXIS_ERROR, "axis -3"),
        ("prewitt", {"cval": "1"}, TypeError, "cval must be a number"),
        ("laplace", {"input": IMAGE.astype("f2")}, RuntimeError, "the input is float16"),
        ("laplace", {"output": complex}, RuntimeError, "the result is real"),
        ("laplace", {"output": "bool"}, RuntimeError, "numeric"),
        ("laplace", {"output": IMAGE.T}, RuntimeError, "output shape"),
        ("laplace", {"output": np.broadcast_to(IMAGE, IMAGE.shape)}, ValueError, "read-only"),
    ],
)
def test_errors_have_scipys_types(kernels, name, options, error, message):
    with pytest.raises(error):
        getattr(scipy.ndimage, name)(**{"input": IMAGE} | options)
    with pytest.raises(error, match=message):
        getattr(ndimage, name)(**{"input": IMAGE} | options)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch cuda"])
def test_the_host_never_waits(library):
    cp, upload = pytest.importorskip("cupy"), uploader(library)
    image, weights, long = (upload(values(shape, "float32")) for shape in ((70, 268), (3, 3), (71,)))
    footprint, waves = weights > 0, upload(values((2, 3, 40), "complex64"))

    def run():
        ndimage.convolve(image, weights)
        ndimage.correlate(image, WEIGHTS, mode="constant", cval=2)
        ndimage.convolve1d(image, long)
        ndimage.gaussian_filter(image.T, 2)
        ndimage.maximum_filter(image, footprint=footprint)
        ndimage.uniform_filter1d(waves, 3)

    run()
    code = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 1000000000;); }'
    cp.RawKernel(code, "spin")((1,), (1,), ())
    run()
    assert not cp.cuda.Stream.null.done
    cp.cuda.Device().synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_large_images_get_kernels_of_their_own_and_the_same_results(dtype):
    upload, image = uploader("cupy"), values((1100, 1204), dtype, most=100)
    Case("correlate", (image, values((5, 5), "float32")), {}).check_twice(upload, upload)
    Case("convolve", (image, values((35, 33), "int8", most=2)), {"mode": "wrap"}).check_twice(upload)
    Case("gaussian_filter", (image, (2, 11)), {}, tolerance=2).check_twice(upload)
    Case("uniform_filter", (image.reshape(100, 44, 301), 3), {}).check_twice(upload)
    Case("minimum_filter", (image.reshape(1100, 301, 4), 5), {"axes": (0, 1)}).check_twice(upload)
    Case("sobel", (image,), {}).check_twice(upload)
    Case("laplace", (image,), {"mode": "constant", "cval": 7}).check_twice(upload)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "int64"])
def test_a_flat_region_keeps_its_level(dtype, device):
    low, high = max(np.iinfo(dtype).min, -(2**40)), min(np.iinfo(dtype).max, 2**40)
    levels = np.broadcast_to(np.linspace(low, high, 256).astype(dtype)[:, None, None], (256, 2, 3))
    with ndimage.watch(device=device):
        for sigma in (0.5, 0.6, 1, 1.1, 3, 20):
            np.testing.assert_array_equal(ndimage.gaussian_filter(levels, sigma, axes=(1, 2)), levels)
        np.testing.assert_array_equal(ndimage.correlate(levels, np.full((1, 7, 7), 1 / 49)), levels)
        np.testing.assert_array_equal(ndimage.uniform_filter(levels / 1, (1, 3, 3), dtype), levels)
        np.testing.assert_array_equal(ndimage.gaussian_filter(levels > 0, 1, axes=(1, 2)), levels > 0)


def test_a_sum_that_is_near_a_whole_number_but_past_rounding_is_truncated(device):
    row = np.int32([1, 200, -200, 2**30])
    with ndimage.watch(device=device):
        assert ndimage.correlate1d(row[:3], [1 - 1e-9]).tolist() == [0, 199, -199]
        assert ndimage.correlate1d(row[3:], [1 - 1e-13]).tolist() == [2**30 - 1]


@pytest.mark.parametrize("sigma", [0.3, 0.5, 1, 2.5, 30])
def test_the_float32_taps_of_a_gaussian_sum_to_one(sigma, device):
    impulse = np.eye(301, dtype="float32")[150]
    with ndimage.watch(device=device):
        taps = ndimage.gaussian_filter1d(impulse, sigma)
    assert abs(taps.sum(dtype=float) - 1) < 5e-9
    np.testing.assert_array_equal(taps, taps[::-1])
    np.testing.assert_allclose(taps, scipy.ndimage.gaussian_filter1d(impulse.astype(float), sigma), rtol=1e-5)


@pytest.mark.parametrize("rank", range(-1, 5))
def test_binary_structures(rank):
    for connectivity in range(-1, 6):
        want = scipy.ndimage.generate_binary_structure(rank, connectivity)
        equal(ndimage.generate_binary_structure(rank, connectivity), want, strict=True)


@pytest.mark.parametrize("name", ["white_tophat", "morphological_gradient", "grey_closing"])
def test_morphology_is_one_pipeline_and_may_write_over_its_input(name, device):
    image, disk = values((23, 41), "uint8", most=256), scipy.ndimage.generate_binary_structure(2, 1)
    want = getattr(scipy.ndimage, name)(image, footprint=disk)
    with ndimage.watch(device=device) as used:
        getattr(ndimage, name)(image, footprint=disk, output=image)
    equal(image, want)
    assert len(used) == 1


@pytest.mark.usefixtures("algorithms")
def test_a_structure_is_added_before_anything_wraps():
    assert ndimage.grey_erosion(np.uint8([1, 9, 9]), structure=[0, 0, 2], output=np.int16).tolist() == [1, 1, 7]
    assert ndimage.grey_erosion(np.uint8([9, 1, 9]), structure=[0, 0, 2], output=np.int16).tolist() == [-1, 1, 1]


@pytest.mark.usefixtures("algorithms")
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
@pytest.mark.parametrize("name", ["gaussian_laplace", "gaussian_gradient_magnitude"])
def test_gaussian_derivatives_of_integers(name, dtype):
    Case(name, (values((9, 12), dtype, most=99), 0.8), {}, 0).check()


def test_complex_channels_in_double_precision_are_scheduled():
    image = values((2, 3, 1, 2, 5, 2), "complex128")
    with ndimage.watch(device="simulator"):
        equal(ndimage.sobel(image, 0, mode="constant"), scipy.ndimage.sobel(image, 0, mode="constant"))


def test_a_repeated_erosion_sees_each_change_of_its_arguments():
    structure, mask = np.ones((3, 3), bool), IMAGE > -6
    for options in ({}, {}, {"border_value": 1}, {"origin": (0, 1)}, {"iterations": 2}, {}):
        for name in ("binary_erosion", "binary_opening"):
            equal(*(getattr(each, name)(mask, structure, **options) for each in (ndimage, scipy.ndimage)))
        structure[0, 0], mask = structure[0, 0] == bool(options), mask[::-1]

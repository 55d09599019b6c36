"""Random calls of SciPy's filters, and ways to make them through the drop-ins."""

import contextlib
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st

import schedconv as sc
from schedconv import ndimage, signal
from schedconv.frontends.scipy import calls, running
from schedconv.lang import arrays
from schedconv.runtime.recent import Recent

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
REALS = ["float32", "uint8", "float64", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"]
# A negative result wraps in uint64 to more than float64 holds exactly, so a second pass over it gives noise.
_CHAINED = [name for name in REALS if name != "uint64"]
COMPLEX = ["complex64", "complex128"]
SMALL = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple) | st.just((2, 3, 1, 2, 5, 2))
LARGE = st.sampled_from([(70, 268), (4100,), (37, 131), (35, 133, 3), (11, 19, 70), (2, 3, 18, 67), (300, 9)])


class Case(NamedTuple):
    name: str
    arrays: tuple
    options: dict
    tolerance: float = 0  # for whole numbers

    def check(self, upload=np.asarray, upload_others=np.asarray):
        ours, theirs = (signal, scipy.signal) if self.name.endswith("2d") else (ndimage, scipy.ndimage)
        want = getattr(theirs, self.name)(*self.arrays, **self.options)
        first, *others = self.arrays
        first, others = upload(first), [upload_others(a) if isinstance(a, np.ndarray) else a for a in others]
        result = getattr(ours, self.name)(first, *others, **self.options)
        assert type(result) is type(first)
        got = download(result)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind in "fc":
            error = 100 * np.finfo(want.dtype).eps
            np.testing.assert_allclose(got, want, error, error * max(np.abs(want).max(initial=0), 10))
        elif self.tolerance:
            np.testing.assert_allclose(got.astype(float), want.astype(float), 0, self.tolerance)
        else:
            np.testing.assert_array_equal(got, want != 0 if want.dtype == bool else want)

    def check_twice(self, *uploads):
        """The second call takes the short way."""
        self.check(*uploads)
        self.check(*uploads)


def download(array):
    return array.compute(scheduler="synchronous") if hasattr(array, "compute") else arrays.to_host(array)


def uploader(library):
    """Skips the test if the library is missing."""
    if library == "numpy":
        return np.asarray
    module = pytest.importorskip(library.split()[0])
    if library == "cupy":
        return module.asarray
    if library == "torch cuda" and not module.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return lambda array: module.from_numpy(np.array(array)).to(library.split()[1])


def for_each(strategy, examples, check):
    settings(max_examples=examples)(given(strategy)(lambda case: check(case)))()


@contextlib.contextmanager
def unscheduled():
    """Runs each algorithm by `sc.reference`, which lowers nothing, so that many calls can be tried."""

    def compiled(key, algorithm, sizes):
        def kernel(out=None, **inputs):
            result = sc.reference(algorithm(), **inputs)
            result = result if isinstance(result, tuple) else arrays.like_inputs(result, inputs.values())
            if out is not None:
                out[...] = result
            return result if out is None else out

        return kernel

    with (
        mock.patch.object(calls, "compiled", compiled),
        mock.patch.object(running, "compiled", compiled),
        mock.patch.object(calls, "_CALLS", Recent(512)),
    ):
        yield


@contextlib.contextmanager
def tensors_as_on_a_gpu():
    """So that weights take the way on which the host never sees their values."""
    with mock.patch.object(arrays, "on_device", arrays.is_torch), mock.patch.object(calls, "_CALLS", Recent(512)):
        yield


def values(shape, dtype, seed=0, most=9):
    """Whole numbers, a few of them zero."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    real, imaginary = random.integers(0 if dtype.kind in "bu" else -most, 2 if dtype.kind == "b" else most, (2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _weights(draw, shape):
    """Quarters or whole numbers, so that every sum is exact."""
    dtype = draw(st.sampled_from(["float64", "float32", "int64", "uint8", "complex64"]))
    weights = values(shape, dtype, draw(st.integers(0, 9)), most=4)
    weights[weights == 0] = draw(st.integers(0, 1))
    return np.asarray(weights / 4, dtype) if weights.dtype.kind in "fc" and draw(st.booleans()) else weights


def _start(draw, shapes, types=REALS + COMPLEX):
    """An image, and the arguments that all functions have."""
    image = values(draw(shapes), draw(st.sampled_from(types)), draw(st.integers(0, 9)))
    cvals = [0.0, 1, 2.5, -3, 300] + [1 - 2j] * (image.dtype.kind == "c")
    outputs = COMPLEX if image.dtype.kind == "c" else [t for t in REALS if t in types]
    output = draw(st.none() | st.none() | st.sampled_from(outputs).map(np.dtype))
    return image, {"cval": draw(st.sampled_from(cvals)), "output": output}


_MODE = st.sampled_from(["constant", *MODES, "grid-constant", "grid-mirror", "grid-wrap"])


def _axes(draw, image, options):
    """How many are filtered."""
    if image.ndim < 4 and draw(st.booleans()):
        return image.ndim
    axes = draw(st.lists(st.integers(0, image.ndim - 1), min_size=1, max_size=3, unique=True))
    options["axes"] = tuple(axis - image.ndim * draw(st.booleans()) for axis in axes)
    return len(axes)


def _each(draw, strategy, count):
    return draw(strategy | st.lists(strategy, min_size=count, max_size=count))


def _origin(draw, lengths):
    reach = (min(lengths) - 1) // 2  # right for each axis, whichever it falls on
    return _each(draw, st.integers(-(min(lengths) // 2), reach), len(lengths))


def _length(draw, longest=7):
    return draw(st.integers(1, longest) if draw(st.integers(0, 5)) else st.integers(66, 99))


def _with_weights(name, image, weights, options):
    if weights.dtype.kind == "c" and image.dtype.kind != "c":
        options["output"] = None
    return Case(name, (image, weights), options)


@st.composite
def dense(draw, shapes):
    image, options = _start(draw, shapes)
    count = _axes(draw, image, options)
    lengths = [draw(st.integers(1, 7 if count < 3 else 3)) for _ in range(count)]
    options |= {"mode": draw(_MODE), "origin": _origin(draw, lengths)}
    return _with_weights(draw(st.sampled_from(["correlate", "convolve"])), image, _weights(draw, lengths), options)


@st.composite
def rows(draw, shapes):
    (image, options), length = _start(draw, shapes), _length(draw, 17)
    options |= {"mode": draw(_MODE), "origin": draw(st.integers(-(length // 2), (length - 1) // 2))}
    options["axis"] = draw(st.integers(-image.ndim, image.ndim - 1))
    if (name := draw(st.sampled_from(["correlate1d", "convolve1d", "uniform_filter1d"]))) == "uniform_filter1d":
        return Case(name, (image, length), options)
    return _with_weights(name, image, _weights(draw, [length]), options)


@st.composite
def gaussians(draw, shapes):
    image, options = _start(draw, shapes, ["float32", "float64", "int16", "int64", *COMPLEX])
    options["truncate"] = draw(st.sampled_from([4.0, 2, 3.3]))
    floats = image.dtype.kind in "fc" if options["output"] is None else options["output"].kind in "fc"
    sigma, order = st.sampled_from([1, 0.6, 1.7, 9.5]), st.sampled_from([0, 0, 1, 2, 3] if floats else [0])
    radius = st.none() | st.integers(0, 4)
    if draw(st.integers(0, 3)) == 3:
        options |= {"axis": draw(st.integers(-1, image.ndim - 1)), "order": draw(order), "mode": draw(_MODE)}
        return Case("gaussian_filter1d", (image, draw(sigma)), options | {"radius": draw(radius)}, 1)
    count = _axes(draw, image, options)
    options |= {name: _each(draw, one, count) for name, one in (("order", order), ("mode", _MODE), ("radius", radius))}
    return Case("gaussian_filter", (image, _each(draw, sigma | st.just(0), count)), options, count)


@st.composite
def boxes(draw, shapes):
    name = draw(st.sampled_from(["uniform_filter", "minimum_filter", "maximum_filter"]))
    image, options = _start(draw, shapes, _CHAINED + COMPLEX * (name == "uniform_filter"))
    lengths = [_length(draw) for _ in range(_axes(draw, image, options))]
    options |= {"mode": _each(draw, _MODE, len(lengths)), "origin": _origin(draw, lengths)}
    return Case(name, (image, lengths if len(set(lengths)) > 1 else lengths[0]), options)


@st.composite
def footprints(draw, shapes):
    image, options = _start(draw, shapes, REALS)
    count = _axes(draw, image, options)
    lengths = [draw(st.integers(1 if n else 2, 7 if count < 3 else 3)) for n in range(count)]
    footprint = values(lengths, draw(st.sampled_from(["bool", "float32", "uint8"])), draw(st.integers(0, 9)), most=2)
    footprint.flat[:2] = draw(st.permutations([0, 1]))
    options |= {"mode": draw(_MODE), "origin": _origin(draw, lengths)}
    return Case(draw(st.sampled_from(["minimum_filter", "maximum_filter"])), (image, None, footprint), options)


@st.composite
def derivatives(draw, shapes):
    image, options = _start(draw, shapes, _CHAINED + COMPLEX)
    if (name := draw(st.sampled_from(["sobel", "laplace", "prewitt"]))) == "laplace":
        count = _axes(draw, image, options)
    else:
        count, options["axis"] = image.ndim, draw(st.integers(-image.ndim, image.ndim - 1))
    return Case(name, (image,), options | {"mode": _each(draw, _MODE, count)})


_MORPHOLOGY = ["white_tophat", "grey_opening", "grey_dilation", "morphological_gradient", "black_tophat"]
_MORPHOLOGY += ["grey_closing", "grey_erosion"]


@st.composite
def morphologies(draw, shapes):
    name, kind = draw(st.sampled_from(_MORPHOLOGY)), draw(st.sampled_from(["size", "footprint", "structure", "both"]))
    flat, gradient = kind in ("size", "footprint"), name == "morphological_gradient"
    # With a structure, SciPy's unsigned sums wrap.
    image, options = _start(draw, shapes, _CHAINED[: -1 if gradient else None] if flat else ["float32", "int16", "f8"])
    if gradient or "tophat" in name:  # SciPy has no type for the one, and refuses to cast most differences
        options["output"] = None if gradient or image.dtype == bool else draw(st.sampled_from([None, np.float64]))
    count = _axes(draw, image, options)
    options |= {"axes": sorted(axis % image.ndim for axis in options["axes"])} if "axes" in options else {}
    lengths = [_length(draw) if kind == "size" else draw(st.integers(1, 5 if count < 3 else 3)) for _ in range(count)]
    options |= {"mode": draw(_MODE), "origin": _origin(draw, lengths), "cval": draw(st.sampled_from([0, 1, 5]))}
    footprint = values(lengths, "bool", draw(st.integers(0, 9)))
    footprint.flat[-1] = True
    given = {"size": lengths, "footprint": footprint, "structure": values(lengths, "float64", 1, most=4)}
    keys = ("footprint", "structure") if kind == "both" else (kind,)
    return Case(name, (image,), options | {key: given[key] for key in keys})


@st.composite
def slopes(draw, shapes):
    name = draw(st.sampled_from(["gaussian_laplace", "gaussian_gradient_magnitude", "minimum_filter1d"]))
    if name == "minimum_filter1d":
        (image, options), length = _start(draw, shapes, REALS), _length(draw)
        options |= {"axis": draw(st.integers(-1, image.ndim - 1)), "origin": draw(st.integers(0, (length - 1) // 2))}
        return Case(draw(st.sampled_from([name, "maximum_filter1d"])), (image, length), options | {"mode": draw(_MODE)})
    image, options = _start(draw, shapes, ["float32", "float64", *COMPLEX * (name == "gaussian_laplace")])
    count = _axes(draw, image, options)
    options |= {"mode": _each(draw, _MODE, count), "cval": 2} | draw(
        st.sampled_from([{}, {"truncate": 2}, {"radius": 3}])
    )
    sigmas = _each(draw, st.sampled_from([1, 0.6, 1.7, 0]), count if name == "gaussian_laplace" else image.ndim)
    return Case(name, (image, sigmas), options)


FAMILIES = [dense, rows, gaussians, boxes, footprints, derivatives, morphologies, slopes]


@st.composite
def signals(draw, shapes):
    first = values(draw(shapes), draw(st.sampled_from(REALS + COMPLEX)), draw(st.integers(0, 9)), most=99)
    lengths = draw(st.tuples(st.integers(1, 8), st.integers(1, 8)) | st.sampled_from([(2, 70), (67, 1)]))
    types = [first.dtype.name, *REALS, *COMPLEX] if first.dtype != bool else REALS[:-1]
    second, mode = values(lengths, draw(st.sampled_from(types)), 1), draw(st.sampled_from(["full", "same", "valid"]))
    if mode == "valid" and math.prod(np.subtract(first.shape, lengths)) < 0:
        mode = "full"
    fills = [0, 3, 1.5] + [2 - 1j] * ("c" in (first.dtype.kind, second.dtype.kind))
    boundary = draw(st.sampled_from(["fill", "wrap", "symm", "pad", "circular", "symmetric"]))
    options = {"mode": mode, "boundary": boundary, "fillvalue": draw(st.sampled_from(fills))}
    return Case(draw(st.sampled_from(["convolve2d", "correlate2d"])), (first, second), options)

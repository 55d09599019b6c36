"""Random calls of SciPy's ranks, binary morphology, interpolation, recursive filters and resampling."""

import random
import warnings
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.signal
from scipy_cases import COMPLEX, MODES, REALS, download, values

from schedconv import ndimage, signal

SHAPES = [(9,), (1,), (2,), (23,), (5, 7), (1, 6), (8, 2), (6, 6), (3, 4, 5), (6, 7, 3), (2, 1, 3, 5)]
LARGE = [(70, 268), (4100,), (37, 131), (35, 133, 3), (11, 19, 70), (300, 9)]
_ALL_MODES = [*MODES, "grid-constant", "grid-mirror", "grid-wrap"]
_EXTENSIONS = ["constant", "wrap", "edge", "smooth", "symmetric", "reflect", "antisymmetric", "antireflect", "line"]


class Call(NamedTuple):
    name: str
    arguments: tuple
    options: dict
    data: int = 0  # which argument is the signal
    error: float = 100  # in units of the last place of the largest result

    def made(self, upload=np.asarray):
        arguments = [upload(each) if n == self.data else each for n, each in enumerate(self.arguments)]
        return getattr(signal if hasattr(signal, self.name) else ndimage, self.name)(*arguments, **self.options)

    def _wanted(self, theirs):
        """SciPy's FFT takes each input in its own precision, and makes noise of bools."""
        if self.name not in ("convolve", "correlate", "fftconvolve", "oaconvolve"):
            return theirs(*self.arguments, **self.options)
        options = self.options | ({"method": "direct"} if "method" in self.options else {})
        dtype = np.result_type(*self.arguments) if "method" in options else theirs(*self.arguments, **options).dtype
        wide = np.result_type(dtype, np.int64)
        return theirs(*(each.astype(wide) for each in self.arguments), **options).astype(dtype)

    def check(self, upload=np.asarray):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs = getattr(scipy.signal if hasattr(signal, self.name) else scipy.ndimage, self.name)
            results = self.made(upload), self._wanted(theirs)
        for result, want in zip(*results) if "zi" in self.options else [results]:
            assert type(result) is type(upload(self.arguments[self.data]))
            got = download(result)
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "fc":
                error = self.error * np.finfo(want.dtype).eps * max(np.abs(want).max(initial=0), 10)
                np.testing.assert_allclose(got, want, 0, error)
            else:  # a spline's value may lie a rounding error from a half
                np.testing.assert_allclose(got.astype(float), want.astype(float), 0, self.options.get("order", 0) > 0)
                assert (got != want).sum() <= 3 + got.size // 5


def _image(draw, shapes, types):
    return values(draw.choice(shapes), draw.choice(types), draw.randrange(99), most=90)


def _window(draw, image, options, longest):
    """The lengths of one, with its axes and origin among the options."""
    count = image.ndim
    if count > 3 or draw.random() < 0.3:
        options["axes"] = tuple(sorted(draw.sample(range(count), count := draw.randint(1, min(count, 3)))))
    lengths = [draw.randint(1, longest[count - 1]) for _ in range(count)]
    if draw.random() < 0.5:
        options["origin"] = [draw.randint(-(n // 2), (n - 1) // 2) for n in lengths]
    return lengths


def _mask(draw, shape):
    mask = np.random.default_rng(draw.randrange(99)).random(shape) < draw.choice([0.4, 0.8, 1])
    mask.flat[draw.randrange(mask.size)] = True
    return mask


def ranks(draw, shapes):
    if draw.random() < 0.2:
        image = _image(draw, shapes, ["float32", "uint8", "float64", "int16"])
        sizes = draw.choice([None, 3, [draw.choice([1, 3, 5][: 6 - image.ndim]) for _ in image.shape]])
        return Call("medfilt2d" if image.ndim == 2 and sizes else "medfilt", (image, sizes), {})
    image, options = _image(draw, shapes, REALS), {"mode": draw.choice(_ALL_MODES), "cval": draw.choice([0, 1])}
    if image.ndim == 1:  # SciPy's way with one axis ignores a footprint's gaps
        image = image[None]
    lengths = _window(draw, image, options, (7, 6, 3))
    footprint = _mask(draw, lengths) if draw.random() < 0.5 else None
    options |= {"size": lengths} if footprint is None else {"footprint": footprint}
    count = np.prod(lengths) if footprint is None else footprint.sum()
    name, *more = draw.choice(
        [
            ["median_filter"],
            ["rank_filter", draw.randrange(-count, count)],
            ["percentile_filter", draw.randint(-100, 100)],
        ]
    )
    return Call(name, (image, *more), options | {"output": draw.choice([None, None, np.float64])})


def binary(draw, shapes):
    shape, options = draw.choice(shapes), {"border_value": draw.randint(0, 1), "iterations": draw.choice([1, 1, 2, 5])}
    image = _mask(draw, shape).astype(draw.choice(["bool", "bool", "uint8", "float32", "int64"]))
    lengths = _window(draw, image, options, (5, 4, 3))
    # SciPy's quicker way with several iterations writes out of bounds under a structure longer than the image.
    options |= {"structure": _mask(draw, lengths), "brute_force": True}
    if draw.random() < 0.3:
        options |= {"structure": None, "origin": 0, "iterations": draw.choice([0, options["iterations"]])}
    if draw.random() < 0.3:
        options["mask"] = _mask(draw, shape).astype(draw.choice(["bool", "uint8"]))
    return Call("binary_" + draw.choice(["erosion", "dilation", "opening", "closing"]), (image,), options)


def interpolation(draw, shapes):
    image = _image(draw, shapes, ["float32", "float64", "float64", "uint8", "int16", *COMPLEX])
    order, mode, rank = draw.randint(0, 5 if image.ndim < 4 else 1), draw.choice(_ALL_MODES), image.ndim
    options = {"order": order, "mode": mode, "cval": draw.choice([0, 7.25]), "prefilter": draw.random() < 0.8}
    # On a short axis, SciPy's coefficients are not exact in the modes that reflect.
    if (inexact := mode in ("reflect", "grid-mirror", "nearest") and min(image.shape) < 40) and order > 1:
        options["prefilter"] = mode == "nearest" and order < 4
    numbers = np.random.default_rng(draw.randrange(999))
    name = draw.choice(
        ["zoom", "shift", "affine_transform", "map_coordinates", "spline_filter"] + ["rotate"] * (rank > 1)
    )
    if name == "spline_filter":
        options = {
            "order": max(order, 2),
            "mode": "mirror" if inexact else mode,
            "output": np.result_type(image.dtype, np.float32),
        }
        name, axis = draw.choice([(name, {}), ("spline_filter1d", {"axis": draw.randrange(-rank, rank)})])
        return Call(name, (image,), options | axis, error=1000)
    if name == "zoom":
        options["grid_mode"] = draw.random() < 0.5 and image.dtype.kind != "c"  # where SciPy drops it
        # Where the last place lies past the end by rounding, SciPy gives it the fill.
        options["mode"] = "mirror" if mode in ("constant", "wrap") and not options["grid_mode"] else options["mode"]
        more = [[draw.choice([1, 2, 0.5, 1.37, 3]) for _ in range(rank)]]
    elif name == "shift":
        more = [[draw.choice([0, 1, -3, 0.5, -0.25, 40, draw.uniform(-30, 30)]) for _ in range(rank)]]
    elif name == "rotate":
        options |= {"axes": tuple(draw.sample(range(rank), 2)), "reshape": draw.random() < 0.5}
        more = [draw.choice([0, 90, 180, -90, draw.uniform(-400, 400), draw.uniform(-400, 400)])]
    elif name == "affine_transform":
        matrix = np.eye(rank) + numbers.normal(0, 0.4, (rank, rank))
        options["output_shape"] = draw.choice([None, tuple(draw.randint(1, 9) for _ in range(rank))])
        more = [matrix if draw.random() < 0.7 else matrix.diagonal(), numbers.normal(0, 3, rank)]
    else:
        places = numbers.uniform(-1.5, 2.5, (*draw.choice(shapes), rank)) * image.shape
        places = np.round(places * 4) / 4 if draw.random() < 0.5 else places
        more = [np.moveaxis(places, -1, 0).astype(draw.choice(["float64", "float32", "int32"]))]
    return Call(name, (image, *more), options, error=1000)


def recursive(draw, shapes):
    x = _image(draw, shapes, ["float32", "float64", "int16", *COMPLEX])
    options = {"axis": (d := draw.randrange(-x.ndim, x.ndim))}
    dtype = draw.choice(["float32", "float64", "float64", "complex128"])
    design = {"N": draw.randint(1, 4), "Wn": draw.uniform(0.2, 0.7), "btype": draw.choice(["low", "high"])}
    name, state = draw.choice(["lfilter", "sosfilt", "sosfiltfilt"]), list(x.shape)
    if name == "lfilter":
        b, a = scipy.signal.butter(**design)
        b = b if draw.random() < 0.6 else np.linspace(1, -2, draw.choice([1, 2, 7, 20]))
        turn = 1j if dtype == "complex128" else 1
        filter = ((2 * each * turn ** np.arange(len(each))).astype(dtype) for each in (b, a[: draw.choice([1, 9, 9])]))
        filter = tuple(filter)
        state[d] = max(map(len, filter)) - 1
    else:
        filter, state[d] = (scipy.signal.butter(**design, output="sos").astype(dtype),), 2
        state.insert(0, len(filter[0]))
    if name == "sosfiltfilt":
        padlen = None if x.shape[d] > 15 else draw.randrange(x.shape[d])
        options |= {"padtype": draw.choice(["odd", "even", "constant", None]), "padlen": padlen}
        # SciPy extends integers in their own type, and finds the steady state in that of the coefficients.
        x, filter = x.astype(np.result_type(x.dtype, np.float32)), (filter[0].real.astype(float),)
    elif all(state) and draw.random() < 0.5:
        options["zi"] = values(state, draw.choice([dtype, x.dtype]))
    return Call(
        name, (*filter, x), options, len(filter), 1e10 if x.real.dtype == np.float32 and name == "sosfiltfilt" else 2000
    )


def resampling(draw, shapes):
    x, rates = _image(draw, shapes, ["float32", "float64", "int16", *COMPLEX]), (draw.randint(1, 5), draw.randint(1, 5))
    d, h = (
        draw.randrange(-x.ndim, x.ndim),
        values((draw.randint(1, 30),), draw.choice(["float32", "float64", "complex64"])),
    )
    mode = draw.choice(_EXTENSIONS if x.shape[d] > 1 else _EXTENSIONS[:3])  # the others divide by zero in SciPy
    if draw.random() < 0.5:
        return Call("upfirdn", (h, x, *rates), {"axis": d, "mode": mode, "cval": draw.choice([0, 2])}, 1, 1000)
    mode = draw.choice([mode, "constant", "mean"] + ["median", "maximum", "minimum"] * (x.dtype.kind != "c"))
    x = (
        x.astype(np.result_type(x, h.real)) if mode == "mean" and x.dtype.kind != "i" else x
    )  # SciPy rounds it to x's type
    options = {"axis": d, "padtype": mode, "window": draw.choice([("kaiser", 5.0), ("kaiser", 5.0), "hann", h.real])}
    return Call("resample_poly", (x, *rates), options, error=1000)


def convolutions(draw, shapes):
    types = ["float32", "float32", "float64", "int16", "uint8", "int64", "bool", *COMPLEX]
    first, mode = _image(draw, shapes, types), draw.choice(["full", "same", "valid"])
    lengths = [draw.randint(1, min(n, 40) if mode == "valid" else 9) for n in first.shape]
    name, options = draw.choice(["fftconvolve", "oaconvolve", "convolve", "correlate"]), {"mode": mode}
    if name in ("convolve", "correlate"):
        options["method"] = draw.choice(["auto", "direct", "fft"])
    elif first.ndim > 3 or draw.random() < 0.5:
        options["axes"] = draw.sample(range(first.ndim), draw.randint(1, min(first.ndim, 3)))
        lengths = [
            m if d in options["axes"] else draw.choice([1, n]) for d, (n, m) in enumerate(zip(first.shape, lengths))
        ]
    inputs = first, values(lengths, draw.choice(types), most=5)
    # SciPy cuts an axis that the first is broadcast along.
    swapped = draw.random() < 0.3 and not (mode == "same" and "axes" in options)
    return Call(name, inputs[::-1] if swapped else inputs, options)


KINDS = ranks, binary, interpolation, recursive, resampling, convolutions


def calls(kind, count, shapes=SHAPES, first=0):
    return (kind(random.Random(seed), shapes) for seed in range(first, first + count))

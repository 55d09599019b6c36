"""Reads an image between its pixels: at any points, or on another grid."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

import schedconv as sc

from ..errors import listing
from ..ir.ops import real_type
from ..lang.algorithm.tensors import MODES
from ..lang.algorithm.types import floating
from .filters import letters_of
from .parts import (
    Source,
    Then,
    Weights,
    along,
    as_tensor,
    axes_of,
    check_alike,
    define,
    replaced,
    unused_name,
    whole,
)
from .splines import Knot, brought_near, interpolated

_FINEST_SCALE = 10_000  # the largest denominator that a float is taken to have
_MOST_WEIGHTS = 1 << 22


def _cubic(distance: Any) -> Any:
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, far)


_FILTERS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "linear": (1, lambda distance: 1 - distance),
    "cubic": (2, _cubic),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def sample(
    image: Source,
    coordinates: Sequence[Weights],
    order: int = 1,
    mode: str = "constant",
    *,
    value: float = 0,
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """The image at some points, given by an array for each of its axes z, y and x. Pixels lie at whole numbers.

    Order 0 takes the nearest pixel, 1 is linear, and 2 to 5 are B-splines, which smooth. Other axes are carried along.
    """
    letters, sampled = letters_of(image, layout)
    if whole(order, "order", 0) > 5 or mode not in MODES:
        raise sc.AlgorithmError(f"order= is 0 to 5 and mode= one of {listing(MODES)}, not {order!r} and {mode!r}")
    if not isinstance(coordinates, tuple | list) or len(coordinates) != len(sampled):
        raise sc.AlgorithmError(f"the axes {', '.join(sampled)} are sampled, so give a tuple with an array for each")
    sources = [as_tensor(each, f"coordinates_{letter}", name, image) for letter, each in zip(sampled, coordinates)]
    for other in sources[1:]:
        check_alike(other, sources[0], "the coordinates")
    points, start = axes_of(sources[0].shape), letters.index(sampled[0])
    carried = [None if a in sampled else sc.axes(**{a: n})[0] for a, n in zip(letters, image.shape)]
    knots = {}
    for d, source in zip(map(letters.index, sampled), sources):
        place = brought_near(sc.cast(source[points], floating(source.dtype)), image.shape[d], mode)
        knots[d] = Knot.at(place, order, image.shape[d], mode, real_type(floating(image.dtype)))
    before, after = ([axis for axis in part if axis is not None] for part in (carried[:start], carried[start:]))
    name = name or unused_name("sample", image, *sources)
    return define(name, (*before, *points, *after), interpolated(image, knots, carried, value), then)


def resize(
    image: Source,
    scale: float | Sequence[float] | None = None,
    filter: str = "lanczos",
    *,
    size: Sequence[int] | None = None,
    mode: str = "nearest",
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Scales the axes z, y and x, with the corners of the first pixel in place, and rounds their lengths down.

    The filter is "nearest", "linear", "cubic" or "lanczos". The last three widen where they shrink, against aliasing.
    """
    letters, resized = letters_of(image, layout)
    if filter not in (known := ["nearest", *_FILTERS]):
        raise sc.AlgorithmError(f"unknown filter {filter!r}; the filters are {listing(known)}")
    scales = _scales([image.shape[letters.index(letter)] for letter in resized], scale, size)
    name = name or unused_name("resized", image)
    # A pass along the rows costs the most for each output, so it comes where the rows are fewest.
    passes = sorted(zip(resized, scales), key=lambda each: 1 if each[0] == resized[-1] else 2 * (each[1] >= 1))
    for letter, factor in passes:
        d, last = letters.index(letter), letter == passes[-1][0]
        length = image.shape[d] * factor.numerator // factor.denominator
        axes = sc.axes(**dict(zip(letters, replaced(image.shape, d, length))))
        value = _resampled(along(mode, d, image), axes, d, factor, filter, f"{name}_weights_{letter}")
        image = define(name if last else f"{name}_{letter}", axes, value, then if last else None)
    assert isinstance(image, sc.Func)
    return image


def _scales(lengths: Sequence[Any], scale: Any, size: Any) -> list[Fraction]:
    if (scale is None) == (size is None):
        raise sc.AlgorithmError("give resize one of scale= and size=")
    given = size if scale is None else scale
    given = list(given) if isinstance(given, tuple | list) else [given] * len(lengths)
    positive = (isinstance(each, Real) and not isinstance(each, bool) and 0 < float(each) < math.inf for each in given)
    if len(given) != len(lengths) or not all(positive):
        raise sc.AlgorithmError(f"{len(lengths)} axes are resized, so give a positive number for all or for each")
    if scale is not None:
        return [Fraction(str(each)).limit_denominator(max(_FINEST_SCALE, math.ceil(1 / each))) for each in given]
    if not all(isinstance(length, int) and length for length in lengths):
        raise sc.AlgorithmError("size= needs an image whose lengths are numbers; for one of sc.sizes, give scale=")
    return [Fraction(whole(each, "a size"), length) for each, length in zip(given, lengths)]


def _resampled(image: sc.Tensor, axes: Sequence[sc.Axis], d: int, scale: Fraction, filter: str, name: str) -> sc.Expr:
    """An output of one pass. The weights repeat after as many outputs as the scale's numerator."""
    up, down = scale.numerator, scale.denominator
    if filter == "nearest":
        return image[replaced(axes, d, (axes[d] * 2 * down + down) // (2 * up))]
    (reach, shape), width = _FILTERS[filter], max(1 / scale, Fraction(1))
    count, offset = math.ceil(2 * reach * width), (down - up - 2 * reach * max(up, down)) // 2 + up
    if count * up > _MOST_WEIGHTS:
        raise sc.AlgorithmError(f"a scale of {scale} takes {count * up:,} weights, and {_MOST_WEIGHTS:,} is the limit")
    outputs = np.arange(up)
    taps = (outputs * down + offset) // up + np.arange(count)[:, None]
    distances = np.abs(taps + 0.5 - (outputs + 0.5) * down / up) / float(width)
    table = np.where(distances < reach, shape(distances), 0)
    weights, (k,) = sc.constant(table / table.sum(0), name, real_type(floating(image.dtype))), sc.axes(k=count)
    return sc.sum(weights[k, axes[d] % up] * image[replaced(axes, d, (axes[d] * down + offset) // up + k)], k)

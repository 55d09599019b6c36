"""The operators that read an image between its pixels."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.expr import IndexValue
from ...ir.index import Index, index
from ...ir.ops import is_float
from ...lang.algorithm.types import floating
from ...lang.algorithm.values import wrap_extent
from ...library.parts import product, replaced
from .builder import Builder
from .shapes import shown
from .values import Open, Stored, Value, axes_for, position, shape_of

_REACH = {"linear": 1, "cubic": 2}
_FAR = 2**30  # pixels, past which a coordinate is clamped to make an integer of it


class Ruler(NamedTuple):
    """Output `x` of an axis of this `length` lies at `(slope * x + offset) / divisor` in the input."""

    length: Index
    slope: Index
    offset: Index
    divisor: Index
    width: Fraction = Fraction(1)  # of the filter, in pixels, against aliasing


class Filter(NamedTuple):
    kind: str  # "linear", "cubic", or how the nearest is found: "floor", "ceil", "half up" or "half down"
    sharpness: float = -0.75  # of a cubic
    inside: bool = False  # whether only pixels of the image count, in place of its edge repeated

    def weight(self, distance: sc.Expr) -> sc.Expr:
        if self.kind == "linear":
            return sc.maximum(1 - distance, 0)
        near, far = self.cubics(distance)
        return sc.select(distance <= 1, near, sc.select(distance < 2, far, 0))

    def cubics(self, distance: sc.Expr) -> tuple[sc.Expr, sc.Expr]:
        """The weight at a distance up to 1, and that from 1 to 2."""
        a, square = self.sharpness, distance * distance
        return ((a + 2) * distance - (a + 3)) * square + 1, (((distance - 5) * distance + 8) * distance - 4) * a


def resize(
    build: Builder, name: str, value: Value, rulers: dict[int, Ruler], filter: Filter, outside: float | None = None
) -> Value:
    """Resamples some axes, one at a time. Points beyond the image's first or last pixel get the value `outside`."""
    source, real = build.stored(value, f"{name}_image"), floating(value.dtype)
    if filter.kind in _REACH:
        for axis, ruler in sorted(rulers.items()):
            over = axes_for(replaced(source.shape, axis, ruler.length))
            bordered = source.bordered(replaced([None] * len(over), axis, "nearest"))
            part = Open(f"{name}_pass", over, _weighted(bordered, over, axis, ruler, filter), source.order, real)
            source = part if axis == max(rulers) else build.stored(part, name, wide=True)  # type: ignore[assignment]
        result = build.opened(source, name)
        over, element = result.axes, result.value
        element = element if is_float(value.dtype) else sc.cast(element, value.dtype, saturate=True)
    else:
        over = axes_for(tuple(rulers[d].length if d in rulers else n for d, n in enumerate(source.shape)))
        point = [_nearest(at, rulers[d], filter.kind) if d in rulers else at for d, at in enumerate(over)]
        element = source.bordered(["nearest" if d in rulers else None for d in range(len(over))])[point]
    for axis, ruler in rulers.items() if outside is not None else ():
        top, end = _scaled(over[axis], ruler), wrap_extent((shape_of(value)[axis] - 1) * ruler.divisor)
        beyond = (sc.cast(top, "int64") < 0) | (sc.cast(top - end, "int64") > 0)
        element = sc.select(beyond, sc.cast(outside or 0, real if is_float(value.dtype) else value.dtype), element)
    return Open(name, over, element, source.order, value.dtype)


def ratio(build: Builder, top: Index, bottom: Index) -> tuple[Index, Index]:
    """The two in their lowest terms, which are numbers if one is a multiple of the other at all sizes."""
    found = Fraction(*(max(build.sizes.hint(length), 1) for length in (top, bottom)))
    plain = top * found.denominator == bottom * found.numerator
    return (index(found.numerator), index(found.denominator)) if plain else (top, bottom)


def _scaled(at: sc.Axis, ruler: Ruler) -> sc.Expr:
    return at * wrap_extent(ruler.slope) + wrap_extent(ruler.offset)


def _floor(top: sc.Expr, divisor: Index) -> sc.Expr:
    return sc.Expr(IndexValue(position(top) // divisor))


def _nearest(at: sc.Axis, ruler: Ruler, rounding: str) -> sc.Expr:
    whole = wrap_extent(ruler.divisor)
    more = {"floor": 0, "ceil": 2 * whole - 1, "half up": whole, "half down": whole - 1}[rounding]
    return _floor(2 * _scaled(at, ruler) + more, ruler.divisor * 2)


def _weighted(image: Stored, over: Sequence[sc.Axis], axis: int, ruler: Ruler, filter: Filter) -> sc.Expr:
    real, reach = floating(image.dtype), math.ceil(_REACH[filter.kind] * ruler.width)
    below, whole = _floor(top := _scaled(over[axis], ruler), ruler.divisor), wrap_extent(ruler.divisor)
    fraction = sc.cast(top - below * whole, real) / whole

    def tap(k: sc.Expr | int) -> tuple[sc.Expr, sc.Expr]:
        place, distance = below + k + 1 - reach, abs(fraction + (reach - 1 - k))
        weight = filter.weight(distance if ruler.width == 1 else distance / float(ruler.width))
        if filter.inside:
            weight = sc.select((place >= 0) & (place < wrap_extent(shape_of(image)[axis])), weight, 0)
        return weight, image[replaced(over, axis, place)]

    if ruler.width > 1:
        weight, element = tap(k := sc.axes(k=2 * reach)[0])
        return sc.sum(weight * element, k) / sc.sum(weight, k)
    taps = [tap(k) for k in range(2 * reach)]
    total = _added([weight * element for weight, element in taps])
    return total / _added([weight for weight, _ in taps]) if filter.inside else total


def _added(terms: Sequence[sc.Expr]) -> sc.Expr:
    return sum(terms[1:], terms[0])


def grid_sample(
    build: Builder,
    name: str,
    image: Value,
    grid: Value,
    kind: str,
    padding: str,
    corners: bool,
    rounds_last: bool = False,
) -> Value:
    """The image at the grid's points, which run from -1 to 1, with their last axis first.

    `kind` is "nearest", "linear" or "cubic", and `padding` "zeros", "border" or "reflection". With `corners`, -1 and
    1 are the middles of the outer pixels, and otherwise their edges. With `rounds_last`, a point is reflected before
    its nearest pixel is found, which can change a tie.
    """
    own, points = shape_of(image), shape_of(grid)
    if not (len(own) == len(points) > 2 and points[-1] == len(own) - 2 and build.sizes.equal(own[0], points[0])):
        raise AlgorithmError(f"a grid of shape {shown(points)} does not fit an image of shape {shown(own)}")
    source = build.stored(image, f"{name}_image")
    places, over = build.stored(grid, f"{name}_grid", wide=True), axes_for((*own[:2], *points[1:-1]))
    mode = {"zeros": "constant", "border": "nearest", "reflection": "mirror" if corners else "reflect"}[padding]
    along = []
    for d, length in enumerate(map(wrap_extent, own[2:])):
        at = sc.cast(places[(over[0], *over[2:], len(own) - 3 - d)], floating(grid.dtype)) + 1
        at = at * (length - 1) / 2 if corners else (at * length - 1) / 2
        at = sc.clamp(at, 0, length - 1) if padding == "border" and kind != "cubic" else sc.clamp(at, -_FAR, _FAR)
        if kind == "nearest":
            if rounds_last and mode == "reflect":
                turn = abs(at + 0.5) % (2 * length)
                at = sc.minimum(turn, 2 * length - turn) - 0.5
            at = sc.select(sc.isnan(at), -1, at) if padding == "zeros" else at  # which a cast would make pixel 0
            along.append([(sc.cast(sc.round(at), "int32"), sc.cast(1, at.dtype))])
            continue
        fraction, below = at - sc.floor(at), sc.cast(sc.floor(at), "int32")
        steps = range(1 - _REACH[kind], 1 + _REACH[kind])
        distances = [fraction - k if k <= 0 else k - fraction for k in steps]
        weights = (
            1 - t if kind == "linear" else Filter(kind).cubics(t)[k in (-1, 2)] for k, t in zip(steps, distances)
        )
        along.append([(below + k, weight) for k, weight in zip(steps, weights)])
    bordered, terms = source.bordered([None, None, *[mode] * len(along)]), []
    for taps in itertools.product(*along):
        element = bordered[(*over[:2], *(place for place, _ in taps))]
        terms.append(element if kind == "nearest" else element * product(weight for _, weight in taps))
    return Open(name, over, _added(terms), source.order, image.dtype)

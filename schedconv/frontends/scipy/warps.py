"""Writes an interpolation as an algorithm: the spline's coefficients, and then its values at each output's place."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

import schedconv as sc

from ...ir.expr import DType
from ...ir.ops import complex_type, real_type
from ...library.parts import Source, all_of, along, axes_of, define, in_precision, replaced
from ...library.splines import Knot, brought_near, interpolated, prefilter_taps
from .running import Shape
from .scipy_arguments import spline_mode

_PAD = 12  # elements that SciPy adds where a mode has no exact coefficients
_TAP_MODES = {
    "constant": "mirror",
    "wrap": "mirror",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
    "grid-mirror": "reflect",
}


class Warp(NamedTuple):
    """All that the algorithm depends on.

    A place is `(output + before) * scale + after` along each axis, a `matrix` times the output's, or "given".
    """

    kind: Literal["scaled", "matrix", "given"]
    axes: tuple[int, ...]  # that are interpolated; in the order of their passes, if they are scaled
    order: int
    mode: str
    prefilter: bool
    source: DType
    target: DType
    coordinates: DType | None = None

    @property
    def work(self) -> DType:
        return np.dtype("float32" if real_type(self.source) == real_type(self.target) == np.float32 else "float64")

    @property
    def takes_fill(self) -> bool:
        return bool(self.axes) and (self.mode in ("constant", "grid-constant") or self.target.kind not in "fc")

    @property
    def fill(self) -> DType:
        own = self.work if self.order else np.dtype("float64")
        return complex_type(own) if self.source.kind == "c" else own


def algorithm(warp: Warp, given: Shape, made: Shape) -> sc.Func:
    """The axes that are carried along have the lengths of `given`, and `made` has the others."""
    image: Source = sc.Input("image", given, warp.source)
    lengths, whole = iter(made), len(warp.axes) == len(given) and warp.kind != "scaled"
    axes = axes_of(made if whole else [next(lengths) if d in warp.axes else n for d, n in enumerate(given)])
    fill = sc.Input("cval", (), warp.fill)
    pad = _PAD * (warp.prefilter and warp.mode in ("nearest", "grid-constant"))
    image = _coefficients(warp, image, pad, fill) if warp.prefilter else image
    points = axes if whole else [axes[d] for d in sorted(warp.axes)]
    places = {d: place + pad if pad else place for d, place in _places(warp, points, made).items()}
    knots, valid = {}, list[sc.Expr]()
    for d, place in places.items():
        place, inside = _mapped(place, image.shape[d], warp.mode)
        knots[d] = Knot.at(place, warp.order, image.shape[d], _TAP_MODES.get(warp.mode, warp.mode), warp.work)
        valid.append(define(f"valid{d}", [axes[d]], inside)[axes[d]] if warp.kind == "scaled" else inside)
    if warp.kind == "scaled":
        value = _by_passes(warp, image, knots, axes, fill)
    else:
        value = interpolated(image, knots, [None] * len(knots) if whole else axes, fill)
    # In any other mode, only a NaN is no place.
    outside = fill if warp.mode == "constant" or warp.target.kind not in "fc" else sc.cast(np.nan, warp.fill)
    result = _stored(value, warp.target)
    return define("warped", axes, sc.select(all_of(valid), result, _stored(outside, warp.target)) if valid else result)


def _coefficients(warp: Warp, image: Source, pad: int, fill: sc.Expr) -> Source:
    if pad:
        axes = axes_of([n + 2 * pad * (d in warp.axes) for d, n in enumerate(image.shape)])
        at = [axis - pad * (d in warp.axes) for d, axis in enumerate(axes)]
        edged = sc.border(image, ["nearest" if d in warp.axes else None for d in range(len(at))])
        value = in_precision(edged[tuple(at)], warp.work)
        inside = all_of((at[d] >= 0) & (at[d] < image.shape[d]) for d in warp.axes)
        image = define("padded", axes, value if warp.mode == "nearest" else sc.select(inside, value, fill))
    taps = sc.constant(values := prefilter_taps(warp.order, warp.work), "prefilter", warp.work)
    axes, (k,) = axes_of(image.shape), sc.axes(k=len(values))
    for d in sorted(warp.axes, reverse=True):
        element = along(spline_mode(warp.mode), d, image)[replaced(axes, d, axes[d] + k - len(values) // 2)]
        image = define(f"coefficients_{axes[d].name}", axes, sc.sum(in_precision(element, warp.work) * taps[k], k))
    return image


def _places(warp: Warp, points: Sequence[sc.Axis], made: Shape) -> dict[int, sc.Expr]:
    """Where along each interpolated axis an output lies."""
    axes, at = sorted(warp.axes), [sc.cast(point, "float64") for point in points]
    if warp.coordinates:
        source = sc.Input("coordinates", (len(axes), *made), warp.coordinates)
        single = warp.coordinates == warp.work and not warp.prefilter
        return {d: sc.cast(source[(d, *points)], warp.work if single else "float64") for d in axes}

    def number(name: str) -> sc.Input:
        return sc.Input(name, (), "float64")

    def times(x: sc.Expr, name: str, d: int) -> sc.Expr:
        """The minimum also rules out a fused multiply-add, which could take a place past an edge."""
        return sc.minimum(x * number(name), most[d])

    most = {d: number(f"most{d}") for d in axes}
    if warp.kind == "scaled":
        return {d: times(x + number(f"before{d}"), f"scale{d}", d) + number(f"after{d}") for d, x in zip(axes, at)}
    rows = ([times(x, f"matrix{n}_{column}", d) for column, x in enumerate(at)] for n, d in enumerate(axes))
    return {d: sum(row, number(f"offset{n}")[()]) for n, (d, row) in enumerate(zip(axes, rows))}


def _mapped(place: sc.Expr, length: sc.Expr | int, mode: str) -> tuple[sc.Expr, sc.Expr]:
    """The place near the axis that the mode takes this one to, and whether it has a value and not the fill."""
    if mode == "constant":
        return place, (place >= 0) & (sc.cast(place, "float64") <= sc.cast(length - 1, "float64"))
    if mode == "wrap":  # whose first and last elements coincide
        place, last = sc.cast(place, "float64"), sc.cast(length - 1, "float64")
        turns = sc.floor(abs(place) / sc.maximum(last, 1))
        place = sc.select(place < 0, place + last * (turns + 1), sc.select(place > last, place - last * turns, place))
    else:
        place = brought_near(place, length, _TAP_MODES.get(mode, mode))
    return place, ~sc.isnan(place)


def _by_passes(warp: Warp, image: Source, knots: dict[int, Knot], made: Sequence[sc.Axis], fill: sc.Expr) -> sc.Expr:
    """One axis after another, each with tables of its taps' places and weights.

    One or two taps are written out, so that the passes can be inlined.
    """
    axes = tuple(axis if d in warp.axes else made[d] for d, axis in enumerate(axes_of(image.shape)))
    taps: Sequence[Any] = sc.axes(k=warp.order + 1) if warp.order > 1 else range(warp.order + 1)

    def term(d: int, tap: sc.Axis | int) -> sc.Expr:
        def tabled(stem: str, value: sc.Expr) -> sc.Expr:
            own = (made[d],) if isinstance(tap, int) else (tap, made[d])
            return define(f"{stem}_{made[d].name}{tap if isinstance(tap, int) else ''}", own, value)[own]

        value = image[replaced(axes, d, tabled("places", knots[d].place(tap)))]
        value = in_precision(value, warp.work) if warp.order else value
        if knots[d].mode == "constant":
            value = sc.select(tabled("inside", knots[d].inside(tap)), value, fill)
        return value * tabled("weights", sc.cast(knots[d].weight(tap), warp.work)) if warp.order else value

    value = image[axes]
    for d in warp.axes:
        image = image if d == warp.axes[0] else define(f"before_{made[d].name}", axes, value)
        axes = replaced(axes, d, made[d])
        first, *others = (term(d, tap) for tap in taps)
        value = sum(others, first) if isinstance(taps, range) else sc.sum(first, taps)
    return value


def _stored(value: sc.Expr, target: DType) -> sc.Expr:
    """SciPy rounds halves away from 0, and clamps."""
    if target.kind in "iu" and value.dtype.kind == "f":
        value = sc.select(value > 0, sc.floor(value + 0.5), sc.ceil(value - 0.5))
    if target.kind == "b":
        return value if value.dtype == target else sc.cast(value, "uint8") != 0
    return value if value.dtype == target else sc.cast(value, target, saturate=target.kind in "iu")

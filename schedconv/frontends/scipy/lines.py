"""Writes the filters of `signal` that run along one axis as algorithms."""

from typing import NamedTuple

import schedconv as sc

from ...ir.expr import DType
from ...library.parts import Source, along, axes_of, define, replaced
from ...library.recursive import Cascade, cascade, final_state
from .running import Shape

_BORDERS = {"edge": "nearest", "symmetric": "reflect", "reflect": "mirror", "wrap": "wrap", "zero": "constant"}
BACKGROUNDS = ("maximum", "mean", "median", "minimum")
EXTENSIONS = ("constant", "wrap", "edge", "smooth", "symmetric", "reflect", "antisymmetric", "antireflect", "line")


class Recursive(NamedTuple):
    """A cascade along the axis `d`. One that runs both ways first extends each line by `edge` elements."""

    d: int
    source: DType
    work: DType
    coefficients: DType
    arrays: tuple[tuple[int, ...], ...]  # the shapes of those of a `Cascade`
    state: DType | None = None
    both_ways: tuple[str, int] | None = None  # the extension, and its length


class Polyphase(NamedTuple):
    """Output `m` is the filter at `m * down + delay` of the signal with `up - 1` zeros after each sample."""

    d: int
    source: DType
    work: DType
    coefficients: DType
    up: int
    down: int
    taps: int
    delay: int | None  # with none, the result is as long as the filter reaches
    mode: str


def recursive(recipe: Recursive, shape: Shape) -> sc.Func | tuple[sc.Func, sc.Func]:
    d, values = recipe.d, sc.Input("x", shape, recipe.source)
    types = recipe.coefficients, recipe.coefficients, "float64", "float64"
    filter = Cascade(*map(sc.Input, Cascade._fields, recipe.arrays, types))
    if recipe.both_ways:
        return _both_ways(values, filter, d, recipe.work, *recipe.both_ways)
    if recipe.state is None:
        return cascade(values, filter, d, "")
    state = sc.Input("zi", replaced(shape, d, max(each[1] for each in recipe.arrays[:2]) - 1), recipe.state)
    axes = axes_of(state.shape)
    start = define("start", axes, sc.cast(state[axes], recipe.work))
    result = cascade(values, filter, d, "", state=start)
    return result, final_state(values, result, filter, d, start)


def _both_ways(values: Source, filter: Cascade, d: int, work: DType, mode: str, edge: int) -> sc.Func:
    """Each way starts as if its first sample had always been. So it filters the differences from that, from rest."""
    gain, length = sc.Input("gain", (), filter.b.dtype), values.shape[d] + 2 * edge
    axes = axes_of(replaced(values.shape, d, length))
    made = define("extended", axes, _extended(values, axes, d, axes[d] - edge, mode, work))
    for stem, end in (("forward_", 0), ("backward_", length - 1)):
        level = made[replaced(axes, d, end)]
        swing = cascade(define(f"{stem}swing", axes, made[axes] - level), filter, d, stem, reverse=stem != "forward_")
        made = define(f"{stem}result", axes, swing[axes] + gain * level)
    axes = axes_of(values.shape)
    return define("filtered", axes, made[replaced(axes, d, axes[d] + edge)])


def _extended(values: Source, axes: Shape, d: int, at: sc.Expr, mode: str, work: DType) -> sc.Expr:
    """The line at any place, under one of SciPy's extensions."""
    length = values.shape[d]

    def read(border: str, place: sc.Expr | int) -> sc.Expr:
        return sc.cast(along(border, d, values)[replaced(axes, d, place)], work)

    if mode in _BORDERS:
        return read(_BORDERS[mode], at)
    first, last = read("nearest", 0), read("nearest", length - 1)
    if mode == "antisymmetric":
        return sc.select(at // length % 2 == 0, read("reflect", at), -read("reflect", at))
    if mode == "antireflect":
        turns, value = at // sc.maximum(length - 1, 1), read("mirror", at)
        outside = sc.select(
            turns % 2 == 0, value + turns * (last - first), (turns + 1) * last - (turns - 1) * first - value
        )
        return sc.select((at >= 0) & (at < length), value, outside)
    slopes = [(last - first) / sc.maximum(length - 1, 1)] * 2
    if mode == "smooth":
        slopes = [read("nearest", 1) - first, last - read("nearest", length - 2)]
    beyond = sc.select(at >= length, last + (at - length + 1) * slopes[1], read("nearest", at))
    return sc.select(at < 0, first + at * slopes[0], beyond)


def polyphase(recipe: Polyphase, shape: Shape) -> sc.Func:
    d, up, down, work, mode = recipe.d, recipe.up, recipe.down, recipe.work, recipe.mode
    values: Source = sc.Input("x", shape, recipe.source)
    count, delay, length = -(-recipe.taps // up), recipe.delay or 0, shape[d]
    reach = (length - 1) * up + recipe.taps if recipe.delay is None else length * up
    axes, (k,) = axes_of(replaced(shape, d, (reach - 1) // down + 1)), sc.axes(k=count)
    own, at, level = axes_of(shape), (axes[d] * down + delay) // up - k, None
    if mode in BACKGROUNDS:
        value = sc.cast(values[own], work)
        level = define("background", own[:d] + own[d + 1 :], _background(mode, value, own[d]))
        values, mode = define("swing", own, value - level[own[:d] + own[d + 1 :]]), "zero"
    if mode in _BORDERS:
        sample = _extended(values, axes, d, at, mode, work)
    else:
        before, after = count - 1, (recipe.taps + delay) // up + 1
        own = axes_of(replaced(shape, d, length + before + after))
        place = own[d] - before
        value = _extended(values, own, d, place, "zero" if mode == "constant" else mode, work)
        if mode == "constant":
            value = sc.select((place >= 0) & (place < length), value, sc.Input("cval", (), work))
        sample = define("extended", own, value)[replaced(axes, d, at + before)]
    total = sc.sum(sc.Input("h", (count, up), recipe.coefficients)[k, (axes[d] * down + delay) % up] * sample, k)
    return define("resampled", axes, total if level is None else total + level[axes[:d] + axes[d + 1 :]])


def _background(mode: str, value: sc.Expr, axis: sc.Axis) -> sc.Expr:
    if mode == "median":
        return (sc.rank(value, (axis.extent - 1) // 2, axis) + sc.median(value, axis)) / 2
    if mode == "mean":
        return sc.sum(value, axis) / axis.extent
    return sc.max(value, axis) if mode == "maximum" else sc.min(value, axis)

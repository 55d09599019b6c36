"""Reads the attributes of ONNX's `Resize`, `Upsample` and `GridSample`."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from ...errors import AlgorithmError
from ...ir.index import Index, index
from ..graph import resampling
from ..graph.builder import Builder
from ..graph.model import Node
from ..graph.resampling import Filter, Ruler
from ..graph.shapes import axes_of
from ..graph.values import Value, shape_of
from .lengths import lengths
from .views import one_of

_ROUNDINGS = {"round_prefer_floor": "half down", "round_prefer_ceil": "half up", "floor": "floor", "ceil": "ceil"}
_RULERS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)  # fmt: skip
_SAMPLERS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
_FINEST = 1 << 16  # denominator of a scale
_WHOLE = Fraction(0), Fraction(1)  # the region of an axis that is not cropped
Scale = tuple[Index, Index]  # outputs for so many inputs


def resize(build: Builder, node: Node, image: Value, *given: Any) -> Value:
    """`Resize` or `Upsample`. Before opset 11 it has only scales, and its first pixels coincide."""
    early, shape = node.version < 11 or node.operator == "Upsample", shape_of(image)
    region, scales, sizes = (None, *given, None)[:3] if early else (*given, None, None, None)[:3]
    axes = axes_of(node.get("axes", range(len(shape))), len(shape))
    mode = "asymmetric" if early else one_of(node, "coordinate_transformation_mode", _RULERS)
    crops = _fractions(region, "roi", 2 * len(axes)) if mode == "tf_crop_and_resize" else sorted(_WHOLE * len(axes))
    old = [shape[axis] for axis in axes]
    if sizes is not None and sizes.shape != (0,):
        new, ratios = _by_sizes(build, node, old, list(lengths(sizes, "sizes")))
    else:
        if min(factors := _fractions(scales, "scales", len(axes)), default=1) <= 0:
            raise AlgorithmError("its scales must be above 0")
        new = [length * each.numerator // each.denominator for length, each in zip(old, factors)]
        ratios = [(index(each.numerator), index(each.denominator)) for each in factors]
    kind, rulers = one_of(node, "mode", ("nearest", "linear", "cubic")), {}
    for axis, before, after, ratio, crop in zip(axes, old, new, ratios, zip(crops, crops[len(axes) :])):
        if ratio[0] != ratio[1] or crop != _WHOLE:
            ruler = Ruler(after, *_line(build, mode, before, after, ratio, *crop))
            if node.get("antialias") and kind != "nearest":
                ruler = ruler._replace(width=max(Fraction(*build.sizes.fixed(ratio[::-1])), Fraction(1)))
            elif early and kind == "nearest" and build.sizes.less(*ratio):  # an axis that shrinks rounds up
                ruler = ruler._replace(offset=ruler.divisor - 1)
            rulers[axis] = ruler
    if kind == "nearest":
        kind = one_of(node, "nearest_mode", _ROUNDINGS) if not early else "floor"
    weights = Filter(kind, node.get("cubic_coeff_a", -0.75), bool(node.get("exclude_outside")))
    outside = node.get("extrapolation_value") if mode == "tf_crop_and_resize" else None
    return resampling.resize(build, node.name, image, rulers, weights, outside) if rulers else image


def _fractions(value: Any, what: str, count: int) -> list[Fraction]:
    """The simplest fractions that round to these floats."""
    if not isinstance(value, np.ndarray) or value.shape != (count,) or not (abs(value.astype(float)) < _FINEST).all():
        raise AlgorithmError(f"its {what} must be a constant of the model, of {count} modest numbers")
    limits = [1 << n for n in range(_FINEST.bit_length())]
    near = ([Fraction(float(each)).limit_denominator(limit) for limit in limits] for each in value)
    return [
        next((f for f in found if value.dtype.type(float(f)) == each), found[-1]) for found, each in zip(near, value)
    ]


def _by_sizes(build: Builder, node: Node, old: list[Index], new: list[Index]) -> tuple[list[Index], list[Scale]]:
    if len(new) != len(old) or any(
        build.sizes.less(n, 1) for pair in zip(old, new) for n in pair if pair[0] != pair[1]
    ):
        raise AlgorithmError(f"its sizes must be {len(old)} numbers above 0, for axes that are not empty")
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        pick = one_of(node, "keep_aspect_ratio_policy", {"not_larger": min, "not_smaller": max})
        scale = pick(map(Fraction, build.sizes.fixed(new), build.sizes.fixed(old)))
        new = [index(math.floor(scale * length.const + Fraction(1, 2))) for length in old]
        return new, [(index(scale.numerator), index(scale.denominator))] * len(old)
    return new, [resampling.ratio(build, after, before) for before, after in zip(old, new)]


def _line(
    build: Builder, mode: str, old: Index, new: Index, scale: Scale, start: Fraction, end: Fraction
) -> tuple[Index, Index, Index]:
    """The slope, the offset and the divisor of a `Ruler`."""
    (up, down), unit = scale, math.lcm(start.denominator, end.denominator)
    if mode in ("align_corners", "tf_crop_and_resize"):
        if not build.sizes.less(1, new):
            return index(0), (old - 1) * int((start + end) * unit) * (mode != "align_corners"), index(2 * unit)
        return (old - 1) * int((end - start) * unit), (old - 1) * (new - 1) * int(start * unit), (new - 1) * unit
    if mode == "pytorch_half_pixel" and not build.sizes.less(1, new):
        return index(0), index(0), index(1)
    if mode == "asymmetric":
        return down, index(0), up
    more = {"tf_half_pixel_for_nn": up, "half_pixel_symmetric": old * up - new * down}.get(mode, index(0))
    return down * 2, down - up + more, up * 2


def grid_sample(build: Builder, node: Node, image: Value, grid: Value) -> Value:
    kind, padding = one_of(node, "mode", _SAMPLERS), one_of(node, "padding_mode", ("zeros", "border", "reflection"))
    return resampling.grid_sample(build, node.name, image, grid, kind, padding, bool(node.get("align_corners")))

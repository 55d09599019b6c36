"""The transposed layer, in which each pixel adds its filters to a larger image. Outputs gather what reaches them."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import schedconv as sc

from .layers import biased, share
from .parts import Layout, Length, Padding, Source, Steps, Then, check_equal, define, each, margins, unused_name, whole


class _Walk(NamedTuple):
    """How the outputs along one axis meet pixels and taps."""

    axis: sc.Axis
    step: sc.Axis  # counts the pixels that reach an output
    pixel: sc.Expr
    tap: sc.Expr
    hits: Sequence[sc.Expr]  # the condition under which a step has a tap, unless all have
    has_pixel: sc.Expr


def conv_transpose(
    image: Source,
    weights: Source,
    bias: Source | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weights_layout: str | None = None,
    output_layout: str | None = None,
    plain: bool = False,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Axes n, f, y and x, summed over c, ky and kx, which count the pixels that reach an output.

    The weights are (channels, filters of a group, rows, columns), "IOHW", with the filters last if the image's
    channels are. `plain` changes no value: it makes the term a bare product, as tensor cores need.
    """
    order = Layout(layout)
    filters, rank = order.of_weights(weights_layout, "I", "O"), order.rank
    (N, C, *lengths), (channels, FG, *counts) = order.shape(image), filters.shape(weights, "weights")
    check_equal(channels, C, f"the channels of {weights.name}, and of {image.name}")
    CG = share(C, groups, "channels") if whole(groups, "groups") > 1 else C
    n, f, c = sc.axes(n=N, f=FG * groups, c=CG)
    strides, pads, gaps = each(stride, "stride", rank), margins(padding, rank), each(dilation, "dilation", rank)
    extras = each(output_padding, "output_padding", rank, 0)
    walks = [
        _walk(loop, L, (L - 1) * s - sum(p) + d * (K - 1) + 1 + extra, K, s, p[0], d)
        for loop, L, K, s, p, d, extra in zip(order.loops, lengths, counts, strides, pads, gaps, extras)
    ]

    channel, own = (c + f // (size := whole(FG, "a group's filters")) * CG, f % size) if groups > 1 else (c, f)
    element = sc.border(image, "constant")[order.at(n, channel, *(walk.pixel for walk in walks))]
    term = element * sc.border(weights, "constant")[filters.at(channel, own, *(walk.tap for walk in walks))]
    hits = [hit for walk in walks for hit in walk.hits]
    if hits and not plain:
        term = sc.select(_all(hits), term, 0)
    # The borders' zeros stand for no term at all, so a NaN or an infinity must not meet them.
    reaches = _all([*hits, *(walk.has_pixel for walk in walks)])
    total = biased(sc.sum(term, order.terms(c, *(walk.step for walk in walks)), where=reaches), bias, f)
    axes = order.of_output(output_layout).at(n, f, *(walk.axis for walk in walks))
    return define(name or unused_name("transposed", image, weights, bias), axes, total, then)


def _all(conditions: Sequence[sc.Expr]) -> sc.Expr:
    return functools.reduce(operator.and_, conditions)


def _walk(loop: str, pixels: Length, length: Length, taps: Length, stride: int, before: int, gap: int) -> _Walk:
    span = gap * (taps - 1) + 1
    hop = 1 if gap % stride else gap // stride  # over pixels that meet only the holes of a dilated filter
    x, k = sc.axes(**{loop: length, f"k{loop}": (span + stride * hop - 1) // (stride * hop)})
    offset = (x + before) % stride + k * stride * hop  # from the pixel's corner in the output
    tap = offset // gap + offset % gap * taps  # past the last, for a hole
    always = stride == 1 or (gap == 1 and isinstance(span, int) and span % stride == 0)
    pixel = (x + before) // stride - k * hop
    return _Walk(x, k, pixel, tap, () if always else (tap < taps,), (pixel >= 0) & (pixel < pixels))

"""The transposed layer, in which each pixel adds its filters to a larger image. Outputs gather what reaches them."""

from collections.abc import Sequence
from typing import NamedTuple

import schedconv as sc

from .layers import biased, parameters, share
from .parts import Layout, Source, Then, Weights, all_of, check_equal, define, unused_name, whole
from .windows import Padding, Slide, Steps, each, slides_of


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
    weights: Weights,
    bias: Weights | None = None,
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
    """A transposed convolutional layer.

    Axes n, f, y and x, summed over c, ky and kx, which count the pixels that reach an output.
    The weights are (channels, filters of a group, rows, columns), "IOHW", with the filters last if the image's
    channels are. `plain` changes no value: it makes the term a bare product, as tensor cores need.
    """
    order, (weights, bias) = Layout(layout), parameters(image, weights, bias, name)
    filters = order.of_weights(weights_layout, "I", "O")
    (N, C, *lengths), (channels, FG, *counts) = order.shape(image), filters.shape(weights, "weights")
    check_equal(channels, C, f"the channels of {weights.name}, and of {image.name}")
    CG = share(C, groups, "channels") if whole(groups, "groups") > 1 else C
    n, f, c = sc.axes(n=N, f=FG * groups, c=CG)
    slides = slides_of(lengths, counts, stride, padding, dilation)
    walks = list(map(_walk, order.loops, slides, each(output_padding, "output_padding", order.rank, 0)))

    channel, own = (c + f // (size := whole(FG, "a group's filters")) * CG, f % size) if groups > 1 else (c, f)
    element = sc.border(image, "constant")[order.at(n, channel, *(walk.pixel for walk in walks))]
    term = element * sc.border(weights, "constant")[filters.at(channel, own, *(walk.tap for walk in walks))]
    hits = [hit for walk in walks for hit in walk.hits]
    if hits and not plain:
        term = sc.select(all_of(hits), term, 0)
    # The borders' zeros stand for no term at all, so a NaN or an infinity must not meet them.
    reaches = all_of([*hits, *(walk.has_pixel for walk in walks)])
    total = biased(sc.sum(term, order.terms(c, *(walk.step for walk in walks)), where=reaches), bias, f)
    axes = order.of_output(output_layout).at(n, f, *(walk.axis for walk in walks))
    return define(name or unused_name("transposed", image, weights, bias), axes, total, then)


def _walk(loop: str, slide: Slide, extra: int) -> _Walk:
    (pixels, taps, stride, (before, _), gap, _), span = slide, slide.span
    hop = 1 if gap % stride else gap // stride  # over pixels that meet only the holes of a dilated filter
    x, k = sc.axes(**{loop: slide.spread + extra, f"k{loop}": (span + stride * hop - 1) // (stride * hop)})
    offset = (x + before) % stride + k * stride * hop  # from the pixel's corner in the output
    tap = offset // gap + offset % gap * taps  # past the last, for a hole
    always = stride == 1 or (gap == 1 and isinstance(span, int) and span % stride == 0)
    pixel = (x + before) // stride - k * hop
    return _Walk(x, k, pixel, tap, () if always else (tap < taps,), (pixel >= 0) & (pixel < pixels))

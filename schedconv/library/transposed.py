"""The transposed layer, in which each pixel adds its filters to a larger image. Outputs gather what reaches them."""

import functools
import math
import operator
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import schedconv as sc

from .layers import biased, share
from .parts import Layout, Length, Padding, Source, Steps, Then, check_equal, define, each, margins, unused_name, whole


class _Walk(NamedTuple):
    """How the outputs along one axis meet pixels and taps."""

    axes: tuple[sc.Axis, ...]
    step: sc.Axis  # counts the pixels that reach an output
    pixel: sc.Expr
    tap: sc.Expr
    hits: Sequence[sc.Expr]  # the conditions under which a step has a tap
    always: bool  # whether they are sure to hold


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
    phases: bool = False,
    plain: bool = False,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Axes n, f, y and x, summed over c, ky and kx, which count the pixels that reach an output.

    The weights are (channels, filters of a group, rows, columns), "IOHW", with the filters last if the image's
    channels are. With `phases`, an axis x of stride s > 1 becomes x and px, for the output x * s + px, and is rounded
    up to a multiple of s. With `plain` too, a step that has no tap multiplies its pixel by zero.
    """
    if plain and not phases:
        raise sc.AlgorithmError("plain=True needs phases=True")
    order = Layout(layout)
    filters, rank = order.of_weights(weights_layout, "I", "O"), order.rank
    (N, C, *lengths), (channels, FG, *counts) = order.shape(image), filters.shape(weights, "weights")
    check_equal(channels, C, f"the channels of {weights.name}, and of {image.name}")
    CG = share(C, groups, "channels") if whole(groups, "groups") > 1 else C
    n, f, c = sc.axes(n=N, f=FG * groups, c=CG)
    strides, pads, gaps = each(stride, "stride", rank), margins(padding, rank), each(dilation, "dilation", rank)
    extras = each(output_padding, "output_padding", rank, 0)
    walks = [
        (_by_phase if phases else _by_output)(loop, (L - 1) * s - sum(p) + d * (K - 1) + 1 + extra, K, s, p[0], d)
        for loop, L, K, s, p, d, extra in zip(order.loops, lengths, counts, strides, pads, gaps, extras)
    ]

    channel, own = (c + f // (size := whole(FG, "a group's filters")) * CG, f % size) if groups > 1 else (c, f)
    cell = sc.border(image, "constant")[order.at(n, channel, *(walk.pixel for walk in walks))]
    term = cell * sc.border(weights, "constant")[filters.at(channel, own, *(walk.tap for walk in walks))]
    # Tensor cores can make only a plain product.
    if not plain and not all(walk.always for walk in walks):
        term = sc.select(functools.reduce(operator.and_, chain.from_iterable(walk.hits for walk in walks)), term, 0)
    total = biased(sc.sum(term, order.terms(c, *(walk.step for walk in walks))), bias, f)
    axes = chain.from_iterable(order.of_output(output_layout).at((n,), (f,), *(walk.axes for walk in walks)))
    return define(name or unused_name("transposed", image, weights, bias), list(axes), total, then)


def _by_output(loop: str, length: Length, taps: Length, stride: int, before: int, gap: int) -> _Walk:
    span = gap * (taps - 1) + 1
    x, k = sc.axes(**{loop: length, f"k{loop}": (span + stride - 1) // stride})
    offset = (x + before) % stride + k * stride  # from the pixel's corner in the output
    always = gap == 1 and isinstance(span, int) and span % stride == 0
    return _Walk((x,), k, (x + before) // stride - k, offset // gap, (offset % gap == 0, offset < span), always)


def _by_phase(loop: str, length: Length, taps: Length, stride: int, before: int, gap: int) -> _Walk:
    """Each phase is an ordinary layer of stride 1, with its own share of the taps."""
    common = math.gcd(stride, gap)
    period = stride // common  # between the taps that reach one phase
    x, phase, k = sc.axes(
        **{loop: (length + stride - 1) // stride, f"p{loop}": stride, f"k{loop}": (taps + period - 1) // period}
    )
    shifted = (phase if stride > 1 else 0) + before
    first = shifted // common * pow(gap // common, -1, period) % period  # solves first * gap = shifted, modulo stride
    pixel = x + shifted // stride - first * gap // stride - k * (gap // common)
    tap = first + k * period + shifted % common * taps  # past the last for a phase that no tap reaches
    always = common == 1 and isinstance(taps, int) and taps % period == 0
    return _Walk((x, phase) if stride > 1 else (x,), k, pixel, tap, () if always else (tap < taps,), always)

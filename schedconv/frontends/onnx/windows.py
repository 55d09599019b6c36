"""Reads the attributes of ONNX's convolutions and pools, as a slide for each spatial axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.index import product
from ...lang.algorithm.types import INT32
from ...lang.algorithm.values import wrap_extent
from ...library.windows import Slide
from ..graph import quantized, views, windows
from ..graph.builder import Builder
from ..graph.model import Array, Node
from ..graph.quantized import Quantized
from ..graph.values import Open, Value, position, shape_of
from .reductions import real
from .views import one_of

_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
_LARGEST = 2**31  # of a stride, a dilation or a padding


def conv(build: Builder, node: Node, image: Any, weights: Any, bias: Any = None) -> Value:
    slides, groups, layer = _fitted(build, node, image, weights), node.get("group"), None

    def on_integers(pixels: Value, filters: Array) -> Value:
        own = slides
        if zero := image.zero.item():
            pixels = views.pad(
                build, f"{node.name}_padded", pixels, [(0, 0)] * 2 + [s.padding for s in slides], "constant", zero
            )
            own = [slide._replace(length=slide.length + sum(slide.padding), padding=(0, 0)) for slide in slides]
        return windows.conv(build, node.name, pixels, filters, own, groups, result=INT32)

    if isinstance(image, Quantized) and isinstance(weights, Quantized):
        layer = quantized.integer_layer(build, node.name, image, weights, 0, on_integers, after=len(slides))
    if layer is None:
        layer = windows.conv(build, node.name, real(build, image), real(build, weights), slides, groups)
    return windows.biased(build, node.name, layer, real(build, bias))


def conv_transpose(build: Builder, node: Node, image: Value, weights: Value, bias: Value | None = None) -> Value:
    slides = _stated(build, node, image, weights)
    extras = _numbers(node, "output_padding", rank := len(slides), 0)
    if asked := node.get("output_shape"):
        build.sizes.fixed(shape_of(image)[2:])
        lengths = _checked("output_shape", asked[2:] if len(asked) == rank + 2 else asked, rank, 1)
        slides = [_padded(node, s, s.spread + sum(s.padding) + more - n) for s, more, n in zip(slides, extras, lengths)]
        extras = [length - slide.spread for slide, length in zip(slides, lengths)]
    elif _mode(node).startswith("SAME"):
        slides = [_padded(node, slide, slide.span + extra - slide.stride) for slide, extra in zip(slides, extras)]
    if not all(build.sizes.less(0, position(slide.spread + extra)) for slide, extra in zip(slides, extras)):
        raise AlgorithmError(f"the padding {[slide.padding for slide in slides]} leaves nothing of its result")
    return windows.biased(
        build, node.name, windows.conv(build, node.name, image, weights, slides, node.get("group"), extras), bias
    )


def average_pool(build: Builder, node: Node, image: Value) -> Value:
    return windows.average_pool(
        build, node.name, image, _fitted(build, node, image), bool(node.get("count_include_pad"))
    )


def max_pool(build: Builder, node: Node, image: Value) -> tuple[Value, ...]:
    """Its indices are places in the whole tensor, with the pixels in C's order or in Fortran's."""
    slides = _fitted(build, node, image)
    top, *found = windows.max_pool(build, node.name, image, slides, any(node.outputs[1:]))
    if not found or not isinstance(places := found[0], Open):
        return (top,)
    first, (n, c, *_) = places.value, places.axes
    if node.get("storage_order"):
        rest, first = first, sc.cast(0, "int64")
        for slide in reversed(slides):
            rest, first = rest // slide.length, first * slide.length + rest % slide.length
    whole = sc.cast(n * c.extent + c, "int64") * wrap_extent(product(shape_of(image)[2:])) + first
    return top, Open(places.name, places.axes, whole, places.order, np.dtype("int64"))


def _stated(build: Builder, node: Node, image: Value, weights: Value | None) -> list[Slide]:
    """The slides with the padding that the node lists, which is none under an `auto_pad`."""
    rank = len(lengths := windows.plane_of(image))
    strides, gaps, taps = (_numbers(node, name, rank, 1) for name in ("strides", "dilations", "kernel_shape"))
    if weights is not None:
        found = build.sizes.fixed(shape_of(weights))
        if len(found) != rank + 2 or 0 in found or node.get("kernel_shape", taps := found[2:]) != taps:
            raise AlgorithmError(f"weights of shape {tuple(found)} do not fit its input or its kernel_shape")
    pads = _numbers(node, "pads", 2 * rank, 0) if _mode(node) == "NOTSET" else [0] * 2 * rank
    return list(map(Slide, lengths, taps, strides, zip(pads, pads[rank:]), gaps, [bool(node.get("ceil_mode"))] * rank))


def _fitted(build: Builder, node: Node, image: Value, weights: Value | None = None) -> Sequence[Slide]:
    """The slides of a convolution or a pool."""
    slides = _stated(build, node, image, weights)
    if _mode(node).startswith("SAME"):
        return [_padded(node, s, s.span - 1 - build.sizes.number(position(s.length - 1) % s.stride)) for s in slides]
    return slides


def _padded(node: Node, slide: Slide, total: int) -> Slide:
    """The slide with this much padding in all, shared between its ends."""
    less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
    return slide._replace(padding=(less, more) if _mode(node) == "SAME_UPPER" else (more, less))


def _mode(node: Node) -> str:
    return str(one_of(node, "auto_pad", _AUTO_PADS)) if node.get("auto_pad") else "NOTSET"


def _numbers(node: Node, name: str, count: int, least: int) -> list[int]:
    return _checked(name, node.get(name) or [least] * count, count, least)


def _checked(name: str, found: list[int], count: int, least: int) -> list[int]:
    if len(found) != count or not least <= min(found) <= max(found) < _LARGEST:
        raise AlgorithmError(f"its {name} are {found}, and must be {count} numbers of {least} or more")
    return found

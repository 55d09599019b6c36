"""Reads the attributes of ONNX's convolutions and pools, as a slide for each spatial axis."""

from collections.abc import Sequence

from ...errors import AlgorithmError, listing
from ...library.windows import Slide
from ..graph import windows
from ..graph.model import Node
from ..graph.shapes import fixed, shown
from ..graph.values import Builder, Value, shape_of

_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
_LARGEST = 2**31  # of a stride, a dilation or a padding


def conv(build: Builder, node: Node, image: Value, weights: Value, bias: Value | None = None) -> Value:
    return windows.conv(build, node.name, image, weights, bias, _fitted(node, image, weights), groups=node.get("group"))


def conv_transpose(build: Builder, node: Node, image: Value, weights: Value, bias: Value | None = None) -> Value:
    slides = _stated(node, image, weights)
    extras = _numbers(node, "output_padding", rank := len(slides), 0)
    if asked := node.get("output_shape"):
        lengths = _checked("output_shape", asked[2:] if len(asked) == rank + 2 else asked, rank, 1)
        slides = [_padded(node, s, s.spread + sum(s.padding) + more - n) for s, more, n in zip(slides, extras, lengths)]
        extras = [length - slide.spread for slide, length in zip(slides, lengths)]
    elif _mode(node).startswith("SAME"):
        slides = [_padded(node, slide, slide.span + extra - slide.stride) for slide, extra in zip(slides, extras)]
    if any(slide.spread + extra <= 0 for slide, extra in zip(slides, extras)):
        raise AlgorithmError(f"the padding {[slide.padding for slide in slides]} leaves nothing of its result")
    return windows.conv(build, node.name, image, weights, bias, slides, groups=node.get("group"), output_padding=extras)


def average_pool(build: Builder, node: Node, image: Value) -> Value:
    return windows.average_pool(build, node.name, image, _fitted(node, image), bool(node.get("count_include_pad")))


def max_pool(build: Builder, node: Node, image: Value) -> Sequence[Value]:
    order = "F" if node.get("storage_order") else "C"
    return windows.max_pool(build, node.name, image, _fitted(node, image), order if any(node.outputs[1:]) else None)


def _stated(node: Node, image: Value, weights: Value | None) -> list[Slide]:
    """The slides with the padding that the node lists, which is none under an `auto_pad`."""
    if not 3 <= len(shape := shape_of(image)) <= 5:
        raise AlgorithmError(f"its input has shape {shown(shape)}, and needs a batch, channels and 1 to 3 more axes")
    lengths, rank = fixed(shape[2:], "an image's size"), len(shape) - 2
    strides, gaps, taps = (_numbers(node, name, rank, 1) for name in ("strides", "dilations", "kernel_shape"))
    if weights is not None:
        found = fixed(shape_of(weights), "the weights' shape")
        if len(found) != len(shape) or 0 in found or node.get("kernel_shape", taps := found[2:]) != taps:
            raise AlgorithmError(f"weights of shape {tuple(found)} do not fit its input or its kernel_shape")
    pads = _numbers(node, "pads", 2 * rank, 0) if _mode(node) == "NOTSET" else [0] * 2 * rank
    return list(map(Slide, lengths, taps, strides, zip(pads, pads[rank:]), gaps, [bool(node.get("ceil_mode"))] * rank))


def _fitted(node: Node, image: Value, weights: Value | None = None) -> list[Slide]:
    """The slides of a convolution or a pool, each with room for a window."""
    slides = _stated(node, image, weights)
    if _mode(node).startswith("SAME"):
        slides = [_padded(node, s, (s.length - 1) // s.stride * s.stride + s.span - s.length) for s in slides]
    for slide in slides:
        if not slide.fits:
            raise AlgorithmError(
                f"a window of {slide.span} does not fit an axis of {slide.length} with the padding {slide.padding}"
            )
    return slides


def _padded(node: Node, slide: Slide, total: int) -> Slide:
    """The slide with this much padding in all, shared between its ends."""
    less, more = max(total, 0) // 2, (max(total, 0) + 1) // 2
    return slide._replace(padding=(less, more) if _mode(node) == "SAME_UPPER" else (more, less))


def _mode(node: Node) -> str:
    if (mode := str(node.get("auto_pad") or "NOTSET")) not in _AUTO_PADS:
        raise AlgorithmError(f"its auto_pad is {mode!r}, and not one of {listing(_AUTO_PADS)}")
    return mode


def _numbers(node: Node, name: str, count: int, least: int) -> list[int]:
    return _checked(name, node.get(name) or [least] * count, count, least)


def _checked(name: str, found: list[int], count: int, least: int) -> list[int]:
    if len(found) != count or not least <= min(found) <= max(found) < _LARGEST:
        raise AlgorithmError(f"its {name} are {found}, and must be {count} numbers of {least} or more")
    return found

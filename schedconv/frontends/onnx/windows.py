"""The operators that slide a window over an image: convolutions and pools."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import library
from ...errors import AlgorithmError, listing
from ...ir.ops import identity
from ...lang.algorithm import functions as fn
from ...lang.algorithm.tensors import Func, Input
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import Expr
from ...library.parts import product
from ...library.pooling import Windows
from .model import Node
from .pointwise import layer_type
from .shapes import Order, channels_last, fixed, planar, shown
from .values import Builder, Open, Stored, Value, order_of, shape_of

_AUTO_PADS = ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
_LARGEST = 2**31  # of a stride, a dilation or a padding


class _Geometry:
    """A node's attributes, for each spatial axis."""

    def __init__(self, node: Node, image: Value, weights: Value | None = None) -> None:
        self.node, shape = node, shape_of(image)
        if not 3 <= len(shape) <= 5:
            raise AlgorithmError(
                f"its input has shape {shown(shape)}, and needs a batch, channels and 1 to 3 more axes"
            )
        self.lengths, self.rank = fixed(shape[2:], "an image's size"), len(shape) - 2
        self.space = "DHW"[-self.rank :]
        self.strides, self.gaps = self.numbers("strides", 1), self.numbers("dilations", 1)
        self.taps = self.numbers("kernel_shape", 1)
        if weights is not None:
            found = fixed(shape_of(weights), "the weights' shape")
            if len(found) != len(shape) or 0 in found or node.get("kernel_shape", found[2:]) != found[2:]:
                raise AlgorithmError(f"weights of shape {tuple(found)} do not fit its input or its kernel_shape")
            self.taps = found[2:]
        self.spans = [gap * (taps - 1) + 1 for gap, taps in zip(self.gaps, self.taps)]
        self.mode = node.get("auto_pad") or "NOTSET"
        if self.mode not in _AUTO_PADS:
            raise AlgorithmError(f"its auto_pad is {self.mode!r}, and not one of {listing(_AUTO_PADS)}")

    def numbers(self, name: str, least: int, each: int = 1) -> list[int]:
        return self.checked(name, self.node.get(name) or [least] * self.rank * each, least, each)

    def checked(self, name: str, found: list[int], least: int, each: int = 1) -> list[int]:
        if len(found) != self.rank * each or not least <= min(found) <= max(found) < _LARGEST:
            raise AlgorithmError(f"its {name} are {found}, and must be {self.rank * each} numbers of {least} or more")
        return found

    def halves(self, totals: Sequence[int]) -> list[tuple[int, int]]:
        pairs = [(total // 2, total - total // 2) for total in (max(total, 0) for total in totals)]
        return pairs if self.mode == "SAME_UPPER" else [(more, less) for less, more in pairs]

    def stated_pads(self) -> list[tuple[int, int]]:
        pads = self.numbers("pads", 0, 2) if self.mode == "NOTSET" else [0] * 2 * self.rank
        return list(zip(pads[: self.rank], pads[self.rank :]))

    def pads(self) -> list[tuple[int, int]]:
        if not self.mode.startswith("SAME"):
            return self.stated_pads()
        return self.halves([(n - 1) // s * s + span - n for n, s, span in zip(self.lengths, self.strides, self.spans)])

    def check_fit(self, overhang: bool = False) -> None:
        for length, pad, span, stride in zip(self.lengths, self.pads(), self.spans, self.strides):
            if length + sum(pad) + (stride - 1) * overhang < span:
                raise AlgorithmError(f"a window of {span} does not fit an axis of {length} with the padding {pad}")


def conv(build: Builder, node: Node, image: Value, weights: Value, bias: Value | None = None) -> Value:
    geometry = _Geometry(node, image, weights)
    geometry.check_fit()
    operands = _operands(build, node, image, weights, bias)
    return _opened(node, image, library.conv_layer(*operands, padding=geometry.pads(), **_options(geometry)))


def conv_transpose(build: Builder, node: Node, image: Value, weights: Value, bias: Value | None = None) -> Value:
    geometry = _Geometry(node, image, weights)
    extras, pads = geometry.numbers("output_padding", 0), geometry.stated_pads()
    whole = [(n - 1) * s + span for n, s, span in zip(geometry.lengths, geometry.strides, geometry.spans)]
    if asked := node.get("output_shape"):
        lengths = geometry.checked("output_shape", asked[2:] if len(asked) == len(whole) + 2 else asked, 1)
        pads = geometry.halves([n + extra - length for n, extra, length in zip(whole, extras, lengths)])
        extras = [length + sum(pad) - n for length, pad, n in zip(lengths, pads, whole)]
    elif geometry.mode.startswith("SAME"):
        pads = geometry.halves([span + extra - s for span, extra, s in zip(geometry.spans, extras, geometry.strides)])
    if any(n + extra <= sum(pad) for n, extra, pad in zip(whole, extras, pads)):
        raise AlgorithmError(f"the padding {pads} leaves nothing of its result")
    operands = _operands(build, node, image, weights, bias)
    plain = operands[0].dtype.itemsize == 2  # for tensor cores
    layer = library.conv_transpose(*operands, padding=pads, output_padding=extras, plain=plain, **_options(geometry))
    return _opened(node, image, layer)


def _operands(
    build: Builder, node: Node, image: Value, weights: Value, bias: Value | None
) -> tuple[Input | Func, Input | Func, Input | Func | None]:
    order = channels_last(len(image.shape))
    dtype = layer_type(image, weights, bias)
    if isinstance(bias, np.ndarray):
        bias = bias.astype(widened(dtype))
    return (
        build.factor(image, order, f"{node.name}_image", dtype),
        build.factor(weights, order, f"{node.name}_weights", dtype),
        None if bias is None else build.stored(bias, f"{node.name}_bias").tensor,
    )


def _options(geometry: _Geometry) -> dict[str, Any]:
    layout, groups = f"N{geometry.space}C", geometry.node.get("group")
    return {"stride": geometry.strides, "dilation": geometry.gaps, "groups": groups, "layout": layout, "name": "layer"}


def _opened(node: Node, image: Value, layer: Func) -> Open:
    n, *points, f = layer.axes
    order = channels_last(len(layer.axes))
    return Open(node.name, (n, f, *points), Expr(layer._buffer.body), order, image.dtype, product=True)


def _windows(build: Builder, node: Node, image: Value) -> tuple[Windows, Stored]:
    geometry, ceil = _Geometry(node, image), bool(node.get("ceil_mode"))
    geometry.check_fit(overhang=ceil)
    order: Order = order_of(image)
    if order not in (planar(len(order)), channels_last(len(order))):
        order = channels_last(len(order))
        image = Stored(build.factor(image, order, f"{node.name}_image", image.dtype), order, image.dtype)
    source = build.stored(image, f"{node.name}_image")
    layout = "".join(f"NC{geometry.space}"[axis] for axis in order)
    steps = geometry.taps, geometry.strides, geometry.pads(), geometry.gaps
    return Windows(source.tensor, *steps, ceil, layout, any_padding=True), source


def _pooled(name: str, pool: Windows, source: Stored, value: Expr) -> Open:
    over = tuple(pool.axes[source.order.index(axis)] for axis in range(len(source.order)))
    return Open(name, over, value, source.order, source.dtype)


def average_pool(build: Builder, node: Node, image: Value) -> Value:
    pool, source = _windows(build, node, image)
    count = product(slide.elements(bool(node.get("count_include_pad"))) for slide in pool.slides)
    # A dilated window may miss the image.
    return _pooled(node.name, pool, source, fn.sum(pool.element(), pool.window) / fn.maximum(count, 1))


def max_pool(build: Builder, node: Node, image: Value) -> Sequence[Value]:
    pool, source = _windows(build, node, image)
    element = pool.element(identity("maximum", source.tensor.dtype).value)
    top = _pooled(node.name, pool, source, fn.max(element, pool.window))
    if not any(node.outputs[1:]):
        return (top,)
    # The first maximum in the window's own order, and then its place in the whole tensor.
    held = Stored(build.store(top, top.order, source.tensor.dtype), top.order, top.dtype, source.at_edge)
    pool, _ = _windows(build, node, source)
    over, slides = _pooled("", pool, source, element).axes, pool.slides
    place, inside = fn.cast(0, "int64"), []
    for slide in slides:
        place = place * slide.length + slide.position
        inside += [slide.position >= 0, slide.position < slide.length]
    is_top = functools.reduce(operator.and_, inside, ~(pool.element() < held[over]))
    elements = product(slide.length for slide in slides)
    first = fn.min(fn.select(is_top, place, elements), pool.window)
    if node.get("storage_order"):
        rest, first = first, fn.cast(0, "int64")
        for slide in reversed(slides):
            rest, first = rest // slide.length, first * slide.length + rest % slide.length
    plane = fn.cast(over[0] * over[1].extent + over[1], "int64")
    return held, Open(f"{node.name}_indices", over, plane * elements + first, source.order, np.dtype("int64"))

"""The operators that slide a window over an image: convolutions and pools."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import schedconv as sc

from ... import library
from ...lang.algorithm.types import widened
from ...library.parts import Layout, product
from ...library.pooling import Pool
from ...library.windows import Slide, arguments_of
from .pointwise import layer_type
from .shapes import Order, channels_last, planar
from .values import Builder, Open, Stored, Value, order_of


def conv(
    build: Builder, name: str, image: Value, weights: Value, bias: Value | None, slides: Sequence[Slide], **options: Any
) -> Value:
    """A convolution. Its `options` are the library's `groups`, and for a transposed one `output_padding`."""
    order, dtype = channels_last(len(image.shape)), layer_type(image, weights, bias)
    if isinstance(bias, np.ndarray):
        bias = bias.astype(widened(dtype))
    pixels = build.factor(image, order, f"{name}_image", dtype)
    filters = build.factor(weights, order, f"{name}_weights", dtype)
    offsets = None if bias is None else build.stored(bias, f"{name}_bias").tensor
    options |= arguments_of(slides) | {"layout": _letters(order), "name": "layer"}
    if "output_padding" in options:
        plain = pixels.dtype.itemsize == 2  # for tensor cores
        layer = library.conv_transpose(pixels, filters, offsets, plain=plain, **options)
    else:
        layer = library.conv_layer(pixels, filters, offsets, **options)
    n, *points, f = layer.axes
    return Open(name, (n, f, *points), sc.Expr(layer._buffer.body), order, image.dtype, product=True)


def _letters(order: Order) -> str:
    """The library's name for a layout."""
    usual = "NC" + "DHW"[2 - len(order) :]
    return "".join(usual[axis] for axis in order)


def _pool(build: Builder, name: str, image: Value, slides: Sequence[Slide]) -> tuple[Pool, Stored]:
    order = order_of(image)
    if order not in (planar(len(order)), channels_last(len(order))):
        order = channels_last(len(order))
        image = Stored(build.factor(image, order, f"{name}_image", image.dtype), order, image.dtype)
    source = build.stored(image, f"{name}_image")
    return Pool(source.tensor, Layout(_letters(order)), slides), source


def average_pool(build: Builder, name: str, image: Value, slides: Sequence[Slide], padded: bool) -> Value:
    """The mean of each window, in which the padding counts if it is `padded`."""
    pool, source = _pool(build, name, image, slides)
    count = sc.maximum(pool.elements(padded), 1)  # a dilated window may miss the image
    return Open(name, pool.point, sc.sum(pool.element(), pool.window) / count, source.order, source.dtype)


def max_pool(build: Builder, name: str, image: Value, slides: Sequence[Slide], indices: str | None) -> Sequence[Value]:
    """The maxima, and the place of each window's first in the whole tensor if `indices` orders pixels: "C" or "F"."""
    pool, source = _pool(build, name, image, slides)
    top = Open(name, pool.point, pool.largest(), source.order, source.dtype)
    if not indices:
        return (top,)
    held = Stored(build.store(top, top.order, source.tensor.dtype), top.order, top.dtype, source.at_edge)
    pool, _ = _pool(build, name, source, slides)
    over, elements = pool.point, product(slide.length for slide in slides)
    place, is_top = pool.locate(~(pool.element() < held[over]))
    first = sc.min(sc.select(is_top, place, elements), pool.window)
    if indices == "F":
        rest, first = first, sc.cast(0, "int64")
        for slide in reversed(slides):
            rest, first = rest // slide.length, first * slide.length + rest % slide.length
    plane = sc.cast(over[0] * over[1].extent + over[1], "int64")
    return held, Open(f"{name}_indices", over, plane * elements + first, source.order, np.dtype("int64"))

"""The operators that slide a window over an image: convolutions and pools."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import schedconv as sc

from ... import library
from ...errors import AlgorithmError
from ...ir.expr import DType
from ...ir.index import index
from ...ir.ops import is_float
from ...lang.algorithm.values import wrap_extent
from ...library.parts import Layout, all_of, product
from ...library.pooling import Pool
from ...library.windows import Slide, arguments_of
from .builder import Builder
from .model import Array
from .pointwise import arithmetic
from .products import layer_type
from .reductions import mean, reduce
from .shapes import Order, Shape, as_shape, channels_last, planar, shown
from .values import INT64, Foldable, Open, Stored, Value, axes_for, constant_behind, order_of, position, shape_of
from .views import with_shape


def plane_of(image: Value) -> list[sc.Expr | int]:
    """The lengths of an image's spatial axes."""
    if not 3 <= len(shape := shape_of(image)) <= 5:
        raise AlgorithmError(f"its input has shape {shown(shape)}, and needs a batch, channels and 1 to 3 more axes")
    return list(map(wrap_extent, shape[2:]))


def check_room(build: Builder, slides: Sequence[Slide]) -> None:
    for slide in slides:
        if build.sizes.less(position(slide.length) + sum(slide.padding) + (slide.stride - 1) * slide.ceil, slide.span):
            raise AlgorithmError(
                f"a window of {slide.span} does not fit an axis of {slide.length} with the padding {slide.padding}"
            )


def conv(
    build: Builder,
    name: str,
    image: Value,
    weights: Value,
    slides: Sequence[Slide],
    groups: int,
    extras: Sequence[int] | None = None,
    result: DType | None = None,
) -> Open:
    """A convolution, or with the `extras` that pad its output, a transposed one.

    Integers that are to give another type of `result` may differ in theirs.
    """
    order = channels_last(len(image.shape))
    dtypes = (image.dtype, weights.dtype) if result else [layer_type(image, weights)] * 2
    build.sizes.fixed([shape_of(image)[1], *shape_of(weights)])
    kind = kind_of(image, groups)
    pixels = build.factor(image, order, f"{name}_image", dtypes[0], kind)
    filters = build.factor(weights, order, f"{name}_weights", dtypes[1], kind)
    options: dict[str, Any] = arguments_of(slides) | {"layout": _letters(order), "name": "layer", "groups": groups}
    if extras is None:
        check_room(build, slides)
        layer, spread = library.conv_layer(pixels, filters, **options), partial(_by_first_axis, len(order))
    else:
        plain = pixels.dtype.itemsize == 2 or kind in build.tf32  # for tensor cores
        layer = library.conv_transpose(pixels, filters, output_padding=extras, plain=plain, **options)
        spread = partial(_by_last_axis, len(order), groups, shape_of(weights)[0].const)
    (n, *points, f), dtype = layer.axes, result or image.dtype
    constant = isinstance(weights, np.ndarray) and is_float(dtype)
    folding = Foldable(f, constant_behind(filters), spread) if constant else None
    return Open(name, (n, f, *points), sc.Expr(layer._buffer.body), order, dtype, product=True, layer=folding)


def kind_of(image: Value, groups: int) -> str:
    """A depthwise layer has no use for tensor cores, and so none for TF32."""
    return "depthwise" if shape_of(image)[1] == groups else "conv"


def _by_first_axis(rank: int, numbers: Array) -> Array:
    return numbers.reshape(-1, *[1] * (rank - 1))


def _by_last_axis(rank: int, groups: int, channels: int, numbers: Array) -> Array:
    return numbers.reshape(groups, *[1] * (rank - 2), -1).repeat(channels // groups, 0)


def biased(build: Builder, name: str, layer: Value, bias: Value | None) -> Value:
    if bias is None:
        return layer
    if (shape := shape_of(bias)) != shape_of(layer)[1:2]:
        raise AlgorithmError(f"a bias of shape {shown(shape)} does not fit its result, {shown(shape_of(layer))}")
    column = with_shape(build, name, bias, (*shape, *as_shape([1] * (len(layer.shape) - 2))))
    return arithmetic(build, name, operator.add, layer_type(layer, bias), layer, column)


def _letters(order: Order) -> str:
    """The library's name for a layout."""
    usual = "NC" + "DHW"[2 - len(order) :]
    return "".join(usual[axis] for axis in order)


def pool_of(build: Builder, name: str, image: Value, slides: Sequence[Slide]) -> tuple[Pool, Stored]:
    check_room(build, slides)
    source = build.stored(image, f"{name}_image")
    if (order := order_of(source)) not in (planar(len(order)), channels_last(len(order))):
        order = channels_last(len(order))
        source = Stored(build.factor(source, order, f"{name}_image", image.dtype), order, image.dtype)
    return Pool(source.tensor, Layout(_letters(order)), slides), source


def average_pool(
    build: Builder, name: str, image: Value, slides: Sequence[Slide], padded: bool, divisor: int | None = None
) -> Value:
    """The mean of each window, in which the padding counts if it is `padded`."""
    pool, source = pool_of(build, name, image, slides)
    count = divisor or sc.maximum(pool.elements(padded), 1)  # a dilated window may miss the image
    return Open(name, pool.point, sc.sum(pool.element(), pool.window) / count, source.order, source.dtype)


def adaptive_pool(build: Builder, name: str, image: Value, counts: Shape) -> Value:
    """The means of so many windows along each spatial axis, which cover it as evenly as can be."""
    shape = shape_of(image)
    if all(count == 1 for count in counts):
        return reduce(build, name, image, range(2, len(shape)), True, mean)
    pairs = list(zip(build.sizes.fixed(shape[2:]), build.sizes.fixed(counts)))
    if all(length == count for length, count in pairs):
        return image
    if all(length % count == 0 for length, count in pairs):
        return average_pool(build, name, image, [Slide(n, n // m, n // m, (0, 0), 1) for n, m in pairs], False)
    over, source = axes_for((*shape[:2], *counts)), build.stored(image, f"{name}_image")
    window = axes_for((*shape[:2], *(index(-(-n // m) + 1) for n, m in pairs)), "w")[2:]
    starts = [at * n // m for at, (n, m) in zip(over[2:], pairs)]
    ends = [(at * n + n + m - 1) // m for at, (n, m) in zip(over[2:], pairs)]
    places = list(map(operator.add, starts, window))
    element = source.bordered(["constant"] * len(shape))[(*over[:2], *places)]
    total = sc.sum(element, window, where=all_of(map(operator.lt, places, ends)))
    return Open(name, over, total / product(map(operator.sub, ends, starts)), source.order, source.dtype)


def max_pool(build: Builder, name: str, image: Value, slides: Sequence[Slide], places: bool) -> tuple[Value, ...]:
    """The maxima, and with `places` where each lies in its flattened channel, as the library has it."""
    pool, source = pool_of(build, name, image, slides)
    top = Open(name, pool.point, pool.largest(), source.order, source.dtype)
    if not places:
        return (top,)
    held = Stored(build.store(top, top.order, source.tensor.dtype), top.order, top.dtype, source.at_edge)
    pool, _ = pool_of(build, name, source, slides)
    elements = product(position(slide.length) for slide in slides)
    narrow = np.dtype("int16") if elements.fixed and elements.const < 1 << 15 else None
    return held, Open(f"{name}_indices", pool.point, pool.place_of(held[pool.point]), source.order, INT64, held=narrow)


def at_places(build: Builder, name: str, image: Value, slides: Sequence[Slide], places: Value) -> Value:
    """The element of each window that `max_pool` found. Its gradient is that pool's."""
    pool, source = pool_of(build, name, image, slides)
    place, inside = pool.locate(sc.cast(1, "bool"))
    wanted = build.readable(places, f"{name}_indices")[pool.point]
    chosen = sc.select(inside & (place == sc.cast(wanted, place.dtype)), pool.element(), 0)
    return Open(name, pool.point, sc.sum(chosen, pool.window), source.order, source.dtype)

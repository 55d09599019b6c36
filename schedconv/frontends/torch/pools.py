"""Pooling in one, two and three dimensions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ... import library
from ...library.windows import Slide, arguments_of
from . import algorithms
from .options import Ints, flag, integer, integers
from .plans import LayerRecipe, call
from .tensors import FLOATS, NUMBERS, Array, ArrayView, TensorFacts, describe, image_layout


def max_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """As `torch.nn.functional.max_pool1d`."""
    check = maximum_with_indices if return_indices else maximum
    return call(check, (input,), 1, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """As `torch.nn.functional.max_pool2d`."""
    check = maximum_with_indices if return_indices else maximum
    return call(check, (input,), 2, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """As `torch.nn.functional.max_pool3d`."""
    check = maximum_with_indices if return_indices else maximum
    return call(check, (input,), 3, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """As `torch.nn.functional.avg_pool1d`."""
    return call(average, (input,), 1, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `torch.nn.functional.avg_pool2d`."""
    return call(average, (input,), 2, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `torch.nn.functional.avg_pool3d`."""
    return call(average, (input,), 3, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def maximum(
    input: Array, rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil: bool
) -> LayerRecipe:
    image = describe(input, "input")
    slides = _slides(image, rank, size, stride, padding, dilation, ceil)
    image.check_type(NUMBERS)
    return _recipe(library.max_pool, image, slides)


def maximum_with_indices(*arguments: Any) -> LayerRecipe:
    recipe = maximum(*arguments)
    return replace(recipe, algorithm=library.max_pool_with_indices, others=((recipe.result, "int64"),))


def average(
    input: Array,
    rank: int,
    size: Ints,
    stride: Ints | None,
    padding: Ints,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> LayerRecipe:
    image, count_padding = describe(input, "input"), flag(count_padding, "count_include_pad")
    if divisor is not None and not (divisor := integer(divisor, "divisor_override")):
        raise RuntimeError("divisor_override cannot be 0")
    slides = _slides(image, rank, size, stride, padding, 1, ceil)
    image.check_type(FLOATS)
    sizes = tuple(slide.taps for slide in slides)
    if rank == 3 and any(slide.length < slide.taps for slide in slides):
        raise RuntimeError(f"kernel_size {sizes} does not fit input of shape {image.shape} with no padding")
    if divisor is None and not ceil and (count_padding or not any(slide.padding[0] for slide in slides)):
        divisor = math.prod(sizes)  # no window is cut short
    options = {"layer": library.average_pool, "count_include_pad": count_padding, "divisor": divisor}
    return _recipe(algorithms.rounded, image, slides, **options)


def _slides(
    image: TensorFacts, rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil: bool
) -> list[Slide]:
    """The windows along each spatial axis, once the options are checked."""
    sizes, ceil = integers(size, "kernel_size", rank), flag(ceil, "ceil_mode")
    unset = stride is None or (isinstance(stride, tuple | list) and not stride)
    steps = sizes if unset else integers(stride, "stride", rank)
    pads, gaps = integers(padding, "padding", rank, 0), integers(dilation, "dilation", rank)
    if not all((shape := image.batched(rank).shape)[1:]):
        raise RuntimeError(f"only the batch axis of input may be empty; it has shape {image.shape}")
    slides = list(map(Slide, shape[2:], sizes, steps, zip(pads, pads), gaps, [ceil] * rank))
    for slide in slides:
        if slide.padding[0] > slide.taps // 2:
            raise RuntimeError(f"padding {pads} must be at most half of kernel_size {sizes}")
        if not slide.fits:
            raise RuntimeError(
                f"a window that spans {slide.span} does not fit input of shape {image.shape}, padded by {pads}"
            )
    return slides


def _recipe(algorithm: Callable[..., Any], image: TensorFacts, slides: Sequence[Slide], **options: Any) -> LayerRecipe:
    rank = len(slides)
    usual, layout = (image_layout(image, rank, last) for last in (False, image.batched(rank).is_channels_last))
    shape = *image.shape[:-rank], *(slide.windows for slide in slides)
    result = ArrayView(ArrayView(shape).moved(usual, layout).shape).moved(layout, usual)
    options |= arguments_of(slides) | {"size": [s.taps for s in slides], "ceil_mode": slides[0].ceil, "layout": layout}
    return LayerRecipe(algorithm, options, {image: image.view.moved(usual, layout)}, layout, result)

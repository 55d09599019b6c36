"""Checks the arguments of a convolution, and finds the layouts and shapes of its arrays."""

import math
from collections.abc import Sequence
from typing import Any

from ... import library
from ...library.windows import Slide, arguments_of
from . import algorithms
from .options import Ints, flag, integer, integers
from .plans import LayerRecipe
from .tensors import NUMBERS, Array, ArrayView, TensorFacts, describe, image_layout


class LayerGeometry:
    """The checked arguments of a convolution, all but its input and its padding."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        rank: int,
        stride: Ints,
        dilation: Ints,
        groups: int,
        tf32: bool,
        transposed: bool,
    ) -> None:
        self.weight, self.bias = describe(weight, "weight"), None if bias is None else describe(bias, "bias")
        self.strides, self.gaps = integers(stride, "stride", rank), integers(dilation, "dilation", rank)
        self.rank, self.groups, tf32 = rank, integer(groups, "groups", 1), flag(tf32, "tf32")
        if len(shape := self.weight.shape) != rank + 2 or not all(shape):
            raise RuntimeError(f"weight must have {rank + 2} axes, none of them empty; it has shape {shape}")
        if shape[0] % self.groups:
            raise RuntimeError(
                f"groups={self.groups} does not divide the first axis of weight, which has shape {shape}"
            )
        self.weight.check_type(NUMBERS)
        self._letters = "IO" if transposed else "OI"
        lengths = dict(zip(self._letters, (shape[0], shape[1] * self.groups)))
        self.channels, self.filters = lengths["I"], lengths["O"]
        # A depthwise layer is no matrix product, so it would lose the bits for nothing.
        self.tf32 = tf32 and self.weight.dtype == "float32" and not 1 < self.groups == self.channels
        self.on_cores = self.tf32 or self.weight.dtype in ("float16", "bfloat16")
        if self.bias:
            self.bias.check_like(self.weight)
            if self.bias.shape != (self.filters,):
                raise RuntimeError(
                    f"bias must have shape ({self.filters},), one for each filter, not {self.bias.shape}"
                )

    def margins(self, padding: Ints | str) -> list[tuple[int, int]]:
        if not isinstance(padding, str):
            return [(pad, pad) for pad in integers(padding, "padding", self.rank, 0)]
        if padding not in ("valid", "same"):
            raise RuntimeError(f'padding must be "valid", "same" or whole numbers, not {padding!r}')
        if padding == "same" and max(self.strides) > 1:
            raise RuntimeError(f'padding="same" needs a stride of 1, not {self.strides}')
        totals = (gap * (taps - 1) if padding == "same" else 0 for gap, taps in zip(self.gaps, self.weight.shape[2:]))
        return [(total // 2, (total + 1) // 2) for total in totals]

    def _slides(self, image: TensorFacts, margins: Sequence[tuple[int, int]]) -> list[Slide]:
        """The windows along the input's spatial axes, once it is checked."""
        batch, channels, *lengths = image.batched(self.rank).shape
        image.check_like(self.weight)
        if channels != self.channels:
            raise RuntimeError(
                f"weight of shape {self.weight.shape} with groups={self.groups} takes {self.channels} channels, "
                f"and input of shape {image.shape} has {channels}"
            )
        if batch and not all(lengths):
            raise RuntimeError(f"only the batch axis of input may be empty; it has shape {image.shape}")
        return list(map(Slide, lengths, self.weight.shape[2:], self.strides, margins, self.gaps))

    def recipe(self, image: TensorFacts, margins: Sequence[tuple[int, int]], **options: Any) -> LayerRecipe:
        """The recipe of the layer. The `options` of a transposed one have its `output_padding`."""
        slides, extras = self._slides(image, margins), options.get("output_padding")
        lengths = [s.spread + extra for s, extra in zip(slides, extras)] if extras else [s.windows for s in slides]
        spans = tuple(slide.span for slide in slides)
        if any(length < 1 for length in lengths):
            raise RuntimeError(
                f"the result would have the size {tuple(lengths)}, from input of shape {image.shape} and filters "
                f"that span {spans}; check the padding"
            )
        batch, weight, space = image.batched(self.rank), self.weight, "DHW"[-self.rank :]
        usual, layout = (image_layout(image, self.rank, last) for last in (False, batch.lies_channels_last))
        output = image_layout(image, self.rank, batch.is_channels_last or weight.is_channels_last)
        first, second = self._letters[0], self._letters[1]
        order = first + (space + second if weight.lies_channels_last or max(weight.shape[2:]) == 1 else second + space)
        arrays = {image: image.view.moved(usual, layout), weight: weight.view.moved(first + second + space, order)}
        if self.bias:
            arrays[self.bias] = self.bias.view

        def shape(spatial: Sequence[int], channels: int = self.filters, letters: str = output) -> tuple[int, ...]:
            return tuple(dict(zip(f"NC{space}", (batch.shape[0], channels, *spatial)))[axis] for axis in letters)

        result = ArrayView(shape(lengths))
        pointwise = all(slide.span == 1 == slide.stride and not any(slide.padding) for slide in slides)
        if pointwise and tuple(lengths) == batch.shape[2:]:
            # No pixel needs its neighbours, so all are one long row, which tiles and stores better than short ones.
            row = *[1] * (self.rank - 1), math.prod(lengths)
            arrays[image], result = arrays[image].reshaped(shape(row, self.channels, layout)), ArrayView(shape(row))
        options |= arguments_of(slides) | {"groups": self.groups, "tf32": self.tf32}
        options |= {"layout": layout, "weights_layout": order, "output_layout": output}
        # Tensor cores store a planar result in small pieces, which costs more than a transpose behind them.
        if self.on_cores and output == usual and max(spans) > 1 and self.filters // self.groups >= 16:
            options |= {"turned": True, "output_layout": image_layout(image, self.rank, True)}
        result = result.reshaped(shape(lengths)).moved(output, usual)
        return LayerRecipe(algorithms.weighted, options, arrays, layout, result)


def convolution(
    input: Array,
    weight: Array,
    bias: Array | None,
    rank: int,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    tf32: bool,
    relu: bool = False,
) -> LayerRecipe:
    image, layer = describe(input, "input"), LayerGeometry(weight, bias, rank, stride, dilation, groups, tf32, False)
    return layer.recipe(image, layer.margins(padding), layer=library.conv_layer, relu=relu)


def transposed(
    input: Array,
    weight: Array,
    bias: Array | None,
    rank: int,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
    tf32: bool,
) -> LayerRecipe:
    image, layer = describe(input, "input"), LayerGeometry(weight, bias, rank, stride, dilation, groups, tf32, True)
    pads, extras = integers(padding, "padding", rank, 0), integers(output_padding, "output_padding", rank, 0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, layer.strides, layer.gaps)):
        raise RuntimeError(
            f"output_padding {extras} must be less than the stride {layer.strides} or the dilation {layer.gaps}"
        )
    options = {"layer": library.conv_transpose, "output_padding": extras, "plain": layer.on_cores}
    return layer.recipe(image, layer.margins(pads), **options)

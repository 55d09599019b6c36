"""The gradients of layers as `sc.gradient` derives them, each beside cuDNN's."""

import torch
from contraction_workloads import Work, half, inputs, pixels, planes
from layer_workloads import SHAPES
from model_layers import Convolution

import schedconv as sc
from schedconv import library


def gradients(name: str, shape: Convolution, batch: int, dtype: str = "float16") -> list[Work]:
    """The data gradient and the filter gradient, in NHWC. Weights change between steps, so none are bound."""
    options = {option: getattr(shape, option) for option in ("stride", "padding", "dilation", "groups")}
    operands = inputs(
        dtype,
        image=(batch, *shape.plane, shape.channels),
        weights=(shape.filters, *shape.taps, shape.channels // shape.groups),
    )
    layer = library.conv_layer(*operands, layout="NHWC", then=half if dtype == "float16" else None, **options)
    found = sc.gradient(layer, operands, sc.Input("adjoint", layer.shape, dtype))

    def peer(adjoint: torch.Tensor, **other: torch.Tensor) -> torch.Tensor:
        both = [other[x.name] if x.name in other else adjoint.new_empty(x._buffer.fixed_shape) for x in operands]
        wanted = [x.name not in other for x in operands]
        settings = None, shape.stride, shape.padding, shape.dilation, False, (0, 0), shape.groups, [*wanted, False]
        return pixels(torch.ops.aten.convolution_backward(*map(planes, (adjoint, *both)), *settings)[wanted[1]])

    return [Work(name, func, peer, family=f"{of} gradient") for func, of in zip(found, ("data", "filter"))]


def of_layers() -> list[Work]:
    works = []
    for name, s in SHAPES.items():
        pairs = ((n, n) for n in (s.taps, s.stride, s.padding, 1))
        works += gradients(name, Convolution(s.channels, (s.rows, s.columns), s.filters, *pairs, s.groups), s.batch)
    return works

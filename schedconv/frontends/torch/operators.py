"""Registers the layers as PyTorch's custom operators, in `torch.ops.schedconv`. It is imported when PyTorch is."""

from collections.abc import Callable
from typing import Any

import torch

from . import geometry, norms, pools, rows, tracing
from .plans import LayerRecipe, run
from .tensors import ArrayView, refuse_gradients

_WEIGHTED = "Tensor input, Tensor weight, Tensor? bias"
_CONVOLUTION = f"{_WEIGHTED}, int rank, int[1] stride, {{}} padding, int[1] dilation, int groups, bool tf32"
_WINDOWS = "Tensor input, int rank, int[1] kernel_size, int[1]? stride, int[1] padding"
_AFFINE = "Tensor input, Tensor? weight, Tensor? bias"
_CHANNELS = f"{_AFFINE}, Tensor? running_mean, Tensor? running_var, str over, float eps"
# Each takes the arguments of its check. Exported programs hold these names and schemas.
_SCHEMAS: dict[str, Callable[..., LayerRecipe]] = {
    f"convolution({_CONVOLUTION.format('int[1]')}, bool relu=False) -> Tensor": geometry.convolution,
    f"convolution.padding({_CONVOLUTION.format('str')}, bool relu=False) -> Tensor": geometry.convolution,
    f"conv_transpose({_WEIGHTED}, int rank, int[1] stride, int[1] padding, int[1] output_padding, int groups, "
    "int[1] dilation, bool tf32) -> Tensor": geometry.transposed,
    f"max_pool({_WINDOWS}, int[1] dilation, bool ceil_mode) -> Tensor": pools.maximum,
    f"max_pool_with_indices({_WINDOWS}, int[1] dilation, bool ceil_mode) -> (Tensor, Tensor)": (
        pools.maximum_with_indices
    ),
    f"avg_pool({_WINDOWS}, bool ceil_mode, bool count_include_pad, int? divisor_override) -> Tensor": pools.average,
    f"linear({_WEIGHTED}, bool tf32) -> Tensor": rows.dense,
    "local_response_norm(Tensor input, int size, float alpha, float beta, float k) -> Tensor": rows.response_norm,
    "softmax(Tensor input, int? dim, str? dtype) -> Tensor": rows.shares,
    f"layer_norm({_AFFINE}, SymInt[] normalized_shape, float eps) -> Tensor": norms.rows_normalised,
    f"group_norm({_AFFINE}, int num_groups, float eps) -> Tensor": norms.groups_normalised,
    f"channel_norm({_CHANNELS}) -> Tensor": norms.channels_normalised,
    f"channel_norm_with_statistics({_CHANNELS}) -> (Tensor, Tensor, Tensor)": norms.channels_tracked,
}


def _register(library: Any, schema: str, check: Callable[..., LayerRecipe]) -> None:
    name, count = schema[: schema.index("(")], schema[: schema.index("->")].count("Tensor")

    def real(*arguments: Any) -> Any:
        refuse_gradients(arguments[:count])
        return run(check, arguments[:count], arguments[count:])

    def fake(*arguments: Any) -> Any:
        # A compiled graph runs with gradients off, so only this can refuse them. An exported one checks as it runs.
        if not getattr(torch.compiler, "is_exporting", bool)():
            refuse_gradients(arguments[:count])
        return _unwritten(check(*arguments), arguments[0])

    # A result's layout follows the arrays', so a compiler must leave those as they were traced.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    library.define(schema, tags=(strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, torch._disable_dynamo(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"schedconv::{name}", fake, lib=library)
    tracing.OPERATORS[check.__name__] = getattr(torch.ops.schedconv, name.partition(".")[0])


def _unwritten(recipe: LayerRecipe, input: Any) -> Any:
    """Tensors with the shapes, types and strides of the call's results."""

    def empty(view: ArrayView, dtype: str | None) -> Any:
        order = view.order or tuple(range(len(view.shape)))
        stored = [view.shape[order.index(axis)] for axis in range(len(order))]
        return input.new_empty(stored, dtype=getattr(torch, dtype) if dtype else input.dtype).permute(order)

    first = empty(recipe.result, recipe.dtype)
    return (first, *(empty(*other) for other in recipe.others)) if recipe.others else first


# This runs inside `import torch`, which must not fail for a release older than those that we support.
if hasattr(getattr(torch, "library", None), "register_fake"):
    _LIBRARY = torch.library.Library("schedconv", "DEF")  # the operators last as long as this
    for _schema, _check in _SCHEMAS.items():
        _register(_LIBRARY, _schema, _check)
    tracing.torch = torch

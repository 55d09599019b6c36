"""Registers the layers as PyTorch's custom operators, in `torch.ops.schedconv`. It is imported when PyTorch is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import autocast, geometry, norms, pools, rows, tracing
from .plans import LayerRecipe, planned, run
from .tensors import ROLES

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
    name, parameters = schema[: schema.index(") ->")].split("(")
    count = parameters.count("Tensor")

    def real(*arguments: Any) -> Any:
        return run(check, arguments[:count], arguments[count:])

    def fake(*arguments: Any) -> Any:
        recipe, input = check(*arguments), arguments[0]
        outputs = (recipe.result, recipe.dtype), *recipe.others
        dense = (input.new_empty(v.start if v.steps else v.shape, dtype=t and getattr(torch, t)) for v, t in outputs)
        results = tuple(view.of(each) for (view, _), each in zip(outputs, dense))
        return results if recipe.others else results[0]

    def under_autocast(*arguments: Any) -> Any:
        arrays = autocast.cast(check, arguments[:count])
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return operator(*arrays, *arguments[count:])

    _define(library, schema, real, fake)
    tracing.OPERATORS[check.__name__] = operator = getattr(torch.ops.schedconv, name.partition(".")[0])
    for key in ("AutocastCPU", "AutocastCUDA"):
        library.impl(name, under_autocast, key)
    _differentiate(library, name, parameters, check)


def _differentiate(library: Any, name: str, parameters: str, check: Callable[..., LayerRecipe]) -> None:
    """Gives an operator a second one, which takes the adjoints, the places of the wanted arrays, and its arguments."""
    own, count = f"{name.replace('.', '_')}_backward", parameters.count("Tensor")

    def real(adjoints: Sequence[Any], wanted: Sequence[int], *arguments: Any) -> list[Any]:
        plan = planned(check, arguments[:count], arguments[count:])
        return plan.gradients(dict(zip(ROLES, arguments)), adjoints, tuple(ROLES[n] for n in wanted))

    def fake(adjoints: Sequence[Any], wanted: Sequence[int], *arguments: Any) -> list[Any]:
        views = {ROLES.index(tensor.name): view for tensor, view in check(*arguments).arrays.items()}
        return [views[n].undone(arguments[n].new_empty(views[n].shape)) for n in wanted]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        # Running statistics that the kernel does not read are about to change.
        read = {tensor.name for tensor in check(*inputs).arrays}
        ctx.save_for_backward(*(array if role in read else None for role, array in zip(ROLES, inputs[:count])))
        ctx.options = inputs[count:]

    def backward(ctx: Any, *adjoints: Any) -> tuple[Any, ...]:
        arrays = ctx.saved_tensors
        wanted = [n for n, array in enumerate(arrays) if array is not None and ctx.needs_input_grad[n]]
        # Outside a tracer the kernels join autograd themselves, which gives double backward.
        way = getattr(torch.ops.schedconv, own) if tracing.is_on() else real
        found = dict(zip(wanted, way(list(adjoints), wanted, *arrays, *ctx.options) if wanted else ()))
        return tuple(map(found.get, range(count + len(ctx.options))))

    _define(library, f"{own}(Tensor?[] adjoints, int[] wanted, {parameters}) -> Tensor[]", real, fake)
    torch.library.register_autograd(f"schedconv::{name}", backward, setup_context=save, lib=library)
    torch.library.register_autograd(f"schedconv::{own}", _refuse, lib=library)


def _refuse(ctx: Any, *adjoints: Any) -> None:
    raise RuntimeError("a layer's backward pass that was traced cannot be differentiated; run it eagerly")


def _define(library: Any, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # A result's layout follows the arrays', so a compiler must leave those as they were traced.
    strides = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    name = schema[: schema.index("(")]
    library.define(schema, tags=(strides, torch.Tag.pt2_compliant_tag))
    library.impl(name, torch._disable_dynamo(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"schedconv::{name}", fake, lib=library)


# This runs inside `import torch`, which must not fail for a release older than those that we support.
if hasattr(getattr(torch, "library", None), "register_fake"):
    _LIBRARY = torch.library.Library("schedconv", "DEF")  # the operators last as long as this
    _AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)
    for _schema, _check in _SCHEMAS.items():
        _register(_LIBRARY, _schema, _check)
    tracing.torch = torch

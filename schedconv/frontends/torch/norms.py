"""The layers that take away a mean and divide by a deviation, over the axes that each names."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...lang.algorithm.types import find_type, widened
from . import algorithms, tracing
from .options import flag, integer, real
from .plans import LayerRecipe, call
from .tensors import FLOATS, ROLES, Array, ArrayView, TensorFacts, channels_apart, describe


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """As `torch.nn.functional.batch_norm`. In training it updates the running statistics in place."""
    over = "batch" if flag(training, "training") else "running"
    return _by_channel((input, weight, bias, running_mean, running_var), over, momentum, eps)


def instance_norm(
    input: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """As `torch.nn.functional.instance_norm`. With the input's statistics it updates the running ones in place."""
    over = "instance" if flag(use_input_stats, "use_input_stats") else "running"
    return _by_channel((input, weight, bias, running_mean, running_var), over, momentum, eps)


def group_norm(
    input: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """As `torch.nn.functional.group_norm`."""
    return call(groups_normalised, (input, weight, bias), num_groups, real(eps, "eps"))


def layer_norm(
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Array:
    """As `torch.nn.functional.layer_norm`."""
    return call(rows_normalised, (input, weight, bias), normalized_shape, real(eps, "eps"))


def _by_channel(arrays: tuple[Array, ...], over: str, momentum: float, eps: float) -> Array:
    running = arrays[3:]
    if over == "running" or running[0] is None:
        return call(channels_normalised, arrays, over, real(eps, "eps"))
    share = real(momentum, "momentum")
    result, *statistics = call(channels_tracked, arrays, over, real(eps, "eps"))
    if 0 not in result.shape:
        for old, new in zip(running, statistics):
            tensor = tracing.torch is not None and isinstance(new, tracing.torch.Tensor)  # as any Dynamo can trace it
            old[...] = old * (1 - share) + (new.detach() if tensor else new) * share
    return result


def rows_normalised(
    input: Array, weight: Array | None, bias: Array | None, normalized_shape: Sequence[int], eps: float
) -> LayerRecipe:
    values = describe(input, "input")
    if not isinstance(normalized_shape, tuple | list):
        raise TypeError(f"normalized_shape must be a tuple or a list, not {normalized_shape!r}")
    if not normalized_shape or (last := values.shape[-len(normalized_shape) :]) != tuple(normalized_shape):
        raise RuntimeError(
            f"normalized_shape {normalized_shape} is not the last axes of input, of shape {values.shape}"
        )
    flat = math.prod(values.shape[: -len(last)]), math.prod(last)
    arrays = {values: values.view.reshaped(flat)} | _parameters(values, (weight, bias), last, flat[1:])
    options = {"over": (1,), "channels": (1,), "eps": eps}
    return LayerRecipe(algorithms.normalised, options, arrays, "NC", ArrayView(flat).reshaped(values.shape))


def groups_normalised(input: Array, weight: Array | None, bias: Array | None, groups: int, eps: float) -> LayerRecipe:
    image, groups = _image(input), integer(groups, "num_groups", 1)
    if (count := image.shape[1]) % groups:
        raise RuntimeError(f"num_groups={groups} does not divide the channels of input, of shape {image.shape}")
    letters, view, result = channels_apart(image, split := (groups, count // groups))
    arrays = {image: view} | _parameters(image, (weight, bias), (count,), split)
    g = letters.index("C")
    options = {"over": tuple(d for d in (1, 2, 3) if d != g), "channels": (g, g + 1), "eps": eps}
    return LayerRecipe(algorithms.normalised, options, arrays, letters, result)


def channels_normalised(
    input: Array, weight: Array | None, bias: Array | None, mean: Array | None, var: Array | None, over: str, eps: float
) -> LayerRecipe:
    """The statistics are those of the "batch", of each "instance", or the "running" ones."""
    image = _image(input)
    if (mean is None) != (var is None):
        raise ValueError("running_mean and running_var must both be given, or both be None")
    if over == "running" and mean is None:
        raise RuntimeError("running_mean and running_var are needed where the input's own statistics are not used")
    letters, view, result = channels_apart(image, channels := image.shape[1:2])
    summed = tuple(map(letters.index, {"batch": "NW", "instance": "W", "running": ""}[over]))
    if summed and math.prod(view.shape[d] for d in summed) == 1:
        raise ValueError(f"a variance needs more than 1 value per channel, and input has shape {image.shape}")
    arrays = {image: view} | _parameters(image, (weight, bias, mean, var), channels, channels)
    read = {tensor: each for tensor, each in arrays.items() if not summed or tensor.name in ROLES[:3]}
    options = {"over": summed, "channels": (letters.index("C"),), "eps": eps}
    return LayerRecipe(algorithms.normalised, options, read, letters, result)


def channels_tracked(input: Array, *others: Array) -> LayerRecipe:
    """As `channels_normalised`, with each channel's mean and unbiased variance as two more results."""
    recipe = channels_normalised(input, *others)
    image = next(iter(recipe.arrays))
    statistic = ArrayView(image.shape[1:2]), widened(find_type(image.dtype)).name
    return replace(recipe, options={**recipe.options, "tracked": True}, others=(statistic, statistic))


def _image(input: Array) -> TensorFacts:
    if len((image := describe(input, "input")).shape) < 2:
        raise RuntimeError(f"input must have a batch axis and channels; it has shape {image.shape}")
    return image


def _parameters(
    values: TensorFacts, given: Sequence[Array | None], shape: tuple[int, ...], seen: tuple[int, ...]
) -> dict[TensorFacts, ArrayView]:
    """Those of the arrays after the input that are not None. Beside a 16-bit input they may be float32."""
    values.check_type(FLOATS)
    found = [describe(array, name) for name, array in zip(ROLES[1:], given) if array is not None]
    wide = widened(find_type(values.dtype)).name
    for each in found:
        (replace(each, dtype=values.dtype) if each.dtype == wide else each).check_like(values)
        if each.shape != shape:
            raise RuntimeError(f"{each.name} must have shape {shape}, not {each.shape}")
    return {each: each.view.reshaped(seen) for each in found}

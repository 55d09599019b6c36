"""What is worked out at load: nodes that only arrange constants, and batch normalisation behind constant weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import AlgorithmError
from ...ir.ops import is_float
from .model import Array, Model


def fold_constants(model: Model, rules: Mapping[str, Callable[..., Any]]) -> Model:
    """The model less the nodes of constants whose operators have a rule, which takes the node and its inputs."""
    constants, nodes = dict(model.constants), []
    for node in model.nodes:
        if node.operator not in rules or not all(name in constants for name in node.inputs if name):
            nodes.append(node)
            continue
        with node.blamed():
            try:
                constants[node.outputs[0]] = rules[node.operator](node, *map(constants.get, node.inputs))
            except (ValueError, OverflowError) as error:
                raise AlgorithmError(str(error)) from None
    return replace(model, nodes=tuple(nodes), constants=constants)


def pruned(model: Model) -> Model:
    """The model with only the nodes that its outputs need."""
    needed, nodes = set(model.outputs), []
    for node in reversed(model.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return replace(model, nodes=tuple(reversed(nodes)))


def scale_and_shift(epsilon: float, gain: Array, offset: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """A batch normalisation as `value * scale + shift`, in float64."""
    with np.errstate(all="ignore"):
        scale = gain.astype(np.float64) / np.sqrt(variance.astype(np.float64) + epsilon)
        return scale, offset.astype(np.float64) - mean.astype(np.float64) * scale


def scaled(
    scale: Array, shift: Array, weights: Array, bias: Array, beta: float, groups: int | None
) -> tuple[Array, Array] | None:
    """A layer's weights and bias with a normalisation in them. What does not fit is left for the operators to refuse.

    The layer adds `beta * bias`. Its outputs are the weights' first axis, or their second in each of `groups`.
    """
    if scale.ndim != 1 or not scale.size or weights.ndim < 2 or not (is_float(weights.dtype) and is_float(bias.dtype)):
        return None
    taps = (1,) * (weights.ndim - 2)
    if groups is None:
        factors, fits = scale.reshape(-1, 1, *taps), len(weights) == scale.size
    else:
        fits = weights.shape[1] * groups == scale.size and len(weights) % groups == 0
        factors = scale.reshape(groups, -1, *taps).repeat(len(weights) // groups, 0) if fits else scale
    if not fits or bias.shape[-1:] not in ((), (1,), scale.shape):
        return None
    wide = np.float64 if weights.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        shifted = bias.astype(np.float64) * beta * scale + shift if beta else shift
        return weights.astype(wide, copy=False) * factors.astype(wide), shifted.astype(wide)

"""What is worked out at load: nodes that only arrange constants, and batch normalisation behind constant weights."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import AlgorithmError, listing
from ...ir.ops import is_float
from .model import GEMM_OF_ANY_RANK, Model, Node
from .shapes import as_shape, fixed, flattened, integers, reshaped

Array = NDArray[Any]
_MOST_ELEMENTS = 2**31  # of a constant that a few bytes describe


def simplified(model: Model, operators: Collection[str]) -> Model:
    """The model with its constants folded.

    Only the nodes that the outputs need are left. All must be of `operators`.
    """
    model = _fold_constants(model)
    if foreign := [node for node in model.nodes if node.operator not in operators]:
        raise AlgorithmError(
            f"the model has {len(foreign)} unsupported node{'s' * (len(foreign) > 1)}: {listing(foreign)}. "
            f"The operators are {listing(sorted(operators))} and constants"
        )
    needed, nodes = set(model.outputs), []
    for node in reversed(model.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return _fold_norms(replace(model, nodes=tuple(reversed(nodes))))


def _constant(node: Node) -> Array:
    if len(node.attributes) != 1 or any("string" in name for name in node.attributes):
        raise AlgorithmError("it must have one value, of numbers")
    ((name, value),) = node.attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def _filled(node: Node, shape: Array) -> Array:
    elements = np.broadcast_to(node.get("value", np.zeros(1, np.float32)).reshape(()), integers(shape, "shape"))
    if elements.size > _MOST_ELEMENTS:
        raise AlgorithmError(f"a constant of shape {elements.shape} is too large")
    return elements


def _axes(node: Node, axes: Array | None) -> Any:
    found = node.get("axes") if axes is None else integers(axes, "axes")
    return None if found is None else tuple(found)


def _reshape(node: Node, elements: Array, shape: Array) -> Array:
    return elements.reshape(
        fixed(reshaped(as_shape(elements.shape), integers(shape, "shape"), node.get("allowzero")), "")
    )


def _concat(node: Node, *parts: Array) -> Array:
    if len(types := dict.fromkeys(part.dtype for part in parts)) > 1:  # which NumPy would promote
        raise AlgorithmError(f"its inputs must have one type, and have {listing(types)}")
    return np.concatenate(parts, node.get("axis"))


_ON_CONSTANTS: dict[str, Callable[..., Array]] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Identity": lambda node, elements: elements,
    "Reshape": _reshape,
    "Flatten": lambda node, elements: elements.reshape(
        fixed(flattened(as_shape(elements.shape), node.get("axis")), "")
    ),
    "Concat": _concat,
    "Transpose": lambda node, elements: elements.transpose(node.get("perm")),
    "Squeeze": lambda node, elements, axes=None: elements.squeeze(_axes(node, axes)),
    "Unsqueeze": lambda node, elements, axes=None: np.expand_dims(elements, _axes(node, axes)),
}


def _fold_constants(model: Model) -> Model:
    constants, nodes = dict(model.constants), []
    for node in model.nodes:
        if node.operator not in _ON_CONSTANTS or not all(name in constants for name in node.inputs if name):
            nodes.append(node)
            continue
        with node.blamed():
            try:
                constants[node.outputs[0]] = _ON_CONSTANTS[node.operator](node, *map(constants.get, node.inputs))
            except (ValueError, OverflowError) as error:
                raise AlgorithmError(str(error)) from None
    return replace(model, nodes=tuple(nodes), constants=constants)


def scale_and_shift(norm: Node, gain: Array, offset: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """A batch normalisation as `value * scale + shift`, in float64."""
    with np.errstate(all="ignore"):
        scale = gain.astype(np.float64) / np.sqrt(variance.astype(np.float64) + norm.get("epsilon"))
        return scale, offset.astype(np.float64) - mean.astype(np.float64) * scale


def _fold_norms(model: Model) -> Model:
    constants, uses, nodes = dict(model.constants), model.uses(), dict(enumerate(model.nodes))
    places = {node.outputs[0]: n for n, node in nodes.items()}
    for n, norm in enumerate(model.nodes):
        if norm.operator != "BatchNormalization" or norm.get("training_mode") or any(norm.outputs[1:]):
            continue
        source, *statistics = norm.inputs
        if source not in places or uses[source] > 1:
            continue
        layer = nodes[places[source]]
        if layer.operator == "Gemm" and model.opset >= GEMM_OF_ANY_RANK:  # its outputs may not be the channels
            continue
        names = [name for name in (*statistics, *layer.inputs[1:]) if name]
        if not all(name in constants for name in names) or len({constants[name].shape for name in statistics}) > 1:
            continue
        arrays = [constants[name] for name in names]
        if folded := _scaled(layer, *scale_and_shift(norm, *arrays[:4]), *arrays[4:]):
            # A model's names were UTF-8, so none holds a lone surrogate.
            made = {f"{norm.outputs[0]}\ud800{role}": array for role, array in zip(("weights", "bias"), folded)}
            constants |= made
            attributes = {**layer.attributes, "beta": 1.0}
            nodes[places[source]] = replace(
                layer, inputs=(layer.inputs[0], *made), outputs=norm.outputs[:1], attributes=attributes
            )
            places[norm.outputs[0]] = places[source]
            del nodes[n]
    kept = {name for node in nodes.values() for name in node.inputs} | {*model.outputs}
    return replace(model, nodes=tuple(nodes.values()), constants={k: v for k, v in constants.items() if k in kept})


def _scaled(layer: Node, scale: Array, shift: Array, *arrays: Array) -> tuple[Array, Array] | None:
    """The layer's new weights and bias. What does not fit is left for the operators to refuse."""
    if not arrays or scale.ndim != 1 or not scale.size or arrays[0].ndim < 2:
        return None
    if not all(is_float(array.dtype) for array in arrays):
        return None
    beta = layer.get("beta", 1.0)
    weights, bias = arrays[0], arrays[1] if len(arrays) > 1 else np.zeros(1)
    groups, taps = layer.get("group", 1), (1,) * (weights.ndim - 2)
    if layer.operator == "Conv" or (layer.operator == "Gemm" and layer.get("transB")):
        factors, fits = scale.reshape(-1, 1, *taps), len(weights) == scale.size
    elif layer.operator in ("ConvTranspose", "Gemm"):
        fits = weights.shape[1] * groups == scale.size and len(weights) % groups == 0
        factors = scale.reshape(groups, -1, *taps).repeat(len(weights) // groups, 0) if fits else scale
    else:
        return None
    if not fits or bias.shape[-1:] not in ((), (1,), scale.shape):
        return None
    wide = np.float64 if weights.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        shifted = bias.astype(np.float64) * beta * scale + shift if beta else shift
        return weights.astype(wide, copy=False) * factors.astype(wide), shifted.astype(wide)

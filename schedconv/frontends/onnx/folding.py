"""Which of ONNX's nodes are worked out at load: those of constants, and batch normalisation behind constant weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import AlgorithmError, listing
from ..graph.folding import fold_constants, pruned, scale_and_shift, scaled
from ..graph.model import Array, Model, Node
from ..graph.pointwise import common_type
from ..graph.shapes import integers
from .operators import GEMM_OF_ANY_RANK, OPERATORS, flatten, is_training, reshape

_MOST_ELEMENTS = 2**31  # of a constant that a few bytes describe


def simplified(model: Model) -> Model:
    """The model with its constants folded, and only the nodes that its outputs need. All must be of `OPERATORS`."""
    model = fold_constants(model, _ON_CONSTANTS)
    if foreign := [node for node in model.nodes if node.operator not in OPERATORS]:
        raise AlgorithmError(
            f"the model has {len(foreign)} unsupported node{'s' * (len(foreign) > 1)}: {listing(foreign)}. "
            f"The operators are {listing(sorted(OPERATORS))} and constants"
        )
    return _fold_norms(pruned(model))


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


def _concat(node: Node, *parts: Array) -> Array:
    common_type(*parts)  # or NumPy would promote them
    return np.concatenate(parts, node.get("axis"))


_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Identity": lambda node, elements: elements,
    "Reshape": reshape,
    "Flatten": flatten,
    "Concat": _concat,
    "Transpose": lambda node, elements: elements.transpose(node.get("perm")),
    "Squeeze": lambda node, elements, axes=None: elements.squeeze(_axes(node, axes)),
    "Unsqueeze": lambda node, elements, axes=None: np.expand_dims(elements, _axes(node, axes)),
}


def _fold_norms(model: Model) -> Model:
    constants, uses, nodes = dict(model.constants), model.uses(), dict(enumerate(model.nodes))
    places = {node.outputs[0]: n for n, node in nodes.items()}
    for n, norm in enumerate(model.nodes):
        if norm.operator != "BatchNormalization" or is_training(norm):
            continue
        source, *statistics = norm.inputs
        if source not in places or uses[source] > 1:
            continue
        layer = nodes[places[source]]
        if layer.operator not in ("Conv", "ConvTranspose", "Gemm"):
            continue
        if layer.operator == "Gemm" and layer.version >= GEMM_OF_ANY_RANK:  # its outputs may not be the channels
            continue
        names = [name for name in (*statistics, *layer.inputs[1:]) if name]
        if not all(name in constants for name in names) or len({constants[name].shape for name in statistics}) > 1:
            continue
        arrays = [constants[name] for name in names]
        scale, shift = scale_and_shift(norm.get("epsilon"), *arrays[:4])
        bias = arrays[5] if len(arrays) > 5 else np.zeros(1)
        groups = None if layer.operator == "Conv" or layer.get("transB") else layer.get("group", 1)
        if folded := scaled(scale, shift, arrays[4], bias, layer.get("beta", 1.0), groups):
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

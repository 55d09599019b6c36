"""The table of ONNX's operators. Each reads its node's attributes, and calls the graph's."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

import schedconv as sc

from ... import library
from ...ir.ops import is_float
from ..graph import reductions
from ..graph.model import Node
from ..graph.pointwise import batch_norm, combine, common_type, concat, with_shape
from ..graph.shapes import axis_of, flattened, integers, planar, reshaped, shown
from ..graph.translate import Write
from ..graph.values import Builder, Open, Value, axes_for, shape_of
from . import windows

GEMM_OF_ANY_RANK = 29  # the opset from which its first factor need not be a matrix
_TRAINING = "it is in training mode; export the model for inference"
# ONNX defines these only on floats, and their results are seldom whole.
_ON_FLOATS = ("AveragePool", "GlobalAveragePool", "LRN", "Softmax", "BatchNormalization", "Sigmoid")


def write(build: Builder, node: Node, first: Value, *others: Value | None) -> Value | Sequence[Value]:
    """The results of a node."""
    if node.operator in _ON_FLOATS and not is_float(first.dtype):
        raise sc.AlgorithmError(f"it takes floats, and its input is {first.dtype}")
    return OPERATORS[node.operator](build, node, first, *others)


def _direct(function: Write) -> Write:
    """An operator that the graph has as it is, with keywords named as the attributes are."""
    return lambda build, node, *inputs: function(build, node.name, *inputs, **node.attributes)


def _elementwise(function: Callable[..., sc.Expr]) -> Write:
    return lambda build, node, *inputs: combine(build, node.name, function, common_type(*inputs), *inputs)


def _global_average_pool(build: Builder, node: Node, image: Value) -> Value:
    return reductions.mean(build, node.name, image, range(2, len(image.shape)), keep=True)


def _reduce_mean(build: Builder, node: Node, value: Value, listed: Value | None = None) -> Value:
    rank, named = len(value.shape), node.get("axes") if listed is None else integers(listed, "axes")
    if not named and node.get("noop_with_empty_axes"):
        return value
    along = [axis_of(axis, rank) for axis in named or range(rank)]
    return reductions.mean(build, node.name, value, along, node.get("keepdims"))


def _gemm(build: Builder, node: Node, left: Value, right: Value, bias: Value | None = None) -> Value:
    if (len(left.shape) != 2 and node.version < GEMM_OF_ANY_RANK) or len(right.shape) != 2:
        raise sc.AlgorithmError(f"it multiplies matrices, not {shown(shape_of(left))} and {shown(shape_of(right))}")
    turned = bool(node.get("transA")), bool(node.get("transB"))
    return reductions.gemm(build, node.name, left, right, bias, node.get("alpha"), node.get("beta"), turned)


def _softmax(build: Builder, node: Node, value: Value) -> Value:
    """A softmax. Before opset 13, it runs over all the axes from `axis` on."""
    first = axis_of(node.get("axis"), rank := len(value.shape))
    return reductions.softmax(build, node.name, value, [first] if node.version >= 13 else range(first, rank))


def is_training(norm: Node) -> bool:
    return bool(norm.get("training_mode") or any(norm.outputs[1:]))


def _batch_norm(build: Builder, node: Node, *inputs: Value) -> Value:
    if is_training(node):
        raise sc.AlgorithmError(_TRAINING)
    return batch_norm(build, node.name, *inputs, epsilon=node.get("epsilon"))


def _clip(build: Builder, node: Node, value: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Clamps a value.

    A float's bounds are finite by default: those of float32 while they are attributes, and later its own type's.
    """
    dtype = common_type(value, low, high)
    for step, bound, name in ((sc.maximum, low, "min"), (sc.minimum, high, "max")):
        if name in node.attributes:
            bound = np.array(node.get(name), np.float32)
        elif bound is None and is_float(dtype):
            bound = np.array(getattr(ml_dtypes.finfo(dtype), name), dtype)  # type: ignore[no-untyped-call]
        if bound is not None:
            if any(length != 1 for length in shape_of(bound)) or len(bound.shape) > max(len(value.shape), 1):
                raise sc.AlgorithmError(f"its {name} must be one number, and has shape {shown(shape_of(bound))}")
            value = combine(build, node.name, step, dtype, value, with_shape(node.name, bound, ()))
    return value


def _dropout(build: Builder, node: Node, value: Value, ratio: Any = None, training: Any = None) -> Sequence[Value]:
    if training is not None and (not isinstance(training, np.ndarray) or training.any()):
        raise sc.AlgorithmError(_TRAINING)
    dtype, shape = np.dtype(bool) if node.version >= 10 else value.dtype, shape_of(value)
    return value, Open(f"{node.name}_mask", axes_for(shape), sc.cast(1, dtype), planar(len(shape)), dtype)


def flatten(node: Node, value: Value) -> Value:
    return with_shape(node.name, value, flattened(shape_of(value), node.get("axis")))


def reshape(node: Node, value: Value, shape: Value) -> Value:
    wanted = reshaped(shape_of(value), integers(shape, "shape"), node.get("allowzero", False))
    return with_shape(node.name, value, wanted)


OPERATORS: dict[str, Write] = {
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "GlobalAveragePool": _global_average_pool,
    "ReduceMean": _reduce_mean,
    "LRN": _direct(reductions.response_norm),
    "Gemm": _gemm,
    "MatMul": _direct(reductions.matmul),
    "Softmax": _softmax,
    "BatchNormalization": _batch_norm,
    "Relu": _elementwise(library.relu),
    "Clip": _clip,
    "Sigmoid": _elementwise(lambda element: 1 / (1 + sc.exp(-element))),
    "Add": _elementwise(operator.add),
    "Sum": _elementwise(lambda *terms: functools.reduce(operator.add, terms)),
    "Mul": _elementwise(operator.mul),
    "Concat": _direct(concat),
    "Flatten": lambda build, node, value: flatten(node, value),
    "Reshape": lambda build, node, value, shape: reshape(node, value, shape),
    "Dropout": _dropout,
    "Identity": lambda build, node, value: value,
}

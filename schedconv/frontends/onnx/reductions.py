"""Reads the attributes of ONNX's reductions, normalisations and products of matrices."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...ir.index import index
from ...ir.ops import is_float
from ...lang.algorithm.types import INT32
from ..graph import norms, quantized, reductions, views
from ..graph.builder import Builder
from ..graph.model import Node
from ..graph.pointwise import arithmetic, cast, combine
from ..graph.products import layer_type, matmul
from ..graph.quantized import Quantized
from ..graph.shapes import axis_of, shown
from ..graph.values import Value, shape_of
from .lengths import integers

GEMM_OF_ANY_RANK = 29  # the opset from which its first factor need not be a matrix
TRAINING = "it is in training mode; export the model for inference"


def _whole(function: Callable[[sc.Expr], sc.Expr], total: sc.Expr) -> sc.Expr:
    return function(total if is_float(total.dtype) else sc.cast(total, "float64"))


REDUCERS: dict[str, reductions.Reducer] = {
    "ReduceSum": reductions.total,
    "ReduceMean": reductions.mean,
    "ReduceMax": reductions.largest,
    "ReduceMin": reductions.least,
    "ReduceL1": lambda element, axes, count: sc.sum(abs(element), axes),
    "ReduceSumSquare": lambda element, axes, count: sc.sum(element * element, axes),
    "ReduceL2": lambda element, axes, count: _whole(sc.sqrt, sc.sum(element * element, axes)),
    "ReduceLogSum": lambda element, axes, count: _whole(sc.log, sc.sum(element, axes)),
}


def reduce(build: Builder, node: Node, value: Value, listed: Value | None = None) -> Value:
    rank, named = len(value.shape), integers(node, listed, "axes")
    along = sorted({axis_of(axis, rank) for axis in named or range(0 if node.get("noop_with_empty_axes") else rank)})
    if node.operator == "ReduceLogSumExp":
        return norms.log_sum_exp(build, node.name, value, along, node.get("keepdims"))
    if node.operator == "ReduceProd":
        return reductions.multiplied(build, node.name, value, along, node.get("keepdims"))
    return reductions.reduce(build, node.name, value, along, node.get("keepdims"), REDUCERS[node.operator])


def global_pool(build: Builder, node: Node, image: Value) -> Value:
    by = reductions.largest if node.operator == "GlobalMaxPool" else reductions.mean
    return reductions.reduce(build, node.name, image, range(2, len(image.shape)), True, by)


def place(build: Builder, node: Node, value: Value) -> Value:
    axis, find = axis_of(node.get("axis"), len(value.shape)), sc.argmax if node.operator == "ArgMax" else sc.argmin
    last = bool(node.get("select_last_index"))
    return reductions.place_of_extreme(build, node.name, value, axis, node.get("keepdims"), find, last)


def softmax(build: Builder, node: Node, value: Value) -> Value:
    """Before opset 13, it runs over all the axes from `axis` on."""
    first = axis_of(node.get("axis"), rank := len(value.shape))
    along = [first] if node.version >= 13 else range(first, rank)
    return norms.softmax(build, node.name, value, along, log=node.operator == "LogSoftmax")


def batch_norm(build: Builder, node: Node, *inputs: Value) -> Value:
    if node.get("training_mode") or any(node.outputs[1:]):
        raise AlgorithmError(TRAINING)
    return norms.batch_norm(build, node.name, *inputs, epsilon=node.get("epsilon"))


def _affine(build: Builder, node: Node, value: Value, gain: Value, offset: Value | None) -> Value:
    given = [each for each in (gain, offset) if each is not None]
    if not build.sizes.alike(build.sizes.broadcast(shape_of(value), *map(shape_of, given)), shape_of(value)):
        raise AlgorithmError(f"a scale of shape {shown(shape_of(gain))} does not fit {shown(shape_of(value))}")
    return combine(build, node.name, lambda x, g, *o: x * g + o[0] if o else x * g, value.dtype, value, *given)


def layer_norm(build: Builder, node: Node, value: Value, gain: Value, offset: Value | None = None) -> tuple[Value, ...]:
    along = range(axis_of(node.get("axis"), rank := len(value.shape)), rank)
    result, *statistics = norms.normalised(build, node.name, value, along, node.get("epsilon"))
    wide = (cast(build, node.name, each, np.dtype("float32")) for each in statistics)
    return _affine(build, node, result, gain, offset), *wide


def instance_norm(build: Builder, node: Node, value: Value, gain: Value, offset: Value) -> Value:
    columns = norms.by_channel(build, node.name, value, gain, offset)
    result, _, _ = norms.normalised(build, node.name, value, range(2, len(value.shape)), node.get("epsilon"))
    return _affine(build, node, result, *columns)


def group_norm(build: Builder, node: Node, value: Value, gain: Value, offset: Value) -> Value:
    """Before opset 21, the scale and the bias are those of whole groups."""
    shape, groups = shape_of(value), node.get("num_groups")
    if len(shape) < 2 or groups < 1 or build.sizes.number(shape[1] % groups):
        raise AlgorithmError(f"{groups} groups do not divide the channels of {shown(shape)}")
    grouped = views.with_shape(build, node.name, value, (shape[0], index(groups), shape[1] // groups, *shape[2:]))
    result, _, _ = norms.normalised(build, node.name, grouped, range(2, len(shape) + 1), node.get("epsilon"))
    result = views.with_shape(build, node.name, result, shape) if node.version >= 21 else result
    result = _affine(build, node, result, *norms.by_channel(build, node.name, result, gain, offset))
    return views.with_shape(build, node.name, result, shape)


def real(build: Builder, value: Any) -> Any:
    return value.real(build) if isinstance(value, Quantized) else value


def _product(build: Builder, node: Node, left: Any, right: Any, turned: Sequence[bool] = (False, False)) -> Value:
    def times(left: Value, right: Value, result: DType | None = None) -> Value:
        swapped = ([*range(rank - 2), rank - 1, rank - 2] for rank in (len(left.shape), len(right.shape)))
        a, b = (views.transpose(build, node.name, v, s) if t else v for v, s, t in zip((left, right), swapped, turned))
        return matmul(build, node.name, a, b, result)

    if isinstance(left, Quantized) and isinstance(right, Quantized) and len(right.shape) == 2:
        layer = functools.partial(times, result=INT32)
        if (found := quantized.integer_layer(build, node.name, left, right, 1 - turned[1], layer, after=0)) is not None:
            return found
    return times(real(build, left), real(build, right))


def product_of(build: Builder, node: Node, left: Any, right: Any) -> Value:
    return _product(build, node, left, right)


def gemm(build: Builder, node: Node, left: Any, right: Any, bias: Any = None) -> Value:
    """`alpha * left @ right + beta * bias`."""
    if (
        (len(left.shape) != 2 and node.version < GEMM_OF_ANY_RANK)
        or len(right.shape) != 2
        or len(left.shape) < 1 + node.get("transA")
    ):
        raise AlgorithmError(f"it multiplies matrices, not {shown(shape_of(left))} and {shown(shape_of(right))}")
    total = _product(build, node, left, right, [bool(node.get(name)) for name in ("transA", "transB")])
    factors, bias = [node.get("alpha"), node.get("beta")], real(build, bias)
    terms = [total] if bias is None or factors[1] == 0 else [total, bias]
    if not build.sizes.alike(build.sizes.broadcast(*map(shape_of, terms)), shape_of(total)):
        raise AlgorithmError(
            f"a bias of shape {shown(shape_of(bias))} does not fit its result, {shown(shape_of(total))}"
        )
    dtype = layer_type(*terms)
    if factors[: len(terms)] == [1] * len(terms):
        return arithmetic(build, node.name, operator.add, dtype, *terms) if terms[1:] else total
    return combine(build, node.name, functools.partial(_weighted_sum, dtype, factors), dtype, *terms, role="bias")


def _weighted_sum(dtype: DType, factors: Sequence[float], *terms: sc.Expr) -> sc.Expr:
    """Integers stay integers under whole factors. Under others they are float64, as in ONNX's reference."""
    numbers: Sequence[sc.Expr | float] = (factors := factors[: len(terms)])
    if not is_float(dtype):
        if all(factor.is_integer() for factor in factors):
            numbers = [sc.cast(np.uint64(int(factor) % 2**64).astype(dtype), dtype) for factor in factors]
        else:
            terms = tuple(sc.cast(term, "float64") for term in terms)
    scaled = (term if factor == 1 else term * number for term, factor, number in zip(terms, factors, numbers))
    return functools.reduce(operator.add, scaled)

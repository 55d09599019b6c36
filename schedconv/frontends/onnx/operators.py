"""The table of ONNX's operators. Each reads its node's attributes, and calls the graph's."""

import functools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import schedconv as sc

from ... import library
from ...errors import AlgorithmError, listing
from ...ir.ops import is_float
from ...library import activations
from ..graph import norms, quantized
from ..graph.builder import Builder
from ..graph.model import Model, Node
from ..graph.pointwise import arithmetic, cast, combine
from ..graph.quantized import Quantized
from ..graph.shapes import shown
from ..graph.translate import Dialect
from ..graph.values import Value, common_type, shape_of
from ..graph.views import expand, tile, with_shape
from . import lengths, reductions, resampling, views, windows

Write = Callable[..., Any]
_BOOL = np.dtype(bool)
_MOST_LISTED = 20  # operators, in a refusal


def check_operators(model: Model) -> None:
    missing = Counter(node.operator[:80] for node in model.nodes if node.operator not in OPERATORS)
    if missing:
        counts = [f"{name} ({count} node{'s' * (count > 1)})" for name, count in missing.most_common(_MOST_LISTED)]
        more = f" and {len(missing) - len(counts)} more" * (len(missing) > len(counts))
        raise AlgorithmError(f"the model has operators that are not supported: {listing(counts)}{more}")


def _write(build: Builder, node: Node, *given: Any) -> Any:
    """The results of a node."""
    whole = node.operator in ("Conv", "Gemm", "MatMul", "Shape", "Size")
    inputs = [each if whole else reductions.real(build, each) for each in given]
    if node.operator in _ON_FLOATS and not is_float(inputs[0].dtype):
        raise AlgorithmError(f"it takes floats, and its input is {inputs[0].dtype}")
    if (results := lengths.folded(build, node, *inputs)) is None:
        lengths.fix_unread(build, node, inputs)
        results = OPERATORS[node.operator](build, node, *inputs)
    return tuple(map(lengths.settled, results)) if isinstance(results, tuple) else lengths.settled(results)


def plain(build: Builder, value: Any) -> Value:
    """A node's result as the graph's value, for an output."""
    if lengths.is_open(value):
        build.sizes.fixed(lengths.lengths(value.ravel(), "value"))
    found: Value = reductions.real(build, value)
    return found


def _each(function: Callable[..., sc.Expr], *attributes: str, result: Any = None) -> Write:
    """A function of elements of one type, and then of some attributes."""

    def write(build: Builder, node: Node, *inputs: Value) -> Value:
        dtype, options = common_type(*inputs), [node.get(name) for name in attributes]
        return combine(build, node.name, lambda *elements: function(*elements, *options), result or dtype, *inputs)

    return write


def _chain(function: Callable[[sc.Expr, sc.Expr], sc.Expr]) -> Write:
    return _each(lambda *elements: functools.reduce(function, elements))


def _arithmetic(function: Callable[..., sc.Expr], on_integers: Callable[..., sc.Expr] | None = None) -> Write:
    def write(build: Builder, node: Node, left: Value, right: Value) -> Value:
        dtype = common_type(left, right)
        return arithmetic(
            build, node.name, function if is_float(dtype) else on_integers or function, dtype, left, right
        )

    return write


def _power(build: Builder, node: Node, base: Value, exponent: Value) -> Value:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.item() in range(1, 5):
        return combine(build, node.name, lambda x, _: x ** int(exponent.item()), base.dtype, base, exponent)
    if is_float(base.dtype):
        return combine(build, node.name, operator.pow, base.dtype, base, exponent)
    by = (lambda x, y: sc.cast(x, "float64") ** y) if is_float(exponent.dtype) else activations.whole_power
    return combine(build, node.name, by, base.dtype, base, exponent)


def _modulo(left: sc.Expr, right: sc.Expr, as_in_c: int) -> sc.Expr:
    return activations.truncated_remainder(left, right) if as_in_c else left % right


def _where(build: Builder, node: Node, test: Value, *sides: Value) -> Value:
    return combine(build, node.name, sc.select, common_type(*sides), test, *sides)


def _sigmoid(build: Builder, node: Node, value: Value) -> Value:
    return combine(build, node.name, lambda x: activations.sigmoid(x, build.is_short(value.dtype)), value.dtype, value)


def _gelu(build: Builder, node: Node, value: Value) -> Value:
    by_tanh = views.one_of(node, "approximate", {"none": False, "tanh": True})
    return combine(
        build,
        node.name,
        lambda element: activations.gelu(element, by_tanh, build.is_short(value.dtype)),
        value.dtype,
        value,
    )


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
                raise AlgorithmError(f"its {name} must be one number, and has shape {shown(shape_of(bound))}")
            value = combine(build, node.name, step, dtype, value, with_shape(build, node.name, bound, ()))
    return value


def _dropout(build: Builder, node: Node, value: Value, ratio: Any = None, training: Any = None) -> tuple[Value, Value]:
    if training is not None and (not isinstance(training, np.ndarray) or training.any()):
        raise AlgorithmError(reductions.TRAINING)
    return value, expand(
        build, f"{node.name}_mask", np.array(1, _BOOL if node.version >= 10 else value.dtype), shape_of(value)
    )


def _scales(build: Builder, node: Node, value: Value, *numbers: Value) -> list[Value]:
    return [
        quantized.spread(build, node.name, value, each, node.get("axis", 1), node.get("block_size", 0))
        for each in numbers
    ]


def _quantize(build: Builder, node: Node, value: Value, scale: Value, zero: Value | None = None) -> Value:
    zero = np.array(0, node.get("output_dtype") or np.uint8) if zero is None else zero
    if zero.dtype.kind not in "iu":
        raise AlgorithmError(f"it must quantize to integers, not {zero.dtype}")
    return quantized.quantize(build, node.name, value, *_scales(build, node, value, scale, zero))


def _dequantize(build: Builder, node: Node, value: Value, scale: Value, zero: Value | None = None) -> Quantized:
    if common_type(value, zero).kind not in "iu" or not is_float(scale.dtype):
        raise AlgorithmError(f"it takes integers and a scale of floats, not {value.dtype} and {scale.dtype}")
    scale, zero = _scales(build, node, value, scale, np.array(0, value.dtype) if zero is None else zero)
    return Quantized(node.name, build.shared(value, node.name), scale, zero, node.get("output_dtype") or scale.dtype)


_OF_FLOATS: dict[str, Write] = {
    "Sqrt": _each(sc.sqrt),
    "Reciprocal": _each(lambda x: 1 / x),
    "Exp": _each(sc.exp),
    "Log": _each(sc.log),
    "Erf": _each(sc.erf),
    "Sin": _each(sc.sin),
    "Cos": _each(sc.cos),
    "Atan": _each(lambda x: sc.atan2(x, 1)),
    "Tanh": _each(sc.tanh),
    "Floor": _each(sc.floor),
    "Ceil": _each(sc.ceil),
    "Round": _each(sc.round),
    "IsNaN": _each(sc.isnan, result=_BOOL),
    "Sigmoid": _sigmoid,
    "Swish": _each(lambda x, alpha: x * activations.sigmoid(x * alpha), "alpha"),
    "Gelu": _gelu,
    "LeakyRelu": _each(activations.leaky_relu, "alpha"),
    "Elu": _each(activations.elu, "alpha"),
    "Selu": _each(activations.elu, "alpha", "gamma"),
    "HardSigmoid": _each(activations.hard_sigmoid, "alpha", "beta"),
    "HardSwish": _each(lambda x: x * activations.hard_sigmoid(x)),
    "Softplus": _each(activations.softplus),
    "Mish": _each(lambda x: x * sc.tanh(activations.softplus(x))),
    "BatchNormalization": reductions.batch_norm,
}
_POINTWISE: dict[str, Write] = _OF_FLOATS | {
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul),
    "Div": _arithmetic(operator.truediv, activations.truncated_quotient),
    "Mod": _each(_modulo, "fmod"),
    "Pow": _power,
    "Neg": _each(operator.neg),
    "Abs": _each(abs),
    "Sign": _each(activations.sign),
    "Sum": _chain(operator.add),
    "Min": _chain(sc.minimum),
    "Max": _chain(sc.maximum),
    "Relu": _each(library.relu),
    "PRelu": _each(activations.leaky_relu),
    "Clip": _clip,
    "Equal": _each(operator.eq, result=_BOOL),
    "Less": _each(operator.lt, result=_BOOL),
    "LessOrEqual": _each(operator.le, result=_BOOL),
    "Greater": _each(operator.gt, result=_BOOL),
    "GreaterOrEqual": _each(operator.ge, result=_BOOL),
    "Not": _each(operator.invert),
    "And": _each(operator.and_),
    "Or": _each(operator.or_),
    "Xor": _each(operator.xor),
    "Where": _where,
    "Cast": lambda build, node, value: cast(build, node.name, value, node.get("to")),
    "CastLike": lambda build, node, value, like: cast(build, node.name, value, like.dtype),
    "Identity": lambda build, node, value: value,
    "QuantizeLinear": _quantize,
}
_REDUCING_FLOATS: dict[str, Write] = {
    "AveragePool": windows.average_pool,
    "GlobalAveragePool": reductions.global_pool,
    "LRN": lambda build, node, image: norms.response_norm(build, node.name, image, **node.attributes),
    "Softmax": reductions.softmax,
    "LogSoftmax": reductions.softmax,
    "LayerNormalization": reductions.layer_norm,
    "InstanceNormalization": reductions.instance_norm,
    "GroupNormalization": reductions.group_norm,
    "GridSample": resampling.grid_sample,
}
# ONNX defines these only on floats, or their results are seldom whole.
_ON_FLOATS = _OF_FLOATS.keys() | _REDUCING_FLOATS.keys()
OPERATORS: dict[str, Write] = (
    _POINTWISE
    | _REDUCING_FLOATS
    | {
        "Conv": windows.conv,
        "ConvTranspose": windows.conv_transpose,
        "MaxPool": windows.max_pool,
        "GlobalMaxPool": reductions.global_pool,
        **dict.fromkeys((*reductions.REDUCERS, "ReduceProd", "ReduceLogSumExp"), reductions.reduce),
        "ArgMax": reductions.place,
        "ArgMin": reductions.place,
        "Gemm": reductions.gemm,
        "MatMul": reductions.product_of,
        "Resize": resampling.resize,
        "Upsample": resampling.resize,
        "DequantizeLinear": _dequantize,
        "Dropout": _dropout,
        "Constant": views.constant,
        "ConstantOfShape": views.filled,
        "Range": views.counted,
        "Shape": lengths.shape,
        "Size": lengths.size,
        "Flatten": views.flatten,
        "Reshape": views.reshape,
        "Squeeze": views.squeeze,
        "Unsqueeze": views.unsqueeze,
        "Transpose": views.transpose,
        "Slice": views.sliced,
        "Split": views.split,
        "Concat": views.concat,
        "Pad": views.pad,
        "Gather": views.gather,
        "GatherElements": views.gather_elements,
        "Expand": lambda build, node, value, shape: expand(build, node.name, value, lengths.lengths(shape, "shape")),
        "Tile": lambda build, node, value, counts: tile(build, node.name, value, lengths.lengths(counts, "repeats")),
        "DepthToSpace": views.blocks,
        "SpaceToDepth": views.blocks,
    }
)
ONNX = Dialect(_write, _POINTWISE, ("Shape", "Size"))

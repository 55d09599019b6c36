"""ATen's operators on single elements, with its promotion of types."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import schedconv as sc

from .... import library
from ....ir.expr import DType
from ....ir.index import Index
from ....ir.ops import is_float
from ....lang.algorithm.types import widened
from ....lang.algorithm.values import wrap_extent
from ....library import activations
from ...graph import views
from ...graph.builder import Builder
from ...graph.pointwise import arithmetic, cast, combine
from ...graph.shapes import Shape
from ...graph.values import Open, Value

Write = Callable[..., Any]  # a node's results, from its `Op` and its arguments


@dataclass(frozen=True)
class Op:
    """A node that is being written."""

    build: Builder
    name: str
    dtype: DType  # of its first result
    shape: Shape
    wanted: tuple[bool, ...]  # for each result, whether it is read
    strides: Callable[[], Shape]  # of its first argument in eager PyTorch, and then its offset

    @property
    def short(self) -> bool:
        return self.build.is_short(self.dtype)

    def tensor(self, value: Any, dtype: DType | None = None) -> Value:
        """An operand of arithmetic in this type, or else the result's. A float keeps its bits."""
        dtype = self.dtype if dtype is None else dtype
        own = widened(dtype) if is_float(dtype) else dtype
        if isinstance(value, Index | sc.Expr):
            return Open(self.name, (), sc.cast(wrap_extent(value) if isinstance(value, Index) else value, own), (), own)
        if isinstance(value, bool | int | float):
            with np.errstate(all="ignore"):
                return np.array(value).astype(own)
        return value if is_float(value.dtype) and own == np.float32 else cast(self.build, self.name, value, own)

    def combine(self, function: Callable[..., sc.Expr], *operands: Any) -> Value:
        return combine(self.build, self.name, function, self.dtype, *map(self.tensor, operands))

    def result(self, value: Value) -> Value:
        return cast(self.build, self.name, value, self.dtype)


def _each(function: Callable[..., sc.Expr]) -> Write:
    return lambda op, *operands: op.combine(function, *operands)


def _rounding(function: Callable[[sc.Expr], sc.Expr]) -> Write:
    return lambda op, value: op.combine(function, value) if is_float(op.dtype) else value


def _arithmetic(function: Callable[..., sc.Expr]) -> Write:
    def write(op: Op, left: Any, right: Any, alpha: Any = 1) -> Value:
        if alpha != 1:
            return op.combine(lambda a, b, scale: function(a, b * scale), left, right, alpha)
        return arithmetic(op.build, op.name, function, op.dtype, op.tensor(left), op.tensor(right))

    return write


def _truncated(value: sc.Expr) -> sc.Expr:
    return sc.select(value < 0, sc.ceil(value), sc.floor(value))


def _floored_quotient(left: sc.Expr, right: sc.Expr) -> sc.Expr:
    """The floor of the exact quotient of floats, which that of the rounded one may pass."""
    rest = activations.truncated_remainder(left, right)
    whole = sc.round((left - rest) / right)
    return sc.select(right == 0, left / right, sc.select((rest != 0) & ((rest < 0) != (right < 0)), whole - 1, whole))


def _divide(op: Op, left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _arithmetic(operator.truediv)(op, left, right)
    if rounding_mode == "floor":
        return op.combine(_floored_quotient if is_float(op.dtype) else operator.floordiv, left, right)
    by = (lambda a, b: _truncated(a / b)) if is_float(op.dtype) else activations.truncated_quotient
    return op.combine(by, left, right)


def _power(op: Op, base: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and exponent in range(1, 5):
        return op.combine(lambda x: x ** int(exponent), base)
    roots: dict[float, Any] = {0.5: sc.sqrt, -0.5: sc.rsqrt, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x)}
    if isinstance(exponent, int | float) and exponent in roots and is_float(op.dtype):
        return op.combine(roots[exponent], base)
    return op.combine(operator.pow if is_float(op.dtype) else activations.whole_power, base, exponent)


def _logarithm(base: int, value: sc.Expr) -> sc.Expr:
    """The logarithm to this base. That of a power of it is whole, since programs take its floor."""
    found = sc.log(sc.cast(value, "float64")) / math.log(base)
    if value.dtype.itemsize < 8:
        return sc.cast(found, "float32")
    return sc.select(base ** sc.round(found) == value, sc.round(found), found)


def _promoted(operands: Sequence[Any]) -> DType:
    """PyTorch's type for operands: of the highest kind, and among those of the tensors with axes, or else with none."""

    def standing(each: Any) -> tuple[int, int, DType]:
        if isinstance(each, int | Index):
            return (0, 0, np.dtype(bool)) if isinstance(each, bool) else (1, 0, np.dtype("int64"))
        if isinstance(each, float | sc.Expr):
            return 2, 0, np.dtype("float32")
        return 2 if is_float(each.dtype) else each.dtype.kind != "b", 1 + bool(each.shape), each.dtype

    found = list(map(standing, operands))
    types = {each[2] for each in found if each[:2] == max(other[:2] for other in found)}
    return types.pop() if len(types) == 1 else np.result_type(*(widened(t) if is_float(t) else t for t in types))


def _test(function: Callable[..., sc.Expr]) -> Write:
    """A comparison, in the operands' promoted type."""

    def write(op: Op, *operands: Any) -> Value:
        common = _promoted(operands)

        def operand(each: Any) -> Value:
            if isinstance(each, int | float | Index | sc.Expr):
                each = op.tensor(each, np.dtype("int64" if isinstance(each, int | Index) else "float64"))
            return cast(op.build, op.name, each, common)

        return combine(op.build, op.name, function, op.dtype, *map(operand, operands))

    return write


def _clamp(op: Op, value: Value, min: Any = None, max: Any = None) -> Value:
    for step, bound in ((sc.maximum, min), (sc.minimum, max)):
        value = value if bound is None else op.combine(step, value, bound)
    return value


def _copy(op: Op, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return views.expand(op.build, op.name, op.result(source), op.shape)


POINTWISE: dict[str, Write] = {
    "add": _arithmetic(operator.add),
    "sub": _arithmetic(operator.sub),
    "mul": _arithmetic(operator.mul),
    "div": _divide,
    "pow": _power,
    "remainder": _each(operator.mod),
    "fmod": _each(activations.truncated_remainder),
    "neg": _each(operator.neg),
    "abs": _each(abs),
    "sign": _each(lambda x: sc.select(sc.isnan(x), 0, activations.sign(x))),
    "reciprocal": _each(lambda x: 1 / x),
    "log2": _each(lambda x: _logarithm(2, x)),
    "log10": _each(lambda x: _logarithm(10, x)),
    "atan": _each(lambda x: sc.atan2(x, 1)),
    **{name: _each(getattr(sc, name)) for name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos")},
    **{name: _each(getattr(sc, name)) for name in ("tanh", "erf", "atan2", "minimum", "maximum")},
    **{name: _rounding(getattr(sc, name)) for name in ("floor", "ceil", "round")},
    "trunc": _rounding(_truncated),
    "sigmoid": lambda op, x: op.combine(lambda x: activations.sigmoid(x, op.short), x),
    "silu": lambda op, x: op.combine(lambda x: x * activations.sigmoid(x, op.short), x),
    "hardsigmoid": _each(activations.hard_sigmoid),
    "hardswish": _each(lambda x: x * activations.hard_sigmoid(x)),
    "relu": _each(library.relu),
    "gelu": lambda op, x, approximate="none": op.combine(
        lambda x: activations.gelu(x, approximate == "tanh", op.short), x
    ),
    "elu": lambda op, x, alpha=1, scale=1, steepness=1: op.combine(activations.elu, x, alpha, scale, steepness),
    "leaky_relu": lambda op, x, slope=0.01: op.combine(activations.leaky_relu, x, slope),
    "hardtanh": lambda op, x, low=-1, high=1: _clamp(op, x, low, high),
    "clamp": _clamp,
    **{name: _test(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": _test(sc.isnan),
    "isinf": _test(lambda x: abs(x) == math.inf),
    **{
        f"{kind}_{name}": _each(getattr(operator, f"__{name}__"))
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    **dict.fromkeys(("logical_not", "bitwise_not"), _each(operator.invert)),
    "where": lambda op, test, *sides: combine(op.build, op.name, sc.select, op.dtype, test, *map(op.tensor, sides)),
    **dict.fromkeys(("_to_copy", "convert_element_type"), lambda op, value, *dtype, **options: op.result(value)),
    **dict.fromkeys(("clone", "alias", "detach", "lift_fresh_copy"), lambda op, value, memory_format=None: value),
    "copy": _copy,
}

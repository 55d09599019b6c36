"""Tensors of lengths, such as a `Shape` node gives. Where some are open, the arithmetic on them is that of indices."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import AlgorithmError
from ...ir.index import Index, index, product
from ..graph.builder import Builder
from ..graph.model import Array, Node
from ..graph.shapes import Shape
from ..graph.sizes import Sizes
from ..graph.values import INT64, Value, shape_of

# The inputs that an operator reads as lengths.
_ARGUMENTS = {
    "Reshape": (1,), "Slice": (1, 2), "Split": (1,), "Expand": (1,), "Tile": (1,), "ConstantOfShape": (0,),
    "Resize": (3,), "Range": (1,),
}  # fmt: skip
_MOVING = (
    "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat", "Gather", "Shape", "Size",
)  # fmt: skip


def _divided(sizes: Sizes, top: Index, bottom: Index) -> Index:
    top, bottom = (top, bottom) if bottom.fixed else map(index, sizes.fixed((top, bottom)))
    return -(-top // bottom) if sizes.less(top * bottom.const, 0) else top // bottom


_RULES: dict[str, Callable[..., Any]] = {
    "Add": lambda sizes, a, b: a + b,
    "Sub": lambda sizes, a, b: a - b,
    "Mul": lambda sizes, a, b: a * b,
    "Neg": lambda sizes, a: -a,
    "Div": _divided,
    "Min": lambda sizes, a, b: a if sizes.less(a, b) else b,
    "Max": lambda sizes, a, b: b if sizes.less(a, b) else a,
    "Where": lambda sizes, test, a, b: a if test.const else b,
}
_TESTS: dict[str, Callable[[Sizes, Index, Index], bool]] = {
    "Equal": Sizes.equal,
    "Less": Sizes.less,
    "Greater": lambda sizes, a, b: sizes.less(b, a),
}


def is_open(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def settled(value: Any) -> Any:
    """Lengths of which none is open become an ordinary constant."""
    if not is_open(value) or not all(each.fixed for each in _flat(value)):
        return value
    return np.array([each.const for each in _flat(value)], INT64).reshape(value.shape)


def _flat(array: Array) -> list[Index]:
    return [each if isinstance(each, Index) else index(int(each)) for each in array.flat]


def folded(build: Builder, node: Node, *inputs: Value | None) -> Array | None:
    """The result of arithmetic on open lengths, if the node is that."""
    arrays = [each for each in inputs if isinstance(each, np.ndarray) and each.dtype.kind in "Obi"]
    if len(arrays) < len(inputs) or not any(map(is_open, arrays)):
        return None
    if node.operator == "Cast" and node.get("to") == INT64:
        return arrays[0]
    rule = _RULES.get(node.operator) or _TESTS.get(node.operator)
    if node.operator == "Mod" and not node.get("fmod") and not is_open(arrays[1]) and arrays[1].all():
        rule = lambda sizes, a, b: operator.mod(a, b)  # noqa: E731
    if rule is None or (node.operator in ("Min", "Max") and len(arrays) != 2):
        return None
    shape = build.sizes.fixed(build.sizes.broadcast(*map(shape_of, arrays)))
    found = [rule(build.sizes, *each) for each in zip(*(_flat(np.broadcast_to(array, shape)) for array in arrays))]
    return np.array(found, bool if node.operator in _TESTS else object).reshape(shape)


def fix_unread(build: Builder, node: Node, inputs: list[Any]) -> None:
    """Asks for numbers in place of the open lengths that the operator cannot take."""
    constant = node.operator in _MOVING and all(each is None or isinstance(each, np.ndarray) for each in inputs)
    moved = range(len(inputs) if node.operator == "Concat" else constant) if constant else ()
    for n, each in enumerate(inputs):
        if is_open(each) and n not in (*_ARGUMENTS.get(node.operator, ()), *moved):
            build.sizes.fixed(_flat(each))


def lengths(value: Any, what: str) -> Shape:
    if not isinstance(value, np.ndarray):
        raise AlgorithmError(f"its {what} must be a constant of the model, or follow from shapes")
    if value.ndim > 1 or value.dtype.kind not in "iO":
        raise AlgorithmError(f"its {what} must be a list of integers, not {value.dtype} of shape {value.shape}")
    return tuple(_flat(value))


def integers(node: Node, value: Any, attribute: str) -> list[int] | None:
    """A list that is an input, or in early opsets an attribute."""
    return node.get(attribute) if value is None else [each.const for each in lengths(value, attribute)]


def shape(build: Builder, node: Node, value: Value) -> Array:
    return np.array([*shape_of(value)[node.get("start") : node.get("end")], None], object)[:-1]


def size(build: Builder, node: Node, value: Value) -> Array:
    return np.array(product(shape_of(value)), object)

"""Reads nodes of an FX graph as a model. Their lengths are SymPy's expressions of Dynamo's open sizes."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

import schedconv as sc

from ....errors import AlgorithmError
from ....ir.expr import DType
from ....ir.index import Index, Size, index, product
from ....lang.algorithm.types import find_type
from ....lang.algorithm.values import wrap_extent
from ....lang.arrays import type_name
from ...graph.model import Node
from ...graph.sizes import Sizes

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_DYNAMOS_WORDS = re.compile(r"^[lg]_(self_|fn_)?|(?<=_)(modules|parameters|buffers)_|_$")


@dataclass(frozen=True)
class Operand:
    """Stands, among a node's arguments, for its input of this number."""

    number: int


def example(node: Any) -> Any:
    """The fake tensor, the symbolic number, or the tuple of them that tracing left."""
    return node.meta.get("val")


def leaves(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def dtype_of(dtype: Any) -> DType:
    found = find_type(type_name(dtype))
    if found.kind == "c":
        raise AlgorithmError("its values are complex")
    return found


def symbols_of(value: Any) -> Iterator[Any]:
    """The open sizes in a tensor's shape or in a number."""
    for each in leaves(value):
        for length in each.shape if isinstance(each, torch.Tensor) else (each,):
            yield from length.node.expr.free_symbols if isinstance(length, SYMBOLIC) else ()


def formula(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def _module_of(node: Any) -> str:
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack") or {}
    path = re.sub(r"^(getattr\()*[LG]\[.*?\]|\._modules", "", next(reversed(stack.values()), ("",))[0])
    return ".".join(re.findall(r"\w+", path))


def name_of(node: Any, backward: bool) -> str:
    """That of its module in the model, such as "layer1.0.conv1", or else of its operator."""
    own = _module_of(node) or str(node.target.overloadpacket.__name__)
    return f"d_{own}" if backward and "fwd_nn_module_stack" in node.meta else own


def input_names(traced: Any, graph: Any) -> dict[str, str]:
    """The program's own names for the inputs of a graph, which AOTAutograd has only numbered. Dynamo's has them."""
    theirs, ours = (each.find_nodes(op="placeholder") for each in (traced, graph))
    pairs = zip(ours, theirs) if len(ours) == len(theirs) else ()
    return {node.name: _DYNAMOS_WORDS.sub("", source.name) for node, source in pairs}


def name_inputs(graph: Any, names: Mapping[str, str]) -> None:
    """What was saved for the way back is named for the module and the operator that made it."""
    for node in graph.find_nodes(op="placeholder"):
        if node.name in names:
            node._rename(names[node.name])
        elif module := _module_of(node):
            node._rename(f"{module}_{node.name.strip('_0123456789').replace('getitem', 'saved')}")


def read_node(node: Any, backward: bool) -> Node:
    """A tuple's parts are named for the `getitem` nodes that take them."""
    inputs: list[str] = []

    def argument(value: Any) -> Any:
        if not isinstance(value, torch.fx.Node):
            return value
        if not isinstance(example(value), torch.Tensor):
            return formula(example(value))
        inputs.append(value.name)
        return Operand(len(inputs) - 1)

    args, kwargs = map_aggregate((node.args, node.kwargs), argument)
    results, several = leaves(example(node)), isinstance(example(node), list | tuple)
    takers = {user.args[1]: user.name for user in node.users if user.target is operator.getitem}
    first = example(node.args[0]) if node.args and isinstance(node.args[0], torch.fx.Node) else None
    attributes = {
        "args": args,
        "kwargs": kwargs,
        "dtypes": [None if each is None else dtype_of(each.dtype) for each in results],
        "shapes": [None if each is None else [*map(formula, each.shape)] for each in results],
        "strides": [*map(formula, (*first.stride(), first.storage_offset()))]
        if isinstance(first, torch.Tensor)
        else [],
        "origin": node,
    }
    outputs = tuple(takers.get(n, "") for n in range(len(results))) if several else (node.name,)
    return Node(name_of(node, backward), node.target.overloadpacket.__name__, tuple(inputs), outputs, attributes, 0)


def as_index(expr: Any) -> Index | None:
    if isinstance(expr, int) or expr.is_Integer:
        return index(int(expr))
    if expr.is_Symbol:
        return index(Size(expr.name))
    parts = [part for part in map(as_index, expr.args) if part is not None]
    if not parts or len(parts) < len(expr.args):
        return None
    match type(expr).__name__:
        case "Add":
            return functools.reduce(operator.add, parts)
        case "Mul":
            return product(parts)
        case "Pow" | "PowByNatural" if parts[1].fixed and parts[1].const > 0:
            return product([parts[0]] * parts[1].const)
        case "FloorDiv" | "CleanDiv":
            return parts[0] // parts[1]
        case "Mod" | "PythonMod":
            return parts[0] % parts[1]
    return None


def number(sizes: Sizes, expr: Any) -> Any:
    """An integer's formula as an index, and a float's as an expression. Any other has its sizes fixed."""
    if not hasattr(expr, "free_symbols"):
        return expr
    if (found := as_index(expr)) is not None:
        return known.const if (known := sizes.known(found)).fixed else known
    opened = [sizes.known(index(Size(symbol.name))) for symbol in expr.free_symbols]
    if not expr.is_integer and not all(each.fixed for each in opened) and (rule := _REAL.get(type(expr).__name__)):
        parts = (number(sizes, part) for part in expr.args)
        return rule(*(sc.cast(wrap_extent(part) if isinstance(part, Index) else part, "float64") for part in parts))
    value = expr.subs(dict(zip(expr.free_symbols, sizes.fixed(opened))))
    return int(value) if value.is_integer else bool(value) if value.is_Boolean else float(value)


_REAL: dict[str, Any] = {
    "ToFloat": operator.pos,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "Add": lambda *parts: functools.reduce(operator.add, parts),
    "Mul": lambda *parts: functools.reduce(operator.mul, parts),
}


def declared_shape(lengths: Sequence[Any], name: str) -> tuple[Index, ...]:
    """An input's. A length that is no index gets a size of its own."""
    return tuple(as_index(formula(length)) or index(Size(f"{name}_{d}")) for d, length in enumerate(lengths))


def is_number(tensor: Any) -> bool:
    """Whether a GPU's operator takes it from the host, as it does the floats that Dynamo leaves open."""
    return bool(tensor.ndim == 0 and tensor.device.type == "cpu")

"""A model as plain data. Its operators and attributes keep the names of its source."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from ...errors import AlgorithmError, Error
from ...ir.expr import DType
from ...ir.index import Index
from .shapes import Order

Array = NDArray[Any]
Dimension = int | Index | str | None  # a length, the name of an open one, or nothing known


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    operator: str
    inputs: tuple[str, ...]  # an optional one that is left out has the empty name
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]  # with their defaults
    version: int  # of the operator's definition, such as an opset

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}"

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise NodeError(self, error) from None


class NodeError(AlgorithmError):
    def __init__(self, node: Node, cause: object) -> None:
        super().__init__(f"node {node}: {cause}")
        self.node, self.cause = node, str(cause)

    def __reduce__(self) -> tuple[Any, ...]:
        return AlgorithmError, self.args


@dataclass(frozen=True)
class Declared:
    """An input of the model."""

    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None
    order: Order | None = None  # of its axes in memory, if not their own
    boxed: bool = False  # whether a scalar comes as an array of one element, and so is read from memory
    held: DType | None = None  # the type of its array, if that is a narrower one


@dataclass(frozen=True)
class Model:
    inputs: tuple[Declared, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]  # producers first
    constants: Mapping[str, Array]
    metadata: Mapping[str, str]

    def pruned(self) -> "Model":
        """The model with only the nodes and constants that its outputs need."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs))
                nodes.append(node)
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return replace(self, nodes=tuple(reversed(nodes)), constants=constants)

"""A model as plain data. Its operators and attributes keep the names of its source."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...errors import AlgorithmError, Error
from ...ir.expr import DType

Array = NDArray[Any]
Dimension = int | str | None  # a length, the name of an open one, or nothing known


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
            raise AlgorithmError(f"node {self}: {error}") from None


@dataclass(frozen=True)
class Declared:
    """An input of the model."""

    name: str
    dtype: DType
    shape: tuple[Dimension, ...] | None


@dataclass(frozen=True)
class Model:
    inputs: tuple[Declared, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]  # producers first
    constants: Mapping[str, Array]
    metadata: Mapping[str, str]

    def uses(self) -> Counter[str]:
        """How often each value is read, by nodes and as an output."""
        return Counter((*(name for node in self.nodes for name in node.inputs), *self.outputs))

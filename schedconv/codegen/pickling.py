"""Pickles an algorithm and what is made from it, which may be too deep for pickle and holds parts known by identity."""

import io
import pickle
import sys
from typing import Any

import numpy as np

from ..ir.expr import Expr, nodes
from ..ir.program import GLOBAL_NAMES
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.tensors import Defined

_DATA_MODULES = (
    "schedconv.ir.",
    "schedconv.lang.schedule.",
    "schedconv.codegen.statements",
    "schedconv.codegen.variants",
)


def children_first(pipeline: Pipeline) -> list[Expr]:
    """The algorithm's nodes, each after those that it holds. Pickled ahead of it, they spare pickle the recursion."""
    return [
        node
        for func, definition in pipeline.definitions.items()
        for root in (*definition.exprs, *([func.body, func.narrow] if isinstance(func, Defined) else []))
        if root
        for node in nodes(root)
    ]


def pack(made: object, pipeline: Pipeline) -> bytes | None:
    """A schedule or programs of the algorithm, for a process that has that too. None if they are too deep."""
    numbers = {id(each): n for n, each in enumerate(_known_by_identity(pipeline))}

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | str | None:
            return value.name if isinstance(value, np.dtype) else numbers.get(id(value))

    try:
        Writer(file := io.BytesIO()).dump(made)
    except (pickle.PicklingError, RecursionError):
        return None
    return file.getvalue()


def unpack(packed: bytes | None, pipeline: Pipeline) -> Any:
    """What `pack` was given, or None if it cannot be read. The bytes may be a file's, so they can name only data."""
    known = _known_by_identity(pipeline)

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: int | str) -> Any:
            return np.dtype(key) if isinstance(key, str) else known[key]

        def find_class(self, module: str, name: str) -> Any:
            found = vars(sys.modules[module]).get(name) if module.startswith(_DATA_MODULES) else None
            if not (isinstance(found, type) and found.__module__ == module):
                raise pickle.UnpicklingError(f"{module}.{name} is no part of a program")
            return found

    try:
        return Reader(io.BytesIO(packed)).load() if packed else None
    except (pickle.UnpicklingError, RecursionError):
        return None


def _known_by_identity(pipeline: Pipeline) -> list[object]:
    """What must not be copied, and so is sent as its place in this list."""
    return [*GLOBAL_NAMES, pipeline, *pipeline.inputs, *pipeline.definitions]

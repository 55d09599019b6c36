"""Sends kernels to other processes, where each is lowered and built once."""

import importlib
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...codegen.pickling import children_first
from ...lang.algorithm.fingerprint import digest
from ..code import Code

# The runtime lets two threads build the same variant at once, which is right but wasteful.
COMPILING = threading.RLock()


class Parcel:
    """A graph's function. It is unpickled only where it is called: a scheduler may have no GPU, and no time."""

    def __init__(self, function: Callable[..., Any] | bytes) -> None:
        self._function = function
        self._shapes: set[tuple[Any, ...]] = set()  # those that it has been called with here

    def __reduce__(self) -> tuple[Any, ...]:
        held = self._function
        return Parcel, (held if isinstance(held, bytes) else importlib.import_module("cloudpickle").dumps(held),)

    def call(self, lengths: Mapping[str, int], pieces: Sequence[Any]) -> Any:
        shapes = tuple(np.shape(piece) for piece in pieces)
        if shapes not in self._shapes:
            with COMPILING:
                if shapes not in self._shapes:
                    results = self._opened()(lengths, *pieces)
                    self._shapes.add(shapes)
                    return results
        return self._opened()(lengths, *pieces)

    def _opened(self) -> Any:
        if isinstance(self._function, bytes):
            self._function = pickle.loads(self._function)
        return self._function


class Recipe:
    """What a kernel is made from. Two are equal if their structure is, wherever each was written."""

    def __init__(self, code: Code) -> None:
        """The schedule of a split one is None if it is automatic, so that no search is made only to send it."""
        self._nodes = children_first(code.pipeline)  # set first, so that pickle and `digest` meet them first
        self.pipeline, self.arch, self.sizes = code.pipeline, code.arch, dict(code.sizes)
        self.schedule = code.schedule if code.split else code.shown.schedule
        self.automatic = code.schedule is None
        self.digest = digest(self._nodes, self.pipeline, self.schedule, self.arch, self.automatic and self.sizes)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.digest == other.digest

"""Sends a graph's function to the workers, where one thread at a time makes its first call with each shape."""

import importlib
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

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

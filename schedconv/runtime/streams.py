"""Orders work between CUDA streams, and never makes the host wait."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cupy

from ..errors import ArgumentError


@dataclass(frozen=True)
class _Handle:
    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


@functools.lru_cache(256)
def stream_at(pointer: int, device: int) -> Any:
    """Another library's stream, as CuPy's."""
    return cupy.cuda.Stream.from_external(_Handle(pointer)) if pointer else cupy.cuda.Stream.null


def given_stream(stream: Any) -> Any:
    if isinstance(stream, cupy.cuda.Stream):
        return stream
    if hasattr(stream, "cuda_stream"):
        return stream_at(stream.cuda_stream, stream.device_index)
    if hasattr(stream, "__cuda_stream__"):
        return stream_at(stream.__cuda_stream__()[1], cupy.cuda.runtime.getDevice())
    raise ArgumentError(f"stream= takes a stream of CuPy or PyTorch, or one with __cuda_stream__, not {stream!r}")


@contextlib.contextmanager
def made_current(stream: Any, in_torch: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(stream)
        if in_torch:
            cuda = sys.modules["torch"].cuda
            stack.enter_context(cuda.stream(cuda.ExternalStream(stream.ptr) if stream.ptr else cuda.default_stream()))
        yield


def mark(stream: Any) -> Any:
    """An event that is done once the stream's work so far is."""
    event = cupy.cuda.Event(disable_timing=True)
    event.record(stream)
    return event


class InUse:
    """Keeps arrays alive while a stream that their allocator does not know of uses them."""

    def __init__(self) -> None:
        self.held: list[tuple[Any, list[Any]]] = []
        self._lock = threading.Lock()

    def hold(self, stream: Any, arrays: list[Any]) -> None:
        with self._lock:
            self.held.append((mark(stream), arrays))

    def release_done(self) -> None:
        with self._lock:
            done = next((n for n, (event, _) in enumerate(self.held) if not event.done), len(self.held))
            del self.held[:done]

"""Copies arrays between the host and a GPU.

The driver stages pageable memory on one thread, at a fraction of the bus's speed. So a large array goes in pieces
through a ring of pinned buffers: threads fill or empty some while the bus moves others.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ..building import started
from ..cpu.pool import get_threads
from .arrays import DeviceArray
from .streams import mark

_PIECE, _BUFFERS, _MOST_THREADS = 4 << 20, 16, 8
_FEWEST_BYTES = 2 * _PIECE
_TURN = threading.Lock()  # with the ring. A thread that finds it taken leaves its copy to the driver
_runtime = cupy.cuda.runtime


class _Buffer:
    def __init__(self) -> None:
        self._memory = cupy.cuda.PinnedMemory(_PIECE, _runtime.hostAllocPortable)
        self.bytes = np.frombuffer(cupy.cuda.PinnedMemoryPointer(self._memory, 0), np.uint8, _PIECE)
        self.wait: Callable[[], object] = lambda: None  # for the last copy into it or out of it, of any call


@functools.cache
def _ring() -> list[_Buffer]:
    return [_Buffer() for _ in range(_BUFFERS)]


@functools.lru_cache(1)
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "schedconv-copy")


def _on_host(to: NDArray[Any], source: NDArray[Any]) -> Callable[[], object]:
    """Starts a copy, and returns what waits for it."""
    return started(_threads(min(get_threads(), _MOST_THREADS)), functools.partial(np.copyto, to, source))


def _on_bus(to: int, source: int, size: int, kind: int, stream: Any) -> Callable[[], object]:
    _runtime.memcpyAsync(to, source, size, kind, stream.ptr)
    wait: Callable[[], object] = mark(stream).synchronize
    return wait


def _pieces(array: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any], _Buffer]]:
    flat = array.reshape(-1).view(np.uint8)
    for n, start in enumerate(range(0, flat.size, _PIECE)):
        yield start, flat[start : start + _PIECE], _ring()[n % _BUFFERS]


def _through_ring(array: NDArray[Any], pointer: int, stream: Any, upward: bool) -> bool:
    """Copies the array through the ring, or returns False if that does not serve.

    Each piece takes two hops, the second half a ring behind the first.
    """

    def hop(first: bool, start: int, piece: NDArray[Any], buffer: _Buffer) -> None:
        buffer.wait()
        held = buffer.bytes[: piece.size]
        if upward == first:
            buffer.wait = _on_host(held, piece) if upward else _on_host(piece, held)
        elif upward:
            buffer.wait = _on_bus(pointer + start, held.ctypes.data, piece.size, _runtime.memcpyHostToDevice, stream)
        else:
            buffer.wait = _on_bus(held.ctypes.data, pointer + start, piece.size, _runtime.memcpyDeviceToHost, stream)

    # A graph would read the ring at each replay.
    if array.nbytes < _FEWEST_BYTES or stream.is_capturing() or not _TURN.acquire(blocking=False):
        return False
    try:
        halfway: deque[tuple[int, NDArray[Any], _Buffer]] = deque()
        for each in _pieces(array):
            hop(True, *each)
            halfway.append(each)
            if len(halfway) > _BUFFERS // 2:
                hop(False, *halfway.popleft())
        while halfway:
            hop(False, *halfway.popleft())
        for buffer in () if upward else _ring():
            buffer.wait()
        return True
    finally:
        _TURN.release()


def copy_to(pointer: int, value: Any, size: int, stream: Any) -> None:
    """Queues a copy from a device address, or from a host array, which may be changed or dropped at once."""
    if isinstance(value, int):
        _runtime.memcpyAsync(pointer, value, size, _runtime.memcpyDeviceToDevice, stream.ptr)
    elif size and not _through_ring(value, pointer, stream, upward=True):
        # The driver takes pageable memory at once, but reads pinned memory only when the stream gets to the copy.
        if _runtime.pointerGetAttributes(address := value.ctypes.data).type != _runtime.memoryTypeUnregistered:
            address = (value := value.copy()).ctypes.data
        _runtime.memcpyAsync(pointer, address, size, _runtime.memcpyHostToDevice, stream.ptr)


def copy_from(source: DeviceArray, to: NDArray[Any]) -> NDArray[Any]:
    """Fills a contiguous host array, and waits."""
    stream = source.current_stream(source.device)
    if to.size and not _through_ring(to, source.pointer, stream, upward=False):
        _runtime.memcpyAsync(to.ctypes.data, source.pointer, to.nbytes, _runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
    return to

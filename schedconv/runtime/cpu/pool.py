"""The process's one pool of threads, and how many of them a call may use. `pool.c` has the threads' own part."""

import concurrent.futures.process  # noqa: F401 (joblib needs it, and it cannot load once the main thread has ended)
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from ctypes import c_char, c_int, c_int64, c_void_p
from numbers import Integral
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from .compiler import compiler, load

MOST_THREADS = 1024


class Step(ctypes.Structure):
    """One kernel of a call, and the most threads that its work is worth."""

    _fields_ = (
        *(("kernel", c_void_p), ("tasks", c_int64), ("threads", c_int64)),
        *(("count", c_int64), ("places", ctypes.POINTER(c_int64)), ("sizes", ctypes.POINTER(c_int64))),
    )


class _Worker(ctypes.Structure):
    _fields_ = (
        *(("state", c_int), ("number", c_int)),
        *(("lock", c_void_p), ("pool", c_void_p), ("job", c_void_p), ("own_line", c_char * 96)),
    )


class _Shared(ctypes.Structure):
    _fields_ = (
        *(("acquire", c_void_p), ("release", c_void_p), ("never", c_void_p)),
        *(("busy", c_int), ("calls", c_int), ("workers", c_void_p * MOST_THREADS)),
    )


def _of_python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _lasting(kind: Any) -> Any:
    """A structure that is never freed, since a thread may read it while Python shuts down."""
    return kind.from_address(
        _of_python("PyMem_RawCalloc", c_void_p, ctypes.c_size_t, ctypes.c_size_t)(1, ctypes.sizeof(kind))
    )


def _held_lock() -> int:
    lock: int = _of_python("PyThread_allocate_lock", c_void_p)()
    _of_python("PyThread_acquire_lock", c_int, c_void_p, c_int)(lock, 1)
    return lock


@functools.cache
def _library() -> ctypes.CDLL:
    library = load(compiler().build(Path(__file__).with_name("pool.c").read_text("ascii")))
    library.run.restype = None
    library.run.argtypes = c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64, c_int64
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))  # its threads never end, so it must stay loaded
    return library


def runner() -> Callable[..., None]:
    """The `run` of `pool.c`, which holds no GIL."""
    return _library().run


class _Pool:
    def __init__(self) -> None:
        self.asked: int | None = None
        self.forget()

    def forget(self) -> None:
        """Starts afresh, as a forked child must: it has none of the threads, and may be given other cores."""
        self._lock, self._shared, self._size = threading.Lock(), None, 1
        self.address: int | None = None
        self._usual: int | None = None

    @property
    def threads(self) -> int:
        if self.asked is None and self._usual is None:
            self._usual = usual_threads()
        return self.asked or self._usual or 1

    def grown(self, wanted: int) -> int:
        """Starts threads until there are that many, with the caller's, or no more can be had. Returns how many."""
        if self._size >= wanted:
            return wanted
        with self._lock:
            if self._shared is None:
                self._shared = shared = _lasting(_Shared)
                locks = ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.pythonapi.PyThread_release_lock
                shared.acquire, shared.release = (ctypes.cast(function, c_void_p) for function in locks)
                shared.never, self.address = _held_lock(), ctypes.addressof(shared)
            start = _of_python("PyThread_start_new_thread", ctypes.c_long, c_void_p, c_void_p)
            while self._size < wanted:
                worker = _lasting(_Worker)
                worker.number, worker.lock, worker.pool = self._size, _held_lock(), self.address
                if start(ctypes.cast(_library().serve, c_void_p), ctypes.addressof(worker)) == -1:
                    break
                self._shared.workers[self._size - 1] = ctypes.addressof(worker)
                self._size += 1
            return min(self._size, wanted)


POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget)


def usable_cores() -> int:
    """The cores that the affinity mask and a container's quota leave to this process."""
    import joblib  # here, to keep `import schedconv` quick

    return min(int(joblib.cpu_count()), MOST_THREADS)


def usual_threads() -> int:
    # Of a list, OpenMP gives the first to the outermost level.
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked), usable_cores()) if asked.isdecimal() and int(asked) else usable_cores()


def set_threads(count: int | None) -> None:
    """Sets the most threads that a call on the CPU uses, for the whole process. None goes back to the default."""
    valid = isinstance(count, Integral) and not isinstance(count, bool) and 1 <= count <= MOST_THREADS
    if count is not None and not valid:
        raise ArgumentError(f"set_threads takes a whole number from 1 to {MOST_THREADS}, or None, not {count!r}")
    POOL.asked = None if count is None else int(count)


def get_threads() -> int:
    """The most threads that a call on the CPU uses."""
    return POOL.threads

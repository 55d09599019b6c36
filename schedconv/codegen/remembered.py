"""Keeps on disk what took seconds to work out for a large algorithm: its automatic schedule, and its programs."""

import contextlib
import functools
import gc
import hashlib
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from ..cache import cached
from ..lang.algorithm.fingerprint import fingerprint
from ..lang.algorithm.pipeline import Pipeline
from .pickling import pack, unpack

T = TypeVar("T")
_FEWEST_FUNCS = 12
_IDENTITIES: WeakKeyDictionary[Pipeline, object] = WeakKeyDictionary()


def is_large(pipeline: Pipeline) -> bool:
    return len(pipeline.funcs) >= _FEWEST_FUNCS


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Pauses Python's collector, which would search the growing program for cycles again and again."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


@_uncollected()
def remembered(pipeline: Pipeline, question: object, build: Callable[[], T]) -> T:
    """What `build` gives for this algorithm and `question`, here or in an earlier process."""
    fresh: list[T] = []

    def write() -> bytes:
        fresh.append(build())
        return zlib.compress(pack(fresh[0], pipeline) or b"", 1)

    stored = cached(repr((_compiler(), _identity(pipeline), question)), write)
    if fresh:
        return fresh[0]
    try:
        found: T | None = unpack(zlib.decompress(stored), pipeline)
    except zlib.error:
        found = None
    return build() if found is None else found


def _identity(pipeline: Pipeline) -> object:
    if pipeline not in _IDENTITIES:
        # The fingerprint does not say which reductions the user's Python shared, and those decide what is lifted.
        lifted = [
            (func.name, len(each.reductions), [r.buffer.name for r in each.reads()])
            for func, each in pipeline.definitions.items()
        ]
        _IDENTITIES[pipeline] = fingerprint(pipeline), lifted
    return _IDENTITIES[pipeline]


@functools.cache
def _compiler() -> str:
    """A hash of the package's source, since any change to that makes all that was kept useless."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + sys.version.encode()).hexdigest()

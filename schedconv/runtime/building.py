"""Builds the files of a program, for any target: each text once, on several cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from ..progress import counted
from .cpu.pool import MOST_THREADS, usable_cores

T = TypeVar("T")


def build_all(texts: Iterable[str], build: Callable[[str], bytes], most_cores: int = MOST_THREADS) -> dict[str, bytes]:
    """What `build` makes of each text. Compilers run outside Python's lock, so threads serve."""
    if len(distinct := list(dict.fromkeys(texts))) == 1:
        return {distinct[0]: build(distinct[0])}
    distinct.sort(key=len, reverse=True)  # so that no core is left with a long one at the end
    pool = ThreadPoolExecutor(min(usable_cores(), most_cores))
    try:
        jobs = {text: started(pool, partial(copy_context().run, build, text)) for text in distinct}
        for wait in counted("building", jobs.values()):
            wait()
        return {text: wait() for text, wait in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def started(pool: Executor, work: Callable[[], T]) -> Callable[[], T]:
    """Starts the work, and returns what waits for its result.

    Once the main thread has ended, no executor takes work, though other threads may go on. The caller then does it.
    """
    try:
        return pool.submit(work).result
    except RuntimeError:
        result = work()
        return lambda: result

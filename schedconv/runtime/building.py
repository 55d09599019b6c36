"""Builds the files of a program, for any target: each text once, on several cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from ..progress import counted


def build_all(texts: Iterable[str], build: Callable[[str], bytes], cores: int) -> dict[str, bytes]:
    """What `build` makes of each text. Compilers run outside Python's lock, so threads serve."""
    if len(distinct := list(dict.fromkeys(texts))) == 1:
        return {distinct[0]: build(distinct[0])}
    pool = ThreadPoolExecutor(cores)
    try:
        # The longest go first, so that no core is left with one at the end.
        jobs = {text: pool.submit(copy_context().run, build, text) for text in sorted(distinct, key=len, reverse=True)}
        for job in counted("building", jobs.values()):
            job.result()
        return {text: job.result() for text, job in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)

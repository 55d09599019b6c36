"""Measures work on the CPU, and its two ceilings: a copy and the multiply-add peak."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.expr import DType
from .compiler import compiler, load
from .pool import get_threads
from .runner import aligned

_SAMPLE_SECONDS = 0.002
_CHAINS, _STEPS = 12, 1 << 20
_MULTIPLY_ADDS = f"""
typedef float vector __attribute__((vector_size(BYTES)));
float multiply_adds(float scale, float offset) {{
  vector chain[{_CHAINS}];
  _Pragma("GCC unroll {_CHAINS}") for (int c = 0; c < {_CHAINS}; ++c) chain[c] = (vector){{c}} + offset;
  for (int step = 0; step < {_STEPS}; ++step)
    _Pragma("GCC unroll {_CHAINS}") for (int c = 0; c < {_CHAINS}; ++c) chain[c] = chain[c] * scale + offset;
  _Pragma("GCC unroll {_CHAINS}") for (int c = 1; c < {_CHAINS}; ++c) chain[0] += chain[c];
  for (int lane = 1; lane < BYTES / 4; ++lane) offset += chain[0][lane];
  return offset + chain[0][0];
}}"""


def sample_microseconds(call: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) * 1e6 / calls


def queued_microseconds(calls: Sequence[Callable[[], object]], samples: int = 9) -> float:
    """A call's time: the least over the samples, since other work on the machine only ever adds some."""

    def batch() -> None:
        for call in calls:
            call()

    batch()
    repeats = math.ceil(_SAMPLE_SECONDS * 1e6 / sample_microseconds(batch))
    return min(sample_microseconds(batch, repeats) for _ in range(samples)) / len(calls)


def sets_past_the_cache(size: int) -> int:
    """One set of arrays, since a CPU's caller has mostly just touched its own."""
    return 1


def _on_all_threads(call: Callable[[int], object]) -> float:
    with ThreadPoolExecutor(threads := get_threads()) as pool:
        return queued_microseconds([lambda: list(pool.map(call, range(threads))) if threads > 1 else call(0)], 5)


def quickest_copy_microseconds(size: int, sets: int) -> float:
    """The time of the quicker copy: by one thread, or by all."""
    target, source = np.ones(size, np.uint8), np.ones(size, np.uint8)
    parts = list(zip(*(np.array_split(array, get_threads()) for array in (target, source))))
    return min(
        queued_microseconds([lambda: np.copyto(target, source)]), _on_all_threads(lambda n: np.copyto(*parts[n]))
    )


def multiply_adds_a_microsecond() -> float:
    size = compiler().isa.simd_bytes
    kernel = load(compiler().build(_MULTIPLY_ADDS.replace("BYTES", str(size))))["multiply_adds"]
    taken = _on_all_threads(lambda n: kernel(ctypes.c_float(-0.99), ctypes.c_float(0.5)))
    return get_threads() * _CHAINS * _STEPS * size / 4 / taken


def random_array(shape: tuple[int, ...], dtype: DType, low: int, high: int, seed: int) -> NDArray[Any]:
    """Whole numbers from `low` to `high`."""
    (array := aligned(shape, dtype))[...] = np.random.default_rng(seed).integers(low, high, shape, np.int16, True)
    return array


def scribble(array: NDArray[Any]) -> None:
    """Fills a contiguous array with a value that no earlier result can be taken for."""
    array.reshape(-1).view(np.uint8)[...] = 0x55


def elements_at(array: NDArray[Any], addresses: NDArray[Any]) -> Any:
    return array.reshape(-1)[addresses]


def wait() -> None:
    """Does nothing, since calls on the CPU have ended when they return."""

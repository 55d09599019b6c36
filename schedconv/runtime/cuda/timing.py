"""Measures GPU work, and the two ceilings of a card: a device copy and the multiply-add peak."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from ...ir.expr import DType

_MOST_SETS = 64
_FASTEST_CLOCK = 3e9
_STALL = 'extern "C" __global__ void stall(long long cycles) { for (auto t = clock64(); clock64() - t < cycles;); }'
_COPY = """
extern "C" __global__ void copy_vectors(uint4* to, const uint4* from, long long count) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}"""
_CHAINS, _STEPS, _BLOCKS, _THREADS = 16, 2048, 8448, 256
_MULTIPLY_ADDS = f"""
extern "C" __global__ void multiply_adds(float* out, float a, float b) {{
  float chain[{_CHAINS}];
  for (int c = 0; c < {_CHAINS}; ++c) chain[c] = threadIdx.x + c;
  #pragma unroll 32
  for (int step = 0; step < {_STEPS}; ++step)
    for (int c = 0; c < {_CHAINS}; ++c) chain[c] = chain[c] * a + b;
  for (int c = 1; c < {_CHAINS}; ++c) chain[0] += chain[c];
  out[blockIdx.x * {_THREADS} + threadIdx.x] = chain[0];
}}"""


def gpu_microseconds(
    call: Callable[[], object], samples: int = 9, calls: int = 3, lead: Callable[[], object] | None = None
) -> float:
    """A call's median time. An untimed call, or `lead`, starts each sample, so the GPU never waits for the host."""
    call()
    return statistics.median(sample_microseconds(call, calls, lead or call) for _ in range(samples))


def sample_microseconds(call: Callable[[], object], calls: int = 1, lead: Callable[[], object] | None = None) -> float:
    """One sample of a call's time. With no `lead`, the time may include the host's."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    if lead:
        lead()
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end) * 1e3 / calls)


def queued_microseconds(calls: Sequence[Callable[[], object]], samples: int = 9) -> float:
    """The median time of calls that may be shorter than their launch: the GPU is held back until all are queued."""
    calls = list(calls) * math.ceil(3 / len(calls))

    def batch() -> None:
        for call in calls:
            call()

    return gpu_microseconds(batch, samples, calls=1, lead=_stall_for(batch)) / len(calls)


def each_microseconds(
    calls: Sequence[Callable[[], object]], whole: Callable[[], object], samples: int = 9
) -> list[float]:
    """The time of each call.

    Of calls with an event between each two, less an even share of what that adds to making them as a `whole`.
    """
    events = [cupy.cuda.Event() for _ in range(len(calls) + 1)]

    def batch() -> None:
        events[0].record()
        for call, end in zip(calls, events[1:]):
            call()
            end.record()

    stall, rounds = _stall_for(batch), []
    for _ in range(samples):
        stall()
        batch()
        events[-1].synchronize()
        rounds.append([cupy.cuda.get_elapsed_time(*ends) * 1e3 for ends in pairwise(events)])
    times = [statistics.median(times) for times in zip(*rounds)]
    added = (sum(times) - queued_microseconds([whole], samples)) / len(times)
    return [taken - min(max(added, 0), 0.9 * min(times)) for taken in times]


def _stall_for(batch: Callable[[], object]) -> Callable[[], object]:
    """A kernel that lasts longer than the host takes to queue the batch."""
    batch()
    start = time.perf_counter()
    batch()
    cycles = np.int64(2 * (time.perf_counter() - start + 1e-4) * _FASTEST_CLOCK)
    return partial(cupy.RawKernel(_STALL, "stall"), (1,), (1,), (cycles,))


def sets_past_the_cache(size: int) -> int:
    """How many sets of arrays of this many bytes, taken in turn, keep each other out of L2."""
    return min(math.ceil(4 * cupy.cuda.Device().attributes["L2CacheSize"] / max(size, 1)), _MOST_SETS)


def quickest_copy_microseconds(size: int, sets: int) -> float:
    """The time of the quickest copy: by the driver or by a kernel, which starts sooner."""
    vectors, kernel = -(-size // 16), cupy.RawKernel(_COPY, "copy_vectors")
    pairs = [(cupy.empty(16 * vectors, "uint8"), cupy.ones(16 * vectors, "uint8")) for _ in range(sets)]
    by_driver = [partial(to.data.copy_from_device_async, source.data, size) for to, source in pairs]
    by_kernel = [partial(kernel, (-(-vectors // _THREADS),), (_THREADS,), (*pair, np.int64(vectors))) for pair in pairs]
    return min(queued_microseconds(by_driver), queued_microseconds(by_kernel))


def multiply_adds_a_microsecond() -> float:
    kernel, out = cupy.RawKernel(_MULTIPLY_ADDS, "multiply_adds"), cupy.empty(_BLOCKS * _THREADS, "float32")
    taken = gpu_microseconds(lambda: kernel((_BLOCKS,), (_THREADS,), (out, np.float32(-0.99), np.float32(0.5))))
    return _BLOCKS * _THREADS * _CHAINS * _STEPS / taken


def random_array(shape: tuple[int, ...], dtype: DType, low: int, high: int, seed: int) -> Any:
    """Whole numbers from `low` to `high`."""
    fractions = cupy.random.default_rng(seed).random(math.prod(shape), "float32").reshape(shape)
    return cupy.floor(fractions * (high - low + 1) + low).astype(dtype)


def scribble(array: Any) -> None:
    """Fills a contiguous array with a value that no earlier result can be taken for."""
    array.data.memset_async(0x55, array.nbytes)


def elements_at(array: Any, addresses: NDArray[Any]) -> Any:
    """Brings to the host some elements of a contiguous array, by their row-major addresses."""
    bits = array.reshape(-1).view(array.dtype if array.dtype.kind == "c" else f"u{array.itemsize}")
    return bits.take(cupy.asarray(addresses.ravel())).get().view(array.dtype).reshape(addresses.shape)


def wait() -> None:
    """Waits for the GPU. After a kernel's fault, this and every later call raises."""
    cupy.cuda.get_current_stream().synchronize()

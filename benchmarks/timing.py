"""Measures GPU work, and the two ceilings of a card: a device copy and the multiply-add peak."""

import statistics
from collections.abc import Callable

import cupy as cp
import numpy as np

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


def gpu_microseconds(call: Callable[[], object], samples: int = 9, calls: int = 3) -> float:
    """The median over the samples. An untimed call leads each, so the GPU never waits for the host."""
    call()
    times = []
    for _ in range(samples):
        start, end = cp.cuda.Event(), cp.cuda.Event()
        call()
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(cp.cuda.get_elapsed_time(start, end) * 1e3 / calls)
    return statistics.median(times)


def copy_microseconds(array: cp.ndarray) -> float:
    target = cp.empty_like(array)
    return gpu_microseconds(lambda: target.data.copy_from_device_async(array.data, array.nbytes))


def multiply_adds_a_microsecond() -> float:
    kernel, out = cp.RawKernel(_MULTIPLY_ADDS, "multiply_adds"), cp.empty(_BLOCKS * _THREADS, "float32")
    time = gpu_microseconds(lambda: kernel((_BLOCKS,), (_THREADS,), (out, np.float32(-0.99), np.float32(0.5))))
    return _BLOCKS * _THREADS * _CHAINS * _STEPS / time


def extra_bytes(call: Callable[[], cp.ndarray]) -> int:
    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        result = call()
    return pool.total_bytes() - result.nbytes


def card() -> str:
    name = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
    return f"{name}, CuPy {cp.__version__}, NVRTC {'.'.join(map(str, cp.cuda.nvrtc.getVersion()))}"

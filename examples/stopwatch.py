"""Times the lessons' kernels, on a GPU or on the CPU."""

import timeit
from typing import Any

import numpy as np

import schedconv as sc


def microseconds(kernel: sc.Kernel, **inputs: Any) -> float:
    """The time of a call, with its arrays already on the device."""
    if kernel.device != "cuda":
        out = kernel(**inputs)
        return min(timeit.repeat(lambda: kernel(**inputs, out=out), number=1, repeat=5)) * 1e6
    import cupy as cp
    from cupyx.profiler import benchmark

    arrays = {name: cp.asarray(array) for name, array in inputs.items()}
    out = kernel(**arrays)
    seconds = benchmark(lambda: [kernel(**arrays, out=out) for _ in range(10)], n_repeat=3, n_warmup=1).gpu_times
    return float(np.median(seconds)) * 1e5

"""Times the lessons' kernels where there is a GPU."""

from typing import Any

import numpy as np

import schedconv as sc


def microseconds(kernel: sc.Kernel, **inputs: Any) -> float:
    """The median time of a call, with its arrays already on the GPU."""
    import cupy as cp
    from cupyx.profiler import benchmark

    arrays = {name: cp.asarray(array) for name, array in inputs.items()}
    out = kernel(**arrays)
    seconds = benchmark(lambda: [kernel(**arrays, out=out) for _ in range(10)], n_repeat=3, n_warmup=1).gpu_times
    return float(np.median(seconds)) * 1e5

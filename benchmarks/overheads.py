"""Times what surrounds a kernel: compiling it, loading it from the cache, and calling it; and its memory.

With the argument `lenet`, it times only the calls of that network.
"""

import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import cupy as cp
import numpy as np
from cupyx.scipy import ndimage
from timing import card, extra_bytes
from workloads import SCHEDULES, SIDE, correlation

import schedconv as sc


def first_result_seconds(taps: int) -> float:
    """From the algorithm to a first result, in a process that has done nothing but start CUDA."""
    image, weights = cp.empty((256, 256), "float32"), np.ones((taps, taps), "float32")
    start = time.perf_counter()
    sc.compile(correlation(taps), SCHEDULES[taps])(image=image, weights=weights)
    cp.cuda.Device().synchronize()
    return time.perf_counter() - start


def host_microseconds(call: Callable[[], object]) -> float:
    """The median of short bursts, which the launch queue takes without blocking."""
    times = []
    for _ in range(30):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append((time.perf_counter() - start) * 1e4)
    return statistics.median(times)


def lenet() -> None:
    """Plain calls with PyTorch's tensors, whose results are held as a loop holds them."""
    from network_workloads import WORKLOADS

    import schedconv.onnx

    workload = WORKLOADS["lenet"]
    network = schedconv.onnx.load(workload.model(workload.module()))
    kernel, images = network.kernel, [workload.images(1, seed).cuda() for seed in range(50)]

    def loop(call: Callable[[object], object], count: int) -> Callable[[], object]:
        inputs, last = itertools.cycle(images[:count]), [None]
        return lambda: last.__setitem__(0, call(next(inputs)))

    print("\n| LeNet's inputs, in turn | network (us) | its kernel (us) |\n|---|---|---|")
    for count in (1, 4, len(images)):
        times = (host_microseconds(loop(call, count)) for call in (network, lambda image: kernel(image=image)))
        print(f"| {count} | {' | '.join(f'{taken:.1f}' for taken in times)} |")

    launcher = kernel._launcher({size.name: 1 for size in kernel._pipeline.sizes}, 0)
    result, blocks = network(images[0]), [cp.empty(launcher.scratch_bytes, "uint8") for _ in range(50)]
    pointers, moving = [images[0].data_ptr(), result.data_ptr()], itertools.cycle([block.data.ptr for block in blocks])
    print(f"\n| its {len(launcher.plan.steps)} kernels, from bare addresses | host time (us) |\n|---|---|")
    print(f"| as a graph | {host_microseconds(partial(launcher, pointers, blocks[0].data.ptr, 0)):.1f} |")
    print(f"| with every node rewritten | {host_microseconds(lambda: launcher(pointers, next(moving), 0)):.1f} |")
    launcher.plan.graphs = None
    print(f"| one by one | {host_microseconds(lambda: launcher(pointers, next(moving), 0)):.1f} |")


def main() -> None:
    print(f"{card()}\n\n| filter | first result, new (s) | from the cache (s) |\n|---|---|---|")
    for taps in SCHEDULES:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"SCHEDCONV_CACHE": folder, "CUDA_CACHE_DISABLE": "1"}
            runs = (subprocess.check_output([sys.executable, __file__, str(taps)], env=environment) for _ in range(2))
            print(f"| {taps}x{taps} | {' | '.join(f'{float(run):.2f}' for run in runs)} |", flush=True)

    image, weights = cp.ones((256, 256), "float32"), np.ones((7, 7), "float32")
    kernel, on_gpu = sc.compile(correlation(7), SCHEDULES[7]), cp.asarray(weights)
    calls = {
        "CuPy image, NumPy weights": partial(kernel, image=image, weights=weights),
        "the same with `out=`": partial(kernel, image=image, weights=weights, out=cp.empty_like(image)),
        "the same with `stream=`": partial(kernel, image=image, weights=weights, stream=cp.cuda.Stream()),
        "CuPy image, bound weights": partial(kernel.bind(weights=weights), image=image),
        "CuPy image, CuPy weights": partial(kernel, image=image, weights=on_gpu),
    }
    if importlib.util.find_spec("torch"):
        import torch

        calls["PyTorch image, NumPy weights"] = partial(kernel, image=torch.from_dlpack(image), weights=weights)
    calls["cupyx.scipy.ndimage.correlate"] = partial(ndimage.correlate, image, on_gpu)
    print("\n| call | host time (us) |\n|---|---|")
    for name, call in calls.items():
        print(f"| {name} | {host_microseconds(call):.1f} |")

    large = cp.ones((SIDE, SIDE), "float32")
    ours, peer = partial(kernel, image=large, weights=weights), partial(ndimage.correlate, large, on_gpu)
    print(f"\nDevice memory beyond the output: {extra_bytes(ours)} bytes; cupyx: {extra_bytes(peer)} bytes")
    if importlib.util.find_spec("torch") and importlib.util.find_spec("onnx"):
        lenet()


if __name__ == "__main__":
    if sys.argv[1:] == ["lenet"]:
        print(card())
        lenet()
    elif len(sys.argv) > 1:
        print(first_result_seconds(int(sys.argv[1])))
    else:
        main()

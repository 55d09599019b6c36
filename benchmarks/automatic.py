"""Times `sc.compile(f)` with no schedule: beside the hand schedules, and on shapes that nobody tuned for.

Each result is checked. Arguments keep the parts that they name: filters, layers, odd.
"""

import math
import multiprocessing
import os
import sys
import tempfile
from functools import partial

import cupy as cp
import odd_workloads as odd
import pipeline_workloads
import torch
import workloads
from layer_schedules import COLUMNS
from layer_workloads import SHAPES
from layers import measure
from timing import card, copy_microseconds

import schedconv as sc
from schedconv.analysis.cards import find_card
from schedconv.codegen.cuda import print_cuda
from schedconv.codegen.variants import Variants
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import told_sizes
from schedconv.runtime.cuda.nvrtc import compile_cubin
from schedconv.runtime.cuda.timing import gpu_microseconds, multiply_adds_a_microsecond
from schedconv.search.auto import automatic
from schedconv.search.auto.choices import Goal

ARCH = "sm_90"
# By name: the algorithm, its hand schedule, and its image's shape.
FILTERS = {
    **{f"{n}x{n}": (workloads.correlation(n), hand, (workloads.SIDE,) * 2) for n, hand in workloads.SCHEDULES.items()},
    **{name: (work.func, work.schedule, work.shape) for name, work in pipeline_workloads.WORKLOADS.items()},
}
KERNELS = {
    "filters": [(func, s, ARCH, shape) for func, hand, shape in FILTERS.values() for s in (hand, None)],
    "layers": [
        (SHAPES[name].func(kind), s, arch, None)
        for kind, arch, schedules in COLUMNS.values()
        for name, hand in schedules.items()
        for s in (hand, None)
    ],
    "odd": [(work.func(), s, ARCH, work.shape) for work in odd.FILTERS.values() for s in (None, sc.Schedule())]
    + [(shape.func("float16"), None, ARCH, None) for shape in odd.LAYERS.values()],
}


def build(part: str, number: int) -> None:
    """Leaves the machine code in the cache."""
    func, schedule, arch, shape = KERNELS[part][number]
    pipeline, target = pipeline_of(func), Goal(ARCHS[arch], find_card("H100"))
    variants = automatic(pipeline, target) if schedule is None else Variants(pipeline, schedule, target.arch)
    program = variants.program(variants.plain_call(told_sizes(pipeline, {"image": shape} if shape else {})))
    compile_cubin(print_cuda(program).text, program.target(ARCH))


def filter_times(func: sc.Func, other: sc.Schedule, shape: tuple[int, ...]) -> tuple[float, float, cp.ndarray]:
    """With no schedule and with the `other`, whose result must be the same, and that result."""
    random, inputs = cp.random.default_rng(0), {}
    for buffer in pipeline_of(func).inputs:
        elements = random.random(shape if buffer.name == "image" else buffer.fixed_shape, "float32")
        on_gpu = buffer.name == "image"
        inputs[buffer.name] = (elements * 255).astype(buffer.dtype) if on_gpu else (elements / elements.sum()).get()
    calls = [partial(sc.compile(func, schedule), **inputs) for schedule in (None, other)]
    got, want = (call() for call in calls)
    allowed = 1 if got.dtype == "uint8" else 1e-5 * cp.abs(want).max()
    assert cp.abs(got.astype("float32") - want).max() <= allowed, f"{func.name} is wrong"
    return *(gpu_microseconds(partial(call, out=got), samples=9 if other else 3) for call in calls), got


def filters() -> None:
    print("\n| filter | by hand | automatic | ratio |\n" + "|---" * 4 + "|")
    for name, work in FILTERS.items():
        ours, hand, _ = filter_times(*work)
        print(f"| {name} | {hand:,.0f} | {ours:,.0f} | {ours / hand:.2f} |", flush=True)


def layers() -> None:
    print(f"\n| layer: automatic (over hand) | {' | '.join(COLUMNS)} |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for name, shape in SHAPES.items():
        elements = []
        for kind, arch, schedules in COLUMNS.values():
            each = (None, schedules[name]) if name in schedules else ()
            times = [measure(shape, kind, arch, schedule, peer=False).ours for schedule in each]
            elements.append(f"{times[0]:.1f} ({times[0] / times[1]:.2f})" if times else "")
        print(f"| {name} | {' | '.join(elements)} |", flush=True)


def odd_shapes() -> None:
    rate = multiply_adds_a_microsecond()
    copy = copy_microseconds(cp.empty(2**26, "float32")) / 2**27  # for an element read or written
    print("\n| filter | limit | automatic | over the limit |\n" + "|---" * 4 + "|")
    for name, work in odd.FILTERS.items():
        ours, _, result = filter_times(work.func(), sc.Schedule(), work.shape)
        limit = max(copy * (math.prod(work.shape) + result.size), result.size * work.multiply_adds / rate)
        print(f"| {name} | {limit:,.0f} | {ours:,.0f} | {ours / limit:.2f} |", flush=True)
    print("\n| float16 layer | images | cuDNN, bare | automatic | speed-up |\n" + "|---" * 5 + "|")
    for name, shape in odd.LAYERS.items():
        found, images = measure(shape, "float16", ARCH, None), f"{shape.batch} of {shape.rows} x {shape.columns}"
        print(
            f"| {name} | {images} | {found.bare:.1f} | {found.ours:.1f} | {found.bare / found.ours:.2f} |", flush=True
        )


def main() -> None:
    parts = {"filters": filters, "layers": layers, "odd": odd_shapes}
    if unknown := set(names := sys.argv[1:] or parts) - parts.keys():
        raise SystemExit(f"unknown part {min(unknown)!r}; the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCHEDCONV_RECORDS"] = folder  # so that no tuned schedule stands in
        with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA starts
            pool.starmap(build, [(name, n) for name in names for n in range(len(KERNELS[name]))], chunksize=1)
        torch.backends.cudnn.benchmark = True
        print(f"{card()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; microseconds")
        for name in names:
            parts[name]()


if __name__ == "__main__":
    main()

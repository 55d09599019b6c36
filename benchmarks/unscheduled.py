"""Times whole pipelines with no schedule. Each result is checked.

unscheduled.py real [NAME...]       beside `torch.compile` of the same arithmetic, and a floor
unscheduled.py random FIRST COUNT   a draw of random pipelines, beside one plain kernel for each Func
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import random_pipelines
from real_pipelines import PIPELINES, make_inputs

import schedconv as sc
from schedconv.analysis.work import algorithm_work, ideal_bytes
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import told_sizes

SMALL_BYTES = 4096  # of an input that stays on the host, as weights do
turn: Any = None  # a lock on the GPU
ready: Any = None  # a barrier: no one times while PyTorch may still be tuning


@contextlib.contextmanager
def alone() -> Iterator[Callable[[Callable[[], object]], float]]:
    """The GPU, and a stopwatch."""
    import cupy

    from schedconv.runtime.cuda.timing import queued_microseconds

    with turn:
        yield lambda call: queued_microseconds([call], samples=5)
        cupy.cuda.runtime.deviceSynchronize()


def built(outputs: Any, schedule: sc.Schedule | None, inputs: dict[str, Any]) -> tuple[sc.Kernel, float]:
    """The kernel with its machine code in the cache, and the seconds that scheduling and lowering took."""
    from schedconv.runtime.cuda.nvrtc import compile_kernels

    start = time.process_time()
    kernel = sc.compile(outputs, schedule)
    seconds, variants = time.process_time() - start, kernel._variants
    shapes = {name: array.shape for name, array in inputs.items()}
    program = variants.program(variants.plain_call(told_sizes(variants.pipeline, shapes)))
    compile_kernels(variants.source(program), program.target(kernel.arch), range(len(program.launches)))
    return kernel, seconds


def on_gpu(arrays: dict[str, Any]) -> dict[str, Any]:
    import cupy

    return {name: array if array.nbytes <= SMALL_BYTES else cupy.asarray(array) for name, array in arrays.items()}


def share_that_differs(got: Any, want: Any, tolerance: float) -> float:
    import cupy

    shares = []
    for ours, theirs in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, want))):
        ours, theirs = (cupy.asarray(each).astype("float32") for each in (ours, theirs))
        shares.append(1 - float((cupy.abs(ours - theirs) <= tolerance * cupy.abs(theirs).max()).mean()))
    return max(shares)


def real(name: str) -> dict[str, Any]:
    import torch

    from schedconv.runtime.cuda.timing import multiply_adds_a_microsecond, quickest_copy_microseconds

    work, torch.backends.cudnn.allow_tf32 = PIPELINES[name], False
    try:
        arrays = make_inputs(outputs := work.build(work.shapes), work.shapes)
        kernel, seconds = built(outputs, None, arrays)
        tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
        peer = partial(torch.compile(work.in_torch, fullgraph=True), **tensors)
        want = peer()
        torch.cuda.synchronize()
    finally:
        ready.wait()
    pipeline = pipeline_of(outputs)
    sizes = told_sizes(pipeline, work.shapes)
    with alone() as microseconds:
        got = kernel(**(inputs := on_gpu(arrays)))
        moving = quickest_copy_microseconds(2**28, 1) * ideal_bytes(pipeline, sizes) / 2**29
        computing = algorithm_work(pipeline, sizes, {})["singles"] / multiply_adds_a_microsecond()
        return {
            "Funcs": len(pipeline.funcs),
            "kernels": kernel.source.count("__global__"),
            "seconds": seconds,
            "floor": max(moving, computing),
            "peer": microseconds(peer),
            "ours": microseconds(partial(kernel, **inputs, out=got)),
            "right": share_that_differs(got, want, work.tolerance) <= work.may_differ,
        }


def drawn(seed: int) -> dict[str, Any]:
    outputs, shapes = random_pipelines.draw(seed)
    arrays, plain = random_pipelines.make_inputs(outputs, shapes), sc.Schedule()
    for func in pipeline_of(outputs).definitions:
        plain = plain.on(func.name).compute_root()
    (kernel, seconds), (peer, _) = (built(outputs, schedule, arrays) for schedule in (None, plain))
    with alone() as microseconds:
        got, want = (each(**(inputs := on_gpu(arrays))) for each in (kernel, peer))
        return {
            "Funcs": len(pipeline_of(outputs).funcs),
            "kernels": kernel.source.count("__global__"),
            "seconds": seconds,
            "peer": microseconds(partial(peer, **inputs, out=want)),
            "ours": microseconds(partial(kernel, **inputs, out=got)),
            "right": not share_that_differs(got, want, 2e-3),
        }


def guarded(measure: Callable[[Any], dict[str, Any]], name: Any) -> dict[str, Any] | str:
    try:
        return measure(name)
    except Exception as error:
        return repr(error)[:300]


def table(measure: Callable[[Any], dict[str, Any]], names: list[Any], peer: str, processes: int | None) -> None:
    print(
        f"| pipeline | Funcs | kernels | seconds to compile | floor | {peer} | automatic | speed-up |\n"
        + "|---" * 8
        + "|"
    )
    gains = []
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        for name, row in zip(names, pool.imap(partial(guarded, measure), names)):
            if isinstance(row, str):
                print(f"| {name} | failed: {row} |", flush=True)
                continue
            gains.append(row["peer"] / row["ours"])
            times = " | ".join(f"{row[column]:,.0f}" if column in row else "" for column in ("floor", "peer", "ours"))
            verdict = f"{gains[-1]:.2f}{'' if row['right'] else ', WRONG'}"
            print(
                f"| {name} | {row['Funcs']} | {row['kernels']} | {row['seconds']:.1f} | {times} | {verdict} |",
                flush=True,
            )
    print(
        f"speed-up: {statistics.geometric_mean(gains):.2f} in geometric mean, {min(gains, default=math.nan):.2f} at least"
    )


def main(part: str, *arguments: str) -> None:
    global turn, ready
    turn = multiprocessing.Lock()
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SCHEDCONV_RECORDS": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if part == "real":
            ready = multiprocessing.Barrier(len(names := list(arguments or PIPELINES)))
            table(real, names, "`torch.compile`", len(names))
        else:
            first, count = map(int, arguments)
            table(drawn, list(range(first, first + count)), "plain", None)
    from timing import card

    print(f"{card()}; microseconds")


if __name__ == "__main__":
    main(*sys.argv[1:])

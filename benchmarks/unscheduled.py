"""Times whole pipelines with no schedule. Each result is checked.

unscheduled.py real [NAME...]       beside `torch.compile` of the same arithmetic, a hand schedule and a floor
unscheduled.py own [NAME...]        the same without PyTorch's compiler, which is slow
unscheduled.py spellings            each spelling of some pipelines, beside the first
unscheduled.py random FIRST COUNT   a draw of random pipelines, beside one plain kernel for each Func
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import random_pipelines
import spellings
import torch
from real_pipelines import PIPELINES, by_hand, make_inputs

import schedconv as sc
from schedconv.analysis.work import algorithm_work, ideal_bytes
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import told_sizes

SMALL_BYTES = 4096  # of an input that stays on the host, as weights do
PEER_SECONDS = 75  # that `torch.compile` may take
began = 0.0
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
    from schedconv.runtime.cuda.timing import multiply_adds_a_microsecond, quickest_copy_microseconds

    work, torch.backends.cudnn.allow_tf32 = PIPELINES[name], False
    arrays = make_inputs(outputs := work.build(work.shapes), work.shapes)
    kernel, seconds = built(outputs, None, arrays)
    hand, pipeline = built(outputs, by_hand.SCHEDULES[name], arrays)[0], pipeline_of(outputs)
    sizes = told_sizes(pipeline, work.shapes)
    with alone() as microseconds:
        want = work.in_torch(**{name: torch.from_numpy(array).cuda() for name, array in arrays.items()})
        inputs = on_gpu(arrays)
        got, by_hands = kernel(**inputs), hand(**inputs)
        moving = quickest_copy_microseconds(2**28, 1) * ideal_bytes(pipeline, sizes) / 2**29
        computing = algorithm_work(pipeline, sizes, {})["singles"] / multiply_adds_a_microsecond()
        return {
            "Funcs": len(pipeline.funcs),
            "kernels": kernel.source.count("__global__"),
            "seconds": seconds,
            "floor": max(moving, computing),
            "ours": microseconds(partial(kernel, **inputs, out=got)),
            "hand": microseconds(partial(hand, **inputs, out=by_hands)),
            "right": all(share_that_differs(each, want, work.tolerance) <= work.may_differ for each in (got, by_hands)),
        }


def compiled_by_torch(name: str) -> float:
    work, torch.backends.cudnn.allow_tf32 = PIPELINES[name], False
    arrays = make_inputs(work.build(work.shapes), work.shapes)
    tensors = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
    (peer := partial(torch.compile(work.in_torch, fullgraph=True), **tensors))()
    with contextlib.suppress(threading.BrokenBarrierError):
        ready.wait(max(PEER_SECONDS - (time.time() - began), 0))
    with alone() as microseconds:
        return microseconds(peer)


def peers(names: list[str]) -> dict[str, float]:
    """The times of those that `torch.compile` builds in time."""
    global ready, began
    ready, began = multiprocessing.Barrier(len(names)), time.time()
    with multiprocessing.get_context("fork").Pool(len(names)) as pool:
        results = {name: pool.apply_async(compiled_by_torch, (name,)) for name in names}
        for result in results.values():
            result.wait(max(PEER_SECONDS + 8 - (time.time() - began), 0))
        return {name: result.get() for name, result in results.items() if result.ready() and result.successful()}


def drawn(seed: int) -> dict[str, Any]:
    outputs, shapes = random_pipelines.draw(seed)
    arrays, plain = random_pipelines.make_inputs(outputs, shapes), random_pipelines.plain_schedule(outputs)
    return beside(outputs, built(outputs, plain, arrays)[0], arrays)


def beside(outputs: Any, peer: sc.Kernel, arrays: dict[str, Any]) -> dict[str, Any]:
    kernel, seconds = built(outputs, None, arrays)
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


def spelled(names: tuple[str, str]) -> dict[str, Any]:
    """Beside the first spelling."""
    arrays, funcs = {}, [spellings.spelled(names[0], each) for each in (names[1], next(iter(spellings.SPELLINGS)))]
    for tensor in pipeline_of(funcs[0]).inputs:
        shape = spellings.SHAPE if tensor.name == "image" else tensor.fixed_shape
        arrays[tensor.name] = np.random.default_rng(0).random(shape, np.float32)
    return beside(funcs[0], built(funcs[1], None, arrays)[0], arrays)


def guarded(measure: Callable[[Any], dict[str, Any]], name: Any) -> dict[str, Any] | str:
    try:
        return measure(name)
    except Exception as error:
        return repr(error)[:300]


def table(rows: dict[Any, dict[str, Any] | str], peer: str) -> None:
    print(
        f"| pipeline | Funcs | kernels | seconds to compile | floor | by hand | automatic | {peer} | speed-up |\n"
        + "|---" * 9
        + "|"
    )
    gains = []
    for name, row in rows.items():
        if isinstance(row, str):
            print(f"| {name} | failed: {row} |")
            continue
        gains += [row["peer"] / row["ours"]] if "peer" in row else []
        times = " | ".join(
            f"{row[column]:,.0f}" if column in row else "" for column in ("floor", "hand", "ours", "peer")
        )
        verdict = (f"{gains[-1]:.2f}" if "peer" in row else "") + ("" if row["right"] else " WRONG")
        print(f"| {name} | {row['Funcs']} | {row['kernels']} | {row['seconds']:.1f} | {times} | {verdict} |")
    if gains:
        print(f"speed-up: {statistics.geometric_mean(gains):.2f} in geometric mean, {min(gains):.2f} at least")


def main(part: str, *arguments: str) -> None:
    global turn
    turn, names = multiprocessing.Lock(), list[Any](arguments or PIPELINES)
    if part == "random":
        names = list(range(int(arguments[0]), int(arguments[0]) + int(arguments[1])))
    elif part == "spellings":
        names = list(product(spellings.PIPELINES, spellings.SPELLINGS))
    measure = {"real": real, "own": real, "random": drawn, "spellings": spelled}[part]
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"SCHEDCONV_RECORDS": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with multiprocessing.get_context("fork").Pool() as pool:
            rows = dict(zip(names, pool.map(partial(guarded, measure), names, 1)))
        for name, taken in peers(names).items() if part == "real" else ():
            rows[name] = row if isinstance(row := rows[name], str) else row | {"peer": taken}
    table(rows, {"random": "plain", "spellings": "first spelling"}.get(part, "`torch.compile`"))
    from timing import card

    print(f"{card()}, PyTorch {torch.__version__}; microseconds")


if __name__ == "__main__":
    main(*sys.argv[1:])

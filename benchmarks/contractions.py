"""Times contractions and reductions with no schedule, beside cuDNN, cuBLAS or PyTorch's own. Each result is checked.

contractions.py models SEED COUNT   so many convolutions of published models, at batch 1 and 32
contractions.py products            matrix products in all four layouts
contractions.py others              filter banks, sums, norms and odd depthwise layers
contractions.py gradients           the data and filter gradients of the 15 layers
contractions.py gradients SEED COUNT   the same of so many convolutions of published models, at batch 32
"""

import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import contraction_workloads as workloads
import gradient_workloads
import model_layers
import torch
from contraction_workloads import Work

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.search.auto import Designer
from schedconv.search.auto.choices import Goal

PAST_THE_CACHE = 256 << 20  # bytes
MOST_CALLS, MOST_ERROR = 32, 3e-3
Inputs = dict[str, torch.Tensor]
works: list[Work] = []
turn: Any = None  # a lock on the GPU


def built(work: Work, schedule: sc.Schedule | None = None) -> sc.Kernel:
    """The kernel, with its machine code in the cache."""
    from schedconv.runtime.cuda.nvrtc import compile_kernels

    kernel = sc.compile(work.func, schedule)
    if work.otherwise:
        designer = Designer(pipeline_of(work.func), Goal(kernel._variants.arch, kernel._code.card))
        kernel = sc.compile(work.func, designer.design(dict(work.otherwise)).schedule)
    program = kernel._variants.program(kernel._variants.plain_call({}))
    compile_kernels(kernel._variants.source(program), program.target(kernel.arch), range(len(program.launches)))
    return kernel


def make_inputs(work: Work) -> tuple[Inputs, list[Inputs]]:
    """Those that are bound, and the others for each call."""
    buffers = pipeline_of(work.func).inputs

    def random(bound: bool) -> Inputs:
        chosen = (each for each in buffers if (each.name in work.bound) == bound)
        return {
            b.name: torch.randn(b.fixed_shape, dtype=getattr(torch, b.dtype.name), device="cuda") / 4 for b in chosen
        }

    size = (
        sum(buffer.nbytes for buffer in buffers if buffer.name not in work.bound) + pipeline_of(work.func).output.nbytes
    )
    return random(True), [random(False) for _ in range(min(max(PAST_THE_CACHE // size, 2), MOST_CALLS))]


@functools.cache
def _ballast() -> torch.Tensor:
    return torch.zeros(PAST_THE_CACHE // 8, device="cuda")


def captured(call: Callable[..., object], sets: Sequence[Inputs]) -> Callable[[], float]:
    """A stopwatch for the calls. They run in a CUDA graph, each on its own arrays, after a read that empties L2."""
    from schedconv.runtime.cuda.timing import gpu_microseconds

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing()):
        graph.capture_begin()
        results = [call(**inputs) for inputs in sets]
        graph.capture_end()
    return lambda: gpu_microseconds(graph.replay, samples=5, calls=1, lead=_ballast().sum) / len(results)


@functools.cache
def _capturing() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want).norm() / want.float().norm())


def measure(number: int) -> dict[str, float] | str:
    """Only what loads the GPU takes its turn. Binding and capturing are nearly all the host's work."""
    from schedconv.runtime.cuda.timing import quickest_copy_microseconds

    work = works[number]
    try:
        kernel = built(work)
        with turn:
            bound, sets = make_inputs(work)
            want = work.finish((peer := functools.partial(work.peer, **bound))(**sets[0]), **bound)
            torch.cuda.synchronize()
        ours = kernel.bind(**bound)
        with turn:
            # Some of cuDNN's float16 filter gradients are off by 2%, so float32 has the last word.
            if not error(got := ours(**sets[0]), want) <= MOST_ERROR:
                wide, given = ({name: each.float() for name, each in arrays.items()} for arrays in (bound, sets[0]))
                if not (off := error(got, work.finish(work.peer(**wide, **given), **wide))) <= MOST_ERROR:
                    return f"off by {off}"
        watches = {"ours": captured(ours, sets), "peer": captured(peer, sets)}
        with turn:
            row = {side: watch() for side, watch in watches.items()}
            if work.passes:
                size = max(array.nbytes for array in sets[0].values())
                row["traffic"] = quickest_copy_microseconds(2**28, 1) * work.passes * size / 2**29
            del watches
            torch.cuda.empty_cache()
        return row
    except Exception as fault:
        return repr(fault)[:300]


def warm_up(ready: Any) -> None:
    """Loads PyTorch's libraries in all the workers at once, before any takes a time."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    square = torch.ones(8, 8, 8, 8, dtype=torch.float16, device="cuda").to(memory_format=torch.channels_last)
    torch.nn.functional.conv2d(square @ square, square).sum().item()
    with torch.cuda.stream(_capturing()):
        (square @ square).sum().item()
    _ballast().sum().item()
    ready.wait()


def report(family: str, rows: Sequence[dict[str, float] | str]) -> None:
    print(f"| {family} | its traffic | ours | peer | speed-up |\n" + "|---" * 5 + "|")
    gains = []
    for work, row in zip(works, rows):
        if work.family != family:
            continue
        if isinstance(row, str):
            print(f"| {work.name} | failed: {row} |")
            continue
        gains.append(row["peer"] / row["ours"])
        times = (f"{row[column]:,.1f}" if column in row else "" for column in ("traffic", "ours", "peer"))
        print(f"| {work.name} | {' | '.join(times)} | {gains[-1]:.2f} |")
    slower = (
        f"{sum(gain < 1 for gain in gains)} of {len(gains)} are slower, {sum(gain < 0.9 for gain in gains)} below 0.9"
    )
    print(f"speed-up: {statistics.geometric_mean(gains):.2f} in geometric mean, {min(gains):.2f} at least; {slower}")


def main(part: str, *arguments: str) -> None:
    global turn
    if part == "models":
        shapes = model_layers.draw(*map(int, arguments))
        works.extend(workloads.layer(shape, batch) for shape in shapes for batch in (1, 32))
    elif part == "gradients" and arguments:
        shapes = model_layers.draw(*map(int, arguments))
        works.extend(work for shape in shapes for work in gradient_workloads.gradients(str(shape), shape, 32))
    else:
        parts = {"products": workloads.products, "others": workloads.others, "gradients": gradient_workloads.of_layers}
        works.extend(parts[part]())
    turn, workers = multiprocessing.Lock(), min(len(os.sched_getaffinity(0)), len(works))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCHEDCONV_RECORDS"] = folder  # so that no tuned schedule stands in
        with multiprocessing.get_context("fork").Pool(workers, warm_up, (multiprocessing.Barrier(workers),)) as pool:
            rows = pool.map(measure, range(len(works)), 1)
    for family in dict.fromkeys(work.family for work in works):
        report(family, rows)
    from timing import card

    print(f"{card()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; microseconds")


if __name__ == "__main__":
    main(*sys.argv[1:])

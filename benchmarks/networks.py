"""Times whole networks in float16 beside PyTorch, eager and compiled. Each result is checked against float32.

PyTorch has its best settings: channels last, for the images too, cuDNN autotuned, and weights frozen for the compiler.
Ours takes the images as the model declares them, in planes. Each side is timed in a CUDA graph.
"""

import argparse
import copy
import gc
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cupy as cp
import numpy as np
import torch
import torch._inductor.config
from network_workloads import WORKLOADS
from timing import card, copy_microseconds

from schedconv import onnx as sconnx
from schedconv.runtime.cuda.timing import gpu_microseconds

SIDES = {"ours": "schedconv", "eager": "PyTorch eager", "compiled": "`torch.compile`"}
ERROR = 1e-2  # the most that passes, as a relative norm
CALLS = 4  # in a graph, each on its own images
Call = Callable[[torch.Tensor], torch.Tensor]

# Imports, the CUDA context, lowering and NVRTC all fall inside these times. With NumPy's arrays the call waits.
FIRST_CALL = """
import json, time
marks = [time.perf_counter()]
import numpy as np
from schedconv import onnx
marks.append(time.perf_counter())
net = onnx.load("model.onnx", "float16")
marks.append(time.perf_counter())
scores = net(np.load("images.npy"))
marks.append(time.perf_counter())
np.save("scores.npy", scores)
print(json.dumps(np.diff(marks).tolist()))
"""


class Subject:
    """One network. It holds nothing on the GPU, so that each side's memory is its own."""

    def __init__(self, name: str) -> None:
        self.name, self.work = name, WORKLOADS[name]
        self.module = self.work.module()

    @cached_property
    def model(self) -> bytes:
        return self.work.model(self.module).SerializeToString()

    def case(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Images in float16 and their scores in float32, both on the host."""
        images = self.work.images(batch).half()
        torch.backends.cudnn.benchmark = False  # float32 is not timed
        want = copy.deepcopy(self.module).cuda()(images.cuda().float()).cpu()
        torch.backends.cudnn.benchmark = True
        return images, want

    def build(self, side: str) -> Call:
        if side == "ours":
            return sconnx.load(self.model, "float16", device="cuda")
        module = copy.deepcopy(self.module).half().cuda().to(memory_format=torch.channels_last)
        return module if side == "eager" else torch.compile(module, fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class Result:
    microseconds: float
    peak_bytes: int  # of the weights, one batch of images, and all that a call allocates
    error: float
    plain_microseconds: float | None = None  # ours, outside a graph of the caller's


def checked(got: torch.Tensor, want: torch.Tensor) -> float:
    assert got.shape == want.shape, f"the result has shape {got.shape}"
    error = float((got.cpu().float() - want).norm() / want.norm())
    assert error <= ERROR, f"the result is off by {error}"
    return error


def bytes_at_rest() -> int:
    """Drops what the last side left. cuBLAS's workspace goes too, so that it counts for each side that needs it."""
    torch.compiler.reset()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def measure(subject: Subject, side: str, images: torch.Tensor, want: torch.Tensor) -> Result:
    before, layout = bytes_at_rest(), torch.contiguous_format if side == "ours" else torch.channels_last
    call, first = subject.build(side), images.cuda().contiguous(memory_format=layout)
    error = max(checked(call(first), want) for _ in range(3))  # these compile and autotune
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    call(first)
    peak = torch.cuda.max_memory_allocated() - before

    batches = [first.clone() for _ in range(CALLS)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call(batch) for batch in batches]
    for result in results:
        result.fill_(torch.nan)  # a graph that captured nothing must not pass
    taken = gpu_microseconds(graph.replay) / CALLS
    error = max(error, *(checked(result, want) for result in results))
    if side != "ours":
        return Result(taken, peak, error)
    plain = gpu_microseconds(lambda: [call(batch) for batch in batches]) / CALLS
    return Result(taken, peak + call.profile(first).bound_bytes, error, plain)  # our weights are in no pool


def attempt(subject: Subject, side: str, images: torch.Tensor, want: torch.Tensor) -> Result | None:
    """A side that fails leaves a hole in the table, and the rest of a long run goes on."""
    try:
        return measure(subject, side, images, want)
    except Exception:
        print(f"{subject.name}, batch {len(images)}, {side}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        return None


def print_speeds(subjects: Sequence[Subject], batches: Sequence[int], sides: Sequence[str]) -> bool:
    """Whether every side gave the right result."""
    titles = [SIDES[side] for side in sides] + ["schedconv, plain call", "speed-up", "peak MB", "largest error"]
    print("\nMicroseconds (images a second). The speed-up is over the faster peer; memory and errors are by side.")
    print(f"\n| network | batch | {' | '.join(titles)} |\n" + "|---" * (2 + len(titles)) + "|", flush=True)
    right = True
    for subject in subjects:
        for batch in batches:
            images, want = subject.case(batch)
            row = {side: attempt(subject, side, images, want) for side in sides}
            print(f"| {subject.name} | {batch} | {' | '.join(elements(row, batch))} |", flush=True)
            right &= all(row.values())
    return right


def elements(row: dict[str, Result | None], batch: int) -> list[str]:
    def speed(microseconds: float) -> str:
        return f"{microseconds:,.1f} ({batch * 1e6 / microseconds:,.0f})"

    ours, peers = row.get("ours"), [result.microseconds for side, result in row.items() if result and side != "ours"]
    return [
        *(speed(result.microseconds) if result else "failed" for result in row.values()),
        speed(ours.plain_microseconds) if ours else "",
        f"{min(peers) / ours.microseconds:.2f}" if ours and peers else "",
        " / ".join(f"{result.peak_bytes / 1e6:,.1f}" if result else "-" for result in row.values()),
        " / ".join(f"{result.error:.1e}" if result else "-" for result in row.values()),
    ]


def print_dense(subject: Subject) -> None:
    """At batch 1 a dense layer does little but read its weights, so a device copy is its measure."""
    array = cp.ones(1 << 28, "uint8")
    bandwidth = 2 * array.nbytes / copy_microseconds(array)  # bytes a microsecond: a copy reads and writes
    net, (images, want) = subject.build("ours"), subject.case(1)
    checked(net(images := images.cuda()), want)
    profile = net.profile(images)
    print(f"\n{profile}\n\nA copy moves {bandwidth / 1e3:,.0f} GB/s.")
    print(f"\n| {subject.name}'s dense layers, batch 1 | MB of weights | microseconds | share of a copy's bandwidth |")
    print("|---" * 4 + "|")
    rows = dense_layers(subject, profile.rows)
    for name, size, taken in [*rows, ("all", sum(row[1] for row in rows), sum(row[2] for row in rows))]:
        print(f"| {name} | {size / 1e6:.1f} | {taken:.1f} | {size / taken / bandwidth:.0%} |", flush=True)


def dense_layers(subject: Subject, rows: Sequence) -> list[tuple[str, int, float]]:
    """The name, bytes of weights and time of each. They end the network, so each has the rows up to the next one's."""
    layers = [layer for layer in subject.module if isinstance(layer, torch.nn.Linear)]
    starts, at = [], len(rows)
    for layer in reversed(layers):
        at = max(n for n in range(at) if rows[n].flops >= 2 * layer.weight.numel())
        starts.insert(0, at)
    times = (sum(row.microseconds for row in rows[start:end]) for start, end in zip(starts, [*starts[1:], None]))
    return [(f"{a.in_features} to {a.out_features}", 2 * a.weight.numel(), taken) for a, taken in zip(layers, times)]


def print_start(subject: Subject) -> None:
    images, want = subject.case(1)
    print(f"\n| {subject.name} in a fresh process, seconds | import | load | first call | load and first call |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.onnx").write_bytes(subject.model)
        np.save(folder / "images.npy", images.numpy())
        # NVRTC would find its work in the driver's cache, and the child must import this schedconv from its folder.
        own = {"SCHEDCONV_CACHE": str(folder / "cache"), "CUPY_CACHE_DIR": str(folder / "cupy")}
        own |= {"CUDA_CACHE_DISABLE": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for cache in ("cold", "warm"):
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL], cwd=folder, env=os.environ | own)
            checked(torch.from_numpy(np.load(folder / "scores.npy")), want)
            seconds = json.loads(printed.splitlines()[-1])
            times = (f"{each:.1f}" for each in [*seconds, sum(seconds[1:])])
            print(f"| {cache} cache | {' | '.join(times)} |", flush=True)


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), ["speed", "dense", "start"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="dense is AlexNet's, start ResNet's")
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="for speed")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64, 256], help="for speed")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES), help="for speed")
    options = parser.parse_args()
    if min(options.batches) < 1:
        parser.error("a batch has at least one image")

    torch.set_grad_enabled(False)  # the compiler freezes weights only then
    torch.backends.cudnn.allow_tf32 = False
    torch._inductor.config.freezing = True
    torch._inductor.config.freezing_discard_parameters = True  # or it would hold the weights twice
    print(f"{card()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}", flush=True)
    right = True
    if "speed" in options.parts:
        right = print_speeds([Subject(name) for name in options.networks], options.batches, options.sides)
    if "dense" in options.parts:
        print_dense(Subject("alexnet"))
    if "start" in options.parts:
        print_start(Subject("resnet50"))
    if not right:
        raise SystemExit("a side failed; its error is above")


if __name__ == "__main__":
    main()

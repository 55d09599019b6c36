"""Times `schedconv.nn` beside PyTorch, with cuDNN autotuned. Each result is checked against float64.

Arguments keep the cases whose names contain one of them.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from layer_workloads import SHAPES
from layers import ERRORS, PAST_THE_CACHE, graph_microseconds
from timing import card

from schedconv import nn

F = torch.nn.functional
LAYOUTS = ("NCHW", "channels-last")
Call = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    function: str
    shapes: tuple[tuple[int, ...], ...]  # of the input, and of any weight and bias
    options: dict[str, Any]
    layout: str = "NCHW"
    dtype: str = "float16"

    def random(self, shape: tuple[int, ...], scale: float = 1) -> torch.Tensor:
        elements = (torch.randn(shape, device="cuda") * scale).to(getattr(torch, self.dtype))
        if self.layout == "NCHW" or len(shape) < 4:
            return elements
        return elements.to(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)

    def pairs(self) -> dict[str, tuple[Call, Call]]:
        """Ours and PyTorch's, which takes float64 too."""
        held = [self.random(shape, 1 / 16) for shape in self.shapes[1:]]
        exact = [array.double() for array in held]
        ours, theirs = (partial(getattr(layers, self.function), **self.options) for layers in (nn, F))

        def peer(image: torch.Tensor, count: int = 2) -> torch.Tensor:
            return theirs(image, *(exact if image.dtype is torch.float64 else held)[:count])

        if self.name not in SHAPES:
            return {"call": (lambda image: ours(image, *held), peer)}
        return {
            "bare": (lambda image: ours(image, held[0]), partial(peer, count=1)),
            "whole": (nn.Conv2d(*held, activation="relu", **self.options), lambda image: peer(image).relu_()),
        }


def layer(name: str, layout: str) -> Case:
    s = SHAPES[name]
    shapes = (s.batch, s.channels, s.rows, s.columns), (s.filters, s.channels // s.groups, s.taps, s.taps), (s.filters,)
    return Case(name, "conv2d", shapes, {"stride": s.stride, "padding": s.padding, "groups": s.groups}, layout)


LAST, POOL = LAYOUTS[1], {"kernel_size": 3, "stride": 2, "padding": 1}
UP = ((16, 128, 64, 64), (128, 64, 4, 4), (64,)), {"stride": 2, "padding": 1}
UP_BY_THREE = ((16, 128, 64, 64), (128, 64, 3, 3), (64,)), {"stride": 2, "padding": 1, "output_padding": 1}
OTHERS = [
    Case("conv1d, 256 to 256, 5 taps", "conv1d", ((16, 256, 2048), (256, 256, 5), (256,)), {"padding": 2}),
    Case("conv2d, 64 to 64, 3x3", "conv2d", ((32, 64, 56, 56), (64, 64, 3, 3), (64,)), {"padding": 1}, dtype="float32"),
    Case("conv3d, 32 to 32, 3x3x3", "conv3d", ((2, 32, 32, 64, 64), (32, 32, 3, 3, 3), (32,)), {"padding": 1}, LAST),
    *(Case("conv_transpose2d, 128 to 64, 4x4 by 2", "conv_transpose2d", *UP, layout) for layout in LAYOUTS),
    Case("conv_transpose2d, 128 to 64, 3x3 by 2", "conv_transpose2d", *UP_BY_THREE, LAST),
    Case("max_pool1d, 3 by 2", "max_pool1d", ((32, 256, 4096),), POOL),
    *(Case("max_pool2d, 3x3 by 2", "max_pool2d", ((32, 64, 112, 112),), POOL, layout) for layout in LAYOUTS),
    Case("max_pool3d, 2x2x2", "max_pool3d", ((4, 64, 16, 56, 56),), {"kernel_size": 2}),
    Case("avg_pool1d, 4", "avg_pool1d", ((32, 256, 4096),), {"kernel_size": 4}),
    Case("avg_pool2d, 2x2", "avg_pool2d", ((32, 128, 56, 56),), {"kernel_size": 2}, LAST),
    Case("avg_pool3d, 2x2x2", "avg_pool3d", ((4, 64, 16, 56, 56),), {"kernel_size": 2}, dtype="float32"),
    Case("linear, 1,024 to 4,096", "linear", ((4096, 1024), (4096, 1024), (4096,)), {}),
    Case("local_response_norm, 5", "local_response_norm", ((64, 96, 55, 55),), {"size": 5}, dtype="float32"),
    Case("softmax, rows of 1,024", "softmax", ((16, 1024, 1024),), {"dim": -1}),
]
CASES = [layer(name, layout) for layout in LAYOUTS for name in SHAPES] + OTHERS


@dataclass(frozen=True)
class Result:
    ours: float
    peer: float
    ours_on_host: float
    peer_on_host: float
    error: float  # a relative norm


def host_microseconds(call: Call, image: torch.Tensor, calls: int = 50) -> float:
    """The time to queue a call, which does not wait for the GPU."""
    call(image)
    start = time.perf_counter()
    for _ in range(calls):
        call(image)
    taken = time.perf_counter() - start
    torch.cuda.synchronize()
    return taken * 1e6 / calls


def measure(case: Case, pairs: dict[str, tuple[Call, Call]]) -> dict[str, Result]:
    images = [case.random(case.shapes[0])]
    images += [case.random(case.shapes[0]) for _ in range(PAST_THE_CACHE // images[0].nbytes)]
    results = {}
    for kind, (ours, peer) in pairs.items():
        torch.backends.cudnn.benchmark = False  # float64 is not timed
        want = peer(images[0].double())
        torch.backends.cudnn.benchmark = True
        error = float((ours(images[0]) - want).norm() / want.norm())
        assert error <= ERRORS[case.dtype], f"the result is off by {error}"
        on_gpu = [graph_microseconds(call, images) for call in (ours, peer)]
        results[kind] = Result(*on_gpu, *(host_microseconds(call, images[0]) for call in (ours, peer)), error)
    return results


def build(case: Case) -> dict[str, tuple[Call, Call]]:
    pairs, image = case.pairs(), case.random(case.shapes[0])
    for ours, _ in pairs.values():
        ours(image)
    return pairs


def print_layers(layout: str, results: Iterable[tuple[str, dict[str, Result]]]) -> None:
    print(f"\n| {layout} | cuDNN, bare | PyTorch, with bias and ReLU | `conv2d`, bare | `Conv2d`, with bias and ReLU |")
    print("|---" * 5 + "|")
    rows = {}
    for name, row in results:
        rows[name] = row
        ours = (f"{result.ours:.1f} ({row['bare'].peer / result.ours:.2f})" for result in row.values())
        print(f"| {name} | {row['bare'].peer:.1f} | {row['whole'].peer:.1f} | {' | '.join(ours)} |", flush=True)
    columns = [[row[kind] for row in rows.values()] for kind in ("bare", "whole")]
    means = (statistics.geometric_mean(b.peer / r.ours for b, r in zip(columns[0], column)) for column in columns)
    print(f"| geometric mean | | | {' | '.join(f'({mean:.2f})' for mean in means)} |")
    hosts = (statistics.median(getattr(r, f"{who}_on_host") for r in c) for who in ("peer", "ours") for c in columns)
    print(f"| median time on the host | {' | '.join(f'{host:.1f}' for host in hosts)} |")
    print(f"| largest error | | | {' | '.join(f'{max(r.error for r in column):.2g}' for column in columns)} |")


def print_others(rows: Iterable[tuple[Case, Result]]) -> None:
    print("\n| call | input | PyTorch | ours | on the host, PyTorch / ours | error |\n" + "|---" * 6 + "|")
    for case, r in rows:
        shape = f"{' x '.join(map(str, case.shapes[0]))}, {case.dtype}{f', {LAST}' * (case.layout == LAST)}"
        times = f"{r.peer:.1f} | {r.ours:.1f} ({r.peer / r.ours:.2f}) | {r.peer_on_host:.1f} / {r.ours_on_host:.1f}"
        print(f"| {case.name} | {shape} | {times} | {r.error:.2g} |", flush=True)


def main() -> None:
    cases = [case for case in CASES if any(word in f"{case.name} {case.layout}" for word in sys.argv[1:] or [""])]
    if not cases:
        raise SystemExit(f"no case's name contains any of {sys.argv[1:]}")
    torch.backends.cudnn.allow_tf32 = False
    print(f"{card()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; microseconds", flush=True)
    with ThreadPoolExecutor(8) as pool:  # NVRTC runs outside Python's lock
        pairs = list(pool.map(build, cases))
    gc.freeze()  # each capture of a graph starts with a collection
    for layout in LAYOUTS:
        layers = [(case, each) for case, each in zip(cases, pairs) if case.name in SHAPES and case.layout == layout]
        if layers:
            print_layers(layout, ((case.name, measure(case, each)) for case, each in layers))
    if others := [(case, each) for case, each in zip(cases, pairs) if case.name not in SHAPES]:
        print_others((case, measure(case, each)["call"]) for case, each in others)


if __name__ == "__main__":
    main()

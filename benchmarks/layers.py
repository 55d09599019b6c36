"""Times network layers beside cuDNN, through PyTorch. Each result is checked against float64."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from layer_schedules import COLUMNS
from layer_workloads import SCALE, SHAPES, Shape, storage
from timing import card

import schedconv as sc
from schedconv.runtime.cuda.device import card_arch
from schedconv.runtime.cuda.timing import gpu_microseconds

PAST_THE_CACHE = 256 << 20  # bytes of inputs, taken in turn, so that none is still in L2
ERRORS = {"float16": 1e-3, "bfloat16": 5e-3, "tf32": 2e-3, "float32": 1e-5, "int8": 1}  # the most that passes


@dataclass(frozen=True)
class Result:
    ours: float
    error: float  # a relative norm, or for int8 the largest difference
    bare: float | None = None  # cuDNN's convolution alone
    whole: float | None = None  # and with PyTorch's bias and ReLU


def graph_microseconds(call: Callable[[torch.Tensor], object], images: Sequence[torch.Tensor]) -> float:
    """These calls are shorter than their launches, so they are timed in a CUDA graph."""
    for _ in range(3):
        call(images[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call(image) for image in images]
    return gpu_microseconds(graph.replay) / len(results)


def measure(shape: Shape, kind: str, arch: str, schedule: sc.Schedule | None, peer: bool = True) -> Result:
    dtype, layout = getattr(torch, storage(kind)[0]), storage(kind)[1]
    order = ["NCHW".index(letter) for letter in layout]

    def random(*lengths: int, scale: float = 1) -> torch.Tensor:
        elements = torch.randn(lengths, device="cuda")
        elements = (elements * 50).clamp(-128, 127) if kind == "int8" else elements * scale
        return elements.to(dtype, memory_format=torch.channels_last if layout == "NHWC" else torch.contiguous_format)

    images = [random(shape.batch, shape.channels, shape.rows, shape.columns)]
    images += [random(*images[0].shape) for _ in range(PAST_THE_CACHE // images[0].nbytes)]
    weights = random(shape.filters, shape.channels // shape.groups, shape.taps, shape.taps, scale=1 / 16)
    bias = torch.randn(shape.filters, device="cuda")
    conv = partial(torch.nn.functional.conv2d, stride=shape.stride, padding=shape.padding, groups=shape.groups)
    kernel = sc.compile(shape.func(kind), schedule, arch=arch).bind(weights=weights.permute(order), bias=bias)

    sums = conv(images[0].double(), weights.double())
    want = (sums + bias[:, None, None]).relu().permute(order)
    torch.cuda.reset_peak_memory_stats()
    before, got = torch.cuda.memory_allocated(), kernel(image=images[0].permute(order))
    lean = torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() > before
    assert lean or schedule is None, "a call takes a workspace"
    if kind == "int8":
        exact = sc.compile(shape.func(kind, bare=True), schedule, arch=arch)
        found = exact(image=images[0].permute(order), weights=weights.permute(order), bias=(0 * bias).int())
        assert (found == sums.round().permute(order)).all(), "the int32 sums are not exact"
        error = float((got - (want * SCALE).round().clamp(-128, 127)).abs().max())
    else:
        error = float((got - want).norm() / want.norm())
    assert error <= ERRORS[kind], f"the layer is off by {error}"

    ours = graph_microseconds(lambda image: kernel(image=image.permute(order)), images)
    if not peer or kind in ("int8", "bfloat16") or arch != COLUMNS["float16"][1]:
        return Result(ours, error)
    torch.backends.cudnn.allow_tf32, bias = kind == "tf32", bias.to(dtype)
    bare = graph_microseconds(lambda image: conv(image, weights), images)
    return Result(ours, error, bare, graph_microseconds(lambda image: conv(image, weights, bias).relu_(), images))


def print_table(results: dict[str, dict[str, Result]], columns: Sequence[str]) -> None:
    """The first column's peer serves them all."""
    peers = results[columns[0]]
    print(f"\n| layer | cuDNN, bare | PyTorch, with bias and ReLU | {' | '.join(columns)} |")
    print("|---" * (3 + len(columns)) + "|")
    for name, peer in peers.items():
        times = (results[column][name].ours if name in results[column] else None for column in columns)
        elements = (f"{time:.1f} ({peer.bare / time:.2f})" if time else "" for time in times)
        print(f"| {name} | {peer.bare:.1f} | {peer.whole:.1f} | {' | '.join(elements)} |")
    ratios = ([peers[name].bare / result.ours for name, result in results[column].items()] for column in columns)
    means = (f"({statistics.geometric_mean(each):.2f})" if len(each) == len(peers) else "" for each in ratios)
    print(f"| geometric mean | | | {' | '.join(means)} |")
    errors = (f"{max(result.error for result in results[column].values()):.2g}" for column in columns)
    print(f"| largest error | | | {' | '.join(errors)} |", flush=True)


def main() -> None:
    if card_arch() != "sm_90":
        raise SystemExit(f"these schedules are for sm_90, and the GPU is {card_arch()}")
    torch.backends.cudnn.benchmark = True
    print(f"{card()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    for columns in (["float16", "bfloat16", "mma.sync", "int8"], ["TF32"], ["float32"]):
        results: dict[str, dict[str, Result]] = {column: {} for column in columns}
        for name, shape in SHAPES.items():
            for column in columns:
                kind, arch, schedules = COLUMNS[column]
                if name in schedules:
                    results[column][name] = measure(shape, kind, arch, schedules[name])
        print_table(results, columns)


if __name__ == "__main__":
    main()

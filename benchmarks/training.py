"""Times a step forward and back through PyTorch's autograd, beside `torch.compile`. Each side runs in a CUDA graph."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from contraction_workloads import half, inputs, pixels, planes
from torch import Tensor

import schedconv as sc
from schedconv import library

CALLS, MOST_ERROR = 4, 5e-3
BELL = (bell := torch.exp(-(torch.arange(-5.0, 6) ** 2) / 4.5)) / bell.sum()


class Step(NamedTuple):
    func: sc.Func
    peer: Callable[..., Tensor]
    arrays: Sequence[sc.Input]
    fixed: tuple[str, ...] = ()  # the inputs that get no gradient


def block(batch: int, side: int, channels: int) -> Step:
    """A 3x3 convolution with a bias, a GELU and a residual, in float16 NHWC."""
    shape = batch, side, side, channels
    arrays = inputs(image=shape, weights=(channels, 3, 3, channels), bias=(channels,), residual=shape)
    *operands, residual = arrays
    conv = library.conv_layer(*operands, padding=1, layout="NHWC")
    here, result = sc.axes(n=batch, y=side, x=side, f=channels), sc.Func("result")
    result[here] = half(conv[here] * 0.5 * (1 + sc.erf(conv[here] * 0.5**0.5)) + residual[here])

    def peer(image: Tensor, weights: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return pixels(F.gelu(F.conv2d(planes(image), planes(weights), bias, padding=1))) + residual

    return Step(result, peer, arrays)


def _similarity(blur: Callable[[Callable[..., Tensor]], Tensor]) -> Tensor:
    """`blur` takes a function of the two images' values."""
    a, b = blur(lambda a, b: a), blur(lambda a, b: b)
    spread = blur(lambda a, b: a * a) + blur(lambda a, b: b * b) - a * a - b * b
    together = blur(lambda a, b: a * b) - a * b
    return (2 * a * b + 1e-4) * (2 * together + 9e-4) / ((a * a + b * b + 1e-4) * (spread + 9e-4))


def ssim(batch: int, height: int, width: int) -> Step:
    """One less the mean SSIM of two float32 batches of 3 planes, under a separable window of 11 x 11."""
    image, target = arrays = inputs("float32", image=(shape := (batch, 3, height, width)), target=shape)
    n, c, y, x, k = sc.axes(n=batch, c=3, y=height - 10, x=width - 10, k=11)
    (row,), bell, names = sc.axes(y=height), sc.constant(BELL.numpy(), name="bell"), iter(("a", "b", "aa", "bb", "ab"))

    def blur(value: Callable[..., sc.Expr]) -> sc.Expr:
        rows, both = sc.Func(f"rows_{(name := next(names))}"), sc.Func(f"mean_{name}")
        rows[n, c, row, x] = sc.sum(value(image[n, c, row, x + k], target[n, c, row, x + k]) * bell[k], k)
        both[n, c, y, x] = sc.sum(rows[n, c, y + k, x] * bell[k], k)
        return both[n, c, y, x]

    similarity, loss = sc.Func("similarity"), sc.Func("loss")
    similarity[n, c, y, x] = _similarity(blur)
    loss[()] = 1 - sc.sum(similarity[n, c, y, x], (n, c, y, x)) / (batch * 3 * (height - 10) * (width - 10))
    taps = BELL.expand(3, 1, 1, 11).contiguous().to("cuda" if torch.cuda.is_available() else "cpu")

    def peer(image: Tensor, target: Tensor) -> Tensor:
        def blur(value: Callable[..., Tensor]) -> Tensor:
            return F.conv2d(F.conv2d(value(image, target), taps, groups=3), taps.mT, groups=3)

        return 1 - _similarity(blur).mean()

    return Step(loss, peer, arrays, ("target",))


STEPS = {
    "block, 32 x 56 x 56 x 64": partial(block, 32, 56, 64),
    "block, 32 x 28 x 28 x 128": partial(block, 32, 28, 128),
    "block, 32 x 14 x 14 x 256": partial(block, 32, 14, 256),
    "block, 8 x 256 x 256 x 32": partial(block, 8, 256, 32),
    "SSIM, 16 x 3 x 512 x 512": partial(ssim, 16, 512, 512),
    "SSIM, 1 x 3 x 1080 x 1920": partial(ssim, 1, 1080, 1920),
}


def measure(step: Step) -> list[float]:
    from schedconv.runtime.cuda.timing import gpu_microseconds

    def random(array: sc.Input | sc.Func) -> Tensor:
        values = torch.rand(array.shape, dtype=getattr(torch, str(array.dtype)), device="cuda")
        return (values - 0.5) / 4 if values.dtype == torch.float16 else values

    def there_and_back(call: Callable[..., Tensor], given: dict[str, Tensor], adjoint: Tensor) -> list[Tensor]:
        result = call(**given)
        return [result.detach(), *torch.autograd.grad(result, [t for t in given.values() if t.requires_grad], adjoint)]

    sets = [
        ({a.name: random(a).requires_grad_(a.name not in step.fixed) for a in step.arrays}, random(step.func))
        for _ in range(CALLS)
    ]
    times, results = [], []
    for call in (sc.compile(step.func), torch.compile(step.peer, fullgraph=True, dynamic=False)):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            there_and_back(call, *sets[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results.append([there_and_back(call, *each) for each in sets])
        times.append(gpu_microseconds(graph.replay) / CALLS)
    for ours, theirs in zip(results[0][-1], results[1][-1], strict=True):
        assert (error := (ours - theirs).float().norm() / theirs.float().norm()) <= MOST_ERROR, f"off by {error}"
    return times


def main(*words: str) -> None:
    from timing import card

    torch.backends.cudnn.benchmark = True
    print("| step | schedconv | `torch.compile` | speed-up |\n" + "|---" * 4 + "|")
    for name, step in STEPS.items():
        if all(word in name for word in words):
            ours, peer = measure(step())
            print(f"| {name} | {ours:,.1f} | {peer:,.1f} | {peer / ours:.2f} |", flush=True)
    print(f"{card()}, PyTorch {torch.__version__}; microseconds")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Layers, matrix products, gradients and norms, each beside the call that PyTorch makes for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from model_layers import Convolution
from torch import Tensor

import schedconv as sc
from schedconv import library

half = partial(sc.cast, dtype="float16")


@dataclass(frozen=True)
class Work:
    """`peer` takes the inputs by name. Ours also does what `finish` does to the peer's result."""

    name: str
    func: sc.Func
    peer: Callable[..., Tensor]
    bound: tuple[str, ...] = ()  # the inputs that are the same in each call
    finish: Callable[..., Tensor] = lambda result, **bound: result
    passes: int = 0  # over its largest input, reading or writing, that it cannot do without
    otherwise: tuple[tuple[str, bool], ...] = ()  # choices of the scheduler's to overrule
    family: str = "work"  # each has its own table


def inputs(dtype: str = "float16", **shapes: tuple[int, ...]) -> list[sc.Input]:
    return [sc.Input(name, shape, dtype) for name, shape in shapes.items()]


def planes(array: Tensor) -> Tensor:
    return array.permute(0, 3, 1, 2)


def pixels(array: Tensor) -> Tensor:
    return array.permute(0, 2, 3, 1)


def layer(shape: Convolution, batch: int) -> Work:
    """In NHWC, with bias and ReLU, beside the bare convolution."""
    options: dict[str, Any] = {name: getattr(shape, name) for name in ("stride", "padding", "dilation", "groups")}
    image, weights = inputs(
        image=(batch, *shape.plane, shape.channels),
        weights=(shape.filters, *shape.taps, shape.channels // shape.groups),
    )
    bias = sc.Input("bias", (shape.filters,), "float32")
    return Work(
        f"{shape}, batch {batch}",
        library.conv_layer(image, weights, bias, layout="NHWC", then=lambda v: half(library.relu(v)), **options),
        lambda image, weights, bias: pixels(F.conv2d(planes(image), planes(weights), **options)),
        ("weights", "bias"),
        lambda result, bias, **_: (result + bias).relu(),
    )


def product(M: int, N: int, K: int, layout: str) -> Work:
    """A "T" in the layout says that the matrix is stored transposed. So `linear` is "NT"."""
    steps = [1 if letter == "N" else -1 for letter in layout]
    a, b = inputs(a=(M, K)[:: steps[0]], b=(K, N)[:: steps[1]])
    (m, n, k), c = sc.axes(m=M, n=N, k=K), sc.Func("c")
    c[m, n] = half(sc.sum(a[(m, k)[:: steps[0]]] * b[(k, n)[:: steps[1]]], k))
    return Work(
        f"{M} x {N} x {K}, {layout}", c, lambda a, b: (a if steps[0] > 0 else a.T) @ (b if steps[1] > 0 else b.T)
    )


def filter_gradient(batch: int, side: int, channels: int, taps: int, dtype: str = "float16") -> Work:
    g, image = inputs(dtype, g=(shape := (batch, side, side, channels)), image=shape)
    f, ky, kx, c, n, y, x = sc.axes(f=channels, ky=taps, kx=taps, c=channels, n=batch, y=side, x=side)
    gradient, p, reach = sc.Func("gradient"), sc.border(image, "constant"), taps // 2
    total = sc.sum(g[n, y, x, f] * p[n, y + ky - reach, x + kx - reach, c], (n, y, x))
    gradient[f, ky, kx, c] = sc.cast(total, dtype)

    def peer(g: Tensor, image: Tensor) -> Tensor:
        weights = planes(g.new_empty(channels, taps, taps, channels))
        options = None, [1, 1], [reach, reach], [1, 1], False, [0, 0], 1, [False, True, False]
        return pixels(torch.ops.aten.convolution_backward(planes(g), planes(image), weights, *options)[1])

    return Work(f"{taps}x{taps} filter gradient, {batch} x {side} x {side} x {channels}, {dtype}", gradient, peer)


def gram_matrix(rows: int, columns: int) -> Work:
    (a,), (i, j, k), gram = inputs(a=(rows, columns)), sc.axes(i=columns, j=columns, k=rows), sc.Func("gram")
    gram[i, j] = half(sc.sum(a[k, i] * a[k, j], k))
    return Work(f"Gram matrix of {rows} x {columns}", gram, lambda a: a.T @ a)


def filter_bank(frames: int, filters: int, taps: int, hop: int, dtype: str) -> Work:
    s, c = inputs(dtype, s=((frames - 1) * hop + taps,), c=(filters, taps))
    (t, f, k), bank = sc.axes(t=frames, f=filters, k=taps), sc.Func("bank")
    bank[t, f] = sc.cast(sc.sum(s[t * hop + k] * c[f, k], k), dtype)
    name = f"filter bank of {filters} x {taps}, {frames} frames, {dtype}"
    return Work(name, bank, lambda s, c: F.conv1d(s[None, None], c[:, None], stride=hop)[0].T, ("c",))


def total(rows: int, columns: int) -> Work:
    (a,), (y, x), result = inputs("float32", a=(rows, columns)), sc.axes(y=rows, x=columns), sc.Func("total")
    result[()] = sc.sum(a[y, x], (y, x))
    return Work(f"sum of {rows} x {columns}, float32", result, lambda a: a.sum(), passes=1)


def norm(name: str, shape: dict[str, int], over: str) -> Work:
    """Takes the mean and the variance over some axes, from the sums of the values and of their squares."""
    (a,), here = inputs(a=tuple(shape.values())), sc.axes(**shape)
    terms = dict(zip(over, sc.axes(**{f"r{axis}": shape[axis] for axis in over})))
    rest, along = tuple(axis for axis in here if axis.name not in over), tuple(terms.get(a.name, a) for a in here)
    mean, square, result = sc.Func("mean"), sc.Func("square"), sc.Func("norm")
    count, dims = torch.Size(shape[axis] for axis in over).numel(), [list(shape).index(axis) for axis in over]
    mean[rest] = sc.sum(a[along], tuple(terms.values())) / count
    square[rest] = sc.sum(a[along] * a[along], tuple(terms.values())) / count
    result[here] = half((a[here] - mean[rest]) / sc.sqrt(square[rest] - mean[rest] * mean[rest] + 1e-5))

    def peer(a: Tensor) -> Tensor:
        last = a.movedim(dims, list(range(-len(dims), 0)))
        return F.layer_norm(last, last.shape[-len(dims) :]).movedim(list(range(-len(dims), 0)), dims)

    return Work(f"{name} norm, {' x '.join(map(str, shape.values()))}", result, peer, passes=3 - (len(over) == 1))


def separable_block(batch: int, side: int, channels: int, filters: int) -> Work:
    """A depthwise 3x3 with ReLU, and then a 1x1."""
    shapes = {"image": (batch, side, side, channels), "taps": (channels, 3, 3, 1), "mix": (filters, 1, 1, channels)}
    image, taps, mix = inputs(**shapes)
    spread = library.conv_layer(
        image, taps, padding=1, groups=channels, layout="NHWC", then=lambda v: half(library.relu(v)), name="spread"
    )
    return Work(
        f"depthwise 3x3 and 1x1, {channels} to {filters} on {side} x {side}",
        library.conv_layer(spread, mix, layout="NHWC", then=half),
        lambda image, taps, mix: pixels(
            F.conv2d(F.conv2d(planes(image), planes(taps), padding=1, groups=channels).relu_(), planes(mix))
        ),
        ("taps", "mix"),
    )


def low_rank_block(batch: int, side: int, channels: int, rank: int, filters: int) -> Work:
    """A 3x3 layer of few filters with ReLU, and then a 1x1."""
    shapes = {"image": (batch, side, side, channels), "down": (rank, 3, 3, channels), "up": (filters, 1, 1, rank)}
    image, down, up = inputs(**shapes)
    thin = library.conv_layer(image, down, padding=1, layout="NHWC", then=lambda v: half(library.relu(v)), name="thin")
    return Work(
        f"3x3 and 1x1, {channels} to {rank} to {filters} on {side} x {side}",
        library.conv_layer(thin, up, layout="NHWC", then=half),
        lambda image, down, up: pixels(F.conv2d(F.conv2d(planes(image), planes(down), padding=1).relu_(), planes(up))),
        ("down", "up"),
    )


def products() -> list[Work]:
    shapes = [(rows, 4096, 4096) for rows in (1, 16, 128, 1024)]
    shapes += [(4096, 4096, 1024), (256, 256, 65536), *((side,) * 3 for side in (1024, 2048, 4096, 8192))]
    return [product(*shape, layout) for shape in shapes for layout in ("NT", "NN", "TN", "TT")]


def others() -> list[Work]:
    return [
        filter_gradient(32, 56, 64, 3),
        filter_gradient(32, 28, 128, 3),
        filter_gradient(32, 14, 256, 3),
        filter_gradient(32, 28, 256, 1),
        filter_gradient(32, 56, 64, 3, "float32"),
        gram_matrix(65536, 256),
        filter_bank(32768, 257, 512, 128, "float32"),
        filter_bank(32768, 257, 512, 128, "float16"),
        layer(Convolution(128, (56, 56), 128, (31, 31), (1, 1), (15, 15), (1, 1), 128), 32),
        layer(Convolution(58, (28, 28), 58, (3, 3), (1, 1), (1, 1), (1, 1), 58), 32),
        fused := separable_block(32, 56, 64, 128),
        replace(fused, name="the same as two kernels", otherwise=(("spread.feeds", False),)),
        low_rank_block(32, 56, 64, 16, 64),
        total(8192, 8192),
        norm("instance", {"z": 96, "y": 96, "x": 96, "c": 32}, "zyx"),
        norm("instance", {"n": 16, "c": 64, "y": 128, "x": 128}, "yx"),
        norm("group", {"n": 16, "y": 64, "x": 64, "g": 32, "c": 16}, "yxc"),
        norm("group", {"n": 16, "g": 32, "c": 16, "y": 64, "x": 64}, "cyx"),
        norm("layer", {"n": 32768, "c": 768}, "c"),
        norm("layer", {"n": 8192, "c": 4096}, "c"),
    ]

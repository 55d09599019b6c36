"""What the pipelines of several fields share: Gaussian weights, and borders and filters in PyTorch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]
BINOMIAL = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)


def gaussian(sigma: float, radius: int) -> tuple[float, ...]:
    bell = [math.exp(-k * k / (2 * sigma * sigma)) for k in range(-radius, radius + 1)]
    return tuple(value / sum(bell) for value in bell)


def pad(image: Tensor, radius: int, mode: str = "nearest") -> Tensor:
    """The image with a border around its last two axes. The modes have schedconv's names."""
    if mode == "reflect":  # F.pad has no mode that repeats the edge
        image = torch.cat([image[..., :radius].flip(-1), image, image[..., -radius:].flip(-1)], -1)
        return torch.cat([image[..., :radius, :].flip(-2), image, image[..., -radius:, :].flip(-2)], -2)
    mode = {"nearest": "replicate", "mirror": "reflect", "wrap": "circular", "constant": "constant"}[mode]
    return F.pad(image[None], (radius,) * 4, mode)[0]


def shifts(image: Tensor, radius: int, mode: str = "nearest") -> dict[tuple[int, int], Tensor]:
    """For each offset (dy, dx) within the radius, the view that holds image[y + dy, x + dx]."""
    (height, width), padded, span = image.shape[-2:], pad(image, radius, mode), range(2 * radius + 1)
    return {(i - radius, j - radius): padded[..., i : i + height, j : j + width] for i in span for j in span}


def separable(padded: Tensor, weights: Sequence[float] | Tensor, stride: int = 1) -> Tensor:
    """A filter along x and then y, as sums of slices, which torch.compile can fuse with their neighbours."""
    height, width = (length - len(weights) + 1 for length in padded.shape[-2:])
    rows = sum(weights[k] * padded[..., k : k + width : stride] for k in range(len(weights)))
    return sum(weights[k] * rows[..., k : k + height : stride, :] for k in range(len(weights)))

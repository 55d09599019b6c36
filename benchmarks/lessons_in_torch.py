"""The imaging lessons in PyTorch, for `torch.compile`. Each takes its lesson's module, and gives a function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Filter = Callable[[Tensor], Tensor]


def equalised(lesson: Any, device: str) -> Filter:
    def call(image: Tensor) -> Tensor:
        red, green, blue = image.int()
        luma = (77 * red + 150 * green + 29 * blue + 128) >> 8
        counts = torch.zeros(256, dtype=torch.int32, device=device).index_add(
            0, luma.ravel(), torch.ones_like(luma).ravel()
        )
        return (image + (counts.cumsum(0) * 255 // luma.numel())[luma] - luma).clamp(0, 255).byte()

    return call


def _filtered(array: Tensor, taps: Any, axis: int, mode: str, stride: int = 1) -> Tensor:
    """Taps written out, which the compiler fuses."""
    length, centre = array.shape[axis], (len(taps) - 1) // 2
    places = (torch.arange(0, length, stride, device=array.device) + d - centre for d in range(len(taps)))
    shape = -1, *[1] * (-axis - 1)
    return sum(
        array.index_select(axis, at.clamp(0, length - 1))
        * (tap if mode == "nearest" else tap * ((at >= 0) & (at < length)).view(shape))
        for tap, at in zip(taps, places)
    )


def smooth(lesson: Any, device: str) -> Filter:
    cell, depth, bell = lesson.CELL, lesson.STEPS + 2, lesson.BELL.tolist()

    def call(image: Tensor) -> Tensor:
        rows, columns = (length // cell + 2 for length in image.shape)
        padded = F.pad(image[None], (cell // 2, 2 * cell) * 2, "replicate")[0, : rows * cell, : columns * cell]
        cells = padded.reshape(rows, cell, columns, cell)
        inside = (cells * lesson.STEPS + 0.5).int() == torch.arange(depth, device=device).view(-1, 1, 1, 1, 1)
        grid = torch.stack([(inside * cells).sum((2, 4)), inside.float().sum((2, 4))])
        for axis, mode in (-3, "constant"), (-2, "nearest"), (-1, "nearest"):
            grid = _filtered(grid, bell, axis, mode)
        y, x = torch.meshgrid(*(torch.arange(n, device=device) / cell for n in image.shape), indexing="ij")
        places = torch.stack([x / (columns - 1), y / (rows - 1), image * lesson.STEPS / (depth - 1)], -1) * 2 - 1
        total, count = F.grid_sample(grid[None], places[None, None], align_corners=True)[0, :, 0]
        return total / count

    return call


def detailed(lesson: Any, device: str) -> Filter:
    curves, fine, boost = lesson.CURVES, lesson.FINE, torch.tensor(lesson.BOOST, device=device)

    def down(planes: Tensor) -> Tensor:
        taps = 1 / 8, 3 / 8, 3 / 8, 1 / 8
        return _filtered(_filtered(planes, taps, -2, "nearest", 2), taps, -1, "nearest", 2)

    def up(planes: Tensor, like: Tensor) -> Tensor:
        return F.interpolate(planes[None], scale_factor=2, mode="bilinear")[0, :, : like.shape[1], : like.shape[2]]

    def filtered(grey: Tensor, curved: Tensor, levels: int) -> Tensor:
        place, small = grey * (curves - 1), down(curved)
        curve, details = place.long().clamp(0, curves - 2), curved - up(small, grey) if levels > 1 else curved
        detail = torch.lerp(details.gather(0, curve), details.gather(0, curve + 1), place - curve)
        return detail + up(filtered(down(grey), small, levels - 1), grey) if levels > 1 else detail

    def call(image: Tensor) -> Tensor:
        grey = (0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2])[None]
        steps = (grey * ((curves - 1) * fine)).int() + torch.arange(curves - 1, -1, -1, device=device).view(
            -1, 1, 1
        ) * fine
        return (image + filtered(grey, grey + boost[steps], lesson.LEVELS) - grey).clamp(0, 1)

    return call


def blurred(lesson: Any, device: str) -> Filter:
    """PyTorch has no recurrence. Each round doubles the reach, until float32 cannot tell the rest."""
    share = lesson.SHARE

    def call(image: Tensor) -> Tensor:
        for axis in (-2, -2, -1, -1):
            first = image.narrow(axis, 0, 1)
            total = share * (image - first)
            for step in (1 << n for n in range(8)):
                moved = F.pad(total, (0, 0) * (axis == -2) + (step, 0)).narrow(axis, 0, image.shape[axis])
                total = total + (1 - share) ** step * moved
            image = (total + first).flip(axis)
        return image

    return call


def smaller(lesson: Any, device: str) -> Filter:
    scale = lesson.DOWN / lesson.UP

    def call(image: Tensor) -> Tensor:
        for axis in (-2, -1):
            length = image.shape[axis]
            centres = (torch.arange(-(-length * lesson.UP // lesson.DOWN), device=device).double() + 0.5) * scale - 0.5
            pixels = (centres - lesson.RADIUS).ceil().int() + torch.arange(int(2 * lesson.RADIUS), device=device)[
                :, None
            ]
            distances = (pixels - centres).float() / scale
            weights = (raw := distances.sinc() * (distances / 3).sinc()) / raw.sum(0)
            taps = zip(pixels.clamp(0, length - 1), weights[..., None] if axis == -2 else weights)
            image = sum(image.index_select(axis, at) * weight for at, weight in taps)
        return image

    return call


def developed(lesson: Any, device: str) -> Filter:
    matrix, tones = lesson.MATRIX.tolist(), torch.tensor(lesson.TONES, device=device)

    def call(image: Tensor) -> Tensor:
        (height, width), own = image.shape, image.float()
        raw = F.pad(own[None], (2,) * 4, "reflect")[0]
        y, x = (torch.arange(length, device=device) % 2 == 0 for length in image.shape)

        def around(*steps: tuple[int, int]) -> Tensor:
            both = ((2 + dy * sign, 2 + dx * sign) for dy, dx in steps for sign in (1, -1))
            return sum(raw[top : top + height, left : left + width] for top, left in both)

        def by_site(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
            return torch.where(y[:, None], torch.where(x, a, b), torch.where(x, c, d))

        corners = around((1, 1), (1, -1))
        beside, above, far_beside, far_above = (around(step) for step in ((0, 1), (1, 0), (0, 2), (2, 0)))
        cross = (4 * own + 2 * (beside + above) - far_beside - far_above) / 8
        row = (5 * own + 4 * beside - corners - far_beside + far_above / 2) / 8
        column = (5 * own + 4 * above - corners - far_above + far_beside / 2) / 8
        far = (6 * own + 2 * corners - 1.5 * (far_beside + far_above)) / 8
        colours = by_site(own, row, column, far), by_site(cross, own, own, cross), by_site(far, column, row, own)
        mixed = torch.stack([sum(share * colour for share, colour in zip(shares, colours)) for shares in matrix])
        return tones[mixed.int().clamp(0, lesson.WHITE)]

    return call

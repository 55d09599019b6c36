"""Lesson 19: stronger detail with no halos, by the local Laplacian filter in the fast form of Aubry and others (2014).

It builds a pyramid for each of 8 tone curves. Each pixel of each level takes its detail from the two pyramids whose
curves are centred nearest to its own brightness, which is an index that comes from data.
"""

from typing import Any

import lesson
import numpy as np
from scipy import ndimage

import schedconv as sc

CURVES, LEVELS, FINE = 8, 7, 256
DISTANCES = np.arange(-(CURVES - 1) * FINE, (CURVES - 1) * FINE + 1) / FINE
BOOST = (DISTANCES * np.exp(-(DISTANCES**2) / 2) / (CURVES - 1)).astype(np.float32)
H, W = sc.sizes("H W")
image, boost = sc.Input("image", (3, H, W), "float32"), sc.border(sc.constant(BOOST, "boost"), "nearest")
c, k, y, x = sc.axes(c=3, k=CURVES, y=H, x=W)


def halved(fine: sc.Func, name: str) -> sc.Func:
    (*rest, _, wide), tall, result = fine.axes, sc.Func(f"{name}_y"), sc.Func(name)
    y, x = sc.axes(y=(fine.shape[-2] + 1) // 2, x=(fine.shape[-1] + 1) // 2)
    taps = list(enumerate((1 / 8, 3 / 8, 3 / 8, 1 / 8), -1))
    tall[*rest, y, wide] = sum(w * sc.border(fine, "nearest")[*rest, 2 * y + d, wide] for d, w in taps)
    result[*rest, y, x] = sum(w * sc.border(tall, "nearest")[*rest, y, 2 * x + d] for d, w in taps)
    return result


def doubled(coarse: sc.Func, *at: sc.Expr) -> sc.Expr:
    (*rest, y, x), source = at, sc.border(coarse, "nearest")

    def across(row: sc.Expr) -> sc.Expr:
        return 0.75 * source[*rest, row, x // 2] + 0.25 * source[*rest, row, x // 2 - 1 + 2 * (x % 2)]

    return 0.75 * across(y // 2) + 0.25 * across(y // 2 - 1 + 2 * (y % 2))


grey, curved = sc.Func("grey"), sc.Func("curved")
grey[y, x] = 0.299 * image[0, y, x] + 0.587 * image[1, y, x] + 0.114 * image[2, y, x]
curved[k, y, x] = grey[y, x] + boost[sc.cast(grey[y, x] * ((CURVES - 1) * FINE), "int32") + (CURVES - 1 - k) * FINE]
greys, pyramids = [grey], [curved]
for level in range(1, LEVELS):
    greys.append(halved(greys[-1], f"grey{level}"))
    pyramids.append(halved(pyramids[-1], f"curved{level}"))

coarser = None
for level in reversed(range(LEVELS)):
    at, collapsed = greys[level].axes, sc.Func(f"collapsed{level}")
    place = greys[level][at] * (CURVES - 1)
    curve = sc.clamp(sc.cast(place, "int32"), 0, CURVES - 2)
    low, high = (
        pyramids[level][n, *at] - (0 if coarser is None else doubled(pyramids[level + 1], n, *at))
        for n in (curve, curve + 1)
    )
    collapsed[at] = low + (high - low) * (place - curve) + (0 if coarser is None else doubled(coarser, *at))
    coarser = collapsed

result = sc.Func("detailed")
result[c, y, x] = sc.clamp(image[c, y, x] + collapsed[y, x] - grey[y, x], 0, 1)


def prepared(planes: Any) -> Any:
    return planes


def independent(image: Any) -> Any:
    def down(plane: Any) -> Any:
        return ndimage.correlate(plane, np.outer(*[[1, 3, 3, 1]] * 2) / 64, mode="nearest", origin=-1)[::2, ::2]

    def up(plane: Any, like: Any) -> Any:
        return ndimage.zoom(plane, 2, order=1, mode="nearest", grid_mode=True)[: len(like), : like.shape[1]]

    def filtered(grey: Any, curved: list[Any], levels: int) -> Any:
        shares = [np.maximum(1 - np.abs(np.clip(grey, 0, 1) * (CURVES - 1) - k), 0) for k in range(CURVES)]
        if levels == 1:
            return sum(share * plane for share, plane in zip(shares, curved))
        small = list(map(down, curved))
        details = (share * (plane - up(less, plane)) for share, plane, less in zip(shares, curved, small))
        return sum(details) + up(filtered(down(grey), small, levels - 1), grey)

    grey = np.tensordot([0.299, 0.587, 0.114], image, 1)
    steps = (grey * (CURVES - 1) * FINE).astype(int)
    curved = [grey + BOOST[steps + (CURVES - 1 - k) * FINE] for k in range(CURVES)]
    return np.clip(image + filtered(grey, curved, LEVELS) - grey, 0, 1)


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

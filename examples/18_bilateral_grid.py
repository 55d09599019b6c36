"""Lesson 18: a blur that keeps edges, by the bilateral grid of Chen, Paris and Durand (2007).

Each cell of 8 x 8 pixels has a histogram of brightness. The blur runs over that small grid, where pixels across an edge
lie far apart, and each pixel then reads the grid at its own place and brightness.
"""

from typing import Any

import lesson
import numpy as np
from scipy import ndimage

import schedconv as sc

CELL, STEPS, BELL = 8, 8, np.float32([1, 4, 6, 4, 1])
H, W = sc.sizes("H W")
image, bell = sc.Input("image", (H, W), "float32"), sc.constant(BELL, "bell")
y, x, dy, dx, k = sc.axes(y=H, x=W, dy=CELL, dx=CELL, k=5)
part, z, row, column = sc.axes(part=2, z=STEPS + 2, row=H // CELL + 2, column=W // CELL + 2)

grid, blur_z, blur_y, blurred = map(sc.Func, ("grid", "blur_z", "blur_y", "blurred"))
pixel = sc.border(image, "nearest")[row * CELL + dy - CELL // 2, column * CELL + dx - CELL // 2]
own_bin = sc.cast(pixel * STEPS + 0.5, "int32") == z
grid[part, z, row, column] = sc.sum(sc.select(part == 0, pixel, 1), (dy, dx), where=own_bin)
blur_z[part, z, row, column] = sc.sum(bell[k] * sc.border(grid, "constant")[part, z + k - 2, row, column], k)
blur_y[part, z, row, column] = sc.sum(bell[k] * sc.border(blur_z, "nearest")[part, z, row + k - 2, column], k)
blurred[part, z, row, column] = sc.sum(bell[k] * sc.border(blur_y, "nearest")[part, z, row, column + k - 2], k)


def mix(first: sc.Expr, second: sc.Expr, share: sc.Expr) -> sc.Expr:
    return first + (second - first) * share


def sliced(part: int) -> sc.Expr:
    depth, cells = image[y, x] * STEPS, sc.border(blurred, "nearest")
    floor = sc.cast(depth, "int32")

    def across(z: sc.Expr, row: sc.Expr) -> sc.Expr:
        return mix(cells[part, z, row, x // CELL], cells[part, z, row, x // CELL + 1], x % CELL / CELL)

    low, high = (mix(across(z, y // CELL), across(z, y // CELL + 1), y % CELL / CELL) for z in (floor, floor + 1))
    return mix(low, high, depth - floor)


result = sc.Func("smooth")
result[y, x] = sliced(0) / sliced(1)


def prepared(planes: Any) -> Any:
    return planes.mean(0)


def independent(image: Any) -> Any:
    rows, columns = (length // CELL + 2 for length in image.shape)
    padded = np.pad(image, (CELL // 2, 2 * CELL), "edge")[: rows * CELL, : columns * CELL]
    places = (padded * STEPS + 0.5).astype(int), *np.indices(padded.shape) // CELL
    parts = []
    for values in (padded, 1):
        np.add.at(cells := np.zeros((STEPS + 2, rows, columns)), places, values)
        for axis, mode in enumerate(("constant", "nearest", "nearest")):
            cells = ndimage.correlate1d(cells, BELL, axis, mode=mode)
        parts.append(ndimage.map_coordinates(cells, [image * STEPS, *np.indices(image.shape) / CELL], order=1))
    return parts[0] / parts[1]


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

"""Lesson 22: from a camera's raw values to a picture, by demosaicking, a colour matrix and a tone curve.

A sensor measures one colour at each pixel, in rows of red and green and of green and blue. The filters of Malvar, He
and Cutler (2004) estimate the other two. The tone curve is a table that the pixel's value indexes.
"""

from typing import Any

import lesson
import numpy as np
from scipy import ndimage

import schedconv as sc

WHITE = 4095
MATRIX = np.float32([[1.25, -0.125, -0.125], [-0.125, 1.25, -0.125], [-0.125, -0.125, 1.25]])
TONES = np.rint(255 * np.linspace(0, 1, WHITE + 1) ** (1 / 2.2)).astype(np.uint8)
H, W = sc.sizes("H W")
image = sc.Input("image", (H, W), "uint16")
c, y, x = sc.axes(c=3, y=H, x=W)


def around(*steps: tuple[int, int]) -> sc.Expr:
    """The sum of the pixels so far to both sides."""
    raw = sc.border(image, "mirror")
    return sum(sc.cast(raw[y + dy, x + dx], "float32") + raw[y - dy, x - dx] for dy, dx in steps)


own, corners = sc.cast(image[y, x], "float32"), around((1, 1), (1, -1))
beside, above, far_beside, far_above = (around(step) for step in ((0, 1), (1, 0), (0, 2), (2, 0)))
from_cross = (4 * own + 2 * (beside + above) - far_beside - far_above) / 8
from_row = (5 * own + 4 * beside - corners - far_beside + far_above / 2) / 8
from_column = (5 * own + 4 * above - corners - far_above + far_beside / 2) / 8
from_corners = (6 * own + 2 * corners - 1.5 * (far_beside + far_above)) / 8


def by_site(red: sc.Expr, green_by_red: sc.Expr, green_by_blue: sc.Expr, blue: sc.Expr) -> sc.Expr:
    return sc.select(y % 2 == 0, sc.select(x % 2 == 0, red, green_by_red), sc.select(x % 2 == 0, green_by_blue, blue))


red, green, blue, result = map(sc.Func, ("red", "green", "blue", "developed"))
red[y, x] = by_site(own, from_row, from_column, from_corners)
green[y, x] = by_site(from_cross, own, own, from_cross)
blue[y, x] = by_site(from_corners, from_column, from_row, own)
matrix, tones = sc.constant(MATRIX, "matrix"), sc.border(sc.constant(TONES, "tones"), "nearest")
result[c, y, x] = tones[sc.cast(sum(matrix[c, n] * f[y, x] for n, f in enumerate((red, green, blue))), "int32")]


def prepared(planes: Any) -> Any:
    """What a sensor would have measured."""
    y, x = np.indices(planes.shape[1:])
    return np.rint(WHITE * planes[y % 2 + x % 2, y, x] ** 2.2).astype(np.uint16)


def independent(image: Any) -> Any:
    def filtered(quarter: Any) -> Any:
        return ndimage.correlate(image.astype(float), np.pad(quarter, (0, 2), "reflect") / 8, mode="mirror")

    row = np.array([[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]])
    cross, corners = [[0, 0, -1], [0, 0, 2], [-1, 2, 4]], [[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]]
    estimates, (y, x) = [image, *map(filtered, (row, row.T, corners, cross))], np.indices(image.shape)
    site = y % 2 * 2 + x % 2
    colours = [np.choose(each, estimates) for each in (site, np.array([4, 0, 0, 4])[site], 3 - site)]
    return TONES[np.clip(np.tensordot(MATRIX, colours, 1), 0, WHITE).astype(int)]


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

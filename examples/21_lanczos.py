"""Lesson 21: shrinking by the Lanczos filter, one axis after the other.

Where each output's window starts is worked out in floats, so it is an index from data. The weights are a Func with no
input, which the schedule computes once and keeps. `library.resize` does this for any scale.
"""

import math
from typing import Any

import lesson
import numpy as np
from PIL import Image

import schedconv as sc

UP, DOWN = 3, 5
RADIUS = 3 * DOWN / UP
H, W = sc.sizes("H W")
image = sc.Input("image", (3, H, W), "float32")
c, y, x, wide, k = sc.axes(c=3, y=(H * UP + DOWN - 1) // DOWN, x=(W * UP + DOWN - 1) // DOWN, wide=W, k=int(2 * RADIUS))


def sinc(value: sc.Expr) -> sc.Expr:
    return sc.select(value == 0, 1, sc.sin(math.pi * value) / (math.pi * value))


def window(axis: sc.Axis) -> tuple[sc.Expr, sc.Expr]:
    """The pixel that tap k of an output reads, and its weight."""
    centre = (sc.cast(axis, "float64") + 0.5) * (DOWN / UP) - 0.5
    pixel = sc.cast(sc.ceil(centre - RADIUS), "int32") + k
    distance = sc.cast(pixel - centre, "float32") * (UP / DOWN)
    raw, total, weights = (sc.Func(f"{stem}_{axis.name}") for stem in ("raw", "total", "weights"))
    raw[k, axis] = sinc(distance) * sinc(distance / 3)
    total[axis] = sc.sum(raw[k, axis], k)
    weights[k, axis] = raw[k, axis] / total[axis]
    return pixel, weights[k, axis]


(row, row_weight), (column, column_weight) = window(y), window(x)
shorter, result = sc.Func("shorter"), sc.Func("smaller")
shorter[c, y, wide] = sc.sum(row_weight * sc.border(image, "nearest")[c, row, wide], k)
result[c, y, x] = sc.sum(column_weight * sc.border(shorter, "nearest")[c, y, column], k)


def prepared(planes: Any) -> Any:
    return planes


def independent(image: Any) -> Any:
    size = [-(-length * UP // DOWN) for length in image.shape[:0:-1]]
    box = 10, 10, *(10 + length * DOWN / UP for length in size)
    planes = (Image.fromarray(np.pad(plane, 10, "edge")) for plane in image)
    return np.array([plane.resize(size, Image.Resampling.LANCZOS, box) for plane in planes])


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

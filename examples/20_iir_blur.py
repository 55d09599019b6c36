"""Lesson 20: a blur whose cost does not depend on its width, by a recursive filter in each of four directions.

Each output is a little of its input and much of the output before it. A Func that reads itself declares its type, and
its border says what comes before the first step.
"""

from typing import Any

import lesson
import numpy as np
from scipy import signal

import schedconv as sc

SHARE = 0.1
H, W = sc.sizes("H W")
c, y, x = sc.axes(c=3, y=H, x=W)
result = sc.Input("image", (3, H, W), "float32")
for name, first, (dy, dx) in (
    ("down", y == 0, (-1, 0)),
    ("up", y == H - 1, (1, 0)),
    ("right", x == 0, (0, -1)),
    ("blurred", x == W - 1, (0, 1)),
):
    pixel, result = result[c, y, x], sc.Func(name, "float32")
    before = sc.border(result, "constant")[c, y + dy, x + dx]
    result[c, y, x] = sc.select(first, pixel, SHARE * pixel + (1 - SHARE) * before)


def prepared(planes: Any) -> Any:
    return planes


def independent(image: Any) -> Any:
    for axis in (1, 1, 2, 2):
        filtered, _ = signal.lfilter([SHARE], [1, SHARE - 1], image, axis, zi=(1 - SHARE) * image.take([0], axis))
        image = np.flip(filtered, axis)
    return image


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

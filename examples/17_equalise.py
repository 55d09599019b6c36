"""Lesson 17: histogram equalisation, which takes a histogram, a running sum and a lookup.

A histogram is a sum with a condition, and the schedule turns it into one pass over the pixels. A running sum is a Func
that reads itself. The lessons from here on give no schedule, and each takes a file for your own photograph.
"""

from typing import Any

import lesson
import numpy as np

import schedconv as sc

H, W = sc.sizes("H W")
image = sc.Input("image", (3, H, W), "uint8")
c, y, x, level = sc.axes(c=3, y=H, x=W, level=256)
luma, counts, below, curve = sc.Func("luma"), sc.Func("counts"), sc.Func("below", "int64"), sc.Func("curve")
red, green, blue = (sc.cast(image[n, y, x], "int32") for n in range(3))
luma[y, x] = sc.cast((77 * red + 150 * green + 29 * blue + 128) // 256, "uint8")
counts[level] = sc.sum(1, (y, x), where=luma[y, x] == level)
below[level] = sc.border(below, "constant")[level - 1] + counts[level]
curve[level] = sc.cast(below[level] * 255 // below[255], "int32") - level

result = sc.Func("equalised")
result[c, y, x] = sc.cast(image[c, y, x] + curve[luma[y, x]], "uint8", saturate=True)


def prepared(planes: Any) -> Any:
    return np.rint(planes * 255).astype(np.uint8)


def independent(image: Any) -> Any:
    luma = (np.tensordot([77, 150, 29], image, 1) + 128) >> 8
    darker = np.searchsorted(np.sort(luma, axis=None), luma, "right")
    return np.clip(image + darker * 255 // luma.size - luma, 0, 255)


if __name__ == "__main__":
    lesson.show(result, prepared, independent)

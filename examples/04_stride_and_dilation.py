"""Lesson 4: stride and dilation.

A stride multiplies the output's index and a dilation the tap's. The compiler has no word for either: it derives
the shared tile from the indices. Watch the tile grow while the schedule stays the same.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import schedconv as sc

H, W = sc.sizes("H W")
image = sc.Input("image", (H, W), "float32")
weights = sc.Input("weights", (3, 3), "float32")
schedule = sc.Schedule().tile(y=8, x=16).stage(image, "shared", vector=1)

random = np.random.default_rng(0)
pixels, taps = (random.integers(0, 9, shape).astype(np.float32) for shape in ((50, 70), (3, 3)))

for stride, dilation in ((1, 1), (2, 1), (1, 3), (2, 3)):
    span = 2 * dilation + 1
    y, x, ky, kx = sc.axes(y=(H - span) // stride + 1, x=(W - span) // stride + 1, ky=3, kx=3)
    layer = sc.Func("layer")
    layer[y, x] = sc.sum(image[y * stride + ky * dilation, x * stride + kx * dilation] * weights[ky, kx], (ky, kx))

    kernel = sc.compile(layer, schedule)
    result = kernel(image=pixels, weights=taps)
    windows = sliding_window_view(pixels, (span, span))[::stride, ::stride, ::dilation, ::dilation]
    np.testing.assert_array_equal(result, (windows * taps).sum(axis=(2, 3)))
    tile = next(line.strip() for line in kernel.source.splitlines() if "__shared__" in line)
    print(f"stride {stride}, dilation {dilation}: output {result.shape}, {tile}")

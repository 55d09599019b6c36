"""Lesson 3: convolution against correlation.

Correlation adds the tap's offset and convolution subtracts it. A single bright pixel shows the difference:
convolution draws the filter, and correlation draws it turned half round. Neural networks correlate.
"""

import numpy as np

import schedconv as sc

H, W = sc.sizes("H W")
padded = sc.border(sc.Input("image", (H, W), "float32"), "constant")
weights = sc.Input("weights", (3, 3), "float32")
y, x, ky, kx = sc.axes(y=H, x=W, ky=3, kx=3)

correlation, convolution = sc.Func("correlation"), sc.Func("convolution")
correlation[y, x] = sc.sum(padded[y + (ky - 1), x + (kx - 1)] * weights[ky, kx], (ky, kx))
convolution[y, x] = sc.sum(padded[y - (ky - 1), x - (kx - 1)] * weights[ky, kx], (ky, kx))

impulse = np.float32([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
ramp = np.arange(1, 10, dtype=np.float32).reshape(3, 3)

# A schedule names loops and tensors, not a Func, so one serves both. The footprint follows the flip by itself.
schedule = sc.Schedule().tile(y=8, x=32).stage("image", "shared")
for func, want in ((convolution, ramp), (correlation, ramp[::-1, ::-1])):
    result = sc.compile(func, schedule)(image=impulse, weights=ramp)
    np.testing.assert_array_equal(result, want)
    print(f"{func.name}\n{result}")

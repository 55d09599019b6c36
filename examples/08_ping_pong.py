"""Lesson 8: a ResNet layer on an HD frame, with and without ping-pong.

All 64 channels of a tile do not fit shared memory, so a block takes them 8 at a time, for 16 filters. With one buffer
its threads copy a slice, wait, compute, and wait again. With two, the next slice arrives during the arithmetic.
"""

import numpy as np
import stopwatch

import schedconv as sc
from schedconv import library

H, W = sc.sizes("H W")
image, weights = sc.Input("image", (64, H, W), "float32"), sc.Input("weights", (64, 64, 3, 3), "float32")
layer = library.conv_layer(
    image, weights, sc.Input("bias", (64,), "float32"), padding=1, layout="CHW", then=library.relu
)

single = (
    sc.Schedule().tile(f=16, y=23, x=20).per_thread(f=16).slice(c=8).unroll("ky", "kx")
    .stage(image, "shared")
    .stage(weights, "global", order=(1, 2, 3, 0))  # once, in bind: the 16 weights of a tap now lie side by side
    .stage(weights, "shared")
)  # fmt: skip
SCHEDULES = {"one buffer": single, "ping-pong": single.pipeline("c_slice", 2)}

random = np.random.default_rng(0)
frame, filters, bias = (random.integers(-3, 4, shape).astype("f4") for shape in ((64, 184, 320), weights.shape, 64))
corner = frame[:, :30, :40]  # all that the simulator and the reference have time for
want = sc.reference(layer, image=corner, weights=filters, bias=bias)
for name, schedule in SCHEDULES.items():
    kernel = sc.compile(layer, schedule).bind(weights=filters, bias=bias)
    np.testing.assert_array_equal(kernel(image=corner), want)
    report = f"{name:12} right, with {kernel.source.count('__syncthreads()')} barrier(s) a slice"
    if kernel.device == "cuda":
        np.testing.assert_array_equal(kernel(image=frame)[:, :29, :39], want[:, :29, :39])
        report += f"; {stopwatch.microseconds(kernel, image=frame):.0f} microseconds for {frame.shape}"
    print(report)

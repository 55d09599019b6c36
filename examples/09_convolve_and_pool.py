"""Lesson 9: convolution, ReLU and pooling as one kernel.

Pooling keeps a quarter of what the convolution makes. Fused, a block computes the 9 x 17 activations under its 4 x 8
windows in shared memory, and only the pooled values are stored. Windows overlap, so some are computed twice.
"""

import numpy as np

import schedconv as sc
from schedconv import library

N, H, W = sc.sizes("N H W")
image, weights = sc.Input("image", (N, H, W, 16), "float32"), sc.Input("weights", (32, 3, 3, 16), "float32")
act = library.conv_layer(image, weights, padding=1, layout="NHWC", then=library.relu, name="act")
pool = library.max_pool(act, 3, stride=2, padding=1, layout="NHWC")

pooling = sc.Schedule().tile(y=4, x=8, c=32).per_thread(c=4).unroll("wy", "wx").vectorize("c")
SCHEDULES = {}
for name, start in (
    ("two kernels", pooling.on(act).tile(y=8, x=16, f=32)),
    ("one kernel", pooling.on(act).compute_at("shared")),
):
    sliced = start.per_thread(f=16).slice(c=8).unroll("ky", "kx")
    SCHEDULES[name] = sliced.stage(image, "shared").stage(weights, "shared", order=(1, 2, 3, 0)).pipeline("c_slice", 2)

random = np.random.default_rng(0)
images, filters = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((2, 32, 32, 16), weights.shape))
for name, schedule in SCHEDULES.items():
    kernel = sc.compile(pool, schedule).bind(weights=filters)
    np.testing.assert_array_equal(kernel(image=images), sc.reference(pool, image=images, weights=filters))
    print(f"{name:12} right, storing {kernel.simulate(image=images).stored['global']:7,} bytes in global memory")
print(f"\n{kernel.loops}")

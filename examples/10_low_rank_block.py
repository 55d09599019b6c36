"""Lesson 10: a grouped 3x3 layer and a 1x1 layer as one kernel.

The pair stands in for a dense 3x3 layer at a fraction of its multiply-adds, so its time goes on the array between the
two. The 1x1 layer has no halo: fused, nothing is computed twice. It takes its channels a slice at a time, and each
slice is one group of the first layer, made just before it is used.
"""

import numpy as np

import schedconv as sc
from schedconv import library

H, W = sc.sizes("H W")
image = sc.Input("image", (32, H, W), "float32")
spatial, mixing = sc.Input("spatial", (32, 8, 3, 3), "float32"), sc.Input("mixing", (32, 32, 1, 1), "float32")
grouped = library.conv_layer(image, spatial, padding=1, groups=4, layout="CHW", name="grouped")
block = library.conv_layer(grouped, mixing, layout="CHW", then=library.relu, name="block")

mix = (
    sc.Schedule().tile(f=32, y=8, x=32).per_thread(f=32).slice(c=8).place(mixing, "constant").place(spatial, "constant")
)
SCHEDULES = {
    name: start.per_thread(f=8).unroll("ky", "kx").stage(image, "shared", copy="async")
    for name, start in (
        ("two kernels", mix.stage(grouped, "shared").on(grouped).tile(f=8, y=8, x=32)),
        ("one kernel", mix.on(grouped).compute_at("shared", at="c_slice")),
    )
}
SCHEDULES["and a ring"] = SCHEDULES["one kernel"].on().pipeline("c_slice", 2)

random = np.random.default_rng(0)
shapes = {"image": (32, 24, 64), "spatial": spatial.shape, "mixing": mixing.shape}
inputs = {name: random.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}
for name, schedule in SCHEDULES.items():
    kernel = sc.compile(block, schedule)
    np.testing.assert_array_equal(kernel(**inputs), sc.reference(block, **inputs))
    run = kernel.simulate(**inputs)
    print(f"{name:12} right, moving {run.loaded['global'] + run.stored['global']:7,} bytes in global memory")

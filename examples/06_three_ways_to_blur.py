"""Lesson 6: recomputation against traffic.

A separable blur is two Funcs. Inlined, the first is computed anew for each tap of the second. In a kernel of its own,
it is computed once, but travels to global memory and back. Fused, only the rows of a tile's halo are computed twice.
"""

import numpy as np
import stopwatch

import schedconv as sc

H, W = sc.sizes("H W")
image, taps = sc.Input("image", (H, W), "float32"), sc.Input("taps", (9,), "float32")
y, x, k = sc.axes(y=H, x=W, k=9)
rows, blur = sc.Func("rows"), sc.Func("blur")
rows[y, x] = sc.sum(sc.border(image, "reflect")[y, x + k - 4] * taps[k], k)
blur[y, x] = sc.sum(sc.border(rows, "reflect")[y + k - 4, x] * taps[k], k)

tiled = sc.Schedule().tile(y=32, x=64).per_thread(y=8).unroll(k).place(taps, "parameter")
WAYS = {
    "inlined": tiled.stage(image, "shared").on(rows).inline(),
    "fused": tiled.stage(image, "shared").on(rows).compute_at("shared").per_thread(y=10).unroll(k),
    "two kernels": tiled.stage(rows, "shared").on(rows).tile(y=32, x=64).per_thread(y=8).stage(image, "shared"),
}

pixels = np.random.default_rng(0).random((128, 256), np.float32)
bell = np.array([1, 8, 28, 56, 70, 56, 28, 8, 1], np.float32) / 256
for name, schedule in WAYS.items():
    kernel = sc.compile(blur, schedule).bind(taps=bell)
    np.testing.assert_allclose(kernel(image=pixels), sc.reference(blur, image=pixels, taps=bell), rtol=1e-5)
    run = kernel.simulate(image=pixels)
    traffic = (run.loaded["global"] + run.stored["global"]) / pixels.size
    # CUDA's compiler may find that a thread's neighbouring outputs share some of these.
    products = run.loaded["shared"] / pixels.nbytes
    report = f"{name:12} for a pixel: {products:4.1f} shared reads, each for a product; {traffic:4.1f} bytes of traffic"
    if kernel.device == "cuda":
        report += (
            f"; {stopwatch.microseconds(kernel, image=np.tile(pixels, (64, 32))):4.0f} microseconds for 8192 x 8192"
        )
    print(report)

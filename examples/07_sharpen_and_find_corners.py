"""Lesson 7: two pipelines on a photograph, one kernel each.

An unsharp mask adds to a pixel its difference from a blur. Harris's detector sums products of the gradient over a
window. Each is several Funcs, and none of those reaches global memory. Give a file to use your own photograph.
"""

import sys
from pathlib import Path

import numpy as np
import photos

import schedconv as sc
from schedconv import library

H, W = sc.sizes("H W")
planes, bell = sc.Input("planes", (3, H, W), "float32"), sc.Input("bell", (9,), "float32")
blur = library.separable(planes, bell, layout="cyx", name="blur")  # reads a first pass, named blur_x
sharp = library.elementwise(lambda soft, pixel: pixel + 1.5 * (pixel - soft), blur, planes, name="sharp")
sharpening = (
    sc.Schedule().tile(y=32, x=128).per_thread(y=8, x=4).vectorize("x").place(bell, "parameter")
    .stage(planes, "shared", copy="async")  # serves the Funcs fused below too
    .on(blur).compute_at("registers").reorder("ky", "y", "x").slide("y", "ky", into="row")
    .on("blur_x").compute_at("registers", at="row").unroll("kx")
)  # fmt: skip

y, x, ky, kx = sc.axes(y=H, x=W, ky=3, kx=3)
grey, corners = sc.Func("grey"), sc.Func("corners")
grey[y, x] = 0.299 * planes[0, y, x] + 0.587 * planes[1, y, x] + 0.114 * planes[2, y, x]
gx, gy = (library.correlate(grey, sc.Input(f"sobel_{axis}", (3, 3), "float32"), name=f"g{axis}") for axis in "xy")
u, v = (sc.border(gradient, "reflect")[y + ky - 1, x + kx - 1] for gradient in (gx, gy))
xx, xy, yy = (sc.sum(product, (ky, kx)) for product in (u * u, u * v, v * v))  # three sums share one loop nest
corners[y, x] = xx * yy - xy * xy - 0.04 * (xx + yy) ** 2
detecting = sc.Schedule().tile(y=32, x=64).per_thread(y=8).place("sobel_x", "parameter").place("sobel_y", "parameter")
for func in (gx, gy, grey):
    detecting = detecting.on(func).compute_at("shared")


def run(func: sc.Func, kernel: sc.Kernel, **inputs: np.ndarray) -> np.ndarray:
    result = kernel(**inputs)
    np.testing.assert_allclose(result, sc.reference(func, **inputs), rtol=1e-4, atol=1e-3)
    print(f"{func.name}: right, from {kernel.source.count('__global__')} kernel")
    return result


sharpen, detect = sc.compile(sharp, sharpening), sc.compile(corners, detecting)
path = Path(sys.argv[1]) if sys.argv[1:] else None
photo = photos.load(path, longest_side=512 if sharpen.device == "simulator" else None)
sobel = np.outer([1, 2, 1], [-1, 0, 1]).astype(np.float32)
strength = run(corners, detect, planes=photo, sobel_x=sobel, sobel_y=sobel.T)
pictures = {
    "unsharp": run(sharp, sharpen, planes=photo, bell=np.array([1, 8, 28, 56, 70, 56, 28, 8, 1], np.float32) / 256),
    "corners": np.where(strength > 0.05 * max(strength.max(), 1), np.array([0, 1, 0])[:, None, None], photo),
}
for name, picture in pictures.items():
    photos.save(picture, output := Path("output") / f"{path.stem if path else 'portrait'}_{name}.png")
    print(f"Saved {output}.")

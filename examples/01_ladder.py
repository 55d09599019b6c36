"""Lesson 1: one algorithm, six schedules.

Sharpens a photograph with a 5x5 filter. Each rung of the ladder changes how, and none changes the answer.
"""

import argparse
from pathlib import Path

import numpy as np
import photos
import stopwatch
from numpy.typing import NDArray

import schedconv as sc

# The algorithm says what each output is.
H, W = sc.sizes("H W")
image = sc.Input("image", (H, W), "float32")
weights = sc.Input("weights", (5, 5), "float32")
y, x, ky, kx = sc.axes(y=H, x=W, ky=5, kx=5)
sharp = sc.Func("sharp")
sharp[y, x] = sc.sum(sc.border(image, "nearest")[y + ky - 2, x + kx - 2] * weights[ky, kx], (ky, kx))

# A thread for each output. It reads 25 pixels and 25 weights from global memory.
basic = sc.Schedule().tile(y=32, x=32)

# All threads want the same weight at once, which constant memory serves in one go: half the loads are gone.
constant = basic.place(weights, "constant")

# Neighbours read the same pixels, so the block copies them to shared memory once. Here each of 32x32 threads
# copies a pixel, and 28x28 of them go on to compute.
input_tile = sc.Schedule().tile(y=28, x=28).place(weights, "constant").stage(image, "shared", block="input")

# Or every thread computes, and they share out the copying of the larger input tile.
output_tile = constant.stage(image, "shared")

# The halo is another block's tile, so it is probably in the L2 cache: stage only the middle.
cached_halo = output_tile.cache_halo(image)

# Shared memory is now the bottleneck. Give a thread 2x4 outputs, slide down the rows that they need, keep each
# row in registers while it feeds every output that it reaches, and move 16 bytes at a time.
tuned = (
    sc.Schedule()
    .tile(y=16, x=128)
    .per_thread(y=2, x=4)
    .place(weights, "parameter")
    .stage(image, "shared", copy="async")
    .slide(y, ky, into="row")
    .unroll(kx)
    .stage(image, "registers", at="row")
    .vectorize(x)
)

LADDER = {
    "basic": basic,
    "constant": constant,
    "input_tile": input_tile,
    "output_tile": output_tile,
    "cached_halo": cached_halo,
    "tuned": tuned,
}


def unsharp_mask() -> NDArray[np.float32]:
    """The pixel, plus twice its difference from a blur."""
    bell = np.array([1, 4, 6, 4, 1], np.float32) / 16
    mask = -2 * np.outer(bell, bell)
    mask[2, 2] += 3
    return mask


def repeated(plane: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    """A photograph is filtered in less time than a launch takes, so for timing it is repeated to fill a square."""
    return np.ascontiguousarray(np.tile(plane, [-(-side // length) for length in plane.shape])[:side, :side])


def timed(kernel: sc.Kernel, plane: NDArray[np.float32], side: int) -> str:
    return f"{stopwatch.microseconds(kernel, image=repeated(plane, side)):6.0f} microseconds for {side} x {side}"


def traffic(kernel: sc.Kernel, plane: NDArray[np.float32]) -> str:
    loaded = {memory: count / plane.size for memory, count in kernel.simulate(image=plane).loaded.items()}
    return f"a GPU loads for a pixel, in bytes: {loaded['global']:5.1f} global, {loaded['shared']:5.1f} shared"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="an image file of your own")
    parser.add_argument("--output", type=Path, default=Path("output/sharpened.png"), help="default: %(default)s")
    parser.add_argument("--side", type=int, choices=(1024, 2048, 8192), help="of the image that is timed")
    parser.add_argument("--show", choices=LADDER, help="print this rung's CUDA and stop")
    parser.add_argument("--page", type=Path, help="also write a web page that steps through the rungs")
    options = parser.parse_args()
    kernels = {name: sc.compile(sharp, schedule).bind(weights=unsharp_mask()) for name, schedule in LADDER.items()}
    if options.show:
        print(kernels[options.show].source)
        return
    device = kernels["basic"].device
    side = options.side or (8192 if device == "cuda" else 2048)
    planes = photos.load(options.photo, longest_side=512 if device == "simulator" else None)
    if options.photo and options.output.exists() and options.output.samefile(options.photo):
        raise SystemExit(f"the result would overwrite {options.photo}; choose another --output")

    want = [sc.reference(sharp, image=plane, weights=unsharp_mask()) for plane in planes]
    if device == "cpu":
        print("There is no GPU, so these are the CPU's times. Lesson 16 climbs the ladder that suits a CPU.")
        kernels["automatic"] = sc.compile(sharp).bind(weights=unsharp_mask())
    for name, kernel in kernels.items():
        result = np.stack([kernel(image=plane) for plane in planes])
        np.testing.assert_allclose(result, want, atol=1e-5)
        costs = [timed(kernel, planes[0], side)] if device != "simulator" else []
        costs += [traffic(kernel, planes[0][:512, :512])] if device != "cuda" and name in LADDER else []
        print(f"{name:12} right   {'; '.join(costs)}", flush=True)
    photos.save(result, options.output)
    print(f"Saved {options.output}. To read a kernel, add --show tuned.")
    if options.page:
        shown = repeated(planes[0], side) if device == "cuda" else planes[0]
        kernels["tuned"].explore(options.page, name="tuned", beside=LADDER, image=shown)
        print(f"Open {options.page} in a browser, to see each directive at work.")


if __name__ == "__main__":
    main()

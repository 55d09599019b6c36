"""Lesson 16: a blur on the CPU, from plain to tuned.

The directives are those of a GPU. A block is now a task for a core, and the fastest threads are the lanes of a vector.
"""

import argparse

import numpy as np
import photos
import stopwatch

import schedconv as sc

H, W = sc.sizes("H W")
image, weights = sc.Input("image", (H, W), "float32"), sc.Input("weights", (7, 7), "float32")
y, x, ky, kx = sc.axes(y=H, x=W, ky=7, kx=7)
blur = sc.Func("blur")
blur[y, x] = sc.sum(sc.border(image, "reflect")[y + ky - 3, x + kx - 3] * weights[ky, kx], (ky, kx))

# A task for each row, and one pixel after another in it.
plain = sc.Schedule().blocks(y)

# The threads along x become lanes, so that each instruction serves 4, 8 or 16 pixels.
lanes = sc.Schedule().tile(y=24, x=2048)

# A task first copies its pixels to the core's cache, with the border filled in. The sum then needs no test.
staged = lanes.stage(image, "shared")

# A multiply-add takes about four cycles, and a core can start two in each. So it needs many sums at once.
blocked = staged.per_thread(y=3, x=32).vectorize(x)

# Loads are now the limit. Slide down the rows, so that each vector feeds all three sums that it reaches.
sliding = blocked.reorder(kx, ky).slide(y, ky, into="row").reorder(x, y)

LADDER = {"plain": plain, "lanes": lanes, "staged": staged, "blocked": blocked, "sliding": sliding, "automatic": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", choices=LADDER, help="print this rung's C and its report, and stop")
    options = parser.parse_args()
    bell = np.float32([1, 6, 15, 20, 15, 6, 1]) / 64
    mask = np.outer(bell, bell)
    kernels = {name: sc.compile(blur, schedule, device="cpu").bind(weights=mask) for name, schedule in LADDER.items()}
    if options.show:
        print(kernels[options.show].source, kernels[options.show].report(H=2048, W=2048), sep="\n")
        return

    photo = photos.load(None, longest_side=None)[0]
    large, want = np.tile(photo, (4, 4)), sc.reference(blur, image=photo, weights=mask)
    counts = sorted({1, sc.get_threads()})
    print(f"{'milliseconds':20}", *(f"{count:4} thread{'s' if count > 1 else ' '}" for count in counts))
    for name, kernel in kernels.items():
        np.testing.assert_allclose(kernel(image=photo), want, atol=1e-5)
        times = []
        for count in counts:
            sc.set_threads(count)
            times.append(stopwatch.microseconds(kernel, image=large) / 1e3)
        print(f"{name:14} right", *(f"{time:12.1f}" for time in times), flush=True)
    print(f"That was {large.shape[0]} x {large.shape[1]} pixels. To read a kernel, add --show sliding.")


if __name__ == "__main__":
    main()

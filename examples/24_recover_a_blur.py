"""Lesson 24: finding the filter that blurred a photograph, by gradient descent.

The loss is a Func with no axes, and `sc.gradient` writes its slope along each tap as another. Neighbouring pixels are
nearly alike, which makes descent slow, so the loss compares the photographs' edges.
"""

import numpy as np
import photos
from scipy import ndimage

import schedconv as sc
from schedconv import library

TAPS, SIDE, STEPS = 7, 128, 300
sharp, blurred = (sc.Input(name, (SIDE, SIDE), "float32") for name in ("sharp", "blurred"))
taps, (y, x) = sc.Input("taps", (TAPS, TAPS), "float32"), sc.axes(y=SIDE - 1, x=SIDE - 1)

guess, miss, loss = library.correlate(sharp, taps), sc.Func("miss"), sc.Func("loss")
here = sc.axes(y=SIDE, x=SIDE)
miss[here] = guess[here] - blurred[here]
loss[()] = sc.sum((miss[y + 1, x] - miss[y, x]) ** 2 + (miss[y, x + 1] - miss[y, x]) ** 2, (y, x))
d_taps = sc.gradient(loss, taps)

if __name__ == "__main__":
    photo, shake = photos.square(None, SIDE).mean(0), np.zeros((TAPS, TAPS), np.float32)
    shake[[1, 2, 3, 3, 3, 4], [1, 1, 2, 3, 4, 5]] = 1 / 6
    kernel = sc.compile((loss, d_taps)).bind(sharp=photo, blurred=ndimage.correlate(photo, shake))
    # No direction is steeper than this, which sets the length of a step.
    steepest = 2 * TAPS**2 * sum(np.sum(np.diff(photo, axis=d) ** 2) for d in (0, 1))
    found, speed = np.zeros_like(shake), np.zeros_like(shake)
    for step in range(3 if kernel.device == "simulator" else STEPS):
        value, slope = kernel(taps=found + 0.9 * speed)
        speed = 0.9 * speed - slope / steepest
        found += speed
        if step % 50 == 0:
            print(f"step {step}: loss {value:.3g}")
    print(np.round(found, 2) + 0, f"\nNo tap is off by more than {abs(found - shake).max():.1e}.")
    assert kernel.device == "simulator" or abs(found - shake).max() < 1e-3

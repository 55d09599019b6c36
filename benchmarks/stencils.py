"""Times dense float32 filters beside the card's ceilings and cupyx. Each result is checked against cupyx."""

from functools import partial

import cupy as cp
import numpy as np
from cupyx.scipy import ndimage
from timing import card, copy_microseconds
from workloads import MODES, ODD_SHAPE, SCHEDULES, SIDE, correlation

import schedconv as sc
from schedconv.runtime.cuda.timing import gpu_microseconds, multiply_adds_a_microsecond


def checked_time(taps: int, mode: str, image: cp.ndarray, weights: np.ndarray) -> float:
    kernel, out = sc.compile(correlation(taps, mode), SCHEDULES[taps]), cp.full_like(image, np.nan)
    time = gpu_microseconds(partial(kernel, image=image, weights=weights, out=out))
    want = ndimage.correlate(image, cp.asarray(weights), mode=mode)
    assert cp.abs(out - want).max() < 1e-5 * cp.abs(want).max(), f"{taps}x{taps} {mode} is wrong"
    return time


def main() -> None:
    random = cp.random.default_rng(0)
    image, odd = (random.standard_normal(shape, "float32") for shape in ((SIDE, SIDE), ODD_SHAPE))
    copy, rate = copy_microseconds(image), multiply_adds_a_microsecond()
    print(f"{card()}: copy {copy:.0f} us, peak {2 * rate / 1e6:.1f} TFLOP/s\n")
    print("| filter | limit | schedconv | share of limit | cupyx | speed-up | 8191 x 8193 | other borders |")
    print("|---" * 8 + "|")
    for taps in SCHEDULES:
        weights = random.standard_normal((taps, taps), "float32")
        ours, *others = (checked_time(taps, mode, image, weights.get()) for mode in MODES)
        ragged = checked_time(taps, MODES[0], odd, weights.get())
        peer = gpu_microseconds(partial(ndimage.correlate, image, weights, cp.empty_like(image)), samples=3, calls=1)
        limit = max(copy, SIDE * SIDE * taps * taps / rate)
        elements = [f"{taps}x{taps}", f"{limit:,.0f}", f"{ours:,.0f}", f"{limit / ours:.0%}", f"{peer:,.0f}"]
        elements += [
            f"{peer / ours:.1f}",
            f"{ragged:,.0f} ({ragged / ours:.2f})",
            f"{min(others):,.0f} to {max(others):,.0f}",
        ]
        print(f"| {' | '.join(elements)} |", flush=True)


if __name__ == "__main__":
    main()

"""Lesson 23: undoing a microscope's blur in a 3D stack, by Richardson-Lucy deconvolution with FFTs.

A step blurs the estimate, divides the observation by that, blurs the quotient backwards, and multiplies the estimate by
the result. The transforms are Funcs like any others, so the quotient and the product get no kernel of their own.
"""

from typing import Any

import numpy as np
from scipy import signal

import schedconv as sc
from schedconv import library


def step(shape: tuple[int, ...], spread: Any) -> sc.Func:
    estimate, observed = (sc.Input(name, shape, "float32") for name in ("estimate", "observed"))
    at, quotient, better = sc.axes(**dict(zip("zyx", shape))), sc.Func("quotient"), sc.Func("better")
    quotient[at] = observed[at] / sc.maximum(
        library.fft_convolve(estimate, spread, "constant", name="blurred")[at], 1e-6
    )
    better[at] = estimate[at] * library.fft_convolve(quotient, np.flip(spread), "constant", name="correction")[at]
    return better


def independent(estimate: Any, observed: Any, spread: Any, convolve: Any = signal.fftconvolve) -> Any:
    quotient = observed / convolve(estimate, spread, "same").clip(1e-6)
    return estimate * convolve(quotient, spread[::-1, ::-1, ::-1], "same")


def beads(shape: tuple[int, ...], side: int) -> tuple[Any, Any, Any]:
    """Some bright points on a dim ground, a blur that is longest in depth, and what a microscope then sees."""
    z, y, x = np.indices((side,) * 3) - side // 2
    spread = np.exp(-(z**2 / 4 + y**2 + x**2) * 40 / side**2).astype(np.float32)
    truth = 1 + 1000 * (np.random.default_rng(0).random(shape) < 1e-3).astype(np.float32)
    return truth, spread / spread.sum(), signal.fftconvolve(truth, spread / spread.sum(), "same")


if __name__ == "__main__":
    truth, spread, observed = beads((20, 40, 40), 9)
    kernel = sc.compile(step(truth.shape, spread)).bind(observed=observed)
    ours = theirs = observed
    for _ in range(3 if kernel.device == "simulator" else 30):
        ours, theirs = kernel(estimate=ours), independent(theirs, observed, spread)
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * theirs.max())
    seen, restored = (np.median(each[truth > 1]) for each in (observed, ours))
    print(f"Right. A bead of brightness {truth.max():.0f} was seen at {seen:.0f}, and is restored to {restored:.0f}.")

"""Times convolution by FFT beside SciPy's on one core, or cupyx's, with the filter's transform counted.

fourier.py {cpu,cuda} [part of a name ...]

Each result is checked. Times are in milliseconds, and the first call's, with an empty cache, in seconds. The error is
a share of the largest input times the sum of the weights' magnitudes.
"""

import argparse
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from imaging import on_cpu, seconds
from lessons import EXAMPLES

import schedconv as sc

SHAPES = {
    "63x63 on 4096 x 4096": ((4096, 4096), (63, 63)),
    "127x127 on 4096 x 4096": ((4096, 4096), (127, 127)),
    "31x31x31 on 128 x 256 x 256": ((128, 256, 256), (31, 31, 31)),
    "4,097 taps on 2^24 samples": ((1 << 24,), (4097,)),
}
Call = Callable[[], Any]


def workloads(xp: Any, peer: Any, device: str) -> Iterator[tuple[str, Call, list[Call], float]]:
    """A name, our call, the peer's, and the scale of the errors."""
    random = np.random.default_rng(0)
    for name, shapes in SHAPES.items():
        image, weights = (xp.asarray(random.random(shape, np.float32)) for shape in shapes)
        ours, *theirs = (
            partial(f, image, weights, "same") for f in (sc.signal.fftconvolve, peer.fftconvolve, peer.oaconvolve)
        )
        yield name, ours, theirs, float(weights.sum())
    image, weights = (xp.asarray(random.random((n, 2 * n), np.float32).view("complex64")) for n in (4096, 7))
    ours, theirs = (partial(module.convolve2d, image, weights, "same") for module in (sc.signal, peer))
    yield "complex64 7x7, direct", ours, [theirs], float(abs(image).max() * abs(weights).sum())

    for side in (15, 31, 63) if device == "cuda" else ():
        image, weights = (xp.asarray(random.random((n, n), np.float32)) for n in (8192, side))
        ours, theirs = (partial(module.fftconvolve, image, weights, "same") for module in (sc.signal, peer))
        yield f"{side}x{side} on 8192 x 8192", ours, [theirs], float(weights.sum())

    sys.path.insert(0, str(EXAMPLES))
    lesson = importlib.import_module("23_richardson_lucy")
    _, spread, observed = lesson.beads((128, 256, 256), 31)
    made, seen = [], xp.asarray(observed)

    def stepped() -> Any:
        made.extend(() if made else [sc.compile(lesson.step(seen.shape, spread), device=device)])
        return made[0](estimate=seen, observed=seen)

    theirs = [
        partial(lesson.independent, seen, seen, xp.asarray(spread), f) for f in (peer.fftconvolve, peer.oaconvolve)
    ]
    yield "a step of Richardson-Lucy, 31x31x31 on 128 x 256 x 256", stepped, theirs, float(seen.max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("names", nargs="*", default=[""])
    device, names = vars(parser.parse_args()).values()
    xp, package = (np, "scipy") if device == "cpu" else (importlib.import_module("cupy"), "cupyx.scipy")

    def on_gpu(call: Call) -> float:
        return importlib.import_module("timing").gpu_microseconds(call, samples=5, calls=2) / 1e3

    timed = on_cpu if device == "cpu" else on_gpu
    sc.set_threads(1)
    print(f"| work | schedconv | the faster of {package}'s | error | first call |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as os.environ["SCHEDCONV_CACHE"], sc.signal.watch(device=device):
        for name, ours, theirs, scale in workloads(xp, importlib.import_module(f"{package}.signal"), device):
            if not any(part in name for part in names):
                continue
            first, error = seconds(ours), float(abs(ours() - theirs[0]()).max()) / scale
            assert error < 1e-5, name
            own, peer = timed(ours), min(map(timed, theirs))
            print(f"| {name} | {own:.3g} | {peer:,.4g} ({peer / own:.1f}) | {error:.0e} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()

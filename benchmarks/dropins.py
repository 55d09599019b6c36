"""Times each drop-in for SciPy beside cupyx's function of that name, with the same arguments, and checks its result."""

import importlib
import statistics
import time
from functools import partial

import cupy as cp
from timing import card, copy_microseconds, extra_bytes
from workloads import SIDE

from schedconv import ndimage, signal
from schedconv.runtime.cuda.timing import gpu_microseconds

SMALL_SIDE = 512


def workloads() -> list[tuple[str, str, str, tuple[object, ...]]]:
    """A function, what it is given in words, the image's type, and the arguments after the image."""
    random = cp.random.default_rng(0)
    square, row = (random.standard_normal(shape, "float32") for shape in ((7, 7), (9,)))
    y, x = cp.ogrid[-2:3, -2:3]
    rows = [
        ("correlate", "7x7", "float32", (square,)),
        ("correlate", "7x7, NumPy weights", "float32", (square.get(),)),
        ("convolve", "7x7", "float32", (square,)),
        ("correlate1d", "9 taps, last axis", "float32", (row,)),
        ("convolve1d", "9 taps, first axis", "float32", (row, 0)),
        ("gaussian_filter", "sigma 2", "float32", (2,)),
        ("gaussian_filter", "sigma 10", "float32", (10,)),
        ("gaussian_filter1d", "sigma 2", "float32", (2,)),
        ("uniform_filter", "size 5", "float32", (5,)),
        ("uniform_filter1d", "size 5", "float32", (5,)),
        ("minimum_filter", "disc of 5x5", "float32", (None, y * y + x * x <= 5)),
        ("maximum_filter", "size 5", "float32", (5,)),
        ("maximum_filter", "size 5, uint8", "uint8", (5,)),
        ("sobel", "", "float32", ()),
        ("prewitt", "", "float32", ()),
        ("laplace", "", "float32", ()),
    ]
    try:
        importlib.import_module("cupyx.scipy.signal")
    except ImportError as error:  # it needs cuBLAS, which our extras do not install
        print(f"convolve2d and correlate2d are left out: {str(error).splitlines()[0]}\n")
        return rows
    return [
        *rows,
        ("convolve2d", "7x7, same", "float32", (square, "same")),
        ("correlate2d", "7x7", "float32", (square,)),
    ]


def checked_calls(name: str, image: cp.ndarray, arguments: tuple[object, ...]) -> tuple[partial, partial]:
    """Ours, and cupyx's, which takes weights only on the GPU."""
    ours = ndimage if name in ndimage.__all__ else signal
    peer = importlib.import_module(ours.__name__.replace("schedconv", "cupyx.scipy"))
    uploaded = [cp.asarray(argument) if hasattr(argument, "shape") else argument for argument in arguments]
    calls = partial(getattr(ours, name), image, *arguments), partial(getattr(peer, name), image, *uploaded)
    got, want = (call() for call in calls)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{name} gives {got.dtype} {got.shape}"
    assert cp.abs(got.astype("float32") - want).max() <= 1e-5 * float(cp.abs(want).max()), f"{name} is wrong"
    return calls


def wall_microseconds(calls: tuple[partial, ...], burst: int = 200) -> list[float]:
    """Until the GPU has finished. The calls take turns, so that a busy moment on the host falls on both."""

    def timed(call: partial) -> float:
        start = time.perf_counter()
        for _ in range(burst):
            call()
        cp.cuda.Device().synchronize()
        return (time.perf_counter() - start) * 1e6 / burst

    return [statistics.median(times) for times in zip(*([timed(call) for call in calls] for _ in range(7)))]


def images(side: int) -> dict[str, cp.ndarray]:
    elements = cp.random.default_rng(1).random((side, side), "float32")
    return {"float32": elements - 0.5, "uint8": (elements * 255).astype("uint8")}


def from_the_host() -> None:
    """NumPy in and NumPy out, beside cupyx between CuPy's own copies."""
    image, peer = images(SIDE // 2)["float32"].get(), importlib.import_module("cupyx.scipy.ndimage")
    calls = partial(ndimage.gaussian_filter, image, 2), lambda: peer.gaussian_filter(cp.asarray(image), 2).get()
    assert abs(calls[0]() - calls[1]()).max() < 1e-5
    ours, theirs = (each / 1e3 for each in wall_microseconds(calls, 3))
    print(f"\nA Gaussian of a NumPy array of {image.shape}: {ours:.1f} ms, and {theirs:.1f} by cupyx", flush=True)


def main() -> None:
    print(card())
    from_the_host()
    rows = workloads()
    print(f"\n{SMALL_SIDE} x {SMALL_SIDE}: wall time a call over a burst, in microseconds\n")
    print("| function | given | schedconv | cupyx | speed-up |\n" + "|---" * 5 + "|")
    small, large = images(SMALL_SIDE), images(SIDE)
    for name, given, dtype, arguments in rows:
        calls = checked_calls(name, small[dtype], arguments)
        ours, peer = wall_microseconds(calls)
        print(f"| {name} | {given} | {ours:.1f} | {peer:.1f} | {peer / ours:.1f} |", flush=True)

    copy = copy_microseconds(large["float32"])
    print(f"\n{SIDE} x {SIDE}: GPU time in microseconds; a float32 copy takes {copy:.0f}\n")
    print(
        "| function | given | schedconv | cupyx | speed-up | MB beyond the result | cupyx's MB |\n" + "|---" * 7 + "|"
    )
    for name, given, dtype, arguments in rows:
        calls = checked_calls(name, large[dtype], arguments)
        ours, peer = gpu_microseconds(calls[0]), gpu_microseconds(calls[1], samples=3, calls=1)
        memory = " | ".join(f"{extra_bytes(call) / 1e6:.0f}" for call in calls)
        print(f"| {name} | {given} | {ours:,.0f} | {peer:,.0f} | {peer / ours:.1f} | {memory} |", flush=True)


if __name__ == "__main__":
    main()

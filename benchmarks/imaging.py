"""Times ranks, morphology, interpolation, scans and recursive filters on 4096 x 4096, beside their peers.

imaging.py {cpu,cuda} [part of a name ...]

The peer is SciPy on one core, with OpenCV for the medians, or else cupyx. Each result is checked against the peer's.
Every call makes its own result. Times are in milliseconds, and the first call's, with an empty cache, in seconds.
"""

import argparse
import importlib
import os
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.signal

import schedconv as sc
from schedconv import library

SIDE = 4096
SOS, TAPS = (
    scipy.signal.butter(4, 0.2, output="sos").astype("float32"),
    scipy.signal.firwin(96, 1 / 3).astype("float32"),
)


class Work(NamedTuple):
    name: str
    call: Callable[[Any], Any]  # of a `Peer`


class Peer(NamedTuple):
    ndimage: Any
    signal: Any
    cumsum: Callable[..., Any]
    histogram: Callable[[Any], Any]
    table: Callable[[Any], Any] = np.asarray  # puts coefficients or a structure where this side wants them


def workloads(xp: Any) -> Iterator[Work]:
    random = np.random.default_rng(0)
    floats = xp.asarray(random.random((SIDE, SIDE), np.float32))
    images, square = {"float32": floats, "uint8": (floats * 256).astype("uint8")}, np.ones((3, 3), bool)
    grid = np.indices((SIDE, SIDE), np.float32)
    places, mask = xp.asarray(grid + 20 * np.sin(grid[::-1] / 100)), floats > 0.1

    def of(module: str, function: str, *arguments: Any, **options: Any) -> Callable[[Peer], Any]:
        @cache
        def call(peer: Peer) -> Callable[[], Any]:
            given = (peer.table(each) if type(each) is np.ndarray else each for each in arguments)
            return partial(getattr(getattr(peer, module), function), *given, **options)

        return lambda peer: call(peer)()

    for dtype, image in images.items():
        for n in (3, 5, 7, 15):
            yield Work(f"median {n}x{n}, {dtype}", of("ndimage", "median_filter", image, n, mode="nearest"))
    yield Work("binary_erosion 3x3", of("ndimage", "binary_erosion", mask, square))
    yield Work("grey_opening 15", of("ndimage", "grey_opening", floats, 15))
    for order, word in (3, "cubic"), (1, "linear"):
        yield Work(f"{word} zoom by 2", of("ndimage", "zoom", floats, 2, order=order, mode="mirror"))
        yield Work(f"{word} rotate", of("ndimage", "rotate", floats, 30, order=order))
    yield Work("linear map_coordinates", of("ndimage", "map_coordinates", floats, places, order=1))
    for axis, word in (1, "rows"), (0, "columns"):
        yield Work(f"running sum along {word}", partial(lambda axis, peer: peer.cumsum(floats, axis), axis))
    yield Work("sosfilt along rows", of("signal", "sosfilt", SOS, floats))
    yield Work("sosfilt of one signal", of("signal", "sosfilt", SOS, floats.ravel()))
    yield Work("upfirdn 3/2, 96 taps", of("signal", "upfirdn", TAPS, floats, 3, 2))
    yield Work("histogram of bytes", lambda peer: peer.histogram(images["uint8"]))


def ours(device: str) -> Peer:
    @cache
    def kernel(axis: int | None) -> sc.Kernel:
        image = sc.Input("image", sc.sizes("H W"), "uint8" if axis is None else "float32")
        return sc.compile(library.histogram(image) if axis is None else library.cumsum(image, axis), device=device)

    return Peer(sc.ndimage, sc.signal, lambda a, axis: kernel(axis)(image=a), lambda a: kernel(None)(image=a))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def on_cpu(call: Callable[[], Any]) -> float:
    """The least of as many calls as fit in a second."""
    times = [seconds(call)]
    while sum(times) < 1:
        times.append(seconds(call))
    return min(times) * 1e3


def host_bytes(call: Callable[[], Any]) -> int:
    tracemalloc.start()
    result, (_, peak) = call(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak - result.nbytes


def in_opencv(work: Work) -> Callable[[], Any] | None:
    import cv2

    cv2.setNumThreads(1)
    if not re.match("median ([35]x|.*uint8)", work.name):
        return None
    medians = type("OpenCV", (), {"median_filter": lambda image, n, mode: cv2.medianBlur(image, n)})
    return partial(work.call, Peer(medians, None, None, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("names", nargs="*", default=[""])
    options = parser.parse_args()
    xp, package = (np, "scipy") if options.device == "cpu" else (importlib.import_module("cupy"), "cupyx.scipy")
    modules = (importlib.import_module(f"{package}.{name}") for name in ("ndimage", "signal"))
    peer, own = Peer(*modules, xp.cumsum, lambda a: xp.bincount(a.ravel()), xp.asarray), ours(options.device)
    timed, extra_bytes = on_cpu, host_bytes
    if options.device == "cuda":
        from timing import card, extra_bytes, gpu_microseconds

        def timed(call: Callable[[], Any]) -> float:
            return gpu_microseconds(call, samples=5, calls=2) / 1e3

        print(card())
    sc.set_threads(1)
    print(f"| call | schedconv | {package} | OpenCV | first call | MB beyond the result |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as os.environ["SCHEDCONV_CACHE"], sc.ndimage.watch(device=options.device):
        for work in (work for work in workloads(xp) if any(name in work.name for name in options.names)):
            call, theirs, wanted = partial(work.call, own), partial(work.call, peer), []
            first, once = seconds(call), seconds(lambda: wanted.append(theirs()))  # noqa: B023
            # A few places of a warp lie within a rounding error of the edge.
            assert (xp.abs(call().astype(float) - wanted[0]) > 1e-3 * float(wanted.pop().max())).mean() < 1e-6, (
                work.name
            )
            others = [once * 1e3 if xp is np and once > 1 else timed(theirs)]
            others.append(timed(opencv) if xp is np and (opencv := in_opencv(work)) else 0)
            took = timed(call)
            cells = " | ".join(
                f"{each:{',.0f' if each > 999 else '.3g'}} ({each / took:.1f})" if each else "" for each in others
            )
            print(f"| {work.name} | {took:.3g} | {cells} | {first:.1f} | {extra_bytes(call) / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()

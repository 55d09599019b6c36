"""Times the imaging lessons, with no schedule, on a photograph of 2560 x 1536. Each result is checked.

lessons.py {cpu,cuda} [part of a name ...]

On one core the peer is Halide, under the better of two automatic schedulers. On a GPU it is `torch.compile`.
Times are in milliseconds.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import schedconv as sc

EXAMPLES = Path(__file__).parents[1] / "examples"
LESSONS = "17_equalise", "18_bilateral_grid", "19_local_laplacian", "20_iir_blur", "21_lanczos", "22_demosaic"


def loaded(names: list[str], height: int, width: int) -> Iterator[tuple[ModuleType, Any]]:
    """Each lesson with its input, which is the portrait, repeated."""
    sys.path.insert(0, str(EXAMPLES))
    planes = np.tile(importlib.import_module("photos").load(None), (1, 3, 5))[:, :height, :width].copy()
    for lesson in (importlib.import_module(each) for each in LESSONS if any(name in each for name in names)):
        yield lesson, lesson.prepared(planes)


def check(got: Any, want: Any) -> None:
    np.testing.assert_allclose(got, want, rtol=0, atol=1 if want.dtype == np.uint8 else 1e-3)


def on_cpu(lesson: ModuleType, image: Any) -> tuple[float, float]:
    os.environ["HL_NUM_THREADS"] = "1"
    import lessons_in_halide
    from cpu import race

    sc.set_threads(1)
    kernel = sc.compile(lesson.result, device="cpu")
    calls = {"schedconv": partial(kernel, image=image, out=(got := kernel(image=image)))}
    for number, call in enumerate(lessons_in_halide.calls(lesson, image, np.empty_like(got))):
        # Halide extends only the input, and not each stage.
        check(call()[..., 400:-400, 400:-400], got[..., 400:-400, 400:-400])
        calls[str(number)] = call
    times = race(calls, 1)
    return times.pop("schedconv"), min(times.values())


def on_gpu(lesson: ModuleType, image: Any) -> tuple[float, float]:
    import lessons_in_torch
    import torch
    from timing import gpu_microseconds

    image, peer = torch.from_numpy(image).cuda(), getattr(lessons_in_torch, lesson.result.name)(lesson, "cuda")
    calls = partial(sc.compile(lesson.result, device="cuda"), image=image), partial(torch.compile(peer), image)
    check(*(call().cpu().numpy() for call in calls))
    return gpu_microseconds(calls[0]) / 1e3, gpu_microseconds(calls[1]) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("names", nargs="*", default=[""])
    options = parser.parse_args()
    measure, peer = (on_cpu, "Halide") if options.device == "cpu" else (on_gpu, "torch.compile")
    print(f"| lesson | schedconv | {peer} |\n|---|---|---|")
    for lesson, image in loaded(options.names, 1536, 2560):
        own, theirs = measure(lesson, image)
        print(f"| {lesson.__name__} | {own:.3g} | {theirs:.3g} ({theirs / own:.2f}) |", flush=True)


if __name__ == "__main__":
    main()

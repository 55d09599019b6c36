"""Runs an imaging lesson on a photograph: checks it against its independent version, times it and saves the picture."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import photos
from stopwatch import microseconds

import schedconv as sc


def show(func: sc.Func, prepared: Callable[[Any], Any], independent: Callable[[Any], Any]) -> None:
    """`prepared` makes the input `image` of the photograph's planes."""
    kernel, path = sc.compile(func), Path(sys.argv[1]) if sys.argv[1:] else None
    image = prepared(photos.load(path, longest_side=256 if kernel.device == "simulator" else None))
    result = kernel(image=image)
    white = 255 if result.dtype == np.uint8 else 1
    np.testing.assert_allclose(result, independent(image), rtol=0, atol=1 if white == 255 else 1e-3)
    timed = "" if kernel.device == "simulator" else f", in {microseconds(kernel, image=image):,.0f} microseconds"
    print(f"{func.name}: right{timed}. For a GPU, its schedule is\n{kernel.schedule}")
    output = Path("output") / f"{path.stem if path else 'portrait'}_{func.name}.png"
    photos.save(np.broadcast_to(result / white, (3, *result.shape[-2:])), output)
    print(f"Saved {output}.")

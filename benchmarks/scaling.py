"""How the compiler's time and memory grow with each size of an algorithm or a model. It needs no GPU."""

import os
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import schedconv as sc
from schedconv import library

IMAGE = sc.Input("image", (1000, 1000), "float32")


def chain(stages: int = 3, taps: int = 3, pixels: int = 10**6) -> sc.Func:
    """Filters along the rows and the columns in turn."""
    image = sc.Input("image", (pixels // 1000, 1000), "float32")
    weights = sc.Input("weights", (taps,), "float32")
    y, x, k = sc.axes(y=image.shape[0], x=image.shape[1], k=taps)
    func: sc.Input | sc.Func = image
    for n in range(stages):
        behind, func, step = sc.border(func, "nearest"), sc.Func(f"stage{n}"), k - taps // 2
        func[y, x] = sc.sum(weights[k] * (behind[y + step, x] if n % 2 else behind[y, x + step]), k)
    return func


def median(elements: int) -> sc.Func:
    side = round(elements**0.5)
    (y, x, wy, wx), func = sc.axes(y=1000, x=1000, wy=side, wx=side), sc.Func("median")
    func[y, x] = sc.median(sc.border(IMAGE, "nearest")[y + wy - side // 2, x + wx - side // 2], (wy, wx))
    return func


def lookup(elements: int) -> sc.Func:
    table = sc.border(sc.constant(np.arange(elements, dtype=np.float32), "table"), "nearest")
    return library.elementwise(lambda value: table[sc.cast(value, "int32")], IMAGE)


def model(nodes: int) -> tuple[sc.Func, ...]:
    """Residual layers, of three nodes each."""
    made, weights = [], numpy_helper.from_array(np.ones((16, 16, 3, 3), np.float32), "weights")
    for n in range(nodes // 3):
        made.append(helper.make_node("Conv", [f"x{n}", "weights"], [f"conv{n}"], pads=[1] * 4))
        made.append(helper.make_node("Add", [f"conv{n}", f"x{n}"], [f"sum{n}"]))
        made.append(helper.make_node("Relu", [f"sum{n}"], [f"x{n + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (1, 16, 56, 56))] for n in (0, nodes // 3)]
    whole = helper.make_model(
        helper.make_graph(made, "chain", *ends, [weights]), opset_imports=[helper.make_opsetid("", 17)]
    )
    return sc.onnx.load(whole, "float16", device="simulator").outputs


SIZES: dict[str, tuple[int, Callable[[int], Any]]] = {  # each with its usual value
    "stages": (3, lambda count: chain(stages=count)),
    "taps": (3, lambda count: chain(taps=count)),
    "pixels": (10**6, lambda count: chain(pixels=count)),
    "elements of a median": (25, median),
    "elements of a constant": (65_536, lookup),
    "points of an FFT": (1000, lambda length: library.fft(sc.Input("lines", (64, length), "complex64"))),
    "nodes of a model": (60, model),
}


def cuda_text(make: Callable[[int], Any], count: int) -> str:
    """On the automatic schedule, and with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["SCHEDCONV_CACHE"]:
        return sc.compile(make(count), device="simulator").source


def cost(make: Callable[[int], Any], count: int) -> str:
    began = time.process_time()
    cuda_text(make, count)
    seconds = time.process_time() - began
    tracemalloc.start()  # on a run of its own, since tracing is slow
    cuda_text(make, count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.2f} s, {peak / 1e6:.1f} MB"


def main(*words: str) -> None:
    cuda_text(model, 3)  # for the imports
    print("| of | usual | 10 times as many | 100 times |\n|---|---|---|---|")
    for name, (count, make) in SIZES.items():
        if all(word in name for word in words):
            print(f"| {count:,} {name} | {' | '.join(cost(make, count * n) for n in (1, 10, 100))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How the compiler's time and memory grow with the stages, taps and pixels of an algorithm. It needs no GPU."""

import os
import tempfile
import time
import tracemalloc

import schedconv as sc

USUAL = {"stages": 3, "taps": 3, "pixels": 10**6}


def compile_chain(stages: int, taps: int, pixels: int) -> str:
    """Filters along the rows and the columns in turn, on their automatic schedule and with an empty cache."""
    image = sc.Input("image", (pixels // 1000, 1000), "float32")
    weights = sc.Input("weights", (taps,), "float32")
    y, x, k = sc.axes(y=image.shape[0], x=image.shape[1], k=taps)
    func: sc.Input | sc.Func = image
    for n in range(stages):
        behind, func, step = sc.border(func, "nearest"), sc.Func(f"stage{n}"), k - taps // 2
        func[y, x] = sc.sum(weights[k] * (behind[y + step, x] if n % 2 else behind[y, x + step]), k)
    with tempfile.TemporaryDirectory() as os.environ["SCHEDCONV_CACHE"]:
        return sc.compile(func, device="simulator").source


def cost(**shape: int) -> str:
    began = time.process_time()
    compile_chain(**shape)
    seconds = time.process_time() - began
    tracemalloc.start()  # on a run of its own, since tracing is slow
    compile_chain(**shape)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.2f} s, {peak / 1e6:.1f} MB"


def main() -> None:
    compile_chain(**USUAL)  # for the imports
    print("| of | usual | 10 times as many | 100 times |\n|---|---|---|---|")
    for name, count in USUAL.items():
        costs = (cost(**USUAL | {name: count * factor}) for factor in (1, 10, 100))
        print(f"| {count:,} {name} | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()

"""Tunes each workload, and times its hand, automatic and tuned schedules in turn with one stopwatch."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from typing import Any

import pipeline_workloads
import random_pipelines
import workloads
from layer_schedules import HALF
from layer_workloads import SHAPES

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import by_name, told_sizes
from schedconv.runtime.bench import Bench, steady_inputs

ROUNDS = 5
# By name: the algorithm, its hand schedule, and the shape of its image if that is not fixed.
WORKLOADS = {
    **{f"{n}x{n}": (workloads.correlation(n), hand, (workloads.SIDE,) * 2) for n, hand in workloads.SCHEDULES.items()},
    **{name: (work.func, work.schedule, work.shape) for name, work in pipeline_workloads.WORKLOADS.items()},
    **{name: (shape.func("float16"), HALF[name], None) for name, shape in SHAPES.items()},
}


def workload(name: str) -> tuple[Any, sc.Schedule, dict[str, tuple[int, ...]]]:
    """A number is the seed of a random pipeline, whose plain kernels stand for a hand schedule."""
    if name.isdigit():
        outputs, shapes = random_pipelines.draw(int(name))
        return outputs, random_pipelines.plain_schedule(outputs), shapes
    func, by_hand, shape = WORKLOADS[name]
    return func, by_hand, {"image": shape} if shape else {}


def row(name: str, seconds: float) -> list[str]:
    func, by_hand, shapes = workload(name)
    sizes = told_sizes(pipeline := pipeline_of(func), shapes)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCHEDCONV_RECORDS"] = folder
        kernels = [sc.compile(func, schedule, sizes=by_name(sizes)) for schedule in (by_hand, None)]
        start = time.monotonic()
        found = sc.tune(func, sizes=by_name(sizes), seconds=seconds)
        taken = time.monotonic() - start
        settings = found.path and json.loads(found.path.read_text())["settings"]
    print(name, found.schedule, settings, *found.problems, sep="\n  ", file=sys.stderr)
    bench = Bench(pipeline, sizes, found.kernel._code.target.timing())
    kernels = [bench.bind(kernel, steady_inputs(kernel.schedule)) for kernel in (*kernels, found.kernel)]
    rounds = [[bench.microseconds(kernel) for kernel in kernels] for _ in range(ROUNDS)]
    hand, automatic, tuned = map(statistics.median, zip(*rounds))
    times = [f"{each:,.1f}" for each in (hand, automatic, tuned)]
    counts = " / ".join(map(str, found.counts.values()))
    return [*times, f"{automatic / hand:.2f}", f"{tuned / hand:.2f}", counts, f"{taken:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The workloads are: {'; '.join(WORKLOADS)}.")
    parser.add_argument("names", nargs="*", help="or seeds of random pipelines (default: all that have names)")
    parser.add_argument("--seconds", type=float, default=60, help="for each (default: 60)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS and not name.isdigit()]:
        parser.error(f"unknown workload {unknown[0]!r}; --help lists them")
    from timing import card

    print(f"{card()}, microseconds\n")
    ratios = "automatic over hand | tuned over hand"
    print(f"| work | hand | automatic | tuned | {ratios} | ranked / pruned / refused / wrong | seconds |")
    print("|---" * 8 + "|")
    for name in options.names or WORKLOADS:
        try:
            elements = row(name, options.seconds)
        except Exception as error:
            traceback.print_exc()
            elements = [f"failed: {type(error).__name__}"]
        print(f"| {name} | {' | '.join(elements)} |", flush=True)


if __name__ == "__main__":
    main()

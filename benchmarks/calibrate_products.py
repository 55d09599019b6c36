"""Times several cuts of each of some products on tensor cores, and fits their cost model or ranks with it.

calibrate_products.py measure SEED COUNT FILE   so many layers of published models, their gradients, and products
calibrate_products.py fit FILE...               prints the constants, and how a fit to half of the work ranks the rest
calibrate_products.py rank FILE...              how the present constants rank
"""

import json
import multiprocessing
import statistics
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from schedconv.analysis.cards import find_card
from schedconv.ir.hardware import ARCHS
from schedconv.search.auto.choices import Goal
from schedconv.search.auto.tensor.pace import RING_RATES, Pace, RingRates

CYCLES_A_MICROSECOND = 1755
GOAL = Goal(ARCHS["sm_90"], find_card("H200"))
Timings = list[tuple[Pace, float]]  # of one piece of work


def timed(number: int) -> list[dict[str, Any]]:
    import contractions
    import torch

    from schedconv.lang.algorithm.pipeline import pipeline_of
    from schedconv.search.auto import Designer
    from schedconv.search.auto.pixel_sums import PixelSum
    from schedconv.search.auto.products import find_pixel_sum, find_product
    from schedconv.search.auto.tensor.layer import Layer
    from schedconv.search.auto.tensor.summed import cuts_of
    from schedconv.search.auto.tensor.tiles import streams_of

    work = contractions.works[number]
    designer = Designer(pipeline_of(work.func), GOAL)
    design, (member, *others) = designer.design(), designer.study(True).kinds
    choice = next((each for each in design.choices.items() if each[0].endswith((".tile", ".cut"))), None)
    if not choice or others or "tensorize" not in str(design.schedule):
        return []
    if summed := find_pixel_sum(member.definition):
        paces = [cut.pace(of) for of in [PixelSum(summed, GOAL)] for cut in cuts_of(of)]
    else:
        paces = [each.pace(of) for of in [Layer(find_product(member.definition), GOAL)] for each in streams_of(of)]
    with contractions.turn:
        bound, sets = contractions.make_inputs(work)
    rows = []
    for n, pace in zip(choice[1].options, paces):
        kernel = contractions.built(work, designer.design({choice[0]: n}).schedule).bind(**bound)
        kernel(**sets[0])
        watch = contractions.captured(kernel, sets)
        with contractions.turn:
            rows.append({"work": work.name, "microseconds": watch(), "pace": pace._asdict()})
            del watch
            torch.cuda.empty_cache()  # each graph has a pool of its own
    return rows


def measure(seed: str, count: str, path: str) -> None:
    import contraction_workloads as workloads
    import contractions
    import gradient_workloads
    import model_layers

    shapes = model_layers.draw(int(seed), int(count))
    contractions.works += [workloads.layer(shape, batch) for shape in shapes for batch in (1, 32)]
    contractions.works += [work for shape in shapes for work in gradient_workloads.gradients(str(shape), shape, 32)]
    contractions.works += workloads.products()
    contractions.turn = multiprocessing.Lock()
    with multiprocessing.get_context("fork").Pool() as pool:
        rows = [row for each in pool.map(timed, range(len(contractions.works)), 1) for row in each]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(paths: tuple[str, ...]) -> list[Timings]:
    found: dict[tuple[str, str], Timings] = {}
    for path in paths:
        for row in map(json.loads, Path(path).read_text().splitlines()):
            found.setdefault((path, row["work"]), []).append((Pace(**row["pace"]), row["microseconds"]))
    return [timings for timings in found.values() if len(timings) > 1]


def predicted(timings: Timings, rates: RingRates) -> np.ndarray:
    return np.array([pace.cycles(GOAL, rates) for pace, _ in timings]) / CYCLES_A_MICROSECOND


def fitted(works: list[Timings]) -> RingRates:
    """What counts most is the order of the quick cuts of one piece of work, and less the level of all its times."""
    start = np.log(list(asdict(RING_RATES).values()))

    def misses(logs: np.ndarray) -> np.ndarray:
        rates, parts = RingRates(*map(float, np.exp(logs))), [0.05 * (logs - start)]
        for timings in works:
            times = np.array([time for _, time in timings])
            off, weights = np.log(predicted(timings, rates) / times), np.maximum(times.min() / times, 0.3) ** 1.5
            parts.append((off - 0.7 * np.average(off, weights=weights)) * weights)
        return np.concatenate(parts)

    return RingRates(*map(float, np.exp(least_squares(misses, start, loss="soft_l1", f_scale=0.05, ftol=1e-4).x)))


def rank(works: list[Timings], rates: RingRates) -> None:
    picks, errors = [], []
    for timings in works:
        times, guesses = np.array([time for _, time in timings]), predicted(timings, rates)
        picks.append(times[guesses.argmin()] / times.min())
        errors += list(abs(guesses / times - 1))
    print(
        f"{len(errors)} cuts of {len(works)} products: median error {np.median(errors):.0%}; the pick takes "
        f"{statistics.geometric_mean(picks):.2f} of the best's time, in 9 of 10 at most {np.quantile(picks, 0.9):.2f}"
    )


def main(action: str, *arguments: str) -> None:
    if action == "measure":
        return measure(*arguments)
    works = read(arguments)
    if action == "fit":
        print({name: float(f"{value:.3g}") for name, value in asdict(fitted(works)).items()})
    rank(*((works[1::2], fitted(works[::2])) if action == "fit" else (works, RING_RATES)))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Times many tilings of many kernels, and fits the cost model's constants to them.

calibrate.py measure FILE SECONDS FIRST   needs a GPU; the random pipelines' seeds start at FIRST
calibrate.py fit FILE...                  prints the constants for `analysis/estimate.py`
calibrate.py rank FILE...                 tells how well those that are there rank the tilings
calibrate.py tuner FILE...                the same with the tuner's counts, which are of lowered kernels
"""

import json
import multiprocessing
import random
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pipeline_workloads
import random_pipelines
import workloads
from layer_workloads import SHAPES, Shape
from scipy.optimize import least_squares
from scipy.stats import spearmanr

import schedconv as sc
from schedconv.analysis.cards import Card, find_card
from schedconv.analysis.estimate import RATES, Load, Rates, microseconds
from schedconv.analysis.load import load_of
from schedconv.codegen.variants import Variants
from schedconv.ir.hardware import ARCHS
from schedconv.lang.algorithm.pipeline import Pipeline, pipeline_of, sizes_of
from schedconv.lang.algorithm.shapes import by_name, shape_of, told_sizes
from schedconv.runtime.code import Code
from schedconv.runtime.cuda.nvrtc import usage_of_kernels
from schedconv.runtime.devices import usable_target
from schedconv.search.auto import Designer
from schedconv.search.auto.choices import Choices, Goal
from schedconv.search.auto.fitting import joined
from schedconv.search.auto.stencils.blocks import Tiling
from schedconv.search.auto.stencils.directives import stencil_schedule
from schedconv.search.auto.stencils.fusion import Fuser
from schedconv.search.auto.stencils.group import Group
from schedconv.search.auto.stencils.sketch import Sketch
from schedconv.search.auto.stencils.tiling import CHANGES, first_tiling, is_usual

ARCH = ARCHS["sm_90"]
REAL = ("Harris", "non-local means", "polyphase resampling", "stencil chain", "pyramid interpolation", "wave step")
PLANAR = {"planar 5x5": Shape(48, 80, 64, 64, 80, 5, 1, 2, 80), "planar 7x7": Shape(64, 128, 28, 28, 128, 7, 1, 3, 128)}
NAMED = (
    *REAL,
    *PLANAR,
    *(f"{n}x{n}" for n in workloads.SCHEDULES),
    *pipeline_workloads.WORKLOADS,
    "depthwise_3x3",
    "depthwise_7x7",
)
TILINGS = 24, 8  # of each kernel of a named pipeline, and of a random one
KERNELS = 3  # of each pipeline
SLOWEST = 1.7  # by the model, over its best
MOST_ERROR = 0.01  # of the largest value, which allows a level of an 8-bit image
gpu: Any = None  # a lock


def workload(name: str) -> tuple[Any, dict[str, tuple[int, ...]]]:
    if name.isdigit():
        return random_pipelines.draw(int(name))
    if name in REAL:
        from real_pipelines import PIPELINES

        return PIPELINES[name].build(PIPELINES[name].shapes), PIPELINES[name].shapes
    if work := pipeline_workloads.WORKLOADS.get(name):
        return work.func, {"image": work.shape}
    if name in PLANAR:
        return PLANAR[name].func("float32"), {}
    if name in SHAPES:
        return SHAPES[name].func("float16"), {}
    return workloads.correlation(int(name.partition("x")[0])), {"image": (workloads.SIDE,) * 2}


@cache
def studied(name: str, card: Card) -> Designer:
    outputs, shapes = workload(name)
    return Designer(pipeline := pipeline_of(outputs), Goal(ARCH, card, told_sizes(pipeline, shapes)))


@cache
def weighed(name: str, card: Card) -> tuple[Fuser, list[Sketch]]:
    """The search for a pipeline's kernels, and the best of each group that it weighed: the chosen ones first."""
    designer = studied(name, card)
    chosen = sorted(designer.design().sketches, key=lambda sketch: -sketch.microseconds)[: KERNELS - 1]
    fuser = designer.study(share=True).fuser
    others = [each for each in fuser.weighed.values() if each and all(each.group is not own.group for own in chosen)]
    return fuser, chosen + random.Random(name).sample(others, min(len(others), KERNELS - len(chosen)))


def alone(group: Group) -> Pipeline:
    """The group as a pipeline of its own."""
    definitions = {each.func: each.definition for each in reversed(group.key)}
    inputs = tuple({s.tensor: None for each in group.key for s in each.sources if s.tensor not in definitions})
    return Pipeline(
        group.root.definition.outputs, True, inputs, (), definitions, sizes_of(inputs, definitions.values())
    )


def schedule_of(sketch: Sketch) -> sc.Schedule:
    placed = (tensor for tensor in alone(sketch.group).inputs if tensor in sketch.group.placed)
    places = (sc.Schedule().place(tensor.name, "parameter") for tensor in placed)
    return joined(*places, stencil_schedule(sketch, Choices({"persist": False}, {})))


def lowered_load(sketch: Sketch, registers: int) -> Load:
    """The load as the tuner counts it."""
    variants, goal = Variants(alone(sketch.group), schedule_of(sketch), ARCH), sketch.group.goal
    launch = variants.program(variants.plain_call(goal.sizes)).launches[-1]
    return replace(load_of(launch, goal.sizes, goal.card), registers=registers)


def tilings(fuser: Fuser, best: Sketch, chance: random.Random) -> Iterator[Sketch]:
    """The model's best, and then the ends of random walks from it and from the usual start."""
    group, seen = best.group, {str(best.load)}
    yield best
    for _ in range(400):
        tiling = chance.choice((best.tiling, first_tiling(group), replace(first_tiling(group), near=best.tiling.near)))
        for _ in range(chance.choice((0, 1, 1, 2, 2, 3, 4, 6))):
            near = [each for each in chance.choice(CHANGES)(group, tiling) if is_usual(group, each)]
            tiling = chance.choice(near or [tiling])
        sketch = fuser.sketcher.sketch(group, tiling)
        if sketch and sketch.microseconds < SLOWEST * best.microseconds and str(sketch.load) not in seen:
            seen.add(str(sketch.load))
            yield sketch


def measure(job: tuple[str, int, int, float]) -> list[dict[str, Any]]:
    """Times some tilings of one kernel. All must give what one plain kernel for each Func does."""
    name, number, share, end = job
    if time.time() > end:
        return []
    import cupy as cp

    from schedconv.runtime.cuda.timing import queued_microseconds

    target = usable_target("cuda")
    fuser, sketches = weighed(name, card := find_card("H200" if "H200" in target.card(ARCH).name else "H100"))
    if number >= len(sketches) or sketches[number].group.root.definition.siblings:
        return []
    group, rows = sketches[number].group, []
    pipeline, plain = alone(group), sc.Schedule()
    sizes = {size: group.goal.sizes[size] for size in pipeline.sizes}
    for func in group.funcs:
        plain = plain.on(func.name).compute_root()
    arguments: dict[str, Any] = {"sizes": by_name(sizes)}
    with gpu:
        for tensor in pipeline.inputs:
            values = (
                cp.random.random(shape_of(tensor, sizes), "float32") * (200 if tensor.dtype.kind in "iu" else 1) + 0.1
            )
            values = values.astype(tensor.dtype)
            arguments[tensor.name] = values.get() if tensor in group.placed or not tensor.shape else values
        cp.cuda.runtime.deviceSynchronize()

    def built(schedule: sc.Schedule) -> tuple[sc.Kernel, dict[str, Any]]:
        variants = Variants(pipeline, schedule, ARCH)
        program = variants.program(variants.plain_call(sizes))
        source = variants.source(program)
        usage = usage_of_kernels(source, program.target(ARCH))[source.kernels[-1]]
        facts = {
            "registers": usage.registers,
            "spilled": usage.spilled_bytes,
            "shared": program.launches[-1].shared_bytes,
        }
        kernel = sc.Kernel(Code.of(variants, target))
        return kernel, facts

    kernel = built(plain)[0]
    with gpu:
        want = kernel(**arguments)[0].astype("float32")
        largest = float(cp.abs(want).max())
    found = tilings(fuser, sketches[number], random.Random(f"{name} {number} {sys.argv[-1]}"))
    for sketch in [each for _, each in zip(range((share + 1) * TILINGS[1]), found)][share * TILINGS[1] :]:
        if time.time() > end:
            break
        row = {"pipeline": name, "card": card.name, "funcs": [each.func.name for each in group.key]} | described(sketch)
        try:
            kernel, facts = built(schedule_of(sketch))
        except sc.Error as error:
            rows.append(row | {"refused": str(error)})
            continue
        with gpu:
            got = kernel(**arguments)
            error = float(cp.abs(got[0].astype("float32") - want).max()) / max(largest, 1e-30)
            taken = queued_microseconds([lambda: kernel(**arguments, out=got)], samples=3)  # noqa: B023
        rows.append(row | facts | {"microseconds": taken, "error": error})
    return rows


def described(sketch: Sketch) -> dict[str, Any]:
    tiling = sketch.tiling
    names = {field: sorted(tensor.name for tensor in getattr(tiling, field)) for field in ("near", "staged")}
    parts = {work.phase.head.func.name: list(work.part.values()) for work in sketch.works[1:]}
    return vars(tiling) | names | {"parts": parts}


def sketch_of(row: dict[str, Any]) -> Sketch | None:
    """The sketch of a measured kernel, as the scheduler makes it now."""
    fuser = studied(row["pipeline"], find_card(row["card"])).study(share=True).fuser
    if not (group := fuser.group_of(row["funcs"])):
        return None
    tensors = {tensor.name: tensor for tensor in group.readers}
    if not (group.is_sound and tensors.keys() >= {*row["near"], *row["staged"]}):
        return None
    near, staged = (frozenset(tensors[name] for name in row[field]) for field in ("near", "staged"))
    parts = frozenset((tensors[name], tuple(part)) for name, part in row["parts"].items())
    plain = {field: row[field] for field in ("quarters", "bulk", "unrolled", "batch")}
    tiling = Tiling(tuple(row["part"]), tuple(row["threads"]), near, staged, parts=parts, **plain)
    return fuser.sketcher.sketch(group, tiling)


def guarded(job: tuple[str, int, int, float]) -> list[dict[str, Any]]:
    try:
        return measure(job)
    except Exception as error:
        print(job[:3], repr(error)[:300], flush=True)
        if "CUDA" in repr(error):  # this process has lost its GPU, and is to leave the jobs to the others
            time.sleep(max(job[-1] - time.time(), 0))
        return []


def measure_all(path: str, seconds: float, first: int) -> None:
    global gpu
    gpu, end = multiprocessing.Lock(), time.time() + seconds
    import real_pipelines  # noqa: F401  # once, before the processes fork

    shares = range(TILINGS[0] // TILINGS[1])
    jobs = [(name, n, share, end) for share in shares for name in NAMED for n in range(KERNELS if name in REAL else 1)]
    jobs += [(str(seed), n, 0, end) for seed in range(first, first + 300) for n in range(KERNELS)]
    with multiprocessing.get_context("fork").Pool() as pool, open(path, "w") as file:
        for rows in pool.imap_unordered(guarded, jobs):
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()


def kernels_of(paths: list[str], lowered: bool = False) -> list[list[tuple[dict[str, Any], Load]]]:
    """The measured tilings of each kernel, with their loads as the scheduler counts them now."""
    kernels = defaultdict(list)
    for path in paths:
        for row in map(json.loads, Path(path).read_text().splitlines()):
            assert row.get("error", 0) < MOST_ERROR, f"a wrong result: {row}"
            if "microseconds" in row and (sketch := sketch_of(row)):
                kernels[path, row["pipeline"], *row["funcs"]].append(
                    (row, lowered_load(sketch, row["registers"]) if lowered else sketch.load)
                )
    return [tilings for tilings in kernels.values() if len(tilings) > 3]


def times(tilings: list[tuple[dict[str, Any], Load]], rates: Rates) -> tuple[np.ndarray, np.ndarray]:
    """By the model, and as measured."""
    card = find_card(tilings[0][0]["card"])
    return np.array([(microseconds(load, card, rates), row["microseconds"]) for row, load in tilings]).T


def fitted(kernels: list[list[tuple[dict[str, Any], Load]]]) -> Rates:
    """Errors count for more among a kernel's best tilings, and for less where all of its tilings share them."""
    start = np.log(astuple(RATES))

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, found = Rates(*np.exp(logs).tolist()), [0.15 * (logs - start)]
        for tilings in kernels:
            modelled, measured = times(tilings, rates)
            error, weight = np.log(modelled / measured), (measured.min() / measured) ** 3
            named = not tilings[0][0]["pipeline"].isdigit()
            found.append((error - 0.7 * np.average(error, weights=weight)) * weight * (1 + 2 * named))
        return np.concatenate(found)

    return Rates(*np.exp(least_squares(errors, start, loss="soft_l1", f_scale=0.05, max_nfev=15).x).tolist())


def rank(kernels: list[list[tuple[dict[str, Any], Load]]], rates: Rates) -> str:
    pairs = [times(tilings, rates) for tilings in kernels]
    errors = np.abs(np.concatenate([np.log(modelled / measured) for modelled, measured in pairs]))
    losses = np.log([measured[modelled.argmin()] / measured.min() for modelled, measured in pairs])
    order = np.nanmedian([spearmanr(*pair).statistic for pair in pairs])
    return (
        f"{len(errors)} tilings of {len(pairs)} kernels: median error {np.expm1(np.median(errors)):.0%}, "
        f"median rank correlation {order:.2f}; the model's pick takes {np.exp(losses.mean()):.3f} times the best, "
        f"and in 9 of 10 at most {np.exp(np.quantile(losses, 0.9)):.2f}"
    )


def main(command: str, *arguments: str) -> None:
    if command == "measure":
        return measure_all(arguments[0], float(arguments[1]), int(arguments[2]))
    kernels = kernels_of(list(arguments), lowered=command == "tuner")
    rates = fitted(kernels) if command == "fit" else RATES
    print({name: float(f"{value:.3g}") for name, value in vars(rates).items()})
    print("all:", rank(kernels, rates))
    if drawn := [each for each in kernels if each[0][0]["pipeline"].isdigit()]:  # a short run reaches none
        print("random pipelines:", rank(drawn, rates))


if __name__ == "__main__":
    main(*sys.argv[1:])

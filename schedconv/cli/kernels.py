"""Runs a .conv file's kernel for `schedconv run`, and checks its schedules for `schedconv check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, ScheduleError, listing, optional, printable
from ..lang.algorithm.shapes import given_sizes
from ..lang.schedule.schedule import Schedule
from ..progress import progress
from ..runtime.target import Device
from ..tools.checking import usual_inputs
from .job import Job
from .outputs import check_targets, deliver
from .terminal import print_json, write


def run_kernel(
    job: Job, words: Sequence[str], schedule: str | None, paths: Sequence[Path], device: Device | None
) -> None:
    pipeline, given = job.pipeline, job.read(words)
    check_targets(paths, pipeline.outputs, given.files)
    if given.photos and not paths and not job.json:
        raise ArgumentError("say where the result goes, as in --output result.png")
    # Where an input is missing, the call says so better than the sizes could.
    complete = len(given.arrays) == len(pipeline.given)
    kernel, calls = job.kernel(schedule, device, job.sizes(given) if complete else None), []
    for each in np.ndindex(runs := given.runs):
        result = kernel(**given.inputs(each), sizes=given.sizes)
        calls.append(result if pipeline.several else (result,))
    results = [_assembled(parts, runs) for parts in zip(*calls)]
    described = deliver(results, pipeline.outputs, paths, given, job.json)
    if job.json:
        print_json({"device": kernel.device, "outputs": described})


def _assembled(parts: tuple[NDArray[Any], ...], runs: tuple[int, ...]) -> NDArray[Any]:
    """One output of all the runs, with their pages first and any bands last."""
    if runs == (1,):
        return parts[0]
    whole = np.moveaxis(np.stack(parts).reshape(runs + parts[0].shape), len(runs) - 1, -1)
    return whole if runs[-1] > 1 else whole[..., 0]


def check_kernel(job: Job, words: Sequence[str], examples: int, seed: int, device: Device | None) -> bool:
    """Prints the verdict, and returns whether every schedule was right."""
    optional("hypothesis", "schedconv check", "check")
    from .. import testing

    if (given := job.read(words)).arrays:
        raise ArgumentError(f"check makes its own inputs, and takes only sizes; leave out {listing(given.arrays)}")
    cases = usual_inputs(job.pipeline, given_sizes(job.pipeline, given.sizes))
    options: dict[str, Any] = {"device": device, "arch": job.arch}
    tried: list[Schedule] = []
    failures = []
    with progress("checking", total := len(job.file.schedules) + examples) as draw:

        def step(schedule: Schedule) -> None:
            tried.append(schedule)
            draw(len(tried), f"{len(tried)}/{total}")

        for name, schedule in job.file.schedules.items():
            try:
                for case in cases:
                    testing.check(job.algorithm, schedule, case, **options)
            except (AssertionError, ScheduleError) as error:
                failures.append(f"{name}: {error}")
            step(schedule)
        try:
            options |= {"examples": examples, "seed": seed, "sizes": given.sizes, "progress": step}
            testing.check_schedules(job.algorithm, **options)
        except AssertionError as error:
            failures.append(str(error))
    if job.json:
        print_json({"right": not failures, "cases": len(tried), "schedules": len(set(tried)), "failures": failures})
    else:
        verdict = f"All right: {len(set(tried))} schedules, in {len(tried)} cases, give the reference."
        write(printable("\n".join(failures or [verdict])) + "\n")
    return not failures

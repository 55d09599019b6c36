"""`tune`: a search among the schedules that the automatic one's rules can give. The best is stored."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Never

import numpy as np

from ...analysis.display import amount
from ...cache import cached
from ...codegen.variants import Variants
from ...errors import ArgumentError
from ...lang.algorithm.arguments import check_names, refuse_type
from ...lang.algorithm.pipeline import Outputs, Pipeline, pipeline_of
from ...lang.algorithm.shapes import by_name, refuse_options, shape_of
from ...lang.arrays import type_name
from ...lang.schedule.schedule import Schedule, named_schedules
from ...progress import progress
from ...runtime.code import Code
from ...runtime.devices import checking_device
from ...runtime.kernel import Kernel, compile
from ...runtime.target import Device
from ...search import records
from ...search.auto import automatic, designer_for
from ...search.auto.choices import Goal
from .build import FATES, Job
from .contest import Contest, clock
from .judge import Entry, Judge
from .result import Tuning
from .search import Search
from .workers import Workers, usual_workers

__all__ = ["Tuning", "tune"]

_SECONDS_AFTER_INTERRUPT = 1
_STORING_SECONDS = 0.25


def tune(
    func: Outputs,
    /,
    arrays: Mapping[str, Any] | None = None,
    *,
    seconds: float = 60,
    schedules: Mapping[str, Schedule] | Sequence[Schedule] = (),
    sizes: Mapping[Any, int] | None = None,
    device: Device | None = None,
    arch: str | None = None,
    tolerance: float | None = None,
    workers: int | None = None,
    **unknown: Never,
) -> Tuning:
    """Searches for `seconds`, and stores the best schedule where `sc.compile(func)` finds it.

    `arrays` holds inputs by name, of which only the shapes are used; `sizes` may stand for them. `schedules` compete
    too. With no GPU the model ranks the candidates. If it is interrupted, it stores the best so far.
    """
    _check_options(seconds, tolerance, workers)
    _check_keywords(unknown, pipeline_of(func))
    end, count = clock() + float(seconds) - _STORING_SECONDS, workers or usual_workers()
    rivals = named_schedules(schedules).values() if schedules not in ((), [], {}) else ()
    job = replace(
        _job(compile(func, Schedule(), device=checking_device(device), arch=arch), arrays, sizes), tolerance=tolerance
    )
    goal = Goal(job.arch, job.card, job.sizes)
    search = Search(designer_for(job.pipeline, goal).design)
    stored = next(iter(records.nearest(job.pipeline, job.arch, job.card, job.sizes)), (None, None))[1]
    # A backlog keeps the workers busy while this process times.
    contest = Contest(search, pool := Workers(job, count), count + -(-count // 2), end)
    usual, finished = None, False
    try:
        with pool, progress("tuning", seconds) as show:
            start = clock()
            starters = [search.visit({}), *([stored.schedule, search.visit(stored.settings)] if stored else [])]
            for schedule in (each for each in (*starters, *rivals) if each is not None):
                contest.start(schedule)
            contest.fill()
            usual = automatic(job.pipeline, goal)
            contest.start(usual.schedule)
            timing = job.target.timing
            contest.run(Judge(job, timing()) if timing else None, lambda: show(clock() - start, _status(contest, job)))
        contest.settle(end)
        finished = True
    except KeyboardInterrupt:
        contest.settle(clock() + _SECONDS_AFTER_INTERRUPT)
        raise
    finally:
        # Until these two have been judged, the best so far may be worse than what `compile` already gives.
        judged = usual and all(each.schedule in contest.fates for each in (usual, stored) if each)
        winner = contest.winner() if judged else None
        path = _store(job, winner, search, stored) if winner else None
        if path and not finished:
            warnings.warn(f"tuning was cut short, and the best so far is in {path}", RuntimeWarning, stacklevel=2)
    assert usual
    return _result(job, contest, winner, usual, path)


def _check_options(seconds: object, tolerance: object, workers: object) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, Real) and 0 < float(seconds) < math.inf):
        raise ArgumentError(f"seconds must be a number above 0, not {seconds!r}")
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise ArgumentError(f"tolerance must be a number, 0 or more, not {tolerance!r}")
    if workers is not None and (isinstance(workers, bool) or not isinstance(workers, Integral) or int(workers) < 1):
        raise ArgumentError(f"workers must be a whole number, 1 or more, not {workers!r}")


def _check_keywords(unknown: Mapping[str, object], pipeline: Pipeline) -> None:
    if inputs := [f"{buffer.name!r}: ..." for buffer in pipeline.given if buffer.name in unknown]:
        raise ArgumentError(f"sc.tune takes the inputs in one dictionary; write sc.tune(func, {{{', '.join(inputs)}}})")
    refuse_options("sc.tune", unknown, pipeline)


def _job(plain: Kernel, arrays: object, sizes: object) -> Job:
    pipeline, arch = plain._variants.pipeline, plain._variants.arch
    if not isinstance(arrays := {} if arrays is None else arrays, Mapping):
        example = ", ".join(f"{buffer.name!r}: ..." for buffer in pipeline.given)
        raise ArgumentError(
            f"tune takes the inputs in a dictionary, as in {{{example}}}, not a {type(arrays).__name__}"
        )
    check_names(pipeline, arrays, complete=False)
    for buffer in pipeline.given:
        value = arrays.get(buffer.name)
        dtype = None if isinstance(value, np.generic) else getattr(value, "dtype", None)
        if dtype is not None and type_name(dtype) != buffer.dtype.name:
            refuse_type(buffer.name, type_name(dtype), buffer)
    full = plain._sizes(sizes, inputs=arrays)
    if not any(all(shape_of(output, full)) for output in pipeline.outputs):
        raise ArgumentError(f"{pipeline.name} is empty at these sizes, so there is nothing to tune")
    target = plain._code.target
    return Job(pipeline, full, arch, target.card(arch), target.device, target.arch() or str(arch))


def _status(contest: Contest, job: Job) -> str:
    best = contest.finalists and job.timed and f", the best {amount(contest.finalists[0].microseconds)} us"
    return f"{len(contest.fates)} tried{best or ''}"


def _store(job: Job, winner: Entry, search: Search, stored: records.Record | None) -> Path | None:
    for key, code in winner.built.codes.items():
        cached(key, partial(bytes, code))
    time = round(winner.microseconds, 3) if job.timed else None
    place = job.card.name, str(job.arch), by_name(job.sizes)
    record = records.Record(job.pipeline.name, *place, time, winner.schedule, search.settings(winner.schedule))
    path = records.path_of(job.pipeline, job.arch, job.card, job.sizes)
    return path if records.store(path, job.pipeline, record, stored) else None


def _result(job: Job, contest: Contest, winner: Entry | None, usual: Variants, path: Path | None) -> Tuning:
    measured, problems = job.timed, list(contest.problems)
    before = next((entry.microseconds for entry in contest.finalists if entry.schedule == usual.schedule), None)
    counts = {str(fate): list(contest.fates.values()).count(fate) for fate in FATES}
    if winner is None:
        cause = "no candidate was right" if not contest.pending() else "the time ran out first; give it more seconds"
        problems.append(f"nothing was tuned, and the automatic schedule is returned: {cause}")
        warnings.warn(problems[-1], RuntimeWarning, stacklevel=3)
    elif not measured:
        warnings.warn("with no GPU, the tuner ranks by the model and times nothing", RuntimeWarning, stacklevel=3)
    if counts["wrong"]:
        message = f"{counts['wrong']} schedules gave a wrong result, and were dropped; the result's problems list them"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return Tuning(
        schedule=(winner or usual).schedule,
        kernel=job.kernel(winner.schedule, winner.built) if winner else Kernel(Code.of(usual, job.target)),
        card=job.card,
        sizes=by_name(job.sizes),
        microseconds=winner.microseconds if winner and measured else None,
        automatic_microseconds=before if winner and measured else None,
        speedup=before / winner.microseconds if winner and before else None,
        checked=winner is not None and (measured or job.check_sizes() is not None),
        counts=counts,
        problems=tuple(problems),
        path=path,
    )

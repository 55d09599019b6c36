"""Automatic schedules: a search over stencils and rules for the other kinds, which write ordinary directives."""

from collections import Counter
from functools import cache, lru_cache, partial

from ...codegen.remembered import is_large, remembered
from ...codegen.variants import Variants
from ...errors import ScheduleError
from ...lang.algorithm.pipeline import Pipeline
from ...lang.algorithm.shapes import by_name
from ...lang.schedule.schedule import Schedule
from ...lower import refused_after
from ...lower.passes.unroll import MOST_STATEMENTS, count_statements
from .choices import Goal
from .cpu import CpuDesigner
from .design import AMBITIONS, PLAIN_AFTER, Designs
from .gpu import Designer

__all__ = ["Designer", "automatic", "designer_for"]


def automatic(pipeline: Pipeline, goal: Goal) -> Variants:
    """The algorithm, lowered by its automatic schedule."""
    if not is_large(pipeline):
        return _first_accepted(pipeline, goal)
    question = "automatic", goal.arch, goal.card, by_name(goal.sizes)
    made = cache(partial(_first_accepted, pipeline, goal))
    schedule = remembered(pipeline, question, lambda: made().schedule)
    return made() if made.cache_info().currsize else Variants(pipeline, schedule, goal.arch)


def designer_for(pipeline: Pipeline, goal: Goal) -> Designs:
    return (CpuDesigner if goal.arch.simd_bytes else Designer)(pipeline, goal)


def _first_accepted(pipeline: Pipeline, goal: Goal) -> Variants:
    """The most ambitious schedule that lowering accepts.

    Only the refused kernels give way, if it is known which; and all at once, or the work would be quadratic.
    """
    designer = designer_for(pipeline, goal)
    lowered = lru_cache(1)(partial(Variants, pipeline))  # a kernel that gives way may keep its schedule
    for ambition in AMBITIONS:
        refusals: Counter[str] = Counter()
        while max(refusals.values(), default=0) <= PLAIN_AFTER:
            schedule = Schedule()
            try:
                schedule = designer.design({"ambition": ambition}, refusals).schedule
                variants = lowered(schedule, goal.arch)
            except ScheduleError as error:
                if not (refused := _blamed(error, pipeline, schedule, goal)):
                    break
            else:
                if not (refused := {name for name in _too_long(variants) if refusals[name] < PLAIN_AFTER}):
                    return variants
            refusals.update(refused)
    return Variants(pipeline, Schedule(), goal.arch)


def _blamed(error: ScheduleError, pipeline: Pipeline, schedule: Schedule, goal: Goal) -> set[str]:
    """The Funcs whose kernels lowering refuses. If it reached none, the Func that the faulty directive is aimed at."""
    if error._kernel:
        return {error._kernel, *refused_after(error._kernel, pipeline, schedule, goal.arch)}
    return next(({aim} for aim, each in schedule._aims(pipeline.output.name) if each is error._directive), set())


def _too_long(variants: Variants) -> set[str]:
    """The Funcs whose kernels might pass the limit on statements in the longer variant for an unaligned call."""
    program = variants.usual
    launches = () if variants.arch.simd_bytes else program.launches
    long = (each.output for each in launches if count_statements(each.body) > MOST_STATEMENTS // 3)
    return {program.wholes.get(output, output).name for output in long}

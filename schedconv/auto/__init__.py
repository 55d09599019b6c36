"""Automatic schedules: rules that turn an algorithm's structure and sizes into ordinary directives."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from ..algorithm.pipeline import Pipeline
from ..runtime.variants import Variants
from ..schedule.schedule import Schedule
from .choices import Choice, Choices, Target
from .plain import plain_schedule


@dataclass(frozen=True)
class Design:
    """A schedule, and the decisions behind it by name. Lowering may yet refuse it."""

    schedule: Schedule
    choices: Mapping[str, Choice]


def design(pipeline: Pipeline, target: Target, settings: Mapping[str, Hashable] | None = None) -> Design:
    """Decisions that `settings` leaves open follow their rules, which take the earlier decisions into account."""
    made: dict[str, Choice] = {}
    schedule = plain_schedule(pipeline, Choices(settings or {}, made))
    return Design(Schedule(tuple(replace(d, origin="the automatic schedule") for d in schedule._directives)), made)


def automatic(pipeline: Pipeline, target: Target) -> Variants:
    """The algorithm, lowered by its automatic schedule."""
    return Variants(pipeline, design(pipeline, target).schedule, target.arch)

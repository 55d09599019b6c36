"""Puts the schedules of single kernels together, for any target."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeAlias, cast

from ...ir.expr import Buffer
from ...ir.forms import FEWEST_KERNELS, form_of
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.directives import InlineDirective, OnDirective
from ...lang.schedule.schedule import Schedule
from ...progress import counted
from .choices import Choice, Choices
from .fitting import joined
from .members import Member

# The rules only estimate what lowering works out. Should it refuse their schedule, a more modest one is taken.
AMBITIONS = ("fused", "apart", "plain")
SIMPLER_AFTER, PLAIN_AFTER = 2, 3  # refusals of one kernel
Rule: TypeAlias = Callable[[Choices], Schedule]


@dataclass(frozen=True)
class Design:
    """A schedule, and the decisions behind it by name. Lowering may yet refuse it."""

    schedule: Schedule
    choices: Mapping[str, Choice]
    sketches: Sequence[Any] = ()  # of the kernels that the cost model chose


class Designs(Protocol):
    def design(
        self, settings: Mapping[str, Hashable] | None = None, refusals: Mapping[str, int] | None = None
    ) -> Design:
        """The schedule under these `settings`. Decisions that they leave open adapt to the earlier ones.

        A Func whose kernel was refused once fuses nothing and gets short rings. Then it takes the simpler rule of
        its kind, if there is one, and at last a plain tiling.
        """


def kernels_by(
    rules: Mapping[Member, Rule], members: Sequence[Member], pipeline: Pipeline, choices: Choices, refused: Set[str]
) -> Schedule:
    """Each root's directives, from the output back, and those of the Funcs that are inlined or computed with one."""
    pieces, order = [], {member: n for n, member in enumerate(members)}
    roots = sorted(rules, key=lambda root: (root.func is not pipeline.output, -order[root]))
    known: dict[Hashable, bytes] = {}
    for root in counted("scheduling", roots):
        start = Schedule() if root is roots[0] else Schedule().on(root.func.name)
        written = pipeline.definitions[root.func]
        placed = root.func in pipeline.outputs or written.reductions or written.recurrence or root.parts
        pieces.append(start if placed else start.compute_root())
        own = choices.within(root.func.name, modest=root.func.name in refused)
        pieces.append(_once(rules[root], own, known) if len(roots) >= FEWEST_KERNELS else rules[root](own))
    pieces += [Schedule().on(guest.name).compute_with() for member in members for guest in member.guests]
    pieces += [Schedule().on(each.name).compute_with(m.func.name) for m in members for each in m.beside]
    kept = {made for member in members for made in (*member.definition.outputs, *member.guests)}
    return _with_inlining(joined(*pieces), pipeline, kept)


def _once(rule: Rule, choices: Choices, known: dict[Hashable, bytes]) -> Schedule:
    """What the rule gives, from an equal layer if one is `known`."""
    form = (
        isinstance(rule, partial)
        and choices.all_usual
        and form_of((rule.func, rule.args, rule.keywords, choices.modest))
    )
    if not form:
        return rule(choices)
    if form.key not in known:
        (function, arguments, keywords, modest), twin = form.twin()
        schedule = function(*arguments, Choices({}, made := dict[str, Choice](), modest=modest), **keywords)
        known[form.key] = twin.pack((schedule, made))
    schedule, made = form.unpack(known[form.key])
    choices.record(made)
    return cast(Schedule, schedule)


def as_automatic(*pieces: Schedule) -> Schedule:
    return Schedule(tuple(replace(each, origin="the automatic schedule") for each in joined(*pieces)._directives))


def _with_inlining(schedule: Schedule, pipeline: Pipeline, kept: Set[Buffer]) -> Schedule:
    """Asks for the inlining that would be the default, wherever one that is asked for might make a Func too large."""
    aims = (each for each, after in pairwise(schedule._directives) if isinstance(after, InlineDirective))
    asked = {each.func for each in aims if isinstance(each, OnDirective)}
    for func, definition in pipeline.definitions.items():
        if func not in kept and any(tensor.name in asked for tensor in definition.tensors):
            asked.add(func.name)
            schedule = schedule.on(func.name).inline()
    return schedule

"""Automatic schedules for a CPU. Which Funcs keep a nest, and how stencils are merged, is decided as for a GPU."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from ....lang.algorithm.pipeline import Pipeline
from ....lang.schedule.schedule import Schedule
from ..butterflies import chains
from ..choices import Choice, Choices, Goal
from ..design import AMBITIONS, SIMPLER_AFTER, Design, Rule, as_automatic, kernels_by
from ..members import Member, members_of
from ..together import side_by_side, stored
from .imaging import rank_schedule, recurrence_schedule, scatter_schedule
from .products import product_of, product_schedule
from .sketch import CpuFuser
from .stencils import stencil_schedule
from .sums import along_rows, down_columns, sum_schedule

_RULES = {"recurrence": recurrence_schedule, "scatter": scatter_schedule, "rank": rank_schedule}


class CpuDesigner:
    def __init__(self, pipeline: Pipeline, goal: Goal) -> None:
        self._pipeline, self._goal = pipeline, goal
        self._studies: dict[bool, tuple[dict[Member, Rule | None], CpuFuser]] = {}

    def _study(self, share: bool) -> tuple[dict[Member, Rule | None], CpuFuser]:
        """The members, each with its rule unless it is a stencil, and the search for the stencils' kernels."""
        if share not in self._studies:
            rules, fuser = self._rules(members := members_of(self._pipeline, self._goal, share))
            stencils = [member for member in members if rules[member] is None]
            joined = share and side_by_side(members, self._pipeline, partial(fuser.roots, stencils))
            self._studies[share] = self._rules(joined) if joined else (rules, fuser)
        return self._studies[share]

    def _rules(self, members: Sequence[Member]) -> tuple[dict[Member, Rule | None], CpuFuser]:
        rules = {member: _rule(member, self._goal) for member in members}
        return rules, CpuFuser(members, stored(members, self._pipeline), (), self._goal)

    def design(
        self, settings: Mapping[str, Hashable] | None = None, refusals: Mapping[str, int] | None = None
    ) -> Design:
        choices, refused = Choices(settings or {}, made := dict[str, Choice]()), Counter(refusals)
        ambition = choices.pick("ambition", AMBITIONS[0], AMBITIONS)
        known, fuser = self._study(ambition == "fused")
        known = known | {m: _plain for m in known if ambition == "plain" or refused[m.func.name] >= SIMPLER_AFTER}
        willing = {member for member in known if ambition == "fused" and not refused[member.func.name]}
        joint = chains([member for member in known if known[member] is not _plain], willing, self._pipeline, self._goal)
        apart = {member: rule for member, rule in known.items() if not any(member in group for group in joint)}
        stencils = [member for member, rule in apart.items() if rule is None]
        sketches = fuser.kernels(stencils, willing.__contains__, choices)
        rules = {member: rule for member, rule in apart.items() if rule} | {
            group[0]: rule for group, rule in joint.items()
        }
        rules |= {root: partial(stencil_schedule, sketch) if sketch else _plain for root, sketch in sketches.items()}
        schedule = kernels_by(rules, list(known), self._pipeline, choices, refused.keys())
        return Design(as_automatic(schedule), made, list(filter(None, sketches.values())))


def _plain(choices: Choices) -> Schedule:
    """The empty schedule, which spreads the rows over the tasks and runs the lanes along them."""
    return Schedule()


def _rule(member: Member, goal: Goal) -> Rule | None:
    definition = member.definition
    if any(loop.extent == 0 for loop in definition.axes + definition.reduced):
        return _plain
    if rule := _RULES.get(member.kind):
        return partial(rule, member, goal)
    if definition.ranks:
        return _plain
    if product := product_of(member, goal):
        return partial(product_schedule, product, goal)
    if step := along_rows(member, goal) or down_columns(member, goal):
        return partial(sum_schedule, member, step, goal)
    return None if definition.axes else _plain

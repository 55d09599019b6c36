"""Automatic schedules: rules that turn an algorithm's structure and sizes into ordinary directives."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..algorithm.pipeline import Pipeline
from ..errors import ScheduleError
from ..hardware import KB
from ..ir.expr import Buffer
from ..ir.tensor_cores import GROUP
from ..lower.unroll import MOST_STATEMENTS, count_statements
from ..runtime.variants import Variants
from ..schedule.schedule import Schedule
from .blocked import blocked_schedule
from .choices import Choice, Choices, Target
from .fitting import joined
from .groups import Member, find_groups, members_of
from .plain import plain_schedule
from .products import find_product
from .reductions import is_long_reduction, reduction_schedule
from .stencils import stencil_schedule
from .tensor import suits_tensor_cores, tensor_schedule
from .transposes import is_transpose, transpose_schedule

# The rules only estimate what lowering works out. Should it refuse their schedule, a more modest one is taken.
_AMBITIONS = ("fused", "apart", "plain")
_PLACED_BYTES = 24 * KB
_FEW_PIXELS = 4


@dataclass(frozen=True)
class Design:
    """A schedule, and the decisions behind it by name. Lowering may yet refuse it."""

    schedule: Schedule
    choices: Mapping[str, Choice]


def automatic(pipeline: Pipeline, target: Target) -> Variants:
    """The algorithm, lowered by its automatic schedule."""
    for ambition in _AMBITIONS:
        with contextlib.suppress(ScheduleError):
            variants = Variants(pipeline, design(pipeline, target, {"ambition": ambition}).schedule, target.arch)
            # The variant for an unaligned call is longer, and must be within the limit too.
            if all(count_statements(launch.body) <= MOST_STATEMENTS // 3 for launch in variants.usual.launches):
                return variants
    return Variants(pipeline, Schedule(), target.arch)


def design(pipeline: Pipeline, target: Target, settings: Mapping[str, Hashable] | None = None) -> Design:
    """Decisions that `settings` leaves open follow their rules, which take the earlier decisions into account."""
    made: dict[str, Choice] = {}
    choices = Choices(settings or {}, made)
    ambition = choices.pick("ambition", _AMBITIONS[0], _AMBITIONS)
    members = members_of(pipeline, target, share=ambition == "fused")
    kinds = {member: "plain" if ambition == "plain" else _kind(member, target) for member in members}
    groups = find_groups(pipeline, members, lambda m: ambition == "fused" and kinds[m] == "stencil", target, choices)
    placed = _small_weights(pipeline, [member for member in members if kinds[member] == "stencil"], members)

    schedule = Schedule()
    for tensor in placed:
        schedule = schedule.place(tensor.name, "parameter")
    for n, group in enumerate(sorted(reversed(groups), key=lambda group: group[0].func is not pipeline.output)):
        root = group[0]
        if n:
            schedule = schedule.on(root.func.name)
        if root.func not in pipeline.outputs and not root.definition.reductions:
            schedule = schedule.compute_root()
        schedule = joined(schedule, _kernel(group, kinds[root], placed, target, choices.within(root.func.name)))
    return Design(Schedule(tuple(replace(d, origin="the automatic schedule") for d in schedule._directives)), made)


def _kind(member: Member, target: Target) -> str:
    definition = member.definition
    if any(loop.extent == 0 for loop in definition.axes + definition.reduced):
        return "plain"
    if product := find_product(definition):
        few = len(product.pixels) == 1 and target.length(*product.pixels) <= _FEW_PIXELS
        slim = product.channels_last and (product.group or GROUP) < GROUP  # little more than a depthwise layer
        if not (slim or (few and is_long_reduction(member, target))):
            return "tensor" if suits_tensor_cores(product, target) else "blocked"
    if is_long_reduction(member, target):
        return "reduction"
    if is_transpose(member):
        return "transpose"
    return "stencil" if definition.axes else "plain"


def _kernel(group: Sequence[Member], kind: str, placed: Sequence[Buffer], target: Target, choices: Choices) -> Schedule:
    root = group[0]
    if kind == "stencil":
        return stencil_schedule(group, placed, target, choices)
    if kind == "transpose":
        return transpose_schedule(root, target, choices)
    if kind == "reduction":
        return reduction_schedule(root, target, choices)
    if kind != "plain" and (product := find_product(root.definition)):
        return (tensor_schedule if kind == "tensor" else blocked_schedule)(product, target, choices)
    return plain_schedule(root.definition, target, choices)


def _small_weights(pipeline: Pipeline, stencils: Sequence[Member], members: Sequence[Member]) -> list[Buffer]:
    """The inputs of which all threads read the same cell at once, as constant memory wants."""
    placed, room = [], _PLACED_BYTES
    for tensor in pipeline.inputs:
        readers = [(member, pattern) for member in members if (pattern := member.pattern_of(tensor))]
        alike = all(m in stencils and p.loops.isdisjoint(m.definition.axes) for m, p in readers)
        if readers and alike and all(extent.fixed for extent in tensor.shape) and 0 < tensor.nbytes <= room:
            placed.append(tensor)
            room -= -(-tensor.nbytes // 8) * 8
    return placed

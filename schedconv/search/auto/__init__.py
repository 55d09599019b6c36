"""Automatic schedules: rules that turn an algorithm's structure and sizes into ordinary directives."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from ...codegen.remembered import is_large, remembered
from ...codegen.variants import Variants
from ...errors import ScheduleError
from ...ir.expr import Buffer
from ...ir.hardware import KB
from ...ir.tensor_cores import GROUP
from ...lang.algorithm.pipeline import Pipeline
from ...lang.algorithm.shapes import by_name
from ...lang.schedule.schedule import Schedule
from ...lower import refused_after
from ...lower.passes.unroll import MOST_STATEMENTS, count_statements
from .blocked import blocked_schedule
from .choices import Choice, Choices, Goal
from .fitting import joined
from .groups import Member, find_groups, members_of
from .plain import plain_schedule
from .products import Contraction, find_product
from .reductions import is_long_reduction, reduction_schedule
from .rows import rows_schedule, totals_of
from .stencils import stencil_schedule
from .tensor import suits_tensor_cores, tensor_schedule
from .tensor.layer import Layer
from .tensor.pooled import find_pooled, pooled_schedule
from .transposes import is_transpose, transpose_schedule

# The rules only estimate what lowering works out. Should it refuse their schedule, a more modest one is taken.
_AMBITIONS = ("fused", "apart", "plain")
_PLAIN_AFTER = 2  # refusals of one kernel
_PLACED_BYTES = 24 * KB
_FEW_PIXELS = 4
_FEW_OUTPUTS = 128  # of a multiprocessor, which are summed sooner than a ring could take its steps
_CACHED_BYTES = 16 * KB * KB


@dataclass(frozen=True)
class Design:
    """A schedule, and the decisions behind it by name. Lowering may yet refuse it."""

    schedule: Schedule
    choices: Mapping[str, Choice]


def automatic(pipeline: Pipeline, goal: Goal) -> Variants:
    """The algorithm, lowered by its automatic schedule."""
    if not is_large(pipeline):
        return _first_accepted(pipeline, goal)
    question = "automatic", goal.arch, goal.card, by_name(goal.sizes)
    schedule = remembered(pipeline, question, lambda: _first_accepted(pipeline, goal).schedule)
    return Variants(pipeline, schedule, goal.arch)


def _first_accepted(pipeline: Pipeline, goal: Goal) -> Variants:
    """The most ambitious schedule that lowering accepts.

    Only the refused kernels give way, if it is known which; and all at once, or the work would be quadratic.
    """
    for ambition in _AMBITIONS:
        refusals: Counter[str] = Counter()
        while max(refusals.values(), default=0) <= _PLAIN_AFTER:
            try:
                schedule = design(pipeline, goal, {"ambition": ambition}, refusals).schedule
                variants = Variants(pipeline, schedule, goal.arch)
            except ScheduleError as error:
                if error._kernel is None:
                    break
                refusals.update([error._kernel, *refused_after(error._kernel, pipeline, schedule, goal.arch)])
                continue
            # The variant for an unaligned call is longer, and must be within the limit too.
            long = [each for each in variants.usual.launches if count_statements(each.body) > MOST_STATEMENTS // 3]
            if not long:
                return variants
            refusals.update(launch.output.name for launch in long)
    return Variants(pipeline, Schedule(), goal.arch)


def design(
    pipeline: Pipeline,
    goal: Goal,
    settings: Mapping[str, Hashable] | None = None,
    refusals: Mapping[str, int] | None = None,
) -> Design:
    """Decisions that `settings` leaves open follow their rules, which take the earlier decisions into account.

    A Func whose kernel was refused once fuses nothing and gets short rings, and after that a plain tiling.
    """
    made: dict[str, Choice] = {}
    choices, refused = Choices(settings or {}, made), Counter(refusals)
    ambition = choices.pick("ambition", _AMBITIONS[0], _AMBITIONS)
    members = members_of(pipeline, goal, share=ambition == "fused")
    plain = {member for member in members if ambition == "plain" or refused[member.func.name] >= _PLAIN_AFTER}
    kinds = {member: "plain" if member in plain else _kind(member, goal) for member in members}
    willing = {member for member in members if ambition == "fused" and not refused[member.func.name]}
    joint = _joint_kernels(pipeline, kinds, willing, goal, choices)
    kinds |= {member: "joint" for group in joint for member in group}
    groups = find_groups(pipeline, members, lambda m: m in willing and kinds[m] == "stencil", goal, choices)
    placed = _small_weights(pipeline, [member for member in members if kinds[member] == "stencil"], members)

    pieces = [Schedule().place(tensor.name, "parameter") for tensor in placed]
    rules = {group[0]: rule for group, rule in joint.items()}
    rules |= {g[0]: partial(_kernel, g, kinds[g[0]], placed, goal) for g in groups if kinds[g[0]] != "joint"}
    for n, root in enumerate(sorted(rules, key=lambda root: (root.func is not pipeline.output, -members.index(root)))):
        start = Schedule().on(root.func.name) if n else Schedule()
        inlined = root.func not in pipeline.outputs and not root.definition.reductions
        own = choices.within(root.func.name, modest=root.func.name in refused)
        pieces += [start.compute_root() if inlined else start, rules[root](own)]
    directives = (replace(directive, origin="the automatic schedule") for directive in joined(*pieces)._directives)
    return Design(Schedule(tuple(directives)), made)


def _joint_kernels(
    pipeline: Pipeline, kinds: Mapping[Member, str], willing: Set[Member], goal: Goal, choices: Choices
) -> dict[tuple[Member, ...], Callable[[Choices], Schedule]]:
    """The groups, other than of stencils, that share a kernel: consumers first, and each with its rule."""
    members, found = list(kinds), dict[tuple[Member, ...], Callable[[Choices], Schedule]]()
    for member in (member for member in members if member in willing):
        name, group = member.func.name, (member, *totals_of(member, members, pipeline, goal))
        if len(group) > 1 and choices.pick(f"{name}.by rows", True, (False, True)):
            found[group] = partial(rows_schedule, group, goal)
    for member in (member for member in members if kinds[member] == "tensor" and member.func not in pipeline.outputs):
        readers, product = (
            [reader for reader in members if reader.pattern_of(member.func)],
            find_product(member.definition),
        )
        free = len(readers) == 1 and readers[0] in willing and not any(readers[0] in group for group in found)
        pooled = find_pooled(readers[0], Layer(product, goal)) if product and free else None
        if pooled and choices.pick(f"{member.func.name}.fused", pooled.pays, (False, True)):
            found[readers[0], member] = partial(pooled_schedule, pooled)
    return found


def _kind(member: Member, goal: Goal) -> str:
    definition = member.definition
    if any(loop.extent == 0 for loop in definition.axes + definition.reduced):
        return "plain"
    if product := find_product(definition):
        few = len(product.pixels) == 1 and goal.length(*product.pixels) <= _few_rows(product, goal)
        slim = product.channels_last and (product.group or GROUP) < GROUP  # little more than a depthwise layer
        if not (slim or (few and is_long_reduction(member, goal))):
            return "tensor" if suits_tensor_cores(product, goal) else "blocked"
    if is_long_reduction(member, goal):
        return "reduction"
    if is_transpose(member):
        return "transpose"
    return "stencil" if definition.axes else "plain"


def _few_rows(product: Contraction, goal: Goal) -> int:
    """How many rows of a product are better made as reductions.

    As reductions, rows each read all the weights, which is cheap only while those stay in the cache.
    """
    elements = math.prod(map(goal.length, product.weights.loops))
    if elements * product.weights.size > _CACHED_BYTES:
        return 1 if suits_tensor_cores(product, goal) else _FEW_PIXELS
    return max(_FEW_PIXELS, _FEW_OUTPUTS * goal.multiprocessors // goal.length(product.filters))


def _kernel(group: Sequence[Member], kind: str, placed: Sequence[Buffer], goal: Goal, choices: Choices) -> Schedule:
    root = group[0]
    if kind == "stencil":
        return stencil_schedule(group, placed, goal, choices)
    if kind == "transpose":
        return transpose_schedule(root, goal, choices)
    if kind == "reduction":
        return reduction_schedule(root, goal, choices)
    if kind != "plain" and (product := find_product(root.definition)):
        return (tensor_schedule if kind == "tensor" else blocked_schedule)(product, goal, choices)
    return plain_schedule(root.definition, goal, choices)


def _small_weights(pipeline: Pipeline, stencils: Sequence[Member], members: Sequence[Member]) -> list[Buffer]:
    """The inputs of which all threads read the same element at once, as constant memory wants."""
    placed, room = [], _PLACED_BYTES
    for tensor in pipeline.inputs:
        readers = [(member, pattern) for member in members if (pattern := member.pattern_of(tensor))]
        alike = all(m in stencils and p.loops.isdisjoint(m.definition.axes) for m, p in readers)
        if readers and alike and all(extent.fixed for extent in tensor.shape) and 0 < tensor.nbytes <= room:
            placed.append(tensor)
            room -= -(-tensor.nbytes // 8) * 8
    return placed

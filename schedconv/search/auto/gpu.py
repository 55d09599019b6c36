"""Designs a GPU's schedule: finds each Func's kind, the groups that share a kernel, and the rule for each."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from functools import partial
from itertools import islice
from typing import NamedTuple

from ...ir.expr import Buffer
from ...ir.hardware import KB, round_up
from ...ir.tensor_cores import GROUP
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.schedule import Schedule
from .blocked import blocked_schedule
from .butterflies import chains
from .choices import Choice, Choices, Goal
from .design import AMBITIONS, PLAIN_AFTER, SIMPLER_AFTER, Design, Rule, as_automatic, kernels_by
from .members import FEW_CHANNELS, Member, members_of
from .outer_products import outer_products_schedule
from .plain import plain_schedule
from .products import Contraction, find_pixel_sum, find_product
from .ranks import rank_schedule
from .recurrences import recurrence_schedule
from .reductions import is_long_reduction, reduction_schedule, siblings, siblings_schedule
from .rows import rows_schedule, totals_of
from .scatters import scatter_schedule
from .stencils.choose import chosen
from .stencils.directives import stencil_schedule
from .stencils.fusion import Fuser
from .stencils.sketch import Sketch
from .tensor import suits_tensor_cores, tensor_schedule
from .tensor.fed import fed_schedule, find_fed
from .tensor.layer import Layer
from .tensor.pooled import find_pooled, pooled_schedule
from .tensor.summed import summed_schedule
from .together import side_by_side, stored

_PLACED_BYTES = 24 * KB
_MOST_BEHIND = 24  # members whose producers are offered to a row's kernel
_FEW_PIXELS = 4
_FEW_OUTPUTS = 128  # of a multiprocessor, which are summed sooner than a ring could take its steps
_FEW_TERMS = 1 << 16  # of all of those
_MANY_OUTPUTS = 2048  # of a multiprocessor
_SMALL_OUTPUT = 1 << 20
_CACHED_BYTES = 16 * KB * KB
_RULES = {
    "reduction": reduction_schedule,
    "recurrence": recurrence_schedule,
    "scatter": scatter_schedule,
    "rank": rank_schedule,
}
_SIMPLER = {"tensor": "blocked", "pixel sum": "outer products"}  # the same kinds, without tensor cores


class Study(NamedTuple):
    """The members with their kinds, the inputs to place, and the search for the stencils' kernels."""

    kinds: dict[Member, str]
    placed: list[Buffer]
    fuser: Fuser


class Designer:
    """Designs a GPU's schedules for one algorithm, and keeps what they have in common."""

    def __init__(self, pipeline: Pipeline, goal: Goal) -> None:
        self._pipeline, self._goal = pipeline, goal
        self._studies: dict[bool, Study] = {}

    def study(self, share: bool) -> Study:
        if share not in self._studies:
            study = self._study(members := members_of(self._pipeline, self._goal, share))
            stencils = [member for member in members if study.kinds[member] == "stencil"]
            joined = share and side_by_side(members, self._pipeline, partial(study.fuser.roots, stencils))
            self._studies[share] = self._study(joined) if joined else study
        return self._studies[share]

    def _study(self, members: Sequence[Member]) -> Study:
        funcs = {member.func: member for member in members}
        kinds = {member: _kind(member, funcs, self._goal) for member in members}
        placed = _small_weights(self._pipeline, kinds)
        return Study(kinds, placed, Fuser(members, stored(members, self._pipeline), placed, self._goal))

    def design(
        self, settings: Mapping[str, Hashable] | None = None, refusals: Mapping[str, int] | None = None
    ) -> Design:
        pipeline, goal, made = self._pipeline, self._goal, dict[str, Choice]()
        choices, refused = Choices(settings or {}, made), Counter(refusals)
        ambition = choices.pick("ambition", AMBITIONS[0], AMBITIONS)
        kinds, placed, fuser = self.study(ambition == "fused")
        kinds = {m: "plain" if ambition == "plain" else _after(refused[m.func.name], kind) for m, kind in kinds.items()}
        willing = {
            member for member in kinds if ambition == "fused" and not (refused[member.func.name] or member.parts)
        }
        joint = _joint_kernels(pipeline, kinds, willing, goal, choices)
        kinds |= {member: "joint" for group in joint for member in group}
        sketches = fuser.kernels([m for m in kinds if kinds[m] == "stencil"], willing.__contains__, choices)

        taken: list[Sketch] = []

        def stencil(sketch: Sketch, own: Choices) -> Schedule:
            taken.append(chosen(fuser.sketcher, sketch, own))
            return stencil_schedule(taken[-1], own)

        rules = {group[0]: rule for group, rule in joint.items()}
        rules |= {m: partial(_kernel, m, kinds[m], goal) for m in kinds if kinds[m] not in ("joint", "stencil")}
        rules |= {m: partial(stencil, s) if s else partial(_kernel, m, "plain", goal) for m, s in sketches.items()}
        pieces = [Schedule().place(tensor.name, "parameter") for tensor in placed]
        pieces.append(kernels_by(rules, list(kinds), pipeline, choices, refused.keys()))
        early = _starts_matter(self.study(ambition == "fused").kinds, goal)
        if goal.arch.has_early_launch and choices.pick("overlap", early, (False, True)):
            pieces.insert(0, Schedule().overlap())
        return Design(as_automatic(*pieces), made, taken)


def _after(refusals: int, kind: str) -> str:
    """The kind that a kernel takes, once it was refused so often."""
    return kind if refusals < SIMPLER_AFTER else _SIMPLER.get(kind, "plain") if refusals < PLAIN_AFTER else "plain"


def _starts_matter(kinds: Mapping[Member, str], goal: Goal) -> bool:
    """Whether kernels gain by overlapping. One of many blocks loses a little, and tensor cores take few."""
    outputs = (member.definition.axes for member in kinds)
    small = all(goal.knows(*axes) and goal.points(axes) <= _SMALL_OUTPUT for axes in outputs)
    return small or not {"tensor", "pixel sum"}.isdisjoint(kinds.values())


def _joint_kernels(
    pipeline: Pipeline, kinds: Mapping[Member, str], willing: Set[Member], goal: Goal, choices: Choices
) -> dict[tuple[Member, ...], Rule]:
    """The groups, other than of stencils, that share a kernel: consumers first, and each with its rule."""
    members, readers = list(kinds), _readers(kinds)
    funcs, order = {member.func: member for member in members}, {member: n for n, member in enumerate(members)}
    found = chains([member for member in members if kinds[member] != "plain"], willing, pipeline, goal)
    willing -= {member for group in found for member in group}
    for member in (member for member in members if member in willing):
        near = sorted(_only_for(member, funcs, readers), key=order.__getitem__)
        name, group = member.func.name, (member, *totals_of(member, near, pipeline, goal))
        if len(group) > 1 and choices.pick(f"{name}.by rows", True, (False, True)):
            found[group] = partial(rows_schedule, group, goal)
    alone = [m for m in members if m in willing and kinds[m] == "reduction" and not any(m in group for group in found)]
    for joint in siblings(members, alone, pipeline):
        if choices.pick(f"{joint[0].func.name}.siblings", True, (False, True)):
            found[joint[1:]] = partial(siblings_schedule, joint, goal)
    layers = {m: Layer(p, goal) for m in members if kinds[m] == "tensor" and (p := find_product(m.definition))}
    for member in (member for member in members if layers and member.func not in pipeline.outputs):
        reader, *others = readers[member.func] or [member]
        if others or reader.kind or reader not in willing or any({member, reader} & {*group} for group in found):
            continue
        layer, name = layers.get(member), member.func.name
        if layer and (pooled := find_pooled(reader, layer)):
            if choices.pick(f"{name}.fused", pooled.pays, (False, True)):
                found[reader, member] = partial(pooled_schedule, pooled)
        elif reader in layers and layers[reader].image == name and (layer or kinds[member] == "stencil"):
            fed = find_fed(layers[reader], member, layer)
            if fed and choices.pick(f"{name}.feeds", fed.pays, (False, True)):
                found[reader, member] = partial(fed_schedule, fed)
    return found


def _readers(members: Iterable[Member]) -> dict[Buffer, list[Member]]:
    readers = defaultdict(list)
    for member in members:
        for pattern in member.patterns:
            readers[pattern.tensor].append(member)
    return readers


def _only_for(root: Member, funcs: Mapping[Buffer, Member], readers: Mapping[Buffer, Sequence[Member]]) -> list[Member]:
    """The root, and the nearest of the members that only it needs. No others can join its kernel."""
    found = [root]
    for member in islice(found, _MOST_BEHIND):
        behind = (funcs[pattern.tensor] for pattern in member.patterns if pattern.tensor in funcs)
        found += [each for each in behind if each not in found and all(r in found for r in readers[each.func])]
    return found


def _kind(member: Member, members: Mapping[Buffer, Member], goal: Goal) -> str:
    definition = member.definition
    if any(loop.extent == 0 for loop in definition.axes + definition.reduced):
        return "plain"
    if member.kind or definition.ranks:
        return member.kind or "plain"
    if find_pixel_sum(definition):
        return "pixel sum"
    if product := find_product(definition):
        few = len(product.pixels) == 1 and goal.length(*product.pixels) <= _few_rows(product, goal)
        slim = product.channels_last and (product.group or GROUP) < GROUP  # little more than a depthwise layer
        mix = all(loop.extent.range[1] <= FEW_CHANNELS for loop in (product.filters, *product.channels))
        if not (slim or (mix and not suits_tensor_cores(product, goal)) or (few and is_long_reduction(member, goal))):
            return "tensor" if suits_tensor_cores(product, goal) else "blocked"
    # Where the outputs alone fill the chip, a reduction over a Func may take that in, a step at a time.
    many = goal.points(definition.axes) >= _MANY_OUTPUTS * goal.multiprocessors
    terms = {pattern.tensor for pattern in member.patterns if pattern.in_terms}
    fusing = many and any(func in members and not find_product(members[func].definition) for func in terms)
    if is_long_reduction(member, goal) and not fusing:
        return "reduction"
    return "stencil" if definition.axes else "plain"


def _few_rows(product: Contraction, goal: Goal) -> int:
    """How many rows of a product are better made as reductions.

    As reductions, rows each read all the weights. That is cheap only while those are few and stay in the cache, and
    while an output's weights lie side by side, so that a warp takes them in a step or two.
    """
    elements = goal.points(product.weights.loops)
    large = elements * product.weights.size > _CACHED_BYTES
    if suits_tensor_cores(product, goal) and (large or Layer(product, goal).transposes_weights):
        return 1
    if large:
        return _FEW_PIXELS
    rows = min(
        _FEW_OUTPUTS * goal.multiprocessors // goal.length(product.filters),
        _FEW_TERMS * goal.multiprocessors // elements,
    )
    return max(_FEW_PIXELS, rows)


def _kernel(root: Member, kind: str, goal: Goal, choices: Choices) -> Schedule:
    if kind == "concatenation":
        return Schedule().compute_root(in_place=True)
    if rule := _RULES.get(kind):
        return rule(root, goal, choices)
    if kind in ("pixel sum", "outer products") and (product := find_pixel_sum(root.definition)):
        sides = product.filters.extent != 1 and not all(dim.taps for dim in product.pixels.values())
        suits = kind == "pixel sum" and sides and suits_tensor_cores(product, goal)
        if suits and choices.pick("tensor cores", True, (False, True)):
            return summed_schedule(product, goal, choices)
        return outer_products_schedule(product, goal, choices)
    if kind != "plain" and (product := find_product(root.definition)):
        return (tensor_schedule if kind == "tensor" else blocked_schedule)(product, goal, choices)
    return plain_schedule(root.definition, goal, choices)


def _small_weights(pipeline: Pipeline, kinds: Mapping[Member, str]) -> list[Buffer]:
    """The inputs of which all threads read the same element at once, as constant memory wants."""
    placed, room, all_readers = [], _PLACED_BYTES, _readers(kinds)
    for tensor in pipeline.inputs:
        readers = [(member, pattern) for member in all_readers[tensor] if (pattern := member.pattern_of(tensor))]
        moving = (axis for m, p in readers for axis in m.definition.axes if axis in p.loops)
        alike = all(kinds[m] in ("stencil", "recurrence") for m, _ in readers)
        alike &= all(axis.extent.range[1] <= FEW_CHANNELS for axis in moving)
        alike &= not any(at.has_data for _, p in readers for read in p.reads for at in read.indices)
        if readers and alike and all(extent.fixed for extent in tensor.shape) and 0 < tensor.nbytes <= room:
            placed.append(tensor)
            room -= round_up(tensor.nbytes, 8)
    return placed

"""Decides which Funcs keep a loop nest, and which of those share a kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...ir import expr as ir
from ...ir.expr import Buffer
from ...ir.index import Var
from ...lang.algorithm.pipeline import Definition, Pipeline
from ...lang.schedule.schedule import Schedule
from ...lower.inline import inline_funcs
from ...lower.plan import make_plan
from ...lower.siblings import join_outputs
from .choices import Choices, Goal
from .patterns import Pattern, patterns_of
from .products import find_product

_CHEAP_OPERATIONS = 12  # of a Func that may as well be computed at each read
_MANY_FILTERS = 8
_MOST_FUSED = 6
_MOST_EDGE_READS = 300  # behind one element past a folded edge, which is computed from global memory
_USUAL_TILES = {1: (1024,), 2: (64, 64), 3: (8, 16, 32)}  # by the number of axes with a halo
_MOST_GROWTH = 3.2  # of such a tile, by the halos of fused Funcs


@dataclass(frozen=True, eq=False)
class Member:
    definition: Definition
    patterns: Sequence[Pattern]

    @property
    def func(self) -> Buffer:
        return self.definition.buffer

    def pattern_of(self, tensor: Buffer) -> Pattern | None:
        return next((pattern for pattern in self.patterns if pattern.tensor is tensor), None)

    def all_taps(self, goal: Goal) -> dict[Var, int]:
        return {tap: goal.length(tap) for tap in self.definition.reduced}


def members_of(pipeline: Pipeline, goal: Goal, share: bool) -> list[Member]:
    """Producers first. With `share`, a Func whose values neighbouring outputs have in common is not inlined."""
    schedule = Schedule()
    shared = (*_worth_sharing(pipeline), *_factors(pipeline, goal)) if share else ()
    for func in dict.fromkeys((*shared, *_layers_among_outputs(pipeline, goal)[1:])):
        schedule = schedule.on(func.name).compute_root()
    plan = make_plan(pipeline, schedule, goal.arch)
    return [Member(d, patterns_of(d)) for d in join_outputs(plan, inline_funcs(plan, {})).values()]


def _layers_among_outputs(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The outputs that are layers.

    Two of these in one nest would be no product, and lose its tiling and its tensor cores.
    """
    products = {output: find_product(pipeline.definitions[output]) for output in pipeline.outputs}
    return [output for output, p in products.items() if p and p.length(p.filters, goal) >= _MANY_FILTERS]


def _worth_sharing(pipeline: Pipeline) -> list[Buffer]:
    patterns = {func: patterns_of(definition) for func, definition in pipeline.definitions.items()}
    found: dict[Buffer, None] = {}
    for reader, definition in pipeline.definitions.items():
        for pattern in [] if find_product(definition) else patterns[reader]:
            own = pipeline.definitions.get(pattern.tensor)
            if own and pattern.windows and not own.reductions and own.buffer not in pipeline.outputs:
                # Inlined, a constant border would be a test at every read.
                tested = any("constant" in read.modes for read in pattern.reads)
                costly = sum(1 for _ in ir.nodes(own.result)) > _CHEAP_OPERATIONS
                if tested or costly or any(p.windows for p in patterns[own.buffer]):
                    found[own.buffer] = None
    return list(found)


def _factors(pipeline: Pipeline, goal: Goal) -> list[Buffer]:
    """The Funcs that a product would compute again for every filter, or that would cost it its tensor cores."""
    found = []
    for product in filter(None, map(find_product, pipeline.definitions.values())):
        for func in (product.image.tensor, product.weights.tensor):
            own = pipeline.definitions.get(func)
            pointwise = own and not own.reductions and func not in pipeline.outputs
            if pointwise and product.length(product.filters, goal) >= _MANY_FILTERS and not _is_view(func, pipeline):
                found.append(func)
    return found


def _is_view(func: Buffer, pipeline: Pipeline) -> bool:
    """Whether, inlined, it is a box of a stored array, at most widened."""
    own = pipeline.definitions.get(func)
    if own is None or own.reductions:
        return True
    value = own.result
    while isinstance(value, ir.Op) and value.name in ("cast", "tf32") and value.dtype.itemsize >= 4:
        (value,) = value.operands
    return isinstance(value, ir.Access) and all(p.dims for p in patterns_of(own)) and _is_view(value.buffer, pipeline)


def find_groups(
    pipeline: Pipeline, members: Sequence[Member], may_fuse: Callable[[Member], bool], goal: Goal, choices: Choices
) -> list[list[Member]]:
    """Producers first, and within a group consumers first. Each Func takes in the groups behind it that it can."""
    groups: dict[Member, list[Member]] = {}
    read_by: dict[Buffer, set[Member]] = {}
    for member in members:
        for pattern in member.patterns:
            read_by.setdefault(pattern.tensor, set()).add(member)
    for member in members:
        group = [member]
        for behind in reversed(list(groups)) if may_fuse(member) else ():
            readers = read_by.get(behind.func)
            if not readers or not readers <= set(group) or behind.func in pipeline.outputs or not may_fuse(behind):
                continue
            larger = sorted(group + groups[behind], key=members.index, reverse=True)
            if _can_share(larger) and choices.pick(f"{behind.func.name}.fused", _pays(larger, goal), (False, True)):
                group = larger
                del groups[behind]
        groups[member] = group
    return list(groups.values())


def _can_share(group: Sequence[Member]) -> bool:
    """Every fused Func is read axis for axis, through a window of a fixed size."""
    for reader in group:
        if not all(tap.extent.fixed for tap in reader.definition.reduced):
            return False
        for pattern in filter(None, (reader.pattern_of(member.func) for member in group)):
            if pattern.dims is None or len(pattern.dims) != len(reader.definition.axes):
                return False
            for dim, axis in zip(pattern.dims, reader.definition.axes):
                if axis.extent != 1 and not (dim.axis is axis and dim.stride > 0 and dim.divisor == 1):
                    return False
    return len(group) <= _MOST_FUSED


def _pays(group: Sequence[Member], goal: Goal) -> bool:
    axes = windowed_axes(group, goal)
    if len(axes) > len(_USUAL_TILES):
        return False
    tile = dict(zip(axes, _USUAL_TILES.get(len(axes), ())))
    boxes = boxes_of(group, tile, goal)
    elements = max((p.elements(boxes[m] | m.all_taps(goal)) for m in group for p in m.patterns), default=0)
    edge_reads = [_reads_behind(member, group, goal) for member in group[1:] if has_edge_elements(member, group)]
    return elements <= _MOST_GROWTH * math.prod(tile.values()) and sum(edge_reads) <= _MOST_EDGE_READS


def _reads_behind(member: Member, group: Sequence[Member], goal: Goal) -> int:
    behind = {other.func: other for other in group}
    each = (
        len(p.reads) * (_reads_behind(behind[p.tensor], group, goal) if p.tensor in behind else 1)
        for p in member.patterns
        if not p.loops.isdisjoint(member.definition.axes)
    )
    return math.prod(member.all_taps(goal).values()) * sum(each)


def has_edge_elements(member: Member, group: Sequence[Member]) -> bool:
    """Whether a reader's border folds an axis along which the Func, or one fused behind it, has a window."""
    own = _windowed_dims(member, group)
    for pattern in filter(None, (reader.pattern_of(member.func) for reader in group)):
        for d, dim in enumerate(pattern.dims or ()):
            folds = any(read.modes[d] not in (None, "constant") for read in pattern.reads)
            if folds and dim.is_window and d in own:
                return True
    return False


def _windowed_dims(member: Member, group: Sequence[Member]) -> set[int]:
    windowed = {dim.axis for pattern in member.patterns for dim in pattern.windows}
    behind = (_windowed_dims(other, group) for other in group if member.pattern_of(other.func))
    return {d for d, axis in enumerate(member.definition.axes) if axis in windowed}.union(*behind)


def boxes_of(group: Sequence[Member], tile: Mapping[Var, int], goal: Goal) -> dict[Member, dict[Var, int]]:
    """The values of each axis that each Func computes for one tile of the first."""
    boxes = {group[0]: dict(tile)}
    for member in group[1:]:
        needs = [p.box(boxes[r] | r.all_taps(goal)) for r in boxes if (p := r.pattern_of(member.func))]
        boxes[member] = dict(zip(member.definition.axes, map(max, zip(*needs))))
    return boxes


def halos_of(group: Sequence[Member], goal: Goal) -> dict[Var, int]:
    """For each axis of the first Func, the elements beyond one that an output reaches."""
    halos, boxes = dict.fromkeys(group[0].definition.axes, 0), boxes_of(group, {}, goal)
    for member in group:
        for axis, own in zip(halos, member.definition.axes):
            dims = [dim for p in member.patterns if (dim := p.dim_of(own)) and (dim.is_window or not dim.taps)]
            halos[axis] = max([halos[axis], *(dim.elements(boxes[member] | member.all_taps(goal)) - 1 for dim in dims)])
    return halos


def windowed_axes(group: Sequence[Member], goal: Goal) -> list[Var]:
    return [axis for axis, halo in halos_of(group, goal).items() if halo]

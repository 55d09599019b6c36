"""Chains of butterflies: a thread makes all the outputs of one, and a block as many rounds as its memory holds."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial

from ...ir.expr import Buffer
from ...ir.hardware import KB
from ...ir.index import Div, Mod, Var
from ...ir.regions import Interval
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .design import Rule
from .fitting import by_name, ceil_div, fresh, tiled
from .members import FEW_CHANNELS, Member
from .stencils.stencil import Box, Stencil
from .stencils.threads import elements, loops_over, merge

_REPEATED = 1.3  # times that a fused Func's elements may be computed
_GPU_POINTS, _CPU_POINTS = 2048, 4096  # of a block or a task, at least
_LANES = 16
_THREAD_BYTES = 8 * KB  # of a block's threads, each with one element
_SCRATCH_BYTES = 2 * KB * KB


class Chain:
    """A root and the Funcs fused into it, consumers first, with a tile under which none is computed twice."""

    def __init__(self, stencils: Sequence[Stencil], goal: Goal) -> None:
        self.stencils, self.root, self.goal = stencils, stencils[0], goal
        self.mixed = {each.func: each.definition.mixed for each in stencils}
        self.tile = self._grown(self._with_lanes(self._least_tile()))

    def _least_tile(self) -> dict[Var, int]:
        """Each axis is cut after the period of its reads, unless to take it whole saves work."""
        axes, reads = self.root.axes, self.root.definition.reads()
        atoms = [atom for read in reads for at in read.indices for atom in at.atoms() if isinstance(atom, Div | Mod)]
        divisors = {
            axis: [a.divisor.const for a in atoms if a.divisor.fixed and axis in a.index.terms] for axis in axes
        }
        periods = {axis: int(min(math.lcm(*divisors[axis]), axis.extent.range[1])) or 1 for axis in axes}
        tile = {axis: max(axis.extent.const, 1) if axis.extent.fixed else periods[axis] for axis in axes}
        for axis in (axis for axis in axes if axis is not axes[-1] or tile[axis] > FEW_CHANNELS):
            part = tile | {axis: periods[axis]}
            tile = part if self._work(part) <= _REPEATED * self._work(tile) else tile
        return tile

    def _doubled(self, tile: Mapping[Var, int], axis: Var) -> dict[Var, int] | None:
        most = self.goal.length(axis) if self.goal.knows(axis) else math.inf
        return {**tile, axis: int(min(2 * tile[axis], most))} if tile[axis] < most else None

    def _with_lanes(self, tile: dict[Var, int]) -> dict[Var, int]:
        """Wide enough for the last axis of each Func to fill the lanes."""
        for func, axis in itertools.product(self.mixed, reversed(self.root.axes)):
            while (width := self.boxes(tile)[func][-1].length) < _LANES and (wider := self._doubled(tile, axis)):
                if self.boxes(wider)[func][-1].length == width:
                    break
                tile = wider
        return tile

    def _grown(self, tile: dict[Var, int]) -> dict[Var, int]:
        least = _CPU_POINTS if self.goal.arch.simd_bytes else _GPU_POINTS
        for axis in reversed(self.root.axes):
            while 2 * max(self._points(tile)) <= least and (wider := self._doubled(tile, axis)):
                tile = wider
        return tile

    def boxes(self, tile: Mapping[Var, int]) -> dict[Buffer, Box]:
        whole = {axis for axis, n in tile.items() if axis.extent == n}
        parts = enumerate(self.root.axes)
        boxes = {
            self.root.func: tuple(
                Interval(0, tile[a] - 1) if a in whole else Interval.moving(tile[a], d) for d, a in parts
            )
        }
        for stencil in self.stencils:
            for source in (source for source in stencil.sources if source.tensor in self.mixed):
                merge(boxes, source.tensor, source.reads.box(loops_over(stencil, boxes[stencil.func])))
        return boxes

    def _points(self, tile: Mapping[Var, int]) -> list[int]:
        """What a block computes of each Func. Any of a butterfly's outputs costs as much as all."""
        boxes = self.boxes(tile)
        return [
            math.prod(
                a.extent.const if a is self.mixed[each.func] else n.length for a, n in zip(each.axes, boxes[each.func])
            )
            for each in self.stencils
        ]

    def _work(self, tile: Mapping[Var, int]) -> float:
        return sum(self._points(tile)) * math.prod(self.goal.length(axis) / n for axis, n in tile.items())

    @property
    def fits(self) -> bool:
        boxes, points, goal = self.boxes(self.tile), self._points(self.tile), self.goal
        blocks = math.prod(ceil_div(goal.length(axis), n) for axis, n in self.tile.items())
        if blocks * points[-1] > _REPEATED * math.prod(map(goal.length, self.stencils[-1].axes)):
            return False
        held = [0, *(elements(boxes[each.func]) * each.func.dtype.itemsize for each in self.stencils[1:])]
        if goal.arch.simd_bytes:
            return max(map(sum, itertools.pairwise(held))) <= _SCRATCH_BYTES
        threads = (n // k.extent.const * func.dtype.itemsize for n, (func, k) in zip(points, self.mixed.items()) if k)
        return sum(sorted(held)[-2:]) <= goal.shared_bytes(1) and max(threads, default=0) <= _THREAD_BYTES


def chains(
    members: Sequence[Member], among: Set[Member], pipeline: Pipeline, goal: Goal
) -> dict[tuple[Member, ...], Rule]:
    """The groups that share a kernel, each with its root first, and their rules."""
    if not any(member.definition.mixed for member in members):
        return {}
    goal = goal.for_arrays(pipeline.outputs)
    return {
        tuple(each.member for each in chain.stencils): partial(_schedule, chain)
        for chain in _chains(members, among, pipeline, goal)
    }


def _chains(members: Sequence[Member], among: Set[Member], pipeline: Pipeline, goal: Goal) -> Iterator[Chain]:
    rounds = {member.func for member in members if member.definition.mixed}
    readers = {m.func: {other.func for other in members if other.pattern_of(m.func)} for m in members}
    left = [
        m for m in members if not (m.kind or m.definition.reductions or m.definition.siblings) and m.definition.axes
    ]
    while left:
        root = left.pop()
        if root.func not in rounds and not any(map(root.pattern_of, rounds)):
            continue
        chain = Chain([Stencil(root, goal)], goal)
        for member in reversed(left[:]) if root in among else ():
            own = readers[member.func]
            near = own and own <= chain.mixed.keys() and (member.func in rounds or own <= rounds)
            if (
                near
                and member.func not in pipeline.outputs
                and (longer := Chain([*chain.stencils, Stencil(member, goal)], goal)).fits
            ):
                chain = longer
                left.remove(member)
        yield chain


def _schedule(chain: Chain, choices: Choices) -> Schedule:
    root, tile, schedule = chain.root, chain.tile, Schedule()
    if (own := chain.mixed[root.func]) or chain.goal.arch.simd_bytes or math.prod(tile.values()) <= _GPU_POINTS // 2:
        schedule = tiled(schedule, root.axes, tile)
        schedule = schedule.per_thread(**by_name({own: tile[own]}, [own])) if own else schedule
    else:  # the block's threads take the outputs in turn
        inner, point, step = by_name(tile, root.axes), fresh("point", root.definition), fresh("step", root.definition)
        for name, count in inner.items():
            schedule = schedule.split(name, count, outer=f"{name}_block")
        schedule = schedule.blocks(*(axis.name + "_block" * (axis.name in inner) for axis in root.axes))
        schedule = schedule.fuse(*inner, into=point) if len(inner) > 1 else schedule
        point = point if len(inner) > 1 else next(iter(inner))
        schedule = schedule.split(point, choices.pick("threads", 256, (128, 512)), outer=step).threads(point)
    boxes = chain.boxes(tile)
    for stencil in chain.stencils[1:]:
        schedule = schedule.on(stencil.func.name).compute_at("shared")
        if (axis := chain.mixed[stencil.func]) and (count := boxes[stencil.func][stencil.axes.index(axis)].length) > 1:
            schedule = schedule.per_thread(**{axis.name: count})
    return schedule

"""Rounds that share a kernel: their tile, and which of them pass through shared memory."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ....ir.expr import Buffer, substitute
from ....ir.hardware import KB
from ....ir.index import Div, Index, Mod, Var, index
from ....ir.regions import Interval
from ..choices import Goal
from ..fitting import ceil_div, fresh
from ..members import FEW_CHANNELS, Member
from ..patterns import patterns_of
from ..stencils.stencil import Box, Stencil
from ..stencils.threads import elements, loops_over, merge

_REPEATED = 1.3  # times that a fused Func's elements may be computed
_GPU_POINTS, _CPU_POINTS = 2048, 4096  # of a block or a task, at least
_LANES = 16
_HELD_BYTES = 128 * KB  # of one round, in the registers of a block
_SCRATCH_BYTES = 2 * KB * KB


def room(goal: Goal, resident: int) -> int:
    """A block's shared memory, less what the padding of rows may take."""
    return goal.shared_bytes(resident) * 15 // 16


class Chain:
    """A root and the Funcs fused into it, consumers first, with a tile under which none is computed twice."""

    def __init__(self, stencils: Sequence[Stencil], goal: Goal) -> None:
        self.stencils, self.root, self.goal = stencils, stencils[0], goal
        self.mixed = {each.func: each.definition.mixed for each in stencils}
        self.tile = self._grown(self._with_lanes(self._least_tile()))
        self._registers = [] if goal.arch.simd_bytes else [each for each in stencils[1:] if self._within_reader(each)]
        self.shared = [each for each in stencils[1:] if each not in self._registers]

    @property
    def held(self) -> list[int]:
        """The bytes of the Funcs in shared memory."""
        boxes = self.boxes(self.tile)
        return [elements(boxes[each.func]) * each.func.dtype.itemsize for each in self.shared]

    def own_axes(self, stencil: Stencil) -> list[Var]:
        """The axes that a thread takes whole: a butterfly's outputs, or those along which a root reads just those."""
        if axis := self.mixed[stencil.func]:
            return [axis]
        return next((self._choosing(stencil, each) for each in self._registers if self._reader(each) is stencil), [])

    def _reader(self, stencil: Stencil) -> Stencil | None:
        first, *others = (each for each in self.stencils if each.member.pattern_of(stencil.func))
        return None if others else first

    def _choosing(self, reader: Stencil, stencil: Stencil) -> list[Var]:
        """The reader's axes that only choose among the results of one of the stencil's butterflies."""
        courses = (
            zip(stencil.axes, source.reads.courses) for source in reader.sources if source.tensor is stencil.func
        )
        moving = {
            s for each in courses for axis, at in each if axis is not self.mixed[stencil.func] for s in at.symbols
        }
        return [axis for axis in reader.axes if axis not in moving and axis.extent == self.tile.get(axis)]

    def _within_reader(self, stencil: Stencil) -> bool:
        """Whether each thread of its one reader can make what it needs, with the same lanes and no work repeated."""
        reader, own = self._reader(stencil), self.mixed[stencil.func]
        if not reader or not (self.mixed[reader.func] or (own and reader is self.root)):
            return False
        whole = [axis] if (axis := self.mixed[reader.func]) else self._choosing(reader, stencil)
        sources, count = (
            [s for s in reader.sources if s.tensor is stencil.func],
            math.prod(a.extent.const for a in whole),
        )
        if any(reader.axes[-1] not in source.reads.courses[-1].symbols for source in sources):
            return False
        if not own:
            return sum(len(source.reads.offsets) for source in sources) <= count
        part = (
            Interval(0, a.extent.const - 1) if a in whole else Interval.moving(1, d) for d, a in enumerate(reader.axes)
        )
        box, boxes = sources[0].reads.box(loops_over(reader, tuple(part))), self.boxes(self.tile)
        one = len(sources) == 1 and all(each.length == 1 for axis, each in zip(stencil.axes, box) if axis is not own)
        butterflies = math.prod(n.length for axis, n in zip(stencil.axes, boxes[stencil.func]) if axis is not own)
        alone = sum(bool(self.mixed.get(source.tensor)) for source in reader.sources) == 1
        return one and alone and count <= 2 * own.extent.const and elements(boxes[reader.func]) <= count * butterflies

    def _least_tile(self) -> dict[Var, int]:
        """The smallest tile. Each axis is cut after the period of its reads, unless to take it whole saves work."""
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
        even = (n for n in range(2 * tile[axis], 3 * tile[axis] + 1) if most % n == 0)
        return {**tile, axis: next(even, int(min(2 * tile[axis], most)))} if tile[axis] < most else None

    def _with_lanes(self, tile: dict[Var, int]) -> dict[Var, int]:
        """The tile, widened until the last axis of each Func fills the lanes."""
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
        points, goal = self._points(self.tile), self.goal
        blocks = math.prod(ceil_div(goal.length(axis), n) for axis, n in self.tile.items())
        if blocks * points[-1] > _REPEATED * goal.points(self.stencils[-1].axes):
            return False
        if goal.arch.simd_bytes:
            return max(map(sum, itertools.pairwise([0, 0, *self.held]))) <= _SCRATCH_BYTES
        fused = (
            n * func.dtype.itemsize
            for n, func in zip(points, self.mixed)
            if self.mixed[func] or func is not self.root.func
        )
        return max(fused, default=0) <= min(_HELD_BYTES, room(goal, 1))


def by_digits(member: Member, goal: Goal) -> Stencil:
    """The stencil with each axis split where its reads divide it, so that a tile can take part of a long period."""
    definition, axes, places = member.definition, list[Var](), dict[Var, Index]()
    atoms = [atom for read in definition.reads() for at in read.indices for atom in at.atoms()]
    for axis in definition.axes:
        dividing = (a for a in atoms if isinstance(a, Div | Mod) and a.divisor.fixed and a.index.symbols == {axis})
        units = list[int]()
        for unit in sorted({atom.divisor.const for atom in dividing}, reverse=True):
            units += [unit] * (1 < unit < axis.extent.range[1] and (not units or units[-1] % unit == 0))
        extents = [axis.extent.ceil_div(n) for n in units[:1]] + [
            index(a // b) for a, b in itertools.pairwise([*units, 1])
        ]
        names = [*(fresh(f"{axis.name}_{unit}s", definition) for unit in units), axis.name]
        axes += (digits := [Var(*each) for each in zip(names, extents)] if units else [axis])
        places[axis] = sum((index(digit) * unit for digit, unit in zip(digits, [*units, 1])), index(0))
    split = replace(definition.map(partial(substitute, values=places)), axes=tuple(axes))
    return Stencil(replace(member, definition=split, patterns=patterns_of(split)), goal, list(places.values()))

"""The time of a group of stencils on a core, with a given tile, and the search for the best one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from ....analysis.cards import CPU_GIGAHERTZ
from ....ir.expr import Buffer
from ....ir.hardware import CACHE_LINE, MOST_SCRATCH_BYTES, round_up
from ....ir.index import Var
from ....ir.regions import FAR, Interval
from ..fitting import ceil_div, even_part
from ..stencils.fusion import Merger
from ..stencils.group import Group
from ..stencils.stencil import Box, Stencil
from ..stencils.threads import elements, loops_over, merge
from . import pace
from .blocks import Block, block_of

_LONGEST_ROW, _MOST_ROWS = 4096, 256
_STEPS = 1, 2, 4, 8, 16, 32, 64
_SLICE = 32  # steps of a tap loop whose length is known only at the call
_EDGE_SLOWDOWN = 20  # of a block or a vector that meets a border with no stage
_FAR_GATHERS = 1.5  # times as long from a whole volume as from a box, whose pitches are constants
_SHORT_SIDE = 600  # that an axis of no fixed length may turn out to have
_ROUNDS = 4


@dataclass(frozen=True)
class Tiling:
    """A task's tile. It takes `steps` of them in turn along one axis, and keeps the rows that they share."""

    tile: tuple[int, ...]
    steps: int = 1
    staged: bool = False  # whether the inputs that are read through a border are


@dataclass(frozen=True)
class Sketch:
    group: Group
    tiling: Tiling
    blocks: Mapping[Stencil, Block]
    microseconds: float
    wary: float  # of a smaller array than expected. It chooses the tile, and has no say in what is fused


def walk_of(group: Group, blocks: Mapping[Stencil, Block]) -> Var | None:
    """The axis along which fused Funcs can keep their rows."""
    axes = [axis for axis in group.root.axes if axis in group.haloed and axis not in blocks[group.root].run]
    return axes[0] if axes and group.fused and not group.stepwise else None


def sliced_taps(group: Group) -> dict[Var, int]:
    return {tap: _SLICE for tap in group.root.taps if not tap.extent.fixed and not group.fused}


def sketch(group: Group, tiling: Tiling, blocks: Mapping[Stencil, Block]) -> Sketch | None:
    root, goal, walk = group.root, group.goal, walk_of(group, blocks) if tiling.steps > 1 else None
    if (found := _boxes(group, tiling, walk, blocks)) is None:
        return None
    boxes, made = found
    if walk and goal.knows(walk):
        steps = ceil_div(goal.length(walk), tiling.tile[root.axes.index(walk)])
        tiling = replace(tiling, steps=even_part(steps, tiling.steps))
    counts = [ceil_div(goal.length(a), n * (tiling.steps if a is walk else 1)) for a, n in zip(root.axes, tiling.tile)]
    outputs = math.prod(round_up(goal.length(a), blocks[root].part.get(a, 1)) for a in root.axes)
    tiles = max(outputs / math.prod(tiling.tile), math.prod(counts) / 2)  # the dead part of a tile is skipped
    staged, repeats = group.bordered * tiling.staged, math.prod(root.taps[tap] for tap in group.outer)

    def size(tensor: Buffer, box: Box) -> int:
        """The box's bytes in scratch memory, where it has the type of its readers' arithmetic."""
        read_as = (goal.arch.simd_bytes // blocks[reader].lanes for reader in group.readers.get(tensor, ()))
        return elements(box) * max(tensor.dtype.itemsize, min(read_as, default=1)) * len(group.views[tensor])

    held = [size(tensor, boxes[tensor]) for tensor in (*group.funcs, *staged)]
    if sum(held) > MOST_SCRATCH_BYTES // 16:
        return None
    # Buffers that keep no rows take each other's place.
    working = sum(held) if walk else sum(sorted(held)[-4:])
    far = min(max(working / pace.SECOND_CACHE - 1, 0), 1)
    per_byte = (working > pace.FIRST_CACHE) / pace.SECOND_BYTES + far / pace.THIRD_BYTES
    per_byte += (working > pace.THIRD_CACHE / 2) / pace.MEMORY_BYTES  # which the cores share
    cycles = 0.0
    for stencil, block in blocks.items():
        box, times = made[stencil.func], repeats if stencil.func in group.stepwise else 1
        lengths = dict(
            zip(stencil.axes, (round_up(each.length, block.part.get(a, 1)) for a, each in zip(stencil.axes, box)))
        )
        across = math.prod(lengths.pop(axis) for axis in block.run)
        rows, vectors = math.prod(lengths.values()), across / block.lanes
        vectors += (not block.vectors) * (across % block.lanes)  # the rest goes lane by lane
        outside = (s for s in stencil.sources if s.tensor not in group.funcs and len(s.tensor.shape) > 2)
        vectors *= _FAR_GATHERS if any(not s.led_by.isdisjoint(block.run) for s in outside) else 1
        kept = elements(boxes[stencil.func]) / elements(box) - 1
        own = (rows * (vectors * block.cycles + 8) + size(stencil.func, box) * per_byte * (stencil is not root)) * times
        cycles += own * (1 + math.ceil(kept) / tiling.steps) + rows * vectors * 2 * (kept <= 1) * kept
        if not tiling.staged and any(source.tensor in group.bordered for source in stencil.sources):
            narrow = any(
                s.in_terms and s.tensor.dtype.itemsize * block.lanes < goal.arch.simd_bytes for s in stencil.sources
            )
            cycles += own * (_EDGE_SLOWDOWN * _share_at_edges(block, group) + narrow)
    for tensor in staged:
        cycles += size(tensor, boxes[tensor]) * (1.5 / goal.arch.simd_bytes + per_byte) + 40 * _runs(
            tensor, boxes, group
        )
    cycles += (repeats > 1) * repeats * size(root.func, made[root.func]) * 2 / pace.SECOND_BYTES
    moving = 0.0
    for tensor in (*group.inputs, root.func):
        if group.sizes[tensor] > pace.SECOND_CACHE:
            whole = elements(boxes[tensor]) < FAR
            once = group.sizes[tensor] / tiles
            read = min(elements(boxes[tensor]) * tensor.dtype.itemsize, FAR) if whole else once
            rate = pace.MEMORY_BYTES if group.sizes[tensor] > pace.THIRD_CACHE else pace.THIRD_BYTES
            taken = min(read, once) / rate + (read - min(read, once)) / pace.SECOND_BYTES
            waits = whole * pace.RUN * _runs(tensor, boxes, group)
            cycles += waits + (tensor in staged) * taken / 4  # little else runs while a stage is copied
            moving += taken
    total = (max(cycles, moving) + min(cycles, moving) / 3) * tiles
    told, tasks = goal.knows(*root.axes), math.prod(counts)
    plain, wary = (pace.with_idle_cores(total, tasks, n, told) / CPU_GIGAHERTZ / 1e3 for n in (0, 1 - told))
    return Sketch(group, tiling, blocks, plain, wary)


def _share_at_edges(block: Block, group: Group) -> float:
    stencil, width = block.stencil, {block.run[0]: max(block.vectors, 1) * block.lanes}
    reach = {axis: max(block.part.get(axis, 1), width.get(axis, 1)) for axis in stencil.windowed}
    # Threads in lanes make the folds of their rows once.
    axes = (axis for axis in reach if block.vectors or axis in block.run)
    lengths = {axis: min(group.goal.length(axis), math.inf if axis.extent.fixed else _SHORT_SIDE) for axis in axes}
    return min(sum(2 * (reach[axis] + 1) / length for axis, length in lengths.items()), 1)


def _runs(tensor: Buffer, boxes: Mapping[Buffer, Box], group: Group) -> float:
    """The pieces that the box falls into in memory. A whole tile's rows go on from one task to the next."""
    lengths = [each.length for each in boxes[tensor]]
    while lengths and lengths.pop() >= group.goal.expected(tensor.shape[len(lengths)]):
        pass
    return math.prod(lengths) if elements(boxes[tensor]) * tensor.dtype.itemsize > CACHE_LINE else 0


def _boxes(
    group: Group, tiling: Tiling, walk: Var | None, blocks: Mapping[Stencil, Block]
) -> tuple[dict[Buffer, Box], dict[Buffer, Box]] | None:
    """What a step holds of each tensor, and what it computes of each Func. None if a Func has no even box."""
    root, sliced = group.root, sliced_taps(group)
    if not walk:
        boxes = group.boxes(tiling.tile, sliced)
        uneven = (each.ragged for stencil in group.fused for each in boxes[stencil.func])
        return None if any(uneven) else (boxes, boxes)
    tile = (Interval.moving(n, d, axis is walk) for d, (axis, n) in enumerate(zip(root.axes, tiling.tile)))
    boxes = {root.func: tuple(Interval(0, e.length - 1) if a in group.whole else e for a, e in zip(root.axes, tile))}
    made = {}
    for stencil in group.stencils:
        box = boxes[stencil.func]
        moving = [each for each in box if each.step]
        if len(moving) != 1 or moving[0].uneven or moving[0].step < 1 or moving[0].step % 1 or box[-1].step:
            return None
        # What a reflection repeats at the top comes only in later steps, unless the root alone reads it, in long ones.
        reflects = any(view[box.index(moving[0])] in ("reflect", "mirror") for view in group.views[stencil.func])
        if reflects and stencil in group.edged and (list(group.readers[stencil.func]) != [root] or moving[0].step < 4):
            return None
        made[stencil.func] = tuple(e._replace(low=max(e.low, e.high + 1 - int(e.step))) if e.step else e for e in box)
        for source in stencil.sources:
            merge(boxes, source.tensor, source.reads.box(loops_over(stencil, made[stencil.func])))
    return boxes, made


def tile_options(group: Group, block: Block) -> list[list[int]]:
    """The tile's lengths for each axis: multiples of the block, and of the period with which the reads round."""
    goal, found = group.goal, []
    for axis in group.root.axes:
        length, unit = goal.length(axis), math.lcm(block.part.get(axis, 1), group.root.periods.get(axis, 1))
        if axis in group.whole or axis in block.run[1:]:
            found.append([round_up(length, block.part.get(axis, 1))])
            continue
        if axis is block.run[0]:
            unit = math.lcm(unit, 1 if block.vectors or length < block.lanes else block.lanes)
        if length > 4:  # the periods of fused Funcs multiply along a chain
            unit = math.lcm(unit, min(math.prod(max(each.periods.values(), default=1) for each in group.fused), 16))
        most = _LONGEST_ROW * (4 if len(block.run) == len(group.root.axes) else 1) if axis in block.run else _MOST_ROWS
        counts = [unit << n for n in range(16) if not n or unit << n <= most]
        if goal.knows(axis):
            counts = [even_part(length, count, unit) for count in (*counts, round_up(min(length, most), unit))]
        found.append(sorted(set(counts)))
    return found


def best_sketch(group: Group, blocks: Mapping[Stencil, Block]) -> Sketch | None:
    """Changes one choice at a time, from wide and short tiles."""
    options, walks = tile_options(group, blocks[group.root]), bool(walk_of(group, blocks))
    tried = cache(lambda tiling: sketch(group, tiling, blocks))

    def changes(tiling: Tiling) -> Iterator[Tiling]:
        for d, counts in enumerate(options):
            yield from (replace(tiling, tile=(*tiling.tile[:d], n, *tiling.tile[d + 1 :])) for n in counts)
        yield from (replace(tiling, steps=steps) for steps in _STEPS if walks)
        yield from [replace(tiling, staged=not tiling.staged)] * bool(group.bordered)

    def cost(tiling: Tiling) -> float:
        return found.wary if (found := tried(tiling)) else math.inf

    best = []
    for steps in (1, 16)[: 1 + walks]:
        tile = tuple(
            c[min(len(c) - 1, 6 if a in blocks[group.root].run else 1)] for a, c in zip(group.root.axes, options)
        )
        tiling = Tiling(tile, steps, bool(group.bordered))
        for _ in range(_ROUNDS * len(options)):
            if cost(better := min(changes(tiling), key=cost)) >= cost(tiling) * 0.998:
                break
            tiling = better
        best.append(tiling)
    return tried(min(best, key=cost))


class CpuFuser(Merger[Sketch]):
    def _searched(self, group: Group, *parts: Sketch) -> Sketch | None:
        return self._once(self._best, group) if group.is_sound else None

    def _best(self, group: Group) -> Sketch | None:
        return best_sketch(group, self._blocks(group))

    def _tiled(self, group: Group, tiling: Tiling) -> Sketch | None:
        return sketch(group, tiling, self._blocks(group))

    def _blocks(self, group: Group) -> dict[Stencil, Block]:
        """Each stencil's block of registers, which is the one that it had alone."""
        alone = ((stencil, self.weighed.get((stencil,))) for stencil in group.stencils)
        return {stencil: own.blocks[stencil] if own else block_of(stencil, group.goal) for stencil, own in alone}

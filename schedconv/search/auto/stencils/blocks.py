"""What one block of a group's kernel does, added up from its phases and its boxes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ....analysis.estimate import Load
from ....ir.expr import Buffer
from ....ir.hardware import (
    BANK_BYTES,
    BANKS,
    BULK_ALIGNMENT,
    BULK_EXTENT,
    KB,
    SECTOR_BYTES,
    VECTOR_BYTES,
    WARP,
    round_up,
)
from ....ir.index import Var
from ....ir.regions import Interval
from ..fitting import ceil_div
from .group import Group
from .stencil import Box
from .threads import Phase, ThreadCost, elements

UNROLLED = 600, 1200, 2100  # terms of a thread. More seldom pay for their misses in the instruction cache
_MISSED_FOLDS = 10  # that a copy costs, on any engine, where all of its row lies past the array's end
_LINE_BYTES = 128  # of the caches. Two blocks that store parts of one both pay for it


@dataclass(frozen=True)
class Tiling:
    """The decisions for one kernel. `part` and `threads` have a number for each axis of the root.

    The `near` Funcs are inlined or in registers, and the other fused ones in shared memory. The phase of such a one
    may have `quarters` / 4 times the root's threads. Its part follows from that, unless `parts` has it.
    Stepwise Funcs are computed for a `batch` of steps at once; with 0, the outer taps are unrolled like any others.
    """

    part: tuple[int, ...]
    threads: tuple[int, ...]
    near: frozenset[Buffer]
    staged: frozenset[Buffer]
    quarters: int = 5
    bulk: bool = True
    unrolled: int = UNROLLED[-1]
    batch: int = 1
    parts: frozenset[tuple[Buffer, tuple[int, ...]]] = frozenset()


@dataclass(frozen=True)
class Work:
    """One phase of a block."""

    phase: Phase
    part: dict[Var, int]
    counts: tuple[int, ...]  # of threads, along each axis
    cost: ThreadCost


@lru_cache(4096)
def stage_bytes(itemsize: int, box: Box, copied: bool = True) -> int:
    """The bytes of a stage, whose rows grow to whole vectors; if it is `copied`, to those of its source."""
    along, *inner = box[-1 - (len(box) > 1 and not box[-1].grain) :]
    pixel = elements(tuple(inner)) * itemsize
    unit = VECTOR_BYTES // math.gcd(VECTOR_BYTES, pixel)
    length = round_up(along.length + along.low % unit * copied, unit)
    return elements(box) // elements((along, *inner)) * length * pixel


def block_load(
    group: Group,
    tiling: Tiling,
    tile: Sequence[int],
    sliced: Mapping[Var, int],
    boxes: Mapping[Buffer, Box],
    works: Sequence[Work],
) -> Load:
    root, goal = group.root, group.goal
    # A size that nobody has told is no reason to fit a tile to it.
    across = [ceil_div(goal.length(a), n) if goal.knows(a) else goal.length(a) / n for a, n in zip(root.axes, tile)]
    load = Load(
        math.ceil(math.prod(across)),
        max(math.prod(work.counts) for work in works),
        _shared_bytes(group, tiling, boxes, works),
    )
    on_border = 1 - math.prod(max(n - 2, 0) / n for n, axis in zip(across, root.axes) if axis in group.haloed)
    load.guessed = True
    load.registers = max(work.cost.registers for work in works) + works[0].cost.accumulators * bool(
        group.stepwise and works[1:]
    )
    batches = math.prod(root.taps[tap] for tap in group.outer) // max(tiling.batch, 1)
    for work in works:
        head, cost, views = work.phase.head, work.cost, len(group.views[work.phase.head.func])
        threads = math.prod(work.counts)
        times = views * (batches if head.func in group.stepwise else 1)
        # Where rows of threads do not fill quarters of a warp, those that span two meet in the banks.
        row = work.counts[head.axes.index(head.along)]
        clash = min(8 / row, 1) * (1 - math.gcd(row, 8) / 8) if row < threads and work.phase.shared else 0
        warps = times * ceil_div(threads, WARP)
        load.issued += warps * cost.instructions
        load.wavefronts += warps * cost.wavefronts * (1 + clash / 2)
        load.requests += warps * cost.requests
        load.constants += warps * cost.constants
        load.scattered += threads / WARP * cost.scattered
        load.serial += times * cost.instructions
        load.stalls += times * cost.stalls
        load.fetches += times * cost.fetches
        load.code += views * cost.code * (max(tiling.batch, 1) if work.phase.is_root else 1)
        load.barriers += times * (not work.phase.is_root)
        load.edges += times * on_border * ((head in group.edged) + len(work.phase.edged))

    slices = math.prod(ceil_div(root.taps[tap], n) for tap, n in sliced.items())
    for output in root.definition.outputs:
        _count_traffic(load, group, output, root.stores.box(dict(zip(root.axes, boxes[root.func]))), 1)
    for tensor in group.inputs:
        box = (
            boxes[tensor]
            if tensor in group.boxed
            else (Interval(0, math.prod(tile) - 1), *[Interval(0, 0)] * (len(tensor.shape) - 1))
        )
        size = _count_traffic(
            load, group, tensor, box, slices * len(group.views[tensor]) if tensor in tiling.staged else slices
        )
        if tensor in tiling.staged:
            width = group.vector_bytes[tensor]
            bulk = tiling.bulk and width == VECTOR_BYTES and all(each.length <= BULK_EXTENT for each in box)
            zeros = bulk and all(mode in (None, "constant") for view in group.views[tensor] for mode in view)
            requests = size / width / WARP
            load.copies += requests * (1 - bulk * (1 - on_border * (not zeros)))
            load.folds += requests * on_border * (not zeros)
            load.folds += requests * group.missed.get(tensor, 0) * _MISSED_FOLDS * (across[-1] > 1)
            load.wavefronts += size / (BANKS * BANK_BYTES)
            load.bulk |= bulk
    load.fetches += slices * bool(tiling.staged)
    load.barriers += (2 * slices - 1) * bool(tiling.staged)
    return load


def _count_traffic(load: Load, group: Group, tensor: Buffer, box: Box, times: int) -> float:
    """Adds the bytes of global memory behind a box, and the separate runs that they lie in. Returns those bytes."""
    run = 1
    for extent, each in zip(reversed(tensor.shape), reversed(box)):
        run *= each.length
        if not extent.fixed or each.length < extent.const:
            break
    rows = elements(box) / run * times
    size = rows * round_up(run * tensor.dtype.itemsize, SECTOR_BYTES)
    load.streamed += min(group.sizes[tensor], size * load.blocks)
    load.moved += size
    load.scattered += (
        rows
        * _LINE_BYTES
        / 2
        * bool(tensor in group.root.definition.outputs and run * tensor.dtype.itemsize % _LINE_BYTES)
    )
    load.runs += rows * (group.sizes[tensor] > KB * KB)
    return size


def _shared_bytes(group: Group, tiling: Tiling, boxes: Mapping[Buffer, Box], works: Sequence[Work]) -> int:
    """A block's shared memory. Two buffers share a slot if a barrier parts the reads of one from the other's fill."""
    held, lives, epoch = {tensor: boxes[tensor] for tensor in tiling.staged}, dict[Buffer, list[int]](), 0
    lives |= {tensor: [-1, -1] for tensor in tiling.staged}
    for work in reversed(works):
        epoch += any(lives[tensor][0] == epoch for tensor in work.phase.shared)
        for tensor in work.phase.shared:
            lives[tensor][1] = epoch
        if not work.phase.is_root:
            box = boxes[func := work.phase.head.func]
            spare = tuple([n * part - each.length for n, part, each in zip(work.counts, work.part.values(), box)])
            held[func], lives[func] = _grown(box, box, spare), [epoch, epoch]
            for tensor in work.phase.shared if any(spare) else ():
                held[tensor] = tuple(map(Interval.hull, held[tensor], _grown(boxes[tensor], box, spare)))
    sizes = {t: stage_bytes(t.dtype.itemsize, box, t in tiling.staged) * len(group.views[t]) for t, box in held.items()}
    slots: list[list[Buffer]] = []
    for tensor in sorted(sizes, key=lambda tensor: (-sizes[tensor], tensor.name)):
        first, last = lives[tensor]
        free = (slot for slot in slots if all(lives[other][1] < first or last < lives[other][0] for other in slot))
        if group.stepwise or (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(tensor)
    return sum(round_up(sizes[slot[0]], BULK_ALIGNMENT) for slot in slots) + BULK_ALIGNMENT * bool(tiling.staged)


@lru_cache(4096)
def _grown(box: Box, by: Box, spare: tuple[int, ...]) -> Box:
    """The box with what is read for the `spare` elements that round another up. Axes are matched from the last."""
    grown = list(box)
    for d in range(-min(len(box), len(by)), 0):
        if spare[d]:
            scale = box[d].grain / by[d].grain if by[d].grain else 1
            grown[d] = box[d]._replace(high=box[d].high + math.ceil(spare[d] * scale))
    return tuple(grown)

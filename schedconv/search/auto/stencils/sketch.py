"""What a group's kernel would ask of the chip with a given tiling, worked out from its boxes without lowering it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ....analysis.estimate import Load, microseconds
from ....ir.expr import Buffer
from ....ir.hardware import BANK_BYTES, BANKS, BULK_EXTENT, KB, MAX_THREADS, SECTOR_BYTES, VECTOR_BYTES, WARP, round_up
from ....ir.index import Var
from ....ir.regions import Interval
from ..fitting import ceil_div, even_part, fitted
from .group import Group
from .stencil import Box
from .threads import Phase, ThreadCost, elements, thread_cost

MOST_TERMS = 2100  # of a thread, unrolled: more would overflow the instruction cache
_SLICED_BYTES = 72 * KB  # so that three blocks fit
_LINE_BYTES = 128  # of the caches. Two blocks that store parts of one both pay for it
_MOST_CODE = 8000


@dataclass(frozen=True)
class Tiling:
    """The decisions for one kernel. `part` and `threads` have a number for each axis of the root.

    A fused Func's phase may have `quarters` of the root's threads. Its part follows, unless `columns` or `rows` say.
    """

    part: tuple[int, ...]
    threads: tuple[int, ...]
    near: frozenset[Buffer]
    staged: frozenset[Buffer]
    quarters: int = 5
    bulk: bool = True
    unrolled: int = MOST_TERMS
    stepped: bool = True
    parts: frozenset[tuple[Buffer, tuple[int, ...]]] = (
        frozenset()
    )  # of fused Funcs, where they are not to be worked out


@dataclass(frozen=True)
class Work:
    """One phase of a block."""

    phase: Phase
    part: dict[Var, int]
    counts: tuple[int, ...]  # of threads, along each axis
    cost: ThreadCost

    @property
    def warps(self) -> int:
        return ceil_div(math.prod(self.counts), WARP)


@dataclass(frozen=True)
class Sketch:
    group: Group
    tiling: Tiling
    tile: dict[Var, int]
    sliced: dict[Var, int]
    boxes: Mapping[Buffer, Box]
    works: Sequence[Work]  # the root's first
    load: Load
    microseconds: float


class Sketcher:
    """Sketches kernels, and remembers the phases that they have in common."""

    def __init__(self) -> None:
        self._costs: dict[object, ThreadCost | None] = {}
        self._options: dict[object, list[tuple[dict[Var, int], ThreadCost]]] = {}
        self._works: dict[object, Work | None] = {}

    def sketch(self, group: Group, tiling: Tiling) -> Sketch | None:
        """None if no such kernel can run."""
        root, goal = group.root, group.goal
        if (phases := group.phases(tiling.near, tiling.staged, tiling.stepped)) is None:
            return None
        counts = tuple(fitted(axis, n, goal, each) for axis, n, each in zip(root.axes, tiling.threads, tiling.part))
        tile, threads = tuple(n * each for n, each in zip(counts, tiling.part)), math.prod(counts)
        sliced = _slices(group, tile, tiling.staged)
        boxes, part = group.boxes(tile, sliced), dict(zip(root.axes, tiling.part))
        if threads > MAX_THREADS or not (cost := self._cost(group, phases[0], part, sliced, tiling.unrolled)):
            return None
        works = [Work(phases[0], part, counts, cost)]
        most = min(round_up(threads * tiling.quarters // 4, WARP), MAX_THREADS)
        for phase in phases[1:]:
            if not (work := self._fused(group, phase, boxes[phase.head.func], most, tiling)):
                return None
            works.append(work)
        load = _load(group, tiling, tile, sliced, boxes, works)
        if load.shared_bytes > goal.arch.shared_bytes * 7 // 8 or load.code > _MOST_CODE:
            return None
        return Sketch(
            group, tiling, dict(zip(root.axes, tile)), sliced, boxes, works, load, microseconds(load, goal.card)
        )

    def _cost(
        self, group: Group, phase: Phase, part: Mapping[Var, int], sliced: Mapping[Var, int], most: int
    ) -> ThreadCost | None:
        if (key := (phase, *part.values(), *sliced.items(), most)) not in self._costs:
            self._costs[key] = thread_cost(phase, part, sliced, most, group.placed, group.goal)
        return self._costs[key]

    def _fused(self, group: Group, phase: Phase, box: Box, most: int, tiling: Tiling) -> Work | None:
        """The cheapest way for at most so many threads to compute the box, or else the one with the fewest."""
        asked = dict(tiling.parts).get(phase.head.func)
        lengths = tuple(each.length for each in box)
        if any(each.grain % phase.head.periods.get(axis, 1) or each.uneven for axis, each in zip(phase.head.axes, box)):
            return None
        if (key := (phase, lengths, most, tiling.unrolled, asked)) in self._works:
            return self._works[key]
        if (phase, tiling.unrolled, asked) not in self._options:
            parts = [dict(zip(phase.head.axes, asked))] if asked else parts_for(phase, box)
            costs = ((part, self._cost(group, phase, part, {}, tiling.unrolled)) for part in parts)
            self._options[phase, tiling.unrolled, asked] = [(part, cost) for part, cost in costs if cost]
        best, lowest = None, (math.inf, math.inf)
        for part, cost in self._options[phase, tiling.unrolled, asked]:
            counts = tuple(-(-length // each) for length, each in zip(lengths, part.values()))
            warps = -(-math.prod(counts) // WARP)
            cycles = warps * (cost.instructions / 4 + cost.wavefronts / 2) + cost.instructions / 4
            if (
                warps * WARP <= MAX_THREADS
                and (rank := (max(warps * WARP, most), cycles * (1 + max(cost.registers - 56, 0) / 100))) < lowest
            ):
                best, lowest = Work(phase, part, counts, cost), rank
        self._works[key] = best
        return best


def parts_for(phase: Phase, box: Box) -> Iterator[dict[Var, int]]:
    """The parts worth trying for a fused Func: a column or a vector wide, and of several heights."""
    head, still = phase.head, dict(phase.still)
    moving = [axis for axis, each in zip(head.axes, box) if axis not in still and each.length > 1]
    vector = (
        VECTOR_BYTES // max(head.func.dtype.itemsize, 2) // (2 if head.merged and head.axes[-1].extent % 2 == 0 else 1)
    )
    options = {axis: [still[axis].length if axis in still else 1] for axis in head.axes}
    for n, axis in enumerate(reversed(moving[-3:])):
        wanted = (
            (1, vector, 3 * vector, 5 * vector) if len(moving) == 1 else (1, vector),
            (1, 2, 3, 4, 6, 9, 18),
            (1, 2, 4),
        )[n]
        options[axis] = sorted({round_up(each, head.periods.get(axis, 1)) for each in wanted})
    return (dict(zip(options, counts)) for counts in product(*options.values()))


def _bytes(tensor: Buffer, box: Box) -> int:
    """Of a stage, whose rows grow to whole vectors."""
    row = math.prod(each.length for each in box[-1 - (len(box) > 1 and not box[-1].grain) :])
    return elements(box) // row * round_up(row * tensor.dtype.itemsize, VECTOR_BYTES)


def _slices(group: Group, tile: tuple[int, ...], staged: frozenset[Buffer]) -> dict[Var, int]:
    """Taps are taken a slice at a time where they have no fixed number, or shared memory cannot hold their elements."""
    if group.fused or not (counts := group.root.taps):
        return {}

    def size(sliced: Mapping[Var, int]) -> int:
        return sum(_bytes(tensor, group.boxes(tile, sliced)[tensor]) * len(group.views[tensor]) for tensor in staged)

    sliced = {tap: even_part(counts[tap], 32 if len(counts) > 1 else 64, 8) for tap in counts if not tap.extent.fixed}
    while size(sliced) > min(_SLICED_BYTES, group.goal.arch.shared_bytes * 3 // 4):
        halves = [
            sliced | {tap: ceil_div(n, 16) * 8 if n > 8 else ceil_div(n, 2)} for tap, n in (counts | sliced).items()
        ]
        if size(smallest := min(halves, key=size)) > 0.8 * size(sliced):  # the tile is too large, and not its halo
            break
        sliced = smallest
    return {tap: sliced[tap] for tap in counts if tap in sliced}


def _load(
    group: Group,
    tiling: Tiling,
    tile: Sequence[int],
    sliced: Mapping[Var, int],
    boxes: Mapping[Buffer, Box],
    works: Sequence[Work],
) -> Load:
    root, goal = group.root, group.goal
    across = [ceil_div(goal.length(axis), n) for axis, n in zip(root.axes, tile)]
    load = Load(
        math.prod(across), max(math.prod(work.counts) for work in works), _shared_bytes(group, tiling, boxes, works)
    )
    on_border = 1 - math.prod(max(n - 2, 0) / n for n, axis in zip(across, root.axes) if axis in group.haloed)
    load.registers = max(work.cost.registers for work in works) + works[0].cost.accumulators * bool(
        group.stepwise and works[1:]
    )
    for work in works:
        head, cost, views = work.phase.head, work.cost, len(group.views[work.phase.head.func])
        times = views * (math.prod(root.taps[tap] for tap in group.outer) if head.func in group.stepwise else 1)
        # Where rows of threads do not fill quarters of a warp, those that span two meet in the banks.
        row = work.counts[head.axes.index(head.along)]
        clash = (
            min(8 / row, 1) * (1 - math.gcd(row, 8) / 8) if row < math.prod(work.counts) and work.phase.shared else 0
        )
        load.issued += times * work.warps * cost.instructions
        load.wavefronts += times * work.warps * cost.wavefronts * (1 + clash / 2)
        load.requests += times * work.warps * cost.requests
        load.constants += times * work.warps * cost.constants
        load.scattered += math.prod(work.counts) / WARP * cost.scattered
        load.serial += times * cost.instructions
        load.stalls += times * cost.stalls
        load.fetches += times * cost.fetches
        load.code += views * cost.code
        load.barriers += times * (not work.phase.is_root)
        load.edges += times * on_border * sum(each in group.edged for each in (head, *work.phase.near))

    slices = math.prod(ceil_div(root.taps[tap], n) for tap, n in sliced.items())
    for output in root.definition.outputs:
        _count_traffic(load, group, output, root.stores.box(dict(zip(root.axes, boxes[root.func]))), 1)
    for tensor in group.inputs:
        box = (
            boxes[tensor]
            if group.is_boxed(tensor)
            else (Interval(0, math.prod(tile) - 1), *[Interval(0, 0)] * (len(tensor.shape) - 1))
        )
        size = _count_traffic(
            load, group, tensor, box, slices * len(group.views[tensor]) if tensor in tiling.staged else slices
        )
        if tensor in tiling.staged:
            width = group.vector_bytes(tensor)
            bulk = (
                tiling.bulk
                and goal.arch.has_bulk_copy
                and width == VECTOR_BYTES
                and all(each.length <= BULK_EXTENT for each in box)
            )
            zeros = bulk and all(mode in (None, "constant") for view in group.views[tensor] for mode in view)
            load.copies += size / width / WARP * (1 - bulk * (1 - on_border * (not zeros)))
            load.folds += size / width / WARP * on_border * (not zeros)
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
    """As lowering lays it out: buffers share a slot if the last phase that reads one ends before the other is filled."""
    sizes = {tensor: _bytes(tensor, boxes[tensor]) * len(group.views[tensor]) for tensor in tiling.staged}
    lives = {tensor: [-1, -1] for tensor in tiling.staged}
    for n, work in enumerate(reversed(works)):
        func, lengths = work.phase.head.func, (count * each for count, each in zip(work.counts, work.part.values()))
        held = tuple(Interval(0, length - 1, each.grain) for each, length in zip(boxes[func], lengths))
        if not work.phase.is_root:
            sizes[func], lives[func] = _bytes(func, held) * len(group.views[func]), [n, n]
        for tensor in work.phase.shared:
            lives[tensor][1] = n
    slots: list[list[Buffer]] = []
    for tensor in sorted(sizes, key=lambda tensor: (-sizes[tensor], tensor.name)):
        first, last = lives[tensor]
        free = (slot for slot in slots if all(lives[other][1] < first or last < lives[other][0] for other in slot))
        if group.stepwise or (slot := next(free, None)) is None:
            slots.append(slot := [])
        slot.append(tensor)
    return sum(sizes[slot[0]] for slot in slots)

"""What a group's kernel would ask of the chip with a given tiling, worked out from its boxes without lowering it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from ....analysis.estimate import Load, microseconds
from ....ir.expr import Buffer
from ....ir.hardware import KB, MAX_REGISTERS, MAX_THREADS, VECTOR_BYTES, WARP, registers_for, round_up
from ....ir.index import Var
from ..fitting import ceil_div, even_part, fitted
from .blocks import Tiling, Work, block_load, stage_bytes
from .group import Group
from .stencil import Box
from .threads import Phase, ThreadCost, thread_cost

_SLICED_BYTES = 72 * KB  # so that three blocks fit
_MOST_CODE = 8000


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
        self._last: tuple[Group | None, dict[Tiling, Sketch | None]] = None, {}  # a group's searches cross each other

    def sketch(self, group: Group, tiling: Tiling) -> Sketch | None:
        """The group's kernel under this tiling, or None if it cannot run."""
        if group is not self._last[0]:
            self._last = group, {}
        if tiling not in (known := self._last[1]):
            known[tiling] = self._sketch(group, tiling)
        return known[tiling]

    def _sketch(self, group: Group, tiling: Tiling) -> Sketch | None:
        root, goal = group.root, group.goal
        if (phases := group.phases(tiling.near, tiling.staged, tiling.batch)) is None:
            return None
        counts = tuple(fitted(axis, n, goal, each) for axis, n, each in zip(root.axes, tiling.threads, tiling.part))
        tile, threads = tuple(n * each for n, each in zip(counts, tiling.part)), math.prod(counts)
        sliced = _slices(group, tile, tiling.staged)
        boxes, part = group.boxes(tile, sliced, tiling.batch), dict(zip(root.axes, tiling.part))
        if threads > MAX_THREADS or not (cost := self._cost(group, phases[0], part, sliced, tiling.unrolled)):
            return None
        works = [Work(phases[0], part, counts, cost)]
        most = min(round_up(threads * tiling.quarters // 4, WARP), MAX_THREADS)
        for phase in phases[1:]:
            if not (work := self._fused(group, phase, boxes[phase.head.func], most, tiling)):
                return None
            works.append(work)
        load = block_load(group, tiling, tile, sliced, boxes, works)
        if load.shared_bytes > goal.arch.shared_bytes * 7 // 8 or load.code > _MOST_CODE:
            return None
        if load.registers > registers_for(load.threads) < MAX_REGISTERS:  # fewer threads would not spill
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
        if (kind := (phase, tiling.unrolled, asked, *(length > 1 for length in lengths))) not in self._options:
            parts = [dict(zip(phase.head.axes, asked))] if asked else parts_for(phase, box)
            costs = ((part, self._cost(group, phase, part, {}, tiling.unrolled)) for part in parts)
            self._options[kind] = [(part, cost) for part, cost in costs if cost]
        best, lowest = None, (MAX_THREADS, math.inf)
        for part, cost in self._options[kind]:
            counts = [-(-length // each) for length, each in zip(lengths, part.values())]
            warps = -(-math.prod(counts) // WARP)
            if (threads := max(warps * WARP, most)) <= lowest[0]:
                cycles = warps * (cost.instructions / 4 + cost.wavefronts / 2) + cost.instructions / 4
                if (rank := (threads, cycles * (1 + max(cost.registers - 56, 0) / 100))) < lowest:
                    best, lowest = (part, tuple(counts), cost), rank
        self._works[key] = best and Work(phase, *best)
        return self._works[key]


def parts_for(phase: Phase, box: Box) -> Iterator[dict[Var, int]]:
    """The parts worth trying for a fused Func: a column or some vectors wide, and of several heights."""
    head, still = phase.head, dict(phase.still)
    moving = [axis for axis, each in zip(head.axes, box) if axis not in still and each.length > 1]
    paired = head.merged and head.axes[-1].extent % 2 == 0
    vector = max(VECTOR_BYTES // max(head.func.dtype.itemsize, 2) // (1 + paired), 1)
    options = {axis: [still[axis].length if axis in still else 1] for axis in head.axes}
    # Threads an odd number of vectors apart meet in no bank; under a stride of 2, that takes half vectors.
    runs = [1, vector, *[3 * vector] * (head.along in head.windowed)]
    runs += [5 * vector, *(count * vector // 2 for count in (3, 7))] * (len(moving) == 1)
    for wanted, axis in zip((runs, (1, 2, 3, 4, 6, 9, 18), (1, 2, 4)), reversed(moving)):
        options[axis] = sorted({round_up(each, head.periods.get(axis, 1)) for each in wanted})
    return (dict(zip(options, counts)) for counts in product(*options.values()))


def _slices(group: Group, tile: tuple[int, ...], staged: frozenset[Buffer]) -> dict[Var, int]:
    """The slices of taps that have no fixed number, or whose elements shared memory cannot hold."""
    if group.fused or not (counts := group.root.taps):
        return {}

    def size(sliced: Mapping[Var, int]) -> int:
        boxes = group.boxes(tile, sliced)
        return sum(stage_bytes(t.dtype.itemsize, boxes[t]) * len(group.views[t]) for t in staged)

    sliced = {tap: even_part(counts[tap], 32 if len(counts) > 1 else 64, 8) for tap in counts if not tap.extent.fixed}
    while size(sliced) > min(_SLICED_BYTES, group.goal.arch.shared_bytes * 3 // 4):
        halves = [
            sliced | {tap: ceil_div(n, 16) * 8 if n > 8 else ceil_div(n, 2)} for tap, n in (counts | sliced).items()
        ]
        if size(smallest := min(halves, key=size)) > 0.8 * size(sliced):  # the tile is too large, and not its halo
            break
        sliced = smallest
    return {tap: sliced[tap] for tap in counts if tap in sliced}

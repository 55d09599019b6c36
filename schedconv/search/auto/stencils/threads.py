"""What one thread of a phase does for its part of a Func, with the Funcs that it computes in its own registers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from ....ir.expr import Buffer
from ....ir.hardware import BANK_BYTES, BANKS, SECTOR_BYTES, VECTOR_BYTES, WARP
from ....ir.index import Var
from ....ir.regions import FAR, Interval
from ..choices import Goal
from .stencil import Box, Source, Stencil
from .walks import steps_to_unroll

_MOST_HELD = 150  # values that a thread keeps at once
MOST_LOADED = 260  # of windows, of which it needs only some at once
_SPARSE_LOADS = 1.3  # times the fewest, for a box with holes
_ROW_BYTES = BANKS * BANK_BYTES
_PHASE_INSTRUCTIONS = 14  # that find a thread's place
_TRIP_INSTRUCTIONS = 5
_ADDRESS_INSTRUCTIONS = 4  # for a row of global memory, with its test
_MOST_MOVES = 800  # between registers, to fill an edge
_TABLE = 1 << 16  # elements, up to which places from data are taken to be anywhere in it
_CROSSED_CONFLICT = 4  # where neighbouring threads read different rows


@dataclass
class ThreadCost:
    """The counts of one thread. `wavefronts` and `scattered` are of its warp. `Load` says what each is."""

    unrolled: Mapping[Var, int] = field(default_factory=dict)
    instructions: float = 0
    requests: float = 0
    wavefronts: float = 0
    code: float = 0
    stalls: float = 0
    constants: float = 0
    scattered: float = 0
    fetches: int = 0
    # Registers:
    accumulators: float = 0
    near: float = 0
    windows: float = 0  # but for those that are loaded a row at a time

    @cached_property
    def registers(self) -> float:
        """The registers, as fitted to ptxas. It loads a window as that is needed, unless branches are in the way."""
        loaded = self.windows * (0.8 if self.stalls else 0.45)
        return 20 + 1.1 * self.accumulators + 0.7 * self.near + loaded + 0.15 * math.sqrt(self.code)


@dataclass(frozen=True)
class Phase:
    """A Func whose outputs are shared out among threads. Each takes the `still` axes whole.

    `near` are computed by the thread that reads them, consumers first. The `outer` taps take one step at a time.
    """

    head: Stencil
    near: tuple[Stencil, ...]
    edged: frozenset[Stencil]  # those of them that have edges to fill
    still: tuple[tuple[Var, Interval], ...]
    outer: tuple[Var, ...]
    shared: frozenset[Buffer]  # of the tensors that it reads
    is_root: bool


class _Read(NamedTuple):
    box: Box
    elements: int
    by_rows: bool


def merge(boxes: dict[Buffer, Box], tensor: Buffer, box: Box) -> None:
    boxes[tensor] = tuple(map(Interval.hull, boxes[tensor], box)) if tensor in boxes else box


@lru_cache(4096)
def elements(box: Box) -> int:
    return math.prod([each.length for each in box])


def loops_over(stencil: Stencil, box: Box) -> dict[Var, Interval]:
    return dict(zip(stencil.axes, box)) | stencil.tap_loops


def thread_cost(
    phase: Phase, part: Mapping[Var, int], sliced: Mapping[Var, int], most: int, placed: Collection[Buffer], goal: Goal
) -> ThreadCost | None:
    """The counts of a thread that unrolls about `most` terms, or None if it cannot hold what it needs."""
    head, still = phase.head, dict(phase.still)
    loops = {a: still.get(a) or Interval.moving(part[a], n, a is head.along) for n, a in enumerate(head.axes)}
    points = math.prod(part.values())
    unrolled = steps_to_unroll(head.member, part, {**sliced, **dict.fromkeys(phase.outer, 1)}, most, goal)
    for n, (tap, count) in enumerate(head.taps.items(), len(loops)):
        loops[tap] = Interval(0, count - 1) if unrolled[tap] == count else Interval.moving(unrolled[tap], n)
    trips = math.prod(-(-count // unrolled[tap]) for tap, count in head.taps.items())

    tally = _Tally(phase, part, placed, goal, cost := ThreadCost(unrolled))
    cost.accumulators = points * sum(each.dtype.itemsize / 4 for each in head.definition.accumulators)
    tally.add(head.step_instructions * points * math.prod(unrolled.values()) + _TRIP_INSTRUCTIONS * (trips > 1), trips)
    for zones, times in (((True,), trips), ((False,), 1)) if trips > 1 else (((True, False), 1),):
        if not tally.compute(loops, zones, times):
            return None
    if points > 1 and (cost.accumulators + cost.near > _MOST_HELD or cost.windows > MOST_LOADED):
        return None
    for output in head.definition.outputs:
        tally.access(output, head.stores.box(loops), points, not phase.is_root, 1, stores=True)
    tally.add(_PHASE_INSTRUCTIONS, 1)
    return cost


class _Tally:
    def __init__(
        self, phase: Phase, part: Mapping[Var, int], placed: Collection[Buffer], goal: Goal, cost: ThreadCost
    ) -> None:
        self.phase, self.part, self.placed, self.goal, self.cost = phase, part, placed, goal, cost
        self.near, self.computed = {stencil.func for stencil in phase.near}, set[Stencil]()

    def add(self, instructions: float, times: int) -> None:
        self.cost.instructions += instructions * times
        self.cost.code += instructions

    def compute(self, loops: Mapping[Var, Interval], zones: Sequence[bool], times: int) -> bool:
        """Counts the head's terms, its result or both, and all that they need. False if that cannot be in registers."""
        boxes: dict[Buffer, Box] = {}
        loads: dict[Buffer, list[_Read]] = {}
        by_rows = {self.phase.head.func: False}  # whether a Func is made a row at a time, for a reader that slides
        for stencil in (self.phase.head, *self.phase.near):
            if stencil is not self.phase.head:
                if (box := boxes.get(stencil.func)) is None:
                    continue
                if stencil in self.computed or any(each.ragged for each in box) or elements(box) > 4 * _MOST_HELD:
                    return False
                self.computed.add(stencil)
                if stencil in self.phase.edged:  # each element tries those within twice the halo, on each side
                    moves = 2 * elements(box) * sum(min(each.length - 1, self._halo(each)) for each in box)
                    if moves > _MOST_MOVES:
                        return False
                    self.cost.code += moves / 2
                loops, zones = loops_over(stencil, box), (True, False)
                points = stencil.points.count(loops)
                self.add(stencil.step_instructions * points * math.prod(stencil.taps.values()), times)
                flat = stencil.windowed <= set(stencil.lanes)
                by_rows[stencil.func] = flat and all(read.by_rows for read in loads[stencil.func])
                held = math.prod(loops[axis].length for axis in stencil.lanes) if by_rows[stencil.func] else points
                self.cost.near += 0 if stencil.pointwise else held * max(stencil.func.dtype.itemsize / 4, 1)
            for work in (work for zone in zones for work in stencil.work[zone]):
                self.add(work.instructions * (count := work.each.count(loops)), times)
                self.cost.stalls += work.stalls * count * times
            for source in (source for source in stencil.sources if source.in_terms in zones):
                if source.tensor in self.placed:
                    moves = any(loops[var].grain for var in source.reads.loops)
                    self.cost.constants += moves and source.reads.count(loops) * times
                elif source.tensor not in self.phase.shared | self.near and is_weights(stencil, source):
                    self._load_weights(source, loops, times)
                elif self._is_gather(source):
                    self._gather(source, loops, times)
                else:
                    merge(boxes, source.tensor, box := source.reads.box(loops))
                    read = _Read(box, source.reads.count(loops), source.in_terms or by_rows[stencil.func])
                    loads.setdefault(source.tensor, []).append(read)
        for tensor, reads in loads.items():
            if tensor not in self.near:
                self._load(tensor, boxes[tensor], reads, times)
        return True

    def _halo(self, interval: Interval) -> int:
        return max(interval.length - interval.grain, 0) if interval.grain else 0

    def _is_gather(self, source: Source) -> bool:
        """Whether each thread looks up its own places along the rows of a large array."""
        large = math.prod(map(self.goal.expected, source.tensor.shape)) > _TABLE
        own = self.phase.head.along in source.led_by and source.tensor not in self.phase.shared | self.near
        return own and source.reads.courses[-1].has_data and large

    def _gather(self, source: Source, loops: Mapping[Var, Interval], times: int) -> None:
        """Counts loads at places from data, taken to move as the outputs do. A wide part only spreads those."""
        moving = (loops[var].length for var in source.reads.loops | source.led_by if var in loops)
        count = len(source.reads.offsets) * math.prod(moving)
        apart = self.part[self.phase.head.along] * source.tensor.dtype.itemsize
        self.add(count * 2, times)
        self.cost.requests += count * times
        self.cost.wavefronts += count * times * min(1 + apart * WARP / _ROW_BYTES, WARP)
        self.cost.windows += count / 2
        self.cost.fetches = max(self.cost.fetches, times)

    def _load_weights(self, source: Source, loops: Mapping[Var, Interval], times: int) -> None:
        """Counts loads of weights, which are laid out to suit and fetched just before they are needed."""
        count, size = source.reads.count(loops), source.tensor.dtype.itemsize
        along = self.part[self.phase.head.along] if self.phase.head.along in source.reads.loops else 0
        requests = count / min(max(along, 1), VECTOR_BYTES // size)
        self.add(requests + count / 2 * (size < BANK_BYTES), times)
        self.cost.requests += requests * times
        self.cost.fetches = max(self.cost.fetches, 1)
        self.cost.wavefronts += count * times * (max(size / BANK_BYTES, 1 / along) if along else 1)

    def _load(self, tensor: Buffer, whole: Box, reads: Sequence[_Read], times: int) -> None:
        count, shared = sum(read.elements for read in reads), tensor in self.phase.shared
        held = (read.elements for read in reads if not (read.by_rows or any(each.ragged for each in read.box)))
        self.cost.windows += min(sum(held), elements(whole)) * max(tensor.dtype.itemsize / 4, 1)
        if elements(whole) <= 2 * count:
            reads = [_Read(whole, min(count, elements(whole)), False)]
        for read in reads:
            self.access(tensor, read.box, read.elements, shared, times)
        if not shared and tensor.shape:
            self.cost.fetches = max(self.cost.fetches, times)

    def access(self, tensor: Buffer, box: Box, count: int, shared: bool, times: int, stores: bool = False) -> None:
        """Counts the loads or stores of `count` elements of the box."""
        size, (run, grain, step, low) = tensor.dtype.itemsize, self._run(tensor, box, shared)
        # Of a box with holes, vectors load a little that is not wanted.
        rows, width = min(elements(box) / run, count), 1
        if not any(each.ragged or each.uneven for each in box[-1:]) and count * 16 >= elements(box):
            width = min(math.gcd(grain, VECTOR_BYTES // size), 1 << (run - 1).bit_length())
        requests = rows * math.ceil((run + (low % width if run % width == 0 else 0)) / width)
        requests = min(requests, count, count / width * _SPARSE_LOADS if count < elements(box) else requests)
        unit, apart = max(width * size, BANK_BYTES), abs(step) * size
        if shared and apart >= unit:
            conflict = math.gcd(int(apart // unit), _ROW_BYTES // unit) if apart < FAR else _CROSSED_CONFLICT
            each = unit * WARP / _ROW_BYTES * conflict
        else:
            each = min(max(apart * WARP / _ROW_BYTES, 1), WARP)
        unpacking = count / 2 if size < BANK_BYTES < width * size * 2 else 0
        self.add(requests + unpacking + (0 if shared else _ADDRESS_INSTRUCTIONS * rows), times)
        self.cost.requests += requests * times
        self.cost.wavefronts += requests * each * times
        if stores and not shared:
            self.cost.scattered += requests * WARP * max(min(apart, SECTOR_BYTES) - width * size, 0)

    def _run(self, tensor: Buffer, box: Box, shared: bool) -> tuple[int, int, float, int]:
        """The elements that lie side by side; their grain, their step to the next thread's, and the first."""
        inner, lengths = 1, self.goal.told_shape(tensor)
        for d in reversed(range(len(box))):
            each = box[d]
            if d and tensor.shape[d] == each.length and not (each.grain or each.step or each.low):
                inner *= each.length
                continue
            step = each.step * inner
            if not step and (outer := next((n for n in reversed(range(d)) if box[n].step), None)) is not None:
                step = box[outer].step * math.prod(length or FAR for length in lengths[outer + 1 :])
            grain = math.gcd(each.grain, lengths[d] if d and not shared else 0) * inner
            return each.length * inner, grain, step, each.low * inner
        return inner, 0, 0, 0


def is_weights(stencil: Stencil, source: Source) -> bool:
    """Whether it is read with taps and no window, and alike for the outputs along some axis."""
    loops = source.reads.loops
    return (
        source.in_terms
        and not source.windowed
        and not loops.isdisjoint(stencil.taps)
        and len(loops - {*stencil.taps}) < 2
    )

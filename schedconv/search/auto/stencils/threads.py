"""What one thread of a phase does for its part of a Func, with the Funcs that it computes near, in its own registers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ....ir.expr import Buffer
from ....ir.hardware import BANK_BYTES, BANKS, VECTOR_BYTES, WARP
from ....ir.index import Var
from ....ir.regions import FAR, Interval
from ..choices import Goal
from .stencil import Box, Stencil
from .walks import steps_to_unroll

MOST_HELD = 150  # values that a thread keeps at once
_ROW_BYTES = BANKS * BANK_BYTES
_PHASE_INSTRUCTIONS = 14  # that find a thread's place
_TRIP_INSTRUCTIONS = 5
_ADDRESS_INSTRUCTIONS = 4  # for a row of global memory, with its test


@dataclass(frozen=True)
class ThreadCost:
    """The counts of one thread, with `wavefronts` for its warp. It holds `held` values, beside a `window` of loads."""

    instructions: float
    wavefronts: float
    code: float
    held: float
    window: float
    fetches: int  # from global memory, one after another
    unrolled: Mapping[Var, int]

    @property
    def registers(self) -> float:
        return 24 + self.held + 0.8 * self.window


@dataclass(frozen=True)
class Phase:
    """A Func whose outputs are shared out among threads. Each takes the `still` axes whole.

    `near` are computed by the thread that reads them, consumers first. The `outer` taps take one step at a time.
    """

    head: Stencil
    near: tuple[Stencil, ...]
    still: tuple[tuple[Var, Interval], ...]
    outer: frozenset[Var]
    shared: frozenset[Buffer]  # of the tensors that it reads
    is_root: bool


def merge(boxes: dict[Buffer, Box], tensor: Buffer, box: Box) -> None:
    boxes[tensor] = tuple(map(Interval.hull, boxes[tensor], box)) if tensor in boxes else box


def elements(box: Box) -> int:
    return math.prod(each.length for each in box)


def loops_over(stencil: Stencil, box: Box) -> dict[Var, Interval]:
    return dict(zip(stencil.axes, box)) | {tap: Interval(0, count - 1) for tap, count in stencil.taps.items()}


def thread_cost(
    phase: Phase, part: Mapping[Var, int], sliced: Mapping[Var, int], most: int, placed: Collection[Buffer], goal: Goal
) -> ThreadCost | None:
    """None if the thread cannot hold what it needs. It unrolls about `most` terms."""
    head, still = phase.head, dict(phase.still)
    loops = {a: still.get(a) or Interval.moving(part[a], n, a is head.along) for n, a in enumerate(head.axes)}
    points = math.prod(part.values())
    unrolled = steps_to_unroll(head.member, part, {**sliced, **dict.fromkeys(phase.outer, 1)}, most, goal)
    for n, (tap, count) in enumerate(head.taps.items(), len(loops)):
        loops[tap] = Interval(0, count - 1) if unrolled[tap] == count else Interval.moving(unrolled[tap], n)
    trips = math.prod(-(-count // unrolled[tap]) for tap, count in head.taps.items())

    tally = _Tally(phase, part, placed)
    tally.held = points * sum(each.dtype.itemsize / 4 for each in head.definition.accumulators)
    tally.add(head.step_instructions * points * math.prod(unrolled.values()) + _TRIP_INSTRUCTIONS * (trips > 1), trips)
    for zones, times in (((True,), trips), ((False,), 1)) if trips > 1 else (((True, False), 1),):
        if not tally.compute(loops, zones, times):
            return None
    if tally.held > MOST_HELD + points * (not phase.near):
        return None
    for output in head.definition.outputs:
        box = head.stores.box(loops)
        tally.access(output, box, elements(box), not phase.is_root, 1)
    tally.add(_PHASE_INSTRUCTIONS, 1)
    return ThreadCost(
        tally.instructions, tally.wavefronts, tally.code, tally.held, tally.window, tally.fetches, unrolled
    )


class _Tally:
    def __init__(self, phase: Phase, part: Mapping[Var, int], placed: Collection[Buffer]) -> None:
        self.phase, self.placed, self.computed = phase, placed, set[Stencil]()
        self.rows = math.prod(count for axis, count in part.items() if axis not in phase.head.lanes)
        self.instructions = self.wavefronts = self.code = self.held = self.window = 0.0
        self.fetches = 0

    def add(self, instructions: float, times: int) -> None:
        self.instructions, self.code = self.instructions + instructions * times, self.code + instructions

    def compute(self, loops: Mapping[Var, Interval], zones: Sequence[bool], times: int) -> bool:
        """Counts the head's terms, its result or both, and all that they need. False if that cannot be in registers."""
        boxes: dict[Buffer, Box] = {}
        loads: dict[Buffer, list[tuple[Box, int, bool]]] = {}
        for stencil in (self.phase.head, *self.phase.near):
            if stencil is not self.phase.head:
                if (box := boxes.get(stencil.func)) is None:
                    continue
                if stencil in self.computed or any(each.ragged for each in box) or elements(box) > 4 * MOST_HELD:
                    return False
                self.computed.add(stencil)
                loops, zones = loops_over(stencil, box), (True, False)
                self.add(stencil.step_instructions * elements(box) * math.prod(stencil.taps.values()), times)
                self.held += 0 if stencil.pointwise else self._held(stencil, box)
            self.add(sum(cost * each.count(loops) for zone in zones for cost, each in stencil.work[zone]), times)
            for source in stencil.sources:
                if source.in_terms in zones and source.tensor not in self.placed:
                    merge(boxes, source.tensor, box := source.reads.box(loops))
                    loads.setdefault(source.tensor, []).append((box, source.reads.count(loops), source.in_terms))
        for tensor in loads.keys() - {stencil.func for stencil in self.phase.near}:
            each, count = loads[tensor], sum(count for _, count, _ in loads[tensor])
            if (whole := elements(boxes[tensor])) <= 2 * count:
                each = [(boxes[tensor], min(count, whole), all(in_terms for _, _, in_terms in each))]
            for box, count, in_terms in each:
                rows = self.access(tensor, box, count, tensor in self.phase.shared, times)
                live = 1 if in_terms else max(rows - self.rows + 1, 1)
                self.window += count * live / rows * max(tensor.dtype.itemsize / 4, 1)
            if tensor not in self.phase.shared and tensor.shape:
                self.fetches = max(self.fetches, times)
        return True

    def _held(self, stencil: Stencil, box: Box) -> float:
        """A Func with windows along the lanes alone is made a row at a time, for a reader that slides."""
        row = math.prod(each.length for axis, each in zip(stencil.axes, box) if axis in stencil.lanes)
        by_rows = self.phase.head.taps and stencil.windowed <= set(stencil.lanes)
        return (row if by_rows else elements(box)) * max(stencil.func.dtype.itemsize / 4, 1)

    def access(self, tensor: Buffer, box: Box, count: int, shared: bool, times: int) -> float:
        """Counts the loads or stores of `count` elements of the box, and returns the rows that they lie in."""
        size, (run, grain, step, low) = tensor.dtype.itemsize, _run(tensor, box)
        rows = max(count / run, 1) if count * 2 >= elements(box) or run <= count else count
        run, width = math.ceil(count / rows), 1
        if not any(each.ragged for each in box) and count * 4 >= run * rows:
            width = min(math.gcd(grain, VECTOR_BYTES // size), 1 << (run - 1).bit_length())
        requests = rows * math.ceil((run + (low % width if run % width == 0 else 0)) / width)
        unit, apart = max(width * size, BANK_BYTES), abs(step) * size
        if shared:
            conflict = (
                math.gcd(int(apart // unit), _ROW_BYTES // unit) if unit <= apart < FAR else 1 + 3 * (apart >= FAR)
            )
            each = unit * WARP / _ROW_BYTES * conflict if apart >= unit else max(apart * WARP / _ROW_BYTES, 1)
        else:
            each = min(max(apart * WARP / _ROW_BYTES, 1), WARP)
        unpacking = count / 2 if size < BANK_BYTES < width * size * 2 else 0
        self.add(requests + unpacking + (0 if shared else _ADDRESS_INSTRUCTIONS * rows), times)
        self.wavefronts += requests * each * times
        return rows


def _run(tensor: Buffer, box: Box) -> tuple[int, int, float, int]:
    """The elements that lie side by side; their grain, their step to the next thread's, and the first."""
    inner = 1
    for d in reversed(range(len(box))):
        each = box[d]
        if d and tensor.shape[d] == each.length and not (each.grain or each.step or each.low):
            inner *= each.length
            continue
        step = each.step * inner
        if not step and (outer := next((n for n in reversed(range(d)) if box[n].step), None)) is not None:
            pitch = [extent.const if extent.fixed else FAR for extent in tensor.shape[outer + 1 :]]
            step = box[outer].step * math.prod(pitch)
        fixed = d and tensor.shape[d].fixed
        grain = math.gcd(each.grain, tensor.shape[d].const if fixed else 0) * inner
        return each.length * inner, grain, step, each.low * inner
    return inner, 0, 0, 0

"""Sums over pixels with no tensor cores. A thread multiplies a vector of each factor, the image's at a few shifts."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TypeAlias

from ...ir.hardware import VECTOR_BYTES, WARP, registers_for
from ...ir.index import Var
from ...lang.schedule.schedule import Schedule
from ...lower.sums import FLOAT_RUN, SHORT_FLOAT_SUM
from .choices import Choices, Goal
from .fitting import by_name, ceil_div, even_part, fresh, per_thread, tiled
from .pixel_sums import OPEN_SHARE, PixelSum
from .plain import plain_schedule
from .products import Contraction
from .tensor.pace import RING_RATES

Counts: TypeAlias = Mapping[Var, int]
_OFFERED_CUTS = 24
_THREADS, _LINES = (128, 256, 512), (32, 64)  # of a block: threads, and channels
_MOST_SUMS, _LONGEST_ROW, _DOUBLINGS, _DEPTH = 64, 128, 4, 2
_SPARE_REGISTERS = 32


@dataclass(frozen=True)
class Rates:
    """The cost model's constants, in cycles unless named otherwise."""

    load: float = 2  # instructions, for each from shared memory
    step: float = 60  # instructions of a thread, for each box
    stalls: float = 3  # warps' worth of issue slots that stay empty
    cache: float = 50  # bytes a cycle
    short: float = 32  # more bytes, for each row of a box
    latency: float = 1000
    start: float = 1500
    combine: float = 4  # for each partial sum that a thread gathers


RATES = Rates()


@dataclass(frozen=True)
class Cut:
    """A way to share the sum and the outputs among threads.

    A thread has a `part` of the block's `tile` of outputs, and takes `run` pixels of a row at a time.
    So many `lanes` of threads share each loop over the `box` of terms.
    """

    part: Counts
    tile: Counts
    run: int
    lanes: Counts
    box: Counts
    share: int | None = None  # the boxes of a block, if several share the sum

    @property
    def threads(self) -> int:
        return math.prod(self.tile.values()) // math.prod(self.part.values()) * math.prod(self.lanes.values())

    def blocks(self, of: PixelSum) -> int:
        return math.prod(ceil_div(of.goal.length(a), self.tile.get(a, 1)) for a in of.product.definition.axes)

    def cycles(self, of: PixelSum, rates: Rates = RATES) -> float:
        """The modelled time, which is infinite if it fits no block."""
        goal, sums, lanes = of.goal, math.prod(self.part.values()), math.prod(self.lanes.values())
        steps, runs = self.share or of.slices(self.box), math.prod(self.box.values()) // lanes // self.run
        long = steps * runs * self.run > FLOAT_RUN and goal.points(of.terms) > SHORT_FLOAT_SUM
        registers = sums * (3 if long else 1) * max(of.size // 4, 1) + _SPARE_REGISTERS + 2 * self.run
        staged = of.elements({**self.tile, **self.box}) * of.size
        shuffled = 1 if WARP % (self.threads // lanes) else WARP // (self.threads // lanes)
        gathered = lanes // math.gcd(lanes, shuffled)
        shared = _DEPTH * staged + (gathered > 1) * 8 * math.prod(self.tile.values()) * gathered + 2048
        fitting = (n for n in (8, 6, 4, 3, 2, 1) if n * self.threads <= 1024 and shared <= goal.shared_bytes(n))
        if not (resident := next((n for n in fitting if registers <= registers_for(n * self.threads)), 0)):
            return math.inf

        read = of.elements({**self.part, of.terms[-1]: self.run})
        vector = (
            VECTOR_BYTES // of.size // 2 if of.planar else max(self.part[of.channel], self.part[of.product.filters])
        )
        each = self.run * sums * (1 + long / 16) + read * ((of.size < 4) + rates.load / vector)
        parts, warps = ceil_div(of.slices(self.box), steps), ceil_div(self.threads, WARP)
        turns = ceil_div(self.blocks(of) * parts, goal.multiprocessors)
        together = min(resident, turns)
        issuing = (runs * each + rates.step) * (together * warps + rates.stalls) / 4
        row = of.size * (
            self.box[of.terms[-1]] if of.planar else max(self.tile[of.channel], self.tile[of.product.filters])
        )
        fetching = together * staged * (1 + rates.short / row) / rates.cache
        step = math.hypot(issuing, fetching, rates.latency)
        busy = turns / together * (steps * step + rates.start + sums * (gathered + shuffled / 4) * rates.combine)
        memory = of.streamed_bytes / goal.card.gigabytes_per_second * RING_RATES.memory
        partials = of.product.partial_bytes(parts, goal) / goal.multiprocessors
        return math.hypot(busy, memory) + (parts > 1) * (RING_RATES.second_launch + partials / RING_RATES.adding)


def outer_products_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    of, definition = PixelSum(product, goal.for_arrays([product.image.tensor])), product.definition
    if not (cuts := cuts_of(of)):
        return plain_schedule(definition, goal, choices)
    cut = cuts[choices.pick("cut", 0, range(len(cuts)))]
    schedule, ring = of.sliced(Schedule(), cut.box, cut.share)
    *outer, x = (loop.name for loop in of.terms)
    schedule = schedule.split(x, cut.run, outer=(run := fresh(f"{x}_run", definition)))
    for name, count in zip((*outer, run), cut.lanes.values()):
        if count > 1:
            schedule = schedule.split(name, count, inner=(lane := fresh(f"{name}_lane", definition))).threads(lane)

    held = by_name(cut.part, [*of.shifts, product.filters, of.channel])
    rows = [axis.name for axis in of.shifts[:-1] if axis.name in held]
    schedule = tiled(schedule, definition.axes, cut.tile)
    schedule = per_thread(schedule, held)
    schedule = schedule.reorder(*outer, run, *rows, x, *(name for name in held if name not in rows))
    schedule = schedule.unroll(x).unroll(*outer, run, by=1)
    for factor in of.factors:
        name, at = factor.tensor.name, rows[0] if rows and factor is product.image and of.factors[1:] else run
        schedule = of.repacked(schedule, factor).stage(name, "shared", at=ring, copy="bulk")
        schedule = schedule.stage(name, "registers", at=at)
    return schedule.pipeline(ring, choices.pick("depth", _DEPTH, (1, 3)))


def cuts_of(of: PixelSum) -> list[Cut]:
    """The quickest first, each with its best box and share."""
    found = []
    for (part, tile), threads in itertools.product(_outputs(of), _THREADS):
        spare = threads * math.prod(part.values()) // math.prod(tile.values())
        for run, lanes in _lanes(of, spare) if spare else ():
            boxed = (Cut(part, tile, run, lanes, box) for box in _boxes(of, run, lanes))
            cuts = (replace(cut, share=count) for cut in boxed for count in _shares(of, cut))
            found.append(min(((cut.cycles(of), cut) for cut in cuts), key=itemgetter(0)))
    return [cut for cycles, cut in sorted(dict(found).items()) if cycles < math.inf][:_OFFERED_CUTS]


def _outputs(of: PixelSum) -> Iterator[tuple[Counts, Counts]]:
    """The choices of a thread's outputs, each with a block's."""
    filters, group, length = of.product.filters, of.product.group, of.goal.length
    vector = 1 if of.planar else VECTOR_BYTES // max(of.size, 4)
    widths = {vector, ceil_div(vector, 2)} if group == 1 else {math.gcd(group, vector)} if group else {vector}
    widths |= set() if of.shifts or group else {2 * vector}
    limits = [(1, 3, 8), (3, 8, 16)][2 - len(of.shifts) :]
    shifts = [sorted({even_part(length(axis), n) for n in most}) for axis, most in zip(of.shifts, limits)]
    for line, width, *counts in itertools.product((1,) if of.planar else _LINES, sorted(widths), *shifts):
        part = {filters: min(width, length(filters)), of.channel: min(vector, length(of.channel))}
        tile = {axis: even_part(length(axis), line, count) for axis, count in part.items()}
        while group and tile[filters] % group and group % tile[filters]:  # whole groups, or a whole part of one
            tile[filters] -= part[filters]
        for axis, count in reversed(list(zip(of.shifts, counts))):
            spare = _THREADS[1] * math.prod(part.values()) // math.prod(tile.values())
            part[axis], tile[axis] = count, even_part(length(axis), spare * count, count)
        if math.prod(part.values()) <= _MOST_SUMS:
            yield part, tile


def _lanes(of: PixelSum, threads: int) -> Iterator[tuple[int, Counts]]:
    """A thread's run, and how at most so many threads share the terms. Only in a plane do they share a row."""
    (*outer, x), length = of.terms, of.goal.length
    for most in (8,) if of.planar else (8, 16):
        run, spare = most if of.planar and length(x) > most else even_part(length(x), most), threads
        lanes = dict.fromkeys(of.terms, 1)
        for loop in reversed(of.terms if of.planar or not outer else outer):
            count = ceil_div(length(loop), run if loop is x else 1)
            limit = min(spare, _LONGEST_ROW // run) if loop is x and outer else min(spare, _LONGEST_ROW)
            # Shuffles combine only powers of two.
            lanes[loop] = min(limit, 1 << (count - 1).bit_length()) if of.planar else even_part(count, limit)
            spare //= lanes[loop]
        yield run, lanes


def _boxes(of: PixelSum, run: int, lanes: Counts) -> Iterator[Counts]:
    """Boxes of terms, ever longer, up to the whole sum."""
    units = {**lanes, of.terms[-1]: lanes[of.terms[-1]] * run}
    yield (box := units)
    for _ in range(_DOUBLINGS):
        if short := [loop for loop in reversed(of.terms) if box[loop] < of.goal.length(loop)]:
            loop = min(short, key=lambda loop: (loop not in of.terms[-2:], box[loop]))
            yield (box := box | {loop: even_part(of.goal.length(loop), 2 * box[loop], units[loop])})


def _shares(of: PixelSum, cut: Cut) -> list[int | None]:
    if not of.goal.knows(*of.terms):
        return [OPEN_SHARE]
    parts = (n * of.goal.multiprocessors // cut.blocks(of) for n in (1, 2, 4))
    return [None, *(ceil_div(of.slices(cut.box), n) for n in parts if n > 1 < of.slices(cut.box))]

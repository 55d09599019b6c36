"""The cost model of a product whose operands pass through a ring. It ranks the ways to cut one."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from ....ir.tensor_cores import SWIZZLES
from ..choices import Goal
from ..fitting import ceil_div

Store: TypeAlias = Literal["wide", "narrow", "across", "turned", "pairs", "staged", "staged_across", "halves"]


@dataclass(frozen=True)
class RingRates:
    """The constants, in cycles unless named otherwise. `benchmarks/calibrate_products.py` fits them."""

    launch: float = 2300
    operand: float = 21.3  # for an instruction's first operand to come from shared memory
    fragments: float = 3.16  # times as long, where `ldmatrix` loads that
    masked: float = 1.74
    lone: float = 1.14  # times as long, where nothing covers the waits of a team
    # Bytes a cycle, for a multiprocessor:
    cache: float = 66.4  # while all are asking
    alone: float = 109
    adding: float = 15.1  # of partial results
    repacking: float = 8
    residual: float = 21.3  # of what the stores read
    memory: float = 1.61  # for a byte, times the card's GB/s
    # Times the bytes:
    packed: float = 0.84  # that lie in one piece
    short: float = 0.584  # more, for each time that a row would fit again in the longest
    scattered: float = 0.5  # more, over the pixels of a row of the box
    split: float = 2.45  # whose rows start inside sectors
    unaligned: float = 7.84  # that threads copy
    one_by_one: float = 2.5  # again, if those cannot do so asynchronously
    copiers: float = 0.436  # the power by which more teams shorten that
    # A step of the ring:
    latency: float = 646
    turn: float = 348
    halo_turn: float = 478
    summed_turn: float = 167  # more, to work out a box's corner
    team_turn: float = 79.7  # more, for each other team
    refill: float = 2980
    drain: float = 261  # of the tensor cores, in a ring of two
    # For a column of a team's accumulators, of two bytes each:
    wide: float = 2.28
    narrow: float = 12.2
    across: float = 2.83
    turned: float = 8.68
    pairs: float = 3.12
    staged: float = 5.95
    staged_across: float = 4.78
    halves: float = 6.2
    # Times that:
    hidden: float = 0.494  # where a bulk store runs on beside the next tile
    tested: float = 1.44  # for each thing that gives stores a test or a division
    apart: float = 0.0505  # the power of the tile's images
    beside: float = 1.27  # for each other resident block
    cramped: float = 0.0356  # more of the whole time, as for `short`
    starved: float = 1.15  # times the whole time, where a long ring holds few bytes ahead
    tile: float = 851
    far: float = 221  # before the first box of several images arrives
    residual_latency: float = 854
    second_launch: float = 1370
    overlap: float = 3.89  # the norm by which a step's costs add


RING_RATES = RingRates()
# With `mma.sync` the warps copy too, and no store is hidden.
SYNC_RATES = replace(
    RING_RATES,
    **dict.fromkeys(("cache", "alone"), 43),
    **dict.fromkeys(("turn", "halo_turn"), 470),
    **dict.fromkeys(("wide", "narrow", "across", "turned", "pairs"), 16),
    **dict.fromkeys(("packed", "tested", "beside", "starved"), 1),
    **dict.fromkeys(
        (
            "short",
            "scattered",
            "latency",
            "team_turn",
            "refill",
            "drain",
            "memory",
            "copiers",
            "apart",
            "summed_turn",
            "far",
        ),
        0,
    ),
    masked=1.2,
    lone=1.25,
    cramped=0.05,
    tile=2800,
    overlap=6,
)


class Pace(NamedTuple):
    """What a block does. Sizes are of one step of its ring."""

    blocks: int
    resident: int
    lasting: bool
    teams: int
    steps: float
    depth: int
    halo: bool  # whether the image has a ring of its own
    refills: int  # of that, which nothing overlaps
    instructions: float  # of all teams
    width: float  # of an instruction; for `mma.sync`, its cycles
    by_fragments: bool
    image_bytes: float
    row_bytes: int
    row_pixels: int
    alignment: int  # of the image's rows, in bytes
    weight_bytes: float
    packed: bool
    columns: float
    store: Store
    tests: int
    streamed_bytes: float  # of the whole grid
    partial_bytes: int
    residual_bytes: int = 0  # that a tile's stores read
    images: int = 1  # of a box
    summed: bool = False  # whether the ring walks over pixels
    strided: bool = False  # whether its boxes skip pixels, and so arrive later
    masked: bool = False  # whether `ldmatrix` loads a transposed operand, and zeroes its dead steps

    def cycles(self, goal: Goal, rates: RingRates | None = None) -> float:
        chip, asynchronous = goal.multiprocessors, goal.arch.has_wgmma
        rates = rates or (RING_RATES if asynchronous else SYNC_RATES)
        each = max(self.width / 2, rates.operand + self.width / 4) if asynchronous else self.width
        multiplying = (
            self.instructions * each * (rates.fragments if self.by_fragments else 1) * rates.masked**self.masked
        )

        slow = (
            rates.unaligned * (2 / self.teams) ** rates.copiers
            if self.alignment < 16
            else rates.split
            if self.alignment < 32
            else 1
        )
        shortness = max(SWIZZLES[-1] / self.row_bytes - 1, 0)
        slow *= 1 + rates.short * shortness + rates.scattered / self.row_pixels
        slow *= rates.one_by_one if self.alignment < 4 else 1
        others = slow if self.summed and self.alignment < 16 else rates.packed if self.packed else 1
        moved = self.image_bytes * slow + self.weight_bytes * others
        asking = min(self.blocks / chip, 1) if self.alignment >= 16 else 1  # threads copy no faster for being alone
        fetching = moved * max(asking / rates.cache, 1 / rates.alone)
        turns = ceil_div(self.blocks, chip)
        steps = self.steps * (turns / self.resident if self.lasting else 1)
        ahead = 8 if self.depth >= steps else max(self.depth - 1 - (self.depth > 2 and asynchronous), 0.5)
        waiting = (rates.latency + fetching) / ahead
        turning = (rates.halo_turn if self.halo else rates.turn) + rates.team_turn * (self.teams - 1)
        turning += rates.summed_turn * self.summed

        storing = self.columns * getattr(rates, self.store) * rates.tested**self.tests * self.images**rates.apart
        storing *= rates.hidden if self.lasting and self.store in ("staged", "staged_across", "halves") else 1

        def tiles(count: int) -> float:
            """The time of so many side by side."""
            products = count * multiplying * (rates.lone if count * (self.teams if asynchronous else 1) == 1 else 1)
            costs = products + rates.drain * (self.depth < 3) / count, count * fetching, waiting, turning
            step = sum([cost**rates.overlap for cost in costs]) ** (1 / rates.overlap)
            start = (rates.tile + fetching / 2) * (not self.lasting) + self.refills * rates.refill
            residuals = self.residual_bytes and rates.residual_latency + count * self.residual_bytes / rates.residual
            return float(
                math.hypot(self.steps * step, residuals) + storing * (1 + (count - 1) * rates.beside) + start / count
            )

        rounds, rest = divmod(turns, self.resident)
        busy = rounds * tiles(self.resident) + (tiles(rest) if rest else 0) + rates.tile * self.lasting
        busy *= 1 + rates.cramped * shortness
        shallow = self.depth < 4 < self.steps and (self.strided or (self.summed and not self.halo))
        stalls = self.lasting and (shortness or (self.depth < 5 and self.store == "staged_across"))
        busy *= rates.starved if shallow or stalls else 1
        memory = self.streamed_bytes / goal.card.gigabytes_per_second * rates.memory
        adding = self.partial_bytes and rates.second_launch + self.partial_bytes / chip / rates.adding
        return float(rates.launch + rates.far * (self.images > 1) + (busy**1.3 + memory**1.3) ** (1 / 1.3) + adding)


def repack_cycles(size: float, goal: Goal) -> float:
    """The time of a kernel that copies so many bytes ahead of a product."""
    return size and RING_RATES.second_launch + size / goal.multiprocessors / RING_RATES.repacking

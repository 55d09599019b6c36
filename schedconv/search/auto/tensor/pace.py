"""The cost model of a product whose operands pass through a ring. It ranks the ways to cut one."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from ....ir.tensor_cores import SWIZZLES
from ..choices import Goal
from ..fitting import ceil_div

Store: TypeAlias = Literal["wide", "narrow", "across", "turned", "staged", "halves"]


@dataclass(frozen=True)
class RingRates:
    """The constants, in cycles unless named otherwise. `benchmarks/calibrate_products.py` fits them."""

    launch: float = 2500
    operand: float = 24.2  # for an instruction's first operand to come from shared memory
    fragments: float = 2.56  # times as long, where `ldmatrix` loads that
    masked: float = 1.2
    lone: float = 1.15  # times as long, where nothing covers the waits of a team
    # Bytes a cycle, for a multiprocessor:
    cache: float = 64.3  # while all are asking
    alone: float = 89.2
    adding: float = 11.4  # of partial results
    residual: float = 20  # of what the stores read
    memory: float = 1.64  # for a byte, times the card's GB/s
    # Times the bytes:
    packed: float = 0.68  # that lie in one piece
    short: float = 0.356  # more, for each time that a row would fit again in the longest
    scattered: float = 0.844  # more, over the pixels of a row of the box
    split: float = 2.14  # whose rows start inside sectors
    unaligned: float = 7.76  # that threads copy
    # A step of the ring:
    latency: float = 768
    turn: float = 372
    halo_turn: float = 496
    team_turn: float = 30.8  # more, for each other team
    refill: float = 1400
    drain: float = 78.5  # of the tensor cores, in a ring of two
    # For a column of a team's accumulators, of two bytes each:
    wide: float = 4.26
    narrow: float = 12.3
    across: float = 3.92
    turned: float = 7.81
    staged: float = 7.08
    halves: float = 4.23
    # Times that:
    hidden: float = 0.503  # where a bulk store runs on beside the next tile
    tested: float = 1.32  # for each thing that gives stores a test or a division
    beside: float = 0.729  # for each other resident block
    cramped: float = 0.0551  # more of the whole time, as for `short`
    tile: float = 416
    residual_latency: float = 1500
    second_launch: float = 1080
    overlap: float = 4.21  # the norm by which a step's costs add


RING_RATES = RingRates()
# With `mma.sync` the warps copy too, and no store is hidden.
SYNC_RATES = replace(
    RING_RATES,
    **dict.fromkeys(("cache", "alone"), 43),
    **dict.fromkeys(("turn", "halo_turn"), 470),
    **dict.fromkeys(("wide", "narrow", "across", "turned"), 16),
    **dict.fromkeys(("packed", "tested", "beside"), 1),
    **dict.fromkeys(("short", "scattered", "latency", "team_turn", "refill", "drain", "memory"), 0),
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
    masked: bool = False  # whether `ldmatrix` loads a transposed operand, and zeroes its dead steps

    def cycles(self, goal: Goal, rates: RingRates | None = None) -> float:
        chip, asynchronous = goal.multiprocessors, goal.arch.has_wgmma
        rates = rates or (RING_RATES if asynchronous else SYNC_RATES)
        each = max(self.width / 2, rates.operand + self.width / 4) if asynchronous else self.width
        multiplying = (
            self.instructions * each * (rates.fragments if self.by_fragments else 1) * rates.masked**self.masked
        )

        slow = rates.unaligned if self.alignment < 16 else rates.split if self.alignment < 32 else 1
        shortness = max(SWIZZLES[-1] / self.row_bytes - 1, 0)
        slow *= 1 + rates.short * shortness + rates.scattered / self.row_pixels
        moved = self.image_bytes * slow + self.weight_bytes * (rates.packed if self.packed else 1)
        fetching = moved * max(min(self.blocks / chip, 1) / rates.cache, 1 / rates.alone)
        turns = ceil_div(self.blocks, chip)
        steps = self.steps * (turns / self.resident if self.lasting else 1)
        ahead = 8 if self.depth >= steps else max(self.depth - 1 - (self.depth > 2 and asynchronous), 0.5)
        waiting = (rates.latency + fetching) / ahead
        turning = (rates.halo_turn if self.halo else rates.turn) + rates.team_turn * (self.teams - 1)

        storing = self.columns * getattr(rates, self.store) * rates.tested**self.tests
        storing *= rates.hidden if self.lasting and self.store in ("staged", "halves") else 1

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
        memory = self.streamed_bytes / goal.card.gigabytes_per_second * rates.memory
        adding = self.partial_bytes and rates.second_launch + self.partial_bytes / chip / rates.adding
        return float(rates.launch + (busy**1.3 + memory**1.3) ** (1 / 1.3) + adding)

"""The cost model: the time of a kernel, from what one of its blocks does and how many run at once."""

import math
from dataclasses import dataclass

from ..ir.hardware import ARCHS, WARP, registers_for
from .cards import Card


@dataclass(frozen=True)
class Rates:
    """The constants of the model, in cycles unless named otherwise. `benchmarks/calibrate.py` fits them."""

    launch_microseconds: float = 2.5
    issue: float = 1.1  # of a scheduler, for an instruction
    wavefront: float = 1.1
    stream: float = 1.1  # of the time at the data sheet's bandwidth
    cached: float = 0.3  # of that, for a byte that another block has fetched too
    run_bytes: float = 30  # that each separate run of global memory costs
    lone: float = 0.5  # of its share of the memory's time, that a block takes when no other is loading
    start: float = 600
    fetch: float = 900  # that a block waits for global memory
    bulk: float = 400  # more for a bulk copy
    barrier: float = 60
    dependent: float = 2  # between one thread's instructions
    code: float = 0.1  # more for each instruction, for each doubling of code that outgrows the instruction cache
    cached_code: float = 2500
    spill: float = 0.02  # more for each instruction, for each register past the last
    overlap: float = 3.5  # the norm by which costs add: 1 if none hides another, infinite if the largest hides all
    tail: float = 0.3  # of a block's time alone, while the chip fills and drains


RATES = Rates()


@dataclass(frozen=True)
class Load:
    """What a kernel asks of the chip. Figures are for one block, but for `streamed`."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: float  # that a thread would like
    streamed: float  # bytes of the whole grid, each counted once
    moved: float  # bytes of global memory
    runs: float  # that those lie in
    issued: float  # instructions, of all warps
    wavefronts: float  # through shared memory and the first cache
    serial: float  # instructions, one after another
    fetches: float  # from global memory, one after another
    barriers: float
    code: float  # instructions
    bulk: bool = False


def microseconds(load: Load, card: Card, rates: Rates = RATES) -> float:
    """The units of a multiprocessor work side by side for its resident blocks, and each block waits in between."""
    arch = ARCHS[card.arch]
    clock = card.teraflops * 1e6 / (2 * arch.float_lanes * card.multiprocessors)
    registers = min(math.ceil(load.registers), registers_for(load.threads))
    fitting = min(arch.resident_blocks(load.threads, load.shared_bytes, registers).values())
    turns = math.ceil(load.blocks / card.multiprocessors)  # of the busiest multiprocessor
    resident = max(min(fitting, turns), 1)

    slow = 1 + rates.code * math.log2(max(load.code / rates.cached_code, 1))
    slow += rates.spill * max(load.registers - registers, 0)
    extra = rates.cached * max(load.moved * load.blocks - load.streamed, 0) + rates.run_bytes * load.runs * load.blocks
    memory = (load.streamed + extra) * rates.stream / card.gigabytes_per_second / 1e3 * clock / turns
    units = load.issued * slow * rates.issue * WARP / arch.float_lanes, load.wavefronts * rates.wavefront, memory
    alone = rates.start + load.fetches * (rates.fetch + load.bulk * rates.bulk) + load.barriers * rates.barrier
    alone += math.hypot(load.serial * slow * rates.dependent, *units[:2]) + rates.lone * memory
    wave = sum(cost**rates.overlap for cost in (alone, *(resident * unit for unit in units))) ** (1 / rates.overlap)
    return float(rates.launch_microseconds + (wave * turns / resident + rates.tail * alone) / clock)

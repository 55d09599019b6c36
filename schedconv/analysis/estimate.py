"""The cost model: the time of a kernel, from what one of its blocks does and how many run at once."""

import math
from dataclasses import dataclass

from ..ir.hardware import ARCHS, WARP, registers_for
from .cards import Card


@dataclass(frozen=True)
class Rates:
    """The constants of the model, in cycles unless named otherwise. `benchmarks/calibrate.py` fits them."""

    launch_microseconds: float = 1.67
    dispatch: float = 97.7  # between two blocks that start on a multiprocessor
    # Turns of a scheduler:
    issue: float = 0.84  # for an instruction
    request: float = 1.29  # more for a load or a store
    warp: float = 30.8  # that a warp takes to start
    copy: float = 29.9
    fold: float = 43
    edge: float = 244
    constant: float = 3.49
    few: float = 0.0419  # more for each of those, over the warps that are there to choose from
    code: float = 0.161  # more, for each doubling of code past
    cached_code: float = 1110  # instructions
    spill: float = 0.002  # more, for each register past the last
    wavefront: float = 0.796
    # Bytes at the data sheet's bandwidth:
    stream: float = 1.1  # for a byte that is streamed
    cached: float = 0.241  # for one that another block has fetched too
    scattered: float = 0.475
    run: float = 5.99
    bulk: float = 0.0267  # more, for one that a bulk copy moves
    # What a block waits for:
    start: float = 251
    fetch: float = 238
    bulk_fetch: float = 102  # more
    barrier: float = 54.8
    edge_wait: float = 47.8
    dependent: float = 1.56  # between one thread's instructions
    stall: float = 70.6
    lone: float = 0.329  # of its time in the memory's queue
    overlap: float = 2.74  # the norm by which costs add: 1 if none hides another, infinite if the largest hides all
    tail: float = 1.5  # of a block's time alone, while the chip fills and drains


RATES = Rates()


@dataclass
class Load:
    """What a kernel asks of the chip. Figures are for a block on average, unless they say otherwise."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: float = 0  # that a thread would like
    streamed: float = 0  # bytes of the whole grid, each counted once
    moved: float = 0  # bytes of global memory
    runs: float = 0  # that those lie in
    scattered: float = 0  # bytes of sectors that a store touches and does not fill
    issued: float = 0  # instructions, of all warps
    requests: float = 0  # the loads and stores among them
    copies: float = 0  # requests of warps that fill a stage
    folds: float = 0  # those of them that go through a border
    constants: float = 0  # loads of warps from constant memory, at an index that is worked out
    wavefronts: float = 0  # through shared memory and L1
    code: float = 0  # instructions
    tensor_microseconds: float = 0  # of the whole grid, at the tensor cores' peak
    bulk: bool = False
    persistent: bool = False
    # One after another:
    serial: float = 0  # instructions
    stalls: float = 0  # operations that branch
    fetches: float = 0  # from global memory
    barriers: float = 0
    edges: float = 0  # of fused Funcs, that are filled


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
    warps, filling = math.ceil(load.threads / WARP), load.copies * rates.copy + load.folds * rates.fold
    filling += load.constants * rates.constant + load.requests * rates.request
    issued = load.issued * slow * rates.issue + filling + warps * (rates.warp + load.edges * rates.edge)
    issuing = issued * WARP / arch.float_lanes * (1 + rates.few / (resident * warps))
    loading = load.wavefronts * rates.wavefront
    each = load.moved * load.bulk * rates.bulk + load.runs * rates.run + load.scattered * rates.scattered
    again = max(load.moved * load.blocks - load.streamed, 0)
    moved = load.streamed * rates.stream + again * rates.cached + each * load.blocks
    memory = moved / card.gigabytes_per_second / 1e3 * clock / turns

    chain = (load.serial * slow + filling / warps) * rates.dependent + load.stalls * rates.stall
    alone = rates.start + load.fetches * (rates.fetch + load.bulk * rates.bulk_fetch) + memory * rates.lone
    alone += load.barriers * rates.barrier + load.edges * rates.edge_wait
    alone += _norm(2 * rates.overlap, chain, issuing, loading)
    multiplying = load.tensor_microseconds * clock * card.multiprocessors / load.blocks
    block = _norm(rates.overlap, alone / resident, issuing, loading, memory, multiplying, rates.dispatch)
    return rates.launch_microseconds + (block * turns + rates.tail * alone * (not load.persistent)) / clock


def _norm(power: float, *costs: float) -> float:
    return float(sum([cost**power for cost in costs]) ** (1 / power))

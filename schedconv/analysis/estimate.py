"""The cost model: the time of a kernel, from what one of its blocks does and how many run at once."""

import math
from dataclasses import dataclass
from functools import lru_cache

from ..ir.hardware import ARCHS, WARP, registers_for
from .cards import Card


@dataclass(frozen=True)
class Rates:
    """The constants of the model, in cycles unless named otherwise. `benchmarks/calibrate.py` fits them."""

    launch_microseconds: float = 1.68
    dispatch: float = 96  # between two blocks that start on a multiprocessor
    # Turns of a scheduler:
    issue: float = 0.837  # for an instruction
    request: float = 0.961  # more for a load or a store
    warp: float = 29  # that a warp takes to start
    copy: float = 33.2
    fold: float = 41.6
    edge: float = 243
    constant: float = 3.24
    few: float = 0.0496  # more for each of those, over the warps that are there to choose from
    code: float = 0.158  # more, for each doubling of code past
    cached_code: float = 1110  # instructions
    spill: float = 0.00268  # more, for each register past the last
    wavefront: float = 0.8
    # Bytes at the data sheet's bandwidth:
    stream: float = 1.08  # for a byte that is streamed
    cached: float = 0.276  # for one that another block has fetched too
    scattered: float = 0.471
    run: float = 5.88
    bulk: float = 0.0143  # more, for one that a bulk copy moves
    # What a block waits for:
    start: float = 198
    fetch: float = 187
    bulk_fetch: float = 227  # more
    barrier: float = 110
    edge_wait: float = 64.6
    dependent: float = 1.66  # between one thread's instructions
    stall: float = 77.7
    lone: float = 0.293  # of its time in the memory's queue
    overlap: float = 2.66  # the norm by which costs add: 1 if none hides another, infinite if the largest hides all
    tail: float = 1.54  # of a block's time alone, while the chip fills and drains


RATES = Rates()
_CROWDED = 1.12  # times the time of memory, where copies in flight lack room in L1
_DOUBLED_REGISTERS = 200  # a guess of so many may be half the truth, and a smaller one is off by less


@dataclass
class Load:
    """What a kernel asks of the chip. Figures are for a block on average, unless they say otherwise."""

    blocks: int
    threads: int
    shared_bytes: int
    registers: float = 0  # that a thread would like
    guessed: bool = False  # whether that is only an estimate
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
    """The time of a kernel.

    The units of a multiprocessor work side by side for its resident blocks, and each block waits in between.
    """
    arch = ARCHS[card.arch]
    clock = card.teraflops * 1e6 / (2 * arch.float_lanes * card.multiprocessors)
    registers = min(math.ceil(load.registers), registers_for(load.threads))
    turns = math.ceil(load.blocks / card.multiprocessors)  # of the busiest multiprocessor
    # ptxas often takes more registers than was guessed, so a kernel should not count on a block that only just fits.
    feared = min(registers + registers**2 // _DOUBLED_REGISTERS * load.guessed, registers_for(load.threads))
    most, *fitting = (_resident(card.arch, load.threads, load.shared_bytes, each) for each in (0, registers, feared))
    resident = 2 / sum(1 / min(each, turns or 1) for each in fitting)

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
    if load.copies and not load.bulk and arch.crowds_l1(most, load.shared_bytes):
        memory *= _CROWDED

    chain = (load.serial * slow + filling / warps) * rates.dependent + load.stalls * rates.stall
    alone = rates.start + load.fetches * (rates.fetch + load.bulk * rates.bulk_fetch) + memory * rates.lone
    alone += load.barriers * rates.barrier + load.edges * rates.edge_wait
    alone += _norm(2 * rates.overlap, chain, issuing, loading)
    multiplying = load.tensor_microseconds * clock * card.multiprocessors / load.blocks
    block = _norm(rates.overlap, alone / resident, issuing, loading, memory, multiplying, rates.dispatch)
    return rates.launch_microseconds + (block * turns + rates.tail * alone * (not load.persistent)) / clock


@lru_cache(4096)
def _resident(arch: str, threads: int, shared_bytes: int, registers: int) -> int:
    return max(min(ARCHS[arch].resident_blocks(threads, shared_bytes, registers).values()), 1)


def _norm(power: float, *costs: float) -> float:
    return float(sum([cost**power for cost in costs]) ** (1 / power))

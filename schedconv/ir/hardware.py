"""What each GPU architecture allows, and the vectors of each kind of CPU."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ArgumentError, listing

KB = 1024
CACHE_LINE = 64  # bytes on a CPU, and its widest vector
WARP = 32
MAX_THREADS = 1024
NUMBERED_BARRIERS = 16  # of which the first is the whole block's
MAX_GRID = (2**31 - 1, 65535, 65535)
STATIC_SHARED_BYTES = 48 * KB  # more than this must be asked for at launch
CONSTANT_BYTES = 64 * KB
PARAMETER_BYTES = 32764
VECTOR_BYTES = 16
ASYNC_COPY_BYTES = (4, 8, 16)
BULK_RANK = 5
BULK_EXTENT = 256
BULK_STEP = 8
BULK_ALIGNMENT = 128  # of the tile in shared memory
SECTOR_BYTES = 32  # the unit in which global memory moves
BANKS, BANK_BYTES = 32, 4
MAX_REGISTERS = 255
MOST_SCRATCH_BYTES = 256 * KB * KB  # of each core
WGMMA_SPARE_REGISTERS = 30  # that ptxas wants beside one instruction's accumulators
_QUARTER_REGISTERS = 16384  # a multiprocessor has four parts, and a warp's registers lie in one
_REGISTER_UNIT = 256
_ROOMY_CARVEOUT, _TIGHT_CARVEOUT, _FULL_CARVEOUT = 164 * KB, 196 * KB, 228 * KB  # of 256 KB, and L1 has the rest
_FEW_BLOCKS, _MANY_BLOCKS = 4, 10  # that the tight one and the roomy one must hold, to be worth the loss of others


class Carveout(NamedTuple):
    blocks: int
    percent: int  # of the most, as the driver takes it


@dataclass(frozen=True)
class Arch:
    number: int
    shared_bytes: int  # for one block
    # Of a multiprocessor:
    warps: int
    blocks: int
    float_lanes: int  # float32 multiply-adds a cycle
    double_lanes: int
    barriers: int | None = None  # numbered ones, where they can be too few for its blocks

    def __str__(self) -> str:
        return f"sm_{self.number}"

    @property
    def simd_bytes(self) -> int:
        """The bytes of a vector register, where loops run in the lanes of those. On a GPU they run in threads."""
        return 0

    @property
    def most_threads(self) -> int:
        return MAX_THREADS

    @property
    def copy_bytes(self) -> int:
        """The most that one aligned access moves."""
        return VECTOR_BYTES

    @property
    def has_async_copy(self) -> bool:
        return self.number >= 80

    @property
    def has_bulk_copy(self) -> bool:
        return self.number >= 90

    @property
    def has_early_launch(self) -> bool:
        return self.number >= 90

    @property
    def has_mma(self) -> bool:
        return self.number >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.number == 90

    def resident_blocks(
        self, threads: int, shared_bytes: int, registers: int | None, barriers: int = 1
    ) -> dict[str, int]:
        """How many blocks a multiprocessor holds at once, as each of its resources allows."""
        warps = -(-threads // WARP)
        limits = {"threads": self.warps // warps, "blocks": self.blocks}
        if registers:
            each = round_up(registers * WARP, _REGISTER_UNIT)
            limits["registers"] = _QUARTER_REGISTERS // each * 4 // warps
        if shared_bytes:
            reserved, unit = (KB, 128) if self.number >= 80 else (0, 256)  # the driver's own, in each block
            fitting = (self.shared_bytes + reserved) // round_up(shared_bytes + reserved, unit)
            limits["shared memory"] = carveout.blocks if (carveout := self.carveout(shared_bytes)) else fitting
        if self.barriers:
            limits["barriers"] = self.barriers // barriers
        return limits

    def carveout(self, shared_bytes: int) -> Carveout | None:
        """What a kernel's blocks are held to, so that they leave room to L1. None if they may take all.

        Loads and asynchronous copies in flight take lines of L1, and 28 KB are too few to keep memory busy.
        """
        roomy, tight = (size // round_up(shared_bytes + KB, 128) for size in (_ROOMY_CARVEOUT, _TIGHT_CARVEOUT))
        if self.shared_bytes + KB != _FULL_CARVEOUT or tight < _FEW_BLOCKS:
            return None
        blocks, size = (roomy, _ROOMY_CARVEOUT) if roomy >= min(tight, _MANY_BLOCKS) else (tight, _TIGHT_CARVEOUT)
        return Carveout(blocks, 100 * size // _FULL_CARVEOUT)

    def crowds_l1(self, blocks: int, shared_bytes: int) -> bool:
        return self.shared_bytes + KB == _FULL_CARVEOUT and blocks * (shared_bytes + KB) > _ROOMY_CARVEOUT


@dataclass(frozen=True, kw_only=True)
class Isa(Arch):
    """A CPU's instruction set. A core has none of a multiprocessor's limits, and none of its engines."""

    name: str
    vector_bytes: int
    registers: int

    def __str__(self) -> str:
        return self.name

    @property
    def simd_bytes(self) -> int:
        return self.vector_bytes

    @property
    def most_threads(self) -> int:
        return sys.maxsize

    @property
    def copy_bytes(self) -> int:
        """A copy is a loop like any other, whose lanes need no alignment."""
        return 1


def _isa(name: str, vector_bytes: int, registers: int) -> Isa:
    lanes = vector_bytes // 2  # two multiply-adds of a vector a cycle
    return Isa(
        0, MOST_SCRATCH_BYTES, 1, 1, lanes, lanes // 2, name=name, vector_bytes=vector_bytes, registers=registers
    )


def registers_for(threads: int) -> int:
    """The most that each thread of such a block can have."""
    warps, unit = -(-threads // (4 * WARP)), _REGISTER_UNIT // WARP
    return min(_QUARTER_REGISTERS // (warps * WARP) // unit * unit, MAX_REGISTERS)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


ARCHS = {
    str(arch): arch
    for arch in (
        Arch(75, 64 * KB, 32, 16, 64, 2),
        Arch(80, 163 * KB, 64, 32, 64, 32),
        Arch(86, 99 * KB, 48, 16, 128, 2),
        Arch(87, 163 * KB, 48, 16, 128, 2),
        Arch(89, 99 * KB, 48, 24, 128, 2),
        Arch(90, 227 * KB, 64, 32, 128, 64, 64),
        Arch(100, 227 * KB, 64, 32, 128, 64, 64),
        Arch(103, 227 * KB, 64, 32, 128, 2, 64),
        Arch(110, 227 * KB, 48, 24, 128, 2, 24),
        Arch(120, 99 * KB, 48, 24, 128, 2, 24),
        Arch(121, 99 * KB, 48, 24, 128, 2, 24),
    )
}
DEFAULT_ARCH = "sm_90"
ISAS = {
    str(isa): isa for isa in (_isa("sse", 16, 16), _isa("avx2", 32, 16), _isa("avx512", 64, 32), _isa("neon", 16, 32))
}


def find_arch(name: object) -> Arch:
    if not isinstance(name, str) or name not in ARCHS:
        raise ArgumentError(f"unknown architecture {name!r}; the known ones are {listing(ARCHS)}")
    return ARCHS[name]


def find_isa(name: object) -> Arch:
    """A CPU's architecture, or that of a GPU for which it stands in."""
    if not isinstance(name, str) or name not in (known := ISAS | ARCHS):
        raise ArgumentError(f"unknown architecture {name!r}; the known ones are {listing(ISAS | ARCHS)}")
    return known[name]

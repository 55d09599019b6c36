"""What a lowered kernel asks of the chip, for the cost model. It serves any schedule, from the report's counts."""

import math
from collections.abc import Mapping

from ..ir.hardware import ARCHS, BANK_BYTES, BANKS, SECTOR_BYTES, WARP
from ..ir.index import Size
from ..ir.program import Launch
from ..ir.stmt import Barrier, find
from ..ir.tensor_cores import OPERAND_TYPES
from ..lower.gpu.barriers import reserved_barriers
from ..lower.passes.unroll import count_statements
from .access_count import AccessCount
from .cards import Card, tensor_peak
from .cost_tree import CostTree
from .estimate import Load
from .transactions import tally_block
from .work import bytes_of

_ROW_BYTES = BANKS * BANK_BYTES


def load_of(launch: Launch, sizes: Mapping[Size, int], card: Card) -> Load:
    """The load of a launch, without the registers, which only CUDA's compiler knows."""
    arch = ARCHS[card.arch]
    resident = arch.resident_blocks(launch.threads, launch.shared_bytes, None, reserved_barriers(launch))
    grid = launch.grid_at(sizes, max(min(resident.values()), 1) * card.multiprocessors)
    counts = AccessCount(tree := CostTree(launch, sizes, grid))
    load = Load(blocks := math.prod(grid), launch.threads, launch.shared_bytes, persistent=launch.persistent)

    def each(*costs: object) -> float:
        return sum(map(counts.total, costs)) / blocks

    arithmetic = each("singles", "extra") + each("doubles") * arch.float_lanes / arch.double_lanes
    load.issued, load.stalls = arithmetic / min(launch.threads, WARP), each("stalls") / launch.threads
    load.tensor_microseconds = sum(2 * counts.total(name) / tensor_peak(card, name) / 1e6 for name in OPERAND_TYPES)
    load.moved = each(("global", "load"), ("global", "store"))
    load.streamed = min(bytes_of(launch.arrays, sizes), load.moved * blocks)
    load.bulk = any(part.bulks for part in tree.root.parts())
    shared = 0
    for touch, tally in tally_block(tree, counts.interior).items():
        load.issued, load.requests = load.issued + tally.requests, load.requests + tally.requests
        if touch.buffer.space == "shared":
            shared += tally.transactions
            continue
        load.wavefronts += max(tally.transactions * SECTOR_BYTES / _ROW_BYTES, tally.requests)
        load.copies += tally.requests * (touch.target.space == "shared")
        load.scattered += (tally.transactions - tally.fewest) * SECTOR_BYTES * (touch.action == "store")
    # Descriptors and bulk copies are not tallied.
    load.wavefronts += max(shared, each(("shared", "load"), ("shared", "store")) / _ROW_BYTES)
    load.serial = load.issued / math.ceil(launch.threads / WARP)
    load.code = min(load.serial, count_statements(launch.body))
    load.fetches, load.barriers = 1, len(find(launch.body, Barrier))
    return load

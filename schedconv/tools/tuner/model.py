"""A rough time for a kernel, from the counts of the report. It knows nothing of caches."""

import math
from collections.abc import Hashable, Mapping

from ...analysis.access_count import AccessCount
from ...analysis.cards import Card
from ...analysis.cost_tree import CostTree
from ...analysis.work import slower_ceiling
from ...ir.hardware import ARCHS, BANK_BYTES, BANKS, WARP
from ...ir.index import Size
from ...ir.program import Launch
from ...ir.tensor_cores import OPERAND_TYPES
from ...lower.gpu.barriers import reserved_barriers

_EXPOSED = 0.25  # the share of its other costs that a kernel's largest does not hide
_FEW_WARPS = 3  # on a multiprocessor, that wait as long as they work


class Estimate:
    """The model's time for a launch.

    It takes the access count alone, since a report's advice lowers the schedule again.
    """

    def __init__(self, launch: Launch, sizes: Mapping[Size, int], card: Card) -> None:
        self._launch, self._card, self._arch = launch, card, ARCHS[card.arch]
        self._barriers = reserved_barriers(launch)
        grid = launch.grid_at(sizes, self._resident(None) * card.multiprocessors)
        counts = AccessCount(CostTree(launch, sizes, grid))
        work: dict[Hashable, int] = {name: counts.total(name) for name in ("singles", "doubles", *OPERAND_TYPES)}
        moved, shared = (
            counts.total((space, "load")) + counts.total((space, "store")) for space in ("global", "shared")
        )
        cycles = card.teraflops * 1e6 / (2 * self._arch.float_lanes)  # of all multiprocessors, in a microsecond
        costs = [
            slower_ceiling(work, 0, card)[1],
            moved / card.gigabytes_per_second / 1e3,
            shared / (BANKS * BANK_BYTES) / cycles,
        ]
        self._busy = max(costs) + _EXPOSED * (sum(costs) - max(costs))
        self._share = math.prod(grid) / card.multiprocessors  # the blocks of one

    def microseconds(self, registers: int | None = None) -> float:
        """The busiest multiprocessor sets the time."""
        blocks = math.ceil(self._share)
        warps = min(self._resident(registers), blocks) * -(-self._launch.threads // WARP)
        return self._busy * blocks / self._share * (1 + _FEW_WARPS / warps)

    def _resident(self, registers: int | None) -> int:
        limits = self._arch.resident_blocks(self._launch.threads, self._launch.shared_bytes, registers, self._barriers)
        return max(min(limits.values()), 1)

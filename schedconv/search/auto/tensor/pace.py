"""A rough time for a product whose operands pass through a ring. It only ranks the ways to cut one."""

from dataclasses import dataclass

from ....ir.tensor_cores import DEPTH_BYTES
from ..choices import Goal
from ..fitting import ceil_div

# In cycles, fitted on an H100 and an H200:
_L2_BYTES_A_CYCLE = 43  # that a multiprocessor gets while all are asking
_START_CYCLES = 2800  # until a block's first operands are in
_RING_CYCLES = 470  # the least that a step of a ring takes
_OPERAND_CYCLES = 24  # for a first operand to come from shared memory
_ADDING_CYCLES, _ADDED_BYTES_A_CYCLE = 2500, 16  # of the kernel that adds partial results up
STORE_CYCLES = 16  # for a column of a team's accumulators


@dataclass(frozen=True)
class Pace:
    """What one block does. A step is one instruction's depth."""

    blocks: int
    resident: int
    steps: float
    ring_steps: float
    multiplying: float  # cycles of a step
    rows: float  # of both operands, that it fetches for a step
    store: float  # cycles
    partial_bytes: int = 0  # of the whole grid

    def cycles(self, goal: Goal) -> float:
        busy = self.steps * _longer(self.multiplying, self.rows * DEPTH_BYTES / _L2_BYTES_A_CYCLE)
        alone, each = (
            _START_CYCLES + _longer(busy, self.ring_steps * _RING_CYCLES) + self.store,
            busy + 1.25 * self.store,
        )
        if not goal.arch.has_wgmma:  # its warps copy too, and only another block covers their waits
            alone *= 1.25
        rounds, rest = divmod(ceil_div(self.blocks, goal.multiprocessors), self.resident)
        adding = (
            self.partial_bytes and _ADDING_CYCLES + self.partial_bytes / goal.multiprocessors / _ADDED_BYTES_A_CYCLE
        )
        return rounds * max(self.resident * each, alone) + (max(rest * each, alone) if rest else 0) + adding


def wgmma_cycles(width: int) -> float:
    """The tensor cores set the pace of an instruction, or shared memory, which feeds them."""
    return max(width / 2, _OPERAND_CYCLES + width / 4)


def _longer(first: float, second: float) -> float:
    """The length of two times that mostly overlap."""
    return float((first**6 + second**6) ** (1 / 6))

"""Simulated memory. Values have the shape (blocks, threads), or broadcast to it.

Reading an unwritten or racing cell gives poison: a number that stands for the reason. Dead iterations may
compute with poison; it is a fault once it reaches global memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.expr import Buffer

Lanes = Any  # a NumPy array or scalar
NOBODY, SEVERAL = -1, -2


class SimulationFault(AssertionError):
    """The program is wrong, which is a bug in the compiler. `kind` and `name` say how, and in what buffer."""

    def __init__(self, kind: str, name: str, detail: str) -> None:
        super().__init__(kind, name, detail)
        self.kind, self.name, self.detail = kind, name, detail

    def __str__(self) -> str:
        return f"{self.kind} in {self.name}: {self.detail}"


@dataclass
class Poisons:
    reasons: list[tuple[str, str, str]] = field(default_factory=list)

    def code(self, kind: str, buffer: Buffer, detail: str) -> np.uint16:
        if (kind, buffer.name, detail) not in self.reasons:
            self.reasons.append((kind, buffer.name, detail))
        return np.uint16(self.reasons.index((kind, buffer.name, detail)) + 1)

    def unwritten(self, buffer: Buffer) -> np.uint16:
        return self.code("uninitialised", buffer, "a cell is read that was never written")


def active(values: Lanes, mask: Lanes, shape: tuple[int, int]) -> NDArray[Any]:
    """The values of the lanes that run, in a row. A mask of None lets all run."""
    every: NDArray[Any] = np.broadcast_to(values, shape)
    return every.reshape(-1) if mask is None else every[np.broadcast_to(mask, shape)]


class GlobalMemory:
    """An array that all blocks see; constants and parameters too. `written` is kept only for an output."""

    def __init__(self, buffer: Buffer, array: NDArray[Any], poisons: Poisons, output: bool) -> None:
        self.buffer, self.poisons, self.shape = buffer, poisons, array.shape
        self.cells = array.reshape(-1) if array.size else np.zeros(1, array.dtype)
        self.offset = array.ctypes.data
        self.written = np.zeros(array.size, bool) if output else None

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        return self.cells[address], None

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        assert self.written is not None
        if poison is not None and (code := active(poison, mask, lanes).max()):
            kind, name, detail = self.poisons.reasons[code - 1]
            raise SimulationFault(kind, name, f"{detail}, and its value reaches {self.buffer.name}")
        address = active(address, mask, lanes)
        if self.written[address].any() or (np.diff(np.sort(address)) == 0).any():
            raise SimulationFault("race", self.buffer.name, "a cell is written twice")
        self.written[address] = True
        self.cells[address] = active(values, mask, lanes)


class Registers:
    def __init__(self, buffer: Buffer, lanes: tuple[int, int], poisons: Poisons) -> None:
        self.shape, self.offset = buffer.fixed_shape, 0
        size = (max(math.prod(self.shape), 1), *lanes)
        self.cells = np.zeros(size, buffer.dtype)
        self.poison = np.full(size, poisons.unwritten(buffer))
        self.lanes = np.ogrid[: lanes[0], : lanes[1]]

    def _at(self, address: Lanes) -> Any:
        return (address, *self.lanes) if np.ndim(address) else address

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        poison = self.poison[self._at(address)]
        return self.cells[self._at(address)], poison if poison.any() else None

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        at = self._at(address)
        for held, new in ((self.cells, values), (self.poison, 0 if poison is None else poison)):
            held[at] = new if mask is None else np.where(mask, new, held[at])


class SharedMemory:
    """Remembers which thread wrote and which read each cell since the last barrier."""

    def __init__(self, buffer: Buffer, lanes: tuple[int, int], poisons: Poisons, offset: int) -> None:
        self.buffer, self.poisons, self.lanes = buffer, poisons, lanes
        self.shape, self.offset = buffer.fixed_shape, offset
        size = math.prod(self.shape)
        self.starts = np.arange(lanes[0])[:, None] * size
        self.threads = np.arange(lanes[1], dtype=np.int16)[None, :]
        self.cells = np.zeros(lanes[0] * size, buffer.dtype)
        self.poison = np.full(self.cells.size, poisons.unwritten(buffer))
        self.writer = np.full(self.cells.size, NOBODY, np.int16)
        self.reader = self.writer.copy()

    def barrier(self, blocks: Lanes) -> None:
        for state in (self.writer, self.reader):
            state.reshape(self.lanes[0], -1)[blocks] = NOBODY

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        address = np.broadcast_to(self.starts + address, self.lanes)
        writer, poison = self.writer[address], self.poison[address]
        if (racing := (writer != NOBODY) & (writer != self.threads)).any():
            code = self.poisons.code(
                "race", self.buffer, "a cell is read that another thread wrote with no barrier since"
            )
            poison = np.where(racing, code, poison)
        at, threads = active(address, mask, self.lanes), active(self.threads, mask, self.lanes)
        before = self.reader[at]
        self.reader[at] = threads
        self.reader[at[(self.reader[at] != threads) | ((before != NOBODY) & (before != threads))]] = SEVERAL
        return self.cells[address], poison if poison.any() else None

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        parts = (self.starts + address, self.threads, values, 0 if poison is None else poison)
        self.write(*(active(part, mask, lanes) for part in parts))

    def write(self, at: NDArray[Any], threads: NDArray[Any], values: Lanes, poison: Lanes) -> None:
        """Cells are numbered across all blocks here."""
        for state, past in ((self.reader, "read"), (self.writer, "wrote")):
            if ((state[at] != NOBODY) & (state[at] != threads)).any():
                detail = f"a cell is written that another thread {past} with no barrier since"
                raise SimulationFault("race", self.buffer.name, detail)
        self.writer[at] = threads
        if (self.writer[at] != threads).any():
            raise SimulationFault("race", self.buffer.name, "two threads write one cell at once")
        self.cells[at], self.poison[at] = values, poison


Memory = GlobalMemory | Registers | SharedMemory

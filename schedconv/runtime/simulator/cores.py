"""Runs tensor-core instructions from their table. A `wgmma` keeps its operands and accumulators busy until its wait."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import ops
from ...ir.hardware import WARP
from ...ir.stmt import LoadMatrices, Mma
from ...ir.tensor_cores import DEPTH_BYTES, GROUP, RUN_BYTES, Strides, column_of, row_of, run_of
from .memory import Lanes, Registers, SharedMemory, SimulationFault

Place = tuple[Any, Lanes]  # a memory, and each lane's address of a matrix's first element
Matrix = tuple[NDArray[Any], NDArray[Any]]  # values and poison, as (crew, row, term)
_ONE = np.int16(1)  # `ufunc.at` is many times quicker with flat indices and a value of the array's own type


@dataclass
class _PendingMma:
    """The elements that crews read by descriptor. `age` counts the commits that each crew has passed since."""

    memory: SharedMemory
    at: NDArray[Any]
    blocks: NDArray[Any]
    first: NDArray[Any]
    threads: int
    age: NDArray[Any]


class Crews:
    """The runs of `size` threads that make an instruction together."""

    def __init__(self, running: NDArray[Any], size: int) -> None:
        self.size, self.running, self.lanes = size, running, running.shape
        blocks, numbers = np.nonzero(running[:, ::size])
        self.blocks, self.threads = blocks[:, None], numbers[:, None] * size + np.arange(size)

    def of(self, values: Lanes) -> NDArray[Any]:
        """The lanes' values, as (crew, thread)."""
        found: NDArray[Any] = np.broadcast_to(values, self.lanes)[self.blocks, self.threads]
        return found

    def elements(self, first: Lanes, shape: tuple[int, int]) -> tuple[Any, ...]:
        """Indexes a matrix of each thread's registers, as (crew, thread, row, column)."""
        assert not np.ndim(first), "registers are indexed by constants"
        own = first + np.arange(shape[0] * shape[1]).reshape(shape)
        return own, self.blocks[..., None, None], self.threads[..., None, None]


class Cores:
    def __init__(self) -> None:
        self._flights: list[_PendingMma] = []

    def load_matrices(self, crews: Crews, stmt: LoadMatrices, target: Place, source: Place) -> None:
        (registers, first), (shared, address), groups = target, source, stmt.groups
        size, lane = shared.buffer.dtype.itemsize, np.arange(WARP)
        address, run, terms = crews.of(address), RUN_BYTES // size, DEPTH_BYTES // size
        if ((crews.of(shared.offset) + address * size) % RUN_BYTES).any():
            raise SimulationFault("misaligned", shared.buffer.name, f"a row is not at a multiple of {RUN_BYTES} bytes")
        givers = np.zeros((2 * GROUP, 2), int)
        givers[run_of(lane, stmt.side)] = lane
        own = np.ogrid[:groups, : terms // 4]
        row, term = row_of(0, lane[:, None, None], own[0]), column_of(lane[:, None, None], own[1], 4 // size)
        if stmt.transposed:
            elements = address[:, givers[row // GROUP * GROUP + term % run, term // run]] + row % GROUP
        else:
            elements = address[:, givers[row, term // run]] + term % run
        starts, threads = crews.of(shared.starts(crews.running)), crews.threads
        found = shared.read_rows(starts[..., None, None], elements, [threads[..., None, None]])
        shared.used_plainly(found[2])
        at = crews.elements(first, (groups, terms // 4))
        registers.elements[at], registers.poison[at] = found[:2]

    def multiply(self, crews: Crews, stmt: Mma, accumulator: Place, operands: list[Place]) -> None:
        instruction, (registers, first) = stmt.instruction, accumulator
        for held in (memory for memory, _ in (accumulator, *operands) if isinstance(memory, Registers)):
            if instruction.asynchronous and crews.of(held.unfenced).any():
                raise SimulationFault("race", held.buffer.name, "wgmma uses registers that were written with no fence")
            held.busy[crews.blocks, crews.threads] |= instruction.asynchronous
        (a, bad_a), (b, bad_b) = (self._matrix(crews, stmt, side, *operands[side]) for side in range(2))
        if "tf32" in instruction.types:
            a, b = (ops.apply("tf32", [side], side.dtype) for side in (a, b))
        products = a.astype(np.float64) @ b.astype(np.float64).swapaxes(1, 2)
        thread, own = np.arange(crews.size)[:, None, None], np.ogrid[:2, : instruction.accumulators_shape[1]]
        row, column = row_of(thread // WARP, thread % WARP, own[0]), column_of(thread % WARP, own[1])
        at = crews.elements(first, instruction.accumulators_shape)
        registers.elements[at] += products[:, row, column].astype(instruction.accumulator)
        if bad_a.any() or bad_b.any():
            bad = np.maximum(bad_a.max(2)[:, row], bad_b.max(2)[:, column])
            registers.poison[at] = np.maximum(registers.poison[at], bad)

    def _matrix(self, crews: Crews, stmt: Mma, side: int, memory: Registers | SharedMemory, first: Lanes) -> Matrix:
        instruction, size = stmt.instruction, memory.buffer.dtype.itemsize
        shape = len(crews.blocks), (instruction.rows, instruction.columns)[side], instruction.depth
        if isinstance(memory, SharedMemory) and (strides := stmt.strides[side]):
            return self._described(crews, memory, first, strides, shape)
        fragment = instruction.fragment_shape(side)
        thread, own = np.arange(crews.size)[:, None, None], np.ogrid[: fragment[0], : fragment[1]]
        row = row_of(thread // WARP * (not side), thread % WARP, own[0])
        term = column_of(thread % WARP, own[1], 4 // size)
        values, poison = np.zeros(shape, memory.elements.dtype), np.zeros(shape, np.uint16)
        at = crews.elements(first, fragment)
        values[:, row, term], poison[:, row, term] = memory.elements[at], memory.poison[at]
        return values, poison

    def _described(
        self, crews: Crews, memory: SharedMemory, first: Lanes, strides: Strides, shape: tuple[int, ...]
    ) -> Matrix:
        buffer, size = memory.buffer, memory.buffer.dtype.itemsize
        starts, first, offsets = crews.of(memory.starts(crews.running)), crews.of(first), crews.of(memory.offset)
        if (starts + first != (starts + first)[:, :1]).any():
            raise SimulationFault("divergent descriptor", buffer.name, f"its {crews.size} threads do not agree on it")
        unit = buffer.swizzle if strides.transposed else DEPTH_BYTES
        if (offsets % (GROUP * buffer.swizzle)).any() or (first * size % unit).any():
            raise SimulationFault("misaligned", buffer.name, "a descriptor is off its swizzle's boundaries")
        row, term = np.ogrid[: shape[1], : shape[2]]
        elements = first[:, :1, None] + strides.element(row, term, buffer.swizzle // size)
        ends = [crews.threads[:, n, None, None] for n in (0, -1)]
        values, poison, at = memory.read_rows(starts[:, :1, None], elements, ends)
        if (hidden := memory.unfenced[at] >= 0).any():
            detail = "a descriptor reads an element that was written with no proxy fence since"
            poison = np.where(hidden, memory.poisons.code("race", buffer, detail), poison)
        at = at.reshape(len(at), -1)
        np.add.at(memory.busy, at.reshape(-1), _ONE)
        age = np.zeros(len(at), int)
        self._flights.append(_PendingMma(memory, at, crews.blocks[:, 0], crews.threads[:, 0], crews.size, age))
        return values, poison

    def transpose(self, crews: Crews, registers: Registers) -> None:
        registers.check_free(crews.running)
        lane, own = np.ogrid[:WARP, :2]
        row, column = row_of(0, lane, 0), column_of(lane, own)
        at = crews.elements(0, (len(registers.elements) // 2, 2))
        for held in (registers.elements, registers.poison):
            pairs = held[at].swapaxes(1, 2)
            blocks = np.empty((*pairs.shape[:2], GROUP, GROUP), held.dtype)
            blocks[..., column, row] = pairs
            held[at] = blocks[..., row, column].swapaxes(1, 2)

    def commit(self, running: NDArray[Any]) -> None:
        for flight in self._flights:
            flight.age += running[flight.blocks, flight.first]

    def wait(self, running: NDArray[Any], pending: int, registers: list[Registers]) -> None:
        flights, self._flights = self._flights, []
        for flight in flights:
            done = running[flight.blocks, flight.first] & (flight.age > pending)
            if not done.any():
                self._flights.append(flight)
                continue
            at, first = flight.at[done].reshape(-1), flight.first[done].astype(np.int16).repeat(flight.at.shape[1])
            np.subtract.at(flight.memory.busy, at, _ONE)
            # They count as reads made now, so a fill still needs a barrier after the wait.
            for thread in (first, first + flight.threads - 1):
                flight.memory.reads.add(at, thread)
            if not done.all():
                at, blocks, first, age = (part[~done] for part in (flight.at, flight.blocks, flight.first, flight.age))
                self._flights.append(_PendingMma(flight.memory, at, blocks, first, flight.threads, age))
        idle = running.copy()
        for flight in self._flights:
            idle[flight.blocks[:, None], flight.first[:, None] + np.arange(flight.threads)] = False
        for held in registers:
            held.busy[idle] = False

"""Interprets a program, with the threads of many blocks as NumPy lanes in lockstep."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir import ops
from ..ir import stmt as ir
from ..ir.bounds import Tests
from ..ir.expr import Access, Branch, Buffer, Const, Expr, IndexValue, Op
from ..ir.index import Size
from ..ir.program import BLOCK_INDEX, THREAD_INDEX, Launch, Program
from .memory import GlobalMemory, Lanes, Memory, Poisons, Registers, SharedMemory, SimulationFault, active

_LANES = 1 << 16
_CELLS = 1 << 23  # of registers and shared memory simulated at once

Traffic = Counter[tuple[str, str]]  # bytes, by memory space and "load" or "store"


def simulate(program: Program, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[Size, int]) -> Traffic:
    """Fills the output and the temporaries among `arrays`, all of which are contiguous."""
    traffic: Traffic = Counter()
    buffers = (*program.inputs, *program.temporaries, program.output)
    for launch in program.launches:
        if not arrays[launch.output.name].size:
            continue
        poisons = Poisons()
        memory = {b: GlobalMemory(b, arrays[b.name], poisons, b is launch.output) for b in buffers}
        grid = [extent.evaluate(sizes) for extent in launch.grid]
        registers = sum(s.buffer.nbytes for s in ir.walk(launch.body) if isinstance(s, ir.Declare))
        batch = max(min(_LANES // launch.threads, _CELLS // (launch.shared_bytes + registers * launch.threads + 1)), 1)
        for first in range(0, math.prod(grid), batch):
            blocks = np.arange(first, min(first + batch, math.prod(grid)))[:, None]
            indices = {place: blocks // math.prod(grid[:d]) % grid[d] for d, place in enumerate(BLOCK_INDEX)}
            with np.errstate(all="ignore"):
                _Blocks(launch, {**sizes, **indices}, len(blocks), memory, poisons, traffic).run(launch.body, None)
        written = memory[launch.output].written
        if written is not None and not written.all():
            raise SimulationFault("uninitialised", launch.output.name, "a cell of the output is never written")
    return traffic


@dataclass(frozen=True)
class _InFlight:
    """An asynchronous copy, which lands when its thread waits."""

    signal: Buffer | None
    target: SharedMemory
    at: NDArray[Any]
    blocks: NDArray[Any]
    threads: NDArray[Any]
    values: NDArray[Any]


class _Blocks:
    def __init__(
        self,
        launch: Launch,
        symbols: dict[Any, Any],
        count: int,
        memory: Mapping[Buffer, Memory],
        poisons: Poisons,
        traffic: Traffic,
    ) -> None:
        self.lanes, self.poisons, self.traffic = (count, launch.threads), poisons, traffic
        self.blocks, self.threads = np.ogrid[:count, : launch.threads]
        self.symbols = symbols | {THREAD_INDEX: self.threads}
        self.shared = {p.buffer: SharedMemory(p.buffer, self.lanes, poisons, p.offset) for p in launch.shared}
        self.memory: dict[Buffer, Memory] = {**memory, **self.shared}
        self.in_flight: list[_InFlight] = []
        self.name = launch.output.name

    def run(self, body: ir.Body, mask: Lanes) -> None:
        for stmt in body:
            match stmt:
                case ir.Let(symbol, value):
                    self.symbols[symbol] = value.evaluate(self.symbols)
                case ir.Declare(buffer, value):
                    registers = self.memory[buffer] = Registers(buffer, self.lanes, self.poisons)
                    if value is not None:
                        registers.cells[...], poison = self.evaluate(value, mask)
                        registers.poison[...] = 0 if poison is None else poison
                case ir.Store(target, value):
                    address = self.locate(target, mask, "store")
                    self.memory[target.buffer].store(address, *self.evaluate(value, mask), mask, self.lanes)
                case ir.Copy():
                    self.copy(stmt, mask)
                case ir.BulkCopy():
                    self.bulk_copy(stmt, mask)
                case ir.Wait(signal):
                    self.wait(signal, mask)
                case ir.Barrier():
                    self.barrier(mask)
                case ir.For():
                    self.loop(stmt, mask)
                case ir.If(tests, then, otherwise):
                    for side, taking in zip((then, otherwise), self.sides(tests, mask)):
                        if side and taking is not False:
                            self.run(side, taking)
                case ir.Section():
                    self.run(stmt.body, mask)

    def sides(self, tests: Tests, mask: Lanes) -> tuple[Lanes, Lanes]:
        """The masks where the tests hold and where they do not."""
        holds = reduce(np.logical_and, (test.evaluate(self.symbols) for test in tests), np.True_)
        return _both(mask, holds), _both(mask, ~holds)

    def loop(self, loop: ir.For, mask: Lanes) -> None:
        counter, stop = loop.start.evaluate(self.symbols), loop.var.extent.evaluate(self.symbols)
        while (running := _both(mask, np.less(counter, stop))) is not False:
            self.symbols[loop.var] = counter
            self.run(loop.body, running)
            counter = counter + loop.stride

    def barrier(self, mask: Lanes) -> None:
        here = np.broadcast_to(True if mask is None else mask, self.lanes)
        if (here.any(axis=1) != here.all(axis=1)).any():
            raise SimulationFault("divergent barrier", self.name, "only some threads of a block reach it")
        for memory in self.shared.values():
            memory.barrier(here[:, 0])

    def evaluate(self, node: Expr, mask: Lanes) -> tuple[Lanes, Lanes]:
        """The values, and their poison or None."""
        match node:
            case Const():
                return node.value, None
            case IndexValue(position):
                return np.asarray(position.evaluate(self.symbols)).astype(node.dtype), None
            case Access():
                return self.memory[node.buffer].load(self.locate(node, mask, "load"), mask)
            case Op(name, operands, dtype):
                values, poisons = zip(*(self.evaluate(operand, mask) for operand in operands))
                found = [poison for poison in poisons if poison is not None]
                return ops.apply(name, values, dtype), reduce(np.maximum, found) if found else None
            case Branch(tests, then, otherwise):
                taking, leaving = self.sides(tests, mask)
                if taking is False or leaving is False:
                    return self.evaluate(otherwise if taking is False else then, mask)
                (a, bad_a), (b, bad_b) = self.evaluate(then, taking), self.evaluate(otherwise, leaving)
                clean, none = bad_a is None and bad_b is None, np.uint16(0)
                poisons = (none if bad_a is None else bad_a, none if bad_b is None else bad_b)
                return np.where(taking, a, b), None if clean else np.where(taking, *poisons)
        raise AssertionError(f"{type(node).__name__} outlived lowering")

    def locate(self, access: Access, mask: Lanes, action: str, cells: int = 1) -> Lanes:
        """The checked address of each lane; 0 for one that does not run."""
        buffer, memory = access.buffer, self.memory[access.buffer]
        address: Lanes = 0
        for d, (position, extent) in enumerate(zip(access.indices, memory.shape)):
            value = position.evaluate(self.symbols)
            if np.min(value) < 0 or np.max(value) >= extent:
                outside = (value < 0) | (value >= extent)
                if (bad := _both(mask, np.asarray(outside))) is not False:
                    found = active(value, bad, self.lanes)[0]
                    detail = f"a {action} at index {found} of dimension {d}, whose length is {extent}"
                    raise SimulationFault("out of bounds", buffer.name, detail)
                value = np.where(outside, 0, value)
            address = address * extent + value
        if cells > 1:
            address = address if mask is None else np.where(mask, address, 0)
            size = cells * buffer.dtype.itemsize
            if active((memory.offset + address * buffer.dtype.itemsize) % size, mask, self.lanes).any():
                raise SimulationFault(
                    "misaligned", buffer.name, f"a {size}-byte {action} is not at a multiple of {size}"
                )
            if np.max(address) + cells > math.prod(memory.shape):
                raise SimulationFault("out of bounds", buffer.name, f"a {size}-byte {action} runs past the end")
        if buffer.space != "registers":
            running = math.prod(self.lanes) if mask is None else np.count_nonzero(np.broadcast_to(mask, self.lanes))
            self.traffic[buffer.space, action] += int(running) * cells * buffer.dtype.itemsize
        return address

    def copy(self, copy: ir.Copy, mask: Lanes) -> None:
        source, target = (
            self.locate(copy.source, mask, "load", copy.cells),
            self.locate(copy.target, mask, "store", copy.cells),
        )
        for lane in range(copy.cells):
            values, poison = self.memory[copy.source.buffer].load(source + lane, mask)
            if copy.asynchronous:
                parts = (target + lane, self.blocks, self.threads, values)
                self.send(None, copy.target.buffer, *(active(part, mask, self.lanes) for part in parts))
            else:
                self.memory[copy.target.buffer].store(target + lane, values, poison, mask, self.lanes)

    def bulk_copy(self, copy: ir.BulkCopy, mask: Lanes) -> None:
        source, box, size = self.memory[copy.source.buffer], copy.source.box, copy.target.dtype.itemsize
        shape = [extent.evaluate(self.symbols) for extent in copy.source.shape]
        corner = [active(position.evaluate(self.symbols), mask, self.lanes)[:, None] for position in copy.corner]
        edges = (source.offset, shape[-1] * size, box[-1] * size, corner[-1] * size)
        if any(np.any(edge % 16) for edge in edges) or self.shared[copy.target].offset % 128:
            raise SimulationFault("misaligned", copy.source.buffer.name, "a bulk copy is not on 16-byte boundaries")
        cells = np.arange(math.prod(box))
        positions = [start + offset for start, offset in zip(corner, np.unravel_index(cells, box))]
        exists = reduce(np.logical_and, ((p >= 0) & (p < extent) for p, extent in zip(positions, shape)))
        values = source.cells[np.ravel_multi_index(positions, shape, mode="clip")]
        values[~exists] = 0
        self.traffic["global", "load"] += int(exists.sum()) * size
        self.traffic["shared", "store"] += values.nbytes
        lanes = (active(part, mask, self.lanes)[:, None] for part in (self.blocks, self.threads))
        self.send(copy.signal, copy.target, *(p.reshape(-1) for p in np.broadcast_arrays(cells, *lanes, values)))

    def send(self, signal: Buffer | None, buffer: Buffer, address: Any, blocks: Any, threads: Any, values: Any) -> None:
        target = self.shared[buffer]
        at = target.starts[blocks, 0] + address
        early = self.poisons.code("race", buffer, "a cell is read before the wait for its asynchronous copy")
        target.write(at, threads, 0, early)
        self.in_flight.append(_InFlight(signal, target, at, blocks, threads, values))

    def wait(self, signal: Buffer | None, mask: Lanes) -> None:
        waiting = np.broadcast_to(True if mask is None else mask, self.lanes)
        copies, self.in_flight = self.in_flight, []
        for copy in copies:
            lands = waiting[copy.blocks, copy.threads] & (copy.signal is signal)
            # It counts as a write made now, so other threads still need a barrier to see it.
            copy.target.writer[copy.at[lands]] = copy.threads[lands]
            copy.target.cells[copy.at[lands]], copy.target.poison[copy.at[lands]] = copy.values[lands], 0
            if not lands.all():
                rest = (part[~lands] for part in (copy.at, copy.blocks, copy.threads, copy.values))
                self.in_flight.append(_InFlight(copy.signal, copy.target, *rest))


def _both(mask: Lanes, holds: Lanes) -> Lanes:
    """The lanes of `mask` where `holds`: None for all lanes, and False for none."""
    if holds.all():
        return mask
    both = holds if mask is None else mask & holds
    return both if both.any() else False

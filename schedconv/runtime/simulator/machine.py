"""Interprets a program, with the threads of many blocks as NumPy lanes in lockstep."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ir import ops
from ...ir import stmt as ir
from ...ir.bounds import Predicates
from ...ir.expr import Access, Branch, Buffer, Const, Expr, IndexValue, Known, Op, own_indices
from ...ir.hardware import WARP
from ...ir.index import Index, Size
from ...ir.program import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX, Launch, Program
from ...ir.tensor_cores import DEPTH_BYTES, GROUP, WARPGROUP
from ...ir.text import show_expr, show_index
from .cores import Cores, Crews
from .engine import Engine
from .memory import GlobalMemory, Lanes, Memory, Poisons, Registers, SharedMemory, SimulationFault, active
from .overflow import LEAST, MOST, Subexpressions, may_overflow

_LANES = 1 << 16
_ELEMENTS = 1 << 23  # of registers and shared memory simulated at once
_TURNS = 7

Traffic = Counter[tuple[str, str]]  # bytes, by memory space and "load" or "store"


def grid_of(launch: Launch, sizes: Mapping[Size, int]) -> tuple[int, int, int]:
    """The grid to simulate. Off the GPU, a persistent kernel gets few blocks, so that each takes several turns."""
    return launch.grid_at(sizes, max(launch.grid[0].evaluate(sizes) // _TURNS, 2))


def simulate(
    program: Program, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[Size, int], ready: Collection[str] = ()
) -> Traffic:
    """Fills the outputs and the temporaries among `arrays`, but for those `ready`."""
    traffic: Traffic = Counter()
    buffers = (*program.inputs, *program.temporaries, *program.outputs)
    for launch in (program.launches[number] for number in program.live(sizes, ready)):
        poisons = Poisons()
        memory = {
            b: GlobalMemory(b, arrays[b.name], poisons, b in launch.outputs and not launch.in_place) for b in buffers
        }
        tables = {each.buffer for each in ir.all_accesses(launch.body) if each.buffer.space == "literal"}
        memory |= {each: GlobalMemory(each, each.values, poisons, False) for each in tables if isinstance(each, Known)}
        grid = grid_of(launch, sizes)
        steps = Subexpressions() if not program.wide and may_overflow(launch, sizes, grid) else None
        registers = sum(s.buffer.nbytes for s in ir.find(launch.body, ir.Declare))
        shared = sum(place.end - place.offset for place in launch.shared)
        batch = max(min(_LANES // launch.threads, _ELEMENTS // (shared + registers * launch.threads + 1)), 1)
        for first in range(0, math.prod(grid), batch):
            numbers = np.arange(first, min(first + batch, math.prod(grid)))[:, None]
            indices = {place: numbers // math.prod(grid[:d]) % grid[d] for d, place in enumerate(BLOCK_INDEX)}
            symbols: dict[Any, Any] = {**sizes, **indices, GRID_SIZE: grid[0]}
            blocks = _Blocks(launch, symbols, len(numbers), memory, poisons, traffic, steps)
            with np.errstate(all="ignore"):
                blocks.run(launch.body, None)
            blocks.engine.finish()
        for output in launch.outputs:
            if (written := memory[output].written) is not None and not written.all():
                raise SimulationFault("uninitialised", output.name, "an element of the output is never written")
    return traffic


class _Box(NamedTuple):
    """For each element that bulk copies move: its number in shared memory, who asked, and its place in the array."""

    held: NDArray[Any]
    blocks: NDArray[Any]
    threads: NDArray[Any]
    addresses: NDArray[Any]
    exists: NDArray[Any]


class _Blocks:
    def __init__(
        self,
        launch: Launch,
        symbols: dict[Any, Any],
        count: int,
        memory: Mapping[Buffer, Memory],
        poisons: Poisons,
        traffic: Traffic,
        steps: Subexpressions | None,
    ) -> None:
        self.steps = steps  # if an index may overflow
        self.lanes, self.poisons, self.traffic = (count, launch.threads), poisons, traffic
        self.blocks, self.threads = np.ogrid[:count, : launch.threads]
        self.symbols = symbols | {THREAD_INDEX: self.threads}
        bulk = {stmt.target for stmt in ir.find(launch.body, ir.BulkCopy)}
        self.shared = {
            p.buffer: SharedMemory(p, self.lanes, poisons, launch.shared_bytes, p.buffer in bulk) for p in launch.shared
        }
        for one, other in permutations(launch.shared, 2):
            if max(one.offset, other.offset) < min(one.end, other.end):
                self.shared[one.buffer].rivals.append(self.shared[other.buffer])
        self.memory: dict[Buffer, Memory] = {**memory, **self.shared}
        self.engine, self.cores = Engine(self.lanes), Cores()
        self.name = launch.output.name
        self.tainted: dict[Any, Lanes] = {}  # the poison of each variable that is taken from data
        self.routines: dict[Buffer, ir.Routine] = {}

    def run(self, body: ir.Body, mask: Lanes) -> None:
        for stmt in body:
            match stmt:
                case ir.Let(symbol, value, uniform):
                    self.symbols[symbol] = self.index(value, mask)
                    if uniform:
                        self.together(WARP, mask, "shuffle")
                case ir.LetValue(symbol, value):
                    values, self.tainted[symbol] = self.evaluate(value, mask)
                    self.symbols[symbol] = np.asarray(values, np.int64)
                case ir.Declare(buffer, value):
                    if isinstance(old := self.memory.get(buffer), Registers):
                        old.check_free(mask)
                    registers = self.memory[buffer] = Registers(buffer, self.lanes, self.poisons)
                    if value is not None:
                        registers.elements[...], poison = self.evaluate(value, mask)
                        registers.poison[...] = 0 if poison is None else poison
                case ir.Scatter(target, _, atomic) if atomic or target.buffer.space == "global":
                    self.scatter(stmt, mask)
                case ir.Select():
                    self.select(stmt, mask)
                case ir.Store(target, value):
                    address = self.locate(target, mask, "store")
                    self.memory[target.buffer].store(address, *self.evaluate(value, mask), mask, self.lanes)
                case ir.Copy():
                    self.copy(stmt, mask)
                case ir.BulkCopy():
                    self.bulk_copy(stmt, mask)
                case ir.BulkStore():
                    self.bulk_store(stmt, mask)
                case ir.StoreWait():
                    self.engine.store_wait(mask)
                case ir.Pick(buffer, copy):
                    self.shared[buffer].pick(self.index(copy, mask))
                case ir.Routine(buffer):
                    self.routines[buffer] = stmt
                case ir.Run(buffer, arguments):
                    routine = self.routines[buffer]
                    self.symbols |= zip(routine.parameters, [self.index(value, mask) for value in arguments])
                    self.run(routine.body, mask)
                case ir.InitMbarrier(mbarrier):
                    self.shared[mbarrier].store(0, 0, None, mask, self.lanes)
                case ir.RefillFence():
                    self.refill_fence(mask)
                case ir.GridWait():  # kernels run one after another here
                    pass
                case ir.Commit():
                    self.engine.commit(mask)
                case ir.Wait(mbarrier, pending):
                    self.engine.wait(self.shared[mbarrier] if mbarrier else None, pending, mask)
                case ir.Barrier(team):
                    self.barrier(team, mask)
                case ir.Shuffle():
                    self.shuffle(stmt, mask)
                case ir.For():
                    self.loop(stmt, mask)
                case ir.If(tests, then, otherwise):
                    for side, taking in zip((then, otherwise), self.sides(tests, mask)):
                        if side and taking is not False:
                            self.run(side, taking)
                case ir.Rarely(condition, inside):
                    if (taking := _both(mask, np.asarray(self.evaluate(condition, mask)[0]))) is not False:
                        self.run(inside, taking)
                case ir.Section():
                    self.run(stmt.body, mask)
                case _:
                    self.tensor_cores(stmt, mask)

    def scatter(self, scatter: ir.Scatter, mask: Lanes) -> None:
        (op, term), memory = scatter.update, self.memory[scatter.target.buffer]
        assert not isinstance(memory, Registers)
        self.locate(scatter.target, mask, "load")
        address, (values, poison) = self.locate(scatter.target, mask, "store"), self.evaluate(term, mask)
        poison = self.with_taint(scatter.target, poison)
        memory.update(address, ops.OPS[op], values, poison, mask, self.lanes, scatter.atomic)

    def select(self, select: ir.Select, mask: Lanes) -> None:
        source, target = self.registers(select.source.buffer), self.registers(select.target.buffer)
        values, poisons = list(source.elements), list(source.poison) if source.poison.any() else []
        for name, left, right in select.network.steps:
            values.append(ops.OPS[name](values[left], values[right]))
            poisons += [np.maximum(poisons[left], poisons[right])] if poisons else []
        for address, number in enumerate(select.network.outputs):
            target.store(address, values[number], poisons[number] if poisons else None, mask, self.lanes)

    def tensor_cores(self, stmt: ir.Stmt, mask: Lanes) -> None:
        def place(first: Access) -> tuple[Any, Lanes]:
            self.check_steps(first, mask)
            return self.memory[first.buffer], first.address.evaluate(self.symbols)

        match stmt:
            case ir.LoadMatrices(target, source, _, groups):
                crews = Crews(self.together(WARP, mask, "ldmatrix"), WARP)
                self.cores.load_matrices(crews, stmt, place(target), place(source))
                self.traffic["shared", "load"] += len(crews.blocks) * groups * GROUP * DEPTH_BYTES
            case ir.Mma(instruction, accumulator, operands):
                crews = Crews(self.together(instruction.threads, mask, instruction.name), instruction.threads)
                self.cores.multiply(crews, stmt, place(accumulator), [place(first) for first in operands])
                self.traffic["shared", "load"] += len(crews.blocks) * stmt.described_bytes
            case ir.MmaFence(buffers):
                for registers in map(self.registers, buffers):
                    registers.fence(self.together(WARPGROUP, mask, "wgmma fence"))
            case ir.Transpose(turned):
                self.cores.transpose(Crews(self.together(WARP, mask, "movmatrix"), WARP), self.registers(turned))
            case ir.MmaCommit():
                self.cores.commit(self.together(WARPGROUP, mask, "wgmma commit"))
            case ir.MmaWait(pending):
                held = [memory for memory in self.memory.values() if isinstance(memory, Registers)]
                self.cores.wait(self.together(WARPGROUP, mask, "wgmma wait"), pending, held)
            case ir.ProxyFence():
                for memory in self.shared.values():
                    memory.proxy_fence(self.together(1, mask, "fence"))
            case _:
                raise AssertionError(f"the simulator cannot run a {type(stmt).__name__}")

    def registers(self, buffer: Buffer) -> Registers:
        found = self.memory[buffer]
        assert isinstance(found, Registers)
        return found

    def index(self, value: Index, mask: Lanes) -> Lanes:
        self.check_steps(value, mask)
        return value.evaluate(self.symbols)

    def check_steps(self, value: Index | Access, mask: Lanes) -> None:
        if self.steps:
            for step in self.steps.of(value, self.symbols):
                self.check_fits(step, value, mask)

    def check_fits(self, step: Lanes, value: Index | Access, mask: Lanes) -> None:
        if (bad := _both(mask, np.asarray((step < LEAST) | (step > MOST)))) is not False:
            text = show_index(value) if isinstance(value, Index) else show_expr(value)
            detail = f"working out {text} reaches {active(step, bad, self.lanes)[0]}, which 32 bits do not hold"
            raise SimulationFault("overflow", self.name, detail)

    def sides(self, tests: Predicates, mask: Lanes) -> tuple[Lanes, Lanes]:
        """The masks where the tests hold and where they do not."""
        reaching = mask
        for test in tests if self.steps else ():  # C stops at the first that fails
            self.check_steps(test.left, reaching)
            self.check_steps(test.right, reaching)
            if (reaching := _both(reaching, np.asarray(test.evaluate(self.symbols)))) is False:
                break
        holds = reduce(np.logical_and, (test.evaluate(self.symbols) for test in tests), np.True_)
        return _both(mask, holds), _both(mask, ~holds)

    def loop(self, loop: ir.For, mask: Lanes) -> None:
        counter, stop = self.index(loop.start, mask), self.index(loop.var.extent, mask)
        while (running := _both(mask, counter < stop)) is not False:
            self.symbols[loop.var] = counter
            self.run(loop.body, running)
            counter = counter + loop.stride
            if self.steps:
                self.check_fits(counter, Index({loop.var: 1}, loop.stride), running)

    def barrier(self, team: ir.Team | None, mask: Lanes) -> None:
        here = self.together(team.size if team else self.lanes[1], mask, "barrier")
        for memory in self.shared.values():
            memory.barrier(here, team.size if team else None)

    def refill_fence(self, mask: Lanes) -> None:
        for memory in self.shared.values():
            if memory.plain:
                memory.plain.fence(np.broadcast_to(True if mask is None else mask, self.lanes))

    def together(self, size: int, mask: Lanes, what: str) -> NDArray[Any]:
        """The lanes that run, which must be whole runs of `size` threads."""
        here = np.broadcast_to(True if mask is None else mask, self.lanes)
        reached = np.add.reduceat(here, np.arange(0, self.lanes[1], size), axis=1, dtype=int)
        if (reached % size).any():
            raise SimulationFault(f"divergent {what}", self.name, f"only some of {size} threads reach it")
        return here

    def shuffle(self, shuffle: ir.Shuffle, mask: Lanes) -> None:
        self.together(self.lanes[1], mask, "shuffle")
        memory, address = self.memory[shuffle.element.buffer], self.locate(shuffle.element, mask, "store")
        values, poison = memory.load(address, mask)
        partners = self.threads[0] ^ shuffle.distance
        absent = np.where(partners < self.lanes[1], np.uint16(0), self.poisons.unwritten(shuffle.element.buffer))
        partners = np.minimum(partners, self.lanes[1] - 1)
        poison = absent if poison is None else np.maximum(np.maximum(poison, poison[:, partners]), absent)
        accumulator = ops.apply(shuffle.op, [values, values[:, partners]], shuffle.element.dtype)
        memory.store(address, accumulator, poison, mask, self.lanes)

    def evaluate(self, node: Expr, mask: Lanes) -> tuple[Lanes, Lanes]:
        """The values, and their poison or None. What is read at a poisoned index is poisoned too."""
        values, poison = self._evaluate(node, mask)
        return values, self.with_taint(node, poison)

    def with_taint(self, node: Expr, poison: Lanes) -> Lanes:
        for symbol in (s for at in own_indices(node) if at.has_data for s in at.symbols) if self.tainted else ():
            if (taint := self.tainted.get(symbol)) is not None:
                poison = taint if poison is None else np.maximum(poison, taint)
        return poison

    def _evaluate(self, node: Expr, mask: Lanes) -> tuple[Lanes, Lanes]:
        match node:
            case Const():
                return node.value, None
            case IndexValue(position):
                return np.asarray(self.index(position, mask)).astype(node.dtype), None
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

    def locate(self, access: Access, mask: Lanes, action: str, elements: int = 1) -> Lanes:
        """The checked address of each lane; 0 for one that does not run."""
        buffer, memory = access.buffer, self.memory[access.buffer]
        self.check_steps(access, mask)
        address: Lanes = 0
        for d, (position, extent) in enumerate(zip(access.indices, memory.shape)):
            value = position.evaluate(self.symbols)
            # As an unsigned number, a negative one is too large as well.
            far = np.maximum.reduce(value.view(np.uint64), None) if isinstance(value, np.ndarray) else value
            if not 0 <= far < extent:
                outside = (value < 0) | (value >= extent)
                if (bad := _both(mask, np.asarray(outside))) is not False:
                    found = active(value, bad, self.lanes)[0]
                    detail = f"a {action} at index {found} of dimension {d}, whose length is {extent}"
                    raise SimulationFault("out of bounds", buffer.name, detail)
                value = np.where(outside, 0, value)
            address = address * extent + value if d else value
        if elements > 1:
            address = address if mask is None else np.where(mask, address, 0)
            size = elements * buffer.dtype.itemsize
            if active((memory.offset + address * buffer.dtype.itemsize) % size, mask, self.lanes).any():
                raise SimulationFault(
                    "misaligned", buffer.name, f"a {size}-byte {action} is not at a multiple of {size}"
                )
            if np.max(address) + elements > math.prod(memory.shape):
                raise SimulationFault("out of bounds", buffer.name, f"a {size}-byte {action} runs past the end")
        if buffer.space not in ("registers", "literal"):
            running = math.prod(self.lanes)
            running = running if mask is None else running // mask.size * np.count_nonzero(mask)
            self.traffic[buffer.space, action] += int(running) * elements * buffer.dtype.itemsize
        return address

    def copy(self, copy: ir.Copy, mask: Lanes) -> None:
        source = self.locate(copy.source, mask, "load", copy.elements)
        target = self.locate(copy.target, mask, "store", copy.elements)
        for lane in range(copy.elements):
            values, poison = self.memory[copy.source.buffer].load(source + lane, mask)
            if copy.asynchronous:
                shared = self.shared[copy.target.buffer]
                parts = (shared.starts(mask) + target + lane, self.blocks, self.threads, values)
                self.engine.send(None, shared, *(active(part, mask, self.lanes) for part in parts))
            else:
                self.memory[copy.target.buffer].store(target + lane, values, poison, mask, self.lanes)

    def box(self, tile: Buffer, array: ir.TensorMap, corner: Sequence[Index], panels: int, mask: Lanes) -> _Box:
        box, size = array.box, tile.dtype.itemsize
        shape = [extent.evaluate(self.symbols) for extent in array.shape]
        starts = [active(self.index(position, mask), mask, self.lanes)[:, None] for position in corner]
        edges = (self.memory[array.buffer].offset, shape[-1] * size, box[-1] * size, starts[-1] * size)
        if any(np.any(edge % 16) for edge in edges) or np.any(self.shared[tile].offset % 128):
            raise SimulationFault("misaligned", array.buffer.name, "a bulk copy is not on 16-byte boundaries")
        if tile.swizzle and (box[-1] * size, array.swizzle) != (tile.swizzle, tile.swizzle):
            raise SimulationFault("misaligned", tile.name, "a bulk copy's rows are not those of the swizzle")
        elements = np.arange(panels * math.prod(box))
        panel, *offsets = np.unravel_index(elements, (panels, *box))
        offsets[-1] = offsets[-1] + panel * box[-1]
        positions = [start + offset * step for start, offset, step in zip(starts, offsets, array.steps)]
        exists = reduce(np.logical_and, ((p >= 0) & (p < extent) for p, extent in zip(positions, shape)))
        askers = self.shared[tile].starts(mask), self.blocks, self.threads
        first, *lanes = (active(part, mask, self.lanes)[:, None] for part in askers)
        addresses = np.ravel_multi_index(positions, shape, mode="clip")
        return _Box(*(part.reshape(-1) for part in np.broadcast_arrays(first + elements, *lanes, addresses, exists)))

    def bulk_copy(self, copy: ir.BulkCopy, mask: Lanes) -> None:
        at, blocks, threads, addresses, exists = self.box(copy.target, copy.source, copy.corner, copy.panels, mask)
        unset = self.shared[copy.mbarrier].load(0, mask)[1] if copy.mbarrier.shape else None
        if unset is not None and active(unset, mask, self.lanes).any():
            raise SimulationFault("uninitialised", copy.mbarrier.name, "a ring's mbarrier is used before it is set up")
        if not copy.mbarrier.shape:  # setting its mbarrier up takes the same fence
            self.refill_fence(mask)
        values = self.memory[copy.source.buffer].elements[addresses]
        values[~exists] = 0
        self.traffic["global", "load"] += int(exists.sum()) * values.itemsize
        self.traffic["shared", "store"] += values.nbytes
        self.engine.send(self.shared[copy.mbarrier], self.shared[copy.target], at, blocks, threads, values)

    def bulk_store(self, store: ir.BulkStore, mask: Lanes) -> None:
        box, tile = self.box(store.source, store.target, store.corner, store.panels, mask), self.shared[store.source]
        at, blocks, threads, addresses, _ = (part[box.exists] for part in box)
        values, poison = self.engine.fetch(tile, at, blocks, threads)
        if len(at):
            self.memory[store.target.buffer].store(addresses[None], values[None], poison[None], None, (1, len(at)))
        self.traffic["global", "store"] += values.nbytes
        self.traffic["shared", "load"] += len(box.held) * values.itemsize


def _both(mask: Lanes, holds: Lanes) -> Lanes:
    """The lanes of `mask` where `holds`: None for all lanes, and False for none."""
    if isinstance(holds, bool | np.bool_):
        return mask if holds else False
    if np.count_nonzero(holds) == holds.size:
        return mask
    both = holds if mask is None else mask & holds
    return both if np.count_nonzero(both) else False

"""Simulated memory. Values have the shape (blocks, threads), or broadcast to it.

Reading an unwritten or racing element gives poison: a number that stands for the reason. Dead iterations may
compute with poison; it is a fault once it reaches global memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.expr import Buffer
from ...ir.hardware import MAX_THREADS
from ...ir.program import Allocation

Lanes = Any  # a NumPy array or scalar
NOBODY = -1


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
        return self.code("uninitialised", buffer, "an element is read that was never written")


def active(values: Lanes, mask: Lanes, shape: tuple[int, int]) -> NDArray[Any]:
    """The values of the lanes that run, in a row. A mask of None lets all run."""
    every = _spread(values, shape)
    return every.reshape(-1) if mask is None else every[_spread(mask, shape)]


def unless_clean(poison: Lanes) -> Lanes:
    """The poison, or None if no lane has any. On arrays this small, counting is quicker than `any`."""
    return poison if np.count_nonzero(poison) else None


def _spread(values: Lanes, shape: tuple[int, ...]) -> NDArray[Any]:
    """Broadcasts values to the lanes. On arrays this small, quicker than `np.broadcast_to`."""
    given: NDArray[Any] = np.asarray(values)
    if given.shape == shape:
        return given
    every = np.empty(shape, given.dtype)
    every[...] = given
    return every


class GlobalMemory:
    """An array that all blocks see; constants and parameters too. `written` is kept only for an output."""

    def __init__(self, buffer: Buffer, array: NDArray[Any], poisons: Poisons, output: bool) -> None:
        self.buffer, self.poisons, self.shape = buffer, poisons, array.shape
        self.elements: Any = np.zeros(1, array.dtype)
        if array.size:
            self.elements = array.reshape(-1) if array.flags.c_contiguous else array.flat  # a concatenation's part
        self.offset = array.ctypes.data
        self.written = np.zeros(array.size, bool) if output else None

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        return self.elements[address], None

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        assert self.written is not None
        self._refuse_poison(poison, mask, lanes)
        address = active(address, mask, lanes)
        if self.written[address].any() or (np.diff(np.sort(address)) == 0).any():
            raise SimulationFault("race", self.buffer.name, "an element is written twice")
        self.written[address] = True
        self.elements[address] = active(values, mask, lanes)

    def update(
        self, address: Lanes, op: Any, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int], atomic: bool
    ) -> None:
        self._refuse_poison(poison, mask, lanes)
        address = active(address, mask, lanes)
        if not atomic and (np.diff(np.sort(address)) == 0).any():
            raise SimulationFault("race", self.buffer.name, "two threads update one element at once")
        op.at(self.elements, address, active(values, mask, lanes))

    def _refuse_poison(self, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        if poison is not None and (code := active(poison, mask, lanes).max()):
            kind, name, detail = self.poisons.reasons[code - 1]
            raise SimulationFault(kind, name, f"{detail}, and its value reaches {self.buffer.name}")


class Registers:
    def __init__(self, buffer: Buffer, lanes: tuple[int, int], poisons: Poisons) -> None:
        self.buffer, self.shape, self.offset = buffer, buffer.fixed_shape, 0
        # For each thread: whether a `wgmma` may still be using them, and whether one must not yet.
        self.busy, self.unfenced = np.zeros(lanes, bool), np.ones(lanes, bool)
        self.fenced_once = False
        size = (max(math.prod(self.shape), 1), *lanes)
        self.elements = np.zeros(size, buffer.dtype)
        self.poison = np.full(size, poisons.unwritten(buffer))
        self.lanes = np.arange(lanes[0])[:, None], np.arange(lanes[1])[None]

    def fence(self, running: NDArray[Any]) -> None:
        self.fenced_once = True
        self.unfenced &= ~running

    def check_free(self, mask: Lanes) -> None:
        if self.fenced_once and (self.busy if mask is None else self.busy & mask).any():
            raise SimulationFault("race", self.buffer.name, "registers are touched before the wait for their wgmma")

    def _at(self, address: Lanes) -> Any:
        return (address, *self.lanes) if isinstance(address, np.ndarray) and address.ndim else address

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        self.check_free(mask)
        at = self._at(address)
        return self.elements[at], unless_clean(self.poison[at])

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        self.check_free(mask)
        if self.fenced_once:
            self.unfenced |= True if mask is None else mask
        at = self._at(address)
        for held, new in ((self.elements, values), (self.poison, 0 if poison is None else poison)):
            held[at] = new if mask is None else np.where(mask, new, held[at])


class _Touches:
    """The lowest and highest thread that touched each element since the block's last barrier.

    Where a team that holds both has passed a barrier of its own since, `settled` is that team's size.
    """

    def __init__(self, elements: int) -> None:
        self.low, self.high = np.full(elements, MAX_THREADS, np.int16), np.full(elements, NOBODY, np.int16)
        self.settled = np.ones(elements, np.int16)
        self._touched = self._teams = False  # whether there may be any touch, and any that is settled

    def add(self, at: NDArray[Any], threads: NDArray[Any]) -> None:
        if self._teams:  # a touch from within a settled team stands for its others
            size = self.settled[at]
            self.clear(at[(size > 1) & (self.low[at] // size == threads // size)])
            self.settled[at] = 1
        np.minimum.at(self.low, at, threads.astype(np.int16, copy=False))
        np.maximum.at(self.high, at, threads.astype(np.int16, copy=False))
        self._touched = True

    def clear(self, at: Any) -> None:
        if self._touched:
            self.low[at], self.high[at] = MAX_THREADS, NOBODY

    def race(self, at: NDArray[Any], threads: NDArray[Any]) -> Any:
        if not (self._touched and np.count_nonzero((high := self.high[at]) != NOBODY)):
            return np.False_
        size = self.settled[at]
        return (high != NOBODY) & ((self.low[at] // size != threads // size) | (high // size != threads // size))

    def barrier(self, passing: NDArray[Any], size: int | None) -> None:
        """Records a barrier.

        `passing` holds the threads of each block that are at a barrier of the block, or of teams of `size`.
        """
        if not self._touched:
            return
        low, high, settled = (state.reshape(len(passing), -1) for state in (self.low, self.high, self.settled))
        if size is None:
            low[passing[:, 0]], high[passing[:, 0]] = MAX_THREADS, NOBODY
            self._touched = not passing[:, 0].all()
        else:
            self._teams = True
            within = (low // size == high // size) & np.take_along_axis(passing, np.maximum(high, 0), axis=1)
            settled[within] = np.maximum(settled[within], size)


class _PlainUses:
    """When threads last loaded or stored each element of a buffer that bulk copies fill. Barriers count the time."""

    def __init__(self, elements: int, lanes: tuple[int, int]) -> None:
        self._now, self._used = 0, np.full(elements, -1, np.int32)
        self._last_barrier, self._fenced_until = np.zeros(lanes, np.int32), np.zeros(lanes, np.int32)

    def add(self, at: NDArray[Any]) -> None:
        self._used[at] = self._now

    def barrier(self, passing: NDArray[Any]) -> None:
        self._now += 1
        self._last_barrier[passing] = self._now

    def fence(self, running: NDArray[Any]) -> None:
        self._fenced_until[running] = self._last_barrier[running]

    def unfenced(self, at: NDArray[Any], blocks: NDArray[Any], threads: NDArray[Any]) -> bool:
        return bool((self._used[at] >= self._fenced_until[blocks, threads]).any())


class SharedMemory:
    """Remembers which threads wrote and read each element, and so finds the accesses that no barrier orders."""

    def __init__(
        self, place: Allocation, lanes: tuple[int, int], poisons: Poisons, arena_bytes: int, by_bulk: bool
    ) -> None:
        self.reach = (arena_bytes - place.offset - place.stride * (place.copies - 1)) // place.buffer.dtype.itemsize
        self.place, self.buffer, self.poisons, self.lanes = place, place.buffer, poisons, lanes
        self.shape = place.buffer.fixed_shape
        self.threads = np.arange(lanes[1], dtype=np.int16)[None, :]
        self.elements = np.zeros(lanes[0] * place.copies * math.prod(self.shape), place.buffer.dtype)
        self.poison = np.full(self.elements.size, poisons.unwritten(place.buffer))
        self.writes, self.reads = _Touches(self.elements.size), _Touches(self.elements.size)
        self.updates: _Touches | None = None  # by atomics, which do not race with each other
        self.pick(0)
        self.busy = np.zeros(self.elements.size, np.int16)  # how many `wgmma` and bulk stores may still read each
        self.unfenced = np.full(self.elements.size, NOBODY, np.int16)  # who wrote it, if descriptors cannot see that
        self.plain = _PlainUses(self.elements.size, lanes) if by_bulk else None
        self.rivals: list[SharedMemory] = []  # the buffers that have some of the same bytes

    @property
    def offset(self) -> Lanes:
        return self.place.offset + self.copy * self.place.stride

    def pick(self, copy: Lanes) -> None:
        """Each lane's own."""
        self.copy, within = copy, np.clip(copy, 0, self.place.copies - 1)
        self._strays = np.asarray(within != copy)
        self._starts = (np.arange(self.lanes[0])[:, None] * self.place.copies + within) * math.prod(self.shape)

    def starts(self, mask: Lanes) -> Lanes:
        """The first element of each lane's copy, numbered across all blocks."""
        if self.place.copies > 1 and self._strays.any() and active(self._strays, mask, self.lanes).any():
            raise SimulationFault("out of bounds", self.buffer.name, f"a copy past the {self.place.copies} is used")
        return self._starts

    def barrier(self, passing: NDArray[Any], size: int | None) -> None:
        self.writes.barrier(passing, size)
        self.reads.barrier(passing, size)
        if self.updates:
            self.updates.barrier(passing, size)
        if self.plain:
            self.plain.barrier(passing)

    def used_plainly(self, at: NDArray[Any]) -> None:
        if self.plain:
            self.plain.add(at)
        for rival in self.rivals:
            if rival.plain:
                rival.plain.add(self._under(rival, at.reshape(-1))[0])

    def _under(self, rival: SharedMemory, at: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rival's elements that have bytes of these, and for each its place in `at`."""
        own, other, size, step = self.place, rival.place, self.buffer.dtype.itemsize, rival.buffer.dtype.itemsize
        block, copy, element = np.unravel_index(at, (self.lanes[0], own.copies, math.prod(self.shape)))
        start = own.offset + copy * own.stride + element * size - other.offset
        copies, within = np.divmod(start[:, None] + np.arange(0, size, step), other.stride)
        hit = (copies >= 0) & (copies < other.copies) & (within < rival.buffer.nbytes)
        there = (block[:, None] * other.copies + copies) * math.prod(rival.shape) + within // step
        return there[hit], np.nonzero(hit)[0]

    @property
    def in_flight(self) -> np.uint16:
        """The poison of an element whose copy has not landed."""
        return self.poisons.code("race", self.buffer, "an element is read before the wait for its asynchronous copy")

    def _give_up(self, at: NDArray[Any], threads: NDArray[Any], taker: Buffer) -> None:
        """The threads write another buffer over these elements."""
        racing = self.reads.race(at, threads) | self._written(at, threads)
        if (racing | (self.busy[at] > 0) | (self.poison[at] == self.in_flight)).any():
            raise SimulationFault("race", self.buffer.name, f"{taker.name} is written over an element that is in use")
        self.poison[at] = self.poisons.code(
            "overwritten", self.buffer, "an element is read after its bytes were reused"
        )

    def load(self, address: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
        address = _spread(self.starts(mask) + address, self.lanes)
        poison = self._racing(address, self.threads, self.poison[address])
        self.reads.add(at := active(address, mask, self.lanes), active(self.threads, mask, self.lanes))
        self.used_plainly(at)
        return self.elements[address], unless_clean(poison)

    def read_rows(self, starts: Lanes, address: Lanes, readers: list[Lanes]) -> tuple[Lanes, Lanes, Lanes]:
        """The values, poison and numbers of elements that tensor cores read. Past the buffer's end lies poison."""
        size = math.prod(self.shape)
        if address.min() < 0 or (last := address.max()) >= self.reach:
            raise SimulationFault("out of bounds", self.buffer.name, "a matrix reaches outside shared memory")
        at = starts + np.minimum(address, size - 1)
        poison = self.poison[at]
        if last >= size:
            outside = self.poisons.code("out of bounds", self.buffer, "a live row of a matrix lies past the end")
            poison = np.where(address < size, poison, outside)
        for threads in (_spread(reader.astype(np.int16), at.shape) for reader in readers):
            poison = self._racing(at, threads, poison)
            self.reads.add(at.reshape(-1), threads.reshape(-1))
        return self.elements[at], poison, at

    def _written(self, at: Lanes, threads: Lanes) -> Lanes:
        """Whether another thread has changed each element with no barrier since."""
        return self.writes.race(at, threads) | (self.updates.race(at, threads) if self.updates else False)

    def _racing(self, at: Lanes, threads: Lanes, poison: Lanes) -> Lanes:
        if not np.count_nonzero(racing := self._written(at, threads)):
            return poison
        detail = "an element is read that another thread wrote with no barrier since"
        return np.where(racing, self.poisons.code("race", self.buffer, detail), poison)

    def proxy_fence(self, running: NDArray[Any]) -> None:
        writers = self.unfenced.reshape(len(running), -1)
        writers[np.take_along_axis(running, np.maximum(writers, 0), axis=1)] = NOBODY

    def store(self, address: Lanes, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int]) -> None:
        parts = (self.starts(mask) + address, self.threads, values, 0 if poison is None else poison)
        at, *rest = (active(part, mask, lanes) for part in parts)
        self.write(at, *rest)
        self.used_plainly(at)

    def update(
        self, address: Lanes, op: Any, values: Lanes, poison: Lanes, mask: Lanes, lanes: tuple[int, int], atomic: bool
    ) -> None:
        parts = (self.starts(mask) + address, self.threads, values, np.uint16(0) if poison is None else poison)
        at, threads, terms, taints = (active(part, mask, lanes) for part in parts)
        if (self.reads.race(at, threads) | self.writes.race(at, threads)).any():
            raise SimulationFault("race", self.buffer.name, "an atomic meets a plain access with no barrier between")
        self.updates = self.updates or _Touches(self.elements.size)
        self.updates.add(at, threads)
        op.at(self.elements, at, terms)
        np.maximum.at(self.poison, at, taints)

    def write(self, at: NDArray[Any], threads: NDArray[Any], values: Lanes, poison: Lanes) -> None:
        """Elements are numbered across all blocks here."""
        for rival in self.rivals:
            there, which = self._under(rival, at)
            rival._give_up(there, threads[which], self.buffer)
        if self.buffer.swizzle:
            if self.busy[at].any():
                raise SimulationFault(
                    "race", self.buffer.name, "an element is written while a wgmma or a bulk store may read it"
                )
            self.unfenced[at] = threads
        for touches, past in ((self.reads, "read"), (self.writes, "wrote"), (self.updates, "updated")):
            if touches and np.count_nonzero(touches.race(at, threads)):
                detail = f"an element is written that another thread {past} with no barrier since"
                raise SimulationFault("race", self.buffer.name, detail)
            if touches:
                touches.clear(at)
        self.writes.add(at, threads)
        if (self.writes.low[at] != self.writes.high[at]).any():
            raise SimulationFault("race", self.buffer.name, "two threads write one element at once")
        self.elements[at], self.poison[at] = values, poison


Memory = GlobalMemory | Registers | SharedMemory

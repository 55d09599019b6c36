"""The asynchronous copies in flight. Each lands as late as it may: at the wait that covers it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .memory import NOBODY, Lanes, SharedMemory, SimulationFault


@dataclass
class _Flight:
    """One entry for each element. A bulk copy's `tag` is its copy of the mbarrier; any other's, the commits since."""

    mbarrier: SharedMemory | None
    target: SharedMemory
    at: NDArray[Any]
    blocks: NDArray[Any]
    threads: NDArray[Any]
    values: NDArray[Any]
    tag: NDArray[Any]


class Engine:
    def __init__(self, lanes: tuple[int, int]) -> None:
        self._lanes = lanes
        self._flights: list[_Flight] = []
        self._stores: list[tuple[SharedMemory, NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def _each(self, values: Lanes) -> NDArray[Any]:
        return np.broadcast_to(True if values is None else values, self._lanes)

    def send(
        self, mbarrier: SharedMemory | None, target: SharedMemory, at: Any, blocks: Any, threads: Any, values: Any
    ) -> None:
        target.write(at, threads, 0, target.in_flight)
        if mbarrier and target.plain and target.plain.unfenced(at, blocks, threads):
            detail = "a bulk copy refills an element that a thread loaded or stored, with no proxy fence since"
            raise SimulationFault("race", target.buffer.name, detail)
        tag = self._each(mbarrier.copy if mbarrier else 0)[blocks, threads]
        self._flights.append(_Flight(mbarrier, target, at, blocks, threads, values, tag))

    def fetch(self, tile: SharedMemory, at: Any, blocks: Any, threads: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """The values and poison that bulk stores send. The elements stay in use until the sender's wait."""
        if (tile.unfenced[at] >= 0).any() or tile.writes.race(at, threads).any():
            detail = "a bulk store reads an element that was written with no proxy fence and barrier since"
            raise SimulationFault("race", tile.buffer.name, detail)
        tile.busy[at] += 1
        self._stores.append((tile, at, blocks, threads))
        return tile.elements[at], tile.poison[at]

    def store_wait(self, mask: Lanes) -> None:
        stores, self._stores = self._stores, []
        for tile, at, blocks, threads in stores:
            done = self._each(mask)[blocks, threads]
            tile.busy[at[done]] -= 1
            tile.reads.add(at[done], threads[done])
            self._stores += [(tile, at[~done], blocks[~done], threads[~done])] * (not done.all())

    def commit(self, mask: Lanes) -> None:
        for flight in self._flights:
            if not flight.mbarrier:
                flight.tag += self._each(mask)[flight.blocks, flight.threads]

    def wait(self, mbarrier: SharedMemory | None, pending: int | None, mask: Lanes) -> None:
        waiting, answered = self._each(mask), np.zeros(self._lanes, bool)
        flights, self._flights = self._flights, []
        for flight in flights:
            lands = waiting[flight.blocks, flight.threads] & (flight.mbarrier is mbarrier)
            if mbarrier:
                lands &= flight.tag == self._each(mbarrier.copy)[flight.blocks, flight.threads]
            elif pending is not None:
                lands &= flight.tag > pending
            at, threads, target = flight.at[lands], flight.threads[lands], flight.target
            answered[flight.blocks[lands], threads] = True
            # It counts as a write made now, so other threads still need a barrier to see it.
            target.writes.add(at, threads)
            target.elements[at], target.poison[at] = flight.values[lands], 0
            target.unfenced[at] = NOBODY if mbarrier else threads
            if not mbarrier:
                target.used_plainly(at)
            if not lands.all():
                parts = (flight.at, flight.blocks, flight.threads, flight.values, flight.tag)
                self._flights.append(_Flight(flight.mbarrier, target, *(part[~lands] for part in parts)))
        if mbarrier and (waiting & ~answered).any():
            detail = "a thread waits for a bulk copy that was never begun"
            raise SimulationFault("deadlock", mbarrier.buffer.name, detail)

    def finish(self) -> None:
        for tile, *_ in (store for store in self._stores if len(store[1])):
            raise SimulationFault("race", tile.buffer.name, "the block ends while a bulk store may be reading it")
        if flight := next((flight for flight in self._flights if flight.mbarrier), None):
            raise SimulationFault("race", flight.target.buffer.name, "the block ends while a bulk copy is in flight")

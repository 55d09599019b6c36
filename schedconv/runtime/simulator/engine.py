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
        if flight := next((flight for flight in self._flights if flight.mbarrier), None):
            raise SimulationFault("race", flight.target.buffer.name, "the block ends while a bulk copy is in flight")

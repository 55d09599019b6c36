"""How a block's requests fall on the sectors of global memory and on the banks of shared memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.expr import Buffer
from ..ir.hardware import BANK_BYTES, BANKS, SECTOR_BYTES, WARP
from ..ir.tensor_cores import GROUP, RUN_BYTES
from .access_count import TreeWalk, Visit, by_warp
from .classes import Difference
from .cost_tree import CostTree, Part, Touch

_UNITS = {"global": SECTOR_BYTES, "shared": BANK_BYTES}
_MOST_VISITS = 3000
_ABSENT = np.iinfo(np.int64).min


@dataclass
class Tally:
    """The requests that one access makes, and their transactions.

    A request is one access by one warp. It takes `transactions`, where `fewest` could carry its bytes.
    """

    requests: int = 0
    transactions: int = 0
    fewest: int = 0

    def add(self, other: Tally) -> None:
        self.requests += other.requests
        self.transactions += other.transactions
        self.fewest += other.fewest


def tally_block(tree: CostTree, block: Sequence[int]) -> dict[Touch, Tally]:
    def differences(part: Part) -> Iterator[Difference]:
        for touch in (touch for touch in part.touches if touch.buffer.space in _UNITS):
            yield Difference(touch.address, max(_UNITS[touch.buffer.space], width(touch), GROUP * touch.buffer.swizzle))

    tallies: dict[Touch, Tally] = defaultdict(Tally)
    for visit in TreeWalk(tree, differences, _MOST_VISITS).visits(block):
        for touch in (touch for touch in visit.part.touches if touch.buffer.space in _UNITS):
            addresses, running = _requests(visit, touch)
            if addresses[0, 0] % width(touch) < touch.bytes or width(touch) == touch.bytes:
                count = _sectors if touch.buffer.space == "global" else _wavefronts
                costs = (len(running), *count(_swizzled(addresses, touch), running, touch))
                tallies[touch].add(Tally(*(int(cost) * visit.times for cost in costs)))
    return dict(tallies)


def bank_conflicts(tree: CostTree, block: Sequence[int]) -> dict[Buffer, NDArray[Any]]:
    """For each element of each shared buffer, the most words that a request for it wants from its bank at once."""
    places = {place.buffer: place for place in tree.launch.shared}
    ways = {buffer: np.zeros(buffer.nbytes // buffer.dtype.itemsize, np.uint8) for buffer in places}

    def differences(part: Part) -> Iterator[Difference]:
        return (Difference(at, 0) for touch in part.touches if touch.buffer in places for at in touch.element)

    for visit in TreeWalk(tree, differences, _MOST_VISITS).visits(block):
        for touch in (touch for touch in visit.part.touches if touch.buffer in places):
            (addresses, running), place, size = (
                _requests(visit, touch),
                places[touch.buffer],
                touch.buffer.dtype.itemsize,
            )
            for warps, lanes, banks in _passes(_swizzled(addresses, touch), running, touch):
                held, live = addresses[warps].reshape(-1, lanes), running[warps].reshape(-1, lanes)
                units = _swizzled(held, touch) // (BANKS // banks * BANK_BYTES)
                depths = np.take_along_axis(_depths(units, live, banks), units % banks, axis=1)
                elements = ((held[live] - place.offset) % place.stride // size)[:, None] + np.arange(
                    touch.bytes // size
                )
                np.maximum.at(ways[touch.buffer], elements % len(ways[touch.buffer]), depths[live][:, None])
    return ways


def _requests(visit: Visit, touch: Touch) -> tuple[NDArray[Any], NDArray[Any]]:
    """The addresses, before any swizzle, and the lanes that run. Each has a row for each warp that asks."""
    running = by_warp(visit.running)[0]
    warps = running.any(axis=1)
    return by_warp(visit.at(touch.address))[0][warps], running[warps] & (np.arange(WARP) < (touch.givers or WARP))


def _swizzled(addresses: NDArray[Any], touch: Touch) -> NDArray[Any]:
    return addresses ^ (addresses >> 3 & (swizzle - RUN_BYTES)) if (swizzle := touch.buffer.swizzle) else addresses


def width(touch: Touch) -> int:
    """The width of a request.

    ptxas knows how shared memory is aligned, and there merges a thread's neighbouring accesses.
    """
    return touch.run if touch.buffer.space == "shared" else touch.bytes


def lane_step(tree: CostTree, touch: Touch) -> int:
    """The bytes from the element of a block's first thread to that of its second."""
    first = dict.fromkeys(touch.address.symbols, 0)
    return abs(int(touch.address.evaluate(first | {tree.thread: 1}) - touch.address.evaluate(first)))


def _distinct(values: NDArray[Any], running: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each row sorted, and where in it a value of a running lane first stands."""
    values = np.sort(np.where(running, values, _ABSENT), axis=1)
    return values, np.diff(values, axis=1, prepend=_ABSENT) != 0


def _sectors(addresses: NDArray[Any], running: NDArray[Any], touch: Touch) -> tuple[int, int]:
    needed = _distinct(addresses, running)[1].sum(axis=1) * touch.bytes
    return _distinct(addresses // SECTOR_BYTES, running)[1].sum(), (-(-needed // SECTOR_BYTES)).sum()


def _wavefronts(addresses: NDArray[Any], running: NDArray[Any], touch: Touch) -> tuple[int, int]:
    wavefronts = fewest = 0
    for warps, lanes, banks in _passes(addresses, running, touch):
        units = addresses[warps].reshape(-1, lanes) // (BANKS // banks * BANK_BYTES)
        depths = _depths(units, running[warps].reshape(-1, lanes), banks).max(axis=1)
        wavefronts, fewest = wavefronts + int(depths.sum()), fewest + int(np.count_nonzero(depths))
    return wavefronts, fewest


def _passes(addresses: NDArray[Any], running: NDArray[Any], touch: Touch) -> Iterator[tuple[NDArray[Any], int, int]]:
    """Some of the warps, how many of their lanes are served together, and how many banks there are of their width.

    A bank serves one word at a time. Wide accesses go by halves or quarters of a warp, which cannot conflict. Two such
    parts of a load go together if all lanes share their address with the next lane, or the next but one. Those of
    `ldmatrix` never do.
    """
    words = max(width(touch) // BANK_BYTES, 1)
    paired = np.zeros(len(running), bool)
    if words > 1 and touch.action == "load" and not touch.givers:
        for partners in (np.arange(WARP) ^ 1, np.arange(WARP) ^ 2):
            paired |= (~running | ~running[:, partners] | (addresses == addresses[:, partners])).all(axis=1)
    for warps, lanes in ((~paired, WARP // words), (paired, 2 * WARP // words)):
        if warps.any():
            yield warps, lanes, BANKS // words


def _depths(units: NDArray[Any], running: NDArray[Any], banks: int) -> NDArray[Any]:
    """For each row of lanes, the different units that they want of each bank."""
    units, first = _distinct(units, running)
    places = np.arange(len(units))[:, None] * banks + units % banks
    return np.bincount(places[first], minlength=len(units) * banks).reshape(-1, banks)

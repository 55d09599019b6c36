"""Walks a cost tree with one block and one loop step of each class, and the threads as NumPy lanes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..ir.hardware import WARP
from ..ir.index import Index, Var, index
from .classes import Classes, Difference, classes_of
from .cost_tree import CostTree, CountedLoop, Fork, Part

_MOST_VISITS = 8192  # to parts and their accesses, in one loop; past this, its steps are sampled
_FEWEST_STEPS = 2
_MOST_LANES = 1 << 19
_MOST_LANE_VISITS = 1 << 26
_FEWEST_BLOCKS = 64

Lanes: TypeAlias = NDArray[Any]  # of the shape (blocks, threads), or broadcast to it
Differences: TypeAlias = Callable[[Part], Iterable[Difference]]


@dataclass(frozen=True)
class Visit:
    """The lanes that are `running` come to `part` as many `times`, with their counters at `values`."""

    part: Part
    running: Lanes
    times: int
    values: dict[Var, Any]

    def at(self, value: Index) -> Lanes:
        return np.broadcast_to(value.evaluate(self.values), self.running.shape)


class TreeWalk:
    """Visits a cost tree once for each class of loop steps.

    Loop steps are told apart by the tests in them, and by any `more` differences of a part.
    """

    def __init__(self, tree: CostTree, more: Differences = lambda part: (), room: int = _MOST_VISITS) -> None:
        self.tree, self._more = tree, more
        self._steps: dict[CountedLoop, Classes] = {}
        self.length = self._plan(tree.root, room)
        self.exact = all(classes.exact for classes in self._steps.values())

    def steps(self, loop: CountedLoop) -> list[int]:
        """The values of its counter that are visited."""
        return [int(value) for value in self._steps[loop].values]

    def classes(self, counter: Var, part: Part) -> Classes:
        parts = list(part.parts())
        return classes_of(counter, (d for part in parts for d in (*_differences(part), *self._more(part))))

    def _plan(self, part: Part, room: int) -> int:
        """Picks the steps of each loop, the inner ones first, and returns how many visits that makes."""
        visits = 1 + len(part.touches)
        for node in part.inner:
            if isinstance(node, Fork):
                visits += self._plan(node.then, room) + self._plan(node.otherwise, room) - 1
            else:
                each = self._plan(node.body, room)
                self._steps[node] = self.classes(node.counter, node.body).at_most(max(room // each, _FEWEST_STEPS))
                visits += len(self._steps[node]) * each
        return visits

    def visits(
        self, blocks: Sequence[Any], chose: Callable[[Fork, Lanes, Lanes], None] | None = None
    ) -> Iterator[Visit]:
        """The parts that some blocks reach.

        `blocks` holds the indices in x, y and z. `chose` sees the lanes that take each side of each choice.
        """
        tree = self.tree
        values = {var: np.reshape(at, (-1, 1)) for var, at in zip(tree.blocks, blocks)}
        values[tree.thread] = np.arange(tree.launch.threads)[None, :]

        def walk(part: Part, running: Lanes, times: int) -> Iterator[Visit]:
            yield Visit(part, running, times, values)
            for node in part.inner:
                if isinstance(node, CountedLoop):
                    for value, weight in zip(self._steps[node].values, self._steps[node].weights):
                        values[node.counter] = value
                        yield from walk(node.body, running, times * int(weight))
                    continue
                taking = reduce(np.logical_and, (gap.evaluate(values) <= 0 for gap in node.gaps), running)
                leaving = running & ~taking
                if chose:
                    chose(node, taking, leaving)
                for side, lanes in ((node.then, taking), (node.otherwise, leaving)):
                    if lanes.any():
                        yield from walk(side, lanes, times)

        return walk(tree.root, np.ones((np.size(blocks[0]), tree.launch.threads), bool), 1)


def _differences(part: Part) -> Iterator[Difference]:
    yield from (Difference(gap) for node in part.inner if isinstance(node, Fork) for gap in node.gaps)
    for bulk in part.bulks:
        for start, length, step, extent in zip(bulk.corner, bulk.box, bulk.steps, bulk.shape):
            position = start + index(Var("element", index(length))) * step
            yield from (Difference(-position), Difference(position - extent + 1))


def by_warp(lanes: Lanes) -> NDArray[Any]:
    """The threads' values, with the shape (blocks, warps, 32). A last warp is filled up with zeros."""
    if spare := -lanes.shape[1] % WARP:
        lanes = np.concatenate([lanes, np.zeros((len(lanes), spare), lanes.dtype)], axis=1)
    return lanes.reshape(len(lanes), -1, WARP)


class AccessCount:
    """The sums of a cost tree, for the whole grid and for its block that is furthest from any border."""

    def __init__(self, tree: CostTree) -> None:
        walk, threads = TreeWalk(tree), tree.launch.threads
        axes = [walk.classes(var, tree.root) for var in tree.blocks]
        room = min(max(_MOST_LANE_VISITS // (walk.length * threads), _FEWEST_BLOCKS), _MOST_LANES // threads)
        for n, d in enumerate(sorted(range(3), key=lambda d: len(axes[d]))):
            axes[d] = axes[d].at_most(max(int(room ** (1 / (3 - n))), 1))
            room //= len(axes[d])
        self.exact = walk.exact and all(axis.exact for axis in axes)
        blocks = [grid.ravel() for grid in np.meshgrid(*(axis.values for axis in axes))]
        self._weights = np.prod([grid.ravel() for grid in np.meshgrid(*(a.weights for a in axes))], 0, object)

        count, self._block_vars = len(blocks[0]), set(tree.blocks)
        self._costs: dict[Hashable, Any] = defaultdict(lambda: np.zeros(count, object))
        self._diverged = np.zeros((count, -(-threads // WARP)), bool)
        self._misses = np.zeros(count)
        steps, results = np.zeros((count, threads)), np.zeros((count, threads))
        runs: dict[Part, Any] = defaultdict(int)
        for visit in walk.visits(blocks, self._chose):
            if costs := visit.part.costs:
                runs[visit.part] += np.count_nonzero(visit.running, axis=1).astype(object) * visit.times
            for name, total in (("steps", steps), ("results", results)):
                if costs[name]:
                    total += visit.running * float(visit.times * costs[name])
            self._count_bulks(visit)
        for part, times in runs.items():
            for cost, amount in part.costs.items():
                self._costs[cost] += times * amount
        self._costs["idle threads"] = np.count_nonzero(results == 0, axis=1).astype(object)
        self._costs["divergent warps"] = self._diverged.sum(axis=1).astype(object)

        self.serial_steps = int(steps.max() or results.max())
        self._interior = min(range(count), key=lambda n: (self._misses[n], -self._weights[n]))
        self.interior = [int(at[self._interior]) for at in blocks]

    def total(self, cost: Hashable) -> int:
        return int((self._costs[cost] * self._weights).sum())

    def inside(self, cost: Hashable) -> int:
        return int(self._costs[cost][self._interior])

    def _chose(self, choice: Fork, taking: Lanes, leaving: Lanes) -> None:
        self._diverged |= by_warp(taking).any(axis=2) & by_warp(leaving).any(axis=2)
        # Lowering words each test so that it holds inside the array.
        if any(gap.symbols & self._block_vars for gap in choice.gaps):
            self._misses += np.count_nonzero(leaving, axis=1)

    def _count_bulks(self, visit: Visit) -> None:
        """Counts the bytes of bulk copies, which move only the elements that exist."""
        for bulk in visit.part.bulks:
            elements = visit.running.astype(np.int64)
            for start, length, step, extent in zip(map(visit.at, bulk.corner), bulk.box, bulk.steps, bulk.shape):
                first, end = (np.clip(-((start - edge) // step), 0, length) for edge in (0, extent))
                elements = elements * (end - first)
            self._costs["global", bulk.action] += (
                elements.sum(axis=1).astype(object) * visit.times * bulk.buffer.dtype.itemsize
            )
            self._misses += np.count_nonzero(visit.running & (elements < math.prod(bulk.box)), axis=1)

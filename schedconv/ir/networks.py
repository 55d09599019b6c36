"""Networks of minima and maxima that take one rank from each of some overlapping windows.

What all the windows share is sorted once. The outputs are then halved, each half merges in what its own windows
share, and so on down to single outputs. After each merge, the elements that can no longer be the rank are forgotten.
This is the hierarchical tiling of Sugy (2025), which builds on Adams's separable sorting networks (2021).
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

Run: TypeAlias = tuple[int, ...]  # values in rising order
Step: TypeAlias = tuple[str, int, int]


@dataclass(frozen=True)
class Network:
    """Values are numbered: first the `inputs`, then the result of each step."""

    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @functools.cached_property
    def most_live(self) -> int:
        """How many values it holds at once, if an input is loaded when it is first needed."""
        last = {value: n for n, (_, *pair) in enumerate(self.steps) for value in pair}
        last |= dict.fromkeys(self.outputs, len(self.steps))
        live, most = set[int](), 0
        for n, (_, *pair) in enumerate(self.steps):
            live |= {*pair, self.inputs + n}
            most = max(most, len(live))
            live -= {value for value in pair if last[value] == n}
        return most


@functools.lru_cache(64)
def rank_network(
    shape: tuple[int, ...],
    taps: tuple[int, ...],
    counts: tuple[int, ...],
    strides: tuple[int, ...],
    place: int,
    tops: bool,
) -> Network:
    """For a row-major array of `shape`, in which `counts` windows lie `strides` apart along each axis.

    `taps` are the addresses in the first window. The outputs are the element at `place` of each window, in row-major
    order, and then with `tops` the largest of each.
    """
    pitches = [math.prod(shape[d + 1 :]) * stride for d, stride in enumerate(strides)]
    points = list(itertools.product(*map(range, counts)))
    readers: dict[int, set[Run]] = defaultdict(set)
    for point, tap in itertools.product(points, taps):
        readers[tap + sum(at * pitch for at, pitch in zip(point, pitches))].add(point)
    classes: dict[frozenset[Run], list[int]] = defaultdict(list)
    for element in sorted(readers):
        classes[frozenset(readers[element])].append(element)
    builder, found = _Builder(math.prod(shape)), dict[Run, tuple[int, int]]()

    def shared(group: Sequence[Run], among: Sequence[frozenset[Run]]) -> list[frozenset[Run]]:
        return [each for each in among if each.issuperset(group)]

    def solve(group: Sequence[Run], left: Sequence[frozenset[Run]], run: Run, at: int, missing: int, top: Run) -> None:
        """The rank is at `at` among the `run` and the `missing` elements, which are of the classes `left`."""
        own = shared(group, left)
        more = builder.merge_all([builder.sort(tuple(classes[each])) for each in own])
        missing, top = missing - len(more), builder.merge(top, more[-1:])[-1:]
        run = builder.merge(run, more)[max(at - missing, 0) : at + 1]
        at, left = min(at, missing), [each for each in left if each not in own and not each.isdisjoint(group)]
        if len(group) == 1:
            found[group[0]] = run[0], top[0]
            return
        cuts = (_halves(group, d) for d in range(len(counts)) if group[0][d] != group[-1][d])
        for half in max(cuts, key=lambda cut: sum(len(classes[c]) for one in cut for c in shared(one, left))):
            solve(half, left, run, at, missing, top)

    solve(points, list(classes), (), place, len(taps), ())
    return builder.network([found[point][which] for which in range(1 + tops) for point in points])


def _halves(group: Sequence[Run], d: int) -> tuple[list[Run], list[Run]]:
    middle = (group[0][d] + group[-1][d]) // 2
    return [point for point in group if point[d] <= middle], [point for point in group if point[d] > middle]


class _Builder:
    """Makes each step once, however many merges ask for it."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._steps = inputs, dict[Step, int]()

    def sort(self, values: Run) -> Run:
        half = len(values) // 2
        return self.merge(self.sort(values[:half]), self.sort(values[half:])) if half else values

    def merge_all(self, runs: Sequence[Run]) -> Run:
        """The shortest first, which takes the fewest steps."""
        heapq.heapify(heap := [(len(run), run) for run in runs])
        while len(heap) > 1:
            run = self.merge(heapq.heappop(heap)[1], heapq.heappop(heap)[1])
            heapq.heappush(heap, (len(run), run))
        return heap[0][1] if heap else ()

    def merge(self, left: Run, right: Run) -> Run:
        """Batcher's odd-even merge."""
        if not (left and right):
            return left or right
        if len(left) == len(right) == 1:
            pair = sorted((*left, *right))
            steps = ((name, pair[0], pair[1]) for name in ("minimum", "maximum"))
            return tuple(self._steps.setdefault(step, self._inputs + len(self._steps)) for step in steps)
        (first, *even), odd = self.merge(left[::2], right[::2]), self.merge(left[1::2], right[1::2])
        pairs = (self.merge(odd[n : n + 1], tuple(even[n : n + 1])) for n in range(max(len(odd), len(even))))
        return first, *itertools.chain.from_iterable(pairs)

    def network(self, outputs: Sequence[int]) -> Network:
        """With only the steps that the outputs need."""
        needed = set(outputs)
        for (_, *pair), value in reversed(self._steps.items()):
            needed.update(pair if value in needed else ())
        numbers, steps = {n: n for n in range(self._inputs)}, list[Step]()
        for (name, left, right), value in self._steps.items():
            if value in needed:
                numbers[value] = self._inputs + len(steps)
                steps.append((name, numbers[left], numbers[right]))
        return Network(self._inputs, tuple(steps), tuple(numbers[value] for value in outputs))

"""Finds a group's tiling: from a usual one, by small changes, for as long as the cost model sees a gain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

from ....ir.hardware import WARP
from ..fitting import ceil_div
from .blocks import UNROLLED, Tiling
from .group import Group
from .sketch import Sketch, Sketcher

_MOST_THREADS = 512
_UNTOLD_ROWS, _UNTOLD_COLUMNS = 4, 512  # of a tile with no halo, along an axis that may turn out short
_LEAST_GAIN = 0.003


def first_tiling(group: Group, columns: int = 4) -> Tiling:
    """The search's start: some columns and a few rows for each thread, and every fused Func in shared memory."""
    root, part, threads, room = group.root, {}, {}, 128
    moving = [axis for axis in root.axes if axis not in group.whole]
    for n, axis in enumerate(reversed(moving)):
        wanted = columns if n == 0 else 4 if n == 1 and axis in group.haloed else 1
        part[axis] = min(group.part_options[axis], key=lambda count: abs(count - wanted))
        rest = [other for other in moving[: len(moving) - n - 1] if other in group.haloed or group.goal.knows(other)]
        most = room if not rest else 64 // columns if n == 0 else 4 if rest[-1] in group.haloed else room
        threads[axis] = min(most, room, ceil_div(group.goal.length(axis), part[axis]))
        threads[axis] = group.goal.length(axis) if axis is group.phase_axis else threads[axis]
        room = max(room // threads[axis], 1)
    parts = tuple(part.get(axis, group.goal.length(axis)) for axis in root.axes)
    near = frozenset(each.func for each in group.fused if group.can_inline(each))
    return Tiling(
        parts, tuple(threads.get(axis, 1) for axis in root.axes), near, group.reused, bulk=group.goal.arch.has_bulk_copy
    )


def best_sketch(sketcher: Sketcher, group: Group, starts: Sequence[Tiling], rounds: int) -> Sketch | None:
    """The quickest sketch found, if any can run. Each round takes the best change of each kind that gains."""
    tried: set[Tiling] = set()

    def sketch(tiling: Tiling) -> Sketch | None:
        if tiling in tried:
            return None
        tried.add(tiling)
        return sketcher.sketch(group, tiling)

    found = [each for start in starts if (each := next(filter(None, map(sketch, _smaller(start))), None))]
    if not (best := min(found, key=lambda each: each.microseconds, default=None)):
        return None
    for _ in range(rounds):
        before = best
        for changes in CHANGES:
            options = (sketch(tiling) for tiling in changes(group, best.tiling) if is_usual(group, tiling))
            other = min(filter(None, options), key=lambda each: each.microseconds, default=best)
            best = other if other.microseconds < (1 - _LEAST_GAIN) * best.microseconds else best
        if best is before:
            break
    return best


def _smaller(tiling: Tiling) -> Iterator[Tiling]:
    """The tiling, and ever more modest ones."""
    yield tiling
    rows = (n if n % 2 else n // 2 for n in tiling.part[:-1])
    yield (tiling := replace(tiling, part=(*rows, tiling.part[-1]), unrolled=UNROLLED[0]))
    while math.prod(tiling.threads) > WARP:
        d = tiling.threads.index(max(tiling.threads))
        yield (tiling := replace(tiling, threads=_with(tiling.threads, d, ceil_div(tiling.threads[d], 2))))
    yield replace(tiling, staged=frozenset())


def _with(counts: tuple[int, ...], d: int, count: int) -> tuple[int, ...]:
    return (*counts[:d], count, *counts[d + 1 :])


def is_usual(group: Group, tiling: Tiling) -> bool:
    goal, moving = group.goal, [axis for axis in group.root.axes if axis not in group.whole]
    for axis, part, threads in zip(group.root.axes, tiling.part, tiling.threads):
        if threads < 1 or part not in group.part_options[axis] or threads > 2 * ceil_div(goal.length(axis), part):
            return False
        if axis is group.phase_axis and threads != goal.length(axis):
            return False
        if not goal.knows(axis) and len(moving) > 1 and axis is not group.period_axis:
            rows = axis is not group.root.along and axis not in group.haloed
            most = _UNTOLD_COLUMNS if not rows else 1 if group.period_axis else _UNTOLD_ROWS
            if part * threads > most or (rows and most % (part * threads)):
                return False
    return math.prod(tiling.threads) <= _MOST_THREADS


def _placements(group: Group, tiling: Tiling) -> Iterator[Tiling]:
    yield from (replace(tiling, near=tiling.near ^ {func}) for func in group.funcs)
    # Funcs with the same readers are best alike, and either alone may gain nothing.
    for readers in dict.fromkeys(tuple(group.readers[func]) for func in group.funcs):
        alike = {
            each.func for reader in readers for source in reader.sources if (each := group.funcs.get(source.tensor))
        }
        yield from (replace(tiling, near=near) for near in (tiling.near | alike, tiling.near - alike))


def _parts(group: Group, tiling: Tiling) -> Iterator[Tiling]:
    for d, axis in enumerate(group.root.axes):
        options, old = group.part_options[axis], tiling.part[d]
        at = options.index(old) if old in options else 0
        for count in (*options[max(at - 1, 0) : at + 2], old * 2, old * 3, old // 2, old // 4):
            if count in options and count != old:
                yield (changed := replace(tiling, part=_with(tiling.part, d, count)))
                yield replace(changed, threads=_with(tiling.threads, d, tiling.threads[d] * old // count))


def _shapes(group: Group, tiling: Tiling) -> Iterator[Tiling]:
    threads, moving = tiling.threads, [d for d, axis in enumerate(group.root.axes) if axis not in group.whole]
    for d in moving:
        # A tile a little short leaves room for a fused Func's halo among as many threads.
        counts = (
            threads[d] * 2,
            threads[d] // 2,
            *(threads[d] - 1, threads[d] + 1) * (len(tiling.near) < len(group.fused)),
        )
        yield from (replace(tiling, threads=_with(threads, d, count)) for count in counts)
    for more, fewer in permutations(moving, 2):
        yield replace(tiling, threads=_with(_with(threads, more, threads[more] * 2), fewer, threads[fewer] // 2))


def _others(group: Group, tiling: Tiling) -> Iterator[Tiling]:
    if len(tiling.near) < len(group.fused):
        yield from (replace(tiling, quarters=quarters) for quarters in (4, 5, 6, 8))
    if group.outer:
        yield replace(tiling, batch=int(not tiling.batch), near=tiling.near | group.stepwise)
        yield from (replace(tiling, batch=batch) for batch in group.batches)
    if group.streamed:
        yield replace(tiling, staged=tiling.staged ^ group.streamed)
    if tiling.staged and group.goal.arch.has_bulk_copy:
        yield replace(tiling, bulk=not tiling.bulk)
    if any(math.prod(each.taps.values()) > 16 for each in group.stencils):
        yield from (replace(tiling, unrolled=terms) for terms in UNROLLED)


CHANGES = _placements, _parts, _shapes, _others

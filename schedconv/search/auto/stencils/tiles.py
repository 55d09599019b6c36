"""The outputs of a stencil's block: as many as leave room for other blocks, in the shape that wastes the least."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ....ir.expr import Buffer
from ....ir.hardware import KB, WARP
from ....ir.index import Var
from ..choices import Choices
from ..fitting import ceil_div, even_part, fitted
from ..groups import boxes_of
from .form import StencilForm, choose_part

_MANY_WEIGHTS = 25
_SHARED_BYTES = 72 * KB  # so that three blocks fit


@dataclass(frozen=True)
class Tiling:
    part: dict[Var, int]
    tile: dict[Var, int]
    sliced: dict[Var, int]
    lasting: bool  # whether blocks persist, so that a thread loads its own weights only once

    @property
    def threads(self) -> int:
        return math.prod(self.tile[axis] // self.part[axis] for axis in self.tile)


def choose_tiling(form: StencilForm, choices: Choices) -> Tiling:
    goal, x, part = form.goal, form.along, choose_part(form, choices)
    lasting = form.own_weights and form.taps >= _MANY_WEIGHTS and x.extent.range[1] <= 2 * WARP * part[x]
    lasting = len(form.group) == 1 and any(form.halos.values()) and choices.pick("persist", lasting, (False, True))
    threads = 256 if (form.light or len(form.tall) > 1) and not lasting else 128
    threads = width = choices.pick("threads", threads, (64, 128, 192, 256, 384, 512))
    if len(form.axes) > 1:
        width = choices.pick("width", 2 * WARP if lasting else _width(form, part[x]), (4, 8, 16, 32, 64, 128, 256))
    room = min(_SHARED_BYTES, goal.arch.shared_bytes * 3 // (7 if lasting else 4))
    while True:
        tile = _spread(form, form.axes, part, width, threads)
        blocks = math.prod(ceil_div(goal.length(axis), tile[axis]) for axis in form.axes)
        few = blocks < goal.multiprocessors and all(map(goal.knows, form.axes))
        sliced = _slices(form, tile, room)
        crowded = _shared_bytes(form, tile, sliced) > room
        if threads <= (WARP if crowded else 2 * WARP) or not (crowded or few):
            return Tiling(part, tile, sliced, lasting and not sliced)
        threads //= 2
        if form.tall and not form.deep:
            width = max(min(width, threads // 8), 1)


def _width(form: StencilForm, columns: int) -> int:
    """Threads along the rows. Memory likes those long. Arithmetic likes a small halo, and so a nearly square tile."""
    halo = form.halos[form.along]
    if form.deep:
        return WARP
    if not form.tall:
        return 2 * WARP if form.light or halo > 16 * columns else WARP if halo > 4 * columns else 16
    if not form.light:
        return 8
    if len(form.tall) > 1 or form.halos[form.tall[0]] > 12:
        return 16
    return 4 * WARP if form.stride > 1 else WARP


def _spread(
    form: StencilForm, axes: Sequence[Var], part: Mapping[Var, int], width: int, threads: int
) -> dict[Var, int]:
    """Shares out the threads from the last axis back. Two axes with a halo share them so as to waste the least."""
    if not axes:
        return {}
    (*others, axis), goal = axes, form.goal
    limits = [min(width, threads) if axis is form.along else threads]
    if axis in form.tall and any(form.halos[other] for other in others):
        limits = [n for n in range(threads, 0, -1) if goal.knows(axis) or threads % n == 0]
    counts = dict.fromkeys(fitted(axis, limit, goal, part[axis]) for limit in limits)
    tiles = (_spread(form, others, part, width, threads // n) | {axis: n * part[axis]} for n in counts)

    def elements(tile: Mapping[Var, int]) -> float:
        """The elements that a tiling moves. Those of the halo come mostly from the caches, and so count half."""
        return math.prod(ceil_div(goal.length(a), n) * (n + form.halos[a] / 2) for a, n in tile.items())

    return min(tiles, key=elements)


def _slices(form: StencilForm, tile: Mapping[Var, int], room: int) -> dict[Var, int]:
    """Taps are taken a slice at a time where they have no fixed number, or shared memory cannot hold their elements."""
    counts = form.group[0].all_taps(form.goal)
    sliced = {tap: even_part(counts[tap], 32 if len(counts) > 1 else 64, 8) for tap in counts if not tap.extent.fixed}
    while len(form.group) == 1 and counts and (size := _shared_bytes(form, tile, sliced)) > room:
        halved = [
            sliced | {tap: ceil_div(n, 16) * 8 if n > 8 else ceil_div(n, 2)} for tap, n in (counts | sliced).items()
        ]
        smallest = min(halved, key=lambda option: _shared_bytes(form, tile, option))
        if _shared_bytes(form, tile, smallest) > 0.8 * size:  # the tile is too large, and not its halo
            break
        sliced = smallest
    return {tap: sliced[tap] for tap in counts if tap in sliced}


def _shared_bytes(form: StencilForm, tile: Mapping[Var, int], sliced: Mapping[Var, int]) -> int:
    """The shared memory of a tile, at most: a fused Func may be in registers."""
    largest: dict[Buffer, int] = {}
    for member, box in boxes_of(form.group, tile, form.goal).items():
        counts = box | member.all_taps(form.goal) | dict(sliced)
        for pattern in (pattern for pattern in member.patterns if pattern.is_reused(counts)):
            size = pattern.elements(counts) * pattern.size * pattern.views
            largest[pattern.tensor] = max(largest.get(pattern.tensor, 0), size)
    return sum(largest.values())

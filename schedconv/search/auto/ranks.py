"""Ranks: each thread takes the block of outputs for which a network has the fewest steps, within its registers."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...ir.hardware import KB, WARP
from ...ir.index import Var
from ...ir.networks import Network
from ...lang.schedule.schedule import Schedule
from ...lower.nests.ranks import MOST_ELEMENTS, window_of
from .choices import Choices, Goal
from .fitting import by_name, can_vectorize, fitted, per_thread, tiled
from .members import Member
from .patterns import Pattern, live

_PARTS, _RUNS = (1, 2, 4), (1, 4, 12, 20)  # along each of two axes, and along one
_MOST_STEPS = 8000  # of one network, for the compiler's sake
_SPARE_REGISTERS = 24  # beside the network's
_FULL_REGISTERS = 64  # with which a multiprocessor is well filled
_LOAD_STEPS = 1.5
_STAGED_BYTES = 64 * KB


def windows_of(member: Member) -> list[Pattern]:
    return [pattern for pattern in member.patterns if pattern.in_terms and pattern.windows]


def windowed_axes(member: Member) -> list[Var]:
    moving = {dim.axis for pattern in windows_of(member) for dim in pattern.windows}
    return [axis for axis in live(member.definition.axes) if axis in moving]


class Part(NamedTuple):
    """So many outputs along each axis, and the network that they share."""

    counts: dict[Var, int]
    network: Network

    @property
    def outputs(self) -> int:
        return math.prod(self.counts.values())


def parts_of(member: Member, options: Mapping[Var, Sequence[int]], goal: Goal) -> Iterator[Part]:
    """The parts that a network serves, for these numbers of outputs along the axes where windows overlap."""
    if not (window := window_of(member.definition.reductions[0], bool(goal.arch.simd_bytes))):
        return
    moves = {found[0]: (axis, found[1]) for axis in options if (found := window.shared_by(axis))}
    strides = [moves[d][1] if d in moves else 1 for d in range(len(window.axes))]
    for part in itertools.product(
        *({min(n, goal.length(axis)): 0 for n in options[axis]} for axis, _ in moves.values())
    ):
        counts = [dict(zip(moves, part)).get(d, 1) for d in range(len(window.axes))]
        if math.prod(window.shape(counts, strides)) <= MOST_ELEMENTS:
            yield Part({moves[d][0]: counts[d] for d in moves}, window.network(counts, strides, False))


def _cost(part: Part, words: int) -> tuple[bool, float]:
    """The key that sorts parts: steps an output, and a little for each value past a full multiprocessor's registers."""
    steps, over = len(part.network.steps), max(part.network.most_live * words / _FULL_REGISTERS - 1, 0)
    return steps > _MOST_STEPS, (steps + _LOAD_STEPS * part.network.inputs) / part.outputs * (1 + over / 4)


def rank_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    definition, goal = member.definition, goal.for_arrays([member.func])
    axes, words = live(definition.axes) or definition.axes, max(definition.reductions[0].dtype.itemsize // 4, 1)
    windowed = windowed_axes(member)
    options = dict.fromkeys(windowed[-2:], _PARTS if windowed[1:] else _RUNS)
    best = min(parts_of(member, options, goal), key=lambda each: _cost(each, words), default=None)
    part, held = (best.counts, best.network.most_live) if best else ({}, 0)
    if not held and windowed:  # which counts, and reads each element once for several outputs
        part = {windowed[-1]: min(4, goal.length(windowed[-1]))}
    part = {axis: choices.pick(f"{axis.name} a thread", count, (*_PARTS, 8)) for axis, count in part.items()}
    room = choices.pick("threads", 256 if held * words + _SPARE_REGISTERS <= _FULL_REGISTERS else 128, (64, 128, 256))
    threads: dict[Var, int] = {}
    for axis in reversed(axes):
        left = room // math.prod(threads.values())
        most = left if axis is axes[0] or not windowed else max(min(left, WARP // 2), 1) if threads else WARP // 2
        threads[axis] = fitted(axis, most, goal, part.get(axis, 1))
    tile = {axis: count * part.get(axis, 1) for axis, count in threads.items()}
    schedule = tiled(Schedule(), definition.axes, tile)
    schedule = per_thread(schedule, by_name(part, axes))
    last, taps = definition.axes[-1], member.all_taps(goal)
    in_vectors = part.get(last, 1) % 2 == 0 and can_vectorize(last)
    schedule = schedule.vectorize(last.name) if in_vectors else schedule
    for pattern in windows_of(member):
        if all(tap.extent.fixed for tap in taps) and pattern.elements(tile | taps) * pattern.size <= _STAGED_BYTES:
            schedule = schedule.stage(pattern.tensor.name, "shared", copy="async")
            if in_vectors and held > 0 and pattern.elements(part | taps) * words <= _FULL_REGISTERS:
                schedule = schedule.stage(pattern.tensor.name, "registers")
    return schedule

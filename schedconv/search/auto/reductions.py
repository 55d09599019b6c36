"""Long reductions with no window, such as a row's sum or a matrix times a vector: threads share each one."""

import math

from ...ir.hardware import VECTOR_BYTES, WARP
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import fresh
from .members import Member
from .patterns import Pattern, live

_BUSY_THREADS = 1024  # of a multiprocessor
_SHORTEST = 32


def is_long_reduction(member: Member, goal: Goal) -> bool:
    steps = math.prod(member.all_taps(goal).values())
    windows = any(dim.taps for pattern in member.patterns for dim in pattern.windows)
    return steps >= _SHORTEST and not windows and any(pattern.in_terms for pattern in member.patterns)


def reduction_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    definition, schedule = member.definition, Schedule()
    lengths = {loop: goal.length(loop) for loop in definition.axes + definition.reduced}
    summed = [pattern for pattern in member.patterns if pattern.in_terms]
    largest = max(summed, key=lambda pattern: math.prod(lengths.get(loop, 1) for loop in pattern.loops))
    loops, outputs = live(definition.reduced), math.prod(lengths[axis] for axis in definition.axes)
    steps, name = math.prod(lengths[loop] for loop in loops), loops[-1].name
    if len(loops) > 1:
        name = fresh("term", definition)
        schedule = schedule.fuse(*(loop.name for loop in loops), into=name)
    step, lane = fresh(f"{name}_step", definition), fresh(f"{name}_lane", definition)
    wanted = goal.multiprocessors * _BUSY_THREADS // outputs

    if not _along_rows(largest, member):  # neighbouring outputs read neighbours, so they stay side by side
        sharers = choices.pick("sharers", _power_of_two(min(wanted, steps // 4, WARP)), (1, 2, 4, 8, 16, 32))
        schedule = schedule.split(name, sharers, outer=step).threads(name).unroll(step, by=4)
        last = definition.axes[-1]
        return schedule.tile(**{last.name: min(lengths[last], max(WARP, 256 // sharers))})

    vector = min(VECTOR_BYTES // largest.size, _power_of_two(steps // WARP)) if len(loops) == 1 else 1
    lanes = min(_power_of_two(steps // vector // 2), max(_power_of_two(wanted), WARP if steps < 4096 else 128), 1024)
    lanes = choices.pick("lanes", lanes, (8, 16, 32, 64, 128, 256, 512, 1024))
    schedule = schedule.split(name, vector, outer=lane).split(lane, lanes, outer=step).threads(lane)
    schedule = schedule.unroll(step, by=choices.pick("unroll", 4, (1, 2, 8)))
    for pattern in summed if vector > 1 else ():
        if pattern.dims and pattern.dims[-1].taps == {loops[0]: 1} and len(pattern.reads) == 1:
            schedule = schedule.stage(pattern.tensor.name, "registers", at=step)
    return schedule


def _along_rows(pattern: Pattern, member: Member) -> bool:
    moving = [position for position in pattern.reads[0].indices if not position.fixed]
    return not (moving and member.definition.axes) or not moving[-1].symbols.isdisjoint(member.definition.reduced)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1

"""Long reductions with no window, such as a row's sum or a matrix times a vector: threads and blocks share each."""

import math

from ...ir.hardware import VECTOR_BYTES, WARP
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import ceil_div, fresh
from .members import Member
from .patterns import Pattern, live

_BUSY_THREADS = 1024  # of a multiprocessor
_SHORTEST = 32
_LANES = 8, 16, 32, 64, 128, 256, 512, 1024
_FEWEST_PARTS = 4
_PART_STEPS, _OPEN_STEPS, _STEPS_WORTH_A_LAUNCH = 8, 32, 64  # of one thread


def is_long_reduction(member: Member, goal: Goal) -> bool:
    steps = math.prod(member.all_taps(goal).values())
    windows = any(dim.taps for pattern in member.patterns for dim in pattern.windows)
    return steps >= _SHORTEST and not windows and any(pattern.in_terms for pattern in member.patterns)


def reduction_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    """The terms go to the lanes in turn, a vector at a time where they lie side by side."""
    definition, schedule = member.definition, Schedule()
    lengths = {loop: goal.length(loop) for loop in definition.axes + definition.reduced}
    summed = [pattern for pattern in member.patterns if pattern.in_terms]
    largest = max(summed, key=lambda pattern: math.prod(lengths.get(loop, 1) for loop in pattern.loops))
    (*outer, last), outputs = live(definition.reduced), math.prod(lengths[axis] for axis in definition.axes)
    terms, along = math.prod(lengths[loop] for loop in (*outer, last)), _along_rows(largest, member)
    wanted = goal.multiprocessors * _BUSY_THREADS // outputs

    vector = min(VECTOR_BYTES // largest.size, _power_of_two(terms // WARP)) if along else 1
    vector = math.gcd(vector, lengths[last] if goal.knows(last) else 1) if outer else vector
    lane, step = fresh(f"{last.name}_lane", definition), fresh(f"{last.name}_step", definition)
    if vector > 1:
        schedule = schedule.split(last.name, vector, outer=lane)
    elif not outer:
        lane = last.name
    if outer:
        schedule = schedule.fuse(*(loop.name for loop in outer), lane if vector > 1 else last.name, into=lane)

    if along:
        most = max(_power_of_two(wanted), WARP if terms < 4096 else 128)
        lanes = choices.pick("lanes", min(_power_of_two(terms // vector // 2), most, 1024), _LANES)
    else:  # neighbouring outputs read neighbours, so they stay side by side
        lanes = choices.pick("sharers", _power_of_two(min(wanted, terms // 4, WARP)), (1, 2, 4, 8, 16, 32))
    if steps := _steps_of_a_block(member, lanes, vector, goal.for_arrays([largest.tensor]), choices):
        block = fresh(f"{last.name}_block", definition)
        schedule = schedule.split(lane, steps * lanes, outer=block).blocks(block)
    schedule = schedule.split(lane, lanes, outer=step).threads(lane)
    schedule = schedule.unroll(step, by=choices.pick("unroll", 4, (1, 2, 8)))
    if not along:
        row = definition.axes[-1]
        return schedule.tile(**{row.name: min(lengths[row], max(WARP, 256 // lanes))})
    for pattern in summed if vector > 1 else ():
        if pattern.dims and pattern.dims[-1].taps == {last: 1} and len(pattern.reads) == 1:
            schedule = schedule.stage(pattern.tensor.name, "registers", at=step)
    return schedule


def _steps_of_a_block(member: Member, lanes: int, vector: int, goal: Goal, choices: Choices) -> int | None:
    """None if one block takes them all. Blocks share them where `lanes` threads an output leave the chip idle."""
    threads = lanes * math.prod(map(goal.length, member.definition.axes))
    steps = ceil_div(math.prod(member.all_taps(goal).values()), lanes * vector)
    parts = min(goal.multiprocessors * 2 * _BUSY_THREADS // threads, steps // _PART_STEPS)
    usual = parts if parts >= _FEWEST_PARTS and steps >= _STEPS_WORTH_A_LAUNCH else 1
    parts = choices.pick("parts", usual, (1, *(max(parts * n // 2, 1) for n in (1, 2, 4, 8))))
    # A block runs through all of its steps, however few terms a call has.
    most = steps if all(loop.extent.fixed for loop in member.definition.reduced) else _OPEN_STEPS
    return min(ceil_div(steps, parts), most) if parts > 1 else None


def _along_rows(pattern: Pattern, member: Member) -> bool:
    moving = [position for position in pattern.reads[0].indices if not position.fixed]
    return not (moving and member.definition.axes) or not moving[-1].symbols.isdisjoint(member.definition.reduced)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1

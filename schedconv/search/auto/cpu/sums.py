"""Reductions along the rows of an array: each lane takes every so many terms, and the lanes are then combined."""

import math

from ....ir.index import Var
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Goal
from ..fitting import by_name, even_part, fresh
from ..members import Member
from ..patterns import live
from . import pace

_SHORTEST = 4  # vectors of a row
_TERMS_OF_A_TASK = 1 << 15
_FEW_TASKS = 32


def along_rows(member: Member, goal: Goal) -> Var | None:
    """The reduction loop that runs along the rows of the largest array, if the outputs do not and it is long."""
    axes, counts = live(member.definition.axes), member.all_taps(goal)
    read = [p for p in member.patterns if p.in_terms and not p.loops.isdisjoint(counts)]
    if not read:
        return None
    largest = max(read, key=lambda pattern: math.prod(map(goal.length, pattern.loops)))
    moving = [at for at, n in zip(largest.reads[0].indices, largest.tensor.shape) if n != 1]
    row = moving[-1].terms if moving else {}
    step = next((tap for tap in counts if row.get(tap) == 1), None)
    if step is None or (axes and row.get(axes[-1]) == 1 and goal.length(axes[-1]) >= _SHORTEST):
        return None
    windowed = any(dim.taps.get(step) for dim in largest.windows)  # whose lanes can take outputs, at some cost
    return (
        step
        if counts[step] >= _SHORTEST * (4 if windowed else 1) * pace.lanes_for(member.definition, goal.arch)
        else None
    )


def sum_schedule(member: Member, along: Var, goal: Goal, choices: Choices) -> Schedule:
    definition, counts = member.definition, member.all_taps(goal)
    lanes, terms, axes = pace.lanes_for(definition, goal.arch), math.prod(counts.values()), live(definition.axes)
    # Several outputs at once share what they read alike, and keep more loads in flight.
    part, room = (
        dict[Var, int](),
        choices.pick("rows", pace.accumulators(definition, goal.arch) * 2 // 3, (1, 2, 4, 6, 8)),
    )
    for axis in sorted(reversed(axes), key=lambda axis: goal.length(axis) > 4)[:2]:
        part[axis] = even_part(goal.length(axis), room)
        room //= part[axis]
    tile, work = dict(part), math.prod(part.values()) * terms
    for axis in axes[-1:]:
        each = part.get(axis, 1)
        tile[axis] = even_part(goal.length(axis), each * max(_TERMS_OF_A_TASK // work, 1), each)
    schedule = Schedule().tile(**by_name(tile, axes) or {axes[-1].name: 1}) if axes else Schedule()
    schedule = schedule.per_thread(**by_name(part, axes)) if by_name(part, axes) else schedule
    step, others = fresh(f"{along.name}_step", definition), [tap for tap in live(counts) if tap is not along]
    if others and list(counts)[-1] is not along:
        schedule = schedule.reorder(*(tap.name for tap in others), along.name)
    schedule = schedule.split(along.name, lanes, outer=step).threads(along.name)
    tasks = math.prod(-(-goal.length(axis) // tile.get(axis, 1)) for axis in axes)
    if tasks < _FEW_TASKS and work > 4 * _TERMS_OF_A_TASK:
        outer, steps = (others[0].name, counts[others[0]]) if others else (step, counts[along] // lanes)
        block = fresh(f"{outer}_block", definition)
        schedule = schedule.split(outer, max(steps * _TERMS_OF_A_TASK // work, 1), outer=block).blocks(block)
    return schedule

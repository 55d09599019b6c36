"""Long reductions. Along an array's rows, each lane takes every so many terms; down its columns, each takes one."""

import math
from collections.abc import Mapping, Sequence

from ....ir.borders import crosses_border
from ....ir.index import Atom, Var
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Goal
from ..fitting import by_name, ceil_div, even_part, fresh, per_thread, tiled
from ..members import Member
from ..patterns import Dim, live
from . import pace

_SHORTEST = 4  # vectors of a row
_TERMS_OF_A_TASK = 1 << 15
_FEW_TASKS = 32
_LONG, _BOX_ELEMENTS, _LONGEST_ROW = 1024, 1 << 14, 1024


def along_rows(member: Member, goal: Goal) -> Var | None:
    """The reduction loop that runs along the rows of the largest array, if the outputs do not and it is long."""
    axes, counts, (row, windows) = live(member.definition.axes), member.all_taps(goal), _row_of(member, goal)
    step, lanes = next((tap for tap in counts if row.get(tap) == 1), None), pace.lanes_for(member.definition, goal.arch)
    if step and _has_few_outputs(member, goal) and any(dim.taps.get(step) for dim in windows):
        # As in a filter's gradient, whose outputs fill no vector. The end of each row goes lane by lane.
        return step if counts[step] % lanes * lanes <= counts[step] else None
    if step is None or (axes and row.get(axes[-1]) == 1 and goal.length(axes[-1]) >= _SHORTEST):
        return None
    windowed = any(dim.taps.get(step) for dim in windows)  # whose lanes can take outputs, at some cost
    return step if counts[step] >= _SHORTEST * (4 if windowed else 1) * lanes else None


def down_columns(member: Member, goal: Goal) -> Var | None:
    """The output axis that runs along the rows of the largest array, if the sum is longer than the outputs are many."""
    row, axes = _row_of(member, goal)[0], live(member.definition.axes)
    found = (axis for axis in axes if row.get(axis) == 1 and goal.length(axis) >= _SHORTEST)
    return (
        next(found, None)
        if _has_few_outputs(member, goal) and row.keys().isdisjoint(member.definition.reduced)
        else None
    )


def _has_few_outputs(member: Member, goal: Goal) -> bool:
    outputs = goal.points(member.definition.axes)
    return goal.points(member.definition.reduced) >= max(outputs, _LONG) and goal.knows(*member.definition.axes)


def _row_of(member: Member, goal: Goal) -> tuple[Mapping[Atom, int], Sequence[Dim]]:
    """What moves the largest array's reads along its rows, and its windows."""
    read = [p for p in member.patterns if p.in_terms and not p.loops.isdisjoint(member.definition.reduced)]
    if not read:
        return {}, ()
    largest = max(read, key=lambda pattern: goal.points(pattern.loops))
    moving = [at for at, n in zip(largest.reads[0].indices, largest.tensor.shape) if n != 1]
    return moving[-1].terms if moving else {}, largest.windows


def sum_schedule(member: Member, along: Var, goal: Goal, choices: Choices) -> Schedule:
    """The lanes lie `along` a loop of the sum, or an axis."""
    definition, counts = member.definition, member.all_taps(goal)
    lanes, terms, axes = pace.lanes_for(definition, goal.arch), math.prod(counts.values()), live(definition.axes)
    # Several outputs at once share what they read alike, and keep more loads in flight.
    part = dict[Var, int]()
    room = choices.pick("rows", pace.accumulators(definition, goal.arch) * 2 // 3, (1, 2, 4, 6, 8))
    others = [axis for axis in reversed(axes) if axis is not along]
    for axis in sorted(others, key=lambda axis: goal.length(axis) > 4)[:2]:
        part[axis] = even_part(goal.length(axis), room)
        room //= part[axis]
    if along in axes:
        part[along] = even_part(max(goal.length(along) // lanes, 1), min(room, _SHORTEST)) * lanes
    tile, work = dict(part), math.prod(part.values()) * terms
    for axis in axes[-1:]:
        each = part.get(axis, 1)
        tile[axis] = even_part(goal.length(axis), each * max(_TERMS_OF_A_TASK // work, 1), each)
    schedule = tiled(Schedule(), axes, tile) if axes else Schedule()
    held = by_name(part, axes)
    schedule = per_thread(schedule, held)
    loops = sorted(live(counts), key=lambda loop: loop is along)
    if loops != live(counts):
        schedule = schedule.reorder(*(loop.name for loop in loops))
    outer, steps = loops[0].name, counts[loops[0]]

    # Through a stage, a border stays out of the hot loop.
    edged = [p.tensor.name for p in member.patterns if p.in_terms and p.windows and any(map(crosses_border, p.reads))]
    if edged and _has_few_outputs(member, goal):
        box, room = dict[str, int](), _BOX_ELEMENTS // part.get(along, 1)
        for loop in reversed(loops):
            box[loop.name] = even_part(counts[loop], min(room, _LONGEST_ROW), lanes if loop is along else 1)
            room //= box[loop.name]
        schedule = schedule.slice(**dict(reversed(box.items())))
        outer, steps = f"{outer}_slice", ceil_div(steps, box[outer])
        for name in edged:
            schedule = schedule.stage(name, "shared")
    if along in axes:
        schedule = schedule.reorder(*sorted(held, key=lambda name: name == along.name)) if len(held) > 1 else schedule
        schedule = schedule.vectorize(along.name)
    else:
        schedule = schedule.split(along.name, lanes, outer=(step := fresh(f"{along.name}_step", definition)))
        schedule = schedule.threads(along.name)
        outer, steps = (step, steps // lanes) if outer == along.name else (outer, steps)
    tasks = math.prod(ceil_div(goal.length(axis), tile.get(axis, 1)) for axis in axes)
    if tasks < _FEW_TASKS and work > 4 * _TERMS_OF_A_TASK:
        block = fresh(f"{outer}_block", definition)
        schedule = schedule.split(outer, max(steps * _TERMS_OF_A_TASK // work, 1), outer=block).blocks(block)
    return schedule

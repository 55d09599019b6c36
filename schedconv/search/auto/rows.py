"""A Func that reads totals of its own rows, as softmax does. A block takes each row, if they are few or long."""

import math
from collections.abc import Sequence

from ...ir.expr import Access
from ...ir.hardware import WARP, round_up
from ...ir.index import Var, index
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import fresh
from .members import Member
from .patterns import live

_MOST_ROWS = 8  # for a multiprocessor
_LONG_ROW, _LONGEST_ROW = 1024, 16384


def totals_of(root: Member, members: Sequence[Member], pipeline: Pipeline, goal: Goal) -> list[Member]:
    """The Funcs with one value for each row that only `root` needs, consumers first."""
    axes = live(root.definition.axes)
    if root.definition.reductions or root.definition.siblings or not axes:
        return []
    length, group = goal.length(axes[-1]), [root]
    long = length >= _LONG_ROW and goal.knows(axes[-1])
    if length > _LONGEST_ROW or not (long or _few(axes[:-1], goal)):
        return []
    for member in reversed(members[: members.index(root)]):
        readers = [(reader, pattern) for reader in members if (pattern := reader.pattern_of(member.func))]
        terms = live(member.definition.reduced)
        if not readers or member.func in pipeline.outputs or [term.extent for term in terms] != [axes[-1].extent]:
            continue
        if all(reader in group and _by_row(reader, p.reads, reader is root) for reader, p in readers):
            group.append(member)
    return group[1:]


def _few(axes: Sequence[Var], goal: Goal) -> bool:
    return math.prod(map(goal.length, axes)) <= _MOST_ROWS * goal.multiprocessors


def _by_row(reader: Member, reads: Sequence[Access], is_root: bool) -> bool:
    own = [index(axis) for axis in live(reader.definition.axes)]
    row = own[:-1] if is_root else own
    return all(not read.border and [at for at in read.indices if at != 0] == row for read in reads)


def rows_schedule(group: Sequence[Member], goal: Goal, choices: Choices) -> Schedule:
    root, *totals = group
    *others, last = live(root.definition.axes)
    elements = 1 if _few(others, goal) else 16  # of a thread
    threads = min(round_up(goal.length(last) // elements, WARP), 256)
    threads = choices.pick("threads", threads, (32, 64, 128, 256, 512, 1024))
    schedule = (
        Schedule().split(last.name, threads, outer=fresh(f"{last.name}_step", root.definition)).threads(last.name)
    )
    schedule = schedule.blocks(*(axis.name for axis in others)) if others else schedule
    for total in totals:
        (term,) = live(total.definition.reduced)
        schedule = schedule.on(total.func.name).compute_at("shared")
        schedule = schedule.split(term.name, threads, outer=fresh(f"{term.name}_step", total.definition))
        schedule = schedule.threads(term.name)
    return schedule

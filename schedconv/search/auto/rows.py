"""A Func that reads totals of its own rows, as softmax does. A block takes each row, if they are few or long."""

import math
from collections.abc import Sequence

from ...ir.expr import Access
from ...ir.hardware import VECTOR_BYTES, WARP, round_up
from ...ir.index import Var, index
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import ceil_div, joined
from .members import Member
from .patterns import live
from .reductions import in_vectors, with_vector_loads

_MOST_ROWS = 8  # for a multiprocessor
_LONG_ROW, _LONGEST_ROW = 512, 16384
_STEPS = 4  # of a thread, whose loads are in flight together
_THREADS = 32, 64, 128, 256, 512, 1024


def totals_of(root: Member, members: Sequence[Member], pipeline: Pipeline, goal: Goal) -> list[Member]:
    """The Funcs with one value for each row that only `root` needs, consumers first. A row may span several axes."""
    axes = live(root.definition.axes)
    if root.definition.reductions or root.definition.siblings or root.kind:
        return []
    for rank in range(1, len(axes) + 1):
        others, row, group = axes[:-rank], axes[-rank:], [root]
        length = math.prod(map(goal.length, row))
        long = length >= _LONG_ROW and all(map(goal.knows, row))
        if length > _LONGEST_ROW or not (long or _few(others, goal)):
            continue
        for member in reversed(members[: members.index(root)]):
            readers = [(reader, pattern) for reader in members if (pattern := reader.pattern_of(member.func))]
            alike = [term.extent for term in live(member.definition.reduced)] == [axis.extent for axis in row]
            own = (r in group and _by_row(r, p.reads, rank * (r is root)) for r, p in readers)
            if (
                readers
                and alike
                and not (member.kind or member.definition.ranks)
                and member.func not in pipeline.outputs
                and all(own)
            ):
                group.append(member)
        if group[1:]:
            return group[1:]
    return []


def _few(axes: Sequence[Var], goal: Goal) -> bool:
    return math.prod(map(goal.length, axes)) <= _MOST_ROWS * goal.multiprocessors


def _by_row(reader: Member, reads: Sequence[Access], rank: int) -> bool:
    """Whether the reads are at the reader's own axes, less the last `rank`."""
    own = [index(axis) for axis in live(reader.definition.axes)]
    return all(not read.border and [at for at in read.indices if at != 0] == own[: len(own) - rank] for read in reads)


def rows_schedule(group: Sequence[Member], goal: Goal, choices: Choices) -> Schedule:
    root, *totals = group
    axes, rank = live(root.definition.axes), len(live(totals[0].definition.reduced))
    others, row = axes[:-rank], axes[-rank:]
    length, last = math.prod(map(goal.length, row)), row[-1]
    size = max(pattern.size for pattern in totals[0].patterns or root.patterns)
    whole = length >= _LONG_ROW and goal.knows(last) and last is root.definition.axes[-1]
    vector = math.gcd(VECTOR_BYTES // size, goal.length(last)) if whole else 1
    steps = 1 if _few(others, goal) else _STEPS * max(4 // vector, 1)
    threads = min(round_up(ceil_div(length, vector * steps), WARP), 512 if vector > 1 else 256)
    threads = choices.pick("threads", threads, _THREADS)

    def shared_out(member: Member, loops: Sequence[Var]) -> Schedule:
        schedule, lane, step = in_vectors(loops, vector, member.definition)
        schedule = schedule.split(lane, threads, outer=step).threads(lane)
        if vector == 1:
            return schedule
        read = (pattern for pattern in member.patterns if pattern.in_terms or member is root)
        return with_vector_loads(schedule.unroll(step, by=_STEPS), read, loops[-1], step)

    schedule = shared_out(root, row)
    schedule = schedule.vectorize(last.name) if vector > 1 else schedule
    schedule = schedule.blocks(*(axis.name for axis in others)) if others else schedule
    for total in totals:
        place = Schedule().on(total.func.name).compute_at("shared")
        schedule = joined(schedule, place, shared_out(total, live(total.definition.reduced)))
    return schedule

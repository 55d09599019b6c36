"""A Func that reads totals of its own rows, as softmax does. A block takes whole rows."""

import math
from collections.abc import Sequence

from ...ir.expr import Access
from ...ir.hardware import VECTOR_BYTES, WARP, round_up
from ...ir.index import Var, index
from ...lang.algorithm.pipeline import Pipeline
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import ceil_div, fresh, joined
from .members import Member
from .patterns import live
from .reductions import in_vectors, with_vector_loads

_MOST_ROWS = 8  # for a multiprocessor
_SHORT_ROW, _LONG_ROW, _LONGEST_ROW = 32, 512, 16384
_BLOCK_THREADS = 256  # of a block with several rows
_STEPS = 4  # of a thread, whose loads are in flight together
_THREADS = 32, 64, 128, 256, 512, 1024


def totals_of(root: Member, members: Sequence[Member], pipeline: Pipeline, goal: Goal) -> list[Member]:
    """The Funcs with one value for each row that only `root` needs, consumers first. A row may span several axes."""
    axes = live(root.definition.axes)
    if root.definition.reductions or root.definition.siblings or root.kind:
        return []
    for rank in range(1, len(axes) + 1):
        others, row, group = axes[:-rank], axes[-rank:], [root]
        length = goal.points(row)
        if length > _LONGEST_ROW or not ((length >= _SHORT_ROW and goal.knows(*row)) or _few(others, goal)):
            continue
        for member in reversed(members[: members.index(root)]):
            if not any(member.func in reader.definition.tensors for reader in group):
                continue
            readers = [(reader, pattern) for reader in members if (pattern := reader.pattern_of(member.func))]
            alike = [term.extent for term in live(member.definition.reduced)] == [axis.extent for axis in row]
            own = (r in group and _by_row(r, p.reads, rank * (r is root)) for r, p in readers)
            plain = not (member.kind or member.definition.ranks) and member.func not in pipeline.outputs
            if readers and alike and plain and all(own):
                group.append(member)
        if group[1:]:
            return group[1:]
    return []


def _few(axes: Sequence[Var], goal: Goal) -> bool:
    return goal.points(axes) <= _MOST_ROWS * goal.multiprocessors


def _by_row(reader: Member, reads: Sequence[Access], rank: int) -> bool:
    """Whether the reads are at the reader's own axes, less the last `rank`."""
    own = [index(axis) for axis in live(reader.definition.axes)]
    return all(not read.border and [at for at in read.indices if at != 0] == own[: len(own) - rank] for read in reads)


def rows_schedule(group: Sequence[Member], goal: Goal, choices: Choices) -> Schedule:
    root, *totals = group
    axes, rank = live(root.definition.axes), len(live(totals[0].definition.reduced))
    others, row = axes[:-rank], axes[-rank:]
    length, last = goal.points(row), row[-1]
    size = max((pattern.size for pattern in root.patterns if {*axes} <= pattern.loops), default=4)
    several = length <= 2 * _LONG_ROW and not _few(others, goal)
    whole = (several or length >= _LONG_ROW) and goal.knows(last) and last is root.definition.axes[-1]
    vector = math.gcd(VECTOR_BYTES // size, goal.length(last)) if whole else 1
    steps = 1 if _few(others, goal) else _STEPS * max(4 // vector, 1)
    threads = min(round_up(ceil_div(length, vector * steps), WARP), 512 if vector > 1 else 256)
    if several:  # a part of a warp takes each
        threads = min(1 << (ceil_div(length, vector * _STEPS) - 1).bit_length(), WARP)
    threads = choices.pick("threads", threads, (4, 8, 16, WARP) if several else _THREADS)
    counts, room = [1] * len(others), _BLOCK_THREADS // threads if several else 1
    for d, axis in reversed(list(enumerate(others))):
        counts[d] = math.gcd(room, goal.length(axis)) if d and goal.knows(axis) else room
        room //= counts[d]

    def shared_out(member: Member, loops: Sequence[Var]) -> Schedule:
        rows = [axis.name for axis, count in zip(live(member.definition.axes), counts) if count > 1]
        schedule, lane, step = in_vectors(loops, vector, member.definition)
        schedule = schedule.split(lane, threads, outer=step).threads(*rows, lane)
        if vector == 1:
            return schedule
        read = (pattern for pattern in member.patterns if pattern.in_terms or member is root)
        return with_vector_loads(schedule.unroll(step, by=_STEPS), read, loops[-1], step)

    schedule, blocks = Schedule(), [axis.name for axis in others]
    for d, count in enumerate(counts):
        if count > 1:
            blocks[d] = fresh(f"{others[d].name}_block", root.definition)
            schedule = schedule.split(others[d].name, count, outer=blocks[d])
    schedule = joined(schedule, shared_out(root, row))
    schedule = schedule.vectorize(last.name) if vector > 1 else schedule
    schedule = schedule.blocks(*blocks) if blocks else schedule
    for total in totals:
        place = Schedule().on(total.func.name).compute_at("shared")
        schedule = joined(schedule, place, shared_out(total, live(total.definition.reduced)))
    return schedule

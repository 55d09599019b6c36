"""Recurrences: a thread takes each line, and where lines are few, a ring of stages keeps its loads ahead of it."""

import math
from collections.abc import Sequence

from ...ir.hardware import KB, VECTOR_BYTES, WARP
from ...ir.index import Var
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import can_vectorize, fitted, fresh, tiled
from .members import FEW_CHANNELS, Member
from .patterns import Pattern, live

_BUSY_THREADS = 1024  # of a multiprocessor, which hide their loads behind each other
_FEW_LINES, _LONG_LINE = 8, 4096  # for a multiprocessor; and the steps that are then worth the launches of pieces
_PIECE_VECTORS = 9  # an odd number, so that neighbouring threads read different banks
_RING_BYTES = 32 * KB


def lines_of(definition: Definition) -> tuple[Var, list[Var]]:
    """The recurrence's axis, and the others."""
    assert definition.recurrence
    along = definition.recurrence.axis
    return along, [axis for axis in live(definition.axes) if axis is not along]


def streamed(member: Member, along: Var, across: Sequence[Var]) -> list[Pattern]:
    """The tensors of which each line reads a run of its own."""
    own = (p for p in member.patterns if p.dim_of(along) and (not across or any(map(p.dim_of, across))))
    return [p for p in own if all(not dim.taps and abs(dim.stride) <= 1 == dim.divisor for dim in p.dims or ())]


def recurrence_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    definition, goal = member.definition, goal.for_arrays([member.func])
    along, across = lines_of(definition)
    lines, length, sources = goal.points(across), goal.length(along), streamed(member, along, across)
    after = live(definition.axes[definition.axes.index(along) + 1 :])
    vector = VECTOR_BYTES // max(each.dtype.itemsize for each in (member.func, *(p.tensor for p in sources)))
    in_vectors = along is definition.axes[-1] and can_vectorize(along) and vector > 1
    if definition.recurrence and definition.recurrence.running:
        few = lines < _FEW_LINES * goal.multiprocessors and length >= _LONG_LINE
        if choices.pick("pieces", few, (False, True)):
            return _in_pieces(member, sources, _PIECE_VECTORS * max(vector, 4), in_vectors, goal)

    busy, tile = lines >= _BUSY_THREADS * goal.multiprocessors, dict[Var, int]()
    room = choices.pick("threads", 4 * WARP if busy else WARP, (WARP, 2 * WARP, 4 * WARP))
    for axis in reversed(across):
        tile[axis] = fitted(axis, room // math.prod(tile.values()), goal)
    schedule = tiled(Schedule(), across, tile) if across else Schedule()
    side_by_side = goal.points(after) > FEW_CHANNELS
    if not choices.pick("staged", bool(sources) and length >= WARP and not (busy and side_by_side), (False, True)):
        return schedule.unroll(along.name, by=8)

    steps, site = (
        choices.pick("slice", WARP * (1 + (in_vectors and not busy)), (WARP // 2, WARP, 2 * WARP)),
        f"{along.name}_slice",
    )
    schedule = schedule.slice(**{along.name: steps})
    schedule = schedule.vectorize(along.name) if in_vectors else schedule.unroll(along.name)
    for source in sources:
        # Rows of an odd number of vectors put neighbouring threads in different banks.
        pad = None if side_by_side or source.windows else VECTOR_BYTES // source.size
        schedule = schedule.stage(source.tensor.name, "shared", pad=pad)
        schedule = schedule.stage(source.tensor.name, "registers") if in_vectors else schedule
    if across and not (side_by_side or definition.siblings):
        schedule = schedule.stage(member.func.name, "shared", at=site)
    size = sum(source.elements(tile | {along: steps}) * source.size for source in sources)
    depth = choices.pick("depth", 2 if busy else min(max(_RING_BYTES // max(size, 1), 2), 8), (2, 3, 4, 8))
    return schedule.pipeline(site, depth) if sources else schedule


def _in_pieces(member: Member, sources: Sequence[Pattern], length: int, in_vectors: bool, goal: Goal) -> Schedule:
    """A schedule in which a thread takes a short piece of a running sum."""
    along, across = lines_of(member.definition)
    piece, after = fresh(f"{along.name}_piece", member.definition), member.definition.axes[-1]
    tile = {after.name: fitted(after, WARP, goal)} if after in across else {}
    schedule = Schedule().split(along.name, length, outer=piece)
    schedule = schedule.tile(**tile | {piece: 4 * WARP // math.prod(tile.values())})
    if not in_vectors:
        return schedule.unroll(along.name, by=8)
    for source in sources:
        schedule = schedule.stage(source.tensor.name, "shared").stage(source.tensor.name, "registers")
    schedule = schedule.vectorize(along.name)
    alone = not member.definition.siblings and goal.length(along) > 4 * WARP * length
    return schedule.stage(member.func.name, "shared") if alone else schedule

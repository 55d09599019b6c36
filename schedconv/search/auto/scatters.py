"""Scatters: bins are in shared memory while they fit, and threads share the terms where other outputs are few."""

import math

from ...ir.hardware import KB, VECTOR_BYTES, WARP
from ...ir.index import Var
from ...lang.algorithm.conditions import count_of
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.schedule import Schedule
from ...transforms.scatter import scatterable
from .choices import Choices, Goal
from .fitting import ceil_div, fitted, fresh, tiled
from .members import Member
from .patterns import live
from .reductions import in_vectors, vector_for, with_vector_loads

_BUSY_THREADS, _THREADS = 256, 256  # of a multiprocessor, and of a block
_FEW_TERMS = 256  # for threads to share
_TERMS_A_BIN = 16  # of a block, which clears and stores all of its bins
_MOST_STEPS = 64  # of a thread


def bins_of(definition: Definition) -> tuple[list[Var], list[Var], float]:
    """The scattered axes, the others, and the most bytes that one set of bins may take."""
    axes = scatterable(definition)
    size = sum(8 if each.op == "add" else max(each.dtype.itemsize, 4) for each in definition.reductions)
    return axes, [axis for axis in live(definition.axes) if axis not in axes], count_of(axes) * size


def scatter_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    definition, goal = member.definition, goal.for_arrays([member.func, *(p.tensor for p in member.patterns)])
    (axes, others, size), loops = bins_of(definition), live(definition.reduced)
    names, room = [axis.name for axis in axes], min(goal.shared_bytes(2), 96 * KB)
    outputs, terms = goal.points(others), goal.points(loops)
    private = int(min(room // size // WARP * WARP, _THREADS)) if size < room else 0  # threads with bins of their own
    if outputs >= _BUSY_THREADS * goal.multiprocessors or terms < _FEW_TERMS:
        tile: dict[Var, int] = {}
        for axis in reversed(others):
            tile[axis] = fitted(axis, min(private or _THREADS, 4 * WARP) // math.prod(tile.values()), goal)
        schedule = Schedule().scatter(*names, bins="shared" if private else "global")
        return tiled(schedule, others, tile) if others else schedule

    threads = _THREADS if definition.is_exact and size <= room else private
    shared = choices.pick("shared", bool(threads), (False, bool(threads)))
    threads = choices.pick("threads", threads or _THREADS, (64, 128, 256, 512))
    read = [pattern for pattern in member.patterns if pattern.in_terms]
    vector = vector_for(loops, VECTOR_BYTES // max((pattern.size for pattern in read), default=VECTOR_BYTES), goal)
    schedule, lane, step = in_vectors(loops, vector, definition)
    schedule = schedule.scatter(*names, bins="shared" if shared else "global")
    schedule = schedule.blocks(*(axis.name for axis in others)) if others else schedule
    every = ceil_div(terms, threads * vector)
    filling = min(ceil_div(every * outputs, 4 * goal.multiprocessors), _MOST_STEPS)
    steps = max(filling, ceil_div(int(count_of(axes)) * _TERMS_A_BIN, threads * vector) if shared else 4)
    if (steps := choices.pick("steps", steps, (steps * 2, steps * 4))) < every or not goal.knows(*loops):
        block = fresh(f"{loops[-1].name}_block", definition)
        schedule = schedule.split(lane, steps * threads, outer=block).blocks(block)
    schedule = schedule.split(lane, threads, outer=step).threads(lane).unroll(step, by=2 if vector > 1 else 8)
    return with_vector_loads(schedule, read if vector > 1 else (), loops[-1], step)

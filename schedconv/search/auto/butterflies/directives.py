"""Writes a chain of butterflies as directives."""

import math

from ....ir.index import Var
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import by_name, ceil_div, fresh, per_thread, tiled
from ..stencils.stencil import Stencil
from .chain import Chain, room

_THREAD_BYTES = 128  # of a round, that a thread holds
_THREADS = 512


def chain_schedule(chain: Chain, choices: Choices) -> Schedule:
    goal, root, schedule = chain.goal, chain.root, Schedule()
    for place in root.stores.courses:
        digits = [axis for axis in root.axes if axis in place.terms]
        for digit in digits[:-1]:
            schedule = schedule.split(digits[-1].name, place.terms[digit], outer=digit.name)
    threads, in_place = 0, False
    if not goal.arch.simd_bytes:
        two, needed = sum(sorted(chain.held)[-2:]), max(chain.held, default=0) // _THREAD_BYTES
        in_place = two > room(goal, 1) or choices.pick("in place", two > room(goal, 2), (False, True))
        threads = choices.pick("threads", _THREADS * (1 + (needed > 1.25 * _THREADS)), (256, 512, 1024))

    if chain.mixed[root.func] or chain.own_axes(root) or not 0 < threads < math.prod(chain.tile.values()):
        schedule = _with_parts(tiled(schedule, root.axes, chain.tile), chain, root, threads)
    else:
        schedule = _in_turns(schedule, chain, threads)
    for stencil in chain.stencils[1:]:
        schedule, own = schedule.on(stencil.func.name), chain.mixed[stencil.func]
        if stencil in chain.shared:
            holds = in_place and bool(own) and stencil is not chain.shared[-1]
            schedule = _with_parts(schedule.compute_at("shared", in_place=holds), chain, stencil, threads)
        elif own:
            others = (axis.name for axis in stencil.axes if axis is not own)
            schedule = schedule.compute_at("registers").reorder(*others, own.name)
        else:
            schedule = schedule.inline()
    return schedule


def _with_parts(schedule: Schedule, chain: Chain, stencil: Stencil, threads: int) -> Schedule:
    """Gives a thread a whole butterfly, or several in turn where there would be more than so many `threads`."""
    lengths = {axis: each.length for axis, each in zip(stencil.axes, chain.boxes(chain.tile)[stencil.func])}
    own, part = {axis: lengths.pop(axis) for axis in chain.own_axes(stencil)}, dict[Var, int]()
    for axis in lengths if threads and own else ():
        part[axis] = ceil_div(lengths[axis], max(threads * lengths[axis] // math.prod(lengths.values()), 1))
        lengths[axis] = ceil_div(lengths[axis], part[axis])
    counts = by_name(part | own, [*part, *own])
    schedule = per_thread(schedule, counts)
    return schedule.reorder(*counts) if len(counts) > 1 else schedule


def _in_turns(schedule: Schedule, chain: Chain, threads: int) -> Schedule:
    """The block's threads take the root's outputs in turn."""
    root, inner = chain.root, by_name(chain.tile, chain.root.axes)
    point, step = fresh("point", root.definition), fresh("step", root.definition)
    for name, count in inner.items():
        schedule = schedule.split(name, count, outer=f"{name}_block")
    schedule = schedule.blocks(*(axis.name + "_block" * (axis.name in inner) for axis in root.axes))
    schedule, point = (schedule.fuse(*inner, into=point), point) if len(inner) > 1 else (schedule, next(iter(inner)))
    return schedule.split(point, threads, outer=step).threads(point)

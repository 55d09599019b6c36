"""Gives a Func the several kernels that its schedule takes: for a split reduction, a running sum, or global bins."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from ...ir.expr import Buffer, Expr
from ...ir.hardware import SECTOR_BYTES, WARP
from ...ir.index import product
from ...ir.ops import identity
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.directives import BlocksDirective, ScatterDirective
from ...lang.schedule.schedule import Schedule
from ...transforms.bins import with_bins
from ...transforms.split import split_reductions, split_steps
from ..plan import Plan, Staging, loop_directives
from ..sums import SHORT_FLOAT_SUM
from .builder import scheduled_loops
from .fusion import unstaged

_BUSY_THREADS, _MOST_THREADS = 1 << 18, 512  # of a large chip, and of a block
_LOADS = 4  # that a thread should have in flight
_PIECE, _SHORTEST_SHARED = 64, 32  # steps of a running sum
_LEVELS = 3
_FLOATS_OF_A_SECTOR = SECTOR_BYTES // 4


def with_parts(plan: Plan, funcs: Mapping[Buffer, Definition]) -> dict[Buffer, Definition]:
    """The Funcs with those of partial results among them. The plan's directives move over to these."""
    found: dict[Buffer, Definition] = {}
    name = partial(_unused, {buffer.name for buffer in (*plan.pipeline.inputs, *plan.pipeline.definitions)})
    for func, whole in funcs.items():
        binds = any(isinstance(each, BlocksDirective | ScatterDirective) for each in plan.loops[func])
        may_split = (whole.recurrence or (binds and whole.reductions)) and not plan.fusion(func)
        loops, made = scheduled_loops(plan, whole, func) if may_split else None, [whole]
        if loops and loops.piece:
            made = _in_pieces(plan, whole, loops.piece, partial(unstaged, plan, funcs), name, _LEVELS)
        elif loops and loops.scatter and loops.bins == "global":
            fixed = loops.needs_atomics and not loops.scatter.atomic
            made = with_bins(whole, fixed, math.inf if loops.scatter.atomic else SHORT_FLOAT_SUM, name)
            plan.cleared.update(each.buffer for each in made if each.reductions)
            _hand_over(plan, whole, made[:-1])
        elif loops and loops.parts is not None:
            made = list(split_reductions(whole, loops.parts, name))
            _hand_over(plan, whole, made[:-1])
            plan.loops[func] = loop_directives(Schedule() if plan.arch.simd_bytes else _adding_up(made[-1]))
        if made[1:] and not whole.recurrence:  # no directive reaches the last kernel, so it computes fused Funcs anew
            made[-1] = made[-1].map(partial(unstaged, plan, funcs))
        plan.wholes.update({each.buffer: func for each in made[:-1]})
        found |= {each.buffer: each for each in made}
    return found


def cleared(plan: Plan, bins: Definition) -> tuple[Plan, Definition]:
    """The Func that starts the arrays which this one scatters into, and a plan with no directive for it."""
    (_, first), *others = (
        (array, identity(each.op, array.dtype)) for array, each in zip(bins.outputs, bins.reductions)
    )
    plain = replace(plan, loops=defaultdict(list), stagings=[], rings=defaultdict(list))
    return plain, Definition(bins.buffer, bins.axes, (), (), first, tuple(others))


def _unused(taken: set[str], stem: str) -> str:
    taken.add(name := next(name for n in count() if (name := f"{stem}{n or ''}") not in taken))
    return name


def _hand_over(plan: Plan, whole: Definition, passes: Sequence[Definition]) -> None:
    """Each of the passes over the terms takes the Func's directives, but for the stages of what it does not read."""
    if not passes:
        return
    func, read = whole.buffer, {each.buffer.name for each in whole.reads()}
    loops, rings, results = plan.loops.pop(func), plan.rings.pop(func, []), plan.results.pop(func, None)
    stagings: list[Staging] = []
    for each in passes:
        plan.loops[each.buffer], plan.rings[each.buffer] = loops, rings
        plan.results.update({each.buffer: results} if results else {})
    for staging in plan.stagings:
        if staging.reader is not func:
            stagings.append(staging)
            continue
        name = staging.tensor.name
        takers = (each for each in passes if name not in read or any(r.buffer.name == name for r in each.reads()))
        stagings += [replace(staging, reader=each.buffer) for each in takers]
    plan.stagings[:] = stagings


def _in_pieces(
    plan: Plan, whole: Definition, length: int, direct: Callable[[Expr], Expr], name: Callable[[str], str], levels: int
) -> list[Definition]:
    """The starts of many pieces are a long running sum themselves, which is split in turn, down to so many `levels`."""
    totals, starts, final = split_steps(whole, length, name)
    assert starts.recurrence
    (step,), along, cpu = totals.reduced, starts.recurrence.axis, plan.arch.simd_bytes
    taken = {axis.name for axis in (*totals.axes, step)}
    lane, piece = _unused(taken, "lane"), _unused(taken, f"{along.name}_piece")
    if along is totals.axes[-1] and length >= _SHORTEST_SHARED:  # neighbouring threads then read neighbours
        shared = Schedule().split(step.name, cpu // 8 or WARP, inner=lane).tile(**{along.name: 4}).threads(lane)
        plan.loops[totals.buffer] = loop_directives(shared)
    schedule, made = Schedule(), [starts]
    if levels > 1 and not cpu and along.extent.range[1] > 4 * _PIECE:
        schedule = schedule.split(along.name, _PIECE, outer=piece).tile(**{piece: WARP})
        made = _in_pieces(plan, starts, _PIECE, direct, name, levels - 1)
    plan.loops[starts.buffer] = loop_directives(schedule.unroll(along.name, by=2 * _LOADS))
    return [totals.map(direct), *made, final]


def _adding_up(final: Definition) -> Schedule:
    """Threads share the parts where the outputs alone would leave the chip idle."""
    (part,), outputs, names = final.reduced, product(final.buffer.shape).range[1], {axis.name for axis in final.axes}
    many = part.extent.range[1] > _LOADS * _MOST_THREADS // WARP and outputs <= _MOST_THREADS
    width = int(min(max(outputs, 1), _FLOATS_OF_A_SECTOR if many else WARP))
    most = min(part.extent.range[1] / _LOADS, _BUSY_THREADS / max(outputs, 1), _MOST_THREADS / width)
    if most < 2:
        return Schedule().unroll(part.name, by=2 * _LOADS)
    step, block, point = (_unused(names, stem) for stem in ("step", "block", "point"))
    schedule = Schedule().split(part.name, lanes := 1 << int(math.log2(most)), outer=step).threads(part.name)
    if len(axes := [axis.name for axis in final.axes]) > 1:
        schedule, axes = schedule.fuse(*axes, into=point), [point]
    schedule = schedule.split(axes[0], width, outer=block).blocks(block).threads(axes[0]) if axes else schedule
    return schedule.unroll(step, by=None if part.extent.range[1] <= 4 * _LOADS * lanes else 2 * _LOADS)

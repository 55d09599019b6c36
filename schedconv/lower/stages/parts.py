"""Gives a Func whose blocks share a reduction two kernels: one stores partial results, and one adds them up."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count

from ...ir.expr import Buffer
from ...ir.hardware import WARP
from ...ir.index import product
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.directives import BlocksDirective
from ...lang.schedule.schedule import Schedule
from ...transforms.split import split_reductions
from ..plan import Plan, loop_directives
from .builder import scheduled_loops
from .fusion import unstaged

_BUSY_THREADS, _MOST_THREADS = 1 << 18, 512  # of a large chip, and of a block
_LOADS = 4  # that a thread should have in flight


def with_parts(plan: Plan, funcs: Mapping[Buffer, Definition]) -> dict[Buffer, Definition]:
    """The Funcs with those of partial results among them. The plan's directives move over to these."""
    found: dict[Buffer, Definition] = {}
    names = {buffer.name for buffer in (*plan.pipeline.inputs, *plan.pipeline.definitions)}
    for func, whole in funcs.items():
        binds = any(isinstance(directive, BlocksDirective) for directive in plan.loops[func])
        may_split = binds and whole.reductions and not plan.fusion(func)
        if not may_split or (parts := scheduled_loops(plan, whole, func).parts) is None:
            found[func] = whole
        else:
            first, final = split_reductions(whole, parts, partial(_unused, names))
            # No directive reaches the second kernel, so it computes fused Funcs on the spot.
            final = final.map(partial(unstaged, plan, funcs))
            _hand_over(plan, whole, first)
            plan.loops[func] = loop_directives(Schedule() if plan.arch.simd_bytes else _adding_up(final))
            found |= {first.buffer: first, func: final}
    return found


def _unused(taken: set[str], stem: str) -> str:
    taken.add(name := next(name for n in count() if (name := f"{stem}{n or ''}") not in taken))
    return name


def _hand_over(plan: Plan, whole: Definition, first: Definition) -> None:
    """A stage of what only the result reads goes, since the first kernel makes no result."""
    func, parts = whole.buffer, first.buffer
    plan.loops[parts], plan.rings[parts], plan.wholes[parts] = plan.loops.pop(func), plan.rings.pop(func, []), func
    if func in plan.results:
        plan.results[parts] = plan.results.pop(func)
    later = {read.buffer.name for read in whole.reads()} - {read.buffer.name for read in first.reads()}
    kept = (each for each in plan.stagings if each.reader is not func or each.tensor.name not in later)
    plan.stagings[:] = [replace(each, reader=parts) if each.reader is func else each for each in kept]


def _adding_up(final: Definition) -> Schedule:
    """Threads share the parts where the outputs alone would leave the chip idle."""
    (part,), outputs, names = final.reduced, product(final.buffer.shape).range[1], {axis.name for axis in final.axes}
    width = int(min(max(outputs, 1), WARP))
    most = min(part.extent.range[1] / _LOADS, _BUSY_THREADS / max(outputs, 1), _MOST_THREADS / width)
    if most < 2:
        return Schedule().unroll(part.name, by=2 * _LOADS)
    step, block, point = (_unused(names, stem) for stem in ("step", "block", "point"))
    schedule = Schedule().split(part.name, 1 << int(math.log2(most)), outer=step).threads(part.name)
    if len(axes := [axis.name for axis in final.axes]) > 1:
        schedule, axes = schedule.fuse(*axes, into=point), [point]
    schedule = schedule.split(axes[0], width, outer=block).blocks(block).threads(axes[0]) if axes else schedule
    return schedule.unroll(step, by=2 * _LOADS)

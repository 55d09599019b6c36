"""Offers the decisions of a sketch to the tuner, which may make them otherwise."""

import math
from dataclasses import replace

from ..choices import Choices
from .blocks import UNROLLED
from .sketch import Sketch, Sketcher, parts_for

_THREADS = (1, 2, 4, 7, 8, 15, 16, 32, 64, 128, 256)


def chosen(sketcher: Sketcher, sketch: Sketch, choices: Choices) -> Sketch:
    """The sketch with the changes that the choices ask for, if such a kernel can run."""
    group, tiling = sketch.group, sketch.tiling
    part, threads, near = list(tiling.part), list(tiling.threads), set(tiling.near)
    for d, axis in enumerate(group.root.axes):
        if len(options := group.part_options[axis]) > 1:
            part[d] = choices.pick(f"{axis.name} a thread", part[d], options)
            most = 2 * math.ceil(group.goal.length(axis) / part[d])
            threads[d] = choices.pick(f"{axis.name} threads", threads[d], (n for n in _THREADS if n < most))
    for func in group.funcs:
        wanted = choices.pick(f"{func.name}.in registers", func in near, (False, True))
        near = near | {func} if wanted else near - {func}
    boxed = (tensor for tensor in group.inputs if tensor in group.reused | group.streamed)
    staged = frozenset(t for t in boxed if choices.pick(f"{t.name}.staged", t in tiling.staged, (False, True)))
    tiling = replace(tiling, part=tuple(part), threads=tuple(threads), near=frozenset(near), staged=staged)
    if any(each.taps for each in group.stencils):
        tiling = replace(tiling, unrolled=choices.pick("unrolled", tiling.unrolled, (*UNROLLED, 2 * UNROLLED[-1])))
    if staged and group.goal.arch.has_bulk_copy:
        tiling = replace(
            tiling, bulk=choices.pick("copy", "bulk" if tiling.bulk else "async", ("async", "bulk")) == "bulk"
        )
    if tiling.batch and len(group.batches) > 1:
        tiling = replace(tiling, batch=choices.pick("batch", tiling.batch, group.batches))
    if len(near) < len(group.fused):
        tiling = replace(tiling, quarters=choices.pick("quarters", tiling.quarters, (3, 4, 5, 6, 8)))
    sketch = sketcher.sketch(group, tiling) or sketch

    parts = set()
    for work in sketch.works[1:]:
        func, own = work.phase.head.func, tuple(work.part.values())
        others = (tuple(each.values()) for each in parts_for(work.phase, sketch.boxes[func]))
        if (asked := choices.pick(f"{func.name}.part", own, others)) != own:
            parts.add((func, asked))
    return sketcher.sketch(group, replace(sketch.tiling, parts=frozenset(parts))) or sketch

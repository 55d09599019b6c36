"""Writes a CPU's sketch as directives."""

from dataclasses import replace

from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import by_name, fresh, joined, last_where, tiled
from ..patterns import live
from ..stencils.threads import is_weights
from .blocks import block_of, block_schedule, gathers
from .sketch import Sketch, best_sketch, sliced_taps, tile_options, walk_of


def stencil_schedule(sketch: Sketch, choices: Choices) -> Schedule:
    sketch = _chosen(sketch, choices)
    group, tiling, root = sketch.group, sketch.tiling, sketch.group.root
    tile, block = dict(zip(root.axes, tiling.tile)), sketch.blocks[root]
    start, step = f"{[root.axes[-1].name, *by_name(tile, root.axes)][-1]}_block", None
    if tiling.steps > 1 and (walk := walk_of(group, sketch.blocks)):
        schedule, step = Schedule(), fresh(f"{walk.name}_step", root.definition)
        inner = [axis.name for axis in root.axes if tile[axis] > 1 or axis is walk]
        for axis in (axis for axis in root.axes if axis.name in inner):
            schedule = schedule.split(axis.name, tile[axis], outer=step if axis is walk else f"{axis.name}_block")
        schedule = schedule.split(step, tiling.steps, outer=f"{walk.name}_block")
        schedule = schedule.blocks(*(axis.name + "_block" * (axis.name in inner) for axis in root.axes)).threads(*inner)
    else:
        schedule = tiled(Schedule(), root.axes, tile)
    if tiling.staged and (sliced := sliced_taps(group)):
        schedule = schedule.slice(**{tap.name: count for tap, count in sliced.items()})
    schedule = block_schedule(block, schedule, group.outer)
    for tensor in group.bordered * tiling.staged:
        schedule = schedule.stage(tensor.name, "shared", at=step)
    for source in root.sources:
        # Weights that lie apart along the lanes are worth a repack, since many outputs read them.
        alone = [each for each in root.sources if each.tensor is source.tensor] == [source]
        reused = is_weights(root, source) and not source.reads.loops.issuperset(live(root.axes))
        order = last_where([at.atom is block.run[-1] for at in source.reads.courses])
        if alone and reused and order and gathers(source, block.run) and source.tensor not in group.funcs:
            schedule = schedule.stage(source.tensor.name, "global", order=order)
    for stencil in group.fused:
        at = step or (group.outer[-1].name if stencil.func in group.stepwise else start if group.stepwise else None)
        place = Schedule().on(stencil.func.name).compute_at("shared", at=at, keep=bool(step))
        schedule = joined(schedule, block_schedule(sketch.blocks[stencil], place))
    return schedule


def _chosen(sketch: Sketch, choices: Choices) -> Sketch:
    """The sketch with each of its decisions recorded, so that the tuner can make it otherwise."""
    group, blocks = sketch.group, dict(sketch.blocks)
    for stencil, block in sketch.blocks.items():
        if block.vectors:
            own, rows = choices.within(stencil.func.name), block.part[block.slide[0]] if block.slide else 0
            asked = (
                own.pick("rows", rows, (1, 2, 3, 4, 6, 8)) if rows else 0,
                own.pick("vectors", block.vectors, (1, 2, 3, 4, 6, 8)),
            )
            if asked != (rows, block.vectors):
                blocks[stencil] = block_of(stencil, group.goal, *asked)
    if blocks != sketch.blocks:
        sketch = best_sketch(group, blocks) or sketch
    tiling, options = sketch.tiling, tile_options(group, sketch.blocks[group.root])
    tile = tuple(choices.pick(f"tile {a.name}", n, each) for a, n, each in zip(group.root.axes, tiling.tile, options))
    steps = choices.pick("steps", tiling.steps, (1, 4, 8, 16, 32, 64)) if walk_of(group, blocks) else 1
    staged = choices.pick("staged", tiling.staged, (False, True)) if group.bordered else False
    return replace(sketch, tiling=replace(tiling, tile=tile, steps=steps, staged=staged))

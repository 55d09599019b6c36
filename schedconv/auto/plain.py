"""The schedule that `compile` uses when it is given none: a plain tiling of each Func that has a kernel."""

from ..algorithm.pipeline import Definition, Pipeline
from ..hardware import ARCHS, DEFAULT_ARCH, WARP
from ..lower.inline import inline_funcs
from ..lower.plan import make_plan
from ..lower.siblings import join_outputs
from ..schedule.schedule import Schedule
from .choices import Choices

_THREADS = 256


def plain_schedule(pipeline: Pipeline, choices: Choices) -> Schedule:
    schedule = Schedule()
    plan = make_plan(pipeline, schedule, ARCHS[DEFAULT_ARCH])
    kernels = join_outputs(plan, inline_funcs(plan, {}))
    for func, definition in reversed(kernels.items()):
        if definition.axes:
            schedule = schedule.on(func.name) if schedule or func is not pipeline.output else schedule
            if func not in pipeline.outputs and not definition.reductions:  # too large to inline
                schedule = schedule.compute_root()
            schedule = schedule.tile(**_tile(definition, choices.within(func.name)))
    return schedule


def _tile(definition: Definition, choices: Choices) -> dict[str, int]:
    """A warp along the last axis, so that it reads neighbours, and the rest of the block along those before."""
    tile: dict[str, int] = {}
    room = choices.pick("threads", _THREADS, (32, 64, 128, 512))
    for axis in reversed(definition.axes):
        most = choices.pick("width", WARP, (8, 16, 64, 128)) if not tile and len(definition.axes) > 1 else room
        if most > 1:
            tile = {axis.name: max(int(min(axis.extent.range[1], most)), 1)} | tile
            room //= tile[axis.name]
    return tile

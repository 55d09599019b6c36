"""The schedule that `compile` uses when it is given none: a plain tiling of each Func that has a kernel."""

from .algorithm.pipeline import Definition, Pipeline
from .schedule.schedule import Schedule

_THREADS = 256
_WARP = 32


def default_schedule(pipeline: Pipeline) -> Schedule:
    schedule = Schedule()
    for func, definition in reversed(pipeline.definitions.items()):
        if (func is pipeline.output or definition.reductions) and definition.axes:
            schedule = schedule if func is pipeline.output else schedule.on(func.name)
            schedule = schedule.tile(**_tile(definition))
    return schedule


def _tile(definition: Definition) -> dict[str, int]:
    """A warp along the last axis, so that it reads neighbours, and the rest of the block along those before."""
    tile: dict[str, int] = {}
    room = _THREADS
    for axis in reversed(definition.axes):
        most = _WARP if not tile and len(definition.axes) > 1 else room
        if most > 1:
            tile = {axis.name: max(int(min(axis.extent.range[1], most)), 1)} | tile
            room //= tile[axis.name]
    return tile

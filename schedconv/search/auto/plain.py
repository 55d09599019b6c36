"""A thread for each output, which serves any Func."""

from ...ir.hardware import WARP
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import fitted, tiled


def plain_schedule(definition: Definition, goal: Goal, choices: Choices) -> Schedule:
    """A tile with a warp along the last axis, so that it reads neighbours, and the other threads along those before."""
    along = definition.recurrence.axis if definition.recurrence else None
    if not (axes := [axis for axis in definition.axes if axis is not along]):
        return Schedule()
    *others, last = axes
    room = choices.pick("threads", 256, (32, 64, 128, 512))
    width = choices.pick("width", WARP, (8, 16, 64, 128)) if others else room
    tile = {last: fitted(last, min(width, room), goal)}
    for axis, after in zip(reversed(others), reversed(axes)):
        room //= tile[after]
        tile[axis] = fitted(axis, room, goal)
    return tiled(Schedule(), axes, tile)

"""Pointwise Funcs whose rows run across those of what they read."""

from ...ir.hardware import SECTOR_BYTES
from ...ir.index import Var
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import fitted, tiled
from .members import Member
from .patterns import Pattern, live


def is_transpose(member: Member) -> bool:
    pointwise = not (member.definition.reduced or any(pattern.windows for pattern in member.patterns))
    return pointwise and _crossed(member) is not None


def _crossed(member: Member) -> tuple[Pattern, Var] | None:
    """A tensor that the last axis moves across, and the axis that moves along its rows."""
    axes = live(member.definition.axes)
    for pattern in (pattern for pattern in member.patterns if pattern.dims and not pattern.windows):
        along = pattern.dims[-1].axis if pattern.dims else None
        if along and along is not axes[-1] and pattern.dim_of(axes[-1]):
            return pattern, along
    return None


def transpose_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    """A thread reads a whole sector of a row, and its neighbours store the elements beside its own."""
    crossed = _crossed(member)
    assert crossed
    pattern, along = crossed
    part = min(SECTOR_BYTES // pattern.size, 16, goal.length(along))
    tile = {along: part * fitted(along, choices.pick("sectors", 4, (1, 2, 8)), goal, part)}
    room = choices.pick("threads", 256, (128, 512)) * part // tile[along]
    for axis in reversed([axis for axis in member.definition.axes if axis is not along]):
        tile[axis] = fitted(axis, room, goal)
        room //= tile[axis]
    schedule = tiled(Schedule(), member.definition.axes, tile).per_thread(**{along.name: part})
    return schedule.stage(pattern.tensor.name, "registers")

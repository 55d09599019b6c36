"""Arithmetic and names that all the rules share."""

from collections.abc import Mapping, Sequence

from ...ir.hardware import SECTOR_BYTES, VECTOR_BYTES
from ...ir.index import Index, Var, product
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.schedule import Schedule
from .choices import Goal

_PARTS = 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def even_part(count: int, most: int, unit: int = 1) -> int:
    """The size, a multiple of `unit`, of the fewest parts of at most `most` that cover `count`."""
    units = ceil_div(count, unit)
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit


def fitted(axis: Var, most: int, goal: Goal, part: int = 1) -> int:
    """How many threads, of `part` outputs each, waste the least of an axis."""
    return even_part(ceil_div(goal.length(axis), part), most) if goal.knows(axis) else max(most, 1)


def by_name(counts: Mapping[Var, int], order: Sequence[Var]) -> dict[str, int]:
    return {axis.name: counts[axis] for axis in order if counts.get(axis, 1) > 1}


def tiled(schedule: Schedule, axes: Sequence[Var], tile: Mapping[Var, int]) -> Schedule:
    return schedule.tile(**by_name(tile, axes) or {axes[-1].name: 1})


def per_thread(schedule: Schedule, counts: Mapping[str, int]) -> Schedule:
    """The schedule with that directive, unless a thread has only one output."""
    return schedule.per_thread(**counts) if counts else schedule


def can_vectorize(*axes: Var) -> bool:
    """Whether rows along these last axes can be of whole vectors."""
    return product(axis.extent for axis in axes) % 2 != 1


def last_where(moved: Sequence[bool] | Sequence[tuple[bool, ...]]) -> tuple[int, ...] | None:
    """The `order=` that puts these dimensions last, if they are not. Of several marks, the first counts most."""
    order = sorted(range(len(moved)), key=moved.__getitem__)
    return None if order == sorted(order) else tuple(order)


def shares(blocks: int, slices: int, goal: Goal) -> list[int]:
    """The slices that a block may take, where so few blocks would leave much of the chip idle."""
    filling = [n * goal.multiprocessors // blocks for n in (1, 2)]
    counts = (n for n in (*_PARTS, *filling) if 1 < n <= filling[-1] and n * blocks * 8 >= goal.multiprocessors)
    return list(dict.fromkeys(ceil_div(slices, n) for n in counts if slices > 1 and filling[0]))


def shared_by_blocks(
    schedule: Schedule, slices: Sequence[str], steps: int | None, definition: Definition
) -> tuple[Schedule, str]:
    """Gives each block so many steps of these loops over slices, or all if None, and names the innermost left."""
    *others, last = slices
    if steps is None:
        return schedule, last
    if others:
        schedule = schedule.fuse(*slices, into=last)
    block = fresh(last.removesuffix("_slice") + "_block", definition)
    return schedule.split(last, steps, outer=block).blocks(block), last


def fresh(name: str, definition: Definition) -> str:
    """An unused name for a new loop."""
    while any(axis.name == name for axis in definition.axes + definition.reduced):
        name += "_"
    return name


def joined(*schedules: Schedule) -> Schedule:
    return Schedule(tuple(directive for schedule in schedules for directive in schedule._directives))


def spare_elements(length: Index, size: int) -> int:
    """The padding that rounds a row up to whole sectors, if it is too odd for the copy engine."""
    odd = length.fixed and length.const * size % VECTOR_BYTES and length.const * size > SECTOR_BYTES
    return -length.const % (SECTOR_BYTES // size) if odd else 0

"""The loops of one thread over its outputs and their taps, ordered so that it loads each element once."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ....ir.expr import Space
from ....ir.index import Var, index
from ....lang.schedule.schedule import Schedule
from ....lower.nests.loops import Loops
from ....lower.nests.scheduling import apply_directive
from ....lower.plan import loop_directives
from ..choices import Goal
from ..fitting import fresh
from ..members import Member
from ..patterns import live

_LONG_ROW = 10  # taps that pay for loading their row, with no help from the next
_LONGEST_RUN = 48


@dataclass(frozen=True)
class Walk:
    """The order in which a thread takes its taps.

    `site` is the loop in which a thread loads a row of its window, and `row` counts what moves inside it.
    """

    schedule: Schedule
    site: str | None
    row: Mapping[Var, int]
    unrolled: Mapping[Var, int]
    rolled: str | None = None  # the innermost loop whose steps are taken one after another


def walk(
    member: Member,
    start: Schedule,
    part: Mapping[Var, int],
    unrolled: Mapping[Var, int],
    sliced: Mapping[Var, int],
    lanes: Collection[Var],
    space: Space,
    goal: Goal,
    first: Mapping[Var, int],
) -> Walk:
    """Orders a thread's taps and outputs.

    `start` has given a thread its `part`. A tap loop takes `unrolled` steps at a time, of a slice or of all.
    The `first` taps go outside the others, so many steps to a batch.
    """
    definition, schedule = member.definition, start
    outputs = [axis for axis in definition.axes if part.get(axis, 1) > 1]
    if not definition.reduced:
        return Walk(schedule, None, dict(part), {})
    if sliced:
        schedule = schedule.slice(**{tap.name: count for tap, count in sliced.items()})
    rolled, whole = [], []
    for tap in sorted(live(definition.reduced), key=lambda tap: tap not in first):
        if unrolled[tap] == sliced.get(tap, tap.extent) and tap not in first:
            whole.append(tap)
        elif unrolled[tap] == 1:
            if 1 < first.get(tap, 1) != tap.extent:
                rolled.append(run_of(tap, member))
                schedule = schedule.split(tap.name, first[tap], outer=rolled[-1])
            rolled.append(tap.name)
        else:
            rolled.append(run_of(tap, member))
            schedule = schedule.split(tap.name, unrolled[tap], outer=rolled[-1])
            whole.append(tap)

    rows: dict[Var, str] = {}
    for axis in (axis for axis in outputs if axis not in lanes):
        dims = [dim for pattern in member.patterns if (dim := pattern.dim_of(axis))]
        taps = [tap for dim in dims for tap, step in dim.taps.items() if abs(step) == dim.divisor == 1]
        if tap_of_axis := next((tap for tap in taps if tap in whole and unrolled[tap] > 1), None):
            rows[axis] = fresh("row" if not rows else f"row{len(rows) + 1}", definition)
            schedule = schedule.slide(axis.name, tap_of_axis.name, into=rows[axis])
            whole.remove(tap_of_axis)

    # The taps of the lanes' own axes stay inside the site, where neighbouring outputs share their elements.
    dims = [dim for pattern in member.patterns for dim in pattern.dims or () if dim.axis in lanes]
    inner = [tap for tap in whole if any(tap in dim.taps for dim in dims)]
    apart = [axis for axis in outputs if axis not in lanes and axis not in rows]
    outer = [*rolled, *_names(tap for tap in whole if tap not in inner), *_names(apart), *rows.values()]
    order = [*outer, *_names(rows), *_names(inner), *_names(axis for axis in outputs if axis in lanes)]
    if [name for name in _serial(member, schedule, part, space, goal) if name in order] != order:
        schedule = schedule.reorder(*order)
    if copied := _names([*(tap for tap, batch in first.items() if batch > 1), *whole]):
        schedule = schedule.unroll(*copied)
    if kept := [name for name in rolled if name not in copied]:
        schedule = schedule.unroll(*kept, by=1)
    row = {axis: part[axis] for axis in outputs if axis in lanes} | {tap: unrolled[tap] for tap in inner}
    return Walk(schedule, outer[-1] if outer else None, row, unrolled, rolled[-1] if rolled else None)


def run_of(tap: Var, member: Member) -> str:
    """The name of the loop over a tap's runs."""
    return fresh(f"{tap.name}_run", member.definition)


def steps_to_unroll(
    member: Member, part: Mapping[Var, int], sliced: Mapping[Var, int], most: int, goal: Goal
) -> dict[Var, int]:
    """The steps to unroll of each tap loop, the innermost first, for about `most` terms in all."""
    counts = member.all_taps(goal) | dict(sliced)
    room = max(most // math.prod(part.values()), 1)
    if math.prod(counts.values()) <= room:
        return counts
    steps: dict[Var, int] = {}
    for tap in _innermost_first(member):
        if counts[tap] <= room and math.prod(steps.values()) < _LONG_ROW:
            steps[tap] = counts[tap]
        elif math.prod(steps.values()) < _LONG_ROW and room >= 8:
            steps[tap] = min(range(8, min(room, _LONGEST_RUN) + 1), key=lambda n: (-counts[tap] % n, -n))
        else:
            steps[tap] = 1
        room //= steps[tap]
    return steps


def _innermost_first(member: Member) -> Sequence[Var]:
    """The tap loops, innermost first, as they lie in memory."""
    moving = [p for p in member.patterns if not p.loops.isdisjoint(member.definition.axes)]
    found = [tap for pattern in moving for dim in reversed(pattern.dims or ()) for tap in dim.taps]
    return list(dict.fromkeys([*found, *reversed(member.definition.reduced)]))


def _serial(member: Member, schedule: Schedule, part: Mapping[Var, int], space: Space, goal: Goal) -> list[str]:
    shape = [index(2 * part.get(axis, 1)) for axis in member.definition.axes]
    loops = Loops(member.definition, shape, space, goal.arch)
    for directive in loop_directives(schedule):
        apply_directive(loops, directive)
    return [loop.name for loop in loops.serial]


def _names(loops: Iterable[Var]) -> list[str]:
    return [loop.name for loop in loops]

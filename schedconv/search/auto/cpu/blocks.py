"""The block of registers in which a core computes a stencil, and the cycles that each vector of it takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ....ir.hardware import round_up
from ....ir.index import Var
from ....lang.schedule.schedule import Schedule
from ..choices import Goal
from ..fitting import by_name, even_part, fresh
from ..patterns import live
from ..stencils.stencil import Source, Stencil
from . import pace

_MOST_UNROLLED = 1000
_FEW_TAPS = 9
_MOST_VECTORS = 8


@dataclass(frozen=True)
class Block:
    """`part` outputs along each axis, with the `run` of the last ones in lanes. Its rows may `slide` over a tap."""

    stencil: Stencil
    lanes: int
    run: tuple[Var, ...]
    part: Mapping[Var, int]
    slide: tuple[Var, Var] | None = None
    unrolled: tuple[Var, ...] = ()
    cycles: float = field(default=0, compare=False)

    @property
    def vectors(self) -> int:
        """The vectors along the run. With none, its threads are the lanes."""
        return math.prod(self.part.get(axis, 1) for axis in self.run) // self.lanes


def block_of(stencil: Stencil, goal: Goal, rows: int | None = None, vectors: int | None = None) -> Block:
    """The stencil's block of registers. Unless given, its `rows` and `vectors` are as many as fit."""
    definition, lanes = stencil.definition, pace.lanes_for(stencil.definition, goal.arch)
    *others, last = live(stencil.axes) or stencil.axes
    merged = stencil.merged and all(_step(source, others[-1], -2) in (0, 1) for source in stencil.sources)
    run, others = ((others[-1], last), others[:-1]) if merged else ((last,), others)
    part = {axis: stencil.periods.get(axis, 1) for axis in others if stencil.periods.get(axis, 1) <= 4}
    # A few channels or planes share the reads that they have in common, and the work on those.
    common = [loops for source in stencil.sources if last in (loops := source.reads.loops | source.led_by)]
    short = (axis for axis in others if axis.extent.range[1] <= _MOST_VECTORS and not stencil.taps)
    part |= {axis: goal.length(axis) for axis in short if any(axis not in loops for loops in common)}
    if not stencil.taps:
        return _costed(Block(stencil, lanes, run, part))

    room, slide = pace.accumulators(definition, goal.arch), _sliding(stencil, others)
    own_weights = any(
        last in s.reads.loops and slide and slide[0] not in s.reads.loops for s in stencil.sources if s.in_terms
    )
    # The rows share the offsets of a gather.
    own_weights |= bool(others) and any(s.in_terms and gathers(s, run) for s in stencil.sources)
    channels = last.extent.const if merged else 1
    unit = channels // math.gcd(channels, lanes)  # vectors that hold whole pixels
    widest = 1 if own_weights else min(room // 3, 4) if slide else min(room, _MOST_VECTORS)
    length = -(-goal.points(run) // lanes)
    known = goal.knows(*run) and length < 8 * widest
    if known and goal.points(run) % lanes:  # the last block needs another before it, to move back into
        widest = min(range(1, max(min(widest, length - 1), 1) + 1), key=lambda n: (round_up(length, n), -n))
    vectors = vectors or (even_part(length, widest) if known else widest)
    vectors = max(vectors // unit, 1) * unit
    if row := slide[0] if slide else others[-1] if others else None:
        count = stencil.taps[slide[1]] if slide else 1
        most = max(min(room // vectors, _MOST_VECTORS) if slide else pace.IN_FLIGHT // vectors, 1)
        while most > 1 and (count + 2 * most) * most * vectors > _MOST_UNROLLED:
            most -= 1
        rows = rows or (even_part(goal.length(row), most) if goal.knows(row) else most)
        part[row], slide = round_up(rows, part.get(row, 1)), slide if rows > 1 else None
    part |= {run[0]: vectors * lanes // channels} | ({last: channels} if merged else {})
    if lanes > goal.length(last) > 1 and not merged and goal.knows(last):
        part[last] = goal.length(last)
    few = math.prod(stencil.taps.values()) <= _FEW_TAPS and not slide and all(t.extent.fixed for t in stencil.taps)
    return _costed(Block(stencil, lanes, run, part, slide, tuple(live(stencil.taps)) * few))


def _sliding(stencil: Stencil, axes: list[Var]) -> tuple[Var, Var] | None:
    """The last axis along which outputs share what they read, with the tap that moves their window."""
    for axis in reversed(axes):
        dims = (pattern.dim_of(axis) for pattern in stencil.member.patterns if pattern.in_terms)
        for dim in (dim for dim in dims if dim and dim.divisor == 1 and axis not in stencil.periods):
            for tap, spacing in dim.taps.items():
                if tap.extent.fixed and abs(spacing) == 1 and tap.extent.const > abs(dim.stride):
                    return axis, tap
    return None


def _step(source: Source, axis: Var, d: int) -> int | None:
    """How far a read moves along this dimension in a step of the axis. None if it moves unevenly, or along another."""
    if axis not in source.reads.loops:
        return 0
    moving = [n for n, course in enumerate(source.reads.courses, -len(source.reads.courses)) if axis in course.symbols]
    ones = all(extent == 1 for extent in source.tensor.shape[moving[0] :][1:]) and d == -1
    return source.reads.courses[moving[0]].terms.get(axis) if moving == [d] or (ones and len(moving) == 1) else None


def gathers(source: Source, run: tuple[Var, ...]) -> bool:
    """Whether the lanes read elements that are neither one and the same nor side by side."""
    steps = {_step(source, axis, d) for d, axis in enumerate(run, -len(run))}
    return not source.led_by.isdisjoint(run) or steps not in ({0}, {1})


def _costed(block: Block) -> Block:
    stencil, terms = block.stencil, math.prod(block.stencil.taps.values())
    operations = terms * stencil.step_instructions + sum(
        each.instructions * len(each.each.offsets) * (terms if in_terms else 1)
        for in_terms, work in stencil.work.items()
        for each in work
    )
    loads = 0.0
    for source in stencil.sources:
        count = float(len(source.reads.offsets) * (terms if source.in_terms else 1))
        if block.slide and block.slide[0] in source.reads.loops:
            rows, taps = block.part[block.slide[0]], stencil.taps[block.slide[1]]
            count *= min((rows + taps - 1) / (rows * taps), 1)
        same = (source.reads.loops | source.led_by).isdisjoint(block.run)
        loads += count * (
            block.lanes * pace.GATHERED_LANE if gathers(source, block.run) else pace.LOAD / (4 if same else 1)
        )
    cycles = max(operations / pace.OPERATIONS, loads) + pace.STORE * len(stencil.definition.outputs)
    return Block(stencil, block.lanes, block.run, block.part, block.slide, block.unrolled, cycles)


def block_schedule(block: Block, start: Schedule, first: tuple[Var, ...] = ()) -> Schedule:
    """The directives of the block, for a Func whose loops are bound to threads. The `first` taps go outermost."""
    stencil = block.stencil
    if not (part := by_name(block.part, stencil.axes)):
        return start
    schedule, run = start.per_thread(**part), [axis.name for axis in block.run if axis.name in part]
    if len(run) > 1:
        schedule, run = schedule.fuse(*run, into=(name := fresh("run", stencil.definition))), [name]
    schedule = schedule.vectorize(*run) if run else schedule
    slide = block.slide if block.slide and block.slide[1] not in first else None
    taps = sorted(stencil.taps, key=lambda tap: (tap not in first, slide is not None and tap is slide[1]))
    if taps != list(stencil.taps):
        schedule = schedule.reorder(*(tap.name for tap in taps))
    if slide:
        row = slide[0].name
        rest = [name for name in part if name != row and all(name != axis.name for axis in block.run)]
        # The rows that share a vector come last, so that it takes only one register.
        schedule = schedule.reorder(row, *rest, *run) if rest else schedule
        schedule = schedule.slide(row, slide[1].name, into=fresh("row", stencil.definition))
        return schedule.reorder(*run, row) if run and block.vectors > block.part[slide[0]] else schedule
    unrolled = [tap.name for tap in block.unrolled if tap not in first]
    return schedule.unroll(*unrolled) if unrolled else schedule

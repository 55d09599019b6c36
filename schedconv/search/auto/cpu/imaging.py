"""A CPU's rules for recurrences, scatters and ranks."""

import math

from ....ir import expr as ir
from ....ir.hardware import KB
from ....ir.index import Var
from ....ir.ops import is_float
from ....lang.algorithm.conditions import count_of
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Goal
from ..fitting import by_name, ceil_div, even_part, fresh, last_where, per_thread, tiled
from ..members import FEW_CHANNELS, Member
from ..patterns import live
from ..ranks import Part, parts_of, windowed_axes, windows_of
from ..recurrences import lines_of, streamed
from ..scatters import bins_of
from . import pace

_STRIP = 512  # elements of a row, whose states stay in the first cache
_FEW_OPERATIONS = 4  # of a step, which take less time than to gather its lanes
_INTERLEAVED, _GATHERED, _SLICE = 4, 8, 64  # more lines at once than these would fall into one set of the cache
_TERMS_OF_A_TASK, _TERMS_A_BIN = 1 << 18, 64
_BIN_BYTES = 512 * KB
_ROWS, _FEW_TAPS, _ROW_BYTES = (1, 2, 4, 8), 100, 8 * KB
_SHORT_NETWORK, _LONG_NETWORK = 1500, 8000  # steps, past which it spills, and past which it is a loop


def recurrence_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    definition, goal = member.definition, goal.for_arrays([member.func])
    along, across = lines_of(definition)
    after = live(definition.axes[definition.axes.index(along) + 1 :])
    if not across:
        return Schedule()
    if goal.points(after) > FEW_CHANNELS:  # the lanes run along a strip, which moves row by row
        run = after[-2:] if after[-1].extent.range[1] <= FEW_CHANNELS else after[-1:]
        channels, lanes = goal.points(run[1:]), pace.lanes_for(definition, goal.arch)
        most = choices.pick("strip", _STRIP, (128, 256, 1024)) // channels
        width = even_part(goal.length(run[0]), most, lanes) if goal.length(run[0]) > lanes else goal.length(run[0])
        tile = {run[0].name: width} | {axis.name: channels for axis in run[1:]}
        schedule, name = Schedule().tile(**tile).per_thread(**tile), fresh("run", definition)
        return schedule.fuse(*tile, into=name).vectorize(name) if run[1:] else schedule.vectorize(run[0].name)
    whole, rows = {axis: goal.length(axis) for axis in after}, [axis for axis in across if axis not in after]
    operations = sum(isinstance(node, ir.Op) for root in definition.exprs for node in ir.nodes(root))
    sources = streamed(member, along, rows)
    if not (rows and choices.pick("lanes", operations > _FEW_OPERATIONS and goal.length(rows[-1]) > 4, (False, True))):
        whole |= {axis: min(ceil_div(_INTERLEAVED, math.prod(whole.values())), goal.length(axis)) for axis in rows[-1:]}
        part = by_name(whole, across) or {across[-1].name: 1}
        return Schedule().tile(**part).per_thread(**part)
    schedule = Schedule().tile(**{rows[-1].name: _GATHERED} | by_name(whole, after))
    schedule = per_thread(schedule, by_name(whole, after))
    schedule = schedule.slice(**{along.name: _SLICE})
    for source in sources:
        order = last_where([dim.axis is rows[-1] for dim in source.dims or ()])
        schedule = schedule.stage(source.tensor.name, "shared", order=order)
    return schedule


def scatter_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    """The lanes work out where their terms go, and then bring them in one by one."""
    definition, goal = member.definition, goal.for_arrays([member.func, *(p.tensor for p in member.patterns)])
    (axes, others, size), loops = bins_of(definition), live(definition.reduced)
    terms, lanes = goal.points(loops), goal.arch.simd_bytes // 4
    if others and goal.length(others[-1]) >= lanes and count_of(axes) <= pace.accumulators(definition, goal.arch):
        return _few_bins(member, axes, others, goal)
    nodes = [node for each in definition.reductions for node in ir.nodes(each.term)]
    computes = (
        any(is_float(node.dtype) for node in nodes) or sum(isinstance(n, ir.Op) for n in nodes) > 2 * _FEW_OPERATIONS
    )
    shares = bool(loops) and goal.length(loops[-1]) >= 4 * lanes and choices.pick("lanes", computes, (False, True))
    fits = size * (lanes if shares and not definition.is_exact else 1) <= _BIN_BYTES
    schedule = Schedule().scatter(*(axis.name for axis in axes), bins="shared" if fits else "global")
    if others and fits and not shares and goal.length(others[-1]) > FEW_CHANNELS and size * lanes <= _BIN_BYTES:
        schedule = schedule.tile(**{others[-1].name: lanes})
    elif others:
        schedule = schedule.blocks(*(axis.name for axis in others))
    each = max(_TERMS_OF_A_TASK, int(count_of(axes)) * _TERMS_A_BIN) if fits else terms
    if terms >= 4 * each and goal.points(others) < 16:
        block, steps = fresh(f"{loops[0].name}_block", definition), max(goal.length(loops[0]) * each // terms, 1)
        schedule = schedule.split(loops[0].name, ceil_div(steps, lanes) * lanes, outer=block).blocks(block)
    if shares:
        step = fresh(f"{loops[-1].name}_step", definition)
        return schedule.split(loops[-1].name, lanes, outer=step).threads(loops[-1].name)
    return schedule.unroll(loops[-1].name, by=4) if loops else schedule


def _few_bins(member: Member, axes: list[Var], others: list[Var], goal: Goal) -> Schedule:
    """A schedule in which each bin is a vector of outputs that tests every term, which beats going lane by lane."""
    definition, taps, lanes = member.definition, member.all_taps(goal), pace.lanes_for(member.definition, goal.arch)
    part = {axis: int(axis.extent.range[1]) for axis in axes}
    for axis in others[:-1]:
        if axis.extent.range[1] * math.prod(part.values()) <= pace.accumulators(definition, goal.arch):
            part[axis] = goal.length(axis)
    tile = part | {others[-1]: _GATHERED * lanes}
    schedule = tiled(Schedule(), definition.axes, tile).per_thread(
        **by_name(part | {others[-1]: lanes}, definition.axes)
    )
    return _staged(schedule.vectorize(others[-1].name), member, tile | taps)


def _staged(schedule: Schedule, member: Member, counts: dict[Var, int], last: Var | None = None) -> Schedule:
    fixed = all(tap.extent.fixed for tap in member.definition.reduced)
    for source in windows_of(member):
        if fixed and source.elements(counts) * source.size <= pace.THIRD_CACHE:
            order = last_where([dim.axis is last for dim in source.dims or ()]) if last else None
            schedule = schedule.stage(source.tensor.name, "shared", order=order)
    return schedule


def rank_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    """The lanes run along the rows, and some rows share a network. A long one pays for lanes that lie further apart."""
    definition, goal = member.definition, goal.for_arrays([member.func])
    axes, taps, windowed = live(definition.axes) or definition.axes, member.all_taps(goal), windowed_axes(member)
    run = axes[-2:] if axes[-1].extent.range[1] <= FEW_CHANNELS else axes[-1:]
    across = run[1:] if run[-1] in windowed else []  # channels that the window spans, which the stage puts in planes
    rows, dtype = [axis for axis in windowed if axis not in run], definition.reductions[0].dtype
    run = run[:1] if across else run
    lanes = goal.arch.simd_bytes // max(dtype.itemsize, 4 * is_float(dtype))

    def cycles(part: Part) -> float:
        steps, apart = len(part.network.steps), part.counts.get(run[0], 1) > 1
        pace_of = 1 / pace.OPERATIONS if steps < _SHORT_NETWORK else 1 if steps < _LONG_NETWORK else 2
        return (
            steps * pace_of / lanes + (part.network.inputs + part.outputs) * (1 if apart else 1 / lanes)
        ) / part.outputs

    many = math.prod(taps.values()) > _FEW_TAPS
    options: dict[Var, tuple[int, ...]] = {axis: _ROWS[-2:] if many else _ROWS for axis in rows[-1:]}
    options |= {run[0]: (1, 4) if rows else (1, 16, 64)} if many or not rows else {}
    best = min(parts_of(member, options, goal), key=cycles, default=None)
    part = {a: choices.pick(f"{a.name} a network", n, options[a]) for a, n in (best.counts if best else {}).items()}
    channels, apart = goal.points(run[1:]), part.get(run[0], 1) > 1
    lanes = lanes if best else 4 * goal.arch.simd_bytes // max(dtype.itemsize, 4)
    unit = part[run[0]] * lanes if apart else min(lanes // math.gcd(channels, lanes), goal.length(run[0]))
    part |= {} if apart else {run[0]: unit} | {axis: channels for axis in run[1:]}
    tile = {axis: even_part(goal.length(axis), 16 if axis is rows[-1] else 4, part.get(axis, 1)) for axis in rows}
    width = choices.pick("width", _ROW_BYTES, (_ROW_BYTES // 4, _ROW_BYTES // 2)) // (dtype.itemsize * channels)
    tile |= {axis: goal.length(axis) for axis in (*run[1:], *across)}
    tile[run[0]] = even_part(goal.length(run[0]), width // (4 if rows[1:] else 1), unit)
    schedule, names = tiled(Schedule(), definition.axes, tile), [] if apart else list(by_name(part, run))
    schedule = per_thread(schedule, by_name(part, axes))
    if names[1:]:
        schedule, names = schedule.fuse(*names, into=(name := fresh("run", definition))), [name]
    return _staged(schedule.vectorize(*names) if names else schedule, member, tile | taps, run[0] if across else None)

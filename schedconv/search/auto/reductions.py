"""Long reductions, such as a row's sum or a matrix times a vector: threads and blocks share each."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ...ir.expr import Buffer
from ...ir.hardware import VECTOR_BYTES, WARP
from ...ir.index import Div, Var
from ...lang.algorithm.pipeline import Definition, Pipeline
from ...lang.schedule.schedule import Schedule
from ...transforms.join import Nests
from .choices import Choices, Goal
from .fitting import ceil_div, even_part, fresh
from .members import Member
from .patterns import Pattern, live, patterns_of
from .together import is_pointwise

_BUSY_THREADS = 1024  # of a multiprocessor
_FILLING_OUTPUTS = 256  # that give one enough to do, at a thread each
_BLOCK_THREADS = 256
_SHORTEST = 32
_NARROW = 8  # threads, whose vectors make a line of the cache
_LANES = 8, 16, 32, 64, 128, 256, 512, 1024
_FEWEST_PARTS = 4
_PART_STEPS, _OPEN_STEPS, _STEPS_WORTH_A_LAUNCH = 8, 32, 64  # of one thread


def is_long_reduction(member: Member, goal: Goal) -> bool:
    """Whether it has many terms, and either no window or too few outputs for a stencil.

    Those are fewer than the terms, or than would fill the chip if the windows share no element, as a group norm's.
    """
    steps, outputs = goal.points(member.definition.reduced), goal.points(member.definition.axes)
    if steps < _SHORTEST or not any(pattern.in_terms for pattern in member.patterns):
        return False
    windows, resamples = [dim for pattern in member.patterns for dim in pattern.windows], _resamples(member)
    if not (resamples or any(dim.taps for dim in windows)):
        return True
    apart = not resamples and all(dim.elements(member.all_taps(goal)) <= dim.stride for dim in windows)
    few = steps > 2 * outputs or (apart and outputs < goal.multiprocessors * _FILLING_OUTPUTS)
    return few and goal.knows(*member.definition.reduced)


def _resamples(member: Member) -> bool:
    """Whether it has a window that moves unevenly, and so fills no box."""
    positions = (at for p in member.patterns if p.dims is None for read in p.reads for at in read.indices)
    uneven = (at.symbols for at in positions if any(isinstance(atom, Div) for atom in at.terms))
    axes, taps = member.definition.axes, member.definition.reduced
    return any(not (own.isdisjoint(axes) or own.isdisjoint(taps)) for own in uneven)


def siblings(members: Sequence[Member], among: Sequence[Member], pipeline: Pipeline) -> Iterator[tuple[Member, ...]]:
    """Groups of long reductions that one pass can make, with the pointwise Funcs that follow from their results.

    Each starts with their joint nest.
    """
    nests, left = Nests({member.func: member.definition for member in members}), list(among)
    followers = [m for m in members if m.func is not pipeline.output and is_pointwise(m) and not m.beside]
    arrays = {member: _summed(member) for member in among}
    while left:
        group = [host := left.pop(max(range(len(left)), key=lambda n: (len(arrays[left[n]]), n)))]
        for other in [other for other in left if arrays[other] <= arrays[host] and other.func is not pipeline.output]:
            if nests.join(host.func, other.func):
                group.append(left.pop(left.index(other)))
        for other in followers[:]:
            if not {*nests.funcs[host.func].outputs}.isdisjoint(other.definition.tensors) and nests.join(
                host.func, other.func
            ):
                group.append(followers.pop(followers.index(other)))
        if group[1:]:
            yield Member(nests.funcs[host.func], patterns_of(nests.funcs[host.func])), *group


def _summed(member: Member) -> set[Buffer]:
    return {p.tensor for p in member.patterns if p.in_terms and not p.loops.isdisjoint(member.definition.reduced)}


def siblings_schedule(group: Sequence[Member], goal: Goal, choices: Choices) -> Schedule:
    joint, host, *guests = group
    schedule = reduction_schedule(joint, goal, choices)
    for guest in guests:
        schedule = schedule.on(guest.func.name).compute_with(host.func.name)
    return schedule


def reduction_schedule(member: Member, goal: Goal, choices: Choices) -> Schedule:
    """The terms go to the lanes in turn. A thread loads vectors: of terms, or of outputs if those lie side by side."""
    definition = member.definition
    lengths = {loop: goal.length(loop) for loop in definition.axes + definition.reduced}
    summed = [pattern for pattern in member.patterns if pattern.in_terms]
    largest = max(summed, key=lambda pattern: math.prod(lengths.get(loop, 1) for loop in pattern.loops))
    loops, outputs = live(definition.reduced), math.prod(lengths[axis] for axis in definition.axes)
    terms, row, widest = goal.points(loops), _row_of_outputs(largest, definition), VECTOR_BYTES // largest.size
    wanted = goal.multiprocessors * _BUSY_THREADS // outputs

    if row is None:
        vector, each = vector_for(loops, min(widest, _power_of_two(terms // WARP)), goal), 1
        most = max(_power_of_two(wanted), WARP if terms < 4096 else 128)
        lanes, width = choices.pick("lanes", min(_power_of_two(terms // vector // 2), most, 1024), _LANES), 1
    else:  # neighbouring outputs read neighbours, so they stay side by side
        vector = 1
        many = outputs * terms >= goal.multiprocessors * _BUSY_THREADS * _FEWEST_PARTS * widest
        each = choices.pick("outputs", math.gcd(widest, lengths[row]) if many else 1, (1, 2, 4, 8))
        # Where the outputs are few, a narrower block has more threads for each.
        width = min(ceil_div(lengths[row], each), _NARROW if each > 1 and wanted * each > _NARROW else WARP)
        lanes = _power_of_two(min(wanted * each, terms // 4, _BLOCK_THREADS // width if each > 1 else WARP))
        lanes = choices.pick("sharers", lanes, (1, 2, 4, 8, 16, 32))
        width = even_part(ceil_div(lengths[row], each), max(width, _BLOCK_THREADS // lanes))
    schedule, lane, step = in_vectors(loops, vector, definition)
    if steps := _steps_of_a_block(member, lanes, vector, each, goal.for_arrays([largest.tensor]), choices):
        block = fresh(f"{loops[-1].name}_block", definition)
        schedule = schedule.split(lane, steps * lanes, outer=block).blocks(block)
    schedule = schedule.split(lane, lanes, outer=step).threads(lane)
    schedule = schedule.unroll(
        step, by=choices.pick("unroll", 8 if each > 1 and len(_summed(member)) == 1 else 4, (1, 2, 4, 8))
    )
    if row is None:
        return with_vector_loads(schedule, summed if vector > 1 else (), loops[-1], step)
    schedule = schedule.tile(**{row.name: width * each})
    return with_vector_loads(schedule.per_thread(**{row.name: each}), summed, row, step) if each > 1 else schedule


def vector_for(loops: Sequence[Var], most: int, goal: Goal) -> int:
    """The steps of the last loop that a thread takes at once. Among others, its rows must be whole vectors."""
    return math.gcd(most, goal.length(loops[-1]) if goal.knows(loops[-1]) else 1) if loops[1:] else most


def in_vectors(loops: Sequence[Var], vector: int, definition: Definition) -> tuple[Schedule, str, str]:
    """Makes one loop over the vectors of these. It gives that loop's name, and one for the steps of its threads."""
    (*outer, last), schedule = (loop.name for loop in loops), Schedule()
    lane = fresh(f"{last}_lane", definition) if vector > 1 or outer else last
    if vector > 1:
        schedule = schedule.split(last, vector, outer=lane)
    if outer:
        schedule = schedule.fuse(*outer, lane if vector > 1 else last, into=lane)
    return schedule, lane, fresh(f"{last}_step", definition)


def with_vector_loads(schedule: Schedule, patterns: Iterable[Pattern], loop: Var, step: str) -> Schedule:
    """Stages in registers, in each step, the tensors whose rows lie along the loop."""
    for pattern in patterns:
        if pattern.dims and pattern.at_one_place and pattern.reads[0].indices[-1].terms.get(loop) == 1:
            schedule = schedule.stage(pattern.tensor.name, "registers", at=step)
    return schedule


def _steps_of_a_block(member: Member, lanes: int, vector: int, each: int, goal: Goal, choices: Choices) -> int | None:
    """The steps that a block takes, or None for all. Blocks share them where the chip would be idle."""
    threads = lanes * goal.points(member.definition.axes) // each
    steps = ceil_div(goal.points(member.definition.reduced), lanes * vector)
    parts = min(goal.multiprocessors * (2 if each == 1 else 1) * _BUSY_THREADS // max(threads, 1), steps // _PART_STEPS)
    usual = parts if parts >= _FEWEST_PARTS and steps >= _STEPS_WORTH_A_LAUNCH else 1
    parts = choices.pick("parts", usual, (1, *(max(parts * n // 2, 1) for n in (1, 2, 4, 8))))
    if parts <= 1:
        return None
    own = ceil_div(steps, parts)
    if not all(loop.extent.fixed for loop in member.definition.reduced):
        return min(own, _OPEN_STEPS)  # a block runs through all of its steps, however few terms a call has
    # With no dead steps there are no tests, and the loads of several steps are in flight together.
    even = (n for n in range(ceil_div(2 * own, 3), 3 * own // 2 + 1) if steps % n == 0)
    return min(even, key=lambda n: abs(n - own), default=own)


def _row_of_outputs(pattern: Pattern, definition: Definition) -> Var | None:
    """The axis that runs along the tensor's rows, or None if the terms do."""
    moving = [position for position in pattern.reads[0].indices if not position.fixed]
    if not (moving and definition.axes) or not moving[-1].symbols.isdisjoint(definition.reduced):
        return None
    return next((axis for axis in reversed(definition.axes) if axis in moving[-1].symbols), definition.axes[-1])


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1

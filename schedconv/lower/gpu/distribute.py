"""Shares out the points of a phase or a copy among threads."""

import math
from collections.abc import Sequence

from ...ir.bounds import Predicates, equal, less, unproven
from ...ir.hardware import WARP
from ...ir.index import Index, Var, index, unflatten
from ...ir.stmt import FULLY, Body, For, Let, ThreadFor, guarded

_MOST_UNROLLED_ROUNDS = 96
_UNROLL = 4  # for a copy of more rounds
_SPARE_ROUNDS = 1.5  # times the fewest, that a copy may take to do without a division in each


def counts_of(variables: Sequence[Var]) -> list[int]:
    return [-(-var.extent.const // var.step) for var in variables]


def _lets(variables: Sequence[Var], point: Index) -> Body:
    return tuple(Let(var, value * var.step) for var, value in zip(variables, unflatten(point, counts_of(variables))))


def _below(value: Index, limit: int) -> Predicates:
    return unproven([equal(value, 0) if limit == 1 else less(value, limit)])


def distribute(phase: ThreadFor, thread: Index, threads: int) -> Body:
    points = math.prod(counts_of(phase.vars))
    if points <= threads or phase.unroll is None:
        return _strided(phase.vars, thread, threads, phase.body, None)

    # A copy lays the threads out in rows, so that from round to round an address moves by a constant.
    *outer, last = phase.vars
    rows, columns = math.prod(counts_of(outer)), counts_of([last])[0]

    def rounds(across: int) -> int:
        return -(-columns // across) * -(-rows // (threads // across))

    across = min((n for n in (columns, threads, *range(WARP, threads, WARP)) if n <= threads), key=rounds)
    down = threads // across
    groups, shares = [outer], [down]
    if len(outer) > 1:
        needed, apart = _share(counts_of(outer), down)
        if needed <= _SPARE_ROUNDS * -(-rows // down):
            groups, shares = [[var] for var in outer], apart
    groups, shares = [*groups, [last]], [*shares, across]
    whole = next((n for n, share in enumerate(shares) if share > 1), len(shares))  # axes that every thread walks
    axes = list(zip(groups, [index(0)] * whole + unflatten(thread, shares[whole:]), shares))
    trips = [-(-math.prod(counts_of(group)) // share) for group, _, share in axes]
    body = phase.body
    if phase.unroll == FULLY and math.prod(trips) <= _MOST_UNROLLED_ROUNDS:
        for group, start, share in reversed(axes):
            body = _unrolled(group, f"first_{group[0].name if len(group) == 1 else 'row'}", start, share, body)
    else:
        # The axis of the most rounds goes innermost, so that the folds of the others are made seldom.
        for n, axis in enumerate(sorted(range(len(axes)), key=lambda axis: -trips[axis])):
            body = _strided(*axes[axis], body, None if n else phase.unroll or _UNROLL)
    return guarded(_below(thread, math.prod(shares)), body)


def _share(counts: Sequence[int], threads: int) -> tuple[int, list[int]]:
    """The fewest rounds in which each axis has threads of its own, and those threads."""
    if len(counts) == 1:
        return -(-counts[0] // threads), [min(counts[0], threads)]
    choices = []
    for trips in {-(-counts[0] // first) for first in range(1, min(counts[0], threads) + 1)}:
        first = -(-counts[0] // trips)
        rounds, rest = _share(counts[1:], threads // first)
        choices.append((rounds * trips, [first, *rest]))
    return min(choices)


def _strided(variables: Sequence[Var], start: Index, step: int, body: Body, unroll: int | None) -> Body:
    """The loop in which a thread takes every `step`th point from `start` on."""
    points = math.prod(counts_of(variables))
    if points <= step:
        return guarded(_below(start, points), _lets(variables, start) + body)
    unroll = unroll if unroll and points >= unroll * step else None
    if len(variables) == 1:
        return (For(variables[0], body, unroll, start * variables[0].step, step * variables[0].step),)
    element = Var("element", index(points))
    return (For(element, _lets(variables, index(element)) + body, unroll, start, step),)


def _unrolled(variables: Sequence[Var], name: str, start: Index, step: int, body: Body) -> Body:
    """The same, with a count of rounds that the compiler can see."""
    points = math.prod(counts_of(variables))
    if step == 1 and len(variables) == 1:
        return (For(variables[0], body, FULLY),)
    first = Var(name, index(points), step)
    return (
        For(first, guarded(_below(index(first) + start, points), _lets(variables, index(first) + start) + body), FULLY),
    )

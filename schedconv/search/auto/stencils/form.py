"""The roles of a stencil's axes, and the outputs that one thread takes along each."""

import math
from collections.abc import Sequence

from ....ir.hardware import VECTOR_BYTES
from ....ir.index import Var
from ..choices import Choices, Goal
from ..fitting import can_vectorize, fitted
from ..groups import Member, halos_of
from ..patterns import live

MOST_TERMS = 2100  # of a thread, unrolled: more would overflow the instruction cache
_MOST_CHANNELS = 4  # that a thread takes whole, as those of a colour image
_LIGHT_WORK = 64  # terms an output, up to which memory is the bound


class StencilForm:
    """A thread's outputs along the `lanes` share one row of its window, and it slides along the `rows`.

    The last axis is always a lane. If it holds channels, so is the axis of the pixels before it. A few channels are
    `merged` with their pixels into one run of memory, and many are `deep`.
    """

    def __init__(self, group: Sequence[Member], goal: Goal) -> None:
        self.group, self.goal, self.halos = group, goal, halos_of(group, goal)
        definition, halos = group[0].definition, self.halos
        *others, last = self.axes = live(definition.axes) or list(definition.axes)
        windows = [axis for axis in self.axes if halos[axis]]
        self.merged = bool(others) and last.extent.fixed and last.extent.const <= _MOST_CHANNELS and not halos[last]
        self.deep = not self.merged and not halos[last] and len(windows) > 1
        self.lanes = [others[-1], last] if self.merged else [windows[-1], last] if self.deep else [last]
        self.along = others[-1] if self.merged else last  # where neighbouring threads lie
        self.tall = [axis for axis in windows if axis is not self.along]
        self.rows = [a for a in windows if a not in self.lanes][-2:] or [a for a in others if a not in self.lanes][-1:]

        taps = [math.prod(member.all_taps(goal).values()) for member in group]
        self.taps, self.light = max(taps), sum(taps) <= _LIGHT_WORK
        self.own_weights = self.deep and sum(pattern.in_terms for pattern in group[0].patterns) > 1
        outside = [p for member in group for p in member.patterns if all(p.tensor is not m.func for m in group)]
        main = max(outside, key=lambda p: (len(p.windows), sum(bool(d.axis) for d in p.dims or ())), default=None)
        dim = main.dim_of(self.along) if main else None
        self.size, self.stride = main.size if main else 1, abs(dim.stride) if dim else 1


def choose_part(form: StencilForm, choices: Choices) -> dict[Var, int]:
    part = dict.fromkeys(form.axes, 1) | (_deep_part(form) if form.deep else _flat_part(form))
    for axis in (*form.rows, *(form.lanes[:1] if form.merged else form.lanes)):
        name = f"{axis.name} a thread"
        if axis is form.along:
            part[axis] = choices.pick(name, part[axis], (1, 2, 4, 6, 8, 12, 16))
        else:
            part[axis] = choices.pick(name, fitted(axis, part[axis], form.goal), (1, 2, 3, 4, 6, 7, 8, 12, 16))
    return part


def _flat_part(form: StencilForm) -> dict[Var, int]:
    x, taps, root = form.along, form.taps, form.group[0]
    size = max(form.size, root.func.dtype.itemsize)
    total_size = max([4, *(r.term.dtype.itemsize for member in form.group for r in member.definition.reductions)])
    one_total = len(root.definition.reductions) < 2

    # A vector for each thread. Narrow elements make that many outputs, which only a short filter can afford.
    most = 32 // total_size if taps <= 9 and form.goal.length(x) >= 256 else 4
    columns = max(min(VECTOR_BYTES // size, most) // form.stride // (1 if one_total else 2), 1)
    tall = [axis for axis in form.rows if form.halos[axis]]
    if len(tall) == 2:
        rows = [2, 4 if taps <= 32 else 2]
    elif tall:  # a filter along the columns alone gains only by sliding
        separable = (len(form.group) > 1 and taps > 3) or not form.halos[x]
        rows = [8 if separable and total_size == 4 and one_total and not form.merged else 4]
    else:
        rows = [2 if size * columns < VECTOR_BYTES else 1] * len(form.rows)

    if form.merged:
        channels = form.lanes[1].extent.const
        return dict(zip(form.rows, rows)) | {x: 4 if channels * total_size < 16 else 2, form.lanes[1]: channels}
    if form.halos[x] >= 12 and (taps * columns * math.prod(rows) > MOST_TERMS or (not tall and taps >= 32)):
        # A long row of taps wants many columns. Threads that lie an odd number of vectors apart meet in no bank.
        columns *= 5 if not tall and 3 * taps * columns > MOST_TERMS else 3
        if MOST_TERMS / 4 < (form.halos[x] + 1) * columns <= MOST_TERMS / 2:  # so that the whole row is unrolled
            rows = [min(count, 2) for count in rows]
    elif not can_vectorize(x) and taps <= 25:  # single elements are stored well only by neighbouring threads
        columns, rows = 1, [2 * count for count in rows]
    return dict(zip(form.rows, rows)) | {x: columns}


def _deep_part(form: StencilForm) -> dict[Var, int]:
    """A thread that holds its channels' own weights takes few channels and many pixels."""
    x, channels = form.lanes
    if not form.own_weights:
        staged = form.halos[x] >= form.stride and form.size == 2  # then more threads gain more than wider loads
        return {form.rows[-1]: 2, x: 2, channels: 2 if staged else min(VECTOR_BYTES // form.size, 8)}
    rows, columns = (7, 2) if form.halos[x] <= 2 else (4, 4)
    return {form.rows[-1]: rows, x: columns, channels: 2}

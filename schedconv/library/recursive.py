"""Recursive filters: a cascade of recurrences along each line, or along the pieces of a long one side by side."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import schedconv as sc

from ..ir.expr import DType
from ..ir.ops import complex_type, real_type
from ..lang.algorithm.constants import numbers_of
from ..lang.algorithm.types import floating
from .parts import Source, Then, along, axes_of, axis_number, define, replaced, unused_name

PIECE = 520  # no power of two, or the pieces would fall into the same sets of a cache
_RADIX = 16
_LONGEST = 1 << 40  # that a line may turn out to be
_MOST_WRITTEN = 16  # taps of a numerator, past which it is a filter of its own
Start: TypeAlias = Callable[[int, Sequence[sc.Expr]], sc.Expr]  # what a section adds to a point, from its first state


class Cascade(NamedTuple):
    """A row of `b` and of `a` for each section, whose `a[0]` is 1. To run in pieces it has the arrays of `tables`."""

    b: Source
    a: Source
    gains: Source | None = None
    powers: Source | None = None


def iir(
    values: Source,
    sos: Any,
    axis: int = -1,
    *,
    reverse: bool = False,
    pieces: bool = False,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Filters by second-order sections, each a row of b0, b1, b2, a0, a1, a2, from rest.

    Where lines are few and long, their `pieces` can run in parallel, which rounds a little differently.
    """
    d, name, result = axis_number(axis, values), name or unused_name("iir", values), floating(values.dtype)
    rows = np.atleast_2d(numbers_of(sos, "sos"))
    if rows.shape[1:] != (6,) or rows.dtype.kind == "c" or not (len(rows) and rows[:, 3].all()):
        raise sc.AlgorithmError("sos has 6 numbers for each section, which are real, and of which the fourth is not 0")
    b, a = np.hsplit(rows.astype(float) / rows[:, 3:4].astype(float), 2)
    # Rounded to float32, the poles of a low cutoff would be those of another filter.
    dtype = real_type(result) if hasattr(sos, "dtype") and rows.dtype == np.float32 else np.dtype("float64")
    arrays = [sc.constant(each, f"{name}_{stem}", dtype) for each, stem in ((b, "b"), (a, "a"))]
    if pieces:
        if not is_stable(a):
            raise sc.AlgorithmError("a filter that grows cannot run in pieces; leave out pieces=")
        made = tables(b, a, length if isinstance(length := values.shape[d], int) else _LONGEST)
        arrays += [sc.constant(each, f"{name}_{stem}") for each, stem in zip(made, ("gains", "powers"))]
    last = cascade(values, Cascade(*arrays), d, f"{name}_", reverse)
    return define(name, last.axes, sc.cast(last[last.axes], result), then)


def cascade(
    values: Source, filter: Cascade, d: int, stem: str, reverse: bool = False, state: Source | None = None
) -> sc.Func:
    """The values, filtered along axis `d` by each section in turn.

    The `state` has an element for each delay of each section in the place of axis `d`, as `scipy.signal` has it.
    """
    if filter.gains is not None and filter.powers is not None:
        return _in_pieces(values, filter, d, stem, reverse, state)
    axes, order = axes_of(values.shape), max(_count(filter.b, 1), _count(filter.a, 1)) - 1

    def start(section: int, at: Sequence[sc.Expr]) -> sc.Expr:
        assert state is not None
        return sc.select(at[d] < order, along("constant", d, state)[replaced(at, d, at[d] + section * order)], 0)

    first = define(f"{stem}input", axes, sc.cast(values[axes], _type(filter, values, state)))
    return _sections(first, filter, d, stem, 1 if reverse else -1, None if state is None else start)


def final_state(values: Source, result: Source, filter: Cascade, d: int, state: Source) -> sc.Func:
    """What a single section hands on to the next part of a stream. A short part leaves some of the old state."""
    axes, end = axes_of(state.shape), values.shape[d]
    total = along("constant", d, state)[replaced(axes, d, axes[d] + end)]
    for source, taps, sign, stem in ((values, filter.b, 1, "k"), (result, filter.a, -1, "j")):
        (k,) = sc.axes(**{stem: _count(taps, 1)})
        element = sc.cast(along("constant", d, source)[replaced(axes, d, axes[d] + end - k)], result.dtype)
        total += sc.sum(taps[0, k] * element, k, where=k > axes[d]) * sign
    return define("final_state", axes, total)


def _type(filter: Cascade, *data: Source | None) -> DType:
    """The type to filter in: that of the coefficients, or complex with their precision."""
    mixed = any(each is not None and each.dtype.kind == "c" for each in data)
    return complex_type(filter.b.dtype) if mixed else filter.b.dtype


def _count(tensor: Source, d: int) -> int:
    count = tensor.shape[d]
    assert isinstance(count, int)
    return count


def _sections(values: sc.Func, filter: Cascade, d: int, stem: str, way: int, start: Start | None) -> sc.Func:
    axes, taps, poles = values.axes, _count(filter.b, 1), _count(filter.a, 1)

    def back(func: sc.Func, steps: sc.Axis | int) -> sc.Expr:
        return sc.border(func, replaced([None] * len(axes), d, "constant"))[replaced(axes, d, axes[d] + way * steps)]

    for section in range(_count(filter.b, 0)):
        steps: Sequence[Any] = range(taps) if taps <= _MOST_WRITTEN and poles > 1 else sc.axes(k=taps)
        total = functools.reduce(operator.add, (filter.b[section, k] * back(values, k) for k in steps))
        total = total if isinstance(steps, range) else sc.sum(total, steps)
        total = total if start is None else total + start(section, axes)
        values = sc.Func(f"{stem}section{section}", values.dtype)
        for k in reversed(range(1, poles)):  # the latest value comes last, so that the others need not wait for it
            total -= filter.a[section, k] * back(values, k)
        values[axes] = total
    return values


def is_stable(a: NDArray[Any]) -> bool:
    return bool(np.isfinite(a).all()) and all(np.abs(np.roots(row)).max(initial=0) <= 1 + 1e-9 for row in a)


def tables(b: NDArray[Any], a: NDArray[Any], length: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What each sample of a piece adds to the states at its end, and the powers of the matrix that carries those on."""
    count = 2 * len(b)
    rows = np.eye(count + 1, dtype=np.longdouble)  # each value, as a sum of the states and the sample
    value, after = rows[count], []
    for section, (forward, feedback) in enumerate(zip(b, a)):
        made = forward[0] * value + rows[2 * section]
        after += [
            forward[1] * value - feedback[1] * made + rows[2 * section + 1],
            forward[2] * value - feedback[2] * made,
        ]
        value = made
    step, gains, jump = np.array(after)[:, :count], [np.array(after)[:, count]], rows[:count, :count]
    for _ in range(PIECE):
        gains, jump = [*gains, step @ gains[-1]], step @ jump
    powers = []
    for _ in range(max(math.ceil(math.log(length / PIECE + 1, _RADIX)), 1)):
        powers.append([rows[:count, :count]])
        for _ in range(_RADIX):
            powers[-1].append(jump @ powers[-1][-1])
        jump = powers[-1].pop()
    return np.array(gains[PIECE - 1 :: -1], float).T.copy(), np.array(powers, float)


def _in_pieces(values: Source, filter: Cascade, d: int, stem: str, reverse: bool, state: Source | None) -> sc.Func:
    """The cascade, run on all the pieces of a line at once.

    The states at each piece's start are sums over the pieces before it, which a few rounds of 16 terms make.
    """
    assert filter.gains is not None and filter.powers is not None
    axes, count, length = axes_of(values.shape), _count(filter.gains, 0), values.shape[d]
    others, padded, dtype = (*axes[:d], *axes[d + 1 :]), along("constant", d, values), _type(filter, values, state)
    piece, t, i, j, k = sc.axes(piece=(length + PIECE - 1) // PIECE, t=PIECE, i=count, j=count, k=_RADIX)

    def sample(number: sc.Expr) -> sc.Expr:
        at = number * PIECE + t
        return sc.cast(padded[replaced(axes, d, length - 1 - at if reverse else at)], dtype)

    total = sc.sum(filter.gains[i, t] * sample(piece - 1), t)
    total = total if state is None else sc.select(piece == 0, state[replaced(axes, d, i)], total)
    starts = define(f"{stem}states", (*others, i, piece), total)
    for level in range(_count(filter.powers, 0)):
        earlier = along("constant", len(axes), starts)[(*others, j, piece - k * _RADIX**level)]
        starts = define(
            f"{stem}states{level}", (*others, i, piece), sc.sum(filter.powers[level, k, i, j] * earlier, (k, j))
        )

    def start(section: int, at: Sequence[sc.Expr]) -> sc.Expr:
        first, second = (sc.cast(starts[(*others, 2 * section + n, piece)], dtype) for n in (0, 1))
        return sc.select(t == 0, first, sc.select(t == 1, second, 0))

    folded = define(f"{stem}input", (*others, piece, t), sample(piece))
    made, at = _sections(folded, filter, len(axes), stem, -1, start), length - 1 - axes[d] if reverse else axes[d]
    return define(f"{stem}joined", axes, made[(*others, at // PIECE, at % PIECE)])

"""The region of an axis that an index covers while some loops run and the others stand still.

`span` gives it for every value of those others, as lowering needs. `cover` gives it for one typical value, in plain
numbers, which is quick enough to try thousands of tiles.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from .bounds import Predicate, Predicates, highest, lowest
from .index import Atom, Div, Fold, Index, Mod, Size, Var, index, inexact

Ends: TypeAlias = Mapping[Var, tuple[Index, Index]]  # the first and the last value of some counters
FAR = 720 << 20  # parts places that are no fixed distance apart, so that a box for both is longer than this


def varying(value: Index, outer: Collection[Var]) -> list[Var]:
    return [atom for atom in value.atoms() if isinstance(atom, Var) and atom not in outer]


def span(position: Index, outer: Collection[Var], facts: Predicates) -> tuple[Index, float, float]:
    """An anchor made of outer counters alone, and how far below and above it the index goes."""
    anchor, offset = index(0), index(position.const)
    below: float = 0
    above: float = 0
    for atom, factor in position.terms.items():
        term = Index({atom: factor})
        if not varying(term, outer):
            anchor += term
        elif isinstance(atom, Div) and atom.divisor.fixed and (inner := span(atom.index, outer, facts))[0] != 0:
            start, low, high = inner
            if not math.isfinite(high - low):
                return anchor, -math.inf, math.inf
            divisor = atom.divisor.const
            slack = (start % divisor).range[1]
            ends = [factor * (end // divisor) for end in (low, high + slack)]
            anchor, below, above = anchor + start // divisor * factor, below + min(ends), above + max(ends)
        else:
            offset += term
    # Constants stay out of the anchor, so that anchors can be compared.
    below, above = below + lowest(offset, facts) + anchor.const, above + highest(offset, facts) + anchor.const
    return anchor - anchor.const, below, above


def all_values(counters: Iterable[Var]) -> dict[Var, tuple[Index, Index]]:
    """The ends of counters of a fixed extent."""
    return {var: (index(0), index(int(index(var).range[1]))) for var in counters}


def throughout(test: Predicate, ends: Ends) -> Predicate | None:
    """A test under which this one holds at all those values. None if there is no simple one."""
    return _at_ends(test, ends, 1)


def somewhere(test: Predicate, ends: Ends) -> Predicate | None:
    """A test that holds if this one does at any of those values. None if there is no simple one."""
    return _at_ends(test, ends, -1)


def solved(test: Predicate, var: Var, upper: bool) -> Index | None:
    """The bound, if the test says no more than that the counter is below one, or if not `upper` at least one."""
    gap = test.gaps[0] if upper else -test.gaps[0] + 1  # of the test, or of its opposite
    while len(moving := [atom for atom in gap.terms if var in index(atom).symbols]) == 1 and test.relation != "==":
        if (factor := gap.terms[atom := moving[0]]) < 0:
            break
        bound = (index(atom) * factor - gap) // factor + 1
        if atom is var:
            return bound
        if not (isinstance(atom, Div) and atom.divisor.fixed):
            break
        gap = atom.index - bound * atom.divisor + 1
    return None


def _at_ends(test: Predicate, ends: Ends, sign: int) -> Predicate | None:
    if test.relation == "==":
        return None
    shared = Index({atom: factor for atom, factor in test.right.terms.items() if atom in test.left.terms})
    left, right = _extreme(test.left - shared, ends, sign), _extreme(test.right - shared, ends, -sign)
    return None if left is None or right is None else Predicate(left, test.relation, right)


def _extreme(value: Index, ends: Ends, sign: int) -> Index | None:
    """The largest value, or with a `sign` of -1 the smallest, of an index that is made of monotonic terms."""
    total = index(value.const)
    for atom, factor in inexact(value).terms.items():
        way, end = sign if factor > 0 else -sign, None
        if index(atom).symbols.isdisjoint(ends):
            end = index(atom)
        elif isinstance(atom, Var):
            end = ends[atom][way > 0]
        elif isinstance(atom, Div) and atom.divisor.symbols.isdisjoint(ends):
            end = None if (whole := _extreme(atom.index, ends, way)) is None else whole // atom.divisor
        elif abs(limit := index(atom).range[way > 0]) < 2**62 and not isinstance(atom, Fold):
            end = index(int(limit))
        if end is None:
            return None
        total += end * factor
    return total


class Interval(NamedTuple):
    """Some neighbouring values, as one block or thread has them.

    The others have them moved by multiples of `grain`, and the next thread by `step`. Where they do not all round a
    division alike, the start is `uneven`, or even the places within the interval are `ragged`.
    """

    low: int
    high: int
    grain: int = 0
    step: float = 0
    uneven: bool = False
    ragged: bool = False

    @staticmethod
    def moving(count: int, number: int, fastest: bool = False) -> Interval:
        """A typical one of many parts of a loop. Loops of different `number` lie far apart."""
        start = count * FAR * 257 ** (number + 1)
        return Interval(start, start + count - 1, count, count * fastest)

    @property
    def length(self) -> int:
        return self.high - self.low + 1 + self.ragged

    def hull(self, other: Interval) -> Interval:
        low, high, uneven = min(self.low, other.low), max(self.high, other.high), self.uneven or other.uneven
        return Interval(low, high, math.gcd(self.grain, other.grain), self.step or other.step, uneven, uneven)


def cover(position: Index, loops: Mapping[Var, Interval]) -> Interval:
    """The values of the index, away from any border, while each loop runs over its interval."""
    low = high = position.const
    grain, step, uneven, ragged = 0, 0.0, False, False
    for atom, factor in position.terms.items():
        part = loops[atom] if isinstance(atom, Var) and not atom.looked_up else _covered(atom, loops)
        if factor == 1 and not position.const and len(position.terms) == 1:
            return part
        first, last = (part.low, part.high) if factor > 0 else (part.high, part.low)
        low, high, grain = low + factor * first, high + factor * last, math.gcd(grain, factor * part.grain)
        step, uneven, ragged = step + factor * part.step, uneven or part.uneven, ragged or part.ragged
    return Interval(low, high, grain, step, uneven, ragged)


def _covered(atom: Atom, loops: Mapping[Var, Interval]) -> Interval:
    match atom:
        case Fold():
            return cover(atom.index, loops)
        case Var(_, extent) if extent.fixed:
            return Interval(0, extent.const - 1)
        case Size(name):
            place = FAR * zlib.crc32(name.encode(errors="replace"))
            return Interval(place, place, 1)
        case Div(value, divisor) if divisor.fixed:
            (low, high, grain, step, uneven, ragged), n = cover(value, loops), divisor.const
            if grain % n:
                return Interval(low // n, high // n, 1, step / n, True, ragged or low < high)
            return Interval(low // n, high // n, grain // n, step / n, uneven, ragged)
        case Mod(value, divisor) if divisor.fixed:
            (low, high, grain, step, _, _), n = cover(value, loops), divisor.const
            if grain % n and low == high:
                return Interval(low, high, 1, bool(step), True)
            if grain % n:
                return Interval(0, n - 2, 0, bool(step), True, True)  # and one more, as it is ragged
            return Interval(low % n, high % n) if low // n == high // n else Interval(0, n - 1)
    return Interval(0, FAR, 1, FAR, True, True)  # a product, or data, whose steps have no fixed size

"""Which elements a piece holds along one axis.

A piece is the array with runs of elements left out. It keeps each true edge that its outputs can reach, so the kernel's
own borders act there, and what they do at a cut spoils only the halo. To wrap, it keeps both ends and leaves out the
middle: so one axis may mix that mode with the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from ...ir.hardware import round_up
from .reach import Reach

_LEAST_UNITS = 8  # pieces any shorter than this are not worth lengthening


class Span(NamedTuple):
    """An axis of an array: its elements, and how many of them there are to a unit of the size that is cut."""

    elements: int
    rate: Fraction = Fraction(1)


@dataclass(frozen=True)
class PieceWindow:
    """One piece along a size.

    A piece makes the outputs from `start` to `stop`. It lacks `gap` units from `head` on, and the last `tail`.
    """

    start: Fraction
    stop: Fraction | None
    head: int
    gap: int
    tail: int

    def runs(self, span: Span) -> list[range]:
        """The elements of an input that the piece holds."""
        head, gap, tail = (int(units * span.rate) for units in (self.head, self.gap, self.tail))
        runs = [range(head), range(head + gap, span.elements - tail)] if gap else [range(span.elements - tail)]
        return [run for run in runs if run]

    def crop(self, span: Span) -> slice:
        """Where its own outputs lie in the piece's result."""
        made, skipped = _made(self.start, self.stop, span), int(self.gap * span.rate) * (self.start >= self.head)
        return slice(made.start - skipped, made.stop - skipped)


def _made(start: Fraction, stop: Fraction | None, span: Span) -> range:
    end = span.elements if stop is None else min(math.ceil(stop * span.rate), span.elements)
    return range(min(math.ceil(start * span.rate), end), end)


def windows(
    length: int, reach: Reach, starts: Sequence[Fraction], outputs: Sequence[Span], unit: int
) -> list[PieceWindow]:
    """A window for the outputs from each of `starts` to the next, if there are any.

    Their lengths differ by multiples of `unit`, so that rows are aligned alike and one variant of a kernel serves all.
    """
    period, found = reach.period, []
    for start, stop in zip(starts, [*starts[1:], None]):
        lasts = [made[-1] / span.rate for span in outputs if (made := _made(start, stop, span))]
        if lasts:
            low, high = math.floor(start) - reach.before, math.ceil(max(lasts)) + 1 + reach.after
            found.append((start, stop, *_left_out(length, reach, low, high)))
    if max(length - gap - tail for *_, gap, tail in found) < _LEAST_UNITS * unit * period:
        unit = 1
    result = []
    for start, stop, head, gap, tail in found:
        spare = -((length - gap - tail) // period) % unit * period
        result.append(PieceWindow(start, stop, head, max(gap - max(spare - tail, 0), 0), max(tail - spare, 0)))
    return result


def _left_out(length: int, reach: Reach, low: int, high: int) -> tuple[int, int, int]:
    """The head, gap and tail of a piece that needs the units from `low` to `high`, which may lie outside."""

    def periods(units: int) -> int:
        return max(min(units, length), 0) // reach.period * reach.period

    if not reach.wraps or (low >= 0 and high <= length):
        return 0, periods(low), periods(length - high)
    if low < 0 and high > length:
        return 0, 0, 0
    end = reach.before + reach.after + 1  # a read that has wrapped may be followed by others in either direction
    head = round_up(max(high, end) if low < 0 else end, reach.period)
    return head, periods((length - end if low < 0 else min(low, length - end)) - head), 0

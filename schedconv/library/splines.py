"""B-splines of orders 0 to 5: their weights, the taps that they read, and the filter that gives their coefficients."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

import schedconv as sc

from .parts import Length, Source, all_of, in_precision

_MOST_WRITTEN = 64  # taps, past which they are a reduction


@functools.cache
def polynomials(order: int) -> NDArray[np.float64]:
    """The weight of each tap as a polynomial in how far the point lies past its knot, lowest power first."""
    pieces = [Polynomial([1])]
    for n in range(1, order + 1):
        padded = [Polynomial([0]), *pieces, Polynomial([0])]
        pieces = [padded[k] * Polynomial([n - k, 1]) + padded[k + 1] * Polynomial([k + 1, -1]) for k in range(n + 1)]
    rows = [np.pad(each.coef, (0, order + 1 - len(each))) for each in pieces]
    return np.array(rows, np.float64) / math.factorial(order)


def prefilter_taps(order: int, dtype: Any) -> NDArray[np.float64]:
    """The response of the recursive filter that makes a spline pass through its data, until `dtype` cannot tell it."""
    samples = Polynomial(polynomials(order) @ (0 if order % 2 else 0.5) ** np.arange(order + 1)).trim()
    poles = [pole for pole in samples.roots().real.tolist() if abs(pole) < 1]
    radius = math.ceil(math.log(np.finfo(dtype).eps / 2) / math.log(max(map(abs, poles))))
    taps, distances = np.ones(1), np.abs(np.arange(-2 * radius, 2 * radius + 1))
    for pole in poles:
        taps = np.convolve(taps, (1 - pole) / (1 + pole) * pole**distances)
    return taps[len(taps) // 2 - radius :][: 2 * radius + 1]


class Knot(NamedTuple):
    """Where a point lies along one axis: its `first` tap, and the `fraction` that the weights are polynomials of.

    That tap is near enough to the axis for a few folds to bring each back inside.
    """

    first: sc.Expr
    fraction: sc.Expr
    order: int
    length: Length
    mode: str

    @staticmethod
    def at(place: sc.Expr, order: int, length: Length, mode: str, dtype: Any) -> "Knot":
        """The knot of a point.

        The `place` lies within one of the axis's ends, unless the mode is "constant" or "nearest".
        """
        if mode in ("constant", "nearest"):
            place = sc.clamp(place, -order - 1, sc.cast(length + order, place.dtype))
        whole = sc.floor(place)
        first, fraction = sc.cast(whole, "int32") - order // 2, place - whole
        if not order % 2:
            up = fraction >= 0.5
            first, fraction = first + up, sc.select(up, fraction - 0.5, fraction + 0.5)
        return Knot(first, sc.cast(fraction, dtype), order, length, mode)

    def weight(self, tap: sc.Axis | int) -> sc.Expr | float:
        table = polynomials(self.order)
        if isinstance(tap, int):
            factors = table[tap].tolist()
        else:
            factors = [sc.constant(table, dtype=self.fraction.dtype)[tap, power] for power in range(self.order + 1)]
        total: sc.Expr | float = factors.pop()
        for factor in reversed(factors):
            total = (
                self.fraction * total if isinstance(factor, float) and not factor else self.fraction * total + factor
            )
        return total

    def place(self, tap: sc.Axis | int) -> sc.Expr:
        """The place of the element that the tap reads. A remainder would cost more than these few folds."""
        at, last = self.first + tap, self.length - 1
        for _ in range(self.order // 2 + 1):
            if self.mode == "mirror":
                at = last - abs(last - abs(at))
            elif self.mode == "reflect":
                at = sc.maximum(at, -1 - at)
                at = sc.select(at > last, last - (at - self.length), at)
            elif self.mode == "wrap":
                at = sc.select(at < 0, at + self.length, sc.select(at > last, at - self.length, at))
        return sc.clamp(at, 0, last)

    def inside(self, tap: sc.Axis | int) -> sc.Expr:
        return (self.first + tap >= 0) & (self.first + tap < self.length)


def brought_near(place: sc.Expr, length: Length, mode: str) -> sc.Expr:
    """A place near the axis that a periodic border gives the same value, and in a tie the same neighbour as SciPy."""
    if mode in ("constant", "nearest"):
        return place
    place, count = sc.cast(place, "float64"), sc.cast(length, "float64")
    period = {"wrap": count, "reflect": 2 * count, "mirror": sc.maximum(2 * count - 2, 1)}[mode]
    rest = abs(place) if mode == "mirror" else place
    rest -= period * sc.floor(rest / period)
    if mode == "mirror":
        return sc.select((rest >= count) | ((place < 0) & (rest >= count - 1)), period - rest, rest)
    return sc.select(rest >= count, period - 1 - rest, rest) if mode == "reflect" else rest


def interpolated(image: Source, knots: Mapping[int, Knot], carried: Sequence[Any], fill: Any) -> sc.Expr:
    """The spline at the knots of some axes. The others are read at `carried`, and `fill` is past a constant border."""
    first = next(iter(knots.values()))
    many = (first.order + 1) ** len(knots) > _MOST_WRITTEN

    def over(left: Sequence[int], taps: Mapping[int, sc.Axis | int]) -> sc.Expr:
        if not left:
            value = image[tuple(knots[d].place(taps[d]) if d in knots else at for d, at in enumerate(carried))]
            value = in_precision(value, first.fraction.dtype) if first.order else value
            tests = [knot.inside(taps[d]) for d, knot in knots.items() if knot.mode == "constant"]
            return sc.select(all_of(tests), value, fill) if tests else value
        d, *rest = left
        steps: Sequence[Any] = sc.axes(**{f"k{d}": first.order + 1}) if many else range(first.order + 1)
        if not first.order:
            return over(rest, {**taps, d: 0})
        terms = (over(rest, {**taps, d: tap}) * knots[d].weight(tap) for tap in steps)
        summed.extend(steps if many else ())
        return functools.reduce(operator.add, terms)

    summed: list[sc.Axis] = []
    total = over(list(knots), {})
    return sc.sum(total, summed) if summed else total

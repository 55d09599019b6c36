"""Recognises a Func that works as a matrix product does: a layer, in any layout, or a product itself."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ...ir.index import Div, Var, index
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.schedule import Schedule
from ...transforms.scatter import scatterable
from .choices import Goal
from .fitting import ceil_div, fresh
from .patterns import Dim, Pattern, live, patterns_apart, patterns_of

_MOST_SHIFTS, _FEW_TERMS = 31, 64
_LONG_WINDOW = 64
LONG_HOP = 16  # from which a box of frames would hold mostly elements that a slice of them does not read
_FACTORS: WeakKeyDictionary[Definition, list[Pattern]] = WeakKeyDictionary()  # since many rules ask of each Func


@dataclass(frozen=True)
class Contraction:
    """A sum of products, with its loops sorted by their roles.

    All `pixels` share an element of the `weights`, and a `group` of `filters` share one of the `image`.
    """

    definition: Definition
    image: Pattern
    weights: Pattern
    filters: Var
    group: int | None  # None if all the filters are one
    pixels: dict[Var, Dim]  # a dimension's divisor is the period with which the weights recur
    taps: tuple[Var, ...]  # the reduction loops that move a window
    channels: tuple[Var, ...]  # the others, with the best for the innermost last

    @property
    def channels_last(self) -> bool:
        return bool(self.channels and self.image.dims and self.channels[-1] in self.image.dims[-1].taps)

    @property
    def sums_pixels(self) -> bool:
        """Whether the sum runs over an image's pixels, as in a filter's gradient. Its windows are then of outputs."""
        if any(dim.divisor > 1 for dim in self.pixels.values()) or self.channels_last:
            return False
        shifts = [(axis, tap) for axis, dim in self.pixels.items() for tap in dim.taps if tap in self.taps]
        if not shifts:
            return len(self.channels) > 1 and (self.group or 2) > 1
        outputs = math.prod(axis.extent.range[1] for axis, _ in shifts)
        if len(shifts) == len(self.pixels):
            terms = math.prod(loop.extent.range[1] for loop in self.taps + self.channels)
            return all(axis.extent.fixed for axis, _ in shifts) and terms >= max(_FEW_TERMS, 4 * outputs)
        # A layer with a batch has the same loops, but its taps are the shorter.
        short = all(axis.extent.range[1] <= min(tap.extent.range[1], _MOST_SHIFTS) for axis, tap in shifts)
        return short and math.prod(tap.extent.range[1] for tap in self.taps) > outputs and self.group != 1

    @property
    def hop(self) -> int:
        """The distance between the frames of a signal, if the sum is one long window along that; otherwise 0."""
        (*_, last), terms = self.image.dims or [None], self.taps + self.channels
        long = len(terms) == 1 and terms[0].extent.range[1] >= _LONG_WINDOW
        return last.stride if last and last.axis and last.divisor == 1 and long and last.taps == {terms[0]: 1} else 0

    def by_frames(self) -> "Contraction":
        """The product of a signal's frames as one of matrices, whose rows overlap."""
        return replace(self, taps=(), channels=self.taps + self.channels)

    @property
    def factors(self) -> list[str]:
        """The tensors to stage, of which there is one if it is both factors."""
        return list(dict.fromkeys((self.image.tensor.name, self.weights.tensor.name)))

    @property
    def strided(self) -> bool:
        return any(dim.stride != 1 for dim in self.pixels.values())

    def length(self, axis: Var, goal: Goal) -> int:
        """The count of pixels that share their weights, or of filters that share their image."""
        if axis is self.filters and self.group:
            return self.group
        return ceil_div(goal.length(axis), self.pixels[axis].divisor if axis in self.pixels else 1)

    def reach(self, axis: Var, count: int, goal: Goal) -> int:
        """The image's elements behind so many pixels."""
        dim = self.pixels[axis]
        return dim.elements({axis: count * dim.divisor} | {tap: goal.length(tap) for tap in self.taps})

    def box(self, tile: Mapping[Var, int], goal: Goal) -> int:
        """The image's elements behind a tile, for one channel."""
        return math.prod(self.reach(axis, tile.get(axis, 1), goal) for axis in self.pixels)

    def blocks(self, tile: Mapping[Var, int], goal: Goal) -> int:
        lengths = {axis: self.length(axis, goal) for axis in self.definition.axes}
        return math.prod(goal.length(a) // n * ceil_div(n, tile.get(a, 1)) for a, n in lengths.items())

    def in_memory(self, terms: Iterable[Var]) -> list[Var]:
        """These loops of the sum in the order of the image's axes, after those that move none."""
        order = [loop for dim in self.image.dims or () for loop in dim.taps]
        return sorted(terms, key=lambda loop: order.index(loop) if loop in order else -1)

    def partial_bytes(self, parts: int, goal: Goal) -> int:
        """The bytes of the partial results, where so many blocks share each sum."""
        return 4 * parts * goal.points(self.definition.axes) if parts > 1 else 0

    def streamed_bytes(self, goal: Goal) -> int:
        """The bytes that come from memory or go to it. A layer's weights are taken to be in the cache."""
        counts = {loop: goal.length(loop) for loop in self.definition.axes + self.definition.reduced}
        image = min(self.image.elements(counts), math.prod(counts[loop] for loop in self.image.loops))
        cached = len(self.factors) == 1 or (len(self.pixels) > 1 and not self.sums_pixels)
        weights = 0 if cached else math.prod(counts[loop] for loop in self.weights.loops)
        outputs = math.prod(counts[axis] for axis in self.definition.axes)
        return image * self.image.size + weights * self.weights.size + outputs * self.definition.buffer.dtype.itemsize

    def by_phases(self, first: bool = False) -> Schedule:
        """A schedule that splits the pixels by phase. With `first`, the phases are the outermost block loops.

        In a transposed layer, the pixels that share their weights lie a stride apart.
        """
        schedule = Schedule()
        for axis, dim in self.pixels.items():
            if dim.divisor > 1:
                phase = fresh(f"{axis.name}_phase", self.definition)
                schedule = schedule.split(axis.name, dim.divisor, inner=phase)
                schedule = schedule.blocks(phase) if first else schedule
        return schedule


def find_product(definition: Definition) -> Contraction | None:
    if not (factors := _factors(definition)):
        return None
    product = _contraction(definition, factors[0], factors[1])
    fixed = product and all(tap.extent.fixed for tap in product.taps)
    return product if fixed or (product and product.sums_pixels and not product.group) else None


def find_pixel_sum(definition: Definition) -> Contraction | None:
    """The product, if it sums over pixels. One that is grouped or depthwise has the image of its first group."""
    if (product := find_product(definition)) and not product.group and not all(d.taps for d in product.pixels.values()):
        return product if product.sums_pixels else None
    if not (factors := _factors(definition)):
        return None
    both = [axis for axis in live(definition.axes) if all(axis in factor.loops for factor in factors)]
    firsts = (patterns_apart(factor, definition, dict.fromkeys(both, 0))[0] for factor in factors)
    (weights, _), (whole, image) = sorted(zip(factors, firsts), key=lambda pair: _rank(pair[1], definition))
    own = [axis for axis in live(definition.axes) if axis not in whole.loops]
    filters = max(reversed(own or both), key=lambda axis: axis.extent.range[1], default=Var("filter", index(1)))
    atoms = [atom for at in whole.reads[0].indices for atom in at.terms if filters in index(atom).symbols]
    match atoms:
        case [Div(top, divisor)] if top.atom is filters and divisor.fixed:
            group: int | None = divisor.const
        case [] | [Var()]:
            group = len(atoms) or None
        case _:
            return None
    product = _contraction(definition, weights, image, (filters, group))
    return product if product and product.sums_pixels and weights.dims and not weights.windows else None


def _rank(factor: Pattern, definition: Definition) -> tuple[int, int, bool]:
    """The image is the factor with windows, or else with more of the axes, or else without the last."""
    return len(factor.windows), len(factor.loops & {*definition.axes}), definition.axes[-1] not in factor.loops


def _factors(definition: Definition) -> list[Pattern]:
    if definition not in _FACTORS:
        _FACTORS[definition] = _find_factors(definition)
    return _FACTORS[definition]


def _find_factors(definition: Definition) -> list[Pattern]:
    """The weights and the image, if the terms read just two things that the axes move, or that and an array."""
    if definition.ranks or not definition.accumulators or not definition.axes or scatterable(definition):
        return []
    terms = replace(definition, result=definition.accumulators[0][()], siblings=())
    read = [each for p in patterns_of(terms) for each in patterns_apart(p, definition)]
    moving = [p for p in read if not p.loops.isdisjoint(definition.axes)]
    if len(moving) == 1:
        moving = [p for p in read if p in moving or not p.loops.isdisjoint(definition.reduced)]
    return sorted(moving, key=lambda p: _rank(p, definition)) if len(moving) == 2 else []


def _contraction(
    definition: Definition, weights: Pattern, image: Pattern, along: tuple[Var, int | None] | None = None
) -> Contraction | None:
    """The product of these factors, if they make one. `along` may give the filters and their group."""
    dims = {axis: image.dim_of(axis) for axis in live(definition.axes)}
    pixels = {axis: dim for axis, dim in dims.items() if dim and _recurs(weights, axis, dim.divisor)}
    filters = [axis for axis, dim in dims.items() if axis in weights.loops - {*pixels} and (not dim or dim.divisor > 1)]
    if not (pixels and (filters or along)) or any(dim.stride < 0 for dim in pixels.values()):
        return None
    if not along:
        axis = max(filters, key=lambda axis: (axis.extent.range[1], definition.axes.index(axis)))
        along = axis, dim.divisor if (dim := dims[axis]) else None
    taps = tuple(tap for tap in live(definition.reduced) if any(tap in dim.taps for dim in pixels.values()))
    last = image.dims[-1].taps if image.dims else {}
    channels = sorted({*live(definition.reduced)} - {*taps}, key=definition.reduced.index)
    channels.sort(key=lambda loop: loop in last)
    return Contraction(definition, image, weights, *along, pixels, taps, tuple(channels)) if taps or channels else None


def _recurs(weights: Pattern, axis: Var, period: int) -> bool:
    """Whether values of the axis that lie `period` apart read the same weights."""
    steps = {axis: index(axis) * period + Var("phase", index(period))}
    return not any(axis in position.substitute(steps).symbols for position in weights.reads[0].indices)

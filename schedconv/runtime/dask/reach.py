"""Finds whether an algorithm can be cut along a size, and how far its outputs then read.

A piece is the same algorithm at a smaller size. That is sound if taking a `period` off the size takes a constant number
of elements off each axis, and moves each read by just those elements. Distances are in units of the size: an axis of
`(H + 1) // 2` has the `rate` 1/2, and its element y lies at 2 * y.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from ...ir.expr import Access, Buffer, IndexValue, nodes
from ...ir.index import Div, Index, Size, Var, index
from ...ir.text import show_index, show_read
from ...lang.algorithm.pipeline import Definition, Pipeline
from ...lower.stages.footprint import Use, footprint

_LONGEST_PERIOD, _LONGEST_TILE = 64, 1 << 18


class Whole(Exception):
    """The size cannot be cut, for this reason."""


@dataclass(frozen=True)
class Reach:
    """The halo that a run of outputs needs on each side. If it `wraps`, the array's two ends read each other."""

    before: int = 0
    after: int = 0
    wraps: bool = False
    period: int = 1  # only multiples of this may be left out of a piece

    def __add__(self, other: Reach) -> Reach:
        """The reach of one pass after the other."""
        before, after = self.before + other.before, self.after + other.after
        return Reach(before, after, self.wraps or other.wraps, math.lcm(self.period, other.period))


def rate_of(extent: Index, size: Size, period: int) -> Fraction:
    return Fraction(_shift(extent, {size: period}).const, period)


def reach_along(pipeline: Pipeline, size: Size, sizes: Mapping[Size, int], cut: Collection[Size] = ()) -> Reach:
    """The halo along a size, at these `sizes`, where those of `cut` are cut too. Raises `Whole`."""
    atoms = (atom for func in pipeline.definitions for extent in func.shape for atom in extent.terms)
    tiles = (a.divisor.const for a in atoms if isinstance(a, Div) and a.divisor.fixed and size in a.index.symbols)
    for period in dict.fromkeys((*range(1, _LONGEST_PERIOD + 1), min(math.lcm(*tiles), _LONGEST_TILE))):
        if (fault := next(_faults(pipeline, size, period, sizes, cut), None)) is None:
            return _ReachWalk(size, period, sizes).reach(pipeline)
    raise Whole(fault)


def _shift(value: Index, steps: Mapping[Size | Var, int]) -> Index:
    """How much the index grows when these symbols do."""
    # Substituting also drops the axes of one element, so both sides go through it.
    old, new = (value.substitute({s: Index({s: 1}, step * times) for s, step in steps.items()}) for times in (0, 1))
    return new - old


def _faults(
    pipeline: Pipeline, size: Size, period: int, sizes: Mapping[Size, int], cut: Collection[Size]
) -> Iterator[str]:
    def growth(extent: Index) -> Index:
        return _shift(extent, {size: period})

    for tensor in (*pipeline.inputs, *pipeline.definitions):
        moving = [extent for extent in tensor.shape if growth(extent) != 0]
        if len(moving) > 1:
            yield f"two axes of {tensor.name} share the size {size.name}"
        for extent in moving:
            if not growth(extent).fixed or growth(extent).const < 0 or not extent.symbols.isdisjoint(cut):
                yield f"{tensor.name} has an axis of length {show_index(extent)}"
            if not extent.evaluate(sizes):
                yield f"{tensor.name} is empty"
    for func, definition in pipeline.definitions.items():
        if any(growth(axis.extent) != 0 for axis in definition.reduced):
            yield f"{func.name} reduces over {size.name}"
        if definition.recurrence and growth(definition.recurrence.axis.extent) != 0:
            yield f"{func.name} is a recurrence along {size.name}"
        steps: dict[Size | Var, int] = {axis: growth(axis.extent).const for axis in definition.axes}
        for node in (node for root in definition.exprs for node in nodes(root)):
            if isinstance(node, IndexValue) and (growth(node.index) != 0 or _shift(node.index, steps) != 0):
                yield f"{func.name} computes with the value of {show_index(node.index)}"
            if isinstance(node, Access):
                for position, extent in zip(node.indices, node.buffer.shape):
                    if growth(position) != 0 or _shift(position, steps) != growth(extent):
                        yield f"{func.name} reads {show_read(node)}, which does not move in step with it"


@dataclass(frozen=True)
class _ReachWalk:
    """Carries the reach from the outputs back to the inputs."""

    size: Size
    period: int
    sizes: Mapping[Size, int]

    def rate(self, extent: Index) -> Fraction:
        return rate_of(extent, self.size, self.period)

    def last(self, tensor: Buffer) -> Fraction:
        """Where its last element lies."""
        (extent,) = filter(self.rate, tensor.shape)
        return Fraction(extent.evaluate(self.sizes) - 1) / self.rate(extent)

    def reach(self, pipeline: Pipeline) -> Reach:
        lasts = {output: self.last(output) for output in pipeline.outputs if any(map(self.rate, output.shape))}
        if not lasts:
            raise Whole(f"no output has an axis that follows {self.size.name}")
        # A piece past the end of a shorter output still makes an element of it, since no extent may be negative.
        needs = {output: (max(lasts.values()) - last, Fraction(0)) for output, last in lasts.items()}
        wraps = False
        for func, definition in reversed(pipeline.definitions.items()):
            for read in definition.reads() if func in needs else ():
                for d in (d for d, extent in enumerate(read.buffer.shape) if self.rate(extent)):
                    back, ahead = self.step(definition, read, d)
                    wraps |= read.modes[d] == "wrap" and bool(back or ahead)
                    before, after = needs.get(read.buffer, needs[func])
                    needs[read.buffer] = max(before, needs[func][0] + back), max(after, needs[func][1] + ahead)
        # A tensor that ends short of the size, as after a valid convolution, ends as short of a piece.
        short = {tensor: max(self.sizes[self.size] - 1 - self.last(tensor), Fraction(0)) for tensor in needs}
        before = max(before for before, _ in needs.values())
        after = max(after + short[tensor] for tensor, (_, after) in needs.items())
        return Reach(math.ceil(before), math.ceil(after), wraps, self.period)

    def step(self, definition: Definition, read: Access, d: int) -> tuple[Fraction, Fraction]:
        """How far behind and ahead the read can land along its axis `d`, once its border has folded it."""
        (axis,) = (axis for axis in definition.axes if self.rate(axis.extent))
        others = (other for other in definition.axes + definition.reduced + definition.looked_up if other is not axis)
        fixed = {other: Var(other.name, index(other.extent.evaluate(self.sizes))) for other in others}
        box = footprint([Use(read, (read.indices[d].substitute({**self.sizes, **fixed}),), (), ())], [axis])
        own, rate = self.rate(axis.extent), self.rate(read.buffer.shape[d])
        starts = [
            box.base[0].evaluate({axis: element}) / rate - element / own for element in range(int(own * self.period))
        ]
        overhang = max(self.last(definition.buffer) - self.last(read.buffer), Fraction(0))
        back, ahead = max(-min(starts), overhang), max(max(starts) + (box.shape[0] - 1) / rate, Fraction(0))
        if read.modes[d] in ("reflect", "mirror"):
            return max(back, ahead + 2 * overhang), max(ahead, back)
        return back, ahead

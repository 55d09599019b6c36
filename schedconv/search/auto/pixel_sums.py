"""Products whose sum runs over an image's pixels, as a filter's gradient does. Blocks share it, a box at a time."""

import math
from collections.abc import Container, Mapping

from ...ir.index import Var, index
from ...lang.schedule.schedule import Schedule
from .choices import Goal
from .fitting import ceil_div, last_where, shared_by_blocks, shares, spare_elements
from .patterns import Pattern, live
from .products import Contraction

_FEW_PAIRS = 4
OPEN_SHARE = 16  # slices of a block, where their number is known only at the call


class PixelSum:
    """The product's loops by their roles. The `shifts` are the outputs that move the image, as taps would."""

    def __init__(self, product: Contraction, goal: Goal, padded: Container[Pattern] = ()) -> None:
        self.product, self.goal, self.size = product, goal, product.image.size
        plain = [axis for axis, dim in product.pixels.items() if not dim.taps]
        self.channel = max(reversed(plain), key=goal.length, default=Var("channel", index(1)))
        self.shifts = [axis for axis in product.pixels if axis not in plain][-2:]
        self.terms = product.in_memory(live(product.definition.reduced))
        groups = goal.length(product.filters) // product.group if product.group else 1
        image = product.image.elements({loop: goal.length(loop) for loop in (*product.pixels, *self.terms)})
        self.streamed_bytes = product.streamed_bytes(goal) + (groups - 1) * image * self.size
        dims = (*(product.image.dims or ()), *(product.weights.dims or ()))
        self.strided = any(step > 1 for dim in dims for step in dim.taps.values())
        # Planes that meet few others are read as they lie, with a thread's vectors along their rows.
        pairs = product.length(product.filters, goal) * goal.length(self.channel)
        self.planar = pairs <= _FEW_PAIRS and bool(product.image.dims and product.image.dims[-1].taps)
        self.factors = (product.weights, product.image)[-len(product.factors) :]
        self._padded = padded

    def spare(self, factor: Pattern) -> int:
        """The elements that would align the factor's rows."""
        alone = self.product.group or len(self.factors) < 2
        return 0 if alone else spare_elements(self._row(factor).extent, self.size)

    def _row(self, factor: Pattern) -> Var:
        return self.product.filters if factor is self.product.weights else self.channel

    def _padding(self, factor: Pattern) -> int:
        return self.spare(factor) if factor in self._padded else 0

    def alignment(self, factor: Pattern) -> int:
        """The bytes that the factor's rows start at multiples of."""
        return (self.product.length(self._row(factor), self.goal) + self._padding(factor)) * self.size

    def slices(self, box: Mapping[Var, int]) -> int:
        return math.prod(ceil_div(self.goal.length(loop), n) for loop, n in box.items())

    def elements(self, counts: Mapping[Var, int]) -> int:
        """The elements of both factors that so many values of each loop read."""
        product = self.product
        groups = ceil_div(counts[product.filters], product.group) if product.group else 1
        return product.image.elements(counts) * groups + product.weights.elements(counts)

    def shares(self, blocks: int, box: Mapping[Var, int]) -> list[int | None]:
        """The slices that a block may take, where so many take the outputs. None stands for all."""
        if not self.goal.knows(*self.terms):
            return [OPEN_SHARE]
        return [None, *shares(blocks, self.slices(box), self.goal)]

    def sliced(self, schedule: Schedule, box: Mapping[Var, int], share: int | None) -> tuple[Schedule, str]:
        """The schedule with a block's share of the boxes, and the loop over those."""
        names, definition = [loop.name for loop in box], self.product.definition
        if list(box) != live(definition.reduced):
            schedule = schedule.reorder(*names)
        schedule = schedule.slice(**dict(zip(names, box.values())))
        return shared_by_blocks(schedule, [f"{name}_slice" for name in names], share, definition)

    def repacked(self, schedule: Schedule, factor: Pattern) -> Schedule:
        """The schedule with a repack of the factor, if its channels are not last or it is to be padded."""
        axes = {self.product.filters, self.channel}
        reads = (read for read in self.product.definition.reads() if read.buffer is factor.tensor)
        order = not self.planar and last_where([not axes.isdisjoint(at.symbols) for at in next(reads).indices])
        if pad := self._padding(factor):
            return schedule.stage(
                factor.tensor.name, "global", order=order or [*range(len(factor.tensor.shape))], pad=pad
            )
        return schedule.stage(factor.tensor.name, "global", order=order) if order else schedule

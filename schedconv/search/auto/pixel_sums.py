"""Products whose sum runs over an image's pixels, as a filter's gradient does. Blocks share it, a box at a time."""

import math
from collections.abc import Mapping

from ...ir.hardware import VECTOR_BYTES
from ...ir.index import Var
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import by_name, ceil_div, even_part, last_where, shared_by_blocks, shares, tiled
from .patterns import Pattern, live
from .products import Contraction

_OPEN_SHARE = 16  # slices of a block, where their number is known only at the call


class PixelSum:
    """The product's loops by their roles. The `shifts` are the outputs that move the image, as taps would."""

    def __init__(self, product: Contraction, goal: Goal) -> None:
        self.product, self.goal, self.size = product, goal, product.image.size
        plain = [axis for axis, dim in product.pixels.items() if not dim.taps]
        self.channel = max(reversed(plain), key=goal.length)
        self.shifts = [axis for axis in product.pixels if axis not in plain][-2:]
        in_memory = [loop for dim in product.image.dims or () for loop in dim.taps]
        terms = live(product.definition.reduced)
        self.terms = sorted(terms, key=lambda loop: in_memory.index(loop) if loop in in_memory else -1)
        self.streamed_bytes = product.streamed_bytes(goal)
        self.factors = (product.weights, product.image)[-len(product.factors) :]

    def slices(self, box: Mapping[Var, int]) -> int:
        return math.prod(ceil_div(self.goal.length(loop), n) for loop, n in box.items())

    def shares(self, tile: Mapping[Var, int], box: Mapping[Var, int]) -> list[int | None]:
        """The slices that a block may take. None stands for all."""
        if not all(map(self.goal.knows, self.terms)):
            return [_OPEN_SHARE]
        return [None, *shares(self.product.blocks(tile, self.goal), self.slices(box), self.goal)]

    def sliced(self, schedule: Schedule, box: Mapping[Var, int], share: int | None) -> tuple[Schedule, str]:
        """The schedule with a block's share of the boxes, and the loop over those."""
        names, definition = [loop.name for loop in box], self.product.definition
        if list(box) != live(definition.reduced):
            schedule = schedule.reorder(*names)
        schedule = schedule.slice(**dict(zip(names, box.values())))
        return shared_by_blocks(schedule, [f"{name}_slice" for name in names], share, definition)

    def repacked(self, schedule: Schedule, factor: Pattern) -> Schedule:
        """A factor whose channels are not last is repacked."""
        axis = self.channel if factor is self.product.image else self.product.filters
        order = last_where([axis in position.symbols for position in factor.reads[0].indices])
        return schedule.stage(factor.tensor.name, "global", order=order) if order else schedule


def outer_products_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    """With no tensor cores: at each pixel a thread multiplies a vector of each factor, the image's at a few shifts."""
    of, vector = PixelSum(product, goal), VECTOR_BYTES // max(product.image.size, 4)
    part = {axis: even_part(goal.length(axis), 3) for axis in of.shifts[-1:]}
    sides = {product.filters: vector * (1 if part else 2), of.channel: vector}
    part |= {axis: min(count, goal.length(axis)) for axis, count in sides.items()}
    tile = part | {axis: even_part(goal.length(axis), 16 * part[axis], part[axis]) for axis in sides}
    (*outer, x), box = of.terms, dict.fromkeys(of.terms, 1)
    box[x] = even_part(goal.length(x), 8 if outer else 32)
    box |= {y: even_part(goal.length(y), 32 // box[x]) for y in outer[-1:]}
    share = min(options := of.shares(tile, box), key=lambda n: n or math.inf)

    held = by_name(part, [*of.shifts[-1:], *sides])
    schedule = tiled(Schedule(), product.definition.axes, tile)
    schedule = schedule.per_thread(**held) if held else schedule
    schedule, ring = of.sliced(schedule, box, choices.pick("share", share, options))
    schedule = schedule.reorder(*(loop.name for loop in of.terms), *held).unroll(x.name)
    for factor in of.factors:
        schedule = of.repacked(schedule, factor).stage(factor.tensor.name, "shared", at=ring, copy="bulk")
        schedule = schedule.stage(factor.tensor.name, "registers", at=x.name)
    return schedule.pipeline(ring, choices.pick("depth", 2, (1, 3)))

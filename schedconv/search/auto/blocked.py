"""Products without tensor cores: a thread holds a block of pixels by filters, and channels pass through a ring."""

import math
from collections.abc import Mapping

from ...ir.hardware import KB, VECTOR_BYTES
from ...ir.index import Var
from ...lang.schedule.schedule import Schedule
from .choices import Choices, Goal
from .fitting import (
    by_name,
    can_vectorize,
    ceil_div,
    even_part,
    fresh,
    joined,
    last_where,
    per_thread,
    shared_by_blocks,
    shares,
    tiled,
)
from .products import LONG_HOP, Contraction

_STEPS_OF_A_SLICE = 36
_MOST_UNROLLED_TAPS = 25
_FEWEST_SLICES = 4  # of a block that shares a sum
_SLICE_BYTES = 24 * KB


def blocked_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    product = product.by_frames() if product.hop else product
    definition, image, weights = product.definition, product.image.tensor.name, product.weights.tensor.name
    part, tile = _tile(product, goal, choices)
    held, last = by_name(part, [*product.pixels, product.filters]), definition.axes[-1]
    schedule = tiled(product.by_phases(), definition.axes, tile)
    schedule = per_thread(schedule, held)
    side_by_side = last not in product.pixels or product.pixels[last].divisor == 1
    if part.get(last, 1) % 2 == 0 and side_by_side and can_vectorize(last):
        schedule = schedule.vectorize(last.name)

    taps, steps = [tap.name for tap in product.taps], goal.points(product.taps)
    outer, inner, ring = taps[:-1], taps[-1:], Schedule()  # the image's registers are filled between the two
    unrolled = inner if steps > _MOST_UNROLLED_TAPS else taps
    if product.channels:
        *others, channel = product.channels
        count, ring = _slice(product, tile, goal, choices)
        schedule = schedule.slice(**{other.name: 1 for other in others}, **{channel.name: count})
        share = _slices_of_a_block(product, tile, count, goal, choices)
        schedule, _ = shared_by_blocks(schedule, [f"{each.name}_slice" for each in product.channels], share, definition)
        if product.channels_last:  # a vector of channels is read at once
            run = fresh(f"{channel.name}_run", definition)
            schedule = schedule.split(channel.name, min(VECTOR_BYTES // product.image.size, count, 4), outer=run)
            outer, inner, unrolled = [run, *outer], [*inner, channel.name], [*unrolled, channel.name]
        else:
            outer = [channel.name, *outer]
        schedule = schedule.unroll(outer[0], by=choices.pick("unroll", 2 if steps > 1 else 4, (1, 2, 4, 8)))
    schedule = schedule.reorder(*outer, *inner, *held)
    schedule = schedule.unroll(*unrolled) if unrolled else schedule

    # The filters of a thread must lie side by side. A layer's weights are few, and worth repacking for that.
    order = last_where([product.filters in position.symbols for position in product.weights.reads[0].indices])
    if len(product.factors) == 1:
        schedule = joined(schedule.stage(image, "shared", copy=choices.engine("bulk")), ring)
        return schedule.stage(image, "registers", at=outer[-1] if outer else None)
    if order and (product.taps or len(product.pixels) > 1 or product.hop):
        schedule, order = schedule.stage(weights, "global", order=order), None
    copy = choices.engine("bulk")
    schedule = schedule.stage(weights, "shared", copy=copy, order=order, pad=4 if order else None)
    gather = [*_loops_of(product, part, tile), *outer, *inner] if product.hop >= LONG_HOP else None
    pad = VECTOR_BYTES // product.image.size if gather else None
    schedule = joined(schedule.stage(image, "shared", gather=gather, pad=pad, copy=copy), ring)
    schedule = schedule.stage(image, "registers", at=outer[-1] if outer else None)
    return schedule.stage(weights, "registers", at=(outer + inner)[-1])


def _loops_of(product: Contraction, part: Mapping[Var, int], tile: Mapping[Var, int]) -> list[str]:
    """The loops over a block's pixels. A thread's own go first, so that its neighbour's row is the next."""
    moving = [axis for axis in product.pixels if tile[axis] > 1]
    return [axis.name for axis in moving] + [f"{axis.name}_thread" for axis in moving if part[axis] > 1]


def _slices_of_a_block(
    product: Contraction, tile: Mapping[Var, int], count: int, goal: Goal, choices: Choices
) -> int | None:
    """The slices of the sum that a block takes, or None for all. Blocks share it where they would be too few."""
    *others, channel = product.channels
    slices = goal.points(others) * ceil_div(goal.length(channel), count)
    options = shares(product.blocks(tile, goal), slices, goal) if goal.knows(*product.channels) else []
    worth = [n for n in options if _FEWEST_SLICES <= n <= slices // 4]
    return choices.pick("share", min(worth, default=None), (None, *options))


def _slice(product: Contraction, tile: Mapping[Var, int], goal: Goal, choices: Choices) -> tuple[int, Schedule]:
    """The channels of a slice, and the ring over the slices."""
    channel, steps = product.channels[-1], goal.points(product.taps)
    vector, length = VECTOR_BYTES // product.image.size if product.channels_last else 1, goal.length(channel)
    pixels = math.prod(tile[axis] for axis in product.pixels) if product.hop else product.box(tile, goal)
    each = pixels * product.image.size + steps * tile[product.filters] * product.weights.size
    count = max(min(ceil_div(_STEPS_OF_A_SLICE, steps), 16, _SLICE_BYTES // each) // vector, 1) * vector
    count = choices.pick("channels", count, (n for n in (1, 2, 4, 8, 16, 32) if n % vector == 0))
    count = min(even_part(length, count, vector), length)
    if channel.extent == count:
        return count, Schedule()
    depth = choices.pick("depth", 2 if 2 * count * each <= goal.arch.shared_bytes * 7 // 8 else 1, (1, 2, 3))
    return count, Schedule().pipeline(f"{channel.name}_slice", depth)


def _tile(product: Contraction, goal: Goal, choices: Choices) -> tuple[dict[Var, int], dict[Var, int]]:
    """The outputs of a thread, and of a block."""
    filters, (*others, x) = product.filters, product.pixels
    lengths = {axis: product.length(axis, goal) for axis in (filters, *product.pixels)}
    columns = (4 if others else 8) * 4 // max(product.definition.reductions[0].term.dtype.itemsize, 4)
    part = {
        filters: _share(lengths[filters], choices.pick("filters", 4, (2, 8, 16)), product),
        x: min(choices.pick("columns", columns, (1, 2, 4, 8)), lengths[x]),
    }
    if others:
        part[others[-1]] = even_part(lengths[others[-1]], choices.pick("rows", 2, (1, 4)))
    planar = product.definition.axes[-1] is x
    across = choices.pick("filter threads", 4 if planar else 8 if product.hop else 16, (1, 2, 4, 8, 16))
    tile = {filters: _share(lengths[filters], part[filters] * across, product, part[filters])}
    # Long rows keep a small block's halo small. Otherwise the block needs more of them.
    threads = 128 if len(product.taps) < 2 or (planar and lengths[x] >= 256) else 256
    room = choices.pick("threads", threads, (64, 128, 256, 512)) * part[filters] // tile[filters]
    for axis in reversed(product.pixels):
        each = part.setdefault(axis, 1)
        threads = min(room, choices.pick("width", 16, (4, 8, 32))) if axis is x and others else room
        tile[axis] = even_part(lengths[axis], threads * each, each)
        room //= tile[axis] // each
    return part, tile


def _share(length: int, most: int, product: Contraction, unit: int = 1) -> int:
    """The filters of a block or a thread, which must lie in one group."""
    if product.group:
        return max(n for n in range(unit, most + 1, unit) if length % n == 0)
    return even_part(length, most, unit) if unit > 1 else min(length, most)

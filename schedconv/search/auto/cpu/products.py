"""Products on a core: a block of pixels by vectors of filters, whose weights are packed in the order of their use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product as combinations

from ....ir.borders import crosses_border
from ....ir.hardware import round_up
from ....ir.index import Var
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Goal
from ..fitting import by_name, ceil_div, even_part, fresh, tiled
from ..members import FEW_CHANNELS, Member
from ..patterns import live
from ..products import Contraction, find_product
from . import pace
from .sums import along_rows

_FEW_PIXELS = 4  # that are not worth packing the weights for
_BOX_BYTES = pace.SECOND_CACHE // 2
_FEWEST_ROWS = 48  # of pixels in a box, or else the sum is taken in slices
_MOST_PIXELS = 1024
_MOST_ROWS = 8  # of a block, each of which takes a register for its address
_SCATTERED_LANE = 2  # cycles


def product_of(member: Member, goal: Goal) -> Contraction | None:
    """The member's contraction, if a block of outer products is the way to make it."""
    if not (product := find_product(member.definition)):
        return None
    pixels, filters = (
        math.prod(product.length(axis, goal) for axis in product.pixels),
        product.length(product.filters, goal),
    )
    mix = all(loop.extent.range[1] <= FEW_CHANNELS for loop in (product.filters, *product.channels))
    thin = min(pixels, filters) <= _FEW_PIXELS or len(product.factors) == 1
    return None if mix or (thin and along_rows(member, goal)) or (filters < _FEW_PIXELS and product.group) else product


@dataclass(frozen=True)
class _Cut:
    """A task's `tile`, and the `slices` in which it takes the sum."""

    tile: Mapping[Var, int]
    slices: Mapping[Var, int]
    staged: bool


def product_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    last = live(product.definition.axes)[-1]
    planar = last in product.pixels and product.pixels[last].divisor == 1
    if planar and choices.pick(
        "along pixels", _planar_cycles(product, goal) < _packed_cycles(product, goal), (False, True)
    ):
        return _along_pixels(product, goal, choices)
    return _along_filters(product, goal, choices)


def _terms(product: Contraction, goal: Goal) -> int:
    return goal.points(product.definition.reduced)


def _block(product: Contraction, rows: int, across: int, goal: Goal, in_rows: bool = False) -> tuple[int, int, float]:
    """The best block's rows and lanes for so many rows and outputs, and the cycles of a step over them all."""
    lanes, room = pace.lanes_for(product.definition, goal.arch), pace.accumulators(product.definition, goal.arch)

    def cycles(shape: tuple[int, int]) -> float:
        height, vectors = shape
        step = max(height * vectors, pace.IN_FLIGHT + 1, (height + vectors) * 1.1) + 0.3
        step *= lanes / 2 if in_rows and vectors * lanes > across else 1  # with no room to move back, it goes by lanes
        return ceil_div(rows, height) * ceil_div(across, vectors * lanes) * step / 2

    shapes = [
        (h, v) for v in (1, 2, 4, 8) for h in range(1, min(room // v, _MOST_ROWS) + 1) if h * v + v + 2 <= room * 4 // 3
    ]
    height, vectors = min(shapes, key=cycles)
    return height, vectors * lanes, cycles((height, vectors))


def _packed_cycles(product: Contraction, goal: Goal) -> float:
    pixels, filters = math.prod(product.length(a, goal) for a in product.pixels), product.length(product.filters, goal)
    return _block(product, pixels, filters, goal)[2] * _terms(product, goal) + pixels * filters * _SCATTERED_LANE


def _planar_cycles(product: Contraction, goal: Goal) -> float:
    *others, last = product.pixels
    row = _block(product, product.length(product.filters, goal), goal.length(last), goal, in_rows=True)[2]
    unaligned = (1.1 if product.taps else 1) * (1 if product.pixels[last].stride == 1 else 2)
    return row * unaligned * math.prod(product.length(axis, goal) for axis in others) * _terms(product, goal)


def _box_bytes(product: Contraction, counts: Mapping[Var, int], goal: Goal) -> int:
    """What a tile reads of the image, in one slice."""
    spans = {axis: counts.get(axis, 1) * dim.divisor for axis, dim in product.pixels.items()}
    return (
        product.image.elements({tap: counts.get(tap, goal.length(tap)) for tap in product.definition.reduced} | spans)
        * max(product.image.size, product.definition.exprs[0].dtype.itemsize)  # as its stage holds it
    )


def _slices(product: Contraction, goal: Goal) -> dict[Var, int]:
    """Halves the outer loops of the sum, until a box with enough pixels fits the cache."""
    tile, left = dict[Var, int](), _FEWEST_ROWS
    for axis in reversed(product.pixels):
        tile[axis] = min(product.length(axis, goal), left)
        left = ceil_div(left, tile[axis])
    reduced = live(product.definition.reduced)
    counts = {tap: min(goal.length(tap), 256) for tap in reduced if not tap.extent.fixed}
    for tap in sorted(reduced, key=lambda tap: tap in product.taps):
        length = goal.length(tap)
        while counts.get(tap, length) > 1 and _box_bytes(product, tile | counts, goal) > _BOX_BYTES:
            counts[tap] = even_part(length, ceil_div(counts.get(tap, length), 2))
    return {tap: counts[tap] for tap in reduced if tap in counts}


def _cut(product: Contraction, rows: int, across: int, along: Var | None, goal: Goal, choices: Choices) -> _Cut:
    """The tile that takes the least time. With the lanes `along` a pixel axis, the block's rows are filters."""
    filters, lengths = product.filters, {a: product.length(a, goal) for a in (*product.pixels, product.filters)}
    narrow = product.image.size < product.definition.exprs[0].dtype.itemsize
    edged = narrow or any(map(crosses_border, product.image.reads))
    in_place = (
        not edged and not along and product.channels_last and all(a.extent.fixed for a in list(product.pixels)[1:])
    )
    slices, terms = _slices(product, goal), _terms(product, goal)
    staged = len(product.factors) > 1 and choices.pick("staged", bool(slices) or not in_place, (False, True))
    slices = slices if staged else {}
    units = dict.fromkeys(lengths, 1) | ({along: across, filters: rows} if along else {filters: across})
    steps = math.prod(ceil_div(goal.length(tap), n) for tap, n in slices.items())
    others = math.prod(goal.length(axis) // lengths.get(axis, 1) for axis in product.definition.axes)
    lanes = pace.lanes_for(product.definition, goal.arch)

    def options(axis: Var) -> list[int]:
        counts = [units[axis] * n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)]
        if not goal.knows(axis):
            return counts if len(product.pixels) == 1 else counts[:9]
        return sorted({even_part(lengths[axis], n, units[axis]) for n in counts})

    def cycles(tile: Mapping[Var, int]) -> float:
        pixels, box = math.prod(tile[axis] for axis in product.pixels), _box_bytes(product, {**tile, **slices}, goal)
        if pixels > _MOST_PIXELS and box > pace.FIRST_CACHE:
            return math.inf
        tasks, outputs = others * math.prod(ceil_div(lengths[a], tile[a]) for a in tile), tile[filters] * pixels
        held = box + terms // steps * (rows if along else across) * product.weights.size + (steps > 1) * outputs * 4
        slow = 1 + 0.15 * max(held / pace.SECOND_CACHE - 1, 0)
        work = (outputs if along else tile[filters] * round_up(pixels, rows)) / lanes * (terms / 2 + 2 * steps) * slow
        weights = tile[filters] * terms * product.weights.size
        fetched = weights / (
            pace.SECOND_BYTES * 8
            if weights * ceil_div(lengths[filters], tile[filters]) < _BOX_BYTES
            else pace.THIRD_BYTES * 3
        )
        return pace.with_idle_cores(
            (work + fetched + box * steps / pace.THIRD_BYTES / (1 if staged else 4)) * tasks, tasks, 0.5
        )

    # A tile takes whole rows before it takes several.
    axes, tiles = list(product.pixels), list[dict[Var, int]]()
    for n in range(len(axes)):
        whole = {axis: options(axis)[-1] for axis in axes[n + 1 :]}
        for count, wide in combinations(options(axes[n]), options(filters)):
            tiles.append(dict.fromkeys(axes[:n], 1) | {axes[n]: count, **whole, filters: wide})
    if len(axes) > 1 and lengths[axes[-1]] > 32:
        tiles += [
            dict.fromkeys(axes, 1) | dict(zip((*axes[-2:], filters), each))
            for each in combinations(options(axes[-2])[:6], options(axes[-1]), options(filters))
        ]
    best = min(tiles, key=cycles)
    tile = {axis: choices.pick(f"tile {axis.name}", best[axis], options(axis)) for axis in best}
    return _Cut(tile, slices, staged)


def _by_groups(product: Contraction) -> tuple[Schedule, list[str]]:
    """Splits off the loops whose steps have weights of their own, and names them."""
    schedule, definition = product.by_phases(), product.definition
    own = [fresh(f"{axis.name}_phase", definition) for axis, dim in product.pixels.items() if dim.divisor > 1]
    if product.group:
        own.append(fresh(f"{product.filters.name}_group", definition))
        schedule = schedule.split(product.filters.name, product.group, outer=own[-1])
    return schedule, own + [a.name for a in definition.axes if a not in product.pixels and a is not product.filters]


def _sliced(schedule: Schedule, cut: _Cut) -> tuple[Schedule, list[str]]:
    counts = {tap.name: count for tap, count in cut.slices.items()}
    return schedule.slice(**counts) if counts else schedule, [f"{name}_slice" for name in counts]


def _along_filters(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    definition, filters = product.definition, product.filters.name
    pixels, length = math.prod(product.length(a, goal) for a in product.pixels), product.length(product.filters, goal)
    rows, across, _ = _block(product, pixels, length, goal)
    lanes = pace.lanes_for(definition, goal.arch)
    rows, across = (
        choices.pick("rows", rows, (2, 3, 4, 5, 6, 7, 12)),
        choices.pick("vectors", across // lanes, (1, 2, 3, 4)) * lanes,
    )
    cut = _cut(product, rows, across, None, goal, choices)
    schedule, outer = _by_groups(product)
    inside = [axis.name for axis in product.pixels if cut.tile[axis] > 1] or [[*product.pixels][-1].name]
    for axis in (a for a in (*product.pixels, product.filters) if a.name in (*inside, filters)):
        schedule = schedule.split(axis.name, cut.tile[axis], outer=f"{axis.name}_block")
    tiles = [axis.name + "_block" * (axis.name in inside) for axis in product.pixels]
    # Tasks in a row keep whichever is larger in the cache: the weights, or the image.
    heavy = length * _terms(product, goal) * product.weights.size > pace.SECOND_CACHE
    schedule = schedule.blocks(*outer, *([f"{filters}_block", *tiles] if heavy else [*tiles, f"{filters}_block"]))
    pixel, run, panel = (fresh(name, definition) for name in ("pixel", "run", "panel"))
    schedule, pixel = (schedule.fuse(*inside, into=pixel), pixel) if len(inside) > 1 else (schedule, inside[0])
    schedule = schedule.split(filters, across, outer=panel).split(pixel, rows, outer=run).threads(panel, run)
    schedule, slices = _sliced(schedule, cut)
    schedule, steps = _in_order(product, schedule, cut, goal)
    schedule = schedule.reorder(*slices, *steps, pixel, filters).unroll(pixel, filters).vectorize(filters)
    in_rows = product.weights.reads[0].indices[-1].atom is product.filters and pixels <= 2 * rows
    if len(product.factors) > 1 and choices.pick("packed", not in_rows, (False, True)):
        loops = [*outer, f"{filters}_block", *slices, panel, *steps, filters]
        schedule = schedule.stage(product.weights.tensor.name, "global", gather=loops)
    return schedule.stage(product.image.tensor.name, "shared") if cut.staged else schedule


def _in_order(product: Contraction, schedule: Schedule, cut: _Cut, goal: Goal) -> tuple[Schedule, list[str]]:
    """The loops of the sum, with the longest run of the image innermost."""
    loops = [*product.taps, *product.channels]
    if len(loops) < 2 or not product.channels or goal.length(loops[-1]) > 2 * FEW_CHANNELS * FEW_CHANNELS:
        return schedule, [loop.name for loop in loops]
    *outer, tap, channel = loops
    whole = product.image.dims and len(product.image.dims) > 1 and product.image.dims[-2].taps.get(tap) == 1
    if product.channels_last and whole and channel.extent.fixed and not product.group and not cut.slices:
        return schedule.fuse(tap.name, channel.name, into=channel.name), [loop.name for loop in (*outer, channel)]
    return schedule, [loop.name for loop in sorted(loops, key=goal.length)]


def _along_pixels(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    """A schedule for long rows of output: they go in the lanes, and each weight is spread over those."""
    definition, last = product.definition, live(product.definition.axes)[-1]
    rows, across, _ = _block(product, product.length(product.filters, goal), goal.length(last), goal, in_rows=True)
    rows = choices.pick("rows", rows, (2, 3, 4, 5, 6, 7, 12))
    cut = _cut(product, rows, across, last, goal, choices)
    schedule = tiled(_by_groups(product)[0], definition.axes, cut.tile)
    schedule = schedule.per_thread(**by_name({product.filters: rows, last: across}, definition.axes)).vectorize(
        last.name
    )
    schedule, slices = _sliced(schedule, cut)
    if len(steps := [loop.name for loop in sorted(live(definition.reduced), key=goal.length)]) > 1:
        schedule = schedule.reorder(*slices, *steps)
    return schedule.stage(product.image.tensor.name, "shared") if cut.staged else schedule

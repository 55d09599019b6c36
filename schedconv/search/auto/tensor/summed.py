"""Products on tensor cores whose sum runs over an image's pixels, as a filter's gradient does.

Both factors are read transposed. The image's side of the instruction takes its channels at several shifts, which one
box with a halo serves. Pixels of a few channels lie in runs, from which threads gather whole windows.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....ir.hardware import BULK_EXTENT, KB, VECTOR_BYTES, registers_for, round_up
from ....ir.index import Var
from ....ir.tensor_cores import DEPTH_BYTES, GROUP, MOST_COLUMNS, RUN_BYTES, SWIZZLES, TRANSPOSABLE_BYTES
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Goal
from ..fitting import ceil_div, even_part, tiled
from ..outer_products import outer_products_schedule
from ..patterns import Pattern
from ..pixel_sums import PixelSum
from ..products import Contraction
from .layer import SPARE_BYTES, TEAM, TEAM_THREADS
from .pace import Pace, repack_cycles

_OFFERED_CUTS = 24
_SPARE_ROW_BYTES = 32
_MOST_PIXELS = 224  # of a box
_MOST_TEAMS, _LEAST_DEPTH, _MOST_DEPTH = 4, 3, 6


@dataclass(frozen=True)
class Cut:
    """A block's tile of outputs, and its box of terms."""

    tile: dict[Var, int]
    box: dict[Var, int]
    across: bool  # whether the image is the instruction's columns, for which it needs a descriptor
    share: int | None = None  # the slices of a block, if several share the sum
    staged: bool = False  # whether its results go through shared memory
    resident: int = 1  # blocks of a multiprocessor

    def sides(self, of: PixelSum) -> tuple[int, int, int]:
        """The lengths of the image's side and of the other, and the values of the outer shift."""
        shifts = [1, 1, *(self.tile[axis] for axis in of.shifts)]
        inner, outer = (math.prod(shifts), 1) if self.has_runs(of) else (shifts[-1], shifts[-2])
        return inner * self.tile[of.channel], self.tile[of.product.filters], outer

    def shape(self, of: PixelSum) -> tuple[int, int, int]:
        """The teams, the instructions that each makes in a step, and their width."""
        image, filters, shifts = self.sides(of)
        rows, width = ceil_div(filters if self.across else image, TEAM), image if self.across else filters
        return *((shifts, rows) if shifts > 1 else (rows, 1)), round_up(width, GROUP)

    def has_halo(self, of: PixelSum) -> bool:
        """Whether the tile has several shifts. A box for just one holds only the pixels that are read."""
        return any(self.tile[axis] > 1 for axis in of.shifts)

    def pixels(self, of: PixelSum, factor: Pattern) -> int:
        """The pixels of a factor's box."""
        if factor is of.product.image and self.has_halo(of):
            return factor.elements(self.tile | self.box | {of.channel: 1})
        return math.prod(self.box.values())

    def has_runs(self, of: PixelSum) -> bool:
        """Whether a row of the image's box is copied and held as one."""
        return _is_narrow(of) and self.has_halo(of)

    def run(self, of: PixelSum) -> tuple[int, int]:
        """The pixels of such a row, and its most elements once it has grown both ways to whole vectors."""
        counts, channels, vector = self.tile | self.box, self.tile[of.channel], VECTOR_BYTES // of.size
        pixels, unit = of.product.pixels[of.shifts[-1]].elements(counts), vector // math.gcd(vector, channels)
        return pixels, round_up(pixels + unit - 1, unit) * channels

    def bytes(self, of: PixelSum) -> int:
        """The bytes of a step of the ring."""
        spare = 0 if _transposes(of) and of.goal.arch.has_wgmma else _SPARE_ROW_BYTES

        def box(factor: Pattern, axis: Var, padding: int) -> int:
            return self.pixels(of, factor) * (round_up(self.tile[axis] * of.size, SWIZZLES[0]) + padding)

        if self.has_runs(of):
            pixels, elements = self.run(of)
            image = self.pixels(of, of.product.image) // pixels * elements * of.size
        else:
            image = box(of.product.image, of.channel, spare or RUN_BYTES * (self.has_halo(of) and of.strided))
        return round_up(image, KB) + round_up(box(of.product.weights, of.product.filters, spare), KB)

    def depth(self, of: PixelSum) -> int:
        results = 4 * math.prod(self.tile.values()) * self.staged
        room = of.goal.shared_bytes(self.resident) - SPARE_BYTES - _MOST_DEPTH * KB - results
        return min(room // self.bytes(of), _MOST_DEPTH)

    def pace(self, of: PixelSum) -> Pace:
        (teams, each, width), product, goal = self.shape(of), of.product, of.goal
        parts = ceil_div(of.slices(self.box), slices := self.share or of.slices(self.box))
        pace = Pace(
            blocks=product.blocks(self.tile, goal) * parts,
            resident=self.resident,
            lasting=False,
            teams=teams,
            steps=slices,
            depth=self.depth(of),
            halo=self.has_halo(of),
            refills=0,
            instructions=teams * each * math.prod(self.box.values()) / _depth(of),
            summed=True,
            strided=of.strided,
            masked=self.has_halo(of) and not self.across,
            width=width if goal.arch.has_wgmma else 1.8 * width,
            by_fragments=not _transposes(of),
            image_bytes=self.pixels(of, product.image) * self.tile[of.channel] * of.size,
            row_bytes=self.tile[of.channel] * of.size,
            row_pixels=self.box[of.terms[-1]],
            alignment=math.gcd(*map(of.alignment, (product.image, product.weights)), SWIZZLES[-1]),
            weight_bytes=self.pixels(of, product.weights) * self.tile[product.filters] * of.size,
            packed=False,
            columns=2 * teams * each * width,
            store="staged" if self.staged else "pairs",
            tests=0,
            streamed_bytes=of.streamed_bytes,
            partial_bytes=product.partial_bytes(parts, goal),
        )
        return self._by_runs(of, pace) if self.has_runs(of) else pace

    def _by_runs(self, of: PixelSum, pace: Pace) -> Pace:
        """The pace with runs for rows. Threads copy one that is too long for the bulk engine, or off its vectors."""
        (pixels, elements), x, channels = self.run(of), of.terms[-1], self.tile[of.channel]
        image, dim = of.product.image, of.product.pixels[of.shifts[-1]]
        width = of.goal.expected(image.tensor.shape[(image.dims or ()).index(dim)])
        step = math.gcd(self.box[x] * dim.taps.get(x, 0), width) * channels * of.size
        bulk = step % VECTOR_BYTES == 0 and elements <= min(BULK_EXTENT, 2 * pixels * channels)
        alignment = math.gcd(SWIZZLES[-1] if bulk else math.gcd(step, VECTOR_BYTES), of.alignment(of.product.weights))
        return pace._replace(row_bytes=SWIZZLES[-1], alignment=alignment, by_fragments=True, masked=False)


def summed_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    of, definition = PixelSum(product, goal), product.definition
    if not (cuts := cuts_of(of)):
        return outer_products_schedule(product, goal, choices)
    if odd := [factor for factor in of.factors if of.spare(factor)]:
        others = cuts_of(padded := PixelSum(product, goal, odd))
        copies = sum(repack_cycles(goal.bytes(factor.tensor), goal) for factor in odd)
        pays = others[0].pace(padded).cycles(goal) + copies < cuts[0].pace(of).cycles(goal)
        of, cuts = (padded, others) if choices.pick("padded", pays, (False, True)) else (of, cuts)
    cut = cuts[choices.pick("cut", 0, range(min(len(cuts), _OFFERED_CUTS)))]
    schedule = tiled(Schedule(), definition.axes, cut.tile | {of.channel: max(cut.tile[of.channel], 2)})
    schedule, ring = of.sliced(schedule, cut.box, cut.share)
    names = [*(axis.name for axis in of.shifts[-1 - cut.has_runs(of) :] if cut.tile[axis] > 1), of.channel.name]
    terms = [loop.name for loop, n in cut.box.items() if n > 1]
    image, k = (each if each[1:] else each[0] for each in (names, terms))
    m, n = (product.filters.name, image) if cut.across else (image, product.filters.name)
    schedule = schedule.tensorize(m, n, k, pitch=cut.tile[of.channel] if names[1:] else None)
    if cut.sides(of)[2] == 1:
        schedule = schedule.threads(f"{product.filters.name if cut.across else '_'.join(names)}_part")
    for factor in of.factors:
        # Read element by element, 8 rows of each of 4 terms should lie in different banks.
        spread = not _transposes(of) and (factor is product.image or not goal.arch.has_wgmma)
        pad = _SPARE_ROW_BYTES // factor.size if spread else None
        schedule = of.repacked(schedule, factor).stage(factor.tensor.name, "shared", at=ring, copy="bulk", pad=pad)
    schedule = schedule.stage(definition.buffer.name, "shared", copy="bulk") if cut.staged else schedule
    return schedule.pipeline(ring, choices.pick("depth", cut.depth(of), range(2, cut.depth(of) + 1)))


def _transposes(of: PixelSum) -> bool:
    return of.size == TRANSPOSABLE_BYTES


def _is_narrow(of: PixelSum) -> bool:
    """Whether a pixel is less than a vector, with no other group's channels and no padding beside it."""
    return of.goal.length(of.channel) * of.size < VECTOR_BYTES and _transposes(of) and not of.product.group


def _depth(of: PixelSum) -> int:
    return DEPTH_BYTES // of.size


def cuts_of(of: PixelSum) -> list[Cut]:
    """The cuts that fit a block, the quickest first."""
    return sorted(_cuts(of), key=lambda cut: cut.pace(of).cycles(of.goal))


def _cuts(of: PixelSum) -> Iterator[Cut]:
    goal, boxes = of.goal, {True: _boxes(of), False: _dense_boxes(of)}
    tiles = (Cut(tile, {}, across) for tile, across in _tiles(of))
    for cut in (replace(tile, box=box) for tile in tiles for box in boxes[tile.has_halo(of)]):
        (teams, each, width), halo = cut.shape(of), cut.has_halo(of)
        registers = each * width // 2 + (64 if (halo and not cut.across) or not goal.arch.has_wgmma else 40)
        fits = teams <= _MOST_TEAMS and width <= MOST_COLUMNS and registers <= registers_for(teams * TEAM_THREADS)
        if fits and not (halo and cut.across and not _is_described(cut.box, of)):
            ways = (False, True) if goal.arch.has_bulk_copy and not of.product.definition.siblings else (False,)
            counts = of.shares(of.product.blocks(cut.tile, goal), cut.box)
            # Another block's teams cover the waits of those that gather their fragments.
            two = cut.has_runs(of) and registers <= registers_for(2 * teams * TEAM_THREADS)
            options = itertools.product(counts, ways, range(1, 2 + two))
            cuts = (replace(cut, share=count, staged=way, resident=n) for count, way, n in options)
            yield from (each for each in cuts if each.depth(of) >= _LEAST_DEPTH)


def _tiles(of: PixelSum) -> Iterator[tuple[dict[Var, int], bool]]:
    goal, filters, line = of.goal, of.product.filters, SWIZZLES[-1] // TRANSPOSABLE_BYTES

    def parts(axis: Var, limits: tuple[int, ...]) -> set[int]:
        """Whole panels, or one."""
        if axis is filters and (group := of.product.group):  # which no tile may straddle
            return {max(n for n in range(1, most + 1) if group % n == 0) for most in limits}
        if (length := goal.length(axis)) <= line:
            return {length if length < GROUP else 1 << (length - 1).bit_length()}
        return {even_part(length, most, line) for most in limits}

    whole = (line, 2 * line, 3 * line, 4 * line)
    counts = [1, _MOST_TEAMS]
    if _is_narrow(of):  # teams share the rows of a window as they come
        counts = [n * TEAM // goal.points([of.channel, *of.shifts[-1:]]) for n in range(2, _MOST_TEAMS + 1)]
    outer = [{even_part(goal.length(axis), most) for most in counts} for axis in of.shifts[:-1]]
    for channels, width in itertools.product(sorted(parts(of.channel, whole)), sorted(parts(filters, whole))):
        described = _transposes(of) and goal.arch.has_wgmma and channels >= 2 * GROUP
        inner = ({even_part(goal.length(axis), MOST_COLUMNS // channels)} for axis in of.shifts[-1:])
        halos = itertools.product(*map(sorted, (*outer, *inner))) if channels <= line else ()
        for shifts in dict.fromkeys([*halos, (1,) * len(of.shifts)]):
            tile = {filters: width, of.channel: channels, **dict(zip(of.shifts, shifts))}
            yield from ((tile, across) for across in (False, True)[: 1 + described])


def _dense_boxes(of: PixelSum) -> list[dict[Var, int]]:
    """Boxes of whole instructions' depths, for a tile of one shift.

    A dead step must find zeros in both factors. In a shifted or strided image, only one past the last image does.
    """

    def options(loop: Var) -> list[int]:
        length = of.goal.length(loop)
        whole = [n for n in range(1, min(length, _MOST_PIXELS) + 1) if loop.extent % n == 0]
        exact = (of.shifts or of.strided) and loop in of.terms[-2:]
        return whole if exact else sorted({*whole, *(1 << n for n in range(8) if 1 << n < 2 * max(length, _depth(of)))})

    def waste(box: dict[Var, int]) -> tuple[int, list[int]]:
        return of.slices(box) * (math.prod(box.values()) + 2 * _depth(of)), [-n for n in reversed(box.values())]

    shapes = (each for each in itertools.product(*map(options, of.terms[-3:])) if math.prod(each) % _depth(of) == 0)
    # A descriptor needs groups of 8 pixels, which short rows make only if those fill whole images' planes.
    even = (
        each for each in shapes if each[-1] not in (2, 4) or math.gcd(n := math.prod(each[-2:]), GROUP) in (n, GROUP)
    )
    fitting = (each for each in even if math.prod(each) <= _MOST_PIXELS)
    boxes = [dict.fromkeys(of.terms, 1) | dict(zip(of.terms[-3:], each)) for each in fitting]
    within = ([box for box in boxes if math.prod(box.values()) <= most] for most in (64, 128, _MOST_PIXELS))
    return list({tuple(box.values()): box for box in (min(each, key=waste) for each in within if each)}.values())


def _boxes(of: PixelSum) -> list[dict[Var, int]]:
    """Boxes of whole instructions' depths, for a tile with a halo: patches, or whole rows of a small image."""
    (*outer, x), length, found = of.terms, of.goal.length, {}
    for most, width in itertools.product((64, 128, _MOST_PIXELS), (GROUP, 2 * GROUP, length(x), 4 * GROUP)):
        for unit in (1, 2, 4, 8):
            box, room = {x: width}, most // width
            for loop in reversed(outer):
                box[loop] = even_part(length(loop), room, unit) if room >= unit and len(box) < 3 else 1
                room, unit = room // box[loop], 1 if math.prod(box.values()) % _depth(of) == 0 else unit
            if width <= most and math.prod(box.values()) % _depth(of) == 0:
                found[tuple(box.values())] = {loop: box[loop] for loop in of.terms}
                break
    return list(found.values())


def _is_described(box: dict[Var, int], of: PixelSum) -> bool:
    """Whether the image's terms come in even groups of 8 neighbours, with no dead step, which might not be zero."""
    *outer, x = box
    along = next((dim.taps[x] for dim in of.product.image.dims or () if x in dim.taps), 0)
    even = box[x] % _depth(of) == 0 or (box[x] == GROUP and bool(outer) and box[outer[-1]] % 2 == 0)
    return along == 1 and even and all(loop.extent % n == 0 for loop, n in box.items())

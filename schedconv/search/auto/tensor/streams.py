"""The ways to cut a product whose filters stream through shared memory, and what a block then does."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ....ir.hardware import BULK_EXTENT, BULK_RANK, KB, SECTOR_BYTES, VECTOR_BYTES, registers_for, round_up
from ....ir.index import Var
from ....ir.tensor_cores import GROUP, MOST_COLUMNS, SWIZZLES
from ..fitting import ceil_div, even_part, shares
from .layer import TEAM, TEAM_THREADS, WIDE_STORE, Layer
from .pace import STORE_CYCLES, Pace, wgmma_cycles

_SPARE_BYTES = 2 * KB
_FRAGMENT_CYCLES = 100


@dataclass(frozen=True)
class Stream:
    """A block's tile. The pixels of an image are a run whose rows start `pitch` apart, or with no pitch, patches.

    Where each tap has its own box, there is no halo, and all the images make one run.
    """

    images: int
    rows: int
    columns: int
    filters: int
    pitch: int | None
    across: bool  # whether the pixels are the instruction's columns, and the filters its rows
    tapwise: bool  # whether each tap has a box of its own, which leaves out the elements that a stride skips
    taps: int = 1  # of a step of the filters' ring
    channels: int = 0  # of a slice
    resident: int = 1  # blocks of a multiprocessor
    share: int | None = None  # the slices of a block, if several share the sum
    rounds: int = 0  # in which its results go through shared memory
    groups: int = 1  # of filters, whose channels make up one row of the box
    lasting: bool = False  # whether blocks persist, so that the ring runs on into the next tile

    @property
    def run(self) -> int:
        return (self.rows * self.images // self.runs - 1) * (self.pitch or self.columns) + self.columns

    @property
    def runs(self) -> int:
        return 1 if self.tapwise else self.images

    @property
    def teams(self) -> int:
        if self.across:
            return ceil_div(self.filters, TEAM)
        return self.runs * ceil_div(self.run, TEAM) if self.pitch else 1

    @property
    def width(self) -> int:
        """The columns of an instruction."""
        return round_up(self.run if self.across else self.filters, GROUP)

    @property
    def accumulators(self) -> int:
        """The columns of all of a team's."""
        each = self.runs if self.across else 1 if self.pitch else ceil_div(self.run, TEAM)
        return self.width * each * self.groups

    def counts(self, layer: Layer) -> dict[Var, int]:
        pixels = dict(zip(reversed(layer.product.pixels), (self.columns, self.rows, self.images)))
        return pixels | {layer.product.filters: self.filters}

    def tiles(self, layer: Layer) -> int:
        return layer.product.blocks(self.counts(layer), layer.goal) // self.groups

    def blocks(self, layer: Layer) -> int:
        """The blocks of the multiprocessor with the most."""
        return ceil_div(self.tiles(layer) * self.parts(layer), layer.goal.multiprocessors)

    def slices(self, layer: Layer) -> int:
        return self.share or layer.slices(self.channels)

    def parts(self, layer: Layer) -> int:
        return ceil_div(layer.slices(self.channels), self.share) if self.share else 1

    def room(self, layer: Layer) -> int:
        return layer.goal.shared_bytes(self.resident) - _SPARE_BYTES - self.result_bytes(layer)

    def result_bytes(self, layer: Layer) -> int:
        size = 4 if self.share else layer.product.definition.buffer.dtype.itemsize
        return self.rounds and round_up(math.prod(self.counts(layer).values()) * self.groups * size // self.rounds, KB)

    def buffer_bytes(self, layer: Layer) -> tuple[int, int]:
        """The bytes of a step of the inner ring, and of the box that lasts a slice."""
        row, channels = layer.row_bytes(self.channels), self.channels * self.groups
        filters = self.taps * self.groups * round_up(self.filters, TEAM if self.across else GROUP) * row
        if self.tapwise:
            return filters + round_up(self.run, GROUP) * layer.row_bytes(channels), 0
        return filters, layer.box_bytes(self.counts(layer), channels)

    def multiply_cycles(self, layer: Layer) -> float:
        """The cycles for one instruction's depth."""
        if not layer.goal.arch.has_wgmma:
            # A warp loads a fragment for each row and each column of its own part.
            lone = self.pitch and not self.across
            return self.teams * (self.accumulators + (0.8 * self.width if lone else _FRAGMENT_CYCLES))
        waits = 2.5 if layer.strided and not self.tapwise else 1  # for `ldmatrix`, which nothing then overlaps
        return self.teams * self.accumulators / self.width * wgmma_cycles(self.width) * waits

    def pace(self, layer: Layer) -> Pace:
        ring_steps = self.slices(layer) * layer.tap_count / self.taps
        pixels = self.run if self.tapwise else layer.box(self.counts(layer)) / layer.tap_count
        pixels *= 3 if layer.channels * layer.size % SECTOR_BYTES else 1  # such pixels come a piece at a time
        if layer.goal.arch.has_wgmma:  # the bulk engine fetches nothing for a slice's dead channels
            pixels *= layer.channels / round_up(layer.channels, self.channels)
        scattered = not layer.stores_filters and not (self.across and self.columns >= min(layer.width, 32))
        store: float = STORE_CYCLES * self.teams * self.accumulators * (1 + 2 * scattered)
        store *= 1 + len(layer.residuals) * (0.75 if self.across else 0.25)  # loads are as wide as the stores
        if layer.goal.arch.has_wgmma and self.across:  # past the last filter, each store has a test
            store *= 1.25 if layer.filters % TEAM else 1
        elif layer.goal.arch.has_wgmma:  # more stores, each narrower
            store *= 0.8 + 0.2 * WIDE_STORE / math.gcd(self.width, WIDE_STORE)
        return Pace(
            self.tiles(layer) * (parts := self.parts(layer)),
            self.resident,
            ring_steps * self.taps * self.channels / layer.depth,
            ring_steps,
            self.multiply_cycles(layer),
            (self.filters + pixels) * self.groups,
            store * (2 if parts > 1 else 1) * (0.5 if self.rounds else 1),
            layer.partial_bytes(parts),
        )

    def cycles(self, layer: Layer) -> float:
        # Short rows move less well.
        narrow = 1 + 0.05 * max(layer.line / self.channels / self.groups, 1) + 0.1 * self.tapwise / self.columns
        return narrow * (1 if self.pitch else 0.97) * self.pace(layer).cycles(layer.goal)


def streams_of(layer: Layer) -> list[Stream]:
    """The ways to stream a layer that fit, the quickest first."""
    tiles = (each for tile in dict.fromkeys(_tiles(layer)) for each in _grouped(tile, layer) if _fits(each, layer))
    parts = (each for tile in tiles for part in _shared(tile, layer) for each in _stored(part, layer))
    streams = [stream for part in parts for stream in _rings(part, layer)]
    many = (
        s for s in streams if s.tapwise and not s.share and s.blocks(layer) > s.resident and layer.goal.arch.has_wgmma
    )
    streams += [replace(stream, lasting=True) for stream in many]
    return sorted(streams, key=lambda stream: stream.cycles(layer))


def _tiles(layer: Layer) -> Iterator[Stream]:
    product, goal = layer.product, layer.goal
    columns, rows, images = [*(product.length(axis, goal) for axis in reversed(product.pixels)), 1, 1][:3]
    ways = [(False, not layer.taps), (True, not layer.taps)]
    if layer.strided:  # only `ldmatrix` reads a strided box, and `wgmma` has no way to use it for its columns
        ways = [(False, True), (True, True), (False, False), *[(True, False)] * (not goal.arch.has_wgmma)]
    elif layer.taps and goal.arch.has_wgmma and columns < TEAM // 2:  # a halo would leave much of a run dead
        ways += [(False, True), (True, True)]
    if goal.arch.has_wgmma and not layer.zero_past_the_channels:  # as the columns' descriptor would need
        ways = [(across, tapwise) for across, tapwise in ways if not across]
    for (across, tapwise), most in itertools.product(ways, (256, 224, 192, 128, 64, 32)):
        shapes, counts = list[tuple[int, int, int | None]](), _filter_counts(layer, across)
        for width in dict.fromkeys(
            _part(columns, n, layer.transposes_image) for n in (most, 62, 30, 16, GROUP) if n <= most
        ):
            pitch = width if tapwise or layer.strided else product.reach(layer.plane[-1], width, goal)
            shapes.append((even_part(rows, (most - width) // pitch + 1), width, pitch))
        if tapwise and not layer.transposes_image:
            box = _box(images, rows, columns, most)
            yield from (Stream(*box, filters, box[-1], across, tapwise) for filters in counts)
        if rows > 1 and not tapwise and across and goal.arch.has_wgmma:
            shapes.append((even_part(rows, most // GROUP), GROUP, None))
        elif rows > 1 and not (tapwise or across or goal.arch.has_wgmma):
            shapes += [(GROUP, even_part(columns, n * most // GROUP, GROUP), None) for n in (1, 2) if most >= TEAM]
        for (height, width, step), filters in itertools.product(shapes, counts):
            tile = Stream(1, height, width, filters, step, across, tapwise)
            whole = step and not tapwise and (height, width) == (rows, columns) and len(product.pixels) > 2
            yield from (replace(tile, images=n) for n in (1, 2, 4) if n == 1 or (whole and n <= images))


def _box(images: int, rows: int, columns: int, most: int) -> tuple[int, int, int]:
    """The box of at most so many pixels of which the fewest cover the images, with rows as long as may be."""

    def boxes() -> Iterator[tuple[int, int, int]]:
        for width in (even_part(columns, n) for n in (most, 64, 32, 16, 8, 4, 2) if n <= most):
            for height in (even_part(rows, n) for n in (most // width, 8, 4, 2, 1) if n * width <= most):
                yield even_part(images, most // (width * height)), height, width

    return min(boxes(), key=lambda box: math.prod(map(ceil_div, (images, rows, columns), box)))


def _part(length: int, most: int, transposed: bool, unit: int = 1) -> int:
    """A transposed operand is read in whole panels, or in whole runs of one."""
    return even_part(length, most, unit if not transposed else TEAM if min(length, most) > TEAM else GROUP)


def _grouped(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile for one group, and for as many as fill a row of the box. Short rows move slowly."""
    yield tile
    whole = layer.product.group == tile.filters and layer.channels % layer.depth == 0 and layer.product.channels_last
    if whole and not tile.across and tile.filters % GROUP == 0 and len(layer.product.channels) == 1:
        count = layer.goal.length(layer.product.filters) // tile.filters
        groups = math.gcd(count, max(SWIZZLES[-1] // layer.size // layer.channels, 1))
        yield from [replace(tile, groups=groups)] * (groups > 1 and layer.product.filters.extent.fixed)


def _shared(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile with all of the sum, and with each share of it that is worth trying."""
    yield tile
    if all(map(layer.goal.knows, layer.product.channels)) and not layer.residuals:
        counts = shares(tile.tiles(layer), layer.slices(layer.chunk), layer.goal)
        yield from (replace(tile, channels=layer.chunk, share=count) for count in counts)


def _stored(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile with its results stored from registers, and through shared memory: whole, or half at a time."""
    yield tile
    definition = layer.product.definition
    size = 4 if tile.share else definition.buffer.dtype.itemsize
    rows = tile.filters * size % SECTOR_BYTES == 0 and layer.filters * size % VECTOR_BYTES == 0
    plain = layer.stores_filters and not definition.siblings and not layer.product.by_phases()
    if rows and plain and layer.goal.arch.has_wgmma and len(definition.axes) + bool(tile.share) <= BULK_RANK:
        yield replace(tile, rounds=1)
        line = tile.columns if tile.across else tile.filters
        if line == tile.width == tile.accumulators > MOST_COLUMNS // 2 and line % TEAM == 0:
            yield replace(tile, rounds=2)


def _filter_counts(layer: Layer, across: bool) -> list[int]:
    limits = (256, 192, 128, 64) + (32,) * (not (across or layer.goal.arch.has_wgmma))
    if layer.product.group:
        return [max(n for n in range(1, most + 1) if layer.filters % n == 0) for most in limits]
    units = (TEAM,) if across else (WIDE_STORE,) if layer.residuals else (GROUP, WIDE_STORE)
    counts = (_part(layer.filters, most, layer.transposes_weights, unit) for unit in units for most in limits)
    return list(dict.fromkeys(n if layer.transposes_weights else min(n, layer.filters) for n in counts))


def _registers(tile: Stream, layer: Layer) -> int:
    biases = 0 if tile.across else tile.filters // 4
    return (
        tile.accumulators // 2
        + biases
        + layer.residual_registers(tile.accumulators // 2)
        + (40 if layer.goal.arch.has_wgmma else 80)
    )


def _fits(tile: Stream, layer: Layer) -> bool:
    spans = zip(reversed(layer.plane), (tile.columns, tile.rows))
    reach = max(layer.product.reach(axis, count, layer.goal) for axis, count in spans)
    few = (
        tile.teams <= 4
        and tile.accumulators <= MOST_COLUMNS
        and _registers(tile, layer) <= registers_for(TEAM_THREADS * tile.teams)
    )
    return few and (reach <= BULK_EXTENT or tile.run <= 32 or bool(layer.product.hop))


def _rings(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The largest slice that fits, with one block to a multiprocessor or two, and a tap a step or a row of them."""
    row = layer.goal.length(layer.product.taps[-1]) if len(layer.taps) > 1 and not tile.tapwise else 1
    registers = _registers(tile, layer) - (0 if layer.taps else 12)  # with no taps, addresses take fewer
    two = tile.blocks(layer) > 1 and registers <= registers_for(2 * TEAM_THREADS * tile.teams)
    for resident, taps in itertools.product(range(1 + two, 0, -1), dict.fromkeys((1, row))):
        for cut in (1,) if tile.share else (1, 2, 4):
            channels = even_part(layer.channels, max(layer.chunk // cut, layer.depth), layer.depth)
            channels = layer.full_chunk if tile.tapwise and cut == 1 else channels
            stream = replace(tile, taps=taps, channels=channels, resident=resident)
            step, box = stream.buffer_bytes(layer)
            # With no loop over slices, CUDA's compiler loads the fragments of many taps ahead, and spills.
            spills = not layer.goal.arch.has_wgmma and tile.across and stream.slices(layer) == 1 and cut < 4
            if least_depth(stream, layer) * step + box <= stream.room(layer) and not (spills and layer.taps):
                yield stream
                yield from _longer_slices(stream, layer) if cut == 1 else ()
                break


def _longer_slices(stream: Stream, layer: Layer) -> Iterator[Stream]:
    """A small tile's step is over before the ring has turned, so it may take several panels of channels."""
    whole = stream.channels * layer.size == SWIZZLES[-1] and layer.channel.extent.fixed and stream.tapwise
    plain = layer.goal.arch.has_wgmma and not (layer.product.group or layer.product.hop or layer.channels % GROUP)
    for panels in (2, 3, 4) if whole and plain else ():
        share = stream.share and stream.share // panels
        longer = replace(stream, channels=stream.channels * panels, share=share)
        even = stream.slices(layer) % panels == 0 == ceil_div(layer.channels, stream.channels) % panels
        if even and least_depth(longer, layer) * longer.buffer_bytes(layer)[0] <= stream.room(layer):
            yield longer


def least_depth(stream: Stream, layer: Layer) -> int:
    """The fewest buffers of a ring.

    `wgmma` still reads one buffer while the next is used, and two more should be on their way.
    """
    wanted = 4 if layer.taps and stream.taps == 1 and (layer.goal.arch.has_wgmma or not stream.pitch) else 3
    wanted = 2 if stream.resident > 1 and not layer.taps else wanted  # the other block covers the waits
    return min(wanted, stream.slices(layer) * layer.tap_count // stream.taps)

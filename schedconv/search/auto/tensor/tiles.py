"""Lists the ways to stream a layer that fit a block, and ranks them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ....ir import expr as ir
from ....ir.hardware import BULK_EXTENT, BULK_RANK, SECTOR_BYTES, VECTOR_BYTES, registers_for
from ....ir.tensor_cores import GROUP, MOST_COLUMNS, SWIZZLES
from ..fitting import ceil_div, even_part, shares
from .layer import TEAM, TEAM_THREADS, WIDE_STORE, Layer
from .streams import Stream

_REFINED = 24  # of the best plain ways
_LASTING_REGISTERS = 8  # that a persistent block needs for its tile's place


def streams_of(layer: Layer) -> list[Stream]:
    """The ways to stream a layer, the quickest first. Only the best plain ones are tried with the finer options."""

    def ranked(streams: Iterable[Stream]) -> list[Stream]:
        return sorted(dict.fromkeys(streams), key=lambda stream: stream.pace(layer).cycles(layer.goal))

    tiles = (each for tile in dict.fromkeys(_tiles(layer)) for each in _grouped(tile, layer) if _fits(each, layer))
    plain = ranked(stream for tile in tiles for part in _shared(tile, layer) for stream in _rings(part, layer))
    best = dict.fromkeys(replace(stream, taps=1, channels=layer.chunk, resident=1) for stream in plain)
    stored = (each for tile in itertools.islice(best, _REFINED) for each in _stored(tile, layer))
    longer = (each for tile in stored for stream in _rings(tile, layer) for each in _longer_slices(stream, layer))
    return ranked(each for stream in longer for each in _lasting(stream, layer))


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
    """An even part of a length. A transposed operand is read in whole panels, or in whole runs of one."""
    return even_part(length, most, unit if not transposed else TEAM if min(length, most) > TEAM else GROUP)


def _grouped(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile for one group, and for as many as fill a row of the box. Short rows move slowly."""
    yield tile
    vectors = layer.channels * layer.size % VECTOR_BYTES == 0
    whole = layer.product.group == tile.filters and vectors and layer.product.channels_last
    if whole and not tile.across and tile.filters % GROUP == 0 and len(layer.product.channels) == 1:
        count = layer.goal.length(layer.product.filters) // tile.filters
        groups = math.gcd(count, max(SWIZZLES[-1] // layer.size // layer.channels, 1))
        yield from [replace(tile, groups=groups)] * (groups > 1 and layer.product.filters.extent.fixed)


def _shared(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile with all of the sum, and with each share of it that is worth trying."""
    yield tile
    term = layer.product.definition.reductions[0].term
    bare = ir.unguarded(term) is term  # a part could not be mended alone, where a term to leave out made it NaN
    if layer.goal.knows(*layer.product.channels) and bare and not layer.residuals:
        counts = shares(tile.tiles(layer), layer.slices(layer.chunk), layer.goal)
        yield from (replace(tile, channels=layer.chunk, share=count) for count in counts)


def _stored(tile: Stream, layer: Layer) -> Iterator[Stream]:
    """The tile with its results stored from registers, and through shared memory: whole, or half at a time."""
    yield tile
    definition = layer.product.definition
    size = tile.result_size(layer)
    rows = tile.filters * size % SECTOR_BYTES == 0 and layer.filters * size % VECTOR_BYTES == 0
    plain = layer.can_stage_results and not layer.residuals and layer.goal.arch.has_wgmma
    if (rows or layer.ragged) and plain and len(definition.axes) + bool(tile.share) <= BULK_RANK:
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
    biases = 0 if tile.across else layer.bias_registers(tile.filters)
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
    row = 1 if layer.transposes_weights else row  # which would need a repack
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
            if stream.least_depth(layer) * step + box <= stream.room(layer) and not (spills and layer.taps):
                yield stream
                break


def _longer_slices(stream: Stream, layer: Layer) -> Iterator[Stream]:
    """The stream, and any with several panels of channels a step, since a small tile's steps are too brief."""
    yield stream
    whole = stream.channels * layer.size == SWIZZLES[-1] and layer.channel.extent.fixed and stream.tapwise
    plain = layer.goal.arch.has_wgmma and not (layer.product.group or layer.product.hop or layer.channels % GROUP)
    for panels in (2, 3, 4) if whole and plain else ():
        share = stream.share and stream.share // panels
        longer = replace(stream, channels=stream.channels * panels, share=share)
        even = stream.slices(layer) % panels == 0 == ceil_div(layer.channels, stream.channels) % panels
        if even and longer.least_depth(layer) * longer.buffer_bytes(layer)[0] <= stream.room(layer):
            yield longer


def _lasting(stream: Stream, layer: Layer) -> Iterator[Stream]:
    yield stream
    # Where the columns' places take a division, CUDA's compiler works them all out ahead of the turns.
    divides = stream.across and stream.in_pieces(layer) and stream.columns % GROUP and not stream.rounds
    spare = _LASTING_REGISTERS + (stream.accumulators // 2 if divides else 0)
    fits = _registers(stream, layer) + spare <= registers_for(TEAM_THREADS * stream.teams)
    many = stream.tapwise and not stream.share and stream.blocks(layer) > stream.resident
    if fits and many and layer.goal.arch.has_wgmma:
        yield replace(stream, lasting=True)

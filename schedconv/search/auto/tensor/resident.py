"""Layers whose filters all fit in shared memory, with the pixels as the instruction's rows."""

import math
from collections.abc import Mapping

from ....ir.hardware import KB, WGMMA_SPARE_REGISTERS, registers_for, round_up
from ....ir.index import Var
from ....ir.tensor_cores import DEPTH_BYTES, GROUP, MOST_COLUMNS
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Engine
from ..fitting import ceil_div, even_part, fresh
from .layer import MANY_TURNS, SPARE_BYTES, TEAM, TEAM_THREADS, WIDE_STORE, Layer

TEAMS = range(1, 7)
_WIDE_TEAMS = 3  # of up to 128 filters each; a fourth leaves too few registers
_LIGHT_FILTERS = 40 * KB  # up to which memory is the bound


def loaded_once_schedule(layer: Layer, choices: Choices) -> Schedule:
    """A schedule in which each block has one tile, and loads the filters for it.

    Memory is the bound, and many small blocks keep it busiest.
    """
    patches = min(max(128 // round_up(layer.filters, 16), 1), 4) if layer.taps else 1 + (layer.filters < WIDE_STORE)
    tile = layer.patch(TEAM * choices.pick("patches", patches, (1, 2, 4, 8)))
    copy = choices.engine("async")
    schedule = layer.taps_first(layer.tiled(tile)).tensorize(
        layer.names(tile), layer.product.filters.name, layer.channel.name
    )
    schedule = layer.packed(schedule).stage(layer.weights, "shared", copy=copy)
    schedule = layer.channels_last(schedule).stage(layer.image, "shared", copy=copy)
    if _stages_results(layer, layer.ragged, choices):
        schedule = schedule.stage(layer.product.definition.buffer.name, "shared", copy="bulk")
    early = choices.pick(
        "biases", layer.goal.arch.has_wgmma or (bool(layer.taps) and layer.filters > 16), (False, True)
    )
    return layer.with_residuals(layer.with_biases(schedule) if early else schedule, choices)


def resident_schedule(layer: Layer, choices: Choices) -> Schedule:
    """A schedule in which blocks persist, and each team takes tiles of the image through a ring of its own."""
    product, channel, filters = layer.product, layer.channel.name, layer.product.filters.name
    thin = layer.row_bytes(layer.chunk) <= DEPTH_BYTES and layer.filters <= 64 and layer.turns >= MANY_TURNS
    tile = layer.patch(TEAM * choices.pick("patches", 2 if thin else 1, (1, 2, 4)))
    buffers, light = layer.buffers(tile), layer.filter_bytes <= _LIGHT_FILTERS and bool(layer.taps) and layer.size == 2
    halves = layer.filters > 128  # each has a team's threads, and they share a tile
    busy = 6 if layer.size == 1 else 4  # teams; with bytes, more of a tile's time is its store
    most = 1 if halves else busy if layer.turns >= MANY_TURNS else min(layer.turns, 3)
    size = math.prod(tile.values()) * layer.filters * product.definition.buffer.dtype.itemsize
    results = ceil_div(size, layer.box_bytes(tile, layer.chunk))  # the buffers that a team's would displace
    results *= _stages_results(layer, (layer.ragged or layer.uneven) and buffers >= 2 * (2 + results), choices)
    teams = min(_most_teams(layer, tile), max(buffers // (2 + results), min(buffers, 2)), most)
    teams = choices.pick("teams", teams, TEAMS)
    deepest = 6 if halves else 2 if light or (thin and layer.size > 1) or layer.turns < MANY_TURNS else 4
    depth = choices.pick("depth", max(min(buffers // teams - results, deepest), 1), (1, 2, 3, 4, 6))

    schedule, at = layer.tiled(tile).persist(teams=teams), "turn"
    if layer.chunk < layer.channels:
        at = fresh("chunk", product.definition)
        schedule = schedule.split(channel, layer.chunk, outer=at).reorder(at, *layer.taps, channel)
    else:
        schedule = layer.taps_first(schedule)
    schedule = schedule.tensorize(layer.names(tile), filters, channel, columns=128 if halves else None)
    schedule = layer.channels_last(schedule.threads(f"{filters}_part") if halves else schedule)
    # The bulk engine takes a box a pixel at a time, which is too slow for small pixels at the speed of memory.
    schedule = resident_stages(layer, schedule, at, depth, choices.engine("async" if light else "bulk"))
    if results:
        schedule = schedule.stage(product.definition.buffer.name, "shared", per="team", copy="bulk")
    return layer.with_residuals(schedule, choices)


def _stages_results(layer: Layer, usual: bool, choices: Choices) -> bool:
    return layer.can_stage_results and choices.pick("staged", usual, (False, True))


def can_widen(layer: Layer) -> bool:
    """Whether it has no taps, and more filters than an instruction takes, and yet they all fit."""
    plain = layer.stores_filters and layer.product.channels_last and not (layer.taps or layer.residuals)
    many = layer.one_set_of_filters and MOST_COLUMNS < layer.filters <= _WIDE_TEAMS * 128
    return layer.goal.arch.has_wgmma and plain and many and _wide_buffers(layer) >= 4


def _wide_buffers(layer: Layer) -> int:
    row = layer.row_bytes(layer.chunk)
    filter_bytes = _WIDE_TEAMS * 128 * ceil_div(layer.channels, layer.chunk) * row
    return (layer.goal.arch.shared_bytes - SPARE_BYTES - filter_bytes) // (TEAM * row)


def wide_schedule(layer: Layer, choices: Choices) -> Schedule:
    """A schedule in which blocks persist and their teams share each tile. Each store is a whole vector."""
    product, channel, filters = layer.product, layer.channel.name, layer.product.filters.name
    tile = _wide_tile(layer)
    parts = {teams: round_up(ceil_div(layer.filters, teams), WIDE_STORE) for teams in (_WIDE_TEAMS, 2)}
    teams, each = min(parts.items(), key=math.prod)  # the fewest dead filters
    pixels = tuple(axis.name for axis in tile)
    chunk, pitch = fresh("chunk", product.definition), tile[layer.plane[-1]] if len(tile) > 1 else None

    schedule = layer.tiled(tile, teams * each).persist(teams=1).split(channel, layer.full_chunk, outer=chunk)
    schedule = schedule.tensorize(pixels, filters, channel, pitch=pitch, columns=each).threads(f"{filters}_part")
    return resident_stages(
        layer, schedule, chunk, choices.pick("depth", min(_wide_buffers(layer), 6), (3, 4, 8)), "bulk"
    )


def _wide_tile(layer: Layer) -> dict[Var, int]:
    """The tile of a wide layer.

    With no halo, a tile's rows may as well come from several images, where that saves a turn.
    """
    *others, x = layer.product.pixels
    widths = [even_part(layer.width, TEAM // rows) for rows in range(1, GROUP + 1)]
    tiles = [{y: TEAM // width, x: width} for y in reversed(others) for width in widths if 2 * width <= TEAM]

    def cost(tile: dict[Var, int]) -> tuple[int, bool, int]:
        blocks = layer.product.blocks(tile | {layer.product.filters: layer.filters}, layer.goal)
        return ceil_div(blocks, layer.goal.multiprocessors), not tile.keys() <= set(layer.plane), blocks

    return min([{x: widths[0]}, *tiles], key=cost)


def resident_stages(layer: Layer, schedule: Schedule, at: str, depth: int, copy: Engine) -> Schedule:
    schedule = layer.with_biases(layer.packed(schedule).stage(layer.weights, "shared", copy="bulk"))
    return schedule.stage(layer.image, "shared", at=at, per="team", copy=copy).pipeline(at, depth)


def _most_teams(layer: Layer, tile: Mapping[Var, int]) -> int:
    """The most teams that have the registers for their accumulators and biases, and for `mma.sync` their fragments."""
    accumulators = math.prod(tile.values()) * round_up(layer.filters, GROUP) // TEAM_THREADS
    needed = (
        accumulators
        + layer.bias_registers(layer.filters)
        + WGMMA_SPARE_REGISTERS
        + (10 if layer.goal.arch.has_wgmma else 50)
    )
    needed += layer.residual_registers(accumulators)
    return max((teams for teams in TEAMS if registers_for(TEAM_THREADS * teams) >= needed), default=1)

"""Products on tensor cores whose filters pass through a ring, a slice of channels at a time."""

import math
from dataclasses import replace

from ....ir.hardware import VECTOR_BYTES
from ....ir.tensor_cores import GROUP
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, even_part
from ..plain import plain_schedule
from .layer import WARP_ROWS, Layer
from .streams import Stream, least_depth, streams_of

_OFFERED_TILES = 16
_LATENCY_CYCLES = 1500  # of a copy
_WORTH_PACKING = 512  # pixels that read each weight


def pipelined_schedule(layer: Layer, choices: Choices) -> Schedule:
    product, goal, channel = layer.product, layer.goal, layer.channel.name
    if not (streams := streams_of(layer)):
        return plain_schedule(product.definition, goal, choices)
    stream = streams[choices.pick("tile", 0, range(min(len(streams), _OFFERED_TILES)))]
    alone = replace(stream, resident=1)
    lasting = not layer.taps and choices.pick("persist", _lasts(alone, layer), (False, True))
    depth, slices = _depths(alone if lasting else stream, layer, lasting, choices)

    schedule = layer.tiled(stream.counts(layer), stream.filters)
    if stream.across and stream.images > 1:
        schedule = schedule.per_thread(**{list(product.pixels)[-3].name: stream.images})
    schedule = schedule.persist() if lasting else schedule
    schedule = schedule.slice(**{other.name: 1 for other in product.channels[:-1]}, **{channel: stream.channels})
    if layer.taps and not product.channels_last:
        schedule = schedule.reorder(*layer.taps, channel)
    schedule, per = _instruction(schedule, stream, layer, choices)

    at = layer.taps[-1 if stream.taps == 1 else -2] if layer.taps else f"{channel}_slice"
    schedule = layer.channels_last(schedule).stage(
        layer.image, "shared", at=at if stream.tapwise else None, copy="bulk"
    )
    if not stream.tapwise:
        schedule = schedule.pipeline(f"{channel}_slice", slices)
    if _packs(stream, layer, choices):
        schedule = layer.packed(schedule)
    schedule = schedule.stage(layer.weights, "shared", at=at, per=None if stream.tapwise else per, copy="bulk")
    schedule = schedule.pipeline(at, depth)
    early = bool(layer.taps or layer.residuals) and (
        stream.across or bool(stream.pitch)
    )  # patches need all their registers
    schedule = layer.with_biases(schedule) if choices.pick("biases", early, (False, True)) else schedule
    return layer.with_residuals(schedule, choices)


def _instruction(schedule: Schedule, stream: Stream, layer: Layer, choices: Choices) -> tuple[Schedule, str | None]:
    """The schedule with its instruction, and any thread loop at whose values the filters all differ."""
    filters, channel, pixels = layer.product.filters.name, layer.channel.name, layer.names(stream.counts(layer))
    pitch = None if isinstance(pixels, str) else stream.pitch
    parts = f"{pixels if isinstance(pixels, str) else '_'.join(pixels)}_part"
    if not stream.across:
        schedule = schedule.tensorize(pixels, filters, channel, pitch=pitch)
        return schedule.threads(parts) if stream.pitch else schedule, None
    if layer.goal.arch.has_wgmma:
        return schedule.tensorize(filters, pixels, channel, pitch=pitch).threads(f"{filters}_part"), f"{filters}_part"
    # A warp of `mma.sync` loads the least where its part is nearly square.
    columns = even_part(stream.run, choices.pick("columns", 64, (32, 104)), GROUP)
    schedule = schedule.tensorize(filters, pixels, channel, pitch=pitch, rows=WARP_ROWS, columns=columns)
    each = even_part(ceil_div(stream.filters, WARP_ROWS), choices.pick("rows", 4, (2, 3)))
    return schedule.split(f"{filters}_part", each, outer=f"{filters}_warp").threads(parts, f"{filters}_warp"), None


def _lasts(stream: Stream, layer: Layer) -> bool:
    """Whether a block has many tiles, and a ring long enough to fetch the next while it stores one."""
    deep = stream.room(layer) >= 4 * stream.buffer_bytes(layer)[0]
    return layer.goal.arch.has_wgmma and stream.across and stream.teams > 1 and deep and stream.blocks(layer) >= 4


def _depths(stream: Stream, layer: Layer, lasting: bool, choices: Choices) -> tuple[int, int]:
    """The depths of the inner ring, whose copies run far enough ahead to cover their latency, and of the image's."""
    (step, box), room, slices = stream.buffer_bytes(layer), stream.room(layer), stream.slices(layer)
    steps = slices * layer.tap_count // stream.taps * (stream.blocks(layer) if lasting else 1)
    cycles = stream.multiply_cycles(layer) * stream.taps * stream.channels / layer.depth * stream.resident
    wanted = 6 if lasting else 2 + math.ceil(_LATENCY_CYCLES / cycles)  # a store takes longer than a copy
    most = min(wanted, (room - box * min(slices, 2)) // step, steps)
    most = 8 if most >= 8 and not box else min(most, 6)  # in a short step, even a division by 6 shows
    depth = choices.pick("depth", max(most, least_depth(stream, layer)), range(2, min(steps, 8) + 1))
    if not box:
        return depth, 0
    return depth, choices.pick(
        "slices", max(min((room - depth * step) // box, slices, 4), 1), range(1, min(slices, 4) + 1)
    )


def _packs(stream: Stream, layer: Layer, choices: Choices) -> bool:
    """Whether to pack the weights.

    Packing widens the stores, but a call that has not bound the weights pays for it each time.
    """
    product = layer.product
    last = product.weights.reads[0].indices[-1]
    if last.terms.get(layer.channel) != 1 or layer.channels * layer.size % VECTOR_BYTES or layer.residuals:
        return True
    pixels = math.prod(map(layer.goal.length, product.pixels))
    reused = pixels >= _WORTH_PACKING * (1 if len(product.pixels) > 1 else 8)
    described = stream.taps > 1 and layer.goal.arch.has_wgmma  # unpacked, a row of taps would need `ldmatrix`
    return choices.pick("packed", reused or described, (False, True))

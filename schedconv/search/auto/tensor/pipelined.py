"""Products on tensor cores whose filters pass through a ring, a slice of channels at a time."""

from ....ir.hardware import KB
from ....ir.tensor_cores import GROUP, SWIZZLES
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, even_part, fresh, shared_by_blocks
from ..plain import plain_schedule
from .layer import WARP_ROWS, Layer
from .pace import repack_cycles
from .streams import Stream
from .tiles import streams_of

_OFFERED_TILES = 24
_BAND = 8  # tiles
_CACHED_BYTES = 20 * KB * KB  # of weights, that L2 keeps beside a stream of pixels


def pipelined_schedule(layer: Layer, choices: Choices) -> Schedule:
    product, goal, channel = layer.product, layer.goal, layer.channel.name
    if not (streams := streams_of(layer)):
        return plain_schedule(product.definition, goal, choices)
    if layer.spare and (others := streams_of(padded := Layer(product, goal, padded=True))):
        copy = repack_cycles(goal.bytes(product.image.tensor), goal) * product.channels_last
        pays = others[0].pace(padded).cycles(goal) + copy < streams[0].pace(layer).cycles(goal)
        layer, streams = (padded, others) if choices.pick("padded", pays, (False, True)) else (layer, streams)
    if choices.modest:  # as an instruction's rows, an image of any layout can be read
        streams = [each for each in streams if not each.across] or streams
    stream = streams[choices.pick("tile", 0, range(min(len(streams), _OFFERED_TILES)))]
    counts, (depth, slices) = stream.counts(layer), _depths(stream, layer, choices)

    # Phases that skip steps differ in their work, so a persistent block must meet them all.
    skips = layer.live_share < 1 and stream.tapwise
    band = _band(stream, layer, choices)
    schedule = layer.tiled(counts, stream.filters, band, stream.groups, phases_first=skips and stream.lasting)
    if stream.across and stream.runs > 1:
        schedule = schedule.per_thread(**{list(product.pixels)[-3].name: stream.runs})
    schedule = schedule.persist() if stream.lasting else schedule
    schedule = schedule.slice(**{other.name: 1 for other in product.channels[:-1]}, **{channel: stream.channels})
    loops = [f"{each.name}_slice" for each in product.channels]
    if skips and layer.taps:  # with the taps outermost, the skipped steps come together, and leave no gaps in the ring
        schedule = schedule.reorder(*layer.taps, *loops, *(each.name for each in product.channels))
    else:
        schedule = layer.taps_first(schedule)
    schedule, _ = shared_by_blocks(schedule, loops, stream.share, product.definition)
    if stream.channels * layer.size > SWIZZLES[-1]:
        schedule = schedule.split(channel, SWIZZLES[-1] // layer.size, outer=fresh("panel", product.definition))
    schedule, per = _instruction(schedule, stream, layer, choices)

    at = layer.taps[-1 if stream.taps == 1 else -2] if layer.taps and not skips else f"{channel}_slice"
    schedule = layer.channels_last(schedule, layer.transposes_image)
    gather = _frames(stream, layer) if product.hop else None
    schedule = schedule.stage(layer.image, "shared", at=at if stream.tapwise else None, gather=gather, copy="bulk")
    if not stream.tapwise:
        schedule = schedule.pipeline(f"{channel}_slice", slices)
    if len(product.factors) == 2:
        packs = layer.must_pack or choices.pick("packed", stream.packs(layer), (False, True))
        schedule = layer.packed(schedule, stream.lasting) if packs else schedule
        schedule = schedule.stage(layer.weights, "shared", at=at, per=None if stream.tapwise else per, copy="bulk")
    schedule = schedule.pipeline(at, depth)
    if stream.rounds:
        halves = (
            f"{layer.plane[-1].name if stream.across else product.filters.name}_part" if stream.rounds > 1 else None
        )
        schedule = schedule.stage(product.definition.buffer.name, "shared", at=halves, copy="bulk")
    early = stream.across or bool(stream.pitch)  # patches need all their registers
    schedule = layer.with_biases(schedule) if choices.pick("biases", early, (False, True)) else schedule
    return layer.with_residuals(schedule, choices)


def _band(stream: Stream, layer: Layer, choices: Choices) -> int | None:
    """The filters of the tiles that go first, for all pixels. The blocks of one wave then share more in L2."""
    tiles = ceil_div(layer.filters, stream.filters)
    if layer.product.group or tiles < 2 * _BAND or stream.tiles(layer) <= max(tiles, layer.goal.multiprocessors):
        return None
    large = layer.filters * layer.channels * layer.tap_count * layer.size > _CACHED_BYTES
    band = even_part(tiles, choices.pick("band", _BAND if large else tiles, (_BAND // 2, _BAND, 2 * _BAND, tiles)))
    return band * stream.filters if band < tiles else None


def _frames(stream: Stream, layer: Layer) -> list[str]:
    """The loops that gather a slice of each frame of a signal."""
    name = "_".join(axis.name for axis in layer.product.pixels if stream.counts(layer).get(axis, 1) > 1)
    name, channel = name or layer.plane[-1].name, layer.channel.name
    return [f"{name}_part", name, f"{channel}_step", channel]


def _instruction(schedule: Schedule, stream: Stream, layer: Layer, choices: Choices) -> tuple[Schedule, str | None]:
    """The schedule with its instruction, and any thread loop at whose values the filters all differ."""
    filters, channel, counts = layer.product.filters.name, layer.channel.name, stream.counts(layer)
    pixels = layer.names(counts, layer.product.pixels if stream.tapwise else ())
    pitch = None if isinstance(pixels, str) else stream.pitch
    if pitch and stream.tapwise:  # a loop of one step is left out
        pitch = next(count for axis, count in counts.items() if axis.name == pixels[-1])
    parts = f"{pixels if isinstance(pixels, str) else '_'.join(pixels)}_part"
    columns = stream.width // stream.rounds if stream.rounds > 1 else None
    if not stream.across:
        schedule = schedule.tensorize(pixels, filters, channel, pitch=pitch, columns=columns)
        return schedule.threads(parts) if stream.pitch else schedule, None
    if layer.goal.arch.has_wgmma:
        schedule = schedule.tensorize(filters, pixels, channel, pitch=pitch, columns=columns)
        return schedule.threads(f"{filters}_part"), f"{filters}_part"
    # A warp of `mma.sync` loads the least where its part is nearly square.
    columns = even_part(stream.run, choices.pick("columns", 64, (32, 104)), GROUP)
    schedule = schedule.tensorize(filters, pixels, channel, pitch=pitch, rows=WARP_ROWS, columns=columns)
    each = even_part(ceil_div(stream.filters, WARP_ROWS), choices.pick("rows", 4, (2, 3)))
    return schedule.split(f"{filters}_part", each, outer=f"{filters}_warp").threads(parts, f"{filters}_warp"), None


def _depths(stream: Stream, layer: Layer, choices: Choices) -> tuple[int, int]:
    """The depths of the inner ring and of the image's."""
    (step, box), slices = stream.buffer_bytes(layer), min(stream.slices(layer), 4)
    depth = choices.pick("depth", stream.depth(layer), range(2, min(stream.steps(layer), 8) + 1))
    if not box:
        return depth, 0
    return depth, choices.pick(
        "slices", max(min((stream.room(layer) - depth * step) // box, slices), 1), range(1, slices + 1)
    )

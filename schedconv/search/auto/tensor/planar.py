"""Layers with no taps whose image and output lie plane by plane, as a 1x1 layer's do in NCHW."""

from ....ir.hardware import KB, VECTOR_BYTES, WARP
from ....ir.tensor_cores import GROUP
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, even_part, tiled
from .layer import TEAM, WARP_ROWS, Layer


def is_planar(layer: Layer) -> bool:
    product, x = layer.product, layer.plane[-1]
    along = product.image.dims and product.image.dims[-1].axis is x is product.definition.axes[-1]
    return bool(along) and not (product.taps or product.strided or product.group) and len(product.channels) == 1


def planar_schedule(layer: Layer, choices: Choices) -> Schedule:
    """The schedule of a planar layer.

    The image is read element by element as it lies, in the order that makes the stores widest.
    """
    teams = layer.goal.arch.has_wgmma and layer.channels > layer.chunk
    return _by_teams(layer, choices) if choices.pick("by teams", teams, (False, True)) else _by_warps(layer, choices)


def _by_teams(layer: Layer, choices: Choices) -> Schedule:
    """A planar schedule for `wgmma`.

    With the pixels as the instruction's rows, each element is read once for all of a block's filters.
    """
    x, channel = layer.plane[-1], layer.channel.name
    filters = min(even_part(layer.filters, choices.pick("most filters", 128, (64, 256)), GROUP), layer.filters)
    width = even_part(layer.width, TEAM * choices.pick("teams", 2, (1, 3)), TEAM)
    schedule = layer.tiled({x: width}, filters).slice(**{channel: layer.chunk})
    schedule = schedule.tensorize(x.name, layer.product.filters.name, channel).threads(f"{x.name}_part")
    copy = choices.engine("bulk")
    schedule = _weights_in_rows(layer, schedule).stage(layer.weights, "shared", copy=copy)
    schedule = schedule.stage(layer.image, "shared", copy=copy, pad=VECTOR_BYTES // layer.size)
    return schedule.pipeline(f"{channel}_slice", choices.pick("ring", 3, (1, 2, 4, 6)))


def _weights_in_rows(layer: Layer, schedule: Schedule) -> Schedule:
    return schedule if layer.channel in layer.product.weights.reads[0].indices[-1].terms else layer.packed(schedule)


def _by_warps(layer: Layer, choices: Choices) -> Schedule:
    """A planar schedule for `mma.sync`.

    With the pixels as its columns, a thread stores whole vectors, which few channels make the larger cost.
    """
    product, x, channel = layer.product, layer.plane[-1], layer.channel.name
    filters = even_part(layer.filters, choices.pick("filters", 256, (32, 64, 128)), WARP_ROWS)
    each = even_part(filters, choices.pick("filters a warp", 64, (16, 32)), WARP_ROWS)
    warps = choices.pick("warps", 4 if filters == each else 8, (2, 4, 8, 16))
    width = even_part(layer.width, max(warps // ceil_div(filters, each), 1) * WARP, WARP)
    schedule = tiled(Schedule(), product.definition.axes, {product.filters: min(filters, layer.filters), x: width})

    channels, ring = even_part(layer.channels, 64, layer.depth), None
    whole = layer.one_set_of_filters and filters >= layer.filters
    if channels < layer.channels or not layer.channel.extent.fixed:
        schedule, ring = schedule.slice(**{channel: channels}), f"{channel}_slice"
    elif whole and choices.pick("held", layer.filter_bytes > 5 * KB, (False, True)):
        schedule, ring = schedule.persist(), "turn"
    name = product.filters.name
    schedule = schedule.tensorize(name, x.name, channel, rows=WARP_ROWS, columns=WARP)
    schedule = schedule.split(f"{name}_part", each // WARP_ROWS, outer=f"{name}_warp")
    schedule = schedule.threads(f"{name}_warp", f"{x.name}_part")
    schedule = _weights_in_rows(layer, schedule).stage(layer.weights, "shared", copy="async")
    schedule = schedule.stage(layer.image, "shared", copy="async", pad=VECTOR_BYTES // layer.size)
    if ring:
        schedule = schedule.pipeline(ring, choices.pick("depth", 3 if ring == "turn" else 2, (2, 3, 4)))
    return layer.with_biases(schedule) if ring == "turn" else schedule

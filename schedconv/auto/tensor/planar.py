"""Layers with no taps whose image and output lie plane by plane, as a 1x1 layer's do in NCHW."""

from ...hardware import KB, VECTOR_BYTES, WARP
from ...schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, even_part, tiled
from .layer import WARP_ROWS, Layer


def is_planar(layer: Layer) -> bool:
    product, x = layer.product, layer.plane[-1]
    along = product.image.dims and product.image.dims[-1].axis is x is product.definition.axes[-1]
    return bool(along) and not (product.taps or product.strided or product.group) and len(product.channels) == 1


def planar_schedule(layer: Layer, choices: Choices) -> Schedule:
    """Memory is the bound, so the image is read cell by cell as it lies, in the order that makes the stores widest."""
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
    if layer.channel not in product.weights.reads[0].indices[-1].terms:  # or their rows would not be padded
        schedule = layer.packed(schedule)
    schedule = schedule.stage(layer.weights, "shared", copy="async")
    schedule = schedule.stage(layer.image, "shared", copy="async", pad=VECTOR_BYTES // layer.size)
    if ring:
        schedule = schedule.pipeline(ring, choices.pick("depth", 3, (2, 4)))
    return layer.with_biases(schedule) if ring == "turn" else schedule

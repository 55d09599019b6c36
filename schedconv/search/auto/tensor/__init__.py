"""Products on tensor cores. The filters stay in shared memory if they fit, and otherwise stream through it."""

from ....errors import ScheduleError
from ....ir.expr import Access
from ....ir.hardware import KB, VECTOR_BYTES
from ....ir.tensor_cores import GROUP, MOST_COLUMNS
from ....lang.schedule.schedule import Schedule
from ....lower.nests.mma import factors_of
from ..choices import Choices, Goal
from ..products import LONG_HOP, Contraction
from .layer import MANY_TURNS, TEAM, Layer
from .pipelined import pipelined_schedule
from .planar import is_planar, planar_schedule
from .resident import can_widen, loaded_once_schedule, resident_schedule, wide_schedule
from .runs import runs_schedule

_MOST_PLANAR_WORK = 130  # with `mma.sync`: multiply-adds for each element that is read or written


def suits_tensor_cores(product: Contraction, goal: Goal) -> bool:
    try:
        factors = factors_of(product.definition, goal.arch)
    except ScheduleError:
        return False
    steps = goal.points(product.taps + product.channels)
    slim = product.group and (product.group < GROUP or (not product.sums_pixels and Layer(product, goal).narrow))
    plain = all(isinstance(factor.value, Access) for factor in factors)
    return plain and steps >= GROUP and not slim and (len(product.factors) == 2 or _reads_in_place(product, goal))


def _reads_in_place(product: Contraction, goal: Goal) -> bool:
    """Whether neither factor needs a repack, which one array could not have for each."""
    if product.taps or len(product.pixels) > 1 or product.group:
        return False
    layer, last = Layer(product, goal), product.weights.reads[0].indices[-1]
    if product.sums_pixels:
        return layer.transposes_image and layer.transposes_weights
    return (product.channels_last or layer.transposes_image) and (
        layer.channel in last.terms or layer.transposes_weights
    )


def tensor_schedule(product: Contraction, goal: Goal, choices: Choices) -> Schedule:
    layer = Layer(product.by_frames() if product.hop >= LONG_HOP else product, goal)
    if product.hop >= LONG_HOP or len(product.factors) == 1 or layer.transposes_image:
        return pipelined_schedule(layer, choices)
    if layer.narrow:
        return runs_schedule(layer, choices)
    work = 0 if goal.arch.has_wgmma else layer.channels * layer.filters / (layer.channels + layer.filters)
    if is_planar(layer) and choices.pick("planar", work <= _MOST_PLANAR_WORK, (False, True)):
        return planar_schedule(layer, choices.within("planar"))
    if can_widen(layer) and choices.pick("wide", layer.turns > 1, (False, True)):
        return wide_schedule(layer, choices.within("wide"))
    if layer.filters > MOST_COLUMNS or not layer.one_set_of_filters or layer.buffers(layer.patch(TEAM)) < 2:
        return pipelined_schedule(layer, choices)
    ways = {"fetched": loaded_once_schedule, "held": resident_schedule, "streamed": pipelined_schedule}
    way = choices.pick("filters", _way(layer), ways)
    return ways[way](layer, choices.within(way))


def _way(layer: Layer) -> str:
    """How blocks get their filters, where those fit in shared memory."""
    arch, brief, short = layer.goal.arch, layer.turns < MANY_TURNS, layer.channels <= 2 * layer.chunk
    matrix = arch.has_wgmma and not layer.taps
    if layer.turns <= (3 if matrix else 1) and arch.has_wgmma and layer.channels * layer.size % VECTOR_BYTES == 0:
        return "streamed"  # its tiles may be smaller, and cut the filters too
    if not (layer.stores_filters or brief) and layer.filters > 2 * GROUP:
        return "streamed"  # its tiles can be long rows, which an output too large for the caches needs
    sooner = matrix and layer.channels <= 4 * layer.chunk
    if layer.turns < MANY_TURNS // (1 + sooner) and not layer.taps and not short:
        return "streamed"  # few tiles cannot pay for the wait for all the filters
    if matrix and layer.turns <= 4:
        return "fetched" if layer.filter_bytes <= 48 * KB and not layer.transposes_weights else "streamed"
    if matrix and layer.uneven and not layer.ragged and layer.channels > TEAM:
        return "streamed"  # it can cut the filters evenly
    # Each small block may fetch few filters for itself. More are worth it where holding them would gain little.
    few = 25 * KB if brief or not arch.has_bulk_copy else 10 * KB
    pays = brief or layer.size == 2 or (layer.size > 2 and not layer.taps)
    whole = layer.chunk >= layer.channels or (matrix and brief)
    if layer.filter_bytes <= few and whole and pays and not layer.ragged:
        return "fetched"
    return "held" if layer.buffers(layer.patch(TEAM)) >= 3 else "streamed"

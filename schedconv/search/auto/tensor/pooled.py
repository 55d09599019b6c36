"""A small layer and the pool behind it, as one kernel: a block's activations never leave shared memory."""

import math
from dataclasses import dataclass

from ....ir.hardware import KB, VECTOR_BYTES, round_up
from ....ir.index import Var, index
from ....ir.tensor_cores import GROUP
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import ceil_div, tiled
from ..members import Member
from ..patterns import live
from .layer import TEAM_THREADS, Layer
from .runs import as_one_run

_MOST_FILTERS = 64
_MOST_FILTER_BYTES = 96 * KB
_FETCHED_BYTES = 200 * KB  # of filters, by all the blocks of a multiprocessor
_SIDE = GROUP  # of the patch that one instruction takes


@dataclass(frozen=True)
class Pooled:
    pool: Member
    layer: Layer
    tile: dict[Var, int]  # of the pool
    overlaps: bool  # whether neighbouring blocks compute some activations twice

    @property
    def pays(self) -> bool:
        """Whether fusing the pool is quicker.

        It saves a launch and the activations' trip through memory, but every block fetches all the filters.
        """
        goal = self.layer.goal
        blocks = math.prod(ceil_div(goal.length(axis), self.tile.get(axis, 1)) for axis in self.pool.definition.axes)
        return not self.overlaps and blocks * _filter_bytes(self.layer) <= goal.multiprocessors * _FETCHED_BYTES


def find_pooled(pool: Member, layer: Layer) -> Pooled | None:
    """The layer and its only reader as one kernel, if that is a pool that suits it."""
    product, goal, axes = layer.product, layer.goal, pool.definition.axes
    small = layer.one_set_of_filters and layer.filters <= _MOST_FILTERS and layer.channels <= layer.chunk
    plain = layer.stores_filters and len(product.definition.axes) == 4 and not (product.strided or layer.residuals)
    if not (small and plain and layer.taps and layer.plane == list(product.definition.axes[1:3])):
        return None
    if _filter_bytes(layer) > min(_MOST_FILTER_BYTES, goal.arch.shared_bytes // 2):
        return None
    if not (layer.narrow or product.channels_last) or any(dim.divisor > 1 for dim in product.pixels.values()):
        return None
    (pattern, *others), taps = pool.patterns, pool.all_taps(goal)
    if others or len(pattern.reads) > 1 or not taps or not all(tap.extent.fixed for tap in taps):
        return None
    if pattern.dims is None:  # its result is flattened, so a block takes a whole image
        whole = len(axes) == 2 and pattern.reads[0].indices[0] == index(axes[0]) and axes[1].extent.fixed
        fits = all(axis.extent.range[1] <= _SIDE for axis in layer.plane)
        return Pooled(pool, layer, {axes[1]: goal.length(axes[1])}, False) if whole and fits else None
    n, *plane, c = pattern.dims
    if len(axes) != 4 or [dim.axis for dim in (*plane, c)] != list(axes[1:]) or n.is_window or c.is_window:
        return None
    spans = [dim.elements(taps) for dim in plane]
    if max(spans) > _SIDE or any(dim.stride < 1 or dim.divisor > 1 for dim in plane) or c.stride != 1:
        return None
    tile = {axis: (_SIDE - span) // dim.stride + 1 for axis, dim, span in zip(axes[1:], plane, spans)}
    return Pooled(pool, layer, tile | {axes[3]: layer.filters}, any(s > dim.stride for s, dim in zip(spans, plane)))


def _filter_bytes(layer: Layer) -> int:
    if not layer.narrow:
        return layer.filter_bytes
    return 2 * round_up(layer.filters, GROUP) * layer.tap_count * layer.channels * layer.size  # with runs filled up


def pooled_schedule(pooled: Pooled, choices: Choices) -> Schedule:
    layer, definition, last = pooled.layer, pooled.pool.definition, pooled.pool.definition.axes[-1]
    # The pool takes as few elements a thread as lets the layer's threads cover its tile.
    widths = [n for n in (1, 2, 4, 8) if pooled.tile[last] % n == 0 and n * layer.size <= VECTOR_BYTES]
    part = next((n for n in widths if math.prod(pooled.tile.values()) <= n * TEAM_THREADS), widths[-1])
    schedule = tiled(Schedule(), definition.axes, pooled.tile)
    if part > 1:
        schedule = schedule.per_thread(**{last.name: part}).vectorize(last.name)
    if window := [tap.name for tap in live(definition.reduced)]:
        schedule = schedule.unroll(*window)

    schedule = schedule.on(layer.product.definition.buffer.name).compute_at("shared")
    schedule, term = as_one_run(layer, schedule) if layer.narrow else (schedule, layer.channel.name)
    schedule = schedule.tensorize(tuple(axis.name for axis in layer.plane), layer.product.filters.name, term)
    schedule = layer.packed(schedule).stage(layer.weights, "shared", copy="bulk")
    return schedule.stage(layer.image, "shared", copy=choices.engine("async" if layer.narrow else "bulk"))

"""A 1x1 layer and the Func before it as one kernel: that is computed straight into the tensor cores' operand."""

import math
from dataclasses import dataclass

from ....ir.hardware import BANK_BYTES, KB, VECTOR_BYTES, registers_for, round_up
from ....ir.index import index
from ....ir.tensor_cores import GROUP, MOST_COLUMNS
from ....lang.schedule.schedule import Schedule
from ..choices import Choices
from ..fitting import by_name, ceil_div, fresh, joined, last_where
from ..members import Member
from ..patterns import Pattern, live
from ..stencils.walks import walk
from .layer import SPARE_BYTES, TEAM, TEAM_THREADS, Layer

_MOST_TAPS = 25
_FULL = 0.75  # the least share of a tile's pixels that are live
_TURN_BYTES = 32 * KB  # of filters, whose copy one tile pays for
_SPARE_REGISTERS = 80


@dataclass(frozen=True)
class Fed:
    """The `first` Func is a stencil over each channel, or another layer, the `inner` one."""

    layer: Layer
    first: Member
    inner: Layer | None

    @property
    def tile(self) -> dict[str, int]:
        return {axis.name: GROUP for axis in self.layer.plane}

    @property
    def images(self) -> list[Pattern]:
        """What the first Func reads that changes from pixel to pixel."""
        return [p for p in self.first.patterns if not p.loops.isdisjoint(self.first.definition.axes[1:3])]

    @property
    def team_bytes(self) -> int:
        """A team's shared memory: the operand, and a ring of two for each image."""
        *_, y, x, c = (definition := self.first.definition).axes
        counts = {y: GROUP, x: GROUP, c: self.layer.chunk} | {t: self.layer.goal.length(t) for t in definition.reduced}
        boxes = (round_up(p.elements(counts) * p.size * 9 // 8, KB) for p in self.images)
        return round_up(TEAM * self.layer.row_bytes(self.layer.chunk), KB) + 2 * sum(boxes)

    @property
    def most_teams(self) -> int:
        layer, filters = self.layer, self.layer.filter_bytes + (self.inner.filter_bytes if self.inner else 0)
        registers = layer.filters // 4 + layer.bias_registers(layer.filters) + _SPARE_REGISTERS
        able = max(n for n in range(1, 5) if n == 1 or registers_for(n * TEAM_THREADS) >= registers)
        return min((layer.goal.arch.shared_bytes - SPARE_BYTES - filters) // self.team_bytes, able)

    @property
    def pays(self) -> bool:
        """Whether fusing is quicker. It spares the trip through memory, but each block fetches all the filters."""
        live = math.prod(n / round_up(n, GROUP) for n in map(self.layer.goal.length, self.layer.plane))
        return self.most_teams >= 2 and self.layer.filter_bytes <= self.layer.turns * _TURN_BYTES and live >= _FULL


def find_fed(layer: Layer, first: Member, inner: Layer | None) -> Fed | None:
    """The layer and the Func that only it reads as one kernel, if the two suit that."""
    product, definition, goal = layer.product, first.definition, layer.goal
    (*pixels, _), places = product.definition.axes, (at.rebuild(index) for at in product.image.reads[0].indices)
    same = len(pixels) == 3 and product.channels and list(places) == list(map(index, (*pixels, layer.channel)))
    small = layer.one_set_of_filters and layer.stores_filters and layer.filters <= MOST_COLUMNS
    plain = layer.plane == pixels[1:] and layer.channels * layer.size % VECTOR_BYTES == 0 and not definition.siblings
    if not (same and small and plain):
        return None
    fed, taps = Fed(layer, first, inner), live(definition.reduced)
    if not all(tap.extent.fixed for tap in taps) or not all(p.dims for p in fed.images):
        return None
    if inner:
        few = inner.one_set_of_filters and layer.channels <= layer.chunk and inner.channels <= inner.chunk
        suits = few and inner.product.channels_last and not (inner.narrow or inner.product.strided or inner.residuals)
        suits = suits and inner.plane == list(definition.axes[1:3]) and inner.stores_filters
    else:
        lasts = (read.indices[-1].rebuild(index) for pattern in fed.images for read in pattern.reads)
        own = all(position == index(definition.axes[-1]) for position in lasts)
        suits = own and goal.points(taps) <= _MOST_TAPS
    return fed if suits and fed.images and fed.most_teams > 0 else None


def fed_schedule(fed: Fed, choices: Choices) -> Schedule:
    layer, channel, name = fed.layer, fed.layer.channel.name, fed.first.func.name
    teams = choices.pick("teams", min(fed.most_teams, layer.turns), range(1, fed.most_teams + 1))
    schedule, at = layer.tiled(dict.fromkeys(layer.plane, GROUP)).persist(teams=teams), "turn"
    if layer.chunk < layer.channels:
        schedule = schedule.split(channel, layer.chunk, outer=(at := fresh("chunk", layer.product.definition)))
    schedule = schedule.tensorize(tuple(fed.tile), layer.product.filters.name, channel)
    schedule = layer.packed(schedule).stage(layer.weights, "shared", copy="bulk")
    for image in fed.images:
        schedule = schedule.stage(image.tensor.name, "shared", at=at, per="team", copy="bulk")
    schedule = layer.with_residuals(layer.with_biases(schedule.pipeline(at, 2)), choices)
    if fed.inner:
        schedule = schedule.stage(fed.inner.weights, "shared", copy="bulk")
    schedule = schedule.on(name).compute_at("shared", at=at, per="team")
    return joined(schedule, _inner_layer(fed.inner) if fed.inner else _stencil(fed, choices))


def _inner_layer(inner: Layer) -> Schedule:
    pixels = tuple(axis.name for axis in inner.plane)
    return inner.packed(Schedule().tensorize(pixels, inner.product.filters.name, inner.channel.name))


def _stencil(fed: Fed, choices: Choices) -> Schedule:
    """The first Func's directives: a thread takes a word of channels, and the fewest pixels that cover the tile."""
    first, layer = fed.first, fed.layer
    _, y, x, c = first.definition.axes
    word = max(BANK_BYTES // layer.size, 1)
    shapes = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4), (4, 8))
    rows, columns = next(s for s in shapes if TEAM // math.prod(s) * ceil_div(layer.chunk, word) <= TEAM_THREADS)
    part = {y: rows, x: columns, c: word}
    start = Schedule().per_thread(**by_name(part, (y, x, c)) or {c.name: 1})
    walked = walk(first, start, part, first.all_taps(layer.goal), {}, (x, c), "shared", layer.goal, {})
    schedule = walked.schedule.vectorize(c.name) if word > 1 else walked.schedule
    for pattern in first.patterns:
        name, moves = pattern.tensor.name, pattern in fed.images
        if (
            not moves
            and (order := last_where([c in at.symbols for at in pattern.reads[0].indices]))
            and c in pattern.loops
        ):
            schedule = schedule.stage(name, "global", order=order)
        schedule = schedule.stage(name, "registers", at=walked.site if moves and pattern.in_terms else None)
    return schedule

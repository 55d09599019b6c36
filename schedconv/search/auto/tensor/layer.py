"""The measures of a product that matter to tensor cores, and the directives that all their schedules have."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Final

from ....ir.hardware import KB, SECTOR_BYTES, VECTOR_BYTES, round_up
from ....ir.index import Var, index
from ....ir.tensor_cores import DEPTH_BYTES, GROUP, MOST_COLUMNS, RUN_BYTES, SWIZZLES, TRANSPOSABLE_BYTES
from ....lang.schedule.schedule import Schedule
from ....lower.stages.derive import overlaps
from ..choices import Choices, Goal
from ..fitting import by_name, ceil_div, even_part, fresh, last_where, spare_elements, tiled
from ..patterns import Pattern, live, patterns_of
from ..products import Contraction

WARP_ROWS: Final = 16
TEAM, TEAM_THREADS = 64, 128  # the rows of an instruction of four warps, and their threads
MANY_TURNS = 16
WIDE_STORE = 4 * GROUP  # columns of an instruction, which let a thread store 16 bytes at once
_WORTH_PACKING = 512  # pixels that read each weight
_QUICKLY_PACKED, _BRIEF = 200 * KB, 1 << 15  # bytes of weights, and pixels
SPARE_BYTES = 3 * KB  # of shared memory, for signals and alignment


class Layer:
    def __init__(self, product: Contraction, goal: Goal, padded: bool = False) -> None:
        self.product, self.goal, self.padded = product, goal, padded
        self.image, self.weights = product.image.tensor.name, product.weights.tensor.name
        self.size = product.image.size
        self.depth = DEPTH_BYTES // self.size
        self.filters = product.length(product.filters, goal)
        self.channels = goal.points(product.channels[-1:])
        self.taps = [tap.name for tap in product.taps]
        self.tap_count = goal.points(product.taps)
        self.phases = math.prod(dim.divisor for dim in product.pixels.values())
        self.strided = product.strided and bool(self.taps)  # with no taps, a box holds only the elements that are read
        self.stores_filters = product.definition.axes[-1] is product.filters  # whether those are the output's rows
        self.plane = list(product.pixels)[-2:]  # the axes that a tile spans
        self.width = product.length(self.plane[-1], goal)
        self.chunk = even_part(self.channels, SWIZZLES[-1] // self.size, self.depth)  # the most that a row holds
        self.line = SWIZZLES[-1] // self.size if product.group else self.chunk  # the channels that one could hold
        self._boxes: dict[tuple[int, ...], int] = {}
        self._stored_with = [p for p in patterns_of(product.definition) if not p.in_terms and p.at_one_place]
        alike = (p for p in self._stored_with if p.loops >= {*live(product.definition.axes)} and p.dims)
        self.residuals = [p for p in alike if self.stores_filters and p.dim_of(product.filters) is (p.dims or ())[-1]]
        self._biases = [p for p in self._stored_with if p.loops == {product.filters} and p not in self.residuals]

    @property
    def channel(self) -> Var:
        return self.product.channels[-1]

    @property
    def full_chunk(self) -> int:
        """The channels of a row where copies are the bound: 128 bytes beat even parts, dead steps and all."""
        free = self.goal.arch.has_wgmma and self.chunk < self.channels and not self.product.group
        return SWIZZLES[-1] // self.size if free else self.chunk

    @property
    def narrow(self) -> bool:
        """Whether a pixel's channels leave most of an instruction's depth empty."""
        fixed = all(loop.extent.fixed for loop in self.product.channels)
        return bool(self.taps) and fixed and len(self.product.channels) < 2 and self.channels * self.size < VECTOR_BYTES

    @property
    def can_stage_results(self) -> bool:
        return self.stores_filters and not self.product.definition.siblings

    @property
    def ragged(self) -> bool:
        """Whether rows of results share sectors, and are long enough that going through shared memory pays."""
        row = self.filters * self.product.definition.buffer.dtype.itemsize
        return self.goal.arch.has_wgmma and self.stores_filters and self.filters > WIDE_STORE and row % SECTOR_BYTES > 0

    @property
    def uneven(self) -> bool:
        """Whether the filters take two instructions, and leave the second's stores narrow."""
        return self.goal.arch.has_wgmma and self.filters > MOST_COLUMNS // 2 and self.filters % WIDE_STORE > 0

    @property
    def zero_past_the_channels(self) -> bool:
        """Whether the steps that fill up the last instruction, if there are any, find zeros in the image's box.

        They do only past the array's end. After a group's channels, or a slice's, come those of the next.
        """
        read, past = self.product.image.reads[0], {self.channel: self.channel.extent}
        ends = self.product.hop or any(at.substitute(past) == n for at, n in zip(read.indices, read.buffer.shape))
        zeros = not (read.border and any(read.border.fill.bits)) and set(read.modes) <= {None, "constant"}
        return self.channel.extent % self.depth == 0 or bool(zeros and ends)

    @cached_property
    def transposes_image(self) -> bool:
        """Whether an instruction reads the image as it lies, with the pixels side by side."""
        return len(self.product.pixels) == 1 and not self.taps and self._in_rows(self.product.image, self.plane[-1])

    @cached_property
    def transposes_weights(self) -> bool:
        """Whether it reads the weights with the filters side by side, as a data gradient has them."""
        weights = self.product.weights
        few = self.goal.bytes(weights.tensor) <= _QUICKLY_PACKED
        brief = self.goal.points(self.product.pixels) <= _BRIEF  # so that a repack's launch would show
        packs = few and len(self.product.pixels) > 1 and not (brief and not self.taps and self.filters % TEAM == 0)
        return bool(self.product.channels) and not packs and self._in_rows(weights, self.product.filters)

    def _in_rows(self, factor: Pattern, axis: Var) -> bool:
        read, plain = factor.reads[0], not self.product.group and self.size == TRANSPOSABLE_BYTES
        whole = self.goal.expected(factor.tensor.shape[-1]) * self.size % VECTOR_BYTES == 0
        return plain and whole and read.indices[-1] == index(axis)

    @cached_property
    def alignment(self) -> int:
        """The bytes that the image's rows of channels start at multiples of."""
        row = self.channels + self.spare * self.padded
        return SWIZZLES[-1] if self.transposes_image else math.gcd(row * self.size, SWIZZLES[-1])

    @cached_property
    def spare(self) -> int:
        """The elements that would align those rows."""
        product = self.product
        whole = len(product.channels) == 1 and len(product.factors) == 2 and not (product.group or product.hop)
        return spare_elements(self.channel.extent, self.size) if whole and not self.transposes_image else 0

    @cached_property
    def must_pack(self) -> bool:
        """Whether no instruction reads the weights as they lie, or a residual needs a thread's filters side by side."""
        last = self.product.weights.reads[0].indices[-1]
        in_rows = last.terms.get(self.channel) == 1 and self.channels * self.size % VECTOR_BYTES == 0
        return len(self.product.factors) == 2 and (not (in_rows or self.transposes_weights) or bool(self.residuals))

    @cached_property
    def reuses_weights(self) -> bool:
        pixels = self.product.pixels
        return len(pixels) > 1 and not self.transposes_weights and self.goal.points(pixels) >= _WORTH_PACKING

    @cached_property
    def streamed_bytes(self) -> float:
        return self.product.streamed_bytes(self.goal)

    @cached_property
    def live_share(self) -> float:
        """The share of the steps that have a tap. A transposed layer's phases divide the taps, and skip the rest."""
        product, goal = self.product, self.goal
        steps = self.phases * goal.points((product.filters, *product.taps, *product.channels))
        return min(goal.bytes(product.weights.tensor) / self.size / steps, 1) if self.phases > 1 else 1

    def slices(self, channels: int) -> int:
        return self.goal.points(self.product.channels[:-1]) * ceil_div(self.channels, channels)

    @property
    def one_set_of_filters(self) -> bool:
        """Whether the weights have a fixed size, and are the same for every tile of pixels."""
        product = self.product
        loops = product.weights.loops - {product.filters}
        fixed = all(loop.extent.fixed for loop in (product.filters, *product.channels)) and len(product.channels) < 2
        alone = loops.isdisjoint(live(product.definition.axes)) and not product.group and len(product.factors) == 2
        return fixed and alone

    @property
    def filter_bytes(self) -> int:
        rows = round_up(self.filters, GROUP) * self.tap_count * ceil_div(self.channels, self.chunk)
        return rows * self.row_bytes(self.chunk)

    def row_bytes(self, channels: int) -> int:
        """The bytes of a row in shared memory: swizzled for a descriptor, or padded for `ldmatrix`."""
        if self.goal.arch.has_wgmma:
            return next((size for size in SWIZZLES if size >= channels * self.size), channels * self.size)
        return channels * self.size + RUN_BYTES

    def box(self, tile: Mapping[Var, int]) -> int:
        """The pixels of the image that a tile reads."""
        if (counts := tuple([tile.get(axis, 1) for axis in self.product.pixels])) not in self._boxes:
            self._boxes[counts] = self.product.box(tile, self.goal) if self.taps else math.prod(counts)
        return self._boxes[counts]

    def box_bytes(self, tile: Mapping[Var, int], channels: int) -> int:
        row = channels * self.size + RUN_BYTES if self.strided else self.row_bytes(channels)
        return round_up(self.box(tile) * row, GROUP * SWIZZLES[-1])

    def buffers(self, tile: Mapping[Var, int]) -> int:
        """The boxes that fit beside all the filters."""
        return (self.goal.arch.shared_bytes - SPARE_BYTES - self.filter_bytes) // self.box_bytes(tile, self.chunk)

    def patch(self, pixels: int) -> dict[Var, int]:
        """The tile of so many pixels that wastes the least, on dead pixels and on its halo."""
        *others, x = self.plane
        tiles = [{x: pixels}] * (pixels <= MOST_COLUMNS or not others)
        tiles += [{y: rows, x: pixels // rows} for y in others for rows in (8, 16, 32) if pixels // rows >= GROUP]
        return min(tiles, key=lambda tile: self.product.blocks(tile, self.goal) * (self.box(tile) + 2 * pixels))

    @property
    def turns(self) -> int:
        """The instructions' worth of pixels that a multiprocessor gets."""
        tile = self.patch(TEAM) | {self.product.filters: self.filters}
        return ceil_div(self.product.blocks(tile, self.goal), self.goal.multiprocessors)

    def tiled(
        self,
        pixels: Mapping[Var, int],
        filters: int | None = None,
        band: int | None = None,
        groups: int = 1,
        phases_first: bool = False,
    ) -> Schedule:
        """The directives that tile pixels and filters. A thread takes the filters of several `groups` in turn."""
        product, schedule = self.product, self.product.by_phases(phases_first)
        if groups > 1:
            name, axes = fresh("group", product.definition), product.definition.axes
            sizes = by_name(pixels, axes) | {name: groups, product.filters.name: self.filters}
            return (
                schedule.split(product.filters.name, self.filters, outer=name)
                .tile(**sizes)
                .per_thread(**{name: groups})
            )
        if band:
            name = fresh(f"{product.filters.name}_band", product.definition)
            schedule = schedule.split(product.filters.name, band, outer=name).blocks(name)
        return tiled(schedule, product.definition.axes, {**pixels, product.filters: filters or self.filters})

    def names(self, tile: Mapping[Var, int], axes: Iterable[Var] = ()) -> str | tuple[str, ...]:
        """One side of `tensorize`."""
        names = tuple(axis.name for axis in axes or self.plane if tile.get(axis, 1) > 1) or (self.plane[-1].name,)
        return names if len(names) > 1 else names[0]

    def channels_last(self, schedule: Schedule, as_it_lies: bool = False) -> Schedule:
        """The schedule with the image's channels last.

        An image in any other layout is repacked first, which costs less than reading it element by element.
        """
        if (self.product.channels_last and not self.padded) or as_it_lies:
            return schedule
        order = last_where([self.channel in dim.taps for dim in self.product.image.dims or ()])
        if self.padded:
            axes = [*range(len(self.product.image.tensor.shape))]
            return schedule.stage(self.image, "global", order=order or axes, pad=self.spare)
        return schedule.stage(self.image, "global", order=order)

    def taps_first(self, schedule: Schedule) -> Schedule:
        """The schedule with the channels inside the taps, so that a step of a ring has several instructions."""
        return schedule.reorder(*self.taps, self.channel.name) if self.taps and not self._channels_inside else schedule

    @property
    def _channels_inside(self) -> bool:
        return live(self.product.definition.reduced)[-1] is self.channel

    def gathers_weights(self, persists: bool) -> bool:
        """Whether a repack can lay them out as the instruction's matrices, which widens the stores.

        It must not repeat them, and cannot tell a phase or a group from the number of a persistent block's tile.
        """
        read = self.product.weights.reads[0]
        divided = any(len(at.terms) > 1 and not at.symbols >= at.terms.keys() for at in read.indices)
        return not ((overlaps(read) or (persists and (divided or self.phases > 1))) and self.product.channels)

    def packed(self, schedule: Schedule, persists: bool = False) -> Schedule:
        """The weights as the instruction's matrices, or else with filters and channels last."""
        if self.gathers_weights(persists):
            return schedule.stage(self.weights, "global")
        indices = self.product.weights.reads[0].indices
        order = last_where([(self.channel in at.symbols, self.product.filters in at.symbols) for at in indices])
        return schedule.stage(self.weights, "global", order=order) if order else schedule

    def with_biases(self, schedule: Schedule) -> Schedule:
        """Fetches what the store reads for each filter ahead of the arithmetic."""
        for pattern in self._biases:
            schedule = schedule.stage(pattern.tensor.name, "registers")
        return schedule

    def bias_registers(self, filters: int) -> int:
        """A thread's registers for biases, where so many filters are the columns. There is always room for one."""
        return filters // 4 * max(len(self._biases), 1)

    def with_residuals(self, schedule: Schedule, choices: Choices) -> Schedule:
        """Fetches ahead, in vectors, what the store reads for each output. It would wait for each in turn."""
        for pattern in self.residuals if self.residuals and choices.pick("residuals", True, (False, True)) else ():
            schedule = schedule.stage(pattern.tensor.name, "registers")
        return schedule

    def residual_registers(self, accumulators: int) -> int:
        """The registers for residuals, of a thread with this many accumulators."""
        return sum(accumulators * pattern.size // 4 for pattern in self.residuals)

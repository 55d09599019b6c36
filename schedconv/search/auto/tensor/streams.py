"""A way to cut a product whose filters stream through shared memory, and what a block then does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ....ir.hardware import KB, SECTOR_BYTES, round_up
from ....ir.index import Var
from ....ir.tensor_cores import GROUP, MOST_COLUMNS, SWIZZLES
from ..fitting import ceil_div
from .layer import TEAM, WIDE_STORE, Layer
from .pace import Pace, Store

_SPARE_BYTES = 2 * KB
_FRAGMENT_CYCLES, _LEAST_CYCLES = 100, 24  # of an instruction
_LATENCY_CYCLES = 1500  # of a copy
_NARROW_HALVES = 1.2  # times as long, since each reads the first operand anew


@dataclass(frozen=True)
class Stream:
    """A block's tile. The pixels of an image are a run whose rows start `pitch` apart, or with no pitch, patches.

    Where each tap has its own box, there is no halo, and all the images make one run.
    """

    images: int
    rows: int
    columns: int
    filters: int
    pitch: int | None
    across: bool  # whether the pixels are the instruction's columns, and the filters its rows
    tapwise: bool  # whether each tap has a box of its own, which leaves out the elements that a stride skips
    taps: int = 1  # of a step of the filters' ring
    channels: int = 0  # of a slice
    resident: int = 1  # blocks of a multiprocessor
    share: int | None = None  # the slices of a block, if several share the sum
    rounds: int = 0  # in which its results go through shared memory
    groups: int = 1  # of filters, whose channels make up one row of the box
    lasting: bool = False  # whether blocks persist, so that the ring runs on into the next tile

    @property
    def run(self) -> int:
        return (self.rows * self.images // self.runs - 1) * (self.pitch or self.columns) + self.columns

    @property
    def runs(self) -> int:
        return 1 if self.tapwise else self.images

    @property
    def teams(self) -> int:
        if self.across:
            return ceil_div(self.filters, TEAM)
        return self.runs * ceil_div(self.run, TEAM) if self.pitch else 1

    @property
    def width(self) -> int:
        """The columns of an instruction."""
        return round_up(self.run if self.across else self.filters, GROUP)

    @property
    def accumulators(self) -> int:
        """The columns of all of a team's."""
        each = self.runs if self.across else 1 if self.pitch else ceil_div(self.run, TEAM)
        return self.width * each * self.groups

    def counts(self, layer: Layer) -> dict[Var, int]:
        pixels = dict(zip(reversed(layer.product.pixels), (self.columns, self.rows, self.images)))
        return pixels | {layer.product.filters: self.filters}

    def tiles(self, layer: Layer) -> int:
        return layer.product.blocks(self.counts(layer), layer.goal) // self.groups

    def blocks(self, layer: Layer) -> int:
        """The blocks of the multiprocessor with the most."""
        return ceil_div(self.tiles(layer) * self.parts(layer), layer.goal.multiprocessors)

    def slices(self, layer: Layer) -> int:
        return self.share or layer.slices(self.channels)

    def parts(self, layer: Layer) -> int:
        return ceil_div(layer.slices(self.channels), self.share) if self.share else 1

    def room(self, layer: Layer) -> int:
        """The bytes for the rings. Where pixels are an instruction's rows, dead ones reach past the last buffer."""
        dead = -self.run % TEAM * SWIZZLES[-1] * (self.tapwise and not self.across and not self.rounds)
        return layer.goal.shared_bytes(self.resident) - max(_SPARE_BYTES, dead + KB) - self.result_bytes(layer)

    def result_size(self, layer: Layer) -> int:
        return 4 if self.share else layer.product.definition.buffer.dtype.itemsize

    def result_bytes(self, layer: Layer) -> int:
        results = self.images * self.rows * self.columns * self.filters * self.groups
        return self.rounds and round_up(results * self.result_size(layer) // self.rounds, KB)

    def box_channels(self, layer: Layer) -> int:
        """The channels of the image's box. Those of the groups lie side by side, with no dead steps between."""
        return self.groups * min(self.channels, layer.channels) if self.groups > 1 else self.channels

    def buffer_bytes(self, layer: Layer) -> tuple[int, int]:
        """The bytes of a step of the inner ring, and of the box that lasts a slice."""
        row, channels = layer.row_bytes(self.channels), self.box_channels(layer)
        filters = self.taps * self.groups * round_up(self.filters, TEAM if self.across else GROUP) * row
        if self.tapwise:
            return filters + round_up(self.run, GROUP) * layer.row_bytes(channels), 0
        return filters, layer.box_bytes(self.counts(layer), channels)

    def least_depth(self, layer: Layer) -> int:
        """The fewest buffers of the inner ring.

        `wgmma` still reads one buffer while the next is used, and two more should be on their way.
        """
        wanted = 4 if layer.taps and self.taps == 1 and (layer.goal.arch.has_wgmma or not self.pitch) else 3
        wanted = 2 if self.resident > 1 and not layer.taps else wanted  # the other block covers the waits
        return min(wanted, self.slices(layer) * layer.tap_count // self.taps)

    def steps(self, layer: Layer) -> int:
        """The steps of the inner ring."""
        return self.slices(layer) * layer.tap_count // self.taps * (self.blocks(layer) if self.lasting else 1)

    def depth(self, layer: Layer) -> int:
        """The depth of the inner ring, whose copies run far enough ahead to cover their latency."""
        (step, box), each = self.buffer_bytes(layer), self._cycles(layer) / (2 if layer.goal.arch.has_wgmma else 1)
        cycles = max(each, _LEAST_CYCLES + each / 2) * self._instructions(layer) * self.resident
        wanted = 6 if self.lasting else 2 + math.ceil(_LATENCY_CYCLES / cycles)  # a store takes longer than a copy
        most = min(wanted, (self.room(layer) - box * min(self.slices(layer), 2)) // step, self.steps(layer))
        most = 8 if most >= 8 and not box else min(most, 6)  # in a short step, even a division by 6 shows
        return max(most, self.least_depth(layer))

    def packs(self, layer: Layer) -> bool:
        """Whether packing the weights pays. It widens the stores, but a call that has not bound them does it anew."""
        described = self.taps > 1 and layer.goal.arch.has_wgmma  # unpacked, a row of taps would need `ldmatrix`
        return layer.must_pack or layer.reuses_weights or described

    def _instructions(self, layer: Layer) -> float:
        return self.teams * self.accumulators / self.width * self.taps * self.channels / layer.depth

    def _cycles(self, layer: Layer) -> float:
        """An instruction's width. A warp of `mma.sync` also loads a fragment for each row and column of its part."""
        if layer.goal.arch.has_wgmma:
            return self.width
        loads = 0.8 * self.width if self.pitch and not self.across else _FRAGMENT_CYCLES
        return self.width * (1 + loads / self.accumulators)

    def pace(self, layer: Layer) -> Pace:
        counts, parts, packed = self.counts(layer), self.parts(layer), self.packs(layer)
        gathered = packed and layer.gathers_weights(self.lasting)
        pixels = self.run if self.tapwise else layer.box(counts) / layer.tap_count
        terms = self.taps * self.box_channels(layer) * layer.size
        columns: float = self.teams * self.accumulators * self.result_size(layer) / 2
        columns *= 1 + 2 * (not layer.stores_filters and not (self.across and self.columns >= min(layer.width, 32)))
        columns *= 1 + len(layer.residuals) * (0.75 if self.across else 0.25)  # loads are as wide as the stores
        store: Store = "pairs" if self.share else "wide" if gathered and self.width % (2 * GROUP) == 0 else "narrow"
        store = store if not self.across else "across" if gathered else "turned"
        (step, box), depth = self.buffer_bytes(layer), self.depth(layer)
        if store in ("wide", "narrow") and not self.rounds:  # more stores, each narrower
            columns *= 1.2 if store == "wide" and self.width % WIDE_STORE else 1
            columns *= 1 + bool(layer.filters * self.result_size(layer) % SECTOR_BYTES)  # in rows that share sectors
        if self.rounds:
            store = "halves" if self.rounds > 1 else "staged_across" if self.across else "staged"
        return Pace(
            blocks=self.tiles(layer) * parts,
            resident=self.resident,
            lasting=self.lasting,
            teams=self.teams,
            steps=self.slices(layer) * layer.tap_count / self.taps * (layer.live_share if self.tapwise else 1),
            depth=depth,
            halo=not self.tapwise,
            refills=(self.slices(layer) - 1) * (self.room(layer) < depth * step + 2 * box),
            instructions=self._instructions(layer)
            * (_NARROW_HALVES if self.rounds > 1 and self.width < MOST_COLUMNS else 1),
            width=self._cycles(layer),
            by_fragments=layer.goal.arch.has_wgmma and layer.strided and not self.tapwise,
            image_bytes=pixels * terms,
            row_bytes=self.box_channels(layer) * layer.size,
            row_pixels=self.columns,
            alignment=math.gcd(layer.alignment * self.groups, SWIZZLES[-1]),
            weight_bytes=self.filters * terms,
            packed=packed,
            columns=columns,
            store=store,
            tests=self._tests(layer, counts) if self.across else 0,
            streamed_bytes=layer.streamed_bytes,
            partial_bytes=layer.product.partial_bytes(parts, layer.goal),
            images=self.images,
            residual_bytes=math.prod(counts.values()) * sum(each.size for each in layer.residuals),
        )

    def in_pieces(self, layer: Layer) -> bool:
        """Whether the tile's pixels lie in several runs of the output."""
        whole = self.columns == layer.width and (self.images == 1 or self.rows == layer.goal.length(layer.plane[0]))
        return not whole and self.rows * self.images > 1

    def _tests(self, layer: Layer, counts: Mapping[Var, int]) -> int:
        """The tests of a store whose columns are pixels: for dead pixels, dead filters and rows that lie apart."""
        length = layer.goal.length
        ragged = self.run != self.width or any(length(axis) % counts.get(axis, 1) for axis in layer.product.pixels)
        gaps = self.rows > 1 and (self.pitch or 0) > self.columns
        return (
            ragged
            + self.in_pieces(layer) * (1 + self.columns % 2)
            + 2 * gaps
            + bool(layer.filters % TEAM and not self.rounds)
        )

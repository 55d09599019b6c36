"""Warns of what makes a kernel slow, with the directive that causes it and a remedy."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..ir.expr import Buffer
from ..ir.hardware import ARCHS, BANK_BYTES, BANKS, MAX_REGISTERS, SECTOR_BYTES, VECTOR_BYTES, WARP, Arch
from ..ir.index import Var
from ..ir.tensor_cores import GROUP, RUN_BYTES
from ..lang.algorithm.shapes import elements_of
from ..lang.schedule.directives import (
    BlocksDirective,
    Directive,
    MmaDirective,
    PerThreadDirective,
    ReorderDirective,
    SlideDirective,
    StageDirective,
    TensorizeDirective,
    ThreadsDirective,
    TileDirective,
    UnrollDirective,
    VectorizeDirective,
)
from ..lower.plan import make_plan
from .cards import Card
from .cost_tree import Touch
from .launches import is_auxiliary
from .report import LaunchReport
from .transactions import Tally, lane_step, width
from .trials import Trials, element_by_element, lone_stores, transactions, wasteful

_LOW_OCCUPANCY = 0.25
_MAPPING = (TileDirective, ThreadsDirective, PerThreadDirective)
_PRODUCTS = (MmaDirective, TensorizeDirective)
_TENSOR_CORES = 4  # of a multiprocessor, and each serves its own warps
_BRIEF_MICROSECONDS = 20  # a kernel that takes less has little to gain from more of the card
_STEP_CYCLES = 4  # from one addition to the next that needs it


class Adviser:
    def __init__(self, trials: Trials, card: Card, arch: Arch, report: LaunchReport, floor: float) -> None:
        """`floor` is the microseconds that the whole card needs for the kernel's work, with each array moved once."""
        self._floor = floor
        self._trials, self._card, self._arch, self._report = trials, card, arch, report
        self._tree, self._launch, self._tallies = trials.tree, trials.tree.launch, trials.tallies
        self._plan = make_plan(trials.variants.pipeline, trials.variants.schedule, trials.variants.arch)
        self._stages = {stage.buffer: stage for stage in self._launch.stages}

    def warnings(self) -> Iterator[str]:
        repacks = self._func(self._launch.output) not in self._plan.pipeline.definitions
        if repacks or is_auxiliary(self._trials.program, self._launch):
            return  # no directive tunes it
        loads, stores = (find(self._tree, self._tallies) for find in (element_by_element, lone_stores))
        yield from map(self._slow_operand, {(touch.buffer, touch.nest): touch for touch in loads}.values())
        yield from map(self._lone_stores, stores[:1])
        for touch, tally in wasteful(self._tallies, self._least()):
            if touch.buffer.space == "shared":
                yield self._conflict(touch, tally)
            elif touch not in loads + stores and not self._is_hidden():
                yield self._uncoalesced(touch, tally)
        if self._report.spilled_bytes:
            yield self._spills()
        # Tensor cores hide their latency with long instructions, and not with many warps.
        least = _TENSOR_CORES / self._arch.warps if self._tree.products else _LOW_OCCUPANCY
        if self._report.occupancy * min(self._report.threads / WARP, 1) < least:
            yield self._low_occupancy()
        yield from self._unused_card()

    def _unused_card(self) -> Iterator[str]:
        """Warns of a kernel that leaves half of the card idle, for long enough to matter."""
        report, card = self._report, self._card
        lanes = card.multiprocessors * ARCHS[card.arch].float_lanes
        cycles_per_microsecond = card.teraflops * 1e6 / (2 * lanes)
        serial = report.serial_steps * _STEP_CYCLES / cycles_per_microsecond
        spread = card.multiprocessors / report.blocks
        if spread >= 2 and max(self._floor * spread, serial) > _BRIEF_MICROSECONDS:
            yield self._few_blocks()
        working = round(report.blocks * report.threads * (1 - report.idle_threads))
        if 2 * working <= lanes and serial > _BRIEF_MICROSECONDS:
            yield self._long_loop(working, lanes)

    def _least(self) -> dict[str, float]:
        """The transactions that a block with tensor cores is known to make. Most are by descriptor, and not tallied."""
        report, units = self._report, {"global": SECTOR_BYTES, "shared": BANKS * BANK_BYTES}
        moved = {space: (report.block_loaded[space] + report.block_stored[space]) / n for space, n in units.items()}
        return moved if self._tree.products else {}

    def _func(self, nest: Buffer) -> Buffer:
        return self._stages[nest].tensor if nest in self._stages else self._trials.program.wholes.get(nest, nest)

    def _cause(self, stage: Buffer) -> Directive:
        return self._plan.schedule._directives[self._stages[stage].directive]

    def _last(self, nest: Buffer, *kinds: type[Directive]) -> Directive | None:
        """The last directive of those aimed at the nest's Func; else what fuses that Func."""
        own = [directive for directive in self._plan.loops[self._func(nest)] if isinstance(directive, kinds)]
        return own[-1] if own else self._cause(nest) if nest in self._stages else None

    def _is_copy(self, touch: Touch) -> bool:
        return touch.target in self._stages and isinstance(self._cause(touch.target), StageDirective)

    def _warning(self, kind: str, directive: Directive | None, cause: str, remedy: str) -> str:
        where = f"{directive.origin}: {directive}" if directive else f"{self._report.name} has no tile"
        return f"{kind}: {where}: {cause}; {remedy}"

    def _is_hidden(self) -> bool:
        """Whether the arithmetic would outlast even the wasted sectors."""
        sectors = transactions(self._tallies, "global")
        seconds = sectors * SECTOR_BYTES * self._report.blocks / self._card.gigabytes_per_second / 1e9
        return self._report.uncached_bound == "arithmetic" and seconds * 1e6 < self._report.uncached_microseconds

    def _tensor(self, buffer: Buffer) -> str:
        """The name by which a schedule knows it."""
        sources = {repack.buffer.name: repack.source.name for repack in self._trials.variants.usual.repacks}
        return sources.get(name := self._func(buffer).name, name)

    def _slow_operand(self, touch: Touch) -> str:
        tensor = self._tensor(touch.buffer)
        cause = (
            f"each thread loads its elements of {tensor} from global memory one at a time, while the tensor cores wait"
        )
        added = self._trials.feeding(self._func(touch.nest), tensor)
        remedy = f"add {added}" if added else f'stage {tensor} in "shared", with a slice or a tile small enough to fit'
        return self._warning("slow operand", self._last(touch.nest, *_PRODUCTS), cause, remedy)

    def _lone_stores(self, touch: Touch) -> str:
        row = self._plan.pipeline.definitions[self._func(touch.nest)].axes[-1]
        cause = f"each thread stores its accumulators of {touch.buffer.name} one element at a time"
        remedy = f"let {row.name} run fastest in the instruction's n, along which a thread holds neighbours"
        if (length := row.extent.evaluate(self._trials.sizes)) % 2:
            remedy = f"rows of {length} elements leave pairs misaligned, so give {row.name} an even length"
        return self._warning("narrow stores", self._last(touch.nest, *_PRODUCTS), cause, remedy)

    def _uncoalesced(self, touch: Touch, tally: Tally) -> str:
        cause = (
            f"a warp's {touch.action} of {touch.buffer.name} takes {tally.transactions / tally.requests:.3g} sectors "
            f"of 32 bytes, where {tally.fewest / tally.requests:.3g} would do"
        )
        func, tensor = self._func(touch.nest), self._func(touch.buffer).name
        directive, definition = self._last(touch.nest, *_MAPPING), self._plan.pipeline.definitions[func]
        row = next((axis.name for axis in reversed(definition.axes) if axis.extent.range[1] > 4), "the last axis")
        if self._is_copy(touch) and touch.target.space == "shared":
            directive = self._cause(touch.target)
            remedy = f'lengthen the rows of the box, or repack once with stage("{tensor}", "global") in its order'
        elif touch.nest in self._tree.products:
            directive = self._last(touch.nest, *_PRODUCTS)
            if touch.action == "store":
                remedy = f'tensorize with {row} alone as n, and its factor staged in "global", for stores of 16 bytes'
            else:
                added = self._trials.staging(func, tensor)
                remedy = f"add {added}" if added else f"lay {tensor} out with the instruction's n as its last axis"
        elif any(self._runs_down(other) for other in self._tallies if other.buffer is touch.nest):
            remedy = f"give {row} a warp of threads, and bind it last"
        elif 0 < lane_step(self._tree, touch) <= touch.bytes:
            remedy = f"widen the tile along {row}, so that a warp lies in one row"
        elif touch.action == "load" and (added := self._trials.staging(func, tensor)):
            remedy = f"add {added}"
        elif touch.action == "load":
            remedy = f"bind last to threads a loop that steps along the rows of {tensor}, be it part of a reduction"
            remedy += ", or lay it out in the order in which the threads read it"
        elif touch.bytes < VECTOR_BYTES and not self._last(touch.nest, VectorizeDirective):
            remedy = f'vectorize("{row}"), or give a thread its outputs along another axis'
        else:
            remedy = f"give a thread one aligned vector or one element along {row}, and more along another axis"
        return self._warning("uncoalesced access", directive, cause, remedy)

    def _runs_down(self, touch: Touch) -> bool:
        """Whether a thread leaves elements between its own and the next thread's."""
        counters = (atom for atom, n in touch.address.terms.items() if n == touch.bytes)
        bound = (self._tree.thread, *self._tree.blocks)
        along = any(isinstance(atom, Var) and atom not in bound for atom in counters)
        return touch.action == "store" and not along and lane_step(self._tree, touch) > touch.bytes

    def _conflict(self, touch: Touch, tally: Tally) -> str:
        cause = (
            f"the {touch.action}s of {touch.buffer.name} take {tally.transactions / tally.fewest:.3g} times the passes "
            "over shared memory that they need"
        )
        apart, directive = lane_step(self._tree, touch), self._last(touch.nest, *_MAPPING)
        stage = self._cause(touch.buffer) if touch.buffer in self._stages else None
        if stage and (pad := self._trials.pad(touch.buffer, self._stages[touch.buffer].directive)):
            directive, remedy = stage, f"pad={pad} moves the rows onto other banks"
        elif self._is_copy(touch) and touch.action == "store" and isinstance(stage, StageDirective) and stage.order:
            directive, remedy = stage, 'move order= to a "global" stage before it, which repacks once'
        elif touch.nest in self._tree.products and self._is_copy(touch):
            directive = self._cause(touch.target)
            remedy = 'use copy="bulk"' if self._arch.has_bulk_copy else "lengthen its rows, with a longer slice"
            if isinstance(directive, StageDirective) and directive.gather:
                remedy = "end gather= with loops that run along the rows that it reads, or stage a box"
        elif touch.nest in self._tree.products:
            directive = stage or self._last(touch.nest, *_PRODUCTS)
            cause += f", since a warp takes {GROUP} rows of a matrix at once"
            remedy = f"lay them an odd multiple of {RUN_BYTES} bytes apart, as a gather= does that ends with them and k"
        elif apart % (2 * max(width(touch), BANK_BYTES)) == 0 < apart:
            cause += f", since neighbouring threads are {apart} bytes apart and each moves {width(touch)}"
            remedy = "make that an odd multiple, with per_thread along the last axis or another order= of the stage"
        else:
            cause += ", since a warp spans several rows"
            remedy = f"put {WARP} threads along a row"
        return self._warning("bank conflicts", directive, cause, remedy)

    def _register_cause(self) -> Directive | None:
        held = [buffer for buffer in self._stages if buffer.space == "registers"]
        fused = (
            self._last(nest, PerThreadDirective, ReorderDirective) for nest in (self._launch.output, *self._stages)
        )
        largest = max(held, key=lambda buffer: buffer.nbytes, default=None)
        if largest and largest.nbytes // 4 > (self._report.registers or 0) // 2:
            return self._cause(largest)
        if nest := next(iter(self._tree.products), None):
            return self._last(nest, *_PRODUCTS)
        causes = [cause for cause in fused if isinstance(cause, PerThreadDirective | ReorderDirective)]
        causes.sort(key=lambda cause: not isinstance(cause, PerThreadDirective))
        return causes[0] if causes else self._last(self._launch.output, UnrollDirective, SlideDirective, *_MAPPING)

    def _spills(self) -> str:
        report = self._report
        cause = f"a thread of {report.name} has {report.registers} registers, and spills {report.spilled_bytes} bytes"
        remedy = "give a thread fewer outputs, or fill its registers at an inner loop"
        if self._tree.products:
            remedy = (
                "give a thread fewer accumulators: use a smaller tile, or bind a loop round the instruction to threads"
            )
        if report.threads > 256 and (report.registers or 0) < MAX_REGISTERS:
            remedy += f"; a block of 256 threads, and not {report.threads}, would have {MAX_REGISTERS} each"
        return self._warning("spills", self._register_cause(), cause, remedy)

    def _terms(self, nest: Buffer) -> int:
        reduced = self._plan.pipeline.definitions[self._func(nest)].reduced
        return math.prod(axis.extent.evaluate(self._trials.sizes) for axis in reduced)

    def _longest_reduction(self) -> Buffer:
        """The nest whose reduction has the most terms."""
        fused = (buffer for buffer in self._stages if not isinstance(self._cause(buffer), StageDirective))
        return max((self._launch.output, *fused), key=self._terms)

    def _longest_axis(self, nest: Buffer) -> str | None:
        reduced = self._plan.pipeline.definitions[self._func(nest)].reduced
        longest = max(reduced, key=lambda axis: axis.extent.evaluate(self._trials.sizes), default=None)
        return longest.name if longest else None

    def _share_among_blocks(self, nest: Buffer) -> str:
        if nest in self._trials.program.wholes:
            return "give each block a shorter part of the reduction"
        apart = f"give {self._func(nest).name} a kernel with compute_root(), " * (nest in self._stages)
        return f"{apart}split {self._longest_axis(nest)} and bind its outer part to blocks"

    def _few_blocks(self) -> str:
        output, blocks, count = self._launch.output, self._report.blocks, self._card.multiprocessors
        cause = f"{output.name} has {blocks} block{'s' * (blocks != 1)} for {count} multiprocessors"
        remedy = "give a block fewer outputs, with a smaller tile or more loops bound to blocks"
        if 2 * elements_of(output, self._trials.sizes) <= count and self._longest_axis(
            nest := self._longest_reduction()
        ):
            remedy = self._share_among_blocks(nest)
        directive = self._last(output, TileDirective, BlocksDirective) or self._last(output, *_MAPPING)
        return self._warning("too few blocks", directive, cause, remedy)

    def _long_loop(self, working: int, lanes: int) -> str:
        steps, nest = self._report.serial_steps, self._longest_reduction()
        cause = (
            f"a thread of {self._report.name} takes {steps:,} steps in turn, and {working:,} of the card's {lanes:,} "
        )
        cause += "lanes have work"
        terms = self._terms(nest)
        if terms * terms < steps:  # a thread has more outputs than each has terms
            nest, remedy = self._launch.output, "give a thread fewer outputs, and bind their loops to threads or blocks"
        elif steps < terms:  # threads share it already
            remedy = self._share_among_blocks(nest)
        else:
            remedy = (
                f"split {self._longest_axis(nest)} and bind its inner part to threads, with fewer outputs in a block"
            )
        return self._warning("long serial loop", self._last(nest, BlocksDirective, *_MAPPING), cause, remedy)

    def _low_occupancy(self) -> str:
        report, limit = self._report, self._report.occupancy_limit
        cause = f"a multiprocessor holds {report.occupancy * self._arch.warps:.0f} of its {self._arch.warps} warps"
        stages = [place for place in self._launch.shared if place.buffer in self._stages]
        if report.threads < WARP:
            directive, remedy = self._last(self._launch.output, *_MAPPING), "give a block 128 threads or more"
            cause += f", and a block fills only {report.threads} of a warp's {WARP} lanes"
        elif limit == "registers":
            directive, remedy = self._register_cause(), "give a thread fewer outputs, or unroll less"
            cause += f", since each thread takes {report.registers} registers"
        elif limit == "barriers":
            directive = self._last(self._launch.output, *_MAPPING)
            remedy = f'compile with arch="{self._arch}", or use fewer and larger teams'
            cause += ", since its blocks' teams take all of its barriers"
        else:
            staged = max(stages, key=lambda place: place.copies * place.stride, default=None)
            directive = self._cause(staged.buffer) if staged else self._last(self._launch.output, *_MAPPING)
            remedy = "use a smaller tile, slice or ring, or more threads for this one"
            cause += f", since a block of {report.threads} threads takes {report.shared_bytes} bytes of shared memory"
        return self._warning("low occupancy", directive, cause, remedy)

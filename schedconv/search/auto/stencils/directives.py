"""Writes a sketch as directives: boxes in shared memory, and rows of them in registers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from ....ir.expr import Buffer, Space
from ....ir.hardware import KB, VECTOR_BYTES
from ....ir.index import Var
from ....ir.regions import Interval
from ....lang.schedule.schedule import Schedule
from ....transforms.inline import substitute_funcs
from ..choices import Choices
from ..fitting import by_name, can_vectorize, ceil_div, fresh, joined, last_where, per_thread, tiled
from ..patterns import live, patterns_of
from .blocks import Work
from .sketch import Sketch
from .stencil import Box, Source, Stencil
from .threads import MOST_LOADED, elements, is_weights, loops_over, merge
from .walks import Walk, run_of, walk

_LARGEST_WINDOW = 1500
_MOST_WEIGHTS = 100  # that a thread holds in registers
_STAGED_WEIGHTS_BYTES = 8 * KB
_FIRST_OWN_LOOP = 8  # a number past those that tell a box's moving axes apart


def stencil_schedule(sketch: Sketch, choices: Choices) -> Schedule:
    return _Writer(sketch, choices).schedule()


def _inlined_in(sketch: Sketch) -> list[Buffer]:
    return [
        each.func for each in sketch.group.fused if each.func in sketch.tiling.near and sketch.group.can_inline(each)
    ]


class _Writer:
    def __init__(self, sketch: Sketch, choices: Choices) -> None:
        self.sketch, self.group, self.goal, self.choices = sketch, sketch.group, sketch.group.goal, choices
        self.inlined = {func: self.group.funcs[func].definition for func in _inlined_in(sketch)}
        self.tables = {t for t in self.group.inputs if t not in sketch.tiling.staged and self._is_table(t)}
        self.shared = {*sketch.tiling.staged, *self.tables, *(work.phase.head.func for work in sketch.works[1:])}
        self._written_out = cache(self._write_out)
        self.in_registers = sketch.tiling.near - self.inlined.keys()

    def schedule(self) -> Schedule:
        group, start = self.group, Schedule()
        if phase := group.phase_axis:
            start = start.split(group.root.axes[-2].name, phase.extent.const, inner=phase.name)
        stages = self._shared_stages()
        pieces = [self._phase(work, stages if work.phase.is_root else Schedule()) for work in self.sketch.works]
        return joined(start, *pieces, *(Schedule().on(func.name).inline() for func in self.inlined))

    def _write_out(self, stencil: Stencil) -> Stencil:
        """The stencil as lowering will see it, with the inlined Funcs in it."""
        if not any(source.tensor in self.inlined for source in stencil.sources):
            return stencil
        definition = stencil.definition.map(partial(substitute_funcs, lookup=self.inlined.get))
        return Stencil(replace(stencil.member, definition=definition, patterns=patterns_of(definition)), self.goal)

    def _phase(self, work: Work, stages: Schedule) -> Schedule:
        """The head's directives, then those of the Funcs in its registers."""
        head, part, is_root = self._written_out(work.phase.head), work.part, work.phase.is_root
        place, start, sliced = Schedule(), Schedule(), self.sketch.sliced if is_root else {}
        if is_root:
            start = tiled(start, head.axes, self.sketch.tile)
            start = per_thread(start, by_name(part, head.axes))
            lasting = len(self.group.stencils) == 1 and head.windowed and stages and not sliced
            if lasting and self.choices.pick("persist", self._keeps_weights(head, part), (False, True)):
                start, stages = start.persist(), stages.pipeline("turn", 2)
        else:
            place = place.on(head.func.name).compute_at("shared", at=self._site(head))
            start = start.per_thread(**by_name(part, head.axes) or {head.axes[-1].name: 1})
        space: Space = "global" if is_root else "shared"
        first = dict.fromkeys(work.phase.outer, 1) | dict.fromkeys(work.phase.outer[-1:], self.sketch.tiling.batch)
        walked = walk(head.member, start, part, work.cost.unrolled, sliced, head.lanes, space, self.goal, first)
        still = dict(work.phase.still)
        box = tuple(still.get(axis) or Interval.moving(part[axis], n) for n, axis in enumerate(head.axes))
        schedule = joined(
            place, walked.schedule, self._vector(head, part, is_root), stages, self._registers(head, box, walked, work)
        )
        return joined(schedule, self._near(work, head, box, walked))

    def _site(self, stencil: Stencil) -> str | None:
        """Where a shared Func is computed. Left out, that is the start of its reader, even of one in registers."""
        group = self.group
        if stencil.func in group.stepwise:
            (*others, last), batch = group.outer, self.sketch.tiling.batch
            if batch != last.extent:
                return last.name if batch == 1 else run_of(last, group.root.member)
            return others[-1].name if others else self._block_loop()
        heads = all(reader.func in self.shared or reader is group.root for reader in group.readers[stencil.func])
        return self._block_loop() if group.stepwise or (self.in_registers and not heads) else None

    def _block_loop(self) -> str:
        axes = self.group.root.axes
        return f"{[axes[-1].name, *by_name(self.sketch.tile, axes)][-1]}_block"

    def _near(self, work: Work, head: Stencil, box: Box, walked: Walk) -> Schedule:
        """The directives of the Funcs in a phase's registers.

        A Func is computed a row at a time if its one reader slides, and it has no windows across the rows.
        """
        nests, schedule = {head: (box, walked)}, Schedule()
        for stencil in (self._written_out(each) for each in work.phase.near if each.func in self.in_registers):
            sources = [(reader, s) for reader in nests for s in reader.sources if s.tensor is stencil.func]
            (reader, _), boxes = sources[0], dict[Buffer, Box]()
            by_rows = stencil.windowed <= set(stencil.lanes) and all(r is reader and s.in_terms for r, s in sources)
            by_rows = by_rows and bool(nests[reader][1].site)
            for each, source in sources:
                merge(boxes, stencil.func, source.reads.box(_loops(each, *nests[each], by_rows)))
            at = nests[reader][1].site if by_rows else walked.rolled if self._in_terms(stencil, nests) else None
            part = {axis: each.length for axis, each in zip(stencil.axes, boxes[stencil.func])}
            own = walk(stencil.member, Schedule(), part, stencil.taps, {}, stencil.lanes, "registers", self.goal, {})
            nests[stencil] = boxes[stencil.func], own
            place = Schedule().on(stencil.func.name).compute_at("registers", at=at)
            schedule = joined(schedule, place, own.schedule, self._registers(stencil, *nests[stencil], work))
        return schedule

    def _in_terms(self, stencil: Stencil, nests: Mapping[Stencil, object]) -> bool:
        """Whether the head reads it in its terms, and itself: one behind another Func goes to the start of that."""
        head, *others = nests
        sources = [(reader, s) for reader in nests for s in reader.sources if s.tensor is stencil.func]
        if len({reader for reader, _ in sources}) == 1 and sources[0][0] in others:
            return False
        return all(s.in_terms if reader is head else self._in_terms(reader, nests) for reader, s in sources)

    def _vector(self, stencil: Stencil, part: Mapping[Var, int], is_root: bool) -> Schedule:
        lanes = stencil.lanes[0 if stencil.merged else -1 :]
        if is_root:
            even = can_vectorize(*lanes) and lanes[-1] is stencil.axes[-1] and not self.group.phase_axis
        else:
            box = dict(zip(stencil.axes, self.sketch.boxes[stencil.func]))
            whole = not stencil.merged or box[lanes[-1]].length == lanes[-1].extent
            even = (
                whole
                and lanes[-1] is stencil.axes[-1]
                and box[lanes[0]].length * stencil.func.dtype.itemsize >= VECTOR_BYTES
            )
        if not even or math.prod(part[axis] for axis in lanes) % 2:
            return Schedule()
        if len(names := list(by_name(part, lanes))) == 1:
            return Schedule().vectorize(names[0])
        return Schedule().fuse(*names, into=(run := fresh("run", stencil.definition))).vectorize(run)

    def _shared_stages(self) -> Schedule:
        """The shared stages of a group. Those of the first Func serve the others too."""
        schedule, tiling = Schedule(), self.sketch.tiling
        for tensor in self.group.inputs:
            if tensor in tiling.staged:
                schedule = schedule.stage(
                    tensor.name, "shared", pad=self._padding(tensor), copy="bulk" if tiling.bulk else "async"
                )
            elif tensor in self.tables:
                schedule = schedule.stage(tensor.name, "shared")
        return schedule

    def _padding(self, tensor: Buffer) -> int | None:
        """The padding of a stage whose rows neighbouring threads read. An odd number of vectors takes all banks."""
        reads = ((r.along, s.reads) for r, s in self.group.sources(tensor) if not r.merged)
        if not any(along in each.loops and along not in each.courses[-1].symbols for along, each in reads):
            return None
        row, width = self.sketch.boxes[tensor][-1], VECTOR_BYTES // tensor.dtype.itemsize
        return None if ceil_div(row.low % width + row.length, width) % 2 else width

    def _is_table(self, tensor: Buffer) -> bool:
        """Whether it holds a few weights, which threads would otherwise fetch in each step."""
        sources = self.group.sources(tensor)
        work, size = self.sketch.works[0], elements(self.sketch.boxes[tensor]) * tensor.dtype.itemsize
        held = all(r is work.phase.head and self._holds(r, s, work.part, work.cost.unrolled) for r, s in sources)
        return all(is_weights(r, s) for r, s in sources) and not held and size <= _STAGED_WEIGHTS_BYTES

    def _holds(self, stencil: Stencil, weights: Source, part: Mapping[Var, int], unrolled: Mapping[Var, int]) -> bool:
        """Whether a thread keeps all of its weights in registers."""
        box = weights.reads.box(
            loops_over(stencil, tuple(Interval.moving(part[a], n) for n, a in enumerate(stencil.axes)))
        )
        steady = unrolled == stencil.taps and not any(each.ragged for each in box) and not self.sketch.sliced
        return steady and elements(box) <= _MOST_WEIGHTS

    def _keeps_weights(self, stencil: Stencil, part: Mapping[Var, int]) -> bool:
        """Whether a thread has many weights of its own, which it would load only once if blocks persisted."""
        own = any(is_weights(stencil, s) and stencil.along in s.reads.loops for s in stencil.sources)
        return (
            own and math.prod(stencil.taps.values()) >= 25 and stencil.along.extent == self.sketch.tile[stencil.along]
        )

    def _registers(self, stencil: Stencil, box: Box, walked: Walk, work: Work) -> Schedule:
        """The nest's windows. One would also have to serve the Funcs inside its place, so those get their own."""
        read, left = {source.tensor for source in stencil.sources}, set(self.in_registers)
        for each in (each for each in work.phase.near if each.func in self.in_registers and each.func in read):
            read |= (tensors := {source.tensor for source in self._written_out(each).sources})
            left |= tensors
        left |= {source.tensor for source in stencil.sources if source.through_data}  # registers cannot be indexed
        schedule, part = Schedule(), {axis: each.length for axis, each in zip(stencil.axes, box)}
        for tensor in dict.fromkeys(source.tensor for source in stencil.sources):
            if tensor in left or not tensor.shape:
                continue
            if tensor in self.group.placed:
                # CUDA's compiler takes a store to change them, and would then share nothing that they went into.
                shares = not stencil.taps and any(len(made.each.offsets) > 1 for made in stencil.work[False])
                few = math.prod(tensor.fixed_shape) <= _MOST_WEIGHTS
                schedule = schedule.stage(tensor.name, "registers") if shares and few else schedule
                continue
            first, *_ = sources = [source for source in stencil.sources if source.tensor is tensor]
            terms = [source for source in sources if source.in_terms]
            own = stencil.func is self.group.root.func and len(sources) == 1 and is_weights(stencil, first)
            if own:
                # Neighbouring threads should load neighbours, which is worth a repack of what is read many times.
                reused = not first.reads.loops.issuperset(live(stencil.axes))
                order = last_where([at.atom is stencil.axes[-1] for at in first.reads.courses]) if reused else None
                schedule = schedule.stage(tensor.name, "global", order=order) if order else schedule
                if self._holds(stencil, first, part, walked.unrolled):
                    schedule = schedule.stage(tensor.name, "registers")
                elif walked.site and (
                    part[stencil.axes[-1]] > 1 if order else self._worth_a_window(stencil, terms, box, walked)
                ):
                    schedule = schedule.stage(tensor.name, "registers", at=walked.site)
            elif self._worth_a_window(stencil, terms if walked.site and terms else sources, box, walked):
                schedule = schedule.stage(tensor.name, "registers", at=walked.site if terms else None)
        return schedule

    def _worth_a_window(self, stencil: Stencil, sources: list[Source], box: Box, walked: Walk) -> bool:
        """Whether vectors could load it, with few elements to spare."""
        tensor, boxes = sources[0].tensor, dict[Buffer, Box]()
        loops = _loops(stencil, box, walked, sources[0].in_terms)
        for source in sources:
            merge(boxes, tensor, source.reads.box(loops))
        window, reads = boxes[tensor], sum(source.reads.count(loops) for source in sources)
        # From global memory, a window that may cross a border is spelled out twice: plainly, and element by element.
        bordered = tensor not in self.shared and any(map(any, self.group.views[tensor]))
        long = bordered and elements(sources[0].reads.box(loops_over(stencil, box))) > _MOST_WEIGHTS
        even = (window[-1].length > 1 or (not sources[0].in_terms and elements(window) > 1)) and not any(
            each.ragged for each in window
        )
        # CUDA's compiler drops the loads that nothing reads.
        most = min(16 * reads, _LARGEST_WINDOW) if tensor in self.shared else 2 * reads
        return even and elements(window) <= most and min(reads, elements(window)) <= MOST_LOADED and not long


def _loops(stencil: Stencil, box: Box, walked: Walk, in_row: bool) -> dict[Var, Interval]:
    """A thread's loops as they run in one step of those that are rolled, or in one row of its walk."""
    loops = loops_over(stencil, box)
    for n, (var, whole) in enumerate(loops.items(), _FIRST_OWN_LOOP):
        count = walked.row.get(var, 1) if in_row and walked.site else walked.unrolled.get(var, whole.length)
        loops[var] = whole if count == whole.length else Interval.moving(count, n)
    return loops

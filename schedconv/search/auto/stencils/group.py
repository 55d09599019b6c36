"""Stencils that may share one kernel: what follows from that alone, whatever the tile."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property
from typing import TypeAlias

from ....ir.expr import Buffer
from ....ir.hardware import BANK_BYTES, VECTOR_BYTES, round_up
from ....ir.index import Var, index
from ....ir.regions import FAR, Interval, varying
from ..choices import Goal
from ..fitting import ceil_div
from ..members import FEW_CHANNELS
from .stencil import Box, Source, Stencil
from .threads import Phase, elements, is_weights, loops_over, merge

Modes: TypeAlias = tuple[str | None, ...]
_COLUMNS = (1, 2, 4, 6, 8, 12, 16, 20)
_ROWS = (1, 2, 3, 4, 6, 7, 8, 12, 16)
_TYPICAL_TILE = 48
_MOST_BATCHED = 9


class Group:
    """The root and the Funcs fused into it, consumers first. `placed` are the inputs in constant memory.

    A block takes the `whole` axes whole. It takes the `outer` taps one at a time, where a fused Func has an axis for
    them. Such a Func is `stepwise`: it is computed anew in each of those steps.
    """

    def __init__(self, stencils: Sequence[Stencil], placed: Collection[Buffer], goal: Goal) -> None:
        self.key, self.placed, self.goal = tuple(stencils), placed, goal
        (self.root, self.phase_axis), self.fused = stencils[0].by_phases(goal), tuple(stencils[1:])
        self.stencils, self.funcs = (self.root, *self.fused), {each.func: each for each in self.fused}
        self.readers: dict[Buffer, dict[Stencil, None]] = {}
        for stencil in self.stencils:
            for source in (source for source in stencil.sources if source.tensor not in placed):
                self.readers.setdefault(source.tensor, {})[stencil] = None
        self.inputs = [tensor for tensor in self.readers if tensor not in self.funcs]
        self.whole, self.stepwise = set[Var](), set[Buffer]()
        self.outer: tuple[Var, ...] = ()
        self._boxes: dict[object, dict[Buffer, Box]] = {}
        self.phases = cache(self._find_phases)
        self.whole = {axis for axis in self.root.axes if self._is_whole(axis)}
        self._find_steps()
        self.typical = self.boxes(self.typical_tile, {})
        self.boxed = {tensor for tensor, box in self.typical.items() if all(each.length < FAR for each in box)}

    @property
    def typical_tile(self) -> tuple[int, ...]:
        axes = self.root.axes
        return tuple(
            self.goal.length(a) if a in self.whole else _TYPICAL_TILE * self.root.periods.get(a, 1) for a in axes
        )

    def sources(self, tensor: Buffer) -> list[tuple[Stencil, Source]]:
        """All the reads of a tensor, each with its reader."""
        return [(reader, each) for reader in self.readers[tensor] for each in reader.sources if each.tensor is tensor]

    def _is_whole(self, axis: Var) -> bool:
        """Whether it holds a few channels that lie side by side, or have reads in common."""
        if axis.extent == 1 or axis is self.phase_axis:
            return axis.extent == 1
        if not axis.extent.fixed or axis.extent.const > FEW_CHANNELS:
            return False
        for stencil in self.stencils:
            channels = {index(each) for each in stencil.axes if each.extent == axis.extent}
            images = (source.reads for source in stencil.sources if len(source.reads.loops & {*stencil.axes}) > 1)
            if any(channels.isdisjoint(reads.courses) for reads in images):
                return True
        return axis is self.root.axes[-1]

    @cached_property
    def part_options(self) -> dict[Var, list[int]]:
        return {axis: self._part_options(axis) for axis in self.root.axes}

    def _part_options(self, axis: Var) -> list[int]:
        """The outputs that a thread may take along one axis of the root."""
        root, length = self.root, self.goal.length(axis)
        if axis in self.whole or axis is self.phase_axis:
            return [length if axis in self.whole else 1]
        period = period if (period := root.periods.get(axis, 1)) <= _ROWS[-1] else 1
        # Narrow elements go at least a word at a time, wherever rows allow it.
        even = length % 4 == 0 or not self.goal.knows(axis)
        least = ceil_div(BANK_BYTES, root.func.dtype.itemsize) if even and not root.merged else 1
        counts = [count for count in _COLUMNS if count % least == 0] if axis is root.along else _ROWS
        if self.goal.knows(axis) and axis is not root.along:  # long parts too, if they leave no output dead
            counts = [*counts, *(count for count in range(_ROWS[-2], _ROWS[-1]) if length % count == 0)]
        return sorted({round_up(min(count, length), period) for count in counts})

    def _find_steps(self) -> None:
        root = self.root
        long = [tap for tap, count in root.taps.items() if count > FEW_CHANNELS]
        for source in (source for source in root.sources if source.tensor in self.funcs):
            alone = [set(varying(course, ())) for course in source.reads.courses]
            if any({tap} in alone for tap in long):
                self.outer = tuple(tap for tap in root.taps if {tap} in alone or tap in self.outer)
        moved: dict[Stencil, set[Var]] = {root: set(self.outer)}  # the axes that only outer taps move
        for stencil in self.fused if self.outer else ():
            sources = self.sources(stencil.func)
            if all(reader in moved and (s.in_terms or reader is not root) for reader, s in sources):
                courses = ((r, axis, at) for r, s in sources for axis, at in zip(stencil.axes, s.reads.courses))
                if axes := {axis for reader, axis, at in courses if set() < set(varying(at, ())) <= moved[reader]}:
                    moved[stencil] = axes
                    self.stepwise.add(stencil.func)

    def boxes(self, tile: tuple[int, ...], sliced: Mapping[Var, int], batch: int = 1) -> dict[Buffer, Box]:
        """What a block holds of each tensor at a time. Where no box holds its reads, one is longer than `FAR`."""
        if (key := (tile, batch, *sliced.items())) not in self._boxes:
            boxes = self._propagate(tile, sliced)
            if self.stepwise:
                counts = dict.fromkeys(self.outer, 1) | {self.outer[-1]: max(batch, 1)}
                steps = self._propagate(tile, {tap: n for tap, n in counts.items() if tap.extent != n})
                boxes |= {func: steps[func] for func in self.stepwise}
            self._boxes[key] = boxes
        return self._boxes[key]

    def _propagate(self, tile: tuple[int, ...], steps: Mapping[Var, int]) -> dict[Buffer, Box]:
        root, boxes = self.root, dict[Buffer, Box]()
        boxes[root.func] = tuple(
            Interval(0, n - 1)
            if axis in self.whole or axis is self.phase_axis
            else Interval.moving(n, d, axis is root.along)
            for d, (axis, n) in enumerate(zip(root.axes, tile))
        )
        for stencil in self.stencils:
            loops = loops_over(stencil, boxes[stencil.func])
            if stencil is root:
                loops |= {tap: Interval.moving(n, d) for d, (tap, n) in enumerate(steps.items(), len(tile))}
            for source in stencil.sources:
                if source.tensor not in self.placed:
                    merge(boxes, source.tensor, source.reads.box(loops))
        return boxes

    @cached_property
    def vector_bytes(self) -> dict[Buffer, int]:
        """The widest that the rows of each input are sure to be copied in."""
        found = dict.fromkeys(self.inputs, VECTOR_BYTES)
        for tensor in (tensor for tensor in self.inputs if len(tensor.shape) > 1):
            *_, rows, last = self.goal.told_shape(tensor)
            row = last * rows if self.typical[tensor][-1].length == last else last
            found[tensor] = math.gcd(VECTOR_BYTES, row * tensor.dtype.itemsize)
        return found

    @cached_property
    def missed(self) -> dict[Buffer, float]:
        """The share of a fused Func's row that lies past an input's, as with the parts of a concatenation."""
        found = {}
        for stencil in self.fused:
            for source in (each for each in stencil.sources if each.modes[-1:] == ("constant",)):
                if stencil.axes and source.reads.courses[-1].terms == {stencil.axes[-1]: 1}:
                    share = self.goal.expected(source.tensor.shape[-1]) / self.goal.length(stencil.axes[-1])
                    found[source.tensor] = max(1 - share, 0)
        return found

    @cached_property
    def views(self) -> dict[Buffer, set[Modes]]:
        """The borders through which each tensor is read. Each gets a stage of its own."""
        views: dict[Buffer, set[Modes]] = {self.root.func: {(None,) * len(self.root.axes)}}
        for stencil in self.stencils:
            views[stencil.func] = _joined(views[stencil.func])
            for view in views[stencil.func]:
                handed = dict[object, str | None](zip(stencil.axes, view))
                for source in stencil.sources:
                    passed = (
                        handed.get(course.atom) if not spread else None
                        for course, spread in zip(source.reads.courses, source.reads.spreads)
                    )
                    modes = tuple(
                        mode if mode not in (None, "constant") else own for mode, own in zip(passed, source.modes)
                    )
                    views.setdefault(source.tensor, set()).add(modes)
        return {tensor: _joined(found) for tensor, found in views.items()}

    @cached_property
    def haloed(self) -> set[Var]:
        """The root's axes along which neighbouring blocks read some of the same elements."""
        found, tile = set(), self.typical_tile
        for d, axis in enumerate(self.root.axes):
            if axis not in self.whole and axis is not self.phase_axis:
                wider = self.boxes((*tile[:d], 2 * tile[d], *tile[d + 1 :]), {})
                ends = (pair for t in self.readers for pair in zip(self.typical[t], wider[t]))
                if any(one.length < two.length < min(2 * one.length, FAR) for one, two in ends):
                    found.add(axis)
        return found

    @property
    def period_axis(self) -> Var | None:
        """The axis that counts whole periods, if the root is split by phases."""
        return self.root.axes[-2] if self.phase_axis else None

    @cached_property
    def sizes(self) -> dict[Buffer, int]:
        """The bytes of each array in global memory."""
        return {tensor: self.goal.bytes(tensor) for tensor in (*self.inputs, *self.root.definition.outputs)}

    @cached_property
    def edged(self) -> set[Stencil]:
        return {stencil for stencil in self.fused if self._folds(stencil, handed_on=False)}

    def _folds(self, stencil: Stencil, handed_on: bool) -> set[tuple[int, str]]:
        """The axes, counted from the last, and the modes of the folds that the Func hands on, or of those it cannot."""
        views = (enumerate(view, -len(view)) for view in self.views[stencil.func])
        folds = {(d, mode) for view in views for d, mode in view if mode and mode != "constant"}
        return {(d, mode) for d, mode in folds if stencil.hands_on(stencil.axes[d], mode == "wrap") == handed_on}

    def _wraps_at_edge(self, stencil: Stencil) -> bool:
        return any(mode == "wrap" for _, mode in self._folds(stencil, handed_on=False))

    @cached_property
    def is_sound(self) -> bool:
        """Whether lowering can fuse them, at a cost that does not multiply along the chain."""
        taps = (tap for stencil in self.stencils for tap in stencil.taps if tap not in self.outer)
        if self.fused and not all(tap.extent.fixed for tap in taps):
            return False
        return all(each.func in self.boxed and not self._wraps_at_edge(each) for each in self.fused)

    def can_inline(self, stencil: Stencil) -> bool:
        return stencil.pointwise and all("constant" not in view for view in self.views[stencil.func])

    def _find_phases(self, near: frozenset[Buffer], staged: frozenset[Buffer], batch: int) -> list[Phase] | None:
        """The root's phase, and one for each Func that is not `near`. None if registers cannot serve those that are."""
        if not (batch or self.stepwise <= near):
            return None
        heads: dict[Stencil, set[Stencil]] = {}
        for stencil in self.stencils:
            heads[stencil] = {stencil}
            if stencil.func in near:
                heads[stencil] = set().union(*(heads[reader] for reader in self.readers[stencil.func]))
                if not (self.can_inline(stencil) or self._fits_registers(stencil, heads[stencil], near)):
                    return None
        phases, batched = [], self.boxes(self.typical_tile, {}, batch)
        for head in (stencil for stencil in self.stencils if stencil.func not in near):
            own = tuple(each for each in self.fused if each is not head and head in heads[each])
            read = {source.tensor for each in (head, *own) for source in each.sources}
            shared = frozenset(t for t in read if t in staged or (t in self.funcs and t not in near))
            still = []
            for axis, one, box in zip(head.axes, self.typical[head.func], batched[head.func]):
                if one != box or not (box.grain or box.length > FEW_CHANNELS or axis is self.phase_axis):
                    still.append((axis, box))
            is_root, edged = head is self.root, frozenset(self.edged.intersection(own))
            outer = self.outer if is_root and batch else ()
            phases.append(Phase(head, own, edged, tuple(still), outer, shared, is_root))
        return phases

    def _fits_registers(self, stencil: Stencil, heads: set[Stencil], near: frozenset[Buffer]) -> bool:
        """Whether one nest of one phase reads it, and a thread's box always holds what the Func's edges repeat."""
        if len(heads) > 1 or any(len(self.views[each.func]) > 1 for each in (stencil, *heads)):
            return False
        readers = list(self.readers[stencil.func])
        for reader in readers:
            if reader.func in near and self.can_inline(reader):
                readers += self.readers[reader.func]
            elif self._folds(reader, handed_on=True) & self._folds(stencil, handed_on=False):
                return False
        return True

    @cached_property
    def batches(self) -> list[int]:
        """The numbers of steps of the last outer tap that may go between two barriers."""
        count = self.outer[-1].extent.const if self.stepwise and self.outer[-1].extent.fixed else 1
        return [n for n in range(1, _MOST_BATCHED + 1) if count % n == 0]

    @cached_property
    def streamed(self) -> frozenset[Buffer]:
        """The inputs that could be fetched along with the reused ones, though each thread reads its own elements."""
        whole = (t for t in self.inputs if len(t.shape) == len(self.root.func.shape) and t in self.boxed)
        own = (
            t for t in whole if list(self.readers[t]) == [self.root] and self.typical[t] == self.typical[self.root.func]
        )
        return frozenset(own) - self.reused if self.reused else frozenset()

    @cached_property
    def bordered(self) -> list[Buffer]:
        """The inputs that a CPU's stage would spare a border's tests, or a conversion at each tap."""
        sources = [(stencil, source) for stencil in self.stencils for source in stencil.sources]
        windows = {s.tensor for r, s in sources if (s.windowed or r is not self.root) and not is_weights(r, s)}
        crossed = {tensor for stencil in self.stencils for tensor in stencil.crossed}
        folded = {s.tensor for reader, s in sources if reader.func in crossed and any(map(any, self.views[s.tensor]))}
        terms = ((source.tensor, reader.definition.exprs[0]) for reader, source in sources if source.in_terms)
        narrow = {tensor for tensor, term in terms if tensor.dtype.itemsize < term.dtype.itemsize}
        return [t for t in self.inputs if t in windows & (crossed | folded | narrow) and t in self.boxed]

    @cached_property
    def reused(self) -> frozenset[Buffer]:
        """The inputs of which several threads of a block read the same elements."""
        found = set()
        for tensor in (tensor for tensor in self.inputs if tensor.shape and tensor in self.boxed):
            sources = self.sources(tensor)
            loops = {reader: loops_over(reader, self.typical[reader.func]) for reader, _ in sources}
            count = sum(
                len(s.reads.offsets) * math.prod(loops[r][var].length for var in s.reads.loops) for r, s in sources
            )
            moves = any(each.grain for each in self.typical[tensor])
            windows = any(s.windowed for _, s in sources) and count >= 1.3 * elements(self.typical[tensor])
            if moves and (windows or any(reader is not self.root for reader, _ in sources)):
                found.add(tensor)
        return frozenset(found)


def _joined(views: Collection[Modes]) -> set[Modes]:
    """The views, with one for any that differ only where one of them has no border."""
    found: list[Modes] = []
    for view in sorted(views, key=str):
        fits = (other for other in found if all(a == b or not (a and b) for a, b in zip(view, other)))
        if (other := next(fits, None)) is not None:
            found.remove(other)
        found.append(tuple(a or b for a, b in zip(view, other or view)))
    return set(found)

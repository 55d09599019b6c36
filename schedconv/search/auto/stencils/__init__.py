"""Filters, pools and pointwise Funcs, alone or fused: a box in shared memory, and a row of it in registers."""

import math
from collections.abc import Collection, Mapping, Sequence

from ....ir.expr import Buffer, Space
from ....ir.hardware import KB, MAX_THREADS, WARP
from ....ir.index import Var
from ....lang.schedule.schedule import Schedule
from ..choices import Choices, Engine, Goal
from ..fitting import by_name, can_vectorize, ceil_div, fresh, joined, last_where, tiled
from ..groups import Member, boxes_of, has_edge_elements
from ..patterns import Pattern, live
from .form import MOST_TERMS, StencilForm
from .tiles import choose_tiling
from .walks import Walk, steps_to_unroll, walk

_MOST_REGISTERS = 160  # of a row of a window; not all are live at once
_MOST_HELD = 100  # that are
_SPARE_TERMS = 12  # an output, which a thread may repeat rather than share through memory


def stencil_schedule(group: Sequence[Member], placed: Collection[Buffer], goal: Goal, choices: Choices) -> Schedule:
    """The schedule of a group of stencils. `placed` are the inputs in constant memory."""
    return _Kernel(StencilForm(group, goal), placed, choices).schedule()


class _Kernel:
    def __init__(self, form: StencilForm, placed: Collection[Buffer], choices: Choices) -> None:
        self.form, self.group, self.goal, self.placed, self.choices = form, form.group, form.goal, placed, choices
        self.tiling = choose_tiling(form, choices)
        self.boxes = boxes_of(form.group, self.tiling.tile, form.goal)
        self.walks: dict[Member, Walk] = {}
        self.parts: dict[Member, dict[Var, int]] = {}
        self.repeats: dict[Member, int] = {}  # how often a thread's code computes its part
        self.in_registers: set[Buffer] = set()
        self.shared: set[Buffer] = set()

    def schedule(self) -> Schedule:
        (root, *fused), tiling = self.group, self.tiling
        start = tiled(Schedule(), root.definition.axes, tiling.tile)
        start = start.per_thread(**part) if (part := by_name(tiling.part, root.definition.axes)) else start
        self._walk(root, start.persist() if tiling.lasting else start, tiling.part, "global")
        places = {root: Schedule()} | {member: self._fuse(member) for member in fused}
        stages = self._shared_stages()
        pieces = []
        for member, place in places.items():
            pieces += [place, self.walks[member].schedule, self._vector(member), *[stages] * (member is root)]
            pieces.append(self._registers(member))
        return joined(*pieces).pipeline("turn", 2) if tiling.lasting and stages else joined(*pieces)

    def _lanes(self, member: Member) -> list[Var]:
        own = dict(zip(self.group[0].definition.axes, member.definition.axes))
        return [own[axis] for axis in self.form.lanes]

    def _readers(self, member: Member) -> list[tuple[Member, Pattern]]:
        return [(reader, pattern) for reader in self.group if (pattern := reader.pattern_of(member.func))]

    def _window(self, member: Member) -> dict[Var, int]:
        """The loops of one thread."""
        return self.parts[member] | member.all_taps(self.goal)

    def _walk(self, member: Member, start: Schedule, part: dict[Var, int], space: Space, repeats: int = 1) -> None:
        sliced = self.tiling.sliced if space == "global" else {}
        most = self.choices.pick("unrolled", MOST_TERMS, (600, 1200, 4200)) // repeats
        unrolled = steps_to_unroll(member, part, sliced, most, self.goal)
        self.walks[member] = walk(member, start, part, unrolled, sliced, self._lanes(member), space, self.goal)
        self.parts[member], self.repeats[member] = part, repeats

    def _fuse(self, member: Member) -> Schedule:
        """Fuses a Func.

        In the registers of its one reader if little is computed twice that way, and otherwise in shared memory.
        """
        (reader, pattern), *more = self._readers(member)
        axes, choices = member.definition.axes, self.choices.within(member.func.name)
        place, walked, whole = Schedule().on(member.func.name), self.walks[reader], pattern.box(self._window(reader))
        flat = all(dim.axis in self._lanes(member) for own in member.patterns for dim in own.windows)
        site = walked.site if flat and pattern.in_terms else None
        box = pattern.box(walked.row) if site else whole

        private = math.prod(whole) / math.prod(self.parts[reader].values())
        shared = math.prod(self.boxes[member].values()) / math.prod(self.boxes[reader].values())
        tested = any("constant" in read.modes for read in pattern.reads) and not member.definition.reductions
        pays = (private - shared) * math.prod(member.all_taps(self.goal).values()) <= _SPARE_TERMS and not tested
        able = not more and math.prod(box) <= _MOST_HELD and not has_edge_elements(member, self.group)
        if able and choices.pick("in registers", pays, (False, True)):
            self.in_registers.add(member.func)
            repeats = self.repeats[reader] * ceil_div(math.prod(whole), math.prod(box))
            self._walk(member, Schedule(), dict(zip(axes, box)), "registers", repeats)
            return place.compute_at("registers", at=site)

        self.shared.add(member.func)
        part = self._own_part(member, choices)
        self._walk(member, Schedule().per_thread(**by_name(part, axes) or {axes[-1].name: 1}), part, "shared")
        return place.compute_at("shared")

    def _own_part(self, member: Member, choices: Choices) -> dict[Var, int]:
        """The least, along the axes before the lanes, that lets the block's threads cover the Func's box."""
        box, lanes, root = self.boxes[member], self._lanes(member), self.group[0].definition.axes
        part = {own: self.tiling.part.get(axis, 1) if own in lanes else 1 for axis, own in zip(root, box)}
        if len(lanes) == 1:  # with no loop of taps, a box of no whole vectors is best taken down single columns
            whole = member.definition.reduced or box[lanes[0]] % part[lanes[0]] == 0
            part[lanes[0]] = choices.pick("columns", part[lanes[0]] if whole else 1, (1, 2, 4, 8))
        long = math.prod(member.all_taps(self.goal).values()) > 32
        quarters = choices.pick("threads", 6 if long else 4, (2, 3, 4, 6, 8))
        threads = min(max(self.tiling.threads, WARP) * quarters // 4, MAX_THREADS)
        steps = {axis: part[axis] for axis in [a for a in box if a not in lanes and box[a] > 1] or lanes[:1]}
        while math.prod(ceil_div(box[axis], part[axis]) for axis in box) > threads:
            if not (short := [axis for axis in steps if part[axis] < box[axis]]):
                break
            axis = max(short, key=lambda axis: box[axis] / part[axis])
            part[axis] += steps[axis]
        return part

    def _vector(self, member: Member) -> Schedule:
        lanes, part = self._lanes(member)[0 if self.form.merged else -1 :], self.parts[member]
        if member is self.group[0]:
            even = can_vectorize(*lanes) and lanes[-1] is member.definition.axes[-1]
        else:
            one_box = member.func in self.shared and all(pattern.views == 1 for _, pattern in self._readers(member))
            even = one_box and math.prod(self.boxes[member][axis] for axis in lanes) % 2 == 0
        if not even or math.prod(part[axis] for axis in lanes) % 2:
            return Schedule()
        if len(names := list(by_name(part, lanes))) == 1:
            return Schedule().vectorize(names[0])
        return Schedule().fuse(*names, into=(run := fresh("run", member.definition))).vectorize(run)

    def _shared_stages(self) -> Schedule:
        """The shared stages of a group. Those of the first Func serve the others too."""
        schedule = Schedule()
        for member, box in self.boxes.items():
            counts = box | member.all_taps(self.goal) | self.tiling.sliced
            for pattern in member.patterns:
                tensor, size = pattern.tensor, pattern.elements(counts) * pattern.size
                if tensor in {*self.shared, *self.in_registers, *self.placed} or not pattern.dims:
                    continue
                if pattern.is_reused(counts) and size <= self.goal.arch.shared_bytes * 3 // 4:
                    schedule = schedule.stage(tensor.name, "shared", copy=self.choices.engine(self._engine(pattern)))
                    self.shared.add(tensor)
                elif _is_weights(pattern, member) and not self._holds(pattern, member) and size <= 8 * KB:
                    schedule = schedule.stage(tensor.name, "shared")
                    self.shared.add(tensor)
        return schedule

    def _engine(self, pattern: Pattern) -> Engine:
        """The copy engine for a stage.

        A light filter is quickest with `cp.async`, which needs no set-up, and any other has no cycles to spare.
        """
        flat = len(self.form.lanes) == 1 and len(pattern.windows) < 3 and pattern.size >= 4
        return "async" if self.form.light and flat and len(self.in_registers) == len(self.group) - 1 else "bulk"

    def _holds(self, weights: Pattern, member: Member) -> bool:
        """Whether a thread keeps all of its weights in registers."""
        steady = not (self.tiling.sliced or self.walks[member].rolled or member.func in self.in_registers)
        return steady and weights.elements(self._window(member)) <= _MOST_HELD

    def _registers(self, member: Member) -> Schedule:
        schedule, walked = Schedule(), self.walks[member]
        for pattern in member.patterns:
            name, dims = pattern.tensor.name, pattern.dims
            if pattern.tensor in self.in_registers or pattern.tensor in self.placed or not dims:
                continue
            if _is_weights(pattern, member) and self._holds(pattern, member):
                # Neighbouring threads should load neighbours.
                # That is worth a repack only of elements that are read many times.
                reused = not pattern.loops.issuperset(live(member.definition.axes))
                order = last_where([dim.axis is member.definition.axes[-1] for dim in dims]) if reused else None
                schedule = (schedule.stage(name, "global", order=order) if order else schedule).stage(name, "registers")
            elif self._worth_a_window(pattern, member, walked.row if pattern.in_terms else self.parts[member]):
                schedule = schedule.stage(name, "registers", at=walked.site if pattern.in_terms else None)
        return schedule

    def _worth_a_window(self, pattern: Pattern, member: Member, counts: Mapping[Var, int]) -> bool:
        """Whether vectors could load it, with few elements to spare."""
        reads = len(pattern.reads) * math.prod(counts.get(loop, 1) for loop in pattern.loops)
        # From global memory, a window that may cross a border is spelled out twice: plainly, and element by element.
        bordered = pattern.tensor not in self.shared and any(read.border for read in pattern.reads)
        long = bordered and pattern.elements(self._window(member)) * self.repeats[member] > _MOST_HELD
        return pattern.box(counts)[-1] > 1 and pattern.elements(counts) <= min(2 * reads, _MOST_REGISTERS) and not long


def _is_weights(pattern: Pattern, member: Member) -> bool:
    return pattern.in_terms and not pattern.windows and not pattern.loops.isdisjoint(member.definition.reduced)

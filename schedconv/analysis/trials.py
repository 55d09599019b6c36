"""Tries a remedy before it is offered: lowers the kernel under the changed schedule, and counts again."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ..codegen.variants import Variants
from ..ir.expr import Buffer
from ..ir.hardware import WARP
from ..ir.index import Size
from ..ir.program import Program
from ..ir.tensor_cores import RUN_BYTES
from ..lang.schedule.directives import OnDirective, StageDirective
from ..lang.schedule.schedule import Schedule
from ..lower import KernelLowerer
from .access_count import AccessCount
from .cost_tree import CostTree, Touch
from .transactions import Tally, tally_block

_TOO_MANY = {"global": 2.0, "shared": 1.5}  # times the fewest transactions
_NOTICEABLE = 0.1  # of a block's transactions in that memory, wasted
_WORTHWHILE = 0.75  # of the sectors, at most, after a remedy
_PADS = (4, 1, 2, 8, 16)  # those that keep vectors whole first


def wasteful(tallies: Mapping[Touch, Tally], least: Mapping[str, float] = {}) -> Iterator[tuple[Touch, Tally]]:
    """The loads or the stores of one array by one nest that waste much, each with the worst of its accesses.

    `least` is the transactions in each memory that the block is known to make, tallied or not.
    """
    groups: dict[tuple[Buffer, str, Buffer], list[Touch]] = defaultdict(list)
    for touch in tallies:
        groups[touch.buffer, touch.action, touch.nest].append(touch)
    for (buffer, _, _), touches in groups.items():
        total = Tally()
        for touch in touches:
            total.add(tallies[touch])
        whole = max(transactions(tallies, buffer.space), least.get(buffer.space, 0))
        noticeable = total.transactions - total.fewest >= _NOTICEABLE * whole
        if noticeable and total.transactions >= _TOO_MANY[buffer.space] * total.fewest > 0:
            yield max(touches, key=lambda touch: tallies[touch].transactions - tallies[touch].fewest), total


def transactions(tallies: Mapping[Touch, Tally], space: str) -> int:
    return sum(tally.transactions for touch, tally in tallies.items() if touch.buffer.space == space)


def element_by_element(tree: CostTree, tallies: Mapping[Touch, Tally]) -> list[Touch]:
    """The loads from global memory that go straight into the operands of tensor cores."""
    return [touch for touch in tallies if touch.buffer.space == "global" and touch.target in tree.fragments]


def lone_stores(tree: CostTree, tallies: Mapping[Touch, Tally]) -> list[Touch]:
    """The stores of single accumulators of tensor cores to global memory."""
    stores = (t for t in tallies if (t.buffer.space, t.action) == ("global", "store") and t.nest in tree.products)
    return [touch for touch in stores if touch.bytes == touch.buffer.dtype.itemsize]


@dataclass(frozen=True)
class Trials:
    """Trials of changes to one kernel that keep its grid."""

    variants: Variants
    program: Program
    sizes: Mapping[Size, int]
    lowerer: KernelLowerer | None  # None where the kernel is not worth a trial
    tree: CostTree
    tallies: Mapping[Touch, Tally]

    def _recount(self, schedule: Schedule) -> tuple[CostTree, dict[Touch, Tally]] | None:
        old = self.tree.launch
        if not self.lowerer or not (launch := self.lowerer.lower(old.outputs, schedule)):
            return None
        # A Func that is fused here may be fused into other kernels too, and the change must suit them.
        causes = {stage.directive for stage in old.stages}
        others = (each for each in self.program.launches if any(stage.directive in causes for stage in each.stages))
        if not all(other is old or self.lowerer.lower(other.outputs, schedule) for other in others):
            return None
        tree = CostTree(launch, self.sizes, [var.extent.const for var in self.tree.blocks])
        return tree, tally_block(tree, AccessCount(tree).interior)

    def pad(self, buffer: Buffer, number: int) -> int | None:
        """A pad that ends the conflicts on the stage of that directive. It can also change the box and its copy."""
        directives = list(self.variants.schedule._directives)
        if not isinstance(stage := directives[number], StageDirective):
            return None  # a fused Func's buffer takes no pad=
        # A pad that breaks an operand's runs ends its conflicts, but with many more loads.
        most = transactions(self.tallies, "shared") if self.tree.products else math.inf
        pads = dict.fromkeys((RUN_BYTES // buffer.dtype.itemsize,) * bool(self.tree.products) + _PADS)
        for pad in pads if math.prod(buffer.fixed_shape[:-1]) > 1 else ():
            directives[number] = replace(stage, pad=pad)
            if found := self._recount(Schedule(tuple(directives))):
                padded = {stage.buffer for stage in found[0].launch.stages if stage.directive == number}
                ended = not any(touch.buffer in padded for touch, _ in wasteful(found[1]))
                if ended and transactions(found[1], "shared") < most:
                    return pad
        return None

    def staging(self, func: Buffer, tensor: str) -> str | None:
        """The directives to add, as text, by which `func` loads far fewer sectors."""
        pipeline, old = self.variants.pipeline, self.variants.schedule
        aimed = old.on(func.name)
        bases = [aimed, *(aimed.slice(**{axis.name: WARP}) for axis in pipeline.definitions[func].reduced[::-1])]
        for schedule in (aimed.stage(tensor, "registers"), *(base.stage(tensor, "shared") for base in bases)):
            found = self._recount(schedule)
            if found and transactions(found[1], "global") <= _WORTHWHILE * transactions(self.tallies, "global"):
                return self._added(func, schedule)
        return None

    def feeding(self, func: Buffer, tensor: str) -> str | None:
        """The directives to add, by which no operand of `func` comes straight from `tensor` or a repack of it."""
        schedule = self.variants.schedule.on(func.name).stage(tensor, "shared")
        if not (found := self._recount(schedule)):
            return None
        held = {stage.buffer: stage.tensor for stage in found[0].launch.stages}
        mended = all(held.get(touch.buffer, touch.buffer).name != tensor for touch in element_by_element(*found))
        return self._added(func, schedule) if mended else None

    def _added(self, func: Buffer, schedule: Schedule) -> str:
        """What follows the old directives, the first of which is `on(func)`."""
        old = self.variants.schedule
        aims = any(isinstance(each, OnDirective) for each in old._directives)
        needless = func is self.variants.pipeline.output and not aims
        return ".".join(map(str, schedule._directives[len(old) + needless :]))

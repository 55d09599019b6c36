"""Finds what a kept stage holds on to from one step of its loop to the next, and what is new.

Every step fills only the new part. To have the rest by the first real step, the loop starts early: in these steps of
warm-up its own Func is dead. So the code of a fill exists once, however long a chain is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ...ir.bounds import Predicates, at_most, unproven
from ...ir.index import Index, Var
from ...ir.text import show_index
from ...lang.schedule.directives import BufferDirective
from .footprint import Box


@dataclass(frozen=True)
class Window:
    """A box that moves `shift` elements along the axis `d` in each step of `loop`, and holds on to `kept`."""

    loop: Var
    d: int
    shift: int
    kept: int

    @property
    def warm_up(self) -> int:
        """The steps that it takes to fill the kept part."""
        return -(-self.kept // abs(self.shift))

    @property
    def back(self) -> int | None:
        """The axis, if the box walks backwards. The kept part then lies behind the new one."""
        return self.d if self.shift < 0 else None

    def aligned(self, box: Box, unit: int) -> tuple[Box, Window]:
        """The box and the window with enough more kept for the new part to start where vectors of `unit` can."""
        more = -self.kept % math.gcd(unit, self.shift)
        grown = box.resized(self.d, box.base[self.d] - more, box.shape[self.d] + more)
        return grown, replace(self, kept=self.kept + more)

    def new_part(self, box: Box) -> Box:
        start = self.kept if self.shift > 0 else 0
        part = box.resized(self.d, box.base[self.d] + start * box.steps[self.d], abs(self.shift))
        return replace(part, corner=tuple(start * (d == self.d) for d in range(len(box.shape))))

    def whole(self, part: Box) -> Box:
        """The box that has this new part."""
        base = part.base[self.d] - part.corner[self.d] * part.steps[self.d]
        return replace(part.resized(self.d, base, part.shape[self.d] + self.kept), corner=())


@dataclass(frozen=True)
class Walk:
    """The loop at which a stage is filled. The stage's readers start at the step `first`."""

    loop: Var
    first: int

    def start(self, window: Window | None) -> int:
        """The first step in which the stage is filled. Below zero, the loop must start earlier than it does."""
        return self.first - (window.warm_up if window else 0)

    def started(self, window: Window | None) -> Predicates:
        return unproven([at_most(self.start(window), self.loop)])


def find_window(box: Box, name: str, walk: Walk | None, directive: BufferDirective) -> Window | None:
    """None if nothing is to be kept, or if one step's box has nothing of the last."""
    if not (directive.keep and walk) or walk.loop.extent.range[1] <= 1:
        return None
    loop, shifts = walk.loop, {}
    for d, base in enumerate(box.base):
        shift = base.terms.get(loop, 0)
        if loop in (base - Index({loop: shift})).symbols:
            raise directive.error(
                f"the box of {name} starts at {show_index(base)}, so it moves by no constant in a step of "
                f"{directive.at}; keep it at a loop that walks evenly along one axis, or leave out keep="
            )
        if shift:
            shifts[d] = shift
    if any(shift % box.steps[d] or abs(shift) >= box.shape[d] * box.steps[d] for d, shift in shifts.items()):
        return None
    if not shifts:
        raise directive.error(
            f"the box of {name} does not move with {directive.at}; fill it once, outside that loop, with no keep="
        )
    if len(shifts) > 1:
        raise directive.error(
            f"the box of {name} moves along {len(shifts)} axes in a step of {directive.at}; keep it at a loop that "
            "walks along one, or leave out keep="
        )
    ((d, shift),) = shifts.items()
    shift //= box.steps[d]
    return Window(loop, d, shift, box.shape[d] - abs(shift))

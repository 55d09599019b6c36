"""Finds the box that a set of reads covers: a base, which may hold run-time values, and a constant shape."""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from ...errors import listing
from ...ir.bounds import Predicate, Predicates, highest, inside, less, lowest, unproven
from ...ir.expr import Access, Border, Buffer, Const
from ...ir.index import Atom, Fold, Index, Var, fold, index, map_operands, unwrapped
from ...ir.regions import span, varying
from ...ir.text import show_read

T = TypeVar("T")
Reads: TypeAlias = Sequence[tuple[Access, Predicates]]  # each with the tests that hold when it is made


class NoBox(Exception):
    """No box of a fixed size holds the reads. Whoever chose the site knows the others, and makes the error."""


@dataclass(frozen=True)
class View:
    """A buffer as some reads see it: through the folds of the Funcs between, outermost first, then its border."""

    buffer: Buffer
    folds: tuple[tuple[tuple[str, Index], ...], ...]
    border: Border | None

    def all_folds(self, d: int) -> tuple[tuple[str, Index], ...]:
        """The folds of one axis, outermost first, with that of its border."""
        mode = self.border.modes[d] if self.border else None
        return ((mode, self.buffer.shape[d]), *self.folds[d]) if mode and mode != "constant" else self.folds[d]

    def joined(self, other: View) -> View | None:
        """One that shows what both do, if there is one. Inside its array, any border shows what no border does."""
        if other.buffer is not self.buffer or any(self.folds + other.folds):
            return self if other == self else None
        if not (self.border and other.border):
            return self if self.border else other
        pairs = list(zip(self.border.modes, other.border.modes))
        fills = {border.fill for border in (self.border, other.border) if "constant" in border.modes}
        if len(fills) > 1 or any(mine and theirs and mine != theirs for mine, theirs in pairs):
            return None
        modes = tuple(mine or theirs for mine, theirs in pairs)
        return replace(self, border=Border(modes, fills.pop() if fills else self.border.fill))

    def read(self, coordinates: Sequence[Index]) -> Access:
        indices = []
        for position, folds in zip(coordinates, self.folds):
            for mode, extent in reversed(folds):
                position = fold(mode, position, extent)
            indices.append(position)
        return Access(self.buffer, tuple(indices), self.border, direct=True)


@dataclass(frozen=True)
class Use:
    """A read, at `coordinates` of its view. That holds only under `unfolded`, if the read has inner folds."""

    read: Access
    coordinates: tuple[Index, ...]
    unfolded: Predicates
    facts: Predicates


@dataclass(frozen=True)
class Box:
    """The part of a tensor that some reads reach.

    A stage holds the axes in `order`, if one is given, with `pad` spare elements after each row. Along each axis, its
    elements lie `steps` apart in the tensor. With a `panel`, it holds that many of every row, then the next so many.
    """

    base: tuple[Index, ...]
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    order: tuple[int, ...] = ()
    pad: int = 0
    labels: tuple[str, ...] = ()  # what the algorithm calls the axes
    corner: tuple[int, ...] = ()  # where it starts in its stage, if it is only the new part of a kept one
    panel: int = 0

    def resized(self, d: int, base: Index, extent: int) -> Box:
        bases, shape = (*self.base[:d], base, *self.base[d + 1 :]), (*self.shape[:d], extent, *self.shape[d + 1 :])
        return replace(self, base=bases, shape=shape)

    def place_of(self, use: Use) -> list[Index]:
        """Where in the box the read falls, in the tensor's order of axes."""
        return [(position - base) // step for position, base, step in zip(use.coordinates, self.base, self.steps)]

    def coordinates(self, element: Sequence[Index]) -> list[Index]:
        """Where in the tensor an element of the box lies."""
        return [base + position * step for base, position, step in zip(self.base, element, self.steps)]

    def stored(self, element: Sequence[T]) -> list[T]:
        return [element[d] for d in self.order or range(len(element))]

    def placed(self, element: Sequence[Index]) -> list[Index]:
        """Where in its stage an element of the box lies."""
        stored = self.stored([at + start for at, start in zip(element, self.corner)] if self.corner else element)
        return [stored[-1] // self.panel, *stored[:-1], stored[-1] % self.panel] if self.panel else stored

    @property
    def padded(self) -> list[int]:
        shape = self.stored(self.shape)
        if self.panel:
            return [shape[-1] // self.panel, *shape[:-1], self.panel]
        return [*shape[:-1], *(extent + self.pad for extent in shape[-1:])]

    @property
    def panels(self) -> int:
        return self.padded[0] if self.panel else 1

    def stays(self, d: int) -> bool:
        """Whether the axes from `d` on are the last ones in the stage too, in the same order."""
        return self.stored(range(len(self.shape)))[d:] == list(range(d, len(self.shape)))


def merged_axis(box: Box, source: Buffer) -> int:
    """The axis along which elements lie side by side: the box covers those after it whole."""
    d = len(box.shape) - 1
    while d > 0 and box.base[d] == 0 and source.shape[d] == box.shape[d] and box.stays(d - 1) and not box.pad:
        if box.steps[d - 1] > 1:
            break
        d -= 1
    return d


def group_reads(reads: Reads, outer: Collection[Var]) -> list[tuple[View, list[Use]]]:
    """Reads that see the same values at the same coordinates can share a stage."""
    groups: dict[View, list[Use]] = {}
    for read, facts in reads:
        view, peeled = _peel(read)
        tests: list[Predicate] = []
        coordinates = tuple(_unfold(position, outer, tests) for position in peeled)
        unfolded = tuple(dict.fromkeys(tests))
        groups.setdefault(view, []).append(Use(read, coordinates, unfolded, facts + unfolded))
    joined: list[tuple[View, list[Use]]] = []
    for view in sorted(groups, key=lambda view: view.border is None):
        for n, (other, uses) in enumerate(joined):
            if both := other.joined(view):
                joined[n] = both, uses + groups[view]
                break
        else:
            joined.append((view, groups[view]))
    return [(_trimmed(view, uses), uses) for view, uses in joined]


def group_copies(reads: Reads, outer: Collection[Var], alone: Container[Access]) -> list[tuple[View, list[Use]]]:
    """The same, but reads that no one box holds get a box each, as do those `alone`: the factors of `a * a`."""
    found = []
    for view, uses in group_reads(reads, outer):
        try:
            together = footprint(uses, outer) and sum(use.read in alone for use in uses) < 2
        except NoBox:
            together = False
        groups: dict[object, list[Use]] = {}
        for use in uses:
            anchors = tuple(span(position, outer, use.facts)[0] for position in use.coordinates)
            groups.setdefault(None if together else use.read if use.read in alone else anchors, []).append(use)
        found += [(_trimmed(view, group), group) for group in groups.values()]
    return found


def _trimmed(view: View, uses: list[Use]) -> View:
    """Without the borders that only dead iterations cross."""
    if view.border is None:
        return view
    modes = list(view.border.modes)
    for d, extent in enumerate(view.buffer.shape):
        if not view.folds[d] and not any(unproven(inside(use.coordinates[d], extent), use.facts) for use in uses):
            modes[d] = None
    return replace(view, border=replace(view.border, modes=tuple(modes)) if any(modes) else None)


def _peel(read: Access) -> tuple[View, list[Index]]:
    """Moves the folds that a reader passes straight through from the read's indices into its view."""
    modes, all_folds, coordinates = list(read.modes), [], []
    for d, position in enumerate(read.indices):
        folds: list[tuple[str, Index]] = []
        position = unwrapped(position, read.buffer.shape[d]) if modes[d] == "wrap" else position
        while isinstance(atom := position.atom, Fold):
            folds.append((atom.mode, atom.extent))
            position = atom.index
        while folds and folds[0][1] == read.buffer.shape[d]:
            modes[d] = folds.pop(0)[0]
        all_folds.append(tuple(folds))
        coordinates.append(position)
    fill = read.border.fill if read.border and "constant" in modes else Const.of(0, read.dtype)
    return View(read.buffer, tuple(all_folds), Border(tuple(modes), fill) if any(modes) else None), coordinates


def _unfold(position: Index, outer: Collection[Var], tests: list[Predicate]) -> Index:
    """The index as it is away from the borders, adding to `tests` what that takes."""

    def visit(atom: Atom) -> Index:
        if not varying(index(atom), outer):
            return index(atom)
        if not isinstance(atom, Fold):
            return map_operands(atom, lambda operand: operand.rebuild(visit))
        unfolded = atom.index.rebuild(visit)
        tests.extend(inside(unfolded, atom.extent))
        return unfolded

    return position.rebuild(visit)


def footprint(uses: Sequence[Use], outer: Collection[Var]) -> Box:
    """The box for one value of each `outer` counter, over the live iterations of all the others."""
    base, shape = [], []
    for d in range(len(uses[0].coordinates)):
        spans = [span(use.coordinates[d], outer, use.facts) for use in uses]
        still = next((each for each in spans if each[0] == 0 and math.isfinite(each[2] - each[1])), None)
        if still and any(each[0] != 0 for each in spans):
            # A read that runs over a whole axis, as in a softmax, covers those that move along it.
            ends = ((lowest(use.coordinates[d], use.facts), highest(use.coordinates[d], use.facts)) for use in uses)
            spans = [still if still[1] <= low and high <= still[2] else each for each, (low, high) in zip(spans, ends)]
        for use, (anchor, low, high) in zip(uses, spans):
            if not math.isfinite(high - low):
                endless = dict.fromkeys(v.name for v in varying(use.coordinates[d], outer) if not v.extent.fixed)
                raise NoBox(
                    f"the part of {show_read(use.read)} to hold has no fixed size, since the range of "
                    f"{listing(endless) if endless else 'its index'} is known only at the call"
                )
            if anchor != spans[0][0]:
                raise NoBox(
                    f"{show_read(uses[0].read)} and {show_read(use.read)} are no fixed distance apart, so no one "
                    "box holds both"
                )
        low, high = min(each[1] for each in spans), max(each[2] for each in spans)
        base.append(spans[0][0] + int(low))
        shape.append(max(int(high - low) + 1, 1))
    return Box(tuple(base), tuple(shape), (1,) * len(shape))


def wanted(view: View, box: Box, uses: Sequence[Use], element: Sequence[Index]) -> Predicates:
    """Tests that an element fails if it lies further past the end of its array than any live output reads."""
    tests = []
    for d, at in enumerate(box.coordinates(element)):
        length = view.all_folds(d)[-1][1] if view.all_folds(d) else view.buffer.shape[d]
        last = max(-1, *(highest(use.coordinates[d] - length, use.facts) for use in uses))
        tests += [less(at, length + int(last) + 1)] if math.isfinite(last) else []
    return unproven(tests)


def thinned(box: Box, uses: Sequence[Use]) -> Box:
    """The box without the rows that a stride makes every read skip.

    A row itself stays whole, so that it moves in vectors.
    """
    for d, base in enumerate(box.base[:-1]):
        offsets = [use.coordinates[d] - base for use in uses]
        if (step := math.gcd(*(n for offset in offsets for n in (offset.stride, offset.const)))) > 1 < box.shape[d]:
            box = box.resized(d, base, (box.shape[d] - 1) // step + 1)
            box = replace(box, steps=(*box.steps[:d], step, *box.steps[d + 1 :]))
    return box


def middle(box: Box, uses: Sequence[Use], outer: Collection[Var]) -> Box:
    """The centre of the box, as large as what the outputs read in one step of the reduction."""
    for d, extent in enumerate(box.shape):
        size = 0
        for use in uses:
            moving = varying(use.coordinates[d], outer)
            if not all(var.reduces for var in moving):
                once = use.coordinates[d].substitute({var: 0 for var in moving if var.reduces})
                _, low, high = span(once, outer, use.facts)
                size = max(size, int(min(high - low + 1, extent)))
        if 0 < size < extent:
            box = box.resized(d, box.base[d] + (extent - size) // 2, size)
    return box

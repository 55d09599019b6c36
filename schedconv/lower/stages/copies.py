"""Fills a stage from memory: wide and fast inside the array, element by element where a border is touched."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...ir import hardware
from ...ir.borders import unborder
from ...ir.bounds import Predicates, at_most, lowest, unproven
from ...ir.expr import Access, Buffer, Const
from ...ir.hardware import Arch
from ...ir.index import Index, Var, fold, index, unflatten
from ...ir.stmt import (
    FULLY,
    Alias,
    Body,
    Copy,
    For,
    Section,
    Store,
    Team,
    ThreadFor,
    guarded,
    loops,
)
from ...ir.text import axis_names, show_index
from ...lang.schedule.directives import StageDirective
from ..variant import Variant, alignment, multiple_of, widths
from .bulk import bulk_copy
from .footprint import Box, Use, View, merged_axis, wanted

_BORDER_UNROLL = 4
_EDGE_THREADS = 128  # that share the ends of a box's rows


def corner_aliases(box: Box, prefix: str = "") -> Body:
    rank = len(box.base)
    names = axis_names(rank, box.labels, "start") if rank > 2 else ["top", "left"][2 - rank :]
    return tuple(Alias(prefix + name, base) for name, base in zip(names, box.base))


def widest_vector(source: Buffer, directive: StageDirective) -> int:
    """The elements that `vector=` asks for, or else the most that one access moves."""
    asked, most = directive.vector, hardware.VECTOR_BYTES // source.dtype.itemsize
    if asked and asked > most:
        raise directive.error(
            f"{asked} elements of {source.dtype} are {asked * source.dtype.itemsize} bytes, and one access moves at "
            f"most {hardware.VECTOR_BYTES}; use vector={most}"
        )
    if asked and (directive.pad or 0) % asked:
        raise directive.error(f"that pad= would put rows off the vectors' boundaries; make it a multiple of {asked}")
    return asked or most


def grow(box: Box, source: Buffer, directive: StageDirective, may_grow: bool) -> tuple[Box, int]:
    """The box out to vector boundaries, and the elements of a vector."""
    asked, most = directive.vector, widest_vector(source, directive)
    if not box.shape or source.space not in ("global", "shared") or not (asked or may_grow):
        return box, 1
    if not box.stays(len(box.shape) - 1):
        if most > 1 and asked:
            raise directive.error(
                f"that order= parts elements that lie side by side in {source.name}, so they move one at a time; leave "
                'out vector=, or reorder once with a "global" stage'
            )
        return box, 1
    d = merged_axis(box, source)
    for width in widths(math.gcd(most, box.pad)):
        unit = width // math.gcd(width, math.prod(box.shape[d + 1 :]))
        shift = box.base[d].const % unit
        grown = box.resized(d, box.base[d] - shift, hardware.round_up(box.shape[d] + shift, unit))
        fits = box.base[d].stride % unit == 0 and (may_grow or grown == box)
        if asked and not fits:
            raise directive.error(
                f"the box of {source.name} is {box.shape[d]} wide from {show_index(box.base[d])}, which is not on a "
                f"boundary of {unit} elements{'' if may_grow else ' and cannot grow'}; "
                f"make the tile and each thread's part a multiple of {unit}, or leave out vector="
            )
        # A box with a halo reaches past a short array anyway.
        length = source.shape[d].range[1]
        room = math.inf if box.base[d].const < 0 or box.shape[d] > length else length
        modest = grown.shape[d] <= min(2 * box.shape[d] + 2, room) and box.shape[d] >= unit - 1
        if asked or (
            fits and (modest or grown == box) and Variant(None).ask(alignment(_vectors(grown, source, width)[1], width))
        ):
            return grown, width
    return box, 1


def _vectors(box: Box, source: Buffer, width: int, merge: bool = True) -> tuple[list[Var], Access, list[Index]]:
    """Counters over the box's vectors, the source of each, and its first element in the box."""
    d = merged_axis(box, source) if width > 1 and merge else len(box.shape) - 1
    extents = [*box.shape[:d], math.prod(box.shape[d:])][: len(box.shape)]
    steps = [1] * d + [width]
    names = axis_names(len(extents), box.labels)
    counters = [Var(name, index(n), step) for name, n, step in zip(names, extents, steps)]
    element = [*map(index, counters[:-1]), *unflatten(index(counters[-1]), box.shape[d:])] if counters else []
    return counters, Access(source, tuple(box.coordinates(element)), direct=True), element


@dataclass(frozen=True)
class Mover:
    """How elements get to `target`. `one_each` gives every element a thread."""

    target: Buffer
    variant: Variant
    arch: Arch
    engine: str
    one_each: bool
    team: Team | None
    ring: bool

    def over(self, counters: Sequence[Var], body: Body, unroll: int) -> Body:
        if self.target.space == "registers":
            return loops(counters, body, FULLY)
        return (ThreadFor(tuple(counters), body, self.one_each, unroll, self.team),)

    def asynchronous(self, source: Buffer, elements: int) -> bool:
        able = self.arch.has_async_copy and elements * self.target.dtype.itemsize in hardware.ASYNC_COPY_BYTES
        return able and self.engine != "plain" and source.space == "global"


def filled(first: Access, width: int, value: Const) -> Body:
    """Stores a constant in each element of a vector."""
    lane = Var("lane", index(width))
    return loops([lane], (Store(first.buffer[[*first.indices[:-1], first.indices[-1] + lane]], value),), FULLY)


@dataclass(frozen=True)
class Filler:
    """Copies `box` of `view`. Given its `uses`, it leaves out what lies too far past the edge for any."""

    view: View
    box: Box
    mover: Mover
    uses: Sequence[Use] = ()

    def statements(self, vector: int, one_path: bool) -> Body:
        interior = self._interior()
        if one_path:
            return self._any_elements()
        if interior and (loads := self._predicated_loads(vector)):
            return loads
        never_inside = any(lowest(gap) > 0 for test in interior for gap in test.gaps)
        bulk = self._bulk() if self._zero_outside() or not never_inside else ()
        if bulk and self._zero_outside():
            return bulk
        inside = () if never_inside else bulk or self._inner_elements(vector)
        anywhere = next(filter(None, map(self._any_vectors, widths(vector))), None) or self._any_elements()
        return anywhere if never_inside else guarded(interior, inside, anywhere)

    def _interior(self) -> Predicates:
        tests = []
        far = self.box.coordinates([index(extent - 1) for extent in self.box.shape])
        for base, last, length, folds in zip(self.box.base, far, self.view.buffer.shape, self.view.folds):
            tests += [at_most(0, base), *(at_most(last + 1, end) for end in (length, *(f[1] for f in folds)))]
        return unproven(sorted(tests, key=lambda test: test.left != 0))

    def _zero_outside(self) -> bool:
        border = self.view.border
        zeros = border is None or (set(border.modes) <= {None, "constant"} and not any(border.fill.bits))
        return zeros and not any(self.view.folds)

    def _element(self, element: Sequence[Index]) -> Access:
        return self.mover.target[self.box.placed(element)]

    def _asynchronous(self, elements: int) -> bool:
        return self.mover.asynchronous(self.view.buffer, elements)

    def _aligned(self, vector: int) -> int:
        source = self.view.buffer
        fits = (w for w in widths(vector) if self.mover.variant.ask(alignment(_vectors(self.box, source, w)[1], w)))
        return next(fits, 1)

    def _inner_elements(self, vector: int) -> Body:
        counters, read, element = _vectors(self.box, self.view.buffer, width := self._aligned(vector))
        return self.mover.over(counters, (Copy(self._element(element), read, width, self._asynchronous(width)),), FULLY)

    def _predicated_loads(self, vector: int) -> Body:
        """A row's loads into registers, if each lies wholly inside the array, in a border of zeros, or is not wanted.

        An unrolled loop then has several steps' loads in flight. A second path for the edge would part them, and so
        would registers left unset, which ptxas takes to hold the last step's values.
        """
        view, mover = self.view, self.mover
        loads = mover.target.space == "registers" and view.buffer.space == "global" and not mover.arch.simd_bytes
        if not (loads and self.box.shape and self._zero_outside()) or set(self.box.shape[:-1]) - {1}:
            return ()
        counters, read, element = _vectors(self.box, view.buffer, width := self._aligned(vector), merge=False)
        if not mover.variant.ask([*multiple_of(read.indices[-1], width), *multiple_of(view.buffer.shape[-1], width)]):
            return ()
        target = self._element(element)
        load, zeros = Copy(target, read, width), filled(target, width, Const.of(0, read.dtype))
        return mover.over(counters, guarded(unproven(read.bounds), (load,), zeros), FULLY)

    def _any_elements(self) -> Body:
        counters, _, element = _vectors(self.box, self.view.buffer, 1)
        return self.mover.over(counters, self._one_element(element), _BORDER_UNROLL)

    def _one_element(self, element: Sequence[Index]) -> Body:
        straight = self.box.coordinates(element)
        read, target = self.view.read(straight), self._element(element)
        body: Body = (Store(target, read),)
        if self._asynchronous(1):
            plain, tests = unborder(read)
            fill = (Store(target, read.border.fill),) if read.border else ()
            body = guarded(tests, (Copy(target, plain, 1, asynchronous=True),), fill)
        aliases = tuple(map(Alias, axis_names(len(element), self.box.labels, "source"), straight))
        needed = wanted(self.view, self.box, self.uses, element) if self.uses else ()
        return aliases + guarded(unproven(needed + read.bounds), body)

    def _any_vectors(self, width: int) -> Body:
        """A border block's copy, by vectors where they are whole.

        Even in a border block most vectors are whole, and an asynchronous engine is quick only with those.
        """
        source, last = self.view.buffer, len(self.box.shape) - 1
        if width == 1 or not self._asynchronous(width) or self.box.shape[last] % width or self.view.folds[last]:
            return ()
        counters, straight, element = _vectors(self.box, source, width, merge=False)
        folded, tests = unborder(self.view.read(straight.indices))
        read = replace(folded, indices=(*folded.indices[:last], straight.indices[last]))
        if not self.mover.variant.ask(alignment(read, width)):
            return ()
        ends = at_most(0, read.indices[last]), at_most(read.indices[last] + width, source.shape[last])
        copy = (Copy(self._element(element), read, width, True),)
        inside = guarded(unproven((*tests, *read.bounds), ends), copy, self._border_vector(element, width))
        if not (doubts := unproven(ends)):
            return self.mover.over(counters, inside, 1)
        # The vectors past either end of a row are left out here, so that no warp takes both ways in each round.
        return self.mover.over(counters, guarded(doubts, inside), 1) + self._row_ends(width)

    def _border_vector(self, element: Sequence[Index], width: int) -> Body:
        """Fills a vector whose whole row lies in a constant border."""
        border = self.view.border
        return filled(self._element(element), width, border.fill) if border and "constant" in border.modes[:-1] else ()

    def _row_ends(self, width: int) -> Body:
        *rows, last = _vectors(self.box, self.view.buffer, 1)[0]
        step = Var("step", last.extent)
        base, length = self.box.base[-1], self.box.shape[-1]
        before, after = (
            fold("nearest", end - base, index(length + 1))
            for end in (index(0), self.view.buffer.shape[-1] // width * width)
        )
        lanes = min(max(_EDGE_THREADS // math.prod(self.box.shape[:-1]), 1), length)
        lane = Var("lane", index(lanes))
        place = (before + step) % length
        element = Alias(last.name, place), *self._one_element([*map(index, rows), place])
        loop = For(step, element, 1, after - before + lane, lanes)
        comment = "The elements past a row's last whole vector go one by one, and on round to those before its first."
        return (Section(comment, self.mover.over([*rows, lane], (Alias("before", before), loop), 1)),)

    def _bulk(self) -> Body:
        """The copy by the bulk engine, or nothing if that cannot serve this box."""
        source, mover = self.view.buffer, self.mover
        able = mover.engine == "bulk" and mover.arch.has_bulk_copy and source.space == "global" and self.box.shape
        copy = bulk_copy(source, mover.target, self.box, mover.ring, mover.variant) if able else None
        return (ThreadFor((), (copy,), team=mover.team),) if copy else ()

"""Decides which stencils share a kernel: it keeps joining the two kernels that gain the most by it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ....ir.expr import Buffer
from ....ir.forms import FEWEST_KERNELS, form_of
from ....progress import counted
from ..choices import Choices, Goal
from ..members import Member
from .blocks import Tiling
from .group import Group
from .sketch import Sketch, Sketcher
from .stencil import Stencil
from .tiling import best_sketch, first_tiling, is_usual

_MOST_FUSED = 24
_ROUNDS, _LAST_ROUNDS = 2, 8  # of changes to a tiling: while groups are weighed, and for one that is taken
_MOVED = 2  # Funcs whose other place gets a search of its own
_WORTHWHILE = 0.02  # of the two kernels' time


class _Timed(Protocol):
    @property
    def group(self) -> Group: ...

    @property
    def tiling(self) -> object: ...

    @property
    def microseconds(self) -> float: ...


S = TypeVar("S", bound=_Timed)


class _Offer(NamedTuple, Generic[S]):
    """Two kernels, the one that would do the work of both, and what that gains."""

    reader: S
    producer: S
    joined: S | None
    gain: float


class Merger(ABC, Generic[S]):
    """Finds the kernels of a pipeline's stencils. It remembers what it has weighed, since the tuner asks again."""

    def __init__(
        self, members: Sequence[Member], outputs: Collection[Buffer], placed: Collection[Buffer], goal: Goal
    ) -> None:
        goal = goal.for_arrays(member.func for member in members)
        self._members = members
        self.weighed: dict[tuple[Stencil, ...], S | None] = {}
        self._order = {member.func: n for n, member in enumerate(members)}
        self._readers: dict[Buffer, set[Buffer]] = {}  # of the Funcs that need not be stored
        for member in members:
            for read in (read for read in member.definition.reads() if read.buffer not in outputs):
                self._readers.setdefault(read.buffer, set()).add(member.func)
        self._tilings: dict[Hashable, bytes] = {}  # by search and form
        self._stencil = cache(partial(Stencil, goal=goal))
        self._group = cache(partial(Group, placed=placed, goal=goal))

    def kernels(
        self, members: Sequence[Member], may_fuse: Callable[[Member], bool], choices: Choices
    ) -> dict[Member, S | None]:
        """Each kernel's sketch by its root, or None where the search finds no tiling."""
        alone: dict[Member, S | None] = {}
        for member in counted("scheduling", members):
            alone[member] = self._sketch((self._stencil(member),))
        kernels = {member.func: sketch for member, sketch in alone.items() if sketch and may_fuse(member)}
        homes = {func: func for func in kernels}  # the root of each Func's kernel

        def pair(func: Buffer) -> tuple[S, S] | None:
            """The kernel that has all of the Func's readers, and its own."""
            home, *others = {homes.get(reader) for reader in self._readers.get(func, ())} or {None}
            return (kernels[home], kernels[func]) if home and not others and func in kernels else None

        offers = {func: self._offer(*both) for func in kernels if (both := pair(func))}
        while offers:
            func = max(offers, key=lambda func: (round(offers[func].gain, 1), self._order[func]))
            offer, both = offers.pop(func), pair(func)
            assert both
            # An offer is weighed again only once it leads, since most lose a little when one of their kernels grows.
            if offer.reader is not both[0] or offer.producer is not both[1]:
                offers[func] = self._offer(*both)
            elif offer.joined and choices.pick(f"{func.name}.fused", offer.gain > 0, (False, True)):
                group = offer.joined.group
                kernels[group.root.func] = offer.joined
                del kernels[func]
                homes |= dict.fromkeys(group.funcs, group.root.func)
                around = (each for each in (group.root.func, *group.inputs) if each not in offers)
                offers |= {each: self._offer(*both) for each in around if (both := pair(each))}
        found = {m: kernels.get(m.func, own) for m, own in alone.items() if homes.get(m.func, m.func) is m.func}
        return {member: sketch and self._polished(sketch) for member, sketch in found.items()}

    def roots(self, members: Sequence[Member]) -> Collection[Member]:
        """The members that keep a kernel, with every decision made as usual."""
        return self.kernels(members, lambda _: True, Choices({}, {})).keys()

    def group_of(self, names: Sequence[str]) -> Group | None:
        """The group of the Funcs with these names, consumers first, if all have a loop nest."""
        known = {member.func.name: member for member in self._members}
        if not known.keys() >= set(names):
            return None
        return self._group(tuple(self._stencil(known[name]) for name in names))

    def _offer(self, reader: S, producer: S) -> _Offer[S]:
        stencils = sorted((*reader.group.key, *producer.group.key), key=lambda each: -self._order[each.func])
        joined = self._sketch(tuple(stencils), reader, producer) if len(stencils) <= _MOST_FUSED else None
        apart = (reader.microseconds + producer.microseconds) * (1 - _WORTHWHILE)
        return _Offer(reader, producer, joined, apart - joined.microseconds if joined else -math.inf)

    def _sketch(self, stencils: tuple[Stencil, ...], *parts: S) -> S | None:
        if stencils not in self.weighed:
            self.weighed[stencils] = self._searched(self._group(stencils), *parts)
        return self.weighed[stencils]

    def _once(self, search: Callable[..., S | None], group: Group, *starts: object) -> S | None:
        """What the search finds, by the tiling of an equal group if one was searched."""
        definitions = [each.definition for each in group.key]
        placed = [tensor for each in definitions for tensor in each.tensors if tensor in group.placed]
        if len(self._members) < FEWEST_KERNELS or not (form := form_of((definitions, placed, starts))):
            return search(group, *starts)
        if (key := (search, form.key)) in self._tilings:
            tiling = form.unpack(self._tilings[key])
            return self._tiled(group, tiling) if tiling else None
        found = search(group, *starts)
        if not found or self._tiled(group, found.tiling) == found:  # a sketch may have rounded its tiling
            self._tilings[key] = form.pack(found and found.tiling)
        return found

    @abstractmethod
    def _tiled(self, group: Group, tiling: Any) -> S | None: ...

    @abstractmethod
    def _searched(self, group: Group, *parts: S) -> S | None:
        """A rough best for the group. The search may start from what suited its `parts`, the reader first."""

    def _polished(self, sketch: S) -> S | None:
        return sketch


class Fuser(Merger[Sketch]):
    """The merger for a GPU."""

    def __init__(
        self, members: Sequence[Member], outputs: Collection[Buffer], placed: Collection[Buffer], goal: Goal
    ) -> None:
        super().__init__(members, outputs, placed, goal)
        self.sketcher, self._best = Sketcher(), cache(partial(self._once, self._polish))

    def _searched(self, group: Group, *parts: Sketch) -> Sketch | None:
        starts = [first_tiling(group)] if group.is_sound else []
        if parts and starts:
            near = frozenset().union(*(part.tiling.near for part in parts))
            shapes = [starts[0], replace(parts[0].tiling, staged=group.reused)]
            places = near, near | {parts[1].group.root.func}
            starts += [each for s in shapes for n in places if is_usual(group, each := replace(s, near=n))]
        return self._once(self._rough, group, *starts)

    def _tiled(self, group: Group, tiling: Tiling) -> Sketch | None:
        return self.sketcher.sketch(group, tiling)

    def _rough(self, group: Group, *starts: Tiling) -> Sketch | None:
        return best_sketch(self.sketcher, group, starts, _ROUNDS)

    def _polished(self, sketch: Sketch) -> Sketch | None:
        return self._best(sketch.group, sketch.tiling)

    def _polish(self, group: Group, tiling: Tiling) -> Sketch | None:
        """The best of longer searches, since each ends where no small change gains."""
        column = replace(first_tiling(group, columns=1), near=tiling.near)
        # To move a Func may gain only once the threads' parts have adapted.
        moved = (self.sketcher.sketch(group, replace(column, near=tiling.near ^ {func})) for func in group.funcs)
        others = [each.tiling for each in sorted(filter(None, moved), key=lambda each: each.microseconds)[:_MOVED]]
        found = (best_sketch(self.sketcher, group, [start], _LAST_ROUNDS) for start in (tiling, column, *others))
        return min(filter(None, found), key=lambda sketch: sketch.microseconds)

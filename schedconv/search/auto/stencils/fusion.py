"""Decides which stencils share a kernel: it keeps joining the two kernels that gain the most by it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from ....ir.expr import Buffer
from ..choices import Choices, Goal
from ..members import Member
from .group import Group
from .sketch import Sketch, Sketcher
from .stencil import Stencil
from .tiling import best_sketch, first_tiling

_MOST_FUSED = 24
_WORTHWHILE = 0.02  # of the two kernels' time


class Fuser:
    """Finds the kernels of a pipeline's stencils. It remembers what it has weighed, since the tuner asks again."""

    def __init__(
        self, members: Sequence[Member], outputs: Collection[Buffer], placed: Collection[Buffer], goal: Goal
    ) -> None:
        self.sketcher, self._outputs, self._placed, self._goal = (
            Sketcher(),
            outputs,
            placed,
            goal.for_arrays(m.func for m in members),
        )
        self._order = {member.func: n for n, member in enumerate(members)}
        self._readers: dict[Buffer, set[Buffer]] = {}
        for member in members:
            for read in member.definition.reads():
                self._readers.setdefault(read.buffer, set()).add(member.func)
        self._group = cache(partial(Group, placed=placed, goal=self._goal))
        self._members, self._stencil = members, cache(partial(Stencil, goal=self._goal))
        self.weighed: dict[tuple[Stencil, ...], Sketch | None] = {}

    def kernels(
        self, members: Sequence[Member], may_fuse: Callable[[Member], bool], choices: Choices
    ) -> dict[Member, Sketch | None]:
        """By each kernel's root. One that the search finds no tiling for is None."""
        sketches = {member: self._sketch((self._stencil(member),)) for member in members}
        kernels = {member.func: sketch for member, sketch in sketches.items() if sketch and may_fuse(member)}
        homes = {func: func for func in kernels}  # the root of each Func's kernel
        offers = {func: self._offer(func, kernels, homes) for func in kernels}
        while open_offers := {func: offer for func, offer in offers.items() if offer}:
            func = max(open_offers, key=lambda func: (round(open_offers[func][0], 1), self._order[func]))
            gain, joined = open_offers[func]
            if not choices.pick(f"{func.name}.fused", gain > 0, (False, True)):
                offers[func] = None
                continue
            root = joined.group.root.func
            kernels[root] = joined
            del kernels[func], offers[func]
            homes |= {each.func: root for each in joined.group.fused}
            offers |= {f: self._offer(f, kernels, homes) for f in (root, *joined.group.inputs) if f in kernels}
        return {m: kernels.get(m.func, sketch) for m, sketch in sketches.items() if homes.get(m.func, m.func) is m.func}

    def group_of(self, names: Sequence[str]) -> Group | None:
        """The group of the Funcs with these names, consumers first, if all are stencils."""
        known = {member.func.name: member for member in self._members}
        if not known.keys() >= set(names):
            return None
        return self._group(tuple(self._stencil(known[name]) for name in names))

    def _offer(
        self, func: Buffer, kernels: Mapping[Buffer, Sketch], homes: Mapping[Buffer, Buffer]
    ) -> tuple[float, Sketch] | None:
        """What it would gain to fuse this Func's kernel into that of its readers, and the kernel of both."""
        home, *others = {homes.get(reader) for reader in self._readers.get(func, ())} or {None}
        if home is None or others or func in self._outputs or kernels[func].group.root.definition.siblings:
            return None
        reader, producer = kernels[home], kernels[func]
        stencils = sorted((*reader.group.key, *producer.group.key), key=lambda each: -self._order[each.func])
        if len(stencils) > _MOST_FUSED or not (joined := self._sketch(tuple(stencils), reader, producer)):
            return None
        return (reader.microseconds + producer.microseconds) * (1 - _WORTHWHILE) - joined.microseconds, joined

    def _sketch(self, stencils: tuple[Stencil, ...], *parts: Sketch) -> Sketch | None:
        if stencils not in self.weighed:
            group = self._group(stencils)
            starts = [first_tiling(group)] if group.is_sound else []
            if parts and starts:
                near = frozenset().union(*(part.tiling.near for part in parts))
                starts += [replace(starts[0], near=each) for each in (near, near | {parts[1].group.root.func})]
            self.weighed[stencils] = best_sketch(self.sketcher, group, starts)
        return self.weighed[stencils]

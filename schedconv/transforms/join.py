"""Joins two Funcs into one definition, so that one loop nest computes both."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from graphlib import TopologicalSorter
from operator import or_

from ..ir import expr as ir
from ..ir.expr import Access, Buffer, Expr, Named
from ..ir.index import IndexLike, Var, index
from ..lang.algorithm.pipeline import Definition, reads, replace_reads
from ..lang.algorithm.recurrences import LONGEST_STEP, Carried, Recurrence, offsets_of, state_of


class Nests:
    """Funcs, given producers first, whose nests are joined pair by pair."""

    def __init__(self, funcs: Mapping[Buffer, Definition]) -> None:
        self.funcs, self._joined = dict(funcs), False
        # Sets of nests are masks of bits, so that a pair which would make a cycle is known without a search.
        self._bits = {func: 1 << n for n, func in enumerate(funcs)}
        self._makers = {made: func for func, definition in funcs.items() for made in definition.outputs}
        self._behind: dict[Buffer, int] = {}  # all that each nest needs
        for func, definition in funcs.items():
            self._behind[func] = self._all_behind(definition)

    def join(self, first: Buffer, second: Buffer, most_arrays: float = math.inf) -> bool:
        """Makes `second` a sibling in the nest of `first`, if one nest can compute both with so many arrays."""
        host, guest, both = self.funcs[first], self.funcs[second], self._bits[first] | self._bits[second]
        if any(self._behind[func] & both for each in (host, guest) for func in self._needs(each)):
            return False
        if len({*host.outputs, *guest.outputs, *host.tensors, *guest.tensors}) > most_arrays:
            return False
        joined = _side_by_side(host, guest)
        if not joined or not set(joined.outputs).isdisjoint(joined.tensors):  # one needs the other at another point
            return False
        del self.funcs[second], self._behind[second]
        self.funcs[first], self._joined = joined, True
        self._makers |= dict.fromkeys(guest.outputs, first)
        self._behind[first] = behind = self._all_behind(joined)
        gained = behind | self._bits[first]
        self._behind |= {func: own | gained for func, own in self._behind.items() if own & both}
        return True

    def in_order(self) -> dict[Buffer, Definition]:
        """The Funcs that have a nest, producers first."""
        needs = {func: self._needs(definition) for func, definition in self.funcs.items()}
        return {func: self.funcs[func] for func in (TopologicalSorter(needs).static_order() if self._joined else needs)}

    def _needs(self, definition: Definition) -> list[Buffer]:
        return [self._makers[tensor] for tensor in definition.tensors if tensor in self._makers]

    def _all_behind(self, definition: Definition) -> int:
        return reduce(or_, (self._bits[func] | self._behind[func] for func in self._needs(definition)), 0)


def join_funcs(funcs: Mapping[Buffer, Definition], first: Buffer, second: Buffer) -> dict[Buffer, Definition] | None:
    """The Funcs with `second` as a sibling in the nest of `first`, producers first. None if no nest computes both."""
    nests = Nests(funcs)
    return nests.in_order() if nests.join(first, second) else None


def _side_by_side(host: Definition, guest: Definition) -> Definition | None:
    first, second = host.buffer, guest.buffer
    if (
        first.shape != second.shape
        or host.recurrence
        or guest.recurrence
        or (taps := _common_taps(host, guest)) is None
    ):
        return None
    axes, reduced = taps | dict(zip(guest.axes, host.axes)), host.reduced or guest.reduced

    def moved(root: Expr) -> Expr:
        return ir.substitute(root, axes)

    reductions = host.reductions + tuple(replace(r, axes=reduced, term=moved(r.term)) for r in guest.reductions)
    results = dict([(first, host.result), *host.siblings])
    results |= {buffer: moved(result) for buffer, result in [(second, guest.result), *guest.siblings]}
    here = tuple(map(index, host.axes))

    def at_hand(node: Expr) -> Expr:
        """Lets one result use another at the same point."""
        if isinstance(node, Access) and node.buffer in results and node.indices == here:
            return Named(node.buffer.name, ir.rewrite(results[node.buffer], at_hand), node.dtype)
        return node

    (_, result), *siblings = ((buffer, ir.rewrite(result, at_hand)) for buffer, result in results.items())
    return Definition(first, host.axes, reductions, host.accumulators + guest.accumulators, result, tuple(siblings))


def _common_taps(host: Definition, guest: Definition) -> dict[Var, Var] | None:
    """The axis of the joint reduction for each of the guest's. None if the two reduce over others, or names clash."""
    if host.reductions and guest.reductions and (host.ranks or guest.ranks):
        return None
    own = {(axis.name, axis.extent): axis for axis in host.reduced or guest.reduced}
    if guest.reductions and own.keys() != {(axis.name, axis.extent) for axis in guest.reduced}:
        return None
    if {name for name, _ in own} & {axis.name for axis in host.axes}:
        return None
    return {axis: own[axis.name, axis.extent] for axis in guest.reduced}


def absorb(host: Definition, guest: Definition) -> Definition | None:
    """The host, with reductions of its own for each element of the guest that it reads. None if no nest does that."""
    if host.recurrence or guest.recurrence:
        return _carried_along(host, guest)
    results = host.exprs[len(host.reductions) :]
    strict = {node for result in results for node in ir.nodes(result, ir.strict_children)}
    elsewhere = (*host.exprs[: len(host.reductions)], *(child for node in strict for child in ir.lazy_children(node)))
    points = [read for read in host.reads() if read.buffer is guest.buffer]
    if any(read.buffer is guest.buffer for root in elsewhere for read in reads(root)):
        return None
    if (taps := _common_taps(host, guest)) is None or any(read.border for read in points):
        return None
    if guest.ranks and len({read.indices for read in points}) > 1:
        return None
    reduced, values = host.reduced or guest.reduced, {}
    for indices in dict.fromkeys(read.indices for read in points):
        place: dict[Var, IndexLike] = {**taps, **dict(zip(guest.axes, indices))}
        moved = guest.map(partial(_moved, place=place))
        own = {old: replace(old) for old in guest.accumulators}
        result = replace_reads(moved.result, {old: new[()] for old, new in own.items()})
        values[indices] = Named(guest.buffer.name, result, guest.buffer.dtype)
        reductions = host.reductions + tuple(replace(each, axes=reduced) for each in moved.reductions)
        host = replace(host, reductions=reductions, accumulators=(*host.accumulators, *own.values()))

    def served(node: Expr) -> Expr:
        return values[node.indices] if isinstance(node, Access) and node.buffer is guest.buffer else node

    return host.map(partial(ir.rewrite, change=served))


def _carried_along(host: Definition, guest: Definition) -> Definition | None:
    """The host, with the guest as one more state: it may then read it at its own point, or some steps back."""
    if host.reductions or guest.reductions or guest.siblings or host.buffer.shape != guest.buffer.shape:
        return None
    ways = {(each.axes.index(way.axis), way.backward) for each in (host, guest) if (way := each.recurrence)}
    (d, backward), *others = ways
    name, points = guest.buffer.name, [read for read in host.reads() if read.buffer is guest.buffer]
    backs: dict[Access, int] = {}
    for read in points:
        offsets = offsets_of(read, host.axes) or [LONGEST_STEP + 1] * len(host.axes)
        backs[read] = back = offsets.pop(d) * (1 if backward else -1)
        if any(offsets) or not 0 <= back <= LONGEST_STEP or (back and read.modes[d] != "constant"):
            return None
    starts: set[Expr] = {read.border.fill for read in points if backs[read] and read.border}
    moved = guest.map(partial(_moved, place=dict(zip(guest.axes, host.axes))))
    if moved.recurrence:
        (own,) = moved.recurrence.carried
        starts.add(own.start)
        state = replace(own.state)  # another reader may have it too
        earlier = {read: state[read.indices] for read in reads(own.value) if read.buffer is own.state}
        value = ir.rewrite(own.value, partial(_replaced, earlier))
    else:
        state, value = state_of(name, guest.buffer.dtype), moved.result
    if others or len(starts) > 1:
        return None
    carried = Carried(state, value, starts.pop() if starts else ir.Const.of(0, state.dtype))

    host = host.map(partial(ir.rewrite, change=partial(_replaced, {read: state[[n]] for read, n in backs.items()})))
    later = host.recurrence.carried if host.recurrence else ()
    return replace(host, recurrence=Recurrence(host.axes[d], backward, (carried, *later)))


def _replaced(new: Mapping[Access, Expr], node: Expr) -> Expr:
    return new.get(node, node) if isinstance(node, Access) else node


def _moved(root: Expr, place: Mapping[Var, IndexLike]) -> Expr:
    return ir.substitute(ir.fresh_reductions(root), place)

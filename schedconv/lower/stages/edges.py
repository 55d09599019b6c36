"""Fills the elements of a fused Func that lie past the edge of its array, which its nest cannot compute.

A border repeats elements near the edge, so these are copies of others in the same box. Where the box cannot be made to
hold those, they are computed from global memory, with all the Funcs fused behind them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...ir.borders import unborder
from ...ir.bounds import Predicates, at_most, highest, inside, less, unproven
from ...ir.expr import Buffer
from ...ir.index import Fold, Index, Var, fold, index
from ...ir.stmt import FULLY, Alias, Barrier, Body, If, Section, Stmt, Store, Team, ThreadFor, guarded, loops
from ...ir.text import axis_names
from ...lang.algorithm.pipeline import Definition
from ..plan import Plan
from .footprint import Box, Use, View
from .fusion import fused_points, has_edge, unstaged

_CHAINED_GROWTH = 16
_MOST_MOVES = 2048  # between registers, each of which is written out


@dataclass(frozen=True)
class Edge:
    """Along the axis `d`, of this `length`, reads go at most `depth` past either end."""

    d: int
    mode: str
    length: Index
    depth: int


def copied_edges(
    definition: Definition, view: View, box: Box, uses: Sequence[Use], space: str, chained: bool
) -> tuple[Box, list[Edge] | None]:
    """The edges, and the box grown to hold all that they repeat. None if they cannot all be copied.

    More growth is allowed if the Func is `chained` to fused ones, which the other way would compute over and over.
    """
    edges, grown, room = [], box, _CHAINED_GROWTH * chained
    for d in (d for d in range(len(box.shape)) if has_edge(definition, view, d)):
        (mode, length), *more = view.all_folds(d)
        depth, below, above = _overhang(mode, length, box.base[d], box.shape[d], d, uses)
        if more or mode == "wrap" or not math.isfinite(depth) or below + above > max(box.shape[d] / 2, room):
            return box, None
        grown = grown.resized(d, box.base[d] - int(below), box.shape[d] + int(below + above))
        edges += [Edge(d, mode, length, int(min(depth, grown.shape[d])))] * (depth > 0)
    moves = math.prod(grown.shape) * sum(2 * _farthest(edge, grown) for edge in edges)
    return (box, None) if space == "registers" and moves > _MOST_MOVES else (grown, edges)


def _overhang(mode: str, length: Index, base: Index, count: int, d: int, uses: Sequence[Use]) -> tuple[float, ...]:
    """How far reads go past an end, and how far what they repeat can lie below the box and above it."""
    depth, below, above = [0.0], [0.0], [0.0]
    for use in (use for use in uses if _is_folded(use, d)):
        at, step = use.coordinates[d], int(mode == "reflect")
        first, last = (index(0), length - 1) if mode == "nearest" else (-at - step, length * 2 - at - 2 + step)
        if (before := highest(-at, use.facts)) > 0:
            above.append(highest(first - base - count + 1, (*use.facts, less(at, 0)), enough=0))
        if (after := highest(at - length + 1, use.facts)) > 0:
            below.append(highest(base - last, (*use.facts, at_most(length, at)), enough=0))
        depth += [before, after]
    return max(depth), max(below), max(above)


def _is_folded(use: Use, d: int) -> bool:
    return bool(use.read.modes[d]) or isinstance(use.read.indices[d].atom, Fold)


def wanted_elements(
    view: View, box: Box, uses: Sequence[Use], element: Sequence[Index], back: int | None
) -> Predicates:
    """How far past the end of a folded axis an element and its box can lie and still be read.

    A Func that hands a fold on must hand this on too, or those behind it could not tell what their edges repeat. Along
    the axis `back` a kept box walks backwards, so its elements may be read once it has come nearer.
    """
    tests = []
    for d in (d for d in range(len(element)) if view.all_folds(d)):
        length, base = view.all_folds(d)[-1][1], box.base[d]
        # In a short array, what is read before the start may repeat even the last element.
        last = max(-1, *(highest(use.coordinates[d] - length, use.facts) for use in uses))
        start = max(highest(base - length, use.facts) for use in uses)
        ends = [(base + element[d] - length, last), *[(base - length, start)] * (d != back)]
        if d != back and view.all_folds(d)[-1][0] in ("reflect", "mirror"):  # how far below the box its image can lie
            below = max(-2, *(highest(use.coordinates[d] + base - length * 2, use.facts) for use in uses))
            ends.append((base * 2 + element[d] - length * 2, below))
        tests += [at_most(at, int(most)) for at, most in ends if math.isfinite(most)]
    return unproven(tests)


def copy_edges(edges: Sequence[Edge], box: Box, target: Buffer, name: str, team: Team | None) -> Body:
    interior: Predicates = ()
    body: Body = ()
    for n, edge in enumerate(edges):
        base, in_registers = box.base[edge.d], target.space == "registers"
        if within := unproven((at_most(0, base), at_most(base + box.shape[edge.d], edge.length))):
            copy = (
                _between_registers(edge, box, target)
                if in_registers
                else (_between_threads(edges, n, box, target, team),)
            )
            interior, body = interior + within, body + ((If(within, (), copy),) if len(edges) > 1 else copy)
    if not interior:
        return ()
    # A team may have to use the block's barrier, which no test of its own may stand round.
    barrier = (Barrier(team),) * (target.space == "shared")
    body = (*barrier, If(interior, (), body)) if team else (If(interior, (), (*barrier, *body)),)
    return (Section(f"Repeat the elements of {name} past its edge.", body),)


def _counters(box: Box) -> list[Var]:
    return [Var(name, index(extent)) for name, extent in zip(axis_names(len(box.shape), box.labels), box.shape)]


def _between_threads(edges: Sequence[Edge], n: int, box: Box, target: Buffer, team: Team | None) -> ThreadFor:
    """Copies the strips on both sides of one axis. A corner belongs to the first of its edges."""
    edge, counters = edges[n], _counters(box)
    side, step = Var("side", index(2)), Var("step", index(edge.depth))
    element = list(map(index, counters))
    element[edge.d] = index(side) * (edge.length + edge.depth) + step - edge.depth - box.base[edge.d]
    source, tests = list(element), inside(element[edge.d], box.shape[edge.d])
    for each in edges[:n]:
        tests += inside(box.base[each.d] + element[each.d], each.length)
    for each in edges[n:]:
        source[each.d] = fold(each.mode, box.base[each.d] + element[each.d], each.length) - box.base[each.d]
        tests += inside(source[each.d], box.shape[each.d])
    names = axis_names(len(source), box.labels, "source")
    aliases = Alias(counters[edge.d].name, element[edge.d]), *(Alias(names[e.d], source[e.d]) for e in edges[n:])
    copy = guarded(unproven(tests), (Store(target[element], target[source]),))
    return ThreadFor((side, *counters[: edge.d], step, *counters[edge.d + 1 :]), aliases + copy, team=team)


def _farthest(edge: Edge, box: Box) -> int:
    """How far an element can lie from the one that it repeats."""
    return min(edge.depth * (1 if edge.mode == "nearest" else 2), box.shape[edge.d] - 1)


def _between_registers(edge: Edge, box: Box, target: Buffer) -> Body:
    """Registers take no index that is worked out, so each element takes ever farther ones until it has its own.

    With a test for equality, CUDA's compiler would put that index in after all, and the array in local memory.
    """
    counters, base = _counters(box), box.base[edge.d]
    along, step = counters[edge.d], Var("step", index(_farthest(edge, box)))
    repeated, moves = fold(edge.mode, base + along, edge.length) - base, list[Stmt]()
    for sign in (-1, 1):
        source = list(map(index, counters))
        at = source[edge.d] = index(along) + (index(step) + 1) * sign
        tests = (at_most(0, at), at_most(repeated, at)) if sign < 0 else (less(at, along.extent), at_most(at, repeated))
        move = Store(target[counters], target[source])
        moves += guarded(tests, loops((each for each in counters if each is not along), (move,), FULLY))
    return loops([along], (Alias("repeated", repeated), *loops([step], tuple(moves), FULLY)), FULLY)


def compute_edges(
    plan: Plan, funcs: Mapping[Buffer, Definition], view: View, box: Box, target: Buffer, team: Team | None
) -> Body:
    counters = _counters(box)
    points = fused_points(funcs[view.buffer], view, box, [index(counter) for counter in counters])
    if not points.computed:
        return ()
    read = view.read([base + counter for base, counter in zip(box.base, counters)])
    folded = (Alias(f"folded_{axis.name}", at) for axis, at in zip(funcs[view.buffer].axes, unborder(read)[0].indices))
    store: Body = (*folded, Store(target[box.placed(list(map(index, counters)))], unstaged(plan, funcs, read)))
    body: Body = (If(points.computed, (), guarded(points.exists, store)),)
    body = (
        loops(counters, body, FULLY) if target.space == "registers" else (ThreadFor(tuple(counters), body, team=team),)
    )
    corners = ({counter: 0 for counter in counters}, {counter: counter.extent - 1 for counter in counters})
    interior = unproven(test.substitute(corners[test.relation == "<"]) for test in points.computed)
    return (Section(f"Compute the elements of {view.buffer.name} past its edge.", (If(interior, (), body),)),)

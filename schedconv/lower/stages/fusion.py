"""What the elements of a fused Func hold where its box crosses a border.

Element `i` holds the bordered value at `i`. Where the Func passes an axis straight to its reads, its nest computes at
the folded coordinate, and the fold ends up in their copies. On any other axis the nest skips what lies past the edge,
and the blocks that have such elements compute them apart, from global memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.borders import unborder
from ...ir.bounds import Predicates, inside, unproven
from ...ir.expr import Access, Buffer, Expr
from ...ir.index import Index, Var, index
from ...ir.stmt import FULLY, Alias, Body, If, Section, Store, Team, ThreadFor, loops
from ...ir.text import axis_names
from ...lang.algorithm.pipeline import Definition
from ..inline import substitute_or_refuse
from ..nests.nest import Points
from ..plan import Plan
from .footprint import Box, View


def fused_points(definition: Definition, view: View, box: Box, element: Sequence[Index]) -> Points:
    straight = [base + position for base, position in zip(box.base, element)]
    read = view.read(straight)
    plain, within = unborder(read)
    coordinates = list(plain.indices)
    unfolded: Predicates = ()
    for d, axis in enumerate(definition.axes):
        if coordinates[d] != straight[d] and not _passes_through(definition, axis):
            # Inside every extent of the chain, no fold moves the coordinate. The view lists them, as the index
            # may not: a fold into one element is just 0.
            extents = [view.buffer.shape[d]] * (read.modes[d] not in (None, "constant"))
            extents += [extent for _, extent in view.folds[d]]
            unfolded += tuple(test for extent in extents for test in inside(straight[d], extent))
            coordinates[d] = straight[d]
    fill = read.border.fill if read.border else None
    return Points(tuple(coordinates), unproven(read.bounds), within, fill, unproven(unfolded))


def _passes_through(definition: Definition, axis: Var) -> bool:
    positions = (position for read in definition.reads() for position in read.indices)
    return all(position.atom is axis for position in positions if axis in position.symbols)


def edge_elements(
    plan: Plan, funcs: Mapping[Buffer, Definition], view: View, box: Box, target: Buffer, team: Team | None
) -> Body:
    """Computes the elements that the nest skips."""
    counters = [Var(name, index(extent)) for name, extent in zip(axis_names(len(box.shape), box.labels), box.shape)]
    points = fused_points(funcs[view.buffer], view, box, [index(counter) for counter in counters])
    if not points.computed:
        return ()
    read = view.read([base + counter for base, counter in zip(box.base, counters)])
    folded = (Alias(f"folded_{axis.name}", at) for axis, at in zip(funcs[view.buffer].axes, unborder(read)[0].indices))
    store: Body = (*folded, Store(target[counters], unstaged(plan, funcs, read)))
    body: Body = (If(points.computed, (), (If(points.exists, store),) if points.exists else store),)
    body = (
        loops(counters, body, FULLY) if target.space == "registers" else (ThreadFor(tuple(counters), body, team=team),)
    )
    corners = ({counter: 0 for counter in counters}, {counter: counter.extent - 1 for counter in counters})
    interior = unproven(test.substitute(corners[test.relation == "<"]) for test in points.computed)
    return (Section(f"Compute the elements of {view.buffer.name} past its edge.", (If(interior, (), body),)),)


def unstaged(plan: Plan, funcs: Mapping[Buffer, Definition], root: Expr) -> Expr:
    """The same value with no help from later stages: a fused Func is computed on the spot."""

    def lookup(func: Buffer) -> Definition | None:
        return funcs[func] if plan.fusion(func) else None

    root = substitute_or_refuse(plan, root, lookup)
    return ir.rewrite(root, lambda node: replace(node, direct=True) if isinstance(node, Access) else node)

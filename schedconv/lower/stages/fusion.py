"""What the elements of a fused Func hold where its box crosses a border.

Element `i` holds the bordered value at `i`. Where the Func passes an axis straight to its reads, its nest computes at
the folded coordinate, and the fold ends up in their copies. Any other axis has an edge, which `edges.py` fills.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.borders import unborder
from ...ir.bounds import Predicates, inside, unproven
from ...ir.expr import Access, Buffer, Expr
from ...ir.index import Fold, Index, Var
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
    for d in range(len(straight)):
        if coordinates[d] != straight[d] and has_edge(definition, view, d):
            # Inside every extent of the chain, no fold moves the coordinate. The view lists them, as the index
            # may not: a fold into one element is just 0.
            unfolded += tuple(test for _, extent in view.all_folds(d) for test in inside(straight[d], extent))
            coordinates[d] = straight[d]
    fill = read.border.fill if read.border else None
    return Points(tuple(coordinates), unproven(read.bounds), within, fill, unproven(unfolded), box.corner)


def has_edge(definition: Definition, view: View, d: int) -> bool:
    """Whether the view folds this axis, and the Func cannot hand the fold on to its reads."""
    folds = view.all_folds(d)
    return bool(folds) and not passes_through(
        definition, definition.axes[d], folds == (("wrap", view.buffer.shape[d]),)
    )


def passes_through(definition: Definition, axis: Var, wrapped: bool) -> bool:
    """Whether every read has the axis as it is. A `wrapped` one may also be shifted, by reads that wrap alike."""
    for read in definition.reads():
        for position, mode, extent in zip(read.indices, read.modes, read.buffer.shape):
            while isinstance(atom := position.atom, Fold):
                position, mode, extent = atom.index, atom.mode, atom.extent
            if axis in position.symbols and position.atom is not axis:
                shifted = axis not in (position - Index({axis: position.terms.get(axis, 0)})).symbols
                if not (wrapped and shifted and (mode, extent) == ("wrap", axis.extent)):
                    return False
    return True


def unstaged(plan: Plan, funcs: Mapping[Buffer, Definition], root: Expr) -> Expr:
    """The same value with no help from later stages: a fused Func is computed on the spot."""

    def lookup(func: Buffer) -> Definition | None:
        return funcs[func] if plan.fusion(func) else None

    root = substitute_or_refuse(plan, root, lookup)
    return ir.rewrite(root, lambda node: replace(node, direct=True) if isinstance(node, Access) else node)

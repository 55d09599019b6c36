"""Keeps dead work from folding into an empty axis, looking up in one, or dividing by its length.

A call is not checked for the reads of an empty Func. But a kernel that reads that Func through a constant border, and
inlines or fuses it, still fills its stages and computes its dead elements.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.bounds import Predicates, less, unproven
from ...ir.expr import Access, Buffer, Const, Expr
from ...ir.index import Atom, Div, Fold, Index, Mod, Size, Var, fold, map_operands
from ...ir.stmt import Body, Copy, Stmt, Store, guarded, map_indices, own_indices, transform, walk
from ..variant import Variant


def guard_empty_axes(body: Body, outputs: Sequence[Buffer], variant: Variant) -> Body:
    """Changes nothing where the call has no such length of 0. The kernel runs only if its `outputs` have none."""
    values = dict.fromkeys(value for stmt in walk(body) for value in own_indices(stmt))
    tests = unproven((less(0, length) for length in _lengths(values)), [less(0, extent) for extent in outputs[0].shape])
    if not (doubtful := {test.right for test in tests if not variant.ask([test])}):
        return body

    def needs(read: Access) -> Predicates:
        lengths = _lengths(read.indices) if read.buffer.space == "global" and read.buffer not in outputs else ()
        return unproven(less(0, length) for length in lengths if length in doubtful)

    def guarded_read(node: Expr) -> Expr:
        return ir.branch(needs(node), node, Const.of(0, node.dtype)) if isinstance(node, Access) else node

    def guard(stmt: Stmt) -> Body:
        if isinstance(stmt, Store):
            return (replace(stmt, value=ir.rewrite(stmt.value, guarded_read)),)
        return guarded(needs(stmt.source) if isinstance(stmt, Copy) else (), (stmt,))

    def at_least_one(length: Index) -> Index:
        return fold("nearest", length - 1, length + 1) + 1 if length in doubtful else safe(length)

    def safe_atom(atom: Atom) -> Index:
        if isinstance(atom, Fold):
            return fold(atom.mode, safe(atom.index), at_least_one(atom.extent))
        if isinstance(atom, Div | Mod) and not atom.divisor.fixed:
            return Index({replace(atom, index=safe(atom.index), divisor=at_least_one(atom.divisor)): 1})
        return map_operands(atom, safe)

    def safe(value: Index) -> Index:
        return value if doubtful.isdisjoint(_lengths([value])) else value.rebuild(safe_atom)

    return transform(transform(body, guard), lambda stmt: (map_indices(stmt, safe),))


def _lengths(values: Iterable[Index]) -> Iterator[Index]:
    """The lengths that only the call tells, and that these indices take to be positive."""
    for atom in (atom for value in values for atom in value.atoms()):
        match atom:
            case Var(extent=length, looked_up=True) | Fold(extent=length) | Div(divisor=length) | Mod(divisor=length):
                if length.symbols and all(isinstance(symbol, Size) for symbol in length.symbols):
                    yield length

"""Turns a read through a border into folded coordinates and tests."""

from dataclasses import replace

from . import expr as ir
from .bounds import Predicates, inside, strictest, unproven
from .expr import Access, Branch, Expr
from .index import Fold, fold


def unborder(read: Access, facts: Predicates = ()) -> tuple[Access, Predicates]:
    """The plain read, and the tests that fail where the border's constant stands in for it."""
    indices = list(read.indices)
    tests: Predicates = ()
    for d, (position, extent, mode) in enumerate(zip(read.indices, read.buffer.shape, read.modes)):
        doubts = unproven(inside(position, extent), facts) if mode else ()
        if mode == "constant" or extent == 0:  # only dead work folds into an empty axis
            tests += doubts
        elif mode and doubts:
            indices[d] = fold(mode, position, extent)
    return replace(read, indices=tuple(indices), border=None), tests


def crosses_border(read: Access) -> bool:
    """Whether it may fall past the edge of its array, or of a Func that is inlined on the way."""
    plain, tests = unborder(read)
    return bool(tests) or any(isinstance(atom, Fold) for position in plain.indices for atom in position.atoms())


def or_fill(read: Access, tests: Predicates, value: Expr) -> Expr:
    return ir.branch(tests, value, read.border.fill) if read.border else value


def expand_borders(root: Expr, facts: Predicates) -> Expr:
    def visit(node: Expr) -> Expr:
        if isinstance(node, Access) and node.border:
            plain, tests = unborder(node, facts)
            return or_fill(node, tests, plain)
        if isinstance(node, Branch):
            tests, then = node.tests, node.then
            if isinstance(then, Branch) and then.otherwise == node.otherwise:
                tests, then = tests + then.tests, then.then
            return ir.branch(strictest(unproven(tests, facts)), then, node.otherwise)
        return node

    return ir.rewrite(root, visit)

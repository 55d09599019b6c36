"""Takes a reduction's `where=` apart, and works out those of its conditions that are known at compile time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir import expr as ir
from ...ir.expr import Access, Const, Expr, Known, Named, Op
from ...ir.index import Var
from ...ir.ops import identity
from .reference import tabulate
from .types import BOOL


def conditions_of(op: str, term: Expr) -> tuple[list[Expr], Expr]:
    """The conditions that must all hold for the term to count, and its value where they do."""
    match bare(term):
        case Op("select", (test, value, otherwise)) if otherwise == identity(op, term.dtype):
            pass
        case Op("cast", (test,)) if op == "add" and test.dtype == BOOL:
            value = Const.of(1, term.dtype)
        case _:
            return [], term

    def below(node: Expr) -> Sequence[Expr]:
        return ir.children(node) if isinstance(node, Named) or (isinstance(node, Op) and node.name == "and") else ()

    return [node for node in ir.nodes(test, below) if not below(node)], value


def only_where(op: str, conditions: Sequence[Expr], value: Expr) -> Expr:
    """The term that `conditions_of` takes apart."""
    return Op("select", (all_of(conditions), value, identity(op, value.dtype)), value.dtype) if conditions else value


def all_of(conditions: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda left, right: Op("and", (left, right), BOOL), conditions)


def bare(node: Expr) -> Expr:
    """The value without the names of the inlined Funcs that give it."""
    while isinstance(node, Named):
        node = node.value
    return node


def is_constant(condition: Expr, axes: Sequence[Var]) -> bool:
    """Whether it depends on nothing but constants and these axes, whose extents are fixed."""
    for node in ir.nodes(condition):
        if isinstance(node, ir.Reduce | ir.Lookup) or (isinstance(node, Access) and not isinstance(node.buffer, Known)):
            return False
        if any(
            not position.symbols <= {axis for axis in axes if axis.extent.fixed} for position in ir.own_indices(node)
        ):
            return False
    return True


def mask_of(conditions: Sequence[Expr], axes: Sequence[Var]) -> NDArray[Any]:
    """Where along the axes all of these constant conditions hold."""
    if not conditions:
        return np.ones([axis.extent.const for axis in axes], bool)
    whole = all_of(conditions)
    tables = (node.buffer for node in ir.nodes(whole) if isinstance(node, Access))
    return tabulate(whole, axes, {}, {table: table.values for table in tables if isinstance(table, Known)})


def count_of(axes: Sequence[Var]) -> float:
    """The most points that the axes may have."""
    return math.prod(max(axis.extent.range[1], 1) for axis in axes)

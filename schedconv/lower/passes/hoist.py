"""Takes out of an unrolled loop the work that its steps share, where no compiler can be trusted to.

One cannot merge a CPU's gathers, which branch. Nor can it merge the loads behind values that each step chooses
among, as in a butterfly, since a step's store to shared memory might have changed them.
"""

from collections.abc import Set
from dataclasses import replace

from ...ir import expr as ir
from ...ir.expr import Access, Buffer, Expr
from ...ir.index import Var
from ...ir.ops import choice_of
from ...ir.stmt import FULLY, Body, Declare, For, LetValue, Select, Stmt, Store, find, map_exprs, own_exprs, transform


def hoist_shared_work(body: Body, vectorized: Set[Var], gathers: bool) -> Body:
    def visit(stmt: Stmt) -> Body:
        if not (isinstance(stmt, For) and stmt.unroll == FULLY and stmt.var not in vectorized):
            return (stmt,)
        chooses = any(
            _chooses(root, stmt.var)
            for each in stmt.body
            if isinstance(each, Declare | Store)
            for root in own_exprs(each)
        )
        gathering = gathers and any(isinstance(each, LetValue) for each in stmt.body)
        return _hoisted(stmt) if (chooses or gathering) and stmt.var.extent.range[0] > 1 else (stmt,)

    return transform(body, visit)


def _chooses(root: Expr, counter: Var) -> bool:
    return any(choice_of(node) is counter for node in ir.nodes(root))


def _hoisted(loop: For) -> Body:
    stores: list[Store | Select] = [*find(loop.body, Store), *find(loop.body, Select)]
    changing: set[object] = {loop.var, *(stmt.target.buffer for stmt in stores)}
    before, inside, found = list[Stmt](), list[Stmt](), dict[Expr, Access]()

    def is_steady(root: Expr) -> bool:
        read = (node.buffer for node in ir.nodes(root) if isinstance(node, Access))
        symbols = (
            symbol for node in ir.nodes(root) for position in ir.own_indices(node) for symbol in position.symbols
        )
        return changing.isdisjoint(read) and changing.isdisjoint(symbols)

    def shared(root: Expr) -> Expr:
        for node in ir.nodes(root, ir.strict_children):
            if isinstance(node, Access) and any(at.has_data for at in node.indices) and is_steady(node):
                found[node] = Buffer(f"{node.buffer.name}_value", node.dtype, (), "registers")[()]
                before.append(Declare(found[node].buffer, node))
        return ir.rewrite(root, lambda node: found.get(node, node))

    for stmt in loop.body:
        if isinstance(stmt, Declare | LetValue):
            made = stmt.buffer if isinstance(stmt, Declare) else stmt.symbol
            if stmt.value and made not in changing and is_steady(stmt.value):
                before.append(stmt)
                continue
            changing.add(made)
        inside.append(map_exprs(stmt, shared) if isinstance(stmt, Declare | Store) else stmt)
    return *before, replace(loop, body=tuple(inside))

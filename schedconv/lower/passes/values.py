"""Spells expressions out as statements: repeated values get variables, and inlined reductions get loops."""

from collections import Counter
from dataclasses import fields

from ...ir import expr as ir
from ...ir import ops
from ...ir.expr import Access, Branch, Buffer, Const, Expr, IndexValue, Named, Op, Reduce
from ...ir.index import Var
from ...ir.stmt import Alias, Body, Declare, If, Stmt, Store, loops, transform
from ...ir.text import axis_names

_LONGEST = 16  # nodes in one printed expression


def spell_values(body: Body) -> Body:
    def visit(stmt: Stmt) -> Body:
        if not isinstance(stmt, Store):
            return (stmt,)
        before, value = _spell(_shared(stmt.value), {})
        return *before, Store(stmt.target, value)

    return transform(body, visit)


def _shared(root: Expr) -> Expr:
    """Makes equal subexpressions one node."""
    known: dict[tuple[object, ...], Expr] = {}
    return ir.rewrite(root, lambda n: known.setdefault((type(n), *(getattr(n, f.name) for f in fields(n))), n))


def _spell(root: Expr, outside: dict[Expr, Expr]) -> tuple[Body, Expr]:
    """Statements to run first, and what is left of the expression. `outside` has the variables in scope."""
    variables = dict(outside)

    def below(node: Expr) -> tuple[Expr, ...]:
        return () if node in outside else ir.strict_children(node)

    order = list(ir.nodes(root, below))
    uses = Counter(child for node in order for child in below(node))
    before: list[Stmt] = []
    spelled: dict[Expr, Expr] = {}
    lengths: dict[Expr, int] = {}

    def declare(name: str, node: Expr, value: Expr | None) -> Access:
        local = Buffer(name, node.dtype, (), "registers")[()]
        before.append(Declare(local.buffer, value))
        variables[node] = local
        return local

    for node in order:
        value = ir.with_children(node, [spelled[child] for child in below(node)]) if below(node) else node
        length = 1 + sum(lengths[child] for child in below(node))
        if node in outside:
            value = outside[node]
        elif isinstance(value, Named):
            value = value.value if _is_short(value.value) else declare(value.name, node, value.value)
        elif isinstance(node, Reduce):
            inner, term = _spell(node.term, variables)
            value = total = declare("total", node, ops.identity(node.op, node.dtype))
            before += loops(node.axes, (*inner, Store(total, Op(node.op, (total, term), node.dtype))))
        elif isinstance(node, Branch):
            before += _aliases(node)
            (first, then), (second, otherwise) = (_spell(side, variables) for side in ir.children(node))
            if all(isinstance(stmt, Alias) for stmt in first + second):
                before += first + second
                value = declare(_name(node), node, Branch(node.tests, then, otherwise, node.dtype))
            else:
                value = cell = declare(_name(node), node, None)
                before.append(If(node.tests, (*first, Store(cell, then)), (*second, Store(cell, otherwise))))
        elif not _is_short(value) and (uses[node] > 1 or (length > _LONGEST and node is not root)):
            value = declare(_name(node), node, value)
        spelled[node], lengths[node] = value, 1 if _is_short(value) else length
    last = before[-1] if before else None
    if isinstance(root, Branch) and isinstance(last, Declare) and last.value:
        return tuple(before[:-1]), last.value
    return tuple(before), spelled[root]


def _is_short(node: Expr) -> bool:
    return isinstance(node, Const | IndexValue) or (isinstance(node, Access) and node.buffer.space == "registers")


def _name(node: Expr) -> str:
    while isinstance(node, Branch):
        node = node.then
    if isinstance(node, Named):
        return f"{node.name}_value"
    return f"{node.buffer.name.removesuffix('_tile')}_value" if isinstance(node, Access) else "value"


def _aliases(node: Branch) -> Body:
    """Names the coordinates of a guarded read inside a reduction, which its tests repeat."""
    if not isinstance(read := node.then, Access):
        return ()
    stem = "tile" if read.buffer.space == "shared" else read.buffer.name
    return tuple(
        Alias(f"{stem}_{name}", position)
        for name, position in zip(axis_names(len(read.indices)), read.indices)
        if any(isinstance(symbol, Var) and symbol.reduces for symbol in position.symbols)
    )

"""Turns complex numbers into pairs of floats, so that each part has vectors of its own."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from ...ir import expr as ir
from ...ir.expr import Access, Branch, Buffer, Expr, Op, Pairs
from ...ir.index import index
from ...ir.ops import part, real_type
from ...ir.stmt import Body, Declare, Stmt, Store, map_exprs, own_exprs, transform, walk

_PARTS = "real", "imag"


def split_complex(body: Body, planar: Collection[Buffer]) -> Body:
    """Arrays stay interleaved, but for the `planar` ones. Any other buffer becomes two."""

    @cache
    def pairs(buffer: Buffer) -> Buffer:
        shape = (index(2), *buffer.shape) if buffer in planar else (*buffer.shape, index(2))
        return Pairs(buffer.name, real_type(buffer.dtype), shape, whole=buffer)

    @cache
    def half(name: str, buffer: Buffer) -> Buffer:
        return replace(buffer, name=f"{buffer.name}_{name}", dtype=real_type(buffer.dtype))

    def element(name: str, whole: Access) -> Access:
        buffer, number = whole.buffer, _PARTS.index(name)
        if buffer.space != "global":
            return half(name, buffer)[whole.indices]
        return pairs(buffer)[(number, *whole.indices) if buffer in planar else (*whole.indices, number)]

    def taken(name: str, value: Expr) -> Expr:
        match value:
            case Access():
                return element(name, value)
            case Branch(tests, then, otherwise):
                return ir.branch(tests, taken(name, then), taken(name, otherwise))
            case Op("select", (test, *sides)):
                return Op("select", (test, *(taken(name, side) for side in sides)), real_type(value.dtype))
        return part(name, value)

    def real(node: Expr) -> Expr:
        return taken(node.name, node.operands[0]) if isinstance(node, Op) and node.name in _PARTS else node

    def visit(stmt: Stmt) -> Body:
        match stmt := map_exprs(stmt, lambda root: ir.rewrite(root, real)):
            case Declare(buffer, value) if buffer.dtype.kind == "c":
                return tuple(replace(stmt, buffer=half(n, buffer), value=value and taken(n, value)) for n in _PARTS)
            case Store(target, value) if target.dtype.kind == "c":
                first, second = (Store(element(name, target), taken(name, value)) for name in _PARTS)
                if not any(getattr(node, "buffer", None) is first.target.buffer for node in ir.nodes(second.value)):
                    return first, second
                later = Buffer("imag", second.value.dtype, (), "registers")
                return Declare(later, second.value), first, Store(second.target, later[()])
        return (stmt,)

    values = (node for stmt in walk(body) for root in own_exprs(stmt) for node in ir.nodes(root))
    return transform(body, visit) if any(node.dtype.kind == "c" for node in values) else body

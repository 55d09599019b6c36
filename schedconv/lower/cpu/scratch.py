"""Chooses the type and the pitch of each buffer in a core's scratch memory."""

from collections import defaultdict
from dataclasses import replace

from ...ir import expr as ir
from ...ir.expr import Access, Buffer, DType, Expr, Op
from ...ir.hardware import CACHE_LINE
from ...ir.stmt import Body, Stmt, Store, all_accesses, map_exprs, own_exprs, transform, walk
from .registers import with_buffers

_CROWDING_BYTES = 1024  # rows a multiple of this apart fall into at most 4 sets of the first cache


def pad_stages(body: Body) -> Body:
    """Adds a line to rows that would push each other out of the cache."""
    buffers = {each.buffer for each in all_accesses(body) if each.buffer.space == "shared" and len(each.indices) > 1}
    padded = {
        each: replace(each, shape=(*each.shape[:-1], each.shape[-1] + CACHE_LINE // each.dtype.itemsize))
        for each in buffers
        if each.shape[-1].const * each.dtype.itemsize % _CROWDING_BYTES == 0
    }
    return with_buffers(body, padded)


def widen_stages(body: Body) -> Body:
    """Lets a stage hold the type that its readers convert it to, so that each element is converted only once."""
    taken: dict[Buffer, set[DType]] = defaultdict(set)  # the types that each is read as
    for stmt in (stmt for stmt in walk(body) if not _is_move(stmt)):
        roots = (stmt.value,) if isinstance(stmt, Store) else own_exprs(stmt)
        for root in roots:
            pairs = [(None, root), *((node, child) for node in ir.nodes(root) for child in ir.children(node))]
            for reader, read in pairs:
                if isinstance(read, Access) and read.buffer.space == "shared":
                    taken[read.buffer].add(reader.dtype if reader and _is_cast(reader) else read.dtype)
    wider = {
        buffer: replace(buffer, dtype=dtype)
        for buffer, (dtype, *others) in taken.items()
        if not others and dtype.itemsize > buffer.dtype.itemsize
    }

    def element(node: Expr) -> Expr:
        return replace(node, buffer=wider[node.buffer]) if isinstance(node, Access) and node.buffer in wider else node

    def value(node: Expr) -> Expr:
        if isinstance(node, Op) and _is_cast(node) and node.operands[0].dtype == node.dtype:
            return node.operands[0]
        return element(node)

    def visit(stmt: Stmt) -> Body:
        new = map_exprs(stmt, lambda root: ir.rewrite(root, value))
        if isinstance(new, Store) and new.value.dtype != new.target.dtype:
            new = Store(new.target, Op("cast", (new.value,), new.target.dtype))
        return (new,)

    return transform(body, visit) if wider else body


def _is_cast(node: Expr) -> bool:
    return isinstance(node, Op) and node.name == "cast"


def _is_move(stmt: Stmt) -> bool:
    return isinstance(stmt, Store) and isinstance(stmt.value, Access) and stmt.value.buffer is stmt.target.buffer

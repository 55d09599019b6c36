"""Has a fused Func's threads hold their results until all have read, so that it can take the bytes of its source.

This only adds the barrier. `gpu/reuse.py` then finds that the two buffers lie apart.
"""

from collections.abc import Set
from dataclasses import replace

from ...ir.expr import Buffer
from ...ir.index import Var, index
from ...ir.stmt import (
    Alias,
    Barrier,
    Body,
    Copy,
    Declare,
    For,
    If,
    Let,
    Scatter,
    Section,
    Stmt,
    Store,
    ThreadFor,
    buffers_of,
    inner,
    transform,
)


def hold_results(body: Body, targets: Set[Buffer]) -> Body:
    def visit(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Section) and (target := stmt.computes) in targets):
            return (stmt,)
        assert target
        at, nest = next((n, each) for n, each in enumerate(stmt.body) if target in buffers_of(each))
        if not (isinstance(nest, ThreadFor) and _is_plain(nest.body, target)):
            return (stmt,)
        end = max(n for n, each in enumerate(nest.body) if target in buffers_of(each)) + 1
        held: list[Stmt] = []
        first, second = _parted(nest.body[:end], target, (), held)
        second = tuple(each for each in second if not isinstance(each, Let | Alias))  # which are still in scope
        nest = replace(nest, body=(*_declared(first, held), *nest.body[end:], Barrier(), *second))
        return (replace(stmt, body=(*stmt.body[:at], nest, *stmt.body[at + 1 :])),)

    return transform(body, visit) if targets else body


def _is_plain(body: Body, target: Buffer) -> bool:
    """Whether it only writes the target, under tests and loops of fixed length."""
    for stmt in (stmt for stmt in body if target in buffers_of(stmt)):
        if isinstance(stmt, If | For):
            counted = isinstance(stmt, If) or (stmt.var.extent.fixed and stmt.start == 0 and not stmt.step)
            if not (counted and _is_plain(inner(stmt), target)):
                return False
        elif isinstance(stmt, Scatter) or not (isinstance(stmt, Store | Copy) and stmt.target.buffer is target):
            return False
    return True


def _declared(body: Body, held: list[Stmt]) -> Body:
    """The declarations go just before the first use."""
    buffers = {stmt.buffer for stmt in held if isinstance(stmt, Declare)}
    at = next(n for n, stmt in enumerate(body) if not buffers.isdisjoint(buffers_of(stmt)))
    return *body[:at], *held, *body[at:]


def _parted(body: Body, target: Buffer, loops: tuple[Var, ...], held: list[Stmt]) -> tuple[Body, Body]:
    """The statements with each store going to registers, and those that move the registers on."""
    first, second = list[Stmt](), list[Stmt]()
    for stmt in body:
        if target not in buffers_of(stmt):
            first.append(stmt)
            second += [stmt] * isinstance(stmt, Let | Alias)
        elif isinstance(stmt, For):
            early, late = _parted(stmt.body, target, (*loops, stmt.var), held)
            first.append(replace(stmt, body=early))
            second.append(replace(stmt, body=late))
        elif isinstance(stmt, If):
            sides = zip(*(_parted(side, target, loops, held) for side in (stmt.body, stmt.otherwise)))
            for made, (one, other) in zip((first, second), sides):
                made.append(replace(stmt, body=one, otherwise=other))
        else:
            assert isinstance(stmt, Store | Copy)
            vector = [index(stmt.elements)] if isinstance(stmt, Copy) else []
            shape = *(loop.extent.ceil_div(loop.step) for loop in loops), *vector
            buffer = Buffer(f"{target.name.removesuffix('_tile')}_held", target.dtype, shape, "registers")
            element = buffer[[*(index(loop) // loop.step for loop in loops), *[index(0)] * len(vector)]]
            held.append(Declare(buffer))
            first.append(replace(stmt, target=element))
            second.append(replace(stmt, source=element) if isinstance(stmt, Copy) else replace(stmt, value=element))
    return tuple(first), tuple(second)

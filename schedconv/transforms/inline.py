"""Substitutes Funcs into their readers."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from ..ir import expr as ir
from ..ir.borders import or_fill, unborder
from ..ir.bounds import Predicates
from ..ir.expr import Access, Buffer, Expr, Named, Reduce
from ..lang.algorithm.pipeline import Definition

Finder: TypeAlias = Callable[[Buffer], Definition | None]
_MOST_WRITTEN = 20_000  # operations in one expression
_MOST_RUN = 1_000_000  # the same, with each step of an inlined reduction counted


class InliningTooLarge(Exception):
    """Substituting the `chain` of Funcs, readers first, would give one value more than `limit` operations."""

    def __init__(self, chain: list[Buffer], limit: int) -> None:
        super().__init__(chain, limit)
        self.chain, self.limit = chain, limit


def read_key(read: Access) -> Hashable:
    """A key that equal reads share."""
    return read.buffer, read.indices, read.border


def substitute_funcs(root: Expr, lookup: Finder) -> Expr:
    """Replaces each read of a Func that `lookup` defines, and so on behind it. Equal reads share one copy."""
    bodies: dict[Hashable, Expr] = {}
    tests: dict[Hashable, Predicates] = {}
    chain: dict[Buffer, None] = {}
    terms = 0  # indices grow along a chain, so their terms count too

    def below(node: Expr) -> Sequence[Expr]:
        nonlocal terms
        if not isinstance(node, Access) or (definition := lookup(node.buffer)) is None:
            return ir.children(node)
        if (key := read_key(node)) not in bodies:
            chain[node.buffer] = None
            plain, tests[key] = unborder(node)
            if (terms := terms + sum(position.length for position in plain.indices)) > _MOST_WRITTEN:
                raise InliningTooLarge(list(chain), _MOST_WRITTEN)
            bodies[key] = ir.substitute(ir.fresh_reductions(definition.body), dict(zip(definition.axes, plain.indices)))
        return (bodies[key],)

    done: dict[Expr, Expr] = {}
    copies: dict[Hashable, Expr] = {}
    for node in ir.nodes(root, below):
        new = [done[child] for child in below(node)]
        if isinstance(node, Access) and new:
            value = or_fill(node, tests[read_key(node)], Named(node.buffer.name, new[0], node.dtype))
            done[node] = copies.setdefault(read_key(node), value)
        else:
            done[node] = ir.with_children(node, new) if new else node
        if chain and len(done) > _MOST_WRITTEN:
            raise InliningTooLarge(list(chain), _MOST_WRITTEN)
    if chain:
        size, work = _spelled(done[root])
        if size > _MOST_WRITTEN or work > _MOST_RUN:
            raise InliningTooLarge(list(chain), _MOST_WRITTEN if size > _MOST_WRITTEN else _MOST_RUN)
    return done[root]


def _spelled(root: Expr) -> tuple[int, int]:
    """The operations as written and as run. A branch or a reduction spells out again what it shares with others."""
    accumulators: dict[Expr, tuple[int, int]] = {}
    for part in (*(child for node in ir.nodes(root) for child in ir.lazy_children(node)), root):
        size = work = 0
        for node in ir.nodes(part, ir.strict_children):
            inside = [accumulators[child] for child in ir.lazy_children(node)]
            steps = math.prod(max(axis.extent.const, 1) for axis in node.axes) if isinstance(node, Reduce) else 1
            size, work = size + 1 + sum(s for s, _ in inside), work + 1 + steps * sum(w for _, w in inside)
        accumulators[part] = size, work
    return accumulators[root]

"""Substitutes Funcs into their readers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from ..algorithm.pipeline import Definition
from ..ir import expr as ir
from ..ir.expr import Access, Buffer, Expr, Named
from .borders import or_fill, unborder
from .plan import Plan

# Inlining a chain of stencils multiplies their sizes. A Func that has grown past this many nodes
# gets a kernel of its own, unless the schedule asks otherwise.
_DEFAULT_LIMIT = 400
_HARD_LIMIT = 20_000


def inline_funcs(plan: Plan, inputs: Mapping[Buffer, Buffer]) -> dict[Buffer, Definition]:
    """The Funcs that keep a loop nest, reading the placed `inputs`."""

    def place(node: Expr) -> Expr:
        return replace(node, buffer=inputs[node.buffer]) if isinstance(node, Access) and node.buffer in inputs else node

    inlined: dict[Buffer, Definition] = {}
    kept: dict[Buffer, Definition] = {}
    for func, written in plan.pipeline.definitions.items():
        definition = written.map(lambda root: substitute_funcs(plan, ir.rewrite(root, place), inlined.get))
        placement, aimed = plan.placement(func), plan.aimed_at(func)
        simple = not (placement or written.reductions or func is plan.pipeline.output)
        if placement == "inline" or simple:
            if aimed:
                raise aimed[0].error(
                    f"{func.name} is inlined, so it has no loops of its own; add compute_root() or compute_at(...)"
                )
            if placement or _size(definition.body) <= max(_DEFAULT_LIMIT, 2 * _size(written.body)):
                inlined[func] = definition
                continue
        kept[func] = definition
    return kept


def substitute_funcs(plan: Plan, root: Expr, lookup: Callable[[Buffer], Definition | None]) -> Expr:
    """Replaces each read of a Func that `lookup` defines. Equal reads share one copy."""
    copies: dict[Hashable, Expr] = {}
    size = 0

    def visit(node: Expr) -> Expr:
        nonlocal size
        if not isinstance(node, Access) or (definition := lookup(node.buffer)) is None:
            return node
        key = (node.buffer, node.indices, node.border)
        if key not in copies:
            plain, tests = unborder(node)
            value = ir.substitute(ir.fresh_reductions(definition.body), dict(zip(definition.axes, plain.indices)))
            copies[key] = or_fill(node, tests, Named(node.buffer.name, value, value.dtype))
            if (size := size + _size(value)) > _HARD_LIMIT:
                raise plan.blame(
                    ("inline", "compute_at"),
                    f"computing {node.buffer.name} in place makes an expression of more than {_HARD_LIMIT} "
                    f"operations; use on({node.buffer.name!r}).compute_root()",
                )
        return copies[key]

    return ir.rewrite(root, visit)


def _size(root: Expr) -> int:
    return sum(1 for _ in ir.nodes(root))

"""Substitutes Funcs into their readers."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from ..algorithm.pipeline import Definition
from ..errors import ScheduleError
from ..ir import expr as ir
from ..ir.expr import Access, Buffer, Expr, Named, Reduce
from .borders import or_fill, unborder
from .plan import Plan

# Inlining a chain of stencils multiplies their sizes. A Func that has grown past this many nodes
# gets a kernel of its own, unless the schedule asks otherwise.
_DEFAULT_LIMIT = 400
_HARD_LIMIT = 20_000
_MOST_WORK = 1_000_000  # the same, with each step of an inlined reduction counted


def inline_funcs(plan: Plan, inputs: Mapping[Buffer, Buffer]) -> dict[Buffer, Definition]:
    """The Funcs that keep a loop nest, reading the placed `inputs`."""

    def place(node: Expr) -> Expr:
        return replace(node, buffer=inputs[node.buffer]) if isinstance(node, Access) and node.buffer in inputs else node

    inlined: dict[Buffer, Definition] = {}
    kept: dict[Buffer, Definition] = {}
    for func, written in plan.pipeline.definitions.items():
        definition = written.map(lambda root: substitute_funcs(plan, ir.rewrite(root, place), inlined.get))
        placement, aimed = plan.placement(func), plan.aimed_at(func)
        simple = not (placement or written.reductions or func in plan.pipeline.outputs)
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
            if (size := size + _size(value)) > _HARD_LIMIT or _work(value) > _MOST_WORK:
                raise _too_large(plan, node.buffer, size > _HARD_LIMIT)
        return copies[key]

    return ir.rewrite(root, visit)


def _size(root: Expr) -> int:
    return sum(1 for _ in ir.nodes(root))


def _work(root: Expr) -> int:
    total = 0
    for node in ir.nodes(root, ir.strict_children):
        steps = math.prod(max(axis.extent.const, 1) for axis in node.axes) if isinstance(node, Reduce) else 1
        total += 1 + steps * sum(_work(child) for child in ir.children(node) if not ir.strict_children(node))
    return total


def _too_large(plan: Plan, func: Buffer, in_text: bool) -> ScheduleError:
    cause = f"inlining {func.name}"
    if plan.placement(func) == "compute_at":
        cause = (
            f"past a folding border, {func.name} and the Funcs fused behind it are computed anew for each read, which"
        )
    return plan.blame(
        ("inline", "compute_at"),
        f"{cause} takes more than {_HARD_LIMIT if in_text else _MOST_WORK} operations for one value; "
        f"break the chain with on({func.name!r}).compute_root()",
    )

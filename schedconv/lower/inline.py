"""Decides which Funcs are inlined, and blames the schedule where that makes an expression too large."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from ..errors import ScheduleError
from ..ir import expr as ir
from ..ir.borders import unborder
from ..ir.expr import Access, Buffer, Expr
from ..lang.algorithm.pipeline import Definition, reads
from ..lang.schedule.directives import ComputeAtDirective, InlineDirective
from ..transforms.inline import Finder, InliningTooLarge, read_key, substitute_funcs
from ..transforms.masks import with_literal_mask
from .plan import Plan

# Inlining a chain of stencils multiplies their sizes. A Func that would grow past this many operations
# gets a kernel of its own, unless the schedule asks otherwise.
_DEFAULT_LIMIT = 400
_BORDER_OPERATIONS = 8
NEEDS_ALL_STEPS = "holds a recurrence, which needs all its earlier steps; use compute_root() or compute_with()"


@dataclass(frozen=True)
class _Cost:
    """The size of a Func's expression, with the Funcs behind it inlined."""

    operations: int
    reads: int


def inline_funcs(plan: Plan, inputs: Mapping[Buffer, Buffer]) -> dict[Buffer, Definition]:
    """The Funcs that keep a loop nest, reading the placed `inputs`."""

    def place(node: Expr) -> Expr:
        return replace(node, buffer=inputs[node.buffer]) if isinstance(node, Access) and node.buffer in inputs else node

    inlined: dict[Buffer, Definition] = {}
    costs: dict[Buffer, _Cost] = {}
    kept: dict[Buffer, Definition] = {}
    named = {tensor.name for tensor in (*plan.places, *(staging.tensor for staging in plan.stagings))}
    for func, written in plan.pipeline.definitions.items():
        definition = written.map(partial(ir.rewrite, change=place))
        placement, aimed = plan.placements.get(func), plan.aimed_at(func)
        simple = not (placement or written.reductions or written.recurrence or func in plan.pipeline.outputs)
        if written.recurrence and isinstance(placement, InlineDirective):
            raise placement.error(f"{func.name} {NEEDS_ALL_STEPS}")
        if isinstance(placement, InlineDirective) or simple:
            if aimed:
                raise aimed[0].error(
                    f"{func.name} is inlined, so it has no loops of its own; add compute_root() or compute_at(...)"
                )
            cost = _cost(definition.body, costs)
            if placement or cost.operations <= max(_DEFAULT_LIMIT, 2 * _cost(definition.body, {}).operations):
                inlined[func], costs[func] = definition, cost
                continue
        definition = definition.map(partial(substitute_or_refuse, plan, lookup=inlined.get))
        kept[func] = replace(definition, reductions=tuple(with_literal_mask(r, named) for r in definition.reductions))
    return kept


def _cost(root: Expr, inlined: Mapping[Buffer, _Cost]) -> _Cost:
    operations, count = sum(1 for _ in ir.nodes(root)), 0
    for read in {read_key(read): read for read in reads(root)}.values():
        if (behind := inlined.get(read.buffer)) is None:
            count += 1
            continue
        # A constant border is a branch, and any other a fold in the indices of every read behind it.
        plain, tests = unborder(read)
        folds = sum(new != old for new, old in zip(plain.indices, read.indices))
        operations += behind.operations + (bool(tests) + folds * behind.reads) * _BORDER_OPERATIONS
        count += behind.reads
    return _Cost(operations, count)


def substitute_or_refuse(plan: Plan, root: Expr, lookup: Finder) -> Expr:
    """`substitute_funcs`, with an error that says where to break a chain that is too long."""
    try:
        return substitute_funcs(root, lookup)
    except InliningTooLarge as fault:
        raise _too_large(plan, fault.chain, fault.limit) from None


def _too_large(plan: Plan, chain: list[Buffer], limit: int) -> ScheduleError:
    func, middle = chain[0], chain[len(chain) // 2]
    cause = f"inlining {func.name}"
    if plan.fusion(func):
        cause = (
            f"past a folding border, {func.name} and the Funcs fused behind it are computed anew for each read, which"
        )
    return plan.blame(
        (InlineDirective, ComputeAtDirective),
        f"{cause} takes more than {limit} operations for one value; "
        f"break the chain with on({middle.name!r}).compute_root()",
    )

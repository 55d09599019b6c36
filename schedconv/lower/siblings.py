"""Decides which Funcs share one loop nest: outputs side by side, and Funcs that are computed with their readers."""

from ..ir.expr import Buffer
from ..lang.algorithm.pipeline import Definition
from ..lang.schedule.directives import ComputeWithDirective
from ..transforms.join import absorb, join_funcs
from .plan import Plan


def join_outputs(plan: Plan, funcs: dict[Buffer, Definition]) -> dict[Buffer, Definition]:
    """An output that no directive is aimed at joins the nest of an earlier one, if it can. Producers stay first."""
    outputs = plan.pipeline.outputs
    waiting = [output for output in outputs[1:] if not (plan.aimed_at(output) or output in plan.placements)]
    # One output can be the link between two others, so a failure is tried again after each success.
    while True:
        pairs = ((a, b) for b in waiting for a in outputs[: outputs.index(b)] if a in funcs and b in funcs)
        if not (joined := next(filter(None, (join_funcs(funcs, *pair) for pair in pairs)), None)):
            return funcs
        funcs = joined


def join_readers(plan: Plan, funcs: dict[Buffer, Definition]) -> dict[Buffer, Definition]:
    """Carries out each `compute_with`, from consumers to producers."""
    funcs = dict(funcs)
    for func in reversed(list(funcs)):
        if not isinstance(directive := plan.placements.get(func), ComputeWithDirective):
            continue
        if aimed := plan.aimed_at(func):
            raise aimed[0].error(f"{func.name} is computed with its reader, so its loops are that Func's; aim at that")
        guest = funcs.pop(func)
        for host in [host for host in funcs.values() if any(read.buffer is func for read in host.reads())]:
            if not (joined := absorb(host, guest)):
                raise directive.error(
                    f"{host.buffer.name} must read {func.name} with no border and outside its reductions, and any "
                    "reductions of the two must run over axes of the same names and extents, which none of its own "
                    'axes has; use compute_at("registers") or inline()'
                )
            funcs[host.buffer] = joined
    return funcs

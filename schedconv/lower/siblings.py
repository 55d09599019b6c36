"""Decides which Funcs share one loop nest: outputs side by side, and Funcs that are computed with their readers."""

from collections import defaultdict

from ..errors import listing
from ..ir.expr import Buffer
from ..lang.algorithm.pipeline import Definition
from ..lang.schedule.directives import ComputeAtDirective, ComputeWithDirective
from ..transforms.join import Nests, absorb
from .inline import NEEDS_ALL_STEPS
from .plan import Plan

_MOST_ARRAYS = 96  # of a nest that outputs join unasked. Their addresses must fit among a kernel's parameters


def join_outputs(plan: Plan, funcs: dict[Buffer, Definition]) -> dict[Buffer, Definition]:
    """An output that no directive is aimed at joins the nest of an earlier one, if it can. Producers stay first."""
    nests, alike = Nests(funcs), defaultdict[object, list[Buffer]](list)
    free = {output for output in plan.pipeline.outputs if not (plan.aimed_at(output) or output in plan.placements)}
    for changed in plan.pipeline.outputs:
        (hosts := alike[changed.shape]).append(changed)
        # One output can be the link between two others, so a nest that has grown is tried again with each.
        while True:
            at = hosts.index(changed)
            pairs = [*((host, changed) for host in hosts[:at]), *((changed, guest) for guest in hosts[at + 1 :])]
            if not (pair := next((p for p in pairs if p[1] in free and nests.join(*p, _MOST_ARRAYS)), None)):
                break
            changed, guest = pair
            hosts.remove(guest)
    return nests.in_order()


def join_readers(plan: Plan, funcs: dict[Buffer, Definition]) -> dict[Buffer, Definition]:
    """Carries out each `compute_with`, from consumers to producers."""
    funcs = dict(funcs)
    for func in reversed(list(funcs)):
        if not isinstance(directive := plan.placements.get(func), ComputeWithDirective):
            continue
        if aimed := plan.aimed_at(func):
            name = directive.func or "its reader"
            raise aimed[0].error(f"{func.name} is computed with {name}, so its loops are that Func's; aim at that")
        if directive.func:
            continue
        guest = funcs.pop(func)
        for host in [host for host in funcs.values() if func in host.tensors]:
            if not (joined := absorb(host, guest)) and (host.recurrence or guest.recurrence):
                raise directive.error(
                    f"{host.buffer.name} and {func.name} must have one shape and no reductions, step the same way, and "
                    "be read at the same point or behind it, through a constant border of one value; use compute_root()"
                )
            if not joined:
                raise directive.error(
                    f"{host.buffer.name} must read {func.name} with no border and outside its reductions, and any "
                    "reductions of the two must run over axes of the same names and extents, which none of its own "
                    'axes has; use compute_at("registers") or inline()'
                )
            funcs[host.buffer] = joined
    nests = Nests(funcs)
    for func, directive in plan.placements.items():
        if isinstance(directive, ComputeWithDirective) and directive.func and func in nests.funcs:
            _join_stored(plan, nests, func, directive)
    funcs = nests.in_order()
    for func, definition in funcs.items():
        if definition.recurrence and (fusion := plan.fusion(func)):
            raise fusion.error(f"{func.name} {NEEDS_ALL_STEPS}")
    return funcs


def _join_stored(plan: Plan, nests: Nests, func: Buffer, directive: ComputeWithDirective) -> None:
    def has_kernel(other: Buffer) -> bool:
        return other is not func and not isinstance(
            plan.placements.get(other), ComputeWithDirective | ComputeAtDirective
        )

    hosts = {other.name: other for other in nests.funcs if has_kernel(other)}
    if directive.func not in hosts:
        raise directive.error(f"{directive.func!r} is none of the other Funcs that have a kernel: {listing(hosts)}")
    if not nests.join(hosts[directive.func], func):
        raise directive.error(
            f"{func.name} and {directive.func} must have one shape, any reductions of the two must run over axes of "
            "the same names and extents, neither may be a recurrence or a rank, and neither may need the other but in "
            "its result, at the same point"
        )

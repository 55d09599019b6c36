"""Gives one nest to pointwise Funcs that would each have a kernel and read the same temporaries, as adjoints do."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...ir.expr import Buffer
from ...lang.algorithm.pipeline import Pipeline
from ...transforms.join import join_funcs
from .members import Member
from .patterns import patterns_of


def side_by_side(
    members: Sequence[Member], pipeline: Pipeline, roots: Callable[[], Collection[Member]]
) -> list[Member] | None:
    """The members with such Funcs joined, or None if there are none. `roots` tells which would have kernels."""
    funcs = {member.func: member.definition for member in members}
    sources = {
        member: {p.tensor for p in member.patterns if p.tensor in funcs and p.tensor.shape == member.func.shape}
        for member in members
        if _is_pointwise(member) and member.func not in pipeline.outputs
    }
    if not any(a is not b and sources[a] & sources[b] for a in sources for b in sources):
        return None
    apart, groups = roots(), dict[Buffer, list[Buffer]]()
    left = [member for member in sources if member in apart]
    while left:
        host = left.pop()
        for other in [other for other in reversed(left) if sources[other] & sources[host]]:
            if joined := join_funcs(funcs, host.func, other.func):
                funcs = joined
                groups.setdefault(host.func, []).append(left.pop(left.index(other)).func)
    if not groups:
        return None

    # One that only its partners read need not be stored.
    read, known = {each.buffer for d in funcs.values() for each in d.reads()}, {m.func: m for m in members}
    for host_func, others in groups.items():
        whole = replace(funcs[host_func], siblings=tuple(s for s in funcs[host_func].siblings if s[0] in read))
        known[host_func] = Member(whole, patterns_of(whole), beside=tuple(func for func in others if func in read))
    return [known[func] for func in funcs]


def stored(members: Sequence[Member], pipeline: Pipeline) -> list[Buffer]:
    """The Funcs that cannot be fused into their readers."""
    return [*pipeline.outputs, *(func for member in members if member.beside for func in member.definition.outputs)]


def _is_pointwise(member: Member) -> bool:
    definition = member.definition
    plain = not (definition.reductions or definition.recurrence or definition.mixed or member.guests)
    return plain and not any(pattern.windows or pattern.dims is None for pattern in member.patterns)

"""Gives one nest to pointwise Funcs that would each have a kernel and read the same temporaries, as adjoints do."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...ir.expr import Buffer
from ...ir.index import product
from ...lang.algorithm.pipeline import Pipeline
from ...transforms.join import Nests
from .members import SMALL_FUNC, Member
from .patterns import patterns_of

_MOST_ARRAYS = 96  # of a nest, whose addresses are a kernel's parameters


def side_by_side(
    members: Sequence[Member], pipeline: Pipeline, roots: Callable[[], Collection[Member]]
) -> list[Member] | None:
    """The members with such Funcs joined, or None if there are none. `roots` tells which would have kernels."""
    nests = Nests(funcs := {member.func: member.definition for member in members})
    sources: dict[Member, set[Buffer | None]] = {}
    early: set[Buffer] = set()  # small Funcs of the inputs alone, as a norm's scales are. None stands for their source
    for member in (member for member in members if is_pointwise(member) and member.func not in pipeline.outputs):
        read, shape = {p.tensor for p in member.patterns if p.tensor in funcs}, member.func.shape
        if read <= early and product(shape).range[1] <= SMALL_FUNC:
            early.add(member.func)
        sources[member] = {tensor for tensor in read if tensor.shape == shape} | (
            {None} if member.func in early else set()
        )
    if max(Counter((m.func.shape, each) for m in sources for each in sources[m]).values(), default=0) < 2:
        return None
    apart, groups = roots(), dict[Buffer, list[Buffer]]()
    left = [member for member in sources if member in apart]
    while left:
        host = left.pop()
        for other in [m for m in reversed(left) if m.func.shape == host.func.shape and sources[m] & sources[host]]:
            if nests.join(host.func, other.func, _MOST_ARRAYS):
                groups.setdefault(host.func, []).append(left.pop(left.index(other)).func)
    funcs = nests.in_order()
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
    joined = (func for member in members if member.beside for func in member.definition.outputs)
    return [*pipeline.outputs, *joined, *(part for member in members for part in member.parts)]


def is_pointwise(member: Member) -> bool:
    definition = member.definition
    plain = not (definition.reductions or definition.recurrence or definition.mixed or member.guests or member.parts)
    return plain and not any(pattern.windows or pattern.dims is None for pattern in member.patterns)

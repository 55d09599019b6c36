"""Chains of butterflies: a thread makes all the outputs of one, and a block as many rounds as its memory holds."""

from collections.abc import Iterator, Sequence, Set
from functools import partial

from ....lang.algorithm.pipeline import Pipeline
from ..choices import Goal
from ..design import Rule
from ..members import Member
from ..stencils.stencil import Stencil
from .chain import Chain, by_digits
from .directives import chain_schedule


def chains(
    members: Sequence[Member], among: Set[Member], pipeline: Pipeline, goal: Goal
) -> dict[tuple[Member, ...], Rule]:
    """The groups that share a kernel, each with its root first, and their rules."""
    if not any(member.definition.mixed for member in members):
        return {}
    goal, by_func = goal.for_arrays(pipeline.outputs), {member.func: member for member in members}
    return {
        tuple(by_func[each.func] for each in chain.stencils): partial(chain_schedule, chain)
        for chain in _chains(members, among, pipeline, goal)
    }


def _chains(members: Sequence[Member], among: Set[Member], pipeline: Pipeline, goal: Goal) -> Iterator[Chain]:
    rounds = {member.func for member in members if member.definition.mixed}
    readers = {m.func: {other.func for other in members if other.pattern_of(m.func)} for m in members}
    left = [
        m for m in members if not (m.kind or m.definition.reductions or m.definition.siblings) and m.definition.axes
    ]
    while left:
        root = left.pop()
        if root.func not in rounds and not any(map(root.pattern_of, rounds)):
            continue
        chain = Chain(
            [Stencil(root, goal) if root.definition.mixed or goal.arch.simd_bytes else by_digits(root, goal)], goal
        )
        for member in reversed(left[:]) if root in among else ():
            own = readers[member.func]
            near = own and own <= chain.mixed.keys() and (member.func in rounds or own <= rounds)
            if (
                near
                and member.func not in pipeline.outputs
                and (longer := Chain([*chain.stencils, Stencil(member, goal)], goal)).fits
            ):
                chain = longer
                left.remove(member)
        yield chain

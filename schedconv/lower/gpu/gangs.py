"""Makes one launch of the small kernels that need only a call's inputs, such as the repacks of many layers' weights.

Each takes a range of its blocks. Which kernels a call runs depends on what is bound, so this comes after lowering.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ...ir.bounds import less
from ...ir.expr import Buffer
from ...ir.index import Var, index, product, unflatten
from ...ir.program import BLOCK_INDEX, THREAD_INDEX, Launch, Program
from ...ir.stmt import Barrier, Body, GridWait, If, Let, Shuffle, substitute, walk

_FEWEST, _MOST_PARAMETERS = 3, 400  # kernels; and addresses, which must fit in 4 KB
_MOST_ELEMENTS, _MOST_THREADS = 1 << 22, 256


def with_gangs(program: Program, live: Sequence[int]) -> Program:
    """The program of the `live` launches, with gangs first. It is the same one if there are none."""
    launches = [program.launches[number] for number in live]
    apart = {output for launch in launches if launch.in_place for output in launch.outputs} | program.parts.keys()
    depths = dict.fromkeys((*program.parts, *map(program.home, program.parts)), float("inf"))
    ranks: dict[float, list[Launch]] = defaultdict(list)
    for launch in launches:
        small = _is_small(launch) and apart.isdisjoint(launch.outputs)
        depth = 1 + max((depths.get(array, 0) for array in launch.arrays), default=0) if small else float("inf")
        depths |= dict.fromkeys(launch.outputs, depth)
        ranks[depth].append(launch)
    rest = ranks.pop(float("inf"), [])
    if max(map(len, ranks.values()), default=0) < _FEWEST:
        return program
    gangs = (_gang(members) for depth in sorted(ranks) for members in _parts(ranks[depth]))
    return replace(program, launches=(*gangs, *rest))


def _is_small(launch: Launch) -> bool:
    """And whether its threads work apart, so that it may have idle ones, and only on global memory."""
    if launch.persistent or launch.shared or launch.threads > _MOST_THREADS:
        return False
    plain = all(isinstance(item, Buffer) and item.space == "global" for item in launch.parameters)
    fixed = all(length.fixed for length in (*launch.grid, *launch.output.shape))
    if not (plain and fixed and product(launch.output.shape).const <= _MOST_ELEMENTS):
        return False
    return not any(isinstance(stmt, Barrier | Shuffle) for stmt in walk(launch.body))


def _parts(launches: Sequence[Launch]) -> Iterator[list[Launch]]:
    part: list[Launch] = []
    for launch in launches:
        if sum(len(each.parameters) for each in (*part, launch)) > _MOST_PARAMETERS and part:
            yield part
            part = []
        part.append(launch)
    yield part


def _gang(members: Sequence[Launch]) -> Launch:
    if not members[1:]:
        return members[0]
    starts = list(accumulate((product(member.grid).const for member in members), initial=0))
    block, threads = Var("gang_block", index(starts[-1])), max(member.threads for member in members)

    def chosen(first: int, last: int) -> Body:
        if middle := (last - first) // 2:
            return (
                If((less(block, starts[first + middle]),), chosen(first, first + middle), chosen(first + middle, last)),
            )
        member, own = members[first], Var("own_block", index(starts[last] - starts[first]))
        places = dict(zip(BLOCK_INDEX, reversed(unflatten(index(own), member.grid[::-1]))))
        body = substitute(tuple(stmt for stmt in member.body if not isinstance(stmt, GridWait)), places)  # type: ignore[arg-type]
        body = Let(own, index(block) - starts[first]), *body
        return (If((less(THREAD_INDEX, member.threads),), body),) if member.threads < threads else body

    wait = (GridWait(()),) * all(member.starts_early for member in members)
    return replace(
        members[0],
        outputs=tuple(output for member in members for output in member.outputs),
        parameters=tuple({item: None for member in members for item in member.parameters}),
        grid=(index(starts[-1]), index(1), index(1)),
        threads=threads,
        body=(Let(block, index(BLOCK_INDEX[0])), *wait, *chosen(0, len(members))),
        alignments={buffer: size for member in members for buffer, size in member.alignments.items()},
        stages=(),
    )

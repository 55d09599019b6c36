"""Finds the shared buffers that can take turns in the same bytes, with the barriers that the kernel has anyway."""

from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import permutations

from ...ir.expr import Buffer
from ...ir.stmt import Barrier, Body, BulkCopy, Copy, For, If, Nested, Section, Stmt, Store, buffers_of, inner, walk


def share_bytes(body: Body, buffers: Set[Buffer], bulk: Set[Buffer]) -> list[list[Buffer]]:
    """Sorts buffers into slots: the largest first, each into the first slot whose buffers all lie apart from it.

    A buffer that is used only inside a loop must be filled anew in each step. Those that a `bulk` copy may fill never
    follow another in a slot, which would take a proxy fence.
    """
    if len(buffers) < 2:
        return []
    settled: dict[Buffer, bool] = {}  # whether its last use is a read; if not, a copy may still be in flight
    for stmt in (stmt for stmt in walk(body) if not isinstance(stmt, Nested)):
        target = stmt.target.buffer if isinstance(stmt, Store | Copy) else None
        for buffer in _used(stmt) & buffers:
            settled[buffer] = buffer is not target and not isinstance(stmt, BulkCopy)
    ready = [buffer for buffer in settled if settled[buffer]]
    apart = set(map(frozenset, _apart(body, set(ready), bulk, looped=False)))
    slots: list[list[Buffer]] = []
    for buffer in sorted(ready, key=lambda buffer: -buffer.nbytes):
        free = next((slot for slot in slots if all({buffer, other} in apart for other in slot)), None)
        if free is None:
            slots.append(free := [])
        free.append(buffer)
    return slots


def _apart(body: Body, buffers: Set[Buffer], bulk: Set[Buffer], looped: bool) -> Iterator[tuple[Buffer, Buffer]]:
    """The pairs with a barrier of the block between them on every path, of buffers that only `body` uses.

    A loop or a branch counts as one statement, which uses its buffers throughout and whose barriers may not be reached.
    """
    barriers, parts = 0, []
    passed: dict[Buffer, list[int]] = defaultdict(list)  # the barriers before each use
    for stmt in _without_sections(body):
        barriers += isinstance(stmt, Barrier) and not stmt.team
        for side in (stmt.body, stmt.otherwise) if isinstance(stmt, If) else (inner(stmt) or (stmt,),):
            used = {buffer for each in side for buffer in _used(each) & buffers}
            for buffer in used:
                passed[buffer].append(barriers)
            if isinstance(stmt, Nested):
                parts.append((side, used, looped or isinstance(stmt, For)))
    for early, late in permutations(passed, 2):
        # In a loop, the early one also follows the late one of the step before.
        wraps = looped and (early in bulk or (passed[early][0], passed[late][-1]) == (0, barriers))
        if passed[early][-1] < passed[late][0] and late not in bulk and not wraps:
            yield early, late
    for side, used, repeats in parts:
        if len(own := {buffer for buffer in used if len(passed[buffer]) == 1}) > 1:
            yield from _apart(side, own, bulk, repeats)


def _without_sections(body: Body) -> Iterator[Stmt]:
    stack = list(reversed(body))
    while stack:
        if isinstance(stmt := stack.pop(), Section):
            stack += reversed(stmt.body)
        else:
            yield stmt


def _used(stmt: Stmt) -> frozenset[Buffer]:
    return buffers_of(stmt) | {each.target for each in walk((stmt,)) if isinstance(each, BulkCopy)}

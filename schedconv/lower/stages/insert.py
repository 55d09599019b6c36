"""Puts a stage among the statements of its site, between the events that mark its life."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ...ir.expr import Buffer
from ...ir.stmt import (
    Alias,
    Barrier,
    Body,
    BulkCopy,
    Copy,
    Declare,
    Event,
    If,
    Section,
    Shuffle,
    Stmt,
    Team,
    ThreadFor,
    Wait,
    buffers_of,
    find,
    inner,
    transform,
    walk,
)
from ...ir.text import show_shape
from ...lang.schedule.directives import Directive, ThreadsDirective
from ..plan import Plan


def is_wait(stmt: Stmt) -> bool:
    return isinstance(stmt, Event) and stmt.kind == "wait"


def after_aliases(body: Body) -> int:
    return next((n for n, stmt in enumerate(body) if not isinstance(stmt, Alias)), len(body))


def position_of_fill(body: Body, source: Buffer, directive: Directive) -> int:
    """Where a fill goes: as early in `body` as the source is ready."""

    def readies(stmt: Stmt) -> bool:
        return (
            isinstance(stmt, Declare | Event) and stmt.buffer is source and (isinstance(stmt, Declare) or is_wait(stmt))
        )

    position = next((n + 1 for n, stmt in enumerate(body) if readies(stmt)), 0)
    if not position and any(map(readies, walk(body))):
        raise directive.error(f"{source.name} is computed further in than this stage; put the stage at an inner loop")
    while position and position < len(body) and is_wait(body[position]):
        position += 1
    return position or after_aliases(body)


def with_stage(
    body: Body, target: Buffer, fill: Section, team: Team | None, earliest: int, ahead: bool, prompt: bool
) -> Body:
    """A stage that is filled `ahead` will have its fill and its waits moved apart.

    Tensor cores leave little else to hide a copy behind, so a `prompt` one starts early and is waited for late.
    """
    readers = [n for n, stmt in enumerate(body) if target in buffers_of(stmt)]
    first, end = readers[0], readers[-1] + 1
    if target.space == "registers":
        first = earliest if prompt else first
        # The slow loads go first, and no branch of theirs keeps those from shared memory apart from their uses.
        while _loads_from(fill, "global") and first - 2 >= earliest and _is_window_of_shared(*body[first - 2 : first]):
            first -= 2
        return (*body[:first], Declare(target), fill, *body[first:])
    # Waits that stand together share a barrier.
    waits = [n for n in range(earliest, first) if is_wait(body[n])]
    wait = waits[-1] if waits else first
    landing = () if fill.computes else _landing(fill.body)
    if prompt and not (ahead or waits or team or fill.computes) and isinstance(phase := body[first], ThreadFor):
        # A ring inside can then start its own copies while this one is still on its way.
        start = next(n for n, stmt in enumerate(phase.body) if target in buffers_of(stmt))
        inside = (*phase.body[:start], Event("wait", target, team, landing), *phase.body[start:])
        filled = Event("fill", target, team), fill, *body[earliest:first], replace(phase, body=inside)
        return *body[:earliest], *filled, *body[first + 1 : end], Event("release", target, team), *body[end:]
    if not ahead and all(map(is_wait, body[earliest:wait])) and not fill.computes:
        # With nothing to overlap, a bulk copy is waited for where it is asked for, which spares repeating its tests.
        fill = replace(
            fill, body=transform(fill.body, lambda s: (s, Wait(s.mbarrier)) if isinstance(s, BulkCopy) else (s,))
        )
        landing = tuple(stmt for stmt in landing if stmt == Wait())
    return (
        *body[:earliest],
        *(Event("fill", target, team), fill),
        *body[earliest:wait],
        Event("wait", target, team, landing),
        *body[wait:end],
        Event("release", target, team),
        *body[end:],
    )


def _loads_from(fill: Section, space: str) -> bool:
    return not fill.computes and any(buffer.space == space for buffer in fill.buffers)


def _is_window_of_shared(head: Stmt, fill: Stmt) -> bool:
    if not (isinstance(head, Declare) and isinstance(fill, Section)):
        return False
    return head.buffer.space == "registers" and head.buffer in fill.buffers and _loads_from(fill, "shared")


def _landing(fill: Body) -> Body:
    """The waits for a fill's copies. The thread that asks for a bulk copy waits for it, under the same tests."""

    def bulk(stmt: Stmt) -> Body:
        if isinstance(stmt, BulkCopy):
            return (Wait(stmt.mbarrier),)
        return (stmt,) if isinstance(stmt, If | ThreadFor) and inner(stmt) else ()

    asynchronous = any(copy.asynchronous for copy in find(fill, Copy))
    return transform(fill, bulk) + (Wait(),) * asynchronous


def thread_each_if_needed(stmt: Stmt, causes: Mapping[Buffer, Directive], plan: Plan) -> Stmt:
    """Points cannot be distributed in rounds if threads work together within one."""
    if not isinstance(stmt, ThreadFor) or (stmt.one_each and not stmt.team) or plan.arch.simd_bytes:
        return stmt
    if not any(isinstance(inside, Event | Shuffle | Barrier) for inside in walk(stmt.body)):
        return stmt
    counts = [var.extent.const for var in stmt.vars]
    if math.prod(counts) > (stmt.team.size if stmt.team else plan.arch.most_threads):
        limit = f"{plan.arch} allows {plan.arch.most_threads}"
        limit = f"each {stmt.team.vars[-1].name} has {stmt.team.size}" if stmt.team else limit
        message = (
            f"a fused Func whose threads work together needs a thread for each of its {show_shape(counts)} = "
            f"{math.prod(counts)} points; {limit}; give it per_thread, or use a smaller tile"
        )
        stages = [causes[s.buffer] for s in find(stmt.body, Event) if s.buffer in causes]
        raise stages[0].error(message) if stages else plan.blame((ThreadsDirective,), message)
    return replace(stmt, one_each=True)

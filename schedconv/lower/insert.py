"""Puts a stage among the statements of its site, between the events that mark its life."""

import math
from dataclasses import replace

from ..hardware import MAX_THREADS
from ..ir.expr import Buffer
from ..ir.stmt import Body, Copy, Deal, Declare, Event, Section, Stmt, all_accesses, walk
from ..ir.text import show_shape
from ..schedule.directive import Directive
from .plan import Plan


def _waits(stmt: Stmt) -> bool:
    return isinstance(stmt, Event) and stmt.kind == "wait"


def position_of_fill(body: Body, source: Buffer, directive: Directive) -> int:
    """As early in `body` as the source is ready."""

    def readies(stmt: Stmt) -> bool:
        return (
            isinstance(stmt, Declare | Event) and stmt.buffer is source and (isinstance(stmt, Declare) or _waits(stmt))
        )

    position = next((n + 1 for n, stmt in enumerate(body) if readies(stmt)), 0)
    if not position and any(map(readies, walk(body))):
        raise directive.error(f"{source.name} is computed further in than this stage; put the stage at an inner loop")
    while position and position < len(body) and _waits(body[position]):
        position += 1
    return position


def with_stage(body: Body, target: Buffer, fill: Section, earliest: int) -> Body:
    readers = [n for n, stmt in enumerate(body) if any(cell.buffer is target for cell in all_accesses((stmt,)))]
    first, end = readers[0], readers[-1] + 1
    if target.space == "registers":
        return (*body[:first], Declare(target), fill, *body[first:])
    # Waits that stand together share a barrier.
    waits = [n for n in range(earliest, first) if _waits(body[n])]
    wait = waits[-1] if waits else first
    asynchronous = not fill.computes and any(isinstance(s, Copy) and s.asynchronous for s in walk(fill.body))
    return (
        *body[:earliest],
        *(Event("fill", target), fill),
        *body[earliest:wait],
        Event("wait", target, asynchronous),
        *body[wait:end],
        Event("release", target),
        *body[end:],
    )


def thread_each_if_needed(stmt: Stmt, directive: Directive, plan: Plan) -> Stmt:
    """Points cannot be dealt in rounds if the block works together within one."""
    if not isinstance(stmt, Deal) or stmt.one_each or not any(isinstance(s, Event) for s in walk(stmt.body)):
        return stmt
    counts = [var.extent.const for var in stmt.vars]
    if math.prod(counts) > MAX_THREADS:
        raise directive.error(
            f"a shared stage inside a fused Func's loops needs a thread for each of its {show_shape(counts)} = "
            f"{math.prod(counts)} cells; {plan.arch} allows {MAX_THREADS}; give it per_thread, or use a smaller tile"
        )
    return replace(stmt, one_each=True)

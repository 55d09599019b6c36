"""Turns the events on shared buffers into waits and as few barriers as they need."""

from dataclasses import replace
from typing import TypeAlias

from ...ir.expr import Buffer
from ...ir.hardware import NUMBERED_BARRIERS, Arch
from ...ir.program import Launch
from ...ir.stmt import Barrier, Body, Event, For, If, Nested, ProxyFence, Stmt, Team, find, transform

InUse: TypeAlias = frozenset[tuple[Buffer, Team | None]]  # the buffers that a slower thread may still be reading


def place_barriers(body: Body) -> Body:
    return _place(body, frozenset())[0]


def _place(body: Body, in_use: InUse) -> tuple[Body, InUse]:
    done: list[Stmt] = []
    for stmt in body:
        match stmt:
            case Event("release", buffer, team):
                in_use |= {(buffer, team)}
            case Event("fill", buffer, team):
                if (buffer, team) in in_use:
                    done.append(Barrier(team))
                    in_use = _after_barrier(in_use, team)
            case Event("wait", _, team, waits):
                if done and isinstance(last := done[-1], Barrier):
                    done.pop()
                    team = team if team == last.team else None
                fence = [done.pop()] if done and done[-1] == ProxyFence() else [w for w in waits if w == ProxyFence()]
                landing = [wait for wait in waits if wait not in (*done[-2:], ProxyFence())]
                done += [*landing, *fence, Barrier(team)]
                in_use = _after_barrier(in_use, team)
            case _ if isinstance(stmt, Nested):
                new, after = _place(stmt.body, in_use)
                if isinstance(stmt, For) and stmt.var.extent.range[1] > stmt.stride and after - in_use:
                    new, after = _place(stmt.body, in_use | after)
                done.append(replace(stmt, body=new))
                skippable = isinstance(stmt, If) or (isinstance(stmt, For) and stmt.var.extent.range[0] < 1)
                in_use = after | in_use if skippable else after
            case _:
                done.append(stmt)
    return tuple(done), in_use


def _after_barrier(in_use: InUse, team: Team | None) -> InUse:
    return frozenset(use for use in in_use if team not in (None, use[1]))


def reserved_barriers(launch: Launch) -> int:
    """How many of a multiprocessor's numbered barriers a block takes."""
    ends = (
        stmt.first + launch.threads // stmt.team.size if stmt.sparing else NUMBERED_BARRIERS
        for stmt in find(launch.body, Barrier)
        if stmt.team and stmt.first
    )
    return max(ends, default=1)


def spare_barriers(launch: Launch, arch: Arch) -> Launch:
    """Gives teams constant barrier numbers. That costs instructions, so only where it gains resident blocks."""
    limits = arch.resident_blocks(launch.threads, launch.shared_bytes, None, reserved_barriers(launch))
    if min(limits, key=limits.__getitem__) != "barriers":
        return launch

    def visit(stmt: Stmt) -> Body:
        return (replace(stmt, sparing=True) if isinstance(stmt, Barrier) and stmt.first else stmt,)

    return replace(launch, body=transform(launch.body, visit))

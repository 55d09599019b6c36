"""Maps each phase onto the block's one linear thread index, and keeps barriers out of divergent guards."""

import math
from dataclasses import replace

from ...ir.bounds import Predicate, equal, unproven
from ...ir.expr import Buffer
from ...ir.hardware import NUMBERED_BARRIERS, WARP
from ...ir.index import Var, index
from ...ir.program import THREAD_INDEX
from ...ir.stmt import (
    Barrier,
    Body,
    BulkCopy,
    Commit,
    If,
    Let,
    Mma,
    ProxyFence,
    RefillFence,
    Run,
    Shuffle,
    Stmt,
    StoreWait,
    ThreadFor,
    Wait,
    find,
    guarded,
    map_bodies,
    transform,
    walk,
)
from ..passes.guards import sink
from .distribute import counts_of, distribute

_TOGETHER = ThreadFor | Run | Barrier | Commit | ProxyFence | Shuffle | StoreWait


def count_threads(body: Body) -> int:
    """The threads of a block, which are those of its largest phase."""
    phases = (stmt for stmt in find(body, ThreadFor) if stmt.one_each and not stmt.team)
    return max([1, *(math.prod(counts_of(phase.vars)) for phase in phases)])


def map_threads(body: Body, threads: int) -> Body:
    thread = Var("thread", index(threads))
    divergent = {thread, *(var for stmt in find(body, ThreadFor) for var in stmt.vars)}
    # Asking for a bulk copy and waiting for it take a warp hundreds of cycles, so each stage's fall to another warp.
    mbarriers = list({stmt.mbarrier: None for stmt in find(body, BulkCopy)})

    def may_enclose(test: Predicate, stmt: Stmt) -> bool:
        """Whether the threads that must get to the statement together agree on the test."""
        together = isinstance(stmt, _TOGETHER) or (isinstance(stmt, Wait) and not stmt.mbarrier)
        if not together or test.symbols.isdisjoint(divergent):
            return True
        if not (isinstance(stmt, ThreadFor | Run | Barrier) and (team := stmt.team)):
            return False
        if test.left.atom is thread:  # the end of a phase
            return team.size == 1 or (test.relation == "<" and test.right % team.size == 0)
        return test.symbols & divergent <= set(team.vars)

    def expand(body: Body) -> Body:
        done: Body = ()
        for stmt in body:
            if isinstance(stmt, ThreadFor):
                size = stmt.team.size if stmt.team else threads
                if mbarrier := _mbarrier_of(stmt):
                    leader = mbarriers.index(mbarrier) * WARP % size if size % WARP == 0 else 0
                    done += guarded(unproven([equal(index(thread) % size, leader)]), stmt.body)
                else:
                    done += expand(distribute(stmt, index(thread) % size, size))
            elif isinstance(stmt, If) and not all(may_enclose(t, s) for t in stmt.tests for s in walk(stmt.body)):
                done += expand(sink(stmt, may_enclose))
            else:
                done += (map_bodies(stmt, expand),)
        return done

    mapped = expand(_number_barriers(body, threads))
    return Let(thread, index(THREAD_INDEX)), *_mark_uniform(mapped, body, thread)


def _mbarrier_of(phase: ThreadFor) -> Buffer | None:
    """The mbarrier of a phase whose one point asks for a bulk copy, fences one, or waits for one."""
    steps = () if phase.vars else phase.body
    return next((stmt.mbarrier for stmt in steps if isinstance(stmt, BulkCopy | RefillFence | Wait)), None)


def _mark_uniform(mapped: Body, body: Body, thread: Var) -> Body:
    """Descriptors belong in uniform registers, which takes knowing that a warp's threads are all of one team."""
    teams = {var for phase in find(body, ThreadFor) if find(phase.body, Mma) for var in phase.vars[:-2]}
    lane = Var("lane", index(WARP))
    by_warps = {thread: index(Var("warp", thread.extent)) * WARP + lane}

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, Let) and stmt.symbol in teams and lane not in stmt.value.substitute(by_warps).symbols:
            return (replace(stmt, uniform=True),)
        return (stmt,)

    return transform(mapped, visit) if teams and thread.extent % WARP == 0 else mapped


def _number_barriers(body: Body, threads: int) -> Body:
    """Gives teams barriers of their own: even parts of a warp, and whole warps while the numbers last."""
    sizes = {stmt.team.size: None for stmt in find(body, Barrier) if stmt.team}
    firsts, free = {}, 1
    for size in (size for size in sizes if size < threads):
        if WARP % size == 0:
            firsts[size] = 0
        elif size % WARP == 0 and free + threads // size <= NUMBERED_BARRIERS:
            firsts[size], free = free, free + threads // size

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, Barrier) and stmt.team:
            return (Barrier(stmt.team, firsts[stmt.team.size]) if stmt.team.size in firsts else Barrier(),)
        return (stmt,)

    return transform(body, visit)

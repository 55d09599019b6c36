"""Maps each phase onto the block's one linear thread index, and keeps barriers out of divergent guards."""

import math
from collections.abc import Sequence

from ..hardware import NUMBERED_BARRIERS, WARP
from ..ir.bounds import Test, Tests, equal, less, unproven
from ..ir.index import Index, Var, index, unflatten
from ..ir.program import THREAD_INDEX
from ..ir.stmt import (
    FULLY,
    Barrier,
    Body,
    Commit,
    Deal,
    For,
    If,
    Let,
    Shuffle,
    Stmt,
    Wait,
    guarded,
    map_bodies,
    transform,
    walk,
)
from .guards import sink

_MOST_UNROLLED_ROUNDS = 96
_UNROLL = 4  # for a copy of more rounds


def _counts(variables: Sequence[Var]) -> list[int]:
    return [-(-var.extent.const // var.step) for var in variables]


def count_threads(body: Body) -> int:
    """The block is as large as its largest phase."""
    phases = (stmt for stmt in walk(body) if isinstance(stmt, Deal) and stmt.one_each and not stmt.team)
    return max([1, *(math.prod(_counts(phase.vars)) for phase in phases)])


def map_threads(body: Body, threads: int) -> Body:
    thread = Var("thread", index(threads))
    divergent = {thread, *(var for stmt in walk(body) if isinstance(stmt, Deal) for var in stmt.vars)}

    def may_enclose(test: Test, stmt: Stmt) -> bool:
        """Whether the threads that must get to the statement together agree on the test."""
        together = isinstance(stmt, Deal | Barrier | Commit | Shuffle) or (isinstance(stmt, Wait) and not stmt.signal)
        if not together or test.symbols.isdisjoint(divergent):
            return True
        if not (isinstance(stmt, Deal | Barrier) and (team := stmt.team)):
            return False
        if test.left.atom is thread:  # the end of a phase
            return team.size == 1 or (test.relation == "<" and test.right % team.size == 0)
        return test.symbols & divergent <= set(team.vars)

    def expand(body: Body) -> Body:
        done: Body = ()
        for stmt in body:
            if isinstance(stmt, Deal):
                size = stmt.team.size if stmt.team else threads
                done += expand(_deal(stmt, index(thread) % size, size))
            elif isinstance(stmt, If) and not all(may_enclose(t, s) for t in stmt.tests for s in walk(stmt.body)):
                done += expand(sink(stmt, may_enclose))
            else:
                done += (map_bodies(stmt, expand),)
        return done

    return Let(thread, index(THREAD_INDEX)), *expand(_number_barriers(body, threads))


def _number_barriers(body: Body, threads: int) -> Body:
    """A team uses the block's barrier unless it is an even part of a warp, or whole warps while numbers last."""
    sizes = {stmt.team.size: None for stmt in walk(body) if isinstance(stmt, Barrier) and stmt.team}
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


def _lets(variables: Sequence[Var], point: Index) -> Body:
    return tuple(Let(var, value * var.step) for var, value in zip(variables, unflatten(point, _counts(variables))))


def _below(value: Index, limit: int) -> Tests:
    return unproven([equal(value, 0) if limit == 1 else less(value, limit)])


def _deal(deal: Deal, thread: Index, threads: int) -> Body:
    points = math.prod(_counts(deal.vars))
    if points <= threads or deal.unroll is None:
        return _strided(deal.vars, thread, threads, deal.body, None)

    # A copy lays the threads out in rows, so that from round to round an address moves by a constant.
    *outer, last = deal.vars
    rows, columns = math.prod(_counts(outer)), _counts([last])[0]

    def rounds(across: int) -> int:
        return -(-columns // across) * -(-rows // (threads // across))

    across = min((n for n in (columns, threads, *range(WARP, threads, WARP)) if n <= threads), key=rounds)
    down, row, column = threads // across, thread // across, thread % across
    if deal.unroll == FULLY and rounds(across) <= _MOST_UNROLLED_ROUNDS:
        body = _unrolled(outer, "first_row", row, down, _unrolled([last], "first_column", column, across, deal.body))
    else:
        body = _strided([last], column, across, _strided(outer, row, down, deal.body, deal.unroll or _UNROLL), None)
    return guarded(_below(thread, down * across), body)


def _strided(variables: Sequence[Var], start: Index, step: int, body: Body, unroll: int | None) -> Body:
    """A thread takes every `step`th point from `start` on."""
    points = math.prod(_counts(variables))
    if points <= step:
        return guarded(_below(start, points), _lets(variables, start) + body)
    unroll = unroll if unroll and points >= unroll * step else None
    if len(variables) == 1:
        return (For(variables[0], body, unroll, start * variables[0].step, step * variables[0].step),)
    cell = Var("cell", index(points))
    return (For(cell, _lets(variables, index(cell)) + body, unroll, start, step),)


def _unrolled(variables: Sequence[Var], name: str, start: Index, step: int, body: Body) -> Body:
    """The same, with a count of rounds that the compiler can see."""
    points = math.prod(_counts(variables))
    first = Var(name, index(points), step)
    return (
        For(first, guarded(_below(index(first) + start, points), _lets(variables, index(first) + start) + body), FULLY),
    )

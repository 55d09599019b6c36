"""Maps each phase onto the block's one linear thread index, and keeps barriers out of divergent guards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ..ir.bounds import Tests, equal, less, unproven
from ..ir.index import Index, Var, index, unflatten
from ..ir.program import THREAD_INDEX
from ..ir.stmt import (
    FULLY,
    Alias,
    Barrier,
    Body,
    Deal,
    Declare,
    For,
    If,
    Let,
    Stmt,
    Wait,
    guarded,
    map_bodies,
    walk,
)

_WARP = 32
_MOST_UNROLLED_ROUNDS = 96
_UNROLL = 4  # for a copy of more rounds


def _counts(variables: Sequence[Var]) -> list[int]:
    return [-(-var.extent.const // var.step) for var in variables]


def count_threads(body: Body) -> int:
    """The block is as large as its largest phase."""
    return max([1, *(math.prod(_counts(s.vars)) for s in walk(body) if isinstance(s, Deal) and s.one_each)])


def map_threads(body: Body, threads: int) -> Body:
    thread = Var("thread", index(threads))
    return Let(thread, index(THREAD_INDEX)), *_expand(body, thread, frozenset({thread}))


def _expand(body: Body, thread: Var, divergent: frozenset[Var]) -> Body:
    done: Body = ()
    for stmt in body:
        if isinstance(stmt, Deal):
            done += _expand(_deal(stmt, thread), thread, divergent.union(stmt.vars))
        elif isinstance(stmt, If) and _collective(stmt) and any(test.symbols & divergent for test in stmt.tests):
            done += _expand(_sink(stmt, stmt.body), thread, divergent)
        else:
            done += (map_bodies(stmt, lambda body: _expand(body, thread, divergent)),)
    return done


def _collective(stmt: Stmt) -> bool:
    """Whether every thread of the block must get here."""
    return any(isinstance(inner, Deal | Barrier) or inner == Wait() for inner in walk((stmt,)))


def _sink(guard: If, body: Body) -> Body:
    """Puts the guard round all of `body` but the parts that are collective."""
    if not any(map(_collective, body)):
        return (replace(guard, body=body),) if body else ()
    done: Body = ()
    for free, run in groupby(body, lambda s: _collective(s) or isinstance(s, Let | Alias | Declare)):
        if free:
            done += tuple(s if isinstance(s, Deal) else map_bodies(s, lambda b: _sink(guard, b)) for s in run)
        else:
            done += (replace(guard, body=tuple(run)),)
    return done


def _lets(variables: Sequence[Var], point: Index) -> Body:
    return tuple(Let(var, value * var.step) for var, value in zip(variables, unflatten(point, _counts(variables))))


def _below(value: Index, limit: int) -> Tests:
    return unproven([equal(value, 0) if limit == 1 else less(value, limit)])


def _deal(deal: Deal, thread: Var) -> Body:
    points, threads = math.prod(_counts(deal.vars)), thread.extent.const
    if points <= threads or deal.unroll is None:
        return _strided(deal.vars, index(thread), threads, deal.body, None)

    # A copy lays the threads out in rows, so that from round to round an address moves by a constant.
    *outer, last = deal.vars
    rows, columns = math.prod(_counts(outer)), _counts([last])[0]

    def rounds(across: int) -> int:
        return -(-columns // across) * -(-rows // (threads // across))

    across = min((n for n in (columns, threads, *range(_WARP, threads, _WARP)) if n <= threads), key=rounds)
    down, row, column = threads // across, index(thread) // across, index(thread) % across
    if deal.unroll == FULLY and rounds(across) <= _MOST_UNROLLED_ROUNDS:
        body = _unrolled(outer, "first_row", row, down, _unrolled([last], "first_column", column, across, deal.body))
    else:
        body = _strided([last], column, across, _strided(outer, row, down, deal.body, deal.unroll or _UNROLL), None)
    return guarded(_below(index(thread), down * across), body)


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

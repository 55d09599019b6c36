"""Asks for the next box of each stage while this one is worked on, so that memory and arithmetic overlap."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.expr import Access, Pairs
from ...ir.hardware import CACHE_LINE, KB
from ...ir.index import Fold, Index, Name, Var, index, product
from ...ir.stmt import (
    FULLY,
    Alias,
    Body,
    For,
    If,
    Let,
    Prefetch,
    Stmt,
    Store,
    ThreadFor,
    all_accesses,
    inner,
    loops,
    map_bodies,
)
from .tasks import TASK

_CACHED_BYTES = 2 * KB * KB  # of an array that the last kernel may have left near
_MOST_LINES = 16  # for one thread, since a core has only so many loads in flight


def prefetch_stages(body: Body) -> Body:
    blocks = {stmt.symbol: stmt.value for stmt in body if isinstance(stmt, Let) and isinstance(stmt.symbol, Var)}
    return _prefetched(body, {var: value.substitute({TASK: index(TASK) + 1}) for var, value in blocks.items()})


def _prefetched(body: Body, following: Mapping[Var, Index]) -> Body:
    """The statements, in whose next run some counters have the `following` values. Their last phase does the asking."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, body=_prefetched(stmt.body, {stmt.var: index(stmt.var) + 1}))
        return stmt if isinstance(stmt, ThreadFor) else map_bodies(stmt, lambda body: tuple(map(visit, body)))

    body = tuple(map(visit, body))
    if not (phases := list(_phases(body))):
        return body
    *copies, last = phases
    starts: Body = ()
    requests: Body = ()
    for copy in copies:
        if (source := _source(copy)) and (lines := _lines(copy, source, last.vars)):
            corner = source.address.substitute(dict.fromkeys(copy.vars, 0))
            if not corner.symbols.isdisjoint(following):
                start = Name(f"next_{source.buffer.name}", (-math.inf, math.inf))
                starts += (Let(start, corner.substitute(following)),)
                requests += loops(lines[0], (Prefetch(source.buffer, lines[1] + start),), FULLY)
    if not requests:
        return body
    asking = *starts, replace(last, body=_first_in(last.body, requests))

    def swapped(body: Body) -> Body:
        return tuple(new for stmt in body for new in (asking if stmt is last else (map_bodies(stmt, swapped),)))

    return swapped(body)


def _phases(body: Body) -> Iterator[ThreadFor]:
    """Those that run once."""
    for stmt in body:
        if not isinstance(stmt, For):
            yield from (stmt,) if isinstance(stmt, ThreadFor) else _phases(inner(stmt))


def _source(phase: ThreadFor) -> Access | None:
    """What the phase reads, if all it does is copy whole rows of a large array."""
    stores = [stmt for stmt in phase.body if not isinstance(stmt, Alias)]
    paired = len(stores) == 2 and any(isinstance(each.buffer, Pairs) for each in all_accesses(phase.body))
    if len(stores) != 1 + paired or not isinstance(store := stores[0], Store) or store.target.buffer.space != "shared":
        return None
    read, *others = ir.nodes(store.value)
    if not isinstance(read, Access) or len(others) > 1 or read.buffer.space != "global":
        return None
    large = product(read.buffer.shape).range[1] * read.dtype.itemsize > _CACHED_BYTES
    straight = not any(isinstance(atom, Fold) for atom in read.address.atoms())
    return read if large and straight and phase.vars and read.address.terms.get(phase.vars[-1]) == 1 + paired else None


def _lines(copy: ThreadFor, source: Access, threads: Sequence[Var]) -> tuple[list[Var], Index] | None:
    """Loops over a thread's part of the box, and the address of each line from the box's corner.

    What does not divide evenly is left out at the start of each axis. That is the halo, which the last box had too.
    """
    if len(threads) != len(copy.vars):
        return None
    counters, places = [], {}
    for var, thread in zip(copy.vars, threads):
        part, halo = divmod(var.extent.const, thread.extent.const)
        step = CACHE_LINE // (source.dtype.itemsize * source.address.terms[var]) if var is copy.vars[-1] else 1
        counters.append(line := Var("line" if step > 1 else var.name, index(-(-part // step))))
        places[var] = index(thread) * part + halo + (index(line) * step if part > step else 0)
    if not 0 < math.prod(line.extent.const for line in counters) <= _MOST_LINES:
        return None
    corner = source.address.substitute(dict.fromkeys(copy.vars, 0))
    return [line for line in counters if line.extent != 1], source.address.substitute(places) - corner


def _first_in(body: Body, requests: Body) -> Body:
    """With the requests ahead of the work, and under its guard."""
    *names, work = body
    if isinstance(work, If) and not work.otherwise and all(isinstance(stmt, Alias) for stmt in names):
        return *names, replace(work, body=requests + work.body)
    return requests + body

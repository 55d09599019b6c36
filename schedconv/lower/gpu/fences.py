"""Orders the fills of stages with `wgmma`, which reads them after it is issued and by a path of its own."""

from dataclasses import replace
from functools import partial
from typing import TypeGuard

from ...ir.expr import Buffer
from ...ir.stmt import (
    Body,
    Copy,
    Event,
    If,
    Mma,
    MmaCommit,
    MmaWait,
    Nested,
    ProxyFence,
    Stmt,
    Store,
    buffers_of,
    find,
    inner,
    map_bodies,
    walk,
)


def described(body: Body) -> set[Buffer]:
    """The buffers that are read by descriptor."""
    return {first.buffer for product in find(body, Mma) for first, _, _ in product.described}


def plainly_used(body: Body) -> set[Buffer]:
    """The buffers that threads load or store themselves, and not only by bulk copy and descriptor."""
    return {buffer for stmt in walk(body) if not isinstance(stmt, Nested | Mma) for buffer in buffers_of(stmt)}


def in_flight(body: Body, flying: bool = False) -> bool:
    """Whether an instruction that these statements issue, or one that is `flying` before them, may outlast them."""
    for stmt in body:
        if isinstance(stmt, Mma):
            flying = stmt.instruction.asynchronous
        elif isinstance(stmt, MmaWait) and not stmt.pending:
            flying = False
        elif isinstance(stmt, If) and stmt.otherwise:
            flying = in_flight(stmt.body, flying) or in_flight(stmt.otherwise, flying)
        else:
            flying = in_flight(inner(stmt), flying)
    return flying


def place_fences(body: Body) -> Body:
    if not (read := described(body)):
        return body
    written = read & {stmt.target.buffer for stmt in walk(body) if isinstance(stmt, Store | Copy)}

    def visit(body: Body, before: Body = ()) -> Body:
        """A ring may have put a release under a guard of its own, apart from the instructions `before` it."""
        done: Body = ()
        for n, stmt in enumerate(body):
            if isinstance(stmt, Event) and stmt.kind == "wait" and stmt.buffer in written:
                stmt = replace(stmt, waits=(*stmt.waits, ProxyFence()))
            elif _releases(stmt) and stmt.buffer in read and in_flight(before + done):
                following = next((later for later in body[n:] if not _releases(later)), None)
                if not (isinstance(following, MmaWait) and not following.pending):
                    done += (*_commit(done), MmaWait())
            elif isinstance(stmt, MmaWait) and stmt.pending and (guard := _guard_of_all(done)):
                # Past a branch, ptxas closes a second, empty group, and the wait would then take in this step's.
                done, before = done[:-1], before + done[:-1]
                done += (replace(guard, body=visit((*guard.body, stmt), before), otherwise=(MmaWait(),)),)
                continue
            elif isinstance(stmt, MmaWait):
                done += _commit(done)
            done += (map_bodies(stmt, partial(visit, before=before + done)),)
        return done

    return visit(body)


def _guard_of_all(body: Body) -> If | None:
    """The last statement, if it is a guard round all the instructions."""
    last = body[-1] if body and not find(body[:-1], Mma) else None
    return last if isinstance(last, If) and not last.otherwise and in_flight(last.body) else None


def _releases(stmt: Stmt) -> TypeGuard[Event]:
    return isinstance(stmt, Event) and stmt.kind == "release"


def _commit(before: Body) -> Body:
    """An empty group costs an instruction of its own, so none is closed after a loop that closes its own."""
    steps = [stmt for stmt in walk(before) if isinstance(stmt, Mma | MmaCommit)]
    return () if steps[-1:] == [MmaCommit()] else (MmaCommit(),)

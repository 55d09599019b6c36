"""Turns the events on shared buffers into waits and as few barriers as they need."""

from dataclasses import replace

from ..ir.expr import Buffer
from ..ir.stmt import Barrier, Body, Event, For, If, Nested, Stmt, Wait


def place_barriers(body: Body) -> Body:
    return _place(body, frozenset())[0]


def _place(body: Body, in_use: frozenset[Buffer]) -> tuple[Body, frozenset[Buffer]]:
    """`in_use` holds the buffers that a slower thread may still be reading."""
    done: list[Stmt] = []
    for stmt in body:
        match stmt:
            case Event("release", buffer):
                in_use |= {buffer}
            case Event("fill", buffer):
                if buffer in in_use:
                    done.append(Barrier())
                    in_use = frozenset()
            case Event("wait", _, asynchronous):
                if done and isinstance(done[-1], Barrier):
                    done.pop()
                if asynchronous and done[-1:] != [Wait()]:
                    done.append(Wait())
                done.append(Barrier())
                in_use = frozenset()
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

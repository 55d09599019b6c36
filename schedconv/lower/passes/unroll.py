"""Unrolls the loops that index registers, and refuses code too large to compile."""

import math
from dataclasses import replace
from functools import partial

from ...ir.expr import Buffer
from ...ir.index import Fold
from ...ir.stmt import (
    FULLY,
    Body,
    Declare,
    For,
    Rarely,
    Routine,
    Run,
    Select,
    Stmt,
    all_accesses,
    find,
    inner,
    map_bodies,
    own_indices,
    walk,
)
from ...ir.text import show_shape
from ...lang.schedule.directives import (
    ComputeAtDirective,
    PerThreadDirective,
    ReorderDirective,
    SlideDirective,
    StageDirective,
    UnrollDirective,
    VectorizeDirective,
)
from ..plan import Plan

MOST_STATEMENTS = 50_000
_FOLD_STATEMENTS = 25  # a fold branches and divides, which is what makes a compiler slow
_MANY_FOLDS = 64
_MOST_REGISTERS = 2048  # far past the 255 registers of a thread: a slow schedule is allowed, an absurd one not
_CAUSES = (
    UnrollDirective,
    PerThreadDirective,
    SlideDirective,
    ReorderDirective,
    StageDirective,
    ComputeAtDirective,
    VectorizeDirective,
)


def unroll_register_loops(body: Body, plan: Plan) -> Body:
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Rarely):  # short code counts for more there than registers
            return stmt
        stmt = map_bodies(stmt, lambda body: tuple(map(visit, body)))
        if isinstance(stmt, For) and stmt.var.extent.fixed and stmt.start.fixed:
            elements = (element for element in all_accesses(stmt.body) if element.buffer.space == "registers")
            if any(stmt.var in position.symbols for element in elements for position in element.indices):
                return replace(stmt, unroll=FULLY)
        return stmt

    body = tuple(map(visit, body))
    for buffer in (stmt.buffer for stmt in find(body, Declare)):
        if (elements := math.prod(buffer.fixed_shape)) > _MOST_REGISTERS:
            raise plan.blame(
                _CAUSES[1:],
                f"{buffer.name} needs {show_shape(buffer.shape)} = {elements} registers a thread; it has 255, and "
                f"more than {_MOST_REGISTERS} are refused; give a thread fewer outputs, or stage at an inner loop",
            )
    if (count := count_statements(body)) > MOST_STATEMENTS:
        raise plan.blame(
            _CAUSES,
            f"the loops unroll to {count:,} statements, and at most {MOST_STATEMENTS:,} are compiled; "
            "keep an outer one rolled with unroll(loop, by=1), or give a thread fewer outputs",
        )
    return _keep_rolled(body, 1)


def _keep_rolled(body: Body, copies: int) -> Body:
    """CUDA's compiler unrolls short loops unasked. In code that is unrolled already, their folds take it minutes."""
    done: Body = ()
    for stmt in body:
        if isinstance(stmt, For) and stmt.unroll is None and copies > 1:
            folds = copies * sum(map(_folds, walk(stmt.body)))
            stmt = replace(stmt, unroll=1) if folds >= _MANY_FOLDS else stmt
        done += (map_bodies(stmt, partial(_keep_rolled, copies=copies * _copies(stmt))),)
    return done


def count_statements(body: Body) -> int:
    return _count(body, {routine.buffer: routine.body for routine in find(body, Routine)})


def _count(body: Body, routines: dict[Buffer, Body]) -> int:
    count = 0
    for stmt in (stmt for stmt in body if not isinstance(stmt, Routine)):
        inside = routines[stmt.buffer] if isinstance(stmt, Run) else inner(stmt)
        count += len(stmt.network.steps) if isinstance(stmt, Select) else 0
        count += _copies(stmt) * max(_count(inside, routines), 1) + _FOLD_STATEMENTS * _folds(stmt)
    return count


def _copies(stmt: Stmt) -> int:
    """How many copies of its body a statement asks for."""
    if not isinstance(stmt, For) or stmt.unroll is None:
        return 1
    return int(min(stmt.var.extent.ceil_div(stmt.stride).range[1], stmt.unroll or math.inf))


def _folds(stmt: Stmt) -> int:
    return sum(isinstance(atom, Fold) for value in own_indices(stmt) for atom in value.atoms())

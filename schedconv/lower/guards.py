"""Expands borders under the guards that stand over them, and drops the tests that are not needed."""

from ..ir import expr as ir
from ..ir.bounds import Tests, unproven
from ..ir.stmt import Body, If, guarded, inner, map_bodies, map_exprs, own_exprs
from .borders import expand_borders


def settle_guards(body: Body, facts: Tests = ()) -> Body:
    done: Body = ()
    for stmt in body:
        if not isinstance(stmt, If):
            stmt = map_exprs(stmt, lambda root: expand_borders(root, facts))
            done += (map_bodies(stmt, lambda body: settle_guards(body, facts)),)
        elif stmt.optional and _in_bounds(stmt.body, facts):
            done += settle_guards(stmt.body, facts)
        else:
            tests = unproven(stmt.tests, facts)
            sides = settle_guards(stmt.body, facts + tests), settle_guards(stmt.otherwise, facts)
            done += guarded(tests, *sides)
    return done


def _in_bounds(body: Body, facts: Tests) -> bool:
    for stmt in body:
        cells = (cell for root in own_exprs(stmt) for cell in ir.accesses(root, facts))
        if any(unproven(cell.bounds, known) for cell, known in cells) or not _in_bounds(inner(stmt), facts):
            return False
    return True

"""Moves guards off the statements that they must not enclose, and drops the tests that are not needed."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from ...ir import expr as ir
from ...ir.borders import expand_borders
from ...ir.bounds import Predicate, Predicates, strictest, unproven
from ...ir.stmt import Body, If, Naming, Nested, Stmt, guarded, inner, map_bodies, map_exprs, own_exprs, walk


def sink(guard: If, may_enclose: Callable[[Predicate, Stmt], bool]) -> Body:
    """Puts each test round as much of the guard's body as it may enclose."""

    def fit(tests: Predicates, body: Body) -> Predicates:
        return tuple(test for test in tests if all(may_enclose(test, stmt) for stmt in walk(body)))

    def under(tests: Predicates, body: Body) -> Body:
        return (replace(guard, tests=tests, body=body),) if tests and body else body

    def push(tests: Predicates, body: Body) -> Body:
        kept = fit(tests, body)
        if not (rest := tuple(test for test in tests if test not in kept)):
            return under(kept, body)
        done: Body = ()
        for whole, group in groupby(body, lambda stmt: not isinstance(stmt, Naming) and fit(rest, (stmt,)) == rest):
            run = tuple(group)
            done += under(rest, run) if whole else tuple(new for stmt in run for new in into(rest, stmt))
        return under(kept, done)

    def into(tests: Predicates, stmt: Stmt) -> Body:
        own = tuple(test for test in tests if may_enclose(test, stmt) and not isinstance(stmt, Naming))
        return (
            (map_bodies(stmt, lambda body: push(own, body)),)
            if own and isinstance(stmt, Nested)
            else under(own, (stmt,))
        )

    return push(guard.tests, guard.body)


def settle_guards(body: Body, facts: Predicates = ()) -> Body:
    """Drops the tests that are proved or not needed, and expands each border under the guards over it."""
    done: Body = ()
    for stmt in body:
        if not isinstance(stmt, If):
            stmt = map_exprs(stmt, lambda root: expand_borders(root, facts))
            done += (map_bodies(stmt, lambda body: settle_guards(body, facts)),)
        elif stmt.optional and in_bounds(stmt.body, facts):
            done += settle_guards(stmt.body, facts)
        else:
            tests = strictest(unproven(stmt.tests, facts))
            sides = settle_guards(stmt.body, facts + tests), settle_guards(stmt.otherwise, facts)
            done += guarded(tests, *sides)
    return done


def in_bounds(body: Body, facts: Predicates) -> bool:
    for stmt in body:
        elements = (element for root in own_exprs(stmt) for element in ir.accesses(root, facts))
        if any(unproven(element.bounds, known) for element, known in elements) or not in_bounds(inner(stmt), facts):
            return False
    return True

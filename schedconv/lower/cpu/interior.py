"""Takes tests out of a nest: one ahead of it tells whether they all hold, as they do away from borders and tails."""

from collections.abc import Callable
from dataclasses import replace

from ...ir import expr as ir
from ...ir.bounds import Predicate, Predicates, inside, lowest, strictest, unproven
from ...ir.expr import Branch, Expr
from ...ir.index import Atom, Fold, Index, map_operands
from ...ir.regions import Ends, all_values, throughout
from ...ir.stmt import Body, For, If, LetValue, Prefetch, Stmt, guarded, map_bodies, map_exprs, map_indices, walk

_MOST_FACTS = 6  # that a new test is checked against


def interior(body: Body, ends: Ends, matters: Callable[[Predicate, bool], bool]) -> tuple[Predicates, Body]:
    """Tests to make first, and what is left of the statements where those hold.

    They stand for the tests and the borders' folds that `matter`, over the `ends` and all the loops in `body`.
    That function is given a test, and whether it is a fold's.
    """
    counters = [stmt.var for stmt in walk(body) if isinstance(stmt, For)]
    endless = {var for var in counters if not var.extent.fixed}
    endless |= {stmt.symbol for stmt in walk(body) if isinstance(stmt, LetValue)}
    ends = all_values(var for var in counters if var not in endless) | dict(ends)
    taken: list[Predicate] = []
    known: dict[Predicate, bool] = {}

    def holds(*tests: Predicate) -> bool:
        for test in (test for test in tests if test not in known):
            first = throughout(test, ends) if test.symbols.isdisjoint(endless) else None
            facts = strictest(tuple(taken))[-_MOST_FACTS:]
            known[test] = first is not None and lowest(first.gaps[0], facts) <= 0
            taken.extend([first] if first and known[test] else [])
        return all(known[test] for test in tests)

    def left(tests: Predicates) -> Predicates:
        return tuple(test for test in tests if not (matters(test, False) and holds(test)))

    def unfolded(atom: Atom) -> Index:
        if isinstance(atom, Fold):
            tests = inside(position := straight(atom.index), atom.extent)
            if matters(tests[0], True) and holds(*tests):
                return position
        return map_operands(atom, straight)

    def straight(value: Index) -> Index:
        return value.rebuild(unfolded) if any(isinstance(atom, Fold) for atom in value.atoms()) else value

    def chosen(node: Expr) -> Expr:
        return ir.branch(left(node.tests), node.then, node.otherwise) if isinstance(node, Branch) else node

    def visit(body: Body) -> Body:
        done: Body = ()
        for stmt in body:
            stmt = map_exprs(map_indices(stmt, straight), lambda root: ir.rewrite(root, chosen))
            if isinstance(stmt, If):
                tests = left(stmt.tests)
                done += guarded(tests, visit(stmt.body), visit(stmt.otherwise) if tests else ())
            else:
                done += (map_bodies(stmt, visit),)
        return done

    inner = visit(body)
    return strictest(unproven(taken)), inner


def rolled(body: Body) -> Body:
    """The statements with no loop unrolled and no prefetch, for a path that is seldom taken."""
    kept = (stmt for stmt in body if not _only_prefetches(stmt))
    return tuple(map_bodies(replace(stmt, unroll=None) if isinstance(stmt, For) else stmt, rolled) for stmt in kept)


def _only_prefetches(stmt: Stmt) -> bool:
    return isinstance(stmt, Prefetch) or (isinstance(stmt, For) and all(map(_only_prefetches, stmt.body)))

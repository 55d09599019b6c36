"""The places in a kernel where a stage can be filled, and the reads under them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace

from ...ir import expr as ir
from ...ir.bounds import Predicates
from ...ir.expr import Access, Buffer, Expr
from ...ir.index import Var
from ...ir.stmt import Body, For, If, MatrixProduct, Nested, Section, Stmt, Store, Team, ThreadFor, inner, map_bodies
from .operands import without_zeros


@dataclass(frozen=True)
class Site:
    """The body of a loop of the nest that computes `nest`; with no loop, the start of that nest."""

    nest: Buffer
    loop: Var | None


@dataclass(frozen=True)
class Scope:
    """Who shares a stage: its memory, and the thread loop at each value of which there is a copy."""

    space: str
    per: str | None = None


@dataclass(frozen=True)
class Context:
    """What surrounds a statement."""

    nest: Buffer
    counters: tuple[Var, ...]  # of the blocks and the serial loops
    threads: tuple[Var, ...] = ()
    facts: Predicates = ()
    depth: int = 0
    team: Team | None = None  # that runs the nest
    loop: Var | None = None  # if a stage here is filled at the head of this loop's body

    def within(self, stmt: Stmt) -> Context:
        match stmt:
            case If():
                return replace(self, facts=self.facts + stmt.tests, loop=None)
            case For():
                return replace(self, counters=(*self.counters, stmt.var), depth=self.depth + 1, loop=stmt.var)
            case ThreadFor():
                return replace(self, threads=stmt.vars, depth=self.depth + 1, loop=None)
            case Section(computes=Buffer() as nest):
                loop = self.loop if nest.space == "shared" else None
                return replace(self, nest=nest, depth=self.depth + 1, team=stmt.team, loop=loop)
        return self

    def per_choices(self) -> list[str]:
        """The loops that `per=` may name here. Inside a team's Func, a stage belongs to that team."""
        return [var.name for var in (self.team.vars[-1:] if self.team else self.threads)]

    def team_for(self, scope: Scope) -> Team | None:
        if scope.per is None or self.team:
            return self.team
        end = self.per_choices().index(scope.per) + 1
        return Team(self.threads[:end], math.prod(var.extent.const for var in self.threads[end:]))

    def outer(self, scope: Scope) -> set[Var]:
        """The counters that stand still while a stage is in use."""
        if scope.space == "global":
            return set()
        team = self.team_for(scope)
        return {*self.counters, *(team.vars if team else ()), *(self.threads if scope.space == "registers" else ())}


def site_of(stmt: Stmt, context: Context, scope: Scope, named: Mapping[Var, str]) -> Site | None:
    """The site that a statement is, if it is one.

    `context` is the one within `stmt`. A nest starts outside its threads, but for a stage of only some, inside.
    """
    if scope.per is not None and scope.per not in context.per_choices():
        return None
    if isinstance(stmt, For):
        return Site(context.nest, stmt.var) if stmt.var in named else None
    of_some = scope.space == "registers" or (scope.per is not None and not context.team)
    in_threads = of_some and context.nest.space != "registers"
    return Site(context.nest, None) if isinstance(stmt, ThreadFor if in_threads else Section) else None


def _leads_to(stmt: Stmt, wanted: Set[Buffer]) -> bool:
    """Whether it is part of a Func's nest, and holds a read of those buffers."""
    is_copy = isinstance(stmt, Section) and stmt.computes is None
    return isinstance(stmt, Nested) and not is_copy and not wanted.isdisjoint(stmt.buffers)


def find_sites(
    body: Body, context: Context, scope: Scope, named: Mapping[Var, str], wanted: Set[Buffer]
) -> list[tuple[Site, Body, Context]]:
    """The sites over reads of the `wanted` buffers, outer ones first. A loop that updates and stores comes twice."""
    found = []
    for stmt in body:
        if _leads_to(stmt, wanted):
            within = context.within(stmt)
            if site := site_of(stmt, within, scope, named):
                found.append((site, inner(stmt), within))
            found += find_sites(inner(stmt), within, scope, named, wanted)
    return found


def edit_site(
    body: Body, context: Context, scope: Scope, site: Site, wanted: Set[Buffer], change: Callable[[Body, Context], Body]
) -> Body:
    done = []
    for stmt in body:
        if isinstance(stmt, Nested) and _leads_to(stmt, wanted):
            within = context.within(stmt)
            here = site_of(stmt, within, scope, {site.loop: ""} if site.loop else {}) == site
            new = change(stmt.body, within) if here else edit_site(stmt.body, within, scope, site, wanted, change)
            stmt = replace(stmt, body=new)
        done.append(stmt)
    return tuple(done)


def reads_in(
    body: Body, facts: Predicates, space: str, team: Team | None, wanted: Set[Buffer]
) -> list[tuple[Access, Predicates]]:
    """The reads that a stage could serve. That of a thread or a team does not reach into another phase's threads."""
    found = []
    for stmt in body:
        elsewhere = isinstance(stmt, ThreadFor) and (space == "registers" or team not in (None, stmt.team))
        if isinstance(stmt, Store | MatrixProduct):
            roots = (
                [(stmt.value, ())] if isinstance(stmt, Store) else [(o.value, o.live + o.wanted) for o in stmt.operands]
            )
            uses = (use for root, tests in roots for use in ir.accesses(root, facts + tests))
            found += [use for use in uses if use[0].buffer in wanted and not use[0].direct]
        elif _leads_to(stmt, wanted) and not elsewhere:
            found += reads_in(inner(stmt), facts + (stmt.tests if isinstance(stmt, If) else ()), space, team, wanted)
    return found


def redirect(body: Body, source: Buffer, new: Mapping[Access, Expr], zeroed: Predicates) -> Body:
    """The new reads give zero where a test of `zeroed` fails."""

    def changed(root: Expr) -> Expr:
        return ir.rewrite(root, lambda node: new.get(node, node) if isinstance(node, Access) else node)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return replace(stmt, value=changed(stmt.value))
        if isinstance(stmt, MatrixProduct):
            operands = (without_zeros(o, zeroed) if o.value in new else o for o in stmt.operands)
            return replace(stmt, operands=tuple(replace(o, value=changed(o.value)) for o in operands))
        return map_bodies(stmt, lambda body: tuple(map(visit, body))) if _leads_to(stmt, {source}) else stmt

    return tuple(map(visit, body))

"""The places in a kernel where a stage can be filled, and the reads under them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..ir import expr as ir
from ..ir.bounds import Tests
from ..ir.expr import Access, Buffer, Expr
from ..ir.index import Var
from ..ir.stmt import Body, Deal, For, If, Section, Stmt, Store, inner, map_bodies


@dataclass(frozen=True)
class Site:
    """The body of a loop of the nest that computes `nest`; with no loop, the start of that nest."""

    nest: Buffer
    loop: Var | None


@dataclass(frozen=True)
class Context:
    """What surrounds a statement."""

    nest: Buffer
    counters: tuple[Var, ...]  # of the blocks and the serial loops
    threads: tuple[Var, ...] = ()
    facts: Tests = ()
    depth: int = 0

    def within(self, stmt: Stmt) -> Context:
        match stmt:
            case If():
                return replace(self, facts=self.facts + stmt.tests)
            case For():
                return replace(self, counters=(*self.counters, stmt.var), depth=self.depth + 1)
            case Deal():
                return replace(self, threads=stmt.vars, depth=self.depth + 1)
            case Section(computes=Buffer() as nest):
                return replace(self, nest=nest, depth=self.depth + 1)
        return self

    def outer(self, space: str) -> set[Var]:
        """The counters that stand still while a stage in `space` is in use."""
        return {*self.counters, *(self.threads if space == "registers" else ())}


def site_of(stmt: Stmt, context: Context, space: str, named: Mapping[Var, str]) -> Site | None:
    """`context` is the one within `stmt`. A nest starts outside its threads, but for registers, inside."""
    if isinstance(stmt, For):
        return Site(context.nest, stmt.var) if stmt.var in named else None
    in_threads = space == "registers" and context.nest.space != "registers"
    return Site(context.nest, None) if isinstance(stmt, Deal if in_threads else Section) else None


def _is_copy(stmt: Stmt) -> bool:
    return isinstance(stmt, Section) and stmt.computes is None


def find_sites(
    body: Body, context: Context, space: str, named: Mapping[Var, str]
) -> Iterator[tuple[Site, Body, Context]]:
    """Outer sites first. A loop that both updates and stores comes twice."""
    for stmt in body:
        if not _is_copy(stmt):
            within = context.within(stmt)
            if site := site_of(stmt, within, space, named):
                yield site, inner(stmt), within
            yield from find_sites(inner(stmt), within, space, named)


def edit_site(body: Body, context: Context, space: str, site: Site, change: Callable[[Body, Context], Body]) -> Body:
    def visit(stmt: Stmt) -> Stmt:
        within = context.within(stmt)
        if _is_copy(stmt):
            return stmt
        if site_of(stmt, within, space, {site.loop: ""} if site.loop else {}) == site:
            return map_bodies(stmt, lambda body: change(body, within))
        return map_bodies(stmt, lambda body: edit_site(body, within, space, site, change))

    return tuple(map(visit, body))


def reads_in(body: Body, facts: Tests, space: str) -> Iterator[tuple[Access, Tests]]:
    """The reads that a stage in `space` could serve. Registers do not reach into another phase's threads."""
    for stmt in body:
        if isinstance(stmt, Store):
            yield from ((read, known) for read, known in ir.accesses(stmt.value, facts) if not read.direct)
        elif not (isinstance(stmt, Deal) and space == "registers"):
            yield from reads_in(inner(stmt), facts + (stmt.tests if isinstance(stmt, If) else ()), space)


def redirect(body: Body, new: Mapping[Expr, Expr]) -> Body:
    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return Store(stmt.target, ir.rewrite(stmt.value, lambda node: new.get(node, node)))
        return map_bodies(stmt, lambda body: redirect(body, new))

    return tuple(map(visit, body))

"""Makes the statements read well: names the indices that recur, and removes what does nothing."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import takewhile

from ...ir.index import Atom, Div, Fold, Index, Mod, Name, Symbol, index
from ...ir.stmt import (
    Alias,
    Body,
    Declare,
    For,
    If,
    Let,
    LetValue,
    Section,
    Stmt,
    Store,
    ThreadFor,
    find,
    map_bodies,
    map_indices,
    own_indices,
    transform,
    walk,
)


def label_phases(body: Body) -> Body:
    """Moves a nest's comment down past the stages that were put in before its threads start."""

    def visit(stmt: Stmt) -> Body:
        if not (isinstance(stmt, Section) and stmt.computes and stmt.computes.space != "registers"):
            return (stmt,)
        start = next(n for n, part in enumerate(stmt.body) if isinstance(part, ThreadFor))
        before = tuple(part for part in stmt.body[:start] if not isinstance(part, Alias))
        return *before, replace(stmt, body=tuple(part for part in stmt.body if part not in before))

    return transform(body, visit)


def simplify(body: Body) -> Body:
    def visit(stmt: Stmt) -> Body:
        match stmt:
            case For(var) if var.extent.fixed and 0 < var.extent.const <= var.step and stmt.start == 0:
                return stmt.body  # the algebra has made its counter 0 already
            case If(_, (), ()):
                return ()
            case If(tests, (If(more, body, ()),), ()):
                return (If(tests + more, body),)
            case Let(symbol) if index(symbol).fixed:
                return ()
        return (stmt,)

    return _merge_guards(_declared_late(transform(body, visit)))


def _declared_late(body: Body) -> Body:
    """Declares a variable with its first value, where only declarations stand between the two."""
    done: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, Store) and not stmt.target.indices:
            before = takewhile(lambda each: isinstance(each, Declare | LetValue), reversed(done))
            buffer = stmt.target.buffer
            if bare := [
                each for each in before if isinstance(each, Declare) and (each.buffer, each.value) == (buffer, None)
            ]:
                done.remove(bare[0])
                stmt = Declare(buffer, stmt.value)
        done.append(map_bodies(stmt, _declared_late))
    return tuple(done)


def _merge_guards(body: Body) -> Body:
    done: list[Stmt] = []
    for stmt in body:
        last = done[-1] if done else None
        if isinstance(stmt, If) and isinstance(last, If) and stmt.tests == last.tests:
            done[-1] = If(stmt.tests, last.body + stmt.body, last.otherwise + stmt.otherwise)
        else:
            done.append(stmt)
    return tuple(map_bodies(stmt, _merge_guards) for stmt in done)


def declare_under_comments(body: Body) -> Body:
    """Moves a window's declaration under the comment on what fills it."""
    done: list[Stmt] = []
    for stmt in body:
        stmt = map_bodies(stmt, declare_under_comments)
        if isinstance(stmt, Section) and done and isinstance(window := done[-1], Declare) and window.value is None:
            stmt = replace(stmt, body=(done.pop(), *stmt.body))
        done.append(stmt)
    return tuple(done)


def name_indices(body: Body) -> Body:
    """An alias earns its line by being used twice, or by keeping a fold out of a longer index."""
    offered = (alias for alias in find(body, Alias) if not (alias.value.fixed or isinstance(alias.value.atom, Symbol)))
    names = {alias: Name(alias.name, alias.value.range) for alias in offered}
    uses = _uses(_use_names(body, names, ()))
    earned = {alias: name for alias, name in names.items() if uses[name] > 1 or isinstance(alias.value.atom, Fold)}
    return _without_unused(_use_names(body, earned, ()))


def _without_unused(body: Body) -> Body:
    uses = _uses(body)
    unused = {stmt for stmt in find(body, Let) if not uses[stmt.symbol]}
    return _without_unused(transform(body, lambda stmt: () if stmt in unused else (stmt,))) if unused else body


def _uses(body: Body) -> Counter[Symbol]:
    return Counter(symbol for stmt in walk(body) for value in own_indices(stmt) for symbol in value.symbols)


def _use_names(body: Body, names: dict[Alias, Name], known: tuple[tuple[Name, Index], ...]) -> Body:
    done: list[Stmt] = []
    for stmt in body:
        if not isinstance(stmt, Alias):
            stmt = map_indices(stmt, partial(_shorten, known=known))
            done.append(map_bodies(stmt, partial(_use_names, names=names, known=known)))
        elif stmt in names and all(value != stmt.value for _, value in known):
            done.append(Let(names[stmt], _shorten(stmt.value, known)))
            known += ((names[stmt], stmt.value),)
    return tuple(done)


def _shorten(value: Index, known: tuple[tuple[Name, Index], ...]) -> Index:
    """Builds indices directly: the algebra would undo the naming."""
    terms: dict[Atom, int] = {}
    known = tuple(each for each in known if not each[1].symbols.isdisjoint(value.symbols))
    while found := [(name, part, times) for name, part in known if (times := value.multiple_of(part))]:
        longest = max((part.terms for _, part, _ in found), key=len)
        alike = [(name, part, times) for name, part, times in found if part.terms == longest]
        name, part, times = min(alike, key=lambda match: abs(value.const - match[2] * match[1].const))
        terms[name] = times
        rest = {atom: factor for atom, factor in value.terms.items() if atom not in part.terms}
        value = Index(rest, value.const - times * part.const)
    for atom, factor in value.terms.items():
        if isinstance(atom, Div | Mod | Fold):
            atom = replace(atom, index=_shorten(atom.index, known))
        terms[atom] = factor
    return Index(terms, value.const)

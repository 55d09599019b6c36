"""Makes the statements read well: names the indices that recur, and removes what does nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import TypeAlias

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
    inner,
    map_bodies,
    map_indices,
    own_indices,
    transform,
    walk,
)

_Known: TypeAlias = tuple[tuple[Name, Index], ...]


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
    """Gives a variable to each alias that is used twice, or that keeps a fold out of a longer index."""
    offered = (alias for alias in find(body, Alias) if not (alias.value.fixed or isinstance(alias.value.atom, Symbol)))
    names = {alias: Name(alias.name, alias.value.range) for alias in offered}
    uses = Counter(symbol for value in _shortened(body, names, ()) for symbol in value.symbols)
    earned = {alias: name for alias, name in names.items() if uses[name] > 1 or isinstance(alias.value.atom, Fold)}
    return _without_unused(_use_names(body, earned, ()))


def _without_unused(body: Body) -> Body:
    uses = Counter(symbol for stmt in walk(body) for value in own_indices(stmt) for symbol in value.symbols)
    lets = find(body, Let)
    while unused := [stmt for stmt in lets if not uses[stmt.symbol]]:
        lets = [stmt for stmt in lets if uses[stmt.symbol]]
        uses.subtract(symbol for stmt in unused for symbol in stmt.value.symbols)
    return transform(body, lambda stmt: () if isinstance(stmt, Let) and not uses[stmt.symbol] else (stmt,))


def _in_scope(body: Body, names: dict[Alias, Name], known: _Known) -> Iterator[tuple[Stmt, _Known]]:
    """Each statement with the names that it may use. An alias that brings a new name comes as its `Let`."""
    for stmt in body:
        if not isinstance(stmt, Alias):
            yield stmt, known
        elif stmt in names and all(value != stmt.value for _, value in known):
            yield Let(names[stmt], stmt.value), known
            known += ((names[stmt], stmt.value),)


def _shortened(body: Body, names: dict[Alias, Name], outer: _Known) -> Iterator[Index]:
    """The indices as `_use_names` would leave them, with no statement made anew."""
    for stmt, known in _in_scope(body, names, outer):
        values = (stmt.start,) if isinstance(stmt, For) else own_indices(stmt)  # a counter keeps its extent
        yield from (_shorten(value, known) for value in (values if known else ()))
        for side in (stmt.body, stmt.otherwise) if isinstance(stmt, If) else (inner(stmt),):
            yield from _shortened(side, names, known)


def _use_names(body: Body, names: dict[Alias, Name], outer: _Known) -> Body:
    done: list[Stmt] = []
    for stmt, known in _in_scope(body, names, outer):
        stmt = map_indices(stmt, partial(_shorten, known=known)) if known else stmt
        done.append(map_bodies(stmt, partial(_use_names, names=names, outer=known)))
    return tuple(done)


def _shorten(value: Index, known: _Known) -> Index:
    """The index in terms of the names. It is built directly, since the algebra would undo the naming."""
    if not (known := tuple(each for each in known if each[1].symbols <= value.symbols)):
        return value
    terms: dict[Atom, int] = {}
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

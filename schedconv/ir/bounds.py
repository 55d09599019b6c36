"""Predicates on indices, and the bounds that follow from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

from .index import Atom, Div, Fold, Index, IndexLike, Mod, Symbol, Var, floor_div, index

# Each fact can double the search, and more than this many are never needed together.
_DEPTH = 4
_STEPS = 2048  # of one search. Giving up leaves a looser bound, which is still true.


@dataclass(frozen=True)
class Predicate:
    left: Index
    relation: Literal["<", "<=", "=="]
    right: Index

    @cached_property
    def gaps(self) -> tuple[Index, ...]:
        """Indices that are all at most zero exactly when the test holds."""
        gap = self.left - self.right
        return (gap + 1,) if self.relation == "<" else (gap,) if self.relation == "<=" else (gap, -gap)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.left.symbols | self.right.symbols

    def map(self, change: Callable[[Index], Index]) -> Predicate:
        return Predicate(change(self.left), self.relation, change(self.right))

    def substitute(self, values: Mapping[Any, IndexLike]) -> Predicate:
        return self.map(lambda side: side.substitute(values))

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        left, right = self.left.evaluate(values), self.right.evaluate(values)
        return left < right if self.relation == "<" else left <= right if self.relation == "<=" else left == right


Predicates: TypeAlias = tuple[Predicate, ...]


def less(left: IndexLike, right: IndexLike) -> Predicate:
    return Predicate(index(left), "<", index(right))


def at_most(left: IndexLike, right: IndexLike) -> Predicate:
    return Predicate(index(left), "<=", index(right))


def equal(left: IndexLike, right: IndexLike) -> Predicate:
    return Predicate(index(left), "==", index(right))


def inside(position: IndexLike, extent: IndexLike) -> Predicates:
    return at_most(0, position), less(position, extent)


def unproven(tests: Iterable[Predicate], facts: Sequence[Predicate] = ()) -> Predicates:
    """The predicates that may fail where the facts hold, each once."""
    return tuple(test for test in dict.fromkeys(tests) if not proves(test, facts))


def strictest(tests: Predicates) -> Predicates:
    """The predicates, with only the strictest of any that differ by a constant, as `f < 8` and `f < 40` do."""
    kept: dict[object, Predicate] = {}
    for test in tests:
        gap = test.gaps[0]
        key = test if test.relation == "==" else gap - gap.const
        if key not in kept or gap.const > kept[key].gaps[0].const:
            kept[key] = test
    return tuple(kept.values())


def proves(test: Predicate, facts: Sequence[Predicate] = ()) -> bool:
    return all(highest(gap, facts, enough=0) <= 0 for gap in test.gaps)


def lowest(value: Index, facts: Sequence[Predicate] = ()) -> float:
    return -highest(-value, facts)


def highest(value: Index, facts: Sequence[Predicate] = (), enough: float = -math.inf) -> float:
    """An upper bound of `value` where the facts hold. The search stops at one as low as `enough`."""
    if value.range[1] <= enough or value.fixed:
        return value.range[1]
    return _highest(tuple(value.terms.items()), tuple(facts), enough - value.const) + value.const


@lru_cache(maxsize=1024)
def _highest(terms: tuple[tuple[Atom, int], ...], facts: Predicates, enough: float) -> float:
    """The taps of a stencil differ only by constants, so they share one search."""
    gaps = [gap for fact in facts for gap in fact.gaps]
    return _search(Index(dict(terms)), gaps, frozenset(), enough, _DEPTH, iter(range(_STEPS, 0, -1)))


def _search(
    value: Index, gaps: list[Index], seen: frozenset[Atom], enough: float, depth: int, steps: Iterator[int]
) -> float:
    """Cancels one atom at a time against a gap, as in Fourier-Motzkin elimination."""
    best = value.range[1]
    if best <= enough or not depth:
        return best
    gaps = [gap for atom in value.terms if atom not in seen for gap in _own_gaps(atom)] + gaps
    seen = seen.union(value.terms)
    for position, gap in enumerate(gaps):
        shared = next((atom for atom, factor in gap.terms.items() if factor * value.terms.get(atom, 0) > 0), None)
        if shared is not None and next(steps, 0):
            scale = abs(gap.terms[shared])
            rest = value * scale - gap * abs(value.terms[shared])
            bound = _search(rest, gaps[position + 1 :], seen, enough * scale, depth - 1, steps)
            best = min(best, floor_div(bound, scale))
            if best <= enough:
                break
    return best


def _own_gaps(atom: Atom) -> list[Index]:
    """What an atom's definition says beyond its constant range."""
    match atom:
        case Var(_, limit) | Mod(_, limit) | Fold(_, _, limit) if not limit.fixed:
            return [index(atom) - limit + 1]
        case Div(value, divisor, exact=False) if divisor.fixed:
            rounded = index(atom) * divisor
            return [rounded - value, value - rounded - divisor + 1]
    return []

"""Index algebra: sums of multiples of atoms, each with a range and an alignment."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

Range: TypeAlias = tuple[float, float]  # inclusive; whole numbers, or infinite


@dataclass(frozen=True)
class Size:
    """A length known only at the call."""

    name: str


@dataclass(frozen=True, eq=False)
class Var:
    """An axis or a loop counter: a multiple of `step`, from 0 up to but not including `extent`.

    One that is `looked_up` takes its value from data, and no loop runs over it.
    """

    name: str
    extent: Index
    step: int = 1
    reduces: bool = False
    looked_up: bool = False


@dataclass(frozen=True, eq=False)
class Name:
    """Stands for an index in printed code."""

    name: str
    range: Range


@dataclass(frozen=True, eq=False)
class LaneCount(Name):
    """How many elements of this size a CPU's vector holds, up to the end of its range. The C compiler fills it in."""

    itemsize: int


@dataclass(frozen=True)
class Div:
    """Floor division by a positive divisor. `exact`: wherever the value matters, there is no remainder."""

    index: Index
    divisor: Index
    exact: bool = False


@dataclass(frozen=True)
class Mod:
    index: Index
    divisor: Index

    @cached_property
    def rounded(self) -> tuple[Index, ...]:
        """What, added to this remainder, gives the index back: in each form that the quotient may have."""
        quotients = [self.index // self.divisor]
        for atom, factor in self.index.terms.items():  # (a + b // p) // q is (a * p + b) // (p * q)
            if factor == 1 and isinstance(atom, Div) and atom.divisor.fixed and self.divisor.fixed and not atom.exact:
                others = _sum(self.index, Index({atom: 1}), -1)
                quotients.append((others * atom.divisor + atom.index) // (atom.divisor * self.divisor))
        return tuple(quotient * self.divisor for quotient in dict.fromkeys(quotients))


@dataclass(frozen=True)
class Fold:
    """A coordinate brought back inside an axis by a border mode."""

    mode: str
    index: Index
    extent: Index


@dataclass(frozen=True, eq=False)
class Product:
    factors: tuple[Atom, ...]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Product) and Counter(self.factors) == Counter(other.factors)

    def __hash__(self) -> int:
        return hash(frozenset(self.factors))


Symbol: TypeAlias = Size | Var | Name
Atom: TypeAlias = Symbol | Div | Mod | Fold | Product


class Index:
    """`sum(coefficient * atom) + const`, kept in a normal form so that equal values mostly compare equal."""

    def __init__(self, terms: Mapping[Atom, int], const: int = 0) -> None:
        # A plain copy spares hashing the atoms again.
        self.terms = dict(terms) if all(terms.values()) else {atom: n for atom, n in terms.items() if n}
        self.const = const

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return not self.terms and self.const == other
        return isinstance(other, Index) and self.const == other.const and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.const)  # without the cached hash, which holds identities

    @cached_property
    def _hash(self) -> int:
        return hash((frozenset(self.terms.items()), self.const)) if self.terms else hash(self.const)

    def __add__(self, other: IndexLike) -> Index:
        return _recombine(_sum(self, index(other), 1))

    def __sub__(self, other: IndexLike) -> Index:
        return _recombine(_sum(self, index(other), -1))

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: IndexLike) -> Index:
        other = index(other)
        if not self.terms and other.terms:
            return other * self
        result = Index({a: c * other.const for a, c in self.terms.items()}, self.const * other.const)
        for right, scale in other.terms.items():
            products: dict[Atom, int] = {Product(factors(a) + factors(right)): c for a, c in self.terms.items()}
            result = _sum(result, Index(products | {right: self.const}), scale)
        return _recombine(result)

    def __floordiv__(self, other: IndexLike) -> Index:
        return _divide(self, index(other))[0]

    def __mod__(self, other: IndexLike) -> Index:
        return _divide(self, index(other))[1]

    def ceil_div(self, divisor: int) -> Index:
        return (self + (divisor - 1)) // divisor

    @property
    def fixed(self) -> bool:
        return not self.terms

    @property
    def atom(self) -> Atom | None:
        """The atom, if the index is nothing more."""
        if not self.const and list(self.terms.values()) == [1]:
            return next(iter(self.terms))
        return None

    @cached_property
    def range(self) -> Range:
        low: float = self.const
        high: float = self.const
        for atom, factor in self.terms.items():
            ends = [factor * end for end in _range(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def stride(self) -> int:
        """The step between the index's values, which are `const` plus its multiples; 0 for a constant."""
        return math.gcd(*(factor * step(atom) for atom, factor in self.terms.items()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for atom in self.terms:
            if isinstance(atom, Symbol):
                found.add(atom)
            else:
                found.update(*(operand.symbols for operand in operands(atom)))
        return frozenset(found)

    @cached_property
    def has_data(self) -> bool:
        return any(isinstance(symbol, Var) and symbol.looked_up for symbol in self.symbols)

    @cached_property
    def length(self) -> int:
        """How many atoms it takes to write, nested ones too."""
        return len(self.terms) + sum(operand.length for atom in self.terms for operand in operands(atom))

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones too."""
        for atom in self.terms:
            yield atom
            for operand in operands(atom):
                yield from operand.atoms()

    def multiple_of(self, part: Index) -> int:
        """How many times all the terms of `part` stand among these terms; 0 if they do not."""
        if not part.terms:
            return 0
        first, factor = next(iter(part.terms.items()))
        times = self.terms.get(first, 0) // factor
        return times if all(self.terms.get(a, 0) == c * times for a, c in part.terms.items()) else 0

    def rebuild(self, change: Callable[[Atom], IndexLike]) -> Index:
        result = index(self.const)
        for atom, factor in self.terms.items():
            result = _sum(result, index(change(atom)), factor)
        return _recombine(result)

    def substitute(self, values: Mapping[Any, IndexLike]) -> Index:
        if self.symbols.isdisjoint(values):
            return self
        return self.rebuild(
            lambda atom: values[atom] if atom in values else map_operands(atom, lambda i: i.substitute(values))
        )

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value for symbols given as integers or NumPy arrays."""
        total, arrays = self.const, None  # the integers are added up first, which costs no pass over an array
        for atom, factor in self.terms.items():
            value = values[atom] if type(atom) is Var else _evaluate(atom, values)
            value = value if factor == 1 else factor * value
            if type(value) is int:
                total += value
            else:
                arrays = value if arrays is None else arrays + value
        return total if arrays is None else arrays + total


IndexLike: TypeAlias = Index | Atom | int


def index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, int):
        return Index({}, value)
    low, high = _range(value)
    return Index({}, int(low)) if low == high else Index({value: 1})


def product(values: Iterable[IndexLike]) -> Index:
    result = index(1)
    for value in values:
        result *= value
    return result


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major address of an element."""
    address = index(0)
    for position, extent in zip(indices, shape):
        address = address * extent + position
    return address


def unflatten(address: Index, shape: Sequence[IndexLike]) -> list[Index]:
    """The element at a row-major address. The first coordinate is not wrapped."""
    indices: list[Index] = []
    for extent in reversed(shape[1:]):
        indices.insert(0, address % extent)
        address //= extent
    return [address, *indices] if shape else []


def exact_div(value: Index, divisor: int) -> Index:
    return value if divisor == 1 else index(Div(value, index(divisor), exact=True))


def inexact(value: Index) -> Index:
    """The index with no promise that its divisions are exact, for use outside the test that keeps it."""
    if not any(isinstance(atom, Div) and atom.exact for atom in value.atoms()):
        return value
    return value.rebuild(
        lambda atom: map_operands(replace(atom, exact=False) if isinstance(atom, Div) else atom, inexact)
    )


def fold(mode: str, position: Index, extent: Index) -> Index:
    if position.fixed and extent.fixed and extent.const:
        return index(int(fold_values(mode, position.const, extent.const)))
    if position.range[0] >= 0 and position.range[1] < extent.range[0]:
        return position
    return index(Fold(mode, unwrapped(position, extent) if mode == "wrap" else position, extent))


def unwrapped(position: Index, extent: Index) -> Index:
    """An index that wraps round this extent to the same place, with no term that is wrapped round it already."""
    inner = [atom for atom in position.terms if isinstance(atom, Fold) and (atom.mode, atom.extent) == ("wrap", extent)]
    for atom in inner:
        position += (atom.index - atom) * position.terms[atom]
    return position


def fold_values(mode: str, position: Any, extent: int) -> Any:
    """The meaning of the border modes, folding as often as needed."""
    if mode == "nearest":
        return np.clip(position, 0, extent - 1)
    if mode == "wrap":
        return position % extent
    if mode == "reflect":
        position = position % (2 * extent)
        return np.minimum(position, 2 * extent - 1 - position)
    period = max(2 * extent - 2, 1)
    return np.minimum(position % period, -position % period)


def factors(atom: Atom) -> tuple[Atom, ...]:
    return atom.factors if isinstance(atom, Product) else (atom,)


def step(atom: Atom) -> int:
    if isinstance(atom, Div) and atom.exact and (whole := atom.index.atom) and step(whole) % atom.divisor.const == 0:
        return step(whole) // atom.divisor.const
    return math.prod(factor.step for factor in factors(atom) if isinstance(factor, Var))


def operands(atom: Atom) -> tuple[Index, ...]:
    match atom:
        case Div(left, right) | Mod(left, right) | Fold(_, left, right):
            return left, right
        case Product(parts):
            return tuple(Index({part: 1}) for part in parts)
    return ()


def map_operands(atom: Atom, change: Callable[[Index], Index]) -> Index:
    """The atom made anew, and simplified, from changed operands."""
    match atom:
        case Div(left, right, exact=True):
            return exact_div(change(left), right.const)
        case Div(left, right):
            return change(left) // change(right)
        case Mod(left, right):
            return change(left) % change(right)
        case Fold(mode, left, right):
            return fold(mode, change(left), change(right))
        case Product():
            return product(map(change, operands(atom)))
    return index(atom)


def _sum(left: Index, right: Index, scale: int) -> Index:
    terms = dict(left.terms)
    for atom, factor in right.terms.items():
        terms[atom] = terms.get(atom, 0) + factor * scale
    return Index(terms, left.const + right.const * scale)


def _recombine(total: Index) -> Index:
    """Undoes divisions: `f // p * p + f % p` is `f`, and so is `f // p * p` if the division is exact."""
    for atom, factor in total.terms.items():
        if isinstance(atom, Mod):
            for rounded in (each for each in atom.rounded if total.multiple_of(each) == factor):
                parts = _sum(rounded, Index({atom: 1}), 1)
                return _recombine(_sum(_sum(total, parts, -factor), atom.index, factor))
        if isinstance(atom, Div) and isinstance(whole := atom.index.atom, Mod) and atom.divisor.fixed:
            # The remainder of a remainder has been shortened, and no longer names what was divided.
            short, size = Mod(whole.index, atom.divisor), atom.divisor.const
            if whole.divisor % size == 0 and total.terms.get(short, 0) * size == factor:
                parts = Index({atom: size, short: 1, whole: -1})
                return _recombine(_sum(total, parts, -factor // size))
        if isinstance(atom, Div) and atom.exact and factor % atom.divisor.const == 0:
            rest = _sum(total, Index({atom: 1}), -factor)
            return _recombine(_sum(rest, atom.index, factor // atom.divisor.const))
    return total


def _part(value: Index, size: int) -> tuple[Index, Index]:
    """Splits an index, term by term, so that `value == whole * size + rest`."""
    whole: dict[Atom, int] = {}
    rest: dict[Atom, int] = {}
    for atom, factor in value.terms.items():
        shared = math.gcd(factor, size)
        if shared == size:
            whole[atom] = factor // size
        elif factor * step(atom) % size == 0:
            whole[Div(Index({atom: 1}), index(size // shared), exact=True)] = factor // shared
        else:
            rest[atom] = factor
    return Index(whole, value.const // size), Index(rest, value.const % size)


def _divide(value: Index, divisor: Index) -> tuple[Index, Index]:
    if value == 0 or divisor == 0:  # a zero divisor is the extent of a loop that never runs
        return index(0), index(0)
    if not divisor.fixed:
        return index(Div(value, divisor)), index(Mod(value, divisor))
    size = divisor.const
    if size < 0:
        quotient, remainder = _divide(-value, -divisor)
        return quotient, -remainder
    whole, rest = _part(value, size)
    low, high = rest.range
    if math.isfinite(high - low) and low // size == high // size:
        return whole + int(low // size), rest - int(low // size) * size
    # (4 * a + b) // 8 is a // 2 where b < 4.
    for unit in sorted({math.gcd(c * step(a), size) for a, c in rest.terms.items()} - {1}, reverse=True):
        coarse, fine = _part(rest, unit)
        if fine.range[0] >= 0 and fine.range[1] < unit:
            quotient, remainder = _divide(coarse, index(size // unit))
            return whole + quotient, remainder * unit + fine
    quotient, remainder = index(Div(rest, divisor)), index(Mod(rest, divisor))
    inner = Index(rest.terms).atom
    if isinstance(inner, Div) and inner.divisor.fixed and not inner.exact:
        quotient = (inner.index + inner.divisor * rest.const) // (inner.divisor * size)
    if isinstance(inner, Mod) and inner.divisor.fixed and inner.divisor.const % size == 0:
        remainder = (inner.index + rest.const) % size
    return whole + quotient, index(rest.const) if rest.stride % size == 0 else remainder


def floor_div(value: float, divisor: float) -> float:
    """Division of the end of a range, which may be infinite."""
    return value if math.isinf(value) else value // divisor


def _range(atom: Atom) -> Range:
    match atom:
        case Var(_, extent, stride):
            return 0, max(floor_div(extent.range[1] - 1, stride) * stride, 0)
        case Size():
            return 0, math.inf
        case Name():
            return atom.range
        case Div(value, divisor):
            low, high = value.range
            if divisor.fixed:
                return floor_div(low, divisor.const), floor_div(high, divisor.const)
            return min(low, 0), max(high, 0)
        case Mod(_, limit) | Fold(_, _, limit):
            return 0, max(limit.range[1] - 1, 0)
        case Product(parts):
            ends: list[float] = [1]
            for part in parts:
                ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _range(part)]
            return min(ends), max(ends)


def _evaluate(atom: Atom, values: Mapping[Any, Any]) -> Any:
    match atom:
        case Var() | Name() | Size():
            return values[atom]
        case Div(left, right):
            return left.evaluate(values) // right.evaluate(values)
        case Mod(left, right):
            return left.evaluate(values) % right.evaluate(values)
        case Fold(mode, left, right):
            return fold_values(mode, left.evaluate(values), right.evaluate(values))
        case Product(parts):
            return math.prod(_evaluate(part, values) for part in parts)

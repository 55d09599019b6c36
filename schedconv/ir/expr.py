"""Typed expressions, and the buffers that they read.

Expressions share nodes and can be thousands deep, so nodes compare by identity and walks use no recursion.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from .bounds import Predicates, inside
from .index import Index, IndexLike, Range, Var, flatten, index

DType: TypeAlias = np.dtype[Any]
Space: TypeAlias = Literal["global", "shared", "registers", "constant", "parameter", "literal"]
_INT32: DType = np.dtype("int32")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major array. A register buffer belongs to one thread, a shared one to a block.

    With a `swizzle`, each row of that many bytes holds its 16-byte runs in an order that spreads a column over the
    banks. Only the printer and the copy engine need to know: every access goes through the same map.
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    space: Space = "global"
    swizzle: int = 0
    range: Range | None = None  # of an integer Func's values

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        assert all(extent.fixed for extent in self.shape)
        return tuple(extent.const for extent in self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.fixed_shape) * self.dtype.itemsize

    def __getitem__(self, indices: Sequence[IndexLike]) -> Access:
        return Access(self, tuple(map(index, indices)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Known(Buffer):
    """An input whose values are part of the algorithm."""

    bits: bytes = field(repr=False)

    @property
    def values(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.bits, self.dtype).reshape(self.fixed_shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pairs(Buffer):
    """The memory of a complex array, seen as real numbers with one more axis for their parts."""

    whole: Buffer


@dataclass(frozen=True)
class Const:
    """A number, held as bytes so that NaN equals itself and -0.0 differs from 0.0."""

    bits: bytes
    dtype: DType

    @staticmethod
    def of(value: Any, dtype: DType) -> Const:
        return Const(np.array(value, dtype).tobytes(), dtype)

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0]


@dataclass(frozen=True)
class Border:
    modes: tuple[str | None, ...]
    fill: Const


@dataclass(frozen=True, eq=False)
class Access:
    """One element of a buffer. `direct` keeps later stages from serving it."""

    buffer: Buffer
    indices: tuple[Index, ...]
    border: Border | None = None
    direct: bool = False

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def modes(self) -> tuple[str | None, ...]:
        return self.border.modes if self.border else (None,) * len(self.indices)

    @property
    def address(self) -> Index:
        return flatten(self.indices, self.buffer.shape)

    @property
    def bounds(self) -> Predicates:
        """What must hold for the element to exist, on the axes with no border."""
        axes = zip(self.indices, self.buffer.shape, self.modes)
        return tuple(test for position, extent, mode in axes if not mode for test in inside(position, extent))


@dataclass(frozen=True, eq=False)
class IndexValue:
    """An index as a number. It has 64 bits only under a cast to a type that can hold more than 32."""

    index: Index
    dtype: DType = _INT32


@dataclass(frozen=True, eq=False)
class Op:
    """One of `ops.OPS`. Operands have one type, but for the condition of a select."""

    name: str
    operands: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Reduce:
    """The sum, maximum, minimum or rank of a term over some axes.

    A sum may be wider than its term. Lowering then adds in the term's type as far as that cannot overflow. A rank is
    the term at `place` in rising order. With no place its term is a select, and it is the median of those selected.
    """

    op: str
    axes: tuple[Var, ...]
    term: Expr
    dtype: DType
    place: Index | None = None  # of sizes alone


@dataclass(frozen=True, eq=False)
class Branch:
    """A choice by predicates which, unlike a select, evaluates only the side that it takes.

    One that is `only_for_nan` is the term of a sum. Where its tests fail, `then` is zero as well, or else NaN.
    """

    tests: Predicates
    then: Expr
    otherwise: Expr
    dtype: DType
    only_for_nan: bool = False


@dataclass(frozen=True, eq=False)
class Named:
    """A value that gets a variable of this name in the generated code."""

    name: str
    value: Expr
    dtype: DType


@dataclass(frozen=True, eq=False)
class Lookup:
    """A read through data: `value`, with each of `vars` at its int32 in `at`, which no data takes out of range."""

    vars: tuple[Var, ...]
    at: tuple[Expr, ...]
    value: Expr
    dtype: DType


Expr: TypeAlias = Const | Access | IndexValue | Op | Reduce | Branch | Named | Lookup


def branch(tests: Predicates, then: Expr, otherwise: Expr) -> Expr:
    return Branch(tests, then, otherwise, then.dtype) if tests else then


def unguarded(term: Expr) -> Expr:
    """A term that gives the same sum, unless that comes out NaN."""
    return term.then if isinstance(term, Branch) and term.only_for_nan else term


def children(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Op():
            return node.operands
        case Reduce(term=child) | Named(value=child):
            return (child,)
        case Branch():
            return node.then, node.otherwise
        case Lookup():
            return *node.at, node.value
        case Const() | Access() | IndexValue():
            return ()


def strict_children(node: Expr) -> tuple[Expr, ...]:
    """The children that are evaluated exactly once whenever the node is, and with no variable of its own."""
    return () if isinstance(node, Reduce | Branch) else node.at if isinstance(node, Lookup) else children(node)


def lazy_children(node: Expr) -> tuple[Expr, ...]:
    return children(node)[len(strict_children(node)) :]


def with_children(node: Expr, new: Sequence[Expr]) -> Expr:
    match node:
        case Op():
            return Op(node.name, tuple(new), node.dtype)
        case Reduce():
            return replace(node, term=new[0])
        case Named():
            return replace(node, value=new[0])
        case Branch():
            return replace(node, then=new[0], otherwise=new[1])
        case Lookup(at=at):  # which may be given only its strict children
            return replace(node, at=tuple(new[: len(at)]), value=(*new, node.value)[len(at)])
        case Const() | Access() | IndexValue():
            return node


def nodes(root: Expr, below: Callable[[Expr], Sequence[Expr]] = children) -> Iterator[Expr]:
    """Each node once, children first."""
    seen, stack = {root}, [(root, iter(below(root)))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                if more := below(child):
                    stack.append((child, iter(more)))
                    break
                yield child
        else:
            yield stack.pop()[0]


def rewrite(root: Expr, change: Callable[[Expr], Expr], below: Callable[[Expr], Sequence[Expr]] = children) -> Expr:
    """Applies `change` to each node, after its children."""
    done: dict[Expr, Expr] = {}
    for node in nodes(root, below):
        new = [done[child] for child in below(node)]
        done[node] = change(with_children(node, new) if new else node)
    return done[root]


def own_indices(node: Expr) -> tuple[Index, ...]:
    match node:
        case Access():
            return node.indices
        case IndexValue():
            return (node.index,)
        case Branch():
            return tuple(side for test in node.tests for side in (test.left, test.right))
        case Const() | Op() | Reduce() | Named() | Lookup():
            return ()


def map_own_indices(node: Expr, change: Callable[[Index], Index]) -> Expr:
    match node:
        case Access():
            return replace(node, indices=tuple(map(change, node.indices)))
        case IndexValue():
            return replace(node, index=change(node.index))
        case Branch():
            return replace(node, tests=tuple(test.map(change) for test in node.tests))
        case Const() | Op() | Reduce() | Named() | Lookup():
            return node


def map_indices(root: Expr, change: Callable[[Index], Index]) -> Expr:
    return rewrite(root, lambda node: map_own_indices(node, change))


def substitute(root: Expr, values: Mapping[Var, IndexLike]) -> Expr:
    return map_indices(root, lambda position: position.substitute(values))


def fresh_reductions(root: Expr) -> Expr:
    """Gives each reduction axes of its own, so that no substitution can capture them."""

    def visit(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        axes = {axis: Var(axis.name, axis.extent, reduces=True) for axis in node.axes}
        return replace(node, axes=tuple(axes.values()), term=substitute(node.term, axes))

    return rewrite(root, visit)


def free_axes(root: Expr) -> tuple[Var, ...]:
    """The axes that no reduction binds, in order of appearance."""
    found: dict[Expr, dict[Var, None]] = {}
    for node in nodes(root):
        axes = {a: None for position in own_indices(node) for a in position.atoms() if isinstance(a, Var)}
        for child in children(node):
            axes |= found[child]
        found[node] = {a: None for a in axes if not (a.looked_up or (isinstance(node, Reduce) and a in node.axes))}
    return tuple(found[root])


def accesses(root: Expr, facts: Predicates = ()) -> Iterator[tuple[Access, Predicates]]:
    """Each read, with the tests that hold whenever it is made."""
    for node in nodes(root, strict_children):
        match node:
            case Access():
                yield node, facts
            case Reduce(term=inside) | Lookup(value=inside):
                yield from accesses(inside, facts)
            case Branch():
                yield from accesses(node.then, facts + node.tests)
                yield from accesses(node.otherwise, facts)

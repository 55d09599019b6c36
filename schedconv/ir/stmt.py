"""Statements. Each is run by every thread that reaches it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from . import expr
from .bounds import Predicates
from .expr import Access, Buffer, Expr
from .index import Index, IndexLike, Name, Size, Var, flatten, index
from .networks import Network
from .tensor_cores import DEPTH_BYTES, Instruction, Strides

FULLY = 0  # as an unroll count
ZERO = index(0)


@dataclass(frozen=True)
class Team:
    """Each run of `size` threads, which have the same values of the thread loops `vars`. None stands for the block."""

    vars: tuple[Var, ...]
    size: int

    @property
    def count(self) -> int:
        return math.prod(var.extent.const for var in self.vars)

    @property
    def number(self) -> Index:
        return flatten([index(var) for var in self.vars], [var.extent for var in self.vars])


@dataclass(frozen=True, eq=False)
class Let:
    """Gives a symbol an index's value.

    A `uniform` value is the same in all of a warp, and CUDA's compiler is told so.
    """

    symbol: Var | Name
    value: Index
    uniform: bool = False


@dataclass(frozen=True, eq=False)
class LetValue:
    """Gives a variable a value from data, which lies in its range."""

    symbol: Var
    value: Expr


@dataclass(frozen=True, eq=False)
class Declare:
    """Starts the life of a register buffer. `value` goes to every element."""

    buffer: Buffer
    value: Expr | None = None


@dataclass(frozen=True, eq=False)
class Pick:
    """Says which of a shared buffer's copies the statements after it mean."""

    buffer: Buffer
    copy: Index
    copies: int


@dataclass(frozen=True, eq=False)
class Store:
    target: Access
    value: Expr


@dataclass(frozen=True, eq=False)
class Scatter(Store):
    """Brings a term into an element that data chooses: the value is an operation on the target and that term.

    Two lanes may choose one element, and if it is `atomic`, two threads too.
    """

    atomic: bool = False

    @property
    def update(self) -> tuple[str, Expr]:
        assert isinstance(self.value, expr.Op)
        return self.value.name, self.value.operands[1]


@dataclass(frozen=True, eq=False)
class Select:
    """Runs a network of minima and maxima from one row of registers into another. Each access is the first element."""

    target: Access
    source: Access
    network: Network


@dataclass(frozen=True, eq=False)
class Copy:
    """Moves neighbouring elements in one aligned access. An asynchronous copy lands at its thread's `Wait`."""

    target: Access
    source: Access
    elements: int
    asynchronous: bool = False


@dataclass(frozen=True, eq=False)
class TensorMap:
    """Describes to the bulk copy engine a global buffer, seen with `shape`, and the box cut from it."""

    buffer: Buffer
    shape: tuple[Index, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]  # between the box's elements
    swizzle: int = 0


@dataclass(frozen=True, eq=False)
class BulkCopy:
    """One thread asks for a whole box, or for several along the rows. Elements outside the source become zero."""

    target: Buffer
    source: TensorMap
    corner: tuple[Index, ...]
    mbarrier: Buffer
    panels: int = 1


@dataclass(frozen=True, eq=False)
class BulkStore:
    """One thread sends a whole box, or several along the rows. Elements outside the target are left out."""

    source: Buffer
    target: TensorMap
    corner: tuple[Index, ...]
    panels: int = 1


@dataclass(frozen=True)
class StoreWait:
    """Waits until the thread's bulk stores have read their shared buffers."""


@dataclass(frozen=True, eq=False)
class InitMbarrier:
    """Sets up a ring's mbarrier, once. A second element beside it holds its phase.

    Any other is set up by its copy, with a fence that also serves as a `RefillFence`.
    """

    mbarrier: Buffer


@dataclass(frozen=True, eq=False)
class RefillFence:
    """A proxy fence, by the thread that asks for this mbarrier's bulk copies.

    A barrier alone does not keep those copies behind the plain loads and stores that stand before it.
    """

    mbarrier: Buffer


@dataclass(frozen=True)
class Wait:
    """Waits for the bulk copy that reports to `mbarrier`; with none, for the thread's asynchronous copies.

    With `pending`, only for the committed ones, less that many of the latest groups.
    """

    mbarrier: Buffer | None = None
    pending: int | None = None


@dataclass(frozen=True)
class Commit:
    """Closes a group of the thread's asynchronous copies, which may be empty."""


@dataclass(frozen=True, eq=False)
class Barrier:
    """Teams of several warps use the hardware's numbered barriers, from `first` on.

    A team works its number out, for which the block must reserve them all, unless the barrier is `sparing`.
    """

    team: Team | None = None
    first: int = 0
    sparing: bool = False


@dataclass(frozen=True, eq=False)
class Shuffle:
    """Combines a register, by `op`, with that of the thread whose index differs in the bit `distance`."""

    element: Access
    op: str
    distance: int


@dataclass(frozen=True, eq=False)
class LoadMatrices:
    """A warp fills `groups` rows of each thread's fragment, from 8 rows each. A lane's `source` is one run of them."""

    target: Access
    source: Access
    side: int  # which operand it is
    groups: int
    transposed: bool = False  # whether a run holds rows of one term, and not terms of one row


@dataclass(frozen=True, eq=False)
class Mma:
    """One tensor-core instruction.

    Each access is a matrix's first element. In registers, that is the buffer's last two axes. In shared memory it is
    read by descriptor, with those `strides`. Dead rows may then lie past the end of the buffer, as they may for
    `LoadMatrices`.
    """

    instruction: Instruction
    accumulator: Access
    operands: tuple[Access, Access]
    strides: tuple[Strides | None, Strides | None] = (None, None)

    @property
    def described(self) -> list[tuple[Access, Strides, int]]:
        """The first element, the strides and the rows of each operand that is read by descriptor."""
        sides = zip(self.operands, self.strides, (self.instruction.rows, self.instruction.columns))
        return [(first, strides, rows) for first, strides, rows in sides if strides]

    @property
    def described_bytes(self) -> int:
        return sum(rows for _, _, rows in self.described) * DEPTH_BYTES


@dataclass(frozen=True, eq=False)
class Transpose:
    """The lanes of a warp trade accumulators, so that each 8 x 8 block of every matrix in this buffer is transposed."""

    accumulator: Buffer


@dataclass(frozen=True, eq=False)
class MmaFence:
    """Lets the asynchronous instructions after it use these accumulators and fragments."""

    registers: tuple[Buffer, ...]


@dataclass(frozen=True)
class MmaCommit:
    """Closes a group of asynchronous instructions, which may be empty."""


@dataclass(frozen=True, eq=False)
class MmaWait:
    """Waits for all the closed groups of instructions but the `pending` latest."""

    pending: int = 0
    accumulator: Buffer | None = None  # if it is read next


@dataclass(frozen=True)
class ProxyFence:
    """Lets descriptors see what the thread wrote to shared memory, once a barrier has followed."""


@dataclass(frozen=True, eq=False)
class GridWait:
    """Waits until the kernel before this one has ended, and lets the next start. It fetches the `maps` meanwhile."""

    maps: tuple[TensorMap, ...]


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Asks a CPU's cache for an element. It reads nothing, so the address may be past the buffer."""

    buffer: Buffer
    address: Index


class _Compound:
    @cached_property
    def buffers(self) -> frozenset[Buffer]:
        assert isinstance(self, Nested)
        return frozenset().union(*map(buffers_of, inner(self)))


@dataclass(frozen=True, eq=False)
class For(_Compound):
    """Counts `var` from `start` to its extent. `unroll` is a count, `FULLY`, or None to let the compiler pick.

    With a `lane` it steps by whole vectors. A statement in which that is free runs for all of its values at once.
    """

    var: Var
    body: Body
    unroll: int | None = None
    start: Index = ZERO
    step: int | None = None  # if not the variable's own
    lane: Var | None = None

    @property
    def stride(self) -> int:
        return self.step or self.var.step


@dataclass(frozen=True, eq=False)
class If(_Compound):
    """Statements under predicates.

    An `optional` guard only keeps dead iterations in bounds, and goes if they stay there without it.
    """

    tests: Predicates
    body: Body
    otherwise: Body = ()
    optional: bool = False


@dataclass(frozen=True, eq=False)
class Rarely(_Compound):
    """Statements under a condition on values, which ordinary data never meets. The report leaves them out."""

    condition: Expr
    body: Body


@dataclass(frozen=True, eq=False)
class Section(_Compound):
    """Statements under a comment. `computes` is set where they are a Func's loop nest, run by `team`."""

    comment: str
    body: Body
    computes: Buffer | None = None
    team: Team | None = None


@dataclass(frozen=True, eq=False)
class Routine(_Compound):
    """Defines how one copy of a ring's buffer is filled. Nothing happens until a `Run`."""

    buffer: Buffer
    parameters: tuple[Var, ...]
    body: Body


@dataclass(frozen=True, eq=False)
class Run:
    """Runs the buffer's routine, which takes all the threads of `team`."""

    buffer: Buffer
    arguments: tuple[Index, ...]
    team: Team | None


# Those below exist only while lowering.


@dataclass(frozen=True, eq=False)
class ThreadFor(_Compound):
    """Shares out the points of `vars` among the team's threads. `one_each` asks for a thread a point."""

    vars: tuple[Var, ...]
    body: Body
    one_each: bool = False
    unroll: int | None = None
    team: Team | None = None


@dataclass(frozen=True, eq=False)
class Event:
    """A step in the life of a shared buffer, of which each `team` has its own. Copies land by the `waits`."""

    kind: Literal["fill", "wait", "release"]
    buffer: Buffer
    team: Team | None = None
    waits: Body = ()


@dataclass(frozen=True, eq=False)
class Alias:
    """Offers a name for an index that the statements after it may use."""

    name: str
    value: Index


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix: `value` at each `row` and term. It is zero where a step is not `live`, and any but `wanted` rows."""

    value: Expr
    row: Var
    live: Predicates
    wanted: Predicates


@dataclass(frozen=True, eq=False)
class MatrixProduct:
    """An `Mma` whose operands are still whole, so that stages can serve them."""

    instruction: Instruction
    accumulator: Access
    operands: tuple[Operand, ...]
    term: Var
    warp: Var
    lane: Var


Nested: TypeAlias = For | If | Rarely | Section | Routine | ThreadFor
Naming: TypeAlias = Let | LetValue | Declare | Pick | Routine | Alias  # what later statements refer to
Copying: TypeAlias = Copy | BulkCopy | BulkStore | Run | InitMbarrier | RefillFence | Commit | Wait
Transient: TypeAlias = ThreadFor | Event | Alias | MatrixProduct  # none is left in a finished program
# Each statement is of one of these three kinds, which tells the walks below what to look for in it.
WithValues: TypeAlias = (
    LetValue | Declare | Store | Select | Copy | LoadMatrices | Mma | MatrixProduct | Shuffle | Rarely
)
WithIndices: TypeAlias = Let | Alias | Pick | For | If | BulkCopy | BulkStore | Run | Prefetch
Synchronising: TypeAlias = (
    InitMbarrier
    | RefillFence
    | Commit
    | Wait
    | Barrier
    | MmaFence
    | MmaCommit
    | MmaWait
    | ProxyFence
    | GridWait
    | StoreWait
)
WithNeither: TypeAlias = Synchronising | Transpose | Section | Routine | ThreadFor | Event
Stmt: TypeAlias = WithValues | WithIndices | WithNeither
Body: TypeAlias = tuple[Stmt, ...]
Kind = TypeVar("Kind", bound=Stmt)


def guarded(tests: Predicates, body: Body, otherwise: Body = (), optional: bool = False) -> Body:
    return (If(tests, body, otherwise, optional),) if tests else body


def loops(variables: Iterable[Var], body: Body, unroll: int | None = None) -> Body:
    for var in reversed(list(variables)):
        body = (For(var, body, unroll),)
    return body


def inner(stmt: Stmt) -> Body:
    if isinstance(stmt, If):
        return stmt.body + stmt.otherwise
    return stmt.body if isinstance(stmt, Nested) else ()


def walk(body: Body) -> Iterator[Stmt]:
    """Each statement before those in it. A chain of fused Funcs nests deeply, so this uses no recursion."""
    stack = list(reversed(body))
    while stack:
        yield (stmt := stack.pop())
        if isinstance(stmt, _Compound):
            stack += reversed(inner(stmt))


def find(body: Body, kind: type[Kind]) -> list[Kind]:
    """The statements of that kind, at any depth."""
    return [stmt for stmt in walk(body) if isinstance(stmt, kind)]


def map_bodies(stmt: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """The statement with its bodies changed. If they are as they were, it is the same one, with all it has cached."""
    if not isinstance(stmt, Nested):
        return stmt
    body = change(stmt.body)
    if isinstance(stmt, If) and (otherwise := change(stmt.otherwise)) != stmt.otherwise:
        return replace(stmt, body=body, otherwise=otherwise)
    return stmt if body == stmt.body else replace(stmt, body=body)


def transform(body: Body, change: Callable[[Stmt], Body]) -> Body:
    """Replaces each statement by any number of others, inner ones first."""

    def visit(body: Body) -> Body:
        return tuple([new for stmt in body for new in change(map_bodies(stmt, visit))])

    return visit(body)


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    if not isinstance(stmt, WithValues):
        return ()
    match stmt:
        case Store(target, value) | Select(target, value) | Copy(target, value) | LoadMatrices(target, value):
            return target, value
        case Mma():
            return stmt.accumulator, *stmt.operands
        case MatrixProduct():
            return stmt.accumulator, *(operand.value for operand in stmt.operands)
        case Declare(_, start):
            return (start,) if start else ()
        case Shuffle(value) | Rarely(value) | LetValue(_, value):
            return (value,)


def map_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    def element(access: Access) -> Access:
        new = change(access)
        assert isinstance(new, Access)
        return new

    if not isinstance(stmt, WithValues):
        return stmt
    match stmt:
        case Store(target, value):
            return replace(stmt, target=element(target), value=change(value))
        case Select(target, source) | Copy(target, source) | LoadMatrices(target, source):
            return replace(stmt, target=element(target), source=element(source))
        case Mma(_, accumulator, operands):
            return replace(
                stmt, accumulator=element(accumulator), operands=(element(operands[0]), element(operands[1]))
            )
        case MatrixProduct(_, accumulator, matrices):
            return replace(
                stmt,
                accumulator=element(accumulator),
                operands=tuple(replace(m, value=change(m.value)) for m in matrices),
            )
        case Declare(buffer, start):
            return Declare(buffer, change(start)) if start else stmt
        case LetValue(symbol, value):
            return LetValue(symbol, change(value))
        case Shuffle():
            return replace(stmt, element=element(stmt.element))
        case Rarely(condition):
            return replace(stmt, condition=change(condition))


def own_indices(stmt: Stmt) -> Iterable[Index]:
    if not isinstance(stmt, WithIndices):
        return (value for root in own_exprs(stmt) for node in expr.nodes(root) for value in expr.own_indices(node))
    match stmt:
        case Let() | Alias():
            return (stmt.value,)
        case Pick():
            return (stmt.copy,)
        case For():
            return stmt.start, stmt.var.extent
        case If():
            return (side for test in stmt.tests for side in (test.left, test.right))
        case BulkCopy() | BulkStore():
            return stmt.corner
        case Run():
            return stmt.arguments
        case Prefetch():
            return (stmt.address,)


def map_indices(stmt: Stmt, change: Callable[[Index], Index]) -> Stmt:
    """Changes the statement's own indices, and not those of the statements in it."""
    if not isinstance(stmt, WithIndices):
        return map_exprs(stmt, lambda root: expr.map_indices(root, change))
    match stmt:
        case Let() | Alias():
            return replace(stmt, value=change(stmt.value))
        case For():
            return replace(stmt, start=change(stmt.start))
        case Pick():
            return replace(stmt, copy=change(stmt.copy))
        case If():
            return replace(stmt, tests=tuple(test.map(change) for test in stmt.tests))
        case BulkCopy() | BulkStore():
            return replace(stmt, corner=tuple(map(change, stmt.corner)))
        case Run():
            return replace(stmt, arguments=tuple(map(change, stmt.arguments)))
        case Prefetch():
            return replace(stmt, address=change(stmt.address))


def substitute(body: Body, values: Mapping[Var, IndexLike]) -> Body:
    return transform(body, lambda stmt: (map_indices(stmt, lambda value: value.substitute(values)),))


def map_accesses(body: Body, change: Callable[[Access], Expr]) -> Body:
    """Changes every element that is read or written."""

    def visit(node: Expr) -> Expr:
        return change(node) if isinstance(node, Access) else node

    return transform(body, lambda stmt: (map_exprs(stmt, lambda root: expr.rewrite(root, visit)),))


def tensor_maps(body: Body) -> tuple[TensorMap, ...]:
    bulk = (stmt for stmt in walk(body) if isinstance(stmt, BulkCopy | BulkStore))
    return tuple(dict.fromkeys(stmt.source if isinstance(stmt, BulkCopy) else stmt.target for stmt in bulk))


def buffers_of(stmt: Stmt) -> frozenset[Buffer]:
    """The buffers read or written in it. The answer is kept, so that a search can skip most of a long kernel."""
    return stmt.buffers if isinstance(stmt, Nested) else frozenset(element.buffer for element in all_accesses((stmt,)))


def used_by(body: Body, items: Iterable[Buffer | Size]) -> list[Buffer | Size]:
    """Those of the arrays and sizes that the statements need."""
    buffers = {element.buffer for element in all_accesses(body)}
    indices = [value for stmt in walk(body) for value in own_indices(stmt)]
    indices += [extent for buffer in buffers for extent in buffer.shape[1:]]
    used = {*buffers, *(symbol for value in indices for symbol in value.symbols)}
    return [item for item in items if item in used]


def all_accesses(body: Body) -> Iterator[Access]:
    """Every element read or written."""
    for stmt in walk(body):
        for root in own_exprs(stmt):
            yield from (node for node in expr.nodes(root) if isinstance(node, Access))

"""A kernel at given sizes, cut down to its control flow and its costs.

Every index in it is in terms of the block's indices, the thread's, and loop counters that step by one from zero.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from ..ir import stmt as ir
from ..ir.bounds import Predicates, less
from ..ir.expr import Access, Branch, Buffer, Expr, Op, children
from ..ir.hardware import VECTOR_BYTES, WARP
from ..ir.index import Atom, Div, Index, Size, Var, flatten, index, map_operands
from ..ir.program import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX, Launch
from ..ir.tensor_cores import DEPTH_BYTES, GROUP, RUN_BYTES, Instruction
from .work import arithmetic

Action: TypeAlias = Literal["load", "store"]
# These touch no memory and do no arithmetic on ordinary data. A routine costs where it is run.
_FREE = ir.Synchronising | ir.Declare | ir.Transpose | ir.Rarely | ir.Routine


@dataclass(frozen=True, eq=False)
class Touch:
    """An access to memory other than registers."""

    buffer: Buffer
    action: Action
    element: tuple[Index, ...]
    address: Index  # in bytes, from the start of the array or of shared memory
    bytes: int
    target: Buffer  # that its statement writes
    nest: Buffer  # that the loops round it compute
    run: int  # the bytes that its thread touches side by side from there, in aligned and unrolled code
    givers: int = 0  # for `ldmatrix`, the first lanes of a warp, whose addresses it reads


@dataclass(frozen=True, eq=False)
class Bulk:
    """A bulk copy of `box` at `corner`, out of or into `buffer` seen with `shape`."""

    buffer: Buffer
    shape: tuple[int, ...]
    corner: tuple[Index, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    action: Action = "load"


@dataclass(frozen=True, eq=False)
class Fork:
    """A choice of two parts. Its tests hold where every gap is at most zero."""

    gaps: tuple[Index, ...]
    then: Part
    otherwise: Part


@dataclass(frozen=True, eq=False)
class CountedLoop:
    counter: Var
    body: Part


@dataclass(eq=False)
class Part:
    """What a thread does on each visit, in no order.

    Beside those of `work.arithmetic`, its `costs` are: (memory, action) in bytes; for each buffer, the elements stored;
    "steps" of reductions; "results", which are the values that the thread computed and then stored or shuffled; and
    the "tensor flops" among the flops. A thread has an even share of what a tensor-core instruction does.
    """

    costs: Counter[Hashable] = field(default_factory=Counter)
    touches: list[Touch] = field(default_factory=list)
    bulks: list[Bulk] = field(default_factory=list)
    inner: list[Fork | CountedLoop] = field(default_factory=list)

    def parts(self) -> Iterator[Part]:
        """This one, and all inside it."""
        yield self
        for node in self.inner:
            for part in (node.then, node.otherwise) if isinstance(node, Fork) else (node.body,):
                yield from part.parts()


class CostTree:
    def __init__(self, launch: Launch, sizes: Mapping[Size, int], grid: Sequence[int]) -> None:
        self.launch, self.root = launch, Part()
        self.blocks = [Var(place.name, index(extent)) for place, extent in zip(BLOCK_INDEX, grid)]
        self.thread = Var("thread", index(launch.threads))
        known: dict[Any, Any] = {**sizes, **dict(zip(BLOCK_INDEX, self.blocks)), GRID_SIZE: grid[0]}
        self._known = {symbol: index(value) for symbol, value in (known | {THREAD_INDEX: self.thread}).items()}
        self._places = {place.buffer: place for place in launch.shared}
        self.products: dict[Buffer, Instruction] = {}  # of each nest that uses tensor cores
        self.fragments: set[Buffer] = set()  # the registers that hold their operands
        self._copies: dict[Buffer, Index] = {}
        self._routines = {routine.buffer: routine for routine in ir.find(launch.body, ir.Routine)}
        self._unrolled: set[Var] = set()  # the counters that are constants in the machine code
        sections = ir.find(launch.body, ir.Section)
        self._results = {*launch.outputs, *(s.computes for s in sections if s.computes and s.computes in self._places)}
        self._results |= self._places.keys() - {stage.buffer for stage in launch.stages}  # partial accumulators
        self._body(launch.body, self.root, launch.output)

    def _resolve(self, value: Index) -> Index:
        def change(atom: Atom) -> Index:
            if atom in self._known:
                return self._known[atom]
            return map_operands(replace(atom, exact=False) if isinstance(atom, Div) else atom, self._resolve)

        return value.rebuild(change)

    def _body(self, body: ir.Body, part: Part, nest: Buffer) -> None:
        for stmt in body:
            match stmt:
                case ir.Let(symbol, value):
                    self._known[symbol] = self._resolve(value)
                case ir.LetValue(symbol, value):  # with no data to go by, all threads take the middle of its range
                    self._value(value, part, Buffer(symbol.name, value.dtype, (), "registers"), nest)
                    self._known[symbol] = self._resolve(symbol.extent) // 2
                case ir.Pick(buffer, copy):
                    self._copies[buffer] = self._resolve(copy)
                case ir.Run(buffer, arguments):
                    self._known |= zip(self._routines[buffer].parameters, map(self._resolve, arguments))
                    self._body(self._routines[buffer].body, part, nest)
                case ir.Declare(buffer, value) if value:
                    self._value(value, part, buffer, nest)
                case ir.Store(target, value):
                    self._value(value, part, target.buffer, nest)
                    self._touch(target, "store", part, target.buffer, nest)
                    part.costs["steps"] += _is_step(target, value)
                case ir.Select(target, _, network):
                    part.costs.update(arithmetic([Op("minimum", (target, target), target.dtype)] * len(network.steps)))
                case ir.Copy(target, source, elements):
                    self._touch(source, "load", part, target.buffer, nest, elements)
                    self._touch(target, "store", part, target.buffer, nest, elements, source.buffer is target.buffer)
                case ir.BulkCopy(tile, array, corner, _, panels) | ir.BulkStore(tile, array, corner, panels):
                    shape, loads = tuple(self._resolve(n).const for n in array.shape), isinstance(stmt, ir.BulkCopy)
                    start, box = tuple(map(self._resolve, corner)), (*array.box[:-1], array.box[-1] * panels)
                    part.bulks.append(Bulk(array.buffer, shape, start, box, array.steps, "load" if loads else "store"))
                    part.costs.update({("shared", "store" if loads else "load"): tile.nbytes})
                    part.costs[tile] += tile.nbytes // tile.dtype.itemsize * loads
                case ir.Shuffle(element, op):
                    part.costs.update(arithmetic([Op(op, (element, element), element.dtype)]), results=1, steps=1)
                case ir.LoadMatrices():
                    self._load_matrices(stmt, part, nest)
                case ir.Mma():
                    self._multiply(stmt, part, nest)
                case ir.Section(_, inside, computes):
                    self._body(inside, part, computes or nest)
                case ir.If(tests, then, otherwise):
                    for side, into in self._sides(tests, part, then, otherwise):
                        self._body(side, into, nest)
                case ir.For():
                    self._loop(stmt, part, nest)
                case _ if not isinstance(stmt, _FREE):
                    raise AssertionError(f"the cost of a {type(stmt).__name__} is not known")

    def _load_matrices(self, stmt: ir.LoadMatrices, part: Part, nest: Buffer) -> None:
        givers, (element, address) = stmt.groups * GROUP * DEPTH_BYTES // RUN_BYTES, self._locate(stmt.source)
        source, target = stmt.source.buffer, stmt.target.buffer
        part.costs["shared", "load"] += givers * RUN_BYTES // WARP
        part.touches.append(Touch(source, "load", element, address, RUN_BYTES, target, nest, RUN_BYTES, givers))

    def _multiply(self, stmt: ir.Mma, part: Part, nest: Buffer) -> None:
        instruction = self.products[nest] = stmt.instruction
        self.fragments |= {first.buffer for first in stmt.operands if first.buffer.space == "registers"}
        terms = math.prod(instruction.accumulators_shape) * instruction.depth
        part.costs.update({"flops": 2 * terms, "tensor flops": 2 * terms, instruction.types[0]: terms})
        part.costs["steps"] += 1 if instruction.asynchronous else instruction.columns // GROUP
        part.costs["shared", "load"] += stmt.described_bytes // instruction.threads

    def _sides(self, tests: Predicates, part: Part, then: Any, otherwise: Any) -> Iterable[tuple[Any, Part]]:
        """The sides that can be taken, each with the part that it goes in."""
        gaps = [self._resolve(gap) for test in tests for gap in test.gaps]
        if any(gap.range[0] > 0 for gap in gaps):
            return [(otherwise, part)]
        if not (doubts := tuple(gap for gap in gaps if gap.range[1] > 0)):
            return [(then, part)]
        part.inner.append(choice := Fork(doubts, Part(), Part()))
        return (then, choice.then), (otherwise, choice.otherwise)

    def _loop(self, loop: ir.For, part: Part, nest: Buffer) -> None:
        """Adds a loop. Every thread makes the most trips that any does, and a test skips those past its own last."""
        start = self._resolve(loop.start)
        trips = -int(-(self._resolve(loop.var.extent) - start).range[1] // loop.stride)
        if trips > 0:
            part.inner.append(repeat := CountedLoop(Var(loop.var.name, index(trips)), Part()))
            self._known[loop.var] = start + index(repeat.counter) * loop.stride
            if loop.unroll in (ir.FULLY, None) and start.fixed and loop.var.extent.fixed:
                self._unrolled.add(repeat.counter)
            running = less(Index({loop.var: 1}), loop.var.extent)
            for body, into in self._sides((running,), repeat.body, loop.body, ()):
                self._body(body, into, nest)

    def _value(self, node: Expr, part: Part, target: Buffer, nest: Buffer) -> None:
        if isinstance(node, Access):
            self._touch(node, "load", part, target, nest)
        elif isinstance(node, Branch):
            for side, into in self._sides(node.tests, part, node.then, node.otherwise):
                self._value(side, into, target, nest)
        else:
            part.costs.update(arithmetic([node]))
            for child in children(node):
                self._value(child, part, target, nest)

    def _touch(
        self,
        access: Access,
        action: Action,
        part: Part,
        target: Buffer,
        nest: Buffer,
        elements: int = 1,
        moved: bool = False,
    ) -> None:
        """Adds an access. Elements that are `moved` within a kept stage are not made again."""
        buffer, size = access.buffer, elements * access.dtype.itemsize
        if action == "store" and not moved:
            part.costs[buffer] += elements
            part.costs["results"] += elements * (buffer in self._results)
        if buffer.space in ("registers", "literal"):
            return
        part.costs[buffer.space, action] += size
        element, address = self._locate(access)
        part.touches.append(Touch(buffer, action, element, address, size, target, nest, self._run(address, size)))

    def _locate(self, access: Access) -> tuple[tuple[Index, ...], Index]:
        """The element, and its address before any swizzle."""
        buffer, element = access.buffer, tuple(map(self._resolve, access.indices))
        address = flatten(element, [self._resolve(extent) for extent in buffer.shape]) * buffer.dtype.itemsize
        if place := self._places.get(buffer):
            address += self._copies.get(buffer, index(0)) * place.stride + place.offset
        return element, address

    def _run(self, address: Index, size: int) -> int:
        moving = (n for atom, n in address.terms.items() if not index(atom).symbols <= self._unrolled)
        lengths = (var.extent.const for var in self._unrolled if address.terms.get(var) == size)
        whole = 1 << (max(lengths, default=1).bit_length() - 1)
        return max(math.gcd(VECTOR_BYTES, *moving, size * whole), size)


def _is_step(target: Access, value: Expr) -> bool:
    """Whether the store brings one more term into an accumulator."""
    old = value.operands[0] if isinstance(value, Op) else None
    return isinstance(old, Access) and old.buffer is target.buffer

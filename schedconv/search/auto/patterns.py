"""How a Func moves through each tensor that it reads."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...ir.expr import Access, Buffer
from ...ir.index import Div, Fold, Index, Var, index
from ...lang.algorithm.pipeline import Definition, reads


@dataclass(frozen=True)
class Dim:
    """One dimension, read at `axis // divisor * stride + sum(tap * spacing)` and up to `spread` elements further on."""

    axis: Var | None
    stride: int
    divisor: int
    taps: Mapping[Var, int]
    spread: int = 0

    def elements(self, counts: Mapping[Var, int]) -> int:
        """The elements that this many values of each loop reach; one, of a loop that is not counted."""
        along = (counts.get(self.axis, 1) - 1) // self.divisor * abs(self.stride) if self.axis else 0
        return along + sum(abs(step) * (counts.get(tap, 1) - 1) for tap, step in self.taps.items()) + self.spread + 1

    @property
    def is_window(self) -> bool:
        grouped = self.divisor > 1 < self.stride  # the channels of a group, which no other group shares
        return self.axis is not None and bool(self.spread or self.taps) and not grouped


@dataclass(frozen=True)
class Pattern:
    """All of a Func's reads of one tensor. `dims` is None if they fill no plain box."""

    tensor: Buffer
    reads: tuple[Access, ...]
    loops: frozenset[Var]  # that move them
    dims: tuple[Dim, ...] | None
    in_terms: bool  # whether all are made inside the reduction

    def box(self, counts: Mapping[Var, int]) -> list[int]:
        return [dim.elements(counts) for dim in self.dims or ()]

    def elements(self, counts: Mapping[Var, int]) -> int:
        return math.prod(self.box(counts))

    def dim_of(self, axis: Var) -> Dim | None:
        return next((dim for dim in self.dims or () if dim.axis is axis), None)

    @property
    def windows(self) -> list[Dim]:
        return [dim for dim in self.dims or () if dim.is_window]

    @property
    def at_one_place(self) -> bool:
        return len({read.indices for read in self.reads}) == 1

    @property
    def size(self) -> int:
        return self.tensor.dtype.itemsize


def patterns_of(definition: Definition) -> list[Pattern]:
    by_tensor: dict[Buffer, list[Access]] = defaultdict(list)
    for read in definition.reads():
        by_tensor[read.buffer] += [read] * bool(read.indices)
    results = (definition.result, *(result for _, result in definition.siblings))
    summed = by_tensor.keys() - {read.buffer for result in results for read in reads(result)}
    return [_pattern(tensor, found, definition, tensor in summed) for tensor, found in by_tensor.items() if found]


def patterns_apart(pattern: Pattern, definition: Definition, held: Mapping[Var, int] | None = None) -> list[Pattern]:
    """A pattern for each place at which the tensor is read, with any loops that are `held` at those values."""
    places = {tuple(at.substitute(held or {}) for at in read.indices): read for read in pattern.reads}
    found = (replace(read, indices=place) if held else read for place, read in places.items())
    return [_pattern(pattern.tensor, [read], definition, pattern.in_terms) for read in found]


def _pattern(tensor: Buffer, found: Sequence[Access], definition: Definition, in_terms: bool) -> Pattern:
    loops = frozenset(var for read in found for position in read.indices for var in _loops(position))
    dims = [_joined([read.indices[d] for read in found], definition) for d in range(len(tensor.shape))]
    regular = tuple(dim for dim in dims if dim)
    axes = [dim.axis for dim in regular if dim.axis]
    boxed = len(regular) == len(dims) and len(set(axes)) == len(axes)
    return Pattern(tensor, tuple(found), loops, regular if boxed else None, in_terms)


def _loops(position: Index) -> list[Var]:
    return [symbol for symbol in position.symbols if isinstance(symbol, Var)]


def _joined(positions: Iterable[Index], definition: Definition) -> Dim | None:
    """What the positions have in common, if they differ only by taps and constants."""
    moves: set[Index] = set()
    taps: dict[Var, int] = {}
    offsets = []
    for position in positions:
        while isinstance(fold := position.atom, Fold):
            position = fold.index
        taps |= (own := {tap: position.terms[tap] for tap in definition.reduced if tap in position.terms})
        moves.add(Index({atom: step for atom, step in position.terms.items() if atom not in own}))
        offsets.append(position.const)
    moving = [(atom, step) for atom, step in moves.pop().terms.items() if _loops(index(atom))]
    if moves or len(moving) > 1:
        return None
    spread = max(offsets) - min(offsets)
    if not moving:
        return Dim(None, 0, 1, taps, spread)
    (atom, stride), divisor = moving[0], 1
    if isinstance(atom, Div) and atom.divisor.fixed:
        inner, divisor = (atom.index - atom.index.const).atom, atom.divisor.const
        atom = inner or atom
    return Dim(atom, stride, divisor, taps, spread) if isinstance(atom, Var) and atom in definition.axes else None


def live(loops: Iterable[Var]) -> list[Var]:
    """The loops without those of one step, which no index holds."""
    return [loop for loop in loops if loop.extent != 1]

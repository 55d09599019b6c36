"""Applies `mma`, and `tensorize`, which is the splits and fuses that make loops fit one."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ...ir.bounds import less
from ...ir.expr import Access, Expr, Space
from ...ir.hardware import VECTOR_BYTES, WARP, Arch
from ...ir.index import Index, Var, index
from ...ir.stmt import FULLY
from ...ir.tensor_cores import GROUP, MOST_COLUMNS, ROWS, columns_for, depth_of
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.directives import LoopDirective, MmaDirective, TensorizeDirective
from . import mma
from .loops import Loop, LoopRole, Loops

_MOST_UNROLLED_STEPS = 128
_MOST_VECTORS = 16


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the schedule does to a nest, as far as that decides how an instruction fits it."""

    packed: Collection[str] = ()  # the tensors that are repacked in whatever order an instruction reads them
    in_order: Collection[str] = ()  # and those whose stage an instruction reads in runs, as it lies
    coordinates: Callable[[list[Index]], Sequence[Index]] = list  # of an element of a fused Func's box


class MatrixLoops(Loops):
    def __init__(
        self, definition: Definition, shape: Sequence[Index], space: Space, arch: Arch, surroundings: Surroundings
    ) -> None:
        super().__init__(definition, shape, space, arch)
        self._surroundings = surroundings

    @property
    def _at(self) -> dict[Var, Index]:
        """What each axis equals."""
        axes = self.definition.axes
        return self.values | dict(zip(axes, self._surroundings.coordinates([self.values[axis] for axis in axes])))

    def _dispatch(self, directive: LoopDirective) -> None:
        match directive:
            case MmaDirective(m, n, k):
                self._mma(m, n, k)
            case TensorizeDirective():
                self._tensorize(directive)
            case _:
                super()._dispatch(directive)

    def _mma(self, *names: str, known: mma.Factors | None = None) -> None:
        """Takes three loops for an instruction.

        The factors' order may be `known` from before a split rounded the loops up.
        """
        earlier = self.scatter or next(
            (each for each in self._applied[:-1] if isinstance(each, MmaDirective | TensorizeDirective)), None
        )
        if earlier or self.space == "registers":
            cause = f"already has {earlier}" if earlier else "is computed by one thread, in its registers"
            raise self._now.error(f"{self.func} {cause}; keep one of the two")
        factors = mma.factors_of(self.definition, self.arch, self._now.error)
        loops = self._distinct(names)
        mma.check_loops([loop.var for loop in loops], factors[0].type, self._now)
        m, n = loops[0].var, loops[1].var
        known = known or mma.ordered(factors, self._at, [m], [n])
        factors = known or mma.refuse_order(factors, self._at, m, n, self._now)
        if self.arch.simd_bytes:
            return self._register_block(*loops)
        instruction = mma.pick_instruction(m, n, factors, self.arch)
        whole = []
        for loop, size in zip(loops, (instruction.rows, instruction.columns, instruction.depth)):
            whole.append(var := Var(loop.name, index(size), reduces=loop.reduces))
            self._replace({loop: index(var)}, loop, [])
            self.tests[loop.reduces] += [less(var, loop.extent)] * (loop.extent != size)
        own = tuple(Var(name, index(size)) for name, size in zip(names, instruction.accumulators_shape))
        warp, lane = Var("warp", index(instruction.threads // WARP)), Var("lane", index(WARP))
        self.form = mma.Form(self._now, instruction, factors, tuple(whole[:2]), whole[2], own, warp, lane)
        self.thread_loops += [Loop(warp, LoopRole.INSTRUCTION), Loop(lane, LoopRole.INSTRUCTION)]

    def _register_block(self, m: Loop, n: Loop, k: Loop) -> None:
        """Keeps the three loops, as outer products: rows of accumulators, with the columns in their lanes."""
        others = (
            replace(loop, vectorized=None) if loop.vectorized else loop for loop in self.serial if loop not in (m, n, k)
        )
        rows, columns = replace(m, unroll=FULLY, vectorized=None), replace(n, unroll=FULLY, vectorized=self._now)
        # Of a block that the registers cannot hold, a row at a time takes its steps.
        fits = m.extent.const * n.extent.const * 4 <= _MOST_VECTORS * self.arch.simd_bytes
        self.serial = [*others, *((k, rows) if fits else (replace(rows, unroll=None), k)), columns]

    def _tensorize(self, directive: TensorizeDirective) -> None:
        m, n, k = ((side,) if isinstance(side, str) else side for side in (directive.m, directive.n, directive.k))
        pitch, rows, columns = directive.pitch, directive.rows or ROWS[-1], directive.columns or MOST_COLUMNS
        if pitch and len(m) == len(n) == 1:
            raise self._now.error('pitch= is for a pair of output loops, such as ("y", "x")')
        # Of a pair and a longer tuple, it is for the pair.
        pitched = [side for side in (m, n) if len(side) == 2 or (len(side) > 2 and 2 not in (len(m), len(n)))]
        factors = mma.factors_of(self.definition, self.arch, self._now.error)
        if self.space == "shared" and not self.thread_loops:  # a fused Func's box stands for the tile
            self._threads(*(loop.name for loop in self._pure(m + n)))
        bound = [loop for loop in self.thread_loops if loop.name in m + n and loop.role is not LoopRole.INSTRUCTION]
        for loop in bound:
            self.thread_loops.remove(loop)
            self.serial.append(replace(loop, unroll=FULLY))
        if endless := [loop.name for loop in self._pure(m + n) if not loop.extent.fixed]:
            raise self._now.error(f"{endless[0]} has a length known only at the call; put tile({endless[0]}=64) first")
        kind = factors[0].type
        known = mma.ordered(factors, self._at, *([loop.var for loop in self._distinct(side)] for side in (m, n)))

        if len(m) > 1 and not (pitch and m in pitched):
            first = self._patch(m, rows, fill=True)
            if self._count(first) < rows:
                self._split(first, rows, outer=f"{first}_part")
        else:
            free = self._may_renumber(first := self._one_loop(m, pitch), factors)
            self._split(first, rows, outer=f"{first}_part")
            if free:
                self._renumber(first, 1)

        if len(n) > 1 and not (pitch and n in pitched):
            second = self._patch(n, columns, fill=False)
        else:
            free = self._may_renumber(second := self._one_loop(n, pitch), factors)
            size = columns_for(_even_part(self._count(second), columns), kind, mma.is_asynchronous(rows, self.arch))
            self._split(second, size, outer=f"{second}_part")
            if free:
                self._renumber(second, math.gcd(size // 4, VECTOR_BYTES // self.definition.buffer.dtype.itemsize))

        self._split(term := self._one_loop(k), depth_of(kind), outer=f"{term}_step")
        self._mma(first, second, term, known=known)
        steps = 1.0
        for loop in reversed([loop for loop in self.serial if loop.reduces and loop.role is not LoopRole.SLICE]):
            steps *= loop.extent.range[1]
            if steps <= _MOST_UNROLLED_STEPS and self.form and loop.extent.fixed and loop.unroll is None:
                self._unroll(loop.name)

    def _count(self, name: str) -> int:
        return max(self.find(name, self._now).extent.const, 1)

    def _one_loop(self, names: Sequence[str], pitch: int | None = None) -> str:
        if len(names) > 2 and pitch:
            names = self._one_loop(names[:-1]), names[-1]
        if len(names) > 1:
            self._fuse(*names, into="_".join(names), pitch=pitch)
        return "_".join(names)

    def _patch(self, names: Sequence[str], most: int, fill: bool) -> str:
        """Fuses loops into one of up to `most` points.

        A descriptor needs 8 neighbours of the last loop, and evenly spaced groups of those.
        """
        *outer, last = names
        room, sizes = most // GROUP, {}
        for name in reversed(outer):
            sizes[name] = _even_part(self._count(name), room)
            room //= sizes[name]
        wide = fill or all(size == 1 for size in sizes.values())
        sizes[last] = GROUP * (min(room, math.ceil(self._count(last) / GROUP)) if wide else 1)
        for name in names:
            self._split(name, sizes[name], outer=f"{name}_part")
        return self._one_loop(names)

    def _may_renumber(self, name: str, factors: Sequence[mma.Factor]) -> bool:
        """Whether the loop runs along the output's rows, and what changes with it can be read in any order.

        That is so of a packed tensor, and of one whose own rows lie along the loop, which is read element by element.
        """
        var, around = self.find(name, self._now).var, self._surroundings

        def any_order(read: Expr) -> bool:
            if not isinstance(read, Access) or read.buffer.name in around.packed:
                return isinstance(read, Access)
            return read.buffer.name not in around.in_order and var in read.indices[-1].substitute(self._at).terms

        changing = [factor.value for factor in factors if mma.depends(factor, self._at, [var])]
        return (
            bool(changing)
            and not self.arch.simd_bytes
            and all(map(any_order, changing))
            and self.values[self.definition.axes[-1]].terms.get(var) == 1
        )

    def _renumber(self, name: str, columns: int) -> None:
        """Makes neighbours of the two rows of a thread's accumulators, or of this many of its columns."""
        pair, run, lane = f"{name}_pair", f"{name}_run", f"{name}_lane"
        self._split(name, 2, inner=pair)
        if columns == 1:
            self._split(name, GROUP, inner=lane)
            return self._fuse(name, pair, lane, into=name)
        self._split(name, columns // 2, inner=run)
        self._split(name, 4, inner=lane)
        self._fuse(name, run, lane, pair, into=name)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest parts, all alike."""
    return math.ceil(count / math.ceil(count / most))

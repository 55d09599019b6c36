"""Applies `mma`, and `tensorize`, which is the splits and fuses that make loops fit one."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ...ir.bounds import less
from ...ir.expr import Access, Expr
from ...ir.hardware import VECTOR_BYTES, WARP
from ...ir.index import Index, Var, index
from ...ir.stmt import FULLY
from ...ir.tensor_cores import GROUP, MOST_COLUMNS, ROWS, columns_for, depth_of
from ...lang.schedule.directives import MmaDirective, TensorizeDirective
from . import mma
from .directives import bind_threads, fuse, split, unroll
from .loops import Loop, LoopRole, Loops

_MOST_UNROLLED_STEPS = 128
_MOST_VECTORS = 16


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the schedule does to a nest, as far as that decides how an instruction fits it."""

    packed: Collection[str] = ()  # the tensors that are repacked in whatever order an instruction reads them
    in_order: Collection[str] = ()  # and those whose stage an instruction reads in runs, as it lies
    coordinates: Callable[[list[Index]], Sequence[Index]] = list  # of an element of a fused Func's box

    def values(self, loops: Loops) -> dict[Var, Index]:
        """What each axis equals."""
        axes = loops.definition.axes
        return loops.values | dict(zip(axes, self.coordinates([loops.values[axis] for axis in axes])))


def take_instruction(loops: Loops, around: Surroundings, *names: str, known: mma.Factors | None = None) -> None:
    """Takes three loops for an instruction.

    The factors' order may be `known` from before a split rounded the loops up.
    """
    earlier = loops.scatter or next(
        (each for each in loops.applied[:-1] if isinstance(each, MmaDirective | TensorizeDirective)), None
    )
    if earlier or loops.space == "registers":
        cause = f"already has {earlier}" if earlier else "is computed by one thread, in its registers"
        raise loops.error(f"{loops.func} {cause}; keep one of the two")
    factors = mma.factors_of(loops.definition, loops.arch, loops.error)
    taken = loops.distinct(names)
    mma.check_loops([loop.var for loop in taken], factors[0].type, loops.now)
    m, n, at = taken[0].var, taken[1].var, around.values(loops)
    known = known or mma.ordered(factors, at, [m], [n])
    factors = known or mma.refuse_order(factors, at, m, n, loops.now)
    if loops.arch.simd_bytes:
        return _register_block(loops, *taken)
    instruction = mma.pick_instruction(m, n, factors, loops.arch)
    whole = []
    for loop, size in zip(taken, (instruction.rows, instruction.columns, instruction.depth)):
        whole.append(var := Var(loop.name, index(size), reduces=loop.reduces))
        loops.substitute({loop: index(var)}, loop, [])
        loops.tests[loop.reduces] += [less(var, loop.extent)] * (loop.extent != size)
    own = tuple(Var(name, index(size)) for name, size in zip(names, instruction.accumulators_shape))
    warp, lane = Var("warp", index(instruction.threads // WARP)), Var("lane", index(WARP))
    loops.form = mma.Form(loops.now, instruction, factors, tuple(whole[:2]), whole[2], own, warp, lane)
    loops.thread_loops += [Loop(warp, LoopRole.INSTRUCTION), Loop(lane, LoopRole.INSTRUCTION)]


def _register_block(loops: Loops, m: Loop, n: Loop, k: Loop) -> None:
    """Keeps the three loops, as outer products: rows of accumulators, with the columns in their lanes."""
    others = (
        replace(loop, vectorized=None) if loop.vectorized else loop for loop in loops.serial if loop not in (m, n, k)
    )
    rows, columns = replace(m, unroll=FULLY, vectorized=None), replace(n, unroll=FULLY, vectorized=loops.now)
    # Of a block that the registers cannot hold, a row at a time takes its steps.
    fits = m.extent.const * n.extent.const * 4 <= _MOST_VECTORS * loops.arch.simd_bytes
    loops.serial = [*others, *((k, rows) if fits else (replace(rows, unroll=None), k)), columns]


def tensorize(loops: Loops, around: Surroundings, directive: TensorizeDirective) -> None:
    m, n, k = ((side,) if isinstance(side, str) else side for side in (directive.m, directive.n, directive.k))
    pitch, rows, columns = directive.pitch, directive.rows or ROWS[-1], directive.columns or MOST_COLUMNS
    if pitch and len(m) == len(n) == 1:
        raise loops.error('pitch= is for a pair of output loops, such as ("y", "x")')
    # Of a pair and a longer tuple, it is for the pair.
    pitched = [side for side in (m, n) if len(side) == 2 or (len(side) > 2 and 2 not in (len(m), len(n)))]
    factors = mma.factors_of(loops.definition, loops.arch, loops.error)
    if loops.space == "shared" and not loops.thread_loops:  # a fused Func's box stands for the tile
        bind_threads(loops, *(loop.name for loop in loops.pure(m + n)))
    bound = [loop for loop in loops.thread_loops if loop.name in m + n and loop.role is not LoopRole.INSTRUCTION]
    for loop in bound:
        loops.thread_loops.remove(loop)
        loops.serial.append(replace(loop, unroll=FULLY))
    if endless := [loop.name for loop in loops.pure(m + n) if not loop.extent.fixed]:
        raise loops.error(f"{endless[0]} has a length known only at the call; put tile({endless[0]}=64) first")
    kind = factors[0].type
    sides = ([loop.var for loop in loops.distinct(side)] for side in (m, n))
    known = mma.ordered(factors, around.values(loops), *sides)

    if len(m) > 1 and not (pitch and m in pitched):
        first = _patch(loops, m, rows, fill=True)
        if _count(loops, first) < rows:
            split(loops, first, rows, outer=f"{first}_part")
    else:
        free = _may_renumber(loops, around, first := _one_loop(loops, m, pitch), factors)
        split(loops, first, rows, outer=f"{first}_part")
        if free:
            _renumber(loops, first, 1)

    if len(n) > 1 and not (pitch and n in pitched):
        second = _patch(loops, n, columns, fill=False)
    else:
        free = _may_renumber(loops, around, second := _one_loop(loops, n, pitch), factors)
        size = columns_for(_even_part(_count(loops, second), columns), kind, mma.is_asynchronous(rows, loops.arch))
        split(loops, second, size, outer=f"{second}_part")
        if free:
            _renumber(loops, second, math.gcd(size // 4, VECTOR_BYTES // loops.definition.buffer.dtype.itemsize))

    split(loops, term := _one_loop(loops, k), depth_of(kind), outer=f"{term}_step")
    take_instruction(loops, around, first, second, term, known=known)
    steps = 1.0
    for loop in reversed([loop for loop in loops.serial if loop.reduces and loop.role is not LoopRole.SLICE]):
        steps *= loop.extent.range[1]
        if steps <= _MOST_UNROLLED_STEPS and loops.form and loop.extent.fixed and loop.unroll is None:
            unroll(loops, loop.name)


def _count(loops: Loops, name: str) -> int:
    return max(loops.find(name, loops.now).extent.const, 1)


def _one_loop(loops: Loops, names: Sequence[str], pitch: int | None = None) -> str:
    if len(names) > 2 and pitch:
        names = _one_loop(loops, names[:-1]), names[-1]
    if len(names) > 1:
        fuse(loops, *names, into="_".join(names), pitch=pitch)
    return "_".join(names)


def _patch(loops: Loops, names: Sequence[str], most: int, fill: bool) -> str:
    """Fuses loops into one of up to `most` points.

    A descriptor needs 8 neighbours of the last loop, and evenly spaced groups of those.
    """
    *outer, last = names
    room, sizes = most // GROUP, {}
    for name in reversed(outer):
        sizes[name] = _even_part(_count(loops, name), room)
        room //= sizes[name]
    wide = fill or all(size == 1 for size in sizes.values())
    sizes[last] = GROUP * (min(room, math.ceil(_count(loops, last) / GROUP)) if wide else 1)
    for name in names:
        split(loops, name, sizes[name], outer=f"{name}_part")
    return _one_loop(loops, names)


def _may_renumber(loops: Loops, around: Surroundings, name: str, factors: Sequence[mma.Factor]) -> bool:
    """Whether the loop runs along the output's rows, and what changes with it can be read in any order.

    That is so of a packed tensor, and of one whose own rows lie along the loop, which is read element by element.
    """
    var, at = loops.find(name, loops.now).var, around.values(loops)

    def any_order(read: Expr) -> bool:
        if not isinstance(read, Access) or read.buffer.name in around.packed:
            return isinstance(read, Access)
        return read.buffer.name not in around.in_order and var in read.indices[-1].substitute(at).terms

    changing = [factor.value for factor in factors if mma.depends(factor, at, [var])]
    return (
        bool(changing)
        and not loops.arch.simd_bytes
        and all(map(any_order, changing))
        and loops.values[loops.definition.axes[-1]].terms.get(var) == 1
    )


def _renumber(loops: Loops, name: str, columns: int) -> None:
    """Makes neighbours of the two rows of a thread's accumulators, or of this many of its columns."""
    pair, run, lane = f"{name}_pair", f"{name}_run", f"{name}_lane"
    split(loops, name, 2, inner=pair)
    if columns == 1:
        split(loops, name, GROUP, inner=lane)
        return fuse(loops, name, pair, lane, into=name)
    split(loops, name, columns // 2, inner=run)
    split(loops, name, 4, inner=lane)
    fuse(loops, name, run, lane, pair, into=name)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest parts, all alike."""
    return math.ceil(count / math.ceil(count / most))

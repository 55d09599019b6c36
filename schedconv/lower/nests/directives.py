"""A function for each loop directive but those of tensor cores. Split, fuse and slide are substitutions of axes."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ...errors import listing
from ...ir.bounds import equal, inside, less
from ...ir.index import Var, exact_div, index, inexact, operands, product, unflatten
from ...ir.program import BLOCKS, TURNS
from ...ir.stmt import FULLY
from ...ir.text import show_shape
from ...lang.algorithm.pipeline import reads
from ...lang.schedule.directives import ScatterDirective
from .loops import LoopRole, Loops


def tile(loops: Loops, outputs: Mapping[str, int]) -> None:
    loops.pure(outputs)
    for loop in [loop for loop in loops.serial if not loop.reduces]:
        if loop.name in outputs:
            split(loops, loop.name, outputs[loop.name], outer=f"{loop.name}_block")
            bind_blocks(loops, f"{loop.name}_block")
            bind_threads(loops, loop.name)
        elif not loop.order:
            bind_blocks(loops, loop.name)


def per_thread(loops: Loops, outputs: Mapping[str, int]) -> None:
    if loops.space != "global" and not loops.thread_loops:
        bind_threads(loops, *(loop.name for loop in loops.serial if not loop.reduces))
    names = [loop.name for loop in loops.thread_loops if loop.role is not LoopRole.INSTRUCTION]
    if strays := [name for name in outputs if name not in names]:
        raise loops.error(
            f"{listing(strays)} must be bound to threads, as by tile({strays[0]}=...); "
            f"the thread loops of {loops.func} are {listing(names)}"
        )
    for position, name in enumerate(names):
        if name in outputs:
            loops.serial.append(replace(loops.thread_loops.pop(position), unroll=FULLY))
            split(loops, name, outputs[name], outer=f"{name}_thread")
            loops.thread_loops.insert(position, loops.serial.pop(-2))


def slice_steps(loops: Loops, steps: Mapping[str, int]) -> None:
    for name, size in steps.items():
        if (sliced := loops.find(name, loops.now)).order:
            split(loops, name, size, outer=f"{name}_slice")
            continue
        if not sliced.reduces:
            reducing = listing(loop.name for loop in loops.serial if loop.reduces or loop.order)
            raise loops.error(f"{name} is not a reduction loop; those of {loops.func} are {reducing}")
        split(loops, name, size, outer=f"{name}_slice")
        outer = loops.find(f"{name}_slice", loops.now)
        loops.serial.remove(outer)
        first = next(
            loop for loop in loops.serial if loop.reduces and (loop.name == name or loop.role is not LoopRole.SLICE)
        )
        loops.serial.insert(loops.serial.index(first), outer)


def split(loops: Loops, name: str, size: int, outer: str | None = None, inner: str | None = None) -> None:
    loop = loops.find(name, loops.now)
    outer, inner = outer or name, inner or name
    if outer == inner:
        raise loops.error(f'the two parts need two names; add outer="{name}_outer" or inner="{name}_inner"')
    coarse = replace(loops.new_loop(outer, loop.extent.ceil_div(size), loop), unroll=loop.unroll)
    fine = replace(loops.new_loop(inner, index(size), loop), unroll=loop.unroll, vectorized=loop.vectorized)
    if loop.order:
        coarse = replace(coarse, order=(*loop.order, 0), step=loop.step * size)
        fine = replace(fine, order=(*loop.order, 1), step=loop.step)
    value = index(coarse.var) * size + fine.var
    loops.substitute({loop: value}, loop, [coarse, fine])
    if loop.extent % size != 0:
        loops.tests[loop.reduces].append(less(value, loop.extent))


def fuse(loops: Loops, *names: str, into: str, pitch: int | None = None) -> None:
    chosen = loops.distinct(names)
    if len({loop.reduces for loop in chosen}) > 1:
        raise loops.error("an output loop and a reduction loop cannot be one; fuse each kind apart")
    if along := [loop.name for loop in chosen if loop.order]:
        raise loops.error(f"{along[0]} takes the steps of a recurrence; split, slice or unroll it, but fuse others")
    shape = [loop.extent for loop in chosen]
    extent = product(shape)
    if pitch is not None:
        if len(chosen) != 2 or not shape[1].fixed or shape[1].const > pitch:
            raise loops.error(
                f"pitch={pitch} needs two loops, the second of a fixed extent up to {pitch}; "
                f"these are {show_shape(shape)}"
            )
        extent, shape = (shape[0] - 1) * pitch + shape[1], [shape[0], index(pitch)]
    asked = [loop.unroll for loop in chosen if loop.unroll or (loop.unroll == FULLY and extent.fixed)]
    unrolled = min(asked, key=lambda count: count or math.inf, default=None)
    vectorized = next((loop.vectorized for loop in chosen if loop.vectorized), None)
    fused = replace(loops.new_loop(into, extent, *chosen), unroll=unrolled, vectorized=vectorized)
    values = unflatten(index(fused.var), shape)
    loops.substitute(dict(zip(chosen, values)), max(chosen, key=loops.serial.index), [fused])
    if pitch is not None:
        loops.tests[fused.reduces].append(less(values[1], chosen[1].extent))


def reorder(loops: Loops, *names: str) -> None:
    chosen = loops.distinct(names)
    for position, loop in zip(sorted(map(loops.serial.index, chosen)), chosen):
        loops.serial[position] = loop


def bind_blocks(loops: Loops, *names: str) -> None:
    if loops.space != "global":
        raise loops.error(
            f"{loops.func} is fused, so its reader's blocks compute it; use per_thread, or compute_root()"
        )
    if loops.tiles:
        raise loops.error(f"the blocks of {loops.func} already persist; bind all of them before persist()")
    loops.bind(chosen := loops.distinct(names), loops.block_loops)
    for loop in (loop for loop in chosen if loop.reduces):
        loops.parts = loop.extent if loops.parts is None else loops.parts * loop.extent
        loops.values |= {a: loops.values[a] * loop.extent + loop.var for a in loops.definition.axes if a.reduces}


def persist(loops: Loops, teams: int | None) -> None:
    if loops.tiles or not loops.block_loops:
        cause = "its blocks already persist" if loops.tiles else "it has no blocks yet; put tile or blocks first"
        raise loops.error(f"{loops.func} has no tiles to take in turn: {cause}")
    turn, block = loops.new_loop("turn", index(TURNS)), loops.new_loop("block", index(BLOCKS))
    loops.tile_number = index(turn.var) * BLOCKS + block.var
    shape = [loop.extent for loop in loops.block_loops]
    first, *rest = unflatten(loops.tile_number, shape)
    values = [first % shape[0], *rest]  # wrapped, so that each keeps the range of its loop
    loops.substitute(dict(zip(loops.block_loops, values)), turn, [])
    loops.tiles = {loop.var: value for loop, value in zip(loops.block_loops, values)}
    loops.persisted, loops.block_loops, loops.serial = loops.block_loops, [block], [turn, *loops.serial]
    if teams:
        split(loops, "turn", teams, inner="team")
        bind_threads(loops, "team")


def bind_threads(loops: Loops, *names: str) -> None:
    if loops.space == "registers":
        raise loops.error(f'one thread computes all of {loops.func}\'s registers; use compute_at("shared")')
    loops.bind([loops.fixed(loop, "be bound to threads") for loop in loops.distinct(names)], loops.thread_loops)
    # The threads of one tile stay side by side, and those of one instruction too.
    loops.thread_loops.sort(key=lambda loop: (not loops.picks_tile(loop.var), loop.role is LoopRole.INSTRUCTION))


def unroll(loops: Loops, *names: str, by: int | None = None) -> None:
    for loop in loops.distinct(names):
        if by is None:
            loops.fixed(loop, "be unrolled fully")
        loops.serial[loops.serial.index(loop)] = replace(loop, unroll=by or FULLY)


def vectorize(loops: Loops, name: str) -> None:
    loop = loops.fixed(loops.pure([name])[0], "be a vector")
    if other := next((other for other in loops.serial if other.vectorized and other is not loop), None):
        raise loops.error(f"{other.name} is already vectorized; fuse the two loops, or keep one")
    loops.serial[loops.serial.index(loop)] = replace(loop, vectorized=loops.now)


def slide(loops: Loops, output_name: str, tap_name: str, into: str) -> None:
    output, tap = (loops.fixed(loop, "slide") for loop in loops.distinct([output_name, tap_name]))
    if output.reduces or not tap.reduces:
        raise loops.error("slide takes an output loop and then a reduction loop, as in slide(y, ky, ...)")
    stride, dilation = _spacing(loops, output.var, tap.var)
    low, high = (index(output.var) * stride + index(tap.var) * dilation).range
    row = replace(loops.new_loop(into, index(int(high - low) + 1), tap), unroll=FULLY)
    distance = (index(row.var) + int(low) - index(output.var) * stride) * (1 if dilation > 0 else -1)
    value = exact_div(distance, abs(dilation))
    # The tap loops in between go inside, or each of their steps would visit the row again.
    between = [loop for loop in loops.serial[loops.serial.index(tap) + 1 : loops.serial.index(output)] if loop.reduces]
    loops.serial = [loop for loop in loops.serial if loop not in between]
    loops.substitute({tap: value}, output, [row, output, *between])
    loops.tests[True] += [equal(distance % abs(dilation), 0), *inside(inexact(value), tap.extent)]


def scatter(loops: Loops, directive: ScatterDirective) -> None:
    if loops.scatter:
        raise directive.error(f"{loops.func} already has {loops.scatter}; name all the loops in one")
    if not loops.definition.reductions or loops.definition.ranks:
        raise directive.error(f"{loops.func} has no sum, maximum or minimum of its own, so no terms to scatter")
    if directive.bins not in (None, "registers", loops.space) and loops.space != "global":
        raise directive.error(f'{loops.func} is fused in {loops.space}, so its bins cannot be "{directive.bins}"')
    loops.bind(loops.pure(directive.loops), loops.scattered)
    loops.scatter = directive


def _spacing(loops: Loops, output: Var, tap: Var) -> tuple[int, int]:
    """How far a read moves for one step of each loop, in lowest terms."""
    if index(output).fixed or index(tap).fixed:
        return 1, 1
    terms = (reduction.term for reduction in loops.definition.reductions)
    for position in (p.substitute(loops.values) for term in terms for read in reads(term) for p in read.indices):
        # Behind an inlined Func, the sum may stand inside that Func's border or a division.
        for part in (position, *(operand for atom in position.atoms() for operand in operands(atom))):
            if output in part.terms and tap in part.terms:
                stride, dilation = part.terms[output], part.terms[tap]
                unit = math.gcd(stride, dilation) * (1 if stride > 0 else -1)
                return stride // unit, dilation // unit
    raise loops.error(
        f"no read of {loops.func} has an index that adds {output.name} and {tap.name}; "
        "slide an output loop with the tap loop of its own axis"
    )

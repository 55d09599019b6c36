"""Applies a Func's loop directives one by one, and then binds the loops that they left unbound."""

import math
from collections.abc import Collection
from itertools import takewhile
from typing import assert_never

from ...errors import listing
from ...ir.bounds import less
from ...ir.index import Var, index, product, unflatten
from ...ir.text import show_shape
from ...lang.algorithm.recurrences import Recurrence
from ...lang.schedule.directives import (
    BlocksDirective,
    FuseDirective,
    LoopDirective,
    MmaDirective,
    PersistDirective,
    PerThreadDirective,
    ReorderDirective,
    ScatterDirective,
    SliceDirective,
    SlideDirective,
    SplitDirective,
    TensorizeDirective,
    ThreadsDirective,
    TileDirective,
    UnrollDirective,
    VectorizeDirective,
)
from . import directives
from .loops import Loop, Loops
from .matrix_loops import Surroundings, take_instruction, tensorize

_DEFAULT_THREADS = 256
_MOST_LOOPS = 40
_ALONE = Surroundings()


def apply_directive(loops: Loops, directive: LoopDirective, around: Surroundings = _ALONE) -> None:
    loops.applied.append(directive)
    match directive:
        case TileDirective(sizes):
            directives.tile(loops, dict(sizes))
        case PerThreadDirective(sizes):
            directives.per_thread(loops, dict(sizes))
        case SliceDirective(sizes):
            directives.slice_steps(loops, dict(sizes))
        case SplitDirective(name, size):
            directives.split(loops, name, size, directive.outer, directive.inner)
        case FuseDirective(names):
            directives.fuse(loops, *names, into=directive.into, pitch=directive.pitch)
        case ReorderDirective(names):
            directives.reorder(loops, *names)
        case BlocksDirective(names):
            directives.bind_blocks(loops, *names)
        case ThreadsDirective(names):
            directives.bind_threads(loops, *names)
        case PersistDirective():
            directives.persist(loops, directive.teams)
        case UnrollDirective(names):
            directives.unroll(loops, *names, by=directive.by)
        case VectorizeDirective(name):
            directives.vectorize(loops, name)
        case SlideDirective(output, tap):
            directives.slide(loops, output, tap, directive.into)
        case ScatterDirective():
            directives.scatter(loops, directive)
        case MmaDirective(m, n, k):
            take_instruction(loops, around, m, n, k)
        case TensorizeDirective():
            tensorize(loops, around, directive)
        case _:
            assert_never(directive)
    if len(loops.counters) > _MOST_LOOPS:
        raise directive.error(f"{loops.func} would have more than {_MOST_LOOPS} loops; split fewer times")


def finish_loops(loops: Loops, named_places: Collection[str]) -> None:
    """Binds what the directives left unbound, and checks the threads.

    `named_places` are the loops that some stage names.
    """
    loops.named = named_places
    idle = loops.space == "global" and all(loop.reduces for loop in loops.block_loops + loops.thread_loops)
    if idle or (loops.space == "shared" and not loops.thread_loops):
        spread(loops)
    if loops.definition.recurrence:
        _order_steps(loops, loops.definition.recurrence)
    counts = [loop.extent.const for loop in loops.thread_loops]
    if not loops.distributed and math.prod(counts) > loops.arch.most_threads:
        way_out = "use a smaller tile, or give each thread more outputs with per_thread"
        if loops.form:
            way_out = "each thread loop multiplies the instruction's threads, so bind fewer, and use no per_thread"
        raise loops.last(TileDirective, ThreadsDirective, PerThreadDirective).error(
            f"{loops.func} needs {show_shape(counts)} = {math.prod(counts)} threads; {loops.arch} allows "
            f"{loops.arch.most_threads}; {way_out}"
        )


def _order_steps(loops: Loops, recurrence: Recurrence) -> None:
    """Turns the loops of a backward recurrence round. A vector is stored forwards, so its loop stays as it is."""
    steps = [loop for loop in loops.steps if loop.extent != 1]
    if steps != (wanted := sorted(steps, key=lambda loop: loop.order)):
        raise loops.last(ReorderDirective, PerThreadDirective).error(
            f"{loops.func} needs its steps along {recurrence.axis.name} in order, so "
            f"{listing(loop.name for loop in wanted)} must stay in that order"
        )
    # The lines are independent, and only a loop inside the steps has a state for each of its values.
    if loops.steps and (vector := next((loop for loop in loops.serial if loop.vectorized and not loop.order), None)):
        loops.serial = [*(loop for loop in loops.serial if loop is not vector), vector]
    if piece := loops.piece:
        loops.piece_number = loops.values[recurrence.axis].substitute({loop.var: 0 for loop in steps}) // piece
    for loop in (loop for loop in steps if recurrence.backward and not loop.vectorized):
        loops.substitute({loop: loop.extent - 1 - loop.var}, loop, [loop])


def spread(loops: Loops) -> None:
    """Shares out the outer output loops that no directive needs among the threads, if none is bound."""
    free = takewhile(
        lambda loop: not (loop.reduces or loop.order or loop.vectorized or loop.name in loops.named), loops.serial
    )
    outer = [loop for loop in free if loop.unroll is None]
    if loops.space == "shared":
        loops.distributed = True
        loops.bind(outer, loops.thread_loops)
    elif outer and loops.arch.simd_bytes and {"block", "point"}.isdisjoint(loops.named):
        _spread_rows(loops, outer)
    elif outer:
        shape = [loop.extent for loop in outer]
        points = max(_DEFAULT_THREADS // max(math.prod(loop.extent.const for loop in loops.thread_loops), 1), 1)
        blocks, threads = Loop(Var("block", product(shape).ceil_div(points))), Loop(Var("point", index(points)))
        point = index(blocks.var) * points + threads.var
        loops.substitute(dict(zip(outer, unflatten(point, shape))), outer[0], [])
        loops.tests[False].append(less(point, product(shape)))
        loops.block_loops, loops.thread_loops = [*loops.block_loops, blocks], [threads, *loops.thread_loops]
        loops.untiled = not all(extent.fixed for extent in shape[1:])


def _spread_rows(loops: Loops, outer: list[Loop]) -> None:
    """Gives each task a piece of a row, or some short rows, so that its lanes hold neighbours."""
    room, inside = _DEFAULT_THREADS, list[Loop]()
    while len(outer) > 1 and outer[-1].extent.fixed and 0 < outer[-1].extent.const <= room // 2:
        inside.insert(0, outer.pop())
        room //= inside[0].extent.const
    last = outer.pop()
    size = int(max(min(room, last.extent.range[1]), 1))
    pieces, points = Loop(Var("block", last.extent.ceil_div(size))), Loop(Var(last.name, index(size)))
    loops.substitute({last: (point := index(pieces.var) * size + points.var)}, last, [pieces, points])
    loops.tests[False].append(less(point, last.extent))
    sharing, loops.thread_loops = loops.thread_loops, []
    loops.bind([*outer, pieces], loops.block_loops)
    loops.bind([points, *inside], loops.thread_loops)
    loops.thread_loops += sharing

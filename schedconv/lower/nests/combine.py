"""Combines the accumulators of threads that share a reduction: by shuffles in a warp, then through shared memory.

The order is fixed by the schedule, so a result repeats exactly.
"""

import math
from collections.abc import Sequence

from ...ir import ops
from ...ir.bounds import equal, unproven
from ...ir.expr import Access, Buffer, Op
from ...ir.hardware import WARP
from ...ir.index import Index, Var, index
from ...ir.stmt import FULLY, Body, Event, Section, Shuffle, Store, Team, guarded
from ...ir.stmt import loops as plain_loops
from .loops import Loops


def combine(loops: Loops, accumulators: Sequence[Buffer], team: Team | None, finish: Body) -> Body:
    """Runs `finish` in the first thread of each reduction, once its `accumulators` are whole."""
    threads = [loop.var for loop in loops.thread_loops]
    if not (sharing := loops.sharing):
        return finish
    strides = {var: math.prod(later.extent.const for later in threads[n + 1 :]) for n, var in enumerate(threads)}
    # A shuffle serves the part of a loop that is bits of the thread's place in its warp.
    warp = 1 if loops.arch.simd_bytes else math.gcd(WARP, team.size if team else WARP)
    lanes = dict.fromkeys(threads, 1)
    lanes |= {var: math.gcd(var.extent.const, warp // strides[var]) for var in sharing if warp % strides[var] == 0}
    distances = sorted(strides[var] << bit for var in sharing for bit in range(lanes[var].bit_length() - 1))

    counters = [Var("element", extent) for extent in accumulators[0].shape]
    elements = [
        (accumulator[counters], reduction.op)
        for accumulator, reduction in zip(accumulators, loops.definition.reductions)
    ]
    shuffles = tuple(Shuffle(element, op, distance) for element, op in elements for distance in reversed(distances))
    body = plain_loops(counters, shuffles, FULLY) if shuffles else ()

    parts = {var: Var("part", var.extent // lanes[var]) for var in sharing if var.extent != lanes[var]}
    first = tuple(equal(var, 0) for var in sharing)
    comment = f"Combine the accumulators of {math.prod(var.extent.const for var in sharing)} threads."
    if not parts:
        return Section(comment, body), *guarded(first, finish)

    places = {var: index(var) // lanes[var] for var in threads if var.extent != lanes[var]}
    shape = (*accumulators[0].shape, *(var.extent // lanes[var] for var in places))
    buffers = [Buffer(f"{accumulator.name}_parts", accumulator.dtype, shape, "shared") for accumulator in accumulators]
    writes = tuple(
        Store(buffer[[*counters, *places.values()]], element) for buffer, (element, _) in zip(buffers, elements)
    )
    writers = unproven(equal(index(var) % lanes[var], 0) for var in sharing)
    gathered: list[Index] = [*map(index, counters), *(index(parts.get(var, var)) for var in places)]
    reads: Body = ()
    for buffer, (element, op) in zip(buffers, elements):
        update = Store(element, Op(op, (element, Access(buffer, tuple(gathered))), element.dtype))
        reads += (Store(element, ops.identity(op, element.dtype)), *plain_loops(parts.values(), (update,)))
    return (
        *(Event("fill", buffer, team) for buffer in buffers),
        Section(comment, body + guarded(writers, plain_loops(counters, writes, FULLY))),
        *(Event("wait", buffer, team) for buffer in buffers),
        *guarded(first, plain_loops(counters, reads, FULLY) + finish),
        *(Event("release", buffer, team) for buffer in buffers),
    )

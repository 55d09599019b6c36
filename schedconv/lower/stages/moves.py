"""Makes room for the new part of each kept stage, once all stages are in.

The kept elements move over, so that every read keeps its constant offset. A shared buffer that keeps more rows than it
gains would spend its time on that, so there the rows stay and their numbers go round.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...ir.bounds import less, unproven
from ...ir.expr import Access, Buffer
from ...ir.hardware import VECTOR_BYTES, Arch
from ...ir.index import Var, index
from ...ir.stmt import (
    FULLY,
    Body,
    Copy,
    Declare,
    Event,
    For,
    Section,
    Stmt,
    Team,
    ThreadFor,
    guarded,
    loops,
    map_accesses,
    transform,
)
from ...ir.text import axis_names
from .insert import after_aliases
from .window import Window


@dataclass(frozen=True)
class Kept:
    """A buffer that is first filled in the step `start`. The window's axis is numbered as the buffer has it."""

    window: Window
    start: int
    team: Team | None
    labels: tuple[str, ...]


def keep_windows(body: Body, kept: Mapping[Buffer, Kept], arch: Arch) -> Body:
    def visit(stmt: Stmt) -> Body:
        if not isinstance(stmt, For):
            return (stmt,)
        here = {b: each for b, each in kept.items() if each.window.loop is stmt.var and b in stmt.buffers}
        turning = {buffer: each.window for buffer, each in here.items() if _turns(buffer, each.window)}
        moving = {buffer: each for buffer, each in here.items() if buffer not in turning}
        declared = tuple(each for each in stmt.body if isinstance(each, Declare) and each.buffer in here)
        rest = _turned(tuple(each for each in stmt.body if each not in declared), turning)
        # The moves stand together, so that they share their barriers.
        shared = [(buffer, each.team) for buffer, each in moving.items() if buffer.space == "shared"]
        moves: Body = (
            *(Event("fill", buffer, team) for buffer, team in shared),
            *(_move(buffer, each, arch) for buffer, each in reversed(moving.items())),
            *(Event("release", buffer, team) for buffer, team in shared),
        )
        head = after_aliases(rest)
        return *declared, replace(stmt, body=(*rest[:head], *moves, *rest[head:]))

    return transform(body, visit) if kept else body


def _turns(buffer: Buffer, window: Window) -> bool:
    """Whether the rows go round. No vector may lie across the place where they wrap."""
    rows, *row = buffer.fixed_shape[window.d :]
    whole = math.gcd(rows, window.shift) * math.prod(row) * buffer.dtype.itemsize % VECTOR_BYTES == 0
    return buffer.space == "shared" and window.kept > abs(window.shift) and bool(row) and whole


def _turned(body: Body, windows: Mapping[Buffer, Window]) -> Body:
    def turn(node: Access) -> Access:
        if not (window := windows.get(node.buffer)):
            return node
        indices, rows = list(node.indices), node.buffer.fixed_shape[window.d]
        indices[window.d] = (index(window.loop) * (window.shift % rows) + indices[window.d]) % rows
        return replace(node, indices=tuple(indices))

    return map_accesses(body, turn) if windows else body


def _move(buffer: Buffer, kept: Kept, arch: Arch) -> Section:
    """Elements that take each other's places belong to one thread, which moves them in order."""
    window, shape, shared = kept.window, list(buffer.fixed_shape), buffer.space == "shared"
    d, distance = window.d, abs(window.shift)
    along = (distance, window.kept) if d == len(shape) - 1 else ()
    width = math.gcd(max(arch.copy_bytes // buffer.dtype.itemsize, 1), shape[-1], *along) if shared else 1
    shape[d] = min(distance, window.kept) if shared else window.kept
    steps = [1] * (len(shape) - 1) + [width]
    counters = [Var(*each) for each in zip(axis_names(len(shape), kept.labels), map(index, shape), steps)]
    part = Var("part", index(window.warm_up if shared else 1))
    place = index(part) * distance + counters[d]
    target, source = list(map(index, counters)), list(map(index, counters))
    target[d] = place if window.shift > 0 else -place + window.kept + distance - steps[d]
    source[d] = target[d] + window.shift
    body = guarded(unproven([less(place, window.kept)]), (Copy(buffer[target], buffer[source], width),))
    if shared:
        body = (ThreadFor(tuple(counters), (For(part, body, FULLY),), unroll=FULLY, team=kept.team),)
        body = guarded(unproven([less(kept.start, window.loop)]), body)
    else:
        body = loops(counters, body, FULLY)
    return Section(f"Keep what the last step left in {buffer.name} for this one.", body)

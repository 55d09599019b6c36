"""Lays out a kernel's shared memory as one arena, and lists what the kernel is passed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...errors import listing
from ...ir.expr import Buffer
from ...ir.hardware import BULK_ALIGNMENT, STATIC_SHARED_BYTES, VECTOR_BYTES, round_up
from ...ir.index import Index, Size
from ...ir.program import Allocation, Launch
from ...ir.stmt import (
    Body,
    BulkCopy,
    BulkStore,
    Copy,
    LoadMatrices,
    Mma,
    Pick,
    all_accesses,
    find,
    tensor_maps,
    used_by,
    walk,
)
from ...ir.tensor_cores import GROUP, RUN_BYTES
from ...ir.text import show_shape
from ...lang.schedule.directives import BufferDirective, PersistDirective, StageDirective, ThreadsDirective
from ..plan import Plan
from .reuse import share_bytes


def make_launch(
    outputs: tuple[Buffer, ...],
    body: Body,
    grid: tuple[Index, ...],
    persistent: bool,
    threads: int,
    order: Sequence[Buffer | Size],
    causes: Mapping[Buffer, BufferDirective],
    kept: Iterable[Buffer],
) -> Launch:
    """Parameters come in the `order` given, after any tensor maps."""
    bulk = find(body, BulkCopy)
    copies = {stmt.buffer: stmt.copies for stmt in find(body, Pick)}
    buffers = dict.fromkeys(
        [*(b for s in bulk for b in (s.target, s.mbarrier)), *(c.buffer for c in all_accesses(body))]
    )
    buffers |= dict.fromkeys(copies)
    alignments = {stmt.target: BULK_ALIGNMENT for stmt in bulk}
    for stmt in walk(body):
        if isinstance(stmt, Copy) and stmt.elements > 1:
            for buffer in (stmt.target.buffer, stmt.source.buffer):
                alignments[buffer] = max(alignments.get(buffer, 1), stmt.elements * buffer.dtype.itemsize)
    reach: dict[Buffer, int] = {}
    for buffer, end in _matrices(body):
        reach[buffer] = max(reach.get(buffer, 0), end)
        alignments[buffer] = max(alignments.get(buffer, 1), RUN_BYTES)
    alignments |= {buffer: GROUP * buffer.swizzle for buffer in buffers if buffer.swizzle}

    def alignment(buffer: Buffer) -> int:
        return alignments.get(buffer, buffer.dtype.itemsize)

    mbarriers = {stmt.mbarrier for stmt in bulk}
    # These are in use at times that their loads and stores do not show, so they keep their bytes to themselves.
    lasting = {*copies, *reach, *kept, *mbarriers, *(s.source for s in find(body, BulkStore))}
    in_shared = [buffer for buffer in buffers if buffer.space == "shared"]
    slots = share_bytes(body, set(in_shared) - lasting, {buffer for buffer in in_shared if _is_bulk(buffer, causes)})
    mates = {buffer: slot for slot in slots for buffer in slot}
    offsets: dict[Buffer, int] = {}
    shared, end, padding, reached = [], 0, 0, 0
    for buffer in sorted(in_shared, key=alignment, reverse=True):
        count, stride = copies.get(buffer, 1), round_up(buffer.nbytes, alignment(buffer))
        # Dead rows may read whatever lies behind their buffer, but racecheck would report an mbarrier's phase there.
        offset = offsets.get(buffer, round_up(max(end, reached * (buffer in mbarriers)), alignment(buffer)))
        if buffer not in offsets:
            offsets |= dict.fromkeys(slot := mates.get(buffer, [buffer]), offset)
            end, padding = offset + stride * (count - 1) + slot[0].nbytes, padding + alignment(buffer)
        shared.append(Allocation(buffer, offset, count, stride))
        reached = max(reached, offset + stride * (count - 1) + reach[buffer]) if buffer in reach else reached
    end = max(end, reached)

    passed = (item for item in used_by(body, order) if not (isinstance(item, Buffer) and item.space == "constant"))
    # Static arrays are laid out by CUDA's compiler, which may pad them in another order.
    dynamic = (
        bool(copies)
        or len(mates) > len(slots)
        or any(p.buffer in reach or p.buffer.swizzle for p in shared)
        or end + padding > STATIC_SHARED_BYTES
    )
    parameters = (*tensor_maps(body), *passed)
    return Launch(outputs, parameters, grid, persistent, threads, body, tuple(shared), end, dynamic, alignments)


def _is_bulk(buffer: Buffer, causes: Mapping[Buffer, BufferDirective]) -> bool:
    """Whether a bulk copy may fill it, in this variant or another."""
    return isinstance(cause := causes.get(buffer), StageDirective) and cause.copy == "bulk"


def _matrices(body: Body) -> Iterator[tuple[Buffer, int]]:
    """The buffers that tensor cores read, each with the bytes that one of those reads may reach to."""
    for stmt in walk(body):
        if isinstance(stmt, LoadMatrices):
            buffer = stmt.source.buffer
            end = int(stmt.source.address.range[1]) * buffer.dtype.itemsize + RUN_BYTES
            yield buffer, round_up(end, buffer.swizzle or 1)
        elif isinstance(stmt, Mma):
            yield from ((first.buffer, 0) for first in stmt.operands)
            for first, strides, rows in stmt.described:
                swizzle, size = first.buffer.swizzle, first.dtype.itemsize
                last = strides.element(rows - 1, stmt.instruction.depth - 1, swizzle // size) + 1
                yield first.buffer, round_up((int(first.address.range[1]) + last) * size, swizzle)


def check_shared(launch: Launch, plan: Plan, causes: Mapping[Buffer, BufferDirective]) -> None:
    mbarriers = {stmt.mbarrier for stmt in find(launch.body, BulkCopy)}
    slots: dict[int, list[Allocation]] = {}
    for place in sorted(launch.shared, key=lambda place: -place.buffer.nbytes):
        if place.buffer not in mbarriers:
            slots.setdefault(place.offset, []).append(place)
    places = [place for place in launch.shared if place.buffer not in mbarriers and place is slots[place.offset][0]]

    def room(place: Allocation) -> int:
        """The bytes to allow for the largest stage of a slot.

        Every variant must fit, so a stage is counted as the bulk engine would need it: aligned, with an mbarrier.
        """
        bulk = any(_is_bulk(other.buffer, causes) for other in slots[place.offset])
        size = round_up(place.buffer.nbytes, GROUP * place.buffer.swizzle or 1)
        return place.copies * (round_up(size, BULK_ALIGNMENT) + VECTOR_BYTES if bulk else round_up(size, VECTOR_BYTES))

    if (needed := max(sum(map(room, places)), launch.shared_bytes)) > plan.arch.shared_bytes:
        parts = listing(
            f"{p.buffer.name} {f'{p.copies} x ' * (p.copies > 1)}{show_shape(p.buffer.shape)} x "
            f"{p.buffer.dtype.itemsize} = {p.buffer.nbytes * p.copies}"
            for p in places
        )
        if others := sum(map(len, slots.values())) - len(slots):
            parts += f", whose bytes also serve {others} more"
        message = (
            f"a block of {launch.output.name} needs {needed} bytes of shared memory ({parts}); {plan.arch} allows "
            f"{plan.arch.shared_bytes}; use a smaller tile, or take a reduction in parts with slice"
        )
        largest = max(places, key=room).buffer
        teams = any(isinstance(each, PersistDirective) and each.teams for each in plan.loops[launch.output])
        if teams and largest in causes and not causes[largest].per:
            message += '; a stage that changes with the tile holds every team\'s part, unless it has per="team"'
        raise causes[largest].error(message) if largest in causes else plan.blame((ThreadsDirective,), message)

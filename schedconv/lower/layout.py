"""Lays out a kernel's shared memory as one arena, and lists what the kernel is passed."""

from collections.abc import Mapping, Sequence

from ..errors import listing
from ..hardware import BULK_ALIGNMENT, STATIC_SHARED_BYTES, Arch
from ..ir.expr import Buffer
from ..ir.index import Index, Size
from ..ir.program import Allocation, Launch
from ..ir.stmt import Body, BulkCopy, Copy, all_accesses, own_indices, walk
from ..ir.text import show_shape
from ..schedule.directive import Directive


def make_launch(
    output: Buffer, body: Body, grid: tuple[Index, ...], threads: int, order: Sequence[Buffer | Size]
) -> Launch:
    """Parameters come in the `order` given, after any tensor maps."""
    bulk = [stmt for stmt in walk(body) if isinstance(stmt, BulkCopy)]
    buffers = dict.fromkeys([*(b for s in bulk for b in (s.target, s.signal)), *(c.buffer for c in all_accesses(body))])
    alignments = {stmt.target: BULK_ALIGNMENT for stmt in bulk}
    for stmt in walk(body):
        if isinstance(stmt, Copy) and stmt.cells > 1:
            for buffer in (stmt.target.buffer, stmt.source.buffer):
                alignments[buffer] = max(alignments.get(buffer, 1), stmt.cells * buffer.dtype.itemsize)

    def alignment(buffer: Buffer) -> int:
        return alignments.get(buffer, buffer.dtype.itemsize)

    shared, end, padding = [], 0, 0
    for buffer in sorted((b for b in buffers if b.space == "shared"), key=alignment, reverse=True):
        shared.append(Allocation(buffer, -(-end // alignment(buffer)) * alignment(buffer)))
        end, padding = shared[-1].offset + buffer.nbytes, padding + alignment(buffer)

    indices = [value for stmt in walk(body) for value in own_indices(stmt)]
    indices += [extent for buffer in buffers for extent in buffer.shape[1:]]
    used = {*buffers, *(symbol for value in indices for symbol in value.symbols)}
    passed = [item for item in order if item in used and not (isinstance(item, Buffer) and item.space == "constant")]
    # Static arrays are laid out by CUDA's compiler, which may pad them in another order.
    dynamic = end + padding > STATIC_SHARED_BYTES
    parameters = (*(stmt.source for stmt in bulk), *passed)
    return Launch(output, parameters, grid, threads, body, tuple(shared), end, dynamic, alignments)


def check_shared(launch: Launch, arch: Arch, causes: Mapping[Buffer, Directive]) -> None:
    stages = [place.buffer for place in launch.shared if place.buffer in causes]
    # Every variant must fit, so each stage is counted as the bulk engine would need it: aligned, with a signal.
    bulk = sum(causes[buffer].option("copy") == "bulk" for buffer in stages)
    needed = sum(-(-buffer.nbytes // 16) * 16 for buffer in stages) + bulk * BULK_ALIGNMENT
    if needed > arch.shared_bytes:
        parts = listing(f"{b.name} {show_shape(b.shape)} x {b.dtype.itemsize} = {b.nbytes}" for b in stages)
        raise causes[max(stages, key=lambda buffer: buffer.nbytes)].error(
            f"a block of {launch.output.name} needs {needed} bytes of shared memory ({parts}); {arch} allows "
            f"{arch.shared_bytes}; use a smaller tile, or take a reduction in parts with slice"
        )

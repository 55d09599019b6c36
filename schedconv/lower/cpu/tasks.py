"""Numbers a kernel's blocks as tasks, and lays out the scratch memory that each core needs for one."""

from collections.abc import Collection, Sequence

from ...errors import listing
from ...ir.expr import Buffer, Pairs
from ...ir.hardware import CACHE_LINE, round_up
from ...ir.index import Index, Size, Var, fold, index, product, unflatten
from ...ir.program import BLOCK_INDEX, BLOCKS, TURNS, Allocation, Launch
from ...ir.stmt import Body, If, Let, Section, all_accesses, buffers_of, used_by
from ...ir.text import show_shape
from ...lang.schedule.directives import ComputeAtDirective, StageDirective, TileDirective
from ..arena import first_fit
from ..plan import Plan

TASK = BLOCK_INDEX[0]
_PERSISTENT_TASKS = 256  # whatever the number of cores


def map_tasks(body: Body, blocks: Sequence[Var], tile_loops: Collection[Var]) -> tuple[Body, Index]:
    """The statements of one task, and the number of tasks."""
    if tile_loops:
        (block,), tiles = blocks, product(var.extent for var in tile_loops)
        tasks = fold("nearest", tiles, index(_PERSISTENT_TASKS + 1))
        lets = Let(BLOCKS, tasks), Let(block, index(TASK)), Let(TURNS, (tiles - 1 - block) // BLOCKS + 1)
        return (*lets, *body), tasks
    blocks = [var for var in blocks if var.extent != 1]
    counts = [var.extent for var in blocks]
    return (*map(Let, blocks, unflatten(index(TASK), counts)), *body), product(counts)


def make_task(
    outputs: tuple[Buffer, ...], body: Body, tasks: Index, order: Sequence[Buffer | Size], plan: Plan
) -> Launch:
    buffers = {element.buffer: None for element in all_accesses(body) if element.buffer.space == "shared"}
    lengths = {buffer: round_up(buffer.nbytes, CACHE_LINE) for buffer in buffers}
    offsets, end = first_fit(lengths, _steps(body))
    if end > plan.arch.shared_bytes:
        parts = listing(f"{buffer.name} {show_shape(buffer.shape)}" for buffer in buffers)
        raise plan.blame(
            (TileDirective, StageDirective, ComputeAtDirective),
            f"a task of {outputs[0].name} needs {end} bytes of scratch memory ({parts}), and each core may have "
            f"{plan.arch.shared_bytes}; use a smaller tile, or take a reduction in parts with slice",
        )
    places = tuple(Allocation(buffer, offsets[buffer], 1, lengths[buffer]) for buffer in buffers)
    split = {buffer.whole: buffer for stmt in body for buffer in buffers_of(stmt) if isinstance(buffer, Pairs)}
    used = used_by(body, [split.get(item, item) if isinstance(item, Buffer) else item for item in order])
    passed = tuple(item.whole if isinstance(item, Pairs) else item for item in used)
    return Launch(outputs, passed, (tasks, index(1), index(1)), False, 0, body, places, end, True, {})


def _steps(body: Body) -> list[frozenset[Buffer]]:
    """The buffers of each step that runs once. Those of a loop may all hold something for its next round."""
    steps = []
    for stmt in body:
        once = isinstance(stmt, Section) or (isinstance(stmt, If) and not stmt.otherwise)
        steps += _steps(stmt.body) if once and isinstance(stmt, Section | If) else [buffers_of(stmt)]
    return steps

"""Maps the block loops onto CUDA's grid, and lets a kernel start before the last one ends."""

from collections.abc import Iterable, Sequence

from ...ir.bounds import at_most
from ...ir.hardware import MAX_GRID
from ...ir.index import Index, Var, index, product, unflatten
from ...ir.program import BLOCK_INDEX, BLOCKS, GRID_SIZE, TURNS
from ...ir.stmt import Body, GridWait, Let, Stmt, buffers_of, tensor_maps
from ..variant import Variant


def map_blocks(body: Body, blocks: Sequence[Var], variant: Variant) -> tuple[Body, tuple[Index, ...]]:
    """A dimension each for the last two loops and one for the rest; if those are too long, all in x."""
    blocks = [var for var in blocks if var.extent != 1]
    groups = [blocks[-1:], blocks[-2:-1], blocks[:-2]]
    grid = [product(var.extent for var in group) for group in groups]
    if not variant.ask(at_most(extent, limit) for extent, limit in zip(grid[1:], MAX_GRID[1:])):
        groups, grid = [blocks, [], []], [product(grid), index(1), index(1)]
    lets = (
        Let(var, value)
        for group, place in reversed(list(zip(groups, BLOCK_INDEX)))
        for var, value in zip(group, unflatten(index(place), [var.extent for var in group]))
    )
    return (*lets, *body), tuple(grid)


def map_persistent(body: Body, block: Var, tile_loops: Iterable[Var]) -> tuple[Body, tuple[Index, ...]]:
    """Maps a persistent kernel onto the grid, which has at most a block a tile."""
    tiles = product(var.extent for var in tile_loops)
    lets = Let(BLOCKS, index(GRID_SIZE)), Let(block, index(BLOCK_INDEX[0]))
    return (*lets, Let(TURNS, (tiles - 1 - block) // BLOCKS + 1), *body), (tiles, index(1), index(1))


def wait_for_last_kernel(body: Body) -> Body:
    """Lets the kernel start early, by a wait ahead of its first use of global memory.

    Even a kernel with none waits, for the next one's sake. The wait would not cover the copy to a `__constant__`
    symbol, so a kernel that reads one starts as any other does.
    """
    if any(buffer.space == "constant" for stmt in body for buffer in buffers_of(stmt)):
        return body

    def is_global(stmt: Stmt) -> bool:
        return bool(tensor_maps((stmt,))) or any(buffer.space == "global" for buffer in buffers_of(stmt))

    first = next((n for n, stmt in enumerate(body) if is_global(stmt)), len(body))
    return *body[:first], GridWait(tensor_maps(body)), *body[first:]

"""Maps the block loops onto CUDA's grid, and decides whether indices fit 32 bits."""

from collections.abc import Iterable, Iterator, Sequence

from ...ir.bounds import at_most, less
from ...ir.hardware import MAX_GRID
from ...ir.index import Atom, Div, Fold, Index, Mod, Product, Size, Var, index, operands, product, unflatten
from ...ir.program import BLOCK_INDEX, BLOCKS, GRID_SIZE, MOST_PERSISTENT_BLOCKS, TURNS
from ...ir.stmt import (
    Body,
    GridWait,
    Let,
    Stmt,
    all_accesses,
    buffers_of,
    own_indices,
    tensor_maps,
    walk,
)
from ...lang.schedule.directives import FuseDirective, SliceDirective, SplitDirective, StageDirective, TileDirective
from ..plan import Plan
from ..variant import Variant

_NARROW_LIMIT = 2**31 - 2**20  # leaves room for a loop's last step
_WIDE_LIMIT = 2**62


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


def fits_32_bits(body: Body, grid: Sequence[Index], variant: Variant, plan: Plan) -> bool:
    """Bounds every index, every step on the way to one, and every array by one polynomial in the sizes."""
    values = {value: None for stmt in walk(body) for value in own_indices(stmt)}
    values |= {product(element.buffer.shape) + _taken_back(element.address): None for element in all_accesses(body)}
    terms: dict[Atom, int] = {}
    const = 0
    parts = {part: None for value in (*values, product(grid)) for part in _parts(value)}
    for bound in map(_magnitude, parts):
        terms |= {atom: max(factor, terms.get(atom, 0)) for atom, factor in bound.terms.items()}
        const = max(const, bound.const)
    if (largest := max([const, *terms.values()])) >= _WIDE_LIMIT:
        message = f"an index would reach {largest:.3g}, which 64 bits do not hold; use smaller tiles, splits or shapes"
        raise plan.blame((SplitDirective, TileDirective, SliceDirective, FuseDirective, StageDirective), message)
    return variant.ask([less(Index(terms, const), _NARROW_LIMIT)])


def _taken_back(address: Index) -> Index:
    """How far a sum of some of its terms may pass the whole."""
    terms = (Index({atom: factor}) for atom, factor in address.terms.items())
    return sum((_magnitude(term) for term in terms if term.range[0] < 0), index(max(-address.const, 0)))


def _parts(value: Index) -> Iterator[Index]:
    yield value
    for atom in value.atoms():
        yield from operands(atom)
        if isinstance(atom, Fold):
            yield atom.extent * 2


def _magnitude(value: Index) -> Index:
    total = index(abs(value.const))
    for atom, factor in value.terms.items():
        match atom:
            case Size():
                bound = index(atom)
            case Var(_, limit) | Mod(_, limit) | Fold(_, _, limit):
                bound = _magnitude(limit)
            case Div(dividend, divisor):
                bound = _magnitude(dividend).ceil_div(divisor.const if divisor.fixed else 1)
            case Product():
                bound = product(map(_magnitude, operands(atom)))
            case _ if atom in (BLOCKS, TURNS):
                # Their product passes the count of tiles, which the grid stands for, by less than one turn.
                bound = index(MOST_PERSISTENT_BLOCKS if atom is BLOCKS else 1)
            case _:
                bound = index(0)  # CUDA's own indices: the grid's size is counted
        total += bound * abs(factor)
    return total

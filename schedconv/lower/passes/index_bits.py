"""Bounds a kernel's indices, which decides whether they are worked out in 32 bits or in 64."""

from collections.abc import Iterator, Sequence

from ...ir.bounds import less
from ...ir.index import Atom, Div, Fold, Index, Mod, Product, Size, Var, index, operands, product
from ...ir.program import BLOCKS, MOST_PERSISTENT_BLOCKS, TURNS
from ...ir.stmt import Body, all_accesses, own_indices, walk
from ...lang.schedule.directives import FuseDirective, SliceDirective, SplitDirective, StageDirective, TileDirective
from ..plan import Plan
from ..variant import Variant

_NARROW_LIMIT = 2**31 - 2**20  # leaves room for a loop's last step
_WIDE_LIMIT = 2**62


def fits_32_bits(bound: Index, variant: Variant) -> bool:
    return variant.ask([less(bound, _NARROW_LIMIT)])


def check_indices(body: Body, grid: Sequence[Index], plan: Plan) -> Index:
    """One polynomial in the sizes that bounds every index, every step on the way to one, and every array.

    It refuses what 64 bits cannot hold.
    """
    values = {value: None for stmt in walk(body) for value in own_indices(stmt)}
    elements = {(element.buffer, element.indices): element for element in all_accesses(body)}
    lengths = {buffer: product(buffer.shape) for buffer in dict.fromkeys(buffer for buffer, _ in elements)}
    values |= {lengths[element.buffer] + _taken_back(element.address): None for element in elements.values()}
    terms: dict[Atom, int] = {}
    const = 0
    parts = {part: None for value in (*values, product(grid)) for part in _parts(value)}
    for bound in map(_magnitude, parts):
        terms |= {atom: max(factor, terms.get(atom, 0)) for atom, factor in bound.terms.items()}
        const = max(const, bound.const)
    if (largest := max([const, *terms.values()])) >= _WIDE_LIMIT:
        message = f"an index would reach {largest:.3g}, which 64 bits do not hold; use smaller tiles, splits or shapes"
        raise plan.blame((SplitDirective, TileDirective, SliceDirective, FuseDirective, StageDirective), message)
    return Index(terms, const)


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

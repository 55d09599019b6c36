"""The rules for shapes, axes and their order in memory. A length is an index, which may hold open sizes."""

from collections.abc import Sequence
from typing import TypeAlias

from ...errors import AlgorithmError
from ...ir.index import Index, Product, factors, index, product
from ...ir.text import show_indices

Shape: TypeAlias = tuple[Index, ...]
Order: TypeAlias = tuple[int, ...]  # the model's axes, as they lie in memory


def as_shape(lengths: Sequence[int | Index]) -> Shape:
    return tuple(map(index, lengths))


def shown(shape: Shape) -> str:
    return f"({show_indices(shape)})"


def planar(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def order_by(steps: Sequence[float]) -> Order:
    """The order of axes that lie so many elements apart. One whose step is 0 may go anywhere."""
    rank = len(steps)
    moving = sorted((axis for axis in range(rank) if steps[axis]), key=lambda axis: -steps[axis])
    usual = (channels_last(rank), planar(rank)) if rank > 3 else (planar(rank),)
    fitting = (order for order in usual if [axis for axis in order if steps[axis]] == moving)
    return next(fitting, (*(axis for axis in range(rank) if not steps[axis]), *moving))


def strides_of(shape: Shape, order: Order) -> Shape:
    return tuple(product(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape)))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise AlgorithmError(f"it names axis {axis} of a tensor that has {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    if len({*(found := [axis_of(axis, rank) for axis in axes])}) < len(found):
        raise AlgorithmError(f"it names an axis twice, in {list(axes)}")
    return found


def quotient(lengths: Sequence[Index], others: Sequence[Index]) -> Index:
    """The product of some lengths over that of others, with the open factors that they share cancelled."""
    top, bottom = ([each for length in side for each in _factors(length)] for side in (lengths, others))
    for factor in [factor for factor in bottom if not factor.fixed]:
        if factor in top:
            top.remove(factor)
            bottom.remove(factor)
    return product(top) // product(bottom)


def _factors(length: Index) -> list[Index]:
    if length.const or len(length.terms) != 1:
        return [length]
    ((atom, scale),) = length.terms.items()
    return [index(scale), *map(index, factors(atom) if isinstance(atom, Product) else (atom,))]

"""The rules for shapes and axes. A length is an index, which may hold the batch."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...errors import AlgorithmError
from ...ir.index import Index, index, product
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


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise AlgorithmError(f"it names axis {axis} of a tensor that has {rank}")
    return axis % rank


def integers(value: Any, what: str) -> list[int]:
    if not isinstance(value, np.ndarray):
        raise AlgorithmError(f"its {what} must be a constant of the model")
    if value.ndim > 1 or value.dtype.kind != "i":
        raise AlgorithmError(f"its {what} must be a list of integers, not {value.dtype} of shape {value.shape}")
    return [int(number) for number in value.flat]


def fixed(lengths: Sequence[Index], what: str) -> list[int]:
    if not all(length.fixed for length in lengths):
        raise AlgorithmError(f"{what} cannot depend on the batch, as in {shown(tuple(lengths))}; fix it with shapes=")
    return [length.const for length in lengths]


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = [{*column} - {index(1)} for column in zip(*(as_shape([1] * (rank - len(s))) + s for s in shapes))]
    if any(len(column) > 1 for column in columns):
        raise AlgorithmError(f"the shapes {' and '.join(map(shown, shapes))} do not broadcast")
    return tuple(next(iter(column), index(1)) for column in columns)


def flattened(shape: Shape, axis: int) -> Shape:
    axis = axis if axis == len(shape) else axis_of(axis, len(shape))
    return product(shape[:axis]), product(shape[axis:])


def reshaped(shape: Shape, wanted: Sequence[int], allow_zero: bool) -> Shape:
    """The shape after a reshape. A 0 keeps a length unless `allow_zero`, and a -1 takes what is left."""
    lengths = [shape[d] if n == 0 and not allow_zero and d < len(shape) else index(n) for d, n in enumerate(wanted)]
    elements = product(shape)
    if wanted.count(-1) == 1 and (rest := product(n for n in lengths if n != -1)) != 0:
        lengths[wanted.index(-1)] = elements // rest if rest.fixed else index(elements.stride // rest.stride)
    if product(lengths) != elements or min(wanted, default=0) < -1 or wanted.count(-1) > 1:
        way = "" if elements.fixed else " for every batch; fix the batch with shapes="
        raise AlgorithmError(f"a tensor of shape {shown(shape)} cannot take the shape {tuple(wanted)}{way}")
    return tuple(lengths)

"""Casts a layer's arrays as `torch.autocast` does those of PyTorch's own."""

from collections.abc import Callable, Sequence
from typing import Any

from ...lang.arrays import autocast_type
from .tensors import Array

# By the name of the function that checks the call. The second kind is widened only on a GPU.
_NARROWED = "convolution", "transposed", "dense"
_WIDENED = "shares", "response_norm", "rows_normalised", "groups_normalised"


def cast(check: Callable[..., Any], arrays: Sequence[Array]) -> tuple[Array, ...]:
    def one(array: Array) -> Array:
        if (narrow := autocast_type(array)) is None:
            return array
        if check.__name__ in _NARROWED:
            return array.to(narrow)
        return array.float() if check.__name__ in _WIDENED and array.is_cuda else array

    return tuple(map(one, arrays))

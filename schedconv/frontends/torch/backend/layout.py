"""How PyTorch's tensors lie in memory, as orders of their axes."""

from collections.abc import Sequence
from typing import Any

import torch

from ...graph.shapes import Order, as_shape, order_by, strides_of


def traced_value(length: Any) -> int:
    """A length in the call that was traced. Reading it so adds no guard."""
    return int(length.node.hint or 0) if isinstance(length, torch.SymInt) else int(length)


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> Order | None:
    """None if the elements have gaps between them, or repeat."""
    order = order_by([stride if length > 1 else 0 for length, stride in zip(shape, strides)])
    packed = strides_of(as_shape(shape), order)
    return order if 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, packed, strides)) else None


def _traced(tensor: Any) -> tuple[list[int], list[int]]:
    return list(map(traced_value, tensor.shape)), list(map(traced_value, tensor.stride()))


def is_traced_dense(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.layout == torch.strided and dense_order(*_traced(value)) is not None
    )


def traced_order(tensor: Any) -> Order:
    return order_by([stride if length > 1 else 0 for length, stride in zip(*_traced(tensor))])


def restored(tensor: Any, order: Order, dtype: Any) -> Any:
    """The tensor in this order and type."""
    return tensor.to(dtype).permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])

"""The library's algorithms, with results of the input's type as in PyTorch."""

from collections.abc import Callable
from typing import Any

import schedconv as sc

from ... import library
from ...library.parts import Source, define
from .tensors import FLOATS


def weighted(
    input: sc.Input,
    weight: sc.Input,
    bias: sc.Input | None = None,
    *,
    layer: Callable[..., sc.Func],
    tf32: bool,
    relu: bool = False,
    turned: bool = False,
    **options: Any,
) -> sc.Func:
    """A layer that multiplies by weights. A `turned` one then moves its result's channels from last to first."""

    def finish(total: sc.Expr) -> sc.Expr:
        if bias is not None and not bias.shape:
            total = total + bias
        if relu:  # integers wrap first
            total = library.relu(total if input.dtype.name in FLOATS else sc.cast(total, input.dtype))
        return sc.cast(total, input.dtype)

    factors = [_converted(factor, "tf32") if tf32 else factor for factor in (input, weight)]
    result = layer(*factors, bias if bias is not None and bias.shape else None, then=finish, **options)
    return _planar(result, batched=options["output_layout"].startswith("N")) if turned else result


def _planar(tensor: Source, batched: bool = True) -> sc.Func:
    *others, channel = at = sc.axes(**{f"i{d}": length for d, length in enumerate(tensor.shape)})
    return define("planar", (*others[:batched], channel, *others[batched:]), tensor[at])


def rounded(input: sc.Input, layer: Callable[..., sc.Func], **options: Any) -> sc.Func:
    """A layer with no weights, whose arithmetic may be wider than its input."""
    return layer(input, then=lambda value: sc.cast(value, input.dtype), **options)


def softmax(input: sc.Input, axis: int, dtype: str, channels_last: bool) -> sc.Func:
    values = _planar(input) if channels_last else input  # the result is not
    # The library computes in float32 or float64, so only other casts need a step of their own.
    if dtype != input.dtype.name and not (dtype == "float32" and input.dtype.name in FLOATS[:2]):
        values = _converted(values, dtype)
    return library.softmax(values, axis, then=lambda share: sc.cast(share, dtype))


def _converted(tensor: Source, dtype: str) -> sc.Func:
    return library.elementwise(lambda value: sc.cast(value, dtype), tensor, name=f"{tensor.name}_{dtype}")

"""The library's algorithms, with results of the input's type as in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import schedconv as sc

from ... import library
from ...lang.algorithm.types import widened
from ...library.parts import Source, axes_of, define, product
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


def normalised(
    input: sc.Input,
    weight: sc.Input | None = None,
    bias: sc.Input | None = None,
    running_mean: sc.Input | None = None,
    running_var: sc.Input | None = None,
    *,
    over: tuple[int, ...],
    channels: tuple[int, ...],
    eps: float,
    tracked: bool = False,
) -> sc.Func | tuple[sc.Func, ...]:
    """By the running statistics, or by those `over` some axes. The other arrays lie along the `channels`.

    If `tracked`, each channel's mean and unbiased variance follow the result.
    """
    real, here, terms = widened(input.dtype), axes_of(input.shape), axes_of(input.shape, "r")
    channel, value = tuple(here[d] for d in channels), sc.cast(input[here], real)

    def count(dims: Sequence[int]) -> sc.Expr:
        return product(sc.cast(input.shape[d], real) for d in dims)

    def average(name: str, term: Callable[[sc.Expr], sc.Expr]) -> sc.Expr:
        rest = tuple(axis for d, axis in enumerate(here) if d not in over)
        each = sc.cast(input[tuple(terms[d] if d in over else axis for d, axis in enumerate(here))], real)
        return define(name, rest, sc.sum(term(each), [terms[d] for d in sorted(over)]) / count(over))[rest]

    if running_mean is not None and running_var is not None:
        centred, variance = value - running_mean[channel], sc.cast(running_var[channel], real)
    else:
        # The second pass also finds the first one's rounding error, which under a large mean can pass the deviation.
        mean = average("mean", lambda each: each)
        error = average("error", lambda each: each - mean)
        spread = average("square", lambda each: (each - mean) * (each - mean)) - error * error
        centred, variance = value - mean - error, sc.maximum(0, spread)
    scaled = centred * sc.rsqrt(variance + eps)
    scaled = scaled if weight is None else scaled * weight[channel]
    result = define("norm", here, sc.cast(scaled if bias is None else scaled + bias[channel], input.dtype))
    if not tracked:
        return result
    statistics = {"batch_mean": mean + error, "batch_var": variance * count(over) / (count(over) - 1)}
    if 0 not in over:
        statistics = {name: sc.sum(each, here[0]) / count([0]) for name, each in statistics.items()}
    return result, *(define(name, channel, each) for name, each in statistics.items())


def _converted(tensor: Source, dtype: str) -> sc.Func:
    return library.elementwise(lambda value: sc.cast(value, dtype), tensor, name=f"{tensor.name}_{dtype}")

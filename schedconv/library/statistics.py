"""Running sums and histograms, with NumPy's conventions."""

from numbers import Real
from typing import Any

import numpy as np

import schedconv as sc

from ..ir.ops import is_float
from ..lang.algorithm.types import find_type, holds
from .parts import (
    Source,
    Then,
    Weights,
    as_tensor,
    axes_of,
    axis_number,
    check_alike,
    define,
    replaced,
    shape_of,
    unused_name,
    whole,
)


def cumsum(
    values: Source,
    axis: int = -1,
    *,
    reverse: bool = False,
    dtype: Any = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """The sum of each element and those before it, or with `reverse` after it. It has the type of a sum of them all."""
    d, axes, name = axis_number(axis, values), axes_of(values.shape), name or unused_name("cumsum", values)
    if dtype is not None and find_type(dtype).itemsize < 4:
        raise sc.AlgorithmError(f"a running sum has 32 or 64 bits, and {dtype} has not; narrow its result with then=")
    term = sc.cast(values[axes], sc.sum(values[axes], axes[d], dtype).dtype)

    def running(name: str, term: sc.Expr) -> sc.Func:
        total = sc.Func(name, term.dtype)
        total[axes] = sc.border(total, "constant")[replaced(axes, d, axes[d] + (1 if reverse else -1))] + term
        return total

    if term.dtype.kind == "c":  # whose parts are each a running sum, which can be shared out and stays accurate
        parts = (running(f"{name}_{part.__name__}", part(term))[axes] for part in (sc.real, sc.imag))
        return define(name, axes, sc.complex(*parts), then)
    return running(name, term) if then is None else define(name, axes, running(f"{name}_sum", term)[axes], then)


def histogram(
    values: Source,
    bins: int | sc.Expr = 256,
    range: tuple[float, float] | None = None,
    weights: Weights | None = None,
    *,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Counts the elements, or adds their weights, in equal bins over `range`. The last bin includes its upper edge.

    With no range the values are whole numbers, and each has the bin of that number. Others are left out.
    """
    if isinstance(bins, list | tuple | np.ndarray):
        raise sc.AlgorithmError("bins= is the number of bins, which are equal; give their ends as range=(low, high)")
    weights = None if weights is None else as_tensor(weights, "weights", name, values)
    axes, name = axes_of(shape_of(values, "the values")), name or unused_name("histogram", values, weights)
    (b,), value = sc.axes(b=bins), values[axes]
    if weights is not None:
        check_alike(weights, values, "the weights")
    if range is not None:
        value = _bin_of(value, whole(bins, "with a range, bins"), range, f"{name}_edges")
    elif is_float(value.dtype):
        raise sc.AlgorithmError(f"{values.name} is {value.dtype}, so its histogram needs range=(low, high)")
    return define(name, (b,), sc.sum(1 if weights is None else weights[axes], axes, where=value == b), then)


def _bin_of(value: sc.Expr, bins: int, ends: Any, name: str) -> sc.Expr:
    """The number of the value's bin.

    Rounding may put a value beside its bin, so it is compared with the edges there. It is -1 outside them all.
    """
    numbers = isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, Real) for end in ends)
    if not (numbers and -np.inf < ends[0] < ends[1] < np.inf):
        raise sc.AlgorithmError(f"range= takes two finite numbers, the lower first, not {ends!r}")
    dtype = "float32" if is_float(value.dtype) and value.dtype.itemsize <= 4 else "float64"
    with np.errstate(all="ignore"):
        places = np.linspace(float(ends[0]), float(ends[1]), bins + 1).astype(dtype)
    if not (np.isfinite(places).all() and (places[:-1] < places[1:]).all()):
        raise sc.AlgorithmError(f"{dtype} cannot tell {bins} bins apart from {ends[0]} to {ends[1]}")
    value, edges, (low, high) = sc.cast(value, dtype), sc.constant(places, name), places[[0, -1]].tolist()
    scale = bins / (high - low)
    exact = value if holds(value.dtype, max(high - low, scale)) else sc.cast(value, "float64")
    guess = sc.clamp(sc.cast((exact - low) * scale, "int32"), 0, bins - 1)
    found = guess - (value < edges[guess]) + ((value >= edges[guess + 1]) & (guess < bins - 1))
    return sc.select(value <= high, found, -1)

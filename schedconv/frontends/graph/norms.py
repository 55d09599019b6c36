"""The operators that scale a value by statistics: its neighbours', or those that a model has stored."""

import operator
from collections.abc import Sequence

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.index import index
from ...ir.ops import is_float
from ...lang.algorithm.pipeline import reads
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import wrap_extent
from ...library.normalise import squares_around
from .builder import Builder
from .pointwise import arithmetic, combine
from .reductions import Terms
from .shapes import as_shape, shown
from .values import Open, Stored, Value, axes_for, position, shape_of
from .views import with_shape

_WIDEST_WINDOW = 2**20
_LONGEST_ROW = 16384  # that one block reads twice from its cache


def by_channel(build: Builder, name: str, value: Value, *vectors: Value) -> list[Value]:
    """Vectors with a number for each of the value's channels, shaped to broadcast against it."""
    channels = (*shape_of(value), index(1), index(1))[1]
    if wrong := [shown(shape_of(each)) for each in vectors if not build.sizes.alike(shape_of(each), (channels,))]:
        raise AlgorithmError(f"its input has shape {shown(shape_of(value))}, which statistics of {wrong[0]} do not fit")
    return [with_shape(build, name, v, (*shape_of(v), *as_shape([1] * (len(value.shape) - 2)))) for v in vectors]


def batch_norm(build: Builder, name: str, value: Value, *statistics: Value, epsilon: float) -> Value:
    """From a gain, an offset, a mean and a variance, as `value * scale + shift`."""
    by_channel(build, name, value, *statistics)
    dtype, known = (
        widened(value.dtype),
        [each.astype(np.float64) for each in statistics if isinstance(each, np.ndarray)],
    )
    scale: Value
    if len(known) == len(statistics):
        with np.errstate(all="ignore"):
            factors = known[0] / np.sqrt(known[3] + epsilon)
            scale, shift = by_channel(
                build, name, value, factors.astype(dtype), (known[1] - known[2] * factors).astype(dtype)
            )
        scaled = arithmetic(build, name, operator.mul, value.dtype, value, scale)
        return arithmetic(build, name, operator.add, value.dtype, scaled, shift)
    gain, offset, mean, variance = statistics
    scale = combine(build, f"{name}_scale", lambda g, v: g * sc.rsqrt(v + epsilon), dtype, gain, variance)
    scale = build.stored(scale, name, wide=True)
    shift = build.stored(
        combine(build, f"{name}_shift", lambda o, m, s: o - m * s, dtype, offset, mean, scale), name, wide=True
    )
    return combine(
        build, name, lambda x, s, t: x * s + t, value.dtype, value, *by_channel(build, name, value, scale, shift)
    )


def moments(build: Builder, name: str, value: Value, along: Sequence[int]) -> tuple[Terms, Open, Open]:
    """The mean and the variance, in 32 bits or more, and without the axes that they are taken along.

    The sums are of the distances from a centre, or a large mean would drown the variance. That is the mean of a first
    pass. Where that would go through memory and the values have 16 bits, the median of three of them serves as well.
    """
    terms, real = Terms.of(build, name, value, along), widened(value.dtype)
    source, shape = terms.source, terms.source.shape

    def kept(role: str, found: sc.Expr) -> sc.Expr:
        return build.stored(terms.result(f"{name}_{role}", found, real), name, wide=True)[terms.over]

    def average(role: str, power: int, centre: sc.Expr | None = None) -> sc.Expr:
        element, axes = terms.walk()
        term = sc.cast(element, real) if centre is None else sc.cast(element, real) - centre
        return kept(role, sc.sum(term**power, axes) / terms.count)

    inner = [d for d in source.order if shape[d] != 1][-sum(shape[d] != 1 for d in along) :]
    count = build.sizes.hint(position(terms.count))
    narrow = all(read.dtype.itemsize == 2 for read in reads(source.value._node))
    if (
        narrow
        and (count > _LONGEST_ROW or not {*inner} <= {*along})
        and all(build.sizes.less(0, shape[d]) for d in along)
    ):
        a, b, c = (sc.cast(source[terms.point([wrap_extent(n * k // 4) for n in shape])], real) for k in (1, 2, 3))
        centre = kept("centre", sc.maximum(sc.minimum(a, b), sc.minimum(sc.maximum(a, b), c)))
    else:
        centre = average("centre", 1)
        if narrow:  # so its rounding is far below theirs
            spread = average("square", 2, centre)
            return terms, terms.result(f"{name}_mean", centre, real), terms.result(f"{name}_variance", spread, real)
    error = average("error", 1, centre)
    spread = sc.maximum(average("square", 2, centre) - error * error, 0)
    return terms, terms.result(f"{name}_mean", centre + error, real), terms.result(f"{name}_variance", spread, real)


def normalised(
    build: Builder, name: str, value: Value, along: Sequence[int], epsilon: float
) -> tuple[Value, Value, Value]:
    """The value less its mean and over its deviation; that mean; and the inverse of that deviation."""
    value = build.shared(value, name)
    terms, mean, variance = moments(build, name, value, along)
    inverse = terms.result(f"{name}_inverse", sc.rsqrt(variance.value + epsilon), variance.dtype)
    statistics = [terms.kept(build, name, build.stored(each, name, wide=True)) for each in (mean, inverse)]
    return combine(build, name, lambda x, m, r: (x - m) * r, value.dtype, value, *statistics), *statistics  # type: ignore[return-value]


def response_norm(build: Builder, name: str, image: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    if len(image.shape) < 2 or not 0 < size <= _WIDEST_WINDOW:
        raise AlgorithmError(f"it cannot take {size} channels at a time of {shown(shape_of(image))}")
    source = build.stored(image, f"{name}_image")
    over = axes_for(source.shape)
    base = squares_around(source.tensor, source.at(over), over[1], size, (size - 1) // 2) * (alpha / size) + bias
    # A general power spends most of its instructions on signs and extremes, which a positive bias rules out.
    scale = sc.exp(sc.log(base) * -beta) if bias > 0 <= alpha else base**-beta
    return Open(name, over, source[over] * scale, source.order, source.dtype)


def exponentials(build: Builder, name: str, value: Value, along: Sequence[int]) -> tuple[Stored, Terms, Stored, Stored]:
    """The scores, their terms, their maximum, and the sum of the exponentials of their distances from that."""
    # A rounded score of 10 would move its share by a per cent.
    source = build.stored(value, f"{name}_scores", wide=True)
    terms, real = (
        Terms.of(build, name, source, along),
        widened(value.dtype) if is_float(value.dtype) else np.dtype("float64"),
    )
    element, axes = terms.walk()
    top = build.stored(terms.result(f"{name}_top", sc.max(sc.cast(element, real), axes), real), name, wide=True)
    element, axes = terms.walk()
    total = terms.result(f"{name}_total", sc.sum(sc.exp(element - top[terms.over]), axes), real)
    return source, terms, top, build.stored(total, name, wide=True)


def softmax(build: Builder, name: str, value: Value, along: Sequence[int], log: bool = False) -> Value:
    source, _, top, total = exponentials(build, name, value, along)
    over = axes_for(source.shape)
    rest = [axis for d, axis in enumerate(over) if d not in along]
    below = source[over] - top[rest]
    return Open(
        name, over, below - sc.log(total[rest]) if log else sc.exp(below) / total[rest], source.order, source.dtype
    )


def log_sum_exp(build: Builder, name: str, value: Value, along: Sequence[int], keep: bool) -> Value:
    _, terms, top, total = exponentials(build, name, value, along)
    most = top[terms.over]
    result = terms.result(name, sc.select(abs(most) == np.inf, most, most + sc.log(total[terms.over])), value.dtype)
    return terms.kept(build, name, result) if keep else result

"""Fast Fourier transforms, as a Func for each round of butterflies.

The rounds are in Stockham's order, so nothing is reordered. Each keeps another axis last, along which neighbouring
lanes or threads do the same. A line with no such axis is folded into a rectangle, by Bailey's four steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import schedconv as sc

from ..errors import listing
from ..ir.expr import DType
from ..ir.ops import complex_type
from .butterflies import PRIMES, butterfly, chosen, is_smooth, radices, turns
from .parts import Length, Source, Then, axes_of, axis_number, define, replaced, unused_name, whole

LONGEST = 1 << 26
FOLDED_FROM = 256
_WIDE = 16  # an axis that fills the lanes
_MOST_TURNS = 1 << 16  # in one table


@dataclass(frozen=True)
class Field:
    """An array that is only a rule: `at` gives its element at some positions. Each axis has a name for its loops."""

    names: tuple[str, ...]
    shape: tuple[Length, ...]
    dtype: DType  # the complex type to compute in
    at: Callable[[Sequence[Any]], sc.Expr]

    def length(self, d: int) -> int:
        length = self.shape[d]
        assert isinstance(length, int)
        return length

    def defined(self, name: str, then: Then = None) -> sc.Func:
        axes = sc.axes(**dict(zip(self.names, self.shape)))
        return define(name, axes, self.at(axes), then)

    def stored(self, name: str) -> "Field":
        func = self.defined(name)
        return replace(self, at=lambda at: func[tuple(at)])

    def times(self, factor: Callable[[Sequence[Any]], Any]) -> "Field":
        return replace(self, at=lambda at: self.at(at) * factor(at))

    def lane_beside(self, dims: Sequence[int]) -> int | None:
        """The last axis, if it is wide and none of these."""
        last = self.shape[-1]
        return (
            len(self.shape) - 1
            if len(self.shape) - 1 not in dims and not (isinstance(last, int) and last < _WIDE)
            else None
        )


def along(field: Field, d: int, lane: int | None, sign: int, stem: str) -> Field:
    """The transform along one axis, in Funcs whose last axis is `lane`.

    An inverse starts with the butterflies that the transform ends with, so one thread can make both.
    """
    done = 1
    for number, radix in enumerate(radices(field.length(d))[::sign], 1):
        field, done = _round(field, d, lane, sign, done, radix, f"{stem}_{field.names[d]}{number}"), done * radix
    return field


def _round(field: Field, d: int, lane: int | None, sign: int, count: int, radix: int, name: str) -> Field:
    """Turns `count` transforms that are yet to be made into `radix` times as many shorter ones."""
    left, letter = field.length(d) // (count * radix), field.names[d]
    axes = sc.axes(**dict(zip(field.names, field.shape)))
    own = k, done, rest = sc.axes(**{f"{letter}_k": radix, f"{letter}_done": count, f"{letter}_rest": left})
    positions: list[Any] = [k, done if count > 1 else 0, rest if left > 1 else 0]
    inputs = [field.at(replaced(axes, d, (positions[1] * radix + n) * left + positions[2])) for n in range(radix)]
    value = sc.cast(chosen(butterfly(inputs, sign), k), field.dtype)
    if left > 1:
        table = turns(np.outer(range(radix), range(left)), radix * left, sign)
        value *= sc.constant(table, f"{name}_twiddles", field.dtype)[k, rest]

    def arranged(at: Sequence[Any], digits: Sequence[Any]) -> tuple[Any, ...]:
        others = (position for n, position in enumerate(at) if n not in (d, lane))
        return (
            *others,
            *(digit for digit, n in zip(digits, (radix, count, left)) if n > 1),
            *[at[lane or 0]] * (lane is not None),
        )

    func = define(name, arranged(axes, own), value)
    return replace(
        field, at=lambda at: func[arranged(at, (at[d] // (count * left), at[d] // left % count, at[d] % left))]
    )


def folded(field: Field, d: int, rows: int, sign: int, stem: str) -> Field:
    """The transform along one axis, as those of the columns and then the rows of a rectangle."""
    length, letter = field.length(d), field.names[d]
    names = (*field.names[:d], f"{letter}_row", f"{letter}_column", *field.names[d + 1 :])
    shape = (*field.shape[:d], rows, columns := length // rows, *field.shape[d + 1 :])
    made = Field(names, shape, field.dtype, lambda at: field.at((*at[:d], at[d] * columns + at[d + 1], *at[d + 2 :])))
    made = along(made, d, d + 1, sign, stem)
    # A large table is the product of two small ones.
    low = rows if length <= _MOST_TURNS else side_of(rows)
    for word, count, step in [("low", low, 1), ("high", rows // low, low)][: 1 + (low < rows)]:
        table = turns(np.outer(range(columns), range(0, count * step, step)), length, sign)
        factors = sc.constant(table, f"{stem}_{letter}_turns_{word}", field.dtype)
        made = made.times(lambda at, f=factors, n=count, step=step: f[at[d + 1], at[d] // step % n])  # type: ignore[misc]
    made = along(made, d + 1, d, sign, stem)
    return replace(field, at=lambda at: made.at((*at[:d], at[d] % rows, at[d] // rows, *at[d + 1 :])))


def side_of(length: int) -> int:
    """The shorter side of a nearly square rectangle of that area, of whole vectors if it can be."""
    sides = (n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    return max(sides, key=lambda n: (n % _WIDE == 0 == length // n % _WIDE, n))


def _transformed(field: Field, dims: Sequence[int], sign: int, stem: str) -> Field:
    for d in dims:
        if (lane := field.lane_beside([d])) is None and field.length(d) >= FOLDED_FROM:
            field = folded(field, d, side_of(field.length(d)), sign, stem)
        else:
            field = along(field, d, d - 1 if lane is None and d else lane, sign, stem)
    return field


def _field(values: Source, axes: Any) -> tuple[Field, list[int]]:
    dims = [axis_number(axis, values) for axis in (axes if isinstance(axes, tuple | list) else [axes])]
    if not dims or len(set(dims)) < len(dims):
        raise sc.AlgorithmError(f"axes= must name some axes, each once, not {axes!r}")
    names = tuple(axis.name for axis in axes_of(values.shape))
    dtype = complex_type(values.dtype)
    return Field(names, values.shape, dtype, lambda at: sc.cast(values[tuple(at)], dtype)), dims


def checked(length: Any, what: str) -> int:
    if not (isinstance(length, int | np.integer) and length <= LONGEST and is_smooth(int(length))):
        raise sc.AlgorithmError(
            f"{what} is {length}, and a transform's length must be a number up to {LONGEST:,} with no prime factors "
            f"but {listing(PRIMES)}; declare it so, or pad with a border"
        )
    return int(length)


def _scaled(field: Field, dims: Sequence[int], sign: int, name: str) -> Field:
    count = math.prod(checked(field.shape[d], f"the length of axis {d}") for d in dims)
    field = _transformed(field, sorted(dims), sign, name)
    return field if sign < 0 else field.times(lambda _: 1 / count)


def fft(values: Source, axes: int | Sequence[int] = -1, *, then: Then = None, name: str | None = None) -> sc.Func:
    """The discrete Fourier transform along some axes, as in NumPy."""
    name = name or unused_name("fft", values)
    return _scaled(*_field(values, axes), -1, name).defined(name, then)


def ifft(values: Source, axes: int | Sequence[int] = -1, *, then: Then = None, name: str | None = None) -> sc.Func:
    """The inverse of `fft`."""
    name = name or unused_name("ifft", values)
    return _scaled(*_field(values, axes), 1, name).defined(name, then)


def rfft(values: Source, axes: int | Sequence[int] = -1, *, then: Then = None, name: str | None = None) -> sc.Func:
    """The `fft` of real values, with the first `n // 2 + 1` frequencies along the last of the axes."""
    (field, dims), name = _field(values, axes), name or unused_name("rfft", values)
    if values.dtype.kind == "c":
        raise sc.AlgorithmError(f"{values.name} is {values.dtype}, and rfft takes real values; use fft")
    field = _scaled(field, dims, -1, name)
    return replace(field, shape=replaced(field.shape, dims[-1], field.length(dims[-1]) // 2 + 1)).defined(name, then)


def irfft(
    values: Source,
    axes: int | Sequence[int] = -1,
    length: int | None = None,
    *,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """The inverse of `rfft`. The `length` along the last of the axes is even unless it is given."""
    (field, dims), name = _field(values, axes), name or unused_name("irfft", values)
    d, given = dims[-1], field.shape[dims[-1]]
    count = checked(2 * given - 2 if length is None else whole(length, "length"), "the result's length")
    if not isinstance(given, int) or given != count // 2 + 1:
        raise sc.AlgorithmError(f"{count} real values have {count // 2 + 1} frequencies, and {values.name} has {given}")
    # The real part of a frequency and its mirror image is twice that of the first alone.
    padded, shares = sc.border(values, replaced([None] * len(field.shape), d, "constant")), np.full(count, 2.0)
    shares[:: count // 2 if count % 2 == 0 else count] = 1
    twice = sc.constant(shares, f"{name}_shares", "float32")
    field = replace(
        field,
        shape=replaced(field.shape, d, count),
        at=lambda at: sc.cast(padded[tuple(at)], field.dtype) * twice[at[d]],
    )
    made = _scaled(field.stored(f"{name}_input"), dims, 1, name)
    return replace(made, at=lambda at: sc.real(made.at(at))).defined(name, then)

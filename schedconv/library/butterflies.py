"""Small discrete Fourier transforms, written out, and the way to cut a long one into those."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import schedconv as sc

PRIMES = 2, 3, 5, 7
_LARGEST = 16  # points of a butterfly, which a thread holds in registers


def turns(steps: Any, length: int, sign: int) -> Any:
    """`exp(sign * 2j * pi * steps / length)`, exact at the quarters."""
    quarters, rest = np.divmod(4 * np.asarray(steps, np.int64) + length // 2, length)
    small = np.exp(0.5j * np.pi * (rest - length // 2) / length)
    made = small * np.array([1, 1j, -1, -1j])[quarters % 4]
    return (made if sign > 0 else made.conj()) + 0  # which leaves no negative zero


def is_smooth(length: int) -> bool:
    return length > 0 and pow(math.prod(PRIMES), length.bit_length(), length) == 0


@functools.cache
def radices(length: int) -> tuple[int, ...]:
    """The fewest butterflies whose product is the length, as alike as can be, and the largest last."""
    ways = ((*radices(length // n), n) for n in range(2, _LARGEST + 1) if length % n == 0)
    return tuple(sorted(min(ways, key=lambda way: (len(way), sum(way)), default=())))


def butterfly(values: Sequence[sc.Expr], sign: int) -> list[sc.Expr]:
    """The transform of a few values."""
    count = len(values)
    if count < 3:
        return [values[0] + values[1], values[0] - values[1]] if count == 2 else list(values)
    if not (inner := next((n for n in (4, *PRIMES) if n < count and count % n == 0), 0)):
        return _of_prime(values, sign)
    outer = count // inner
    rows = [butterfly(values[n::outer], sign) for n in range(outer)]
    turned = (
        [row[k] * complex(turns(n * k, count, sign)) if n * k else row[k] for n, row in enumerate(rows)]
        for k in range(inner)
    )
    columns = [butterfly(column, sign) for column in turned]
    return [columns[k % inner][k // inner] for k in range(count)]


def _of_prime(values: Sequence[sc.Expr], sign: int) -> list[sc.Expr]:
    """The transform of a prime number of values. Points that mirror each other share their cosines and sines."""
    count, half = len(values), range(1, len(values) // 2 + 1)
    sums, differences = ([op(values[n], values[-n]) for n in half] for op in (operator.add, operator.sub))
    made = {0: sum(sums, values[0])}
    for k in half:
        factors = turns([n * k for n in half], count, sign).tolist()
        even = sum((each * factor.real for each, factor in zip(sums, factors)), values[0])
        odd = 1j * functools.reduce(operator.add, (each * factor.imag for each, factor in zip(differences, factors)))
        made[k], made[count - k] = even + odd, even - odd
    return [made[k] for k in range(count)]


def chosen(values: Sequence[sc.Expr], place: sc.Expr, first: int = 0) -> sc.Expr:
    """The value at that place. Where a thread unrolls the place, the choice costs nothing."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return sc.select(
        place < first + half, chosen(values[:half], place, first), chosen(values[half:], place, first + half)
    )

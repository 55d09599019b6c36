"""Convolution by FFT, a tile at a time. Of each tile's transform, the part that did not wrap round is kept."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import schedconv as sc

from ..ir.ops import complex_type, real_type
from .butterflies import radices
from .filters import Modes, bordered, letters_of
from .fourier import FOLDED_FROM, LONGEST, Field, along, checked, folded, side_of
from .parts import Length, Source, Then, Weights, as_tensor, shape_of, unused_name, whole

_STEP = 16  # so that a tile's rows are whole vectors
# A point's cost, in tiles of up to so many: those of which shared memory holds several, or one, or none.
_COSTS = {1 << 12: 0.7, 1 << 14: 1, math.inf: 1.9}
_LONGEST_LINE = 512  # of which a vector's worth stays on the chip through all of its rounds
_OPEN_LENGTH, _MOST_TRIED = 1 << 30, 1000


class Tiling(NamedTuple):
    """Along one axis: `taps` at most, in transforms of `length`, each of which gives `step` outputs."""

    taps: int
    length: int
    step: int

    @staticmethod
    def of(taps: int, length: int, last: bool) -> "Tiling":
        """The tiling for transforms of this length.

        Where it costs little, a step is of whole vectors, or else takes as much from each butterfly.
        """
        step, unit = length - taps + 1, _STEP if last else length // max(radices(length), default=1)
        return Tiling(taps, length, step - step % unit if step >= (2 if last else 4) * unit else step)


def passes(tilings: Sequence[Tiling], outputs: Sequence[int], paired: bool) -> float:
    """How many points the rounds of butterflies take in all, with those of the filter, by their costs."""
    counts = [-(-n // (each.step * (1 + (paired and each is tilings[-1])))) for each, n in zip(tilings, outputs)]
    points, rounds = math.prod(each.length for each in tilings), sum(len(radices(each.length)) for each in tilings)
    rounds += sum(len(radices(each.length)) for each in tilings if each.length > _LONGEST_LINE and len(tilings) > 1)
    return points * (rounds + 1) * (2 * math.prod(counts) + 1) * next(c for most, c in _COSTS.items() if points <= most)


@functools.lru_cache(256)
def best_tilings(taps: tuple[int, ...], outputs: tuple[int, ...], paired: bool) -> list[Tiling]:
    def options(count: int, after: int) -> list[Tiling]:
        """The last two axes take turns in the lanes."""
        least = max(count, FOLDED_FROM if len(taps) == 1 else _STEP if after < 2 else 1)
        lengths = sorted(odd << n for odd in (1, 3) for n in range(27) if least <= odd << n <= LONGEST)
        return [Tiling.of(count, length, not after) for length in lengths[: int(_MOST_TRIED ** (1 / len(taps)))][:16]]

    every = itertools.product(*(options(count, len(taps) - 1 - n) for n, count in enumerate(taps)))
    if not (found := min(every, key=lambda tilings: passes(tilings, outputs, paired), default=None)):
        raise sc.AlgorithmError(f"a filter may have {LONGEST:,} taps along an axis, not {max(taps):,}")
    return list(found)


def convolved(image: Field, weights: Field, tilings: Mapping[int, Tiling], paired: bool, stem: str) -> Field:
    """The sum over k of `weights[k] * image[at - k]`, in the image's shape. Both can be read anywhere along those axes.

    With real values, two tiles are `paired` as the parts of one complex tile.
    """
    dims, rank, last = list(tilings), len(image.shape), max(tilings)
    spans = {d: each.step * (1 + (paired and d == last)) for d, each in tilings.items()}

    def tile(at: Sequence[Any], part: int = 0) -> sc.Expr:
        numbers, inside = dict(zip(dims, at)), list(at[len(dims) :])
        for d, (taps, _, step) in tilings.items():
            inside[d] += numbers[d] * spans[d] + step * part * (d == last) - taps + 1
        return image.at(inside)

    def tap(at: Sequence[Any]) -> sc.Expr:
        """The weights, turned so that the outputs that are kept come first."""
        turned = ((at[d] + tilings[d].taps - 1) % tilings[d].length if d in dims else at[d] for d in range(rank))
        return weights.at(list(turned)) * (1 / math.prod(each.length for each in tilings.values()))

    def lengths(field: Field) -> tuple[Length, ...]:
        return tuple(tilings[d].length if d in dims else n for d, n in enumerate(field.shape))

    spectrum = replace(weights, shape=lengths(weights), at=tap).stored(f"{stem}_taps")
    spectrum = _transformed(spectrum, dims, -1, f"{stem}_spectrum", image.lane_beside(dims) is not None)
    tiles = Field(
        (*(f"{image.names[d]}_tile" for d in dims), *image.names),
        (*((image.shape[d] + spans[d] - 1) // spans[d] for d in dims), *lengths(image)),
        image.dtype,
        (lambda at: sc.complex(tile(at), tile(at, 1))) if paired else tile,
    ).stored(f"{stem}_tiles")
    moved, beside = [d + len(dims) for d in dims], image.lane_beside(dims) is not None
    tiles = _transformed(tiles, moved, -1, f"{stem}_forward", beside).times(
        lambda at: spectrum.at(
            [0 if isinstance(n, int) and n == 1 else p for p, n in zip(at[len(dims) :], spectrum.shape)]
        )
    )
    tiles = _transformed(tiles, moved, 1, f"{stem}_inverse", beside)

    def output(at: Sequence[Any]) -> sc.Expr:
        inside = (at[d] % tilings[d].step if d in dims else at[d] for d in range(rank))
        value = tiles.at([*(at[d] // spans[d] for d in dims), *inside])
        return sc.select(at[last] // tilings[last].step % 2 == 0, sc.real(value), sc.imag(value)) if paired else value

    return replace(image, at=output)


def _transformed(field: Field, dims: Sequence[int], sign: int, stem: str, beside: bool) -> Field:
    """The transform of the tiles along some axes.

    The inverse starts in the layout that the transform ends in. Lanes may lie `beside` a single axis.
    """
    if len(dims) > 1:
        for d in dims[::-sign]:
            field = along(field, d, dims[-2 if d == dims[-1] else -1], sign, stem)
        return field
    (d,), length = dims, field.length(dims[0])
    if beside:
        return along(field, d, len(field.shape) - 1, sign, stem)
    return folded(field, d, side_of(length) if sign < 0 else length // side_of(length), sign, stem)


def fft_convolve(
    image: Source,
    weights: Weights,
    mode: Modes = "reflect",
    *,
    value: float = 0,
    tile: int | Sequence[int] | None = None,
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """What `convolve` gives, to within rounding, in a time that hardly grows with the filter.

    `tile` is the length of the transforms along each filtered axis. A NaN spreads to the whole of its tiles.
    """
    letters, filtered = letters_of(image, layout)
    taps = as_tensor(weights, "weights", name, image)
    name, dims = name or unused_name("convolution", image, taps), [letters.index(letter) for letter in filtered]
    counts = [whole(n, "a filter's length") for n in shape_of(taps, "the weights", len(dims))]
    dtype, paired = (
        max(map(complex_type, (image.dtype, taps.dtype)), key=lambda each: each.itemsize),
        "c" not in (image.dtype.kind, taps.dtype.kind),
    )
    if tile is None:
        outputs = tuple(n if isinstance(n := image.shape[d], int) else _OPEN_LENGTH for d in dims)
        tilings = best_tilings(tuple(counts), outputs, paired)
    else:
        lengths = [
            checked(n, "a tile's length") for n in (tile if isinstance(tile, tuple | list) else [tile] * len(dims))
        ]
        if len(lengths) != len(dims) or any(n < count for n, count in zip(lengths, counts)):
            raise sc.AlgorithmError(
                f"tile= must be at least {tuple(counts)}, which is the filter's shape, not {tile!r}"
            )
        tilings = [Tiling.of(count, n, d == dims[-1]) for count, n, d in zip(counts, lengths, dims)]
    edged = bordered(image, letters, filtered, mode, value)
    centres, work = dict(zip(dims, (count // 2 for count in counts))), real_type(dtype) if paired else dtype

    def pixel(at: Sequence[Any]) -> sc.Expr:
        return sc.cast(edged[tuple(position + centres.get(d, 0) for d, position in enumerate(at))], work)

    def tap(at: Sequence[Any]) -> sc.Expr:
        return sc.cast(sc.border(taps, "constant")[tuple(at[d] for d in dims)], work)

    whole_image = Field(tuple(letters), image.shape, dtype, pixel)
    filter = Field(tuple(letters), (1,) * len(letters), dtype, tap)
    return convolved(whole_image, filter, dict(zip(dims, tilings)), paired, name).defined(name, then)

"""Filters in one, two and three dimensions, with the borders and centres of `scipy.ndimage`.

`layout` has a letter for each axis, which is also its name in a schedule. The axes z, y and x are filtered, by taps
named kz, ky and kx, and any other is carried along: "yxc" is an image with interleaved channels.
"""

from collections.abc import Sequence
from numbers import Real
from typing import TypeAlias

import schedconv as sc

from .parts import Source, Then, Weights, as_tensor, define, shape_of, unused_name

Modes: TypeAlias = str | Sequence[str]  # one for all the axes, or one for each


def correlate(
    image: Source,
    weights: Weights,
    mode: Modes = "reflect",
    *,
    value: float = 0,
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """The sum of the weights times the pixels round each point. `value` lies past a constant border."""
    weights = as_tensor(weights, "weights", name, image)
    axes, total = _filter(image, weights, *letters_of(image, layout), mode, value)
    return define(name or unused_name("correlation", image, weights), axes, total, then)


def convolve(
    image: Source,
    weights: Weights,
    mode: Modes = "reflect",
    *,
    value: float = 0,
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """`correlate`, with the weights flipped."""
    weights = as_tensor(weights, "weights", name, image)
    axes, total = _filter(image, weights, *letters_of(image, layout), mode, value, direction=-1)
    return define(name or unused_name("convolution", image, weights), axes, total, then)


def separable(
    image: Source,
    taps: Weights | Sequence[Weights],
    mode: Modes = "reflect",
    *,
    value: float = 0,
    layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Correlates along each axis in turn, the last first, with one row of taps for all or one for each.

    The passes before the final one are named for their axes, as in `separable_x`.
    """
    letters, filtered = letters_of(image, layout)
    if not isinstance(taps, Sequence) or any(isinstance(tap, Real) for tap in taps):
        rows = [as_tensor(taps, "taps", name, image)] * len(filtered)
    elif len(taps) == len(filtered):
        rows = [as_tensor(row, f"taps_{letter}", name, image) for letter, row in zip(filtered, taps)]
    else:
        raise sc.AlgorithmError(f"{len(filtered)} axes are filtered, and {len(taps)} rows of taps are given")
    for row in rows:
        shape_of(row, "a row of taps", 1)
    name = name or unused_name("separable", image, *rows)
    for letter, row in reversed(list(zip(filtered, rows))[1:]):
        image = define(f"{name}_{letter}", *_filter(image, row, letters, letter, mode, value))
    return define(name, *_filter(image, rows[0], letters, filtered[0], mode, value), then)


def _filter(
    image: Source, weights: Source, letters: str, filtered: str, mode: Modes, value: float, direction: int = 1
) -> tuple[tuple[sc.Axis, ...], sc.Expr]:
    if len(lengths := shape_of(weights, "the weights")) != len(filtered):
        raise sc.AlgorithmError(
            f"the axes {', '.join(filtered)} are filtered, so the weights must have {len(filtered)} axes, not "
            f'{len(lengths)}; layout= says which to filter, as in "yxc"'
        )
    axes = sc.axes(**dict(zip(letters, image.shape)))
    taps = sc.axes(**{f"k{letter}": n for letter, n in zip(filtered, lengths)})
    offsets = {letter: (tap - tap.extent // 2) * direction for letter, tap in zip(filtered, taps)}
    padded = bordered(image, letters, filtered, mode, value)
    return axes, sc.sum(padded[tuple(axis + offsets.get(axis.name, 0) for axis in axes)] * weights[taps], taps)


def bordered(image: Source, letters: str, filtered: str, mode: Modes, value: float) -> sc.Tensor:
    modes = [mode] * len(letters) if isinstance(mode, str) or not isinstance(mode, Sequence) else mode
    if len(modes) != len(letters):
        raise sc.AlgorithmError(f"{image.name} has {len(letters)} axes, and {len(modes)} modes are given")
    return sc.border(image, [one if letter in filtered else None for letter, one in zip(letters, modes)], value)


def letters_of(image: Source, layout: str | None) -> tuple[str, str]:
    """The letters of all the axes, and of those that are filtered."""
    rank = len(shape_of(image, "the image"))
    letters = "zyx"[-rank:] if layout is None else layout
    filtered = "".join(letter for letter in letters if letter in "zyx") if isinstance(letters, str) else ""
    if not filtered or not len(set(letters)) == len(letters) == rank:
        raise sc.AlgorithmError(
            f"{image.name} has {rank} axes, so layout= takes {rank} distinct letters, with z, y or x for each axis "
            f'to filter, as in "yxc"; it is {layout!r}'
        )
    return letters, filtered

"""The geometry of a window that slides over an image, for convolutions and pools and for the checks of their calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import schedconv as sc

from .parts import Length, whole

Steps: TypeAlias = int | Sequence[int]  # one for all the spatial axes, or one for each
Padding: TypeAlias = int | Sequence[int | Sequence[int]]  # and that of an axis may be a pair: before and after


class Slide(NamedTuple):
    """The windows along one axis. `length` and `taps` are numbers, or sizes of the language or of PyTorch's tracer."""

    length: Any
    taps: Any
    stride: int
    padding: tuple[int, ...]  # before and after
    gap: int
    ceil: bool = False  # whether the last window may overhang. None starts in the padding

    @property
    def span(self) -> Any:
        """The length of a window, from its first tap to its last."""
        return self.gap * (self.taps - 1) + 1

    @property
    def spread(self) -> Any:
        """The length of a transposed layer's result, before its output padding."""
        return (self.length - 1) * self.stride - sum(self.padding) + self.span

    @property
    def fits(self) -> bool:
        return bool(self.length + sum(self.padding) + (self.stride - 1) * self.ceil >= self.span)

    @property
    def windows(self) -> Any:
        """How many windows there are."""
        reach = sum(self.padding) - self.span
        reach = min(reach + self.stride - 1, self.padding[0] - 1) if self.ceil else reach
        return (self.length + reach) // self.stride + 1

    def position(self, window: sc.Axis, tap: Length) -> sc.Expr:
        """Where in the image a tap of a window lies."""
        return window * self.stride + tap * self.gap - self.padding[0]

    def elements(self, window: sc.Axis, with_padding: bool) -> sc.Expr:
        """How many of a window's taps lie in the image, or in the padded image."""
        (before, after), start = self.padding if with_padding else (0, 0), self.position(window, 0)
        if self.gap == 1:
            return sc.minimum(start + self.taps, self.length + after) - sc.maximum(start, -before)
        first, end = ((edge - start + self.gap - 1) // self.gap for edge in (-before, self.length + after))
        return sc.minimum(end, self.taps) - sc.maximum(first, 0)


def slides_of(
    lengths: Sequence[Length], taps: Sequence[Length], stride: Steps, padding: Padding, dilation: Steps
) -> list[Slide]:
    """The slide of each spatial axis, from a layer's arguments, which it checks."""
    rank = len(lengths)
    strides, gaps = each(stride, "stride", rank), each(dilation, "dilation", rank)
    pairs = [one if isinstance(one, tuple | list) else (one, one) for one in _spread(padding, "padding", rank)]
    if any(len(pair) != 2 for pair in pairs):
        raise sc.AlgorithmError(f"the padding of an axis is one number, or two for before and after; it is {padding!r}")
    return list(map(Slide, lengths, taps, strides, (each(pair, "padding", 2, 0) for pair in pairs), gaps))


def arguments_of(slides: Sequence[Slide]) -> dict[str, Any]:
    """The arguments that give a layer these slides."""
    _, _, strides, pads, gaps, _ = zip(*slides)
    return {"stride": strides, "padding": pads, "dilation": gaps}


def each(value: Steps, what: str, rank: int, least: int = 1) -> tuple[int, ...]:
    """A number for each of `rank` spatial axes."""
    return tuple(whole(one, what, least) for one in _spread(value, what, rank))


def _spread(value: Any, what: str, rank: int) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank:
        ones = " and ".join(f"one for the {axis}" for axis in ("planes", "rows", "columns")[-rank:])
        raise sc.AlgorithmError(f"{what} takes one number, or a list with {ones}, not {value!r}")
    return values

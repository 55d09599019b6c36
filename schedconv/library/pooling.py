"""Pooling, with PyTorch's conventions. The axes are n, c, y and x, and those of the window wy and wx."""

import functools
import operator
from typing import NamedTuple

import schedconv as sc

from ..ir.ops import identity
from .parts import Layout, Length, Padding, Source, Steps, Then, define, each, margins, product, unused_name


def max_pool(
    image: Source,
    size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    *,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    pool = Windows(image, size, stride, padding, dilation, ceil_mode, layout)
    largest = sc.max(pool.element(identity("maximum", image.dtype).value), pool.window)
    return define(name or unused_name("pool", image), pool.axes, largest, then)


def max_pool_with_indices(
    image: Source,
    size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    *,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    name: str | None = None,
) -> tuple[sc.Func, sc.Func]:
    """The maxima, and `pool_indices`: where in its flattened channel a window has its first maximum or its last NaN.

    A window that holds only padding gives -1.
    """
    top = max_pool(image, size, stride, padding, dilation=dilation, ceil_mode=ceil_mode, layout=layout, name=name)
    pool = Windows(image, size, stride, padding, dilation, ceil_mode, layout)
    place, inside = sc.cast(0, "int64"), []
    for slide in pool.slides:
        place = place * slide.length + slide.position
        inside += [slide.position >= 0, slide.position < slide.length]
    # One minimum finds both: a NaN ranks below any maximum, and the later it is the lower.
    element, nowhere = pool.element(), sc.cast(2**62, "int64")
    is_top = functools.reduce(operator.and_, inside, element == top[pool.axes])
    rank = sc.min(sc.select(element != element, -1 - place, sc.select(is_top, place, nowhere)), pool.window)
    found = sc.select(rank < 0, -1 - rank, sc.select(rank < nowhere, rank, -1))
    return top, define(f"{top.name}_indices", pool.axes, found)


def average_pool(
    image: Source,
    size: Steps,
    stride: Steps | None = None,
    padding: Padding = 0,
    *,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: float | None = None,
    layout: str = "NCHW",
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    pool = Windows(image, size, stride, padding, dilation, ceil_mode, layout)
    count = product(slide.elements(count_include_pad) for slide in pool.slides) if divisor is None else divisor
    return define(name or unused_name("pool", image), pool.axes, sc.sum(pool.element(), pool.window) / count, then)


def global_average_pool(image: Source, *, layout: str = "NCHW", then: Then = None, name: str | None = None) -> sc.Func:
    """One window as large as the image, which may be of any size."""
    order = Layout(layout)
    N, C, *lengths = order.shape(image)
    (n, c), points, window = sc.axes(n=N, c=C), order.axes([1] * order.rank), order.axes(lengths, "w")
    mean = sc.sum(image[order.at(n, c, *window)], window) / product(lengths)
    return define(name or unused_name("pool", image), order.at(n, c, *points), mean, then)


class _Slide(NamedTuple):
    """The windows along one axis of the image."""

    length: Length
    padding: tuple[int, ...]
    gap: int
    axis: sc.Axis
    tap: sc.Axis
    start: sc.Expr

    @property
    def position(self) -> sc.Expr:
        return self.start + self.tap * self.gap

    def elements(self, with_padding: bool) -> sc.Expr:
        """How many of the window's lie in the image, or in the padded image."""
        before, after = self.padding if with_padding else (0, 0)
        if self.gap == 1:
            return sc.minimum(self.start + self.tap.extent, self.length + after) - sc.maximum(self.start, -before)
        first, end = ((edge - self.start + self.gap - 1) // self.gap for edge in (-before, self.length + after))
        return sc.minimum(end, self.tap.extent) - sc.maximum(first, 0)


class Windows:
    """The windows of a pool. PyTorch allows padding of half a window, and ONNX any."""

    def __init__(
        self,
        image: Source,
        size: Steps,
        stride: Steps | None,
        padding: Padding,
        dilation: Steps,
        ceil: bool,
        layout: str,
        any_padding: bool = False,
    ) -> None:
        self._image, self._order = image, (order := Layout(layout))
        N, C, *lengths = order.shape(image)
        self._n, self._c = sc.axes(n=N, c=C)
        sizes, gaps = each(size, "size", order.rank), each(dilation, "dilation", order.rank)
        steps, pads = sizes if stride is None else each(stride, "stride", order.rank), margins(padding, order.rank)
        self.slides = []
        for loop, length, taps, step, pad, gap in zip(order.loops, lengths, sizes, steps, pads, gaps):
            span = gap * (taps - 1) + 1
            if (sum(pad) > span or span in pad) and not any_padding:
                raise sc.AlgorithmError(
                    f"a padding of {max(pad)} is more than half of a window of {span}; use {span // 2}"
                )
            # With `ceil_mode` a last window may overhang, but none starts in the padding.
            reach = min(sum(pad) - span + step - 1, pad[0] - 1) if ceil else sum(pad) - span
            axis, tap = sc.axes(**{loop: (length + reach) // step + 1, f"w{loop}": taps})
            self.slides.append(_Slide(length, pad, gap, axis, tap, axis * step - pad[0]))
        self.axes = order.at(self._n, self._c, *(slide.axis for slide in self.slides))
        self.window = [slide.tap for slide in self.slides]

    def element(self, outside: object = 0) -> sc.Expr:
        positions = self._order.at(self._n, self._c, *(slide.position for slide in self.slides))
        return sc.border(self._image, "constant", outside)[positions]

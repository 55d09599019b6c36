"""Pooling, with PyTorch's conventions. The axes are n, c, y and x, and those of the window wy and wx."""

from collections.abc import Sequence

import schedconv as sc

from ..ir.ops import identity, real_type
from .parts import Layout, Source, Then, define, product, unused_name
from .windows import Padding, Slide, Steps, each, slides_of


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
    """The largest element of each window. Left out, the stride is the window's size."""
    pool = _pool(image, size, stride, padding, dilation, ceil_mode, layout)
    return define(name or unused_name("pool", image), pool.axes, pool.largest(), then)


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
    pool = _pool(image, size, stride, padding, dilation, ceil_mode, layout)
    return top, define(f"{top.name}_indices", pool.axes, sc.cast(pool.place_of(top[pool.axes]), "int64"))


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
    """The mean of each window, or its sum over `divisor`. Left out, the stride is the window's size."""
    pool = _pool(image, size, stride, padding, dilation, ceil_mode, layout)
    count = pool.elements(count_include_pad) if divisor is None else divisor
    return define(name or unused_name("pool", image), pool.axes, sc.sum(pool.element(), pool.window) / count, then)


def global_average_pool(image: Source, *, layout: str = "NCHW", then: Then = None, name: str | None = None) -> sc.Func:
    """The mean of each channel: one window as large as the image, which may be of any size."""
    order = Layout(layout)
    N, C, *lengths = order.shape(image)
    (n, c), points, window = sc.axes(n=N, c=C), order.axes([1] * order.rank), order.axes(lengths, "w")
    mean = sc.sum(image[order.at(n, c, *window)], window) / product(lengths)
    return define(name or unused_name("pool", image), order.at(n, c, *points), mean, then)


class Pool:
    """The windows of a pool over an image, and the expressions that are made of one."""

    def __init__(self, image: Source, order: Layout, slides: Sequence[Slide]) -> None:
        N, C, *_ = order.shape(image)
        (n, c), points = sc.axes(n=N, c=C), order.axes(slide.windows for slide in slides)
        self.point = n, c, *points  # and `axes` in the image's order
        self.axes, self.window = order.at(*self.point), order.axes((slide.taps for slide in slides), "w")
        self._image, self._slides = image, slides
        self._positions = list(map(Slide.position, slides, points, self.window))
        self._read = order.at(n, c, *self._positions)

    def element(self, outside: object = 0) -> sc.Expr:
        return sc.border(self._image, "constant", outside)[self._read]

    def largest(self) -> sc.Expr:
        return sc.max(self.element(identity("maximum", real_type(self._image.dtype)).value), self.window)

    def elements(self, with_padding: bool) -> sc.Expr:
        """How many of the window's lie in the image, or in the padded image."""
        return product(slide.elements(x, with_padding) for slide, x in zip(self._slides, self.point[2:]))

    def place_of(self, top: sc.Expr) -> sc.Expr:
        """Where in its flattened channel the window has its first maximum or its last NaN; -1 for only padding."""
        # One minimum finds both: a NaN ranks below any maximum, and the later it is the lower.
        place, is_top = self.locate((element := self.element()) == top)
        nowhere = sc.cast(1 << 8 * place.dtype.itemsize - 2, place.dtype)
        rank = sc.min(sc.select(element != element, -1 - place, sc.select(is_top, place, nowhere)), self.window)
        return sc.select(rank < 0, -1 - rank, sc.select(rank < nowhere, rank, -1))

    def locate(self, condition: sc.Expr) -> tuple[sc.Expr, sc.Expr]:
        """Where the element is in its flattened channel, and whether it meets the condition and is no padding."""
        count = product(slide.length for slide in self._slides)
        place = sc.cast(0, "int32" if isinstance(count, int) and count < 2**24 else "int64")
        for slide, position in zip(self._slides, self._positions):
            place = place * slide.length + position
            condition = condition & (position >= 0) & (position < slide.length)
        return place, condition


def _pool(
    image: Source, size: Steps, stride: Steps | None, padding: Padding, dilation: Steps, ceil: bool, layout: str
) -> Pool:
    """The pool with these arguments. As in PyTorch, its padding may be half a window at most."""
    order = Layout(layout)
    lengths, sizes = order.shape(image)[2:], each(size, "size", order.rank)
    slides = slides_of(lengths, sizes, sizes if stride is None else stride, padding, dilation)
    for pad, span in ((slide.padding, slide.span) for slide in slides):
        if sum(pad) > span or span in pad:
            raise sc.AlgorithmError(f"a padding of {max(pad)} is more than half of a window of {span}; use {span // 2}")
    return Pool(image, order, [slide._replace(ceil=ceil) for slide in slides])

"""Pooling, with PyTorch's conventions. The axes are n, c, y and x, and those of the window wy and wx."""

import schedconv as sc

from ..ir.ops import identity
from .parts import Layout, Length, Pair, Source, Then, define, pair, unused_name


def max_pool(
    image: Source,
    size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    order = Layout(layout)
    N, C, H, W = order.shape(image)
    n, c = sc.axes(n=N, c=C)
    (y, wy, top), (x, wx, left) = _windows((H, W), size, stride, padding, ceil_mode)
    lowest = identity("maximum", image.dtype).value
    largest = sc.max(sc.border(image, "constant", lowest)[order.at(n, c, top + wy, left + wx)], (wy, wx))
    return define(name or unused_name("pool", image), order.at(n, c, y, x), largest, then)


def average_pool(
    image: Source,
    size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: str = "NCHW",
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    order = Layout(layout)
    N, C, H, W = order.shape(image)
    n, c = sc.axes(n=N, c=C)
    (y, wy, top), (x, wx, left) = _windows((H, W), size, stride, padding, ceil_mode)
    py, px = pair(padding, "padding", 0) if count_include_pad else (0, 0)
    rows = sc.minimum(top + wy.extent, H + py) - sc.maximum(top, -py)
    columns = sc.minimum(left + wx.extent, W + px) - sc.maximum(left, -px)
    total = sc.sum(sc.border(image, "constant")[order.at(n, c, top + wy, left + wx)], (wy, wx))
    return define(name or unused_name("pool", image), order.at(n, c, y, x), total / (rows * columns), then)


def global_average_pool(image: Source, *, layout: str = "NCHW", then: Then = None, name: str | None = None) -> sc.Func:
    """One window as large as the image, which may be of any size."""
    order = Layout(layout)
    N, C, H, W = order.shape(image)
    n, c, y, x, wy, wx = sc.axes(n=N, c=C, y=1, x=1, wy=H, wx=W)
    mean = sc.sum(image[order.at(n, c, wy, wx)], (wy, wx)) / (H * W)
    return define(name or unused_name("pool", image), order.at(n, c, y, x), mean, then)


def _windows(
    lengths: tuple[Length, Length], size: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool
) -> list[tuple[sc.Axis, sc.Axis, sc.Expr]]:
    """For the rows and the columns: the output's axis, the window's, and where the window starts."""
    windows = []
    steps = pair(size, "size") if stride is None else pair(stride, "stride")
    for letter, length, taps, step, pad in zip("yx", lengths, pair(size, "size"), steps, pair(padding, "padding", 0)):
        if 2 * pad > taps:
            raise sc.AlgorithmError(f"a padding of {pad} is more than half of a window of {taps}; use {taps // 2}")
        # With `ceil_mode` a last window may overhang, but none starts in the padding.
        reach = min(2 * pad - taps + step - 1, pad - 1) if ceil_mode else 2 * pad - taps
        axis, window = sc.axes(**{letter: (length + reach) // step + 1, f"w{letter}": taps})
        windows.append((axis, window, axis * step - pad))
    return windows

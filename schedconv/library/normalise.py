"""Layers that scale a value by its neighbours, with PyTorch's conventions."""

import schedconv as sc

from .parts import Layout, Source, Then, axis_number, define, unused_name, whole

Point = tuple[sc.Axis, ...]


def local_response_norm(
    image: Source,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    layout: str = "NCHW",
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """Scales each value by its neighbours' squares.

    Axes n, c, y and x, summed over `size` neighbouring channels, wc.
    """
    order = Layout(layout)
    N, C, *lengths = order.shape(image)
    (n, c), size = sc.axes(n=N, c=C), whole(size, "size")
    here = order.at(n, c, *order.axes(lengths))
    scale = (squares_around(image, here, c, size, size // 2) / size * alpha + k) ** beta
    return define(name or unused_name("norm", image), here, image[here] / scale, then)


def squares_around(image: Source, here: Point, c: sc.Axis, size: int, before: int) -> sc.Expr:
    """The sum of the squares of `size` channels, of which `before` lie before `c`, the channel of the point `here`."""
    (wc,) = sc.axes(wc=size)
    neighbour = sc.border(image, "constant")[tuple(c + wc - before if axis is c else axis for axis in here)]
    return sc.sum(neighbour * neighbour, wc)


def softmax(values: Source, axis: int = -1, *, then: Then = None, name: str | None = None) -> sc.Func:
    """The softmax along an axis.

    Axes j, along which results add up to 1, and n, or n0, n1 and so on.
    It reads two Funcs that reduce over k: `softmax_top`, which keeps the powers finite, and `softmax_total`.
    """
    axis, lengths = axis_number(axis, values), list(values.shape)
    j, k = sc.axes(j=lengths[axis], k=lengths.pop(axis))
    rest = sc.axes(**{f"n{d if len(lengths) > 1 else ''}": length for d, length in enumerate(lengths)})
    along, here = ((*rest[:axis], one, *rest[axis:]) for one in (k, j))
    name = name or unused_name("softmax", values)
    real = "float64" if values.dtype == "float64" else "float32"  # a difference of integers could wrap
    top = define(f"{name}_top", rest, sc.max(sc.cast(values[along], real), k))
    total = define(f"{name}_total", rest, sc.sum(sc.exp(values[along] - top[rest]), k))
    return define(name, here, sc.exp(values[here] - top[rest]) / total[rest], then)

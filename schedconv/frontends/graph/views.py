"""The operators that only move elements. Each is arithmetic on indices, or NumPy's own on a constant."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError, listing
from ...ir import expr as ir
from ...ir.index import Index, index, product
from ...lang.algorithm.pipeline import tensor_reads
from ...lang.algorithm.values import wrap_extent
from ...library.parts import replaced
from .builder import Builder
from .model import Array
from .shapes import Shape, as_shape, axes_of, planar, quotient, shown
from .values import Open, Point, Reshaped, Stored, Value, axes_for, common_type, compact, order_of, shape_of

MOST_ELEMENTS = 2**31  # of a constant that a few bytes describe


def with_shape(build: Builder, name: str, value: Value, shape: Shape) -> Value:
    if isinstance(value, np.ndarray):
        return value.reshape(build.sizes.fixed(shape))
    source = value.source if isinstance(value, Reshaped) else value
    return source if source.shape == shape else Reshaped(name, source, shape)


def reshape(build: Builder, name: str, value: Value, wanted: Shape) -> Value:
    """A length of -1 takes what is left."""
    old, known = shape_of(value), [length for length in wanted if length != -1]
    shape = tuple(quotient(old, known) if length == -1 else length for length in wanted)
    vague = len(wanted) - len(known) > (product(known) != 0)
    if vague or any(build.sizes.less(n, 0) for n in known) or not build.sizes.equal(product(shape), product(old)):
        raise AlgorithmError(f"a tensor of shape {shown(old)} cannot take the shape {shown(wanted)}")
    return with_shape(build, name, value, shape)


def squeeze(build: Builder, name: str, value: Value, axes: Sequence[int]) -> Value:
    shape = shape_of(value)
    if not all(build.sizes.equal(shape[axis], 1) for axis in axes):
        raise AlgorithmError(f"the axes {list(axes)} of {shown(shape)} do not all have a length of 1")
    return with_shape(build, name, value, tuple(length for d, length in enumerate(shape) if d not in axes))


def unsqueeze(build: Builder, name: str, value: Value, axes: Sequence[int]) -> Value:
    new, old = axes_of(axes, rank := len(value.shape) + len(axes)), iter(shape_of(value))
    return with_shape(build, name, value, tuple(index(1) if d in new else next(old) for d in range(rank)))


def transpose(build: Builder, name: str, value: Value, axes: Sequence[int]) -> Value:
    if len(axes := axes_of(axes, rank := len(value.shape))) != rank:
        raise AlgorithmError(f"the order {axes} does not name all the axes of {shown(shape_of(value))}")
    if isinstance(value, np.ndarray):
        return value.transpose(axes)
    if tuple(axes) == planar(rank):
        return value
    source = value if isinstance(value, Stored) else build.opened(value, name)
    order = tuple(map(axes.index, source.order))
    if isinstance(source, Stored):
        return replace(source, order=order)
    return replace(source, axes=tuple(source.axes[axis] for axis in axes), order=order)


def moved(build: Builder, name: str, value: Value, shape: Shape, place: Callable[..., Point]) -> Open:
    return build.view(build.readable(value, name), name, shape, place)


def sliced(build: Builder, name: str, value: Value, axis: int, start: Index, count: Index, step: int = 1) -> Value:
    shape = shape_of(value)
    if start == 0 and count == shape[axis] and step == 1:
        return value
    if isinstance(value, np.ndarray):
        first, length = build.sizes.fixed((start, count))
        return value[(*[slice(None)] * axis, slice(first, None, step))][(*[slice(None)] * axis, slice(length))]
    first_place = wrap_extent(start)
    return moved(
        build, name, value, replaced(shape, axis, count), lambda *at: replaced(at, axis, at[axis] * step + first_place)
    )


def between(build: Builder, name: str, value: Value, axis: int, start: Index, end: Index, step: int) -> Value:
    """A slice with Python's bounds, which may count from the end or lie past it."""
    sizes, length, back = build.sizes, shape_of(value)[axis], step < 0
    if not step:
        raise AlgorithmError("a slice cannot have a step of 0")

    def bound(at: Index) -> Index:
        if at.fixed and abs(at.const) >= MOST_ELEMENTS - 1:  # as exporters write "to the end"
            return length - back if at.const > 0 else index(-back)
        return sizes.clamp(at + length if sizes.less(at, 0) else at, -back, length - back)

    first, stride = bound(start), min(abs(step), MOST_ELEMENTS)
    span = first - bound(end) if back else bound(end) - first
    count = span.ceil_div(stride) if sizes.less(-1, span) else index(0)
    return sliced(build, name, value, axis, index(0) if count == 0 else first, count, -stride if back else stride)


def split(build: Builder, name: str, value: Value, axis: int, lengths: Shape) -> tuple[Value, ...]:
    *starts, end = accumulate(lengths, initial=index(0))
    if any(build.sizes.less(n, 0) for n in lengths) or not build.sizes.equal(end, shape_of(value)[axis]):
        raise AlgorithmError(f"parts of {shown(lengths)} do not make up axis {axis} of {shown(shape_of(value))}")
    source = build.shared(value, name)
    return tuple(sliced(build, name, source, axis, start, length) for start, length in zip(starts, lengths))


def expand(build: Builder, name: str, value: Value, wanted: Shape) -> Value:
    """Broadcasts a value against a shape."""
    if any(build.sizes.less(length, 0) for length in wanted):
        raise AlgorithmError(f"the shape {shown(wanted)} has a negative length")
    if (shape := build.sizes.broadcast(own := shape_of(value), wanted)) == own:
        return value
    if isinstance(value, np.ndarray) and all(length.fixed for length in shape):
        if product(shape).const > MOST_ELEMENTS:
            raise AlgorithmError(f"a constant of shape {shown(shape)} is too large")
        return np.broadcast_to(value, build.sizes.fixed(shape))
    if isinstance(value, np.ndarray) and compact(value).size == 1 and value.dtype != object:
        number = sc.cast(compact(value).item(), value.dtype)
        return Open(name, axes_for(shape), number, planar(len(shape)), value.dtype)
    stays = [length == new or not build.sizes.equal(length, 1) for length, new in zip(own[::-1], shape[::-1])][::-1]
    source = build.shared(value, name)
    return moved(
        build, name, source, shape, lambda *at: [a if s else 0 for a, s in zip(at[len(at) - len(own) :], stays)]
    )


def tile(build: Builder, name: str, value: Value, repeats: Shape) -> Value:
    if len(repeats) != len(own := shape_of(value)) or any(build.sizes.less(count, 0) for count in repeats):
        raise AlgorithmError(f"a tensor of shape {shown(own)} cannot be repeated {shown(repeats)} times")
    shape = tuple(length * count for length, count in zip(own, repeats))

    def place(*point: sc.Axis) -> Point:
        return [at if n == 1 else wrap_extent(index(at._var) % length) for at, n, length in zip(point, repeats, own)]

    return moved(build, name, build.shared(value, name), shape, place)


def pad(
    build: Builder, name: str, value: Value, amounts: Sequence[Sequence[int]], mode: str, fill: object = 0
) -> Value:
    """Pads each axis before and after, in one of the language's modes. A negative amount crops the result."""
    shape = tuple(length + sum(pair) for length, pair in zip(shape_of(value), amounts))
    if any(build.sizes.less(length, 0) for length in shape):
        raise AlgorithmError(f"the padding {list(amounts)} crops more than all of {shown(shape_of(value))}")
    if not any(map(any, amounts)):
        return value
    source = build.stored(value, f"{name}_source")
    with np.errstate(over="ignore"):
        narrow, wide = (np.array(fill).astype(each) for each in (source.tensor.dtype, build.held_as(value.dtype)))
    if narrow.itemsize < wide.itemsize and narrow != wide:  # the array is one from before a cast
        source, narrow = Stored(build.factor(source, source.order, name, value.dtype), source.order, value.dtype), wide
    bordered = source.bordered([mode if max(pair) > 0 else None for pair in amounts], narrow.item())
    return build.view(bordered, name, shape, lambda *point: [at - pair[0] for at, pair in zip(point, amounts)])


def concat(build: Builder, name: str, parts: Sequence[Value], axis: int) -> Value:
    dtype, found = common_type(*parts), [shape_of(part) for part in parts]
    rest = [(*shape[:axis], *shape[axis + 1 :]) for shape in found]
    if len({*map(len, found)}) > 1 or not all(build.sizes.alike(rest[0], other) for other in rest):
        raise AlgorithmError(f"the shapes {listing(map(shown, found))} differ on axes other than {axis}")
    if len(constants := [part for part in parts if isinstance(part, np.ndarray)]) == len(parts):
        return np.concatenate(constants, axis)
    if len(parts := _rejoined([part for part in parts if part.shape[axis] != 0] or parts[:1], axis)) == 1:
        return parts[0]
    sources = [build.stored(part, f"{name}_part") for part in parts]
    # One that extends an earlier one, as in a DenseNet, reads that whole, and so has few parts to tell apart.
    key, keys = (axis, dtype), [(source.tensor.name, source.order) for source in sources]
    for count in reversed(range(2, len(sources))):
        if earlier := build.concatenations.get((*key, *keys[:count])):
            sources[:count] = [build.stored(earlier, earlier.name)]
            break
    *starts, end = accumulate((source.shape[axis] for source in sources), initial=index(0))
    over = axes_for(replaced(found[0], axis, end))

    def element(first: int, last: int) -> sc.Expr:
        if middle := (last - first) // 2:
            before = over[axis] < wrap_extent(starts[first + middle])
            return sc.select(before, element(first, first + middle), element(first + middle, last))
        # A select reads both of its sides, so each needs a border.
        bordered = sources[first].bordered(replaced([None] * len(over), axis, "constant"))
        return bordered[replaced(over, axis, over[axis] - wrap_extent(starts[first]))]

    order = max((source.order for source in sources), key=lambda order: order != planar(len(over)))
    return build.concatenations.setdefault((*key, *keys), Open(name, over, element(0, len(sources)), order, dtype))


def _rejoined(parts: Sequence[Value], axis: int) -> list[Value]:
    """The parts, with one view for neighbours that were split from one array."""

    def reads(value: sc.Expr) -> list[object]:
        nodes = ir.nodes(value._node)
        return [(n.buffer, n.indices, n.border) if isinstance(n, ir.Access) else n.dtype for n in nodes]

    found = [parts[0]]
    for part in parts[1:]:
        found.append(part)
        if isinstance(last := found[-2], Open) and isinstance(part, Open) and last.is_view and part.is_view:
            ahead = last[replaced(part.axes, axis, part.axes[axis] + wrap_extent(last.shape[axis]))]
            if last.dtype == part.dtype and any(tensor_reads(ahead._node)) and reads(ahead) == reads(part.value):
                over = axes_for(replaced(last.shape, axis, last.shape[axis] + part.shape[axis]))
                found[-2:] = [replace(last, axes=over, value=last[over])]
    return found


def depth_to_space(build: Builder, name: str, value: Value, size: int, depth_first: bool) -> Value:
    """With `depth_first`, the channels of one place in a block lie together. Otherwise the places of a channel do."""
    n, channels, rows, columns = _image(build, value, size, (1, size * size, 1, 1))
    count = channels // (size * size)

    def place(n: sc.Axis, c: sc.Axis, y: sc.Axis, x: sc.Axis) -> Point:
        within = y % size * size + x % size
        return n, within * wrap_extent(count) + c if depth_first else c * size * size + within, y // size, x // size

    found = moved(build, name, value, (n, count, rows * size, columns * size), place)
    return replace(found, order=order_of(build.readable(value, name)))


def space_to_depth(build: Builder, name: str, value: Value, size: int, depth_first: bool) -> Value:
    n, channels, rows, columns = _image(build, value, size, (1, 1, size, size))
    (count,) = build.sizes.fixed([channels])

    def place(n: sc.Axis, c: sc.Axis, y: sc.Axis, x: sc.Axis) -> Point:
        channel, within = (c % count, c // count) if depth_first else (c // size**2, c % size**2)
        return n, channel, y * size + within // size, x * size + within % size

    return moved(build, name, value, (n, channels * size * size, rows // size, columns // size), place)


def _image(build: Builder, value: Value, size: int, units: Sequence[int]) -> Shape:
    shape = shape_of(value)
    if len(shape) != len(units) or size < 1 or any(build.sizes.number(n % unit) for n, unit in zip(shape, units)):
        raise AlgorithmError(f"a tensor of shape {shown(shape)} is no image that blocks of {size} divide")
    return shape


def indexed(build: Builder, name: str, value: Value, places: Sequence[Value | None]) -> Value:
    """As NumPy's indexing by arrays, with None for a whole axis. A place past either end takes the nearest."""
    own, given = shape_of(value), {axis: at for axis, at in enumerate(places) if at is not None}
    for axis, at in given.items():
        if at.dtype.kind not in "iu":
            raise AlgorithmError(f"its indices must be integers, not {at.dtype}")
        if isinstance(at, np.ndarray) and at.size:
            low, high = int(compact(at).min()), int(compact(at).max())
            if build.sizes.less(own[axis], max(-low, high + 1)):
                raise AlgorithmError(f"its indices run from {low} to {high}, outside axis {axis} of {shown(own)}")
    if isinstance(value, np.ndarray) and all(isinstance(at, np.ndarray) for at in given.values()):
        key: Any = *(slice(None) if at is None else at for at in places), ...
        return np.asarray(value[key], value.dtype)
    common, kept = build.sizes.broadcast(*map(shape_of, given.values())), [d for d in range(len(own)) if d not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    over = axes_for(shape := (*(own[d] for d in kept[:start]), *common, *(own[d] for d in kept[start:])))
    inner, point = over[start : start + len(common)], dict(zip(kept, (*over[:start], *over[start + len(common) :])))
    found = {axis: _place(build, f"{name}_places", at, inner, own[axis]) for axis, at in given.items()}
    source = build.stored(value, f"{name}_source")
    element = source.bordered(["nearest" if d in given else None for d in range(len(own))])
    order = source.order if len(shape) == len(own) else planar(len(shape))
    return Open(name, over, element[[(point | found)[d] for d in range(len(own))]], order, value.dtype)


def _place(build: Builder, name: str, places: Value, point: Sequence[sc.Axis], length: Index) -> sc.Expr | int:
    point = point[len(point) - len(places.shape) :]
    if isinstance(places, np.ndarray):
        places = compact(places).astype(np.int64)
        if places.size == 1:
            return wrap_extent(length * int(places.item() < 0) + places.item())
        if length.fixed:
            places = np.where(places < 0, places + length.const, places)
            if places.size == max(places.shape) > 1:
                along = point[places.shape.index(places.size)]
                if (found := _line(places.ravel(), along, length.const)) is not None:
                    return found
            places = places.astype(np.int32)
    at = build.readable(build.shared(places, name), name)[[0 if n == 1 else a for a, n in zip(point, places.shape)]]
    return at if isinstance(places, np.ndarray) and length.fixed else sc.select(at < 0, at + wrap_extent(length), at)


def _line(places: Array, axis: sc.Axis, length: int) -> sc.Expr | None:
    """The index `(slope * axis + offset) // divisor` that gives these places once it is clamped, as a resize's do."""
    count, steps = len(places), np.arange(len(places))
    slopes = Fraction(length, count), Fraction(length - 1, count - 1), Fraction(int(places[1] - places[0]))
    for slope in slopes:
        divisor = slope.denominator
        least = np.where(places > 0, places * divisor - steps * slope.numerator, -MOST_ELEMENTS).max()
        offset = int(least) if places.any() else 0
        if np.array_equal(np.clip((steps * slope.numerator + offset) // divisor, 0, length - 1), places):
            return (axis * slope.numerator + offset) // divisor
    return None


def taken_along(build: Builder, name: str, value: Value, places: Value, axis: int) -> Value:
    """As `numpy.take_along_axis`, but the places may be fewer on the other axes too."""
    own, shape = shape_of(value), shape_of(places)
    fits = len(own) == len(shape) and not any(
        build.sizes.less(a, b) for d, (a, b) in enumerate(zip(own, shape)) if d != axis
    )
    if not fits or places.dtype.kind not in "iu":
        raise AlgorithmError(f"indices of {places.dtype} and shape {shown(shape)} do not fit {shown(own)}")
    over, source = axes_for(shape), build.stored(value, f"{name}_source")
    at = _place(build, f"{name}_places", places, over, own[axis])
    element = source.bordered(replaced([None] * len(own), axis, "nearest"))[replaced(over, axis, at)]
    return Open(name, over, element, source.order, value.dtype)


def counting(build: Builder, name: str, count: Index) -> Value:
    """The integers from 0 up to `count`."""
    if count.fixed and count.const <= 1 << 24:
        return np.arange(count.const, dtype=np.int64)
    over = axes_for(as_shape([count]))
    return Open(name, over, sc.cast(over[0], "int64"), planar(1), np.dtype("int64"))

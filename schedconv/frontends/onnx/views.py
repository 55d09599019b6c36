"""Reads the attributes of ONNX's operators that make or move elements."""

import math
from typing import Any

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError, listing
from ...ir.index import index, product
from ..graph import views
from ..graph.builder import Builder
from ..graph.model import Array, Node
from ..graph.pointwise import cast, combine
from ..graph.shapes import as_shape, axes_of, axis_of
from ..graph.values import Value, common_type, shape_of
from .lengths import integers, is_open, lengths

_PADS = {"constant": "constant", "reflect": "mirror", "edge": "nearest", "wrap": "wrap"}


def one_of(node: Node, attribute: str, options: Any) -> Any:
    if (found := node.get(attribute)) not in options:
        raise AlgorithmError(f"its {attribute} is {found!r}, and not one of {listing(options)}")
    return options[found] if isinstance(options, dict) else found


def number(value: Any, what: str) -> Any:
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise AlgorithmError(f"its {what} must be one number, and a constant of the model")
    return value.item()


def constant(build: Builder, node: Node) -> Array:
    if len(node.attributes) != 1 or any("string" in name for name in node.attributes):
        raise AlgorithmError("it must have one value, of numbers")
    ((name, value),) = node.attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


def filled(build: Builder, node: Node, shape: Value) -> Value:
    fill = node.get("value", np.zeros(1, np.float32))
    return views.expand(build, node.name, np.array(number(fill, "value"), fill.dtype), lengths(shape, "shape"))


def counted(build: Builder, node: Node, start: Array, end: Array, step: Array) -> Value:
    dtype, first, delta = common_type(start, end, step), number(start, "start"), number(step, "delta")
    if not delta or not (is_open(end) or math.isfinite(steps := (number(end, "limit") - first) / delta)):
        raise AlgorithmError("its range has no end")
    count = -((index(first) - number(end, "limit")) // delta) if dtype.kind == "i" else index(math.ceil(steps))
    places = views.counting(build, node.name, count if build.sizes.less(0, count) else index(0))
    if isinstance(places, np.ndarray):
        return np.asarray(places * delta + first, dtype)
    return combine(build, node.name, lambda place: place * delta + first, dtype, cast(build, node.name, places, dtype))


def flatten(build: Builder, node: Node, value: Value) -> Value:
    shape = shape_of(value)
    axis = node.get("axis") if node.get("axis") == len(shape) else axis_of(node.get("axis"), len(shape))
    return views.with_shape(build, node.name, value, (product(shape[:axis]), product(shape[axis:])))


def reshape(build: Builder, node: Node, value: Value, shape: Value) -> Value:
    """A 0 keeps a length, unless `allowzero`."""
    old, keeps = shape_of(value), not node.get("allowzero")
    wanted = (old[d] if n == 0 and keeps and d < len(old) else n for d, n in enumerate(lengths(shape, "shape")))
    return views.reshape(build, node.name, value, tuple(wanted))


def squeeze(build: Builder, node: Node, value: Value, listed: Value | None = None) -> Value:
    shape, axes = shape_of(value), integers(node, listed, "axes")
    axes = [d for d, length in enumerate(shape) if build.sizes.equal(length, 1)] if axes is None else axes
    return views.squeeze(build, node.name, value, axes_of(axes, len(shape)))


def unsqueeze(build: Builder, node: Node, value: Value, listed: Value | None = None) -> Value:
    return views.unsqueeze(build, node.name, value, integers(node, listed, "axes") or [])


def transpose(build: Builder, node: Node, value: Value) -> Value:
    return views.transpose(build, node.name, value, node.get("perm", range(len(value.shape))[::-1]))


def sliced(build: Builder, node: Node, value: Value, *given: Value | None) -> Value:
    first, last, listed, gaps = (*given, None, None, None, None)[:4]
    pairs = ((first, "starts"), (last, "ends"))
    starts, ends = (as_shape(node.get(name, ())) if each is None else lengths(each, name) for each, name in pairs)
    axes = axes_of(integers(node, listed, "axes") or range(len(starts)), len(value.shape))
    steps = integers(node, gaps, "steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise AlgorithmError("its starts, ends, axes and steps must be as many")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if step < 0 and build.sizes.less(start + shape_of(value)[axis], 0):  # unlike Python's, it takes the first
            start = index(0)
        value = views.between(build, node.name, value, axis, start, end, step)
    return value


def split(build: Builder, node: Node, value: Value, listed: Value | None = None) -> tuple[Value, ...]:
    length, count = shape_of(value)[axis := axis_of(node.get("axis"), len(value.shape))], len(node.outputs)
    parts = as_shape(node.get("split", ())) if listed is None else lengths(listed, "split")
    parts = parts or (*[length.ceil_div(count)] * (count - 1), length - length.ceil_div(count) * (count - 1))
    if len(parts) != count:
        raise AlgorithmError(f"it has {count} outputs for {len(parts)} parts")
    return views.split(build, node.name, value, axis, parts)


def concat(build: Builder, node: Node, *parts: Value) -> Value:
    return views.concat(build, node.name, parts, axis_of(node.get("axis"), len(parts[0].shape)))


def pad(build: Builder, node: Node, value: Value, pads: Any = None, fill: Any = None, listed: Any = None) -> Value:
    rank, amounts = len(value.shape), integers(node, pads, "pads") or []
    axes = axes_of(integers(node, listed, "axes") or range(rank), rank)
    if len(amounts) != 2 * len(axes) or max(map(abs, amounts), default=0) >= views.MOST_ELEMENTS:
        raise AlgorithmError(f"its pads are {amounts}, and must be {2 * len(axes)} lengths")
    by_axis, mode = dict(zip(axes, zip(amounts, amounts[len(axes) :]))), one_of(node, "mode", _PADS)
    pairs = [by_axis.get(d, (0, 0)) for d in range(rank)]
    for axis, (before, after) in enumerate(pairs):  # ONNX crops first, so what it cuts is not repeated
        length = shape_of(value)[axis] + min(before, 0) + min(after, 0)
        if mode != "constant" and not build.sizes.less(length, 0):
            value = views.sliced(build, node.name, value, axis, index(max(-before, 0)), length)
            pairs[axis] = max(before, 0), max(after, 0)
    if fill is None or isinstance(fill, np.ndarray):
        outside = node.get("value", 0) if fill is None or not fill.size else number(fill, "value")
        return views.pad(build, node.name, value, pairs, mode, outside)
    inside = views.expand(build, node.name, np.array(True), shape_of(value))
    mask, padded = (views.pad(build, node.name, each, pairs, mode) for each in (inside, value))
    return combine(build, node.name, sc.select, common_type(value, fill), mask, padded, fill)


def gather(build: Builder, node: Node, value: Value, places: Value) -> Value:
    return views.indexed(build, node.name, value, [*[None] * axis_of(node.get("axis"), len(value.shape)), places])


def gather_elements(build: Builder, node: Node, value: Value, places: Value) -> Value:
    return views.taken_along(build, node.name, value, places, axis_of(node.get("axis"), len(value.shape)))


def blocks(build: Builder, node: Node, value: Value) -> Value:
    move = views.depth_to_space if node.operator == "DepthToSpace" else views.space_to_depth
    depth_first = "mode" not in node.attributes or one_of(node, "mode", ("DCR", "CRD")) == "DCR"
    return move(build, node.name, value, node.get("blocksize"), depth_first)

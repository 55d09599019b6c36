"""Computes an algorithm with NumPy, straight from its definition and with no schedule."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ...ir import ops
from ...ir.expr import (
    Access,
    Branch,
    Buffer,
    Const,
    Expr,
    IndexValue,
    Lookup,
    Named,
    Op,
    Reduce,
    nodes,
    strict_children,
)
from ...ir.index import Size, Var, fold_values
from .arguments import check_names, host_array, refuse_positional
from .pipeline import Outputs, pipeline_of
from .shapes import check_reads, find_sizes

_MOST_ELEMENTS = 1 << 20  # of a reduction's terms held at once


def reference(func: Outputs, /, *arrays: Any, sizes: Mapping[Any, int] | None = None, **inputs: Any) -> Any:
    """The values of `func` as an array, or a tuple of them. Float sums are added up in float64 and rounded once."""
    pipeline = pipeline_of(func)
    check_reads(pipeline)
    if arrays:
        refuse_positional(pipeline)
    check_names(pipeline, inputs)
    inputs |= pipeline.constants
    known = {buffer: host_array(inputs[buffer.name], buffer) for buffer in pipeline.inputs}
    found = find_sizes(pipeline, {buffer.name: array.shape for buffer, array in known.items()}, sizes)
    for defined in pipeline.funcs:
        known[defined] = tabulate(defined.body, defined.axes, found, known)
    return tuple(known[output] for output in pipeline.outputs) if pipeline.several else known[pipeline.output]


def tabulate(value: Expr, axes: Sequence[Var], sizes: Mapping[Size, int], known: dict[Buffer, Any]) -> NDArray[Any]:
    """The value at every point of the axes."""
    shape = tuple(axis.extent.evaluate(sizes) for axis in axes)
    elements = np.empty(shape, value.dtype)
    if all(shape):
        with np.errstate(all="ignore"):
            elements[...] = _evaluate(value, {**sizes, **dict(zip(axes, np.ix_(*map(np.arange, shape))))}, shape, known)
    return elements


def _evaluate(root: Expr, at: dict[Any, Any], shape: tuple[int, ...], known: dict[Buffer, Any]) -> Any:
    """The expression at all the points `at`, whose arrays broadcast to `shape`."""
    order = list(nodes(root, strict_children))
    last_use = {child: node for node in order for child in strict_children(node)}
    values: dict[Expr, Any] = {}
    for node in order:
        match node:
            case Const():
                values[node] = node.value
            case IndexValue():
                values[node] = np.asarray(node.index.evaluate(at)).astype(node.dtype)
            case Access():
                values[node] = _read(node, at, known[node.buffer])
            case Reduce():
                values[node] = _reduce(node, at, shape, known)
            case Branch():  # its reads can be made whatever the tests say
                holds = functools.reduce(np.logical_and, (test.evaluate(at) for test in node.tests))
                values[node] = np.where(holds, *(_evaluate(s, at, shape, known) for s in (node.then, node.otherwise)))
            case Op():
                values[node] = ops.apply(node.name, [values[child] for child in node.operands], node.dtype)
                for child in node.operands:
                    if last_use[child] is node:
                        values.pop(child, None)
            case Lookup():
                found = {var: np.asarray(values[each], np.int64) for var, each in zip(node.vars, node.at)}
                values[node] = _evaluate(node.value, at | found, shape, known)
            case Named():
                values[node] = values[node.value]
            case _:
                assert_never(node)
    return values[root]


def _read(read: Access, at: dict[Any, Any], array: NDArray[Any]) -> Any:
    if read.border and not array.size:
        return read.border.fill.value
    positions, outside = [], np.False_
    for position, length, mode in zip(read.indices, array.shape, read.modes):
        value = position.evaluate(at)
        if mode == "constant":
            outside = outside | (value < 0) | (value >= length)
        positions.append(value if mode is None else fold_values(mode.replace("constant", "nearest"), value, length))
    elements = array[tuple(positions)]
    return np.where(outside, read.border.fill.value, elements) if read.border and outside.any() else elements


def _reduce(node: Reduce, at: dict[Any, Any], shape: tuple[int, ...], known: dict[Buffer, Any]) -> Any:
    """Takes as many terms at once as memory allows, as new leading dimensions."""
    dtype = np.dtype("float64") if node.op == "add" and ops.is_float(node.dtype) else node.dtype
    total = np.full(shape, ops.identity(node.op, node.dtype).value, dtype)
    combine: Any = ops.OPS[node.op]
    room, pieces = max(_MOST_ELEMENTS // math.prod(shape), 1), []
    for axis in node.axes:
        extent = axis.extent.evaluate(at)
        taken = max(min(extent, room), 1)
        pieces.append([np.arange(start, min(start + taken, extent)) for start in range(0, extent, taken)])
        room //= taken
    for piece in itertools.product(*pieces):
        points = {axis: p.reshape(p.shape + (1,) * len(shape)) for axis, p in zip(node.axes, np.ix_(*piece))}
        whole = (*map(len, piece), *shape)
        terms = np.broadcast_to(_evaluate(node.term, at | points, whole, known), whole)
        total = combine(total, combine.reduce(terms, axis=tuple(range(len(piece))), dtype=dtype))
    return np.asarray(total).astype(node.dtype)

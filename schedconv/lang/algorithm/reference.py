"""Computes an algorithm with NumPy, straight from its definition and with no schedule."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

from ...ir import ops
from ...ir.expr import (
    Access,
    Branch,
    Buffer,
    Const,
    DType,
    Expr,
    IndexValue,
    Lookup,
    Named,
    Op,
    Reduce,
    nodes,
    own_indices,
    strict_children,
)
from ...ir.index import Size, Var, fold_values
from .arguments import check_names, host_array, refuse_positional
from .pipeline import Outputs, pipeline_of
from .recurrences import Recurrence, steps_back
from .shapes import check_reads, find_sizes
from .tensors import Defined

Places: TypeAlias = Sequence[NDArray[Any]]  # some coordinates along each axis, in order
_MOST_ELEMENTS, _MOST_RANKED = 1 << 20, 1 << 23  # of a reduction's terms held at once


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
        known[defined] = values_of(defined, everywhere(defined.axes, found), found, known)
    return tuple(known[output] for output in pipeline.outputs) if pipeline.several else known[pipeline.output]


def everywhere(axes: Sequence[Var], sizes: Mapping[Size, int]) -> Places:
    return [np.arange(axis.extent.evaluate(sizes)) for axis in axes]


def values_of(func: Defined, places: Places, sizes: Mapping[Size, int], known: dict[Buffer, Any]) -> NDArray[Any]:
    """The Func at these places. Along a recurrence, they must run from its first step on."""
    if func.recurrence:
        return recur(func.recurrence, func.axes, places, sizes, known)[0]
    return tabulate(func.body, func.axes, sizes, known, places)


def tabulate(
    value: Expr, axes: Sequence[Var], sizes: Mapping[Size, int], known: dict[Buffer, Any], places: Places | None = None
) -> NDArray[Any]:
    """The value at every point of the axes, or of some places along them."""
    places = everywhere(axes, sizes) if places is None else places
    elements = np.empty(tuple(map(len, places)), value.dtype)
    if elements.size:
        with np.errstate(all="ignore"):
            elements[...] = _evaluate(value, {**sizes, **dict(zip(axes, np.ix_(*places)))}, elements.shape, known)
    return elements


def recur(
    recurrence: Recurrence, axes: Sequence[Var], places: Places, sizes: Mapping[Size, int], known: dict[Buffer, Any]
) -> list[NDArray[Any]]:
    """Each of the carried values, one step after another."""
    d, carried = axes.index(recurrence.axis), recurrence.carried
    results = [np.empty(tuple(map(len, places)), each.state.dtype) for each in carried]
    steps = [np.moveaxis(each, d, 0)[:: -1 if recurrence.backward else 1] for each in results]
    starts = [tabulate(each.start, (), sizes, known) for each in carried]
    with np.errstate(all="ignore"):
        if results[0].size and (running := recurrence.running):
            op, term = running
            terms = np.moveaxis(tabulate(term, axes, sizes, known, places), d, 0)[:: -1 if recurrence.backward else 1]
            combine: Any = ops.OPS[op]
            steps[0][...] = combine(starts[0], combine.accumulate(terms, dtype=_total_type(op, term.dtype)))
        elif results[0].size:
            at: dict[Any, Any] = {
                **sizes,
                **dict(zip((*axes[:d], *axes[d + 1 :]), np.ix_(*places[:d], *places[d + 1 :]))),
            }
            values, known = [each.value for each in carried], dict(known)
            known |= {c.state: [start] * (steps_back(values, c.state) + 1) for c, start in zip(carried, starts)}
            for n, place in enumerate(places[d][:: -1 if recurrence.backward else 1]):
                at[recurrence.axis] = place
                for each in carried:
                    known[each.state] = [None, *known[each.state][:-1]]
                for each, made in zip(carried, steps):
                    made[n] = known[each.state][0] = _evaluate(each.value, at, made.shape[1:], known)
    return results


def _total_type(op: str, dtype: DType) -> DType:
    return np.dtype("float64") if op == "add" and ops.is_float(dtype) else dtype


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
                values[node] = (_rank if node.op == "rank" else _reduce)(node, at, shape, known)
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


def _read(read: Access, at: dict[Any, Any], array: Any) -> Any:
    if read.buffer.space == "registers":
        return array[read.indices[0].const]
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
    """A sum, maximum or minimum. It takes as many terms at once as memory allows, as new leading dimensions."""
    dtype = _total_type(node.op, node.dtype)
    total = np.full(shape, ops.identity(node.op, node.dtype).value, dtype)
    combine: Any = ops.OPS[node.op]
    # With no terms, even the bins' labels may be reads of an empty array.
    bins = _bins(node, at, shape, known) if all(axis.extent.evaluate(at) for axis in node.axes) else {}
    visited = tuple(1 if d - len(shape) in bins else length for d, length in enumerate(shape))
    moved = [var for var in at if any(_varies(at[var], d) for d in bins)]
    room, pieces = max(_MOST_ELEMENTS // math.prod(visited), 1), []
    for axis in node.axes:
        extent = axis.extent.evaluate(at)
        taken = max(min(extent, room), 1)
        pieces.append([np.arange(start, min(start + taken, extent)) for start in range(0, extent, taken)])
        room //= taken
    for piece in itertools.product(*pieces):
        points = {axis: p.reshape(p.shape + (1,) * len(shape)) for axis, p in zip(node.axes, np.ix_(*piece))}
        whole, here = (*map(len, piece), *visited), {v: at[v] for v in at if v not in moved} | points
        places: list[Any] = list(np.indices(visited, sparse=True))
        for d, (key, labels) in bins.items():
            order, keys = np.argsort(labels), np.asarray(_evaluate(key, here, whole, known), labels.dtype)
            places[d] = order[np.searchsorted(labels[order], keys).clip(max=len(order) - 1)]
        here = {var: np.broadcast_to(at[var], shape)[tuple(places)] for var in moved} | here
        terms = np.broadcast_to(_evaluate(node.term, here, whole, known), whole)
        if bins:
            combine.at(total, tuple(np.broadcast_to(each, whole) for each in places), terms.astype(dtype))
        else:
            total = combine(total, combine.reduce(terms, axis=tuple(range(len(piece))), dtype=dtype))
    return np.asarray(total).astype(node.dtype)


def _bins(
    node: Reduce, at: dict[Any, Any], shape: tuple[int, ...], known: dict[Buffer, Any]
) -> dict[int, tuple[Expr, NDArray[Any]]]:
    """The dimensions, from the end, along which `key == label` lets a term pass at one place at most.

    Each comes with its key and its labels. The whole condition is still tested, at that place alone.
    """

    def symbols(value: Expr) -> set[Any]:
        return {symbol for each in nodes(value) for position in own_indices(each) for symbol in position.symbols}

    def dimensions(value: Expr) -> set[int]:
        return {d for var in symbols(value) for d in range(-len(shape), 0) if _varies(at.get(var, 0), d)}

    found: dict[int, tuple[Expr, NDArray[Any]]] = {}
    if any(isinstance(each, Access) and each.buffer.space == "registers" for each in nodes(node)):
        return found  # a recurrence's state varies with no index
    for label, key in (sides for each in _equalities(node) for sides in itertools.permutations(each.operands)):
        if len(along := dimensions(label)) != 1 or symbols(label) & {*node.axes} or label.dtype.kind == "c":
            continue
        (d,), labels = along, np.ravel(_evaluate(label, at, shape, known)).astype(_total_type("add", label.dtype))
        more = found | {d: (key, labels)}
        distinct = len(labels) == len(np.unique(labels)) == shape[d]
        if distinct and all(dimensions(each).isdisjoint(more) for each, _ in more.values()):
            found = more
    return found


def _equalities(node: Reduce) -> Iterator[Op]:
    """The equalities without which a term does not count."""

    def required(each: Expr) -> Sequence[Expr]:
        return each.operands if isinstance(each, Op) and each.name == "and" else ()

    match node.term:
        case Op("select", (test, _, otherwise)) if otherwise == ops.identity(node.op, node.term.dtype):
            pass
        case Op("cast", (test,)) if node.op == "add" and test.dtype.kind == "b":
            pass
        case _:
            return
    yield from (each for each in nodes(test, required) if isinstance(each, Op) and each.name == "equal")


def _varies(values: Any, dimension: int) -> bool:
    return np.ndim(values) >= -dimension and np.shape(values)[dimension] > 1


def _rank(node: Reduce, at: dict[Any, Any], shape: tuple[int, ...], known: dict[Buffer, Any]) -> Any:
    """Sorts the terms of as many points at once as memory allows."""
    counts, highest = [axis.extent.evaluate(at) for axis in node.axes], ops.identity("rank", node.dtype).value
    if not (count := math.prod(counts)):
        return highest
    d = int(np.argmax(shape)) if shape else 0
    if shape and shape[d] > 1 and count * math.prod(shape) > _MOST_RANKED:
        halves = []
        for part in (slice(shape[d] // 2), slice(shape[d] // 2, shape[d])):
            cut, whole = (..., part, *[slice(None)] * (len(shape) - d - 1)), (1,) * len(shape)
            own = {key: v[cut] if (*whole, *np.shape(v))[d - len(shape)] > 1 else v for key, v in at.items()}
            smaller = (*shape[:d], len(range(shape[d])[part]), *shape[d + 1 :])
            halves.append(np.broadcast_to(_rank(node, own, smaller, known), smaller))
        return np.concatenate(halves, d)
    at = at | {
        axis: p.reshape(p.shape + (1,) * len(shape)) for axis, p in zip(node.axes, np.ix_(*map(np.arange, counts)))
    }

    def each(value: Expr) -> Any:
        return np.broadcast_to(_evaluate(value, at, (*counts, *shape), known), (*counts, *shape)).reshape(count, *shape)

    terms = each(node.term)
    terms = np.sort(terms.astype(_total_type("add", node.dtype)), axis=0)  # with NaNs last
    place = each(strict_children(node.term)[0]).sum(0) // 2 if node.place is None else node.place.evaluate(at)
    found = np.take_along_axis(terms, np.broadcast_to(np.clip(place, 0, count - 1), (1, *shape)), 0)[0]
    return np.where(terms[-1] != terms[-1], terms[-1], np.where(place < count, found, highest)).astype(node.dtype)

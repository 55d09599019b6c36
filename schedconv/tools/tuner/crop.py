"""The reference on a part of the outputs, which is quick at any size."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...ir import expr as ir
from ...ir.expr import Buffer
from ...ir.index import Index, Size, Var, fold_values
from ...lang.algorithm.pipeline import Pipeline, reads
from ...lang.algorithm.reference import values_of
from ...lang.algorithm.shapes import shape_of
from ..checking import difference

Places: TypeAlias = list[NDArray[Any]]  # the coordinates that are kept along each axis, in order
_MOST_STEPS = 120_000_000
_MOST_ELEMENTS = 1 << 17  # of an output, since they are compared for each candidate
_PIECE = 1 << 18  # values of an index that are held at once


@dataclass(frozen=True)
class _Part:
    """Some elements of a Func, indexed as the whole array would be."""

    shape: tuple[int, ...]
    places: Places
    elements: NDArray[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, positions: tuple[Any, ...]) -> Any:
        return self.elements[tuple(map(np.searchsorted, self.places, positions))]


class Crop:
    """The reference on a part of each output.

    Along each axis, a run from the start, a run up to the end, and a few coordinates between them.
    """

    def __init__(self, pipeline: Pipeline, sizes: Mapping[Size, int], inputs: Mapping[str, NDArray[Any]]) -> None:
        inputs = {**inputs, **pipeline.constants}
        known: dict[Buffer, Any] = {buffer: inputs[buffer.name] for buffer in pipeline.inputs}
        needed = _affordable(pipeline, sizes)
        for func in pipeline.funcs:
            known[func] = _Part(shape_of(func, sizes), needed[func], values_of(func, needed[func], sizes, known))
        self._parts: dict[str, _Part] = {output.name: known[output] for output in pipeline.outputs}

    def fault(
        self, results: Sequence[Any], tolerance: float | None = None, fetch: Callable[..., Any] = np.take
    ) -> str | None:
        """How the results differ from the reference, if they do. `fetch` reads elements by row-major address."""
        for (name, part), result in zip(self._parts.items(), results):
            if part.elements.size:
                addresses = np.asarray(np.ravel_multi_index(np.ix_(*part.places), part.shape) if part.shape else 0)
                if how := difference(np.asarray(fetch(result, addresses)), part.elements, tolerance, part.places):
                    return f"in a crop of {name}, {how}"
        return None


def _affordable(pipeline: Pipeline, sizes: Mapping[Size, int]) -> dict[Buffer, Places]:
    elements = _MOST_ELEMENTS
    while True:
        needed, steps = _needed(pipeline, sizes, elements)
        if steps <= _MOST_STEPS or elements == 1:
            return needed
        elements = max(min(elements * _MOST_STEPS // steps, elements * 3 // 4), 1)


def _steps(root: ir.Expr, sizes: Mapping[Size, int]) -> int:
    """The reference's steps for one element."""
    return sum(
        math.prod(axis.extent.evaluate(sizes) for axis in node.axes) * _steps(ir.unguarded(node.term), sizes)
        if isinstance(node, ir.Reduce)
        else isinstance(node, ir.Access | ir.Lookup)
        for node in ir.nodes(root, ir.strict_children)
    )


def _needed(pipeline: Pipeline, sizes: Mapping[Size, int], elements: int) -> tuple[dict[Buffer, Places], int]:
    """The places of each Func for so many elements of each output, and the reference's steps for those.

    It stops once the steps are too many, since to follow a Func's reads takes about as long as to compute it.
    """
    marks: dict[Buffer, Places] = {func: [np.zeros(n, bool) for n in shape_of(func, sizes)] for func in pipeline.funcs}
    for output in pipeline.outputs:
        counts = list(shape_of(output, sizes))
        while math.prod(counts) > elements:
            counts[counts.index(max(counts))] = max(counts) * 3 // 4
        for marked, count in zip(marks[output], counts):
            marked[_places(len(marked), count)] = True
    needed, steps = dict[Buffer, Places](), 0
    for func in reversed(pipeline.funcs):
        if func.recurrence:  # each step needs those before it
            marks[func][func.axes.index(func.recurrence.axis)][:] = True
        needed[func] = list(map(np.flatnonzero, marks[func]))
        steps += math.prod(map(len, needed[func])) * _steps(func.body, sizes)
        if steps > _MOST_STEPS and elements > 1:
            break
        own = dict(zip(func.axes, needed[func]))
        for read in (read for read in reads(func.body) if read.buffer in marks):
            for position, marked, mode in zip(read.indices, marks[read.buffer], read.modes):
                for values in _values(position, own, sizes) if len(marked) else ():
                    marked[fold_values("nearest" if mode in (None, "constant") else mode, values, len(marked))] = True
    return needed, steps


def _values(position: Index, places: Mapping[Var, NDArray[Any]], sizes: Mapping[Size, int]) -> Iterator[Any]:
    """The index at these places of some axes and at all of any other, a piece at a time."""
    axes = (symbol for symbol in position.symbols if isinstance(symbol, Var))
    ranges = {axis: places[axis] if axis in places else np.arange(axis.extent.evaluate(sizes)) for axis in axes}
    longest, count = max(ranges, key=lambda axis: len(ranges[axis]), default=None), math.prod(map(len, ranges.values()))
    pieces = (
        [each] if axis is not longest else np.array_split(each, count // _PIECE + 1) for axis, each in ranges.items()
    )
    for piece in itertools.product(*pieces):
        yield position.evaluate({**sizes, **dict(zip(ranges, np.ix_(*piece)))})


def _places(length: int, count: int) -> NDArray[Any]:
    last, between = -(-count // 3), count // 8
    first = count - last - between
    spread = np.linspace(first, length - last, between + 2, dtype=int)[1:-1]
    return np.unique(np.concatenate([np.arange(first), spread, np.arange(length - last, length)]))

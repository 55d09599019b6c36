"""The reference on a part of the outputs, which is quick at any size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...ir import expr as ir
from ...ir.expr import Buffer
from ...ir.index import Size, Var, fold_values
from ...lang.algorithm.pipeline import Pipeline, reads
from ...lang.algorithm.reference import values_of
from ...lang.algorithm.shapes import shape_of
from ..checking import difference

Places: TypeAlias = list[NDArray[Any]]  # the coordinates that are kept along each axis, in order
_MOST_STEPS = 120_000_000
_MOST_ELEMENTS = 1 << 17  # of an output, since they are compared for each candidate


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
        needed = _needed(pipeline, sizes, elements)
        steps = sum(math.prod(map(len, needed[func])) * _steps(func.body, sizes) for func in pipeline.funcs)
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


def _needed(pipeline: Pipeline, sizes: Mapping[Size, int], elements: int) -> dict[Buffer, Places]:
    """The places of each Func, for so many elements of each output."""
    needed: dict[Buffer, Places] = {func: [np.arange(0) for _ in func.shape] for func in pipeline.funcs}
    for output in pipeline.outputs:
        counts = list(shape := shape_of(output, sizes))
        while math.prod(counts) > elements:
            counts[counts.index(max(counts))] = max(counts) * 3 // 4
        needed[output] = list(map(_places, shape, counts))
    for func in reversed(pipeline.funcs):
        if func.recurrence:  # each step needs those before it
            needed[func][func.axes.index(func.recurrence.axis)] = np.arange(func.recurrence.axis.extent.evaluate(sizes))
        own = dict(zip(func.axes, needed[func]))
        for read in (read for read in reads(func.body) if read.buffer in needed):
            for d, (position, length, mode) in enumerate(zip(read.indices, shape_of(read.buffer, sizes), read.modes)):
                axes = [symbol for symbol in position.symbols if isinstance(symbol, Var)]
                ranges = (own[axis] if axis in own else np.arange(axis.extent.evaluate(sizes)) for axis in axes)
                values = position.evaluate({**sizes, **dict(zip(axes, np.ix_(*ranges)))})
                if length:
                    values = fold_values(mode if mode not in (None, "constant") else "nearest", values, length)
                    needed[read.buffer][d] = np.union1d(needed[read.buffer][d], values)
    return needed


def _places(length: int, count: int) -> NDArray[Any]:
    last, between = -(-count // 3), count // 8
    first = count - last - between
    spread = np.linspace(first, length - last, between + 2, dtype=int)[1:-1]
    return np.unique(np.concatenate([np.arange(first), spread, np.arange(length - last, length)]))

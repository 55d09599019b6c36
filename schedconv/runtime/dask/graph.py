"""Builds the Dask graph: a task for each part of a chunk that a piece takes, and one for each piece."""

import functools
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, product
from typing import Any, TypeAlias

import dask
import dask.array as da
from dask.array.chunk import getitem
from dask.array.core import concatenate3
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes, parse_bytes

from ...ir.hardware import VECTOR_BYTES
from .cuts import Along, Cut, CutInput
from .parcels import Parcel
from .windows import PieceWindow, Span, windows

Piece: TypeAlias = Mapping[str, PieceWindow]  # by the name of each size that is cut
Crop: TypeAlias = tuple[slice, ...]


def build(
    label: str,
    function: Callable[..., Sequence[Any]],
    arrays: Sequence[Any],
    inputs: Sequence[CutInput],
    outputs: Sequence[CutInput],
    cuts: Mapping[str, Cut],
) -> list[Any]:
    """A Dask array for each output. `function(lengths, *pieces)` returns them all for the sizes in `lengths`."""
    metas = [array._meta for array in arrays if isinstance(array, da.Array)]
    meta = max(metas, key=lambda meta: hasattr(meta, "__cuda_array_interface__"))
    arrays = [array if isinstance(array, da.Array) else da.from_array(array, chunks=-1) for array in arrays]
    own = tokenize(function)
    token, parcel = tokenize(own, [array.name for array in arrays], repr((inputs, outputs, cuts))), f"kernel-{own}"
    tasks: dict[Any, Any] = {parcel: Parcel(function)}
    along = {size: _windows(size, cut, arrays, inputs, outputs) for size, cut in cuts.items()}
    sources = [_Source(array, operand, f"halo-{token}", n) for n, (array, operand) in enumerate(zip(arrays, inputs))]
    for source in sources:
        source.warn_if_large(along)
    targets = [_Target(operand, along, f"{label}-{tokenize(token, n)}") for n, operand in enumerate(outputs)]

    for place in product(*(range(len(found)) for found in along.values())):
        piece = {size: along[size][n] for size, n in zip(along, place)}
        lengths = {size: cuts[size].length - window.gap - window.tail for size, window in piece.items()}
        keys = [target.key(dict(zip(along, place))) for target in targets]
        crops = [target.crop(piece) if key else None for target, key in zip(targets, keys)]
        run = functools.partial(_run if len(targets) > 1 else _run_one, lengths, crops)
        task = (run, parcel, *(source.parts(piece, tasks) for source in sources))
        if len(targets) == 1:
            tasks[keys[0]] = task
        else:
            tasks[both := (f"piece-{token}", *place)] = task
            tasks |= {key: (getitem, both, n) for n, key in enumerate(keys) if key}
    return [target.array(tasks, arrays, meta) for target in targets]


def _windows(
    size: str, cut: Cut, arrays: Sequence[Any], inputs: Sequence[CutInput], outputs: Sequence[CutInput]
) -> list[PieceWindow]:
    """The pieces along a size, which follow the chunks of the input that has the most."""
    chunked = (
        (chunks, axis.span.rate)
        for array, operand in zip(arrays, inputs)
        for chunks, axis in zip(array.chunks, operand.axes)
        if axis.size == size
    )
    chunks, rate = max(chunked, key=lambda found: len(found[0]))
    starts = sorted({Fraction(start) / rate for start in accumulate(chunks[:-1], initial=0)})
    spans = [axis.span for operand in outputs for axis in operand.axes if axis.size == size]
    return windows(cut.length, cut.reach, starts, spans, max(_unit(size, one) for one in (*inputs, *outputs)))


def _unit(size: str, operand: CutInput) -> int:
    """The steps along the size that fill a vector, if it runs along the rows, or those of interleaved channels."""
    elements = 1
    for axis in reversed(operand.axes):
        if axis.size == size and elements < VECTOR_BYTES:
            return VECTOR_BYTES // math.gcd(VECTOR_BYTES, elements * operand.dtype.itemsize)
        elements *= axis.span.elements
    return 1


class _Source:
    def __init__(self, array: Any, operand: CutInput, name: str, number: int) -> None:
        self._array, self._operand, self._prefix = array, operand, (name, number)
        self._edges = [list(accumulate(chunks, initial=0)) for chunks in array.chunks]

    def parts(self, piece: Piece, tasks: dict[Any, Any]) -> Any:
        """Nested lists of the keys that make up the piece. Each part of a chunk is a task, so only a halo travels."""
        axes = [list(_parts(edges, _runs(axis, piece))) for edges, axis in zip(self._edges, self._operand.axes)]

        def nest(chosen: tuple[tuple[int, int, int], ...]) -> Any:
            if len(chosen) < len(axes):
                return [nest((*chosen, part)) for part in axes[len(chosen)]]
            chunk = (self._array.name, *(n for n, _, _ in chosen))
            if all(stop - start == chunks[n] for (n, start, stop), chunks in zip(chosen, self._array.chunks)):
                return chunk
            key = (*self._prefix, *(number for part in chosen for number in part))
            tasks[key] = (getitem, chunk, tuple(slice(start, stop) for _, start, stop in chosen))
            return key

        return nest(())

    def warn_if_large(self, along: Mapping[str, Sequence[PieceWindow]]) -> None:
        axes, chunks = self._operand.axes, self._array.chunks
        merged = [f"axis {d}, since {axis.why}" for d, axis in enumerate(axes) if axis.why and len(chunks[d]) > 1]
        longest = (
            max(sum(map(len, window.runs(axis.span))) for window in along[axis.size])
            if axis.size
            else axis.span.elements
            for axis in axes
        )
        size = math.prod(longest) * self._operand.dtype.itemsize
        if merged and size > parse_bytes(dask.config.get("array.chunk-size")):
            message = f"a piece of {self._operand.name} takes {format_bytes(size)}: it holds all of "
            warnings.warn(message + ", and of ".join(merged), da.PerformanceWarning, stacklevel=5)


def _runs(axis: Along, piece: Piece) -> list[range]:
    return piece[axis.size].runs(axis.span) if axis.size else [range(axis.span.elements)]


def _parts(edges: Sequence[int], runs: Sequence[range]) -> Iterator[tuple[int, int, int]]:
    """Each chunk that the runs cross, and where they start and stop within it."""
    if not any(runs):
        yield 0, 0, 0
    for run in runs:
        at = run.start
        while at < run.stop:
            n = bisect_right(edges, at) - 1
            start, at = at, min(run.stop, edges[n + 1])
            yield n, start - edges[n], at - edges[n]


@dataclass
class _Target:
    operand: CutInput
    along: Mapping[str, Sequence[PieceWindow]]
    name: str

    def __post_init__(self) -> None:
        # For each axis, the elements of each window that has any. A shorter output has none in the last ones.
        self._elements = [self._chunks(axis.size, axis.span) for axis in self.operand.axes]
        self._blocks = [{n: block for block, n in enumerate(elements)} for elements in self._elements]

    def _chunks(self, size: str | None, span: Span) -> dict[int, int]:
        if size is None:
            return {0: span.elements}
        crops = (window.crop(span) for window in self.along[size])
        return {n: crop.stop - crop.start for n, crop in enumerate(crops) if crop.stop > crop.start}

    def key(self, place: Mapping[str, int]) -> tuple[Any, ...] | None:
        """The key of the chunk that this piece makes.

        Along a size that the output does not follow, the first piece does.
        """
        sizes = [axis.size for axis in self.operand.axes]
        block = [blocks.get(place[size] if size else 0) for size, blocks in zip(sizes, self._blocks)]
        later = any(n for size, n in place.items() if size not in sizes)
        return None if later or None in block else (self.name, *block)

    def crop(self, piece: Piece) -> Crop:
        return tuple(piece[axis.size].crop(axis.span) if axis.size else slice(None) for axis in self.operand.axes)

    def array(self, tasks: dict[Any, Any], arrays: Sequence[Any], meta: Any) -> Any:
        graph = HighLevelGraph.from_collections(self.name, tasks, dependencies=arrays)
        chunks = tuple(tuple(elements.values()) for elements in self._elements)
        return da.Array(graph, self.name, chunks, meta=meta_from_array(meta, len(chunks), self.operand.dtype))


def _run(lengths: Mapping[str, int], crops: Sequence[Crop | None], parcel: Parcel, *parts: Any) -> tuple[Any, ...]:
    results = parcel.call(lengths, [_joined(nested) for nested in parts])
    return tuple(None if crop is None else getitem(result, (*crop, ...)) for result, crop in zip(results, crops))


def _run_one(*arguments: Any) -> Any:
    return _run(*arguments)[0]


def _joined(nested: Any) -> Any:
    only = nested
    while isinstance(only, list) and len(only) == 1:
        only = only[0]
    return concatenate3(nested) if isinstance(only, list) else only

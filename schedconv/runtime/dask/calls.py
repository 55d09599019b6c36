"""Checks a call that has Dask arrays in it, and hands it to the graph."""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import ArgumentError, listing
from ...lang.algorithm.arguments import host_array, host_view
from ...lang.algorithm.pipeline import Outputs, Pipeline, pipeline_of
from ...lang.algorithm.shapes import by_name, find_sizes, told_sizes
from .cuts import Along, Cut, CutInput, Cuts
from .reach import Reach
from .windows import Span


def is_lazy(value: object) -> bool:
    """Whether it is a Dask array."""
    return hasattr(value, "__dask_graph__") and isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def unlabelled(value: Any) -> Any:
    """The Dask array inside a chunked xarray, or else the value itself."""
    return value.data if hasattr(value, "__dask_graph__") and is_lazy(getattr(value, "data", None)) else value


def refuse_lazy_out(out: object) -> None:
    if any(map(is_lazy, out)) if isinstance(out, (tuple, list)) else is_lazy(out):
        raise ArgumentError("out is a Dask array, which cannot be written to; use the result instead")


def call_lazily(
    kernel: Callable[..., Any], pipeline: Pipeline, inputs: Mapping[str, Any], out: Any, stream: Any, given: Any
) -> Any:
    """Calls a kernel on Dask arrays. `kernel` has only its constants bound, and `inputs` has all the others."""
    from . import graph

    lazy = [buffer for buffer in pipeline.given if is_lazy(inputs[buffer.name])]
    if out is not None:
        raise ArgumentError(f"{lazy[0].name} is a Dask array, so the result is lazy and takes no out=; use its store()")
    if stream is not None:
        raise ArgumentError(f"{lazy[0].name} is a Dask array, whose pieces run later, on its workers; drop stream=")
    values = dict(inputs)
    for buffer in pipeline.given:
        if buffer in lazy:
            _check_chunks(value := values[buffer.name], buffer.name)
            masked = isinstance(value._meta, np.ma.MaskedArray)
            host_view((np.ma if masked else np).empty(0, value.dtype), buffer.name, buffer)  # refuses as a call would
        else:
            values[buffer.name] = host_array(values[buffer.name], buffer).copy()  # it may change before it is used
    sizes = find_sizes(pipeline, {name: value.shape for name, value in (values | pipeline.constants).items()}, given)
    chunked = [extent for b in lazy for extent, count in zip(b.shape, values[b.name].numblocks) if count > 1]
    cuts = Cuts(pipeline, sizes, (size for size in pipeline.sizes if any(size in e.symbols for e in chunked)))
    operands = {buffer: cuts.operand(buffer) for buffer in pipeline.given}
    pieced = [one for buffer, one in operands.items() if buffer in lazy or any(axis.size for axis in one.axes)]
    arrays = [values.pop(operand.name) for operand in pieced]
    function = functools.partial(_call, kernel, [operand.name for operand in pieced], values, by_name(sizes))
    outputs = [cuts.operand(output) for output in pipeline.outputs]
    results = graph.build(pipeline.output.name, function, arrays, pieced, outputs, cuts.by_name)
    return tuple(results) if pipeline.several else results[0]


def _call(
    kernel: Callable[..., Any],
    names: Sequence[str],
    others: Mapping[str, Any],
    sizes: dict[str, int],
    lengths: dict[str, int],
    *pieces: Any,
) -> Sequence[Any]:
    results = kernel(**dict(zip(names, pieces)), **others, sizes=sizes | lengths)
    return results if isinstance(results, tuple) else (results,)


def reaches(algorithm: Outputs, name: str, sizes: Mapping[str, int]) -> list[Reach | None]:
    """The reach along each axis of the input `name` of an algorithm, at these values of all its sizes.

    None stands for an axis that must be taken whole, as one of fixed length must.
    """
    pipeline = pipeline_of(algorithm)
    (buffer,) = (buffer for buffer in pipeline.inputs if buffer.name == name)
    wanted = (size for size in pipeline.sizes if any(size in extent.symbols for extent in buffer.shape))
    cuts = Cuts(pipeline, told_sizes(pipeline, {}, sizes), wanted)
    return [cuts.by_name[axis.size].reach if axis.size else None for axis in cuts.operand(buffer).axes]


def map_pieces(function: Callable[[Any], Any], array: Any, halo: Sequence[Reach | None], dtype: Any) -> Any:
    """The lazy `function(array)`, with the array's chunks along each axis that has a reach.

    The function returns a piece's shape in `dtype`, and must not write to the piece. It must pickle, and what it holds
    must not change afterwards. It goes to each worker once, and no two threads make its first call with one shape.
    """
    from . import graph

    _check_chunks(array, "the input")
    cuts: dict[str, Cut] = {}
    axes = []
    for d, (elements, reach) in enumerate(zip(array.shape, halo, strict=True)):
        if reach and elements:
            cuts[str(d)] = Cut(elements, reach)
            axes.append(Along(Span(elements), str(d)))
        else:
            axes.append(Along(Span(elements), why="the filter needs it"))
    source, target = (CutInput("the input", np.dtype(one), tuple(axes)) for one in (array.dtype, dtype))
    return graph.build("filtered", functools.partial(_map, function), [array], [source], [target], cuts)[0]


def _map(function: Callable[[Any], Any], lengths: object, piece: Any) -> Sequence[Any]:
    return (function(piece),)


def _check_chunks(array: Any, name: str) -> None:
    if unknown := [d for d, length in enumerate(array.shape) if math.isnan(length)]:
        raise ArgumentError(
            f"{name} has chunks of unknown length on axis {listing(unknown)}; call compute_chunk_sizes()"
        )

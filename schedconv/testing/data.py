"""Draws arguments for an algorithm. Small whole numbers make sums exact in any order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from hypothesis import strategies as st

from ..algorithm.pipeline import Outputs, Pipeline, pipeline_of
from ..algorithm.shapes import find_sizes, given_sizes, shape_of
from ..errors import ArgumentError
from ..ir.index import Size

_LARGEST = (200, 200, 60, 24, 12, 6)  # size, by how many there are: several tiles, and a quick run
_ENLARGEMENTS = (0, 4, 16, 64, 256)


def inputs(func: Outputs, *, sizes: Mapping[Any, int] | None = None) -> st.SearchStrategy[dict[str, Any]]:
    """Keyword arguments for a kernel of `func` or for `sc.reference`. `sizes` fixes some or all of the sizes."""
    pipeline = pipeline_of(func)
    fixed = given_sizes(pipeline, sizes)
    largest = _largest(pipeline)
    # Multiples of 4 and 16 reach the vector and bulk variants.
    lengths = st.builds(lambda n, unit: -(-n // unit) * unit, st.integers(1, largest), st.sampled_from((1, 4, 1, 16)))
    free = st.fixed_dictionaries({size: lengths for size in pipeline.sizes if size not in fixed})
    return st.builds(lambda drawn, seed: _arguments(pipeline, drawn, fixed, seed), free, st.integers(0, 2**16))


def usual_inputs(func: Outputs) -> list[dict[str, Any]]:
    """One set with aligned rows, and one with ragged ones."""
    pipeline = pipeline_of(func)
    round_size = -(-2 * _largest(pipeline) // 16) * 16
    lengths = (round_size, round_size - 5)[: 1 + bool(pipeline.sizes)]
    return [_arguments(pipeline, dict.fromkeys(pipeline.sizes, length), {}, length) for length in lengths]


def _largest(pipeline: Pipeline) -> int:
    rank = max(sum(not extent.fixed for extent in b.shape) for b in (*pipeline.inputs, *pipeline.funcs))
    return _LARGEST[min(max(rank, min(len(pipeline.sizes), 4)), len(_LARGEST) - 1)]


def _arguments(pipeline: Pipeline, drawn: dict[Size, int], fixed: dict[Size, int], seed: int) -> dict[str, Any]:
    sizes = _workable(pipeline, drawn, fixed)
    random = np.random.default_rng(seed)
    arguments: dict[str, Any] = {}
    for buffer in pipeline.inputs:
        low, high = {"b": (0, 1), "u": (0, 6)}.get(buffer.dtype.kind, (-3, 3))
        arguments[buffer.name] = random.integers(low, high + 1, shape_of(buffer, sizes)).astype(buffer.dtype)
    return arguments | {"sizes": {size.name: length for size, length in sizes.items()}}


def _workable(pipeline: Pipeline, drawn: dict[Size, int], fixed: dict[Size, int]) -> dict[Size, int]:
    """The drawn sizes, or larger ones where the algorithm needs that: a valid convolution of a tiny image."""
    refusal = None
    for extra in _ENLARGEMENTS:
        for growing in (drawn, *([size] for size in drawn)):
            sizes = {size: length + extra * (size in growing) for size, length in drawn.items()} | fixed
            shapes = {buffer.name: shape_of(buffer, sizes) for buffer in pipeline.inputs}
            try:
                if all(length >= 0 for shape in shapes.values() for length in shape):
                    return find_sizes(pipeline, shapes, {size.name: length for size, length in sizes.items()})
            except ArgumentError as error:
                refusal = refusal or error
    raise ArgumentError(f"found no sizes that {pipeline.name} accepts ({refusal}); give some with sizes=")

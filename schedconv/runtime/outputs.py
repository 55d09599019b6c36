"""Checks the arrays that a call is given in `out=`."""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, listing
from ..ir.expr import Buffer
from ..lang.algorithm.arguments import host_view
from ..lang.algorithm.pipeline import Pipeline


def given_outs(out: Any, pipeline: Pipeline) -> Sequence[Any]:
    """An array or None for each output."""
    if not pipeline.several:
        return (out,)
    if out is None:
        return (None,) * len(pipeline.outputs)
    if not isinstance(out, tuple | list) or len(out) != len(pipeline.outputs):
        names = listing(output.name for output in pipeline.outputs)
        raise ArgumentError(f"out= takes a tuple with an array, or None, for each of {names}")
    return out


def check_apart(outs: Iterable[NDArray[Any]]) -> None:
    if any(np.shares_memory(a, b) for a, b in combinations(outs, 2)):
        raise ArgumentError("two arrays of out= share memory; give each output an array of its own")


def check_out_shape(found: tuple[int, ...], strides: Iterable[int], shape: tuple[int, ...]) -> None:
    if found != shape:
        raise ArgumentError(f"out has shape {found}, but the result has shape {shape}")
    if all(shape) and any(extent > 1 and stride == 0 for extent, stride in zip(shape, strides)):
        raise ArgumentError("out is a broadcast view, whose elements share memory; pass an array of its own")


def _host_out(out: Any, buffer: Buffer, shape: tuple[int, ...]) -> NDArray[Any]:
    """The `out=` of a call as NumPy sees it, checked before anything runs."""
    view = host_view(out, "out", buffer)
    if not view.flags.writeable or isinstance(out, np.generic):
        raise ArgumentError("out is read-only; pass an array that can be written")
    check_out_shape(view.shape, view.strides, shape)
    return view


def host_outs(outs: Sequence[Any], buffers: Sequence[Buffer], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    views = [None if out is None else _host_out(out, b, shape) for out, b, shape in zip(outs, buffers, shapes)]
    check_apart(view for view in views if view is not None)
    return views

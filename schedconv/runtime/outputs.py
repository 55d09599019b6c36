"""Checks the arrays that a call is given in `out=`, and hands results from the host's memory over."""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, listing
from ..ir.expr import Buffer, DType
from ..lang.algorithm.arguments import host_view
from ..lang.algorithm.pipeline import Pipeline
from ..lang.arrays import is_cupy, is_torch, is_view, like_inputs, write_out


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
    # Any other library's array is written through the view, and Zarr's or HDF5's is a new copy each time.
    through_view = view is not out and view.size and not (is_torch(out) or is_cupy(out))
    if through_view and not np.may_share_memory(view, host_view(out, "out", buffer)):
        raise ArgumentError("out gives NumPy only a copy of its values; drop out=, and assign the result to it")
    return view


def host_outs(outs: Sequence[Any], buffers: Sequence[Buffer], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    views = [None if out is None else _host_out(out, b, shape) for out, b, shape in zip(outs, buffers, shapes)]
    check_apart(view for view in views if view is not None)
    return views


def refuse_stream() -> NoReturn:
    raise ArgumentError('stream= needs device="cuda", and this kernel runs on the CPU')


class HostResults:
    """The `arrays` that a call on the host writes: those of `out=` where that is safe, and otherwise new ones."""

    def __init__(
        self,
        pipeline: Pipeline,
        shapes: Sequence[tuple[int, ...]],
        out: Any,
        inputs: Iterable[NDArray[Any]],
        empty: Callable[[tuple[int, ...], DType], NDArray[Any]] = np.empty,
    ) -> None:
        self._several, self._outs = pipeline.several, given_outs(out, pipeline)
        self._views = self._outs if out is None else host_outs(self._outs, pipeline.outputs, shapes)
        self.arrays: list[NDArray[Any]] = []
        for output, shape, view in zip(pipeline.outputs, shapes, self._views):
            plain = view is not None and view.flags.carray and view.dtype.isnative
            direct = plain and not any(np.may_share_memory(view, array) for array in inputs)
            self.arrays.append(
                view if direct and is_view(view, self._outs[len(self.arrays)]) else empty(shape, output.dtype)
            )

    def delivered(self, inputs: Iterable[Any]) -> Any:
        """What the call returns, in the library of its `inputs`."""
        results = [
            like_inputs(array, inputs) if view is None else out if array is view else write_out(out, view, array)
            for array, out, view in zip(self.arrays, self._outs, self._views)
        ]
        return tuple(results) if self._several else results[0]

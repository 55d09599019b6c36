"""Makes arguments for an algorithm, and holds a kernel to the reference. Small whole numbers make sums exact."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import ArgumentError
from ..ir.expr import DType
from ..ir.hardware import round_up
from ..ir.index import Size
from ..ir.ops import is_float, real_type
from ..ir.ranges import type_range
from ..lang.algorithm.arguments import host_view
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import by_name, declared_shapes, elements_of, find_sizes, given_sizes, shape_of
from ..runtime.bench import small_range
from ..runtime.kernel import Kernel
from ..runtime.simulator.memory import SimulationFault
from .intervals import bounds

_LARGEST = (200, 200, 60, 24, 12, 6)  # size, by how many there are: several tiles, and a quick run
QUICK_STEPS = 6_000_000
_ENLARGEMENTS = (0, 4, 16, 64, 256)
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 1e-5, "float64": 1e-12}


def usual_inputs(pipeline: Pipeline, fixed: dict[Size, int]) -> list[dict[str, Any]]:
    """One set with aligned rows, and one with ragged ones."""
    free = dict.fromkeys(
        (size for size in pipeline.sizes if size not in fixed), round_up(2 * largest_size(pipeline), 16)
    )
    return quick_inputs(pipeline, _workable(pipeline, free, fixed), free)


def quick_inputs(pipeline: Pipeline, sizes: dict[Size, int], free: Collection[Size]) -> list[dict[str, Any]]:
    """Halves the `free` sizes until the simulator is quick, for one set; the other has the long ones made ragged."""
    sizes = quick_sizes(pipeline, sizes, free)
    ragged = sizes | {size: sizes[size] - 5 for size in free if sizes[size] >= 16}
    both = [sizes] if ragged == sizes or _refusal(pipeline, ragged) else [sizes, ragged]
    return [make_inputs(pipeline, {}, each, seed) for seed, each in enumerate(both)]


def quick_sizes(pipeline: Pipeline, sizes: dict[Size, int], free: Collection[Size]) -> dict[Size, int]:
    """Sizes at which the simulator is quick, or the smallest that there are."""
    while simulator_steps(pipeline, sizes) > QUICK_STEPS:
        longest = sorted((size for size in free if sizes[size] > 1), key=sizes.__getitem__, reverse=True)
        halved = (sizes | {size: sizes[size] // 2} for size in longest)
        sound = (new for new in halved if not _refusal(pipeline, new) and all(shape_of(pipeline.output, new)))
        if (smaller := next(sound, None)) is None:
            break
        sizes = smaller
    return sizes


def simulator_steps(pipeline: Pipeline, sizes: dict[Size, int]) -> int:
    """An element costs about as much as several steps of a reduction."""
    steps = sum(math.prod(a.extent.evaluate(sizes) for a in d.axes + d.reduced) for d in pipeline.definitions.values())
    return int(steps + 8 * sum(elements_of(b, sizes) for b in (*pipeline.inputs, *pipeline.definitions)))


def _refusal(pipeline: Pipeline, sizes: dict[Size, int]) -> ArgumentError | None:
    try:
        find_sizes(pipeline, declared_shapes(pipeline, sizes), by_name(sizes))
    except ArgumentError as error:
        return error
    return None


def largest_size(pipeline: Pipeline) -> int:
    rank = max(sum(not extent.fixed for extent in b.shape) for b in (*pipeline.inputs, *pipeline.funcs))
    return _LARGEST[min(max(rank, min(len(pipeline.sizes), 4)), len(_LARGEST) - 1)]


def make_inputs(pipeline: Pipeline, drawn: dict[Size, int], fixed: dict[Size, int], seed: int) -> dict[str, Any]:
    sizes = _workable(pipeline, drawn, fixed)
    random = np.random.default_rng(seed)
    arguments: dict[str, Any] = {}
    for buffer in pipeline.given:
        low, high = small_range(buffer.dtype)
        arguments[buffer.name] = _drawn(partial(random.integers, low, high + 1), shape_of(buffer, sizes), buffer.dtype)
    return arguments | {"sizes": by_name(sizes)}


def real_inputs(pipeline: Pipeline, like: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of the same shapes that use all their bits: normally distributed floats, and integers of any size."""
    random, arguments = np.random.default_rng(0), dict(like)
    for buffer in pipeline.given:
        shape, (low, high) = np.shape(like[buffer.name]), type_range(buffer.dtype)
        if is_float(real_type(buffer.dtype)):
            arguments[buffer.name] = _drawn(random.standard_normal, shape, buffer.dtype)
        else:
            arguments[buffer.name] = random.integers(int(low), int(high), shape, buffer.dtype, endpoint=True)
    return arguments


def _drawn(draw: Callable[[Sequence[int]], Any], shape: Sequence[int], dtype: DType) -> Any:
    return np.asarray(draw(shape) + 1j * draw(shape) if dtype.kind == "c" else draw(shape)).astype(dtype)


def _workable(pipeline: Pipeline, drawn: dict[Size, int], fixed: dict[Size, int]) -> dict[Size, int]:
    """The drawn sizes, or larger ones where the algorithm needs that: a valid convolution of a tiny image."""
    refusal = None
    for extra in _ENLARGEMENTS:
        for growing in (drawn, *([size] for size in drawn)):
            sizes = {size: length + extra * (size in growing) for size, length in drawn.items()} | fixed
            if (error := _refusal(pipeline, sizes)) is None:
                return sizes
            refusal = refusal or error
    raise ArgumentError(f"found no sizes that {pipeline.name} accepts ({refusal}); give some with sizes=")


def fault(kernel: Kernel, arguments: Mapping[str, Any], want: Any, tolerance: float | None) -> str | None:
    """How the kernel's result differs from `want`, if it does."""
    wanted = want if kernel._pipeline.several else [want]
    return _first_fault(kernel, arguments, wanted, partial(difference, tolerance=tolerance))


def lost_precision(kernel: Kernel, arguments: Mapping[str, Any]) -> str | None:
    """Where the kernel's result is further from the reference than rounding can take it, if anywhere."""
    pipeline = kernel._pipeline
    allowed = bounds(pipeline, given_sizes(pipeline, arguments["sizes"]), arguments)
    return _first_fault(kernel, arguments, allowed, _outside)


def _first_fault(
    kernel: Kernel, arguments: Mapping[str, Any], wanted: Sequence[Any], judge: Callable[[Any, Any], str | None]
) -> str | None:
    try:
        got = kernel(**arguments)
    except SimulationFault as error:
        return str(error)
    pipeline = kernel._pipeline
    for output, found, expected in zip(pipeline.outputs, got if pipeline.several else [got], wanted):
        if how := judge(host_view(found, "the result", output), expected):
            return f"in {output.name}, {how}" if pipeline.several else how
    return None


def _outside(got: Any, allowed: tuple[Any, Any]) -> str | None:
    low, high = allowed
    if got.dtype.kind == "c":
        return _outside(got.real, (low.real, high.real)) or _outside(got.imag, (low.imag, high.imag))
    with np.errstate(invalid="ignore"):
        wrong = ~((low <= got) & (got <= high)) & (low <= high)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    found = f"the first at {at}: {got[at]}, and rounding allows {low[at]} to {high[at]}"
    return f"on real values, {wrong.sum()} of {wrong.size} elements are off, {found}"


def difference(got: Any, want: Any, tolerance: float | None, places: Sequence[Any] = ()) -> str | None:
    """How two arrays differ, if they do. If the arrays are crops, `places` has their coordinates along each axis."""
    if got.shape != want.shape:
        return f"its shape is {got.shape}, and the reference's {want.shape}"
    wrong = got != want
    if is_float(real := real_type(want.dtype)) and wrong.any():
        tolerance = _TOLERANCES[real.name] if tolerance is None else tolerance
        scale = float(np.max(np.abs(want), initial=0, where=np.isfinite(want)))
        wide = complex if want.dtype.kind == "c" else float
        wrong = ~np.isclose(got.astype(wide), want.astype(wide), rtol=0, atol=tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    first = f"the first at {tuple(int(axis[n]) for axis, n in zip(places, at)) or at}"
    return f"{wrong.sum()} of {wrong.size} elements differ, {first}: {got[at]}, and the reference has {want[at]}"

"""The binary morphology of `schedconv.ndimage`, with SciPy's signatures. A kernel takes a few steps at once."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...ir.expr import DType
from ...lang import arrays
from ...lang.arrays import untraced
from ...library.parts import Source, axes_of, define
from ...runtime import dask as chunks
from ...runtime.recent import Recent
from ..kernel_cache import place
from .calls import frozen
from .filters import Data
from .morphology import generate_binary_structure
from .running import Shape, beside, delivered, lazy_or_array, prepared, run
from .scipy_arguments import as_output, centre, each, is_type, on_host, result_type, some_axes, whole

_MOST_STEPS = 4  # in one pipeline
_FEW_TAPS = 9  # for a box to be taken an axis at a time
_BOOL = np.dtype(bool)
_CALLS: Recent[Callable[..., Any]] = Recent(128)  # of one kernel, which takes a GPU less time than their checks


class _Recipe(NamedTuple):
    steps: str  # "e" for an erosion, and "d" for a dilation
    structure: bytes
    lengths: tuple[int, ...]
    centres: tuple[int, ...]
    border: bool
    source: DType
    mask: DType | None
    target: DType
    compares: bool = False  # whether a second output tells if the last step changed anything


@untraced
def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """True where all the elements under the structure are. With `iterations` below 1, until nothing changes."""
    return _morphed("e", input, structure, iterations, mask, output, border_value, origin, axes)


@untraced
def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: int = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """True where any element under the flipped structure is. Only elements where `mask` is true can change."""
    return _morphed("d", input, structure, iterations, mask, output, border_value, origin, axes)


@untraced
def binary_opening(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """So many erosions, and then as many dilations."""
    return _morphed("ed", input, structure, iterations, mask, output, border_value, origin, axes)


@untraced
def binary_closing(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: Any = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """So many dilations, and then as many erosions."""
    return _morphed("de", input, structure, iterations, mask, output, border_value, origin, axes)


def _morphed(
    plan: str, input: Any, structure: Any, iterations: Any, mask: Any, output: Any, border: Any, origin: Any, axes: Any
) -> Any:
    key = None
    if mask is None and output is None and (type(input) is np.ndarray or arrays.is_cupy(input)):
        key = plan, place(), input.dtype, input.shape, *map(frozen, (structure, iterations, border, origin, axes))
        if call := _CALLS.peek(key):
            return call(image=input)
    iterations, image = whole(iterations, "iterations"), lazy_or_array(arrays.detached(input))
    chunks.refuse_lazy_out(output)
    output = None if output is None or is_type(output) else as_output(output)
    data, masks = Data(tuple(image.shape), arrays.numpy_type(image.dtype), output), {}
    if mask is not None:
        masks = {"mask": (mask := beside(image, arrays.detached(mask)))}
        if tuple(mask.shape) != data.shape:
            raise RuntimeError(f"mask and input must have equal sizes, not {tuple(mask.shape)} and {data.shape}")
    if "c" in (data.dtype.kind, output is not None and arrays.numpy_type(output.dtype).kind):
        raise TypeError("complex type not supported: this filter takes real numbers")
    target, _ = result_type(data._replace(output=bool if output is None else output), False, False)
    lazy = chunks.is_lazy(image) or chunks.is_lazy(mask)
    if lazy and (iterations < 1 or output is not None):
        raise ValueError(
            "the input is a Dask array, so the result is lazy: give iterations of 1 or more, and no output="
        )
    structure, centres = _structure(data, structure, origin, axes)
    masked = None if mask is None else arrays.numpy_type(mask.dtype)
    recipe = _Recipe("", structure.tobytes(), structure.shape, centres, bool(border), data.dtype, masked, _BOOL)

    def stepped(image: Any, steps: str, target: DType = _BOOL, compares: bool = False, **out: Any) -> Any:
        own = recipe._replace(steps=steps, source=arrays.numpy_type(image.dtype), target=target, compares=compares)
        return run(_algorithm, own, {"N": data.shape}, image=image, **(masks if steps else {}), **out)

    for step in plan if iterations < 1 and all(data.shape) else ():
        changed = True
        while changed:
            image, changed = stepped(image, step, compares=True)
    steps = itertools.chain.from_iterable(itertools.repeat(step, iterations) for step in plan)
    left = len(plan) * iterations
    while left > _MOST_STEPS and all(data.shape):
        image, left = stepped(image, "".join(itertools.islice(steps, _MOST_STEPS))), left - _MOST_STEPS
    last = "".join(itertools.islice(steps, _MOST_STEPS))
    if lazy:
        return stepped(image, last)
    if key and 0 < len(plan) * iterations <= _MOST_STEPS and all(data.shape) and data.shape:
        return _CALLS.add(key, prepared(_algorithm, recipe._replace(steps=last), {"N": data.shape}))(image=image)
    return delivered(
        lambda out: stepped(image, last, arrays.numpy_type(target), out=out), image, output, data.shape, target
    )


def _structure(data: Data, structure: Any, origin: Any, axes: Any) -> tuple[Any, tuple[int, ...]]:
    """With all of the data's axes, and how many of its elements lie before the centre on each."""
    filtered, rank = some_axes(axes, data), len(data.shape)
    structure = generate_binary_structure(len(filtered), 1) if structure is None else on_host(structure).astype(bool)
    if structure.ndim != len(filtered) or not structure.size:
        raise RuntimeError(
            f"{len(filtered)} axes are filtered, so the structure must have as many, none of them empty; "
            f"its shape is {structure.shape}"
        )
    lengths = iter(structure.shape)
    structure = structure.reshape([next(lengths) if d in filtered else 1 for d in range(rank)])
    origins = dict(zip(sorted(filtered) if len(filtered) == rank else filtered, each(origin, "origin", len(filtered))))
    return structure, tuple(centre(origins.get(d, 0), length) for d, length in enumerate(structure.shape))


def _algorithm(recipe: _Recipe, shape: Shape) -> sc.Func | tuple[sc.Func, sc.Func]:
    axes, image = axes_of(shape), sc.Input("image", shape, recipe.source)
    mask = sc.Input("mask", shape, recipe.mask) if recipe.mask else None
    structure = np.frombuffer(recipe.structure, bool).reshape(recipe.lengths)
    taps = {d: tap for d, tap in enumerate(axes_of(recipe.lengths, "k")) if recipe.lengths[d] > 1}
    where = (
        None
        if structure.all()
        else sc.constant(structure, "structure")[tuple(taps.get(d, 0) for d in range(len(axes)))]
    )
    passes = [[d] for d in reversed(taps)] if where is None and structure.size > _FEW_TAPS else [list(taps)]
    before: Source = image if recipe.source == _BOOL else define("nonzero", axes, image[axes] != 0)
    now = before
    for number, step in enumerate(recipe.steps):
        before, (extreme, sign, stem) = now, (sc.min, 1, "eroded") if step == "e" else (sc.max, -1, "dilated")
        for own in passes:
            at = tuple(axis + (taps[d] - recipe.centres[d]) * sign if d in own else axis for d, axis in enumerate(axes))
            padded = sc.border(now, ["constant" if d in own else None for d in range(len(axes))], recipe.border)
            value = extreme(padded[at], [taps[d] for d in own], where=where)
            if own is passes[-1] and mask is not None:
                value = sc.select(mask[axes] != 0, value, before[axes])
            now = define(f"{stem}{number or ''}{'' if own is passes[-1] else f'_{axes[own[0]].name}'}", axes, value)
    result = (
        now
        if isinstance(now, sc.Func) and recipe.target == _BOOL
        else define("result", axes, sc.cast(now[axes], recipe.target))
    )
    return (result, define("changed", (), sc.max(now[axes] != before[axes], axes))) if recipe.compares else result

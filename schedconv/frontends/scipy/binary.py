"""The binary morphology of `schedconv.ndimage`, with SciPy's signatures. A kernel takes a few steps at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...ir.expr import DType
from ...lang import arrays
from ...lang.arrays import untraced
from ...library.parts import Source, axes_of, define
from ...runtime import dask as chunks
from .calls import checked_once
from .filters import Data
from .morphology import generate_binary_structure
from .running import Shape, beside, delivered, lazy_or_array, prepared
from .scipy_arguments import centres, checked_output, on_host, refuse_complex, result_type, some_axes, whole

_MOST_STEPS = 4  # in one pipeline
_FEW_TAPS = 9  # for a box to be taken an axis at a time
_BOOL = np.dtype(bool)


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
    image = input if type(input) is np.ndarray or arrays.is_cupy(input) else lazy_or_array(arrays.detached(input))
    output, mask = checked_output(output)[1], None if mask is None else beside(image, arrays.detached(mask))
    options = plan, structure, iterations, border, origin, axes
    key = _Morphology, None if mask is None else (type(mask), mask.dtype, mask.shape)
    morphology = checked_once(lambda data: _Morphology(data, image, mask, *options), key, image, output, options)
    return morphology(image, mask, output)


class _Morphology:
    """A checked call, with the kernels that it has needed. It keeps nothing of the image or the mask."""

    def __init__(self, data: Data, image: Any, mask: Any, plan: str, structure: Any, *options: Any) -> None:
        (iterations, border, origin, axes), shape = options, data.shape
        self._plan, self._iterations, self._shape = plan, whole(iterations, "iterations"), data.shape
        if mask is not None and tuple(mask.shape) != data.shape:
            raise RuntimeError(f"mask and input must have equal sizes, not {tuple(mask.shape)} and {data.shape}")
        refuse_complex(data.dtype, _BOOL if data.output is None else arrays.numpy_type(data.output.dtype))
        self._target, _ = result_type(data._replace(output=bool if data.output is None else data.output), False, False)
        self._lazy = chunks.is_lazy(image) or chunks.is_lazy(mask)
        if self._lazy and (iterations < 1 or data.output is not None):
            raise ValueError(
                "the input is a Dask array, so the result is lazy: give iterations of 1 or more, and no output="
            )
        structure, before = _structure(data, structure, origin, axes)
        masked = None if mask is None else arrays.numpy_type(mask.dtype)
        recipe = _Recipe("", structure.tobytes(), structure.shape, before, bool(border), data.dtype, masked, _BOOL)

        @functools.cache
        def kernel(steps: str, source: Any, target: DType, compares: bool) -> Callable[..., Any]:
            own = recipe._replace(source=arrays.numpy_type(source), target=arrays.numpy_type(target))
            return prepared(_algorithm, own._replace(steps=steps, compares=compares), {"N": shape})

        self._kernel = kernel

    def __call__(self, image: Any, mask: Any, output: Any) -> Any:
        plan, iterations, filled = self._plan, self._iterations, all(self._shape)
        masks = {} if mask is None else {"mask": mask}

        def stepped(image: Any, steps: str, target: DType = _BOOL, compares: bool = False, out: Any = None) -> Any:
            return self._kernel(steps, image.dtype, target, compares)(image=image, out=out, **(masks if steps else {}))

        for step in plan if iterations < 1 and filled else ():
            changed = True
            while changed:
                image, changed = stepped(image, step, compares=True)
        done, count = 0, len(plan) * iterations
        while count - done > _MOST_STEPS and filled:
            image, done = stepped(image, self._steps(done)), done + _MOST_STEPS
        last = self._steps(done)
        if self._lazy or (output is None and mask is None and filled and self._shape):
            return stepped(image, last)
        return delivered(
            lambda out: stepped(image, last, self._target, out=out), image, output, self._shape, self._target
        )

    def _steps(self, done: int) -> str:
        """The steps of the next kernel, after so many."""
        numbers = range(done, min(done + _MOST_STEPS, len(self._plan) * self._iterations))
        return "".join([self._plan[n // self._iterations] for n in numbers])


def _structure(data: Data, structure: Any, origin: Any, axes: Any) -> tuple[Any, tuple[int, ...]]:
    """The structure with all of the data's axes, and how many of its elements lie before the centre on each."""
    filtered, rank = some_axes(axes, data), len(data.shape)
    structure = generate_binary_structure(len(filtered), 1) if structure is None else on_host(structure).astype(bool)
    if structure.ndim != len(filtered) or not structure.size:
        raise RuntimeError(
            f"{len(filtered)} axes are filtered, so the structure must have as many, none of them empty; "
            f"its shape is {structure.shape}"
        )
    before = dict(zip(sorted(filtered), centres(origin, structure.shape, filtered, rank)))
    others = [d for d in range(rank) if d not in before]
    return np.expand_dims(structure, others), tuple(before.get(d, 0) for d in range(rank))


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

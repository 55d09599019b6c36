"""Runs an algorithm that is written for the call, with one kernel for all the shapes of a class."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import schedconv as sc

from ...ir.expr import DType
from ...lang import arrays
from ...lang.algorithm.pipeline import Outputs
from ...runtime import dask as chunks
from ..kernel_cache import compiled, used
from .scipy_arguments import as_array

Shape: TypeAlias = Sequence[sc.Expr | int]
_Classes: TypeAlias = tuple[tuple[str | int, ...], ...]
_MOST_COMPILED_IN = 4


def _typical(length: int) -> int:
    """The length to choose a schedule for: 16, 256, 4,096 and so on, or a short one itself."""
    return length if 0 < length <= _MOST_COMPILED_IN else 1 << 4 * max(round(math.log2(max(length, 1)) / 4), 1)


@functools.lru_cache(1024)
def _classed(*shapes: tuple[str, tuple[int, ...]]) -> tuple[_Classes, dict[str, int], dict[str, int]]:
    """For each axis the name of its size or else its length; and each size's typical value and its own."""
    lengths = {f"{stem}{d}": n for stem, shape in shapes for d, n in enumerate(shape)}
    expected = {name: _typical(n) for name, n in lengths.items() if _typical(n) > _MOST_COMPILED_IN}
    classes = tuple(
        tuple(name if (name := f"{stem}{d}") in expected else n for d, n in enumerate(shape)) for stem, shape in shapes
    )
    return classes, expected, {name: lengths[name] for name in expected}


def prepared(
    write: Callable[..., Outputs], recipe: Hashable, shapes: Mapping[str, Sequence[int]]
) -> Callable[..., Any]:
    """What calls the kernel of `write(recipe, *shapes)`. There each long length is a size, which it must use."""
    classes, expected, sizes = _classed(*zip(shapes, map(tuple, shapes.values())))

    def algorithm() -> Outputs:
        return write(recipe, *([sc.sizes(n)[0] if isinstance(n, str) else n for n in shape] for shape in classes))

    kernel = compiled((write, recipe, classes, *expected.values()), algorithm, expected)
    return lambda **inputs: used(kernel)(sizes=sizes, **inputs)


def run(write: Callable[..., Outputs], recipe: Hashable, shapes: Mapping[str, Sequence[int]], **inputs: Any) -> Any:
    return prepared(write, recipe, shapes)(**inputs)


def lazy_or_array(value: Any) -> Any:
    return value if chunks.is_lazy(value := chunks.unlabelled(value)) else as_array(value)


def beside(first: Any, value: Any) -> Any:
    """Another argument, in a form that leaves a kernel's result of the first one's kind."""
    value = lazy_or_array(value)
    alike = type(value) is type(first) or (arrays.is_torch(first) and arrays.is_torch(value))
    stays = alike or arrays.needs_gradient(value) or chunks.is_lazy(value) or chunks.is_lazy(first)
    return value if stays else arrays.to_host(value)


def refuse_lazy(function: str, **values: Any) -> None:
    for name, value in values.items():
        if chunks.is_lazy(chunks.unlabelled(value)):
            raise ValueError(f"{name} is a Dask array, and {function} may need any part of it; pass its compute()")


def delivered(make: Callable[[Any], Any], like: Any, output: Any, shape: Sequence[int], dtype: DType) -> Any:
    """The result of `make(out)` in `output`, or in a new array of the kind of `like`."""
    direct = dtype.isnative and (output is None or arrays.is_packed(output))
    output = arrays.empty(like, shape, dtype) if output is None else output
    packed = output if direct else arrays.empty(output, shape, arrays.numpy_type(dtype))
    if math.prod(shape):
        make(packed)
    if packed is not output:
        output[...] = packed
    return output

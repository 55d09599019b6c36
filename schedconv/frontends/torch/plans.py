"""Turns a call into a plan, once for each kind of call, and decides which of its sizes a kernel is compiled for."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import schedconv as sc

from ...lang.algorithm.pipeline import Outputs
from ...lang.arrays import signature
from ...runtime.autograd import gradients
from ...runtime.recent import Recent
from ..kernel_cache import compiled, place, used
from . import autocast, tracing
from .tensors import Array, ArrayView, TensorFacts, check_readable

FIXED_SHAPES = 4  # of a layer's input get a kernel of their own
_SCALES = 2**18, 2**24  # elements of an input at which another schedule is worth a compilation
_MOST_PLANS = _MOST_LAYERS = 1024


@dataclass(frozen=True)
class LayerRecipe:
    """A checked call. Its kernel computes `algorithm(**options)`, with an sc.Input for each of `arrays` too."""

    algorithm: Callable[..., Outputs]
    options: Mapping[str, Any]
    arrays: Mapping[TensorFacts, ArrayView]  # in the order of the call's, the input first
    axes: str  # a letter for each of the input's view. All but C may differ between calls that share a kernel
    result: ArrayView  # from the kernel's first output to the call's
    dtype: str | None = None  # of that, if not the input's
    others: tuple[tuple[ArrayView, str], ...] = ()  # the same two for each further output


@dataclass(frozen=True)
class LayerPlan:
    kernel: sc.Kernel
    views: tuple[tuple[str, ArrayView], ...]
    results: tuple[ArrayView, ...]

    def run(self, *arrays: Array) -> Any:
        inputs = {name: view.of(array) if view.steps else array for (name, view), array in zip(self.views, arrays)}
        result = used(self.kernel)(**inputs)
        return tuple(map(ArrayView.of, self.results, result)) if type(result) is tuple else self.results[0].of(result)

    def gradients(self, arrays: Mapping[str, Array], adjoints: Sequence[Array], wanted: tuple[str, ...]) -> list[Array]:
        """Of the `wanted` tensors of a call, from an adjoint for each result. The call itself is not run again."""
        views = dict(self.views)
        inputs = {name: view.of(arrays[name]) for name, view in views.items()}
        found = gradients(self.kernel, wanted, inputs, list(map(ArrayView.undone, self.results, adjoints)), sc.compile)
        dense = (found[name] if name in found else inputs[name].new_zeros(inputs[name].shape) for name in wanted)
        return [views[name].undone(each) for name, each in zip(wanted, dense)]


@dataclass
class _History:
    """The history of the shapes of one layer's input."""

    fixed: list[tuple[int, ...]] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def open_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The axes whose lengths the kernel for this shape leaves to the call."""
        with self.lock:
            if shape not in self.fixed and len(self.fixed) < FIXED_SHAPES:
                self.fixed.append(shape)
            self.varying |= {axis for axis, (a, b) in enumerate(zip(shape, self.fixed[0])) if a != b}
            return [] if shape in self.fixed else sorted(self.varying)


_PLANS: Recent[LayerPlan] = Recent(_MOST_PLANS)
_HISTORIES: Recent[_History] = Recent(_MOST_LAYERS)


def call(check: Callable[..., LayerRecipe], arrays: tuple[Array, ...], *options: object) -> Any:
    """Runs the recipe that `check(*arrays, *options)` gives, or shows the call to PyTorch if that is tracing."""
    if tracing.is_on():
        return tracing.record(check, arrays, options, run)
    return run(check, autocast.cast(check, arrays) if tracing.autocasts() else arrays, options)


def run(check: Callable[..., LayerRecipe], arrays: tuple[Array, ...], options: tuple[object, ...]) -> Any:
    return planned(check, arrays, options).run(*[array for array in arrays if array is not None])


def planned(check: Callable[..., LayerRecipe], arrays: tuple[Array, ...], options: tuple[object, ...]) -> LayerPlan:
    # As text, options are hashable, and 1 differs from 1.0 and from True.
    key = check, repr(options), place(), *map(signature, arrays)
    if (plan := _PLANS.get(key)) is None:
        check_readable(arrays)
        plan = _PLANS.add(key, plan_for(check(*arrays, *options)))
    return plan


def plan_for(recipe: LayerRecipe) -> LayerPlan:
    (image, view), *others = recipe.arrays.items()
    rest = tuple((tensor.name, other.shape, tensor.dtype) for tensor, other in others)
    channels = [n for letter, n in zip(recipe.axes, view.shape) if letter == "C"]
    layer = recipe.algorithm, repr(recipe.options), recipe.axes, image.dtype, *channels, rest, place()
    history = _HISTORIES.get(layer) or _HISTORIES.add(layer, _History())
    expected = {recipe.axes[axis]: view.shape[axis] for axis in history.open_axes(view.shape)}
    shape = tuple(letter if letter in expected else n for letter, n in zip(recipe.axes, view.shape))
    scale = sum(math.prod(view.shape) >= elements for elements in _SCALES) if expected else None

    def algorithm() -> Outputs:
        first = image.name, tuple(sc.sizes(n)[0] if isinstance(n, str) else n for n in shape), image.dtype
        return recipe.algorithm(sc.Input(*first), **{one[0]: sc.Input(*one) for one in rest}, **recipe.options)

    views = tuple((tensor.name, view) for tensor, view in recipe.arrays.items())
    results = recipe.result, *(view for view, _ in recipe.others)
    return LayerPlan(compiled((layer, shape, scale), algorithm, expected), views, results)

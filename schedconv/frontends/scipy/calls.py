"""Runs a filter. A small image takes the GPU less time than its launch, so a call like an earlier one skips to that."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ...lang import arrays
from ...runtime import dask as chunks
from ...runtime.recent import Recent
from ...runtime.target import Device
from ..kernel_cache import asked_device, compiled, place, used, watch
from .algorithms import FilterRecipe, Writer
from .filters import Data, Filter
from .layout import AxisLayout
from .running import delivered
from .scipy_arguments import as_array, checked_output, constant, is_type, on_host
from .sweeps import Sweeps

T = TypeVar("T")

_MOST_CALLS, _MOST_KEPT_BYTES = 512, 1 << 16
_MOST_UNPLACED_TAPS = 256
_PLAIN = frozenset({int, float, complex, bool, str, type(None)})


class _FilterPlan:
    """A filter for arrays of one shape and type. `whole` is the shape of the array that they are pieces of, if any."""

    def __init__(self, filter: Filter, data: Data, whole: tuple[int, ...] | None = None) -> None:
        self.layout = layout = AxisLayout(
            whole or data.shape, {axis for window in filter.windows for axis in window.axes}
        )
        windows = (replace(one, axes=tuple(layout.position[axis] for axis in one.axes)) for one in filter.windows)
        self.sweeps = sweeps = Sweeps(replace(filter, windows=tuple(windows)), data.dtype)
        self.given, self.made = layout.merged(data.shape), layout.merged(filter.shape)
        growth = tuple(made - given for made, given in zip(self.made, self.given))
        # Copying weights to constant memory would be the longest part of a small call.
        brief = layout.small and not sweeps.rounded and 1 < math.prod(sweeps.all[0].lengths) <= _MOST_UNPLACED_TAPS
        self.recipe = FilterRecipe(
            sweeps.all,
            filter.combined,
            data.dtype,
            arrays.numpy_type(filter.dtype),
            layout.letters,
            layout.last,
            None if sweeps.rounded and any(growth) else growth,
            brief and sweeps.device_weights is not None,
        )

    def sizes(self, shape: tuple[int, ...]) -> dict[str, int]:
        """The sizes of the image, in the kernel's axes."""
        sizes = dict(zip(map(str.upper, self.layout.letters), shape))
        return sizes if self.layout.last is None else dict(list(sizes.items())[:-1])


class _Call(_FilterPlan):
    """A plan with its kernel, and with the arguments that the host holds."""

    def __init__(self, filter: Filter, data: Data, whole: tuple[int, ...] | None = None) -> None:
        super().__init__(filter, data, whole)
        self._shape, self._dtype, self.warning = filter.shape, filter.dtype, filter.warning
        self._values, self._kernel = self.sweeps.values, None
        self._weights = self.sweeps.device_weights
        typical, expected = self.layout.typical(), dict[str, int]()
        if self.recipe.growth is None:
            names = [f"OUT_{letter.upper()}" for letter in self.layout.letters]
            self._values["sizes"], expected = dict(zip(names, self.made)), dict(zip(names, typical))
        if all(filter.shape):
            expected |= self.sizes(typical) | ({"K": self.recipe.sweeps[0].lengths[0]} if self.recipe.unplaced else {})
            self._kernel = compiled((self.recipe, typical), lambda: Writer(self.recipe).algorithm(), expected)
        self._as_given = self.given == data.shape and self.made == filter.shape and filter.dtype.isnative

    def __call__(self, input: Any, output: Any, weights: Any) -> Any:
        if self._kernel is None:
            return arrays.empty(input, self._shape, self._dtype) if output is None else output
        kernel, values = used(self._kernel), self._values
        if self._weights:
            name, ready = self._weights
            values = {**values, name: ready(weights) if ready else weights}
            mixed = type(weights) is not type(input) or not arrays.on_device(input)
            if output is None and mixed and not (arrays.needs_gradient(input) or arrays.needs_gradient(weights)):
                output = arrays.empty(input, self._shape, self._dtype)  # or the result would be of the weights' kind
        if self._as_given:
            return kernel(image=input, out=output, **values)
        image = input.reshape(self.given)
        if output is None and self._dtype.isnative:
            return kernel(image=image, **values).reshape(self._shape)
        return delivered(
            lambda out: kernel(image=image, out=out.reshape(self.made), **values),
            input,
            output,
            self._shape,
            self._dtype,
        )


_CALLS: Recent[Any] = Recent(_MOST_CALLS)


def checked_once(
    check: Callable[[Data], T], key: tuple[object, ...] | None, input: Any, output: Any, options: tuple[Any, ...]
) -> T:
    """What `check` makes of a call's data, or made for an earlier call like it.

    The `key` holds all that it depends on besides the other arguments. With none, it is not kept.
    """
    if key is not None:
        types = tuple(map(type, options))
        key += place(), type(input), input.dtype, input.shape, types
        key += options if _PLAIN.issuperset(types) else tuple(map(_frozen, options))
        if output is not None:
            key += ((type(output), output) if is_type(output) else (type(output), output.dtype, output.shape),)
        if (known := _CALLS.peek(key)) is not None:
            return known  # type: ignore[no-any-return]
    made = check(Data(tuple(input.shape), arrays.numpy_type(input.dtype), output))
    if key is not None:
        _CALLS.add(key, made)
    return made


def filtered(describe: Callable[..., Filter], input: Any, output: Any, weights: Any, *options: Any) -> Any:
    """Applies `describe(data, weights, *options)`, which may look at the values only of weights on the host."""
    if type(input) is not np.ndarray and not arrays.is_cupy(input):
        if chunks.is_lazy(input := chunks.unlabelled(input)):
            return _lazily(describe, input, output, weights, options)
        input = as_array(input)
    key: tuple[object, ...] | None = (describe,)
    if weights is not None:
        if type(weights := _weights(weights)) is not np.ndarray:
            key = describe, type(weights), weights.dtype, weights.shape, arrays.needs_gradient(weights)
        else:
            key = (describe, weights.dtype, weights.shape, weights.tobytes()) if _is_brief(weights) else None
    output, array = (None, None) if output is None else checked_output(output, input, weights)
    call = checked_once(lambda data: _Call(describe(data, weights, *options), data), key, input, output, options)
    if call.warning:
        warnings.warn(call.warning, stacklevel=4)
    return call(input, array, weights)


def _weights(value: Any) -> Any:
    """The weights as NumPy's, unless they are on the GPU or require a gradient."""
    if type(value) is np.ndarray or arrays.on_device(value := as_array(value)) or arrays.needs_gradient(value):
        return value
    return arrays.to_host(value)


def _is_brief(weights: Any) -> bool:
    """Whether its bytes are few, and are its values."""
    return bool(weights.nbytes <= _MOST_KEPT_BYTES and not weights.dtype.hasobject)


def _frozen(value: Any) -> object:
    """An option as part of a key, which tells 1 from 1.0. What might change is equal to nothing."""
    if type(value) in _PLAIN or isinstance(value, np.number):
        return type(value), value
    if type(value) is np.ndarray and _is_brief(value):
        return value.dtype, value.shape, value.tobytes()
    if type(value) in (tuple, list):
        return tuple(map(_frozen, value))
    constant(value)
    return object()


def _lazily(describe: Callable[..., Filter], input: Any, output: Any, weights: Any, options: tuple[Any, ...]) -> Any:
    if output is not None and not is_type(output):
        raise ValueError("the input is a Dask array, so the result is lazy; give output= a type, and use its store()")
    if any(map(math.isnan, input.shape)):
        raise ValueError("the input has chunks of unknown length; call its compute_chunk_sizes()")
    data = Data(input.shape, arrays.numpy_type(input.dtype), output)
    filter = describe(data, on_host(weights), *options)
    if filter.warning:
        warnings.warn(filter.warning, stacklevel=5)
    plan = _FilterPlan(filter, data)
    # A border's value has no bearing on the halo, and one given at the call tests positions, which `reaches` refuses.
    recipe = plan.recipe._replace(sweeps=tuple(sweep._replace(fill=0) for sweep in plan.recipe.sweeps))
    found = chunks.reaches(Writer(recipe).algorithm(), "image", plan.sizes(plan.given)) if input.size else None
    places = (plan.layout.position.get(axis) for axis in range(input.ndim))
    halo = [found[position] if found and position is not None else None for position in places]
    return chunks.map_pieces(functools.partial(_piece, filter, asked_device()), input, halo, filter.dtype)


def _piece(filter: Filter, device: Device | None, piece: Any) -> Any:
    """Takes the whole array's kernel, so that sums come in the same order."""
    piece = as_array(piece)
    data = Data(tuple(piece.shape), arrays.numpy_type(piece.dtype), None)
    with watch(device=device):
        return _Call(replace(filter, shape=data.shape), data, filter.shape)(piece, None, None)

"""The short way for a call like an earlier one that needed no array packed or converted, and no second library."""

from collections.abc import Hashable
from typing import Any

import cupy
import numpy as np

from ...ir.hardware import VECTOR_BYTES
from ...lang.algorithm.arguments import NUMBERS, host_array
from ...lang.algorithm.pipeline import Pipeline
from ..recent import Recent
from .arrays import DeviceArray
from .launch import Module, Plan, allocate
from .step import Values
from .streams import IN_USE

Repeat = tuple[Plan, Module, type[DeviceArray], int]  # with the library and the GPU of the call's arrays
_MOST = 256
_current_device = cupy.cuda.runtime.getDevice


class Repeats:
    """Knows calls by all that their checks and their plan depend on."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._output, self._inputs = pipeline.output, {buffer.name: buffer for buffer in pipeline.inputs}
        self._known: Recent[Repeat] = Recent(_MOST)
        self._libraries: dict[type, type[DeviceArray]] = {}

    def learn(
        self, inputs: Values, kept: Values, out: Any, sizes: Any, given: list[DeviceArray], repeat: Repeat
    ) -> None:
        self._libraries |= {type(array.array): type(array) for array in given}
        if key := self._describe(inputs, kept, out, sizes, {}, []):
            self._known.add(key, repeat)

    def run(self, inputs: Values, kept: Values, out: Any, sizes: Any, own_stream: bool) -> Any:
        """The result, or None if the call must go the long way."""
        values: dict[str, Any] = {**kept}
        given: list[DeviceArray] = []
        if (repeat := self._known.peek(self._describe(inputs, kept, out, sizes, values, given))) is None:
            return None
        plan, module, library, device = repeat
        if device != _current_device():
            return None
        stream = library.current_stream(device)
        if stream.ptr and stream.is_capturing():
            return None
        # Taken before the result, the temporaries get the last call's memory again, so a graph's nodes can stay.
        scratch = allocate(plan, values, library, device, stream)
        if out is None:
            result = values[self._output.name] = library.empty(plan.shapes[0], self._output.dtype, device)
        else:
            result = given[-1]
            for array in given[:-1]:
                if result.overlaps(array):
                    return None
        module.run(plan.steps, values, kept, stream, False)
        del scratch
        if own_stream or IN_USE.held:
            IN_USE.hold(stream, device, given if own_stream else [])
        return result.array

    def _describe(
        self, inputs: Values, kept: Values, out: Any, sizes: Any, values: dict[str, Any], given: list[Any]
    ) -> Hashable:
        """The call's key, or None. It adds the arrays to `values`, and those on the device to `given` too."""
        key: list[object] = []
        if sizes is not None:
            if type(sizes) is not dict or {*map(type, sizes), *map(type, sizes.values())} - {str, int}:
                return None
            key += sizes.items()
        for name, array in kept.items():
            key += name, array.shape, array.device
        for name, value in inputs.items() if out is None else (*inputs.items(), (self._output.name, out)):
            if type(value) is np.ndarray:
                values[name] = value
                key += name, value.dtype, value.shape, value.flags.num
            elif library := self._libraries.get(type(value)):
                try:
                    array = values[name] = library(value)
                except RuntimeError:  # a sparse tensor has no pointer
                    return None
                given.append(array)
                offset = array.pointer % VECTOR_BYTES
                key += name, library, value.dtype, array.shape, array.contiguous, array.device, offset
            elif type(value) in NUMBERS and name in self._inputs:
                values[name] = host_array(value, self._inputs[name])
                key.append(name)
            else:
                return None
        return tuple(key)

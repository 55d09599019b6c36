"""The short way for a call like an earlier one that needed no array packed or converted, and no second library."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from ...ir.hardware import VECTOR_BYTES
from ...lang.algorithm.arguments import NUMBERS, host_array
from ...lang.algorithm.pipeline import Pipeline
from ..outputs import given_outs
from ..recent import Recent
from .arrays import BYTE, DeviceArray
from .launcher import Launcher, is_capturing
from .streams import IN_USE, stream_at

_MOST = 256
_current_device = cupy.cuda.runtime.getDevice


class _Repeat:
    """A launcher, and what allocates for it in the library of the call's arrays."""

    def __init__(self, launcher: Launcher, library: type[DeviceArray]) -> None:
        plan, device = launcher.plan, launcher.device
        self.launcher, self.library = launcher, library
        self.scratch = library.maker((plan.scratch_bytes,), BYTE, device) if plan.scratch_bytes else None
        self.results = [library.maker(shape, b.dtype, device) for b, shape in zip(plan.program.outputs, plan.shapes)]


class Repeats:
    """Knows the calls of one kernel, with its bound arrays, by all that their checks and their plan depend on."""

    def __init__(self, pipeline: Pipeline, kept: Mapping[str, Any]) -> None:
        self._pipeline, self._several = pipeline, pipeline.several
        self._inputs = [buffer for buffer in pipeline.inputs if buffer.name not in kept]
        self._known: Recent[_Repeat] = Recent(_MOST)
        self._libraries: dict[type, type[DeviceArray]] = {}

    def learn(
        self, inputs: Mapping[str, Any], out: Any, sizes: Any, given: list[DeviceArray], launcher: Launcher
    ) -> None:
        self._libraries |= {type(array.array): type(array) for array in given}
        outs = () if out is None else given_outs(out, self._pipeline)
        if key := self._describe(inputs, outs, sizes, [], []):
            self._known.add(key, _Repeat(launcher, type(given[0])))

    def run(self, inputs: Mapping[str, Any], out: Any, sizes: Any, own_stream: bool) -> Any:
        """The result, or None if the call must go the long way."""
        pointers: list[Any] = []
        given: list[DeviceArray] = []
        outs = () if out is None else given_outs(out, self._pipeline)
        if (repeat := self._known.peek(self._describe(inputs, outs, sizes, pointers, given))) is None:
            return None
        launcher, library = repeat.launcher, repeat.library
        if (device := launcher.device) != _current_device():
            return None
        stream, address = library.current_handle(device), library.address
        if stream and is_capturing(stream):
            return None
        # Taken before the results, the temporaries get the last call's memory again, so a graph's nodes can stay.
        scratch = repeat.scratch and repeat.scratch()
        if outs:
            results = [make() if each is None else each for each, make in zip(outs, repeat.results)]
        else:
            results = [make() for make in repeat.results]
        pointers += map(address, results)
        launcher.launch(
            launcher.key(pointers, 0 if scratch is None else address(scratch), stream, False), stream, False
        )
        if own_stream or IN_USE.held:
            IN_USE.hold(stream_at(stream, device), device, given if own_stream else [])
        return tuple(results) if self._several else results[0]

    def _describe(
        self, inputs: Mapping[str, Any], outs: Sequence[Any], sizes: Any, pointers: list[Any], given: list[DeviceArray]
    ) -> Hashable:
        """The call's key, or None. It adds what a launcher takes to `pointers`, and the device arrays to `given`."""
        key: list[object] = []
        for buffer in self._inputs:
            value = inputs[buffer.name]
            if type(value) is np.ndarray:
                pointers.append(value)
                key.append((value.dtype, value.shape, value.flags.num))
            elif type(value) in NUMBERS:
                pointers.append(host_array(value, buffer))
                key.append(None)
            elif array := self._device_array(value, key):
                pointers.append(array.pointer)
                given.append(array)
            else:
                return None
        for out in outs:
            if out is None:
                key.append(None)
            elif (array := self._device_array(out, key)) and not any(map(array.overlaps, given)):
                given.append(array)
            else:
                return None
        if sizes is not None:
            if type(sizes) is not dict or {*map(type, sizes), *map(type, sizes.values())} - {str, int}:
                return None
            key += sizes.items()
        return tuple(key)

    def _device_array(self, value: Any, key: list[object]) -> DeviceArray | None:
        """An array of a type that has been seen, which it adds to the key."""
        if (library := self._libraries.get(type(value))) is None:
            return None
        try:
            array = library(value)
        except RuntimeError:  # a sparse tensor has no pointer
            return None
        key.append((library, value.dtype, array.shape, array.contiguous, array.device, array.pointer % VECTOR_BYTES))
        return array

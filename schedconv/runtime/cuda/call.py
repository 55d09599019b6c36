"""Sorts out the arrays of one call on the GPU. This is on every call's path, so it is written for speed."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from ...errors import ArgumentError, listing
from ...ir.expr import Buffer
from ...ir.hardware import VECTOR_BYTES
from ...lang.algorithm.arguments import NUMBERS, host_array
from ...lang.algorithm.pipeline import Pipeline
from ...lang.arrays import is_view, like_inputs, write_out
from ..outputs import check_apart, check_out_shape, host_outs
from .arrays import DeviceArray, device_array
from .transfers import copy_from


class Arguments:
    """The arrays of one call, each contiguous, on the device or on the host."""

    library: type[DeviceArray] = DeviceArray
    second_library: type[DeviceArray] | None = None
    namespace: Any = None  # of a first array that came through DLPack
    host_out = False  # whether an array of `out=` is on the host
    indirect: tuple[tuple[DeviceArray, DeviceArray], ...] = ()  # arrays of `out=`, and the results to copy to them
    direct: Sequence[DeviceArray | None] = ()  # the arrays of `out=` that kernels can write
    _outs: Sequence[Any] = ()
    _targets: Sequence[DeviceArray | None] = ()  # those of them on the device
    _views: Sequence[Any] = ()  # and those on the host

    def __init__(
        self, pipeline: Pipeline, inputs: Mapping[str, Any], kept: Mapping[str, Any], outs: Sequence[Any] | None
    ) -> None:
        self.values: dict[str, Any] = {**kept}
        self.layouts: list[Hashable] = []  # all that a plan depends on
        self.given: list[DeviceArray] = []  # the caller's device arrays
        self.foreign: list[DeviceArray] = []  # those of them that came through DLPack
        self.scratch: list[Any] = []
        self._outputs = pipeline.outputs
        devices = set() if outs is None else self._adopt_outs(outs)
        written = bool(devices)
        for buffer in pipeline.inputs:
            name = buffer.name
            array = kept[name] if name in kept else self._adopt(inputs[name], name, buffer)
            if isinstance(array, DeviceArray):
                if not array.contiguous:
                    array = array.packed()
                    self.scratch.append(array)
                if written:
                    self.direct = [None if direct and direct.overlaps(array) else direct for direct in self.direct]
                devices.add(array.device)
                self.layouts.append((array.shape, array.pointer % VECTOR_BYTES))
            else:
                array = host_array(inputs[name], buffer) if array is None else array
                self.layouts.append((array.shape, None))
            self.values[name] = array
        if written:
            self.layouts += [direct.pointer % VECTOR_BYTES if direct else 0 for direct in self.direct]
        devices.update(array.device for array in kept.values() if isinstance(array, DeviceArray))  # repacks too
        if len(devices) > 1:
            raise ArgumentError(f"the arrays lie on GPUs {listing(sorted(devices))}; move them to one")
        self.device = devices.pop() if devices else cupy.cuda.runtime.getDevice()

    def _adopt_outs(self, outs: Sequence[Any]) -> set[int]:
        """Sorts out the arrays of `out=`, and returns the GPUs that they lie on."""
        targets, direct, devices = [], [], set()
        for out, output in zip(outs, self._outputs):
            targets.append(target := None if out is None else self._adopt(out, "out", output))
            direct.append(target if target and target.contiguous else None)
            if target:
                devices.add(target.device)
            elif out is not None:
                self.host_out = True
        if len(outs) > 1:
            check_apart(target.addresses() for target in targets if target and all(target.shape))
        self._outs, self._targets, self.direct = outs, targets, direct
        return devices

    def _adopt(self, value: Any, name: str, buffer: Buffer) -> DeviceArray | None:
        if type(value) is np.ndarray or (array := device_array(value, name, buffer)) is None:
            return None
        if not self.given:
            self.library = type(array)
        elif type(array) is not self.library:
            self.second_library = type(array)
        if array.array is not value:
            self.foreign.append(array)
            if not self.given and hasattr(value, "__array_namespace__"):
                self.namespace = value.__array_namespace__()
        self.given.append(array)
        return array

    def make_results(self, shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        """Finds room for each output among `values`, and returns the device arrays that the caller gets."""
        if self.host_out:
            on_host = [None if target else out for out, target in zip(self._outs, self._targets)]
            self._views = host_outs(on_host, self._outputs, shapes)
        results = []
        for n, output in enumerate(self._outputs):
            target, direct = (self._targets[n], self.direct[n]) if self._outs else (None, None)
            if target and (target.shape != shapes[n] or not direct):
                check_out_shape(target.shape, target.strides, shapes[n])
            result = direct or (target or self.library).empty(shapes[n], output.dtype, self.device)
            self.values[output.name] = result
            if target and not direct:
                self.indirect += ((target, result),)
                self.scratch.append(result)
            results.append(self._outs[n] if target else result.array)
        return results

    def is_plain(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the call, now made, used only numbers, and arrays of one library and of NumPy just as they came."""
        if self.scratch or self.foreign or self.second_library:
            return False
        arrays = ((self.values[name], value) for name, value in inputs.items() if type(value) not in NUMBERS)
        return all(getattr(used, "array", used) is value for used, value in arrays)

    def hand_back(self, results: list[Any], inputs: Mapping[str, Any]) -> list[Any]:
        """Turns the results into host arrays, or those of another library, where the call asks for that."""
        for n, output in enumerate(self._outputs):
            if self._outs and self._targets[n]:
                continue
            made = self.values[output.name]
            if self._outs and (out := self._outs[n]) is not None:
                view, results[n] = self._views[n], out
                if view.flags.carray and view.dtype.isnative and is_view(view, out):
                    copy_from(made, view)
                else:
                    write_out(out, view, copy_from(made, np.empty(made.shape, output.dtype)))
            elif not self.given:
                results[n] = like_inputs(copy_from(made, np.empty(made.shape, output.dtype)), inputs.values())
            elif self.namespace:
                results[n] = self.namespace.from_dlpack(results[n])
        return results

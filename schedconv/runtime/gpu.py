"""Calls a program on the GPU: sorts out the arguments, allocates, and launches on the caller's stream."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ..algorithm.arguments import host_array
from ..algorithm.shapes import given_sizes, shape_of
from ..errors import ArgumentError, listing
from ..hardware import ARCHS, VECTOR_BYTES
from ..ir.expr import Buffer
from ..ir.program import Call, Program
from .arrays import DeviceArray, device_array
from .device import card_arch
from .kinds import check_out_shape, host_out, like_inputs, write_out
from .launch import Module, Step, copy_to, steps_of
from .streams import InUse, given_stream, made_current, mark
from .variants import Variants

_MOST_PLANS = 256
_current_device = cupy.cuda.runtime.getDevice
_IN_USE = InUse()
# A CUDA graph may be replayed at any time, and holds no reference to the code and memory that it uses.
_CAPTURED: list[object] = []


@dataclass(frozen=True)
class _Plan:
    """What calls with the same shapes, alignments and places have in common."""

    program: Program
    steps: list[Step]
    shape: tuple[int, ...]
    sent: list[str]  # the host inputs that are copied to the GPU
    allocated: list[tuple[Buffer, tuple[int, ...]]]  # room for those that go to global memory, and temporaries


class GpuRunner:
    def __init__(self, variants: Variants) -> None:
        _check_card(variants)
        self._variants = variants
        self._inputs, self._output = variants.pipeline.inputs, variants.pipeline.output
        self._plans: dict[Hashable, _Plan] = {}
        self._modules: dict[tuple[Program, int], Module] = {}

    def keep(self, value: Any, buffer: Buffer) -> Any:
        """A private copy, where the kernels want it. Unlike a call, this waits for the GPU."""
        array = device_array(value, buffer.name, buffer)
        if any(b.name == buffer.name and b.space == "parameter" for b in self._variants.usual.inputs):
            return host_array(array.to_host() if array else value, buffer).copy()
        with cupy.cuda.Device(array.device if array else None) as device:
            source = array.packed() if array else host_array(value, buffer)
            # Not from the pool, which would hand the memory out again while some stream still reads it.
            with cupy.cuda.using_allocator(None):
                kept = DeviceArray.empty(source.shape, buffer.dtype, device.id)
            stream = (array or kept).current_stream(device.id)
            copy_to(kept.pointer, source, kept.array.nbytes, stream)
            stream.synchronize()
            return kept

    def __call__(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any) -> Any:
        if stream is None:
            return self._call(inputs, kept, out, sizes, False)
        with made_current(given_stream(stream), (*inputs.values(), out)):
            return self._call(inputs, kept, out, sizes, True)

    def _call(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, sizes: Any, own_stream: bool) -> Any:
        call = _Arguments(self._inputs, self._output, inputs, kept, out)
        if call.device != _current_device():
            with cupy.cuda.Device(call.device):
                return self._call(inputs, kept, out, sizes, own_stream)
        stream = call.library.current_stream(call.device)
        capturing = stream.is_capturing()
        to_host = call.target is None and (out is not None or not call.given)
        if capturing and to_host:
            raise ArgumentError("a call in a CUDA graph cannot return host arrays; pass device arrays")
        plan = self._plan(call, sizes)
        if call.target and (call.target.shape != plan.shape or not call.direct):
            check_out_shape(call.target.shape, call.target.strides, plan.shape)
        view = host_out(out, self._output, plan.shape) if to_host and out is not None else None
        result = call.direct or call.library.empty(plan.shape, self._output.dtype, call.device)

        # Arrays of a second library may be in use on that library's stream, before the call and after.
        other = call.second_library.current_stream(call.device) if call.second_library and not capturing else None
        if other:
            stream.wait_event(mark(other))
        if plan.steps:
            self._run(plan, call, result, kept, stream, capturing)
        if call.target and not call.direct:
            call.target.assign(result)
            call.scratch.append(result)
        if other:
            other.wait_event(mark(stream))
        if capturing:
            _CAPTURED.append((call.scratch, kept))
        elif own_stream or call.foreign or _IN_USE.held:
            # An allocator reuses a dropped array at once, trusting that only its current stream used it.
            _IN_USE.hold(stream, call.given if own_stream else call.foreign)

        if to_host:
            host = result.to_host()
            return like_inputs(host, inputs.values()) if view is None else write_out(out, view, host)
        if call.target:
            return out
        return call.namespace.from_dlpack(result.array) if call.namespace else result.array

    def _plan(self, call: _Arguments, given: Any) -> _Plan:
        known = () if given is None else given_sizes(self._variants.pipeline, given).items()
        key = (call.device, call.direct.pointer % VECTOR_BYTES if call.direct else 0, *call.layouts, *known)
        if plan := self._plans.get(key):
            return plan
        sizes = self._variants.sizes({name: array.shape for name, array in call.values.items()}, given)
        arrays = call.values | {self._output.name: call.direct}
        offsets = {name: a.pointer % VECTOR_BYTES for name, a in arrays.items() if isinstance(a, DeviceArray)}
        on_host = frozenset(call.values) - frozenset(offsets)
        program = self._variants.program(Call(sizes, offsets, on_host))
        shape = shape_of(self._output, sizes)
        sent = [buffer for buffer in program.inputs if buffer.name in on_host and buffer.space != "parameter"]
        allocated = [(b, shape_of(b, sizes)) for b in (*sent, *program.temporaries) if b.space == "global"]
        plan = _Plan(program, steps_of(program, sizes) if all(shape) else [], shape, [b.name for b in sent], allocated)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _run(
        self, plan: _Plan, call: _Arguments, result: DeviceArray, kept: Mapping[str, Any], stream: Any, capturing: bool
    ) -> None:
        values, module = call.values, self._modules.get((plan.program, call.device))
        if module is None:
            _check_card(self._variants)
            module = self._modules[plan.program, call.device] = Module(plan.program)
        if capturing:
            module = Module(plan.program) if module.symbols else module  # replays cannot take turns with calls
            call.scratch.append(module)
        for name in plan.sent:
            # A graph reads the host at each replay, and pinned memory is read after the call has returned.
            if capturing or not values[name].flags.owndata:
                values[name] = values[name].copy()
                call.scratch.append(values[name])
        for buffer, shape in plan.allocated:
            array = call.library.empty(shape, buffer.dtype, call.device)
            if buffer.name in plan.sent:
                copy_to(array.pointer, values[buffer.name], values[buffer.name].nbytes, stream)
            values[buffer.name] = array
            call.scratch.append(array)
        values[self._output.name] = result
        module.run(plan.steps, values, kept, stream, alone=capturing)


class _Arguments:
    """The arrays of one call, each contiguous, on the device or on the host."""

    library: type[DeviceArray] = DeviceArray
    second_library: type[DeviceArray] | None = None
    namespace: Any = None  # of a first array that came through DLPack

    def __init__(
        self, buffers: tuple[Buffer, ...], output: Buffer, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any
    ) -> None:
        self.values: dict[str, Any] = {}
        self.layouts: list[Hashable] = []  # all that a plan depends on
        self.given: list[DeviceArray] = []  # the caller's device arrays
        self.foreign: list[DeviceArray] = []  # those of them that came through DLPack
        self.scratch: list[Any] = []
        self.target = None if out is None else self._adopt(out, "out", output)
        self.direct = self.target if self.target and self.target.contiguous else None  # if kernels can write it
        devices = {self.target.device} if self.target else set()
        for buffer in buffers:
            name = buffer.name
            array = kept[name] if name in kept else self._adopt(inputs[name], name, buffer)
            if isinstance(array, DeviceArray):
                if not array.contiguous:
                    array = array.packed()
                    self.scratch.append(array)
                if self.direct and self.direct.overlaps(array):
                    self.direct = None
                devices.add(array.device)
                self.layouts.append((array.shape, array.pointer % VECTOR_BYTES))
            else:
                array = host_array(inputs[name], buffer) if array is None else array
                self.layouts.append((array.shape, None))
            self.values[name] = array
        if len(devices) > 1:
            raise ArgumentError(f"the arrays lie on GPUs {listing(sorted(devices))}; move them to one")
        self.device = devices.pop() if devices else _current_device()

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


def _check_card(variants: Variants) -> None:
    """Code for an older architecture runs on a newer card, if its shared memory fits."""
    name, arch = card_arch(), variants.arch
    needed = max(launch.shared_bytes for launch in variants.usual.launches)
    if int(name.removeprefix("sm_")) < arch.number or needed > ARCHS.get(name, arch).shared_bytes:
        raise ArgumentError(
            f'this kernel is for {arch}, and the GPU is {name}; compile it with arch="{name}", or device="simulator"'
        )

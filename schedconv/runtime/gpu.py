"""Calls a program on the GPU: sorts out the arguments, allocates, and launches on the caller's stream."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from ..algorithm.arguments import host_array, is_torch
from ..algorithm.shapes import given_sizes, shape_of
from ..errors import ArgumentError, listing
from ..hardware import ARCHS, VECTOR_BYTES
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Call, Program
from .arrays import DeviceArray, device_array
from .device import card_arch
from .kinds import check_out_shape, host_out, like_inputs, write_out
from .launch import Module, Step, copy_to, steps_of
from .streams import InUse, given_stream, made_current, mark
from .variants import Variants

_MOST_PLANS = 256
_IN_USE = InUse()
# A CUDA graph may be replayed at any time, and holds no reference to the code and memory that it uses.
_CAPTURED: list[object] = []


@dataclass(frozen=True)
class _Plan:
    """What calls with the same shapes, alignments and places have in common."""

    program: Program
    steps: list[Step]
    shape: tuple[int, ...]
    uploads: list[Buffer]
    temporaries: list[tuple[Buffer, tuple[int, ...]]]


class GpuRunner:
    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._inputs, self._output = variants.pipeline.inputs, variants.pipeline.output
        self._plans: dict[Hashable, _Plan] = {}
        self._modules: dict[tuple[Program, int], Module] = {}

    def keep(self, value: Any, buffer: Buffer) -> Any:
        """A private copy, where the kernels want it. Unlike a call, this waits for the GPU."""
        by_value = any(b.name == buffer.name and b.space == "parameter" for b in self._variants.usual.inputs)
        if (array := device_array(value, buffer.name, buffer)) is None:
            host = host_array(value, buffer)
            if by_value:
                return host.copy()
            array = DeviceArray(cupy.array(host))
        with cupy.cuda.Device(array.device):
            array = array.packed()
            array.current_stream(array.device).synchronize()
            return array.to_host() if by_value else array

    def __call__(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any) -> Any:
        if stream is None:
            return self._call(inputs, kept, out, sizes, own_stream=False)
        with made_current(given_stream(stream), any(is_torch(v) and v.is_cuda for v in (*inputs.values(), out))):
            return self._call(inputs, kept, out, sizes, own_stream=True)

    def _call(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, sizes: Any, own_stream: bool) -> Any:
        values = dict(kept)
        target = None if out is None else device_array(out, "out", self._output)
        given = [(out, target)] if target else []  # the caller's device arrays, and our views of them
        for buffer in self._inputs:
            if buffer.name in inputs:
                value = inputs[buffer.name]
                array = None if type(value) is np.ndarray else device_array(value, buffer.name, buffer)
                values[buffer.name] = array or host_array(value, buffer)
                if array:
                    given.append((value, array))
        devices = {array.device for array in (target, *values.values()) if isinstance(array, DeviceArray)}
        if len(devices) > 1:
            raise ArgumentError(f"the arrays lie on GPUs {listing(sorted(devices))}; move them to one")
        current = cupy.cuda.runtime.getDevice()
        device = devices.pop() if devices else current
        if device != current:
            with cupy.cuda.Device(device):
                return self._call(inputs, kept, out, sizes, own_stream)

        library = type(given[0][1]) if given else DeviceArray
        stream = library.current_stream(device)
        capturing = stream.is_capturing()
        to_host = target is None and (out is not None or not given)
        if capturing and to_host:
            raise ArgumentError("a call in a CUDA graph cannot return host arrays; pass device arrays")
        scratch: list[Any] = []
        for name, array in values.items():
            if isinstance(array, DeviceArray) and not array.contiguous:
                values[name] = array.packed()
                scratch.append(values[name])
        direct = target if target and target.contiguous and not self._aliased(target, values) else None
        plan = self._plan(values, direct, sizes, device)
        if target and (target.shape != plan.shape or not target.contiguous):
            check_out_shape(target.shape, target.strides, plan.shape)
        view = host_out(out, self._output, plan.shape) if to_host and out is not None else None
        result = values[self._output.name] = direct or library.empty(plan.shape, self._output.dtype, device)

        # Arrays of a second library may be in use on that library's stream, before the call and after.
        others = [] if capturing else [a.current_stream(device) for _, a in given if type(a) is not library]
        others = [other for other in others if other.ptr != stream.ptr]
        for other in others:
            stream.wait_event(mark(other))
        if plan.steps:
            self._run(plan, values, kept, scratch, library, stream, device, capturing)
        if target and not direct:
            target.assign(result)
            scratch.append(result)
        for other in others:
            other.wait_event(mark(stream))
        if capturing:
            _CAPTURED.append((scratch, kept))
        else:
            _keep_alive(given, kept, stream, own_stream)

        if to_host:
            host = result.to_host()
            return like_inputs(host, inputs.values()) if view is None else write_out(out, view, host)
        first, array = given[0]
        if first is not array.array and not target and hasattr(first, "__array_namespace__"):
            return first.__array_namespace__().from_dlpack(result.array)
        return out if target else result.array

    def _aliased(self, target: DeviceArray, values: Mapping[str, Any]) -> bool:
        for buffer in self._inputs:
            array = values[buffer.name]
            if isinstance(array, DeviceArray) and target.overlaps(
                array, self._output.dtype.itemsize, buffer.dtype.itemsize
            ):
                return True
        return False

    def _plan(self, values: Mapping[str, Any], target: DeviceArray | None, given: Any, device: int) -> _Plan:
        offsets = {name: a.pointer % VECTOR_BYTES for name, a in values.items() if isinstance(a, DeviceArray)}
        offsets[self._output.name] = target.pointer % VECTOR_BYTES if target else 0
        shapes = {name: array.shape for name, array in values.items()}
        known: Mapping[Size, int] = {} if given is None else given_sizes(self._variants.pipeline, given)
        key = (device, *shapes.items(), *offsets.items(), *known.items())
        if (plan := self._plans.get(key)) is None:
            sizes = self._variants.sizes(shapes, given)
            on_host = frozenset(values) - frozenset(offsets)
            program = self._variants.program(Call(sizes, offsets, on_host))
            shape = shape_of(self._output, sizes)
            plan = _Plan(
                program,
                steps_of(program, sizes) if all(shape) else [],
                shape,
                [buffer for buffer in program.inputs if buffer.space == "global" and buffer.name in on_host],
                [(buffer, shape_of(buffer, sizes)) for buffer in program.temporaries],
            )
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _run(
        self,
        plan: _Plan,
        values: dict[str, Any],
        kept: Mapping[str, Any],
        scratch: list[Any],
        library: type[DeviceArray],
        stream: Any,
        device: int,
        capturing: bool,
    ) -> None:
        module = self._modules.get((plan.program, device))
        if module is None or (capturing and module.symbols):
            check_card(self._variants)
            module = Module(plan.program)
            if not (capturing and module.symbols):
                self._modules[plan.program, device] = module
        # A graph reads the host again at each replay, and the GPU may read pinned memory after the call returns.
        for name in [buffer.name for buffer in plan.uploads] + [name for name, _, _ in module.symbols]:
            if isinstance(values[name], np.ndarray) and (capturing or not values[name].flags.owndata):
                values[name] = values[name].copy()
                scratch.append(values[name])
        for buffer in plan.uploads:
            host = values[buffer.name]
            values[buffer.name] = library.empty(host.shape, buffer.dtype, device)
            copy_to(values[buffer.name].pointer, host, host.nbytes, stream)
            scratch.append(values[buffer.name])
        for buffer, shape in plan.temporaries:
            values[buffer.name] = library.empty(shape, buffer.dtype, device)
            scratch.append(values[buffer.name])
        scratch.append(module)
        module.run(plan.steps, values, kept, stream, alone=capturing)


def _keep_alive(given: list[tuple[Any, DeviceArray]], kept: Mapping[str, Any], stream: Any, own_stream: bool) -> None:
    """An allocator reuses a dropped array at once, trusting that only its current stream used it."""
    if _IN_USE.held:
        _IN_USE.release_done()
    if arrays := [array.array for value, array in given if own_stream or value is not array.array]:
        _IN_USE.hold(stream, [*arrays, kept])


def check_card(variants: Variants) -> None:
    """Code for an older architecture runs on a newer card, if its shared memory fits."""
    name, arch = card_arch(), variants.arch
    card = ARCHS.get(name, arch)
    needed = max(launch.shared_bytes for launch in variants.usual.launches)
    if int(name.removeprefix("sm_")) < arch.number or needed > card.shared_bytes:
        raise ArgumentError(
            f'this kernel is for {arch}, and the GPU is {name}; compile it with arch="{name}", or device="simulator"'
        )

"""Calls a program on the GPU: picks the variant, allocates, and launches on the caller's stream."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy

from ...codegen.variants import Variants
from ...errors import ArgumentError
from ...ir.expr import Buffer
from ...ir.hardware import ARCHS, VECTOR_BYTES
from ...ir.index import Size
from ...ir.program import Call, Program
from ...lang.algorithm.arguments import host_array
from ...lang.algorithm.shapes import given_sizes, shape_of
from ...lang.arrays import has_gpu_tensor
from ..outputs import given_outs
from ..recent import Recent
from ..target import Kept
from .arrays import BYTE, DeviceArray, device_array
from .call import Arguments
from .device import card_arch, machine_arch
from .launch import Module
from .launcher import CAPTURED, Launcher, Plan
from .nvrtc import builds_apart
from .repeat import Repeats
from .step import Values
from .streams import ANY_DEVICE, IN_USE, current_in_both, device_of, given_stream, mark
from .timing import each_microseconds
from .transfers import copy_to

_MOST_PLANS = 256
_current_device = cupy.cuda.runtime.getDevice


class GpuRunner:
    def __init__(self, variants: Variants) -> None:
        _check_card(variants)
        self._variants, self._pipeline = variants, variants.pipeline
        self._plans: Recent[Plan] = Recent(_MOST_PLANS)
        self._modules: dict[Hashable, Module] = {}
        self._fewest_in_a_graph = 5  # kernels; of fewer, a call with new arrays would rewrite most

    def expect_repeats(self) -> None:
        self._fewest_in_a_graph = 2

    def keep(self, value: Any, buffer: Buffer, unread: bool = False) -> Any:
        """A private copy, where the kernels want it, unless it is `unread`. Unlike a call, this waits for the GPU."""
        array = device_array(value, buffer.name, buffer)
        by_value = any(b.name == buffer.name and b.space == "parameter" for b in self._variants.usual.inputs)
        if by_value or (unread and not array):
            return host_array(array.to_host() if array else value, buffer).copy()
        with cupy.cuda.Device(array.device if array else None) as device:
            source = array.packed() if array else host_array(value, buffer)
            # Not from the pool, which would hand the memory out again while some stream still reads it.
            with cupy.cuda.using_allocator(None):
                kept = DeviceArray.empty(source.shape, buffer.dtype, device.id)
            stream = (array or kept).current_stream(device.id)
            copy_to(kept.pointer, getattr(source, "pointer", source), kept.array.nbytes, stream)
            stream.synchronize()
            return kept

    def __call__(self, inputs: Mapping[str, Any], kept: Kept, out: Any, stream: Any, sizes: Any) -> Any:
        if stream is None:
            return self._call(inputs, kept, out, None, sizes)
        if (device := device_of(stream)) not in (ANY_DEVICE, _current_device()):
            with cupy.cuda.Device(device):  # a stream is current only on its own GPU
                return self(inputs, kept, out, stream, sizes)
        outs = () if out is None else given_outs(out, self._pipeline)
        current = given_stream(stream)
        with current_in_both(current) if has_gpu_tensor((*inputs.values(), *outs)) else current:
            return self._call(inputs, kept, out, stream, sizes)

    def _call(self, inputs: Mapping[str, Any], kept: Kept, out: Any, asked: Any, sizes: Any) -> Any:
        """Makes a call. The stream that was `asked` for, if any, is current."""
        own_stream = asked is not None
        if kept.repeats and (result := kept.repeats.run(inputs, out, sizes, own_stream)) is not None:
            return result
        call = Arguments(self._pipeline, inputs, kept, None if out is None else given_outs(out, self._pipeline))
        if call.device != _current_device():
            if own_stream and (device := device_of(asked)) != ANY_DEVICE:
                raise ArgumentError(
                    f"stream= is of GPU {device}, and the arrays lie on GPU {call.device}; pass a stream of that GPU"
                )
            with cupy.cuda.Device(call.device):
                return self(inputs, kept, out, asked, sizes)
        stream = call.library.current_stream(call.device)
        capturing = stream.is_capturing()
        if capturing and (call.host_out or not call.given):
            raise ArgumentError("a call in a CUDA graph cannot return host arrays; pass device arrays")
        launcher = Launcher(self._plan(call, kept, sizes), kept, call.device)
        results = call.make_results(launcher.plan.shapes)
        plain = call.is_plain(inputs)

        # Arrays of a second library may be in use on that library's stream, before the call and after.
        other = call.second_library.current_stream(call.device) if call.second_library and not capturing else None
        if other:
            stream.wait_event(mark(other))
        _run(launcher, call, stream.ptr, capturing)
        for target, result in call.indirect:
            if other:  # either library may be the one that copies
                other.wait_event(mark(stream))
            target.assign(result)
        if other:
            other.wait_event(mark(stream))
        if capturing:
            CAPTURED.append(call.scratch)
        elif own_stream or call.foreign or IN_USE.held:
            # An allocator reuses a dropped array at once, trusting that only its current stream used it.
            IN_USE.hold(stream, call.device, call.given if own_stream else call.foreign)
        if call.host_out or call.namespace or not call.given:
            results = call.hand_back(results, inputs)
        elif plain:
            kept.repeats = kept.repeats or Repeats(self._pipeline, kept)
            kept.repeats.learn(inputs, out, sizes, call.given, launcher)
        return tuple(results) if self._pipeline.several else results[0]

    def time_launches(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], sizes: Any) -> list[float]:
        """Makes the call's launches one by one, so that each finds the caches as a call leaves them."""
        call = Arguments(self._pipeline, inputs, kept, None)
        with cupy.cuda.Device(call.device):
            launcher = Launcher(self._plan(call, kept, sizes, apart=True), kept, call.device)
            call.make_results(launcher.plan.shapes)
            if not launcher.plan.steps:
                return []
            with call.library.current_stream(call.device) as stream:
                key = _run(launcher, call, stream.ptr, False)
                launches = launcher.each(key, stream.ptr)
                return each_microseconds(launches, partial(launcher.launch, key, stream.ptr, False))

    def launcher(self, sizes: Mapping[Size, int], kept: Mapping[str, Any], device: int) -> Launcher:
        """The launcher for aligned arrays on the current GPU, which is `device`."""
        on_device = {name: array for name, array in kept.items() if isinstance(array, DeviceArray)}
        if others := {array.device for array in on_device.values()} - {device}:
            raise ArgumentError(f"the bound arrays lie on GPU {min(others)}, and the call is for GPU {device}")
        call = Call(sizes, {}, frozenset(kept.keys() - on_device.keys()))
        return Launcher(self._new_plan(call, kept, device), kept, device)

    def _plan(self, call: Arguments, kept: Mapping[str, Any], given: Any, apart: bool = False) -> Plan:
        known = () if given is None else given_sizes(self._pipeline, given).items()
        key = (apart, call.device, *call.layouts, *kept, *known)
        if plan := self._plans.peek(key):
            return plan
        sizes = self._variants.sizes({name: array.shape for name, array in call.values.items()}, given)
        arrays = call.values | {output.name: direct for output, direct in zip(self._pipeline.outputs, call.direct)}
        offsets = {name: a.pointer % VECTOR_BYTES for name, a in arrays.items() if isinstance(a, DeviceArray)}
        on_host = frozenset(call.values) - frozenset(offsets)
        return self._plans.add(key, self._new_plan(Call(sizes, offsets, on_host), kept, call.device, apart))

    def _new_plan(self, call: Call, kept: Mapping[str, Any], device: int, apart: bool = False) -> Plan:
        program = self._variants.program(call)
        program = program if apart else self._variants.ganged(program, program.live(call.sizes, kept))
        has_work = any(all(shape_of(output, call.sizes)) for output in program.outputs)
        module = self._module(program, program.live(call.sizes, kept), device) if has_work else None
        return Plan(program, module, call, kept, self._fewest_in_a_graph)

    def _module(self, program: Program, live: Sequence[int], device: int) -> Module:
        source = self._variants.source(program)
        if (key := (program, device, builds_apart(source) and tuple(live))) not in self._modules:
            _check_card(self._variants)
            self._modules[key] = Module(program, source, live)
        return self._modules[key]


def _run(launcher: Launcher, call: Arguments, stream: int, capturing: bool) -> Values:
    """Allocates the temporaries and launches. Returns the call's key."""
    scratch = 0
    if launcher.scratch_bytes:
        call.scratch.append(block := call.library.empty((launcher.scratch_bytes,), BYTE, call.device))
        scratch = block.pointer
    pointers = [getattr(array, "pointer", array) for array in map(call.values.__getitem__, launcher.names)]
    launcher.launch(key := launcher.key(pointers, scratch, stream, capturing), stream, capturing)
    return key


def _check_card(variants: Variants) -> None:
    """Refuses a card that cannot run the kernel.

    Code for an older architecture runs on a newer card, if its shared memory fits and it holds no `wgmma`.
    """
    name, arch = card_arch(), variants.arch
    needed = max(launch.shared_bytes for launch in variants.usual.launches)
    if ARCHS[name].number < arch.number:
        lack = "is older"
    elif variants.usual.hopper_only and name != str(arch):
        lack = "has no wgmma"
    elif needed > ARCHS[name].shared_bytes:
        lack = f"cannot give a block its {needed} bytes of shared memory"
    else:
        return
    raise ArgumentError(
        f"this kernel is for {arch}, and the GPU is {machine_arch()}, which {lack}; "
        f'compile it with arch="{name}", or device="simulator"'
    )

"""Calls a program on the GPU: picks the variant, allocates, and launches on the caller's stream."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy

from ...codegen.variants import Variants
from ...errors import ArgumentError
from ...ir.expr import Buffer
from ...ir.hardware import ARCHS, VECTOR_BYTES
from ...ir.program import Call, Program
from ...lang.algorithm.arguments import host_array
from ...lang.algorithm.shapes import given_sizes, shape_of
from ...lang.arrays import has_gpu_tensor
from ...lower.arena import plan_arena
from ..outputs import given_outs
from ..recent import Recent
from .arrays import DeviceArray, device_array
from .call import Arguments
from .device import card_arch, machine_arch
from .launch import Module, Plan, Steps, allocate
from .nvrtc import builds_apart
from .repeat import Repeats
from .step import Step
from .streams import ANY_DEVICE, IN_USE, current_in_both, device_of, given_stream, mark
from .timing import each_microseconds
from .transfers import copy_to

_MOST_PLANS = 256
_current_device = cupy.cuda.runtime.getDevice
# A CUDA graph may be replayed at any time, and holds no reference to the code and memory that it uses.
_CAPTURED: list[object] = []


class GpuRunner:
    def __init__(self, variants: Variants) -> None:
        _check_card(variants)
        self._variants, self._pipeline = variants, variants.pipeline
        self._plans: Recent[Plan] = Recent(_MOST_PLANS)
        self._modules: dict[Hashable, Module] = {}
        self._repeats = Repeats(variants.pipeline)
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
            copy_to(kept.pointer, source, kept.array.nbytes, stream)
            stream.synchronize()
            return kept

    def __call__(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any) -> Any:
        if stream is None:
            return self._call(inputs, kept, out, None, sizes)
        if (device := device_of(stream)) not in (ANY_DEVICE, _current_device()):
            with cupy.cuda.Device(device):  # a stream is current only on its own GPU
                return self(inputs, kept, out, stream, sizes)
        outs = () if out is None else given_outs(out, self._pipeline)
        current = given_stream(stream)
        with current_in_both(current) if has_gpu_tensor((*inputs.values(), *outs)) else current:
            return self._call(inputs, kept, out, stream, sizes)

    def _call(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, asked: Any, sizes: Any) -> Any:
        """The stream that was `asked` for, if any, is current."""
        own_stream = asked is not None
        if (result := self._repeats.run(inputs, kept, out, sizes, own_stream)) is not None:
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
        plan = self._plan(call, kept, sizes)
        results = call.make_results(plan.shapes)
        plain = call.is_plain(inputs)

        # Arrays of a second library may be in use on that library's stream, before the call and after.
        other = call.second_library.current_stream(call.device) if call.second_library and not capturing else None
        if other:
            stream.wait_event(mark(other))
        if plan.module:
            self._run(plan, plan.module, call, kept, stream, capturing)
        for target, result in call.indirect:
            if other:  # either library may be the one that copies
                other.wait_event(mark(stream))
            target.assign(result)
        if other:
            other.wait_event(mark(stream))
        if capturing:
            _CAPTURED.append((call.scratch, kept))
        elif own_stream or call.foreign or IN_USE.held:
            # An allocator reuses a dropped array at once, trusting that only its current stream used it.
            IN_USE.hold(stream, call.device, call.given if own_stream else call.foreign)
        if call.host_out or call.namespace or not call.given:
            results = call.hand_back(results, inputs)
        elif plan.module and not self._pipeline.several and plain:
            self._repeats.learn(inputs, kept, out, sizes, call.given, (plan, plan.module, call.library, call.device))
        return tuple(results) if self._pipeline.several else results[0]

    def time_launches(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], sizes: Any) -> dict[str, float]:
        """Makes the call's launches one by one, so that each finds the caches as a call leaves them."""
        call = Arguments(self._pipeline, inputs, kept, None)
        with cupy.cuda.Device(call.device):
            plan, stream = self._plan(call, kept, sizes), call.library.current_stream(call.device)
            call.make_results(plan.shapes)
            if (module := plan.module) is None:
                return {}
            with stream:
                self._run(plan, module, call, kept, stream, False)
                launches = [
                    partial(s.launch, module.functions[s.number].ptr, call.values, stream.ptr) for s in plan.steps.each
                ]
                names = (plan.program.launches[step.number].output.name for step in plan.steps.each)
                whole = partial(module.run, plan.steps, call.values, kept, stream, False)
                return dict(zip(names, each_microseconds(launches, whole)))

    def _plan(self, call: Arguments, kept: Mapping[str, Any], given: Any) -> Plan:
        known = () if given is None else given_sizes(self._pipeline, given).items()
        key = (call.device, *call.layouts, *kept, *known)
        if plan := self._plans.peek(key):
            return plan
        sizes = self._variants.sizes({name: array.shape for name, array in call.values.items()}, given)
        arrays = call.values | {output.name: direct for output, direct in zip(self._pipeline.outputs, call.direct)}
        offsets = {name: a.pointer % VECTOR_BYTES for name, a in arrays.items() if isinstance(a, DeviceArray)}
        on_host = frozenset(call.values) - frozenset(offsets)
        program = self._variants.program(Call(sizes, offsets, on_host))
        shapes = [shape_of(output, sizes) for output in program.outputs]
        live = program.live(sizes, kept)
        module = self._module(program, live, call.device) if any(map(all, shapes)) else None
        each = [Step(program, number, sizes, module.resident[number]) for number in live] if module else []
        steps = Steps(each, as_graph=len(each) >= self._fewest_in_a_graph)
        read = {name for step in steps.each for name in step.names}
        wanted = (b for b in program.inputs if b.space == "constant" or (b.space == "global" and b.name in read))
        sent = [buffer for buffer in wanted if buffer.name in on_host]
        return self._plans.add(key, Plan(program, module, steps, shapes, sent, plan_arena(program, sizes, kept)))

    def _module(self, program: Program, live: Sequence[int], device: int) -> Module:
        source = self._variants.source(program)
        if (key := (program, device, builds_apart(source) and tuple(live))) not in self._modules:
            _check_card(self._variants)
            self._modules[key] = Module(program, source, live)
        return self._modules[key]

    def _run(
        self, plan: Plan, module: Module, call: Arguments, kept: Mapping[str, Any], stream: Any, capturing: bool
    ) -> None:
        values = call.values
        if capturing:
            if module.symbols:  # replays cannot take turns with calls
                module = Module(plan.program, self._variants.source(plan.program), list(module.functions))
            call.scratch.append(module)
            for name in (buffer.name for buffer in plan.sent):  # a graph reads the host at each replay
                values[name] = values[name].copy()
                call.scratch.append(values[name])
        call.scratch += allocate(plan, values, call.library, call.device, stream)
        module.run(plan.steps, values, kept, stream, alone=capturing)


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

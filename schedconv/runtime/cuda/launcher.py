"""Launches a kernel's program at fixed sizes, given the addresses of its arrays. Every call on a GPU ends here."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cupy

from ...ir.hardware import round_up
from ...ir.program import Call, Program
from ...lang.algorithm.shapes import elements_of, shape_of
from ...lower.arena import ALIGNMENT, plan_arena
from .graph import Graphs
from .launch import Module
from .step import Step, Values
from .streams import stream_at
from .transfers import copy_to

# A CUDA graph may be replayed at any time, and holds no reference to the code and memory that it uses.
CAPTURED: list[object] = []
is_capturing = cupy.cuda.runtime.streamIsCapturing


class Plan:
    """What calls with the same sizes, alignments and places have in common, whatever the bound arrays hold.

    A call's values lie in slots: those of `names`, the scratch block, a mark for the bound arrays, and those arrays.
    With no `module`, every output is empty.
    """

    def __init__(
        self, program: Program, module: Module | None, call: Call, kept: Mapping[str, Any], fewest_in_a_graph: int
    ) -> None:
        self.program, self.module, sizes = program, module, call.sizes
        self.shapes = [shape_of(output, sizes) for output in program.outputs]
        self.names = (*(b.name for b in program.inputs if b.name not in kept), *(b.name for b in program.outputs))
        live, scratch = program.live(sizes, kept) if module else [], len(self.names)
        read = {buffer.name for number in live for buffer in program.launches[number].arrays}
        self.bound = [name for name in kept if name in read]
        self.bound += [b.name for b in program.inputs if b.space == "constant" and b.name in kept.keys() - read]
        self.slots = {name: n for n, name in enumerate(self.names)}
        self.slots |= {name: n for n, name in enumerate(self.bound, scratch + 2)}
        self.on_host = [n for n, name in enumerate(self.names) if name in call.on_host]

        arena = plan_arena(program, sizes, kept)
        self.scratch_bytes = arena.nbytes if module else 0
        self.sent: dict[str, int] = {}  # the host arrays that are read from global memory, after the temporaries
        for buffer in program.inputs:
            if buffer.space == "global" and buffer.name in call.on_host and buffer.name in read:
                self.sent[buffer.name] = self.scratch_bytes
                self.scratch_bytes += round_up(elements_of(buffer, sizes) * buffer.dtype.itemsize, ALIGNMENT)
        self.by_value = {b.name for b in program.inputs if b.space != "global" and b.name in call.on_host}

        places = {name: (slot, 0) for name, slot in self.slots.items()}
        places |= {name: (scratch, offset) for name, offset in (*arena.offsets.items(), *self.sent.items())}
        self.steps = [Step(program, n, sizes, module.resident[n], places) for n in live] if module else []
        self.graphs = None
        if module and len(live) >= fewest_in_a_graph:
            self.graphs = Graphs(self.steps, [module.functions[n].ptr for n in live], scratch + 2 + len(self.bound))


class Launcher:
    """A plan with its bound arrays. A call costs only as much as the arrays that it is passed.

    It takes an address for each of `names`, or a contiguous NumPy array where the plan has one on the host, and the
    address of `scratch_bytes` bytes. The plan's GPU must be current. Threads and streams may share it.
    """

    def __init__(self, plan: Plan, kept: Mapping[str, Any], device: int) -> None:
        self.plan, self.device, self.names, self.scratch_bytes = plan, device, plan.names, plan.scratch_bytes
        self._kept = {name: kept[name] for name in plan.bound}
        self._bound = tuple(getattr(a, "pointer", None) or self._value(name, a) for name, a in self._kept.items())
        self._mark = repr(self._bound)  # a string is hashed only once

    def __call__(self, pointers: Sequence[Any], scratch: int, stream: int) -> None:
        captured = bool(stream and is_capturing(stream))
        self.launch(self.key(pointers, scratch, stream, captured), stream, captured)

    def key(self, pointers: Sequence[Any], scratch: int, stream: int, captured: bool) -> Values:
        """Uploads the host arrays, and returns the call's values, short of the bound ones."""
        plan, key = self.plan, [*pointers, scratch, self._mark]
        if len(pointers) != len(self.names):
            raise TypeError(f"expected {len(self.names)} addresses, not {len(pointers)}")
        for name, offset in plan.sent.items():
            array = self._kept[name] if name in self._kept else pointers[plan.slots[name]]
            if captured:  # a graph reads the host at each replay
                CAPTURED.append(array := array.copy())
            copy_to(scratch + offset, array, array.nbytes, stream_at(stream, self.device))
        for n in plan.on_host:
            key[n] = self._value(self.names[n], key[n])
        return tuple(key)

    def _value(self, name: str, array: Any) -> int | bytes:
        return array.tobytes() if name in self.plan.by_value else 0

    def launch(self, key: Values, stream: int, captured: bool) -> None:
        """Launches the kernels. Those that are `captured` become nodes of the caller's own graph."""
        if (module := self.plan.module) is None:
            return
        if captured:
            if module.symbols:  # replays cannot take turns with calls
                module = module.copy()
            CAPTURED.append((module, self._kept, key, self._bound))
        if not module.symbols:
            self._run(module, key, stream, captured)
            return
        values, slots = key + self._bound, self.plan.slots
        constants = [values[slots[name]] for name, _, _ in module.symbols]
        run = partial(self._run, module, key, stream, captured)
        module.run(run, constants, self._kept, stream_at(stream, self.device), alone=captured)

    def _run(self, module: Module, key: Values, stream: int, captured: bool) -> None:
        if (graphs := self.plan.graphs) and not captured:
            graphs.launch(key, self._bound, stream)
            return
        values = key + self._bound
        for step in self.plan.steps:
            step.launch(module.functions[step.number].ptr, values, stream)

    def each(self, key: Values, stream: int) -> list[Callable[[], None]]:
        """The launches of a call that was just made."""
        plan, values = self.plan, key + self._bound
        functions = plan.module.functions if plan.module else {}
        return [partial(step.launch, functions[step.number].ptr, values, stream) for step in plan.steps]

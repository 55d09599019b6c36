"""Loads a program onto a GPU, and launches its kernels."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from ...codegen.statements import Source
from ...ir.expr import Buffer
from ...ir.hardware import ARCHS
from ...ir.program import Launch, Program
from ...lower.arena import Arena
from .arrays import DeviceArray
from .device import card_arch, machine_arch
from .graph import Graph
from .nvrtc import compile_kernels
from .step import CONTEXT, Step, Values
from .transfers import copy_to

_MAX_DYNAMIC_SHARED, _CARVEOUT = 8, 9  # in CUfunction_attribute
_PER_THREAD_STREAM = 2  # one handle, and another stream in each thread
_BYTE = np.dtype("uint8")


@dataclass(frozen=True)
class Plan:
    """What calls with the same shapes, alignments and places have in common."""

    program: Program
    module: Module | None  # None if every output is empty
    steps: Steps
    shapes: list[tuple[int, ...]]  # of the outputs
    sent: Sequence[Buffer]  # the host inputs that go to global or constant memory
    arena: Arena


class Module:
    """One loaded copy of a program, and so one copy of its `__constant__` symbols."""

    def __init__(self, program: Program, source: Source, wanted: Sequence[int]) -> None:
        self.functions: dict[int, Any] = {}
        self.resident: dict[int, int] = {}
        for numbers, code in compile_kernels(source, program.target(machine_arch()), wanted).items():
            module = cupy.cuda.Module()
            module.load(code)
            self.functions |= {number: module.get_function(source.kernels[number]) for number in numbers}
        for number, function in self.functions.items():
            if (launch := program.launches[number]).dynamic_shared:
                cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, launch.shared_bytes)
            carveout = ARCHS[card_arch()].carveout(launch.shared_bytes)
            if carveout and _occupancy(function.ptr, launch) > carveout.blocks:
                cupy.cuda.driver.funcSetAttribute(function.ptr, _CARVEOUT, carveout.percent)
            self.resident[number] = _resident(function.ptr, launch) if launch.persistent else 0
        constants = (buffer for buffer in program.inputs if buffer.space == "constant")
        self.symbols = [(b.name, module.get_global_var(source.symbols[b.name]), b.nbytes) for b in constants]
        self._holding: dict[str, object] = {}  # in each symbol: a bound array, the bytes of a host array, or None
        self._lock = threading.Lock()
        self._last_stream: Any = None
        self._last_use = cupy.cuda.Event(disable_timing=True)

    def run(self, steps: Steps, values: Values, kept: Values, stream: Any, alone: bool) -> None:
        """Calls take turns with the symbols, on the GPU, unless this one has the module `alone`."""
        if not self.symbols:
            steps.launch(self.functions, values, stream.ptr, alone)
            return
        with self._lock:
            last = self._last_stream
            if not alone and last and (stream is not last or stream.ptr == _PER_THREAD_STREAM):
                if not last.ptr:
                    self._last_use.record(last)
                stream.wait_event(self._last_use)
            try:
                for name, symbol, size in self.symbols:
                    value = values[name]
                    known = kept.get(name) if isinstance(value, DeviceArray) else value.tobytes()
                    if known is None or self._holding.get(name) != known:
                        self._holding[name] = None
                        copy_to(symbol, value, size, stream)
                        self._holding[name] = known
                steps.launch(self.functions, values, stream.ptr, alone)
            finally:
                self._last_stream = stream
                # The default stream is always there to be marked later, which spares most calls the cost.
                if stream.ptr and not alone:
                    self._last_use.record(stream)


def _occupancy(function: int, launch: Launch) -> int:
    """How many blocks a multiprocessor holds at once."""
    driver = cupy.cuda.driver
    return int(driver.occupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.dynamic_bytes))


def _resident(function: int, launch: Launch) -> int:
    """How many blocks the chip holds at once."""
    return int(max(_occupancy(function, launch), 1) * cupy.cuda.Device().attributes["MultiProcessorCount"])


def allocate(plan: Plan, values: dict[str, Any], library: type[DeviceArray], device: int, stream: Any) -> list[Any]:
    """Puts the sent inputs and the temporaries among `values`. What it returns must last until the launches."""
    arrays = []
    for buffer in (buffer for buffer in plan.sent if buffer.space == "global"):
        sent = values[buffer.name]
        arrays.append(array := library.empty(sent.shape, buffer.dtype, device))
        copy_to(array.pointer, sent, sent.nbytes, stream)
        values[buffer.name] = array
    if plan.arena.offsets:
        arrays.append(block := library.empty((plan.arena.nbytes,), _BYTE, device))
        values |= {name: SimpleNamespace(pointer=block.pointer + at) for name, at in plan.arena.offsets.items()}
    return arrays


class Steps:
    """The launches of a call."""

    def __init__(self, each: Sequence[Step], as_graph: bool) -> None:
        self.each, self._as_graph = each, as_graph
        self._graph: Graph | None = None

    def launch(self, functions: Mapping[int, Any], values: Values, stream: int, captured: bool) -> None:
        """Kernels that are `captured` become nodes of the caller's own graph."""
        if captured or not self._as_graph:
            for step in self.each:
                step.launch(functions[step.number].ptr, values, stream)
            return
        vars(CONTEXT)  # gives a new thread its context
        if self._graph is None:
            self._graph = Graph(self.each, [functions[step.number].ptr for step in self.each], values)
        self._graph.launch(values, stream)

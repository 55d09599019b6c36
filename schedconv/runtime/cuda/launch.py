"""Loads a program onto a GPU, and fills its constant memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cupy
import numpy as np

from ...codegen.statements import Source
from ...ir.hardware import ARCHS
from ...ir.program import Launch, Program
from .device import card_arch, machine_arch
from .nvrtc import compile_kernels
from .transfers import copy_to

_MAX_DYNAMIC_SHARED, _CARVEOUT = 8, 9  # in CUfunction_attribute


class Module:
    """One loaded copy of a program, and so one copy of its `__constant__` symbols."""

    def __init__(self, program: Program, source: Source, wanted: Sequence[int]) -> None:
        self._program, self._source = program, source
        self.functions: dict[int, Any] = {}
        self.resident: dict[int, int] = {}
        for numbers, code in compile_kernels(source, program.target(machine_arch()), wanted).items():
            module = cupy.cuda.Module()
            module.load(code)
            self.functions |= {number: module.get_function(source.function(number)) for number in numbers}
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

    def copy(self) -> Module:
        return Module(self._program, self._source, list(self.functions))

    def run(
        self, launch: Callable[[], None], constants: Sequence[Any], kept: Mapping[str, Any], stream: Any, alone: bool
    ) -> None:
        """Fills the symbols, each from bytes or from an address, and launches.

        Calls take turns with the symbols, on the GPU, unless this one has the module `alone`.
        """
        with self._lock:
            # Equal handles may be two streams: one in each thread, or one that has ended and a new one.
            if not alone and (last := self._last_stream) and (last.ptr or stream.ptr):
                if not last.ptr:
                    self._last_use.record(last)
                stream.wait_event(self._last_use)
            try:
                for (name, symbol, size), value in zip(self.symbols, constants):
                    known = value if isinstance(value, bytes) else kept.get(name)
                    if known is None or self._holding.get(name) != known:
                        self._holding[name] = None
                        source = np.frombuffer(value, "uint8") if isinstance(value, bytes) else value
                        copy_to(symbol, source, size, stream)
                        self._holding[name] = known
                launch()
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

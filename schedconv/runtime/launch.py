"""Loads a program onto a GPU, and launches its kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import cupy
import numpy as np

from ..algorithm.shapes import shape_of
from ..codegen.cuda import print_cuda
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Program
from ..ir.stmt import TensorMap
from . import tensor_map
from .arrays import DeviceArray
from .device import card_arch
from .nvrtc import compile_cubin

_MAX_DYNAMIC_SHARED = 8  # in CUfunction_attribute
Values = Mapping[str, Any]  # each buffer's DeviceArray, or its NumPy array where the host holds it


class Module:
    """One loaded copy of a program, and so one copy of its `__constant__` symbols."""

    def __init__(self, program: Program) -> None:
        self.program = program
        source = print_cuda(program)
        module = cupy.cuda.Module()
        module.load(compile_cubin(source.text, card_arch()))
        self.functions = [module.get_function(name) for name in source.kernels]
        for function, launch in zip(self.functions, program.launches):
            if launch.dynamic_shared:
                cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, launch.shared_bytes)
        constants = (buffer for buffer in program.inputs if buffer.space == "constant")
        self.symbols = [(b.name, module.get_global_var(source.symbols[b.name]), b.nbytes) for b in constants]
        self._holding: dict[str, object] = {}  # the bound value in each symbol, if it is one
        self._lock = threading.Lock()
        self._last_use = cupy.cuda.Event(disable_timing=True)

    def run(self, steps: list[Step], values: Values, kept: Values, stream: Any, alone: bool) -> None:
        """Calls take turns with the symbols, on the GPU, unless this one has the module `alone`."""
        if not self.symbols:
            return self._launch(steps, values, stream)
        with self._lock:
            if not alone:
                stream.wait_event(self._last_use)
            try:
                for name, symbol, size in self.symbols:
                    if name not in kept or self._holding.get(name) is not kept[name]:
                        copy_to(symbol, values[name], size, stream)
                        self._holding[name] = kept.get(name)
                self._launch(steps, values, stream)
            finally:
                if not alone:
                    self._last_use.record(stream)

    def _launch(self, steps: list[Step], values: Values, stream: Any) -> None:
        for step in steps:
            arguments = [get(values) for get in step.getters]
            self.functions[step.number](step.grid, step.block, arguments, step.shared_bytes, stream)


def copy_to(pointer: int, value: Any, size: int, stream: Any) -> None:
    runtime = cupy.cuda.runtime
    if isinstance(value, DeviceArray):
        runtime.memcpyAsync(pointer, value.pointer, size, runtime.memcpyDeviceToDevice, stream.ptr)
    elif size:
        runtime.memcpyAsync(pointer, value.ctypes.data, size, runtime.memcpyHostToDevice, stream.ptr)


class Step:
    """One launch at given sizes, with all that does not change from call to call worked out."""

    def __init__(self, program: Program, number: int, sizes: Mapping[Size, int]) -> None:
        launch = program.launches[number]
        self.number, self.block = number, (launch.threads, 1, 1)
        self.grid = tuple(extent.evaluate(sizes) for extent in launch.grid)
        self.shared_bytes = launch.shared_bytes if launch.dynamic_shared else 0
        self.getters = [_getter(item, sizes, program.wide) for item in launch.parameters]


def steps_of(program: Program, sizes: Mapping[Size, int]) -> list[Step]:
    launches = enumerate(program.launches)
    return [Step(program, number, sizes) for number, launch in launches if all(shape_of(launch.output, sizes))]


def _getter(item: TensorMap | Buffer | Size, sizes: Mapping[Size, int], wide: bool) -> Callable[[Values], Any]:
    """CuPy passes a Python integer as 64 bits, and a NumPy array of one item by value."""
    if isinstance(item, Size):
        size = sizes[item] if wide else np.int32(sizes[item])
        return lambda values: size
    if isinstance(item, TensorMap):
        array, shape = itemgetter(item.buffer.name), tuple(extent.evaluate(sizes) for extent in item.shape)
        return lambda values: tensor_map.encode(array(values).pointer, item.buffer.dtype.itemsize, shape, item.box)
    if item.space == "global":
        return lambda values: values[item.name].pointer
    struct = np.dtype(f"V{item.nbytes}")
    return lambda values: np.frombuffer(values[item.name], struct)

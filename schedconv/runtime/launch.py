"""Loads a program onto a GPU, and launches its kernels."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Any

import cupy

from ..algorithm.shapes import shape_of
from ..codegen.cuda import print_cuda
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Launch, Program
from ..ir.stmt import TensorMap
from . import tensor_map
from .arrays import DeviceArray
from .device import card_arch
from .nvrtc import compile_cubin

_MAX_DYNAMIC_SHARED = 8  # in CUfunction_attribute
_PER_THREAD_STREAM = 2  # one handle, and another stream in each thread
Values = Mapping[str, Any]  # each buffer's DeviceArray, or its NumPy array where the host holds it
Room = list[tuple[Buffer, tuple[int, ...]]]  # for the host inputs that go to global memory, and for temporaries


class Module:
    """One loaded copy of a program, and so one copy of its `__constant__` symbols."""

    def __init__(self, program: Program) -> None:
        source = print_cuda(program)
        module = cupy.cuda.Module()
        module.load(compile_cubin(source.text, program.target(card_arch())))
        self.functions = [module.get_function(name) for name in source.kernels]
        for function, launch in zip(self.functions, program.launches):
            if launch.dynamic_shared:
                cupy.cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, launch.shared_bytes)
        self.resident = [
            _resident(f.ptr, launch) if launch.persistent else 0 for f, launch in zip(self.functions, program.launches)
        ]
        constants = (buffer for buffer in program.inputs if buffer.space == "constant")
        self.symbols = [(b.name, module.get_global_var(source.symbols[b.name]), b.nbytes) for b in constants]
        self._holding: dict[str, object] = {}  # in each symbol: a bound array, the bytes of a host array, or None
        self._lock = threading.Lock()
        self._last_stream: Any = None
        self._last_use = cupy.cuda.Event(disable_timing=True)

    def run(self, steps: list[Step], values: Values, kept: Values, stream: Any, alone: bool) -> None:
        """Calls take turns with the symbols, on the GPU, unless this one has the module `alone`."""
        if not self.symbols:
            for step in steps:
                step.launch(self.functions[step.number].ptr, values, stream.ptr)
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
                for step in steps:
                    step.launch(self.functions[step.number].ptr, values, stream.ptr)
            finally:
                self._last_stream = stream
                # The default stream is always there to be marked later, which spares most calls the cost.
                if stream.ptr and not alone:
                    self._last_use.record(stream)


def _resident(function: int, launch: Launch) -> int:
    """How many blocks the chip holds at once."""
    each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.dynamic_bytes)
    return int(max(each, 1) * cupy.cuda.Device().attributes["MultiProcessorCount"])


def copy_to(pointer: int, value: Any, size: int, stream: Any) -> None:
    runtime = cupy.cuda.runtime
    if isinstance(value, DeviceArray):
        runtime.memcpyAsync(pointer, value.pointer, size, runtime.memcpyDeviceToDevice, stream.ptr)
    elif size:
        runtime.memcpyAsync(pointer, value.ctypes.data, size, runtime.memcpyHostToDevice, stream.ptr)


def allocate(room: Room, values: dict[str, Any], library: type[DeviceArray], device: int, stream: Any) -> None:
    """Adds an array to `values` for each buffer. One that has a host array there already gets its cells."""
    for buffer, shape in room:
        array = library.empty(shape, buffer.dtype, device)
        if (sent := values.get(buffer.name)) is not None:
            copy_to(array.pointer, sent, sent.nbytes, stream)
        values[buffer.name] = array


class _Context(threading.local):
    """A driver call needs a context, which a new thread has only after a runtime call."""

    def __init__(self) -> None:
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
        self.launch = cupy.cuda.driver.launchKernel


_CONTEXT = _Context()


class Step:
    """One launch at given sizes. It packs the parameters itself, which is quicker than CuPy's general way."""

    def __init__(self, program: Program, number: int, sizes: Mapping[Size, int], resident: int) -> None:
        launch = program.launches[number]
        self.number, self._lock = number, threading.Lock()
        self._shape = (*launch.grid_at(sizes, resident), launch.threads, 1, 1, launch.dynamic_bytes)
        # Sizes never change, so they are packed once, after the others.
        items = sorted(launch.parameters, key=lambda item: isinstance(item, Size))
        formats = [_format(item, program.wide) for item in items]
        ends = list(accumulate((struct.calcsize(f"={code}") for code in formats), initial=0))
        self._packed = ctypes.create_string_buffer(ends[-1])
        for item, code, start in zip(items, formats, ends):
            if isinstance(item, Size):
                struct.pack_into(f"={code}", self._packed, start, sizes[item])
        self._getters = [_getter(item, sizes) for item in items if not isinstance(item, Size)]
        self._pack = struct.Struct("=" + "".join(formats[: len(self._getters)])).pack_into
        places = (ctypes.addressof(self._packed) + ends[items.index(item)] for item in launch.parameters)
        self._table = (ctypes.c_void_p * len(items))(*places)
        self._table_address = ctypes.addressof(self._table)

    def launch(self, function: int, values: Values, stream: int) -> None:
        launch = _CONTEXT.launch
        with self._lock:
            self._pack(self._packed, 0, *[get(values) for get in self._getters])
            launch(function, *self._shape, stream, self._table_address, 0)


def steps_of(program: Program, module: Module, sizes: Mapping[Size, int], ready: Collection[str]) -> list[Step]:
    return [
        Step(program, number, sizes, module.resident[number])
        for number, launch in enumerate(program.launches)
        if all(shape_of(launch.output, sizes)) and launch.output.name not in ready
    ]


def _format(item: TensorMap | Buffer | Size, wide: bool) -> str:
    if isinstance(item, Size):
        return "q" if wide else "i"
    if isinstance(item, TensorMap):
        return f"{tensor_map.BYTES}s"
    return "Q" if item.space == "global" else f"{item.nbytes}s"


def _getter(item: TensorMap | Buffer, sizes: Mapping[Size, int]) -> Callable[[Values], int | bytes]:
    if isinstance(item, TensorMap):
        name, itemsize = item.buffer.name, item.buffer.dtype.itemsize
        shape = tuple(extent.evaluate(sizes) for extent in item.shape)
        return lambda values: tensor_map.encode(
            values[name].pointer, itemsize, shape, item.box, item.steps, item.swizzle
        )
    if item.space == "global":
        return lambda values: values[item.name].pointer
    return lambda values: values[item.name].tobytes()

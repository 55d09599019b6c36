"""One launch of one kernel, and the packing of its parameters."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import itemgetter
from typing import Any

import cupy
from cuda.bindings import driver

from ...ir.expr import Buffer
from ...ir.index import Size
from ...ir.program import Program
from ...ir.stmt import TensorMap
from . import tensor_map

Values = tuple[Any, ...]  # of a call, by slot: each array's address, or its bytes if it is passed by value
Place = tuple[int, int]  # of an array: a slot, and how far past that address it lies


class _Context(threading.local):
    """Gives each thread a context, which a driver call needs and only a runtime call makes."""

    def __init__(self) -> None:
        cupy.cuda.runtime.setDevice(cupy.cuda.runtime.getDevice())
        self.launch = cupy.cuda.driver.launchKernel


CONTEXT = _Context()


def call_driver(name: str, *arguments: Any) -> Any:
    """Returns what the driver made, if anything."""
    returned = getattr(driver, name)(*arguments)
    if returned[0]:
        raise RuntimeError(f"the driver's {name} failed with {returned[0].name}")
    return returned[-1]


def with_shape(record: Any, shape: tuple[int, ...]) -> Any:
    """Gives one of the driver's records a launch's grid, block and shared memory."""
    record.gridDimX, record.gridDimY, record.gridDimZ = shape[:3]
    record.blockDimX, record.blockDimY, record.blockDimZ, record.sharedMemBytes = shape[3:]
    return record


def _early_launch(shape: tuple[int, ...]) -> Any:
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = with_shape(driver.CUlaunchConfig(), shape)
    config.attrs, config.numAttrs = [early], 1
    return config


class Step:
    """One launch at given sizes. It packs the parameters itself, which is quicker than CuPy's general way."""

    def __init__(
        self, program: Program, number: int, sizes: Mapping[Size, int], resident: int, places: Mapping[str, Place]
    ) -> None:
        launch = program.launches[number]
        self.number, self.slots = number, {places[buffer.name][0] for buffer in launch.arrays}
        self.lock = threading.Lock()  # for the table of parameters
        self.shape = (*launch.grid_at(sizes, resident), launch.threads, 1, 1, launch.dynamic_bytes)
        self.starts_early = launch.starts_early
        self._config = _early_launch(self.shape) if self.starts_early else None
        # Sizes never change, so they are packed once, after the others.
        items = sorted(launch.parameters, key=lambda item: isinstance(item, Size))
        formats = [_format(item, program.wide) for item in items]
        ends = list(accumulate((struct.calcsize(f"={code}") for code in formats), initial=0))
        self._packed = ctypes.create_string_buffer(ends[-1])
        for item, code, start in zip(items, formats, ends):
            if isinstance(item, Size):
                struct.pack_into(f"={code}", self._packed, start, sizes[item])
        self._getters = [_getter(item, program, sizes, places) for item in items if not isinstance(item, Size)]
        self._pack = struct.Struct("=" + "".join(formats[: len(self._getters)])).pack_into
        addresses = (ctypes.addressof(self._packed) + ends[items.index(item)] for item in launch.parameters)
        self._table = (ctypes.c_void_p * len(items))(*addresses)
        self.table_address = ctypes.addressof(self._table)

    def launch(self, function: int, values: Values, stream: int) -> None:
        launch = CONTEXT.launch
        with self.lock:
            self.pack(values)
            if (config := self._config) is None:
                launch(function, *self.shape, stream, self.table_address, 0)
            else:
                config.hStream = stream
                call_driver("cuLaunchKernelEx", config, function, self.table_address, 0)

    def pack(self, values: Values) -> None:
        self._pack(self._packed, 0, *[get(values) for get in self._getters])


def _format(item: TensorMap | Buffer | Size, wide: bool) -> str:
    if isinstance(item, Size):
        return "q" if wide else "i"
    if isinstance(item, TensorMap):
        return f"{tensor_map.BYTES}s"
    return "Q" if item.space == "global" else f"{item.nbytes}s"


def _getter(
    item: TensorMap | Buffer, program: Program, sizes: Mapping[Size, int], places: Mapping[str, Place]
) -> Callable[[Values], int | bytes]:
    if isinstance(item, TensorMap):
        (slot, offset), shape = places[item.buffer.name], tuple(extent.evaluate(sizes) for extent in item.shape)
        layout = (
            item.buffer.dtype.itemsize,
            shape,
            program.pitch(item).evaluate(sizes),
            item.box,
            item.steps,
            item.swizzle,
        )
        return lambda values: tensor_map.encode(values[slot] + offset, *layout)
    slot, offset = places[item.name]
    return (lambda values: values[slot] + offset) if offset else itemgetter(slot)

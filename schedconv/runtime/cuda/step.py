"""One launch of one kernel, and the packing of its parameters."""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import cupy
from cuda.bindings import driver

from ...ir.expr import Buffer
from ...ir.index import Size
from ...ir.program import Program
from ...ir.stmt import TensorMap
from . import tensor_map

Values = Mapping[str, Any]  # each buffer's DeviceArray, or its NumPy array where the host holds it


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

    def __init__(self, program: Program, number: int, sizes: Mapping[Size, int], resident: int) -> None:
        launch = program.launches[number]
        self.number, self.names, self._lock = number, [buffer.name for buffer in launch.arrays], threading.Lock()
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
        self._getters = [_getter(item, sizes) for item in items if not isinstance(item, Size)]
        self._pack = struct.Struct("=" + "".join(formats[: len(self._getters)])).pack_into
        places = (ctypes.addressof(self._packed) + ends[items.index(item)] for item in launch.parameters)
        self._table = (ctypes.c_void_p * len(items))(*places)
        self.table_address = ctypes.addressof(self._table)

    def launch(self, function: int, values: Values, stream: int) -> None:
        launch = CONTEXT.launch
        with self._lock:
            self._pack(self._packed, 0, *[get(values) for get in self._getters])
            if (config := self._config) is None:
                launch(function, *self.shape, stream, self.table_address, 0)
            else:
                config.hStream = stream
                call_driver("cuLaunchKernelEx", config, function, self.table_address, 0)

    @contextlib.contextmanager
    def packed(self, values: Values) -> Iterator[None]:
        """Holds these values in the table of parameters meanwhile."""
        with self._lock:
            self._pack(self._packed, 0, *[get(values) for get in self._getters])
            yield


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

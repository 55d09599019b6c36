"""Device arrays of CuPy and PyTorch, behind one face. Other libraries' arrays come in as CuPy views."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from ...errors import ArgumentError
from ...ir.expr import Buffer, DType
from ...lang.algorithm.arguments import refuse_type
from ...lang.arrays import is_torch, to_host, torch_type, type_name
from .streams import stream_at

BYTE = np.dtype("uint8")
_DLPACK_DEVICES = (2, 13)  # CUDA memory, and managed CUDA memory


class DeviceArray:
    """Allocates and copies through the array's own library, on that library's current stream."""

    __slots__ = ("array", "contiguous", "device", "pointer", "shape")
    array: Any
    contiguous: bool
    device: int
    pointer: int
    shape: tuple[int, ...]

    def __init__(self, array: Any) -> None:
        memory = array.data
        self.array, self.pointer, self.device = array, memory.ptr, memory.device_id
        self.shape, self.contiguous = array.shape, array._c_contiguous  # `flags` would build an object

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DType, device: int) -> DeviceArray:
        return cls(cls.maker(shape, dtype, device)())

    @staticmethod
    def maker(shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        """What allocates the library's own arrays on the current GPU, which is `device`."""
        return functools.partial(cupy.ndarray, shape, dtype)

    @staticmethod
    def address(array: Any) -> Any:
        return array.data.ptr

    @staticmethod
    def current_stream(device: int) -> Any:
        return cupy.cuda.get_current_stream(device)

    @staticmethod
    def current_handle(device: int) -> Any:
        return cupy.cuda.get_current_stream(device).ptr

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.array.strides)

    def packed(self) -> DeviceArray:
        """A contiguous copy."""
        with cupy.cuda.Device(self.device):  # CuPy copies to the current GPU
            return DeviceArray(self.array.copy(order="C"))

    def assign(self, other: DeviceArray) -> None:
        self.array[...] = other.array

    def to_host(self) -> Any:
        return to_host(self.array)

    def addresses(self) -> Any:
        """A NumPy array over the same addresses, only for asking whether two share any."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.array.itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (self.pointer, True), "version": 3}))

    def overlaps(self, other: DeviceArray) -> bool:
        """Whether two contiguous arrays share memory."""
        first = self if self.pointer <= other.pointer else other
        return bool(abs(self.pointer - other.pointer) < first.array.nbytes)


class TorchArray(DeviceArray):
    __slots__ = ()

    def __init__(self, array: Any) -> None:
        self.array, self.pointer, self.shape = array, array.data_ptr(), tuple(array.shape)
        self.contiguous = array.is_contiguous() and not (array.is_neg() or array.is_conj())
        self.device = array.get_device()

    @staticmethod
    def maker(shape: tuple[int, ...], dtype: DType, device: int) -> Callable[[], Any]:
        if direct := _direct_allocator():
            strides = tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
            return functools.partial(direct, tuple(map(int, shape)), tuple(map(int, strides)), torch_type(dtype))
        return functools.partial(sys.modules["torch"].empty, shape, dtype=torch_type(dtype), device=device)

    @staticmethod
    def address(array: Any) -> Any:
        return array.data_ptr()

    @staticmethod
    def current_stream(device: int) -> Any:
        return stream_at(TorchArray.current_handle(device), device)

    @staticmethod
    def current_handle(device: int) -> Any:
        torch = sys.modules["torch"]
        # The public way builds a Stream object, which costs a fifth of a call.
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return raw(device) if raw else torch.cuda.current_stream(device).cuda_stream

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.array.itemsize for stride in self.array.stride())

    def packed(self) -> DeviceArray:
        return TorchArray(self.array.detach().clone(memory_format=sys.modules["torch"].contiguous_format))

    def assign(self, other: DeviceArray) -> None:
        self.array.detach().copy_(other.array)


@functools.cache
def _direct_allocator() -> Any:
    """Inductor's way round the dispatcher, if there is one. It cannot be told a GPU, so it serves a machine of one."""
    torch = sys.modules["torch"]
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return getattr(guards, "_empty_strided_cuda", None) if torch.cuda.device_count() == 1 else None


def device_array(value: Any, name: str, buffer: Buffer) -> DeviceArray | None:
    """The value as an array on the GPU, or None for a value on the host."""
    if not isinstance(value, cupy.ndarray):
        if is_torch(value):
            if not value.is_cuda:
                return None
            if value.dtype is not torch_type(buffer.dtype):
                refuse_type(name, type_name(value.dtype), buffer)
            if value.layout is not sys.modules["torch"].strided:
                raise ArgumentError(f"{name} is a sparse tensor; pass {name}.to_dense()")
            return TorchArray(value)
        if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_DEVICES:
            value = cupy.from_dlpack(value)
        elif hasattr(value, "__cuda_array_interface__"):
            value = cupy.asarray(value)
        else:
            return None
    if value.dtype is not buffer.dtype and value.dtype != buffer.dtype:
        refuse_type(name, value.dtype, buffer)
    return DeviceArray(value)

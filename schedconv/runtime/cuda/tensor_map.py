"""Encodes the descriptors that the bulk copy engine reads."""

import ctypes
import functools
import itertools
import math
import operator
from typing import TypeAlias

import numpy as np

from ...ir.tensor_cores import SWIZZLES
from .driver import driver, driver_version

_Each: TypeAlias = tuple[int, ...]  # a number for each axis
BYTES, _ALIGNMENT = 128, 64
_TYPE_OF_SIZE = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned types of CUtensorMapDataType: a copy moves bits
_L2_PROMOTION_128_BYTES = 2
# Drivers up to CUDA 13.1 may set a bit that is right only for large arrays, and Blackwell then reaches out of bounds.
_LAST_FAULTY_DRIVER, _LARGE_BYTES, _LARGE_BIT = 13010, 128 << 10, 85


@functools.lru_cache(8192)
def encode(pointer: int, itemsize: int, shape: _Each, pitch: int, box: _Each, steps: _Each, swizzle: int) -> bytes:
    """A tensor map's bytes. Shapes are outermost first here, and innermost first for the driver."""
    room = np.zeros(BYTES + _ALIGNMENT, np.uint8)
    encoded = room[-room.ctypes.data % _ALIGNMENT :][:BYTES]
    rank = len(shape)
    longs, ints = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    strides = list(itertools.accumulate(reversed(shape[:-1]), operator.mul, initial=pitch * itemsize))[:-1]
    spans = list(map(operator.mul, box, steps))
    status = driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(encoded.ctypes.data),
        *(_TYPE_OF_SIZE[itemsize], rank, ctypes.c_void_p(pointer)),
        *(longs(*reversed(shape)), longs(*strides), ints(*reversed(spans)), ints(*reversed(steps))),
        *(0, (0, *SWIZZLES).index(swizzle), _L2_PROMOTION_128_BYTES, 0),  # no interleave; zeros outside
    )
    if status:
        raise RuntimeError(f"the driver refused a tensor map of shape {shape} and box {box} (error {status})")
    if driver_version() <= _LAST_FAULTY_DRIVER and math.prod(shape[:-1]) * pitch * itemsize < _LARGE_BYTES:
        encoded[_LARGE_BIT // 8] &= 0xFF ^ (1 << _LARGE_BIT % 8)
    return encoded.tobytes()

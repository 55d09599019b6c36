"""CUDA's driver, for the calls that CuPy has no binding for."""

import ctypes
import functools
import sys


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

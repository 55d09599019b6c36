"""Builds the emitted text with the host's C++ compiler and runs it, which tests the printer with no GPU."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...codegen.cuda import print_cuda
from ...errors import ArgumentError
from ...ir.expr import Buffer
from ...ir.hardware import BULK_RANK
from ...ir.index import Size
from ...ir.program import Program
from ...ir.stmt import Barrier, Mma, Shuffle, TensorMap, walk
from .machine import grid_of
from .memory import SimulationFault

_SHIM = Path(__file__).with_name("shim.h")
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-fvisibility=hidden")
_STACK_BYTES = 128 << 10  # of each thread
_EXPORT = 'extern "C" __attribute__((visibility("default")))'


def find_compiler() -> str | None:
    return next(filter(None, map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))), None)


class HostProgram:
    def __init__(self, program: Program) -> None:
        self._program, self._lock = program, threading.Lock()  # the shim's fibers are static
        source = print_cuda(program)
        text = re.sub(r"extern __shared__ __align__\(\d+\) char arena\[\];", "", source.text)
        for helper in source.ptx:
            text = text.replace(helper, "")
        for n, (launch, name) in enumerate(zip(program.launches, source.kernels)):
            barriers = int(any(isinstance(stmt, Barrier | Shuffle | Mma) for stmt in walk(launch.body)))
            text += f"""{_EXPORT} bool __launch{n}(void** __values, unsigned* __grid, char* __stacks) {{
                auto __body = [](void** __each) {{ __shim::call({name}, __each); }};
                return __shim::launch(__body, __values, __grid, {launch.threads}, {barriers}, __stacks, {_STACK_BYTES});
            }}\n"""
        self._symbols = {name: f"__symbol{n}" for n, name in enumerate(source.symbols)}
        text += "".join(f"{_EXPORT} void* const {self._symbols[k]} = &{v};\n" for k, v in source.symbols.items())
        self._library = _build(text)
        # ctypes never unloads a library.
        weakref.finalize(self, ctypes.CDLL(None).dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def run(self, arrays: Mapping[str, NDArray[Any]], sizes: Mapping[Size, int], ready: Collection[str]) -> None:
        def argument(item: TensorMap | Buffer | Size) -> NDArray[Any]:
            if isinstance(item, Size):
                return np.array(sizes[item], np.int64 if self._program.wide else np.int32)
            if isinstance(item, Buffer):
                array = arrays[item.name]
                return np.array(array.ctypes.data, np.uint64) if item.space == "global" else array
            array, padding = arrays[item.buffer.name], [0] * (BULK_RANK - len(item.box))
            *shape, pitch = (extent.evaluate(sizes) for extent in (*item.shape, self._program.pitch(item)))
            each = (number for numbers in (shape, item.box, item.steps) for number in (*numbers, *padding))
            return np.array([array.ctypes.data, array.itemsize, item.swizzle, pitch, *each], np.int64)

        with self._lock:
            for name, symbol in self._symbols.items():
                place = ctypes.c_void_p.in_dll(self._library, symbol)
                ctypes.memmove(place, arrays[name].ctypes.data, arrays[name].nbytes)
            for number in self._program.live(sizes, ready):
                launch = self._program.launches[number]
                values = [argument(item) for item in launch.parameters]
                pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                self._launch(number, pointers, grid_of(launch, sizes))

    def _launch(self, number: int, pointers: Any, grid: tuple[int, ...]) -> None:
        launch, function = self._program.launches[number], self._library[f"__launch{number}"]
        with mmap.mmap(-1, launch.threads * _STACK_BYTES, mmap.MAP_PRIVATE) as stacks:
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(stacks)))
            if not function(pointers, (ctypes.c_uint * 3)(*grid), start) & 0xFF:
                raise SimulationFault("divergent barrier", launch.output.name, "some threads end without it")


def _build(text: str) -> ctypes.CDLL:
    if (compiler := find_compiler()) is None:
        raise ArgumentError('device="host" needs a C++ compiler; install g++, set CXX, or use device="simulator"')
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "kernels.so")
        command = [compiler, *_FLAGS, "-include", str(_SHIM), "-x", "c++", "-", "-o", library]
        built = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if built.returncode:
            raise RuntimeError(f"{compiler} could not build the generated code:\n{built.stderr}")
        return ctypes.CDLL(library)

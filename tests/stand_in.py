"""A pytest plugin that stands in for CuPy and CUDA's driver, so that the runtime's own logic can run with no GPU.

Kernels are the host build, called with the parameters that the runtime packed. Work is done as it is queued, so this
says nothing of streams, and nothing of speed. CALLS counts what the driver was asked.
"""

import contextlib
import ctypes
import struct
import sys
import time
import weakref
from collections import Counter
from types import ModuleType, SimpleNamespace

import numpy as np

from schedconv.hardware import BULK_RANK
from schedconv.ir.stmt import TensorMap
from schedconv.simulator.host import HostProgram

CALLS, LIVE = Counter(), Counter()
THINGS = [None]  # that handles stand for


def handle(thing):
    THINGS.append(thing)
    return len(THINGS) - 1


class Array:
    def __init__(self, shape, dtype, cells=None):
        if cells is None:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            room = np.full(size + 512, 0xFF, "uint8")
            cells = np.ndarray(shape, dtype, room, -room.ctypes.data % 512)
            LIVE["bytes"] += size
            weakref.finalize(room, LIVE.subtract, bytes=size)
        self.cells, self.data = cells, SimpleNamespace(ptr=cells.ctypes.data, device_id=0)
        self._c_contiguous = cells.flags.c_contiguous

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "nbytes", "itemsize", "ndim", "size", "tolist"):
            return getattr(self.cells, name)
        raise AttributeError(name)

    def __getitem__(self, key):
        return Array(None, None, self.cells[key])

    def __setitem__(self, key, value):
        self.cells[key] = getattr(value, "cells", value)

    @property
    def __cuda_array_interface__(self):
        return self.cells.__array_interface__

    def get(self):
        return self.cells.copy()

    def copy(self, order="C"):
        return asarray(self.cells)


def asarray(cells, dtype=None):
    if isinstance(cells, Array):
        return cells
    array = Array((cells := np.asarray(cells, dtype)).shape, cells.dtype)
    array[...] = cells
    return array


class Idle(contextlib.nullcontext):
    """A device, a stream or an event."""

    id, ptr, done, compute_capability = 0, 0, True, "90"

    def __init__(self, *_, **__):
        super().__init__(self)
        self.attributes = {"MultiProcessorCount": 2, "MemoryClockRate": 1e6, "GlobalMemoryBusWidth": 64}
        self.attributes["ClockRate"] = 1e6

    def record(self, stream=None):
        self.time = time.perf_counter()

    def is_capturing(self):
        return False

    def synchronize(self, *_):
        pass

    wait_event = synchronize


class Module:
    host = source = program = None  # of the program that is being loaded

    def load(self, code):
        self.text = code.decode()

    def get_function(self, name):
        assert f"\n{name}(" in self.text
        number = self.source.kernels.index(name)
        return SimpleNamespace(ptr=handle((self.host, self.program, number)))

    def get_global_var(self, symbol):
        name = next(name for name, each in self.source.symbols.items() if each == symbol)
        return ctypes.c_void_p.in_dll(self.host._library, self.host._symbols[name]).value


def queued(function, shape, table):
    """A launch with its own copy of the parameters, as the driver takes one."""
    host, program, number = THINGS[function]
    launch, values = program.launches[number], []
    assert tuple(shape[3:]) == (launch.threads, 1, 1, launch.dynamic_bytes)
    for item, address in zip(launch.parameters, (ctypes.c_void_p * len(launch.parameters)).from_address(table)):
        data = ctypes.string_at(address, struct.calcsize("=" + runtime._format(item, program.wide)))
        data = THINGS[int.from_bytes(data[:8], "little")] if isinstance(item, TensorMap) else data
        values.append(ctypes.create_string_buffer(data))
    pointers, grid = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), (ctypes.c_uint * 3)(*shape[:3])

    def run(_keep=values):
        with host._lock:
            assert host._library[f"__launch{number}"](pointers, grid) & 0xFF

    return run


def launch_kernel(function, *rest):
    CALLS["launchKernel"] += 1
    queued(function, rest[:7], rest[8])()


class Driver:
    def __getattr__(self, name):
        def call(*arguments):
            CALLS[name] += 1
            getattr(self, f"_{name}")(*(getattr(each, "_obj", each) for each in arguments))
            return 0

        return call

    def _cuTensorMapEncodeTiled(self, out, kind, rank, pointer, shape, strides, spans, steps, _, swizzle, *rest):
        assert pointer.value % 16 == 0 and all(stride % 16 == 0 for stride in strides[: rank - 1])
        box, padding = [span // step for span, step in zip(spans, steps)], [0] * (BULK_RANK - rank)
        each = (n for numbers in (shape, box, steps) for n in (*list(numbers)[::-1], *padding))
        made = np.int64([pointer.value, {0: 1, 1: 2, 2: 4, 4: 8}[kind], (0, 32, 64, 128)[swizzle], *each])
        ctypes.c_int64.from_address(out.value).value = handle(made.tobytes())

    def _cuGraphCreate(self, out, flags):
        out.value = handle({})

    def _cuGraphAddKernelNode_v2(self, out, graph, behind, count, node):
        nodes = THINGS[graph.value]
        assert [behind.value for _ in range(count.value)] == list(nodes)[-1:], "each node must wait for the last"
        out.value = handle("node")
        nodes[out.value] = self._node(node)

    def _node(self, node):
        function, *shape, table, extra, kernel, context = struct.unpack("P7I4P", bytes(node))
        assert not (extra or kernel or context)
        return queued(function, shape, table)

    def _cuGraphInstantiateWithFlags(self, out, graph, flags):
        out.value = handle(dict(THINGS[graph.value]))

    def _cuGraphExecKernelNodeSetParams_v2(self, executable, handle, node):
        assert handle.value in THINGS[executable.value]
        THINGS[executable.value][handle.value] = self._node(node)

    def _cuGraphLaunch(self, executable, stream):
        for run in THINGS[executable.value].values():
            run()

    def _cuGraphDestroy(self, graph):
        THINGS[graph.value] = None

    _cuGraphExecDestroy = _cuGraphDestroy


def module(name, **contents):
    made = sys.modules[name] = ModuleType(name)
    vars(made).update(contents)
    return made


def nothing(*_):
    return 0


Idle.null = Idle()
cuda = module(
    "cupy.cuda",
    **dict.fromkeys(("Device", "Stream", "Event", "using_allocator"), Idle),
    Module=Module,
    get_current_stream=lambda *_: Idle.null,
    get_elapsed_time=lambda start, end: (end.time - start.time) * 1e3,
    driver=SimpleNamespace(
        launchKernel=launch_kernel, funcSetAttribute=nothing, occupancyMaxActiveBlocksPerMultiprocessor=nothing
    ),
    runtime=SimpleNamespace(
        **dict.fromkeys(("getDevice", "setDevice", "memcpyDeviceToDevice", "memcpyHostToDevice"), nothing),
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"stand-in"},
        memcpyAsync=lambda to, source, size, *_: ctypes.memmove(to, source, size),
    ),
    nvrtc=SimpleNamespace(
        **dict.fromkeys(("compileProgram", "destroyProgram"), nothing),
        getVersion=lambda: (0, 0),
        getSupportedArchs=tuple,
        createProgram=lambda source, *_: source,
        getCUBIN=str.encode,
    ),
)
module("cupy", cuda=cuda, ndarray=Array, asarray=asarray, empty=Array, RawKernel=lambda *_: nothing, STAND_IN=True)

from schedconv.runtime import graph, tensor_map  # noqa: E402
from schedconv.runtime import launch as runtime  # noqa: E402

graph.driver = tensor_map.driver = Driver
load = runtime.Module.__init__


def load_on_the_host(self, program, source, wanted):
    Module.host, Module.source, Module.program = HostProgram(program), source, program
    load(self, program, source, wanted)


runtime.Module.__init__ = load_on_the_host

"""A pytest plugin that stands in for CuPy and CUDA's driver, so that the runtime's own logic can run with no GPU.

Kernels are the host build, called with the parameters that the runtime packed. Work is done as it is queued, unless it
is captured, so this says nothing of the order of streams, or of speed. It holds streams, events and code to their GPU.
CALLS counts what the driver was asked, and MACHINE is for tests to change.
"""

import contextlib
import ctypes
import struct
import sys
import threading
import time
import weakref
from collections import Counter, defaultdict
from dataclasses import astuple, dataclass
from types import ModuleType, SimpleNamespace

import numpy as np

from schedconv.ir.hardware import BULK_RANK
from schedconv.ir.stmt import TensorMap
from schedconv.runtime.simulator.host import HostProgram

CALLS, LIVE = Counter(), Counter()
THINGS = [None]  # that handles stand for
CAPTURES = {}  # the work that each capturing stream has been given
POOL = defaultdict(list)  # freed memory, by size, which is given out again as a real pool's is
H100 = {"capability": 90, "MultiProcessorCount": 2, "MaxSharedMemoryPerBlockOptin": 227 << 10}
H100 |= {"MemoryClockRate": 1e6, "GlobalMemoryBusWidth": 64, "ClockRate": 1e6}
MACHINE = SimpleNamespace(gpus=[H100, H100], current=0, driver=13000, pinned=(), busy=False)


def handle(thing):
    THINGS.append(thing)
    return len(THINGS) - 1


class Array:
    def __init__(self, shape, dtype, elements=None, gpu=None):
        if elements is None:
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            memory = POOL[size].pop() if POOL[size] else bytearray(size + 512)
            (room := np.frombuffer(memory, "uint8"))[...] = 0xFF
            elements = np.ndarray(shape, dtype, room, -room.ctypes.data % 512)
            LIVE["bytes"] += size
            weakref.finalize(room, LIVE.subtract, bytes=size)
            weakref.finalize(room, POOL[size].append, memory)
        self.elements = elements
        self.data = SimpleNamespace(ptr=elements.ctypes.data, device_id=MACHINE.current if gpu is None else gpu)
        self._c_contiguous = elements.flags.c_contiguous

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "nbytes", "itemsize", "ndim", "size", "tolist"):
            return getattr(self.elements, name)
        raise AttributeError(name)

    def __getitem__(self, key):
        return Array(None, None, self.elements[key], self.data.device_id)

    def __setitem__(self, key, value):
        self.elements[key] = getattr(value, "elements", value)

    @property
    def __cuda_array_interface__(self):
        return self.elements.__array_interface__

    def get(self):
        return self.elements.copy()

    def copy(self, order="C"):
        return asarray(self.elements)


def asarray(elements, dtype=None):
    if isinstance(elements, Array):
        return elements
    array = Array((elements := np.asarray(elements, dtype)).shape, elements.dtype)
    array[...] = elements
    return array


class Device:
    def __init__(self, gpu=None):
        self.id = MACHINE.current if gpu is None else gpu
        self.attributes = MACHINE.gpus[self.id]

    def __enter__(self):
        self.before, MACHINE.current = MACHINE.current, self.id
        return self

    def __exit__(self, *_):
        MACHINE.current = self.before


class Streams(threading.local):
    """Those that were made current on each GPU."""

    def __init__(self):
        self.on = defaultdict(lambda: [Stream.null])


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device_id = handle(self), MACHINE.current

    @staticmethod
    def from_external(other):
        """CuPy cannot tell its GPU, and takes the current one."""
        stream = Stream()
        stream.ptr = other.__cuda_stream__()[1]
        return stream

    def __enter__(self):
        assert self.device_id in (-1, MACHINE.current), "the stream is not of the current GPU"
        STREAMS.on[MACHINE.current].append(self)
        return self

    def __exit__(self, *_):
        assert STREAMS.on[MACHINE.current].pop() is self

    def is_capturing(self):
        return self.ptr in CAPTURES

    def begin_capture(self):
        CAPTURES[self.ptr] = []

    def end_capture(self):
        work = CAPTURES.pop(self.ptr)
        return SimpleNamespace(launch=lambda stream: [each() for each in work])

    def synchronize(self, *_):
        pass

    wait_event = synchronize


def queue(work, stream):
    CAPTURES[stream].append(work) if stream in CAPTURES else work()


def gpu_of(stream):
    return THINGS[stream].device_id if stream else MACHINE.current


class Event:
    def __init__(self, disable_timing=False):
        self.gpu = MACHINE.current

    @property
    def done(self):
        return not MACHINE.busy

    def record(self, stream=None):
        assert self.gpu == gpu_of(stream and stream.ptr), "the event is not of the stream's GPU"
        self.time = time.perf_counter()

    def synchronize(self):
        pass


def is_pinned(address):
    return any(0 <= address - array.ctypes.data < array.nbytes for array in MACHINE.pinned)


def copy_async(to, source, size, kind, stream):
    """Pinned memory is read later, when it may hold anything."""
    queue(lambda: ctypes.memset(to, 0xFF, size) if is_pinned(source) else ctypes.memmove(to, source, size), stream)


class Module:
    host = source = program = None  # of the program that is being loaded

    def load(self, code):
        self.text = code.decode()

    def get_function(self, name):
        assert f"\n{name}(" in self.text
        equal = [number for number, text in self.source.nameless.items() if self.text.startswith(text)]
        number = equal[0] if equal else self.source.kernels.index(name)
        return SimpleNamespace(ptr=handle((self.host, self.program, number, MACHINE.current)))

    def get_global_var(self, symbol):
        name = next(name for name, each in self.source.symbols.items() if each == symbol)
        return ctypes.c_void_p.in_dll(self.host._library, self.host._symbols[name]).value


def queued(function, shape, table):
    """A launch with its own copy of the parameters, as the driver takes one."""
    host, program, number, gpu = THINGS[function]
    assert gpu == MACHINE.current, "the code is not loaded on the current GPU"
    launch, values = program.launches[number], []
    assert tuple(shape[3:]) == (launch.threads, 1, 1, launch.dynamic_bytes)
    for item, address in zip(launch.parameters, (ctypes.c_void_p * len(launch.parameters)).from_address(table)):
        data = ctypes.string_at(address, struct.calcsize("=" + step._format(item, program.wide)))
        data = THINGS[int.from_bytes(data[:8], "little")] if isinstance(item, TensorMap) else data
        values.append(ctypes.create_string_buffer(data))
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))

    def run(_keep=values):
        with host._lock:
            host._launch(number, pointers, shape[:3])

    return run


def launch_kernel(function, *rest):
    CALLS["launchKernel"] += 1
    CALLS["launch on", MACHINE.current, rest[7]] += 1
    assert gpu_of(rest[7]) == MACHINE.current, "the stream is not of the current GPU"
    queue(queued(function, rest[:7], rest[8]), rest[7])


class Driver:
    """The library that ctypes loads."""

    def __getattr__(self, name):
        def call(*arguments):
            CALLS[name] += 1
            getattr(self, f"_{name}")(*(getattr(each, "_obj", each) for each in arguments))
            return 0

        return call

    def _cuDriverGetVersion(self, out):
        out.value = MACHINE.driver

    def _cuTensorMapEncodeTiled(self, out, kind, rank, pointer, shape, strides, spans, steps, _, swizzle, *rest):
        assert pointer.value % 16 == 0 and all(stride % 16 == 0 for stride in strides[: rank - 1])
        box, padding = [span // step for span, step in zip(spans, steps)], [0] * (BULK_RANK - rank)
        each = (n for numbers in (shape, box, steps) for n in (*list(numbers)[::-1], *padding))
        size = {0: 1, 1: 2, 2: 4, 4: 8}[kind]
        pitch = strides[0] // size if rank > 1 else shape[0]
        made = np.int64([pointer.value, size, (0, 32, 64, 128)[swizzle], pitch, *each])
        ctypes.memset(out.value, 0xFF, 128)
        ctypes.c_int64.from_address(out.value).value = handle(made.tobytes())


@dataclass(slots=True)
class NodeParameters:
    func: int = 0
    gridDimX: int = 0
    gridDimY: int = 0
    gridDimZ: int = 0
    blockDimX: int = 0
    blockDimY: int = 0
    blockDimZ: int = 0
    sharedMemBytes: int = 0
    kernelParams: int = 0

    def queued(self):
        function, *shape, table = astuple(self)
        return queued(function, shape, table)


def add_node(graph, behind, count, parameters):
    nodes = THINGS[graph]
    nodes[node := handle(behind[:count])] = parameters.queued()
    return 0, node


def add_edges(graph, before, after, edges, count):
    THINGS[after[0]] += before
    return (0,)


def instantiate(graph, flags):
    nodes = list(THINGS[graph])
    assert [THINGS[node] for node in nodes[1:]] == [[node] for node in nodes[:-1]], "each node must wait for the last"
    return 0, handle(dict(THINGS[graph]))


def launch_early(config, function, table, extra):
    shape = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
    launch_kernel(function, *shape, config.sharedMemBytes, config.hStream, table, extra)
    return (0,)


def rewrite_node(executable, node, parameters):
    assert node in THINGS[executable]
    THINGS[executable][node] = parameters.queued()
    return (0,)


def launch_graph(executable, stream):
    assert stream not in CAPTURES, "a graph cannot be launched into a capture"
    for run in THINGS[executable].values():
        run()
    return (0,)


def destroy(thing):
    THINGS[thing] = None
    return (0,)


def module(name, **contents):
    made = sys.modules[name] = ModuleType(name)
    vars(made).update(contents)
    return made


def nothing(*_):
    return 0


Stream.null = Stream()
Stream.null.ptr, Stream.null.device_id = 0, -1
STREAMS = Streams()
cuda = module(
    "cupy.cuda",
    Device=Device,
    Stream=Stream,
    Event=Event,
    PinnedMemory=lambda size, flags: bytearray(size),
    PinnedMemoryPointer=lambda memory, offset: memory,
    using_allocator=contextlib.nullcontext,
    Module=Module,
    get_current_stream=lambda gpu=None: STREAMS.on[MACHINE.current if gpu is None else gpu][-1],
    get_elapsed_time=lambda start, end: (end.time - start.time) * 1e3,
    driver=SimpleNamespace(
        get_build_version=lambda: 12090,
        launchKernel=launch_kernel,
        funcSetAttribute=nothing,
        occupancyMaxActiveBlocksPerMultiprocessor=nothing,
    ),
    runtime=SimpleNamespace(
        **dict.fromkeys(("setDevice", "memcpyDeviceToDevice", "memcpyHostToDevice", "memcpyDeviceToHost"), nothing),
        hostAllocPortable=1,
        getDevice=lambda: MACHINE.current,
        getDeviceCount=lambda: len(MACHINE.gpus),
        deviceGetAttribute=lambda which, gpu: divmod(MACHINE.gpus[gpu]["capability"], 10)[which - 75],
        memoryTypeUnregistered=0,
        pointerGetAttributes=lambda address: SimpleNamespace(type=int(is_pinned(address))),
        getDeviceProperties=lambda _: {"name": b"stand-in"},
        memcpyAsync=copy_async,
        streamIsCapturing=CAPTURES.__contains__,
    ),
    nvrtc=SimpleNamespace(
        **dict.fromkeys(("destroyProgram", "getProgramLog"), nothing),
        compileProgram=lambda _, options: CALLS.update(options[:1]),
        getVersion=lambda: (99, 0),
        getSupportedArchs=lambda: (75, 80, 86, 89, 90, 100, 101, 120),
        createProgram=lambda source, *_: source,
        getCUBIN=str.encode,
        getPTX=str.encode,
    ),
)
module("cupy", cuda=cuda, ndarray=Array, asarray=asarray, empty=Array, RawKernel=lambda *_: nothing, STAND_IN=True)
sys.modules["cupy"].__version__ = "14.2.0"
bindings = module(
    "cuda.bindings.driver",
    CUDA_KERNEL_NODE_PARAMS=NodeParameters,
    cuGraphCreate=lambda flags: (0, handle({})),
    cuGraphAddKernelNode=add_node,
    cuGraphInstantiate=instantiate,
    cuGraphAddDependencies=add_edges,
    cuLaunchKernelEx=launch_early,
    CUlaunchConfig=SimpleNamespace,
    CUgraphEdgeData=SimpleNamespace,
    CUlaunchAttribute=lambda: SimpleNamespace(value=SimpleNamespace()),
    CUlaunchAttributeID=SimpleNamespace(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION=6),
    CUgraphDependencyType=SimpleNamespace(CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC=SimpleNamespace(value=1)),
    CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC=1,
    cuGraphExecKernelNodeSetParams=rewrite_node,
    cuGraphLaunch=launch_graph,
    cuGraphDestroy=destroy,
    cuGraphExecDestroy=destroy,
)
module("cuda.bindings", driver=bindings)

from schedconv.runtime.cuda import driver, step, tensor_map  # noqa: E402
from schedconv.runtime.cuda import launch as runtime  # noqa: E402

driver.driver = tensor_map.driver = Driver
load = runtime.Module.__init__


def load_on_the_host(self, program, source, wanted):
    Module.host, Module.source, Module.program = HostProgram(program), source, program
    load(self, program, source, wanted)


runtime.Module.__init__ = load_on_the_host

"""Calls a program on the CPU. All its kernels run in one call into C."""

import ctypes
import math
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...analysis.tasks import statements_run
from ...codegen.c import arguments
from ...codegen.names import NAMELESS
from ...codegen.variants import Variants
from ...ir.expr import Buffer, DType
from ...ir.hardware import CACHE_LINE, KB
from ...ir.index import Size
from ...ir.program import Call, Program
from ...lang.algorithm.arguments import host_array
from ...lang.algorithm.shapes import by_name, given_sizes, shape_of
from ...lower.arena import plan_arena
from ..building import build_all, started
from ..outputs import HostResults, refuse_stream
from ..recent import Recent
from .compiler import compiler, load
from .pool import POOL, Step, runner

_STATEMENTS_OF_A_THREAD = 40_000  # that take longer than it does to wake one
_STATEMENTS_OF_A_SHARE = 4_000  # that are worth handing to a thread that is awake
_MOST_PLANS = 64
_ALIGNED_BYTES = 32 * KB  # from which it pays to start a result on a cache line
_MOST_SPARE_BYTES = 8 * KB * KB
_SAMPLES = 5
_SPARE: list["Held"] = []  # the working memory of the last call, so that the next need not have its pages mapped


class Held(np.ndarray):
    """An array that starts on a cache line, and knows its address, which NumPy is slow to tell."""

    address: int

    def to_host(self) -> NDArray[Any]:
        return self.view(np.ndarray)


def aligned(shape: Sequence[int], dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_BYTES:
        return np.empty(shape, dtype)
    block = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE)


def _held(shape: Sequence[int], dtype: DType) -> Held:
    block = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    array = Held(shape, dtype, block, -block.ctypes.data % CACHE_LINE)
    array.address = array.ctypes.data
    return array


def build_kernels(variants: Variants, program: Program, numbers: Sequence[int]) -> list[bytes]:
    """The library of each of these launches."""
    texts = [variants.source(program).nameless[number] for number in numbers]
    return list(map(build_all(texts, compiler().build).__getitem__, texts))


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


class _Plan:
    """All of a call that follows from the shapes, and from which inputs are bound."""

    def __init__(self, program: Program, sizes: Mapping[Size, int], ready: Collection[str], kernels: list[Any]) -> None:
        launches = [program.launches[number] for number in program.live(sizes, ready)]
        buffers, _ = arguments(program)
        places = {buffer: n for n, buffer in enumerate(buffers)}
        self._kernels = kernels
        self.steps = (Step * len(launches))()
        work = [int(statements_run(launch, sizes)) for launch in launches]
        awake = sum(work) // _STATEMENTS_OF_A_THREAD
        for step, launch, kernel, own in zip(self.steps, launches, kernels, work):
            step.kernel, step.tasks = ctypes.cast(kernel, ctypes.c_void_p), launch.grid[0].evaluate(sizes)
            step.threads = max(min(awake, own // _STATEMENTS_OF_A_SHARE, step.tasks), 1)
            step.count, step.places = len(launch.arrays), _integers([places[array] for array in launch.arrays])
            step.sizes = _integers([sizes[item] for item in launch.parameters if isinstance(item, Size)])
        self.threads = max((step.threads for step in self.steps), default=1)
        self.scratch = max((launch.shared_bytes for launch in launches), default=0)
        self.shapes = [shape_of(output, sizes) for output in program.outputs]
        self.pointers = ctypes.c_void_p * len(buffers)
        arena = plan_arena(program, sizes, ready)
        self.temporaries = [(each.name, arena.offsets.get(each.name)) for each in program.temporaries]
        self.arena, self.run = arena.nbytes, runner()


class CpuRunner:
    def __init__(self, variants: Variants) -> None:
        self._variants, self._pipeline = variants, variants.pipeline
        self._plans: Recent[_Plan] = Recent(_MOST_PLANS)
        self._kernels: dict[tuple[Program, tuple[int, ...]], list[Any]] = {}
        self._spare, self._most_spare = _SPARE, float(_MOST_SPARE_BYTES)

    def keep(self, value: Any, buffer: Buffer, unread: bool = False) -> Held:
        array = host_array(value, buffer)
        (held := _held(array.shape, buffer.dtype))[...] = array
        return held

    def expect_repeats(self) -> None:
        self._spare, self._most_spare = [], math.inf

    def __call__(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any) -> Any:
        return self._call(inputs, kept, out, stream, sizes, None)

    def time_launches(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], sizes: Any) -> list[float]:
        samples: list[list[float]] = [[] for _ in range(_SAMPLES)]
        for times in samples:
            self._call(inputs, kept, None, None, sizes, times)
        return [min(each) for each in zip(*samples)]

    def _call(
        self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any, times: Any
    ) -> Any:
        """Makes a call. With `times`, the kernels run one by one, and each adds its time to that list."""
        if stream is not None:
            refuse_stream()
        pipeline = self._pipeline
        arrays = [kept[b.name] if b.name in kept else host_array(inputs[b.name], b) for b in pipeline.inputs]
        told = None if sizes is None else tuple(by_name(given_sizes(pipeline, sizes)).items())
        key = told, *kept, *[array.shape for array in arrays]
        plan = self._plans.peek(key) or self._plans.add(key, self._plan(arrays, kept, sizes))
        results = HostResults(pipeline, plan.shapes, out, arrays, aligned)
        threads = POOL.grown(min(plan.threads, POOL.threads)) if plan.threads > 1 else 1
        memory = self._memory(plan.arena + threads * plan.scratch)
        pointers = plan.pointers(
            *[array.address if type(array) is Held else array.ctypes.data for array in arrays + results.arrays],
            *[kept[name].address if at is None else memory.address + at for name, at in plan.temporaries],
        )
        rest = pointers, memory.address + plan.arena, plan.scratch, threads
        if times is None:
            plan.run(POOL.address, plan.steps, len(plan.steps), *rest)
        for step in () if times is None else plan.steps:
            start = time.perf_counter()
            plan.run(POOL.address, ctypes.addressof(step), 1, *rest)
            times.append((time.perf_counter() - start) * 1e6)
        if memory.size <= self._most_spare:
            self._spare[:] = [memory]
        return results.delivered(inputs.values())

    def _memory(self, size: int) -> Held:
        try:
            if (memory := self._spare.pop()).size >= size:
                return memory
        except IndexError:  # another thread has it
            pass
        return _held((size,), np.dtype("uint8"))

    def _plan(self, arrays: Sequence[NDArray[Any]], kept: Mapping[str, Any], given: Any) -> _Plan:
        sizes = self._variants.sizes({b.name: array.shape for b, array in zip(self._pipeline.inputs, arrays)}, given)
        program = self._variants.program(Call(sizes, {}, frozenset()))
        if (key := (program, live := tuple(program.live(sizes, kept)))) not in self._kernels:
            with ThreadPoolExecutor(1) as beside:
                started(beside, runner)  # the pool's own library
                codes = build_kernels(self._variants, program, live)
            loaded = {code: load(code)[NAMELESS] for code in set(codes)}
            self._kernels[key] = [loaded[code] for code in codes]
        return _Plan(program, sizes, kept, self._kernels[key])

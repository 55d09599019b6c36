"""Runs some nodes of an FX graph as one kernel, compiled for the tensors that its calls bring."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

import schedconv as sc

from ....ir import expr as ir
from ....ir.hardware import VECTOR_BYTES
from ....ir.index import Index, Size, index, product
from ....lang.algorithm.pipeline import pipeline_of
from ....lang.algorithm.shapes import by_name
from ....lang.arrays import to_host, torch_type
from ....runtime.dask.parcels import COMPILING
from ....runtime.recent import Recent
from ...graph.builder import Builder
from ...graph.editing import edited
from ...graph.model import Declared, Model
from ...graph.shapes import Order, Shape, planar, strides_of
from ...graph.translate import Translation, translate
from ...graph.values import Open, Stored, Value, shape_of
from ...kernel_cache import used, watching
from .frozen import Frozen, marks_of
from .layout import dense_order, is_traced_dense, traced_order, traced_value
from .operators import ATEN
from .reading import declared_shape, dtype_of, example, is_number, read_node
from .settings import Settings

_MOST_CALLS, _MOST_VARIANTS = 256, 16
_NEAR = 4  # times the product of the open sizes, either way, within which calls share a schedule
_pointer = torch.Tensor.data_ptr


class Output(NamedTuple):
    node: Any
    order: Order | None  # None where only our own kernels read it, so that it may lie in any order and a narrower type


class _Placed(NamedTuple):
    """An output, as a view of all of a Func."""

    func: sc.Func
    shape: Shape
    strides: Shape


@dataclass(frozen=True, eq=False)
class _Variant:
    key: Hashable  # how the inputs lie, the device, and which weights are frozen
    made: Translation
    kernel: sc.Kernel
    funcs: tuple[sc.Func, ...]
    frozen: Frozen | None
    scale: int  # the product of the sizes that it was scheduled for

    def suits(self, sizes: Mapping[Size, int]) -> bool:
        is_near = self.scale <= _NEAR * math.prod(sizes.values()) <= _NEAR**2 * self.scale
        return is_near and self.made.build.sizes.serves(sizes)


class Segment:
    def __init__(
        self,
        nodes: Sequence[Any],
        inputs: Sequence[Any],
        sources: Mapping[str, tuple[Any, int | None]],
        outputs: Sequence[Output],
        static: Collection[Any],
        frozen: Collection[Any],
        backward: bool,
        settings: Settings,
    ) -> None:
        """Raises a `NodeError` for a node that cannot be written. Dynamo guards the strides of `static` inputs."""
        self.inputs, self.sources, self.outputs = inputs, sources, outputs
        self._backward, self._settings = backward, settings
        self._nodes = tuple(read_node(node, backward) for node in nodes if node.target is not operator.getitem)
        self._frozen = [n for n, node in enumerate(inputs) if node in frozen]
        self._varying = [n for n, node in enumerate(inputs) if node not in static]
        self._device = example(outputs[0].node).device
        on_gpu, live = self._device.type == "cuda", (n for n in range(len(inputs)) if n not in self._frozen)
        self._numbers = [n for n in live if on_gpu and is_number(example(inputs[n]))]
        self._variants: list[_Variant] = []
        self._calls: Recent[_Call] = Recent(_MOST_CALLS)
        examples = list(map(example, inputs))
        lies = [(traced_order(each) if is_traced_dense(each) else planar(each.ndim), each.dtype) for each in examples]
        lengths = (example(node) if d is None else example(node).shape[d] for node, d in sources.values())
        sizes = self._sizes([[*map(traced_value, each.shape)] for each in examples], map(traced_value, lengths))
        self._traced = lies, self._translated(lies, sizes, {})

        self.funcs = self._traced[1].build.funcs.keys()

        # FX takes a function's name from its code, and calls it as it is.
        self.run = functools.wraps(lambda: None)(lambda tensors, sizes: self(tensors, sizes))
        self.run.__name__ = self.run.__qualname__ = "kernel"

    def __call__(self, tensors: list[Any], lengths: tuple[int, ...]) -> list[Any]:
        for n in self._numbers:  # a fill, unlike a copy, neither waits nor keeps a graph from being captured
            tensors[n] = torch.full_like(tensors[n], tensors[n].item(), device=self._device)
        watchers = watching()
        if not self._backward:
            self._settings.watching = watchers
        elif not watchers.lists:
            watchers = self._settings.watching
        key: tuple[Any, ...] = (
            lengths,
            watchers.device,
            *[(t.stride(), t.dtype) for t in map(tensors.__getitem__, self._varying)],
        )
        if self._frozen:
            key += (marks_of(self._weights(tensors)),)
            if any(each.frozen and each.frozen.is_stale for each in self._variants):
                self._variants = [each for each in self._variants if each.frozen and not each.frozen.is_stale]
                self._calls = Recent(_MOST_CALLS)
        call = self._calls.peek(key) or self._calls.add(key, self._prepared(tensors, lengths, watchers.device))
        used(call.variant.kernel, watchers)
        return call(tensors)

    def _weights(self, tensors: Sequence[Any]) -> list[Any]:
        return list(map(tensors.__getitem__, self._frozen))

    def _sizes(self, shapes: Sequence[Sequence[int]], lengths: Any) -> dict[Size, int]:
        declared = (declared_shape(example(node).shape, node.name) for node in self.inputs)
        own = {n.atom: m for pair in zip(declared, shapes) for n, m in zip(*pair) if isinstance(n.atom, Size)}
        return own | dict(zip(map(Size, self.sources), lengths))

    def _prepared(self, tensors: Sequence[Any], lengths: Sequence[int], device: Any) -> "_Call":
        orders = [dense_order(each.shape, each.stride()) for each in tensors]
        lies = [(order or planar(each.ndim), each.dtype) for order, each in zip(orders, tensors)]
        sizes = self._sizes([each.shape for each in tensors], lengths)
        key = tuple(lies), device, marks_of(self._weights(tensors))
        with COMPILING, torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            fitting = (each for each in self._variants if each.key == key and each.suits(sizes))
            if (variant := next(fitting, None)) is None:
                self._variants.append(variant := self._compiled(key, lies, sizes, tensors, device))
                if len(self._variants) > (2 if self._frozen else _MOST_VARIANTS):
                    self._variants.pop(0)
                    self._calls = Recent(_MOST_CALLS)
            loose = [n for n, order in enumerate(orders) if order is None]
            return _Call(variant, self._places(variant), loose, lies, sizes, self._device)

    def _places(self, variant: _Variant) -> dict[str, int]:
        """The number among the tensors of each input that the kernel reads."""
        live = [n for n in range(len(self.inputs)) if n not in self._frozen]
        return {each.name: n for each, n in zip(variant.made.inputs, live) if each.name in variant.kernel._unbound}

    def _compiled(
        self, key: Hashable, lies: Any, sizes: Mapping[Size, int], tensors: Sequence[Any], device: Any
    ) -> _Variant:
        traced, made = self._traced
        if self._frozen or lies != traced or not made.build.sizes.serves(sizes):
            made = self._translated(lies, sizes, {n: to_host(tensors[n].detach()) for n in self._frozen})
        funcs = tuple({placed.func.name: placed.func for placed in made.outputs}.values())
        own = {size: sizes[size] for size in pipeline_of(funcs).sizes}
        kernel = sc.compile(funcs, device=device or self._device.type, sizes=by_name(own))
        for layer, schedule in self._settings.schedules.items():
            if any(func.name == layer for func in kernel._pipeline.definitions):
                kernel = edited(kernel, layer, schedule)
        kernel._code.runner.expect_repeats()
        kernel = kernel._holding(kernel._code.binder.bind({}, made.build.weights(funcs)))
        frozen = Frozen(self._weights(tensors)) if self._frozen else None
        return _Variant(key, made, kernel, funcs, frozen, math.prod(sizes.values()))

    def _translated(self, lies: Any, sizes: Mapping[Size, int], weights: Mapping[int, Any]) -> Translation:
        declared = [
            Declared(
                node.name,
                dtype_of(example(node).dtype),
                declared_shape(example(node).shape, node.name),
                order,
                not order,
                dtype_of(held),
            )
            for n, (node, (order, held)) in enumerate(zip(self.inputs, lies))
            if n not in weights
        ]
        constants = {self.inputs[n].name: array for n, array in weights.items()}
        model = Model(tuple(declared), tuple(each.node.name for each in self.outputs), self._nodes, constants, {})
        tf32 = self._settings.tf32 if self._device.type == "cuda" else ()
        taken: set[tuple[Builder, str]] = set()

        def output(build: Builder, value: Value, number: int) -> tuple[_Placed, Value]:
            order, name = self.outputs[number].order, self.outputs[number].node.name
            placed = _in_place(build, build.shared(value, name) if order is None else value, order)
            if (
                placed
                and (build, placed.func.name) not in taken
                and (order is None or placed.func.dtype == value.dtype)
            ):
                stored = build.shared(value, name)
            else:
                found = build.opened(value, name)
                own = found.order if order is None else order
                stored = Stored(
                    build.store(found, own, (order is None and found.held) or found.dtype), own, found.dtype
                )
                placed = _Placed(stored.tensor, stored.shape, strides_of(stored.shape, own))  # type: ignore[arg-type]
            taken.add((build, placed.func.name))
            return placed, value if isinstance(value, np.ndarray) else stored

        return translate(model.pruned(), ATEN, sizes, lambda own: Builder(own, tf32=tf32), output)


def _in_place(build: Builder, value: Value, order: Order | None) -> _Placed | None:
    """The value as all of a Func that is stored already, if it lies there in this order, or any for None."""
    source = getattr(value, "source", value)
    if isinstance(source, np.ndarray) or (isinstance(source, Open) and not source.is_view):
        return None
    view, shape = build.opened(value, "view"), shape_of(value)
    read = view.value._node
    if not isinstance(read, ir.Access) or read.border or read.buffer.name not in build.funcs:
        return None
    wanted, live = strides_of(shape, view.order if order is None else order), [d for d, n in enumerate(shape) if n != 1]
    packed = sum((wanted[d] * view.axes[d]._var for d in live), index(0))
    if read.address != packed or product(shape) != product(read.buffer.shape):
        return None
    return _Placed(build.funcs[read.buffer.name], shape, wanted)


class _Call:
    """A variant at one call's sizes."""

    def __init__(
        self,
        variant: _Variant,
        places: Mapping[str, int],
        loose: Sequence[int],
        lies: Any,
        sizes: Mapping[Size, int],
        device: Any,
    ) -> None:
        self.variant, self._device, self._loose = variant, device, [n for n in loose if n in places.values()]
        self._inputs = [(name, n, lies[n][0]) for name, n in places.items()]
        self._sizes = {size.name: sizes[size] for size in variant.kernel._pipeline.sizes}

        def numbers(lengths: Sequence[Index]) -> tuple[int, ...]:
            return tuple(int(length.evaluate(sizes)) for length in lengths)

        self._results = [(numbers(p.shape), numbers(p.strides), torch_type(p.func.dtype)) for p in variant.made.outputs]
        self._shapes = [numbers(func._buffer.shape) for func in variant.funcs]
        self._launcher = None
        if variant.kernel.device == device.type == "cuda":
            self._launcher = variant.kernel._launcher(self._sizes, device.index)
            self._order = [places[name] for name in self._launcher.names[: len(places)]]

    def __call__(self, tensors: list[Any]) -> list[Any]:
        for n in self._loose:
            tensors[n] = tensors[n].contiguous()
        if (launcher := self._launcher) and torch._C._cuda_getDevice() == (gpu := self._device.index):
            pointers = list(map(_pointer, map(tensors.__getitem__, self._order)))
            if not functools.reduce(operator.or_, pointers, 0) % VECTOR_BYTES:
                empty = _allocator()
                scratch = empty((launcher.scratch_bytes,), (1,), torch.uint8)
                results = [empty(*each) for each in self._results]
                pointers += map(_pointer, results)
                launcher(pointers, _pointer(scratch), torch._C._cuda_getCurrentRawStream(gpu))
                return results
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._results
        ]
        out = tuple(each.as_strided((each.numel(),), (1,)).view(shape) for each, shape in zip(results, self._shapes))
        inputs = {name: torch.atleast_1d(tensors[n].detach().permute(order)) for name, n, order in self._inputs}
        self.variant.kernel(**inputs, out=out, sizes=self._sizes)
        return results


@functools.cache
def _allocator() -> Any:
    """Makes a tensor on the current GPU. Inductor's own takes a third of the public one's time."""
    quick = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    return quick or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"))

"""`load`, and the `Network` that it returns."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError, ArgumentError, Error, ScheduleError, listing, optional
from ...ir.expr import DType
from ...ir.hardware import find_arch
from ...ir.index import Size
from ...lang.algorithm.pipeline import pipeline_of
from ...lang.algorithm.shapes import by_name
from ...lang.algorithm.types import FLOAT32, find_type, is_tf32
from ...lang.arrays import in_special_mode, is_torch_type, is_traced, on_device, refuse_tracers, type_name
from ...runtime.dask.parcels import COMPILING
from ...runtime.devices import target_of, usable_target
from ...runtime.recent import Recent
from ...runtime.target import Device
from ..graph.builder import Builder
from ..graph.editing import edited
from ..graph.model import Array, Model
from ..graph.shapes import planar
from ..graph.translate import translate
from ..graph.values import Stored, Value
from .inputs import BATCH, USUAL_LENGTH, sizes_of, with_shapes
from .operators import ONNX, check_operators, plain

_TYPES = ("float32", "float16", "bfloat16")
_BATCHES = {1: 1, 4: 4, 16: 32, 64: 128, 256: math.inf}  # that schedules are chosen for, and the most that each serves
_MOST_CALLS, _MOST_ALGORITHMS = 256, 32


def load(
    model_or_path: Any,
    dtype: Any = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    device: Device | None = None,
    arch: str | None = None,
) -> Network:
    """A network from an ONNX model: a path, the file's bytes, an `onnx.ModelProto`, or what PyTorch's exporter returns.

    With `dtype="float16"` or "bfloat16", the model's float32 weights and activations are held in that type, and
    multiplied on tensor cores. "tf32" holds them as they are, and truncates the factors. `shapes` fixes open lengths
    of inputs, by their names. `device` and `arch` are those of `sc.compile`.
    """
    optional("onnx", "schedconv.onnx", "onnx")
    from .reading import read_model

    compute = FLOAT32 if is_tf32(dtype) else _compute_type(dtype)
    if arch is not None:
        (usable_target(device).find_arch if device == "cpu" else find_arch)(arch)
    check_operators(model := read_model(model_or_path).pruned())
    network = Network(with_shapes(model, shapes), compute, is_tf32(dtype), device, arch)
    _ = network.funcs  # so that a node that does not fit shows here
    usable_target(device)  # so that an error or a warning points at this call
    return network


def _compute_type(dtype: Any) -> DType:
    try:
        found = FLOAT32 if dtype is None else find_type(type_name(dtype) if is_torch_type(dtype) else dtype)
    except Error:
        found = None
    if found is None or found.name not in _TYPES:
        raise ArgumentError(f"dtype must be {listing(_TYPES)}, tf32 or None, not {dtype!r}")
    return found


class _Algorithm:
    """The model's Funcs, with its float32 held as `edges` in inputs and outputs, for the sizes that pass its guards."""

    def __init__(self, model: Model, compute: DType, tf32: bool, edges: DType, sizes: Mapping[Size, int]) -> None:
        def output(build: Builder, value: Value, number: int) -> tuple[sc.Func, Value]:
            found = build.opened(plain(build, value), model.outputs[number])
            order = planar(len(found.axes))
            func = build.store(found, order, edges if found.dtype == FLOAT32 else found.dtype)
            return func, value if isinstance(value, np.ndarray) else Stored(func, order, found.dtype, at_edge=True)

        inputs = tuple(replace(each, held=edges) if each.dtype == FLOAT32 else each for each in model.inputs)
        kinds = ("conv", "matmul") if tf32 else ()
        made = translate(replace(model, inputs=inputs), ONNX, sizes, lambda own: Builder(own, compute, kinds), output)
        self.edges, self.sizes, self.inputs, self.outputs = edges, made.build.sizes, made.inputs, made.outputs
        self.pipeline, self.weights = pipeline_of(self.outputs), made.build.weights(self.outputs)
        self.read = {each.name for each in (*self.pipeline.inputs, *self.pipeline.funcs)}
        self.funcs = {name: func for name, func in made.build.funcs.items() if name in self.read}
        self.held: dict[int | None, dict[str, Any]] = {}  # the weights on each GPU, which its kernels share

    def share_weights(self, other: _Algorithm) -> None:
        """Takes another's arrays, on the host and on the GPUs, if each name has the same values in both."""
        pairs = [(array, other.weights.get(name)) for name, array in self.weights.items()]
        if all(
            b is not None and (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes() for a, b in pairs
        ):
            self.weights, self.held = {name: other.weights[name] for name in self.weights}, other.held


class _Call(NamedTuple):
    kernel: sc.Kernel
    names: list[tuple[str, int]]  # of the arrays that it reads, with their places
    sizes: dict[str, int] | None  # that those do not tell
    is_plain: bool  # whether they are a GPU's and of the declared types, and want no gradient


class Network:
    """A model as ordinary Funcs, made by `schedconv.onnx.load`. Call it with its inputs in the model's order."""

    def __init__(self, model: Model, compute: DType, tf32: bool, device: Device | None, arch: str | None) -> None:
        self._model, self._compute, self._tf32, self._device, self._arch = model, compute, tf32, device, arch
        shapes = [[USUAL_LENGTH] * len(each.shape or ()) for each in model.inputs]
        self._usual = {size: 1 if size == BATCH else n for size, n in sizes_of(model.inputs, shapes).items()}
        self._batch: int | None = None
        self._schedule: sc.Schedule | None = None
        self._algorithms: list[_Algorithm] = []
        self._kernels: dict[Hashable, sc.Kernel] = {}
        self._calls: Recent[_Call] = Recent(_MOST_CALLS)
        self._target = target_of(device)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the model alone. Another process makes its own Funcs and kernels, for its own device."""
        made_from = self._model, self._compute, self._tf32, self._device, self._arch
        return Network, made_from, {"_batch": self._batch, "_schedule": self._schedule}

    def _with(self, batch: int | None, schedule: sc.Schedule | None) -> Network:
        """A copy of the network, changed.

        It shares the weights, and the kernels too if both have automatic schedules.
        """
        network = object.__new__(Network)
        kernels = self._kernels if self._schedule is schedule is None else {}
        vars(network).update(vars(self), _batch=batch, _schedule=schedule, _kernels=kernels, _calls=Recent(_MOST_CALLS))
        vars(network).pop("_own", None)
        return network

    @property
    def _sizes(self) -> dict[Size, int]:
        """Those that its Funcs and its kernel are shown for."""
        return {size: self._batch or n if size == BATCH else n for size, n in self._usual.items()}

    @cached_property
    def _own(self) -> _Algorithm:
        return self._algorithm(FLOAT32, self._sizes)

    def __repr__(self) -> str:
        inputs, outputs = (listing(f"{t.name} {t.shape}" for t in tensors) for tensors in (self.inputs, self.outputs))
        return f"<Network from {inputs} to {outputs}, of {len(self.funcs)} Funcs>"

    @property
    def inputs(self) -> tuple[sc.Input, ...]:
        return self._own.inputs

    @property
    def outputs(self) -> tuple[sc.Func, ...]:
        return self._own.outputs

    @property
    def funcs(self) -> Mapping[str, sc.Func]:
        """The Funcs, by the names that the schedule uses, producers first."""
        return dict(self._own.funcs)

    @property
    def weights(self) -> Mapping[str, Array]:
        """The values of the Funcs' other inputs: folded, converted, and with their channels last."""
        return dict(self._own.weights)

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._model.metadata)

    @property
    def kernel(self) -> sc.Kernel:
        """The kernel, with the weights bound.

        An open batch has it scheduled for 1, unless `for_batch` said otherwise.
        """
        return self._kernel(self._own, self._sizes, self._target.locate(()))

    @property
    def schedule(self) -> sc.Schedule:
        return self.kernel.schedule

    def for_batch(self, batch: int) -> Network:
        """The network with one automatic schedule for all its calls, chosen for this batch."""
        if isinstance(batch, bool) or not isinstance(batch, int | np.integer) or batch < 1:
            raise ArgumentError(f"a batch is a whole number, 1 or more, not {batch!r}")
        return self._with(int(batch), None)

    def with_schedule(self, schedule: sc.Schedule | str, layer: sc.Func | str | None = None) -> Network:
        """The network with this schedule, or text of one, for all its calls. With `layer`, it aims there first."""
        schedule = sc.Schedule.parse(schedule) if isinstance(schedule, str) else schedule
        if not isinstance(schedule, sc.Schedule):
            raise ScheduleError(f"expected an sc.Schedule, or the text of one, not {schedule!r}")
        if layer is not None:
            if (name := layer.name if isinstance(layer, sc.Func) else layer) not in list(self.funcs):
                raise ScheduleError(f"unknown layer {name!r}; the Funcs are {listing(self.funcs)}")
            schedule = edited(self.kernel, name, schedule).schedule
        network = self._with(self._batch, schedule)
        _ = network.kernel  # so that a mistake shows here
        return network

    def export(self, folder: str | Path, name: str | None = None) -> tuple[Path, ...]:
        """Writes the kernel's source and header, with the weights in a binary file beside them."""
        return self.kernel.export(folder, name, weights_file=True)

    def explore(self, path: str | Path | None = None, /, **options: Any) -> sc.Page:
        """The kernel's web page, with the graph of its kernels. The options are those of `kernel.explore`."""
        sizes = {size: self._sizes[size] for size in self.kernel._pipeline.sizes}
        return self.kernel.explore(path, sizes=by_name(sizes) | dict(options.pop("sizes", None) or {}), **options)

    def __call__(self, *arrays: Any, out: Any = None, stream: Any = None) -> Any:
        """Returns an array of the inputs' kind, or `out`; a tuple for several outputs."""
        if special := not (traced := is_traced()) and in_special_mode():
            refuse_tracers(arrays)  # before their shapes are read, which a tracer makes symbolic
        kernel, names, sizes, is_plain = self._choose(arrays)
        inputs = {name: arrays[n] for name, n in names}
        if is_plain and out is None and not (special or traced):  # a small network's time is the host's
            return kernel._code.runner(inputs, kernel._bound, None, stream, sizes)
        return kernel(**inputs, out=out, stream=stream, sizes=sizes)

    def profile(self, *arrays: Any) -> sc.Profile:
        """Each kernel's time in a call with these arrays, beside its floor."""
        kernel, names, sizes, _ = self._choose(arrays)
        return kernel.profile(**{name: arrays[n] for name, n in names}, sizes=sizes)

    def _choose(self, arrays: Sequence[Any]) -> _Call:
        key: list[object] = [gpu := self._target.locate(arrays)]
        for array in arrays:
            shape = getattr(array, "shape", None) or _shape(array)
            key += type(array), getattr(array, "dtype", None), shape, getattr(array, "requires_grad", False)
        if known := self._calls.peek(tuple(key)):
            return known
        if len(arrays) != len(declared := self._model.inputs):
            wanted = listing(f"{tensor.name} {tensor.shape}" for tensor in self.inputs)
            raise ArgumentError(f"the network takes {wanted}, and was given {len(arrays)} arrays")
        first = next((array for array, each in zip(arrays, declared) if each.dtype == FLOAT32), None)
        narrow = type_name(getattr(first, "dtype", None)) == self._compute.name
        sizes = self._sizes | sizes_of(declared, list(map(_shape, arrays)))
        algorithm = self._algorithm(self._compute if narrow else FLOAT32, sizes)
        names = [(tensor.name, n) for n, tensor in enumerate(algorithm.inputs) if tensor.name in algorithm.read]
        told = {length.atom for _, n in names for length in algorithm.inputs[n]._buffer.shape}
        untold = {size.name: sizes[size] for size in algorithm.pipeline.sizes if size not in told}
        as_they_are = all(
            on_device(array)
            and not getattr(array, "requires_grad", False)
            and type_name(array.dtype) == each.dtype.name
            for array, each in zip(arrays, algorithm.inputs)
        )
        return self._calls.add(
            tuple(key), _Call(self._kernel(algorithm, sizes, gpu), names, untold or None, as_they_are)
        )

    def _algorithm(self, edges: DType, sizes: Mapping[Size, int]) -> _Algorithm:
        with COMPILING:
            known = self._algorithms
            if not (found := next((a for a in known if a.edges == edges and a.sizes.serves(sizes)), None)):
                try:
                    known.append(found := _Algorithm(self._model, self._compute, self._tf32, edges, sizes))
                except AlgorithmError as error:
                    where = listing(f"{size.name} is {n}" for size, n in sizes.items())
                    way = ". shapes= can fix other lengths" * (not known)
                    raise AlgorithmError(f"{error}, where {where}{way}" if sizes else str(error)) from None
                found.share_weights(known[0])
                for old in known[1:-_MOST_ALGORITHMS]:
                    known.remove(old)
                    for key in [key for key in self._kernels if key[0] is old]:  # type: ignore[index]
                        del self._kernels[key]
            return found

    def _kernel(self, algorithm: _Algorithm, sizes: Mapping[Size, int], gpu: int | None) -> sc.Kernel:
        """One serves a class of batches, and other open sizes whose product is within a factor of 4."""
        sizes = {size: sizes[size] for size in algorithm.pipeline.sizes}
        if BATCH in sizes:
            sizes[BATCH] = self._batch or next(n for n, most in _BATCHES.items() if sizes[BATCH] <= most)
        scale = math.prod(n for size, n in sizes.items() if size != BATCH).bit_length() // 2
        key = algorithm, gpu, *(() if self._schedule is not None else (sizes.get(BATCH), scale))
        with COMPILING, self._target.select(gpu):
            if key not in self._kernels:
                funcs = algorithm.outputs if algorithm.outputs[1:] else algorithm.outputs[0]
                kernel = sc.compile(funcs, self._schedule, device=self._device, arch=self._arch, sizes=by_name(sizes))
                kernel._code.runner.expect_repeats()
                bound = kernel._code.binder.bind({}, algorithm.weights, algorithm.held.setdefault(gpu, {}))
                self._kernels[key] = kernel._holding(bound)
            return self._kernels[key]


def _shape(array: Any) -> tuple[int, ...]:
    """That of an array or of nested lists. The kernel refuses what is neither."""
    if isinstance(array, list | tuple):
        return len(array), *(_shape(array[0]) if array else ())
    return getattr(array, "shape", ())

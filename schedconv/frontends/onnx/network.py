"""`load`, and the `Network` that it returns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any

import numpy as np

import schedconv as sc

from ...errors import ArgumentError, Error, ScheduleError, listing, optional
from ...ir.expr import DType
from ...ir.hardware import find_arch
from ...lang.algorithm.pipeline import tensors_behind
from ...lang.algorithm.types import FLOAT32, find_type
from ...lang.arrays import is_torch_type, type_name
from ...runtime.dask.parcels import COMPILING
from ...runtime.devices import target_of, usable_target
from ...runtime.target import Device
from ...search.auto import designer_for
from ...search.auto.choices import Goal
from ..graph.model import Array, Model
from ..graph.translate import BATCH, InputShape, input_shapes, translate
from ..graph.values import Builder
from .editing import aimed_at, with_own_directives, with_partners
from .folding import simplified
from .operators import write

_TYPES = ("float32", "float16", "bfloat16")
_BATCHES = {1: 1, 4: 4, 16: 32, 64: 128, 256: math.inf}  # that schedules are chosen for, and the most that each serves
_type_name = cache(type_name)  # NumPy takes as long to spell a type as a kernel takes to launch


def load(
    model_or_path: Any,
    dtype: Any = None,
    *,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    device: Device | None = None,
    arch: str | None = None,
) -> Network:
    """A network from an ONNX model: a path, the file's bytes, or an `onnx.ModelProto`.

    With `dtype="float16"` or "bfloat16", the model's float32 weights and activations are held in that type, and
    multiplied on tensor cores. `shapes` fixes open lengths of inputs, by their names. `device` and `arch` are those of
    `sc.compile`.
    """
    optional("onnx", "schedconv.onnx", "onnx")
    from .reading import read_model

    compute = _compute_type(dtype)
    if arch is not None:
        (usable_target(device).find_arch if device == "cpu" else find_arch)(arch)
    model = simplified(read_model(model_or_path))
    network = Network(model, input_shapes(model, shapes), compute, device, arch)
    usable_target(device)  # so that an error or a warning points at this call
    return network


def _compute_type(dtype: Any) -> DType:
    try:
        found = FLOAT32 if dtype is None else find_type(type_name(dtype) if is_torch_type(dtype) else dtype)
    except Error:
        found = None
    if found is None or found.name not in _TYPES:
        raise ArgumentError(f"dtype must be {listing(_TYPES)} or None, not {dtype!r}")
    return found


class Network:
    """A model as ordinary Funcs, made by `schedconv.onnx.load`. Call it with its inputs in the model's order."""

    def __init__(
        self, model: Model, shapes: Sequence[InputShape], compute: DType, device: Device | None, arch: str | None
    ) -> None:
        self._model, self._shapes, self._compute, self._device, self._arch = model, shapes, compute, device, arch
        self._weights = weights = dict[str, Array]()
        self._algorithm = cache(lambda edges: translate(model, write, shapes, Builder(compute, weights), edges))
        self._own = self._algorithm(FLOAT32)
        self._read = {tensor.name for tensor in tensors_behind([func._buffer for func in self._own.outputs])}
        self._batched = [n for n, shape in enumerate(shapes) if shape and not isinstance(shape[0], int)]
        self._batched = [n for n in self._batched if self._own.inputs[n].name in self._read]
        self._floats = [n for n, declared in enumerate(model.inputs) if declared.dtype == FLOAT32]
        self._batch: int | None = None
        self._schedule: sc.Schedule | None = None
        self._kernels: dict[tuple[DType, int, int | None], sc.Kernel] = {}
        self._held: dict[int | None, dict[str, Any]] = {}  # the weights on each GPU, which its kernels share
        self._target = target_of(device)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the model alone. Another process makes its own Funcs and kernels, for its own device."""
        made_from = self._model, self._shapes, self._compute, self._device, self._arch
        return Network, made_from, {"_batch": self._batch, "_schedule": self._schedule}

    def _with(self, batch: int | None, schedule: sc.Schedule | None) -> Network:
        """A copy of the network, changed.

        It shares the weights, and the kernels too if both have automatic schedules.
        """
        network = object.__new__(Network)
        kernels = self._kernels if self._schedule is schedule is None else {}
        vars(network).update(vars(self), _batch=batch, _schedule=schedule, _kernels=kernels)
        return network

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
        return {name: func for name, func in self._own.funcs.items() if name in self._read}

    @property
    def weights(self) -> Mapping[str, Array]:
        """The values of the Funcs' other inputs: folded, converted, and with their channels last."""
        return {name: array for name, array in self._weights.items() if name in self._read}

    @property
    def metadata(self) -> Mapping[str, str]:
        return MappingProxyType(self._model.metadata)

    @property
    def kernel(self) -> sc.Kernel:
        """The kernel, with the weights bound.

        An open batch has it scheduled for 1, unless `for_batch` said otherwise.
        """
        return self._kernel(FLOAT32, self._batch or 1)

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
        first, edited = self.outputs[0].name, None
        if layer is not None:
            edited = aimed_at(schedule, first, name := self._func_name(layer))
            schedule = with_partners(self.schedule, first, name, schedule, self._unfused)
            schedule = with_own_directives(self.schedule, first, name, schedule)
        network = self._with(self._batch, schedule)
        try:
            network._kernel(FLOAT32, 1)  # so that a mistake shows here
        except ScheduleError as error:
            if edited is None or error._kernel is None or error._kernel in edited:
                raise
            raise ScheduleError(
                f"{error}. The directives of {error._kernel} were made for the old schedule of {name}; "
                f'replace them too, by going on with .on("{error._kernel}")'
            ) from None
        return network

    def _unfused(self, funcs: set[str]) -> sc.Schedule:
        variants = self.kernel._variants
        sizes = dict.fromkeys(variants.pipeline.sizes, self._batch or 1)
        designer = designer_for(variants.pipeline, Goal(variants.arch, self.kernel._code.card, sizes))
        return designer.design(refusals=dict.fromkeys(funcs, 1)).schedule

    def _func_name(self, layer: sc.Func | str) -> str:
        if (name := layer.name if isinstance(layer, sc.Func) else layer) not in list(self.funcs):
            raise ScheduleError(f"unknown layer {name!r}; the Funcs are {listing(self.funcs)}")
        return name

    def __call__(self, *arrays: Any, out: Any = None, stream: Any = None) -> Any:
        """Returns an array of the inputs' kind, or `out`; a tuple for several outputs."""
        kernel, inputs = self._choose(arrays)
        return kernel(**inputs, out=out, stream=stream)

    def profile(self, *arrays: Any) -> sc.Profile:
        """Each kernel's time in a call with these arrays, beside its floor."""
        kernel, inputs = self._choose(arrays)
        return kernel.profile(**inputs)

    def _choose(self, arrays: Sequence[Any]) -> tuple[sc.Kernel, dict[str, Any]]:
        inputs = self._own.inputs
        if len(arrays) != len(inputs):
            wanted = listing(f"{tensor.name} {tensor.shape}" for tensor in inputs)
            raise ArgumentError(f"the network takes {wanted}, and was given {len(arrays)} arrays")
        edges, batch = FLOAT32, self._batch or 1
        if self._floats and _type_name(getattr(arrays[self._floats[0]], "dtype", None)) == _type_name(self._compute):
            edges = self._compute
        if self._batched and not self._batch:
            count = next(iter(getattr(arrays[self._batched[0]], "shape", ())), 1)
            batch = next(n for n, most in _BATCHES.items() if count <= most)
        named = {tensor.name: array for tensor, array in zip(inputs, arrays) if tensor.name in self._read}
        return self._kernel(edges, batch, named.values()), named

    def _kernel(self, edges: DType, batch: int, arrays: Iterable[Any] = ()) -> sc.Kernel:
        gpu = self._target.locate(arrays)
        key = edges, 0 if self._schedule is not None or not self._batched else batch, gpu
        if key not in self._kernels:
            with COMPILING, self._target.select(gpu):
                if key not in self._kernels:
                    self._kernels[key] = self._compile(edges, batch, self._held.setdefault(gpu, {}))
        return self._kernels[key]

    def _compile(self, edges: DType, batch: int, held: dict[str, Any]) -> sc.Kernel:
        outputs = self._algorithm(edges).outputs
        funcs = outputs if len(outputs) > 1 else outputs[0]
        sizes = {BATCH: batch} if self._batched else None
        kernel = sc.compile(funcs, self._schedule, device=self._device, arch=self._arch, sizes=sizes)
        kernel._code.runner.expect_repeats()
        return kernel._holding(kernel._code.binder.bind({}, self.weights, held))

"""Keeps a kernel's bound inputs where its runner reads them, with the arrays that can be made ahead of the calls."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..codegen.variants import Variants
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Repack
from ..lang.algorithm.fingerprint import digest
from ..lang.algorithm.pipeline import Pipeline, part_of
from ..lang.algorithm.reference import tabulate
from ..lang.algorithm.shapes import bound_sizes, by_name
from ..lang.schedule.schedule import Schedule
from ..lower.stages.repack import only_repacked, pipeline_for
from ..search.auto import automatic
from ..search.auto.choices import Goal
from .target import Kept, Runner, Target


class Binder:
    """Binds inputs for one kernel, and keeps the runners that make arrays from them."""

    def __init__(self, variants: Variants, runner: Runner, target: Target) -> None:
        self._variants, self._runner, self._target = variants, runner, target
        self._packers: dict[Hashable, Runner] = {}  # kept, since each unpickling binds again

    def bind(
        self, earlier: Mapping[str, Any], inputs: Mapping[str, Any], shared: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """The `earlier` arrays, with these inputs and their repacks.

        Kernels that bind the same values under the same names may keep one copy of each array, in `shared`.
        """

        def once(make: Callable[[], Any], *what: object) -> Any:
            if shared is None:
                return make()
            return shared[key] if (key := digest(*what)) in shared else shared.setdefault(key, make())

        program, bound = self._variants.usual, dict(earlier)
        unread = only_repacked(program)
        for buffer in (buffer for buffer in program.inputs if buffer.name in inputs):
            make = partial(self._runner.keep, inputs[buffer.name], buffer, buffer.name in unread)
            bound[buffer.name] = once(make, buffer, buffer.name in unread)
        known = bound_sizes(self._variants.pipeline, {name: array.shape for name, array in bound.items()})
        for repack in program.repacks:
            source, name = repack.source.name, repack.buffer.name
            if source in bound and name not in bound and known.keys() >= {*pipeline_for(repack).sizes}:
                make = partial(self._packed, repack, bound[source], known)
                bound[name] = once(make, repack.value, repack.axes)
        return bound

    def with_funcs(self, bound: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the temporaries that follow from the bound inputs alone, such as a filter's spectrum."""
        pipeline, program, made = self._variants.pipeline, self._variants.usual, dict(bound)
        if self._target.device == "simulator" or all(buffer.name in bound for buffer in pipeline.inputs):
            return made
        known = bound_sizes(pipeline, {name: array.shape for name, array in bound.items()})
        unsteady: set[Buffer] = {buffer for buffer in pipeline.inputs if buffer.name not in bound}
        for func, definition in pipeline.definitions.items():
            if func in pipeline.outputs or any(read.buffer in unsteady for read in definition.reads()):
                unsteady.add(func)
        wanted = {*pipeline.outputs}
        for launch in (
            each for each in reversed(program.launches) if not wanted.isdisjoint(map(program.home, each.outputs))
        ):
            func, steady = (
                launch.output,
                len(launch.outputs) == 1 and launch.output in pipeline.definitions.keys() - unsteady,
            )
            if func.name in made:
                continue
            if steady and func not in program.parts and known.keys() >= {*(part := part_of(pipeline, func)).sizes}:
                made[func.name] = self._computed(part, bound, known)
            else:
                wanted.update(map(program.home, launch.arrays))
        return made

    def _computed(self, part: Pipeline, bound: Mapping[str, Any], known: Mapping[Size, int]) -> Any:
        arch, sizes = self._variants.arch, {size: known[size] for size in part.sizes}
        if (runner := self._packers.get(key := (part.output.name, *sizes.values()))) is None:
            variants = automatic(part, Goal(arch, self._target.card(arch), sizes))
            runner = self._packers[key] = self._target.runner(variants)
        inputs = {buffer.name: getattr(bound[buffer.name], "array", bound[buffer.name]) for buffer in part.inputs}
        values = runner(inputs, Kept(), None, None, by_name(sizes))
        if arch.simd_bytes and values.dtype.kind == "c":  # a CPU's temporary has all its real parts first
            values = np.stack([values.real, values.imag]).reshape(-1).view(values.dtype).reshape(values.shape)
        return self._runner.keep(values, part.output)

    def _packed(self, repack: Repack, source: Any, known: Mapping[Size, int]) -> Any:
        """A repack, made where its source is: NumPy packs a host array sooner than a kernel could be compiled."""
        if isinstance(source, np.ndarray):
            packed = tabulate(repack.value, repack.axes, known, {repack.source: source})
        else:
            pipeline = pipeline_for(repack)
            if (runner := self._packers.get(repack.buffer.name)) is None:
                variants = Variants(pipeline, Schedule(), self._variants.arch)
                runner = self._packers[repack.buffer.name] = self._target.runner(variants)
            sizes = {size.name: known[size] for size in pipeline.sizes}
            packed = runner({repack.source.name: source.array}, Kept(), None, None, sizes)
        return self._runner.keep(packed, repack.buffer)

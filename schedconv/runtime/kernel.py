"""`compile`, and the `Kernel` that it returns."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never

from ..analysis.cards import Card, find_card
from ..analysis.make_report import make_report
from ..analysis.pictures.tile import draw_tile
from ..analysis.profile import Profile, make_profile
from ..analysis.report import MEMORIES, Report
from ..analysis.tile import trace_tile
from ..codegen.export.files import export
from ..codegen.variants import Variants
from ..errors import ArgumentError, ScheduleError, listing
from ..files import as_path
from ..ir.expr import Buffer
from ..ir.hardware import ARCHS, DEFAULT_ARCH, find_arch
from ..ir.index import Size
from ..ir.stmt import Body
from ..ir.text import show_body, show_program
from ..lang.algorithm.arguments import check_names, host_array, refuse_positional
from ..lang.algorithm.fingerprint import digest
from ..lang.algorithm.pipeline import Outputs, pipeline_of
from ..lang.algorithm.shapes import check_reads, given_sizes, refuse_options, told_sizes
from ..lang.algorithm.tensors import Tensor
from ..lang.arrays import mark_written
from ..lang.schedule.schedule import Schedule
from ..lower import PASSES, usual_call
from ..search.auto import automatic
from ..search.auto.choices import Goal
from ..search.records import tuned
from .binding import Binder
from .cuda.nvrtc import disassemble, usage_of_kernels
from .dask import call_lazily, is_lazy, refuse_lazy_out
from .dask.parcels import COMPILING, Recipe
from .devices import usable_target
from .simulator.runner import CpuRunner
from .target import Device, Target

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def compile(
    func: Outputs,
    schedule: Schedule | None = None,
    *,
    device: Device | None = None,
    arch: str | None = None,
    sizes: Mapping[Any, int] | None = None,
    **unknown: Never,
) -> Kernel:
    """Lowers `func`, or a tuple of Funcs, by `schedule`, and checks it against the limits of `arch`.

    `device` is "cuda", "simulator", or "host" for the CUDA text built with the host's C++ compiler. Left out,
    it is the GPU if there is one. `arch` is such as "sm_90"; left out, it is the GPU's.

    With no schedule it takes the one that `sc.tune` stored, or else an automatic one. `sizes` says which sizes to
    choose it for; the kernel still serves all.
    """
    pipeline = pipeline_of(func)
    refuse_options("sc.compile", unknown, pipeline)
    check_reads(pipeline)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected an sc.Schedule, such as sc.Schedule().tile(...), not {schedule!r}")
    target, pinned = usable_target(device), device is not None
    limits = find_arch(arch if arch is not None else target.arch() or DEFAULT_ARCH)
    expected = given_sizes(pipeline, sizes)
    if schedule is not None:
        return Kernel(target.variants(pipeline, schedule, limits), target, pinned)
    card = target.card(limits)
    variants = tuned(pipeline, limits, card, expected) or automatic(pipeline, Goal(limits, card, expected))
    return Kernel(variants, target, pinned)


@dataclass(frozen=True)
class Simulation:
    """A run on the simulator: its result, and the bytes that all threads moved, by memory, with no caches."""

    output: Any
    loaded: dict[str, int]
    stored: dict[str, int]


class Kernel:
    """A compiled algorithm, made by `sc.compile`. Call it with its inputs by name."""

    def __init__(self, variants: Variants, target: Target, pinned: bool = True) -> None:
        """Unless it is `pinned` to the target, each process that unpickles the kernel finds its own."""
        if type(variants) is not target.variants:  # the search lowers for CUDA, whatever the target
            variants = target.variants(variants.pipeline, variants.schedule, variants.arch)
        self._variants, self._target, self._asked = variants, target, target.device if pinned else None
        self._bound: dict[str, Any] = {}
        self._unbound = {buffer.name for buffer in variants.pipeline.inputs}
        self._runner = target.runner(variants)
        self._binder = Binder(variants, self._runner, target)

    def __repr__(self) -> str:
        return f"<Kernel {self._variants.pipeline.name} for {self.arch} on {self.device}: {self.schedule}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (Recipe(self._variants), self._asked, self._bound_inputs())

    def __dask_tokenize__(self) -> str:
        return digest(Recipe(self._variants).digest, self._asked, self._bound_inputs())

    def _bound_inputs(self) -> dict[str, Any]:
        """The bound inputs, on the host, and without their repacks."""
        return _on_host({b.name: self._bound[b.name] for b in self._variants.pipeline.inputs if b.name in self._bound})

    @property
    def device(self) -> Device:
        return self._target.device

    @property
    def arch(self) -> str:
        return str(self._variants.arch)

    @property
    def schedule(self) -> Schedule:
        return self._variants.schedule

    @property
    def source(self) -> str:
        """The CUDA C for the usual call: aligned arrays, rows of whole vectors, and 32-bit indices."""
        return self._variants.source(self._variants.usual).text

    @property
    def loops(self) -> str:
        """The loop nest, with its stages."""
        return self._variants.usual.outline

    @property
    def ir(self) -> str:
        """The lowered program, which the printer prints and the simulator runs."""
        return show_program(self._variants.usual)

    @property
    def sass(self) -> str:
        """The machine code of `source`, which takes NVRTC and nvdisasm but no GPU."""
        return disassemble(self.source, self._variants.usual.target(self.arch))

    def ir_after(self, name: str) -> str:
        """The statements of each kernel as this pass leaves them. An unknown name is answered with the list."""
        if name not in PASSES:
            raise ArgumentError(f"unknown pass {name!r}; in order, the passes are {listing(PASSES)}")
        lines: list[str] = []

        def watch(done: str, func: Buffer, body: Body) -> None:
            if done == name:
                lines.extend([f"kernel {func.name}:", *show_body(body, "  ")])

        self._variants.lower(usual_call(self._variants.pipeline), watch)
        return "\n".join(lines) + "\n"

    def diff(self, other: Kernel | Schedule) -> str:
        """A unified diff from this kernel's CUDA to another's, or to that of the algorithm under another schedule."""
        if isinstance(other, Schedule):
            variants = self._target.variants(self._variants.pipeline, other, self._variants.arch)
        elif isinstance(other, Kernel):
            variants = other._variants
        else:
            raise ArgumentError(f"diff takes an sc.Kernel or an sc.Schedule, not {other!r}")
        old, new = (each.source(each.usual).text.splitlines(keepends=True) for each in (self._variants, variants))
        return "".join(difflib.unified_diff(old, new, "before.cu", "after.cu"))

    def report(
        self, /, *, card: Card | str | None = None, sizes: Mapping[Any, int] | None = None, **lengths: int
    ) -> Report:
        """What a call does at the sizes given by name, on `card`: by default the GPU, or one of the architecture."""
        arch = self._variants.arch
        if card is None:
            card = self._target.card(arch)
        elif ARCHS[(card := find_card(card)).arch].number < arch.number:
            raise ArgumentError(f'this kernel is for {arch}, and the {card.name} needs arch="{card.arch}" in compile')
        return make_report(self._variants, self._sizes(sizes, lengths), self._bound, card, usage_of_kernels)

    def profile(self, /, *arrays: Any, sizes: Mapping[Any, int] | None = None, **inputs: Any) -> Profile:
        """Each CUDA kernel of a call with these inputs: its floor and, on a GPU, its time."""
        self._check(arrays, inputs, complete=True)
        found = self._variants.sizes(self._shapes(inputs), sizes)
        times = self._runner.time_launches(inputs, self._bound, sizes)
        return make_profile(self._variants, found, self._bound, self._target.card(self._variants.arch), times)

    def draw(
        self,
        /,
        *,
        tensor: Tensor | str | None = None,
        block: int = 0,
        sizes: Mapping[Any, int] | None = None,
        **lengths: int,
    ) -> Figure:
        """A picture of one block: the elements of `tensor` that it reads, and which thread stores each output."""
        name = tensor.name if isinstance(tensor, Tensor) else tensor
        return draw_tile(trace_tile(self._variants, self._sizes(sizes, lengths), name, block))

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Writes `name`.cu and `name`.h, with a C function that launches the kernels, and returns their paths."""
        return export(self._variants, _on_host(self._bound), as_path(folder, "the folder"), name)

    def _shapes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shapes of these inputs, and of those that are bound."""
        values = {**self._bound, **inputs}
        given = ((b, values[b.name]) for b in self._variants.pipeline.inputs if b.name in values)
        return {b.name: tuple((value if hasattr(value, "shape") else host_array(value, b)).shape) for b, value in given}

    def _sizes(self, *given: object, inputs: Mapping[str, Any] | None = None) -> dict[Size, int]:
        """All the sizes of a call, as some dictionaries of them and some inputs tell."""
        return self._variants.within_memory(told_sizes(self._variants.pipeline, self._shapes(inputs or {}), *given))

    def __call__(
        self,
        /,
        *arrays: Any,
        out: Any = None,
        stream: Any = None,
        sizes: Mapping[Any, int] | None = None,
        **inputs: Any,
    ) -> Any:
        """Returns an array of the inputs' kind, or `out`; a tuple for several outputs. Dask arrays give lazy ones."""
        if arrays or inputs.keys() != self._unbound:
            self._check(arrays, inputs, complete=True)
        for value in inputs.values():
            if hasattr(value, "__dask_graph__") and is_lazy(value):  # the first test spares other arrays a call
                pipeline = self._variants.pipeline
                return call_lazily(self._holding({}), pipeline, self._bound_inputs() | inputs, out, stream, sizes)
        if out is None:
            return self._runner(inputs, self._bound, None, stream, sizes)
        if hasattr(out, "__dask_graph__") or self._variants.pipeline.several:
            refuse_lazy_out(out)
        result = self._runner(inputs, self._bound, out, stream, sizes)
        mark_written(out)
        return result

    def _holding(self, bound: dict[str, Any]) -> Kernel:
        """A kernel with these inputs bound. It shares the variants and the loaded code."""
        kernel = object.__new__(Kernel)
        vars(kernel).update(vars(self))
        kernel._bound, kernel._unbound = bound, {b.name for b in self._variants.pipeline.inputs} - bound.keys()
        return kernel

    def bind(self, /, *arrays: Any, **inputs: Any) -> Kernel:
        """A kernel that holds its own copy of these inputs, where it reads them, and takes only the others."""
        self._check(arrays, inputs, complete=False)
        return self._holding(self._binder.bind(self._bound, inputs))

    def simulate(self, /, *arrays: Any, sizes: Mapping[Any, int] | None = None, **inputs: Any) -> Simulation:
        """Runs on the simulator, whatever the kernel's device, and counts the memory traffic."""
        self._check(arrays, inputs, complete=True)
        bound = {name: getattr(value, "array", value) for name, value in self._bound.items()}
        output, traffic = CpuRunner(self._variants, build=False).run(inputs, bound, None, sizes)
        loaded, stored = ({memory: traffic[memory, action] for memory in MEMORIES} for action in ("load", "store"))
        return Simulation(output, loaded, stored)

    def _check(self, arrays: tuple[Any, ...], inputs: Mapping[str, Any], complete: bool) -> None:
        if arrays:
            refuse_positional(self._variants.pipeline)
        bound = [buffer.name for buffer in self._variants.pipeline.inputs if buffer.name in self._bound]
        if again := [name for name in inputs if name in bound]:
            raise ArgumentError(
                f"{listing(again)} is already bound; give new values to the kernel that bind was called on"
            )
        check_names(self._variants.pipeline, [*bound, *inputs], complete)


def _on_host(kept: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to_host() if hasattr(value, "to_host") else value for name, value in kept.items()}


def _rebuild(recipe: Recipe, asked: Device | None, bound: dict[str, Any]) -> Kernel:
    with COMPILING:
        return _unpickled(recipe, asked).bind(**bound)


@functools.lru_cache(256)
def _unpickled(recipe: Recipe, asked: Device | None) -> Kernel:
    """A process lowers and builds a kernel once, however often it is sent."""
    target = usable_target(asked)
    variants = target.variants(recipe.pipeline, recipe.schedule, recipe.arch)
    try:
        return Kernel(variants, target, pinned=asked is not None)
    except ArgumentError:
        if asked:
            raise
    # It was made for whatever device there is, and this GPU cannot run its architecture.
    arch = find_arch((card := target.card(recipe.arch)).arch)
    if any(directive.origin == "the automatic schedule" for directive in recipe.schedule._directives):
        return Kernel(automatic(recipe.pipeline, Goal(arch, card)), target, pinned=False)
    return Kernel(target.variants(recipe.pipeline, recipe.schedule, arch), target, pinned=False)

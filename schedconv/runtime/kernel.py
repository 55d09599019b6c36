"""`compile`, and the `Kernel` that it returns."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Never, cast

from ..analysis.cards import Card, find_card
from ..analysis.cpu_report import CpuReport, make_cpu_report
from ..analysis.explorer.page import Page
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
from ..ir.hardware import ARCHS, DEFAULT_ARCH, ISAS, find_arch
from ..ir.index import Size
from ..ir.stmt import Body
from ..ir.text import show_body, show_program
from ..lang.algorithm.arguments import check_names, host_array, refuse_positional
from ..lang.algorithm.fingerprint import digest
from ..lang.algorithm.pipeline import Outputs, pipeline_of
from ..lang.algorithm.shapes import check_reads, given_sizes, refuse_options, told_sizes
from ..lang.algorithm.tensors import Tensor
from ..lang.arrays import in_special_mode, is_traced, mark_written, needs_gradient, refuse_tracers, untraced
from ..lang.schedule.schedule import Schedule
from ..lower import CPU_PASSES, PASSES, usual_call
from .autograd import autocast, call_with_autograd
from .binding import Binder
from .code import Code, Recipe
from .cuda.nvrtc import disassemble, usage_of_kernels
from .dask import call_lazily, is_lazy, refuse_lazy_out, unlabelled
from .dask.parcels import COMPILING
from .devices import SIMULATOR, usable_target
from .exploring import explore
from .simulator.runner import SimulatedRunner
from .target import Device, Kept

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .cuda.gpu import GpuRunner
    from .cuda.launcher import Launcher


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

    `device` is "cuda", "cpu", "simulator", or "host" for the CUDA text built with the host's C++ compiler. Left out,
    it is the GPU if there is one. If not, calls run on the CPU, and all else is still CUDA's. `arch` is such as
    "sm_90", or "avx2" for "cpu"; left out, it is the device's.

    With no schedule it takes the one that `sc.tune` stored, or else an automatic one. `sizes` says which sizes to
    choose it for; the kernel still serves all.
    """
    pipeline = pipeline_of(func)
    refuse_options("sc.compile", unknown, pipeline)
    check_reads(pipeline)
    if schedule is not None and not isinstance(schedule, Schedule):
        raise ScheduleError(f"expected an sc.Schedule, such as sc.Schedule().tile(...), not {schedule!r}")
    target = usable_target(device)
    shown = SIMULATOR if device is None and target.device == "cpu" else target
    limits = shown.find_arch(arch if arch is not None else shown.arch() or DEFAULT_ARCH)
    return Kernel(Code(pipeline, schedule, given_sizes(pipeline, sizes), target, limits), pinned=device is not None)


@dataclass(frozen=True)
class Simulation:
    """A run on the simulator: its result, and the bytes that all threads moved, by memory, with no caches."""

    output: Any
    loaded: dict[str, int]
    stored: dict[str, int]


class Kernel:
    """A compiled algorithm, made by `sc.compile`. Call it with its inputs by name."""

    def __init__(self, code: Code, pinned: bool = True) -> None:
        # Unless it is `pinned` to its target, each process that unpickles the kernel finds its own.
        self._code, self._pipeline, self._asked = code.checked(), code.pipeline, code.target.device if pinned else None
        constants = code.pipeline.constants
        self._bound = self._constants = Kept(code.binder.bind({}, constants) if constants else {})
        self._unbound = {buffer.name for buffer in code.pipeline.given}

    @property
    def _variants(self) -> Variants:
        return self._code.shown

    def __repr__(self) -> str:
        return f"<Kernel {self._pipeline.name} for {self.arch} on {self.device}: {self.schedule}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (Recipe(self._code), self._asked, self._bound_inputs())

    def __dask_tokenize__(self) -> str:
        return digest(Recipe(self._code).digest, self._asked, self._bound_inputs())

    def _bound_inputs(self) -> dict[str, Any]:
        """The bound inputs, on the host, without the constants and the repacks."""
        return _on_host({b.name: self._bound[b.name] for b in self._pipeline.given if b.name in self._bound})

    def _shown_bound(self) -> dict[str, Any]:
        """The bound arrays as the shown variants would hold them, whose repacks may be others."""
        if not self._code.split:
            return self._bound
        binder = Binder(self._variants, SIMULATOR.runner(self._variants), SIMULATOR)
        return binder.bind({}, self._bound_inputs() | self._pipeline.constants)

    def _refuse_c(self, name: str) -> None:
        if self._code.arch.simd_bytes:
            raise ArgumentError(f'{name} is for CUDA, and this kernel is C; compile it without device="cpu"')

    @property
    def device(self) -> Device:
        return self._code.target.device

    @property
    def arch(self) -> str:
        return str(self._code.arch)

    @property
    def schedule(self) -> Schedule:
        return self._variants.schedule

    @property
    def source(self) -> str:
        """The C, or the CUDA for the usual call: aligned arrays, rows of whole vectors, and 32-bit indices."""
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
        self._refuse_c("sass")
        return disassemble(self.source, self._variants.usual.target(self.arch))

    def ir_after(self, name: str) -> str:
        """The statements of each kernel as this pass leaves them. An unknown name is answered with the list."""
        if name not in (passes := CPU_PASSES if self._code.arch.simd_bytes else PASSES):
            raise ArgumentError(f"unknown pass {name!r}; in order, the passes are {listing(passes)}")
        lines: list[str] = []

        def watch(done: str, func: Buffer, body: Body) -> None:
            if done == name:
                lines.extend([f"kernel {func.name}:", *show_body(body, "  ")])

        self._variants.lower(usual_call(self._pipeline), watch)
        return "\n".join(lines) + "\n"

    def diff(self, other: Kernel | Schedule) -> str:
        """A unified diff from this kernel's CUDA to another's, or to that of the algorithm under another schedule."""
        if isinstance(other, Schedule):
            variants = Variants(self._pipeline, other, self._code.arch)
        elif isinstance(other, Kernel):
            variants = other._variants
        else:
            raise ArgumentError(f"diff takes an sc.Kernel or an sc.Schedule, not {other!r}")
        old, new = (each.source(each.usual).text.splitlines(keepends=True) for each in (self._variants, variants))
        suffix = "c" if self._code.arch.simd_bytes else "cu"
        return "".join(difflib.unified_diff(old, new, f"before.{suffix}", f"after.{suffix}"))

    def report(
        self, /, *, card: Card | str | None = None, sizes: Mapping[Any, int] | None = None, **lengths: int
    ) -> Any:
        """What a call does at the sizes given by name, on `card`: by default the GPU, or one of the architecture.

        It is an `sc.Report`, or for `device="cpu"` an `sc.CpuReport`.
        """
        return self._report(self._card(card), self._sizes(sizes, lengths), self._shown_bound())

    def _report(self, card: Card, sizes: Mapping[Size, int], ready: Collection[str]) -> Report | CpuReport:
        if self._code.arch.simd_bytes:
            return make_cpu_report(self._variants, sizes, ready, card)
        return make_report(self._variants, sizes, ready, card, usage_of_kernels)

    def _card(self, card: Card | str | None) -> Card:
        if (arch := self._code.arch).simd_bytes:
            if card is not None and getattr(card, "arch", None) not in ISAS:
                self._refuse_c("a GPU as card=")
            return card if isinstance(card, Card) else self._code.card
        if card is None:
            return self._code.card
        if (card := find_card(card)).arch in ISAS:
            raise ArgumentError(f'this kernel shows CUDA, and the {card.name} needs device="cpu" in compile')
        if ARCHS[card.arch].number < arch.number:
            raise ArgumentError(f'this kernel is for {arch}, and the {card.name} needs arch="{card.arch}" in compile')
        return card

    def explore(
        self,
        path: str | os.PathLike[str] | None = None,
        /,
        *,
        name: str | None = None,
        beside: Mapping[str, Schedule] | Sequence[Schedule] | None = None,
        card: Card | str | None = None,
        tensor: Tensor | str | None = None,
        steps: bool | None = None,
        sizes: Mapping[Any, int] | None = None,
        **named: Any,
    ) -> Page:
        """A web page that steps through the schedule, and those `beside` it. It is written to `path`, if one is given.

        Give sizes, or inputs that tell them, by name. On a GPU, or with `device="cpu"`, each step is timed, unless a
        `card` is named. `tensor` is the one to draw. A long pipeline is shown whole, unless `steps` is true.
        """
        return explore(self, path, name, beside, card, tensor, steps, sizes, named)

    def profile(self, /, *arrays: Any, sizes: Mapping[Any, int] | None = None, **inputs: Any) -> Profile:
        """Each kernel of a call with these inputs: its floor and, unless it is simulated, its time."""
        self._check(arrays, inputs, complete=True)
        variants = self._code.running
        found = variants.sizes(self._shapes(inputs), sizes)
        times = self._code.runner.time_launches(inputs, self._bound, sizes)
        return make_profile(variants, found, self._bound, self._code.target.card(variants.arch), times)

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
        self._refuse_c("draw")
        name = tensor.name if isinstance(tensor, Tensor) else tensor
        return draw_tile(trace_tile(self._variants, self._sizes(sizes, lengths), name, block))

    def export(
        self, folder: str | os.PathLike[str], name: str | None = None, *, weights_file: bool = False
    ) -> tuple[Path, ...]:
        """Writes `name`.cu or .c, and `name`.h, with a C function that runs the kernels, and returns their paths.

        With `weights_file`, the bound arrays go into a third file, `name`.weights, which another function loads.
        """
        funcs = {func.name for func in self._pipeline.definitions}  # which the exported code makes for itself
        bound = {key: value for key, value in self._shown_bound().items() if key not in funcs}
        return export(self._variants, _on_host(bound), as_path(folder, "the folder"), name, weights_file)

    def _shapes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shapes of these inputs, and of those that are bound."""
        values = {**self._bound, **inputs}
        given = ((b, values[b.name]) for b in self._pipeline.inputs if b.name in values)
        return {b.name: tuple((value if hasattr(value, "shape") else host_array(value, b)).shape) for b, value in given}

    def _sizes(self, *given: object, inputs: Mapping[str, Any] | None = None) -> dict[Size, int]:
        """All the sizes of a call, as some dictionaries of them and some inputs tell."""
        return self._variants.within_memory(told_sizes(self._pipeline, self._shapes(inputs or {}), *given))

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
        if is_traced():
            return _call_untraced(self, *arrays, out=out, stream=stream, sizes=sizes, **inputs)
        if arrays or inputs.keys() != self._unbound:
            self._check(arrays, inputs, complete=True)
        for value in inputs.values():
            if hasattr(value, "__dask_graph__") and is_lazy(unlabelled(value)):  # the first test spares a call
                plain, inputs = self._holding(self._constants), {name: unlabelled(v) for name, v in inputs.items()}
                return call_lazily(plain, self._pipeline, self._bound_inputs() | inputs, out, stream, sizes)
        if special := in_special_mode():
            refuse_tracers(inputs.values())
        for value in inputs.values():
            if (special or getattr(value, "requires_grad", False)) and needs_gradient(value):
                if out is not None:
                    raise ArgumentError(
                        "an input requires a gradient, which out= cannot carry; drop out=, or detach() it"
                    )
                return call_with_autograd(self, inputs, stream, sizes, compile)
        if out is not None and (hasattr(out, "__dask_graph__") or self._pipeline.several):
            refuse_lazy_out(out)
        try:
            result = self._code.runner(inputs, self._bound, out, stream, sizes)
        except ArgumentError:
            if not (converted := autocast(self, inputs)):
                raise
            result = self._code.runner(inputs | converted, self._bound, out, stream, sizes)
        if out is not None:
            mark_written(out)
        return result

    def _launcher(self, sizes: Mapping[Any, int], device: int) -> Launcher:
        """What launches the kernel at these sizes, given bare addresses, on the current GPU, which is `device`."""
        if self.device != "cuda":
            raise ArgumentError(f'a launcher needs device="cuda", and this kernel runs on "{self.device}"')
        return cast("GpuRunner", self._code.runner).launcher(self._sizes(sizes), self._bound, device)

    def _holding(self, bound: dict[str, Any]) -> Kernel:
        """A kernel with these inputs bound. It shares the variants and the loaded code."""
        kernel = object.__new__(Kernel)
        vars(kernel).update(vars(self))
        kernel._bound, kernel._unbound = Kept(bound), {b.name for b in self._pipeline.inputs} - bound.keys()
        return kernel

    def bind(self, /, *arrays: Any, **inputs: Any) -> Kernel:
        """A kernel that holds its own copy of these inputs, where it reads them, and takes only the others."""
        self._check(arrays, inputs, complete=False)
        binder = self._code.binder
        return self._holding(binder.with_funcs(binder.bind(self._bound, inputs)))

    def simulate(self, /, *arrays: Any, sizes: Mapping[Any, int] | None = None, **inputs: Any) -> Simulation:
        """Runs on the simulator, whatever the kernel's device, and counts the memory traffic."""
        self._check(arrays, inputs, complete=True)
        self._refuse_c("simulate")
        bound = {name: getattr(value, "array", value) for name, value in self._shown_bound().items()}
        output, traffic = SimulatedRunner(self._variants, build=False).run(inputs, bound, None, sizes)
        loaded, stored = ({memory: traffic[memory, action] for memory in MEMORIES} for action in ("load", "store"))
        return Simulation(output, loaded, stored)

    def _check(self, arrays: tuple[Any, ...], inputs: Mapping[str, Any], complete: bool) -> None:
        if arrays:
            refuse_positional(self._pipeline)
        bound = [buffer.name for buffer in self._pipeline.given if buffer.name in self._bound]
        if again := [name for name in inputs if name in bound]:
            raise ArgumentError(
                f"{listing(again)} is already bound; give new values to the kernel that bind was called on"
            )
        check_names(self._pipeline, [*bound, *inputs], complete)


_call_untraced = untraced(Kernel.__call__)


def _on_host(kept: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to_host() if hasattr(value, "to_host") else value for name, value in kept.items()}


def _rebuild(recipe: Recipe, asked: Device | None, bound: dict[str, Any]) -> Kernel:
    with COMPILING:
        return _unpickled(recipe, asked).bind(**bound)


@functools.lru_cache(256)
def _unpickled(recipe: Recipe, asked: Device | None) -> Kernel:
    """The recipe's kernel, which a process lowers and builds once, however often it is sent."""
    target = usable_target(asked)
    on_cpu = asked is None and target.device == "cpu"  # which has automatic schedules of its own
    code = Code(
        recipe.pipeline, None if on_cpu and recipe.automatic else recipe.schedule, recipe.sizes, target, recipe.arch
    )
    try:
        return Kernel(code, pinned=asked is not None)
    except ArgumentError:
        if asked:
            raise
    # It was made for whatever device there is, and this GPU cannot run its architecture.
    schedule, arch = None if recipe.automatic else recipe.schedule, find_arch(code.card.arch)
    return Kernel(Code(recipe.pipeline, schedule, recipe.sizes, target, arch), pinned=False)

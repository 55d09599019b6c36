"""What a worker does with a candidate: lowers it, models it, compiles it and, with no GPU, checks it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from ...analysis.cards import Card
from ...analysis.estimate import microseconds
from ...analysis.load import load_of
from ...analysis.report import Usage
from ...cache import in_hand
from ...codegen.pickling import pack, unpack
from ...codegen.variants import Variants
from ...errors import Error
from ...ir.hardware import Arch
from ...ir.index import Size
from ...lang.algorithm.pipeline import Pipeline
from ...lang.algorithm.shapes import shape_of
from ...lang.schedule.directives import PlaceDirective
from ...lang.schedule.schedule import Schedule
from ...lower.stages.repack import pipeline_for
from ...runtime.bench import steady_inputs
from ...runtime.code import Code
from ...runtime.cpu.runner import build_kernels
from ...runtime.cuda import nvrtc
from ...runtime.devices import target_of
from ...runtime.kernel import Kernel
from ...runtime.simulator.memory import SimulationFault
from ...runtime.target import Device, Target
from ..checking import QUICK_STEPS, make_inputs, quick_sizes, simulator_steps
from .crop import Crop

Fate: TypeAlias = Literal["ranked", "pruned", "refused", "wrong"]
FATES = get_args(Fate)


@dataclass(frozen=True)
class Built:
    """What a worker made of a schedule.

    `lowered` is the packed Variants, and `codes` their machine code as the cache would hold it.
    """

    fate: Fate
    problem: str | None = None
    refusal: str | None = None  # lowering's, which is no surprise in a schedule that the search made
    modelled: float = math.inf
    spilled_bytes: int = 0
    lowered: bytes | None = None
    codes: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """What all the candidates share. `machine` is the architecture that the code is built for."""

    pipeline: Pipeline
    sizes: dict[Size, int]
    arch: Arch
    card: Card
    device: Device
    machine: str
    tolerance: float | None = None

    @property
    def target(self) -> Target:
        return target_of(self.device)

    @property
    def timed(self) -> bool:
        """Whether the candidates are run and timed. If not, the workers check them, and the model ranks them."""
        return self.target.timing is not None

    def steady(self, schedule: Schedule) -> set[str]:
        """The inputs to bind. The first is the data if it is also the largest, and repacking that costs each call."""
        inputs = self.pipeline.given
        largest = max(inputs, key=lambda buffer: math.prod(shape_of(buffer, self.sizes)), default=None)
        placed = {directive.tensor for directive in schedule._directives if isinstance(directive, PlaceDirective)}
        return steady_inputs(schedule) - {first.name for first in inputs[:1] if first is largest} | placed

    def check_sizes(self) -> dict[Size, int] | None:
        """The sizes for a check with no GPU. None if even the smallest would take too long."""
        sizes = quick_sizes(self.pipeline, self.sizes, list(self.sizes))
        return sizes if simulator_steps(self.pipeline, sizes) <= 2 * QUICK_STEPS else None

    def kernel(self, schedule: Schedule, built: Built) -> Kernel:
        variants = unpack(built.lowered, self.pipeline) or Variants(self.pipeline, schedule, self.arch)
        return Kernel(Code.of(variants, self.target))

    def build(self, schedule: Schedule, most_modelled: float) -> Built:
        codes: dict[str, bytes] = {}
        try:
            with in_hand(codes):
                return replace(self._build(schedule, most_modelled), codes=codes)
        except Error as error:
            return Built("refused", refusal=str(error))
        except Exception as error:  # a fault of the compiler costs only this candidate
            return Built("refused", f"{type(error).__name__}: {error}")

    def _build(self, schedule: Schedule, most_modelled: float) -> Built:
        variants, steady = Variants(self.pipeline, schedule, self.arch), self.steady(schedule)
        program = variants.program(variants.plain_call(self.sizes))
        ahead = [repack for repack in program.repacks if repack.source.name in steady]
        if self.arch.simd_bytes:  # a CPU times them all
            build_kernels(variants, program, program.live(self.sizes, {repack.buffer.name for repack in ahead}))
            return Built("ranked", lowered=pack(variants, self.pipeline))
        loads = {
            n: load_of(launch, self.sizes, self.card)
            for n, launch in enumerate(program.launches)
            if all(shape_of(launch.output, self.sizes)) and launch.output not in [repack.buffer for repack in ahead]
        }
        if sum(microseconds(load, self.card) for load in loads.values()) > most_modelled:
            return Built("pruned")
        usage = self._compile(variants)
        if self.timed:
            for repack in ahead:  # `bind` runs each as a kernel of its own
                self._compile(Variants(pipeline_for(repack), Schedule(), self.arch))
        elif problem := self._fault(Kernel(Code.of(variants, self.target))):
            return Built("wrong", problem)
        for n, load in loads.items() if usage else ():
            load.registers = usage[n].registers
        modelled = sum(microseconds(load, self.card) for load in loads.values())
        spilled = sum(usage[n].spilled_bytes for n in loads if usage)
        return Built("ranked", modelled=modelled, spilled_bytes=spilled, lowered=pack(variants, self.pipeline))

    def _compile(self, variants: Variants) -> list[Usage]:
        """The registers of each launch at these sizes, or nothing with no NVRTC."""
        program = variants.program(variants.plain_call(self.sizes))
        source = variants.print(program)
        usage = nvrtc.usage_of_kernels(source, program.target(self.machine))
        return [usage[name] for name in source.kernels if usage]

    def _fault(self, kernel: Kernel) -> str | None:
        if self._case is None:
            return None
        arguments, crop = self._case
        try:
            result = kernel(**arguments)
        except SimulationFault as error:
            return str(error)
        return crop.fault(result if self.pipeline.several else [result], self.tolerance)

    @cached_property
    def _case(self) -> tuple[dict[str, Any], Crop] | None:
        if (sizes := self.check_sizes()) is None:
            return None
        arguments = make_inputs(self.pipeline, {}, sizes, 0)
        return arguments, Crop(self.pipeline, sizes, arguments)

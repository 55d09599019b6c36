"""Sorts a schedule's directives by the Func they are aimed at, and resolves the tensors they name."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, assert_never

from ..errors import ScheduleError, listing
from ..ir.expr import Buffer
from ..ir.hardware import Arch
from ..ir.text import axis_labels
from ..lang.algorithm.pipeline import Definition, Pipeline
from ..lang.schedule.directives import (
    BufferDirective,
    CacheHaloDirective,
    ComputeAtDirective,
    ComputeRootDirective,
    ComputeWithDirective,
    Directive,
    InlineDirective,
    LoopDirective,
    OnDirective,
    OverlapDirective,
    PipelineDirective,
    PlaceDirective,
    PlacementDirective,
    StageDirective,
)
from ..lang.schedule.schedule import Schedule

_Placing = TypeVar("_Placing", PlacementDirective, PlaceDirective, StageDirective)


@dataclass(frozen=True)
class Staging:
    """A `stage` directive, with the `cache_halo` that changes it."""

    reader: Buffer
    tensor: Buffer
    directive: StageDirective
    cache_halo: CacheHaloDirective | None = None


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    arch: Arch
    schedule: Schedule
    loops: dict[Buffer, list[LoopDirective]]
    stagings: list[Staging]
    placements: dict[Buffer, PlacementDirective]  # where a Func is computed
    places: dict[Buffer, PlaceDirective]  # where an input lives
    rings: dict[Buffer, list[PipelineDirective]]
    labels: dict[str, tuple[str, ...]]  # of each tensor's axes
    results: dict[Buffer, StageDirective] = field(default_factory=dict)  # the stage of a Func's own
    wholes: dict[Buffer, Buffer] = field(default_factory=dict)  # the Func that each array of partial results is for
    cleared: set[Buffer] = field(default_factory=set)  # the arrays that a kernel scatters into

    @cached_property
    def overlaps(self) -> bool:
        """Whether kernels may start early. None does if an input is asked to be in a `__constant__` symbol."""
        asked = any(isinstance(directive, OverlapDirective) for directive in self.schedule._directives)
        return asked and self.arch.has_early_launch and all(each.space != "constant" for each in self.places.values())

    @cached_property
    def concatenations(self) -> dict[Buffer, ComputeRootDirective]:
        """The Funcs that are made by their parts' kernels. A CPU copies the parts."""
        roots = {func: each for func, each in self.placements.items() if isinstance(each, ComputeRootDirective)}
        return {func: each for func, each in roots.items() if each.in_place and not self.arch.simd_bytes}

    @cached_property
    def numbers(self) -> dict[int, int]:
        """The place of each directive in the schedule, by its id."""
        return {id(directive): n for n, directive in enumerate(self.schedule._directives)}

    @cached_property
    def _stages(self) -> dict[Buffer, list[StageDirective]]:
        found = defaultdict(list)
        for staging in self.stagings:
            found[staging.reader].append(staging.directive)
        return found

    def fusion(self, func: Buffer) -> ComputeAtDirective | None:
        """The directive that fuses the Func into its readers' kernel, if one does."""
        placement = self.placements.get(func)
        return placement if isinstance(placement, ComputeAtDirective) else None

    def nests_of(self, root: Buffer, funcs: Mapping[Buffer, Definition]) -> list[Buffer]:
        """The Func and all those that are fused into its kernel, the nearest first."""
        nests, seen = [root], {root}
        for nest in nests:
            nests += (new := [tensor for tensor in funcs[nest].tensors if self.fusion(tensor) and tensor not in seen])
            seen.update(new)
        return nests

    def aimed_at(self, func: Buffer) -> list[Directive]:
        """The Func's directives, until `with_parts` hands some over."""
        stages = self._stages.get(func, ())
        return [*self.loops[func], *stages, *self.rings[func], *filter(None, [self.results.get(func)])]

    def named_sites(self, func: Buffer, funcs: Mapping[Buffer, Definition]) -> set[str]:
        """The names of the loops that a stage or a ring of the Func, or a Func fused into it, is put at."""
        stages = (staging.directive for staging in self.stagings if staging.reader is func)
        fusions = filter(None, map(self.fusion, self.nests_of(func, funcs)[1:]))
        results = [self.results[func]] if func in self.results and self.arch.simd_bytes else []
        buffers: list[BufferDirective] = [*stages, *fusions, *results]
        named = {each.at for each in buffers if each.at} | {ring.loop for ring in self.rings[func]}
        # These two exist only if something asks for them, or on a GPU.
        gathered = (name for each in buffers if isinstance(each, StageDirective) for name in each.gather or ())
        others = {*gathered, *(each.per for each in buffers)} if self.arch.simd_bytes else set()
        return named | {name for name in ("block", "point") if name in others}

    def blame(self, kinds: tuple[type[Directive], ...], message: str) -> ScheduleError:
        """An error that no one directive causes: it points at the last of the likely kind."""
        likely = [directive for directive in self.schedule._directives if isinstance(directive, kinds)]
        return likely[-1].error(message) if likely else ScheduleError(message)


def make_plan(pipeline: Pipeline, schedule: Schedule, arch: Arch) -> Plan:
    plan = Plan(pipeline, arch, schedule, defaultdict(list), [], {}, {}, defaultdict(list), _labels(pipeline))
    inputs, funcs = ({buffer.name: buffer for buffer in kind} for kind in (pipeline.inputs, pipeline.definitions))
    tensors = inputs | funcs
    func: Buffer = pipeline.output
    for directive in schedule._directives:
        match directive:
            case OnDirective():
                func = _find(directive.func, funcs, "Func", directive) if directive.func else pipeline.output
            case PlaceDirective():
                _set_once(plan.places, _find(directive.tensor, inputs, "input", directive), directive)
            case StageDirective() if directive.tensor == func.name:
                _set_once(plan.results, func, directive)
            case StageDirective():
                plan.stagings.append(Staging(func, _find(directive.tensor, tensors, "tensor", directive), directive))
            case CacheHaloDirective():
                _cache_halo(plan.stagings, func, _find(directive.tensor, tensors, "tensor", directive), directive)
            case OverlapDirective():
                pass
            case PipelineDirective():
                plan.rings[func].append(directive)
            case ComputeAtDirective() | ComputeWithDirective(func=None) | InlineDirective() if func in pipeline.outputs:
                raise directive.error(f"{func.name} is an output; first aim at a Func that it reads, with on(func)")
            case ComputeAtDirective() | ComputeWithDirective() | InlineDirective() | ComputeRootDirective():
                _set_once(plan.placements, func, directive)
            case _ if isinstance(directive, LoopDirective):
                plan.loops[func].append(directive)
            case _:
                assert_never(directive)
    return plan


def _labels(pipeline: Pipeline) -> dict[str, tuple[str, ...]]:
    """Names for each tensor's axes: a Func's own, and for an input those of its first read."""
    labels = {func.name: tuple(axis.name for axis in each.axes) for func, each in pipeline.definitions.items()}
    for read in (read for each in pipeline.definitions.values() for read in each.reads()):
        if read.buffer.name not in labels:
            labels[read.buffer.name] = axis_labels(read.indices)
    return labels


def loop_directives(schedule: Schedule) -> list[LoopDirective]:
    """The directives of a schedule that only changes the loops of one Func."""
    found = [directive for directive in schedule._directives if isinstance(directive, LoopDirective)]
    assert len(found) == len(schedule), schedule
    return found


def _find(name: str, known: Mapping[str, Buffer], kind: str, directive: Directive) -> Buffer:
    if name not in known:
        raise directive.error(f"unknown {kind} {name!r}; the {kind}s are {listing(known)}")
    return known[name]


def _set_once(chosen: dict[Buffer, _Placing], buffer: Buffer, directive: _Placing) -> None:
    if chosen.setdefault(buffer, directive) != directive:
        raise directive.error(f"{buffer.name} is already placed by {chosen[buffer]}; keep one of the two")


def _cache_halo(stagings: list[Staging], func: Buffer, tensor: Buffer, directive: CacheHaloDirective) -> None:
    for position, staging in enumerate(stagings):
        if (staging.reader, staging.tensor, staging.directive.space) == (func, tensor, "shared"):
            stagings[position] = Staging(func, tensor, staging.directive, directive)
            return
    raise directive.error(f'{tensor.name} has no shared stage to shrink; put stage({tensor.name!r}, "shared") first')

"""Works out a report: the access count of each kernel, the hardware's limits and the card's ceilings."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..codegen.statements import Source
from ..codegen.variants import Variants
from ..errors import ArgumentError
from ..ir.expr import Buffer
from ..ir.hardware import ARCHS, WARP, Arch
from ..ir.index import Size
from ..ir.program import Launch, Program
from ..ir.tensor_cores import OPERAND_TYPES
from ..lang.algorithm.shapes import elements_of, shape_of
from ..lower import KernelLowerer
from ..lower.gpu.barriers import reserved_barriers
from .access_count import AccessCount
from .advice import Adviser
from .cards import Card, tensor_peak
from .cost_tree import CostTree
from .launches import operand_types, reported
from .report import MEMORIES, AccessReport, LaunchReport, Report, StageReport, Usage
from .transactions import Tally, tally_block
from .trials import Trials
from .work import algorithm_work, bytes_of, ideal_bytes, slower_ceiling

_WORTH_A_TRIAL = 0.01  # of the longest kernel's time


def make_report(
    variants: Variants,
    sizes: Mapping[Size, int],
    ready: Collection[str],
    card: Card,
    usage_of: Callable[[Source, str], Mapping[str, Usage]],
) -> Report:
    """The report for aligned arrays, and small inputs on the host. The kernels of `ready` arrays are skipped.

    `usage_of` builds a text for an architecture, and tells what it can of each kernel.
    """
    program, pipeline = variants.program(call := variants.plain_call(sizes)), variants.pipeline
    arch = _arch_on(card, variants.arch, program)
    source, target = variants.source(program), program.target(arch)
    usage = usage_of(source, target)
    studies = [
        _Study(program.launches[number], sizes, arch, card, usage.get(source.kernels[number]))
        for number in reported(pipeline, program, sizes, ready)
    ]
    launches, whole = [study.report for study in studies], _whole(studies)
    on_tensor_cores = operand_types(pipeline, program, (study.launch for study in studies))
    work = algorithm_work(pipeline, sizes, on_tensor_cores)
    ideal = ideal_bytes(pipeline, sizes)
    bound, floor = slower_ceiling(work, ideal, card)
    lowerer = KernelLowerer(pipeline, variants.arch, call)
    least = _WORTH_A_TRIAL * max(launch.uncached_microseconds for launch in launches)

    def warnings(study: _Study) -> Iterator[str]:
        worth = study.report.uncached_microseconds >= least
        trials = Trials(variants, program, sizes, lowerer if worth else None, study.tree, study.tallies)
        return Adviser(trials, card, arch, study.report, study.floor_microseconds).warnings()

    return Report(
        **vars(replace(whole, name=pipeline.name)),
        sizes={size.name: sizes[size] for size in pipeline.sizes},
        card=card,
        multiply_adds=work["multiply_adds"],
        flops=work["flops"],
        recomputation=whole.executed_flops / work["flops"] if work["flops"] else 1.0,
        ideal_bytes=ideal,
        ideal_flops_per_byte=_ratio(work["flops"], ideal),
        peak_teraflops=max((tensor_peak(card, name) for name in on_tensor_cores.values()), default=card.teraflops),
        bound=bound,
        floor_microseconds=floor,
        stages=_stages(studies, variants, sizes),
        warnings=tuple(dict.fromkeys(warning for study in studies for warning in warnings(study))),
        launches=tuple(launches),
    )


def _arch_on(card: Card, wanted: Arch, program: Program) -> Arch:
    """The architecture that a card runs a program as.

    Machine code is built for the card. A card of the table may also stand in for a newer one that it lacks.
    """
    arch = max(ARCHS[card.arch], wanted, key=lambda arch: arch.number)
    if program.hopper_only and not arch.has_wgmma:
        raise ArgumentError(
            f"this kernel uses wgmma, which only sm_90 has, and the {card.name} is {arch}; "
            f'compile with arch="{arch}", which uses mma.sync'
        )
    if (needed := max(launch.shared_bytes for launch in program.launches)) > arch.shared_bytes:
        raise ArgumentError(
            f"a block needs {needed} bytes of shared memory, and the {card.name} allows {arch.shared_bytes}; "
            f'compile with arch="{arch}" to see what to change'
        )
    return arch


class _Study:
    """The counts and the report of one launch."""

    def __init__(self, launch: Launch, sizes: Mapping[Size, int], arch: Arch, card: Card, usage: Usage | None) -> None:
        self.launch, warps = launch, -(-launch.threads // WARP)
        registers = usage.registers if usage else None
        limits = arch.resident_blocks(launch.threads, launch.shared_bytes, registers, reserved_barriers(launch))
        limit = min(limits, key=limits.__getitem__)
        grid = launch.grid_at(sizes, limits[limit] * card.multiprocessors)
        self.tree = CostTree(launch, sizes, grid)
        self.counts = counts = AccessCount(self.tree)
        self.tallies = tally_block(self.tree, counts.interior)
        blocks = math.prod(grid)
        loaded, stored, block_loaded, block_stored = (
            {memory: count((memory, action)) for memory in MEMORIES}
            for count in (counts.total, counts.inside)
            for action in ("load", "store")
        )
        work: dict[Any, int] = {name: counts.total(name) for name in ("singles", "doubles", *OPERAND_TYPES)}
        bound, time = slower_ceiling(work, loaded["global"] + stored["global"], card)
        arrays = bytes_of(launch.arrays, sizes)
        self.floor_microseconds = slower_ceiling(work, min(arrays, loaded["global"] + stored["global"]), card)[1]
        self.report = LaunchReport(
            name=", ".join(output.name for output in launch.outputs),
            blocks=blocks,
            threads=launch.threads,
            shared_bytes=launch.shared_bytes,
            registers=registers,
            spilled_bytes=usage.spilled_bytes if usage else None,
            occupancy=limits[limit] * warps / arch.warps,
            occupancy_limit=limit,
            serial_steps=counts.serial_steps,
            idle_threads=counts.total("idle threads") / (blocks * launch.threads),
            divergence=counts.total("divergent warps") / (blocks * warps),
            interior_divergence=counts.inside("divergent warps") / warps,
            executed_flops=counts.total("flops"),
            tensor_flops=counts.total("tensor flops"),
            loaded=loaded,
            stored=stored,
            block_loaded=block_loaded,
            block_stored=block_stored,
            flops_per_loaded_byte=_ratio(counts.inside("flops"), block_loaded["global"]),
            flops_per_byte=_ratio(counts.inside("flops"), block_loaded["global"] + block_stored["global"]),
            accesses=self._accesses(),
            uncached_bound=bound,
            uncached_microseconds=time,
            exact=bool(counts.exact),
        )

    def _accesses(self) -> tuple[AccessReport, ...]:
        totals: dict[tuple[Buffer, str], Tally] = defaultdict(Tally)
        for touch, tally in self.tallies.items():
            totals[touch.buffer, touch.action].add(tally)
        reports = (AccessReport(b.name, b.space, action, **vars(tally)) for (b, action), tally in totals.items())
        return tuple(sorted(reports, key=lambda report: (report.memory, report.action)))


def _whole(studies: Sequence[_Study]) -> LaunchReport:
    parts = [study.report for study in studies]
    if len(parts) == 1:
        return parts[0]

    def total(name: str) -> Any:
        return sum(getattr(part, name) for part in parts)

    def mean(name: str, weights: list[int]) -> float:
        return _ratio(sum(getattr(part, name) * weight for part, weight in zip(parts, weights)), sum(weights))

    flops = sum(study.counts.inside("flops") * study.report.blocks for study in studies)
    loads = sum(part.block_loaded["global"] * part.blocks for part in parts)
    stores = sum(part.block_stored["global"] * part.blocks for part in parts)
    sums = ("blocks", "serial_steps", "executed_flops", "tensor_flops", "uncached_microseconds")
    return replace(
        max(parts, key=lambda part: part.uncached_microseconds),
        **{name: total(name) for name in sums},
        idle_threads=mean("idle_threads", [part.blocks * part.threads for part in parts]),
        divergence=mean("divergence", [part.blocks * -(-part.threads // WARP) for part in parts]),
        loaded={memory: sum(part.loaded[memory] for part in parts) for memory in MEMORIES},
        stored={memory: sum(part.stored[memory] for part in parts) for memory in MEMORIES},
        flops_per_loaded_byte=_ratio(flops, loads),
        flops_per_byte=_ratio(flops, loads + stores),
        exact=all(part.exact for part in parts),
    )


def _stages(studies: Sequence[_Study], variants: Variants, sizes: Mapping[Size, int]) -> dict[str, StageReport]:
    """The stages' reports, by name.

    A tensor's name goes to its first shared stage, or else to its first. The others get their memory added.
    """
    found: dict[str, list[StageReport]] = defaultdict(list)
    for study in studies:
        copies = {place.buffer: place.copies for place in study.launch.shared}
        for stage in study.launch.stages:
            buffer, count = stage.buffer, copies.get(stage.buffer, 1)
            filled = elements_of(buffer, sizes) if buffer.space == "global" else study.counts.total(buffer)
            report = StageReport(
                tensor=stage.tensor.name,
                memory=buffer.space,
                shape=shape_of(buffer, sizes),
                copies=count,
                bytes=count * bytes_of([buffer], sizes),
                repeats=_ratio(filled, elements_of(stage.tensor, sizes)),
                directive=str(variants.schedule._directives[stage.directive]),
            )
            found[report.tensor].append(report)
    named = {}
    for tensor, reports in found.items():
        main, seen = min(reports, key=lambda report: report.memory != "shared"), Counter[str]()
        for report in reports:
            seen[report.memory] += 1
            number = seen[report.memory] if seen[report.memory] > 1 else ""
            named[tensor if report is main else f"{tensor}:{report.memory}{number}"] = report
    return named


def _ratio(count: float, base: float) -> float:
    return count / base if base else math.inf if count else 0.0

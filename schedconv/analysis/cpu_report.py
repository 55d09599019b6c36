"""What `kernel.report` returns for a CPU, and how it is worked out from the lowered program."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..codegen.variants import Variants
from ..errors import listing
from ..ir.expr import Access, Buffer, Expr, nodes
from ..ir.hardware import KB, Isa
from ..ir.index import LaneCount, Size, Var
from ..ir.program import Launch, Program
from ..ir.stmt import Store, find, own_exprs
from ..lang.algorithm.shapes import by_name, elements_of
from ..lang.schedule import directives as d
from .cards import Card
from .display import Printable, amount, paragraphs, share, table, text
from .launches import reported
from .report import Bound
from .tasks import runs
from .work import algorithm_work, arithmetic, ideal_bytes, slower_ceiling

if TYPE_CHECKING:
    from rich.console import RenderableType

_FOR_GPUS = d.PlaceDirective | d.CacheHaloDirective | d.PipelineDirective | d.PersistDirective | d.OverlapDirective
_CACHE_BYTES = KB * KB
_FEW_ACCUMULATORS, _LONG_SUM = 4, 16
_WORTH_A_WARNING = 0.05  # of the work


@dataclass(frozen=True)
class CpuLaunchReport:
    """What one kernel does. Counts are of the path away from borders, and of whole tiles."""

    name: str
    tasks: int
    scratch_bytes: int  # of each core
    lanes: int  # where it does the most
    accumulators: int  # vectors, or numbers, in its largest block of registers
    executed_flops: int
    vectorized: float  # the share of those that are done in vectors
    gathered: float  # the share of its vectors that are loaded lane by lane


@dataclass(frozen=True, repr=False)
class CpuReport(Printable):
    """What a call does at some sizes. `ignored` are the directives that change nothing on a CPU."""

    name: str
    sizes: dict[str, int]
    card: Card
    multiply_adds: int
    flops: int
    ideal_bytes: int
    bound: Bound
    floor_microseconds: float
    ignored: tuple[str, ...]
    warnings: tuple[str, ...]
    launches: tuple[CpuLaunchReport, ...]

    def __rich__(self) -> RenderableType:
        sizes = "".join(f", {name} = {length}" for name, length in self.sizes.items())
        cores = f"{self.card.multiprocessors} core{'s' * (self.card.multiprocessors > 1)}"
        rows = {
            "work": f"{self.multiply_adds:,} multiply-adds, of {self.flops:,} FLOP",
            "ideal": f"{self.ideal_bytes:,} bytes",
            "floor": f"{amount(self.floor_microseconds)} microseconds, bound by {self.bound}",
        }
        header = ("kernel", "tasks", "scratch bytes", "lanes", "accumulators", "in vectors", "gathered")
        lines = (
            [
                k.name,
                *map(amount, (k.tasks, k.scratch_bytes, k.lanes, k.accumulators)),
                *map(share, (k.vectorized, k.gathered)),
            ]
            for k in self.launches
        )
        parts = [text(f"{self.name}{sizes}, on {cores} of the {self.card.name}", "bold"), table(None, rows.items(), 2)]
        parts += [
            table(header, lines),
            *[text(f"On a CPU these change nothing: {listing(self.ignored)}.")] * bool(self.ignored),
        ]
        return paragraphs([*parts, *(text(f"warning: {warning}", "yellow") for warning in self.warnings)])


def make_cpu_report(variants: Variants, sizes: Mapping[Size, int], ready: Collection[str], card: Card) -> CpuReport:
    program, pipeline, isa = variants.program(variants.plain_call(sizes)), variants.pipeline, variants.arch
    assert isinstance(isa, Isa)
    live = [program.launches[number] for number in reported(pipeline, program, sizes, ready)]
    launches = [_launch_report(launch, sizes, isa) for launch in live]
    work, ideal = algorithm_work(pipeline, sizes, {}), ideal_bytes(pipeline, sizes)
    least = _WORTH_A_WARNING * sum(each.executed_flops for each in launches)
    warnings = (
        warning
        for launch, each in zip(live, launches)
        if each.executed_flops >= least
        for warning in _warnings(each, each.executed_flops / elements_of(launch.output, sizes), isa, card)
    )
    return CpuReport(
        pipeline.name,
        by_name({size: sizes[size] for size in pipeline.sizes}),
        card,
        work["multiply_adds"],
        work["flops"],
        ideal,
        *slower_ceiling(work, ideal, card),
        tuple(_ignored(variants, program)),
        tuple(warnings),
        tuple(launches),
    )


def _launch_report(launch: Launch, sizes: Mapping[Size, int], isa: Isa) -> CpuLaunchReport:
    flops: Counter[int] = Counter()  # by lanes
    loads: Counter[Hashable] = Counter()
    for stmt, times, lanes in runs(launch, sizes, isa.simd_bytes):
        values = [node for root in own_exprs(stmt)[-1:] for node in nodes(root)]
        flops[lanes] += round(arithmetic(values)["flops"] * times * lanes)
        for read in (node for node in values if isinstance(node, Access) and node.buffer.space != "registers"):
            for lane in (
                s for s in read.address.symbols if isinstance(s, Var) and isinstance(s.extent.atom, LaneCount)
            ):
                loads[lane in (read.address - lane).symbols] += round(times) * (lanes > 1)
    lanes, total = max(flops, key=flops.__getitem__, default=1), flops.total()

    def registers(buffer: Buffer) -> int:
        counts = {symbol: lanes for n in buffer.shape for symbol in n.symbols}
        return int(math.prod(n.evaluate(counts) for n in buffer.shape) // (lanes if counts else 1))

    updated = {stmt.target.buffer for stmt in find(launch.body, Store) if stmt.target.buffer in _read(stmt.value)}
    sums = (each for each in updated if each.space == "registers" and not each.name.endswith("_copy"))
    in_lanes = [buffer for buffer in sums if lanes == 1 or not all(extent.fixed for extent in buffer.shape)]
    return CpuLaunchReport(
        name=", ".join(output.name for output in launch.outputs),
        tasks=int(launch.grid[0].evaluate(sizes)),
        scratch_bytes=launch.shared_bytes,
        lanes=lanes,
        accumulators=max(map(registers, in_lanes), default=0),
        executed_flops=total,
        vectorized=1 - flops[1] / total if total else 0.0,
        gathered=loads[True] / loads.total() if loads.total() else 0.0,
    )


def _read(value: Expr) -> set[Buffer]:
    return {node.buffer for node in nodes(value) if isinstance(node, Access)}


def _warnings(kernel: CpuLaunchReport, flops_of_an_output: float, isa: Isa, card: Card) -> Iterator[str]:
    name, long = kernel.name, flops_of_an_output >= 2 * _LONG_SUM
    if kernel.executed_flops and kernel.vectorized < 0.5:
        yield f"most of {name} is not in vectors; tile its last axis, or vectorize a part of that"
    elif kernel.gathered > 0.5:
        yield f"{name} loads most vectors lane by lane; put the lanes along the rows that it reads, or use order="
    if long and 0 < kernel.accumulators < _FEW_ACCUMULATORS:
        yield f"each step of the sum of {name} waits for the last; give it more vectors with per_thread"
    if kernel.accumulators >= isa.registers:
        yield f"{name} holds {kernel.accumulators} vectors, and {isa} has {isa.registers} registers; shrink per_thread"
    if kernel.scratch_bytes > _CACHE_BYTES:
        yield f"{name} has {kernel.scratch_bytes:,} bytes of scratch, more than a core's cache; shrink the tile"
    if kernel.tasks < card.multiprocessors and kernel.executed_flops > KB * KB:
        yield f"{name} has {kernel.tasks} tasks for {card.multiprocessors} cores; shrink the tile"


def _ignored(variants: Variants, program: Program) -> Iterator[str]:
    made = {stage.directive for launch in program.launches for stage in launch.stages}
    for number, directive in enumerate(variants.schedule._directives):
        if isinstance(directive, _FOR_GPUS) or (
            isinstance(directive, d.StageDirective) and directive.space == "registers"
        ):
            yield str(directive)
        elif isinstance(directive, d.StageDirective) and number in made:
            yield from (
                f"{option}= of {directive}" for option in ("copy", "vector", "block") if option in directive.keywords
            )

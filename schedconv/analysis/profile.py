"""What `kernel.profile` returns: each CUDA kernel of a call, with its time beside its floor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..codegen.variants import Variants
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Launch, Program
from ..ir.stmt import Mma, find
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import elements_of, shape_of
from ..lower.arena import plan_arena
from ..lower.stages.repack import pipeline_for
from .cards import Card
from .display import Printable, amount, paragraphs, share, table, text
from .report import Bound
from .work import algorithm_work, ideal_bytes, slower_ceiling

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class ProfileRow:
    """One CUDA kernel. Its floor is the card's time for its bytes or for its arithmetic, whichever is longer."""

    name: str
    shape: tuple[int, ...]
    flops: int
    bytes: int
    bound: Bound
    floor_microseconds: float
    microseconds: float | None  # None with no GPU
    share: float | None  # of the limit: the floor over the time


@dataclass(frozen=True, repr=False)
class Profile(Printable):
    card: Card
    rows: tuple[ProfileRow, ...]
    floor_microseconds: float
    microseconds: float | None
    bound_bytes: int  # of the bound arrays that the kernels read
    temporary_bytes: int

    def __rich__(self) -> RenderableType:
        def times(floor: float, taken: float | None) -> list[str]:
            return [f"{floor:,.1f}", *((f"{taken:,.1f}", share(floor / taken)) if taken else "--")]

        lines = [
            [row.name, " x ".join(map(str, row.shape)), row.bound, f"{row.flops / 1e6:,.1f}", f"{row.bytes / 1e6:,.2f}"]
            + times(row.floor_microseconds, row.microseconds)
            for row in self.rows
        ]
        lines.append(["all", "", "", "", "", *times(self.floor_microseconds, self.microseconds)])
        header = ("kernel", "result", "bound by", "MFLOP", "MB", "floor", "time", "of the limit")
        untimed = "; times need a GPU" * (self.microseconds is None)
        memory = f"{amount(self.bound_bytes)} bytes are bound, and temporaries share {amount(self.temporary_bytes)}."
        return paragraphs(
            [text(f"Microseconds on the {self.card.name}{untimed}", "bold"), table(header, lines, 3), memory]
        )


def make_profile(
    variants: Variants, sizes: Mapping[Size, int], ready: Collection[str], card: Card, times: Mapping[str, float]
) -> Profile:
    program = variants.program(variants.plain_call(sizes))
    launches, rows = [program.launches[number] for number in program.live(sizes, ready)], []
    for launch in launches:
        part = funcs_of(variants.pipeline, program, launch)
        kinds = [stmt.instruction.types[0] for stmt in find(launch.body, Mma)]
        # Of Funcs that share a kernel with a product, the product is taken to be the one with the most terms.
        heaviest = max(part.definitions, key=lambda func: _terms(part, func, sizes))
        work, moved = algorithm_work(part, sizes, dict(zip([heaviest], kinds))), ideal_bytes(part, sizes)
        if launch.output in program.wholes.values():  # the work is counted with the partial results
            work, moved = Counter(), sum(elements_of(b, sizes) * b.dtype.itemsize for b in launch.arrays)
        (bound, floor), taken = slower_ceiling(work, moved, card), times.get(launch.output.name)
        name, shape = ", ".join(output.name for output in launch.outputs), shape_of(launch.output, sizes)
        rows.append(
            ProfileRow(name, shape, work["flops"], moved, bound, floor, taken, floor / taken if taken else None)
        )
    read = {*(b for launch in launches for b in launch.arrays), *(b for b in program.inputs if b.space == "constant")}
    return Profile(
        card=card,
        rows=tuple(rows),
        floor_microseconds=sum(row.floor_microseconds for row in rows),
        microseconds=sum(times.values()) if times else None,
        bound_bytes=sum(elements_of(buffer, sizes) * buffer.dtype.itemsize for buffer in read if buffer.name in ready),
        temporary_bytes=plan_arena(program, sizes, ready).nbytes,
    )


def _terms(part: Pipeline, func: Buffer, sizes: Mapping[Size, int]) -> int:
    definition = part.definitions[func]
    return math.prod(axis.extent.evaluate(sizes) for axis in definition.axes + definition.reduced)


def funcs_of(pipeline: Pipeline, program: Program, launch: Launch) -> Pipeline:
    """The Funcs that a launch computes, as an algorithm whose inputs are the arrays that they read."""
    if repack := next((repack for repack in program.repacks if repack.buffer is launch.output), None):
        return pipeline_for(repack)
    func = program.wholes.get(launch.output, launch.output)
    outputs = next(each.outputs for each in program.launches if each.output is func)
    stored, needed, inside = {*program.temporaries, *program.outputs} - {*outputs}, {*outputs}, {}
    for func, definition in reversed(pipeline.definitions.items()):
        if func in needed and func not in stored:
            inside[func] = definition
            needed.update(read.buffer for read in definition.reads())
    return replace(pipeline, outputs=outputs, inputs=tuple(needed - inside.keys()), definitions=inside)

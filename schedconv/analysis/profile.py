"""What `kernel.profile` returns: each kernel of a call, with its time beside its floor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING

from ..codegen.variants import Variants
from ..ir.index import Size
from ..lang.algorithm.shapes import shape_of
from ..lower.arena import plan_arena
from .cards import Card
from .display import Printable, amount, paragraphs, share, table, text
from .launches import funcs_of, is_auxiliary, operand_types
from .report import Bound
from .work import algorithm_work, bytes_of, ideal_bytes, slower_ceiling

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True)
class ProfileRow:
    """One kernel. Its floor is the card's time for its bytes or for its arithmetic, whichever is longer."""

    name: str
    shape: tuple[int, ...]
    flops: int
    bytes: int
    bound: Bound
    floor_microseconds: float
    microseconds: float | None  # None on the simulator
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
    variants: Variants, sizes: Mapping[Size, int], ready: Collection[str], card: Card, times: Sequence[float]
) -> Profile:
    """The profile of a call whose launches took these `times`, if it was timed."""
    program = variants.program(variants.plain_call(sizes))
    launches, rows = [program.launches[number] for number in program.live(sizes, ready)], []
    on_tensor_cores = operand_types(variants.pipeline, program, launches)
    for launch, taken in zip_longest(launches, times):
        if is_auxiliary(program, launch):
            work, moved = Counter[Hashable](), bytes_of(launch.arrays, sizes)
        else:
            part = funcs_of(variants.pipeline, program, launch)
            work, moved = algorithm_work(part, sizes, on_tensor_cores), ideal_bytes(part, sizes)
        bound, floor = slower_ceiling(work, moved, card)
        name, shape = ", ".join(output.name for output in launch.outputs), shape_of(launch.output, sizes)
        rows.append(
            ProfileRow(name, shape, work["flops"], moved, bound, floor, taken, floor / taken if taken else None)
        )
    read = {*(b for launch in launches for b in launch.arrays), *(b for b in program.inputs if b.space == "constant")}
    return Profile(
        card=card,
        rows=tuple(rows),
        floor_microseconds=sum(row.floor_microseconds for row in rows),
        microseconds=sum(times) if times else None,
        bound_bytes=bytes_of((buffer for buffer in read if buffer.name in ready), sizes),
        temporary_bytes=plan_arena(program, sizes, ready).nbytes,
    )

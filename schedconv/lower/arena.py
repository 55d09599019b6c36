"""Lays a call's temporaries out in one block of memory. Two that are never live at once may share bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from ..ir.hardware import round_up
from ..ir.index import Size
from ..ir.program import Program
from ..lang.algorithm.shapes import elements_of

T = TypeVar("T")
ALIGNMENT = 512  # as the pools of CuPy and PyTorch give


@dataclass(frozen=True)
class Arena:
    offsets: Mapping[str, int]
    nbytes: int


def plan_arena(program: Program, sizes: Mapping[Size, int], ready: Collection[str]) -> Arena:
    """A temporary lives from its first launch to its last."""
    lengths = {
        buffer.name: round_up(elements_of(buffer, sizes) * buffer.dtype.itemsize, ALIGNMENT)
        for buffer in program.temporaries
        if buffer.name not in ready and buffer not in program.parts
    }
    lives: dict[str, tuple[int, int]] = {}
    for number, launch in enumerate(program.launches):
        for name in lengths.keys() & {program.home(buffer).name for buffer in (*launch.arrays, *launch.outputs)}:
            lives[name] = lives.get(name, (number,))[0], number
    offsets = first_fit(lengths, lives)
    parts = {part.name: offsets[whole.name] + n * part.dtype.itemsize for part, (whole, n) in program.parts.items()}
    return Arena(offsets | parts, max((offsets[name] + lengths[name] for name in offsets), default=0))


def first_fit(lengths: Mapping[T, int], lives: Mapping[T, tuple[int, int]]) -> dict[T, int]:
    """The largest first, each at the lowest offset that is free from the start of its life to the end."""
    offsets: dict[T, int] = {}
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        (first, last), offset = lives[name], 0
        rivals = (other for other in offsets if lives[other][0] <= last and first <= lives[other][1])
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + lengths[name] > offsets[other]:
                offset = max(offset, offsets[other] + lengths[other])
        offsets[name] = offset
    return offsets

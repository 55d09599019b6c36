"""Lays a call's temporaries out in one block of memory. Two that are never live at once may share bytes."""

from collections.abc import Collection, Iterable, Mapping, Set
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
    steps = ({program.home(each).name for each in (*launch.arrays, *launch.outputs)} for launch in program.launches)
    offsets, nbytes = first_fit(lengths, steps)
    parts = {part.name: offsets[whole.name] + n * part.dtype.itemsize for part, (whole, n) in program.parts.items()}
    return Arena(offsets | parts, nbytes)


def first_fit(lengths: Mapping[T, int], steps: Iterable[Set[T]]) -> tuple[dict[T, int], int]:
    """The offset of each array, and the bytes of all. An array lives from the first of its `steps` to the last.

    The largest go first, each to the lowest offset that is free for all its life.
    """
    lives: dict[T, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        lives |= {name: (lives.get(name, (number,))[0], number) for name in step if name in lengths}
    lives = dict.fromkeys(lengths, (-1, -2)) | lives  # one whose launches a call leaves out is never live
    offsets: dict[T, int] = {}
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        (first, last), offset = lives[name], 0
        rivals = (other for other in offsets if lives[other][0] <= last and first <= lives[other][1])
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + lengths[name] > offsets[other]:
                offset = max(offset, offsets[other] + lengths[other])
        offsets[name] = offset
    return offsets, max((offsets[name] + lengths[name] for name in offsets), default=0)

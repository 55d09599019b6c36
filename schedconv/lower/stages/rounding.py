"""Rounds shared buffers up, so that a fused Func's threads compute whole parts and load whole vectors with no tests."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from ...ir.bounds import Predicate, Predicates, highest, less
from ...ir.expr import Buffer
from ...ir.hardware import CACHE_LINE, VECTOR_BYTES, round_up
from ..nests.loops import Loops
from .footprint import Box, Use, merged_axis

_MOST_GROWTH = 1.5  # of one axis
_FEW = 7  # more elements, which any axis may get


def _modest(wanted: float, count: int) -> bool:
    return wanted <= max(count * _MOST_GROWTH, count + _FEW)


def whole_parts(box: Box, loops: Loops, exact: int | None) -> tuple[Box, Predicates]:
    """The box that the loops cover with their dead iterations, and the tests that then keep nothing inside it.

    There is no room along the axis `exact`.
    """
    tails = []
    for d, axis in enumerate(loops.definition.axes):
        tail, covered = less(loops.values[axis], box.shape[d]), loops.values[axis].range[1] + 1
        if d != exact and tail in loops.tests[False] and _modest(covered, box.shape[d]):
            box = box.resized(d, box.base[d], int(covered))
            tails.append(tail)
    return box, tuple(tails)


def reached(box: Box, uses: Sequence[Use], tails: Collection[Predicate]) -> Box:
    """The box with what is read by the iterations that fail the `tails`."""
    places = [box.place_of(use) for use in uses if any(fact in tails for fact in use.facts)]
    for d, count in enumerate(box.shape):
        wanted = max((highest(place[d], enough=count - 1) + 1 for place in places), default=0)
        if wanted > count and _modest(wanted, count):
            box = box.resized(d, box.base[d], int(wanted))
    return box


def whole_lines(box: Box, tensor: Buffer) -> Box:
    """The box with long rows rounded up to a CPU's cache lines, so that each starts on one and has no tail."""
    last = len(box.shape) - 1
    if not box.shape or not box.stays(last) or box.pad:
        return box
    if tensor.shape[last] == box.shape[last] >= CACHE_LINE // tensor.dtype.itemsize:
        return box  # a copy would find nothing there
    grown = whole_vectors(box, tensor, CACHE_LINE, last if box.shape[last] > _FEW else None)
    return grown if math.prod(grown.shape) <= 2 * math.prod(box.shape) else box


def whole_vectors(box: Box, func: Buffer, size: int = VECTOR_BYTES, axis: int | None = None) -> Box:
    if not box.shape:
        return box
    d, width = merged_axis(replace(box, pad=0), func) if axis is None else axis, size // func.dtype.itemsize
    count = round_up(box.shape[d], width // math.gcd(width, math.prod(box.shape[d + 1 :])))
    return (
        box.resized(d, box.base[d], count) if box.shape[d] >= min(width, VECTOR_BYTES // func.dtype.itemsize) else box
    )


def off_banks(box: Box, func: Buffer, uses: Sequence[Use]) -> Box:
    """With a spare element after each row, if butterflies run along the rows, since their threads then read columns."""
    along = func.dtype.kind == "c" and len(box.shape) > 1 and len({use.coordinates[-1] for use in uses}) > 1
    return replace(box, pad=1) if along and not box.panel and box.shape[-1] % 2 == 0 else box

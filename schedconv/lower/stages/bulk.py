"""Moves a whole box between global and shared memory by the bulk copy engine, where that can take it."""

import math

import numpy as np

from ...ir.bounds import at_most, less, unproven
from ...ir.expr import Buffer
from ...ir.hardware import BULK_ALIGNMENT, BULK_EXTENT, BULK_RANK, BULK_STEP, VECTOR_BYTES
from ...ir.index import Index, index, product
from ...ir.program import Aligned, Condition
from ...ir.stmt import BulkCopy, BulkStore, TensorMap
from ..variant import Variant, multiple_of
from .footprint import Box, merged_axis


def bulk_copy(source: Buffer, target: Buffer, box: Box, ring: bool, variant: Variant) -> BulkCopy | None:
    """The copy of the box into `target`. The mbarrier of a `ring` keeps its phase beside it."""
    short_rows = box.shape[-1] * source.dtype.itemsize % VECTOR_BYTES
    d = merged_axis(box, source) if short_rows else len(box.shape) - 1
    if not box.stays(0) or (target.swizzle and d < len(box.shape) - 1):
        return None
    extents = (*box.shape[:d], box.panel or math.prod(target.fixed_shape[d:]))  # a row's padding is copied too
    shape = (*source.shape[:d], product(source.shape[d:]))
    corner = (*box.base[:d], box.base[d] * math.prod(box.shape[d + 1 :]))
    if max(box.steps[: d + 1]) == 1:
        extents, shape, corner = _fewer_axes(extents, shape, corner)
    array = TensorMap(source, shape, extents, box.steps[: len(extents)], target.swizzle)
    if not _engine_takes(array, corner, target, box.panels, variant):
        return None
    mbarrier = Buffer(f"{source.name}_arrived", np.dtype("uint64"), (index(2),) * ring, "shared")
    return BulkCopy(target, array, corner, mbarrier, box.panels)


def bulk_store(source: Buffer, target: Buffer, box: Box, variant: Variant) -> BulkStore | None:
    """The store of `source` into that box of `target`."""
    array = TensorMap(target, target.shape, (*box.shape[:-1], box.panel or box.shape[-1]), box.steps, source.swizzle)
    able = _engine_takes(array, box.base, source, box.panels, variant)
    return BulkStore(source, array, box.base, box.panels) if able else None


def _engine_takes(array: TensorMap, corner: tuple[Index, ...], tile: Buffer, panels: int, variant: Variant) -> bool:
    """Whether the box is within the engine's limits, and the call's rows are whole, aligned vectors."""
    elements = VECTOR_BYTES // tile.dtype.itemsize
    widest = max(extent * step for extent, step in zip(array.box, array.steps))
    if widest > BULK_EXTENT or len(array.box) > BULK_RANK or max(array.steps) > BULK_STEP:
        return False
    if elements < 2 or (panels > 1 and tile.nbytes // panels % BULK_ALIGNMENT):  # it has no type of 16 bytes
        return False
    along_rows = index(array.box[-1]), corner[-1], array.shape[-1]
    needs: list[Condition] = [condition for n in along_rows for condition in multiple_of(n, elements)]
    needs += [test for extent in array.shape for test in (less(0, extent), less(extent, 2**30))]
    return variant.ask([*needs, Aligned(array.buffer.name, VECTOR_BYTES)])


def _fewer_axes(
    box: tuple[int, ...], shape: tuple[Index, ...], corner: tuple[Index, ...]
) -> tuple[tuple[int, ...], tuple[Index, ...], tuple[Index, ...]]:
    """Merges axes that the box steps through evenly, but not the last, until the bulk engine can take the rest."""
    for d in reversed(range(1, len(box) - 1)):
        within = not unproven([at_most(0, corner[d]), at_most(corner[d] + box[d], shape[d])])
        even = within and (box[d - 1] == 1 or shape[d] == box[d])
        if len(box) > BULK_RANK and even and box[d - 1] * box[d] <= BULK_EXTENT:
            corner = (*corner[: d - 1], corner[d - 1] * shape[d] + corner[d], *corner[d + 1 :])
            shape = (*shape[: d - 1], shape[d - 1] * shape[d], *shape[d + 1 :])
            box = (*box[: d - 1], box[d - 1] * box[d], *box[d + 1 :])
    return box, shape, corner

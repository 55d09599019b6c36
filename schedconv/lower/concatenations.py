"""Stores Funcs in the array of the one that concatenates them along its last axis, which then needs no kernel.

Their kernels are lowered as ever. Only the distance between their rows changes, and a vector never spans two rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..ir.expr import Access, Buffer, Expr, Op
from ..ir.hardware import VECTOR_BYTES
from ..ir.index import index
from ..ir.ops import is_float
from ..ir.program import Launch, Part
from ..lang.algorithm.conditions import bare, is_constant, mask_of
from ..lang.algorithm.pipeline import Definition, Pipeline
from .plan import Plan

_LONGEST_ROW = 1 << 20


def parts_of(whole: Buffer, pipeline: Pipeline) -> dict[Buffer, int] | str:
    """The Funcs that it concatenates, each with its first column; or why it cannot hold them."""
    if whole in pipeline.outputs:
        return f"{whole.name} is an output, whose place the caller chooses"
    if not (parts := _columns(pipeline.definitions[whole])):
        return f"{whole.name} must only select among whole tensors of its type, which lie side by side on its last axis"
    for part in parts:
        if part not in pipeline.definitions or part in pipeline.outputs:
            return f"{part.name} is an input or an output, and so has a place of its own"
        if part.shape[-1].const * part.dtype.itemsize % VECTOR_BYTES:
            return f"the rows of {part.name} are no multiple of {VECTOR_BYTES} bytes"
    return parts


def _columns(definition: Definition) -> dict[Buffer, int] | None:
    whole, found = definition.buffer, dict[Buffer, int]()
    if definition.reductions or definition.recurrence or not whole.shape or not whole.shape[-1].fixed:
        return None
    *outer, last = definition.axes

    def follow(node: Expr, chosen: NDArray[Any]) -> bool:
        match node := bare(node):
            case Op("cast", (value,)) if all(map(is_float, (node.dtype, whole.dtype))):
                return (node.dtype == whole.dtype or node.dtype.itemsize > whole.dtype.itemsize) and follow(
                    value, chosen
                )
            case Op("select", (test, then, otherwise)) if is_constant(test, [last]):
                mask = mask_of([test], [last])
                return follow(then, chosen & mask) and follow(otherwise, chosen & ~mask)
            case Access(part, indices) if part.dtype == whole.dtype and part not in found and chosen.any():
                first, length = int(chosen.argmax()), int(chosen.sum())
                found[part] = first
                in_order = indices == (*map(index, outer), index(last) - first) and chosen[first : first + length].all()
                return bool(in_order) and part.shape == (*whole.shape[:-1], index(length))
        return False

    return (
        found
        if last.extent.const <= _LONGEST_ROW and follow(definition.result, np.ones(last.extent.const, bool))
        else None
    )


def place_parts(plan: Plan, funcs: Mapping[Buffer, Definition], launches: Sequence[Launch]) -> dict[Buffer, Part]:
    """Where each part lies in its outermost whole."""
    places: dict[Buffer, Part] = {}
    stored = {output for launch in launches for output in launch.outputs} | plan.concatenations.keys()
    stored -= {output for launch in launches if launch.in_place for output in launch.outputs}
    for whole in (func for func in reversed(plan.pipeline.definitions) if func in plan.concatenations):
        directive, home = plan.concatenations[whole], places.get(whole, Part(whole, 0))
        if aimed := plan.aimed_at(whole):
            raise aimed[0].error(f"{whole.name} is made in place, so it has no loops")
        if whole not in funcs or funcs[whole].siblings:
            raise directive.error(f"{whole.name} has no nest for another Func to be computed with")
        if isinstance(parts := parts_of(whole, plan.pipeline), str):
            raise directive.error(parts)
        for part, first in parts.items():
            if part in places:
                raise directive.error(f"{part.name} already lies in {places[part].whole.name}")
            if part not in stored:
                raise directive.error(f"{part.name} must be stored, and by no scatter; give it compute_root()")
            places[part] = Part(home.whole, home.first + first)
    return places

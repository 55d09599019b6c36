"""Works out the conditions that a reduction takes from constants, into a table that the generated code holds."""

from collections.abc import Container
from dataclasses import replace

from ..ir import expr as ir
from ..ir.expr import Known, Reduce
from ..lang.algorithm.conditions import conditions_of, count_of, is_constant, mask_of, only_where
from ..lang.algorithm.pipeline import reads
from ..lang.algorithm.types import BOOL

_MOST_ELEMENTS = 4096


def with_literal_mask(reduction: Reduce, leave: Container[str]) -> Reduce:
    """The reduction, with one table for its constant conditions.

    In unrolled loops, a compiler then drops the terms that fail. Constants whose names are to `leave` stay reads.
    """
    conditions, value = conditions_of(reduction.op, reduction.term)
    names = {
        each: [read.buffer.name for read in reads(each)] for each in conditions if is_constant(each, reduction.axes)
    }
    known = [each for each in names if names[each] and not any(name in leave for name in names[each])]
    axes = [axis for axis in reduction.axes if any(axis in ir.free_axes(each) for each in known)]
    if not axes or count_of(axes) > _MOST_ELEMENTS or not (mask := mask_of(known, axes)).size:
        return reduction
    table = Known(names[known[0]][0], BOOL, tuple(axis.extent for axis in axes), "literal", bits=mask.tobytes())
    others = [each for each in conditions if each not in known]
    return replace(reduction, term=only_where(reduction.op, [table[axes], *others], value))

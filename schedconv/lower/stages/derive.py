"""The layouts of stages that the schedule leaves to a tensor-core instruction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from ...ir.expr import Access, free_axes
from ...ir.hardware import round_up
from ...ir.index import Index, Mod, Var, flatten, index
from ...ir.tensor_cores import DEPTH_BYTES, RUN_BYTES, SWIZZLES
from ...lang.algorithm.pipeline import Definition
from ..nests.nest import Nest
from ..plan import Plan, Staging
from .footprint import Box, Reads, Use, footprint, group_reads, thinned
from .operands import Role

Roles: TypeAlias = Mapping[Access, Role]


def packed_tensors(plan: Plan, definition: Definition) -> set[str]:
    """The tensors that are repacked in global memory in any order that suits."""
    own = (staging for staging in plan.stagings if staging.reader is definition.buffer)
    return {s.tensor.name for s in own if s.directive.space == "global" and _may_gather(s, definition)}


def _may_gather(staging: Staging, definition: Definition) -> bool:
    """Whether a gather is allowed: not where that would hold an element many times over, as it would an image's."""
    again = any(overlaps(read) for read in definition.reads() if read.buffer.name == staging.tensor.name)
    stage = staging.directive
    given = any(option is not None for option in (stage.gather, stage.order, stage.pad))
    return not (again or given or staging.cache_halo)


def overlaps(read: Access) -> bool:
    """Whether two loops can meet at one element, as an output and a tap do. The digits of a number cannot."""
    for position in read.indices:
        if sum(isinstance(symbol, Var) for symbol in position.symbols) > 1:
            reach: float = 0
            for atom, factor in sorted(position.terms.items(), key=lambda term: abs(term[1])):
                if not isinstance(atom, Var) or abs(factor) <= reach:
                    return True
                reach += abs(factor) * index(atom).range[1]
    return False


def packs(plan: Plan, nest: Nest, reads: Reads, roles: Roles) -> bool:
    """Whether a "global" stage becomes the operand's matrices. A fused Func's may move with loops not its own."""
    (read, _), *others = reads
    if others or read not in roles or read.buffer.name not in packed_tensors(plan, nest.loops.definition):
        return False
    return {*nest.loops.counters, *nest.loops.in_instruction}.issuperset(free_axes(read))


def wants_gather(staging: Staging, nest: Nest, reads: Reads, outer: Collection[Var], roles: Roles) -> bool:
    """Whether the instruction needs the elements of any other stage in another order than a box's."""
    (read, _), *others = reads
    form, directive = nest.loops.form, staging.directive
    if not form or others or not _may_gather(staging, nest.loops.definition):
        return False
    if directive.space == "registers":  # a thread's accumulators are far apart
        return form.lane in free_axes(read) and not directive.vector
    if read not in roles or not roles[read].needs_descriptor:
        return False
    [(_, [use])] = group_reads(reads, outer)
    box = _widen_to_pitch(thinned(footprint([use], outer), [use]), use, roles[read])
    return not _box_serves(box, use, roles[read])


def operand_box(box: Box, uses: Sequence[Use], roles: Roles) -> tuple[Box, int]:
    """The box as tensor cores want it, if it holds an operand, and its swizzle."""
    use = next((use for use in uses if use.read in roles), None)
    if use is None or not box.shape:
        return box, 0
    box = _widen_to_pitch(box, use, role := roles[use.read])
    pad, swizzle = derive_layout(box.stored(box.place_of(use)), box.stored(box.shape), role, use.read.dtype.itemsize)
    return replace(box, pad=pad), swizzle


def _widen_to_pitch(box: Box, use: Use, role: Role) -> Box:
    """Rows fused with a pitch are one run of elements only in a box that wide."""
    for d, position in enumerate(use.coordinates):
        pitches = [a.divisor.const for a in position.terms if isinstance(a, Mod) and a.index == index(role.row)]
        if pitches and pitches[0] > box.shape[d]:
            box = box.resized(d, box.base[d], pitches[0])
    return box


def derive_layout(element: Sequence[Index], shape: Sequence[int], role: Role, itemsize: int) -> tuple[int, int]:
    """The spare elements after each row, and the swizzle, that keep the reads of `element` free of bank conflicts."""
    address = flatten(element, [index(extent) for extent in shape])
    if role.why_not_in_runs(address, itemsize):
        return 0, 0
    row, apart = shape[-1] * itemsize, role.step(address, 1) * itemsize
    if role.term in flatten(element[:-1], [index(extent) for extent in shape[:-1]]).symbols:
        return 0, 0
    if role.product.instruction.asynchronous and apart == row and row <= SWIZZLES[-1]:
        swizzle = next(size for size in SWIZZLES if size >= row)
        return (swizzle - row) // itemsize, swizzle
    # Rows of an odd number of runs serve `ldmatrix` as well as a swizzle, and leave its addresses constant.
    return (round_up(row - RUN_BYTES, 2 * RUN_BYTES) + RUN_BYTES - row) // itemsize, 0


def _box_serves(box: Box, use: Use, role: Role) -> bool:
    element, size = box.stored(box.place_of(use)), use.read.dtype.itemsize
    pad, swizzle = derive_layout(element, box.shape, role, size)
    shape = [index(extent) for extent in replace(box, pad=pad).padded]
    return not use.unfolded and not role.why_no_descriptor(flatten(element, shape), size, swizzle)


def matrix_order(loops: Sequence[Var], role: Role) -> list[Var]:
    """A gather's axes: the loops, then the instruction's own. The last step goes inside the rows, if short."""
    loops = [var for var in loops if var not in (role.row, role.term)]
    steps = [var for var in loops if var.reduces and var.extent != 1][-1:]
    inside = [var for var in steps if var.extent.fixed and var.extent.const * DEPTH_BYTES <= SWIZZLES[-1]]
    return [*(var for var in loops if var not in inside), role.row, *inside, role.term]

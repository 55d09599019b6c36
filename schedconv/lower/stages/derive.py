"""The layouts of stages that the schedule leaves to a tensor-core instruction."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from ...ir.expr import Access, free_axes
from ...ir.hardware import round_up
from ...ir.index import Index, Mod, Size, Var, flatten, index
from ...ir.tensor_cores import DEPTH_BYTES, RUN_BYTES, SWIZZLES, TRANSPOSABLE_BYTES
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


def may_transpose(staging: Staging) -> bool:
    """Whether it is a shared stage that is laid out to suit an instruction, even with its rows side by side."""
    stage = staging.directive
    return stage.space == "shared" and stage.pad is None and staging.tensor.dtype.itemsize == TRANSPOSABLE_BYTES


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
                if len(index(atom).symbols) > 1 or isinstance(atom, Size) or abs(factor) <= reach:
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
    box, swizzle = operand_box(thinned(footprint([use], outer), [use]), [use], roles, may_cut=True)
    return bool(use.unfolded or roles[read].why_no_descriptor(_address(box, use), read.dtype.itemsize, swizzle))


def operand_box(box: Box, uses: Sequence[Use], roles: Roles, may_cut: bool) -> tuple[Box, int]:
    """The box as tensor cores want it, if it holds an operand, and its swizzle. It `may_cut` long rows into panels."""
    use = next((use for use in uses if use.read in roles), None)
    if use is None or not box.shape:
        return box, 0
    box, size = _widen_to_pitch(box, use, role := roles[use.read]), use.read.dtype.itemsize
    pad, swizzle = derive_layout(box.stored(box.place_of(use)), box.stored(box.shape), role, size)
    if may_cut and role.product.instruction.asynchronous and not swizzle:
        # `ldmatrix` can zero dead steps, and reads panels too.
        whole, d = replace(role, operand=replace(role.operand, live=())), box.stored(range(len(box.shape)))[-1]
        reach = max(box.place_of(use)[d].range[1] + 1, box.shape[d])  # of dead rows too, which may fill the last panel
        for width in reversed(SWIZZLES):
            if not width // size < (row := round_up(box.shape[d], width // size)) <= reach:
                continue
            cut = replace(box.resized(d, box.base[d], row), panel=width // size)
            if not whole.why_no_descriptor(_address(cut, use), size, width):
                return cut, width
    return replace(box, pad=pad), swizzle


def _address(box: Box, use: Use) -> Index:
    return flatten(box.placed(box.place_of(use)), [index(extent) for extent in box.padded])


def _widen_to_pitch(box: Box, use: Use, role: Role) -> Box:
    """Rows fused with a pitch are one run of elements only in a box that wide."""
    for d, position in enumerate(use.coordinates):
        pitches = [a.divisor.const for a in position.terms if isinstance(a, Mod) and a.index == index(role.row)]
        if pitches and pitches[0] > box.shape[d]:
            box = box.resized(d, box.base[d], pitches[0])
    return box


def derive_layout(element: Sequence[Index], shape: Sequence[int], role: Role, itemsize: int) -> tuple[int, int]:
    """The spare elements after each row, and the swizzle, that keep the reads of `element` free of bank conflicts."""
    row, rows = round_up(shape[-1] * itemsize, RUN_BYTES), [index(extent) for extent in shape[:-1]]
    address = flatten(element, [*rows, index(row // itemsize)])
    transposed = role.is_transposed(address, itemsize)
    spans_rows = not transposed and role.term in flatten(element[:-1], rows).symbols
    if spans_rows or role.why_not_in_runs(address, itemsize):
        return 0, 0
    apart = role.step(address, role.term if transposed else role.row) * itemsize
    if role.product.instruction.asynchronous and apart == row and row <= SWIZZLES[-1]:
        swizzle = next(size for size in SWIZZLES if size >= row)
        return swizzle // itemsize - shape[-1], swizzle
    # Rows of an odd number of runs serve `ldmatrix` as well as a swizzle, and leave its addresses constant.
    return (round_up(row - RUN_BYTES, 2 * RUN_BYTES) + RUN_BYTES) // itemsize - shape[-1], 0


def matrix_order(loops: Sequence[Var], role: Role) -> list[Var]:
    """A gather's axes: the loops, then the instruction's own. The last step goes inside the rows, if short."""
    loops = [var for var in loops if var not in (role.row, role.term)]
    steps = [var for var in loops if var.reduces and var.extent != 1][-1:]
    inside = [var for var in steps if var.extent.fixed and var.extent.const * DEPTH_BYTES <= SWIZZLES[-1]]
    return [*(var for var in loops if var not in inside), role.row, *inside, role.term]

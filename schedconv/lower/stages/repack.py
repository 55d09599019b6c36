"""Stages in global memory: a copy of a whole tensor in another layout, made by a kernel of its own."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.borders import or_fill, unborder
from ...ir.bounds import Predicates, less, unproven
from ...ir.expr import Access, Border, Buffer, Const, Expr
from ...ir.hardware import VECTOR_BYTES, Arch
from ...ir.index import Var, index
from ...ir.program import Program, Repack
from ...ir.text import axis_names
from ...lang.algorithm.pipeline import Definition, Pipeline, reads, sizes_of
from ...lang.schedule.schedule import Schedule
from .gather import Gathered

_RUN = 64  # elements of a row of the source that neighbouring threads read
_NEW_LOOPS = ("line", "run", "sector", "half")


def repack_whole(
    name: str, found: Sequence[Access], order: Sequence[int], pad: int, labels: Sequence[str]
) -> tuple[Repack, dict[Access, Expr]]:
    """The copy, and what each read becomes."""
    source = found[0].buffer
    axes = [Var(axis, extent) for axis, extent in zip(labels or axis_names(len(order)), source.shape)]
    repack = _repack(name, [axes[d] for d in order], source[axes], (), pad)

    def served(read: Access) -> Expr:
        # The spare elements are zeros, and would move the edge of any other border along the rows.
        zeros = read.border and read.modes[order[-1]] == "constant" and not any(read.border.fill.bits)
        plain, tests = unborder(read) if pad and read.modes[order[-1]] and not zeros else (read, ())
        border = plain.border and replace(plain.border, modes=tuple(plain.modes[d] for d in order))
        return or_fill(read, tests, Access(repack.buffer, tuple(plain.indices[d] for d in order), border))

    return repack, {read: served(read) for read in found}


def repack_gathered(name: str, stage: Gathered, pad: int) -> tuple[Repack, dict[Access, Expr]]:
    repack = _repack(name, stage.counters, stage.read, stage.live, pad)
    return repack, {read: repack.buffer[element] for read, element in stage.elements.items()}


def _repack(name: str, counters: Sequence[Var], read: Access, live: Predicates, pad: int) -> Repack:
    *others, last = counters
    row, zero = Var(last.name, last.extent + pad), Const.of(0, read.dtype)
    # A border on every axis keeps dead elements in bounds.
    modes = tuple(mode or "constant" for mode in read.modes)
    read = replace(read, border=Border(modes, read.border.fill if read.border else zero))
    value = ir.substitute(ir.branch(unproven(live), read, zero), {last: row})
    value = ir.branch(unproven([less(row, last.extent)]), value, zero)
    axes = (*others, row)
    return Repack(Buffer(name, read.dtype, tuple(index(axis.extent) for axis in axes)), read.buffer, axes, value)


def definition_of(repack: Repack) -> Definition:
    return Definition(repack.buffer, repack.axes, (), (), repack.value)


def schedule_for(repack: Repack, arch: Arch) -> Schedule:
    """A thread stores a vector. Where rows become columns, a warp moves whole sectors, and a block whole lines."""
    *others, last = names = [axis.name for axis in repack.axes]
    read, length = next(reads(repack.value), None), repack.axes[-1].extent
    if arch.simd_bytes or not (read and others and length.fixed) or length.const % 4 or {*names} & {*_NEW_LOOPS}:
        return Schedule()
    elements = math.gcd(VECTOR_BYTES // repack.buffer.dtype.itemsize, length.const)
    line, run, sector, half = _NEW_LOOPS
    if read.indices[-1].atom is not repack.axes[-2]:
        along = read.indices[-1].terms.get(repack.axes[-1]) == 1
        return Schedule().split(last, elements, outer=half).unroll(last).vectorize(last) if along else Schedule()
    schedule = Schedule().fuse(*others[-2:], into=line) if len(others) > 1 else Schedule()
    line = line if schedule else others[-1]
    schedule = schedule.split(line, _RUN, outer=run).split(last, elements, outer=half).split(half, 2, outer=sector)
    return schedule.reorder(sector, line).unroll(last).vectorize(last)


def only_repacked(program: Program) -> set[str]:
    """The inputs that no kernel reads once they are bound, since their repacks are made then."""
    ahead = {repack.buffer: repack.source.name for repack in program.repacks if not pipeline_for(repack).sizes}
    read = {buffer.name for launch in program.launches if launch.output not in ahead for buffer in launch.arrays}
    return {buffer.name for buffer in program.inputs if buffer.space == "global"} & {*ahead.values()} - read


def pipeline_for(repack: Repack) -> Pipeline:
    """The repacking as an algorithm of its own, which `bind` can run."""
    definition = definition_of(repack)
    sizes = sizes_of([repack.source], [definition])
    return Pipeline((repack.buffer,), False, (repack.source,), (), {repack.buffer: definition}, sizes)

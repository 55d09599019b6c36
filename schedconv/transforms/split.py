"""Splits a reduction or a running sum into Funcs: one with a result for each part of the terms, and more over those."""

from collections.abc import Callable
from dataclasses import replace

from ..ir import expr as ir
from ..ir.bounds import less, unproven
from ..ir.expr import Access, Border, Branch, Buffer, Const, Expr, Op, Reduce
from ..ir.index import Index, Var, index
from ..ir.ops import identity, in_type, is_float
from ..lang.algorithm.pipeline import Definition, replace_reads
from ..lang.algorithm.recurrences import Carried, Recurrence, state_of
from ..lang.algorithm.types import FLOAT32, FLOAT64

_FLOAT_PARTS = 32  # that float32 adds up with no loss to speak of


def split_reductions(whole: Definition, count: Index, name: Callable[[str], str]) -> tuple[Definition, Definition]:
    """The Func of `count` partial results, and `whole` as it is made from that.

    The first axis of the former `reduces`: it numbers the parts, and only a schedule says which terms each has.
    """
    part = Var(_unused_axis("part", whole), count)
    shape = (count, *whole.buffer.shape)
    arrays = [Buffer(name(f"{each.name}_partials"), each.dtype, shape) for each in whole.accumulators]
    (first, result), *siblings = ((array, each[()]) for array, each in zip(arrays, whole.accumulators))
    reductions = tuple(replace(each, term=_exact(each.term)) for each in whole.reductions)
    axes = (replace(part, reduces=True), *whole.axes)
    parts = Definition(first, axes, reductions, whole.accumulators, result, tuple(siblings))

    totals, accumulators, values = [], [], dict[Buffer, Expr]()
    for reduction, array, old in zip(whole.reductions, arrays, whole.accumulators):
        long = reduction.op == "add" and old.dtype == FLOAT32 and count.range[1] > _FLOAT_PARTS
        accumulators.append(new := replace(old, dtype=FLOAT64 if long else old.dtype))
        totals.append(Reduce(reduction.op, (part,), in_type(array[[part, *whole.axes]], new.dtype), new.dtype))
        values[old] = in_type(new[()], old.dtype)
    final = replace(whole, reductions=(), accumulators=()).map(lambda root: replace_reads(root, values))
    return parts, replace(final, reductions=tuple(totals), accumulators=tuple(accumulators))


def _exact(term: Expr) -> Expr:
    """The term, with its condition always tested.

    A part that came out NaN could not be made again alone, so the terms to leave out are left out at once.
    """
    return replace(term, only_for_nan=False) if isinstance(term, Branch) and term.only_for_nan else term


def split_steps(
    whole: Definition, length: int, name: Callable[[str], str]
) -> tuple[Definition, Definition, Definition]:
    """A running sum, maximum or minimum in pieces of `length` steps, as three Funcs.

    They are the total of each piece, the start of each, and `whole` with those starts. Its start is read at the
    recurrence's axis, for which a schedule puts the number of the piece.
    """
    recurrence = whole.recurrence
    assert recurrence and recurrence.running
    (op, term), (own,), along = recurrence.running, recurrence.carried, recurrence.axis
    dtype = FLOAT64 if op == "add" and is_float(term.dtype) else term.dtype
    piece, nothing = Var(along.name, along.extent.ceil_div(length)), identity(op, dtype)
    step = Var(_unused_axis("step", whole), index(length), reduces=True)
    axes = tuple(piece if axis is along else axis for axis in whole.axes)
    shape, at = tuple(axis.extent for axis in axes), index(piece) * length + step
    totals, starts = (Buffer(name(f"{whole.buffer.name}_{each}"), dtype, shape) for each in ("totals", "starts"))

    term = ir.branch(unproven([less(at, along.extent)]), in_type(ir.substitute(term, {along: at}), dtype), nothing)
    total = Buffer(f"{whole.buffer.name}_total", dtype, (), "registers")
    first = Definition(totals, axes, (Reduce(op, (step,), term, dtype),), (total,), total[()])

    border, state = Border(("constant",) * len(axes), nothing), state_of(starts.name, dtype)
    last = tuple(index(axis) + (axis is piece) * (1 if recurrence.backward else -1) for axis in axes)
    value = Op(op, (state[[1]], Access(totals, last, border)), dtype)
    assert isinstance(own.start, Const)
    carried = Carried(state, value, Const.of(own.start.value, dtype))
    second = Definition(starts, axes, (), (), state[[0]], (), Recurrence(piece, recurrence.backward, (carried,)))

    started = replace(own, start=Access(starts, tuple(map(index, whole.axes)), border))
    return first, second, replace(whole, recurrence=replace(recurrence, carried=(started,)))


def _unused_axis(stem: str, func: Definition) -> str:
    taken = {axis.name for axis in func.axes + func.reduced}
    return next(each for n in range(len(taken) + 1) if (each := f"{stem}{n or ''}") not in taken)

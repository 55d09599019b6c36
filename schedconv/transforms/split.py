"""Splits a Func's reductions in two: one that gives a result for each part of the terms, and one over those."""

from collections.abc import Callable
from dataclasses import replace

from ..ir.expr import Branch, Buffer, Expr, Op, Reduce
from ..ir.index import Index, Var
from ..lang.algorithm.pipeline import Definition, replace_reads
from ..lang.algorithm.types import FLOAT32, FLOAT64

_FLOAT_PARTS = 32  # that float32 adds up with no loss to speak of


def split_reductions(whole: Definition, count: Index, name: Callable[[str], str]) -> tuple[Definition, Definition]:
    """The Func of `count` partial results, and `whole` as it is made from that.

    The first axis of the former `reduces`: it numbers the parts, and only a schedule says which terms each has.
    """
    taken = {axis.name for axis in whole.axes + whole.reduced}
    part = Var(next(each for n in range(len(taken) + 1) if (each := f"part{n or ''}") not in taken), count)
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
        totals.append(Reduce(reduction.op, (part,), _cast(array[[part, *whole.axes]], new), new.dtype))
        values[old] = _cast(new[()], old)
    final = replace(whole, reductions=(), accumulators=()).map(lambda root: replace_reads(root, values))
    return parts, replace(final, reductions=tuple(totals), accumulators=tuple(accumulators))


def _exact(term: Expr) -> Expr:
    """A part that came out NaN could not be made again alone, so the terms to leave out are left out at once."""
    return replace(term, only_for_nan=False) if isinstance(term, Branch) and term.only_for_nan else term


def _cast(value: Expr, like: Buffer) -> Expr:
    return value if value.dtype == like.dtype else Op("cast", (value,), like.dtype)

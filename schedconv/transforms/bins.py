"""Gives a Func's reductions arrays of their own, which any thread can bring a term into."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ..ir.expr import Buffer, Expr, Op, Reduce
from ..ir.ops import in_type, is_float
from ..lang.algorithm import types
from ..lang.algorithm.conditions import conditions_of, count_of, only_where
from ..lang.algorithm.pipeline import Definition, replace_reads
from ..lang.algorithm.types import FLOAT32, FLOAT64, INT64, arithmetic, comparison
from .scatter import for_atomics

_LIMB_BITS = 29  # so that 2^32 terms cannot overflow 64 bits
_EXPONENT = 0x7FF << 52


def with_bins(whole: Definition, fixed: bool, longest: float, name: Callable[[str], str]) -> list[Definition]:
    """Funcs that each store their accumulators as they are, and then `whole` as it is made from those, if need be.

    A float sum is added in `fixed` point if asked, so that the order of its terms changes nothing. Else it has 64 bits
    past `longest` terms.
    """
    passes: list[list[tuple[Reduce, Buffer]]] = [[], []]

    def stored(reduction: Reduce, stem: str, later: bool = False) -> Expr:
        reduction, restore = for_atomics(reduction)
        passes[later].append((reduction, array := Buffer(name(stem), reduction.dtype, whole.buffer.shape)))
        return restore(array[whole.axes])

    values: dict[Buffer, Expr] = {}
    for each, named in zip(whole.reductions, whole.accumulators):
        if each.op == "add" and is_float(each.dtype) and fixed:
            total = _in_fixed_point(each, named.name, stored)
        else:
            long = each.op == "add" and each.dtype == FLOAT32 and count_of(each.axes) > longest
            total = stored(
                _of(each, "add", lambda term: in_type(term, FLOAT64)) if long else each, f"{named.name}_bins"
            )
        values[named] = in_type(total, named.dtype)
    final = replace(whole, reductions=(), accumulators=()).map(lambda root: replace_reads(root, values))
    if len(passes[0]) == 1 and not final.siblings and getattr(final.result, "buffer", None) is passes[0][0][1]:
        return [_storing(whole, [(passes[0][0][0], whole.buffer)])]
    return [*(_storing(whole, each) for each in passes if each), final]


def _storing(whole: Definition, arrays: Sequence[tuple[Reduce, Buffer]]) -> Definition:
    accumulators = tuple(Buffer(array.name, array.dtype, (), "registers") for _, array in arrays)
    (first, result), *siblings = ((array, each[()]) for (_, array), each in zip(arrays, accumulators))
    return Definition(first, whole.axes, tuple(each for each, _ in arrays), accumulators, result, tuple(siblings))


def _of(total: Reduce, op: str, change: Callable[[Expr], Expr]) -> Reduce:
    """Another reduction, of what `change` makes of the same terms."""
    conditions, value = conditions_of(total.op, total.term)
    value = change(value)
    return Reduce(op, total.axes, only_where(op, conditions, value), value.dtype)


def _in_fixed_point(total: Reduce, name: str, stored: Callable[[Reduce, str, bool], Expr]) -> Expr:
    """A first pass finds each bin's largest term. The second adds the terms as whole multiples of parts of that."""
    high, low = (
        in_type(types.extreme(op, stored(_of(total, op, lambda term: term), f"{name}_{op[:3]}", False), 0), FLOAT64)
        for op in ("maximum", "minimum")
    )
    size = types.extreme("maximum", high, arithmetic("negative", low))
    bits = Op("reinterpret", (types.extreme("maximum", size, float(np.finfo(FLOAT64).tiny)),), INT64)
    unit = Op("reinterpret", (types.bitwise("and", bits, _EXPONENT),), FLOAT64)  # a power of two

    def limb(term: Expr, number: int) -> Expr:
        rest = arithmetic("multiply", types.math_function("divide", in_type(term, FLOAT64), unit), 2**_LIMB_BITS)
        for _ in range(number):
            rest = arithmetic(
                "multiply", arithmetic("subtract", rest, types.math_function("rint", rest)), 2**_LIMB_BITS
            )
        return in_type(types.math_function("rint", rest), INT64)

    parts = []
    for number in range(2 if total.dtype == FLOAT32 else 3):
        whole = stored(_of(total, "add", partial(limb, number=number)), f"{name}_part{number}", True)
        parts.append(arithmetic("multiply", in_type(whole, FLOAT64), 2.0 ** (-_LIMB_BITS * (number + 1))))
    exact = arithmetic("multiply", reduce(partial(arithmetic, "add"), parts), unit)
    return Op("select", (comparison("less", size, np.inf), exact, arithmetic("add", high, low)), FLOAT64)

"""Bounds the values that any right kernel may give, by interval arithmetic over the algorithm.

The bounds allow for a sum in any order, for fused multiply-adds, and for the last bits of mathematical functions. They
are expressions themselves, which the reference evaluates. A float bound of NaN allows anything.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..ir import expr as ir
from ..ir.expr import Access, Branch, Buffer, Const, Expr, Lookup, Op, Reduce
from ..ir.index import Size
from ..ir.ops import MATHEMATICS, identity, is_float, part, real_type
from ..ir.ranges import type_range
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.recurrences import Carried
from ..lang.algorithm.reference import everywhere, recur, tabulate
from ..lang.algorithm.types import BOOL

# How far each float operation may be from the reference's, in units of the type's epsilon.
_ROUNDING = dict.fromkeys(("add", "subtract", "multiply", "divide", "sqrt"), 2)
_ROUNDING |= dict.fromkeys((*MATHEMATICS, "remainder"), 16)
# On floats and bools, these take their extremes at the ends of their operands' intervals.
_MONOTONE = {"add", "subtract", "multiply", "negative", "maximum", "minimum", "sqrt", "exp", "log", "tanh", "floor"}
_MONOTONE |= {"ceil", "rint", "tf32", "cast", "less", "less_equal", "greater", "greater_equal", "and", "or", "invert"}
_MONOTONE |= {"expm1", "log1p", "erf"}


class Interval(NamedTuple):
    """The least and the greatest value. The two are one node where every kernel gives the same value."""

    low: Expr
    high: Expr


def bounds(pipeline: Pipeline, sizes: Mapping[Size, int], inputs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The least and the greatest value of each element, for each output."""
    inputs = {**inputs, **pipeline.constants}
    known: dict[Buffer, Any] = {buffer: np.asarray(inputs[buffer.name]) for buffer in pipeline.inputs}
    highs: dict[Buffer, Buffer] = {}  # a Func's own buffer holds its lows
    for func in pipeline.funcs:
        if recurrence := func.recurrence:
            (own,) = recurrence.carried
            upper = replace(own.state)
            low, high = _interval(func.body, highs | {own.state: upper}, sizes)
            both = replace(recurrence, carried=(replace(own, value=low), Carried(upper, high, own.start)))
            highs[func] = Buffer(func.name, func.dtype, func.shape)
            known[func], known[highs[func]] = recur(both, func.axes, everywhere(func.axes, sizes), sizes, known)
            continue
        low, high = _interval(func.body, highs, sizes)
        known[func] = tabulate(low, func.axes, sizes, known)
        if high is not low:
            highs[func] = Buffer(func.name, func.dtype, func.shape)
            known[highs[func]] = tabulate(high, func.axes, sizes, known)
    return [(known[output], known[highs.get(output, output)]) for output in pipeline.outputs]


def _interval(root: Expr, highs: Mapping[Buffer, Buffer], sizes: Mapping[Size, int]) -> Interval:
    done: dict[Expr, Interval] = {}
    for node in ir.nodes(root):
        parts = [done[child] for child in ir.children(node)]
        if isinstance(node, Access) and node.buffer in highs:
            done[node] = Interval(node, replace(node, buffer=highs[node.buffer]))
        elif isinstance(node, Lookup):
            done[node] = _looked_up(node, parts)
        elif isinstance(node, Reduce) and node.op == "add" and is_float(node.dtype):
            count = math.prod(axis.extent.evaluate(sizes) for axis in node.axes)
            done[node] = _each_end(node, [_term(node.term, done, count + 2)])
        elif isinstance(node, Op) and is_float(node.dtype) and node.name in _ROUNDING:
            done[node] = _widened(_operation(node, parts), _ROUNDING[node.name])
        elif isinstance(node, Op):
            done[node] = _operation(node, parts)
        elif isinstance(node, Reduce) and node.op == "add" and _is_open(parts):  # it may wrap anywhere between
            done[node] = _anything_if(Reduce("maximum", node.axes, _differ(parts), BOOL), _each_end(node, parts))
        elif isinstance(node, Reduce) and node.op == "rank" and node.place is None:  # whose term must stay a select
            test, value, neutral = (done[child] for child in ir.children(node.term))
            ends = (Op("select", (test.low, end, neutral.low), node.dtype) for end in dict.fromkeys(value))
            low, high = (made := [replace(node, term=end) for end in ends])[0], made[-1]
            unsure = Reduce("maximum", node.axes, _differ([test]), BOOL) if _is_open([test]) else None
            done[node] = _anything_if(unsure, Interval(low, high)) if unsure else Interval(low, high)
        else:
            assert isinstance(node, Reduce | Branch) or not parts
            done[node] = _each_end(node, parts)
    return done[root]


def _term(term: Expr, done: Mapping[Expr, Interval], units: int) -> Interval:
    """A sum's term, widened. Its conditions stay outermost, where the reference looks for the bins of a scatter."""
    match term:
        case Op("select", (test, value, zero)) if zero == identity("add", term.dtype) and not _is_open([done[test]]):
            return _each_end(term, [done[test], _term(value, done, units), done[zero]])
    return _widened(done[term], units)


def _looked_up(node: Lookup, parts: Sequence[Interval]) -> Interval:
    """Where kernels may read different elements, they may give anything."""
    *places, value = parts
    if not _is_open(places):
        return _each_end(node, parts)
    unsure, first = _differ(places), Const.of(0, node.at[0].dtype)
    safe = (Op("select", (unsure, first, low), low.dtype) for low, _ in places)
    return _anything_if(unsure, _each_end(node, [*(Interval(at, at) for at in safe), value]))


def _is_open(parts: Iterable[Interval]) -> bool:
    return any(low is not high for low, high in parts)


def _each_end(node: Expr, parts: Sequence[Interval]) -> Interval:
    """The interval of a node that rises with each of its children."""
    low = ir.with_children(node, [part.low for part in parts])
    return Interval(low, ir.with_children(node, [part.high for part in parts]) if _is_open(parts) else low)


def _operation(node: Op, parts: Sequence[Interval]) -> Interval:
    if not _is_open(parts) or node.name in ("complex", "real", "imag"):  # whose parts have an interval each
        return _each_end(node, parts)
    if node.dtype.kind == "c":
        test, *sides = parts
        chosen = replace(node, dtype=real_type(node.dtype))
        halves = (
            _operation(chosen, [test, *(Interval(*(part(name, end) for end in side)) for side in sides)])
            for name in ("real", "imag")
        )
        return _each_end(replace(node, name="complex"), list(halves))
    ends = ((low,) if low is high else (low, high) for low, high in parts)
    corners = [replace(node, operands=corner) for corner in itertools.product(*ends)]
    hull = Interval(_fold("minimum", corners), _fold("maximum", corners))
    if node.name == "select" or (node.name == "cast" and is_float(node.dtype)):
        return hull
    source = node.operands[0].dtype
    if node.name in ("abs", "divide", "rsqrt") and is_float(source):
        (low, high), zero = parts[-1], Const.of(0, source)
        return _anything_if(_fold("and", [_test("less_equal", low, zero), _test("greater_equal", high, zero)]), hull)
    if node.name not in _MONOTONE or source.kind in "iu" or (node.name == "cast" and node.dtype != np.int32):
        return _anything_if(_differ(parts), hull)
    if is_float(node.dtype):
        return hull
    return _anything_if(_fold("or", [_test("not_equal", end, end) for part in parts for end in part]), hull)


def _widened(span: Interval, units: int) -> Interval:
    dtype = span.low.dtype
    info = np.finfo(dtype)
    size = _fold("maximum", [Op("abs", (end,), dtype) for end in dict.fromkeys(span)])
    slack = _fold("add", [_fold("multiply", [size, Const.of(units * info.eps, dtype)]), Const.of(info.tiny, dtype)])
    return Interval(_fold("subtract", [span.low, slack]), _fold("add", [span.high, slack]))


def _anything_if(unsure: Expr, span: Interval) -> Interval:
    dtype = span.low.dtype
    nan = complex(math.nan, math.nan) if dtype.kind == "c" else math.nan
    limits = type_range(dtype) if dtype.kind in "biu" else (nan, nan)
    return Interval(*(Op("select", (unsure, Const.of(limit, dtype), end), dtype) for limit, end in zip(limits, span)))


def _differ(parts: Iterable[Interval]) -> Expr:
    return _fold("or", [_test("not_equal", low, high) for low, high in parts if low is not high])


def _test(name: str, left: Expr, right: Expr) -> Expr:
    return Op(name, (left, right), BOOL)


def _fold(name: str, values: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda left, right: Op(name, (left, right), left.dtype), values)

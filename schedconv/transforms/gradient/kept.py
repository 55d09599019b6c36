"""Lets the way forward store the sums that the way back would take too long to compute again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...ir import expr as ir
from ...ir.expr import Access, Buffer, Reduce
from ...lang.algorithm.pipeline import tensors_behind
from ...lang.algorithm.tensors import Defined


def with_sums_apart(outputs: Sequence[Buffer], costly: Callable[[Reduce], bool]) -> tuple[list[Buffer], list[Buffer]]:
    """The same outputs with a Func for each costly sum behind them, and those Funcs."""
    names, sums = {tensor.name for tensor in tensors_behind(outputs)}, list[Buffer]()

    def apart(func: Defined, node: ir.Expr) -> ir.Expr:
        if func.recurrence or not (isinstance(node, Reduce) and costly(node) and {*func.axes} >= {*ir.free_axes(node)}):
            return node
        axes = tuple(axis for axis in func.axes if axis in ir.free_axes(node) or axis.extent == 1)
        names.add(name := next(each for n in itertools.count() if (each := f"{func.name}_kept{n or ''}") not in names))
        sums.append(made := Defined.of(name, axes, node))
        return made[axes]

    return _rebuilt(outputs, {}, apart), sums


def reading(outputs: Sequence[Buffer], funcs: Sequence[Buffer]) -> list[Buffer]:
    """The same outputs, with an input of the same name in place of each of these Funcs."""
    return _rebuilt(outputs, {func: Buffer(func.name, func.dtype, func.shape) for func in funcs}, lambda _, node: node)


def _rebuilt(
    outputs: Sequence[Buffer], given: Mapping[Buffer, Buffer], change: Callable[[Defined, ir.Expr], ir.Expr]
) -> list[Buffer]:
    new = dict(given)

    def moved(node: ir.Expr) -> ir.Expr:
        return replace(node, buffer=new[node.buffer]) if isinstance(node, Access) and node.buffer in new else node

    for func in (each for each in tensors_behind(outputs) if isinstance(each, Defined) and each not in given):
        body = ir.rewrite(ir.rewrite(func.body, moved), partial(change, func), ir.strict_children)
        if body is not func.body:
            way = func.recurrence
            way = way and replace(way, carried=tuple(replace(each, value=body) for each in way.carried))
            new[func] = replace(func, body=body, narrow=func.narrow and ir.rewrite(func.narrow, moved), recurrence=way)
    return [new.get(output, output) for output in outputs]

"""Joins two Funcs into one definition, so that one loop nest computes both."""

from collections.abc import Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from ..ir import expr as ir
from ..ir.expr import Access, Buffer, Expr, Named
from ..ir.index import Var, index
from ..lang.algorithm.pipeline import Definition


def join_funcs(funcs: Mapping[Buffer, Definition], first: Buffer, second: Buffer) -> dict[Buffer, Definition] | None:
    """The Funcs with `second` as a sibling in the nest of `first`, producers first. None if no nest computes both."""
    host, guest = funcs[first], funcs[second]
    axes: dict[Var, Var] = dict(zip(guest.axes, host.axes))
    if host.reductions and guest.reductions:
        own = {(axis.name, axis.extent): axis for axis in host.reduced}
        if own.keys() != {(axis.name, axis.extent) for axis in guest.reduced}:
            return None
        axes |= {axis: own[axis.name, axis.extent] for axis in guest.reduced}
    reduced = host.reduced or guest.reduced
    if first.shape != second.shape or {axis.name for axis in reduced} & {axis.name for axis in host.axes}:
        return None

    def moved(root: Expr) -> Expr:
        return ir.substitute(root, axes)

    reductions = host.reductions + tuple(replace(r, axes=reduced, term=moved(r.term)) for r in guest.reductions)
    results = dict([(first, host.result), *host.siblings])
    results |= {buffer: moved(result) for buffer, result in [(second, guest.result), *guest.siblings]}
    here = tuple(map(index, host.axes))

    def at_hand(node: Expr) -> Expr:
        """Lets one result use another at the same point."""
        if isinstance(node, Access) and node.buffer in results and node.indices == here:
            return Named(node.buffer.name, ir.rewrite(results[node.buffer], at_hand), node.dtype)
        return node

    (_, result), *siblings = ((buffer, ir.rewrite(result, at_hand)) for buffer, result in results.items())
    joined = Definition(first, host.axes, reductions, host.accumulators + guest.accumulators, result, tuple(siblings))
    kept = {func: joined if func is first else definition for func, definition in funcs.items() if func is not second}
    makers = {made: func for func, d in kept.items() for made in d.outputs}
    needs = {
        func: [makers[read.buffer] for read in definition.reads() if read.buffer in makers]
        for func, definition in kept.items()
    }
    try:
        return {func: kept[func] for func in TopologicalSorter(needs).static_order()}
    except CycleError:  # one needs the other at another point
        return None

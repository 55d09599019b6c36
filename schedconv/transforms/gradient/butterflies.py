"""The adjoint of a butterfly is one too. Taken output by output, it would repeat the whole butterfly for each input."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace

from ...ir import expr as ir
from ...ir import ops
from ...ir.expr import Access, Buffer, Const, IndexValue, Lookup, Op, Reduce
from ...ir.index import Index, Var, index
from ...lang.algorithm import functions as sc
from ...lang.algorithm.pipeline import Definition
from ...lang.algorithm.tensors import Defined
from ...lang.algorithm.values import Axis, Expr
from ...library.butterflies import chosen
from .rules import Adjoint, chain


def mixed_axis(func: Defined) -> Var | None:
    """The axis that numbers its outputs, if the Func is a butterfly."""
    plain = not any(isinstance(node, Reduce | Lookup) for node in ir.nodes(func.body))
    return Definition(func, func.axes, (), (), func.body).mixed if plain else None


def is_one_read(adjoint: ir.Expr) -> bool:
    """Whether it only renumbers the elements of another Func. As a Func itself, it would stand between two rounds."""
    parts = ir.nodes(adjoint)
    return all(isinstance(n, Access) or (isinstance(n, Op) and n.name in ("complex", "real", "imag")) for n in parts)


def transposed(
    func: Defined, mixed: Var, adjoint: Expr, active: Set[Buffer], name: Callable[[str], str]
) -> Iterator[tuple[Access, tuple[Var, ...], Adjoint]]:
    """The reads, each with its loops and its adjoint. Those that lie evenly apart come as one, with one more loop."""
    outputs = ((_at(func.body, mixed, k), _at(adjoint._node, mixed, k)) for k in range(mixed.extent.const))
    total = functools.reduce(operator.add, (sc.real(a) * sc.real(b) + sc.imag(a) * sc.imag(b) for a, b in outputs))
    families = defaultdict[Buffer, list[tuple[Access, Expr]]](list)
    for read, own in chain(total._node, Adjoint(Expr(Const.of(1, total.dtype))), active):
        assert isinstance(read, Access)
        families[read.buffer].append((read, sc.cast(own.or_zero, func.dtype)))
    for family in families.values():
        family.sort(key=lambda pair: [at.const for at in pair[0].indices])
        (reads, values), step = zip(*family), Var(mixed.name, index(len(family)))
        axes = tuple(step if axis is mixed else axis for axis in func.axes)
        made = Defined.of(name(f"d_{func.name}_inputs"), axes, chosen(values, Axis(step))._node)
        whole = _as_one(reads, step)
        for read, at in [(whole, index(step))] if whole else zip(reads, map(index, range(len(reads)))):
            value = Expr(made[[at if axis is step else axis for axis in axes]])
            loops = tuple(axis for axis in axes if whole or axis is not step)
            yield read, loops, Adjoint(value if read.dtype.kind == "c" else sc.real(value))


def _at(root: ir.Expr, mixed: Var, k: int) -> Expr:
    """The value for one output, with the choices made. What all the outputs share stays the same nodes."""

    def decided(node: ir.Expr) -> ir.Expr:
        match node:
            case Op("select", (Op(test, (IndexValue(place), Const() as bound)), then, otherwise)) if place.fixed:
                return then if ops.OPS[test](place.const, bound.value) else otherwise
        moves = any(mixed in at.symbols for at in ir.own_indices(node))
        return ir.map_own_indices(node, lambda at: at.substitute({mixed: k})) if moves else node

    return Expr(ir.rewrite(root, decided))


def _as_one(reads: Sequence[Access], step: Var) -> Access | None:
    first, second = reads[0], reads[min(1, len(reads) - 1)]
    place: list[Index] = [a + (b - a) * index(step) for a, b in zip(first.indices, second.indices)]
    even = all(read.indices == tuple(at.substitute({step: n}) for at in place) for n, read in enumerate(reads))
    fixed = all((b - a).fixed for a, b in zip(first.indices, second.indices))
    alike = all(read.modes == first.modes for read in reads)
    return replace(first, indices=tuple(place)) if even and fixed and alike else None

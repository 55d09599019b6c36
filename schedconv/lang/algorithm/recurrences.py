"""Funcs that read themselves. Each such read becomes one of a state, which the steps along one axis hand on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...errors import AlgorithmError
from ...ir import expr as ir
from ...ir.expr import Access, Buffer, Const, DType, Expr, Op, Reduce
from ...ir.index import Var, index
from ...ir.ops import identity
from ...ir.text import show_expr
from . import types

LONGEST_STEP = 256


@dataclass(frozen=True, eq=False)
class Carried:
    """One value of each step. `state[k]` is what it was `k` steps back, or `start` before the first step."""

    state: Buffer
    value: Expr
    start: Expr

    @property
    def running(self) -> tuple[str, Expr] | None:
        """The operation and the term, if it is a running sum, maximum or minimum."""
        if (op := getattr(self.value, "name", "")) not in ("add", "maximum", "minimum"):
            return None
        terms, pending = list[Expr](), [self.value]
        while pending:
            if isinstance(node := pending.pop(), Op) and node.name == op and steps_back([node], self.state):
                if node.operands[0] is node.operands[1]:
                    return None
                pending += reversed(node.operands)
            else:
                terms.append(node)
        own = [term for term in terms if steps_back([term], self.state)]
        if len(own) != 1 or not isinstance(own[0], Access) or own[0].indices[0] != 1:
            return None
        terms.remove(own[0])
        return op, functools.reduce(lambda total, term: Op(op, (total, term), total.dtype), terms)


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Values that are computed in order along an axis. In one step, each may read those before it in `carried`."""

    axis: Var
    backward: bool
    carried: tuple[Carried, ...]

    def map(self, change: Callable[[Expr], Expr]) -> Recurrence:
        return replace(self, carried=tuple(replace(each, value=change(each.value)) for each in self.carried))

    @property
    def running(self) -> tuple[str, Expr] | None:
        """The `running` of its value, if it carries only one."""
        return None if self.carried[1:] else self.carried[0].running


def state_of(name: str, dtype: DType) -> Buffer:
    return Buffer(name, dtype, (index(LONGEST_STEP + 1),), "registers")


def steps_back(roots: Sequence[Expr], state: Buffer) -> int:
    """The furthest back that the expressions read the state."""
    found = (node for root in roots for node in ir.nodes(root) if isinstance(node, Access) and node.buffer is state)
    return max((read.indices[0].const for read in found), default=0)


def offsets_of(read: Access, axes: Sequence[Var]) -> list[int] | None:
    """How far the read lies from the point of these axes, if that is fixed."""
    gaps = [position.rebuild(index) - axis for position, axis in zip(read.indices, axes)]
    return [gap.const for gap in gaps] if len(read.indices) == len(axes) and all(g.fixed for g in gaps) else None


def find_recurrence(func: Buffer, axes: tuple[Var, ...], body: Expr) -> Recurrence | None:
    """The recurrence of a body that reads `func`, which stands for the Func that it defines. None if it does not."""

    def is_own(node: Expr) -> bool:
        return isinstance(node, Access) and node.buffer.name == func.name and type(node.buffer) is type(func)

    if not any(map(is_own, ir.nodes(body))):
        return None
    state, ways, fills = state_of(func.name, func.dtype), dict[tuple[int, bool], Access](), set[Const]()

    def written_out(node: Expr) -> Expr:
        return _written_out(func.name, node) if isinstance(node, Reduce) and any(map(is_own, ir.nodes(node))) else node

    def earlier(node: Expr) -> Expr:
        if not (isinstance(node, Access) and is_own(node)):
            return node
        d, step = _step_of(node, axes)
        ways.setdefault((d, step > 0), node)
        fills.update([node.border.fill] if node.border else [])
        return state[[abs(step)]]

    value = ir.rewrite(ir.rewrite(body, written_out), earlier)
    if len(ways) > 1:
        one, other, *_ = map(show_expr, ways.values())
        raise AlgorithmError(
            f"{func.name} reads {one} and {other}, and may step only one way along one axis; make a Func for each way"
        )
    if len(fills) > 1:
        raise AlgorithmError(f"{func.name} reads itself through borders of different values; give them one")
    ((d, backward),) = ways
    return Recurrence(axes[d], backward, (Carried(state, value, fills.pop()),))


def _step_of(read: Access, axes: Sequence[Var]) -> tuple[int, int]:
    """The number of the axis along which a Func reads itself, and how far."""
    name, steps = read.buffer.name, [(d, step) for d, step in enumerate(offsets_of(read, axes) or ()) if step]
    if len(steps) != 1:
        raise AlgorithmError(
            f"{name} reads {show_expr(read)}; a Func may read itself only at its own axes, with a constant added to "
            "or taken from one of them"
        )
    ((d, step),) = steps
    if read.modes[d] != "constant":
        raise AlgorithmError(
            f'{name} reads {show_expr(read)}, and its first step has nothing there; read sc.border({name}, "constant")'
        )
    if abs(step) > LONGEST_STEP:
        raise AlgorithmError(
            f"{name} reads {show_expr(read)}, and may reach {LONGEST_STEP} steps back at most; for a long delay, "
            "fold the signal into rows of that length and step from row to row"
        )
    return d, step


def _written_out(name: str, reduction: Reduce) -> Expr:
    """The reduction as a chain of operations. Registers cannot be indexed, so each term gets a read of its own."""
    counts = [axis.extent.const if axis.extent.fixed else LONGEST_STEP + 1 for axis in reduction.axes]
    if math.prod(counts) > LONGEST_STEP or reduction.op == "rank":
        raise AlgorithmError(
            f"{name} reads itself in a reduction, which must be a sum, a maximum or a minimum of a fixed number of "
            f"terms, {LONGEST_STEP} at most"
        )
    points = (dict(zip(reduction.axes, point)) for point in itertools.product(*map(range, counts)))
    terms = [types.convert(ir.substitute(reduction.term, point), reduction.dtype) for point in points]
    terms = terms or [identity(reduction.op, reduction.dtype)]
    return functools.reduce(lambda total, term: Op(reduction.op, (total, term), total.dtype), terms)

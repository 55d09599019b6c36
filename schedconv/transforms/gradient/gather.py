"""Turns what each point of some loops adds to a tensor into what each element of the tensor gathers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...ir import expr as ir
from ...ir.bounds import Predicate, equal, inside, unproven
from ...ir.expr import Access, Border, Const, IndexValue, Lookup, Op
from ...ir.index import Div, Index, Mod, Var, index
from ...lang.algorithm import functions as sc
from ...lang.algorithm import sums
from ...lang.algorithm.conditions import all_of
from ...lang.algorithm.values import Axis, Expr
from .rules import Adjoint, as_condition

_OPEN = 1 << 30  # stands for an extent that only the call tells


class Push(NamedTuple):
    """At each point of the `loops`, the `adjoint` goes to the element at `place`, which may come from a `lookup`."""

    loops: tuple[Var, ...]
    place: tuple[Index, ...]
    lookup: Lookup | None
    adjoint: Adjoint


class _System:
    """The loops that are left to sum over, each old loop in terms of those, and the tests that a solution must pass."""

    def __init__(self, loops: Sequence[Var]) -> None:
        self.free = [loop for loop in loops if loop.extent != 1]
        self.values = {loop: index(loop) for loop in loops}
        self.tests: list[Predicate] = []

    def solve(self, position: Index, target: Index) -> bool:
        """Makes the position equal the target, or returns False where it is no sum of multiples of loops."""
        while split := next(filter(None, map(self._divided, position.substitute(self.values).atoms())), None):
            self._split(*split)
        position = position.substitute(self.values)
        factors = {loop: position.terms[loop] for loop in self.free if loop in position.terms}
        rest = position - _combined(factors)
        if rest.has_data or not rest.symbols.isdisjoint(self.free):
            return False
        self._solve(factors, target - rest)
        return True

    def _divided(self, atom: object) -> tuple[Var, int, int, int] | None:
        """The loop, its sign, the constant and the divisor of a `(sign * loop + constant) // divisor`, or a `%`."""
        if isinstance(atom, Div | Mod) and atom.divisor.fixed and len(atom.index.terms) == 1:
            ((loop, sign),) = atom.index.terms.items()
            if isinstance(loop, Var) and loop in self.free and abs(sign) == 1:
                return loop, sign, atom.index.const, atom.divisor.const
        return None

    def _split(self, loop: Var, sign: int, constant: int, divisor: int) -> None:
        shift = constant % divisor if sign > 0 else (-constant - 1) % divisor
        outer, inner = Var(loop.name, (loop.extent + shift).ceil_div(divisor)), Var(f"{loop.name}_part", index(divisor))
        self._replace(loop, index(outer) * divisor + inner - shift, outer, inner)

    def _solve(self, factors: dict[Var, int], total: Index) -> None:
        """Solves `sum(factor * loop) == total`.

        The longest loop is solved for. Each shorter one first takes only the steps at which that divides.
        """
        while factors:
            if (unit := math.gcd(*factors.values())) > 1:
                self.tests.append(equal(total % unit, 0))
                factors, total = {loop: n // unit for loop, n in factors.items()}, total // unit
            pivot = max(factors, key=lambda loop: abs(factors[loop]) * min(loop.extent.range[1], _OPEN))
            short = min(factors, key=lambda loop: (loop is pivot, abs(factors[loop])))
            period = math.gcd(*(n for loop, n in factors.items() if loop is not short))
            if period < 2:
                factor = factors.pop(pivot)
                left = (total - _combined(factors)) * (1 if factor > 0 else -1)
                self.tests.append(equal(left % abs(factor), 0))
                self._replace(pivot, left // abs(factor))
                return
            factor, steps = factors.pop(short), Var(short.name, short.extent.ceil_div(period))
            first = total * pow(factor, -1, period) % period
            self._replace(short, first + index(steps) * period, steps)
            factors = {loop: n // period for loop, n in factors.items()} | (
                {steps: factor} if steps.extent != 1 else {}
            )
            total = total // period if factor == 1 else (total - first * factor) // period
        self.tests.append(equal(total, 0))

    def _replace(self, loop: Var, value: Index, *new: Var) -> None:
        at = self.free.index(loop)
        self.free[at : at + 1] = (each for each in new if each.extent != 1)
        self.values = {old: each.substitute({loop: value}) for old, each in self.values.items()}
        self.tests = [test.substitute({loop: value}) for test in self.tests] + list(inside(value, loop.extent))


def _combined(factors: Mapping[Var, int]) -> Index:
    return sum((index(loop) * n for loop, n in factors.items()), index(0))


def gathered(push: Push, axes: Sequence[Var]) -> Expr:
    """The sum of what reaches the element at these axes. Any position that cannot be solved stays a condition."""
    system, adjoint = _System(push.loops), push.adjoint
    for position, axis in zip(push.place, axes):
        if not system.solve(position, index(axis)):
            value: ir.Expr = IndexValue(position)
            value = replace(push.lookup, value=value, dtype=value.dtype) if push.lookup and position.has_data else value
            adjoint = adjoint.where(Expr(value) == Axis(axis))
    loops = dict(zip(system.free, named_apart(system.free, (axis.name for axis in axes))))
    values = {old: value.substitute(loops) for old, value in system.values.items()}
    tests = unproven(test.substitute(loops) for test in system.tests)
    term, *conditions = (_moved(root, values) for root in (adjoint.value._node, *adjoint.conditions))
    if _is_scaled_read(term):
        zeros = {test.gaps for test in sums.zero_unless(term)}
        tests = tuple(test for test in tests if test.gaps not in zeros)
    conditions = [as_condition(test)._node for test in tests] + conditions
    where = Expr(all_of(conditions)) if conditions else None
    return sc.sum(Expr(term), [Axis(loop) for loop in loops.values()], where=where)


def named_apart(loops: Iterable[Var], taken: Iterable[str] = ()) -> list[Var]:
    """New loops like these, with names of their own."""
    names, found = set(taken), []
    for loop in loops:
        name = next(name for n in range(len(names) + 1) if (name := loop.name + "_" * n) not in names)
        names.add(name)
        found.append(Var(name, loop.extent))
    return found


def _is_scaled_read(term: ir.Expr) -> bool:
    """Whether it is one read times finite numbers, so that the read's zeros make no NaN."""
    while isinstance(term, Op) and term.name in ("multiply", "cast"):
        others = [each for each in term.operands if not (isinstance(each, Const) and math.isfinite(each.value))]
        if len(others) != 1:
            return False
        (term,) = others
    return isinstance(term, Access)


def _moved(root: ir.Expr, values: Mapping[Var, Index]) -> ir.Expr:
    """The expression at the solution. That may lie outside the loops, so a read that it moves gets a border."""
    plain = {loop for loop, value in values.items() if isinstance(value.atom, Var) and value.atom.extent == loop.extent}

    def visit(node: ir.Expr) -> ir.Expr:
        moved = ir.map_own_indices(node, lambda position: position.substitute(values))
        if not (isinstance(node, Access) and isinstance(moved, Access)):
            return moved
        modes = tuple(
            mode or ("constant" if old.symbols & values.keys() - plain and unproven(inside(new, n)) else None)
            for old, new, mode, n in zip(node.indices, moved.indices, node.modes, node.buffer.shape)
        )
        fill = node.border.fill if node.border else Const.of(0, node.dtype)
        return replace(moved, border=Border(modes, fill)) if any(modes) else moved

    return ir.rewrite(root, visit)

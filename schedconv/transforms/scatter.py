"""Solves the equalities in a reduction's `where=` for some outputs, so that each term finds its one accumulator."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir import expr as ir
from ..ir.bounds import Predicates
from ..ir.expr import Const, Expr, IndexValue, Lookup, Op, Reduce
from ..ir.index import Index, Var, index
from ..ir.keys import from_key, key_of, to_key
from ..ir.ops import identity, is_float
from ..ir.ranges import fits, value_range
from ..lang.algorithm import types
from ..lang.algorithm.conditions import bare, conditions_of, only_where
from ..lang.algorithm.lookups import by_type
from ..lang.algorithm.pipeline import Definition

_WHOLE_FLOATS = 2**24  # up to which a float tells all whole numbers apart


class Solved(NamedTuple):
    """The `term` goes to the point where each unknown is `at` a value in its range. Any other would take no term."""

    at: dict[Var, Expr]
    term: Expr


class _Equation(NamedTuple):
    """`unknown * factor + rest == value`."""

    unknown: Var
    factor: int
    rest: Index
    value: Expr


def scatterable(func: Definition) -> list[Var]:
    """The axes that `solve` finds for all of the Func's reductions, and all together."""
    each = [conditions_of(reduction.op, reduction.term)[0] for reduction in func.reductions if not func.ranks]
    found: list[Var] = []
    for axis in (axis for axis in reversed(func.axes) if axis.extent != 1):
        if each and all(len(_equations(conditions, [axis, *found])) > len(found) for conditions in each):
            found.insert(0, axis)
    return found


def solve(op: str, term: Expr, unknowns: Sequence[Var], live: Predicates) -> Solved | None:
    """Solves a term's equalities for the unknowns.

    None unless each unknown has an equality of its own. The term may be read only where it is `live`.
    """
    conditions, value = conditions_of(op, term)
    unknowns = [var for var in unknowns if var.extent != 1]
    if len(equations := _equations(conditions, unknowns)) < len(unknowns):
        return None
    at, checks = {}, list[Expr]()
    for equation in equations.values():
        at[equation.unknown], more = _solution(equation)
        checks += more
    others = [each for each in conditions if each not in equations]
    if not any(_mentions(each, unknowns) for each in (*others, value)):
        return Solved(at, only_where(op, checks + others, value))
    own = {var: replace(var, looked_up=True) for var in at}
    inside = ir.substitute(ir.branch(live, only_where(op, others, value), identity(op, value.dtype)), own)
    return Solved(at, only_where(op, checks, Lookup(tuple(own.values()), tuple(at.values()), inside, value.dtype)))


def _mentions(root: Expr, unknowns: Sequence[Var]) -> bool:
    return any(not at.symbols.isdisjoint(unknowns) for node in ir.nodes(root) for at in ir.own_indices(node))


def _equations(conditions: Sequence[Expr], unknowns: Sequence[Var]) -> dict[Expr, _Equation]:
    """An equation for each unknown at most, by the condition that it stands for."""
    found: dict[Expr, _Equation] = {}
    for condition in conditions:
        equation = _equation(condition, unknowns)
        if equation and all(equation.unknown is not each.unknown for each in found.values()):
            found[condition] = equation
    return found


def _equation(condition: Expr, unknowns: Sequence[Var]) -> _Equation | None:
    match condition:
        case Op("select", (Op("less", (sign, Const() as zero)), Const() as no, plain)) if not (zero.value or no.value):
            # An unsigned value meets an index, and equals none that is negative.
            found = _equation(plain, unknowns)
            return found if found and _as_index(sign) == index(found.unknown) * found.factor + found.rest else None
        case Op("equal", sides) if _as_index(sides[0]) is not None and _as_index(sides[1]) is not None:
            left, right = (_as_index(side) or index(0) for side in sides)
            pairs: list[tuple[Index | None, Expr]] = [(left - right, Const.of(0, types.INT32))]
        case Op("equal", (one, other)):
            pairs = [(_as_index(one), other), (_as_index(other), one)]
        case _:
            return None
    for position, value in pairs:
        moving = [var for var in unknowns if position is not None and var in position.symbols]
        if position is not None and len(moving) == 1 and not _mentions(value, unknowns):
            rest = position - Index({moving[0]: (factor := position.terms.get(moving[0], 0))})
            whole = not is_float(value.dtype) or max(map(abs, position.range)) <= _WHOLE_FLOATS
            if moving[0] not in rest.symbols and whole:
                return _Equation(moving[0], factor, rest, value)
    return None


def _as_index(node: Expr) -> Index | None:
    match bare(node):
        case IndexValue(position):
            return position
        case Op("cast", (operand,), dtype) if dtype.itemsize >= 4 and operand.dtype.kind == "i":
            return _as_index(operand)
    return None


def _solution(equation: _Equation) -> tuple[Expr, list[Expr]]:
    """The unknown's value, kept in its range whatever the data, and the test that it does solve the equation."""
    unknown, factor, rest, value = equation
    if factor < 0 and isinstance(value, Const) and not value.value:
        factor, rest = -factor, -rest
    plain, last = factor == 1 and rest == 0, IndexValue(unknown.extent - 1)
    if isinstance(value, Const) and not value.value and factor == 1 and fits(rest.range, types.INT32):
        plain, value = True, IndexValue(-rest)
    if plain and value.dtype.kind in "iu":
        low, high = value_range(by_type(value))
        if low >= 0 and high < unknown.extent.range[0]:
            return types.convert(value, types.INT32), []
    dtype = types.INT32 if plain and value.dtype in (types.INT32, types.FLOAT32) else types.INT64
    guess = types.convert(value, dtype)
    if not plain:
        guess = types.arithmetic("subtract", guess, types.convert(IndexValue(rest), dtype))
        guess = guess if factor == 1 else types.arithmetic("floor_divide", guess, factor)
    top = last.index.const if last.index.fixed else last
    at = types.convert(types.extreme("minimum", types.extreme("maximum", guess, 0), top), types.INT32)
    again = at
    if not plain:
        again = types.arithmetic("multiply", types.convert(at, dtype), factor) if factor != 1 else at
        again = types.arithmetic("add", again, types.convert(IndexValue(rest), dtype))
    return at, [types.comparison("equal", again, value)]


def for_atomics(reduction: Reduce) -> tuple[Reduce, Callable[[Expr], Expr]]:
    """The reduction in a type that atomics take, and what gives its value from that one's."""
    op, dtype = reduction.op, reduction.dtype
    if op == "add" or (dtype.kind in "iu" and dtype.itemsize >= 4):
        return reduction, lambda total: total
    conditions, value = conditions_of(op, reduction.term)
    key, nothing = to_key(value, nan_first=op == "minimum"), key_of(identity(op, dtype))
    keyed = replace(reduction, term=only_where(op, conditions, key), dtype=key.dtype)
    return keyed, lambda total: from_key(Op(op, (total, nothing), key.dtype), dtype)

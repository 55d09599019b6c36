"""The expressions that users hold: thin wrappers that turn Python's operators into IR."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import AlgorithmError
from ...ir import expr as ir
from ...ir.index import Index, Size, Var, index
from ...ir.ops import is_float
from ...ir.text import show_expr
from . import slips, types
from .types import Number, Operand

_LARGEST_PRODUCT_POWER = 64
_LARGEST_IN_INDEX = 2**48
_LONGEST_INDEX = 100
_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.power: operator.pow,
    np.bitwise_and: operator.and_, np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift, np.right_shift: operator.rshift, np.less: operator.lt, np.less_equal: operator.le,
    np.greater: operator.gt, np.greater_equal: operator.ge, np.equal: operator.eq, np.not_equal: operator.ne,
}  # fmt: skip


def _operator(rule: Callable[..., ir.Expr], name: str, swap: bool = False) -> Callable[[Expr, ExprLike], Expr]:
    def method(self: Expr, other: ExprLike) -> Expr:
        sides = (other, self) if swap else (self, other)
        position = _index_arithmetic(name, *(as_index(operand(s)) for s in sides)) if as_index(self._node) else None
        return build(partial(rule, name), *sides) if position is None else Expr(ir.IndexValue(modest(position)))

    return method


def _index_arithmetic(name: str, left: Index | None, right: Index | None) -> Index | None:
    """The result, if it is still an index."""
    if left is None or right is None:
        return None
    if name in ("floor_divide", "remainder") and right.fixed:
        if right == 0:
            raise AlgorithmError("an index is divided by zero")
        return left // right if name == "floor_divide" else left % right
    rule = {"add": Index.__add__, "subtract": Index.__sub__, "multiply": Index.__mul__}.get(name)
    return rule(left, right) if rule else None


def _floor_divide(name: str, left: Operand, right: Operand) -> ir.Expr:
    if is_float(types.joint_type(left, right, widen=True)):
        return types.math_function("floor", types.math_function("divide", left, right))
    return types.arithmetic(name, left, right)


def _power(name: str, base: Operand, exponent: Operand) -> ir.Expr:
    """A power. A small whole one is a product, which is exact and keeps integers whole."""
    if isinstance(exponent, int) and exponent <= 0 and (dtype := types.type_of(base)).kind == "c":
        return types.math_function("divide", 1, _power(name, base, -exponent)) if exponent else types.convert(1, dtype)
    if not (isinstance(exponent, int) and 0 < exponent <= _LARGEST_PRODUCT_POWER):
        return types.math_function(name, base, exponent)
    if exponent == 1:
        return types.convert(base, types.joint_type(base, widen=True))
    half = _power(name, base, exponent // 2)
    square = types.arithmetic("multiply", half, half)
    return types.arithmetic("multiply", square, base) if exponent % 2 else square


class Expr:
    """A value in an algorithm. Sizes, axes and the indices made of them are int32 expressions too.

    `_narrow` is the node that the same text gives if no sum widens, if that is another. Tuning records go by it.
    """

    def __init__(self, node: ir.Expr, narrow: ir.Expr | None = None) -> None:
        self._node, self._narrow = node, narrow

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype

    def __repr__(self) -> str:
        return show_expr(self._node, depth=6)

    def __bool__(self) -> NoReturn:
        raise AlgorithmError(
            f"{self} has no value until the kernel runs, so `if`, `and`, `or`, `max` and chained comparisons "
            "cannot use it; use sc.select(condition, a, b), & and |, or sc.maximum"
        )

    def __index__(self) -> NoReturn:
        raise AlgorithmError(
            f"{self} has no value until the kernel runs; use sc.cast, sc.sqrt and the like on it, loop with sc.axes "
            "and sc.sum, and make a list that it is to index an sc.constant"
        )

    __float__ = __round__ = __index__

    def __iter__(self) -> NoReturn:
        raise AlgorithmError(
            f"{self} is one value, which Python's sum and for cannot run over; write sc.sum(term, axes)"
        )

    def __array__(self, *_: Any, **__: Any) -> NDArray[Any]:
        """Refuses to index a NumPy array, or to stand in one. Sizes pass, as in `np.prod(shape)`."""
        if (position := as_index(self._node)) is None or not all(isinstance(s, Size) for s in position.symbols):
            raise AlgorithmError(
                f"{self} has no value until the kernel runs, so it cannot index a NumPy array or stand in one; "
                "index sc.constant(array), or an sc.Input that is given at the call"
            )
        return np.fromiter([self], object).reshape(())

    def __array_ufunc__(self, function: np.ufunc, method: str, *values: Any, **options: Any) -> Expr:
        """A NumPy number on the left of an operator comes here."""
        if method != "__call__" or options or function not in _OPERATORS:
            raise slips.numpy_function(function.__name__)
        result: Expr = _OPERATORS[function](*(v if isinstance(v, Expr) else operand(v) for v in values))
        return result

    def __array_function__(self, function: Callable[..., Any], *_: Any) -> NoReturn:
        raise slips.numpy_function(function.__name__)

    def __hash__(self) -> int:
        return id(self)

    __add__ = _operator(types.arithmetic, "add")
    __radd__ = _operator(types.arithmetic, "add", swap=True)
    __sub__ = _operator(types.arithmetic, "subtract")
    __rsub__ = _operator(types.arithmetic, "subtract", swap=True)
    __mul__ = _operator(types.arithmetic, "multiply")
    __rmul__ = _operator(types.arithmetic, "multiply", swap=True)
    __truediv__ = _operator(types.math_function, "divide")
    __rtruediv__ = _operator(types.math_function, "divide", swap=True)
    __floordiv__ = _operator(_floor_divide, "floor_divide")
    __rfloordiv__ = _operator(_floor_divide, "floor_divide", swap=True)
    __mod__ = _operator(types.arithmetic, "remainder")
    __rmod__ = _operator(types.arithmetic, "remainder", swap=True)
    __pow__ = _operator(_power, "pow")
    __rpow__ = _operator(_power, "pow", swap=True)
    __and__ = _operator(types.bitwise, "and")
    __rand__ = _operator(types.bitwise, "and", swap=True)
    __or__ = _operator(types.bitwise, "or")
    __ror__ = _operator(types.bitwise, "or", swap=True)
    __xor__ = _operator(types.bitwise, "xor")
    __rxor__ = _operator(types.bitwise, "xor", swap=True)
    __lshift__ = _operator(types.shift, "left_shift")
    __rlshift__ = _operator(types.shift, "left_shift", swap=True)
    __rshift__ = _operator(types.shift, "right_shift")
    __rrshift__ = _operator(types.shift, "right_shift", swap=True)
    __lt__ = _operator(types.comparison, "less")
    __le__ = _operator(types.comparison, "less_equal")
    __gt__ = _operator(types.comparison, "greater")
    __ge__ = _operator(types.comparison, "greater_equal")
    __eq__ = _operator(types.comparison, "equal")  # type: ignore[assignment]
    __ne__ = _operator(types.comparison, "not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Expr:
        position = as_index(self._node)
        return (
            build(partial(types.arithmetic, "negative"), self) if position is None else Expr(ir.IndexValue(-position))
        )

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return build(partial(types.arithmetic, "abs"), self)

    def __invert__(self) -> Expr:
        return build(partial(types.bitwise, "invert"), self)


ExprLike: TypeAlias = Expr | Number | np.generic


class Axis(Expr):
    """A named dimension of a Func or a reduction, made by `sc.axes`."""

    def __init__(self, var: Var) -> None:
        # Not `index(var)`, which would turn an axis of extent 1 into the constant 0.
        super().__init__(ir.IndexValue(Index({var: 1})))
        self._var = var

    @property
    def name(self) -> str:
        return self._var.name

    @property
    def extent(self) -> Expr | int:
        return wrap_extent(self._var.extent)


def operand(value: object) -> Operand:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, Expr):
        return value._node
    if isinstance(value, Number):
        return value
    if isinstance(value, slips.Single):
        raise AlgorithmError(value.fault)
    hint = "index it as an sc.constant or sc.Input" if isinstance(value, np.ndarray | list) else "use a number"
    hint = "sc.axes and sc.sizes give one even for a single name, so write k, = ..." if type(value) is tuple else hint
    raise AlgorithmError(f"a {type(value).__name__} cannot be part of an expression; {hint}")


def build(rule: Callable[..., ir.Expr], *values: object) -> Expr:
    """The expression that a rule makes of these operands."""
    operands = list(map(operand, values))
    node = rule(*operands)
    narrow = [value._narrow if isinstance(value, Expr) else None for value in values]
    try:
        return Expr(node, rule(*(new or old for new, old in zip(narrow, operands))) if any(narrow) else None)
    except AlgorithmError:  # a number that only the wide type holds
        return Expr(node)


def typed(value: object) -> Expr:
    """The value as an expression, in which a number has its own type."""
    return build(lambda found: types.convert(found, types.type_of(found)), value)


def as_index(value: Operand) -> Index | None:
    if isinstance(value, int):
        return modest(index(int(value)))
    return value.index if isinstance(value, ir.IndexValue) else None


def modest(position: Index) -> Index:
    if (largest := max(map(abs, (position.const, *position.terms.values())))) > _LARGEST_IN_INDEX:
        raise AlgorithmError(f'{largest} is too large for an index; to compute with it, sc.cast the axis to "int64"')
    if position.length > _LONGEST_INDEX:
        raise AlgorithmError(f"an index may have {_LONGEST_INDEX} terms at most, nested ones too")
    return position


def wrap_extent(extent: Index) -> Expr | int:
    return extent.const if extent.fixed else Expr(ir.IndexValue(extent))


def to_extent(value: object, what: str) -> Index:
    known = isinstance(value, Expr | int | np.integer | slips.Single) and not isinstance(value, bool)
    extent = as_index(operand(value)) if known else None
    if extent is None or not all(isinstance(symbol, Size) for symbol in extent.symbols):
        raise AlgorithmError(f"{what} is {value!r}; it must be a whole number or an expression of sc.sizes")
    if extent.range[1] < 0:
        raise AlgorithmError(f"{what} is {value!r}; it cannot be negative")
    return extent


def to_axes(value: object, what: str) -> tuple[Var, ...]:
    found: list[Var] = []
    for axis in value if isinstance(value, tuple | list) else (value,):
        if isinstance(axis, slips.Single):
            raise AlgorithmError(axis.fault)
        if not isinstance(axis, Axis):
            raise AlgorithmError(f"{what} must be plain axes from sc.axes, and {axis!r} is not")
        if any(axis.name == var.name for var in found):
            raise AlgorithmError(f"{what} name {axis.name} twice; make another axis with sc.axes")
        found.append(axis._var)
    return tuple(found)


def sizes(names: str) -> tuple[Expr, ...]:
    """Lengths known only at the call: `H, W = sc.sizes("H W")`."""
    words = names.replace(",", " ").split() if isinstance(names, str) else []
    if not words or len(set(words)) < len(words):
        raise AlgorithmError(f'sc.sizes takes distinct names in one string, such as "H W", not {names!r}')
    made = tuple(Expr(ir.IndexValue(index(Size(word)))) for word in words)
    return slips.unpackable(made, f'{words[0]}, = sc.sizes("{words[0]}")')


def axes(**extents: Expr | int) -> tuple[Axis, ...]:
    """Axes that run from 0 up to their extents: `y, x, k = sc.axes(y=H, x=W, k=5)`."""
    made = tuple(Axis(Var(name, to_extent(extent, f"the extent of {name}"))) for name, extent in extents.items())
    return slips.unpackable(made, "".join(f"{axis.name}, = sc.axes({axis.name}={axis.extent})" for axis in made[:1]))

"""The arithmetic of complex numbers, as that of their parts. A part that is known to be zero takes no work."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import AlgorithmError
from ...ir.expr import Const, DType, Expr, Op
from ...ir.ops import complex_type, part, real_type

_BOOL = np.dtype(bool)


class Parts(NamedTuple):
    """None stands for zero."""

    real: Expr | None
    imag: Expr | None

    @staticmethod
    def of(value: Expr) -> "Parts":
        if value.dtype.kind != "c":
            return Parts(value, None)
        both = part("real", value), part("imag", value)
        return Parts(*(None if isinstance(each, Const) and not any(each.bits) else each for each in both))

    def filled(self, dtype: DType) -> tuple[Expr, Expr]:
        zero = Const.of(0, real_type(dtype))
        return self.real or zero, self.imag or zero

    def joined(self, dtype: DType) -> Expr:
        return Op("complex", self.filled(dtype), complex_type(dtype))


def _op(name: str, *operands: Expr) -> Op:
    return Op(name, operands, _BOOL if name.endswith("equal") else operands[-1].dtype)


def _plus(left: Expr | None, right: Expr | None) -> Expr | None:
    if left and isinstance(right, Op) and right.name == "negative":
        return _op("subtract", left, *right.operands)
    return _op("add", left, right) if left and right else left or right


def _negative(value: Expr | None) -> Expr | None:
    twice = isinstance(value, Op) and value.name == "negative"
    return value.operands[0] if isinstance(value, Op) and twice else value and _op("negative", value)


def _times(left: Expr | None, right: Expr | None) -> Expr | None:
    for factor, other in (left, right), (right, left):
        if isinstance(factor, Const) and abs(factor.value) == 1:
            return other if factor.value == 1 else _negative(other)
    return left and right and _op("multiply", left, right)


def _product(left: Parts, right: Parts) -> Parts:
    (a, b), (c, d) = left, right
    return Parts(_plus(_times(a, c), _negative(_times(b, d))), _plus(_times(a, d), _times(b, c)))


def conjugate(value: Parts) -> Parts:
    return Parts(value.real, _negative(value.imag))


def operation(name: str, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """An operation on complex numbers. Each operand has the complex `dtype`, or the type of its parts."""
    left, right = Parts.of(operands[0]), Parts.of(operands[-1])
    match name:
        case "add" | "subtract":
            terms = right if name == "add" else Parts(*map(_negative, right))
            return Parts(*map(_plus, left, terms)).joined(dtype)
        case "negative":
            return Parts(*map(_negative, left)).joined(dtype)
        case "multiply":
            return _product(left, right).joined(dtype)
        case "divide":
            return _quotient(left, right, dtype).joined(dtype)
        case "abs":
            return _magnitude(*left.filled(dtype))
        case "exp":
            return _exponential(left, dtype).joined(dtype)
        case "equal" | "not_equal":
            tests = (_op(name, *pair) for pair in zip(left.filled(dtype), right.filled(dtype)))
            return _op("and" if name == "equal" else "or", *tests)
    raise refusal(name.replace("_", " "), dtype)


def refusal(what: str, dtype: DType) -> AlgorithmError:
    return AlgorithmError(f"{what} takes real numbers, not {dtype}; use sc.real, sc.imag or abs first")


def _exponential(power: Parts, dtype: DType) -> Parts:
    """The size is applied as its root twice, which is kept finite, so that a part overflows only if it must."""
    real, angle = power.filled(dtype)
    if not power.imag:
        return Parts(_op("exp", real), None)
    turn = Parts(_op("cos", angle), _op("sin", angle))
    if not power.real:
        return turn
    half, most = (Const.of(n, real.dtype) for n in (0.5, int(np.log(np.finfo(real.dtype).max))))
    root = _op("exp", _op("minimum", _op("multiply", real, half), most))
    return Parts(*(_times(_times(root, each), root) for each in turn))


def _quotient(above: Parts, below: Parts, dtype: DType) -> Parts:
    """A complex quotient, by Smith's method: the divisor is scaled by its larger part, which may be infinite or 0."""
    real, imag = below.filled(dtype)
    if below.imag:
        zero, one = (Const.of(n, real.dtype) for n in (0, 1))
        flat = _op("less_equal", _op("abs", imag), _op("abs", real))

        def pick(if_flat: Expr, otherwise: Expr) -> Expr:
            if isinstance(real, Const) and isinstance(imag, Const):
                return if_flat if abs(imag.value) <= abs(real.value) else otherwise
            return _op("select", flat, if_flat, otherwise)

        large, small = pick(real, imag), pick(imag, real)
        ratio = _op("select", _op("equal", large, zero), small, _op("divide", small, large))
        unit = Parts(pick(one, ratio), pick(ratio, one))
        square = _op("add", one, _op("multiply", ratio, ratio))
        inverse = Parts(*(each and _op("divide", each, square) for each in conjugate(unit)))
        above, real = _product(above, inverse), large
    return Parts(*(_op("divide", each, real) for each in above.filled(dtype)))


def _magnitude(real: Expr, imag: Expr) -> Expr:
    sizes = _op("abs", real), _op("abs", imag)
    large, small = _op("maximum", *sizes), _op("minimum", *sizes)
    one = Const.of(1, real.dtype)
    ratio = _op("select", _op("equal", small, large), one, _op("divide", small, large))
    return _op("multiply", large, _op("sqrt", _op("add", one, _op("multiply", ratio, ratio))))


def magnitude_parts(node: Expr) -> tuple[Expr, Expr] | None:
    """The real and the imaginary part, if the node is what `_magnitude` makes of them."""
    match node:
        case Op(
            "multiply",
            (
                Op("maximum", (Op("abs", (real,)), Op("abs", (imag,)))) as large,
                Op("sqrt", (Op("add", (Const() as one, Op("multiply", (Op("select", (_, tie, ratio)), _)))),)),
            ),
        ) if one is tie and isinstance(ratio, Op) and ratio.operands[-1] is large:
            return real, imag
    return None

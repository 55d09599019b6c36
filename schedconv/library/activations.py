"""Functions of single elements that networks have and the language lacks: activations, and C's arithmetic."""

import math

import schedconv as sc


def sigmoid(value: sc.Expr) -> sc.Expr:
    """`sc.sigmoid` to within its last bits. A division would put a branch in each of a layer's stores."""
    root = sc.rsqrt(1 + sc.exp(-value))
    return root * root


def gelu(value: sc.Expr, approximate: bool = False) -> sc.Expr:
    """The value times the normal distribution up to it. The `approximate` form has a tanh for the error function."""
    if approximate:
        return value * sigmoid(value * (1 + 0.044715 * value * value) * math.sqrt(8 / math.pi))
    return value * 0.5 * (1 + sc.erf(value * math.sqrt(0.5)))


def leaky_relu(value: sc.Expr, slope: sc.Expr | float) -> sc.Expr:
    return sc.select(value < 0, value * slope, value)


def elu(value: sc.Expr, alpha: float = 1, scale: float = 1, steepness: float = 1) -> sc.Expr:
    return sc.select(value > 0, value * scale, sc.expm1(value * steepness) * (alpha * scale))


def hard_sigmoid(value: sc.Expr, slope: float = 1 / 6, middle: float = 0.5) -> sc.Expr:
    return sc.clamp(value * slope + middle, 0, 1)


def softplus(value: sc.Expr) -> sc.Expr:
    return sc.maximum(value, 0) + sc.log1p(sc.exp(-abs(value)))


def sign(value: sc.Expr) -> sc.Expr:
    return sc.select(value > 0, 1, sc.select(value < 0, sc.cast(-1, "int8"), value))


def truncated_quotient(left: sc.Expr, right: sc.Expr) -> sc.Expr:
    """Of integers, as in C."""
    floor = left // right
    return floor if floor.dtype.kind == "u" else sc.select((floor < 0) & (left % right != 0), floor + 1, floor)


def truncated_remainder(left: sc.Expr, right: sc.Expr) -> sc.Expr:
    """That with the sign of `left`, as in C."""
    size = abs(left) % abs(right)
    return sc.select(left < 0, -size, size)


def whole_power(base: sc.Expr, exponent: sc.Expr) -> sc.Expr:
    """Of integers: exact until it wraps. A negative exponent gives 0, unless the base is 1 or -1."""
    result, square = sc.cast(1, (base * base).dtype), base
    for bit in range(6):
        result, square = sc.select((exponent >> bit) & 1 != 0, result * square, result), square * square
    return sc.select((abs(base) != 1) & ((exponent < 0) | ((exponent > 63) & (base % 2 == 0))), 0, result)

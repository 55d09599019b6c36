"""Functions of single elements that networks have and the language lacks: activations, and C's arithmetic.

They are differentiated as written. So one that is smooth at 0 uses no `abs` there, whose slope is taken as 0.
"""

import math

import schedconv as sc

# A polynomial for the base-2 logarithm of the normal distribution's tail. It takes half the instructions of `erf`, and
# moves a GELU by less than half of float16's last bit, or by 2e-5.
_TAIL = -0.0002738932, 0.005410667, -0.04700896, -0.4655148, -1.148647, -1.000152


def sigmoid(value: sc.Expr, short: bool = False) -> sc.Expr:
    """`sc.sigmoid` to within its last bits, or for a `short` result those of 16.

    A division would put a branch in each of a layer's stores.
    """
    root = sc.rsqrt(1 + (2 ** (value * -math.log2(math.e)) if short else sc.exp(-value)))
    return root * root


def gelu(value: sc.Expr, approximate: bool = False, short: bool = False) -> sc.Expr:
    """The value times the normal distribution up to it. The `approximate` form has a tanh for the error function."""
    if approximate:
        return value * sigmoid(value * (1 + 0.044715 * value * value) * math.sqrt(8 / math.pi), short)
    if not short:
        return value * 0.5 * (1 + sc.erf(value * math.sqrt(0.5)))
    size, power = abs(value), sc.cast(_TAIL[0], "float32")
    for coefficient in _TAIL[1:]:
        power = power * size + coefficient
    tail = 2**power
    return value * sc.select(value < 0, tail, 1 - tail)


def leaky_relu(value: sc.Expr, slope: sc.Expr | float) -> sc.Expr:
    return sc.select(value < 0, value * slope, value)


def elu(value: sc.Expr, alpha: float = 1, scale: float = 1, steepness: float = 1) -> sc.Expr:
    return sc.select(value > 0, value * scale, sc.expm1(value * steepness) * (alpha * scale))


def hard_sigmoid(value: sc.Expr, slope: float = 1 / 6, middle: float = 0.5) -> sc.Expr:
    return sc.clamp(value * slope + middle, 0, 1)


def softplus(value: sc.Expr) -> sc.Expr:
    return sc.maximum(value, 0) + sc.log1p(sc.exp(sc.minimum(-value, value)))


def sign(value: sc.Expr) -> sc.Expr:
    """-1, 0 or 1, or NaN for a NaN."""
    return sc.select(value > 0, 1, sc.select(value < 0, sc.cast(-1, "int8"), value * 0))


def truncated_quotient(left: sc.Expr, right: sc.Expr) -> sc.Expr:
    """The quotient of integers, rounded towards 0 as in C."""
    floor = left // right
    return floor if floor.dtype.kind == "u" else sc.select((floor < 0) & (left % right != 0), floor + 1, floor)


def truncated_remainder(left: sc.Expr, right: sc.Expr) -> sc.Expr:
    """The remainder with the sign of `left`, as in C."""
    size = sc.select(left < 0, -left, left) % abs(right)
    return sc.select(left < 0, -size, size)


def whole_power(base: sc.Expr, exponent: sc.Expr) -> sc.Expr:
    """A power of integers, exact until it wraps. A negative exponent gives 0, unless the base is 1 or -1."""
    result, square = sc.cast(1, (base * base).dtype), base
    for bit in range(6):
        result, square = sc.select((exponent >> bit) & 1 != 0, result * square, result), square * square
    return sc.select((abs(base) != 1) & ((exponent < 0) | ((exponent > 63) & (base % 2 == 0))), 0, result)

"""Numbers and strings, as Python spells them, and arithmetic that cannot be made to take long."""

import operator
import re
import sys
from collections.abc import Callable
from typing import Any

from ...errors import Error
from ..algorithm.slips import Single
from ..algorithm.tensors import Tensor
from ..algorithm.values import Expr

MOST_BITS = 256
_LONGEST_NUMBER = 100
_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\n": ""}
_SIGNS = "+ - * / // % ** & | ^ << >> < <= > >= == !="
_NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
_BINARY: dict[str, Callable[..., Any]] = {s: getattr(operator, n) for s, n in zip(_SIGNS.split(), _NAMES.split())}
_UNARY: dict[str, Callable[..., Any]] = {"+": operator.pos, "-": operator.neg, "~": operator.invert}


def number(text: str) -> int | float:
    if len(text) > _LONGEST_NUMBER:
        raise Error(f"a number may have {_LONGEST_NUMBER} characters at most")
    try:
        return float(text) if re.fullmatch(r"[^xX]*[.eE][^xX]*", text) else int(text, 0)
    except ValueError:
        raise Error(f"expected a number, and {text} is none; a whole number does not start with 0") from None


def string(text: str) -> str:
    def unescape(match: re.Match[str]) -> str:
        code = match[1]
        if len(code) > 1 and int(code[1:], 16) <= sys.maxunicode:
            return chr(int(code[1:], 16))
        if code not in _ESCAPES:
            raise Error(f"unknown escape \\{code}; write a backslash as \\\\")
        return _ESCAPES[code]

    quotes = 3 if text[:3] in ('"""', "'''") else 1
    return re.sub(
        r"\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)", unescape, text[quotes:-quotes], flags=re.A | re.S
    )


def calculate(sign: str, *operands: Any) -> Any:
    for operand in operands:
        if not isinstance(operand, Expr | int | float):
            fault = f"{sign} takes numbers and expressions, not {describe(operand)}"
            raise Error(operand.fault if isinstance(operand, Single) else fault)
    if sign in ("**", "<<") and all(isinstance(operand, int) for operand in operands) and operands[1] > MOST_BITS:
        raise Error(f"a whole number may have {MOST_BITS} bits at most")
    try:
        result = (_BINARY if len(operands) == 2 else _UNARY)[sign](*operands)
    except Error:
        raise
    except (ArithmeticError, TypeError, ValueError) as error:
        raise Error(f"{sign} has no result here: {error.args[-1]}") from None
    if isinstance(result, complex):
        raise Error("the result is complex; write such a number as complex(real, imag)")
    if isinstance(result, int) and result.bit_length() > MOST_BITS:
        raise Error(f"a whole number may have {MOST_BITS} bits at most")
    return result


def describe(value: object) -> str:
    match value:
        case Tensor():
            return f"the tensor {value.name}"
        case Expr():
            return "an expression"
        case None | bool():
            return str(value)
        case int() | float():
            return "a number"
        case str():
            return "a string"
        case tuple():
            return "a tuple"
        case dict():
            return "a module"
    return "a function" if callable(value) else f"a {type(value).__name__.lower()}"

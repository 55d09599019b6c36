"""Prints indices and values as far as CUDA and plain C agree."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ir.bounds import Predicates
from ..ir.expr import Access, Branch, Buffer, Const, DType, Expr, IndexValue, Op
from ..ir.index import Div, Fold, Index, Mod, Symbol, flatten
from ..ir.ops import is_float, part
from ..ir.program import Part
from ..ir.ranges import fits, unwrapped_ranges
from ..ir.text import IndexPrinter
from .names import Names

STRUCTS = {"float16": "half", "bfloat16": "bfloat16"}  # only stored and converted: they have no arithmetic
TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
TYPES |= {"int8": "signed char", "int16": "short", "int32": "int", "int64": "long long"}
TYPES |= {"uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned", "uint64": "unsigned long long"}
_SUFFIXES = {"int64": "ll", "uint32": "u", "uint64": "ull"}

# How tightly a piece of text binds. Where C's own order is easy to misread, operators share a low rank.
CHOICE, LOGIC, COMPARISON, SUM, PRODUCT, PREFIX, WHOLE = range(7)
_INFIX = {"add": ("+", SUM), "subtract": ("-", SUM), "multiply": ("*", PRODUCT), "divide": ("/", PRODUCT)}
COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
COMPARISONS |= {"equal": "==", "not_equal": "!="}
_BITWISE = {"and": ("&", "&&"), "or": ("|", "||"), "xor": ("^", "!=")}
_WRAPPING = ("add", "subtract", "multiply", "negative", "abs")  # signed overflow is undefined in C

Text = tuple[str, int]


def float_literal(value: float, dtype: DType) -> str:
    """The shortest text that gives this finite float32 or float64 back."""
    with np.printoptions(legacy=False):  # a program may have asked NumPy for its old style, which drops digits
        return str(dtype.type(value)) + "f" * (dtype.itemsize == 4)


def _divisions(*values: Index) -> int:
    return sum(isinstance(atom, Div | Mod) for value in values for atom in value.atoms())


def flat_in_shared(access: Access) -> bool:
    """Whether the element is printed by its address, which spares divisions."""
    return access.buffer.space == "shared" and _divisions(access.address) < _divisions(*access.indices)


class ExprPrinter(IndexPrinter, ABC):
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.index_type = "long long" if wide else "int"
        self.names = Names()
        self.parts: Mapping[Buffer, Part] = {}

    @abstractmethod
    def use(self, helper: str) -> str:
        """Notes that the file needs this helper, and gives its name."""

    @abstractmethod
    def ctype(self, dtype: DType) -> str: ...

    @abstractmethod
    def _cast(self, operand: Expr, dtype: DType) -> Text: ...

    @abstractmethod
    def _function(self, name: str, operands: Sequence[Expr]) -> Text:
        """An operation that C has no operator for."""

    def symbol(self, symbol: Symbol) -> str:
        return self.names[symbol]

    def division(self, atom: Div | Mod) -> str:
        if atom.index.range[0] >= 0 or (isinstance(atom, Div) and atom.exact):
            return f"{self.factor(atom.index)} {'/' if isinstance(atom, Div) else '%'} {self.operand(atom.divisor)}"
        helper = self.use("floor_div" if isinstance(atom, Div) else "floor_mod")
        return f"{helper}({self.index(atom.index)}, {self.index(atom.divisor)})"

    def fold(self, atom: Fold) -> str:
        self.use(atom.mode)
        return super().fold(atom)

    def tests(self, tests: Predicates) -> str:
        return " && ".join(map(self.test, tests))

    def axes(self, buffer: Buffer) -> list[int]:
        """The axes that an array is declared with: not those of length 1."""
        every = list(range(len(buffer.shape)))
        return [d for d in every if buffer.shape[d] != 1] or every[-1:]

    def element(self, access: Access) -> str:
        buffer, name = access.buffer, self.names[access.buffer]
        if buffer.space == "global":
            return f"{name}[{self.address(access)}]"
        if flat_in_shared(access):
            return f"(({self.ctype(buffer.dtype)}*){name})[{self.index(access.address)}]"
        member = ".at" if buffer.space == "parameter" and buffer.shape else ""
        positions = (access.indices[d] for d in self.axes(buffer) if d < len(access.indices))
        return name + member + "".join(f"[{self._subscript(position, buffer)}]" for position in positions)

    def _subscript(self, position: Index, buffer: Buffer) -> str:
        return self.index(position)

    def address(self, access: Access) -> str:
        """A global address, nested as `(z * H + y) * W + x`, or multiplied out where that is simpler."""
        if place := self.parts.get(access.buffer):
            access = place.whole[access.indices]  # its pointer is to its first column
        axes = [(position, n) for position, n in zip(access.indices, access.buffer.shape) if position != 0 or n != 1]
        indices, shape, fewest = [position for position, _ in axes], [n for _, n in axes], _divisions(access.address)
        while len(indices) > 1 and (any(p.fixed for p in indices[:-1]) or fewest < _divisions(*indices)):
            indices[-2:], shape[-2:] = [flatten(indices[-2:], shape[-2:])], [shape[-2] * shape[-1]]
        if len(indices) < 2:
            return self.index(access.address)
        text = self.factor(indices[0])
        for position, extent in zip(indices[1:], shape[1:]):
            last = self.index(position)
            text = f"{text} * {self.operand(extent)}"
            text = text if position == 0 else f"({text} + {last})".replace("+ -", "- ")
        return text if indices[-1] == 0 else text[1:-1]

    def value(self, node: Expr, at_least: int = CHOICE) -> str:
        text, rank = self._text(node)
        return text if rank >= at_least else f"({text})"

    def _text(self, node: Expr) -> Text:
        match node:
            case Const() if node.dtype.kind == "c":
                return self._function("complex", [part("real", node), part("imag", node)])
            case Const():
                return self._literal(node.value, node.dtype)
            case Access():
                return self.element(node), WHOLE
            case IndexValue(position, dtype) if self.wide and dtype.itemsize == 4:
                return f"(int){self.operand(position)}", PREFIX
            case IndexValue(position):
                return self.index(position), WHOLE if isinstance(position.atom, Symbol) else SUM
            case Branch(tests, then, otherwise):
                return f"{self.tests(tests)} ? {self.value(then, LOGIC)} : {self.value(otherwise)}", CHOICE
            case Op("cast", (operand,)):
                return self._cast(operand, node.dtype)
            case Op():
                return self._operation(node)
        raise AssertionError(f"{type(node).__name__} outlived lowering")

    def _literal(self, value: Any, dtype: DType) -> Text:
        if dtype.kind == "b":
            return str(bool(value)).lower(), WHOLE
        if dtype.name in STRUCTS:
            return self._cast(Const.of(value, np.dtype("float32")), dtype)
        if is_float(dtype) and np.isfinite(value):
            return float_literal(value, dtype), PREFIX if np.signbit(value) else WHOLE
        if is_float(dtype):
            call = self.use("not_a_number" if np.isnan(value) else "infinity")
            return f"{'(double)' * (dtype.itemsize == 8)}{'-' * bool(value < 0)}{call}()", PREFIX
        if dtype.itemsize < 4:
            return f"({self.ctype(dtype)}){value}", PREFIX
        suffix = _SUFFIXES.get(dtype.name, "")
        if dtype.kind == "i" and value == np.iinfo(dtype).min:
            return f"{value + 1}{suffix} - 1", SUM  # without its sign it would not fit the type
        return f"{value}{suffix}", PREFIX if value < 0 else WHOLE

    def _operation(self, node: Op) -> Text:
        name, operands, dtype = node.name, node.operands, node.operands[-1].dtype
        if name == "select":
            test, then, otherwise = operands
            return f"{self.value(test, LOGIC)} ? {self.value(then, LOGIC)} : {self.value(otherwise)}", CHOICE
        if name in COMPARISONS:
            return f" {COMPARISONS[name]} ".join(self.value(side, SUM) for side in operands), COMPARISON
        if name in _BITWISE:
            sign = _BITWISE[name][dtype.kind == "b"]
            rank = COMPARISON if sign in ("&&", "||") else PREFIX
            return f" {sign} ".join(self.value(side, rank) for side in operands), LOGIC
        if name == "invert":
            return f"{'!' if dtype.kind == 'b' else '~'}{self.value(operands[0], WHOLE)}", PREFIX
        if dtype.kind == "i" and name in _WRAPPING and not _cannot_overflow(node):
            return self._function(f"wrap_{name}", operands)
        if name in ("floor_divide", "remainder") and (bits := _power_of_two(operands[1])):
            rest = f">> {bits}" if name == "floor_divide" else f"& {(1 << bits) - 1}"
            return f"({self.value(operands[0], PREFIX)} {rest})", WHOLE
        if name in _INFIX:
            sign, rank = _INFIX[name]
            return f"{self.value(operands[0], rank)} {sign} {self.value(operands[1], rank + 1)}", rank
        if name == "negative":
            return f"-{self.value(operands[0], WHOLE)}", PREFIX
        if name == "abs" and dtype.kind == "u":
            return self._text(operands[0])
        return self._function(name, operands)


def _cannot_overflow(node: Op) -> bool:
    return node.name != "abs" and node.dtype.itemsize >= 4 and fits(unwrapped_ranges(node)[node], node.dtype)


def _power_of_two(node: Expr) -> int:
    """The exponent of an integer from 2 to 2^30 that is one, or else 0."""
    number = int(node.value) if isinstance(node, Const) and node.dtype.kind in "iu" and node.dtype.itemsize >= 4 else 0
    return number.bit_length() - 1 if 0 < number <= 1 << 30 and number.bit_count() == 1 else 0

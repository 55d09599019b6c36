"""Finds the indices that overflow an `int`.

NumPy computes them in 64 bits, so a kernel that overflows would still give the right result here. A bound for the whole
launch clears nearly every kernel. In the others, each index is worked out step by step, as its C is printed.
"""

import ast
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...codegen.cuda_values import CudaValues
from ...codegen.expressions import flat_in_shared
from ...ir import expr
from ...ir import stmt as ir
from ...ir.expr import Access, Buffer
from ...ir.index import Atom, Div, Fold, Index, Mod, Product, Size, Symbol, fold_values
from ...ir.program import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX, Launch
from .memory import Lanes

LEAST, MOST = -(2**31), 2**31 - 1
_OPERATORS: dict[object, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,  # C's own is printed only where the two agree
    ast.Mod: operator.mod,
    "floor_div": operator.floordiv,
    "floor_mod": operator.mod,
}


def may_overflow(launch: Launch, sizes: Mapping[Size, int], grid: tuple[int, ...]) -> bool:
    """Whether an index may pass 32 bits.

    It takes no account of tests, nor of what lowering says of a counter's range.
    """
    bounds = _Bounds({**sizes, **dict(zip(BLOCK_INDEX, grid)), GRID_SIZE: grid[0], THREAD_INDEX: launch.threads})
    bounds.visit(launch.body)
    return bounds.largest > MOST


class _Bounds:
    """Bounds on magnitudes. Each is at least 1, so that of a sum or a product holds for its parts too, in any order."""

    def __init__(self, symbols: dict[Any, int]) -> None:
        self._symbols, self.largest = symbols, 0
        self._routines: dict[Buffer, ir.Routine] = {}

    def visit(self, body: ir.Body) -> None:
        for stmt in body:
            match stmt:
                case ir.Let(symbol, value):
                    self._symbols[symbol] = self._index(value)
                case ir.For(var):
                    self._symbols[var] = max(self._index(stmt.start), self._index(var.extent))
                    self._note(self._symbols[var] + stmt.stride)
                    self.visit(stmt.body)
                case ir.Routine(buffer):
                    self._routines[buffer] = stmt
                case ir.Run(buffer, arguments):
                    routine = self._routines[buffer]
                    self._symbols |= zip(routine.parameters, [self._index(value) for value in arguments])
                    self.visit(routine.body)
                case _ if roots := ir.own_exprs(stmt):
                    if isinstance(stmt, ir.LetValue):
                        self._symbols[stmt.symbol] = self._index(stmt.symbol.extent)
                    for node in (node for root in roots for node in expr.nodes(root)):
                        self._node(node)
                    self.visit(ir.inner(stmt))
                case _:
                    for value in ir.own_indices(stmt):
                        self._index(value)
                    self.visit(ir.inner(stmt))

    def _node(self, node: expr.Expr) -> None:
        bounds = [self._index(value) for value in expr.own_indices(node)]
        if isinstance(node, Access):
            address = 0
            for bound, extent in zip(bounds, node.buffer.shape):
                address = address * self._index(extent) + bound
            self._note(address)

    def _note(self, bound: int) -> int:
        if bound > self.largest:
            self.largest = bound
        return bound or 1

    def _index(self, value: Index) -> int:
        total = abs(value.const)
        for atom, factor in value.terms.items():
            total += abs(factor) * self._atom(atom)
        return self._note(total)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self._symbols[atom] or 1
        if isinstance(atom, Product):
            return math.prod(map(self._atom, atom.factors))
        inside, limit = self._index(atom.index), self._index(atom.extent if isinstance(atom, Fold) else atom.divisor)
        if isinstance(atom, Div):
            return -(-inside // limit) if atom.divisor.fixed else inside
        return limit if isinstance(atom, Mod) else self._note(2 * limit) // 2


class Subexpressions(CudaValues):
    """Reads the printer's text back, which for an index is Python too."""

    def __init__(self) -> None:
        super().__init__(wide=False)
        self._numbers: dict[Symbol, int] = {}
        self._trees: dict[str, ast.expr] = {}

    def symbol(self, symbol: Symbol) -> str:
        return f"_{self._numbers.setdefault(symbol, len(self._numbers))}"

    def of(self, value: Index | Access, symbols: Mapping[Any, Any]) -> list[Lanes]:
        """Every value that C computes on the way to an index, or to an element."""
        if isinstance(value, Index):
            texts = [self.index(value)]
        elif value.buffer.space == "global":
            texts = [self.address(value)]
        else:
            texts = list(map(self.index, [value.address] if flat_in_shared(value) else value.indices))
        named, steps = {f"_{n}": symbols.get(symbol) for symbol, n in self._numbers.items()}, list[Lanes]()
        for text in texts:
            if text not in self._trees:
                self._trees[text] = ast.parse(text, mode="eval").body
            _work_out(self._trees[text], named, steps)
        return steps


def _work_out(node: ast.expr, named: Mapping[str, Lanes], steps: list[Lanes]) -> Lanes:
    def each(*operands: ast.expr) -> Iterator[Lanes]:
        return (_work_out(operand, named, steps) for operand in operands)

    result: Lanes
    match node:
        case ast.Constant(int(value)) | ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            result = np.int64(value if isinstance(node, ast.Constant) else -value)
        case ast.Name(name):
            result = np.asarray(named[name], np.int64)
        case ast.UnaryOp(ast.USub(), operand):
            result = operator.neg(*each(operand))
        case ast.BinOp(left, sign, right):
            result = _OPERATORS[type(sign)](*each(left, right))
        case ast.Call(ast.Name(name), operands) if name in _OPERATORS:
            result = _OPERATORS[name](*each(*operands))
        case ast.Call(ast.Name(mode), operands):
            position, extent = each(*operands)
            steps += [2 * extent] * (mode != "nearest") + [-position] * (mode == "mirror")  # in the border's helper
            result = fold_values(mode, position, extent)
    steps.append(result)
    return result

"""Checks that statements are well formed: their kinds, their types, and what is in scope. The tests run it."""

from collections.abc import Iterator, Set
from functools import lru_cache

from . import expr as ir
from . import stmt as s
from .expr import Access, Branch, Buffer, Const, Expr, IndexValue, Lookup, Named, Op, Reduce
from .index import LaneCount, Size, Symbol
from .ops import MATHEMATICS, OPS, is_float, real_type
from .program import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX
from .text import show_body, show_expr

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_ON_FLOATS = ("divide", "sqrt", "floor", "ceil", "rint", "tf32", *MATHEMATICS)
_ON_BITS = ("and", "or", "xor", "invert", "left_shift", "right_shift")
_OPERANDS = {name: getattr(function, "nin", 1) for name, function in OPS.items()} | {
    "select": 3,
    "complex": 2,
    "cast": 1,
    "reinterpret": 1,
}


class MalformedIR(AssertionError):
    """The error for statements that only a bug in a pass can make."""


def verify(body: s.Body, finished: bool) -> None:
    """Raises MalformedIR for the first fault. Until lowering is `finished`, block loops may stand outside `body`."""

    def is_outside(symbol: Symbol | Buffer) -> bool:
        if finished or isinstance(symbol, Buffer) or getattr(symbol, "looked_up", False):
            return False
        return not any(symbol in _binds(stmt) for stmt in s.walk(body))

    given: set[Symbol | Buffer] = {THREAD_INDEX, GRID_SIZE, *BLOCK_INDEX}

    def visit(body: s.Body, scope: set[Symbol | Buffer]) -> None:
        for stmt in body:
            fault, needs = _checked(stmt, finished)
            for missing in () if fault else needs - scope - given:
                if not is_outside(missing):
                    fault = f"{missing.name} is not {'declared' if isinstance(missing, Buffer) else 'in scope'}"
                given.add(missing)
            if fault:
                shown = next(show_body((stmt,), ""), "") if isinstance(stmt, s.Stmt) else repr(stmt)
                raise MalformedIR(f"{fault}, in: {shown}")
            if isinstance(stmt, s.Section):  # only a comment
                visit(stmt.body, scope)
            elif isinstance(stmt, s.Nested):
                for side in (stmt.body, stmt.otherwise) if isinstance(stmt, s.If) else (stmt.body,):
                    visit(side, scope | _binds(stmt))
            elif isinstance(stmt, s.Let | s.LetValue | s.Declare):
                scope.add(stmt.buffer if isinstance(stmt, s.Declare) else stmt.symbol)

    visit(body, set())


def _binds(stmt: s.Stmt) -> set[Symbol]:
    if isinstance(stmt, s.Let | s.LetValue):
        return {stmt.symbol}
    if isinstance(stmt, s.For):
        return {stmt.var, stmt.lane or stmt.var}
    if isinstance(stmt, s.ThreadFor | s.Routine):
        return {*(stmt.vars if isinstance(stmt, s.ThreadFor) else stmt.parameters)}
    return set()


@lru_cache(1024)  # most passes leave most statements as they are
def _checked(stmt: s.Stmt, finished: bool) -> tuple[str | None, Set[Symbol | Buffer]]:
    """The statement's first fault, and the symbols and registers that it needs in scope."""
    if not isinstance(stmt, s.Stmt) or (finished and isinstance(stmt, s.Transient)):
        return f"a {type(stmt).__name__} is no statement{' of a finished program' * finished}", set()
    nodes = [node for root in s.own_exprs(stmt) for node in ir.nodes(root)]
    positions = [at for node in nodes for at in ir.own_indices(node)]
    if not nodes and not isinstance(stmt, s.Alias):  # which is only offered, and dropped where it has no meaning
        positions += s.own_indices(stmt)
    symbols = set[Symbol]().union(*(position.symbols for position in positions))
    needs: set[Symbol | Buffer] = {symbol for symbol in symbols if not isinstance(symbol, Size | LaneCount)}
    for node in nodes:
        if isinstance(node, Access) and node.buffer.space == "registers":
            needs.add(node.buffer)
        elif isinstance(node, Reduce | Lookup):
            needs -= {*(node.axes if isinstance(node, Reduce) else node.vars)}
    return next(_faults(stmt, nodes, finished), None), needs


def _faults(stmt: s.Stmt, nodes: list[Expr], finished: bool) -> Iterator[str]:
    for node in nodes:
        if fault := _fault_of(node, finished):
            yield f"{show_expr(node, 2)} {fault}"
    match stmt:
        case s.Store(target, value) | s.Select(target, value) | s.Copy(target, value) | s.LoadMatrices(target, value):
            if target.dtype != value.dtype:
                yield f"{value.dtype} is stored as {target.dtype}"
        case s.Declare(buffer, start) if start and start.dtype != buffer.dtype:
            yield f"{start.dtype} is stored as {buffer.dtype}"
        case s.Rarely(condition) if condition.dtype.kind != "b":
            yield f"the condition is {condition.dtype}"


def _fault_of(node: Expr, finished: bool) -> str | None:
    if finished and (isinstance(node, Reduce | Named | Lookup) or (isinstance(node, Access) and node.border)):
        return "is left in a finished program"
    match node:
        case Const() | IndexValue():
            return None
        case Access(buffer, indices):
            return None if len(indices) == len(buffer.shape) else f"needs {len(buffer.shape)} indices"
        case Reduce(op, _, term, dtype):
            fits = term.dtype == dtype or (op == "add" and not is_float(term.dtype) and dtype.itemsize == 8)
        case Branch() | Named():
            fits = all(child.dtype == node.dtype for child in ir.children(node))
        case Lookup(_, at, value, dtype):
            fits = value.dtype == dtype and all(each.dtype == "int32" for each in at)
        case Op():
            fits = _is_typed(node)
    return None if fits else f"cannot be {node.dtype} of {', '.join(str(c.dtype) for c in ir.children(node))}"


def _is_typed(node: Op) -> bool:
    name, types = node.name, [operand.dtype for operand in node.operands]
    if len(types) != _OPERANDS.get(name) or (name == "select" and types.pop(0).kind != "b") or len(set(types)) > 1:
        return False
    if name in (*_ON_FLOATS, *_ON_BITS) and is_float(types[0]) != (name in _ON_FLOATS):
        return False
    if name in ("complex", "real", "imag"):
        whole, own = (node.dtype, types[0]) if name == "complex" else (types[0], node.dtype)
        return whole.kind == "c" and own == real_type(whole)
    if name != "select" and "c" in (node.dtype.kind, types[0].kind):
        return False
    if name == "reinterpret":
        return types[0].itemsize == node.dtype.itemsize
    return name == "cast" or (node.dtype.kind == "b" if name in _COMPARISONS else node.dtype == types[0])

"""Checks that statements are well formed: their kinds, their types, and what is in scope. The tests run it."""

from collections.abc import Iterator, Set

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
    given: set[Symbol | Buffer] = {THREAD_INDEX, GRID_SIZE, *BLOCK_INDEX}
    if not finished:
        bound = {symbol for stmt in s.walk(body) for symbol in _binds(stmt)}
        given |= {symbol for stmt in s.walk(body) for value in s.own_indices(stmt) for symbol in value.symbols} - bound
        given -= {symbol for symbol in given if getattr(symbol, "looked_up", False)}
    _verify(body, given, finished)


def _verify(body: s.Body, scope: set[Symbol | Buffer], finished: bool) -> None:
    for stmt in body:
        if fault := next(_faults(stmt, scope, finished), None):
            shown = next(show_body((stmt,), ""), "") if isinstance(stmt, s.Stmt) else repr(stmt)
            raise MalformedIR(f"{fault}, in: {shown}")
        if isinstance(stmt, s.Section):  # only a comment
            _verify(stmt.body, scope, finished)
        elif isinstance(stmt, s.Nested):
            for side in (stmt.body, stmt.otherwise) if isinstance(stmt, s.If) else (stmt.body,):
                _verify(side, scope | _binds(stmt), finished)
        elif isinstance(stmt, s.Let | s.LetValue | s.Declare):
            scope.add(stmt.buffer if isinstance(stmt, s.Declare) else stmt.symbol)


def _binds(stmt: s.Stmt) -> set[Symbol]:
    if isinstance(stmt, s.Let | s.LetValue):
        return {stmt.symbol}
    if isinstance(stmt, s.For):
        return {stmt.var, stmt.lane or stmt.var}
    if isinstance(stmt, s.ThreadFor | s.Routine):
        return {*(stmt.vars if isinstance(stmt, s.ThreadFor) else stmt.parameters)}
    return set()


def _faults(stmt: s.Stmt, scope: Set[Symbol | Buffer], finished: bool) -> Iterator[str]:
    if not isinstance(stmt, s.Stmt) or (finished and isinstance(stmt, s.Transient)):
        yield f"a {type(stmt).__name__} is no statement{' of a finished program' * finished}"
    nodes = [node for root in s.own_exprs(stmt) for node in ir.nodes(root)]
    summed = {axis for node in nodes if isinstance(node, Reduce) for axis in node.axes}
    summed |= {var for node in nodes if isinstance(node, Lookup) for var in node.vars}
    # An alias is only offered, and is dropped where its value has no meaning.
    for position in () if isinstance(stmt, s.Alias) else s.own_indices(stmt):
        for symbol in position.symbols - summed:
            if not isinstance(symbol, Size | LaneCount) and symbol not in scope:
                yield f"{symbol.name} is not in scope"
    for node in nodes:
        if fault := _fault_of(node, finished):
            yield f"{show_expr(node, 2)} {fault}"
        if isinstance(node, Access) and node.buffer.space == "registers" and node.buffer not in scope:
            yield f"{node.buffer.name} is not declared"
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

"""Prints the statements that CUDA and plain C have in common, and the heading of a file."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..ir import stmt as ir
from ..ir.expr import Access, Buffer, Const, Known, Op
from ..ir.index import Symbol, index
from ..ir.program import Program
from ..ir.stmt import Body, Stmt
from .expressions import ExprPrinter
from .lines import WIDTH, wrapped
from .names import NAMELESS, comment

_BRACES = str.maketrans("[]", "{}")
_LONE = ir.For | ir.If | ir.Store | ir.Copying | ir.LoadMatrices | ir.Mma  # what needs no braces round it


@dataclass(frozen=True)
class Source:
    text: str
    kernels: tuple[str, ...]  # the function of each launch
    symbols: dict[str, str]  # the `__constant__` symbol of each input that has one
    ptx: tuple[str, ...]  # the parts of the text that only a GPU can run
    # The rest are its parts, for a file that holds several programs.
    helpers: dict[str, str]
    declarations: tuple[str, ...]
    structs: dict[str, str]  # the type of each array that is passed by value
    definitions: tuple[str, ...]
    # A file for each launch that is built alone, by its number. Kernels that are equal but for names have equal files.
    nameless: dict[int, str] = field(default_factory=dict)

    def function(self, number: int) -> str:
        """What a launch's function is called in the machine code."""
        return NAMELESS if number in self.nameless else self.kernels[number]


def heading(program: Program) -> Iterator[str]:
    if not program.heading:
        return
    title, *directives = program.heading
    lines = ["  Schedule()"]
    for directive in directives:
        if len(lines[-1] + directive) > WIDTH - 5:
            lines.append("    ")
        lines[-1] += f".{directive}"
    yield from map(comment, (title, *lines))


class StatementPrinter(ExprPrinter):
    """Prints loops, tests and stores. Each dialect adds its own statements, and the functions that they stand in."""

    zeros = "{}"  # that start a whole array
    stored: set[Buffer]  # which the kernel at hand changes

    def array(self, buffer: Buffer, name: str) -> str:
        extents = (max(buffer.fixed_shape[d], 1) for d in self.axes(buffer))
        return f"{self.ctype(buffer.dtype)} {name}" + "".join(f"[{n}]" for n in extents)

    def literals(self, body: Body) -> Iterator[str]:
        """The tables that a kernel holds itself."""
        for table in {each.buffer: None for each in ir.all_accesses(body) if each.buffer.space == "literal"}:
            assert isinstance(table, Known)
            values = table.values.reshape([table.fixed_shape[d] for d in self.axes(table)]).astype(int).tolist()
            rows = (
                [str(row).translate(_BRACES) for row in values] if isinstance(values[0], list) else [str(values)[1:-1]]
            )
            yield f"  static const {self.array(table, self.names.declare(table, table.name))} = {{"
            yield from (f"    {line}" for row in rows for line in textwrap.wrap(f"{row},", WIDTH - 4))
            yield "  };"

    def _body(self, body: Body, indent: str) -> Iterator[str]:
        for stmt in body:
            match stmt:
                case ir.Section() if self.names.numbered:
                    yield from self._body(stmt.body, indent)
                case ir.Section():
                    if indent == "  ":
                        yield ""
                    yield indent + comment(stmt.comment)
                    yield from self._body(stmt.body, indent)
                case ir.For():
                    yield from self._loop(stmt, indent)
                case ir.If(tests, (), otherwise):
                    yield from self._block(f"if (!({self.tests(tests)}))", otherwise, indent)
                case ir.If(tests, then, otherwise):
                    yield from self._block(f"if ({self.tests(tests)})", then, indent, otherwise)
                case ir.Rarely(condition, inside):
                    yield from self._block(f"if ({self.value(condition)})", inside, indent)
                case ir.Let():
                    yield from self._let(stmt, indent)
                case _:
                    yield from self._other(stmt, indent)

    def _other(self, stmt: Stmt, indent: str) -> Iterator[str]:
        yield from wrapped(self._simple(stmt) + ";", indent)

    def _let(self, let: ir.Let, indent: str) -> list[str]:
        """The line that declares an index; none if its value has a name already."""
        symbol, text = let.symbol, self._named_value(let)
        if isinstance(same := let.value.atom, Symbol) and not let.uniform and self.names.share(symbol, same):
            return []
        if self.names.share(symbol, meaning := (symbol.name, text)):
            return []
        name = self.names.declare(meaning, symbol.name)
        self.names.share(symbol, meaning)
        return wrapped(f"const {self.index_type} {name} = {text};", indent)

    def _named_value(self, let: ir.Let) -> str:
        return self.index(let.value)

    def _loop(self, loop: ir.For, indent: str) -> Iterator[str]:
        with self.names.scope():
            name = self.names.declare(loop.var, loop.var.name)
            stride = loop.lane.extent if loop.lane else index(loop.stride)
            step = f"++{name}" if stride == 1 else f"{name} += {self.index(stride)}"
            start = f"{self.index_type} {name} = {self.index(loop.start)}"
            yield from self._block(f"for ({start}; {name} < {self.index(loop.var.extent)}; {step})", loop.body, indent)

    def _block(self, head: str, body: Body, indent: str, otherwise: Body = ()) -> Iterator[str]:
        """A head and its body, with braces round several statements, and wherever an `else` could be misread."""
        lone = len(body) == 1 and isinstance(body[0], _LONE) and not otherwise
        lone &= not (head.startswith("if") and body and isinstance(body[0], ir.For))
        bare = lone and not any(isinstance(stmt, ir.If) and stmt.otherwise for stmt in ir.walk(body))
        yield from wrapped(head if bare else f"{head} {{", indent)
        with self.names.scope():
            yield from self._body(body, indent + "  ")
        while len(otherwise) == 1 and isinstance(following := otherwise[0], ir.If) and following.body:
            yield from wrapped(f"}} else if ({self.tests(following.tests)}) {{", indent)
            with self.names.scope():
                yield from self._body(following.body, indent + "  ")
            otherwise = following.otherwise
        if otherwise:
            yield f"{indent}}} else {{"
            with self.names.scope():
                yield from self._body(otherwise, indent + "  ")
        if not bare:
            yield f"{indent}}}"

    def _simple(self, stmt: Stmt) -> str:
        match stmt:
            case ir.LetValue(symbol, value):
                start = self.value(value)
                return f"const {self.index_type} {self.names.declare(symbol, symbol.name)} = {start}"
            case ir.Declare(buffer, value):
                start = "" if value is None else f" = {self.zeros}" if buffer.shape else f" = {self.value(value)}"
                assert not (buffer.shape and value) or (isinstance(value, Const) and not any(value.bits))
                fixed = "const " * (value is not None and buffer not in self.stored)
                name = self.names.declare(buffer, buffer.name)
                return fixed + self.array(buffer, name) + start
            case ir.Store(target, Op("add", (Access() as old, term))) if old.dtype.kind != "i" and is_same(old, target):
                return f"{self.element(target)} += {self.value(term)}"
            case ir.Store(target, value) | ir.Copy(target, value, 1, False):
                return f"{self.element(target)} = {self.value(value)}"
        raise AssertionError(f"{type(stmt).__name__} outlived lowering")


def is_same(left: Access, right: Access) -> bool:
    return left.buffer is right.buffer and left.indices == right.indices

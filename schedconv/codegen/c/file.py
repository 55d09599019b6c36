"""Prints a program as C: for each kernel a function that does one task, and one that the threads call."""

import textwrap
from collections.abc import Iterator

from ...ir import stmt as ir
from ...ir.expr import Access, Buffer, Const, Expr, Op, Pairs
from ...ir.index import Size
from ...ir.ops import real_type
from ...ir.program import BLOCK_INDEX, Allocation, Launch, Program
from ...ir.text import show_index
from ..expressions import WHOLE
from ..lines import WIDTH, wrapped
from ..names import comment
from ..statements import Source, StatementPrinter, heading, is_same
from .support import CType
from .values import CValues, lanes_of

# A multiply may fuse with an add, and nothing looks at errno or at the flags of exceptions.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
_START = "#include <stdbool.h>\ntypedef long long idx;"
_ENTRY = "void* const* arrays, const idx* sizes, char* scratch, idx first, idx last"


def arguments(program: Program) -> tuple[list[Buffer], list[Size]]:
    """What stands in the `arrays` and the `sizes` that every kernel of the program is passed."""
    used = {item: None for launch in program.launches for item in launch.parameters if isinstance(item, Size)}
    return [*program.inputs, *program.outputs, *program.temporaries], list(used)


def print_c(program: Program, linkage: str = "", numbered: bool = False) -> Source:
    printer = _Printer()
    printer.names.numbered = numbered
    arrays, sizes = arguments(program)
    places: dict[object, str] = {buffer: f"arrays[{n}]" for n, buffer in enumerate(arrays)}
    places |= {size: f"sizes[{n}]" for n, size in enumerate(sizes)}
    kernels = tuple(printer.names.declare(launch, f"{launch.output.name}_kernel") for launch in program.launches)
    for launch in program.launches:
        printer.names.declare((launch, "task"), f"{launch.output.name}_task")
    bodies = ["\n".join([*printer.task(each), "", *printer.entry(each, places, linkage)]) for each in program.launches]
    helpers = {"idx": _START, **printer.support.texts}
    text = "\n\n".join(["\n".join(heading(program)), "\n".join(helpers.values()), *bodies]) + "\n"
    return Source(text, kernels, {}, (), helpers, (), {}, tuple(bodies))


class _Printer(CValues, StatementPrinter):
    zeros = "{0}"

    def task(self, launch: Launch) -> Iterator[str]:
        self.stored = {stmt.target.buffer for stmt in ir.find(launch.body, ir.Store)}
        needs = f" Each core needs {launch.shared_bytes} bytes of scratch memory." * bool(launch.shared)
        count = f"The tasks are numbered from 0 up to {show_index(launch.grid[0])}, and may run in any order.{needs}"
        yield from () if self.names.numbered else map(comment, textwrap.wrap(count, WIDTH - 3))
        with self.names.scope():
            self.names.declare("lane", "lane")  # which `EACH_LANE` declares
            own = [f"idx {self.names.declare(BLOCK_INDEX[0], 'task')}"]
            own += [f"char* restrict {self.names.declare('scratch', 'scratch')}"] * bool(launch.shared)
            passed = [self._parameter(item, launch) for item in launch.parameters if isinstance(item, Buffer | Size)]
            yield from wrapped(f"static void {self.names[launch, 'task']}({', '.join(passed + own)}) {{", "")
            for pairs in {each.buffer for each in ir.all_accesses(launch.body) if isinstance(each.buffer, Pairs)}:
                self.names.share(pairs, pairs.whole)
            for place in launch.shared:
                yield from wrapped(self._in_scratch(place), "  ")
            yield from self.literals(launch.body)
            yield from self._body(launch.body, "  ")
        yield "}"

    def entry(self, launch: Launch, places: dict[object, str], linkage: str) -> Iterator[str]:
        passed = [*(places[item] for item in launch.parameters), "task", *["scratch"] * bool(launch.shared)]
        yield from wrapped(f"{linkage}void {self.names[launch]}({_ENTRY}) {{", "")
        yield "  for (idx task = first; task < last; ++task)"
        yield from wrapped(f"{self.names[launch, 'task']}({', '.join(passed)});", "    ")
        yield "}"

    def _parameter(self, item: Buffer | Size, launch: Launch) -> str:
        name = self.names.declare(item, item.name)
        if isinstance(item, Size):
            return f"idx {name}"
        return f"{'const ' * (item not in launch.outputs)}{self.ctype(real_type(item.dtype))}* restrict {name}"

    def _in_scratch(self, place: Allocation) -> str:
        buffer, start = place.buffer, f"(scratch + {place.offset})" if place.offset else "scratch"
        rows = "".join(f"[{max(buffer.shape[d].const, 1)}]" for d in self.axes(buffer)[1:])
        name = f"* const {self.names.declare(buffer, buffer.name)}"
        return f"{self.ctype(buffer.dtype)}{f' ({name}){rows}' if rows else name} = (void*){start};"

    def element(self, access: Access) -> str:
        in_scratch = access.buffer.space == "shared" and not access.indices
        return f"{self.names[access.buffer]}[0]" if in_scratch else super().element(access)

    def axes(self, buffer: Buffer) -> list[int]:
        every = range(len(buffer.shape))
        return [d for d in every if buffer.shape[d] != 1] if lanes_of(buffer) else super().axes(buffer)

    def array(self, buffer: Buffer, name: str) -> str:
        if not (lanes := lanes_of(buffer)):
            return super().array(buffer, name)
        extents = "".join(f"[{self.index(buffer.shape[d])}]" for d in self.axes(buffer)[:-1])
        return f"{self.support.type(CType(buffer.dtype, lanes))} {name}{extents}"

    def _loop(self, loop: ir.For, indent: str) -> Iterator[str]:
        if loop.unroll not in (None, 1):
            yield f"{indent}#pragma GCC unroll {loop.unroll or max(int(loop.var.extent.range[1]), 1)}"
        outer, whole = self.unrolled, loop.unroll == ir.FULLY
        self.unrolled = [*outer, *[loop.var] * (not loop.lane)] if whole else []
        if loop.var is self.lane:
            with self.freeing(None):
                head = f"for (idx lane = 0; lane < {self.index(loop.var.extent)}; ++lane)"
                yield from self._block(head, loop.body, indent)
        else:
            with self.freeing(loop.lane or self.lane):
                if loop.lane:
                    self.names.share(loop.lane, "lane")
                yield from super()._loop(loop, indent)
        self.unrolled = outer

    def _simple(self, stmt: ir.Stmt) -> str:
        match stmt:
            case ir.Declare(buffer, value) if value and lanes_of(buffer):
                zero = isinstance(value, Const) and not any(value.bits)
                start, fixed = self.zeros if zero else self.vector(value), "const " * (buffer not in self.stored)
                return f"{fixed}{self.array(buffer, self.names.declare(buffer, buffer.name))} = {start}"
            case ir.LetValue(symbol, value) if self.is_vector(value):
                kind, start = self.support.type(self.vector_type(value.dtype)), self.value(value)
                self.gathers.add(symbol)
                return f"const {kind} {self.names.declare(symbol, symbol.name)} = {start}"
            case ir.LetValue(symbol):
                self.gathers.discard(symbol)  # as at an edge, which goes lane by lane
            case ir.Scatter(target, atomic=True):
                op, term = stmt.update
                call = self.support.function(f"atomic_{op}", CType(target.dtype))
                return f"{call}(&{self.element(target)}, {self.value(term)})"
            case ir.Select(target, source, network):
                lanes = lanes_of(source.buffer)
                arrays = (f"&{self.whole(each) if lanes else self.element(each)}" for each in (source, target))
                return f"{self.support.network(network, CType(source.dtype, lanes))}({', '.join(arrays)})"
            case ir.Prefetch(buffer, address):
                return f"__builtin_prefetch(&{self.names[buffer]}[{self.index(address)}])"
            case ir.Store(target, value) if self.is_vector(target):
                return self._vector_store(target, value)
            case ir.Store(target, value) if target.dtype.kind == "b" and lanes_of(target.buffer):
                return f"{self.element(target)} = -{self.value(value, WHOLE)}"
        return super()._simple(stmt)

    def _vector_store(self, target: Access, value: Expr) -> str:
        match value:
            case Op("add", (Access() as old, term)) if old.dtype.kind != "i" and is_same(old, target):
                return f"{self.whole(target)} += {self.value(term)}"
        if target.dtype.kind == "b" and not lanes_of(target.buffer):
            kind = self.vector_type(target.dtype)
            return (
                f"{self.whole(target)} = {self.support.function('from', kind.of('uint8'), kind)}({self.vector(value)})"
            )
        return f"{self.whole(target)} = {self.vector(value)}"

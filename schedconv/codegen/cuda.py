"""Prints CUDA: its own statements, the kernels and the file around them."""

import textwrap
from collections.abc import Iterator

import numpy as np

from ..ir import stmt as ir
from ..ir.expr import Access, Buffer, Const, Op
from ..ir.index import Size, Symbol
from ..ir.ops import identity
from ..ir.program import THREAD_INDEX, Allocation, Launch, Program
from ..ir.stmt import Stmt, TensorMap
from ..ir.tensor_cores import GROUP, SWIZZLES, Strides
from ..ir.text import show_indices
from . import instructions
from .cuda_values import CudaValues
from .helpers import HELPERS
from .lines import WIDTH, wrapped
from .names import comment
from .networks import network_body, network_name
from .statements import Source, StatementPrinter, heading

# All the kernels of a file declare one array of dynamic shared memory, so each asks what the widest swizzle needs.
_ARENA_ALIGNMENT = GROUP * SWIZZLES[-1]


def print_cuda(program: Program, linkage: str = 'extern "C"', numbered: bool = False) -> Source:
    printer = _Printer(program.wide)
    printer.names.numbered, printer.parts = numbered, program.parts
    kernels = tuple(printer.names.declare(launch, f"{launch.output.name}_kernel") for launch in program.launches)
    declarations, symbols, structs = [], {}, {}
    for buffer in program.inputs:
        if buffer.space == "constant":
            symbols[buffer.name] = printer.names.declare(buffer, f"{buffer.name}_constant")
            declarations.append(f"__constant__ {printer.array(buffer, symbols[buffer.name])};")
        elif buffer.space == "parameter" and buffer.shape:
            struct = structs[buffer.name] = printer.names.declare((buffer, "type"), f"{buffer.name}_values")
            declarations.append(f"struct {struct} {{ {printer.array(buffer, 'at')}; }};")
    bodies = ["\n".join(printer.kernel(launch, linkage)) for launch in program.launches]
    declarations += [*printer.instructions, *printer.networks.values()]
    helpers = {name: helper for name, helper in HELPERS.items() if name in printer.helpers}
    texts = {name: helper.text.replace("INDEX", printer.index_type) for name, helper in helpers.items()}
    parts = ["\n".join(heading(program)), "\n".join([*texts.values(), *declarations]), *bodies]
    ptx = tuple(helper.text for helper in helpers.values() if helper.ptx) + tuple(printer.instructions)
    text = "\n\n".join(filter(None, parts)) + "\n"
    return Source(text, kernels, symbols, ptx, texts, tuple(declarations), structs, tuple(bodies))


class _Printer(CudaValues, StatementPrinter):
    def __init__(self, wide: bool) -> None:
        super().__init__(wide)
        self.instructions: dict[str, None] = {}  # the functions that hold the tensor cores' PTX
        self.networks: dict[str, str] = {}

    def kernel(self, launch: Launch, linkage: str) -> Iterator[str]:
        self.launch, products = launch, ir.find(launch.body, ir.Mma)
        self.multiplies = not self.wide and bool(products)
        self.stored = {s.target.buffer for s in ir.walk(launch.body) if isinstance(s, ir.Store | ir.Copy)}
        self.matrices = {a.buffer for s in products for a in (s.accumulator, *s.operands) if not a.buffer.swizzle}
        self.stored |= {s.accumulator.buffer for s in products}
        self.stored |= {s.element.buffer for s in ir.find(launch.body, ir.Shuffle)}
        grid = list(launch.grid)
        while len(grid) > 1 and grid[-1] == 1:
            grid.pop()
        shape = f"Launch on a grid of ({show_indices(grid)}) blocks of {launch.threads} threads."
        if launch.persistent:
            shape = f"Launch as many blocks of {launch.threads} threads as fit the chip, up to {show_indices(grid)}."
        yield from () if self.names.numbered else map(comment, textwrap.wrap(shape, WIDTH - 3))
        for array in (array for array in launch.arrays if array in self.parts and not self.names.numbered):
            yield comment(
                f"{array.name} lies in {self.parts[array].whole.name}, from column {self.parts[array].first}."
            )
        if launch.dynamic_shared:  # in a numbered text too, since a loaded function has one such size
            yield comment(f"A block needs {launch.shared_bytes} bytes of dynamic shared memory.")
        with self.names.scope():
            yield f"{linkage} __global__ void __launch_bounds__({launch.threads})"
            parameters = ", ".join(map(self._parameter, launch.parameters))
            yield from wrapped(f"{self.names[launch]}({parameters}) {{", "")
            yield from (f"  {line}" for line in self._shared())
            yield from self.literals(launch.body)
            yield from self._body(launch.body, "  ")
        yield "}"

    def _parameter(self, item: TensorMap | Buffer | Size) -> str:
        if isinstance(item, TensorMap):
            name = self.names.declare(item, f"{item.buffer.name}_map")
            return f"const __grid_constant__ {self.use('TensorMap')} {name}"
        name = self.names.declare(item, item.name)
        if isinstance(item, Size):
            return f"{self.index_type} {name}"
        if item.space == "global":
            read = item not in self.launch.outputs
            # ptxas takes a restricted input never to change, and would load from it ahead of the wait.
            restrict = "" if read and self.launch.starts_early else " __restrict__"
            return f"{'const ' * read}{self.ctype(item.dtype)}*{restrict} {name}"
        if item.shape:
            return f"const __grid_constant__ {self.names[item, 'type']} {name}"
        return f"{self.ctype(item.dtype)} {name}"

    def _aligned(self, buffer: Buffer) -> str:
        return f"alignas({self.launch.alignments[buffer]}) " if buffer in self.launch.alignments else ""

    def _shared(self) -> Iterator[str]:
        if self.launch.dynamic_shared:
            yield f"extern __shared__ __align__({_ARENA_ALIGNMENT}) char arena[];"
        yield from map(self._declare_shared, self.launch.shared)

    def _declare_shared(self, place: Allocation) -> str:
        buffer, start = place.buffer, f"arena + {place.offset}" if place.offset else "arena"
        if place.copies > 1:
            kind, name = self.array(buffer, "").replace(" [", "[").strip(), f"{buffer.name}_copies"
            return f"const {self.use('Copies')}<{kind}, {place.stride}> {self.names.declare(place, name)}{{{start}}};"
        name = self.names.declare(buffer, buffer.name)
        if not self.launch.dynamic_shared:
            return f"{self._aligned(buffer)}__shared__ {self.array(buffer, name)};"
        pointer = self.array(buffer, "(*)" if buffer.shape else "*")
        return f"auto& {name} = *({pointer}){f'({start})' if place.offset else start};"

    def _other(self, stmt: Stmt, indent: str) -> Iterator[str]:
        return self._routine(stmt, indent) if isinstance(stmt, ir.Routine) else super()._other(stmt, indent)

    def _named_value(self, let: ir.Let) -> str:
        self._note(let.symbol, let.value.symbols <= self.unrolled)
        if let.value.atom is THREAD_INDEX and self.multiplies:
            return f"{self.use('thread_index')}()"
        return f"{self.use('same_in_warp')}({self.index(let.value)})" if let.uniform else self.index(let.value)

    def _routine(self, routine: ir.Routine, indent: str) -> Iterator[str]:
        name = self.names.declare((routine.buffer, "fill"), f"fill_{routine.buffer.name}")
        if indent == "  ":
            yield ""
        with self.names.scope():
            parameters = (f"{self.index_type} {self.names.declare(var, var.name)}" for var in routine.parameters)
            yield from wrapped(f"auto {name} = [&]({', '.join(parameters)}) {{", indent)
            yield from self._body(routine.body, indent + "  ")
        yield f"{indent}}};"

    def _loop(self, loop: ir.For, indent: str) -> Iterator[str]:
        if loop.unroll is not None:
            yield f"{indent}#pragma unroll" + f" {loop.unroll}" * (loop.unroll != ir.FULLY)
        self._note(loop.var, loop.unroll == ir.FULLY and loop.start.symbols <= self.unrolled)
        yield from super()._loop(loop, indent)

    def _note(self, symbol: Symbol, unrolled: bool) -> None:
        (self.unrolled.add if unrolled else self.unrolled.discard)(symbol)

    def _simple(self, stmt: Stmt) -> str:
        match stmt:
            case ir.Declare(buffer):
                return self._aligned(buffer) + super()._simple(stmt)
            case ir.Scatter(target, atomic=True):
                (op, term), element = stmt.update, self.element(target)
                call = self.use("atomic_add") if op == "add" else f"atomic{op[:3].title()}"
                if isinstance(term, Op) and term.name == "select" and term.operands[2] == identity(op, term.dtype):
                    return f"if ({self.value(term.operands[0])}) {call}(&{element}, {self.value(term.operands[1])})"
                return f"{call}(&{element}, {self.value(term)})"
            case ir.Select(target, source):
                return f"{self._network(stmt)}({self.names[source.buffer]}, {self.names[target.buffer]})"
            case ir.LetValue() | ir.Store() | ir.Copy(_, _, 1, False):
                return super()._simple(stmt)
            case ir.Copy(target, source, elements, False):
                vector = self.vector_type(target.dtype, elements)
                return f"*({vector}*)&{self.element(target)} = *(const {vector}*)&{self.element(source)}"
            case ir.Copy(target, source, elements, True):
                size = elements * target.dtype.itemsize
                return f"{self.use('async_copy')}<{size}>(&{self.element(target)}, &{self.element(source)})"
            case ir.BulkCopy(target, source, corner, mbarrier, panels):
                self.use(f"{'ring' if mbarrier.shape else 'bulk'}_copy{len(corner)}{'_panels' * (panels > 1)}")
                tile, place = self.names[target], ", ".join(map(self.index, corner))
                cut = f"<{panels}, {source.box[-1]}>" * (panels > 1)
                return f"bulk_copy{cut}({tile}, sizeof {tile}, {self.names[source]}, {self.names[mbarrier]}, {place})"
            case ir.BulkStore(held, array, corner, panels):
                self.use(f"bulk_store{len(corner)}")
                tile, place = self.names[held], ", ".join(map(self.index, corner))
                return f"bulk_store<{panels}, {array.box[-1]}>({tile}, sizeof {tile}, {self.names[array]}, {place})"
            case ir.StoreWait():
                return f"{self.use('store_wait')}()"
            case ir.Run(buffer, arguments):
                return f"{self.names[buffer, 'fill']}({', '.join(map(self.index, arguments))})"
            case ir.Pick(buffer, copy):
                copies = self.names[next(place for place in self.launch.shared if place.buffer is buffer)]
                return f"auto& {self.names.declare(buffer, buffer.name)} = {copies}[{self.index(copy)}]"
            case ir.InitMbarrier(mbarrier):
                return f"{self.use('init_mbarrier')}({self.names[mbarrier]})"
            case ir.RefillFence():
                return f"{self.use('refill_fence')}()"
            case ir.GridWait(maps):
                return f"{self.use('wait_for_last_kernel')}({', '.join(self.names[each] for each in maps)})"
            case ir.Commit():
                return f"{self.use('async_commit')}()"
            case ir.Wait(None, int(pending)):
                return f"{self.use('async_wait_but')}<{pending}>()"
            case ir.Wait(None):
                return f"{self.use('async_wait')}()"
            case ir.Wait(Buffer() as mbarrier):
                return f"{self.use('ring_wait' if mbarrier.shape else 'bulk_wait')}({self.names[mbarrier]})"
            case ir.Barrier(None):
                return "__syncthreads()"
            case ir.Barrier(ir.Team(_, size), first, sparing=True):
                self.use("sync_warps_sparingly")
                return f"sync_warps<{size}, {self.launch.threads // size}>({first})"
            case ir.Barrier(ir.Team(_, size), first):
                return f"{self.use('sync_warps')}<{size}>({first})" if first else f"{self.use('sync_lanes')}<{size}>()"
            case ir.Shuffle(element, op, distance):
                other = Op("shuffle", (element, Const.of(distance, np.dtype("int32"))), element.dtype)
                return self._simple(ir.Store(element, Op(op, (element, other), element.dtype)))
        return self._of_tensor_cores(stmt)

    def _network(self, select: ir.Select) -> str:
        ctype, name = self.ctype(select.source.dtype), network_name(select.network, select.source.dtype.name)
        functions = {op: self.extreme(op, select.source.dtype) for op in ("minimum", "maximum")}
        head = f"__device__ __forceinline__ void {name}(const {ctype}* in, {ctype}* out)"
        if select.source.dtype.kind in "iu" and select.source.dtype.itemsize < 4:  # of which ptxas would spill some
            ctype, functions = "int", {op: f"{function}<int>" for op, function in functions.items()}
        self.networks.setdefault(name, f"{head} {{\n{network_body(select.network, ctype, functions)}\n}}")
        return name

    def _of_tensor_cores(self, stmt: Stmt) -> str:
        match stmt:
            case ir.LoadMatrices(target, source, side, groups, transposed):
                name = "load_last" if groups == 1 else "load_second" if side else "load_first"
                load = self.use(name + "_transposed" * transposed)
                return f"{load}({self._part(target, 1)}, &{self.element(source)})"
            case ir.Mma(instruction, accumulator, operands, strides):
                ctypes = [self.ctype(element.dtype) for element in (accumulator, *operands)]
                self.instructions[instructions.definition(instruction, ctypes, strides)] = None
                matrices = self._part(accumulator, 2), *map(self._matrix, operands, strides)
                return f"{instructions.function_name(instruction)}({', '.join(matrices)})"
            case ir.MmaFence((accumulator, *fragments)):
                words = (f"(int (&)[{buffer.nbytes // 4}]){self.names[buffer]}" for buffer in fragments)
                return f"{self.use('wgmma_fence')}({', '.join([self.names[accumulator], *words])})"
            case ir.Transpose(turned):
                return f"{self.use('transpose_blocks')}({self.names[turned]})"
            case ir.MmaCommit():
                return f"{self.use('wgmma_commit')}()"
            case ir.MmaWait(pending, accumulators):
                return f"{self.use('wgmma_wait')}<{pending}>({self.names[accumulators] if accumulators else ''})"
            case ir.ProxyFence():
                return f"{self.use('proxy_fence')}()"
        raise AssertionError(f"{type(stmt).__name__} outlived lowering")

    def _part(self, first: Access, axes: int) -> str:
        """The array of the last few axes that starts at this element."""
        return self.element(first.buffer[first.indices[:-axes]])

    def _matrix(self, first: Access, strides: Strides | None) -> str:
        if not strides:
            return self._part(first, 2)
        sizes = first.buffer.swizzle, *(n * first.dtype.itemsize for n in strides if n is not None)
        maker = self.use("transposed_" * strides.transposed + "descriptor")
        return f"{maker}<{', '.join(map(str, sizes))}>({self.names[first.buffer]}, {self.unswizzled(first)})"

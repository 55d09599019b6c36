"""Prints the host function that checks a call, picks a program and launches its kernels."""

from collections.abc import Iterator, Mapping, Sequence

from ...ir.bounds import Predicate
from ...ir.expr import Buffer
from ...ir.hardware import Arch
from ...ir.index import Size, product
from ...ir.program import MOST_PERSISTENT_BLOCKS, Aligned, Launch, Program
from ...ir.stmt import TensorMap
from ..cuda_values import CudaValues
from ..lines import wrapped
from ..statements import Source
from .choices import ExportedForm
from .interface import Interface, goes_as_bits
from .weights import LOADED

_RESPELLED = "int64", "uint64", "complex64", "complex128"  # whose pointers have another type in the header


class Launcher(Interface, CudaValues):
    refusal = "return cudaErrorInvalidValue;"

    def __init__(self, arch: Arch) -> None:
        super().__init__(wide=True)
        self._arch = arch

    def signature(self, name: str) -> str:
        return f"cudaError_t {name}({', '.join([*self.parameters(), 'cudaStream_t stream'])})"

    def body(self, choices: Sequence[ExportedForm], held: Mapping[str, str]) -> Iterator[str]:
        """The launcher's statements. `held` says where each bound array that is read lies."""
        for size, length in self.known.items():
            yield f"  [[maybe_unused]] constexpr int64_t {self.names[size]} = {length};"
        for text in (*self.checks(choices[-1].required), *self._set_up(choices[0].program, choices[0].source, held)):
            yield from wrapped(text, "  ")
        for choice in choices:
            indent = "    " if choice.needs else "  "
            if choice.needs:
                yield from wrapped(f"if ({' && '.join(map(self._condition, choice.needs))}) {{", "  ")
            for launch, kernel in zip(choice.program.launches, choice.source.kernels):
                with self.names.scope():
                    yield from self._launch(choice.program, launch, f"{choice.namespace}::{kernel}", indent)
            yield f"{indent}return cudaSuccess;"
            if choice.needs:
                yield "  }"

    def _set_up(self, program: Program, source: Source, held: Mapping[str, str]) -> Iterator[str]:
        if self.weights:
            yield "int device;"
            yield "RETURN_IF_FAILED(cudaGetDevice(&device));"
            yield f"if (device != {LOADED}->device) return cudaErrorInvalidDevice;"
        for buffer in program.temporaries:
            name = self.names.declare(buffer.name, buffer.name)
            if buffer.name not in self.bound and buffer not in program.parts:
                memory = self.names.declare((buffer.name, "memory"), f"{buffer.name}_memory")
                yield f"{self._need('Scratch')}<{self.ctype(buffer.dtype)}> {memory};"
                yield f"RETURN_IF_FAILED({memory}.allocate({self.index(product(buffer.shape))}, stream));"
                yield f"{self.ctype(buffer.dtype)}* const {name} = {memory}.elements;"
        for part, (whole, first) in program.parts.items():
            place = f"{self.names[whole.name]} + {first}"
            yield f"[[maybe_unused]] {self.ctype(part.dtype)}* const {self.names[part.name]} = {place};"
        for buffer in (*program.inputs, *program.temporaries):
            name, kind = self.names[buffer.name], source.structs.get(buffer.name) or self.ctype(buffer.dtype)
            if buffer.name in held and buffer.space == "parameter":
                yield f"{kind} {name};"
                yield f"memcpy(&{name}, {held[buffer.name]}, sizeof {name});"
            elif buffer.name in held and self.weights:
                yield f"{kind}* const {name} = ({kind}*)({held[buffer.name]});"
            elif buffer.name in held:
                yield f"{kind}* {name};"
                yield f"RETURN_IF_FAILED(cudaGetSymbolAddress((void**)&{name}, {held[buffer.name]}));"
        if source.symbols:
            yield f"{self._need('Turn')} turn;"
            yield "RETURN_IF_FAILED(turn.wait(stream));"
        for buffer in (buffer for buffer in program.inputs if buffer.name in source.symbols):
            symbol, on_device = source.symbols[buffer.name], buffer.shape or buffer.name in held
            origin, side = (self.names[buffer.name], "Device") if on_device else (f"&{self.names[buffer.name]}", "Host")
            copy = f"{symbol}, {origin}, sizeof {symbol}, 0, cudaMemcpy{side}ToDevice, stream"
            yield f"RETURN_IF_FAILED(cudaMemcpyToSymbolAsync({copy}));"

    def _condition(self, condition: Predicate | Aligned) -> str:
        if isinstance(condition, Predicate):
            return self.test(condition)
        return f"{self._need('aligned')}({self.names[condition.name]}, {condition.bytes})"

    def _launch(self, program: Program, launch: Launch, kernel: str, indent: str) -> Iterator[str]:
        shared, grid = launch.dynamic_bytes, list(map(self.index, launch.grid))
        calls, declarations = [], []
        for item in (item for item in launch.parameters if isinstance(item, TensorMap)):
            name, array = self.names.declare(item, f"{item.buffer.name}_map"), self.names[item.buffer.name]
            each = (list(map(self.index, item.shape)), item.box, item.steps)
            declarations.append(f"TensorMap {name};")
            encode = f"{self._need('encode_map')}<{len(item.box)}>"
            layout = ", ".join(f"{{{', '.join(map(str, reversed(numbers)))}}}" for numbers in each)
            layout += f", {item.swizzle}" * bool(item.swizzle)
            calls.append(
                f"{encode}({name}, {array}, {item.buffer.dtype.itemsize}, {self.index(program.pitch(item))}, {layout})"
            )
        if shared:
            calls.append(f"cudaFuncSetAttribute({kernel}, cudaFuncAttributeMaxDynamicSharedMemorySize, {shared})")
        carveout = self._arch.carveout(launch.shared_bytes)
        if carveout and carveout.blocks < min(self._arch.resident_blocks(launch.threads, 0, None).values()):
            spare = self._need("spare_the_cache")
            calls.append(f"{spare}({kernel}, {launch.threads}, {shared}, {carveout.blocks}, {carveout.percent})")
        if launch.persistent:
            declarations.append(f"int64_t blocks = {grid[0]};")
            fit, grid[0] = self._need("fit_the_chip"), "blocks"
            calls.append(f"{fit}(blocks, {MOST_PERSISTENT_BLOCKS}, {kernel}, {launch.threads}, {shared})")
        arguments = [kernel, *grid, str(launch.threads), str(shared), "stream", *map(self._argument, launch.parameters)]
        calls.append(f"launch{'<true>' * launch.starts_early}({', '.join(arguments)})")
        tests = " && ".join(self.not_empty(launch.output))
        lines = [*declarations, *(f"RETURN_IF_FAILED({call});" for call in calls)]
        if tests or declarations:
            yield from wrapped(f"if ({tests}) {{" if tests else "{", indent)
        yield from (line for text in lines for line in wrapped(text, indent + "  " * bool(tests or declarations)))
        yield from [f"{indent}}}"] * bool(tests or declarations)

    def _argument(self, item: TensorMap | Buffer | Size) -> str:
        """The header's types differ from the kernels' for 16-bit floats, and in name for 64-bit integers."""
        if not isinstance(item, Buffer):
            return self.names[item]
        name, foreign = self.names[item.name], goes_as_bits(item.dtype) or item.dtype.name in _RESPELLED
        if not foreign or all(buffer.name != item.name for buffer in self.given):
            return name
        if item.space == "global":
            return f"({self.ctype(item.dtype)}*){name}"
        return f"{self.ctype(item.dtype)}{{{name}}}" if goes_as_bits(item.dtype) else name

"""Writes a GPU's kernels as a .cu file, with a function that checks a call and launches them, and its header."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from ...ir.bounds import Predicate
from ...ir.expr import Buffer
from ...ir.hardware import VECTOR_BYTES, Arch
from ...ir.index import Size, product
from ...ir.program import MOST_PERSISTENT_BLOCKS, Aligned, Launch, Program
from ...ir.stmt import TensorMap
from ...lang.algorithm.shapes import bound_sizes
from ..cuda_values import CudaValues
from ..helpers import HELPERS
from ..lines import wrapped
from ..names import comment
from ..statements import Source, heading
from ..variants import Variants
from .choices import ExportedForm, choices_for
from .interface import MARK, Interface, bound_array, goes_as_bits
from .support import INCLUDES, SUPPORT
from .weights import LOADED, WeightsFile

_RESPELLED = "int64", "uint64", "complex64", "complex128"  # whose pointers have another type in the header
_PURPOSES = {
    "usual": "For aligned arrays, rows of whole vectors, and indices of 32 bits.",
    "ragged": "For rows of any length.",
    "long_sums": "For aligned arrays and rows, with sums that 32 bits may not serve.",
    "general": "For any call.",
}


def cuda_files(
    variants: Variants, bound: Mapping[str, NDArray[Any]], name: str, weights_file: bool
) -> tuple[dict[str, str], WeightsFile | None]:
    """The text of the .cu and of the .h, by file name. The `bound` arrays go into the first, or a file of their own."""
    pipeline = variants.pipeline
    shapes = {key: array.shape for key, array in bound.items()}
    known = bound_sizes(pipeline, shapes)
    choices = choices_for(variants, known, bound)
    first, source, function = choices[0].program, choices[0].source, f"{name}_launch"
    taken = [*_PURPOSES, *source.symbols.values(), *source.structs.values(), "stream", "turn", "blocks", "std"]
    read = {buffer.name for choice in choices for launch in choice.program.launches for buffer in launch.arrays}
    arrays = {key: array for key, array in bound.items() if key in read or key in source.symbols}
    by_value = {buffer.name for buffer in first.inputs if buffer.space == "parameter"}
    code = [repr(sorted(shapes.items())), *(text for choice in choices for text in choice.source.definitions)]
    launcher = _Launcher(variants.arch)
    launcher.weights = weights = WeightsFile(name, arrays, code, by_value) if weights_file else None
    launcher.declare(pipeline, known, shapes, [*taken, *["device"] * bool(weights)])
    launcher.needed |= {"RETURN_IF_FAILED", "launch"}
    held = weights.places if weights else {key: launcher.names.declare((key, "held"), f"{key}_bound") for key in arrays}
    body = list(launcher.body(choices, held))

    # Helpers that take indices differ with their width, so each namespace has its own.
    used = launcher.helpers.union(*(choice.source.helpers for choice in choices))
    common = [helper.text for key, helper in HELPERS.items() if key in used and "INDEX" not in helper.text]
    # The programs may differ in how an operand reaches the tensor cores, and so in their instructions.
    declarations = dict.fromkeys(text for choice in choices for text in choice.source.declarations)
    parts = ["\n".join([*common, *declarations])]
    for choice in choices:
        own = [text for key, text in choice.source.helpers.items() if "INDEX" in HELPERS[key].text]
        parts += [f"{comment(_PURPOSES[choice.namespace])}\nnamespace {choice.namespace} {{", "\n".join(own)]
        parts += [*choice.source.definitions, f"}}  // namespace {choice.namespace}"]
    for key in () if weights else held:
        place = "const" if key in by_value else f"alignas({VECTOR_BYTES}) __device__"
        parts.append("\n".join(bound_array(held[key], bound[key], place)))
    parts += [text for key, text in SUPPORT.items() if key in launcher.needed]
    includes = sorted({"cstring", *(file for key in launcher.needed for file in INCLUDES.get(key, ()))})
    command = _command(name, first.target(variants.arch))
    top = [MARK, *heading(first), comment(f"Build with: {command}"), f'#include "{name}.h"', ""]
    top += [f"#include <{file}>" for file in ("cuda_runtime.h", *includes)]
    launch = "\n".join([*wrapped(f'extern "C" {launcher.signature(function)} {{', ""), *body, "}"])
    outside = [weights.struct(), launch, weights.loader()] if weights else [launch]
    text = "\n\n".join(filter(None, ["\n".join(top), "namespace {", *parts, "}  // namespace", *outside])) + "\n"
    about = "Returns cudaErrorInvalidValue, having done nothing, {refusals}."
    about += " Returns cudaErrorInvalidDevice if the weights were loaded on another device." * bool(weights)
    about += " Any other error is CUDA's own."
    if source.symbols:
        about += (
            " Calls share __constant__ memory and take turns with it, except in a CUDA graph: launch one while no "
            "other call is running."
        )
    how = " on `stream`, on the current device, and does not wait for it"
    header = launcher.header(name, launcher.signature(function), ["cuda_runtime_api"], how, "in device memory", about)
    return {f"{name}.cu": text, f"{name}.h": header}, weights


def _command(name: str, target: str) -> str:
    """The command that builds the file.

    `-arch=sm_90a` would also build PTX for later cards, which cannot hold a `wgmma`.
    """
    flag = f"-gencode=arch={target.replace('sm', 'compute')},code={target}" if target[-1] == "a" else f"-arch={target}"
    return f"nvcc -std=c++17 {flag} -c {name}.cu"


class _Launcher(Interface, CudaValues):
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
        """A kernel's argument, cast where the header spells its type otherwise."""
        if not isinstance(item, Buffer):
            return self.names[item]
        name, foreign = self.names[item.name], goes_as_bits(item.dtype) or item.dtype.name in _RESPELLED
        if not foreign or all(buffer.name != item.name for buffer in self.given):
            return name
        if item.space == "global":
            return f"({self.ctype(item.dtype)}*){name}"
        return f"{self.ctype(item.dtype)}{{{name}}}" if goes_as_bits(item.dtype) else name

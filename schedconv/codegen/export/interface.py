"""What an exported function looks like from outside, on any target: its parameters, its checks and its header."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

from numpy.typing import NDArray

from ...errors import ArgumentError
from ...ir.bounds import Predicate
from ...ir.expr import Buffer, DType
from ...ir.index import Size
from ...ir.ops import real_type
from ...ir.text import show_indices
from ...lang.algorithm.pipeline import Pipeline
from ..expressions import STRUCTS, ExprPrinter
from ..lines import WIDTH, wrapped
from ..names import comment
from ..variants import MOST_BYTES
from .conditions import size_conditions
from .support import SUPPORT
from .weights import LOADED, WeightsFile

MARK = "// Exported by schedconv, which replaces this file when it exports again."
_REFUSALS = (
    "for sizes at which a read would leave its array, for a null array, and for an output that overlaps another array"
)


def goes_as_bits(dtype: DType) -> bool:
    """Whether a scalar of this type is passed as its bits, since C has no 16-bit floats."""
    return dtype.name in STRUCTS


def bound_array(name: str, values: NDArray[Any], place: str) -> Iterator[str]:
    """The definition of a bound array, as bits, which keeps every value exact."""
    words = values.reshape(-1).view(f"u{(size := real_type(values.dtype).itemsize)}")
    yield comment(f"The bits of {values.dtype} values of shape {values.shape}.")
    yield f"{place} uint{8 * size}_t {name}[{max(words.size, 1)}] = {{"
    each = (WIDTH - 2) // (2 * size + 4)
    elements = [f"{word:#0{2 * size + 2}x}," for word in words.tolist()]
    yield from ("  " + " ".join(elements[start : start + each]) for start in range(0, len(elements), each))
    yield "};"


class Interface(ExprPrinter):
    """Prints an exported function's parameters, checks and header.

    Arrays are known by name here, since each program has buffers of its own.
    """

    refusal: str  # the statement that ends a call with wrong arguments
    weights: WeightsFile | None = None  # if the bound arrays are not in the source

    def declare(
        self, pipeline: Pipeline, known: Mapping[Size, int], bound: Mapping[str, tuple[int, ...]], taken: Iterable[str]
    ) -> None:
        """Names the parameters, with none of the words that are `taken`."""
        self.pipeline, self.known, self.bound = pipeline, known, bound
        self.needed: set[str] = set()  # of the support code
        for word in (*taken, *SUPPORT, *[LOADED] * bool(self.weights)):
            self.names.declare(object(), word)
        self.given = [buffer for buffer in (*pipeline.inputs, *pipeline.outputs) if buffer.name not in bound]
        self.free = [size for size in pipeline.sizes if size not in known]
        for buffer in (*pipeline.inputs, *pipeline.outputs):
            self.names.declare(buffer.name, buffer.name)
        for size in pipeline.sizes:
            self.names.declare(size, size.name)

    def use(self, helper: str) -> str:
        """A helper's name. Divisions have host twins, since the kernels' own may run only on a GPU."""
        host = {"floor_div": "divide_down", "floor_mod": "modulo_down"}.get(helper)
        return self._need(host) if host else super().use(helper)  # type: ignore[safe-super]

    def is_pointer(self, buffer: Buffer) -> bool:
        return bool(buffer.shape) or buffer in self.pipeline.outputs

    def parameters(self) -> list[str]:
        parameters = [f"const {self.weights.name}_weights* {LOADED}"] if self.weights else []
        for buffer in self.given:
            if buffer.dtype.kind == "c" and not self.is_pointer(buffer):
                raise ArgumentError(
                    f"{buffer.name} is a complex scalar; to export it, bind it or declare its two parts"
                )
            kind = "uint16_t" if goes_as_bits(buffer.dtype) else self.ctype(real_type(buffer.dtype))
            kind = f"{buffer.dtype.name}_t" if buffer.dtype.kind in "iu" else kind
            pointer = f"{'const ' * (buffer not in self.pipeline.outputs)}{kind}*"
            parameters.append(f"{pointer if self.is_pointer(buffer) else kind} {self.names[buffer.name]}")
        return [*parameters, *(f"int64_t {self.names[size]}" for size in self.free)]

    def _need(self, name: str) -> str:
        self.needed.add(name)
        return name

    def _bytes(self, buffer: Buffer) -> str:
        """An array's size as a double, which cannot overflow."""
        return " * ".join([f"{buffer.dtype.itemsize}.0", *map(self.operand, buffer.shape)])

    def not_empty(self, buffer: Buffer) -> list[str]:
        return [f"{self.index(extent)} > 0" for extent in dict.fromkeys(buffer.shape) if extent.range[0] < 1]

    def checks(self, required: Iterable[Predicate]) -> Iterator[str]:
        yield comment("Refuse sizes that the algorithm is not defined for, and arrays that are missing or overlap.")
        if self.weights:
            yield f"if (!{LOADED}) {self.refusal}"
        if self.free:
            names = [self.names[size] for size in self.free]
            yield f"if ({' || '.join(f'{name} < 0 || {name} > 1ll << 48' for name in names)}) {self.refusal}"
        buffers = (*self.pipeline.inputs, *self.pipeline.definitions)
        for size in dict.fromkeys(self._bytes(b) for b in buffers if not all(extent.fixed for extent in b.shape)):
            yield f"if ({size} > {MOST_BYTES:.1e}) {self.refusal}"
        for buffer in self.pipeline.inputs:
            for extent, length in zip(buffer.shape, self.bound.get(buffer.name, ())):
                if not (extent.fixed or extent.atom in self.known):
                    yield f"if ({self.index(extent)} != {length}) {self.refusal}"
        for made, test in dict.fromkeys([*size_conditions(self.pipeline), *(((), test) for test in required)]):
            yield f"if ({' && '.join([*map(self.test, made), f'!({self.test(test)})'])}) {self.refusal}"
        arrays = [buffer for buffer in self.given if self.is_pointer(buffer)]
        for buffer in arrays:
            yield f"if ({' && '.join([f'!{self.names[buffer.name]}', *self.not_empty(buffer)])}) {self.refusal}"
        for pair in combinations(arrays, 2):
            if pair[1] in self.pipeline.outputs:
                both = ", ".join(f"{self.names[buffer.name]}, {self._bytes(buffer)}" for buffer in pair)
                yield f"if ({self._need('overlap')}({both})) {self.refusal}"

    def header(self, name: str, signature: str, includes: Iterable[str], how: str, where: str, about: str) -> str:
        """The text of the .h. `about` tells what the function returns, and has a place for its `refusals`."""
        guard, outputs = f"SCHEDCONV_{name}_H", self.pipeline.outputs
        lines = [MARK, f"#ifndef {guard}", f"#define {guard}", ""]
        lines += [f"#include <{file}.h>" for file in (*includes, "stdbool", "stdint")]
        lines += [
            "",
            "#ifdef __cplusplus",
            'extern "C" {',
            "#endif",
            "",
            *(self.weights.declarations() if self.weights else ()),
            comment(f"Computes {self.pipeline.name}{how}."),
        ]
        lines.append(comment(f"Arrays are dense{f', row-major and {where}' if where else ' and row-major'}:"))
        for buffer in self.given:
            role = "output" if buffer in outputs else "input" if buffer.shape else "by value"
            kind = (
                buffer.dtype.name
                + ", as its bits" * goes_as_bits(buffer.dtype)
                + ", interleaved" * (buffer.dtype.kind == "c")
            )
            shape = f", shape ({show_indices(buffer.shape)})" * bool(buffer.shape)
            lines.append(comment(f"  {self.names[buffer.name]}: {role}, {kind}{shape}"))
        lines += map(comment, textwrap.wrap(about.format(refusals=_REFUSALS), WIDTH - 3))
        lines += [*wrapped(f"{signature};", ""), "", "#ifdef __cplusplus", "}", "#endif", "", "#endif"]
        return "\n".join(lines) + "\n"

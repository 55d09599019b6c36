"""Calls a program on the simulator, or on its text built for the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...codegen.variants import Variants
from ...ir.expr import Buffer
from ...ir.hardware import VECTOR_BYTES
from ...ir.index import Size
from ...ir.program import Call, Program
from ...lang.algorithm.arguments import host_array
from ...lang.algorithm.shapes import shape_of
from ...lower.arena import plan_arena
from ..outputs import HostResults, refuse_stream
from .host import HostProgram
from .machine import Traffic, simulate


class SimulatedRunner:
    def __init__(self, variants: Variants, build: bool) -> None:
        self._variants = variants
        self._built: dict[Program, HostProgram] | None = {} if build else None

    def keep(self, value: Any, buffer: Buffer, unread: bool = False) -> Any:
        return host_array(value, buffer).copy()

    def __call__(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, stream: Any, sizes: Any) -> Any:
        if stream is not None:
            refuse_stream()
        return self.run(inputs, kept, out, sizes)[0]

    def time_launches(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], sizes: Any) -> list[float]:
        return []  # the host's times say nothing of a GPU's

    def expect_repeats(self) -> None:
        """A repeated call has no short way here."""

    def run(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], out: Any, given: Any) -> tuple[Any, Traffic]:
        pipeline, values = self._variants.pipeline, {**kept, **inputs}
        arrays = {buffer.name: host_array(values[buffer.name], buffer) for buffer in pipeline.inputs}
        sizes = self._variants.sizes({name: array.shape for name, array in arrays.items()}, given)
        shapes = [shape_of(output, sizes) for output in pipeline.outputs]
        results = HostResults(pipeline, shapes, out, arrays.values())
        arrays |= {output.name: array for output, array in zip(pipeline.outputs, results.arrays)}
        offsets = {name: array.ctypes.data % VECTOR_BYTES for name, array in arrays.items()}
        program = self._variants.program(Call(sizes, offsets, frozenset(values)))
        program = self._variants.ganged(program, program.live(sizes, kept))
        arrays |= _temporaries(program, sizes, kept)
        traffic = Traffic()
        if self._built is None:
            traffic = simulate(program, arrays, sizes, kept)
        elif any(map(all, shapes)):
            if program not in self._built:
                self._built[program] = HostProgram(program)
            self._built[program].run(arrays, sizes, kept)
        return results.delivered(inputs.values()), traffic


def _temporaries(program: Program, sizes: Mapping[Size, int], kept: Mapping[str, Any]) -> dict[str, Any]:
    arena = plan_arena(program, sizes, kept)
    block = np.empty(arena.nbytes + VECTOR_BYTES, np.uint8)
    start = -block.ctypes.data % VECTOR_BYTES
    bound = {b.name: host_array(kept[b.name], b) for b in program.temporaries if b.name in kept}
    own = (b for b in program.temporaries if b.name not in kept and b not in program.parts)
    made = {b.name: np.ndarray(shape_of(b, sizes), b.dtype, block, start + arena.offsets[b.name]) for b in own}
    parts = {b.name: made[whole.name][..., n : n + b.shape[-1].const] for b, (whole, n) in program.parts.items()}
    return bound | made | parts

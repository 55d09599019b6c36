"""Picks the program that serves a call, lowering another when none does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import ArgumentError
from ..ir.hardware import MAX_GRID, Arch
from ..ir.index import Size
from ..ir.program import Call, Program
from ..ir.stmt import all_accesses
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import by_name, find_sizes, shape_of
from ..lang.schedule.schedule import Schedule
from ..lower import Watcher, lower, usual_call
from ..lower.gpu.gangs import with_gangs
from ..progress import counted
from .c import print_c
from .cuda import print_cuda
from .remembered import is_large, remembered
from .statements import Source

MOST_BYTES = 2**56
_MOST_IN_ONE_FILE = 8  # kernels, for NVRTC, which is slow to start


class Variants:
    """The programs of one kernel, and their text. The architecture decides the passes and the printer."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, arch: Arch) -> None:
        self.pipeline, self.schedule, self.arch = pipeline, schedule, arch
        self._sources: dict[Program, Source] = {}
        self._ganged: dict[tuple[Program, tuple[int, ...]], Program] = {}
        self.usual = self._program_for(usual_call(pipeline))
        self._programs = [self.usual]

    def lower(self, call: Call, watch: Watcher | None = None) -> Program:
        return lower(self.pipeline, self.schedule, self.arch, call, watch)

    def print(self, program: Program) -> Source:
        printer = print_c if self.arch.simd_bytes else print_cuda
        source, files = printer(program), dict[str, str]()  # so that equal ones are held once
        if self.arch.simd_bytes or len(program.launches) > _MOST_IN_ONE_FILE:
            for number in counted("printing", range(len(program.launches))):
                read = all_accesses(program.launches[number].body) if source.symbols else ()
                if not any(each.buffer.space == "constant" for each in read):  # which one file must hold for all
                    text = printer(program.alone(number), numbered=True).text
                    source.nameless[number] = files.setdefault(text, text)
        return source

    def _program_for(self, call: Call) -> Program:
        if not is_large(self.pipeline):
            return self.lower(call)
        facts = by_name(call.sizes), {name: at for name, at in call.offsets.items() if at}, sorted(call.on_host)
        question = self.schedule, self.arch, facts
        program, source = remembered(self.pipeline, question, lambda: (made := self.lower(call), self.print(made)))
        self._sources[program] = source
        return program

    def source(self, program: Program) -> Source:
        if program not in self._sources:
            self._sources[program] = self.print(program)
        return self._sources[program]

    def ganged(self, program: Program, live: Sequence[int]) -> Program:
        """The program that a GPU runs for these launches."""
        if (key := (program, tuple(live))) not in self._ganged:
            made = self._ganged[key] = with_gangs(program, live)
            if made is not program and (old := self.source(program)).nameless and not old.symbols:
                texts = {program.launches[number]: text for number, text in old.nameless.items()}
                files = (
                    texts.get(each) or print_cuda(made.alone(n), numbered=True).text
                    for n, each in enumerate(made.launches)
                )
                nameless = dict(enumerate(files))
                self._sources[made] = replace(old, kernels=tuple(map(str, nameless)), nameless=nameless)
        return self._ganged[key]

    def sizes(self, shapes: Mapping[str, tuple[int, ...]], given: object) -> dict[Size, int]:
        return self.within_memory(find_sizes(self.pipeline, shapes, given))

    def within_memory(self, sizes: dict[Size, int]) -> dict[Size, int]:
        for buffer in (*self.usual.temporaries, *self.usual.outputs):
            shape = shape_of(buffer, sizes)
            if math.prod(max(extent, 1) for extent in shape) * buffer.dtype.itemsize > MOST_BYTES:
                raise ArgumentError(f"{buffer.name} would have shape {shape}, which no memory holds; check the sizes")
        return sizes

    def plain_call(self, sizes: Mapping[Size, int]) -> Call:
        """Like the usual one, at these sizes."""
        return replace(usual_call(self.pipeline), sizes=sizes)

    def program(self, call: Call) -> Program:
        program = next((program for program in self._programs if program.serves(call)), None)
        if program is None:
            program = self._program_for(call)
            self._programs.append(program)
        for launch in (program.launches[number] for number in program.live(call.sizes, ())):
            if not launch.persistent and (blocks := launch.grid[0].evaluate(call.sizes)) > MAX_GRID[0]:
                raise ArgumentError(
                    f"{launch.output.name} needs {blocks} blocks at these sizes; a grid holds {MAX_GRID[0]}; "
                    "give each block more outputs with tile"
                )
        return program

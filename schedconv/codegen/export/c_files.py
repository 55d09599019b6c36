"""Writes a CPU's kernels as a .c file, with a function that checks a call and runs them, and its header."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ...ir.bounds import Predicate
from ...ir.hardware import CACHE_LINE
from ...ir.index import product
from ...ir.program import Program
from ...lang.algorithm.shapes import bound_sizes
from ..c import FLAGS, arguments, print_c
from ..c.values import CValues
from ..lines import WIDTH, wrapped
from ..names import comment
from ..statements import heading
from ..variants import Variants
from .choices import ExportedForm, choices_for
from .interface import MARK, Interface, bound_array
from .support import SUPPORT
from .weights import WeightsFile

_RUN = """\
#ifdef _OPENMP
#include <omp.h>
#else
#define omp_get_max_threads() 1
#endif
typedef void Kernel(void* const* arrays, const idx* sizes, char* scratch, idx first, idx last);
static void run(Kernel* kernel, idx tasks, void* const* arrays, const idx* sizes, char* scratch, idx bytes) {
#ifdef _OPENMP
  #pragma omp parallel for schedule(guided) if (tasks > 1)
  for (idx task = 0; task < tasks; ++task)
    kernel(arrays, sizes, scratch + omp_get_thread_num() * bytes, task, task + 1);
#else
  (void)bytes;
  kernel(arrays, sizes, scratch, 0, tasks);
#endif
}
static inline size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }"""
_TAKEN = "run Kernel whole_lines malloc free omp_get_max_threads memory start scratch arrays sizes"


def c_files(
    variants: Variants, bound: Mapping[str, NDArray[Any]], name: str, weights_file: bool
) -> tuple[dict[str, str], WeightsFile | None]:
    """The text of the .c and of the .h, by file name. The `bound` arrays go into the first, or a file of their own."""
    shapes = {key: array.shape for key, array in bound.items()}
    known = bound_sizes(variants.pipeline, shapes)
    choices = choices_for(variants, known, bound)
    # The programs differ only in the types of long sums, so one text holds the kernels of all.
    temporaries = {each: None for choice in choices for each in choice.program.temporaries}
    launches = tuple(launch for choice in choices for launch in choice.program.launches)
    program = replace(choices[0].program, launches=launches, temporaries=tuple(temporaries))
    source, launcher, function = print_c(program, "static "), _Launcher(), f"{name}_launch"
    read = {buffer.name for launch in launches for buffer in launch.arrays}
    arrays = {key: array for key, array in bound.items() if key in read}
    code = [repr(sorted(shapes.items())), *source.definitions]
    launcher.weights = weights = WeightsFile(name, arrays, code, None) if weights_file else None
    launcher.declare(variants.pipeline, known, shapes, [*_TAKEN.split(), *source.kernels])
    if weights:
        held, data = {key: f"({place})" for key, place in weights.places.items()}, [weights.struct()]
    else:
        held = {key: launcher.names.declare((key, "held"), f"{key}_bound") for key in arrays}
        data = ["\n".join(bound_array(held[key], bound[key], f"static const _Alignas({CACHE_LINE})")) for key in held]
    body = list(launcher.body(program, choices, dict(zip(launches, source.kernels)), held))
    command = f"cc {' '.join(FLAGS)} -march=native -c {name}.c"
    notes = f"Build with GCC or Clang: {command}. With -fopenmp, the tasks are shared among OpenMP's threads."
    top = [MARK, *heading(program), *map(comment, textwrap.wrap(notes, WIDTH - 3)), f'#include "{name}.h"']
    parts = ["\n".join(top), "\n".join(source.helpers.values()), *source.definitions, *data]
    parts += [
        "#include <errno.h>\n#include <stdlib.h>",
        _RUN,
        *(f"static {SUPPORT[key]}" for key in sorted(launcher.needed)),
    ]
    parts.append("\n".join([*wrapped(f"{launcher.signature(function)} {{", ""), *body, "}"]))
    parts += [weights.loader()] if weights else []
    about = "Returns 0; or EINVAL, having done nothing, {refusals}; or ENOMEM. Threads may call it at once."
    header = launcher.header(name, launcher.signature(function), (), "", "", about)
    return {f"{name}.c": "\n\n".join(parts) + "\n", f"{name}.h": header}, weights


class _Launcher(Interface, CValues):
    refusal = "return EINVAL;"

    def signature(self, name: str) -> str:
        return f"int {name}({', '.join(self.parameters())})"

    def body(
        self, program: Program, choices: Sequence[ExportedForm], kernels: Mapping[Any, str], held: Mapping[str, str]
    ) -> Iterator[str]:
        for size, length in self.known.items():
            yield f"  const int64_t {self.names[size]} __attribute__((unused)) = {length};"
        for text in (*self.checks(choices[-1].required), *self._set_up(program, held)):
            yield from wrapped(text, "  ")
        scratch = max((launch.shared_bytes for launch in program.launches), default=0)
        for choice in choices:
            needs, indent = [self.test(need) for need in choice.needs if isinstance(need, Predicate)], "  "
            if len(choices) > 1:
                head = f"if ({' && '.join(needs)}) {{" if needs else "{"
                yield from wrapped(head if choice is choices[0] else f"}} else {head}", indent)
                indent = "    "
            for launch in choice.program.launches:
                call = f"run({kernels[launch]}, {self.index(launch.grid[0])}, arrays, sizes, scratch, {scratch});"
                tests = " && ".join(self.not_empty(launch.output))
                yield from wrapped(f"if ({tests}) {call}" if tests else call, indent)
        yield from ["  }"] * (len(choices) > 1)
        yield from ("  free(memory);", "  return 0;")

    def _set_up(self, program: Program, held: Mapping[str, str]) -> Iterator[str]:
        buffers, sizes = arguments(program)
        places = {b.name: f"(void*){'&' * (not self.is_pointer(b))}{self.names[b.name]}" for b in self.given}
        places |= {name: f"(void*){array}" for name, array in held.items()}
        yield comment("One block holds the temporaries, and then the scratch memory of each thread.")
        end = "0"
        for buffer in {each.name: each for each in program.temporaries if each.name not in self.bound}.values():
            places[buffer.name], start = f"start + {end}", end
            end = self.names.declare((buffer.name, "end"), f"{buffer.name}_end")
            size = self.index(product(buffer.shape) * buffer.dtype.itemsize)
            yield f"const size_t {end} = {f'{start} + ' * (start != '0')}whole_lines({size});"
        scratch = max((launch.shared_bytes for launch in program.launches), default=0)
        yield f"char* const memory = malloc(63 + {end} + (size_t)omp_get_max_threads() * {scratch});"
        yield "if (!memory) return ENOMEM;"
        yield f"char* const start = memory + -(uintptr_t)memory % 64, * const scratch = start + {end};"
        yield f"void* const arrays[] = {{{', '.join(places.get(buffer.name, 'NULL') for buffer in buffers)}}};"
        yield f"const idx sizes[] = {{{', '.join(self.names[size] for size in sizes) or 0}}};"

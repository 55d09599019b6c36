"""What the launches of a program stand for in its algorithm."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from ..errors import ArgumentError
from ..ir.expr import Buffer
from ..ir.index import Size
from ..ir.program import Launch, Program
from ..ir.stmt import Body, Mma, Section, inner
from ..lang.algorithm.pipeline import Pipeline, reads
from ..lower.stages.repack import pipeline_for


def reported(pipeline: Pipeline, program: Program, sizes: Mapping[Size, int], ready: Collection[str]) -> list[int]:
    """The numbers of the launches that a call makes. A report needs at least one."""
    if not (live := program.live(sizes, ready)):
        raise ArgumentError(
            f"{pipeline.name} is empty at these sizes, so no kernel runs and there is nothing to report"
        )
    return live


def funcs_of(pipeline: Pipeline, program: Program, launch: Launch) -> Pipeline:
    """The Funcs that a launch computes, as an algorithm whose inputs are the arrays that they read."""
    if repack := next((repack for repack in program.repacks if repack.buffer is launch.output), None):
        return pipeline_for(repack)
    func = program.wholes.get(launch.output, launch.output)
    outputs = next(each.outputs for each in program.launches if each.output is func)
    stored, needed, inside = {*program.temporaries, *program.outputs} - {*outputs}, {*outputs}, {}
    for func, definition in reversed(pipeline.definitions.items()):
        if func in needed and func not in stored:
            inside[func] = definition
            needed.update(read.buffer for read in definition.reads())
    return replace(pipeline, outputs=outputs, inputs=tuple(needed - inside.keys()), definitions=inside)


def is_auxiliary(program: Program, launch: Launch) -> bool:
    """Whether it only serves another launch of its Func, which does the work and takes the directives."""
    func = program.wholes.get(launch.output, launch.output)
    own = [each for each in program.launches if program.wholes.get(each.output, each.output) is func]
    if any(each.in_place for each in own):  # the others clear the bins, or make the result from them
        return not launch.in_place
    # A split reduction has its parts and then their sum. A running sum first finds its pieces' totals and starts.
    return launch is not (own[0] if len(own) == 2 else own[-1])


def operand_types(pipeline: Pipeline, program: Program, launches: Iterable[Launch]) -> dict[Buffer, str]:
    """The type that tensor cores multiply, for each Func of a nest that uses them: those computed with it too."""
    found, held = dict[Buffer, str](), set[Buffer]()
    for launch in launches:
        fused = {stage.buffer: (stage.tensor,) for stage in launch.stages}
        held.update(launch.outputs, *fused.values())
        for nest, name in _products(launch.body, launch.output):
            found |= {program.wholes.get(func, func): name for func in fused.get(nest, launch.outputs)}
    inlined = pipeline.definitions.keys() - held
    for func in reversed(pipeline.definitions):
        if func in found:
            behind = (read.buffer for read in reads(pipeline.definitions[func].result))
            found |= {tensor: found[func] for tensor in behind if tensor in inlined}
    return found


def _products(body: Body, nest: Buffer) -> Iterator[tuple[Buffer, str]]:
    """The nest and the operands' type of each tensor-core instruction."""
    for stmt in body:
        if isinstance(stmt, Mma):
            yield nest, stmt.instruction.types[0]
        yield from _products(inner(stmt), stmt.computes or nest if isinstance(stmt, Section) else nest)

"""Lowers an algorithm and a schedule to a `Program`. The passes stand here in order."""

from collections.abc import Mapping

from ..algorithm.pipeline import Definition, Pipeline
from ..hardware import Arch
from ..ir.expr import Buffer
from ..ir.program import Call, Launch, Program
from ..ir.text import outline, show_index
from ..schedule.schedule import Schedule
from .barriers import place_barriers
from .grid import fits_32_bits, map_blocks
from .guards import settle_guards
from .inline import inline_funcs
from .layout import check_shared, make_launch
from .place import place_inputs
from .plan import Plan, make_plan
from .stages import Assembly
from .threads import count_threads, map_threads
from .tidy import label_phases, name_indices, simplify
from .unroll import unroll_register_loops
from .values import spell_values
from .variant import Variant

_USUAL_SIZE = 64


def usual_call(pipeline: Pipeline) -> Call:
    """Round sizes, aligned arrays, and small inputs on the host."""
    names = frozenset(buffer.name for buffer in pipeline.inputs)
    return Call(dict.fromkeys(pipeline.sizes, _USUAL_SIZE), {}, names)


def lower(pipeline: Pipeline, schedule: Schedule, arch: Arch, call: Call) -> Program:
    variant = Variant(call)
    plan = make_plan(pipeline, schedule, arch)
    inputs = place_inputs(plan, variant)
    funcs = inline_funcs(plan, inputs)
    roots = [func for func in funcs if plan.placement(func) != "compute_at"]
    kernels = [_lower_kernel(func, plan, funcs, inputs, variant) for func in roots]
    return Program(
        launches=tuple(launch for launch, _, _ in kernels),
        inputs=tuple(inputs.values()),
        temporaries=tuple(roots[:-1]),
        output=pipeline.output,
        wide=any(wide for _, wide, _ in kernels),
        conditions=variant.answers,
        heading=(f"{pipeline.output.name}, for {arch}, scheduled by", *map(str, schedule._directives)),
        outline="".join(text for _, _, text in kernels),
    )


def _lower_kernel(
    func: Buffer,
    plan: Plan,
    funcs: Mapping[Buffer, Definition],
    inputs: Mapping[Buffer, Buffer],
    variant: Variant,
) -> tuple[Launch, bool, str]:
    assembly = Assembly(plan, funcs, inputs, variant)
    body, blocks = assembly.kernel(func)
    body = label_phases(body)
    bound = ", ".join(f"{var.name} in range({show_index(var.extent)})" for var in blocks)
    text = "\n".join([f"blocks {bound}:" if blocks else "one block:", *outline(body, "  ")]) + "\n"
    threads = count_threads(body)

    body = place_barriers(body)
    body = map_threads(body, threads)
    body, grid = map_blocks(body, blocks, variant)
    body = settle_guards(body)
    body = spell_values(body)
    body = simplify(body)
    body = unroll_register_loops(body, plan)
    wide = not fits_32_bits(body, grid, variant)
    body = name_indices(body)

    launch = make_launch(func, body, grid, threads, [*inputs.values(), *funcs, *plan.pipeline.sizes])
    check_shared(launch, plan.arch, assembly.causes)
    return launch, wide, text

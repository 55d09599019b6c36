"""Lowers an algorithm and a schedule to a `Program`. The passes stand here in order."""

from dataclasses import dataclass

from ..algorithm.pipeline import Pipeline
from ..hardware import Arch
from ..ir.expr import Buffer
from ..ir.program import Call, Launch, Program, Repack
from ..ir.text import outline, show_index
from ..schedule.schedule import Schedule
from .barriers import place_barriers
from .grid import fits_32_bits, map_blocks, map_persistent
from .guards import settle_guards
from .inline import inline_funcs
from .layout import check_shared, make_launch
from .makers import Maker
from .place import place_inputs
from .plan import Plan, make_plan
from .repack import definition_of
from .rings import build_rings
from .siblings import join_outputs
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


@dataclass(frozen=True)
class _Lowered:
    launch: Launch
    wide: bool
    outline: str


def lower(pipeline: Pipeline, schedule: Schedule, arch: Arch, call: Call) -> Program:
    plan = make_plan(pipeline, schedule, arch)
    try:
        return _lower_plan(plan, Variant(call))
    except RecursionError:
        message = "too many Funcs lie one behind another in one kernel; break the chain with on(func).compute_root()"
        raise plan.blame(("compute_at", "inline"), message) from None


def _lower_plan(plan: Plan, variant: Variant) -> Program:
    pipeline, schedule, arch = plan.pipeline, plan.schedule, plan.arch
    inputs = place_inputs(plan, variant)
    funcs = join_outputs(plan, inline_funcs(plan, inputs))
    repacks: list[Repack] = []
    kernels: list[_Lowered] = []
    for func in [func for func in funcs if plan.placement(func) != "compute_at"]:
        earlier = len(repacks)
        kernel = _lower_kernel(func, Maker(plan, funcs, inputs, repacks, variant))
        for repack in repacks[earlier:]:
            own = funcs | {repack.buffer: definition_of(repack)}
            kernels.append(_lower_kernel(repack.buffer, Maker(plan, own, inputs, repacks, variant)))
        kernels.append(kernel)
    made = (buffer for kernel in kernels for buffer in kernel.launch.outputs)
    return Program(
        launches=tuple(kernel.launch for kernel in kernels),
        inputs=tuple(inputs.values()),
        temporaries=tuple(buffer for buffer in made if buffer not in pipeline.outputs),
        repacks=tuple(repacks),
        outputs=pipeline.outputs,
        wide=any(kernel.wide for kernel in kernels),
        conditions=variant.answers,
        heading=(f"{pipeline.name}, for {arch}, scheduled by", *map(str, schedule._directives)),
        outline="".join(kernel.outline for kernel in kernels),
    )


def _lower_kernel(func: Buffer, maker: Maker) -> _Lowered:
    plan, variant, assembly = maker.plan, maker.variant, Assembly(maker, func)
    blocks, tiles = assembly.top.counters, assembly.loops.tiles
    body = label_phases(assembly.body)
    bound = ", ".join(f"{var.name} in range({show_index(var.extent)})" for var in blocks)
    text = "\n".join([f"blocks {bound}:" if blocks else "one block:", *outline(body, "  ")]) + "\n"
    threads = count_threads(body)

    body = build_rings(body, {buffer: directive.arguments[1] for buffer, directive in maker.rings.items()})
    body = place_barriers(body)
    body = map_threads(body, threads)
    body, grid = map_persistent(body, blocks[0], tiles) if tiles else map_blocks(body, blocks, variant)
    body = settle_guards(body)
    body = spell_values(body)
    body = simplify(body)
    body = unroll_register_loops(body, plan)
    wide = not fits_32_bits(body, grid, variant)
    body = name_indices(body)

    arrays = [*maker.inputs.values(), *(repack.buffer for repack in maker.repacks), *plan.pipeline.definitions]
    launch = make_launch(maker.funcs[func].outputs, body, grid, bool(tiles), threads, [*arrays, *plan.pipeline.sizes])
    check_shared(launch, plan, maker.causes)
    return _Lowered(launch, wide, text)

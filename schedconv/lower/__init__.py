"""Lowers an algorithm and a schedule to a `Program`. The passes stand here in order."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ..errors import ScheduleError
from ..ir.expr import Buffer
from ..ir.hardware import Arch
from ..ir.index import Size, product
from ..ir.program import Call, Facts, Launch, Program, Repack
from ..ir.stmt import Body
from ..ir.text import outline, show_index
from ..lang.algorithm.pipeline import Definition, Pipeline
from ..lang.schedule.directives import ComputeAtDirective, InlineDirective
from ..lang.schedule.schedule import Schedule
from ..progress import counted
from .alike import Funcs, Inputs, Kernels, Lowered
from .concatenations import place_parts
from .cpu.lanes import make_lanes
from .cpu.pairs import split_complex
from .cpu.prefetch import prefetch_stages
from .cpu.registers import lanes_last, repeat_last_output, unroll_within_reason
from .cpu.scratch import pad_stages, widen_stages
from .cpu.tails import shift_tails
from .cpu.tasks import make_task, map_tasks
from .cpu.threads import serialize_threads
from .gpu.barriers import place_barriers, spare_barriers
from .gpu.feed import feed_products
from .gpu.fences import place_fences
from .gpu.grid import map_blocks, map_persistent, wait_for_last_kernel
from .gpu.layout import check_shared, make_launch
from .gpu.rings import build_rings
from .gpu.threads import count_threads, map_threads
from .inline import inline_funcs
from .nests.mma import check_registers
from .passes.empty_axes import guard_empty_axes
from .passes.guards import settle_guards
from .passes.hoist import hoist_shared_work
from .passes.index_bits import check_indices, fits_32_bits
from .passes.tidy import declare_under_comments, label_phases, name_indices, simplify
from .passes.unroll import unroll_register_loops
from .passes.values import spell_values
from .place import place_inputs
from .plan import Plan, loop_directives, make_plan
from .siblings import join_outputs, join_readers
from .stages.assembly import assemble
from .stages.builder import KernelBuilder
from .stages.parts import cleared, with_parts
from .stages.repack import definition_of, schedule_for
from .variant import Variant

_USUAL_SIZE = 64
PASSES = (
    "stages",
    "operands",
    "rings",
    "barriers",
    "threads",
    "grid",
    "guards",
    "values",
    "simplify",
    "unroll",
    "names",
)
CPU_PASSES = (
    "stages",
    "threads",
    "grid",
    "guards",
    "values",
    "simplify",
    "pairs",
    "tails",
    "unroll",
    "prefetch",
    "lanes",
    "names",
)
Watcher: TypeAlias = Callable[[str, Buffer, Body], None]  # is shown each pass's name, the kernel's Func and the result
_After: TypeAlias = Callable[[str, Body], Body]
_Prepared: TypeAlias = tuple[dict[Buffer, Buffer], dict[Buffer, Definition]]


def usual_call(pipeline: Pipeline) -> Call:
    """Round sizes, aligned arrays, and small inputs on the host."""
    names = frozenset(buffer.name for buffer in pipeline.inputs)
    return Call(dict.fromkeys(pipeline.sizes, _USUAL_SIZE), {}, names)


def lower(pipeline: Pipeline, schedule: Schedule, arch: Arch, call: Facts, watch: Watcher | None = None) -> Program:
    plan = make_plan(pipeline, schedule, arch)
    try:
        return _lower_plan(plan, Variant(call), watch)
    except RecursionError:
        message = "too many Funcs lie one behind another in one kernel; break the chain with on(func).compute_root()"
        raise plan.blame((ComputeAtDirective, InlineDirective), message) from None


def refused_after(kernel: str, pipeline: Pipeline, schedule: Schedule, arch: Arch) -> Iterator[str]:
    """The kernels after this one that `lower` would refuse too. It stops at the first."""
    plan, variant = make_plan(pipeline, schedule, arch), Variant(usual_call(pipeline))
    inputs, funcs = _prepare(plan, variant)
    lowering = Kernels(_lower_func, plan, with_parts(plan, funcs), inputs, variant)
    for func in counted("lowering", lowering.roots[[root.name for root in lowering.roots].index(kernel) + 1 :]):
        try:
            lowering.lower(func)
        except (ScheduleError, RecursionError):
            yield plan.wholes.get(func, func).name


class KernelLowerer:
    """Lowers single kernels, under schedules that place all inputs and Funcs alike."""

    def __init__(self, pipeline: Pipeline, arch: Arch, call: Facts) -> None:
        self._pipeline, self._arch, self._variant = pipeline, arch, Variant(call)
        self._prepared: dict[tuple[Buffer, ...], _Prepared] = {}

    def lower(self, outputs: tuple[Buffer, ...], schedule: Schedule) -> Launch | None:
        """The kernel of just these outputs; None if the schedule has none, or is refused."""
        try:
            plan = make_plan(self._pipeline, schedule, self._arch)
            # Inlining and joining ask only which Funcs have directives.
            if (aimed := tuple(filter(plan.aimed_at, self._pipeline.definitions))) not in self._prepared:
                self._prepared[aimed] = _prepare(plan, self._variant)
            inputs, funcs = self._prepared[aimed]
            funcs, names = with_parts(plan, funcs), [output.name for output in outputs]
            roots = (f for f, own in funcs.items() if not plan.fusion(f) and [out.name for out in own.outputs] == names)
            if (func := next(roots, None)) is None:
                return None
            return _lower_kernel(KernelBuilder(func, plan, funcs, inputs, [], self._variant), None).launch
        except (ScheduleError, RecursionError):
            return None


def _prepare(plan: Plan, variant: Variant) -> _Prepared:
    """The inputs as placed, and the Funcs that keep a loop nest."""
    inputs = place_inputs(plan, variant)
    return inputs, join_readers(plan, join_outputs(plan, inline_funcs(plan, inputs)))


def _lower_plan(plan: Plan, variant: Variant, watch: Watcher | None) -> Program:
    pipeline, schedule, arch = plan.pipeline, plan.schedule, plan.arch
    inputs, funcs = _prepare(plan, variant)
    lowering = Kernels(partial(_lower_func, watch=watch), plan, with_parts(plan, funcs), inputs, variant)
    kernels: list[Lowered] = []
    for func in counted("lowering", lowering.roots):
        try:
            kernels += lowering.lower(func, alike=not watch)
        except ScheduleError as error:
            error._kernel = plan.wholes.get(func, func).name
            raise
    launches = tuple(kernel.launch for kernel in kernels)
    parts = place_parts(plan, funcs, launches)
    # A part's addresses run over its whole, which the kernel of neither may have counted.
    wholes = (product(whole.shape) for whole in plan.concatenations)
    made = dict.fromkeys([*plan.concatenations, *(buffer for launch in launches for buffer in launch.outputs)])
    return Program(
        launches=launches,
        inputs=tuple(inputs.values()),
        temporaries=tuple(buffer for buffer in made if buffer not in pipeline.outputs),
        repacks=tuple(lowering.repacks),
        wholes=plan.wholes,
        outputs=pipeline.outputs,
        wide=any(kernel.wide for kernel in kernels) or not all(fits_32_bits(n, variant) for n in wholes),
        conditions=variant.answers,
        heading=(f"{pipeline.name}, for {arch}, scheduled by", *map(str, schedule._directives)),
        outline="".join(kernel.outline for kernel in kernels),
        parts=parts,
    )


def _lower_func(
    func: Buffer,
    plan: Plan,
    funcs: Funcs,
    inputs: Inputs,
    repacks: list[Repack],
    variant: Variant,
    watch: Watcher | None = None,
) -> list[Lowered]:
    """The Func's kernel, after those that repack its inputs or clear its bins."""
    earlier, before = len(repacks), list[Lowered]()
    kernel = _lower_kernel(KernelBuilder(func, plan, funcs, inputs, repacks, variant), watch)
    for repack in repacks[earlier:]:
        own = {**funcs, repack.buffer: definition_of(repack)}
        plan.loops[repack.buffer] = loop_directives(schedule_for(repack, plan.arch))
        before.append(_lower_kernel(KernelBuilder(repack.buffer, plan, own, inputs, repacks, variant), watch))
    if func in plan.cleared:
        plain, starts = cleared(plan, funcs[func])
        before.append(_lower_kernel(KernelBuilder(func, plain, {**funcs, func: starts}, inputs, [], variant), watch))
    return [*before, kernel]


def _lower_kernel(builder: KernelBuilder, watch: Watcher | None) -> Lowered:
    builder = assemble(builder)
    blocks = builder.top.counters

    def after(name: str, body: Body) -> Body:
        if watch:
            watch(name, builder.top.nest, body)
        return body

    body = after("stages", label_phases(builder.body))
    bound = ", ".join(f"{var.name} in range({show_index(var.extent)})" for var in blocks)
    text = "\n".join([f"blocks {bound}:" if blocks else "one block:", *outline(body, "  ")]) + "\n"
    launch, wide = (_for_cpu if builder.plan.arch.simd_bytes else _for_gpu)(builder, body, after)
    return Lowered(replace(launch, stages=builder.staged), wide, text)


def _for_gpu(builder: KernelBuilder, body: Body, after: _After) -> tuple[Launch, bool]:
    plan, variant, blocks, tiles = builder.plan, builder.variant, builder.top.counters, builder.loops.tiles
    threads = count_threads(body)
    for form in builder.forms.values():
        check_registers(form, threads)

    body = after("operands", feed_products(body, builder.forms, builder.causes))
    body = after("rings", build_rings(body, {buffer: ring.depth for buffer, ring in builder.rings.items()}))
    body = after("barriers", place_barriers(place_fences(body)))
    body = after("threads", map_threads(body, threads))
    body, grid = map_persistent(body, blocks[0], tiles) if tiles else map_blocks(body, blocks, variant)
    body = _spelled_out(builder, after("grid", body), after)
    body = after("unroll", unroll_register_loops(hoist_shared_work(body, set(), gathers=False), plan))
    wide = not fits_32_bits(check_indices(body, grid, plan), variant)
    body = wait_for_last_kernel(body) if plan.overlaps else body
    body = after("names", declare_under_comments(name_indices(body)))

    order = _parameters(builder)
    launch = make_launch(builder.outputs, body, grid, bool(tiles), threads, order, builder.causes, builder.kept)
    check_shared(launch, plan, builder.causes)
    return spare_barriers(launch, plan.arch), wide


def _for_cpu(builder: KernelBuilder, body: Body, after: _After) -> tuple[Launch, bool]:
    plan, vectorized = builder.plan, builder.vectorized
    body = after("threads", widen_stages(serialize_threads(lanes_last(body, vectorized), vectorized)))
    body, tasks = map_tasks(body, builder.top.counters, builder.loops.tiles)
    body = _spelled_out(builder, repeat_last_output(after("grid", body), vectorized), after)
    body = hoist_shared_work(body, vectorized, gathers=True)
    planar = plan.pipeline.definitions.keys() - set(plan.pipeline.outputs)
    body = after("pairs", split_complex(body, planar))
    body = after("tails", shift_tails(body, vectorized))
    body = after("unroll", unroll_within_reason(body, vectorized, plan.arch))
    check_indices(body, [tasks], plan)
    body = after("prefetch", prefetch_stages(pad_stages(body)))
    body = after("lanes", make_lanes(body, vectorized, plan.arch))
    body = after("names", declare_under_comments(name_indices(body)))
    return make_task(builder.outputs, body, tasks, _parameters(builder), plan), True


def _spelled_out(builder: KernelBuilder, body: Body, after: _After) -> Body:
    body = after("guards", guard_empty_axes(settle_guards(body), builder.outputs, builder.variant))
    body = after("values", spell_values(body, builder.variant))
    return after("simplify", simplify(body))


def _parameters(builder: KernelBuilder) -> list[Buffer | Size]:
    """All that a kernel may be passed, in order."""
    plan = builder.plan
    arrays = [*builder.inputs.values(), *(repack.buffer for repack in builder.repacks), *plan.pipeline.definitions]
    arrays += [output for parts in plan.wholes for output in builder.funcs[parts].outputs]
    return [*arrays, *plan.pipeline.sizes]

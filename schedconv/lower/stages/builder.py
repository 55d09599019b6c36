"""`KernelBuilder`: one kernel while its stages go in, with its statements, its loop nests and its buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from ...errors import listing
from ...ir.bounds import Predicate
from ...ir.expr import Buffer
from ...ir.index import Var
from ...ir.program import Repack, Staged
from ...ir.stmt import Body, Section, Team
from ...lang.algorithm.pipeline import Definition
from ...lang.schedule.directives import BufferDirective, PipelineDirective, StageDirective
from ..nests.loops import Loops
from ..nests.matrix_loops import Surroundings
from ..nests.mma import Form
from ..nests.nest import Nest, Points, build_nest
from ..nests.scheduling import apply_directive, finish_loops
from ..plan import Plan
from ..variant import Variant
from .derive import may_transpose, packed_tensors
from .footprint import Box, Reads, View
from .fusion import fused_points, unstaged
from .gather import Gathered
from .moves import Kept
from .results import staged_results
from .sites import Context, Scope, reads_in


@dataclass(frozen=True)
class Held:
    """What a stage's buffer holds, for whom, and why."""

    tensor: Buffer
    axes: tuple[int, ...]  # the numbers that `order=` knows its axes by
    labels: tuple[str, ...]
    team: Team | None
    cause: BufferDirective


def scheduled_loops(plan: Plan, definition: Definition, target: Buffer, part: tuple[View, Box] | None = None) -> Loops:
    """The Func's loops, with its directives applied. `part` is what `target` holds of a fused Func."""
    surroundings = Surroundings(
        packed=packed_tensors(plan, definition),
        in_order={s.tensor.name for s in plan.stagings if s.directive.order or may_transpose(s)},
        coordinates=lambda element: fused_points(definition, *part, element).coordinates if part else element,
    )
    loops = Loops(definition, target.shape, target.space, plan.arch)
    for change in plan.loops[definition.buffer]:
        apply_directive(loops, change, surroundings)
    return loops


class KernelBuilder:
    """The kernel of `func` under construction. It starts as that Func's nest, and `assemble` puts the stages in."""

    def __init__(
        self,
        func: Buffer,
        plan: Plan,
        funcs: Mapping[Buffer, Definition],
        inputs: Mapping[Buffer, Buffer],
        repacks: list[Repack],
        variant: Variant,
        early: Mapping[tuple[Buffer, str], int] | None = None,
    ) -> None:
        self.plan, self.funcs, self.inputs, self.repacks, self.variant = plan, funcs, inputs, repacks, variant
        self.nests: dict[Buffer, Nest] = {}  # by the buffer that each computes
        self.loop_names: dict[Var, str] = {}
        self.rings: dict[Buffer, PipelineDirective] = {}  # the `pipeline` that fills each ahead
        self.pipelined: dict[Var, PipelineDirective] = {}
        self.held: dict[Buffer, Held] = {}
        self.results: dict[Buffer, StageDirective] = {}
        self.tails: set[Predicate] = set()  # that the dead iterations of fused Funcs fail, which run all the same
        self.early = early or {}  # the steps of warm-up that loops have, by Func and name
        self.lacking: dict[tuple[Buffer, str], int] = {}  # those that they need, where that is more
        self.starts: dict[Buffer, int] = {}  # the step of its loop from which each stage is needed
        self.kept: dict[Buffer, Kept] = {}

        self.loops = self.make_loops(funcs[func], func)
        self.top = Context(func, tuple(loop.var for loop in self.loops.block_loops))
        points = Points(tuple(self.loops.values[axis] for axis in self.loops.definition.axes))
        names = listing(buffer.name for buffer in self.loops.definition.outputs)
        self.body: Body = (self.add_nest(self.loops, func, points, None, f"Compute {names}."),)

    def restarted(self) -> KernelBuilder:
        """A builder with no stages yet, whose loops have the warm-up that this one's lack."""
        early = {**self.early, **self.lacking}
        return KernelBuilder(self.top.nest, self.plan, self.funcs, self.inputs, self.repacks, self.variant, early)

    def holders(self, tensor: Buffer) -> set[Buffer]:
        """The tensor as the kernel reads it, and its stages."""
        tensor = self.inputs.get(tensor, tensor)
        return {tensor, *(buffer for buffer, held in self.held.items() if held.tensor is tensor)}

    def reads(self, tensor: Buffer, body: Body, context: Context, scope: Scope) -> Reads:
        """The reads of the tensor in `body` that a stage of that scope could serve."""
        return reads_in(body, context.facts, scope.space, context.team_for(scope), self.holders(tensor))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.loops.definition.outputs

    @property
    def vectorized(self) -> set[Var]:
        return {var for nest in self.nests.values() for var, loop in nest.serial.items() if loop.vectorized}

    @property
    def causes(self) -> dict[Buffer, BufferDirective]:
        return {buffer: held.cause for buffer, held in self.held.items()} | self.results

    @property
    def staged(self) -> tuple[Staged, ...]:
        return tuple(Staged(b, held.tensor, self.plan.numbers[id(held.cause)]) for b, held in self.held.items())

    @property
    def forms(self) -> dict[Var, Form]:
        """The tensor-core instructions, by their k."""
        return {form.term: form for nest in self.nests.values() if (form := nest.loops.form)}

    def make_loops(self, definition: Definition, target: Buffer, part: tuple[View, Box] | None = None) -> Loops:
        """The Func's loops, all bound, with their warm-up and their rings."""
        func = definition.buffer
        loops = scheduled_loops(self.plan, definition, target, part)
        finish_loops(loops, self.plan.named_sites(func, self.funcs))
        for loop in loops.serial:
            if steps := self.early.get((func, loop.name)):
                loops.start_early(loop.name, steps)
        for directive in self.plan.rings[func]:
            var = loops.find(directive.loop, directive).var
            if self.pipelined.setdefault(var, directive) != directive:
                raise directive.error(f"{var.name} already has {self.pipelined[var]}; keep one of the two")
        return loops

    def add_nest(self, loops: Loops, target: Buffer, points: Points, team: Team | None, comment: str) -> Section:
        if loops.form and team and team.size % (threads := loops.form.instruction.threads):
            raise loops.form.directive.error(
                f"the instruction takes {threads} threads, and each {team.vars[-1].name} has {team.size}; "
                "leave out per=, or give it a multiple of that"
            )
        direct, outlet = partial(unstaged, self.plan, self.funcs), None
        if directive := self.plan.results.get(loops.definition.buffer):
            outlet = staged_results(loops, directive, self.variant)
            self.results[outlet.element.buffer] = directive
        nest = self.nests[target] = build_nest(loops, target, points, team, self.variant, direct, outlet)
        self.loop_names |= {var: loop.name for var, loop in nest.serial.items()}
        return Section(comment, nest.body, target, team)

    def hold(
        self,
        buffer: Buffer,
        source: Buffer,
        layout: tuple[int, ...] | Gathered,
        team: Team | None,
        cause: BufferDirective,
    ) -> None:
        """Records what a stage's buffer holds.

        `layout` is an order of the source's axes, or a gather, whose axes are its own.
        """
        if isinstance(layout, Gathered):
            axes, labels = tuple(range(len(buffer.shape))), tuple(counter.name for counter in layout.counters)
        else:
            axes, labels = self.axes_of(source), self.labels_of(source)
            if layout:
                axes, labels = tuple(axes[d] for d in layout), labels and tuple(labels[d] for d in layout)
        self.held[buffer] = Held(self.tensor_of(source), axes, labels, team, cause)

    def tensor_of(self, buffer: Buffer) -> Buffer:
        return self.held[buffer].tensor if buffer in self.held else buffer

    def axes_of(self, buffer: Buffer) -> tuple[int, ...]:
        return self.held[buffer].axes if buffer in self.held else tuple(range(len(buffer.shape)))

    def labels_of(self, buffer: Buffer) -> tuple[str, ...]:
        """What the algorithm calls the axes, if each has a name of its own."""
        labels = self.held[buffer].labels if buffer in self.held else self.plan.labels.get(buffer.name, ())
        return labels if len(set(labels)) == len(buffer.shape) else ()

    def order_of(self, source: Buffer, directive: StageDirective) -> tuple[int, ...]:
        """A stage's order in its source's axes.

        `order=` counts the tensor's axes, which an earlier stage may have permuted.
        """
        order, axes = directive.order, self.axes_of(source)
        if order is not None and len(order) != len(axes):
            raise directive.error(f"order= has {len(order)} numbers, and {source.name} has {len(axes)} axes")
        return tuple(map(axes.index, order or ()))

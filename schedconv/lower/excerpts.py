"""Cuts a plan down to what bears on one Func's kernels. Those of equal layers are then equal but for their names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..ir.expr import Buffer
from ..ir.program import Repack
from ..lang.algorithm.pipeline import Definition, Pipeline, tensor_reads
from ..lang.schedule.directives import Directive, OverlapDirective
from ..lang.schedule.schedule import Schedule
from .plan import Plan


@dataclass(frozen=True)
class Excerpt:
    """All that lowering is told for the kernels of `root`."""

    root: Buffer
    funcs: dict[Buffer, Definition]
    inputs: dict[Buffer, Buffer]
    repacks: list[Repack]  # that earlier kernels have of these tensors
    labels: dict[Buffer, tuple[str, ...]]
    bare: Plan  # with no labels, and with no causes in its schedule

    @property
    def causes(self) -> tuple[Directive, ...]:
        """The directives that make stages. They stand first in the plan's schedule."""
        return *(staging.directive for staging in self.bare.stagings), *self.bare.placements.values()

    @property
    def plan(self) -> Plan:
        labels = {tensor.name: own for tensor, own in self.labels.items()}
        return replace(self.bare, schedule=Schedule(self.causes + self.bare.schedule._directives), labels=labels)


class Excerpts:
    """The excerpts of one plan, with the indices that spare each a search of the whole."""

    def __init__(self, plan: Plan, funcs: Mapping[Buffer, Definition], inputs: Mapping[Buffer, Buffer]) -> None:
        self._plan, self._funcs, self._inputs = plan, funcs, inputs
        self._unplaced = {placed: tensor for tensor, placed in inputs.items()}
        self._parts = {array: parts for parts in plan.wholes for array in funcs[parts].outputs}
        self._order = {tensor: n for n, tensor in enumerate((*inputs, *plan.pipeline.definitions, *self._parts))}
        self._outputs = set(plan.pipeline.outputs)
        self._stagings: dict[Buffer, list[int]] = defaultdict(list)  # by reader, and by tensor
        for n, staging in enumerate(plan.stagings):
            self._stagings[staging.reader].append(n)
            self._stagings[staging.tensor].append(n)
        # Each place at which any Func is fused is a site in all nests.
        self._sites = {(at.at, at.per): func for func in plan.placements if (at := plan.fusion(func))}.values()

    def of(self, root: Buffer, repacks: Iterable[Repack]) -> Excerpt:
        plan, funcs = self._plan, self._funcs
        nests = plan.nests_of(root, funcs)
        used = {self._unplaced.get(t, t) for nest in nests for t in _arrays(funcs[nest])}
        # How other kernels stage these tensors counts too.
        stagings = [plan.stagings[n] for n in sorted({n for tensor in used for n in self._stagings[tensor]})]
        stagings = [each for each in stagings if each.reader in nests or each.tensor in used]
        tensors = sorted(used | {each.tensor for each in stagings}, key=self._order.__getitem__)

        inputs = {tensor: self._inputs[tensor] for tensor in tensors if tensor in self._inputs}
        wholes = {self._parts[tensor]: plan.wholes[self._parts[tensor]] for tensor in tensors if tensor in self._parts}
        # Of the algorithm as written, a kernel's passes ask only which tensors it has, and in what order.
        written = {t: Definition(t, (), (), (), t[()]) for t in tensors if t in plan.pipeline.definitions}
        outputs = tuple(filter(self._outputs.__contains__, tensors))
        placements = {func: plan.placements[func] for func in (*nests[1:], *self._sites)}
        own = Plan(
            Pipeline(outputs, False, tuple(inputs), (), written, plan.pipeline.sizes),
            plan.arch,
            Schedule((OverlapDirective(),) * plan.overlaps),
            defaultdict(list, {nest: plan.loops[nest] for nest in nests}),
            stagings,
            placements,
            {},
            defaultdict(list, {nest: plan.rings[nest] for nest in nests}),
            {},
            {nest: plan.results[nest] for nest in nests if nest in plan.results},
            wholes,
            plan.cleared & {root},
        )
        labels = {tensor: plan.labels[tensor.name] for tensor in tensors if tensor.name in plan.labels}
        earlier = [each for each in repacks if self._unplaced.get(each.source, each.source) in used]
        return Excerpt(root, {func: funcs[func] for func in (*nests, *wholes)}, inputs, earlier, labels, own)


def _arrays(definition: Definition) -> Iterator[Buffer]:
    """All that a nest stores or reads. The pieces of a running sum read their starts too."""
    yield from (*definition.outputs, *definition.tensors)
    for carried in definition.recurrence.carried if definition.recurrence else ():
        yield from (read.buffer for read in tensor_reads(carried.start))

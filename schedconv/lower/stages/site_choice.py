"""Chooses the site of each stage, and says which sites would do where the one asked for will not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...errors import listing
from ...ir.expr import Buffer
from ...lang.schedule.directives import BufferDirective, ComputeAtDirective
from ..plan import Staging
from .builder import KernelBuilder
from .footprint import NoBox, Reads, footprint, group_reads
from .sites import Context, Scope, Site, find_sites


@dataclass(frozen=True)
class Candidate:
    """A site with reads of the tensor under it."""

    site: Site
    reads: Reads
    context: Context

    def has_box(self, scope: Scope) -> bool:
        outer = self.context.outer(scope)
        try:
            return all(footprint(uses, outer) for _, uses in group_reads(self.reads, outer))
        except NoBox:
            return False


def site_for_fusion(builder: KernelBuilder, func: Buffer, directive: ComputeAtDirective) -> Candidate | None:
    """The site of a fused Func, which encloses every read of it. None if the kernel has no such read."""
    scope, at = Scope(directive.space, directive.per), directive.at
    if not (count := _count_reads(builder, func)):
        return None
    candidates: Iterable[Candidate] = _candidates(builder, scope, func, count=count)
    if at and scope.space == "shared":  # a Func in registers may have an axis of the name of its reader's loop
        candidates = sorted(candidates, key=lambda each: each.site.nest.space == "registers")
    if chosen := _choose(builder, candidates, at):
        return chosen
    if choices := _offer(builder, _candidates(builder, scope, func, count=count)):
        raise directive.error(
            f"no serial loop {at!r} encloses every read of {func.name}; the choices are {listing(choices)}"
        )
    if scope.per:
        raise directive.error(
            f"the threads that read {func.name} do not all have a thread loop {scope.per!r}; "
            f"the choices are {_offer_per(builder, func, None, count)}"
        )
    choices = _offer(builder, _candidates(builder, Scope("shared"), func, count=count))
    raise directive.error(
        f"{func.name} is read by the threads of several Funcs, and registers belong to one; "
        f'use "shared" with {" or ".join(choices)}, inline() or compute_root()'
    )


def site_for_copy(builder: KernelBuilder, staging: Staging, nest: Buffer) -> Candidate:
    """The site of a `stage` in the nest that computes `nest`."""
    directive = staging.directive
    scope, at = Scope(directive.space, directive.per), directive.at
    if at is not None:
        builder.nests[nest].loops.find(at, directive)
    candidates = list(_candidates(builder, scope, staging.tensor, nest))
    if found := _choose(builder, candidates[-1:] if scope.space == "global" else candidates, at):
        return found
    reader, tensor = staging.reader.name, staging.tensor.name
    if candidates:
        raise directive.error(
            f"{reader} does not read {tensor} in that loop; the choices are {listing(_offer(builder, candidates))}"
        )
    if scope.per and any(_candidates(builder, Scope(scope.space), staging.tensor, nest)):
        raise directive.error(
            f"the threads that read {tensor} have no thread loop {scope.per!r} to share it by; "
            f"the choices are {_offer_per(builder, staging.tensor, nest, None)}"
        )
    funcs = builder.funcs
    readers = [f.name for f, d in funcs.items() if any(read.buffer.name == tensor for read in d.reads())]
    if not readers and staging.tensor in builder.plan.pipeline.outputs:
        raise directive.error(f"{tensor} is computed where it is read, so there is nothing to copy")
    if not readers and staging.tensor in builder.plan.pipeline.definitions and staging.tensor not in funcs:
        raise directive.error(f"{tensor} is inlined, so there is nothing to copy; use on({tensor!r}).compute_at(...)")
    raise directive.error(
        f"{reader} does not itself read {tensor}; aim the stage with on(func) at a reader: {listing(readers)}"
    )


def places_with_a_box(builder: KernelBuilder, tensor: Buffer, site: Site, directive: BufferDirective) -> str:
    """The way out for a stage whose reads have no box at `site`."""
    space, fused = directive.space, isinstance(directive, ComputeAtDirective)
    nest, count = (None, _count_reads(builder, tensor)) if fused else (site.nest, None)
    teams = [loop.name for loop in builder.nests[site.nest].loops.thread_loops if space == "shared"]
    for scope in (Scope(space, per) for per in (None, *teams)):
        boxed = (each for each in _candidates(builder, scope, tensor, nest, count) if each.has_box(scope))
        if choices := _offer(builder, boxed):
            per = f'per="{scope.per}" with ' if scope.per else ""
            return f"bound it with tile or slice, or choose {per}one of {listing(choices)}"
    return f"bound it with tile or slice, or leave {tensor.name} in global memory"


def _count_reads(builder: KernelBuilder, tensor: Buffer) -> int:
    return len(builder.reads(tensor, builder.body, builder.top, Scope("shared")))


def _candidates(
    builder: KernelBuilder, scope: Scope, tensor: Buffer, nest: Buffer | None = None, count: int | None = None
) -> Iterator[Candidate]:
    """The sites in the nest, or in any, that serve some reads, or `count` of them; the innermost first."""
    sites = find_sites(builder.body, builder.top, scope, builder.loop_names, builder.holders(tensor))
    for site, body, context in reversed(sites):
        reads = builder.reads(tensor, body, context, scope) if nest in (None, site.nest) else []
        if reads and count in (None, len(reads)):
            yield Candidate(site, reads, context)


def _choose(builder: KernelBuilder, candidates: Iterable[Candidate], at: str | None) -> Candidate | None:
    """The innermost site of that name; by default, a slice or turn that the reads depend on, or a nest's start.

    A block loop stands for the start of the kernel.
    """

    def wanted(candidate: Candidate) -> bool:
        loop = candidate.site.loop
        if any(at == block.name for block in builder.loops.block_loops) and at not in builder.loop_names.values():
            return candidate.site == Site(builder.top.nest, None)
        if loop is None or at is not None:
            return (loop and builder.loop_names[loop]) == at
        nest = builder.nests[candidate.site.nest]
        # Of a few tiles, the algebra may know which one a team takes without asking for the turn.
        moving = nest.loops.tile_number.symbols if nest.loops.picks_tile(loop) else {loop}
        depends = any(position.symbols & moving for read, _ in candidate.reads for position in read.indices)
        return depends and nest.loops.is_default_site(nest.serial[loop])

    return next(filter(wanted, candidates), None)


def _offer(builder: KernelBuilder, candidates: Iterable[Candidate]) -> list[str]:
    loops = (candidate.site.loop for candidate in reversed(list(candidates)))
    return list(dict.fromkeys(f'at="{builder.loop_names[loop]}"' if loop else "no at=" for loop in loops))


def _offer_per(builder: KernelBuilder, tensor: Buffer, nest: Buffer | None, count: int | None) -> str:
    names = {loop.name: None for built in builder.nests.values() for loop in built.loops.thread_loops}
    fit = (name for name in names if any(_candidates(builder, Scope("shared", name), tensor, nest, count)))
    return listing([*(f'per="{name}"' for name in fit), "no per="])

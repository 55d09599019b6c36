"""Assembles one kernel: the nest of its output, with fused Funcs and staged tensors put in at their sites.

Both are stages: elements of some source, filled at a site, to which the reads under that site are redirected.
Tensors are taken from consumers to producers, so all the reads of one are in place when its turn comes.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import partial

from ...errors import ScheduleError
from ...ir.expr import Access, Buffer
from ...ir.stmt import Body, Declare, Event, MatrixProduct, Section, Team, buffers_of, find, transform
from ...lang.schedule.directives import (
    BufferDirective,
    ComputeAtDirective,
    Directive,
    MmaDirective,
    StageDirective,
    TensorizeDirective,
)
from .builder import KernelBuilder
from .footprint import NoBox, Reads
from .in_place import hold_results
from .insert import position_of_fill, thread_each_if_needed, with_stage
from .makers import Request, Stage, computed_stages, copied_stages
from .moves import Kept, keep_windows
from .operands import roles_in
from .site_choice import places_with_a_box, site_for_copy, site_for_fusion
from .sites import Context, Scope, Site, edit_site, redirect
from .window import Walk

_MOST_STAGES = 100  # in one kernel, of each kind


def assemble(builder: KernelBuilder) -> KernelBuilder:
    """A builder with all of the kernel's stages in its body.

    Only the stages tell how early a loop with kept ones must start, so such a kernel is assembled again.
    """
    repacks = len(builder.repacks)
    for tensor in _tensors(builder):
        if fusion := builder.plan.fusion(tensor):
            _fuse(builder, tensor, fusion)
        _stage_all(builder, tensor)
    if builder.lacking:
        del builder.repacks[repacks:]
        return assemble(builder.restarted())
    causes, body = builder.causes, keep_windows(builder.body, builder.kept, builder.plan.arch)
    if not builder.plan.arch.simd_bytes:
        _check_rings(builder)
        body = hold_results(body, {b for b, by in causes.items() if isinstance(by, ComputeAtDirective) and by.in_place})
    builder.body = transform(body, lambda stmt: (thread_each_if_needed(stmt, causes, builder.plan),))
    return builder


def _tensors(builder: KernelBuilder) -> list[Buffer]:
    """The tensors that the kernel fuses or stages, consumers first."""
    plan, func = builder.plan, builder.top.nest
    nests = plan.nests_of(func, builder.funcs)
    if len(nests) - 1 > _MOST_STAGES:
        raise plan.placements[nests[1]].error(
            f"more than {_MOST_STAGES} Funcs are fused into {func.name}; "
            f"break the chain with on({nests[_MOST_STAGES // 2].name!r}).compute_root()"
        )
    stagings = [staging for staging in plan.stagings if staging.reader in nests]
    if len(stagings) > _MOST_STAGES:
        raise stagings[_MOST_STAGES].directive.error(f"the kernel of {func.name} may have {_MOST_STAGES} stages")
    wanted = {*nests[1:], *(staging.tensor for staging in stagings)}
    return [tensor for tensor in (*reversed(plan.pipeline.definitions), *builder.inputs) if tensor in wanted]


def _fuse(builder: KernelBuilder, func: Buffer, directive: ComputeAtDirective) -> None:
    if found := site_for_fusion(builder, func, directive):
        relayed = any(staging.tensor is func for staging in builder.plan.stagings)
        _insert(builder, found.site, func, directive, partial(computed_stages, builder, directive), relayed)


def _stage_all(builder: KernelBuilder, tensor: Buffer) -> None:
    """Puts in the copies of the tensor: outer stages first, so that inner ones copy from them."""
    chosen = []
    for staging in (staging for staging in builder.plan.stagings if staging.tensor is tensor):
        space = staging.directive.space
        for target, nest in builder.nests.items():
            if nest.loops.definition.buffer is staging.reader:
                found = site_for_copy(builder, staging, target)
                if space == "registers" and builder.plan.arch.simd_bytes:
                    continue  # the C compiler keeps what it has loaded, and a window would only hide its lanes
                rank = (space != "global", found.context.depth, space == "registers")
                chosen.append((rank, found.site, staging))
    chosen.sort(key=lambda choice: choice[0])
    # A register stage with wide reads needs the rows that it reads to start on their boundaries.
    pitch = max((s.directive.vector or 1 for rank, _, s in chosen if rank[2]), default=1)
    for n, (_, site, staging) in enumerate(chosen):
        make = partial(copied_stages, builder, staging, builder.nests[site.nest], pitch)
        relayed = staging.directive.space == "shared" and any(s.nest is site.nest for _, s, _ in chosen[n + 1 :])
        try:
            _insert(builder, site, tensor, staging.directive, make, relayed)
        except ScheduleError:
            # A layout for tensor cores may name lanes, or rest on a repack for them. A CPU then reads the source.
            products = (
                isinstance(each, MmaDirective | TensorizeDirective) for each in builder.plan.loops[staging.reader]
            )
            if not (builder.plan.arch.simd_bytes and any(products)):
                raise


def _insert(
    builder: KernelBuilder,
    site: Site,
    tensor: Buffer,
    directive: BufferDirective,
    make: Callable[[Request], Iterable[Stage]],
    relayed: bool,
) -> None:
    """Puts stages in at the site. One that is `relayed` feeds another, so no instruction reads it."""
    scope = Scope(directive.space, directive.per)

    def change(body: Body, context: Context) -> Body:
        team, outer = context.team_for(scope), context.outer(scope)
        if not (reads := builder.reads(tensor, body, context, scope)):
            return body  # a loop comes twice, to update and to store, and here only a fused Func's threads read
        moving = any(not p.symbols.isdisjoint(builder.top.counters) for read, _ in reads for p in read.indices)
        gathers = isinstance(directive, StageDirective) and directive.gather
        if scope.space == "shared" and builder.loops.untiled and moving and not gathers:
            func = builder.plan.wholes.get(builder.top.nest, builder.top.nest)
            asked = func in builder.plan.pipeline.outputs or func in builder.plan.placements
            name, other = func.name, "" if asked else ", or fuse or inline it too: by default it has its own kernel"
            raise directive.error(f"a block of {name} has no fixed box of outputs; give {name} a tile first{other}")
        if forms := builder.forms:
            _check_sharing(builder, body, tensor, scope, team, directive)
        roles = roles_in(body) if forms and not relayed else {}
        walk = _walk(builder, site, body, tensor)
        if directive.keep:
            _check_keep(builder, site, body, reads, roles, directive)
        for stage in make(Request(reads, outer, team, context.loop, roles, walk)):
            if walk:
                _note_start(builder, site, stage, walk, team)
            body = redirect(body, stage.source, stage.served, stage.zeroed)
            if stage.fill:
                earliest = position_of_fill(body, stage.source, directive)
                prompt = not roles.keys().isdisjoint(stage.served) or bool(
                    roles and scope.space == "registers" and stage.source.space == "global"
                )
                ahead = stage.buffer in builder.rings
                body = with_stage(body, stage.buffer, stage.fill, team, earliest, ahead, prompt)
        return body

    try:
        builder.body = edit_site(builder.body, builder.top, scope, site, builder.holders(tensor), change)
    except NoBox as fault:
        raise directive.error(f"{fault}; {places_with_a_box(builder, tensor, site, directive)}") from None


def _loop_of(builder: KernelBuilder, site: Site) -> tuple[Buffer, str]:
    """The Func and the name of the site's loop, which stay the same when a kernel is assembled again."""
    assert site.loop
    return builder.nests[site.nest].loops.definition.buffer, builder.loop_names[site.loop]


def _walk(builder: KernelBuilder, site: Site, body: Body, tensor: Buffer) -> Walk | None:
    """The site's loop, with the first step in which the tensor is read. Funcs that are fused there may start early."""
    if not site.loop:
        return None
    own, holders = builder.early.get(_loop_of(builder, site), 0), builder.holders(tensor)
    fused = (stmt.computes for stmt in body if isinstance(stmt, Section) and not holders.isdisjoint(stmt.buffers))
    return Walk(site.loop, min([own, *(builder.starts[func] for func in fused if func)]))


def _note_start(builder: KernelBuilder, site: Site, stage: Stage, walk: Walk, team: Team | None) -> None:
    start = builder.starts[stage.buffer] = walk.start(stage.window)
    if stage.window:
        builder.kept[stage.buffer] = Kept(stage.window, start, team, builder.labels_of(stage.buffer))
    if start < 0:
        loop = _loop_of(builder, site)
        builder.lacking[loop] = max(builder.lacking.get(loop, 0), builder.early.get(loop, 0) - start)


def _check_keep(
    builder: KernelBuilder, site: Site, body: Body, reads: Reads, roles: Container[Access], directive: BufferDirective
) -> None:
    if not site.loop:
        raise directive.error(f"{directive.at} is bound to blocks, so it has no steps; keep at a serial loop")
    if builder.nests[site.nest].serial[site.loop].vectorized:
        raise directive.error(f"{directive.at} is vectorized; split it and keep at the outer part, or leave out keep=")
    filled = {stmt.buffer for stmt in body if isinstance(stmt, Declare | Event)}
    for read, _ in reads:
        name = builder.tensor_of(read.buffer).name
        if read in roles:
            raise directive.error(f"tensor cores read {name} in a layout of their own; leave out keep=")
        if read.buffer in filled:
            raise directive.error(
                f"this copies from {builder.held[read.buffer].cause}, which is filled anew in each step of "
                f"{directive.at}; put keep= on that one only, or fill it outside the loop"
            )


def _check_sharing(
    builder: KernelBuilder, body: Body, tensor: Buffer, scope: Scope, team: Team | None, directive: Directive
) -> None:
    holders = builder.holders(tensor)
    for product in find(body, MatrixProduct):
        threads, reads = product.instruction.threads, not holders.isdisjoint(buffers_of(product))
        if reads and (scope.space == "registers" or (team and team.size % threads)):
            raise directive.error(
                f"{tensor.name} feeds an instruction that {threads} threads run together, and that loads its own "
                'registers; keep it in "shared", for the block or per= a loop outside those threads'
            )


def _check_rings(builder: KernelBuilder) -> None:
    lone = [nest.loops for nest in builder.nests.values() if all(var.extent == 1 for var in nest.loops.tiles)]
    for var, directive in builder.pipelined.items():
        once = var.extent == 1 or any(loops.picks_tile(var) for loops in lone)
        if not once and directive not in builder.rings.values():
            raise directive.error(
                f"no shared stage at {var.name} copies from global memory, so there is nothing to fill ahead; "
                f'add one, as in stage(tensor, "shared", at="{var.name}")'
            )

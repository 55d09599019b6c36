"""Makes the stages of one kernel: from the reads at a site, a buffer, what fills it, and what the reads become."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from ...ir import expr as ir
from ...ir.bounds import Predicates, inside, unproven
from ...ir.expr import Access, Buffer, Expr
from ...ir.hardware import MAX_THREADS, VECTOR_BYTES, round_up
from ...ir.index import Var, index
from ...ir.stmt import Section, Team, guarded
from ...ir.text import show_shape
from ...lang.schedule.directives import (
    BufferDirective,
    ComputeAtDirective,
    StageDirective,
    TileDirective,
    VectorizeDirective,
)
from ..nests.loops import Loops
from ..nests.nest import Nest
from ..plan import Plan, Staging
from .builder import KernelBuilder
from .copies import Filler, Mover, corner_aliases, grow
from .derive import derive_layout, operand_box, packs, wants_gather
from .edges import compute_edges, copied_edges, copy_edges, wanted_elements
from .footprint import Box, Reads, Use, footprint, group_copies, group_reads, merged_axis, middle, thinned, wanted
from .fusion import fused_points, unstaged
from .gather import Gathered, gather_fill, gather_reads
from .operands import Role, without_zeros
from .repack import repack_gathered, repack_whole
from .rounding import off_banks, reached, whole_lines, whole_parts, whole_vectors
from .window import Walk, Window, find_window


@dataclass(frozen=True)
class Request:
    """The reads of one tensor under a site, for a stage to serve."""

    reads: Reads
    outer: set[Var]  # the counters that stand still
    team: Team | None
    loop: Var | None  # at whose head the site is
    roles: Mapping[Access, Role]  # of those that an instruction will make from this stage
    walk: Walk | None  # if the site is a loop


@dataclass(frozen=True)
class Stage:
    buffer: Buffer
    source: Buffer
    fill: Section | None  # None where another kernel fills it
    served: Mapping[Access, Expr]
    zeroed: Predicates = ()  # where one of these fails, the buffer holds zero
    window: Window | None = None  # with its axis numbered as the buffer has it


def computed_stages(builder: KernelBuilder, directive: ComputeAtDirective, at: Request) -> Iterator[Stage]:
    """The stages that a fused Func's own nest fills, one for each view of it."""
    for view, uses in group_reads(at.reads, at.outer):
        func, box = view.buffer, _footprint(builder, view.buffer, uses, at)
        definition = builder.funcs[func]
        chained = any(builder.plan.fusion(read.buffer) for read in definition.reads())
        box, edges = copied_edges(definition, view, box, uses, directive.space, chained)
        box, swizzle = operand_box(box, uses, at.roles, may_cut=False)
        window = find_window(box, func.name, at.walk, directive)
        if window and window.shift > 0 and _stores_vectors(builder, func, box, window):
            box, window = window.aligned(box, VECTOR_BYTES // func.dtype.itemsize)
        new = window.new_part(box) if window else box
        part = replace(func, shape=tuple(map(index, new.shape)), space=directive.space)
        loops = builder.make_loops(definition, part, (view, new))
        if at.walk:
            loops.tests[False] += at.walk.started(window)
        held, tails = (box, ()) if at.roles or loops.form else _rounded(builder, new, window, uses, loops)
        target = _buffer(builder, func, directive.space, held.padded, (), at, directive, swizzle)

        element = [loops.values[axis] for axis in definition.axes]
        points = fused_points(definition, view, new, element)
        if chained:
            tails += wanted_elements(view, box, uses, new.placed(element), window.back if window else None)
        if loops.arch.simd_bytes and directive.space == "shared" and not (window and window.back is not None):
            needed = wanted(view, new, uses, element)
            points, tails = replace(points, wanted=needed), tails + needed
        if edges is None:
            edge = compute_edges(builder.plan, builder.funcs, view, new, target, at.team)
        else:  # the nest may put anything there
            edge = copy_edges(edges, box, target, func.name, at.team)
            points, tails = replace(points, computed=()), tails + points.computed
        comment = f"Compute {_elements(new.shape, window)} of {func.name} in {_where(target, at.team)}."
        nest = builder.add_nest(loops, target, replace(points, exists=points.exists + tails), at.team, comment)
        fill = replace(nest, body=corner_aliases(new, f"{func.name}_") + nest.body + edge)
        served = {use.read: _served(builder, use, box, target, False) for use in uses}
        yield Stage(target, func, fill, served, window=window)


def _stores_vectors(builder: KernelBuilder, func: Buffer, box: Box, window: Window) -> bool:
    """Whether the Func's vectors lie along the axis that it walks."""
    vectorized = any(isinstance(directive, VectorizeDirective) for directive in builder.plan.loops[func])
    return vectorized and window.d >= merged_axis(box, func)


def _rounded(
    builder: KernelBuilder, new: Box, window: Window | None, uses: Sequence[Use], loops: Loops
) -> tuple[Box, Predicates]:
    """What a fused Func's buffer has room for, and the tests that it takes from the loops for that reason."""
    if loops.space != "shared":
        return window.whole(new) if window else new, ()
    func, (box, tails) = loops.definition.buffer, whole_parts(new, loops, window.back if window else None)
    loops.tests[False] = [test for test in loops.tests[False] if test not in tails]
    builder.tails.update(tails)
    box = reached(window.whole(box) if window else box, uses, builder.tails)
    if loops.arch.simd_bytes:
        return whole_lines(box, func), tails
    in_vectors = any(loop.vectorized for loop in loops.serial) or any(s.tensor is func for s in builder.plan.stagings)
    return whole_vectors(box, func) if in_vectors else off_banks(box, func, uses), tails


def copied_stages(builder: KernelBuilder, staging: Staging, nest: Nest, pitch: int, at: Request) -> Iterator[Stage]:
    """The stages that a copy fills. `pitch` is what the length of a shared row must be a multiple of."""
    for source in dict.fromkeys(read.buffer for read, _ in at.reads):
        _check_source(builder, staging, source, at.team)
    if staging.directive.space == "global":
        return _repacked(builder, staging.directive, nest, at)
    gathers = staging.directive.gather or wants_gather(staging, nest, at.reads, at.outer, at.roles)
    return (_gathered if gathers else _boxes)(builder, staging, nest, pitch, at)


def _footprint(builder: KernelBuilder, source: Buffer, uses: Sequence[Use], at: Request) -> Box:
    return replace(footprint(uses, at.outer), labels=builder.labels_of(source))


def _check_source(builder: KernelBuilder, staging: Staging, source: Buffer, team: Team | None) -> None:
    directive, name, space = staging.directive, staging.tensor.name, staging.directive.space
    if (source.space, space) == ("registers", "shared"):
        raise directive.error(
            f"{name} is in registers by then, where only one thread sees it; "
            "fill the shared stage at an outer loop and the registers at an inner one"
        )
    if space == "global" and (source.space != "global" or not source.shape or source in builder.held):
        raise directive.error(
            f"only an array in global memory can be repacked, once, and {name} is placed, fused, repacked or "
            "a scalar; keep one of the two"
        )
    owner = builder.held[source].team if source in builder.held and space == "shared" else None
    if owner and not (team and set(owner.vars) <= set(team.vars)):
        per = owner.vars[-1].name
        raise directive.error(f'each {per} has its own copy of {name} by then; add per="{per}" here too')


def _boxes(builder: KernelBuilder, staging: Staging, nest: Nest, pitch: int, at: Request) -> Iterator[Stage]:
    directive, cached = staging.directive, bool(staging.cache_halo) and not builder.plan.arch.simd_bytes
    space, one_each = directive.space, directive.block == "input"
    for view, uses in group_copies(at.reads, at.outer, at.roles):
        source, box = view.buffer, _footprint(builder, view.buffer, uses, at)
        if staging.cache_halo and directive.keep:
            raise staging.cache_halo.error("a stage with no halo has nothing to keep; leave out this or keep=")
        if cached:
            box = middle(box, uses + _first_taps(nest.loops, source, at.outer), at.outer)
        elif space == "shared" and not one_each:
            box = reached(thinned(box, uses), uses, builder.tails)
        if one_each and math.prod(box.shape) > builder.plan.arch.most_threads:
            raise directive.error(_too_many_elements(box.shape, nest.loops, builder.plan))
        box = replace(box, order=builder.order_of(source, directive), pad=directive.pad or 0)
        exact, walk = one_each or cached, at.walk
        if builder.plan.arch.simd_bytes:
            walk = walk if find_window(box, staging.tensor.name, walk, directive) else None  # padding is not kept
            box, vector = whole_lines(box, source), 1
        else:
            box, vector = grow(box, source, directive, may_grow=not exact)
        box, swizzle = (box, 0) if exact or directive.pad is not None else operand_box(box, uses, at.roles, True)
        shape = box.padded if box.panel else box.stored(box.shape)
        if space == "shared" and shape and not box.panel and merged_axis(box, source) == len(shape) - 1:
            shape[-1] = round_up(shape[-1] + box.pad, pitch)
        target = _buffer(builder, source, space, shape, box.order, at, directive, swizzle)
        window = find_window(box, staging.tensor.name, walk, directive)
        new = window.new_part(box) if window else box
        skips = builder.plan.arch.simd_bytes and not (window and window.back is not None)
        filler = Filler(view, new, _mover(builder, target, source, at, directive), uses if skips else ())
        fill = filler.statements(vector, one_path=exact and vector == 1)
        if window and walk:
            if ring := builder.rings.get(target):
                raise directive.error(
                    f"{ring} fills each step's buffer ahead of the last, which leaves nothing to keep; leave out one "
                    "of the two. A ring may still feed a kept Func"
                )
            fill = guarded(walk.started(window), fill)
            window = replace(window, d=box.stored(range(len(shape))).index(window.d))
        comment = f"Copy {_elements(new.shape, window)} of {staging.tensor.name} to {_where(target, at.team)}."
        served = {use.read: _served(builder, use, box, target, cached) for use in uses}
        yield Stage(target, source, Section(comment, corner_aliases(new) + fill), served, window=window)


def _gathered(builder: KernelBuilder, staging: Staging, nest: Nest, pitch: int, at: Request) -> Iterator[Stage]:
    directive, space = staging.directive, staging.directive.space
    if staging.cache_halo:
        raise staging.cache_halo.error("a gathered stage has no halo; leave out this or gather=")
    for stage in gather_reads(at.reads, nest, at.outer, at.roles, directive):
        source, elements = stage.read.buffer, [counter.extent.const for counter in stage.counters]
        if directive.block == "input" and math.prod(elements) > builder.plan.arch.most_threads:
            raise directive.error(_too_many_elements(elements, nest.loops, builder.plan))
        pad, swizzle = directive.pad, 0
        if pad is None and (read := next((read for read in stage.elements if read in at.roles), None)):
            role = replace(role := at.roles[read], operand=without_zeros(role.operand, stage.zeroed))
            pad, swizzle = derive_layout(stage.elements[read], elements, role, source.dtype.itemsize)
        row = elements[-1] + (pad or 0)
        shape = [*elements[:-1], round_up(row, pitch) if space == "shared" else row]
        target = _buffer(builder, source, space, [max(extent, 1) for extent in shape], stage, at, directive, swizzle)
        # No store reads a dead element. To merge zeros with loads that are fetched ahead, a thread would wait for them.
        stored = space == "registers" and bool(nest.loops.form) and at.roles.keys().isdisjoint(stage.elements)
        mover = _mover(builder, target, source, at, directive)
        fill = gather_fill(stage, mover, directive, zeros=not stored) if all(elements) else ()
        comment = f"Gather {_elements(elements)} of {staging.tensor.name} in {_where(target, at.team)}."
        served = {read: target[element] for read, element in stage.elements.items()}
        yield Stage(target, source, Section(comment, fill), served, stage.zeroed)


def _repacked(builder: KernelBuilder, directive: StageDirective, nest: Nest, at: Request) -> Iterator[Stage]:
    source, pad = at.reads[0][0].buffer, directive.pad or 0
    gathers = directive.gather or packs(builder.plan, nest, at.reads, at.roles)
    stages = gather_reads(at.reads, nest, (), at.roles, directive) if gathers else [None]
    for stage in stages:
        name = _packed_name(builder, source)
        if stage:
            repack, served = repack_gathered(name, stage, pad)
        else:
            axes = builder.order_of(source, directive) or tuple(range(len(source.shape)))
            found = [read for read, _ in at.reads]
            repack, served = repack_whole(name, found, axes, pad, builder.labels_of(source))
        builder.repacks.append(repack)
        builder.hold(repack.buffer, source, stage or axes, None, directive)
        yield Stage(repack.buffer, source, None, served, stage.zeroed if stage else ())


def _packed_name(builder: KernelBuilder, source: Buffer) -> str:
    pipeline, repacked = builder.plan.pipeline, (repack.buffer for repack in builder.repacks)
    taken = {buffer.name for buffer in (*pipeline.inputs, *pipeline.definitions, *repacked)}
    earlier = sum(repack.source is source for repack in builder.repacks)  # whose names a twin cannot see
    return next(name for n in count(earlier) if (name := f"{source.name}_packed{n or ''}") not in taken)


def _buffer(
    builder: KernelBuilder,
    source: Buffer,
    space: ir.Space,
    shape: Sequence[int],
    layout: tuple[int, ...] | Gathered,
    at: Request,
    directive: BufferDirective,
    swizzle: int,
) -> Buffer:
    name = f"{builder.tensor_of(source).name}_{'tile' if space == 'shared' else 'window'}"
    buffer = Buffer(name, source.dtype, tuple(map(index, shape)), space, swizzle)
    builder.hold(buffer, source, layout, at.team, directive)
    return buffer


def _mover(builder: KernelBuilder, target: Buffer, source: Buffer, at: Request, directive: StageDirective) -> Mover:
    ring = builder.pipelined.get(at.loop) if at.loop else None
    if ring and target.space == "shared" and source.space not in ("shared", "registers"):
        builder.rings[target] = ring
    ahead = target in builder.rings
    engine = directive.copy or ("async" if ahead else "plain")
    one_each = directive.block == "input"
    return Mover(target, builder.variant, builder.plan.arch, engine, one_each, at.team, ahead)


def _first_taps(loops: Loops, source: Buffer, outer: set[Var]) -> list[Use]:
    """The nest's reads in the first step of its reduction, which its loops no longer show after a slide."""
    values = loops.values | dict.fromkeys(loops.definition.reduced, index(0))
    own = (read for read in loops.definition.reads() if read.buffer is source)
    reads = [(read.buffer[[p.substitute(values) for p in read.indices]], tuple(loops.tests[False])) for read in own]
    return [use for _, uses in group_reads(reads, outer) for use in uses]


def _served(builder: KernelBuilder, use: Use, box: Box, target: Buffer, cached: bool) -> Expr:
    """The read from the stage, or, where the stage does not hold its element, from the source."""
    positions = box.place_of(use)
    tests = use.unfolded
    if cached:
        tests += tuple(test for position, n in zip(positions, box.shape) for test in inside(position, n))
    tests, element = unproven(tests), target[box.placed(positions)]
    return ir.branch(tests, element, unstaged(builder.plan, builder.funcs, use.read)) if tests else element


def _elements(shape: Sequence[int], window: Window | None = None) -> str:
    noun = "new element" if window else "element"
    return f"one {noun}" if math.prod(shape) == 1 else f"{show_shape(n for n in shape if n != 1)} {noun}s"


def _where(buffer: Buffer, team: Team | None) -> str:
    if buffer.space == "registers":
        return "registers"
    return f"shared memory, for each {team.vars[-1].name}" if team and team.count > 1 else "shared memory"


def _too_many_elements(shape: Sequence[int], loops: Loops, plan: Plan) -> str:
    tiles = (each for each in plan.loops[loops.definition.buffer] if isinstance(each, TileDirective))
    asked = {name: size for each in tiles for name, size in each.sizes}
    tile = {axis.name: asked[axis.name] for axis in loops.definition.axes if asked.get(axis.name, 1) > 1}
    elements, start = [extent for extent in shape if extent > 1], show_shape(tile.values())
    way_out = 'use a smaller tile, or leave out block="input"'
    if len(elements) == len(tile):
        halos = {name: extent - size for (name, size), extent in zip(tile.items(), elements)}
        tile = {name: min(size, MAX_THREADS) for name, size in tile.items()}
        while math.prod(tile[name] + halos[name] for name in tile) > MAX_THREADS and max(tile.values()) > 0:
            tile[max(tile, key=tile.__getitem__)] -= 1
        if min(tile.values()) > 0:
            way_out = f"use tile({', '.join(f'{name}={size}' for name, size in tile.items())})"
    what = f"a {start} tile plus its halo" if tile else "the box"
    needs = f"{show_shape(shape)} = {math.prod(shape)} threads"
    return f"{what} needs {needs}; {plan.arch} allows {MAX_THREADS}; {way_out}"

"""Makes the stages of one kernel: from the reads at a site, a buffer, what fills it, and what the reads become."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..algorithm.pipeline import Definition
from ..hardware import MAX_THREADS
from ..ir import expr as ir
from ..ir.bounds import Tests, inside, unproven
from ..ir.expr import Access, Buffer, Expr
from ..ir.index import Var, index
from ..ir.program import Repack, Staged
from ..ir.stmt import Section, Team
from ..ir.text import show_shape
from ..schedule.directive import Directive
from .copies import Filler, Mover, corner_aliases, grow, merged_axis
from .derive import derive_layout, operand_box, packed_tensors, packs, wants_gather
from .footprint import Box, Use, View, footprint, group_reads, middle, thinned
from .fusion import edge_cells, fused_points, unstaged
from .gather import gather_fill, gather_reads
from .loops import Loops
from .matrix_loops import MatrixLoops
from .mma import Form
from .nest import Nest, Points, build_nest
from .operands import Role, without_zeros
from .plan import Plan, Staging
from .repack import repack_gathered, repack_whole
from .variant import Variant


@dataclass(frozen=True)
class Reads:
    """The reads of one tensor under a site, with the tests that hold at each."""

    reads: list[tuple[Access, Tests]]
    outer: set[Var]  # the counters that stand still
    team: Team | None
    loop: Var | None  # at whose head the site is
    roles: Mapping[Access, Role]  # of those that an instruction will make from this stage


@dataclass(frozen=True)
class Stage:
    buffer: Buffer
    source: Buffer
    fill: Section | None  # None where another kernel fills it
    served: Mapping[Access, Expr]
    zeroed: Tests = ()  # where one of these fails, the buffer holds zero


@dataclass(frozen=True)
class _Held:
    """What a stage's buffer holds, and for whom."""

    tensor: Buffer
    axes: tuple[int, ...]  # the numbers that `order=` knows its axes by
    team: Team | None


class Maker:
    def __init__(
        self,
        plan: Plan,
        funcs: Mapping[Buffer, Definition],
        inputs: Mapping[Buffer, Buffer],
        repacks: list[Repack],
        variant: Variant,
    ) -> None:
        self.plan, self.funcs, self.inputs, self.repacks, self.variant = plan, funcs, inputs, repacks, variant
        self.nests: dict[Buffer, Nest] = {}  # by the buffer that each computes
        self.loop_names: dict[Var, str] = {}
        self.causes: dict[Buffer, Directive] = {}
        self.rings: dict[Buffer, Directive] = {}
        self._pipelined: dict[Var, Directive] = {}
        self._held: dict[Buffer, _Held] = {}

    def holders(self, tensor: Buffer) -> set[Buffer]:
        """The tensor as the kernel reads it, and its stages."""
        tensor = self.inputs.get(tensor, tensor)
        return {tensor, *(buffer for buffer, held in self._held.items() if held.tensor is tensor)}

    @property
    def staged(self) -> tuple[Staged, ...]:
        numbers = {id(directive): n for n, directive in enumerate(self.plan.schedule._directives)}
        return tuple(Staged(b, held.tensor, numbers[id(self.causes[b])]) for b, held in self._held.items())

    @property
    def forms(self) -> dict[Var, Form]:
        """The tensor-core instructions, by their k."""
        return {form.term: form for nest in self.nests.values() if (form := nest.loops.form)}

    def loops(self, definition: Definition, target: Buffer, part: tuple[View, Box] | None = None) -> Loops:
        """`part` is what `target` holds of a fused Func."""
        func, loops = definition.buffer, MatrixLoops(definition, target.shape, target.space, self.plan.arch)
        loops.packed = packed_tensors(self.plan, definition)
        loops.reordered = {s.tensor.name for s in self.plan.stagings if s.directive.option("order")}
        loops.coordinates = part and (lambda cell: fused_points(definition, *part, cell).coordinates)
        for directive in self.plan.loops[func]:
            loops.apply(directive)
        places = {directive.option("at") for directive in (*self.plan.aimed_at(func), *self.plan.placements.values())}
        loops.finish(places | {directive.arguments[0] for directive in self.plan.rings[func]})
        for directive in self.plan.rings[func]:
            var = loops.find(directive.arguments[0], directive).var
            if self._pipelined.setdefault(var, directive) != directive:
                raise directive.error(f"{var.name} already has {self._pipelined[var]}; keep one of the two")
        return loops

    def check_rings(self) -> None:
        lone = [nest.loops for nest in self.nests.values() if all(var.extent == 1 for var in nest.loops.tiles)]
        for var, directive in self._pipelined.items():
            once = var.extent == 1 or any(var in loops.tile_number.symbols for loops in lone)
            if not once and directive not in self.rings.values():
                raise directive.error(
                    f"no shared stage at {var.name} copies from global memory, so there is nothing to fill ahead; "
                    f'add one, as in stage(tensor, "shared", at="{var.name}")'
                )

    def nest(self, loops: Loops, target: Buffer, points: Points, team: Team | None, comment: str) -> Section:
        if loops.form and team and team.size % (threads := loops.form.instruction.threads):
            raise loops.form.directive.error(
                f"the instruction takes {threads} threads, and each {team.vars[-1].name} has {team.size}; "
                "leave out per=, or give it a multiple of that"
            )
        nest = self.nests[target] = build_nest(loops, target, points, team, self.variant)
        self.loop_names |= nest.names
        return Section(comment, nest.body, target, team)

    def computed(self, directive: Directive, at: Reads) -> Iterator[Stage]:
        for view, uses in group_reads(at.reads, at.outer):
            func, box = view.buffer, footprint(uses, at.outer)
            box, swizzle = operand_box(box, uses, at.roles, directive)
            target = self._buffer(func, directive.space, box.padded, (), at, directive, swizzle)
            loops = self.loops(
                definition := self.funcs[func], replace(target, shape=tuple(map(index, box.shape))), (view, box)
            )
            points = fused_points(definition, view, box, [loops.values[axis] for axis in definition.axes])
            comment = f"Compute {_cells(box.shape)} of {func.name} in {_where(target, at.team)}."
            nest = self.nest(loops, target, points, at.team, comment)
            edge = edge_cells(self.plan, self.funcs, view, box, target, at.team)
            fill = replace(nest, body=corner_aliases(box, f"{func.name}_") + nest.body + edge)
            yield Stage(target, func, fill, {use.read: self._served(use, box, target, False) for use in uses})

    def copied(self, staging: Staging, nest: Buffer, pitch: int, at: Reads) -> Iterator[Stage]:
        """`pitch` is what the length of a shared row must be a multiple of."""
        for source in dict.fromkeys(read.buffer for read, _ in at.reads):
            self._check_source(staging, source, at.team)
        if staging.directive.space == "global":
            return self._repacked(staging.directive, self.nests[nest], at)
        gathers = staging.directive.option("gather") or wants_gather(
            staging, self.nests[nest], at.reads, at.outer, at.roles
        )
        return (self._gathered if gathers else self._boxes)(staging, self.nests[nest], pitch, at)

    def _check_source(self, staging: Staging, source: Buffer, team: Team | None) -> None:
        directive, name, space = staging.directive, staging.tensor.name, staging.directive.space
        if (source.space, space) == ("registers", "shared"):
            raise directive.error(
                f"{name} is in registers by then, where only one thread sees it; "
                "fill the shared stage at an outer loop and the registers at an inner one"
            )
        if space == "global" and (source.space != "global" or not source.shape or source in self._held):
            raise directive.error(
                f"only an array in global memory can be repacked, once, and {name} is placed, fused, repacked or "
                "a scalar; keep one of the two"
            )
        owner = self._held[source].team if source in self._held and space == "shared" else None
        if owner and not (team and set(owner.vars) <= set(team.vars)):
            per = owner.vars[-1].name
            raise directive.error(f'each {per} has its own copy of {name} by then; add per="{per}" here too')

    def _boxes(self, staging: Staging, nest: Nest, pitch: int, at: Reads) -> Iterator[Stage]:
        directive, cached = staging.directive, staging.cache_halo is not None
        space, one_each = directive.space, directive.option("block") == "input"
        for view, uses in group_reads(at.reads, at.outer):
            source, box = view.buffer, footprint(uses, at.outer)
            if cached:
                box = middle(box, uses + self._first_taps(nest.loops, source, at.outer), at.outer)
            elif space == "shared" and not one_each:
                box = thinned(box, uses)
            if one_each and math.prod(box.shape) > MAX_THREADS:
                raise directive.error(_too_many_cells(box, nest.loops, self.plan))
            box = replace(box, order=self._order(source, directive), pad=directive.option("pad") or 0)
            exact = one_each or cached
            box, vector = grow(box, source, directive, may_grow=not exact)
            box, swizzle = (box, 0) if exact else operand_box(box, uses, at.roles, directive)
            shape = box.stored(box.shape)
            if space == "shared" and shape and merged_axis(box, source) == len(shape) - 1:
                shape[-1] = -(-(shape[-1] + box.pad) // pitch) * pitch
            target = self._buffer(source, space, shape, box.order, at, directive, swizzle)
            fill = Filler(view, box, self._mover(target, source, at, directive)).statements(
                vector, exact and vector == 1
            )
            comment = f"Copy {_cells(box.shape)} of {staging.tensor.name} to {_where(target, at.team)}."
            served = {use.read: self._served(use, box, target, cached) for use in uses}
            yield Stage(target, source, Section(comment, corner_aliases(box) + fill), served)

    def _gathered(self, staging: Staging, nest: Nest, pitch: int, at: Reads) -> Iterator[Stage]:
        directive, space = staging.directive, staging.directive.space
        if staging.cache_halo:
            raise staging.cache_halo.error("a gathered stage has no halo; leave out this or gather=")
        for stage in gather_reads(at.reads, nest, at.outer, at.roles, directive):
            source, cells = stage.read.buffer, [counter.extent.const for counter in stage.counters]
            if directive.option("block") == "input" and math.prod(cells) > MAX_THREADS:
                raise directive.error(_too_many_cells(Box((), tuple(cells), ()), nest.loops, self.plan))
            pad, swizzle = directive.option("pad"), 0
            if pad is None and (read := next((read for read in stage.cells if read in at.roles), None)):
                role = replace(role := at.roles[read], operand=without_zeros(role.operand, stage.zeroed))
                pad, swizzle = derive_layout(stage.cells[read], cells, role, source.dtype.itemsize)
            row = cells[-1] + (pad or 0)
            shape = [*cells[:-1], -(-row // pitch) * pitch if space == "shared" else row]
            target = self._buffer(source, space, [max(extent, 1) for extent in shape], None, at, directive, swizzle)
            fill = gather_fill(stage, self._mover(target, source, at, directive), directive) if all(cells) else ()
            comment = f"Gather {_cells(cells)} of {staging.tensor.name} in {_where(target, at.team)}."
            served = {read: target[cell] for read, cell in stage.cells.items()}
            yield Stage(target, source, Section(comment, fill), served, stage.zeroed)

    def _repacked(self, directive: Directive, nest: Nest, at: Reads) -> Iterator[Stage]:
        source, pad = at.reads[0][0].buffer, directive.option("pad") or 0
        gathers = directive.option("gather") or packs(self.plan, nest, at.reads, at.roles)
        stages = gather_reads(at.reads, nest, (), at.roles, directive) if gathers else [None]
        for stage in stages:
            taken = {b.name for b in (*self.inputs, *self.plan.pipeline.definitions, *(r.buffer for r in self.repacks))}
            names = (f"{source.name}_packed{n or ''}" for n in range(len(taken) + 1))
            name = next(name for name in names if name not in taken)
            if stage:
                repack, served = repack_gathered(name, stage, pad)
                axes = tuple(range(len(repack.axes)))
            else:
                axes = self._order(source, directive) or tuple(range(len(source.shape)))
                repack, served = repack_whole(name, [read for read, _ in at.reads], axes, pad)
            self.repacks.append(repack)
            self._held[repack.buffer], self.causes[repack.buffer] = _Held(source, axes, None), directive
            yield Stage(repack.buffer, source, None, served, stage.zeroed if stage else ())

    def _axes(self, buffer: Buffer) -> tuple[int, ...]:
        return self._held[buffer].axes if buffer in self._held else tuple(range(len(buffer.shape)))

    def _order(self, source: Buffer, directive: Directive) -> tuple[int, ...]:
        """`order=` counts the tensor's axes, which an earlier stage may have permuted."""
        order, axes = directive.option("order"), self._axes(source)
        if order is not None and len(order) != len(axes):
            raise directive.error(f"order= has {len(order)} numbers, and {source.name} has {len(axes)} axes")
        return tuple(map(axes.index, order or ()))

    def _buffer(
        self,
        source: Buffer,
        space: ir.Space,
        shape: Sequence[int],
        order: tuple[int, ...] | None,
        at: Reads,
        directive: Directive,
        swizzle: int,
    ) -> Buffer:
        """`order` is None for a gather, whose axes are its own."""
        tensor = self._held[source].tensor if source in self._held else source
        name = f"{tensor.name}_{'tile' if space == 'shared' else 'window'}"
        buffer, axes = Buffer(name, source.dtype, tuple(map(index, shape)), space, swizzle), self._axes(source)
        axes = tuple(range(len(shape))) if order is None else tuple(axes[d] for d in order) or axes
        self._held[buffer], self.causes[buffer] = _Held(tensor, axes, at.team), directive
        return buffer

    def _mover(self, target: Buffer, source: Buffer, at: Reads, directive: Directive) -> Mover:
        if at.loop in self._pipelined and target.space == "shared" and source.space not in ("shared", "registers"):
            self.rings[target] = self._pipelined[at.loop]
        engine = directive.option("copy") or ("async" if target in self.rings else "plain")
        one_each = directive.option("block") == "input"
        return Mover(target, self.variant, self.plan.arch, engine, one_each, at.team, target in self.rings)

    def _first_taps(self, loops: Loops, source: Buffer, outer: set[Var]) -> list[Use]:
        """The nest's reads in the first step of its reduction, which its loops no longer show after a slide."""
        values = loops.values | dict.fromkeys(loops.definition.reduced, index(0))
        own = (read for read in loops.definition.reads() if read.buffer is source)
        reads = [(read.buffer[[p.substitute(values) for p in read.indices]], tuple(loops.tests[False])) for read in own]
        return [use for _, uses in group_reads(reads, outer) for use in uses]

    def _served(self, use: Use, box: Box, target: Buffer, cached: bool) -> Expr:
        """The read from the stage, or, where the stage does not hold its cell, from the source."""
        positions = box.place_of(use)
        tests = use.unfolded
        if cached:
            tests += tuple(test for position, n in zip(positions, box.shape) for test in inside(position, n))
        tests, cell = unproven(tests), target[box.stored(positions)]
        return ir.branch(tests, cell, unstaged(self.plan, self.funcs, use.read)) if tests else cell


def _cells(shape: Sequence[int]) -> str:
    return "one cell" if math.prod(shape) == 1 else f"{show_shape(shape)} cells"


def _where(buffer: Buffer, team: Team | None) -> str:
    if buffer.space == "registers":
        return "registers"
    return f"shared memory, for each {team.vars[-1].name}" if team else "shared memory"


def _too_many_cells(box: Box, loops: Loops, plan: Plan) -> str:
    asked = dict(option for d in plan.loops[loops.definition.buffer] if d.name == "tile" for option in d.options)
    tile = {axis.name: asked[axis.name] for axis in loops.definition.axes if asked.get(axis.name, 1) > 1}
    cells, start = [extent for extent in box.shape if extent > 1], show_shape(tile.values())
    way_out = 'use a smaller tile, or leave out block="input"'
    if len(cells) == len(tile):
        halos = {name: extent - size for (name, size), extent in zip(tile.items(), cells)}
        tile = {name: min(size, MAX_THREADS) for name, size in tile.items()}
        while math.prod(tile[name] + halos[name] for name in tile) > MAX_THREADS and max(tile.values()) > 0:
            tile[max(tile, key=tile.__getitem__)] -= 1
        if min(tile.values()) > 0:
            way_out = f"use tile({', '.join(f'{name}={size}' for name, size in tile.items())})"
    what = f"a {start} tile plus its halo" if tile else "the box"
    needs = f"{show_shape(box.shape)} = {math.prod(box.shape)} threads"
    return f"{what} needs {needs}; {plan.arch} allows {MAX_THREADS}; {way_out}"

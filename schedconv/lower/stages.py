"""Assembles one kernel: the nest of its output, with fused Funcs and staged tensors put in at their sites.

Both are stages: a box of some source, filled at a site, to which the reads under that site are redirected.
Tensors are taken from consumers to producers, so all the reads of one are in place when its turn comes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..algorithm.pipeline import Definition
from ..errors import listing
from ..hardware import MAX_THREADS
from ..ir import expr as ir
from ..ir.bounds import Tests, inside, unproven
from ..ir.expr import Access, Buffer, Expr
from ..ir.index import Var, index
from ..ir.stmt import Body, Section, transform
from ..ir.text import show_shape
from ..schedule.directive import Directive
from .copies import Filler, corner_aliases, grow, merged_axis
from .footprint import Box, Use, View, footprint, group_reads, middle
from .fusion import edge_cells, fused_points, unstaged
from .insert import position_of_fill, thread_each_if_needed, with_stage
from .loops import Loops, is_slice
from .nest import Points, build_nest
from .plan import Plan, Staging
from .sites import Context, Site, edit_site, find_sites, reads_in, redirect
from .variant import Variant

# From the reads of one view: the box to hold, the buffer that holds it, and the statements that fill it.
MakeStage = Callable[[View, list[Use], set[Var]], tuple[Box, Buffer, Section]]


class Assembly:
    def __init__(
        self,
        plan: Plan,
        funcs: Mapping[Buffer, Definition],
        inputs: Mapping[Buffer, Buffer],
        variant: Variant,
    ) -> None:
        self.plan, self.funcs, self.inputs, self.variant = plan, funcs, inputs, variant
        self.nests: dict[Buffer, Loops] = {}  # by the buffer that each computes
        self.loop_names: dict[Var, str] = {}
        self.tensors: dict[Buffer, Buffer] = {}  # what each stage holds part of
        self.causes: dict[Buffer, Directive] = {}

    def kernel(self, func: Buffer) -> tuple[Body, tuple[Var, ...]]:
        """The statements, and the loops bound to blocks."""
        loops = self._loops(self.funcs[func], func)
        points = Points(tuple(loops.values[axis] for axis in loops.definition.axes))
        blocks = tuple(loop.var for loop in loops.block_loops)
        self.top = Context(func, blocks)
        self.body: Body = (self._nest(loops, func, points, f"Compute {func.name}."),)
        for tensor in (*reversed(self.plan.pipeline.definitions), *self.inputs):
            if self.plan.placement(tensor) == "compute_at" and self._reads(self.body, (), "shared", tensor):
                self._fuse(tensor, self.plan.placements[tensor])
            self._stage_all(tensor)
        return self.body, blocks

    def _loops(self, definition: Definition, target: Buffer) -> Loops:
        loops = Loops(definition, target.shape, target.space, self.plan.arch)
        directives = [*self.plan.aimed_at(definition.buffer), *self.plan.placements.values()]
        for directive in self.plan.loops[definition.buffer]:
            loops.apply(directive)
        loops.finish({directive.option("at") for directive in directives})
        return loops

    def _nest(self, loops: Loops, target: Buffer, points: Points, comment: str) -> Section:
        body, names = build_nest(loops, target, points, self.variant)
        self.nests[target] = loops
        self.loop_names |= names
        return Section(comment, body, target)

    def _reads(self, body: Body, facts: Tests, space: str, tensor: Buffer) -> list[tuple[Access, Tests]]:
        tensor = self.inputs.get(tensor, tensor)
        return [use for use in reads_in(body, facts, space) if self.tensors.get(use[0].buffer, use[0].buffer) is tensor]

    def _sites(self, space: str, tensor: Buffer) -> list[tuple[Site, list[Access], int]]:
        """The sites that have reads of the tensor under them, with those reads and the site's depth."""
        found = find_sites(self.body, self.top, space, self.loop_names)
        sites = [(site, [r for r, _ in self._reads(body, (), space, tensor)], at.depth) for site, body, at in found]
        return [site for site in sites if site[1]]

    def _choose(self, sites: list[tuple[Site, list[Access], int]], at: str | None) -> tuple[Site, int] | None:
        """The innermost site of that name; by default, a slice that the reads depend on, or a nest's start."""

        def wanted(loop: Var | None, reads: list[Access]) -> bool:
            if loop is None or at is not None:
                return (loop and self.loop_names[loop]) == at
            return is_slice(loop.name) and any(loop in p.symbols for read in reads for p in read.indices)

        return next(((site, depth) for site, reads, depth in reversed(sites) if wanted(site.loop, reads)), None)

    def _offer(self, sites: list[tuple[Site, list[Access], int]]) -> str:
        names = (f'at="{self.loop_names[site.loop]}"' if site.loop else "no at=" for site, _, _ in sites)
        return listing(dict.fromkeys(names))

    def _fuse(self, func: Buffer, directive: Directive) -> None:
        space, at = directive.arguments[0], directive.option("at")
        count = len(self._reads(self.body, (), "shared", func))
        sites = [site for site in self._sites(space, func) if len(site[1]) == count]
        if not sites:
            raise directive.error(
                f'{func.name} is read by the threads of several Funcs, and registers belong to one; use "shared"'
            )
        if not (chosen := self._choose(sites, at)):
            raise directive.error(
                f"no serial loop {at!r} encloses every read of {func.name}; the choices are {self._offer(sites)}"
            )
        self._insert(chosen[0], space, func, directive, partial(self._computed, directive), cached=False)

    def _computed(
        self, directive: Directive, view: View, uses: list[Use], outer: set[Var]
    ) -> tuple[Box, Buffer, Section]:
        box, definition = footprint(uses, outer, directive), self.funcs[view.buffer]
        target = self._buffer(view.buffer, directive.arguments[0], box.shape)
        loops = self._loops(definition, target)
        points = fused_points(definition, view, box, [loops.values[axis] for axis in definition.axes])
        comment = f"Compute {show_shape(box.shape)} cells of {view.buffer.name} in {_where(target)}."
        nest = self._nest(loops, target, points, comment)
        edge = edge_cells(self.plan, self.funcs, view, box, target)
        return box, target, replace(nest, body=corner_aliases(box, f"{view.buffer.name}_") + nest.body + edge)

    def _stage_all(self, tensor: Buffer) -> None:
        """Outer stages first, so that inner ones copy from them."""
        chosen = []
        for staging in (staging for staging in self.plan.stagings if staging.tensor is tensor):
            directive = staging.directive
            space, at = directive.arguments[1], directive.option("at")
            for nest, loops in self.nests.items():
                if loops.definition.buffer is staging.reader:
                    if at is not None:
                        loops.find(at, directive)
                    sites = [site for site in self._sites(space, tensor) if site[0].nest is nest]
                    if not (found := self._choose(sites, at)):
                        raise directive.error(self._unread(staging, sites))
                    chosen.append((found[1], space == "registers", found[0], staging))
        chosen.sort(key=lambda choice: choice[:2])
        # A register stage with wide reads needs the rows that it reads to start on their boundaries.
        pitch = max((s.directive.option("vector") or 1 for _, registers, _, s in chosen if registers), default=1)
        for _, _, site, staging in chosen:
            make = partial(self._copied, staging, site, pitch)
            space = staging.directive.arguments[1]
            self._insert(site, space, tensor, staging.directive, make, cached=staging.cache_halo is not None)

    def _unread(self, staging: Staging, sites: list[tuple[Site, list[Access], int]]) -> str:
        reader, tensor = staging.reader.name, staging.tensor.name
        if sites:
            return f"{reader} does not read {tensor} in that loop; the choices are {self._offer(sites)}"
        readers = [f.name for f, d in self.funcs.items() if any(read.buffer.name == tensor for read in d.reads())]
        if not readers and staging.tensor in self.plan.pipeline.definitions and staging.tensor is not self.top.nest:
            return f"{tensor} is inlined, so there is nothing to copy; use on({tensor!r}).compute_at(...)"
        return f"{reader} does not itself read {tensor}; aim the stage with on(func) at a reader: {listing(readers)}"

    def _copied(
        self, staging: Staging, site: Site, pitch: int, view: View, uses: list[Use], outer: set[Var]
    ) -> tuple[Box, Buffer, Section]:
        directive, source = staging.directive, view.buffer
        space, one_each = directive.arguments[1], directive.option("block") == "input"
        if (source.space, space) == ("registers", "shared"):
            raise directive.error(
                f"{staging.tensor.name} is in registers by then, where only one thread sees it; "
                "fill the shared stage at an outer loop and the registers at an inner one"
            )
        box = footprint(uses, outer, directive)
        if staging.cache_halo:
            box = middle(box, uses + self._first_taps(self.nests[site.nest], staging.tensor, outer), outer)
        if one_each and math.prod(box.shape) > MAX_THREADS:
            raise directive.error(_too_many_cells(box, self.nests[site.nest], self.plan))
        exact = one_each or staging.cache_halo is not None
        box, vector = grow(box, source, directive, may_grow=not exact)
        shape = box.shape
        if space == "shared" and shape and merged_axis(box, source) == len(shape) - 1:
            shape = (*shape[:-1], -(-shape[-1] // pitch) * pitch)
        target = self._buffer(source, space, shape)
        filler = Filler(view, box, target, self.variant, self.plan.arch, directive.option("copy") or "plain", one_each)
        fill = filler.statements(vector, one_path=exact and vector == 1)
        comment = f"Copy {show_shape(box.shape)} cells of {staging.tensor.name} to {_where(target)}."
        return box, target, Section(comment, corner_aliases(box) + fill)

    def _first_taps(self, loops: Loops, tensor: Buffer, outer: set[Var]) -> list[Use]:
        """The nest's reads in the first step of its reduction, which its loops no longer show after a slide."""
        values = loops.values | dict.fromkeys(loops.definition.reduced, index(0))
        own = (read for read in loops.definition.reads() if read.buffer is self.inputs.get(tensor, tensor))
        reads = [(read.buffer[[p.substitute(values) for p in read.indices]], tuple(loops.tests[False])) for read in own]
        return [use for _, uses in group_reads(reads, outer) for use in uses]

    def _buffer(self, source: Buffer, space: ir.Space, shape: tuple[int, ...]) -> Buffer:
        tensor = self.tensors.get(source, source)
        name = f"{tensor.name}_{'tile' if space == 'shared' else 'window'}"
        buffer = Buffer(name, source.dtype, tuple(map(index, shape)), space)
        self.tensors[buffer] = tensor
        return buffer

    def _insert(
        self, site: Site, space: str, tensor: Buffer, directive: Directive, make: MakeStage, cached: bool
    ) -> None:
        def change(body: Body, context: Context) -> Body:
            outer = context.outer(space)
            for view, uses in group_reads(self._reads(body, context.facts, space, tensor), outer):
                filled = position_of_fill(body, view.buffer, directive)
                if space == "shared" and self.nests[self.top.nest].untiled and _depends_on(uses, self.top.counters):
                    name = self.top.nest.name
                    raise directive.error(f"a block of {name} has no fixed box of outputs; give {name} a tile first")
                box, target, fill = make(view, uses, outer)
                self.causes[target] = directive
                body = redirect(body, {use.read: self._served(use, box, target, cached) for use in uses})
                body = with_stage(body, target, fill, filled)
            return body

        body = edit_site(self.body, self.top, space, site, change)
        self.body = transform(body, lambda stmt: (thread_each_if_needed(stmt, directive, self.plan),))

    def _served(self, use: Use, box: Box, target: Buffer, cached: bool) -> Expr:
        """The read from the stage, or, where the stage does not hold its cell, from the source."""
        cell = target[[position - base for position, base in zip(use.coordinates, box.base)]]
        tests = use.unfolded
        if cached:
            tests += tuple(test for position, n in zip(cell.indices, box.shape) for test in inside(position, n))
        tests = unproven(tests)
        return ir.branch(tests, cell, unstaged(self.plan, self.funcs, use.read)) if tests else cell


def _depends_on(uses: list[Use], counters: tuple[Var, ...]) -> bool:
    return any(not position.symbols.isdisjoint(counters) for use in uses for position in use.coordinates)


def _where(buffer: Buffer) -> str:
    return "shared memory" if buffer.space == "shared" else "registers"


def _too_many_cells(box: Box, loops: Loops, plan: Plan) -> str:
    asked = dict(option for d in plan.loops[loops.definition.buffer] if d.name == "tile" for option in d.options)
    tile = {axis.name: asked[axis.name] for axis in loops.definition.axes if asked.get(axis.name, 1) > 1}
    cells, start = [extent for extent in box.shape if extent > 1], show_shape(tile.values())
    way_out = 'use a smaller tile, or leave out block="input"'
    if len(cells) == len(tile):
        halos = {name: extent - size for (name, size), extent in zip(tile.items(), cells)}
        while math.prod(tile[name] + halos[name] for name in tile) > MAX_THREADS and max(tile.values()) > 0:
            tile[max(tile, key=tile.__getitem__)] -= 1
        if min(tile.values()) > 0:
            way_out = f"use tile({', '.join(f'{name}={size}' for name, size in tile.items())})"
    what = f"a {start} tile plus its halo" if tile else "the box"
    needs = f"{show_shape(box.shape)} = {math.prod(box.shape)} threads"
    return f"{what} needs {needs}; {plan.arch} allows {MAX_THREADS}; {way_out}"

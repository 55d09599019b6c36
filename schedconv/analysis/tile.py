"""Follows one block through the lowered program: which thread stores each output, and which elements it loads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..codegen.variants import Variants
from ..errors import ArgumentError, listing
from ..ir.expr import Buffer
from ..ir.index import Index, Size, Var, index
from ..ir.program import Launch, Program
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import elements_of, shape_of
from ..lang.schedule.schedule import Schedule
from ..lower.plan import make_plan
from .access_count import TreeWalk, Visit
from .classes import Difference
from .cost_tree import Bulk, CostTree, Part

Box: TypeAlias = Sequence[tuple[int, int]]  # the first and the last element on each axis
Plane: TypeAlias = tuple[int | None, int | None]  # the axes that are drawn down and across

_MOST_VISITS = 1 << 16
_MOST_ELEMENTS = 1 << 22
_FAR = 64  # a step in the outputs that moves any read which depends on them
_MARGIN = 16  # elements past those needed, within which a copy's extra ones are shown


@dataclass(frozen=True)
class Reads:
    """A window on a tensor, seen along its other axes. The masks and boxes are in the two drawn ones."""

    name: str
    plane: Plane
    extents: Sequence[int]  # of what is needed, on all axes
    window: Box
    array: Box
    needed: Box
    middle: Box  # all that is not halo
    by_thread: Box  # what the tile's `chosen` thread needs
    staged: NDArray[np.bool_]  # copied to shared memory
    direct: NDArray[np.bool_]  # loaded by the threads that use them


@dataclass(frozen=True)
class Tile:
    name: str
    block: int
    axes: tuple[str, str]
    plane: Plane
    box: Box  # of the block's outputs, on all axes
    threads: NDArray[Any]  # the one that stores each element, or -1
    outputs: int  # of the block, on all axes
    launched: int
    chosen: int
    reads: Reads | None

    @property
    def window(self) -> Box:
        return project(self.box, self.plane)


def trace_tile(variants: Variants, sizes: Mapping[Size, int], tensor: str | None, block: int) -> Tile:
    program, pipeline = (variants := storing_at_once(variants)).program(variants.plain_call(sizes)), variants.pipeline
    tree, source = _choose(program, pipeline, sizes, tensor)
    return trace_block(tree, Reach(program, pipeline, tree.launch, sizes, source), block)


def trace_block(tree: CostTree, reach: Reach, block: int) -> Tile:
    launch, grid, source = tree.launch, [var.extent.const for var in tree.blocks], reach.source
    if (
        isinstance(block, bool)
        or not isinstance(block, int | np.integer)
        or not -math.prod(grid) <= block < math.prod(grid)
    ):
        raise ArgumentError(
            f"block= must be a whole number below {math.prod(grid)}, the blocks there are, not {block!r}"
        )
    block = int(block) % math.prod(grid)
    place = [block // math.prod(grid[:d]) % grid[d] for d in range(3)]
    shape = shape_of(launch.output, reach.sizes)
    if not (stores := list(_elements(tree, place, launch.output, shape, "store", range(len(shape))))):
        raise ArgumentError(f"block {block} lies wholly past the end of {launch.output.name}; draw an earlier one")
    elements, threads = (np.concatenate(parts, axis=-1) for parts in zip(*((at, by) for at, by, _ in stores)))
    plane, source_plane = reach.planes(_box(elements))
    window = project(_box(elements), plane)
    first = np.all([row == row.min() for d, row in enumerate(elements) if d not in plane] + [threads >= 0], axis=0)
    owners = _paint(window, elements[:, first], plane, threads[first] + 1) - 1
    stored = np.argwhere(owners >= 0)
    chosen = int(owners[tuple(stored[np.abs(stored - np.array(owners.shape) // 2).sum(axis=1).argmin()])])
    reads = _reads(tree, place, source, reach, source_plane, elements, threads == chosen) if source else None
    down, across = ("" if d is None else reach.axes[d].name for d in plane)
    counts = len(threads), launch.threads
    return Tile(launch.output.name, block, (down, across), plane, _box(elements), owners, *counts, chosen, reads)


def storing_at_once(variants: Variants) -> Variants:
    """The kernel without the stages of its results, so that an output belongs to the thread that computes it."""
    staged = set(map(id, make_plan(variants.pipeline, variants.schedule, variants.arch).results.values()))
    kept = tuple(directive for directive in variants.schedule._directives if id(directive) not in staged)
    return Variants(variants.pipeline, Schedule(kept), variants.arch) if staged else variants


def _choose(
    program: Program, pipeline: Pipeline, sizes: Mapping[Size, int], tensor: str | None
) -> tuple[CostTree, Buffer | None]:
    """The last kernel that reads the tensor; by default, the first output's, and its largest source."""
    choices: dict[str | None, tuple[CostTree, Buffer | None]] = {}
    for launch in program.launches:
        if launch.output in pipeline.definitions and all(shape_of(launch.output, sizes)):
            read = sources_of(tree := tile_tree(launch, sizes), pipeline, sizes)
            choices |= {buffer.name: (tree, buffer) for buffer in read}
            if pipeline.output in launch.outputs:
                choices[None] = tree, next(iter(read), None)
    if tensor is None and None not in choices:
        raise ArgumentError(f"{pipeline.output.name} is empty at these sizes, so there is nothing to draw")
    if not isinstance(tensor, str | None) or tensor not in choices:
        names = listing(name for name in choices if name)
        raise ArgumentError(f"no kernel reads {tensor!r} from global memory; those that can be drawn are {names}")
    return choices[tensor]


def tile_tree(launch: Launch, sizes: Mapping[Size, int]) -> CostTree:
    """The cost tree of a grid in which a persistent block has one turn."""
    return CostTree(launch, sizes, [extent.evaluate(sizes) for extent in launch.grid])


def sources_of(tree: CostTree, pipeline: Pipeline, sizes: Mapping[Size, int]) -> list[Buffer]:
    """The algorithm's tensors that a kernel reads from global memory. The likeliest to be the image comes first."""
    known, parts = {buffer.name for buffer in (*pipeline.inputs, *pipeline.definitions)}, list(tree.root.parts())
    loads = [t.buffer for part in parts for t in part.touches if (t.action, t.buffer.space) == ("load", "global")]
    loads += [bulk.buffer for part in parts for bulk in part.bulks]
    read = (buffer for buffer in dict.fromkeys(loads) if buffer.name in known and buffer.shape)
    return sorted(read, key=lambda b: (all(extent.fixed for extent in b.shape), -elements_of(b, sizes)))


def _elements(
    tree: CostTree, place: Sequence[int], buffer: Buffer, shape: Sequence[int], action: str, axes: Sequence[int]
) -> Iterator[tuple[NDArray[Any], NDArray[Any], bool]]:
    """For each access: the elements, a row an axis; their threads; and whether they go to shared memory.

    Loop steps that differ on none of the `axes` are visited once.
    """

    def differences(part: Part) -> Iterator[Difference]:
        yield from (Difference(t.element[d], 0) for t in part.touches if t.buffer is buffer for d in axes)
        yield from (Difference(start, 0) for bulk in part.bulks if bulk.buffer is buffer for start in bulk.corner)

    def unflattened(flat: NDArray[Any]) -> NDArray[Any]:
        return np.array(np.unravel_index(flat, shape)) if shape else np.zeros((0, len(flat)), int)

    walk, size = TreeWalk(tree, differences, _MOST_VISITS), buffer.dtype.itemsize
    for visit in walk.visits(place):
        for touch in visit.part.touches:
            if touch.buffer is buffer and touch.action == action:
                flat = visit.at(touch.address)[visit.running][:, None] // size + np.arange(touch.bytes // size)
                threads = np.repeat(np.nonzero(visit.running)[1], flat.shape[1])
                yield (
                    unflattened(flat.ravel()),
                    threads,
                    touch.target.space == "shared" and touch.target is not touch.nest,
                )
        for bulk in visit.part.bulks:
            if bulk.buffer is buffer:
                yield from ((unflattened(flat), flat[:0], True) for flat in _bulk_elements(bulk, visit))


def _bulk_elements(bulk: Bulk, visit: Visit) -> Iterator[NDArray[Any]]:
    for corner in zip(*(visit.at(start)[visit.running] for start in bulk.corner)):
        lines = (at + np.arange(n) * step for at, n, step in zip(corner, bulk.box, bulk.steps))
        spans = (line[(line >= 0) & (line < end)] for line, end in zip(lines, bulk.shape))
        yield np.ravel_multi_index(np.ix_(*spans), bulk.shape).ravel()


class Reach:
    """The box of `source` that a box of a kernel's outputs needs, before any border folds it."""

    def __init__(
        self, program: Program, pipeline: Pipeline, launch: Launch, sizes: Mapping[Size, int], source: Buffer | None
    ) -> None:
        elsewhere = {output for other in program.launches if other is not launch for output in other.outputs}
        self._definitions = [d for func, d in reversed(pipeline.definitions.items()) if func not in elsewhere]
        self._outputs, self.sizes, self.source = launch.outputs, sizes, source
        self.axes = pipeline.definitions[launch.output].axes

    def __call__(self, box: Box) -> Box:
        boxes = {output.name: box for output in self._outputs}
        for definition in (d for d in self._definitions if d.buffer.name in boxes):
            inner = definition.reduced + definition.looked_up
            spans = [*boxes[definition.buffer.name], *((0, a.extent.evaluate(self.sizes) - 1) for a in inner)]
            values: dict[Any, Index | int] = dict(self.sizes.items())
            for axis, (low, high) in zip(definition.axes + inner, spans):
                values[axis] = index(Var(axis.name, index(high - low + 1))) + low
            for read in definition.reads():
                ranges = [position.substitute(values).range for position in read.indices]
                known = boxes.get(read.buffer.name, ranges)
                boxes[read.buffer.name] = [(int(min(a[0], b[0])), int(max(a[1], b[1]))) for a, b in zip(ranges, known)]
        return boxes[self.source.name] if self.source else []

    def planes(self, box: Box) -> tuple[Plane, Plane]:
        """The axes to draw, of the output and of the source: those with a halo, then those that the block spans."""
        point = [(low, low) for low, _ in box]
        one, partners = self(point), {}
        for d in range(len(box)):
            moved = self([(at + _FAR * (n == d),) * 2 for n, (at, _) in enumerate(point)])
            partners[d] = next((n for n in reversed(range(len(one))) if moved[n] != one[n]), None)

        def interest(d: int) -> tuple[bool, bool, int]:
            partner = partners[d]
            return partner is not None and one[partner][0] < one[partner][1], box[d][0] < box[d][1], d

        down, across = [None, None, *sorted(sorted(partners, key=interest)[-2:])][-2:]
        first, second = (None if d is None else partners[d] for d in (down, across))
        spare = [d for d in range(len(one)) if d not in (first, second) and one[d][0] < one[d][1]]
        second = spare.pop() if second is None and spare else second
        first = (spare.pop() if spare else None) if first in (None, second) else first
        return (down, across), (first, second)


def _reads(
    tree: CostTree,
    place: Sequence[int],
    source: Buffer,
    reach: Reach,
    plane: Plane,
    outputs: NDArray[Any],
    chosen: NDArray[np.bool_],
) -> Reads:
    shape, box = shape_of(source, reach.sizes), _box(outputs)
    needed = project(reach(box), plane)
    one, moved = (project(reach([(low + step,) * 2 for low, _ in box]), plane) for step in (0, _FAR))
    middle = []
    for (low, high), (start, end), (further, _) in zip(needed, one, moved):
        stride = -(-abs(further - start) // _FAR)
        halo = max(end - start + 1 - stride, 0) if stride else 0  # what one output shares with the next
        middle.append((low + (halo + 1) // 2, high - halo // 2))
    wide = [(low - _MARGIN, high + _MARGIN) for low, high in needed]
    masks = {staged: _paint(wide, np.zeros((len(shape), 0), int), plane, 1) for staged in (True, False)}
    for elements, _, staged in _elements(tree, place, source, shape, "load", [d for d in plane if d is not None]):
        masks[staged] |= _paint(wide, elements, plane, 1)
    shown = masks[True] | masks[False]
    shown[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN] = 1
    spans = _box(np.array(np.nonzero(shown)))
    window = [(low + start, high + start) for (low, high), (start, _) in zip(spans, wide)]
    copied, direct = (masks[key][tuple(slice(low, high + 1) for low, high in spans)] > 0 for key in (True, False))
    array, by_thread = project([(0, n - 1) for n in shape], plane), project(reach(_box(outputs[:, chosen])), plane)
    extents = [high - low + 1 for low, high in reach(box)]
    return Reads(source.name, plane, extents, window, array, needed, middle, by_thread, copied, direct)


def _box(elements: NDArray[Any]) -> Box:
    return [(int(row.min()), int(row.max())) for row in elements]


def project(box: Box, plane: Plane) -> Box:
    return [(0, 0) if d is None else box[d] for d in plane]


def _paint(window: Box, elements: NDArray[Any], plane: Plane, values: Any) -> NDArray[Any]:
    """The window, with `values` at those elements that lie in it, and zero elsewhere."""
    shape = [high - low + 1 for low, high in window]
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ArgumentError(f"a block reaches {shape[0]}x{shape[1]} elements, too many to draw; use smaller sizes")
    at = [(np.zeros(elements.shape[1], int) if d is None else elements[d]) - low for d, (low, _) in zip(plane, window)]
    inside = np.all([(row >= 0) & (row < length) for row, length in zip(at, shape)], axis=0)
    canvas = np.zeros(shape, int)
    canvas[at[0][inside], at[1][inside]] = np.broadcast_to(values, inside.shape)[inside]
    return canvas

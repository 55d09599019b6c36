"""What the page needs to draw any block of a kernel: the part of its cost tree that touches the arrays it shows.

The page walks that tree for the block and the thread that the user picks, so its size does not grow with the grid.
"""

import base64
import io
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError
from ...ir.expr import Buffer
from ...ir.index import Atom, Div, Fold, Index, Mod, Product, Size, Var, flatten, index, operands
from ...ir.program import Launch, Program
from ...lang.algorithm.pipeline import Pipeline
from ...lang.algorithm.shapes import shape_of
from ..access_count import AccessCount, TreeWalk
from ..classes import Difference
from ..cost_tree import CostTree, Fork, Part, Touch
from ..tile import Plane, Reach, Tile, project, sources_of, tile_tree, trace_block
from ..transactions import bank_conflicts

_MOST_ACCESSES = 1 << 21  # of a block. Past that, the page walks a sample of the loops' steps
_MOST_SHARED, _MOST_CELLS = 4, 1 << 16  # buffers that are drawn, and the elements of each
_WIDEST = 288  # of a shared buffer's rows. Longer ones are wrapped
_PERIODS = 840  # a multiple of every likely period of a resampling
_THUMBNAIL = 320


def block_data(
    program: Program,
    pipeline: Pipeline,
    launch: Launch,
    sizes: Mapping[Size, int],
    tensor: str | None,
) -> dict[str, Any] | str:
    """The data of the picture, or why there is none."""
    if launch.output not in pipeline.definitions or launch.in_place:
        return "There is no picture of a kernel that repacks, scatters or stores partial results."
    tree = tile_tree(launch, sizes)
    sources = sources_of(tree, pipeline, sizes)
    source = next((each for each in sources if each.name == tensor), next(iter(sources), None))
    reach, grid = Reach(program, pipeline, launch, sizes, source), [var.extent.const for var in tree.blocks]
    interior = AccessCount(tree).interior
    try:
        tile = trace_block(tree, reach, sum(at * math.prod(grid[:d]) for d, at in enumerate(interior)))
    except ArgumentError as error:
        return f"There is no picture: {error}."

    panels = {launch.output: _panel(launch.output, sizes, tile.plane) | {"kind": "output", "axes": tile.axes}}
    if source and tile.reads:
        panels[source] = _panel(source, sizes, tile.reads.plane) | _source(tile, reach)
    ways = bank_conflicts(tree, interior)
    # What only the copy engine and `wgmma` use has no thread to show.
    stages = [stage.buffer for stage in launch.stages if stage.buffer in ways and ways[stage.buffer].any()]
    for buffer in sorted((b for b in stages if len(ways[b]) <= _MOST_CELLS), key=lambda b: -b.nbytes)[:_MOST_SHARED]:
        panels[buffer] = _shared(buffer, ways[buffer])

    writer = _TreeWriter(tree, panels)
    return {
        "grid": grid,
        "threads": launch.threads,
        "block": tile.block,
        "thread": tile.chosen,
        "panels": list(panels.values()),
        "tree": writer.part(tree.root),
        "corner": writer.corner(interior, [low for low, _ in tile.box]),
        "exact": writer.walk.exact,
    }


def _panel(buffer: Buffer, sizes: Mapping[Size, int], plane: Plane) -> dict[str, Any]:
    return {"name": buffer.name, "shape": shape_of(buffer, sizes), "plane": plane}


def _source(tile: Tile, reach: Reach) -> dict[str, Any]:
    reads = tile.reads
    assert reads
    halo = [(inner[0] - outer[0], outer[1] - inner[1]) for outer, inner in zip(reads.needed, reads.middle)]
    needs = [_needs(tile, reach, side) for side in range(2)]
    return {"kind": "source", "halo": halo, "needs": needs}


def _needs(tile: Tile, reach: Reach, side: int) -> dict[str, Any]:
    """Along one drawn axis: the span of the source that each output of a period needs, and the shift of the next."""

    def span(at: int) -> tuple[int, int]:
        assert tile.reads
        box = [(at, at) if d == tile.plane[side] else ends for d, ends in enumerate(tile.box)]
        return project(reach(box), tile.reads.plane)[side]

    slope = Fraction(span(_PERIODS)[0] - span(0)[0], _PERIODS)
    return {"spans": [span(at) for at in range(slope.denominator)], "shift": slope.numerator}


def _shared(buffer: Buffer, ways: NDArray[Any]) -> dict[str, Any]:
    row = buffer.fixed_shape[-1] if buffer.shape else 1
    row = row if row <= _WIDEST else 128
    digits = (ways + ord("0")).tobytes().decode()
    return {
        "name": buffer.name,
        "kind": "shared",
        "shape": (-(-len(ways) // row), row),
        "plane": (0, 1),
        "ways": digits,
    }


def thumbnail(array: NDArray[Any], plane: Plane) -> str | None:
    """The array's first plane, small and grey, as a URL. It lies behind the map of the blocks."""
    from PIL import Image  # here, to keep `import schedconv` quick

    down, across = plane
    if not array.size or down is None or across is None:
        return None
    values = np.moveaxis(array, (down, across), (-2, -1))[(0,) * (array.ndim - 2)]
    values = values[tuple(slice(None, None, -(-length // _THUMBNAIL)) for length in values.shape)]
    values = np.nan_to_num(np.real(values).astype(np.float32), posinf=0, neginf=0).astype(np.float64)
    grey = np.interp(values, (values.min(), values.max()), (0, 255)).astype(np.uint8)
    Image.fromarray(grey).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class _TreeWriter:
    """Writes a cost tree as JSON. Counters get numbers: first the block's three, and then the thread."""

    def __init__(self, tree: CostTree, panels: Mapping[Buffer, Mapping[str, Any]]) -> None:
        self._tree, self._panels = tree, panels
        self._slots: dict[object, int] = {var: n for n, var in enumerate((*tree.blocks, tree.thread))}
        self.walk = TreeWalk(tree, self._differences, _MOST_ACCESSES // tree.launch.threads)

    def _differences(self, part: Part) -> Iterator[Difference]:
        for touch in (touch for touch in part.touches if touch.buffer in self._panels):
            panel = self._panels[touch.buffer]
            axes = panel["plane"] if panel["kind"] == "source" else range(len(touch.element))
            yield from (Difference(touch.element[d], 0) for d in axes if d is not None)
        yield from (Difference(start, 0) for bulk in part.bulks if bulk.buffer in self._panels for start in bulk.corner)

    def part(self, part: Part) -> list[dict[str, Any]]:
        """Its accesses to the panels, and the forks and the loops that lead to more."""
        nodes = [self._touch(touch) for touch in part.touches if touch.buffer in self._panels]
        for bulk in (bulk for bulk in part.bulks if bulk.buffer in self._panels):
            box = {"corner": list(map(self._index, bulk.corner)), "box": bulk.box, "steps": bulk.steps}
            nodes.append({"panel": self._number(bulk.buffer), "action": "copy", "shape": bulk.shape, **box})
        for node in part.inner:
            if not isinstance(node, Fork):
                slot = self._slots.setdefault(node.counter, len(self._slots))
                body = self.part(node.body)
                nodes += [{"slot": slot, "values": self.walk.steps(node), "body": body}] * bool(body)
            elif any(sides := (self.part(node.then), self.part(node.otherwise))):
                nodes.append({"gaps": list(map(self._index, node.gaps)), "sides": sides})
        return nodes

    def corner(self, block: list[int], lows: list[int]) -> list[Any]:
        """Where a block's outputs start on each axis, given where those of this one do."""
        output = self._tree.launch.output
        touches = (touch for part in self._tree.root.parts() for touch in part.touches)
        store = next(touch for touch in touches if touch.buffer is output and touch.action == "store")
        firsts = [at.substitute(dict.fromkeys(at.symbols - {*self._tree.blocks}, 0)) for at in store.element]
        known = dict(zip(self._tree.blocks, block))
        return [self._index(at + (low - int(at.evaluate(known)))) for at, low in zip(firsts, lows)]

    def _number(self, buffer: Buffer) -> int:
        return list(self._panels).index(buffer)

    def _touch(self, touch: Touch) -> dict[str, Any]:
        buffer, shared = touch.buffer, touch.buffer.space == "shared"
        address = flatten(touch.element, buffer.shape if shared else list(map(index, self._panels[buffer]["shape"])))
        copies = not shared and touch.target.space == "shared" and touch.target is not touch.nest
        return {
            "panel": self._number(buffer),
            "action": "copy" if copies else touch.action,
            "address": self._index(address),
            "count": touch.bytes // buffer.dtype.itemsize,
            "lanes": touch.givers,
        }

    def _index(self, value: Index) -> list[Any]:
        """The constant, and then a factor and an atom for each term."""
        return [int(value.const), *([int(factor), self._atom(atom)] for atom, factor in value.terms.items())]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Var):
            return self._slots[atom]
        name = atom.mode if isinstance(atom, Fold) else {Div: "//", Mod: "%", Product: "*"}[type(atom)]
        return [name, *map(self._index, operands(atom))]

"""Seeded random pipelines of 2 to 20 Funcs, in the spirit of those that train Halide's autoscheduler.

Every stage is continuous and keeps its values near 1, so two schedules agree to 1e-3 of the largest output.
"""

import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of

T = TypeVar("T")
Shapes = dict[str, tuple[int, ...]]
Offset = dict[str, sc.Expr | int]

LAYOUTS = {"x": 2, "yx": 7, "cyx": 3, "yxc": 3, "nyx": 2, "zyx": 3}  # the axes in order, and how often they are drawn
MODES = ("constant", "nearest", "reflect", "mirror", "wrap")
RADII = {1: (1, 2, 3, 4, 7, 15), 2: (1, 1, 1, 2, 2, 3), 3: (1, 1, 1, 2)}  # by the number of axes that a stencil spans
FEWEST_ELEMENTS, MOST_ELEMENTS = 2_000_000, 30_000_000
LARGEST = 8.0  # a stage that could pass it is clamped

# Each with a bound on its magnitude, from those of its operands.
UNARY: list[tuple[Callable[..., sc.Expr], Callable[..., float]]] = [
    (lambda a: 1.5 * a - 0.25, lambda a: 1.5 * a + 0.25),
    (lambda a: 1.25 - 0.75 * a, lambda a: 1.25 + 0.75 * a),
    (lambda a: abs(a - 0.5) + 0.25, lambda a: a + 0.75),
    (lambda a: sc.maximum(a, 0.25), lambda a: max(a, 0.25)),
    (lambda a: sc.select(a > 0.5, a, 0.25 * a + 0.375), lambda a: max(a, 0.5)),
    (lambda a: sc.sqrt(a * a + 0.1), lambda a: a + 0.32),
    (lambda a: sc.exp(-0.5 * a * a), lambda a: 1),
    (lambda a: sc.tanh(1.5 * a), lambda a: 1),
    (lambda a: 2 * a / (1 + abs(a)), lambda a: 2),
]
BINARY: list[tuple[Callable[..., sc.Expr], Callable[..., float]]] = [
    (lambda a, b: 0.5 * (a + b), lambda a, b: 0.5 * (a + b)),
    (lambda a, b: 1.5 * a - 0.5 * b, lambda a, b: 1.5 * a + 0.5 * b),
    (lambda a, b: 0.5 * a * b + 0.4, lambda a, b: 0.5 * a * b + 0.4),
    (lambda a, b: abs(a - b) + 0.25, lambda a, b: a + b + 0.25),
    (sc.maximum, max),
    (lambda a, b: sc.select(a < b, a, 0.5 * (a + b)), max),
    (lambda a, b: sc.sqrt(0.5 * (a * a + b * b) + 0.01), lambda a, b: max(a, b) + 0.1),
    (lambda a, b: a / (0.75 + b * b), lambda a, b: a / 0.75),
    (lambda a, b: a * sc.exp(-((a - b) ** 2)), lambda a, b: a),
    (lambda a, b: sc.tanh(a + b), lambda a, b: 1),
]


@dataclass(frozen=True)
class _Grid:
    """The axes of a stage."""

    layout: str
    level: int = 0  # how often the input's sides were halved; -1 if they were doubled
    transposed: bool = False


@dataclass(frozen=True)
class _Node:
    """An input or a stage."""

    tensor: sc.Tensor
    grid: _Grid
    bound: float  # on the magnitude of its values


def _pick(rng: random.Random, odds: Mapping[T, float]) -> T:
    return rng.choices(list(odds), list(odds.values()))[0]


def _full_sizes(rng: random.Random, layout: str) -> dict[str, int]:
    sides = [name for name in layout if name in "zyx"]
    while True:
        others = {"c": rng.choice((3, 4)), "n": rng.choice((2, 5, 8, 16, 32))}
        sizes = {name: others[name] for name in layout if name in others}
        elements = FEWEST_ELEMENTS * (MOST_ELEMENTS / FEWEST_ELEMENTS) ** rng.random()
        side, step = (elements / math.prod(sizes.values())) ** (1 / len(sides)), rng.choice((1, 1, 10, 32, 64))
        sizes |= {name: round(side * rng.uniform(0.7, 1.4) / step) * step for name in sides}
        if FEWEST_ELEMENTS <= math.prod(sizes.values()) <= MOST_ELEMENTS:
            return sizes


class _Builder:
    """Adds random stages to a pipeline. No choice depends on `small`, so that both sizes get the same stages."""

    def __init__(self, seed: int, small: bool) -> None:
        self.rng = rng = random.Random(seed)
        self.layout = _pick(rng, LAYOUTS)
        self.sides = [name for name in self.layout if name in "zyx"]
        self.sizes = _full_sizes(rng, self.layout)
        self.finest = -1 if math.prod(self.sizes.values()) * 2 ** len(self.sides) <= MOST_ELEMENTS else 0
        if small:
            tiny = {"n": 3, "z": 7, "y": 13, "x": 19 if len(self.sides) > 1 else 101}
            self.sizes = {name: tiny.get(name, size) for name, size in self.sizes.items()}
        self.extents: dict[str, sc.Expr | int] = dict(self.sizes)
        if rng.random() < 0.7:
            self.extents |= {name: sc.sizes(name.upper())[0] for name in self.layout if name != "c"}
        self.mode, self.most = rng.choice(MODES), rng.randint(2, 20)
        self.nodes: list[_Node] = []
        self.shapes: Shapes = {}
        self.funcs = 0

    def pipeline(self) -> tuple[sc.Func, ...]:
        rng = self.rng
        node = self.source("image")
        if self.most > 3 and rng.random() < 0.25:
            node = self.combine(node, self.source("other"))
        forks = self.most - self.funcs > 2 and rng.random() < 0.2
        while (room := self.most - forks - self.funcs) > 0:
            node = self.step(node, room)
        if not forks:
            return (node.tensor,)
        fork = rng.choice([earlier for earlier in self.nodes[:-1] if isinstance(earlier.tensor, sc.Func)])
        return node.tensor, rng.choice((self.pointwise, self.dense))(fork).tensor

    def step(self, node: _Node, room: int) -> _Node:
        grid = node.grid
        odds = {
            self.pointwise: 3,
            self.dense: 3,
            self.sparse: 1.5,
            self.separable: 3 * (room >= len(self.sides)),
            self.diamond: 2 * (room >= 3),
            self.skip: 4 * bool(self.partners(node)),
            self.downsample: 1.2 * (grid.level < 4 - len(self.sides) // 2),
            self.upsample: (3 if grid.level > 0 else 0.5) * (grid.level > self.finest),
            self.mix_channels: 1.5 * ("c" in grid.layout),
            self.sum_channels: 0.8 * ("c" in grid.layout),
            self.transpose: 0.2 * ("y" in grid.layout),
            self.flip: 0.2,
        }
        return _pick(self.rng, odds)(node)

    def axes(self, grid: _Grid) -> dict[str, sc.Axis]:
        extents = dict(self.extents)
        for name in self.sides:
            scale = 2 ** abs(grid.level)
            extents[name] = extents[name] * scale if grid.level < 0 else (extents[name] + scale - 1) // scale
        if grid.transposed:
            extents["y"], extents["x"] = extents["x"], extents["y"]
        return dict(zip(grid.layout, sc.axes(**{name: extents[name] for name in grid.layout})))

    def define(self, kind: str, grid: _Grid, at: dict[str, sc.Axis], value: sc.Expr, bound: float) -> _Node:
        if bound > LARGEST:
            value, bound = sc.minimum(sc.maximum(value, -2), 2), 2
        self.funcs += 1
        func = sc.Func(f"{kind}{self.funcs}")
        func[tuple(at[name] for name in grid.layout)] = value
        self.nodes.append(_Node(func, grid, bound))
        return self.nodes[-1]

    def source(self, name: str) -> _Node:
        grid, dtype = _Grid(self.layout), _pick(self.rng, {"float32": 7, "uint8": 2, "float16": 1})
        self.shapes[name] = tuple(self.sizes[axis] for axis in self.layout)
        node = _Node(sc.Input(name, [self.extents[axis] for axis in self.layout], dtype), grid, 1)
        if dtype == "float32":
            self.nodes.append(node)
            return node
        at = self.axes(grid)
        value = sc.cast(_read(node, at), "float32")
        return self.define("convert", grid, at, value / 255 if dtype == "uint8" else value, 1)

    def weights(self, *shape: int) -> sc.Input:
        """An input of values from 0 to 1, as all float inputs are."""
        name = f"weights{self.funcs + 1}"
        self.shapes[name] = shape
        return sc.Input(name, shape, "float32")

    def constants(self, count: int) -> list[float]:
        """Weights that add up to 1, a few of them negative."""
        while True:
            drawn = [self.rng.uniform(-0.3, 1) for _ in range(count)]
            if sum(map(abs, drawn)) < 1.5 * sum(drawn):
                return [weight / sum(drawn) for weight in drawn]

    def bordered(self, node: _Node) -> _Node:
        """Most stages of a pipeline share one mode."""
        mode = self.mode if self.rng.random() < 0.7 else self.rng.choice(MODES)
        return replace(node, tensor=sc.border(node.tensor, mode))

    def partners(self, node: _Node) -> list[_Node]:
        """The earlier nodes with the same sides, with or without channels."""
        return [n for n in self.nodes if n is not node and replace(n.grid, layout=node.grid.layout) == node.grid]

    def pointwise(self, node: _Node) -> _Node:
        (value, bound), at = self.rng.choice(UNARY), self.axes(node.grid)
        return self.define("map", node.grid, at, value(_read(node, at)), bound(node.bound))

    def combine(self, a: _Node, b: _Node) -> _Node:
        grid = max(a.grid, b.grid, key=lambda grid: len(grid.layout))
        (value, bound), at = self.rng.choice(BINARY), self.axes(grid)
        return self.define("combine", grid, at, value(_read(a, at), _read(b, at)), bound(a.bound, b.bound))

    def skip(self, node: _Node) -> _Node:
        return self.combine(node, self.rng.choice(self.partners(node)))

    def diamond(self, node: _Node) -> _Node:
        """Two branches of up to three stages each, and their join."""
        ends, longest = [], min(3, (self.most - self.funcs - 2) // 2)
        for _ in range(2):
            ends.append(node)
            for _ in range(self.rng.randint(1, max(longest, 1))):
                ends[-1] = self.rng.choice((self.dense, self.dense, self.sparse, self.pointwise))(ends[-1])
        return self.combine(*ends)

    def written_out(self, node: _Node, at: Offset, offsets: Sequence[Offset]) -> tuple[sc.Expr, float]:
        reads = [_read(node, at, offset) for offset in offsets]
        if self.rng.random() < 0.2:
            weights, scale = self.weights(len(reads)), 2 / len(reads)
            return sum(weights[k] * read for k, read in enumerate(reads)) * scale, 2 * node.bound
        constants = self.constants(len(reads))
        return sum(w * read for w, read in zip(constants, reads)), sum(map(abs, constants)) * node.bound

    def window(
        self, kind: str, node: _Node, sides: Sequence[str], taps: int, dilation: int = 1, stride: int = 1
    ) -> _Node:
        """A stencil with every tap of a box, in one of its spellings."""
        grid = replace(node.grid, level=node.grid.level + (stride == 2))
        node, at, count = self.bordered(node), self.axes(grid), taps ** len(sides)
        start, centre = at | {name: stride * at[name] for name in sides}, (taps - 1) // 2
        spelling = _pick(self.rng, {"written out": 4 * (count < 50), "weighted": 3, "mean": 1.5, "max": 1})
        if spelling == "written out":
            steps = [dilation * (k - centre) for k in range(taps)]
            offsets = [dict(zip(sides, offset)) for offset in itertools.product(steps, repeat=len(sides))]
            return self.define(kind, grid, at, *self.written_out(node, start, offsets))
        over = sc.axes(**{f"k{name}": taps for name in sides})
        term = _read(node, start, {name: dilation * (k - centre) for name, k in zip(sides, over)})
        if spelling == "weighted":
            total = sc.sum(self.weights(*[taps] * len(sides))[over] * term, over)
            return self.define(kind, grid, at, total * (2 / count), 2 * node.bound)
        value = sc.sum(term, over) / count if spelling == "mean" else sc.max(term, over)
        return self.define(kind, grid, at, value, node.bound)

    def dense(self, node: _Node) -> _Node:
        sides = self.sides if self.rng.random() < 0.8 else [self.rng.choice(self.sides)]
        radius, dilation = self.rng.choice(RADII[len(sides)]), self.rng.choice((1, 1, 1, 1, 1, 1, 2, 4))
        return self.window("stencil", node, sides, 2 * radius + 1, dilation)

    def separable(self, node: _Node) -> _Node:
        radius = self.rng.choice(RADII[1][: 7 - len(self.sides)])
        for name in self.rng.sample(self.sides, len(self.sides)):
            node = self.window(f"along_{name}", node, [name], 2 * radius + 1)
        return node

    def sparse(self, node: _Node) -> _Node:
        """A star, or a few scattered taps."""
        radius, at = self.rng.randint(1, 4), self.axes(node.grid)
        span = range(-radius, radius + 1)
        if self.rng.random() < 0.6:
            offsets = [{}] + [{name: step} for name in self.sides for step in span if step]
        else:
            box = list(itertools.product(span, repeat=len(self.sides)))
            taps = self.rng.sample(box, min(len(box), self.rng.randint(2, 8)))
            offsets = [dict(zip(self.sides, offset)) for offset in taps]
        return self.define("sparse", node.grid, at, *self.written_out(self.bordered(node), at, offsets))

    def downsample(self, node: _Node) -> _Node:
        return self.window("down", node, self.sides, self.rng.randint(2, 3 if "z" in self.sides else 5), stride=2)

    def upsample(self, node: _Node) -> _Node:
        """By repeating each element, or linearly."""
        grid = replace(node.grid, level=node.grid.level - 1)
        at, shifts = self.axes(grid), self.rng.choice(((0,), (0, 1), (0, 1)))
        source = self.bordered(node) if len(shifts) > 1 else node
        reads = [
            _read(source, at | {name: (at[name] + shift) // 2 for name, shift in zip(self.sides, corner)})
            for corner in itertools.product(shifts, repeat=len(self.sides))
        ]
        return self.define("up", grid, at, sum(reads) / len(reads) if len(reads) > 1 else reads[0], node.bound)

    def mix_channels(self, node: _Node) -> _Node:
        at, channels = self.axes(node.grid), self.sizes["c"]
        matrix, (k,) = self.weights(channels, channels), sc.axes(kc=channels)
        if self.rng.random() < 0.5:
            total = sc.sum(matrix[at["c"], k] * _read(node, at | {"c": k}), k)
        else:
            total = sum(matrix[at["c"], c] * _read(node, at | {"c": c}) for c in range(channels))
        return self.define("mix", node.grid, at, total * (2 / channels), 2 * node.bound)

    def sum_channels(self, node: _Node) -> _Node:
        at, channels = self.axes(node.grid), self.sizes["c"]
        if self.rng.random() < 0.5:
            value, bound = sc.sum(_read(node, at), at["c"]) / channels, node.bound
        else:
            value, bound = self.written_out(node, at | {"c": 0}, [{"c": c} for c in range(channels)])
        return self.define("gray", replace(node.grid, layout=node.grid.layout.replace("c", "")), at, value, bound)

    def transpose(self, node: _Node) -> _Node:
        grid = replace(node.grid, transposed=not node.grid.transposed)
        at = self.axes(grid)
        return self.define("transpose", grid, at, _read(node, at | {"y": at["x"], "x": at["y"]}), node.bound)

    def flip(self, node: _Node) -> _Node:
        at, name = self.axes(node.grid), self.rng.choice(self.sides)
        return self.define("flip", node.grid, at, _read(node, at | {name: at[name].extent - 1 - at[name]}), node.bound)


def _read(node: _Node, at: Offset, offset: Offset | None = None) -> sc.Expr:
    return node.tensor[tuple(at[name] + (offset or {}).get(name, 0) for name in node.grid.layout)]


def draw(seed: int, small: bool = False) -> tuple[tuple[sc.Func, ...], Shapes]:
    """One or two outputs, and the shape of each input. `small` gives the same stages on tiny odd sizes."""
    builder = _Builder(seed, small)
    return builder.pipeline(), builder.shapes


def plain_schedule(outputs: tuple[sc.Func, ...]) -> sc.Schedule:
    """A kernel for each Func, with a thread for each output."""
    schedule = sc.Schedule()
    for func in pipeline_of(outputs).definitions:
        schedule = schedule.on(func.name).compute_root()
    return schedule


def make_inputs(outputs: tuple[sc.Func, ...], shapes: Shapes, seed: int = 0) -> dict[str, np.ndarray]:
    """Uniform noise from 0 to 1, or over all of uint8."""
    rng, arrays = np.random.default_rng(seed), {}
    dtypes = {buffer.name: buffer.dtype for buffer in pipeline_of(outputs).inputs}
    for name, shape in shapes.items():
        arrays[name] = (rng.random(shape, np.float32) * (256 if dtypes[name] == "uint8" else 1)).astype(dtypes[name])
    return arrays

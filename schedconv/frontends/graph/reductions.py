"""The operators that reduce along axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import schedconv as sc

from ...ir import expr as ir
from ...ir.expr import DType
from ...ir.index import Div, Mod, index, product
from ...ir.ops import is_float
from ...lang.algorithm.types import widened
from ...lang.algorithm.values import wrap_extent
from ...library.parts import replaced
from .builder import Builder
from .values import INT64, Open, Point, Stored, Value, axes_for
from .views import with_shape

Reducer = Callable[[sc.Expr, Sequence[sc.Axis], sc.Expr | int], sc.Expr]  # of a term, its axes and their points


@dataclass(frozen=True)
class Terms:
    """A value's elements, as the terms of a reduction along some axes."""

    source: Open
    over: tuple[sc.Axis, ...]  # the axes that stay
    along: Sequence[int]

    @staticmethod
    def of(build: Builder, name: str, value: Value, along: Sequence[int]) -> "Terms":
        source = build.readable(value, f"{name}_values")
        return Terms(source, tuple(axis for d, axis in enumerate(axes_for(source.shape)) if d not in along), along)

    @property
    def count(self) -> sc.Expr | int:
        return wrap_extent(product(self.source.shape[axis] for axis in self.along))

    def point(self, inner: Point) -> Point:
        """The source's, with the reduced axes as they are in `inner`."""
        outer = iter(self.over)
        return [at if d in self.along else next(outer) for d, at in enumerate(inner)]

    def walk(self) -> tuple[sc.Expr, list[sc.Axis]]:
        """An element, and new axes to reduce it over, in memory's order. One that a reshape merged is split again."""
        window = axes_for(self.source.shape, "w")
        element, axes = self.source[self.point(window)], []
        for axis in (window[d] for d in self.source.order if d in self.along):
            element, parts = _split(element, axis)
            axes += parts
        address = next((n.address for n in ir.nodes(element._node) if isinstance(n, ir.Access) and n.indices), index(0))
        if all(address.terms.get(axis._var) or axis.extent == 1 for axis in axes if isinstance(axis.extent, int)):
            axes.sort(key=lambda axis: -abs(address.terms.get(axis._var, 1 << 62)))
        return element, axes

    def result(self, name: str, value: sc.Expr, dtype: DType) -> Open:
        kept = [d for d in range(len(self.source.axes)) if d not in self.along]
        return Open(name, self.over, value, tuple(kept.index(d) for d in self.source.order if d in kept), dtype)

    def kept(self, build: Builder, name: str, result: Value) -> Value:
        """A result with a length of 1 on each reduced axis."""
        shape = tuple(index(1) if d in self.along else length for d, length in enumerate(self.source.shape))
        return with_shape(build, name, result, shape)


def _split(element: sc.Expr, axis: sc.Axis) -> tuple[sc.Expr, list[sc.Axis]]:
    atoms = (atom for node in ir.nodes(element._node) for at in ir.own_indices(node) for atom in at.atoms())
    divisors = (a.divisor for a in atoms if isinstance(a, Div | Mod) and a.index.atom is axis._var and a.divisor.fixed)
    extent = axis._var.extent
    if (size := min((each.const for each in divisors if extent % each == 0), default=None)) is None:
        return element, [axis]
    outer, inner = sc.axes(**{f"{axis.name}_outer": wrap_extent(extent // size), axis.name: size})
    element = sc.Expr(ir.substitute(element._node, {axis._var: index(outer._var) * size + inner._var}))
    element, parts = _split(element, outer)
    return element, [*parts, inner]


def reduce(
    build: Builder, name: str, value: Value, along: Sequence[int], keep: bool, by: Reducer, dtype: DType | None = None
) -> Value:
    terms = Terms.of(build, name, value, along)
    result = terms.result(name, by(*terms.walk(), terms.count), dtype or value.dtype)
    return terms.kept(build, name, result) if keep else result


def total(element: sc.Expr, axes: Sequence[sc.Axis], count: object) -> sc.Expr:
    return sc.sum(element, axes)


def largest(element: sc.Expr, axes: Sequence[sc.Axis], count: object) -> sc.Expr:
    return sc.max(element, axes)


def least(element: sc.Expr, axes: Sequence[sc.Axis], count: object) -> sc.Expr:
    return sc.min(element, axes)


def mean(element: sc.Expr, axes: Sequence[sc.Axis], count: sc.Expr | int) -> sc.Expr:
    """That of integers is exact, and rounded towards zero.

    Their quotients and remainders are summed apart, since no type holds the whole sum.
    """
    if is_float(element.dtype):
        return sc.sum(element, axes) / count
    wide = "uint64" if element.dtype.kind == "u" else "int64"
    element, divisor = sc.cast(element, wide), sc.cast(count, wide)
    rest = sc.sum(element % divisor, axes)
    floor = sc.sum(element // divisor, axes) + rest // divisor
    return floor if wide == "uint64" else sc.select((floor < 0) & (rest % divisor != 0), floor + 1, floor)


def place_of_extreme(
    build: Builder, name: str, value: Value, axis: int, keep: bool, find: Callable[..., sc.Expr], last: bool = False
) -> Value:
    """The first place that `sc.argmax` or `sc.argmin` finds, or the `last`."""
    terms = Terms.of(build, name, value, [axis])
    step = (window := axes_for(terms.source.shape, "w"))[axis]
    found = find(terms.source[terms.point([step.extent - 1 - step if last else at for at in window])], step)
    result = terms.result(name, step.extent - 1 - found if last else found, INT64)
    return terms.kept(build, name, result) if keep else result


def multiplied(build: Builder, name: str, value: Value, along: Sequence[int], keep: bool) -> Value:
    """The product along some axes. The language has no such reduction, so each is the end of a running product."""
    terms = Terms.of(build, name, value, along)
    source = terms.source
    for axis in along:
        func, order = sc.Func(build.fresh(f"{name}_running"), widened(value.dtype)), source.order
        build.funcs[func.name] = func
        back = replaced(source.axes, axis, source.axes[axis] - 1)
        before = sc.border(func, "constant", 1)[tuple(back[d] for d in order)]
        func[tuple(source.axes[d] for d in order)] = before * source.value
        ends, over = Stored(func, order, value.dtype), axes_for(replaced(source.shape, axis, index(1)))
        last = ends.bordered(["constant"] * len(over), 1)[replaced(over, axis, source.axes[axis].extent - 1)]
        source = Open(name, over, last, order, value.dtype)
    return source if keep else with_shape(build, name, source, tuple(axis._var.extent for axis in terms.over))

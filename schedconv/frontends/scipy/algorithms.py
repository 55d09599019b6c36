"""Writes sweeps as an algorithm in the language."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import schedconv as sc

from ...ir.expr import DType
from ...library.parts import Source, all_of, define, in_precision
from .filters import Combination
from .sweeps import Argument, Sweep, identity

_EXTREMES = {"copy": sc.max, "min": sc.min, "max": sc.max}
_NAMES = {"sum": "correlation", "mean": "mean", "copy": "copy", "min": "minimum", "max": "maximum", "rank": "rank"}


class FilterRecipe(NamedTuple):
    """All that the algorithm depends on."""

    sweeps: tuple[Sweep, ...]
    combined: Combination | None
    source: DType
    target: DType
    letters: tuple[str, ...]  # a name for each axis, and in capitals for its length
    last: int | None  # the length of the last of them, if that is compiled in
    growth: tuple[int, ...] | None  # how much longer the result is on each; None if sizes such as OUT_X tell
    unplaced: bool  # the weights' first length is a size, so that they are read where they lie


class Writer:
    def __init__(self, recipe: FilterRecipe) -> None:
        self._recipe, self._inputs, self._names = recipe, dict[str, sc.Input](), Counter[str]()
        self._shape: list[sc.Expr | int] = [*sc.sizes(" ".join(recipe.letters).upper())]
        if recipe.last is not None:
            self._shape[-1] = recipe.last
        if recipe.growth is None:
            extents: Sequence[sc.Expr | int] = sc.sizes(" ".join(f"OUT_{letter.upper()}" for letter in recipe.letters))
        else:
            extents = [length + more for length, more in zip(self._shape, recipe.growth)]
        self._axes = sc.axes(**dict(zip(recipe.letters, extents)))

    def algorithm(self) -> sc.Func:
        recipe, target, over = self._recipe, self._recipe.target, self._axes
        image = sc.Input("image", self._shape, recipe.source)
        chains = [list(sweeps) for _, sweeps in itertools.groupby(recipe.sweeps, lambda sweep: sweep.chain)]
        if not recipe.combined:
            return self._chain(image, chains[0], over)
        apart = len({sweep.axes for sweep in recipe.sweeps}) == len(recipe.sweeps) == len(chains)
        if apart and all(sweep.operation == "sum" and sweep.lengths == (3,) for sweep in recipe.sweeps):
            results = [self._written_out(image, sweep) for sweep in recipe.sweeps]
        else:
            results = [self._chain(image, chain, over)[over] for chain in chains]
        return define("total", over, _combined(recipe.combined, results, target))

    def _chain(self, tensor: Source, sweeps: Sequence[Sweep], over: Sequence[sc.Axis]) -> sc.Func:
        for sweep in sweeps:
            letters = [self._recipe.letters[axis] for axis in sweep.axes]
            taps = sc.axes(**{f"k{letter}": length for letter, length in zip(letters, sweep.lengths)})
            value = self._finished(self._total(tensor, sweep, [sweep], taps), sweep, tensor.dtype, sweep.result)
            stem = "_".join([_NAMES[sweep.operation], *letters[: sweep is not sweeps[-1]]])
            self._names[stem] += 1
            tensor = define(f"{stem}{self._names[stem] if self._names[stem] > 1 else ''}", over, value)
        assert isinstance(tensor, sc.Func)
        return tensor

    def _written_out(self, image: Source, sweep: Sweep) -> sc.Expr:
        """A short sweep's result with no loop, so that it can share a nest with sweeps along other axes."""
        terms = (self._total(image, sweep, self._recipe.sweeps, taps) for taps in np.ndindex(sweep.lengths))
        return self._finished(functools.reduce(operator.add, terms), sweep, image.dtype, sweep.result)

    def _total(self, tensor: Source, sweep: Sweep, beside: Sequence[Sweep], taps: Sequence[sc.Axis | int]) -> sc.Expr:
        """A sweep's reduction over the taps that are axes.

        The sweeps `beside` it get the same border, so that they can share a stage.
        """
        modes = {axis: other.mode for other in beside for axis in other.axes}
        literal = 0 if isinstance(sweep.fill, Argument) else sweep.fill
        padded = sc.border(tensor, [modes.get(axis) for axis in range(len(tensor.shape))], literal)
        places: list[sc.Expr] = [*self._axes]
        for axis, tap, centre in zip(sweep.axes, taps, sweep.centres):
            places[axis] = places[axis] + tap - centre
        value = in_precision(padded[tuple(places)], sweep.work)
        if isinstance(sweep.fill, Argument):
            tests = ((places[axis] >= 0) & (places[axis] < self._shape[axis]) for axis in sweep.axes)
            value = sc.select(all_of(tests), value, self._input(sweep.fill))
        at = tuple(length - 1 - tap if sweep.flipped else tap for tap, length in zip(taps, sweep.lengths))
        if sweep.weights:
            value *= in_precision(self._input(sweep.weights)[at], sweep.work)
        if sweep.heights:
            value += self._input(sweep.heights)[at]
        if sweep.live:
            live, neutral = self._input(sweep.live)[at], sc.cast(identity(sweep.operation, sweep.work), sweep.work)
            value = sc.select(live if live.dtype.kind == "b" else live != 0, value, neutral)
        over, extreme = [tap for tap in taps if isinstance(tap, sc.Axis)], _EXTREMES.get(sweep.operation)
        if sweep.rank:
            footprint = np.frombuffer(sweep.rank[1], bool).reshape(sweep.lengths)
            where = None if footprint.all() else sc.constant(footprint, "footprint")[tuple(over)]
            return sc.rank(value, sweep.rank[0], over, where=where)
        if value.dtype.kind == "c":
            return sc.sum(value, over)
        return extreme(value, over) if extreme else sc.sum(value, over, sweep.work)

    def _finished(self, total: sc.Expr, sweep: Sweep, source: DType, target: DType) -> sc.Expr:
        if sweep.operation == "mean":
            count = self._input(sweep.divisor) if isinstance(sweep.divisor, Argument) else sweep.divisor
            if sweep.work.kind == "f":
                total /= count
            elif source.kind in "bu" and target.kind not in "fc" and sweep.fill == 0:
                total //= count
            else:
                total = sc.cast(total, "float64") / count
        if sweep.operation in ("sum", "mean") and sweep.work.kind == "f" and target.kind not in "fc":
            total = _whole_within_rounding(total, math.prod(sweep.lengths), source)
        if target.kind == "b":
            return (total if sweep.operation == "copy" else sc.cast(total, "uint8")) != 0
        if target == np.uint64 and total.dtype.kind == "f":  # a negative one wraps in SciPy, as narrower ones do here
            return sc.select(total < 0, sc.cast(sc.cast(total, "int64"), target), sc.cast(total, target))
        return sc.cast(total, target)

    def _input(self, argument: Argument) -> sc.Input:
        if argument.name not in self._inputs:
            shape: list[sc.Expr | int] = [*argument.shape]
            if self._recipe.unplaced and shape:
                shape[:1] = sc.sizes("K")
            self._inputs[argument.name] = sc.Input(argument.name, shape, argument.dtype)
        return self._inputs[argument.name]


def _combined(how: Combination, results: Sequence[sc.Expr], target: DType) -> sc.Expr:
    """As NumPy's arithmetic in place gives it, in which integers wrap."""
    if all(result.dtype.kind == "b" for result in results):
        return sc.cast(functools.reduce(operator.xor if how == "difference" else operator.or_, results), target)
    if how == "difference":
        first, second = (sc.cast(each, np.result_type(target, *(r.dtype for r in results))) for each in results)
        return sc.cast(first - second, target)
    total = sc.cast(functools.reduce(operator.add, (r * r if how == "norm" else r for r in results)), target)
    if how == "sum":
        return total
    return sc.cast(sc.sqrt(total if target.kind == "f" else sc.cast(total, "float64")), target)


def _whole_within_rounding(total: sc.Expr, taps: int, source: DType) -> sc.Expr:
    """The nearest whole number, if only the rounding of the weights and of their sum parts `total` from it.

    Truncation would take a level off such a sum, which is what a flat region gives.
    """
    # Terms of both signs can be larger than their sum, by about as much as an element holds.
    cancelled = 256 ** min(source.itemsize, 2)
    whole, rounding = sc.round(total), (taps + 2) * float(np.finfo(total.dtype).eps)
    return sc.select(abs(total - whole) <= (abs(total) + cancelled) * rounding, whole, total)

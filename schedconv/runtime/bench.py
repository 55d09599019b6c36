"""Times kernels of one algorithm on the same arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..analysis.cards import Card
from ..analysis.work import ideal_bytes
from ..ir.expr import DType
from ..ir.index import Size
from ..lang.algorithm.pipeline import Pipeline
from ..lang.algorithm.shapes import by_name, shape_of
from ..lang.arrays import to_host
from ..lang.schedule.directives import PlaceDirective, StageDirective
from ..lang.schedule.schedule import Schedule

if TYPE_CHECKING:
    from .kernel import Kernel


def small_range(dtype: DType) -> tuple[int, int]:
    """The ends of the whole numbers whose sums stay exact."""
    return {"b": (0, 1), "u": (0, 6)}.get(dtype.kind, (-3, 3))


def steady_inputs(schedule: Schedule) -> set[str]:
    """The inputs that it places or repacks, which a user would bind."""
    tensors = (d for d in schedule._directives if isinstance(d, PlaceDirective | StageDirective))
    return {d.tensor for d in tensors if isinstance(d, PlaceDirective) or d.space == "global"}


class Bench:
    """Arrays on the device at full size, in enough sets that none is still in a GPU's L2 when its turn comes."""

    def __init__(self, pipeline: Pipeline, sizes: Mapping[Size, int], timing: ModuleType) -> None:
        self._timing, self._pipeline = timing, pipeline
        self._sizes, self._bytes = by_name(sizes), ideal_bytes(pipeline, sizes)
        self.inputs = {
            b.name: timing.random_array(shape_of(b, sizes), b.dtype, *small_range(b.dtype), seed)
            for seed, b in enumerate(pipeline.given)
        }
        count = timing.sets_past_the_cache(self._bytes)
        self._sets = [self.inputs, *({name: a.copy() for name, a in self.inputs.items()} for _ in range(count - 1))]
        self.outs = [
            [timing.random_array(shape_of(b, sizes), b.dtype, 0, 1, 0) for b in pipeline.outputs] for _ in self._sets
        ]

    def measure(self, card: Card) -> Card:
        """The card, with its ceilings as they are at this size."""
        half = max(-(-self._bytes // 2), 1)
        speed = 2 * half / self._timing.quickest_copy_microseconds(half, len(self._sets)) / 1e3
        return replace(card, gigabytes_per_second=speed, teraflops=self._timing.multiply_adds_a_microsecond() / 5e5)

    def bind(self, kernel: Kernel, steady: set[str]) -> Kernel:
        """The kernel with the `steady` inputs bound, and the scalars."""
        chosen = (name for name in kernel._unbound if name in steady or not self.inputs[name].shape)
        return kernel.bind(**{name: self.inputs[name] for name in chosen})

    def result(self, kernel: Kernel) -> Any:
        """A kernel's result, on the host."""
        result = self.call(kernel, 0)()
        return tuple(to_host(array).copy() for array in result) if self._pipeline.several else to_host(result).copy()

    def microseconds(self, kernel: Kernel, samples: int = 9) -> float:
        calls = [self.call(kernel, n) for n in range(len(self._sets))]
        return float(self._timing.queued_microseconds(calls, samples))

    def call(self, kernel: Kernel, n: int) -> Callable[[], Any]:
        arrays = {name: array for name, array in self._sets[n].items() if name in kernel._unbound}
        out = tuple(self.outs[n]) if self._pipeline.several else self.outs[n][0]
        return partial(kernel, **arrays, out=out, sizes=self._sizes)

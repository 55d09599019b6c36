"""What the graph is told about a call: the sizes that are cut, and how each axis of each array follows them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ...ir.expr import Buffer, DType
from ...ir.index import Index, Size
from ...ir.text import show_index
from ...lang.algorithm.pipeline import Pipeline
from .reach import Reach, Whole, rate_of, reach_along
from .windows import Span


@dataclass(frozen=True)
class Cut:
    length: int
    reach: Reach


@dataclass(frozen=True)
class Along:
    """An axis follows a `size` that is cut, or else each piece holds all of it, and `why` may say why."""

    span: Span
    size: str | None = None
    why: str = ""


@dataclass(frozen=True)
class CutInput:
    name: str
    dtype: DType
    axes: tuple[Along, ...]


class Cuts:
    """Cuts as many of the `wanted` sizes as the algorithm allows."""

    def __init__(self, pipeline: Pipeline, sizes: Mapping[Size, int], wanted: Iterable[Size]) -> None:
        self._sizes = sizes
        self._reaches: dict[Size, Reach] = {}
        self._whole: dict[Size, str] = {}
        for size in wanted:
            try:
                self._reaches[size] = reach_along(pipeline, size, sizes, self._reaches)
            except Whole as why:
                self._whole[size] = str(why)
        self.by_name = {size.name: Cut(sizes[size], reach) for size, reach in self._reaches.items()}

    def operand(self, buffer: Buffer) -> CutInput:
        return CutInput(buffer.name, buffer.dtype, tuple(map(self._along, buffer.shape)))

    def _along(self, extent: Index) -> Along:
        elements = extent.evaluate(self._sizes)
        for size, reach in self._reaches.items():
            if rate := rate_of(extent, size, reach.period):
                return Along(Span(elements, rate), size.name)
        reasons = (why for size, why in self._whole.items() if size in extent.symbols)
        return Along(Span(elements), why=next(reasons, f"its length is declared as {show_index(extent)}"))

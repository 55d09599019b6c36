"""Answers questions about open lengths by one call's sizes, and keeps the answers as guards for later calls."""

from collections.abc import Iterable, Mapping

from ...errors import AlgorithmError
from ...ir.index import Index, IndexLike, Size, index
from .shapes import Shape, as_shape, shown


class MustBeFixed(Exception):
    """An operator needs these sizes as numbers. The translation starts again with them so."""

    def __init__(self, sizes: Iterable[Size]) -> None:
        self.sizes = frozenset(sizes)


class Sizes:
    def __init__(self, values: Mapping[Size, int], fixed: Iterable[Size] = ()) -> None:
        self.values, self._fixed = values, {size: values[size] for size in fixed}
        self._positive: dict[Index, bool] = {}
        self._numbers: dict[Index, int] = {index(size): number for size, number in self._fixed.items()}

    def known(self, length: Index) -> Index:
        """The length, with numbers for the sizes that are fixed."""
        return length.substitute(self._fixed)

    def serves(self, values: Mapping[Size, int]) -> bool:
        """Whether other sizes would have had the same answers."""
        numbers = all(length.evaluate(values) == number for length, number in self._numbers.items())
        return numbers and all((length.evaluate(values) > 0) == answer for length, answer in self._positive.items())

    def hint(self, length: Index) -> int:
        """Its value in this call, for choices that change no result."""
        return int(length.evaluate(self.values))

    def number(self, length: Index) -> int:
        """Its value, which later calls must share."""
        return length.const if length.fixed else self._numbers.setdefault(length, self.hint(length))

    def fixed(self, lengths: Iterable[IndexLike]) -> list[int]:
        found = list(map(index, lengths))
        if sizes := [symbol for length in found for symbol in length.symbols if isinstance(symbol, Size)]:
            raise MustBeFixed(sizes)
        return [length.const for length in found]

    def less(self, left: IndexLike, right: IndexLike) -> bool:
        low, high = (gap := index(right) - left).range
        return low > 0 if low > 0 or high <= 0 else self._positive.setdefault(gap, self.hint(gap) > 0)

    def equal(self, left: IndexLike, right: IndexLike) -> bool:
        return not (self.less(left, right) or self.less(right, left))

    def clamp(self, value: Index, low: IndexLike, high: IndexLike) -> Index:
        value = index(low) if self.less(value, low) else value
        return index(high) if self.less(high, value) else value

    def alike(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.equal, left, right))

    def broadcast(self, *shapes: Shape) -> Shape:
        rank, lengths = max(map(len, shapes)), []
        for column in zip(*(as_shape([1] * (rank - len(shape))) + shape for shape in shapes)):
            found = [length for length in dict.fromkeys(column) if length != 1]
            found = [length for length in found if not self.equal(length, 1)] if found[1:] else found
            if not all(self.equal(length, found[0]) for length in found):
                raise AlgorithmError(f"the shapes {' and '.join(map(shown, shapes))} do not broadcast")
            lengths.append(min(found, key=lambda length: length.length, default=index(1)))
        return tuple(lengths)

"""How the axes of an array become those of a kernel, so that few kernels serve every shape."""

import math
from collections.abc import Collection, Sequence

_MOST_CHANNELS = 4  # a last axis this short is compiled in: a tile must hold all of it
_NARROW, _TYPICAL_NARROW = 24, 16
_SMALL, _TYPICAL_SMALL, _TYPICAL_LARGE = 2**20, 2**18, 2**26  # elements


class AxisLayout:
    """The axes that a kernel sees.

    Each filtered axis stays, and each run of others becomes one axis, or none if it has one element.
    """

    def __init__(self, shape: Sequence[int], filtered: Collection[int]) -> None:
        self.groups: list[list[int]] = []
        for axis, length in enumerate(shape):
            if axis in filtered or length != 1:
                if not self.groups or axis in filtered or self.groups[-1][0] in filtered:
                    self.groups.append([])
                self.groups[-1].append(axis)
        self.groups = self.groups or [[]]
        self.position = {axis: n for n, group in enumerate(self.groups) for axis in group}
        self.letters = self._letters(filtered)
        columns = self.merged(shape)[-1] if len(self.groups) > 1 else math.inf
        self.last = int(columns) if columns <= _MOST_CHANNELS else None
        self._columns = self.last or (_TYPICAL_NARROW if columns <= _NARROW else None)
        self.small = math.prod(shape) <= _SMALL

    def merged(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis] for axis in group) for group in self.groups)

    def typical(self) -> tuple[int, ...]:
        """The shape to choose a schedule for. It is the same for all arrays of a class, whichever comes first."""
        elements, last = _TYPICAL_SMALL if self.small else _TYPICAL_LARGE, [self._columns] if self._columns else []
        rank = len(self.groups) - len(last)
        return (*[1 << round(math.log2(elements / math.prod(last)) / rank)] * rank, *last)

    def _letters(self, filtered: Collection[int]) -> tuple[str, ...]:
        """The axes' names.

        From the last, filtered axes are x, y, z, a3, a4. The others are c after them, and n, n1, n2 elsewhere.
        """
        swept, carried, letters = 0, 0, list[str]()
        for group in reversed(self.groups):
            if group and group[0] in filtered:
                letters.append("xyz"[swept] if swept < 3 else f"a{swept}")
                swept += 1
            elif filtered and not letters:
                letters.append("c")
            else:
                letters.append(f"n{carried or ''}")
                carried += 1
        return tuple(reversed(letters))

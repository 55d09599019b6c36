"""What the automatic scheduler is told, and how it records each decision so that the tuner can make it otherwise."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar, cast

from ...analysis.cards import Card
from ...ir.expr import Buffer
from ...ir.hardware import ARCHS, Arch
from ...ir.index import Index, Size, Var

T = TypeVar("T", bound=Hashable)
Engine: TypeAlias = Literal["plain", "async", "bulk"]
_ENGINES: tuple[Engine, ...] = ("async", "bulk", "plain")
_COSTLY = ("depth", "slices", "ring", "unrolled")
_UNTOLD_SIZE = 8192
_USUAL_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Goal:
    """What to schedule for. `arch` sets a block's limits, and the `card`, which may be newer, how many run at once."""

    arch: Arch
    card: Card
    sizes: Mapping[Size, int] = field(default_factory=dict)  # those that calls are expected to have
    untold: int = _UNTOLD_SIZE  # stands for any other
    _lengths: dict[Var, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def multiprocessors(self) -> int:
        return self.card.multiprocessors

    def shared_bytes(self, resident: int) -> int:
        """The shared memory for each of so many blocks on one multiprocessor."""
        return min(self.arch.shared_bytes, ARCHS[self.card.arch].shared_bytes // resident)

    def length(self, axis: Var) -> int:
        """The expected extent. A size that nobody has told is taken to be large."""
        if axis not in self._lengths:
            self._lengths[axis] = self.expected(axis.extent)
        return self._lengths[axis]

    def points(self, loops: Iterable[Var]) -> int:
        """The expected steps of these loops, one inside another."""
        return math.prod(map(self.length, loops))

    def expected(self, extent: Index) -> int:
        if extent.fixed:
            return max(extent.const, 1)
        return max(int(extent.evaluate({**dict.fromkeys(extent.symbols, self.untold), **self.sizes})), 1)

    def bytes(self, array: Buffer) -> int:
        return math.prod(map(self.expected, array.shape)) * array.dtype.itemsize

    def for_arrays(self, arrays: Iterable[Buffer]) -> "Goal":
        """The goal with untold sizes that make the array with the most of them as large as a photograph."""
        untold = ([extent for extent in array.shape if not extent.symbols <= self.sizes.keys()] for array in arrays)
        return replace(self, untold=round(_USUAL_ELEMENTS ** (1 / max(1, *map(len, untold), 1))))

    def told_shape(self, array: Buffer) -> list[int]:
        """The array's shape, with 0 for a length that nobody has told."""
        return [n.evaluate(self.sizes) if n.symbols <= self.sizes.keys() else 0 for n in array.shape]

    def knows(self, *axes: Var) -> bool:
        """Whether all their lengths are fixed or told."""
        return all(axis.extent.symbols <= self.sizes.keys() for axis in axes)


@dataclass(frozen=True)
class Choice:
    value: Hashable
    options: tuple[Hashable, ...]  # in order, where they have one; the value is among them


class Choices:
    """Makes and records the scheduler's decisions.

    A decision takes the value that its rule gives, unless `settings` holds another of its options.
    """

    def __init__(
        self, settings: Mapping[str, Hashable], made: dict[str, Choice], prefix: str = "", modest: bool = False
    ) -> None:
        self._settings, self._made, self._prefix, self.modest = settings, made, prefix, modest

    def within(self, name: str, modest: bool = False) -> "Choices":
        """The same choices, under a name's prefix.

        The rings and the unrolled code of a `modest` kernel are shorter than usual.
        """
        return Choices(self._settings, self._made, f"{self._prefix}{name}.", modest or self.modest)

    def pick(self, name: str, rule: T, others: Iterable[T]) -> T:
        options = list(dict.fromkeys((*others, rule)))
        if all(isinstance(option, int) for option in options):
            cast(list[int], options).sort()
        if self.modest and name in _COSTLY:
            rule = options[max(options.index(rule) - 1, 0)]
        wanted = self._settings.get(self._prefix + name, rule)
        value = options[options.index(wanted)] if wanted in options else rule
        self._made[self._prefix + name] = Choice(value, tuple(options))
        return value

    @property
    def all_usual(self) -> bool:
        """Whether the settings leave every decision under the prefix to its rule."""
        return not any(name.startswith(self._prefix) for name in self._settings)

    def record(self, made: Mapping[str, Choice]) -> None:
        """Takes decisions that were made with no prefix."""
        self._made |= {self._prefix + name: choice for name, choice in made.items()}

    def engine(self, rule: Engine) -> Engine:
        return self.pick("copy", rule, _ENGINES)

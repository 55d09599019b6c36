"""Lets lowering ask about the call that it is lowering for, and records the answers.

The program is then right for every call that would answer the same.
"""

from collections import defaultdict
from collections.abc import Iterable

from ..ir.bounds import Predicate, equal, proves
from ..ir.expr import Access
from ..ir.index import Atom, Index, Product, Size, factors, index, product, step
from ..ir.program import Aligned, Condition, Facts


class Variant:
    def __init__(self, call: Facts | None) -> None:
        """With no call, every answer is yes: what is left is what fixed sizes decide."""
        self._call = call
        self.answers: dict[Condition, bool] = {}

    def ask(self, conditions: Iterable[Condition]) -> bool:
        conditions = [c for c in conditions if not (isinstance(c, Predicate) and proves(c))]
        if any(isinstance(condition, Predicate) and not condition.symbols for condition in conditions):
            return False
        call = self._call
        return call is None or all(self.answers.setdefault(c, call.meets(c)) for c in conditions)

    def would_say(self, condition: Condition) -> bool:
        """The answer, which is not recorded."""
        return self._call is None or self._call.meets(condition)


def multiple_of(value: Index, size: int) -> list[Condition]:
    """Conditions on the sizes under which `value` is a multiple of `size` in every iteration."""
    scales: dict[Product, Index] = defaultdict(lambda: index(0), {Product(()): index(value.const)})
    for atom, factor in value.terms.items():
        counters = tuple(part for part in factors(atom) if not _sizes_only(part))
        scales[Product(counters)] += product(p for p in factors(atom) if p not in counters) * (factor * step(atom))
    return [equal(scale % size, 0) for scale in scales.values()]


def alignment(access: Access, elements: int) -> list[Condition]:
    """Conditions under which `elements` elements from `access` on can move as one vector."""
    conditions = multiple_of(access.address, elements)
    if access.buffer.space == "global":
        conditions.append(Aligned(access.buffer.name, elements * access.dtype.itemsize))
    return conditions


def widths(most: int) -> list[int]:
    """The powers of two from `most` down to 2."""
    return [1 << power for power in range(most.bit_length() - 1, 0, -1)]


def _sizes_only(atom: Atom) -> bool:
    return all(isinstance(symbol, Size) for symbol in Index({atom: 1}).symbols)

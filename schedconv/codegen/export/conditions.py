"""What sizes must meet for an algorithm to be defined, as tests that C can make."""

from collections.abc import Iterator

from ...ir.bounds import Predicate, Predicates, at_most, less, unproven
from ...ir.expr import Expr
from ...ir.index import Atom, Div, Index, Mod, Size, Var, index, operands, product
from ...lang.algorithm.lookups import LONGEST
from ...lang.algorithm.pipeline import Pipeline, reads
from ...lang.algorithm.shapes import divisors


def size_conditions(pipeline: Pipeline) -> list[tuple[Predicates, Predicate]]:
    """Pairs of a premise and a test that sizes must pass under it. Past a `%` of an axis, some good sizes fail."""
    extents = [extent for buffer in pipeline.inputs for extent in buffer.shape]
    extents += [axis.extent for d in pipeline.definitions.values() for axis in d.axes + d.reduced]
    basic = unproven(at_most(0, extent) for extent in extents)
    found: dict[tuple[Predicates, Predicate], None] = {((), test): None for test in basic}
    for definition in pipeline.definitions.values():
        counts = [var.extent for var in definition.looked_up]
        limits = [*(less(0, n) for n in counts + divisors(definition)), *(at_most(n, LONGEST) for n in counts)]
        live = unproven(less(0, axis.extent) for axis in definition.axes)
        found |= {(live, test): None for test in unproven(limits, basic + live)}
        for root in definition.exprs:
            axes = definition.axes + (() if root is definition.result else definition.reduced)
            made = unproven(less(0, axis.extent) for axis in axes)
            for test in unproven(_read_conditions(root), basic + made):
                if test.symbols:  # `compile` has checked the others, point by point
                    found[made, test] = None
    return list(found)


def _read_conditions(root: Expr) -> Iterator[Predicate]:
    for read in reads(root):
        for test in unproven(read.bounds):
            yield Predicate(_extreme(test.left, True), test.relation, _extreme(test.right, False))
        yield from (less(0, n) for n, mode in zip(read.buffer.shape, read.modes) if mode not in (None, "constant"))


def _extreme(value: Index, highest: bool) -> Index:
    """The highest or the lowest value of an index, over all values of the axes."""
    terms = (_atom_extreme(atom, highest == (factor > 0)) * factor for atom, factor in value.terms.items())
    return sum(terms, index(value.const))


def _atom_extreme(atom: Atom, highest: bool) -> Index:
    if all(isinstance(symbol, Size) for symbol in Index({atom: 1}).symbols):
        return index(atom)
    match atom:
        case Var(_, limit) | Mod(_, limit):
            return limit - 1 if highest else index(0)
        case Div(value, divisor):
            return _extreme(value, highest) // divisor
    if all(factor.range[0] >= 0 for factor in operands(atom)):
        return product(_extreme(factor, highest) for factor in operands(atom))
    # No factor is further from zero than the length of its range plus the square of an end of it.
    ends = ((_extreme(factor, False), _extreme(factor, True)) for factor in operands(atom))
    return product(high - low + low * low for low, high in ends) * (1 if highest else -1)

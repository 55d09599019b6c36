"""Stores the outputs of a vectorized loop, as wide as the call's alignment allows."""

from collections.abc import Callable

from ...ir import expr as ir
from ...ir.bounds import Predicate, Predicates, equal, less, unproven
from ...ir.expr import Access, Buffer, Expr
from ...ir.hardware import VECTOR_BYTES
from ...ir.index import Index, Size, Var, index
from ...ir.program import Aligned, Condition
from ...ir.stmt import FULLY, Body, Copy, Declare, For, If, Store, guarded
from ...ir.text import show_index, show_shape
from ..variant import Variant, alignment, multiple_of, widths
from .loops import Loop

_NEVER: list[Condition] = [less(0, 0)]


def vector_lanes(loop: Loop, element: Access) -> int:
    """The elements of the widest store that any call allows."""
    return _widest(loop, element, Variant(None), VECTOR_BYTES // element.dtype.itemsize, ())


def _widest(loop: Loop, element: Access, variant: Variant, most: int, live: Predicates) -> int:
    fits = (width for width in widths(most) if loop.extent.const % width == 0)
    return next((width for width in fits if variant.ask(vector_conditions(loop.var, element, live, width))), 1)


def vector_store(
    loop: Loop, element: Access, value: Expr, live: Predicates, exists: Predicates, variant: Variant
) -> tuple[For, Var]:
    """The loop in steps of one vector, and the counter of its lanes. Only the stores differ between variants."""

    def at(position: Index) -> Callable[[Index], Index]:
        return lambda old: old.substitute({loop.var: position})

    def tests_at(tests: Predicates, position: Index) -> Predicates:
        return tuple(test.map(at(position)) for test in tests)

    def element_at(access: Access, position: Index) -> Access:
        return access.buffer[tuple(map(at(position), access.indices))]

    lanes = vector_lanes(loop, element)
    if lanes == 1 and element.dtype.itemsize < VECTOR_BYTES:
        _refuse(loop, element)
    start, lane = Var(loop.name, loop.extent, lanes), Var("element", index(lanes))
    here = index(start) + lane

    body: Body = ()
    if isinstance(value, Access) and value.buffer.space == "registers" and value.indices[-1:] == (index(loop.var),):
        source, origin = value, index(start)
    else:
        result = Buffer(f"{element.buffer.name}_vector", element.dtype, (index(lanes),), "registers")
        compute = (Store(result[[lane]], ir.map_indices(value, at(here))),)
        body = Declare(result), For(lane, guarded(tests_at(live + exists, here), compute, optional=True), FULLY)
        source, origin = result[[loop.var]], index(0)

    def stores(width: int, tests: Predicates) -> Body:
        part = Var("element", index(lanes), width)
        store = Copy(element_at(element, index(start) + part), element_at(source, origin + part), width)
        return (For(part, guarded(tests_at(tests, index(start) + part), (store,)), FULLY),)

    # Where the call's rows are not all aligned, some still are, and each thread finds out for its own.
    promised = _widest(loop, element, variant, lanes, live)
    choices = stores(promised, live)
    all_live: Predicates = ()
    for position in reversed(range(lanes)):
        all_live += unproven(tests_at(live, index(start) + position), all_live)
    for width in reversed(widths(lanes)):
        if width > promised and variant.ask([Aligned(element.buffer.name, width * element.dtype.itemsize)]):
            aligned = equal(element_at(element, index(start)).address % width, 0)
            choices = (If((aligned, *all_live), stores(width, ()), choices),)
    return For(start, body + choices, loop.unroll), lane


def vector_conditions(var: Var, element: Access, live: Predicates, width: int) -> list[Condition]:
    """The conditions for lanes that lie side by side, from an aligned address, and are all live or all dead."""
    start, lane = index(Var("start", var.extent, width)), Var("lane", index(width))
    first = element.buffer[[position.substitute({var: start}) for position in element.indices]]
    if element.address.substitute({var: start + lane}) - first.address != index(lane):
        return _NEVER
    lanes = [c for test in live for c in _same_for_all(test.substitute({var: start + lane}), lane)]
    return alignment(first, width) + lanes


def _same_for_all(test: Predicate, lane: Var) -> list[Condition]:
    """The conditions under which all lanes agree on a test.

    `a + b < 0` does not depend on `0 <= b < n` if `a` is a multiple of `n`.
    """
    gap = test.gaps[0] - 1
    varying = Index({atom: factor for atom, factor in gap.terms.items() if lane in index(atom).symbols})
    low, high = varying.range
    return multiple_of(gap - varying, int(high) + 1) if low == 0 and high < VECTOR_BYTES else _NEVER


def _refuse(loop: Loop, element: Access) -> None:
    assert loop.vectorized
    step = element.address.substitute({loop.var: 1}) - element.address.substitute({loop.var: 0})
    if loop.extent.const > 1 and step != 1:
        apart = show_index(step) if all(isinstance(symbol, Size) for symbol in step.symbols) else "some"
        raise loop.vectorized.error(
            f"the outputs of {loop.name} lie {apart} elements apart in {element.buffer.name}, not side by "
            "side; vectorize the innermost part of the last axis"
        )
    raise loop.vectorized.error(
        f"no vector fits {loop.name}, of extent {loop.extent.const}, in {element.buffer.name}, of "
        f"{show_shape(element.buffer.shape)} elements: the loop, its first output and the rows must all be even; "
        "change them, or leave out vectorize"
    )

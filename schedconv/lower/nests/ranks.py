"""The statements of a rank: a network where its loops are unrolled, and otherwise a search by counting."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir import expr as ir
from ...ir.bounds import Predicates, less, unproven
from ...ir.expr import Access, Buffer, Const, DType, Expr, IndexValue, Op, Reduce
from ...ir.index import Index, Var, flatten, index, operands, product
from ...ir.keys import from_key, key_of, key_type, to_key
from ...ir.networks import Network, rank_network
from ...ir.ops import identity, in_type, is_float
from ...ir.regions import all_values, somewhere
from ...ir.stmt import FULLY, Body, Declare, For, Section, Select, Store, guarded
from ...ir.stmt import loops as plain_loops
from ...ir.text import show_shape
from ...lang.algorithm import types
from ...lang.algorithm.conditions import all_of, conditions_of, count_of, is_constant, mask_of, only_where
from ...lang.algorithm.types import INT32, INT64, arithmetic, comparison
from ..variant import Variant

_MOST_IN_REGISTERS = 256  # terms of a window on a GPU
_MOST_TAPS = 1024  # with those that a mask rules out
MOST_ELEMENTS, _MOST_OUTPUTS = 1536, 64  # of all of a network's windows


class Ranked(NamedTuple):
    body: Body
    value: Expr


@dataclass(frozen=True)
class Window:
    """A rank with its constant conditions worked out: the `term` at `place`, among the taps where `mask` is true."""

    axes: tuple[Var, ...]
    term: Expr
    mask: np.ndarray[tuple[int, ...], np.dtype[np.bool_]]
    place: int

    def network(self, counts: Sequence[int], strides: Sequence[int], tops: bool) -> Network:
        """For so many outputs along each axis, whose windows lie so far apart."""
        mask = np.flip(self.mask, tuple(d for d, stride in enumerate(strides) if stride < 0))
        shape = self.shape(counts, strides)
        taps = tuple(np.ravel_multi_index(np.nonzero(mask), shape).tolist())
        return rank_network(shape, taps, tuple(counts), tuple(map(abs, strides)), self.place, tops)

    def shape(self, counts: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
        return tuple(n + abs(stride) * (count - 1) for n, count, stride in zip(self.mask.shape, counts, strides))

    def shared_by(self, output: Var) -> tuple[int, int] | None:
        """The number of the axis along which a step of the output moves the window, and how far, if the two overlap."""
        positions = {at.substitute({output: output}) for node in ir.nodes(self.term) for at in ir.own_indices(node)}
        parts = [part for at in positions for part in (at, *(each for atom in at.atoms() for each in operands(atom)))]
        for d, tap in enumerate(self.axes):
            for stride in sorted(
                {p.terms[output] // p.terms[tap] for p in parts if output in p.terms and tap in p.terms}
            ):
                moved = {output: index(0), tap: index(output) * stride + tap}
                if 0 < abs(stride) < tap.extent.const and all(at.substitute(moved) == at for at in positions):
                    return d, stride
        return None


def window_of(rank: Reduce, on_cpu: bool) -> Window | None:
    """None if no network can take it: its terms are many, or only data tells their number."""
    if count_of(rank.axes) > _MOST_TAPS or not all(axis.extent.fixed and axis.extent.const for axis in rank.axes):
        return None
    conditions, value = conditions_of("rank", rank.term)
    known = [each for each in conditions if is_constant(each, rank.axes)]
    mask, others = mask_of(known, rank.axes), [each for each in conditions if each not in known]
    place = index(int(mask.sum()) // 2) if rank.place is None else rank.place
    if (others and rank.place is None) or not (
        place.fixed and place.const < mask.sum() <= (_MOST_TAPS if on_cpu else _MOST_IN_REGISTERS)
    ):
        return None
    return Window(rank.axes, only_where("rank", others, value), mask, place.const)


def by_network(
    window: Window, name: str, tile: Sequence[Var], apart: Collection[Var], live: Predicates, keyed: bool
) -> Ranked:
    """The outputs of the `tile` share one network as far as their windows overlap, but for the loops to keep `apart`.

    Floats that are `keyed` are compared as integers, and the largest of each window then tells whether it has a NaN.
    """
    counts, strides, sharing = [1] * len(window.axes), [1] * len(window.axes), dict[int, Var]()
    for var in (var for var in reversed(tile) if var not in apart):
        if (found := window.shared_by(var)) and found[0] not in sharing and _is_plain(live, var, sharing.values()):
            d, strides[found[0]] = found
            counts[d] = var.extent.const
            if math.prod(window.shape(counts, strides)) > MOST_ELEMENTS or math.prod(counts) > _MOST_OUTPUTS:
                counts[d] = 1
            else:
                sharing[d] = var
    shape, dtype = window.shape(counts, strides), window.term.dtype
    keyed = is_float(dtype) and (keyed or dtype.itemsize < 4)
    network = window.network(counts, strides, keyed)
    counters = [Var(axis.name, index(n), reduces=True) for axis, n in zip(window.axes, shape)]

    place: dict[Var, Index] = dict.fromkeys(sharing.values(), index(0))
    readers = {}  # the first and the last output that reads an element
    for d, (axis, counter, stride) in enumerate(zip(window.axes, counters, strides)):
        place[axis] = index(counter) if stride > 0 else axis.extent - 1 - counter
        if d in sharing:
            readers[sharing[d]] = (index(counter) - axis.extent) // abs(stride) + 1, index(counter) // abs(stride)
    tests = (somewhere(test, ends) or test for test in live for ends in (readers, all_values(readers)))
    term = ir.substitute(window.term, place)
    term = to_key(term) if keyed else term
    terms = Buffer(f"{name}_terms", term.dtype, (index(network.inputs),), "registers")
    picks = Buffer(f"{name}_picks", term.dtype, (index(len(network.outputs)),), "registers")
    load = Store(terms[[flatten(list(map(index, counters)), list(map(index, shape)))]], term)

    number = flatten([index(sharing.get(d, 0)) for d in range(len(counts))], list(map(index, counts)))
    value: Expr = picks[[number]]
    if keyed:
        top = picks[[number + math.prod(counts)]]
        value = from_key(_select(comparison("equal", top, identity("rank", top.dtype)), top, value), dtype)
    result = _registers(name, dtype, tile)
    body = (
        Declare(terms),
        *plain_loops(counters, guarded(unproven(tests), (load,), optional=True)),
        Declare(picks),
        Select(picks[[0]], terms[[0]], network),
        *plain_loops(sharing.values(), (Store(result, value),), FULLY),
    )
    others = (var for var in tile if var not in sharing.values())
    outputs = f"{show_shape(n for n in counts if n > 1)} windows" if sharing else "a window"
    comment = f"Select place {window.place} of {window.mask.sum()} from {outputs}, in {len(network.steps)} steps."
    return Ranked((Declare(result.buffer), Section(comment, ()), *plain_loops(others, body, FULLY)), result)


def _is_plain(tests: Predicates, var: Var, others: Collection[Var]) -> bool:
    """Whether each test on the loop is a bound, and on none of the others."""
    for test in (test for test in tests if var in test.symbols):
        rest = test.gaps[0] - Index({var: test.gaps[0].terms.get(var, 0)})
        if test.relation == "==" or not rest.symbols.isdisjoint((var, *others)):
            return False
    return True


def by_counting(
    rank: Reduce, name: str, tile: Sequence[Var], each_term: Callable[[Body], Body], variant: Variant
) -> Ranked:
    """Finds the rank's key bit by bit: a bit is set if no more than `place` terms lie below the key with it."""
    dtype, work, keys = rank.dtype, types.widened(rank.dtype), key_type(rank.dtype)
    counted = INT32 if variant.ask([less(product(axis.extent for axis in rank.axes), 2**31)]) else INT64
    found, trial = _registers(name, keys, tile), _registers(f"{name}_trial", work, tile)
    below, term = _registers(f"{name}_below", counted, tile), in_type(rank.term, work)

    def each(*stores: Store) -> Body:
        return plain_loops(tile, stores, FULLY)

    def start(element: Access, value: Expr) -> Body:
        return Declare(element.buffer), *each(Store(element, value))

    def count(element: Access, test: Expr) -> Store:
        return Store(element, arithmetic("add", element, in_type(test, counted)))

    before: Body = ()
    steps: Body = ()
    top, total = _registers(f"{name}_top", work, tile), _registers(f"{name}_count", counted, tile)
    if is_float(dtype):  # which shows any NaN
        before, steps = start(top, identity("maximum", work)), (Store(top, Op("maximum", (top, term), work)),)
    if rank.place is None:
        before += start(total, Const.of(0, counted))
        steps += (count(total, all_of(conditions_of("rank", rank.term)[0])),)
        place = types.shift("right_shift", total, 1)
    else:
        wide = types.convert(IndexValue(rank.place), INT32 if rank.place.range[1] < 2**31 else INT64)
        place = in_type(types.extreme("minimum", wide, 2**31 - 1) if wide.dtype != counted == INT32 else wide, counted)

    bits = 1 if dtype.kind == "b" else 8 * (keys if is_float(dtype) else dtype).itemsize
    bit = Var("bit", index(bits))
    key = arithmetic(
        "add", found, Op("left_shift", (Const.of(1, keys), in_type(IndexValue(index(bits - 1) - bit), keys)), keys)
    )
    taken = comparison("less_equal", below, place)
    if is_float(dtype):
        taken = types.bitwise("and", taken, comparison("less_equal", key, key_of(identity("rank", work))))
    search = (
        *start(trial, from_key(key, work)),
        *start(below, Const.of(0, counted)),
        *each_term((count(below, comparison("less", term, trial)),)),
        *each(Store(found, _select(taken, key, found))),
    )
    lowest = identity("maximum", keys) if is_float(dtype) else key_of(identity("maximum", dtype))
    value = from_key(found, work)
    value = _select(comparison("not_equal", top, top), top, value) if is_float(dtype) else value
    comment = Section(f"Find the rank's {bits} bits from the highest, by counting the terms below each trial.", ())
    body = *before, *(each_term(steps) if steps else ()), *start(found, lowest), comment, For(bit, search, 1)
    return Ranked(body, in_type(value, dtype))


def _registers(name: str, dtype: DType, tile: Sequence[Var]) -> Access:
    return Buffer(name, dtype, tuple(var.extent for var in tile), "registers")[tile]


def _select(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Op("select", (test, then, otherwise), then.dtype)

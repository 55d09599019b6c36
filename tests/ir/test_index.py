"""The index algebra and its prover, against Python's integers at every point."""

import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from schedconv.ir.bounds import highest, less, lowest, proves
from schedconv.ir.index import Size, Var, flatten, index, unflatten

N = Size("N")
A, B, C = Var("a", index(5)), Var("b", index(12), step=4), Var("c", index(N))
GRID = np.meshgrid(np.arange(5), np.arange(0, 12, 4), np.arange(7), np.arange(1, 8))
POINTS = {symbol: values[GRID[2] < GRID[3]] for symbol, values in zip((A, B, C, N), GRID)}

LEAVES = st.sampled_from([(index(s), POINTS[s]) for s in POINTS]) | st.integers(-9, 9).map(lambda n: (index(n), n))
DIVISORS = st.sampled_from([1, 2, 3, 4, 6, 8, 12, -2, -4]).map(lambda n: (index(n), n))


def combine(op, left, right):
    return op(left[0], right[0]), op(left[1], right[1])


PAIRS = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(combine, st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.builds(combine, st.sampled_from([operator.floordiv, operator.mod, operator.mul]), inner, DIVISORS)
    ),
    max_leaves=8,
)


@settings(max_examples=600)
@given(PAIRS)
def test_an_index_has_the_value_the_range_and_the_stride_of_plain_arithmetic(pair):
    value, want = pair
    assert np.all(value.evaluate(POINTS) == want)
    assert value.range[0] <= np.min(want) and np.max(want) <= value.range[1]
    assert np.all((want - value.const) % value.stride == 0) if value.terms else np.all(want == value.const)


@settings(max_examples=300)
@given(PAIRS, st.lists(st.tuples(PAIRS, PAIRS), max_size=3))
def test_bounds_hold_wherever_the_facts_do(pair, sides):
    facts = [less(left[0], right[0]) for left, right in sides]
    where = np.ones(len(POINTS[A]), bool)
    for left, right in sides:
        where &= left[1] < right[1]
    values = np.broadcast_to(pair[1], where.shape)[where]
    assert np.all(values <= highest(pair[0], facts)) and np.all(values >= lowest(pair[0], facts))


def test_a_quotient_and_its_remainder_recombine():
    f = index(Var("f", index(208)))
    assert (f // 30 + A) * 30 + f % 30 + B == f + index(A) * 30 + B
    assert f // N * N + f % N == f


def test_the_parts_of_a_split_and_fused_counter_make_its_address_again():
    counter = index(Var("block", index(224))) * 896 + index(Var("step", index(28))) * 32 + Var("lane", index(32))
    shape = [index(64), index(56), index(56)]
    assert flatten(unflatten(counter, shape), shape) == counter


def test_a_strided_valid_convolution_is_proved_in_bounds():
    y, k = Var("y", (index(N) - 3) // 2 + 1), Var("k", index(3))
    assert proves(less(index(y) * 2 + k, N))
    assert not proves(less(index(y) * 2 + k + 1, N))

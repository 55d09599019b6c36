"""`cover` against the values that an index really takes."""

import numpy as np
import pytest

from schedconv.ir.index import Size, Var, fold, index
from schedconv.ir.regions import FAR, Interval, cover

X, K = Var("x", index(Size("W"))), Var("k", index(5))
x, k = index(X), index(K)


@pytest.mark.parametrize("part", [1, 3, 4, 8])
@pytest.mark.parametrize("position", [x * 2 + k - 3, k - x, (x + k) // 2, x * 147 // 160 + k, x // 4 * 8 + k])
def test_an_interval_is_as_long_as_the_longest_part(position, part):
    starts, within = np.arange(0, 320 * part, part)[:, None, None], np.arange(part)[:, None]
    values = position.evaluate({X: starts + within, K: np.arange(5)})
    lengths = np.ptp(values, axis=(1, 2)) + 1
    found = cover(position, {X: Interval.moving(part, 0), K: Interval(0, 4)})
    if found.ragged:
        assert lengths.min() <= found.length <= lengths.max() + 1
    else:
        assert set(lengths) == {found.length}


def test_places_that_are_no_fixed_distance_apart_share_no_box():
    loops = {X: Interval.moving(8, 0), K: Interval.moving(1, 1)}
    others = x + 3, fold("wrap", x + 3, X.extent), x + k, x * 2, x + X.extent
    assert [cover(x, loops).hull(cover(other, loops)).length > FAR for other in others] == [0, 0, 1, 1, 1]

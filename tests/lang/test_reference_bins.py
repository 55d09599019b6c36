"""The reference takes each term of a histogram to its one bin, and gives what trying every bin would."""

from unittest import mock

import numpy as np
import pytest

import schedconv as sc
from schedconv.lang.algorithm import reference

y, x, u, v, k = sc.axes(y=6, x=7, u=5, v=4, k=2)
CONDITIONS = {
    "a bin": lambda a: a[y, x] == u,
    "two bins": lambda a: (u == a[y, x]) & (y == v),
    "falling labels": lambda a: a[y, x] == 6 - 2 * u,
    "labels that repeat": lambda a: a[y, x] == u // 2,
    "labels from data": lambda a: a[y, x] == a[0, u],
    "a key for each row": lambda a: a[v, x] == u,
    "keys that cross": lambda a: (a[v, x] == u) & (a[y, u] == v),
    "one axis twice": lambda a: (a[y, x] == u) & (x == u),
    "its own label": lambda a: a[y, u] == u,
    "a key that is a maximum": lambda a: sc.max(a[y, k], k) == u,
    "a label that is a maximum": lambda a: sc.max(a[u, k], k) == a[y, x],
    "either": lambda a: (a[y, x] == u) | (y == v),
    "more": lambda a: (a[y, x] == u) & (x > v),
}


@pytest.mark.parametrize("dtype", ["int8", "uint32", "float32", "bfloat16"])
@pytest.mark.parametrize("reduce", [sc.sum, sc.max, sc.min])
@pytest.mark.parametrize("name", CONDITIONS)
def test_it_is_the_definition(name, reduce, dtype):
    a, func = sc.Input("a", (6, 7), dtype), sc.Func("func")
    func[u, v] = reduce(a[y, x] + a[u, v], (y, x), where=CONDITIONS[name](a))
    data = np.random.default_rng(0).integers(-2, 8, (6, 7)).astype(a.dtype)
    data[0] = [3, 0, 7, 1, 2, 2, 5]
    if "float" in dtype:
        data[0, 2], data[5, 1], data[2, 6] = np.nan, np.nan, 1.5
    with mock.patch.object(reference, "_bins", return_value={}):
        want = sc.reference(func, a=data)
    np.testing.assert_array_equal(sc.reference(func, a=data).astype(float), want.astype(float))


def test_a_million_values_go_to_a_million_bins():
    (n, level), counts = sc.axes(n=10**6, level=10**6), sc.Func("counts")
    counts[level] = sc.sum(1, n, where=sc.Input("values", (10**6,), "int32")[n] == level)
    values = np.random.default_rng(0).integers(0, 10**6, 10**6, np.int32)
    np.testing.assert_array_equal(sc.reference(counts, values=values), np.bincount(values, minlength=10**6))


def test_with_no_terms_no_label_is_read():
    a, (row,), func = sc.Input("a", (0, 7), "int32"), sc.axes(row=0), sc.Func("func")
    func[u] = sc.sum(1, (row, x), where=a[row, x] == a[0, u])
    assert sc.reference(func, a=np.zeros((0, 7), "int32")).tolist() == [0] * 5

"""Large host arrays, which go to the GPU and back through the ring of pinned buffers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schedconv as sc

pytestmark = pytest.mark.gpu
PIECE = 2**20  # elements


@pytest.fixture(scope="module")
def kernel():
    a, b = (sc.Input(name, sc.sizes("N"), "int32") for name in "ab")
    (i,), difference = sc.axes(i=a.shape[0]), sc.Func("difference")
    difference[i] = a[i] - 2 * b[i]
    return sc.compile(difference, device="cuda")


def drawn(length, seed=0):
    return np.random.default_rng(seed).integers(-(10**6), 10**6, (2, length), "int32")


@pytest.mark.parametrize("length", [2 * PIECE - 1, 2 * PIECE, 9 * PIECE + 1, 17 * PIECE - 3])
def test_every_piece_arrives(kernel, length):
    a, b = drawn(length)
    np.testing.assert_array_equal(kernel(a=a, b=b), a - 2 * b)


@pytest.mark.parametrize("kind", ["an input", "strided", "swapped"])
def test_a_large_out_on_the_host(kernel, kind):
    a, b = drawn(3 * PIECE + 5)
    want = a - 2 * b
    out = {"an input": a, "strided": np.empty(2 * a.size, "int32")[::2], "swapped": np.empty(a.size, ">i4")}[kind]
    assert kernel(a=a, b=b, out=out) is out
    np.testing.assert_array_equal(out, want)


def test_a_large_input_may_be_changed_right_after_the_call(kernel):
    a, b = drawn(5 * PIECE)
    want, result = a - 2 * b, kernel(a=a, b=pytest.importorskip("cupy").asarray(b))
    a[...] = 0
    kernel(a=a, b=a)  # which takes the same buffers
    np.testing.assert_array_equal(result.get(), want)


def test_threads_share_the_ring(kernel):
    def check(seed):
        a, b = drawn(3 * PIECE, seed)
        np.testing.assert_array_equal(kernel(a=a, b=b), a - 2 * b)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(6)))

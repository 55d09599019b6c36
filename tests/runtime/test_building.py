"""Kernels that are equal but for their names are built once."""

import numpy as np
import pytest
from filters import whole

import schedconv as sc
from schedconv import cache
from schedconv.runtime.cpu.compiler import why_no_compiler
from schedconv.runtime.cuda import nvrtc


def chain(stem, factors, place=None):
    """Each link is a kernel. Only the first may overflow, and only the last reads the taps."""
    (x, k), link, schedule = sc.axes(x=96, k=3), sc.Input("values", (96,), "int32"), sc.Schedule()
    taps = sc.Input("taps", (3,), "int32")
    for n, factor in enumerate([*factors, taps[k]]):
        link, last = sc.Func(f"{stem}{n}"), link
        link[x] = sc.sum(sc.border(last, "wrap")[x + k - 1] * factor, k, "int32") % 97
        schedule = schedule.on(link).tile(x=32)
    return link, schedule.place(taps, place) if place else schedule


def built(*arguments):
    if reason := nvrtc.why_no_compiler("sm_90"):
        pytest.skip(reason)
    kept = sc.compile(*chain(*arguments), device="simulator", arch="sm_90")._variants
    source = kept.source(kept.usual)
    return source, nvrtc.compile_kernels(source, "sm_90", range(len(source.kernels)))


def test_equal_kernels_share_their_code_within_an_algorithm_and_between_two():
    with cache.in_hand({}):
        source, codes = built("link", [2, 3] * 5)
        _, others = built("other", [2] + [3] * 8 + [2])
    assert list(codes) == [(0,), (1, 3, 5, 7, 9), (2, 4, 6, 8), (10,)] and "link9_kernel(" in source.text
    assert all(source.function(n).encode() in code for numbers, code in codes.items() for n in numbers)
    assert {id(code) for code in others.values()} == {id(code) for code in codes.values()}


def test_only_the_readers_of_a_constant_symbol_are_built_with_it_and_last():
    source, codes = built("link", [2] * 10, "constant")
    assert list(codes) == [(0,), tuple(range(1, 10)), (10,)]
    assert source.symbols["taps"].encode() in codes[10,] and source.function(10).encode() in codes[10,]


def test_the_c_compiler_builds_equal_kernels_once():
    if reason := why_no_compiler():
        pytest.skip(reason)
    (func, schedule), inputs = chain("link", [2, 3] * 5), {"values": whole((96,), "int32"), "taps": np.int32([1, 2, 3])}
    with cache.in_hand(codes := {}):
        sc.compile(func, schedule, device="cpu")(**inputs)
    assert sum("schedconv_kernel" in key for key in codes) == 4


@pytest.mark.parametrize("place", [None, "constant"])
def test_kernels_that_share_code_keep_their_own_arrays(device, place):
    func, schedule = chain("link", [2, 3] * 5, place)
    inputs = {"values": whole((96,), "int32"), "taps": np.int32([1, 2, 3])}
    np.testing.assert_array_equal(sc.compile(func, schedule, device=device)(**inputs), sc.reference(func, **inputs))

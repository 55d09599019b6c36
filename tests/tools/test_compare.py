"""`sc.compare`, and the pictures."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from filters import BASIC, FUSED, LADDER, TILED, S, arguments, correlation, layer, pointwise, rolled, separable, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from random_algorithms import algorithms

import schedconv as sc
from schedconv import library, testing
from schedconv.analysis.cards import find_card
from schedconv.analysis.pictures.tile import KINDS, kinds_of
from schedconv.analysis.tile import trace_tile
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lang.algorithm.shapes import given_sizes
from schedconv.lower.stages.footprint import View
from schedconv.runtime.devices import SIMULATOR, TARGETS
from schedconv.tools import comparison
from schedconv.tools.checking import quick_inputs

SCHEDULES = {"basic": BASIC, "tiled": TILED, "too large": S.tile(y=64, x=64)}


def test_one_table_with_no_gpu():
    found = sc.compare(correlation(), SCHEDULES, device="simulator", H=8192, W=8192)
    assert [row.right for row in found.rows] == [True, True, None] and "4096 threads" in found["too large"].problem
    assert found["basic"].report.flops_per_loaded_byte == 0.25 and found["tiled"].microseconds is None
    lines = str(found).splitlines()
    assert lines[1].split()[:3] == ["basic", "right", "1024"] and lines[3].split() == ["too", "large", "refused"]
    assert "Nothing was timed" in found._repr_html_()
    (axes,) = found.roofline().axes
    assert [line.get_xdata()[0] for line in axes.lines[2:]] == [row.report.flops_per_byte for row in found.rows[:2]]


def test_a_wrong_kernel_is_found(monkeypatch, device):
    def shifted(self, straight, real=View.read):
        return real(self, [position + 1 for position in straight])

    monkeypatch.setattr(View, "read", shifted)
    found = sc.compare(correlation(), [BASIC, TILED], device=device, H=64, W=64)
    assert [row.right for row in found.rows] == [True, False] and "WRONG" in str(found) and found["1"].problem


def test_rounding_is_not_taken_for_a_fault_and_small_sizes_stay_small():
    N, C, H, W, F, K = sc.sizes("N C H W F K")
    conv = library.conv_layer(
        sc.Input("image", (N, C, H, W), "uint8"),
        sc.Input("w", (F, C, K, K), "float32"),
        then=lambda v: sc.cast(v, "uint8"),
    )
    image, ninths = np.full((1, 1, 20, 40), 128, "uint8"), np.full((2, 1, 3, 3), 1 / 9, "float32")
    found = sc.compare(conv, {"tiled": S.tile(y=8, x=32)}, card="T4", image=image, w=ninths)
    assert [row.right for row in found] == [True] and "tiled" in found and found["tiled"].report.card.name == "T4"
    pipeline = pipeline_of(conv)
    sizes = given_sizes(pipeline, {"N": 8, "C": 64, "H": 224, "W": 224, "F": 64, "K": 3})
    for case in quick_inputs(pipeline, sizes, list(sizes)):
        assert case["sizes"]["K"] == 3 and case["image"].size < 50_000


def test_inputs_tell_the_sizes():
    found = sc.compare(correlation(), [TILED], device="simulator", **arguments((40, 50)))
    assert found["0"].right and found["0"].report.sizes == {"H": 40, "W": 50}
    assert sc.compare(correlation(), [TILED], device="simulator", check=False, H=9, W=9)["0"].right is None
    for schedules, options, words in (
        ([], {"H": 9, "W": 9}, "dictionary"),
        ([TILED], {"weights": whole((5, 5))}, "missing size"),
    ):
        with pytest.raises(sc.ArgumentError, match=words):
            sc.compare(correlation(), schedules, device="simulator", **options)


@pytest.mark.gpu
def test_on_a_gpu_each_is_timed_against_the_limit():
    found = sc.compare(correlation(), SCHEDULES | {"rolled": rolled()}, H=1024, W=2048)
    for row in (row for row in found.rows if row.report):
        assert row.right and row.share_of_limit == pytest.approx(found.limit_microseconds / row.microseconds)
    assert "of the limit" in str(found) and found.roofline().axes[0].get_ylabel() == "TFLOP/s, measured"
    scaled = library.elementwise(lambda a, b: a * b, blur := separable(), sc.Input("gain", (), "float32"))
    assert sc.compare((blur, scaled), [S], taps=whole(5), H=99, W=77)["0"].microseconds


DENSE = library.conv_layer(
    sc.Input("image", (1, 32, 32, 64), "float16"), sc.Input("w", (16, 3, 3, 64), "float16"), padding=1, layout="NHWC"
)
CORES = S.tile(y=8, x=8, f=16).tensorize(("y", "x"), "f", "c").stage("w", "shared").stage("image", "shared")


def test_tensor_cores_set_the_limit_for_all_and_get_a_roof(monkeypatch):
    def floor(kernel):
        return kernel.report().floor_microseconds

    bench = SimpleNamespace(measure=lambda card: card, bind=lambda kernel, _: kernel, microseconds=floor)
    monkeypatch.setattr(comparison, "Bench", lambda *_: bench)
    pretended = replace(SIMULATOR, device="cuda", card=lambda _: find_card("H100"), timing=SimpleNamespace)
    monkeypatch.setitem(TARGETS, "cuda", pretended)
    found = sc.compare(DENSE, {"plain": S.tile(x=8, f=16), "cores": CORES}, check=False)
    assert found["plain"].share_of_limit < 0.25 and found["cores"].share_of_limit == 1 and "rated peak" in str(found)
    assert [line.get_ydata()[-1] for line in found.roofline().axes[0].lines[:2]] == [66.9, 989.4]


def traced(func, schedule, block=0, tensor=None, **sizes):
    kernel = sc.compile(func, schedule, device="simulator")
    return trace_tile(kernel._variants, kernel._sizes(sizes), tensor, block)


def counts(tile):
    kinds = kinds_of(tile.reads)
    return {label.replace(" memory", ""): count for n, label in enumerate(KINDS) if (count := (kinds == n).sum())}


def test_the_tile_its_halo_and_its_ghost_elements():
    schedule = S.tile(y=8, x=8).stage("image", "shared", vector=1)
    corner, inner = (counts(traced(correlation(), schedule, block, H=64, W=64)) for block in (0, 9))
    assert corner == {"tile, in shared": 64, "halo, in shared": 36, "ghost: outside the array": 44}
    assert inner == {"tile, in shared": 64, "halo, in shared": 80}
    cached = counts(traced(correlation(), schedule.cache_halo("image"), 9, H=64, W=64))
    assert cached == {"tile, in shared": 64, "halo, from global": 80}
    bulk = counts(traced(correlation(), S.tile(y=8, x=8).stage("image", "shared", copy="bulk"), 9, H=64, W=64))
    assert bulk == inner | {"loaded, not needed": 48}


def test_windows_that_do_not_overlap_have_no_halo():
    pool = library.max_pool(sc.Input("image", (1, 2, 32, 32), "float32"), 2)
    assert counts(traced(pool, S.tile(y=4, x=4))) == {"tile, from global": 64}


def test_each_threads_outputs():
    tile = traced(correlation(), S.tile(y=4, x=8).per_thread(y=2, x=4), -1, H=7, W=16)
    assert tile.threads.tolist() == [[0] * 4 + [1] * 4] * 2 + [[2] * 4 + [3] * 4] and tile.window == [(4, 6), (8, 15)]
    tile = traced(layer(), S.tile(f=4, y=2, x=4).per_thread(f=4), H=9, W=9)
    assert tile.axes == ("y", "x") and tile.outputs == 32 and tile.reads.needed == [(-1, 2), (-1, 4)]
    assert traced(separable(25), FUSED, H=512, W=512).reads.needed == [(-12, 75)] * 2
    assert traced(separable(), S, H=64, W=64).reads.name == "rows"
    assert traced(separable(), S, tensor="image", H=64, W=64).name == "rows"


def test_the_threads_of_a_tensor_core_instruction():
    tile = traced(DENSE, CORES, 5)
    assert tile.axes == ("y", "x") and tile.threads[:3, :2].tolist() == [[0, 4], [0, 4], [32, 36]]
    assert counts(tile) == {"tile, in shared": 64, "halo, in shared": 36}


@settings(max_examples=25)
@given(st.data())
def test_any_program_can_be_traced(data):
    func = data.draw(algorithms())
    schedule, inputs = data.draw(testing.schedules(func)), data.draw(testing.inputs(func))
    first = sc.reference(func, **inputs)
    if (first[0] if isinstance(func, tuple) else first).size:
        tile = traced(func, schedule, **inputs["sizes"])
        assert tile.chosen in tile.threads and tile.threads.max() < tile.launched


def test_a_figure_is_drawn_and_shows_in_a_notebook():
    figure = sc.compile(correlation(), LADDER["cached halo"], device="simulator").draw(H=64, W=64)
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert np.asarray(figure.axes[0].images[0].get_array()).shape == (36, 36)
    assert "ghost: outside the array" in [label.get_text() for label in figure.legends[0].get_texts()]
    scalar = sc.Func("$\\nothing$")
    scalar[()] = 1
    for func, sizes in ((scalar, {}), (pointwise(abs, "int8"), {"N": 300})):
        assert sc.compile(func, device="simulator").draw(**sizes)._repr_png_()


def test_what_cannot_be_drawn(monkeypatch):
    kernel = sc.compile(correlation(), TILED, device="simulator")
    with pytest.raises(sc.ArgumentError, match="below 4"):
        kernel.draw(block=4, H=64, W=64)
    with pytest.raises(sc.ArgumentError, match="those that can be drawn are image"):
        kernel.draw(tensor="weights", H=64, W=64)
    twice = sc.compile(
        pointwise(abs, "int8"), S.split("i", 8, outer="a").split("i", 4, outer="b").blocks("a", "b"), device="simulator"
    )
    with pytest.raises(sc.ArgumentError, match="block 1 lies wholly past the end"):
        twice.draw(block=-1, N=3)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(sc.Error, match=r"needs matplotlib.*\[plot\]"):
        kernel.draw(H=64, W=64)

"""The explorer's data, and what `kernel.explore` takes. `test_explorer_page.py` has the page in a browser."""

import html
import json
import re

import numpy as np
import pytest
from filters import S, correlation

import schedconv as sc
from schedconv import library
from schedconv.analysis.explorer.listing import Line, changed

TILED = S.tile(y=8, x=32).place("weights", "constant").stage("image", "shared")


def kernel(schedule=TILED, func=None):
    return sc.compile(correlation(3) if func is None else func, schedule, device="simulator", arch="sm_90")


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.html, re.DOTALL)[1])


def steps_of(page, number=0):
    data = data_of(page)
    return [data["steps"][n] for n in data["schedules"][number]["steps"]]


def test_each_step_has_the_code_and_the_figures_of_its_prefix():
    steps = steps_of(kernel().explore(beside={}, H=64, W=64))
    assert len(steps) == 4
    for end, step in enumerate(steps):
        own = kernel(sc.Schedule(TILED._directives[:end]))
        kept = {key: "\n".join(text for text, _, mark, _ in step[key] if mark != "-") for key in ("loops", "code")}
        assert kept["loops"] == own.loops.rstrip() and kept["code"].split("// Launch")[1] in own.source
        report = own.report(H=64, W=64)
        assert step["figures"]["shared memory"] == f"{report.shared_bytes:,} bytes"
        assert step["point"]["intensity"] == report.flops_per_byte and "measured" not in step["figures"]
        assert len(step["warnings"]) == len(report.warnings)


def test_a_line_knows_the_directives_that_shaped_it():
    lines = {text.strip(): own for text, _, _, own in steps_of(kernel().explore(beside={}))[-1]["code"]}
    assert lines["__syncthreads();"] == [2] and lines["__constant__ float weights_constant[3][3];"] == [1]
    assert lines["const int y_block = blockIdx.y;"] == [0] and lines["float blur_sum = 0.0f;"] == []


def test_an_edited_line_keeps_its_directives_and_an_indented_one_is_unchanged():
    before = [Line("a = first(x, y);", "k", "+", (0,)), Line("b = 1;", "k"), Line("gone", "k", "-")]
    after = [Line("a = first(x, z);", "k"), Line("  b = 1;", "k")]
    marks = [(line.mark, line.directives) for line in changed(before, after, [3])]
    assert marks == [("-", ()), ("+", (0, 3)), ("", ())]


def test_a_prefix_that_is_not_yet_legal_says_why_and_shares_the_next_change():
    steps = steps_of(kernel(S.tile(y=64, x=64).per_thread(y=4, x=4)).explore(beside={}))
    assert re.match(r"test_explorer\.py:\d+: tile\(y=64, x=64\): .*4096 threads", steps[1]["refusal"])
    assert {tuple(own) for _, _, mark, own in steps[2]["code"] if mark == "+"} == {(0, 1)}


def test_the_automatic_or_the_empty_schedule_stands_beside_unless_others_are_given():
    def names(kernel, **options):
        return [each["name"] for each in data_of(kernel.explore(H=32, W=32, steps=True, **options))["schedules"]]

    assert names(kernel(S)) == ["yours", "automatic"] and names(kernel(None)) == ["automatic", "empty"]
    assert names(kernel(S), name="b", beside={"a": TILED, "b": S}) == ["b", "a"]


def test_sizes_come_from_the_call_from_inputs_from_compile_or_are_a_photographs():
    told = sc.compile(correlation(3), S, device="simulator", sizes={"H": 30})
    assert data_of(kernel(S).explore(beside={}))["sizes"] == "H = 2,048, W = 2,048"
    assert data_of(told.explore(beside={}, W=7))["sizes"] == "H = 30, W = 7"
    given = data_of(told.explore(beside={}, image=np.full((5, 9), np.nan, "float32")))
    assert given["sizes"] == "H = 5, W = 9" and given["thumbnails"][0][1].startswith("data:image/png")


def test_the_values_of_bound_inputs_stay_out_of_the_page():
    bound = kernel().bind(image=np.ones((16, 16), "float32"))
    assert data_of(bound.explore(beside={}))["thumbnails"] == []


def test_a_pipeline_tells_which_funcs_share_a_kernel_and_what_each_reads():
    image = sc.Input("image", (40, 64), "float32")
    weights, func = sc.Input("weights", (3, 3), "float32"), image
    for name in "abc":
        func = library.correlate(func, weights, "constant", name=name)
    own = kernel(S.tile(y=8, x=32).on("b").compute_at("shared"), func)
    (step,) = steps_of(own.explore(steps=False))
    assert [(each["funcs"], each["after"]) for each in step["kernels"]] == [(["a"], []), (["b", "c"], [0])]
    rows = own.profile(image=np.ones((40, 64), "float32"), weights=np.ones((3, 3), "float32")).rows
    assert [each["floor"] for each in step["kernels"]] == [row.floor_microseconds for row in rows]


@pytest.mark.parametrize(
    "device", [pytest.param(d, marks=getattr(pytest.mark, m)) for d, m in (("cpu",) * 2, ("cuda", "gpu"))]
)
def test_a_device_at_hand_times_each_step(device):
    own = sc.compile(correlation(3), TILED, device=device).bind(weights=np.ones((3, 3), "float32"))
    data = data_of(own.explore(beside={}, H=128, W=128))
    assert data["timed"] and data["language"] == {"cpu": "C", "cuda": "CUDA"}[device]
    assert all("measured" in step["figures"] and step["kernels"][0]["time"] > 0 for step in data["steps"])


def test_it_writes_a_file_and_shows_in_a_notebook(tmp_path):
    page = kernel(S).explore(tmp_path / "new/blur.html", beside={})
    assert page.path.read_text(encoding="utf-8") == page.html and "<!doctype" not in repr(page)
    assert html.unescape(re.fullmatch(r'<iframe .* srcdoc="([^"]*)"></iframe>', page._repr_html_())[1]) == page.html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": "photo"}, "unknown tensor 'photo'"),
        ({"height": 4}, "unknown size 'height'"),
        ({"H": 0}, "empty at these sizes"),
        ({"card": "Z9"}, "unknown card"),
        ({"beside": TILED}, "a dictionary of schedules"),
        ({"beside": {"yours": S}}, "another name="),
        ({"beside": [S] * 16}, "at most 16 schedules"),
        ({"image": np.ones(4, "float32")}, "image has shape"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_old_page(options, message, tmp_path):
    (path := tmp_path / "page.html").write_text("old")
    with pytest.raises(sc.ArgumentError, match=message):
        kernel().explore(path, **options)
    assert path.read_text() == "old"


def test_the_kernel_that_clears_bins_has_a_name_of_its_own():
    counts = library.histogram(sc.Input("labels", (4096,), "uint8"), name="counts")
    (step,) = steps_of(kernel(S.scatter("b", bins="global"), counts).explore(steps=False))
    assert [each["name"] for each in step["kernels"]] == ["counts, cleared", "counts"]
    assert {name for text, name, *_ in step["code"] if "labels[" in text} == {"counts"}

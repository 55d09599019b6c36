"""Funcs that are stored in the array of the one that concatenates them."""

import re

import numpy as np
import pytest
from filters import S, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from products import ARCHS, check

import schedconv as sc
from schedconv import library, testing
from schedconv.ir.index import Size

(H,) = sc.sizes("H")


def concatenated(name, *parts):
    *outer, c = sc.axes(**dict(zip("nyx", parts[0].shape[:-1])), c=sum(int(part.shape[-1]) for part in parts))
    func, value, first = sc.Func(name), None, 0
    for part in parts:
        read = sc.border(part, "constant")[(*outer, c - first)]
        value, first = read if value is None else sc.select(c >= first, read, value), first + int(part.shape[-1])
    func[(*outer, c)] = value
    return func


def scaled(name, source, columns, factor=2):
    """Some columns of the source, each plus the one below it."""
    (y, c), func, edged = sc.axes(y=source.shape[0], c=columns), sc.Func(name), sc.border(source, "constant")
    func[y, c] = factor * edged[y, c] + edged[y + 1, c + 1]
    return func


def in_place(*wholes, parts):
    schedule = S
    for name in parts:
        schedule = schedule.on(name).compute_root()
    for name in wholes:
        schedule = schedule.on(name).compute_root(in_place=True)
    return schedule


def launches(kernel):
    return [launch.output.name for launch in kernel._variants.usual.launches]


def nested(widths=(4, 8, 12)):
    """The second part reads the first, and the last reads a concatenation of the two."""
    first = scaled("first", sc.Input("rows", (H, 16), "float32"), widths[0])
    inner = concatenated("inner", first, scaled("second", first, widths[1]))
    return scaled("out", concatenated("outer", scaled("third", inner, widths[2]), inner), sum(widths))


NESTED = in_place("inner", "outer", parts=("first", "second", "third"))


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_concatenations_within_each_other_have_no_kernel(device, rows):
    testing.check(nested(), NESTED, {"rows": whole((rows, 16))}, device=device, tolerance=0)
    assert len(launches(sc.compile(nested(), NESTED, device=device))) == (6 if device == "cpu" else 4)


@settings(max_examples=15)
@given(st.tuples(*[st.sampled_from([4, 8, 20])] * 3), st.sampled_from([None, "async", "bulk"]), st.integers(1, 20))
def test_parts_are_staged_and_stored_by_any_engine(widths, copy, rows):
    tiled = "tile(y=4, c=8).per_thread(c=4).vectorize('c')"
    own = f"on('second').{tiled}.stage('first', 'shared', copy={copy!r}).stage('second', 'shared', copy='bulk')"
    schedule = sc.Schedule((*NESTED._directives, *sc.Schedule.parse(f"sc.Schedule().{own}")._directives))
    testing.check(nested(widths), schedule, {"rows": whole((rows, 16))}, device="simulator", arch="sm_90", tolerance=0)


def branches():
    def layer(name, image, filters, taps):
        weights = sc.Input(f"{name}_weights", (filters, taps, taps, int(image.shape[-1])), "float16")
        options = {"padding": taps // 2, "then": lambda total: sc.cast(sc.clamp(total, -2, 2), "float16")}
        return library.conv_layer(image, weights, layout="NHWC", name=name, **options)

    wide = layer("wide", sc.Input("image", (2, 13, 11, 32), "float16"), 40, 1)
    return layer("mixed", concatenated("both", layer("deep", wide, 24, 3), wide), 16, 3)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
def test_the_automatic_schedule_copies_nothing_for_a_layer(device, arch):
    kernel = sc.compile(func := branches(), device="simulator", arch=arch)
    assert "both" not in launches(kernel) and "wide lies in both, from column 24." in kernel.source
    check(func, kernel.schedule, device, arch)


@pytest.mark.of_cuda
@pytest.mark.parametrize("widths", [(8, 16), (8, 12), (5, 11)])
def test_a_sum_loads_the_vectors_of_each_part_by_one_path(device, widths):
    """A thread's vector lies outside all parts but one. A second path for that would part the steps' loads."""
    both = concatenated("both", *(sc.Input(name, (21, n), "float16") for name, n in zip("ab", widths)))
    (k, c), out = sc.axes(k=21, c=sum(widths)), sc.Func("out")
    out[c] = sc.sum(both[k, c], k)
    schedule = S.split("k", 4, outer="step").threads("k").tile(c=32).per_thread(c=8)
    schedule = schedule.stage("a", "registers", at="step").stage("b", "registers", at="step")
    assert re.findall(r"\b[ab]\[", sc.compile(out, schedule, device="simulator").source) in (["a[", "b["], ["b[", "a["])
    testing.check(out, schedule, device=device)


@pytest.mark.parametrize("taps", [3, 7])
def test_a_depthwise_layer_of_many_channels_reads_a_stored_concatenation(taps):
    """Fused, each block would fill a box of every part, and all but one lie past their arrays."""
    parts = (sc.Input(name, (64, 28, 28, n), "float16") for name, n in (("a", 232), ("b", 104)))
    weights = sc.Input("weights", (336, taps, taps, 1), "float16")
    layer = library.conv_layer(concatenated("both", *parts), weights, groups=336, padding=taps // 2, layout="NHWC")
    assert "both" in launches(sc.compile(layer, device="simulator", arch="sm_90"))


def test_a_part_of_bound_inputs_alone_is_still_made_in_its_place(device):
    steady, changing = (scaled(name, sc.Input(f"{name}_rows", (9, 8), "float32"), 8) for name in ("steady", "changing"))
    func, inputs = scaled("out", concatenated("both", steady, changing), 16), {"steady_rows": whole((9, 8))}
    kernel = sc.compile(func, in_place("both", parts=("steady", "changing")), device=device).bind(**inputs)
    rows = whole((9, 8), seed=1)
    np.testing.assert_array_equal(kernel(changing_rows=rows), sc.reference(func, changing_rows=rows, **inputs))


def test_parts_take_64_bit_indices_where_only_the_whole_needs_them():
    parts = [scaled(name, sc.Input(f"{name}_rows", (H, 4), "float32"), 4) for name in "abcd"]
    (y, c), out = sc.axes(y=H, c=16), sc.Func("out")
    out[y] = sc.sum(concatenated("all", *parts)[y, c], c)
    schedule = in_place("all", parts="abcd").on().tile(y=32).stage("all", "shared", copy="bulk")
    variants = sc.compile(out, schedule, device="simulator", arch="sm_90")._variants
    assert not variants.usual.wide and variants.program(variants.plain_call({Size("H"): 2**27 + 64})).wide


def test_a_refusal_names_its_cause():
    rows = sc.Input("rows", (H, 16), "float32")
    a, b, odd = scaled("a", rows, 4), scaled("b", rows, 4), scaled("odd", rows, 3)
    both, usual = concatenated("both", a, b), in_place("both", parts="ab")
    (y, c), crossed = sc.axes(y=H, c=8), sc.Func("both")
    crossed[y, c] = sc.select(c < 3, sc.border(a, "constant")[y, c], sc.border(b, "constant")[y, c - 4])
    twice = concatenated("outer", scaled("left", both, 4), scaled("right", concatenated("again", b, a), 4))
    cases = [
        (crossed, usual, "must only select among whole tensors"),
        (concatenated("both", a, a), in_place("both", parts="a"), "must only select among whole tensors"),
        (concatenated("both", a, rows), in_place("both", parts="a"), "rows is an input or an output"),
        (concatenated("both", a, odd), in_place("both", parts=("a", "odd")), "odd are no multiple of 16 bytes"),
        (both, in_place("both", parts="a"), r"b must be stored.*compute_root"),
        (both, usual.tile(c=8), "made in place, so it has no loops"),
        (twice, in_place("both", "again", parts="ab"), "already lies in"),
    ]
    for func, schedule, message in cases:
        with pytest.raises(sc.ScheduleError, match=message):
            sc.compile(scaled("out", func, 8), schedule, device="simulator")
    with pytest.raises(sc.ScheduleError, match="both is an output"):
        sc.compile(both, usual, device="simulator")

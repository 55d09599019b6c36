"""The report agrees with the published figures, with hand counts and with the simulator."""

import json
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
from filters import BASIC, CONSTANT, FUSED, LADDER, TILED, S, arguments, correlation, layer, pointwise, separable, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from random_algorithms import algorithms

import schedconv as sc
from schedconv import library, lower, testing
from schedconv.analysis.cards import CARDS, find_card, tensor_peak
from schedconv.cli.terminal import _plain
from schedconv.ir.hardware import ARCHS
from schedconv.ir.program import Launch
from schedconv.lower import PASSES
from schedconv.runtime.cuda import nvrtc

LARGE = {"H": 8192, "W": 8192}
needs_nvrtc = pytest.mark.skipif(nvrtc.why_no_compiler("sm_90") is not None, reason="NVRTC is not installed")


def compiled(func, schedule, arch="sm_90"):
    return sc.compile(func, schedule, device="simulator", arch=arch)


def report(func, schedule, **options):
    return compiled(func, schedule).report(**(options or LARGE))


@pytest.fixture
def no_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "why_no_compiler", lambda arch: "NVRTC is not installed")


def on_input_tile(side):
    return S.tile(y=side, x=side).place("weights", "constant").stage("image", "shared", block="input")


def test_the_published_flops_per_byte():
    assert report(correlation(), BASIC).flops_per_loaded_byte == 0.25
    assert report(correlation(), CONSTANT).flops_per_loaded_byte == 0.5
    assert report(correlation(3), on_input_tile(2)).flops_per_loaded_byte == 1.125
    assert round(report(correlation(3), on_input_tile(30)).flops_per_loaded_byte, 3) == 3.955
    assert round(report(correlation(5), on_input_tile(28)).flops_per_byte, 2) == 5.42


def test_the_published_figures_of_the_hd_layer():
    sliced = S.tile(f=16, y=23, x=20).per_thread(f=16).slice(c=8).unroll("ky", "kx")
    ring = sliced.stage("image", "shared", vector=1).stage("weights", "shared").pipeline("c_slice", 2)
    found = report(layer(64, 64), ring, H=184, W=320)
    assert (found.multiply_adds, found.blocks, found.threads, found.shared_bytes) == (2_170_552_320, 512, 460, 44_416)
    assert (found.stages["image"].shape, found.stages["weights"].shape) == ((8, 25, 22), (16, 8, 3, 3))
    assert found.stages["image"].copies == 2 and found.bound == "arithmetic"
    one_block = report(layer(64, 64), S.split("x", 20, outer="xb").blocks("xb").threads("x"), H=23, W=20)
    assert (one_block.blocks, one_block.threads, one_block.serial_steps) == (1, 20, 847_872)


def test_traffic_is_the_simulators(no_nvrtc, monkeypatch):
    monkeypatch.setattr(Launch, "grid_at", lambda launch, sizes, _, real=Launch.grid_at: real(launch, sizes, 3))
    exact = Counter()

    @settings(max_examples=30)
    @given(st.data())
    def check(data):
        func = data.draw(algorithms())
        kernel, inputs = compiled(func, data.draw(testing.schedules(func))), data.draw(testing.inputs(func))
        run = kernel.simulate(**inputs)
        if any(run.stored.values()):
            found = kernel.report(sizes=inputs["sizes"])
            exact[found.exact] += 1
            if found.exact:
                assert (found.loaded, found.stored) == (run.loaded, run.stored)

    check()
    assert exact[True] > 18


@pytest.mark.parametrize("name", LADDER)
def test_blocks_that_stand_for_others_count_as_those_do(name):
    kernel = compiled(correlation(), LADDER[name])
    found, run = kernel.report(H=230, W=262), kernel.simulate(**arguments((230, 262)))
    assert found.exact and (found.loaded, found.stored) == (run.loaded, run.stored)


def test_any_size():
    H, W = 10**6 + 1, 10**7 + 3
    found = report(correlation(3), CONSTANT, H=H, W=W)
    assert found.exact and found.multiply_adds == 9 * H * W and found.blocks == -(-H // 32) * -(-W // 32)
    assert found.loaded["global"] == 4 * (3 * H - 2) * (3 * W - 2) and found.stored["global"] == 4 * H * W
    (K,) = sc.sizes("K")
    total, (k,) = sc.Func("total"), sc.axes(k=K)
    total[()] = sc.sum(sc.Input("v", (K,), "float32")[k], k)
    found = report(total, S.slice(k=8), K=10**12 + 3)
    assert found.exact and found.serial_steps == 10**12 + 3


def test_a_sample_is_called_one():
    found = report(correlation(), S)
    assert not found.exact and "estimates" in str(found) and found.flops_per_loaded_byte == 0.25
    assert found.divergence == pytest.approx(2 / 256, rel=0.1)
    assert found.loaded == pytest.approx(report(correlation(), BASIC).loaded, rel=0.01)


def test_idle_threads_and_divergent_warps():
    found = report(correlation(), BASIC, H=320, W=320)
    assert (found.idle_threads, found.divergence, found.interior_divergence) == (0, 2 / 10, 0)
    found = report(correlation(5, "wrap"), BASIC, H=64, W=40)
    assert (found.idle_threads, found.divergence) == (24 / 64, 1 / 2)
    assert report(correlation(), on_input_tile(28), H=280, W=280).idle_threads == 240 / 1024
    assert report(correlation(), LADDER["cached halo"]).interior_divergence == 1


def test_recomputation_and_several_kernels():
    fused, apart = report(separable(25), FUSED), report(separable(25), sc.Schedule())
    assert fused.stages["rows"].repeats == 88 / 64 and fused.recomputation == (88 + 64) / 128
    assert list(fused.stages) == ["rows", "rows:registers", "image", "image:registers"]
    assert report(separable(25), BASIC.on("rows").inline()).recomputation == 13
    assert [launch.name for launch in apart.launches] == ["rows", "blur"] and apart.recomputation == 1
    assert (apart.blocks, apart.serial_steps) == (2 * 8192**2 // 256, 50)
    assert apart.stored["global"] == 2 * fused.stored["global"] and apart.multiply_adds == fused.multiply_adds


def test_bound_inputs_tell_sizes_and_are_not_repacked_again():
    kernel = compiled(layer(), S.tile(y=4, x=8).stage("weights", "global", order=(1, 2, 3, 0)))
    assert len(kernel.report(H=8, W=8).launches) == 2
    found = kernel.bind(weights=whole((4, 5, 3, 3)), image=whole((5, 8, 16))).report()
    assert len(found.launches) == 1 and found.sizes == {"H": 8, "W": 16}


def test_the_floor_on_a_named_card():
    small, large = (compiled(correlation(taps), TILED, "sm_80").report(card="a100", **LARGE) for taps in (3, 15))
    assert small.ideal_bytes == 8 * 8192**2 + 36 and small.ideal_flops_per_byte == pytest.approx(2.25)
    assert (small.bound, small.floor_microseconds) == ("memory", pytest.approx(small.ideal_bytes / 2039e3))
    assert (large.bound, large.floor_microseconds) == ("arithmetic", pytest.approx(450 * 8192**2 / 19.5e6))
    basic = report(correlation(15), BASIC)
    assert (basic.card.name, basic.bound, basic.uncached_bound) == ("H100", "arithmetic", "memory")
    own = sc.Card("mine", "sm_120", 10, 1e6, 1)
    double = report(pointwise(lambda a: a * a + 1, "float64"), S.tile(i=128), card=own, N=10**6)
    assert double.floor_microseconds == pytest.approx(2 * 64)


def test_occupancy_and_its_limit(no_nvrtc):
    def occupancy(schedule, arch="sm_90"):
        found = compiled(correlation(), schedule, arch).report(**LARGE)
        assert found.registers is None and found.spilled_bytes is None
        return found.occupancy, found.occupancy_limit

    assert occupancy(BASIC) == (1, "threads") and occupancy(BASIC, "sm_86") == (2 / 3, "threads")
    assert occupancy(S.tile(x=32)) == (0.5, "blocks")
    assert occupancy(S.tile(y=128, x=128).per_thread(y=64).stage("image", "shared")) == (3 * 8 / 64, "shared memory")
    assert ARCHS["sm_90"].resident_blocks(96, 0, 65)["registers"] == 9


@pytest.mark.parametrize(
    ("arch", "kilobytes", "blocks"),
    [("sm_90", 12, 12), ("sm_90", 19, 9), ("sm_90", 48, 4), ("sm_90", 55, 4), ("sm_80", 19, 8)],
)
def test_small_blocks_leave_room_for_l1(arch, kilobytes, blocks):
    assert ARCHS[arch].resident_blocks(128, kilobytes * 1024, 32)["shared memory"] == blocks


@pytest.mark.gpu
def test_registers_and_occupancy_are_the_drivers():
    from cupy.cuda import driver

    from schedconv.runtime.cuda.launch import Module

    cases = [
        (correlation(), schedule) for schedule in (*LADDER.values(), S.tile(x=32), S.tile(y=99, x=96).per_thread(y=33))
    ]
    sparing = S.tile(y=32, x=128).per_thread(y=32).unroll("ky", by=1).stage("image", "shared")
    for func, schedule in (*cases, (correlation(), sparing), (separable(25), FUSED)):
        kernel = sc.compile(func, schedule)
        found, usual = kernel.report(H=64, W=64), kernel._variants.usual
        module = Module(usual, kernel._variants.source(usual), [0])
        (launch,), function = kernel._variants.usual.launches, module.functions[0].ptr
        dynamic = launch.shared_bytes * launch.dynamic_shared
        blocks = driver.occupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, dynamic)
        assert found.occupancy == blocks * -(-launch.threads // 32) / ARCHS[kernel.arch].warps
        assert found.registers == driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_NUM_REGS, function)


def transpose():
    H, W = sc.sizes("H W")
    turned, (y, x) = sc.Func("turned"), sc.axes(y=W, x=H)
    turned[y, x] = sc.Input("image", (H, W), "float32")[x, y]
    return turned


def waste(found):
    return {(access.array, access.action): access.transactions / access.fewest for access in found.accesses}


def test_a_transpose_is_led_by_its_warnings_to_a_padded_tile():
    found = report(transpose(), BASIC)
    assert waste(found) == {("image", "load"): 8, ("turned", "store"): 1}
    (warning,) = found.warnings
    assert warning.startswith("uncoalesced access: ") and "filters.py:" in warning and "tile(y=32, x=32)" in warning
    assert warning.endswith('; add stage("image", "shared")')
    found = report(transpose(), BASIC.stage("image", "shared"))
    (warning,) = found.warnings
    assert waste(found)["image_tile", "load"] == 32
    assert warning.startswith("bank conflicts: ") and 'stage("image", "shared"): ' in warning and "pad=1 " in warning
    assert report(transpose(), BASIC.stage("image", "shared", pad=1)).warnings == ()


def test_a_remedy_that_adds_directives_works_as_printed():
    N, K = sc.sizes("N K")
    dense = library.fully_connected(sc.Input("v", (K,), "float32"), sc.Input("w", (N, K), "float32"))
    kernel = sc.compile(dense, sc.Schedule().tile(f=256), device="simulator")
    warning = kernel.report(N=4096, K=4096).warnings[0]
    assert warning.startswith("uncoalesced access: ") and ": tile(f=256)" in warning
    mended = sc.Schedule.parse(f"{kernel.schedule}.{warning.partition('; add ')[2]}")
    assert not any("uncoalesced" in warning for warning in report(dense, mended, N=4096, K=4096).warnings)


def turns(*sides):
    """Transposes in a row, each a kernel with bank conflicts that a pad= ends."""
    tensor, schedule = sc.Input("image", (sides[0], sides[0]), "float32"), S
    for n, side in enumerate(sides):
        (y, x), func = sc.axes(y=side, x=side), sc.Func(f"turn{n}")
        func[y, x] = tensor[x, y]
        tensor, schedule = func, schedule.on(func).compute_root().tile(y=32, x=32).stage(tensor, "shared")
    return tensor, schedule


def test_a_trial_lowers_only_its_own_kernel_and_a_brief_kernel_gets_none(no_nvrtc, monkeypatch):
    kernel = compiled(*turns(*[1024] * 6, 64))
    for name in ("_lower_kernel", "inline_funcs"):
        monkeypatch.setattr(lower, name, mock.Mock(wraps=getattr(lower, name)))
    assert ["pad=1 " in warning for warning in kernel.report().warnings] == [True] * 6 + [False]
    assert (lower._lower_kernel.call_count, lower.inline_funcs.call_count) == (6 * 2, 1)  # pad=4 fails first


def row_sums():
    N, K = sc.sizes("N K")
    (n, k), sums = sc.axes(n=N, k=K), sc.Func("sums")
    sums[n] = sc.sum(sc.Input("terms", (N, K), "float32")[n, k], k)
    return sums


def product():
    M, N, K = sc.sizes("M N K")
    (m, n, k), c = sc.axes(m=M, n=N, k=K), sc.Func("c")
    c[m, n] = sc.sum(sc.Input("a", (M, K), "float32")[m, k] * sc.Input("b", (K, N), "float32")[k, n], k)
    return c


SHARED_SUM = S.tile(n=1).split("k", 256, inner="lane").threads("lane")
BLOCKED = S.tile(m=128, n=128).per_thread(m=8, n=8).slice(k=8).stage("a", "shared").stage("b", "shared")
ONE_BLOCK = S.split("x", 256, outer="step").threads("x")
FEW, LONG = "too few blocks", "long serial loop"


@pytest.mark.parametrize(
    ("func", "schedule", "sizes", "expected"),
    [
        (correlation(), ONE_BLOCK, {"H": 256, "W": 256}, {FEW: 'threads("x"): blur has 1 block for 132 multi'}),
        (correlation(), ONE_BLOCK, LARGE, {FEW: "more loops bound to blocks", LONG: "give a thread fewer outputs"}),
        (correlation(9), BASIC, {"H": 32, "W": 32}, {}),
        (row_sums(), S.tile(n=32), {"N": 4096, "K": 200_000}, {LONG: "tile(n=32): a thread of sums takes 200,000"}),
        (row_sums(), S, {"N": 256, "K": 200_000}, {FEW: "sums has no tile", LONG: "split k and bind its inner part"}),
        (row_sums(), SHARED_SUM, {"N": 4096, "K": 200_000}, {}),
        (row_sums(), SHARED_SUM, {"N": 1, "K": 10**7}, {FEW: "split k and bind its outer part to", LONG: "to blocks"}),
        (
            row_sums(),
            S.split("k", 2**14, outer="b").blocks("b").split("k", 256, outer="s").threads("k"),
            {"N": 1, "K": 10**7},
            {},
        ),
        (
            row_sums(),
            S.split("k", 2**22, outer="b").blocks("b").split("k", 256, outer="s").threads("k"),
            {"N": 1, "K": 10**7},
            {FEW: "shorter part", LONG: "shorter part"},
        ),
        (row_sums(), SHARED_SUM, {"N": 1, "K": 10**4}, {}),
        (product(), BLOCKED, {"M": 4096, "N": 4096, "K": 4096}, {}),
    ],
)
def test_a_kernel_that_leaves_the_card_idle_for_long_is_warned_of(no_nvrtc, func, schedule, sizes, expected):
    warnings = (warning.partition(": ") for warning in report(func, schedule, **sizes).warnings)
    found = {kind: text for kind, _, text in warnings if kind in (FEW, LONG)}
    assert found.keys() == expected.keys()
    assert all(words in found[kind] for kind, words in expected.items()), found


def test_the_floor_leaves_out_what_is_skipped():
    image, weights = sc.Input("image", (1, 4, 64, 64), "float32"), sc.Input("weights", (4, 4, 1, 1), "float32")
    assert compiled(library.conv_layer(image, weights, stride=2), None).report().ideal_bytes == 2 * 4 * 32 * 32 * 4 + 64
    assert compiled(library.conv_transpose(image, weights), None).report().multiply_adds == 16 * 64 * 64


def test_threads_down_a_column_and_outputs_along_a_row_store_badly():
    down = S.split("y", 64, outer="yb").blocks("yb", "x").threads("y")
    assert any('threads("y")' in w and "bind it last" in w for w in report(correlation(), down).warnings)
    along = TILED.per_thread(x=4)
    assert any("per_thread(x=4)" in w and 'vectorize("x")' in w for w in report(correlation(), along).warnings)
    assert not any("uncoalesced" in w for w in report(correlation(), along.vectorize("x")).warnings)


@pytest.mark.parametrize(("columns", "passes"), [(4, 1), (8, 2), (12, 1)])
def test_vectors_conflict_when_threads_are_an_even_number_of_them_apart(columns, passes):
    schedule = S.tile(y=4, x=32 * columns).per_thread(x=columns).place("weights", "constant").stage("image", "shared")
    found = report(correlation(), schedule.stage("image", "registers", at="ky"))
    assert waste(found)["image_tile", "load"] == passes
    assert any(w.startswith("bank conflicts") and "per_thread" in w for w in found.warnings) == (passes > 1)


def test_a_good_schedule_has_no_warning_and_a_narrow_block_has():
    assert report(correlation(), TILED).warnings == report(correlation(), BASIC).warnings == ()
    assert "fills only 1 of a warp's 32 lanes" in report(correlation(), S.tile(y=1, x=1)).warnings[0]
    (warning,) = report(
        correlation(),
        S.tile(y=192, x=128).per_thread(y=192).stage("image", "shared").reorder("y", "ky", "kx").unroll("y", by=1),
    ).warnings
    assert warning.startswith("low occupancy: ") and 'stage("image", "shared"): ' in warning


@needs_nvrtc
def test_registers_and_spills_come_from_ptxas():
    lean = report(correlation(), BASIC)
    assert 8 <= lean.registers <= 64 and lean.spilled_bytes == 0
    heavy = report(correlation(3), S.tile(y=32 * 96, x=32).per_thread(y=96).unroll("ky", by=1))
    assert heavy.registers <= 64 and heavy.spilled_bytes > 0
    assert any(w.startswith("spills: ") and "per_thread(y=96)" in w for w in heavy.warnings)


def dense_layer(channels=16, filters=16, dtype="float16", layout="NHWC"):
    H, W = sc.sizes("H W")
    shapes = ((1, H, W, channels), (filters, 3, 3, channels))
    image, weights = (shape if layout == "NHWC" else (shape[0], shape[3], *shape[1:3]) for shape in shapes)
    return library.conv_layer(sc.Input("image", image, dtype), sc.Input("w", weights, dtype), padding=1, layout=layout)


def on_cores(rows=64, filters=16, **how):
    bare = S.tile(y=8, x=8, f=filters).tensorize(("y", "x"), "f", "c", rows=rows)
    return bare.stage("w", "global").stage("w", "shared", copy="bulk").stage("image", "shared", **how)


@pytest.mark.parametrize(("rows", "steps"), [(64, 9), (16, 9 * 4 * 3)])
def test_the_work_and_the_traffic_of_tensor_cores(no_nvrtc, rows, steps):
    kernel = compiled(dense_layer(filters=24), on_cores(rows, 24, copy="bulk")).bind(w=whole((24, 3, 3, 16), "f2"))
    found, run = kernel.report(H=8, W=12), kernel.simulate(image=whole((1, 8, 12, 16), "f2"))
    assert found.exact and (found.loaded, found.stored) == (run.loaded, run.stored)
    assert found.tensor_flops == found.executed_flops == 2 * 128 * 24 * 9 * 16 and "tensor cores" in str(found)
    assert (found.serial_steps, found.idle_threads, found.warnings) == (steps, 1 / 4, ())


def test_the_floor_of_tensor_cores(no_nvrtc):
    def teraflops(dtype, card, schedule):
        fast = replace(find_card(card), gigabytes_per_second=1e9)
        found = compiled(dense_layer(32, dtype=dtype), schedule, "sm_80").report(card=fast, H=8, W=8)
        assert found.flops / found.floor_microseconds / 1e6 == pytest.approx(found.peak_teraflops)
        return found.peak_teraflops

    assert [teraflops("float16", "A100", schedule) for schedule in (S.tile(x=8), on_cores())] == [19.5, 312]
    assert [teraflops("int8", card, on_cores()) for card in ("A100", "RTX 4090")] == [624, 660.8]
    assert tensor_peak(find_card("RTX 4090"), "tf32") == 82.6
    for card in CARDS:  # H100's sheet takes a lower clock for its tensor cores
        assert tensor_peak(replace(card, tensor_teraflops=None)) == pytest.approx(card.tensor_teraflops, rel=0.09)
    with pytest.raises(sc.ArgumentError, match=r'only sm_90 has.*arch="sm_100"'):
        report(dense_layer(), on_cores(), card="B200", H=8, W=8)


def test_a_swizzle_or_a_pad_keeps_matrices_off_each_others_banks(no_nvrtc):
    plain = report(dense_layer(64), on_cores(16, pad=0), H=24, W=24)
    assert waste(plain)["image_tile", "load"] == 8
    assert any(w.startswith("bank conflicts") and "pad=8 " in w for w in plain.warnings)
    assert waste(report(dense_layer(64), on_cores(16), H=24, W=24))["image_tile", "load"] == 1
    product = S.tile(y=8, x=8, f=8).tensorize(("y", "x"), "f", "c").stage("image", "shared")
    swizzled = compiled(dense_layer(64), product.stage("w", "shared"))
    assert "swizzled<128>" in swizzled.source and waste(swizzled.report(H=8, W=8))["w_tile", "store"] == 1


def test_what_starves_tensor_cores_is_warned_of(no_nvrtc):
    bare = S.tile(y=8, x=8, f=16).tensorize(("y", "x"), "f", "c", rows=16).stage("w", "global")
    warnings = report(dense_layer(), bare, H=8, W=8).warnings
    assert len(warnings) == 2 and all(w.startswith("slow operand: ") and "tensorize(" in w for w in warnings)
    mended = sc.Schedule.parse(".".join([str(bare), *(w.partition("; add ")[2] for w in warnings)]))
    assert report(dense_layer(), mended, H=8, W=8).warnings == ()
    (odd,) = report(dense_layer(filters=15), on_cores(), H=8, W=8).warnings
    assert odd.startswith("narrow stores: ") and "give f an even length" in odd
    planes = dense_layer(layout="NCHW")
    assert any("let x run fastest" in w for w in report(planes, bare, H=8, W=8).warnings)
    turned = S.tile(y=8, x=8, f=16).tensorize("f", ("y", "x"), "c", rows=16)
    assert not any("narrow stores" in w for w in report(planes, turned, H=8, W=8).warnings)


@needs_nvrtc
def test_wgmma_has_registers_and_needs_few_warps():
    found = report(dense_layer(64, 128), on_cores(filters=128, copy="bulk"), H=8, W=8)
    assert found.launches[1].registers > 64 and found.launches[1].occupancy == 4 / 64 and found.warnings == ()


def test_a_report_prints_and_keeps_names_as_text():
    result, (i,) = sc.Func("<b>[red]\x1b[2J"), sc.axes(i=64)
    result[i] = i
    found = compiled(result, S.tile(i=64)).report()
    assert "<b>[red]\\x1b[2J" in str(found) and "1 block of 64 threads" in repr(found)
    assert "&lt;b&gt;[red]" in found._repr_html_() and "<b>" not in found._repr_html_()
    assert json.loads(json.dumps(_plain(found), allow_nan=False))["threads"] == 64


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"H": 8}, "missing size W"),
        ({"H": 8, "W": 8, "D": 1}, "unknown size 'D'"),
        ({"H": 8, "W": 1.5}, "whole number"),
        ({"H": 8, "W": 0}, "empty"),
        ({"H": 10**10, "W": 10**10}, "no memory holds"),
        ({**LARGE, "card": "Z80"}, "the cards are T4"),
        ({**LARGE, "card": "T4"}, 'needs arch="sm_75"'),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(sc.ArgumentError, match=words):
        report(correlation(), BASIC, **options)


def test_the_ir_after_each_pass_and_a_diff():
    kernel = compiled(correlation(), TILED)
    texts = {name: kernel.ir_after(name) for name in PASSES}
    assert (
        "release image_tile" in texts["stages"] and "barrier" not in texts["rings"] and "barrier" in texts["barriers"]
    )
    assert "border(image" in texts["grid"] and "border(image" not in texts["guards"]
    assert kernel.ir.endswith(texts["names"].split("\n", 1)[1])
    with pytest.raises(sc.ArgumentError, match="the passes are stages, operands, rings"):
        kernel.ir_after("parse")
    change = compiled(correlation(), CONSTANT).diff(TILED)
    assert "\n+  __syncthreads();" in change and change == compiled(correlation(), CONSTANT).diff(kernel)
    assert kernel.diff(kernel) == ""


@needs_nvrtc
@pytest.mark.skipif(not nvrtc.find_tool("nvdisasm"), reason="nvdisasm is not installed")
def test_the_sass():
    sass = compiled(correlation(), TILED.unroll("ky", "kx"), "sm_80").sass
    assert "sm_80" in sass.lower() and sass.count("FFMA") == 25 and "BAR.SYNC" in sass


def test_no_sass_without_the_extra(no_nvrtc):
    with pytest.raises(sc.Error, match="NVRTC is not installed"):
        _ = compiled(correlation(), TILED).sass


def test_a_histograms_floor_counts_each_term_once():
    (i, b), counts = sc.axes(i=1 << 24, b=256), sc.Func("counts")
    counts[b] = sc.sum(1, i, where=sc.Input("labels", (1 << 24,), "uint8")[i] == b)
    assert sc.compile(counts).report().bound == "memory"


@pytest.mark.cpu
def test_a_profile_tells_the_clearing_of_bins_from_their_filling():
    labels = whole(1 << 20, "uint8")
    counts = library.histogram(sc.Input("labels", labels.shape, "uint8"))
    profile = sc.compile(counts, S.scatter("b", bins="global"), device="cpu").profile(labels=labels)
    clearing, filling = profile.rows
    assert (clearing.flops, clearing.bytes, filling.flops) == (0, filling.bytes - labels.size, labels.size)
    assert clearing.microseconds < filling.microseconds < profile.microseconds


def test_a_running_sum_in_pieces_has_its_work_and_its_warnings_in_one_kernel(no_nvrtc):
    values = whole(4096)
    sums = library.cumsum(sc.Input("values", values.shape, "float32"))
    kernel = compiled(sums, S.split("x", 32, outer="piece").tile(piece=128))
    *before, last = kernel.profile(values=values).rows
    assert before and not any(row.flops for row in before) and last.flops == kernel.report().flops
    warnings = " ".join(kernel.report().warnings)
    assert "a warp's load of values" in warnings and "a warp's store of cumsum_" not in warnings

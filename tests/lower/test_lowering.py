"""What lowering derives: footprints, barriers, guards, engines, and source that stays short."""

import pytest
from filters import (
    FUSED,
    LADDER,
    MODES,
    SLICED,
    S,
    arguments,
    correlation,
    layer,
    rolled,
    separable,
    sliding,
    source,
    whole,
)

import schedconv as sc
from schedconv import testing
from schedconv.testing import check


@pytest.mark.matrix
@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("rung", LADDER)
def test_the_textbook_kernels_are_short_and_right(device, rung, mode):
    assert len(source(correlation(mode=mode), LADDER[rung]).splitlines()) <= 55
    check(correlation(mode=mode), LADDER[rung], device=device, tolerance=0)


@pytest.mark.matrix
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("taps", "schedule"), [(7, sliding(8, 32)), (5, rolled(8, 48))], ids=["sliding", "rolled"])
def test_the_tuned_kernels_are_right(device, taps, schedule, mode):
    for shape in ((37, 160), (30, 151)):
        check(correlation(taps, mode), schedule, arguments(shape, taps), device=device, tolerance=0)


def test_footprints_grow_to_vector_boundaries():
    text = source(correlation(7, "reflect"), sliding())
    assert all(part in text for part in ("(256)", "image_tile[38][136];", "image_window[12];", "blur_sum[4][4]"))
    text = source(correlation(15, "reflect"), rolled())
    assert all(part in text for part in ("(128)", "image_tile[46][208];", "image_window[28];", "#pragma unroll 1"))
    assert text.count("__syncthreads") == 1 and text.count("+= image_window") == 1


def test_a_footprint_counts_live_iterations_only():
    schedule = S.tile(y=4, x=30).per_thread(x=4).split("ky", 2, outer="pair").stage("image", "shared", vector=1)
    assert "image_tile[8][34];" in source(correlation(), schedule)
    check(correlation(), schedule, device="simulator")


@pytest.mark.parametrize(("arch", "engines"), [("sm_75", []), ("sm_80", ["async_copy<16>"]), ("sm_90", ["bulk_copy("])])
def test_a_copy_takes_the_best_engine_that_the_card_has(device, arch, engines):
    text = source(correlation(5, "wrap"), rolled(8, 48), arch)
    assert [engine for engine in ("bulk_copy(", "async_copy<16>") if engine in text][:1] == engines
    if device != "cuda" or arch != "sm_90":
        check(correlation(5, "wrap"), rolled(8, 48), device=device, arch=arch, tolerance=0)


def test_the_bulk_engine_fills_a_zero_border_itself():
    assert "async_copy" not in source(correlation(5, "constant"), rolled())
    assert "async_copy" in source(correlation(5, "constant", value=-0.0), rolled())


def test_a_fused_blur_is_one_kernel_in_dynamic_shared_memory(device):
    text = source(separable(25), FUSED)
    assert all(
        part in text for part in ("352 threads", "53504 bytes of dynamic", "[88][88]", "[88][64]", "thread < 256")
    )
    assert (text.count("__global__"), text.count("__syncthreads")) == (1, 2)
    check(separable(25), FUSED, {"image": whole((150, 164)), "taps": whole(25)}, device=device, tolerance=0)


@pytest.mark.matrix
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", ["shared", "registers"])
def test_fused_equals_unfused_at_the_border(device, mode, place):
    """Both halos are lopsided, and the producer passes only one axis straight through."""
    H, W = sc.sizes("H W")
    y, x, k = sc.axes(y=H, x=W, k=3)
    first, second = sc.Func("first"), sc.Func("second")
    first[y, x] = sc.sum(sc.border(sc.Input("image", (H, W), "float32"), "wrap")[y, x + k] * (k + y), k) + 1
    second[y, x] = sc.sum(sc.border(first, mode, 3)[y + k - 2, x - 2 * k + 1] * (k + 2), k)
    schedule = S.tile(y=4, x=8).stage("image", "shared").on("first").compute_at(place)
    assert source(second, schedule).count("__global__") == 1
    for shape in ((13, 29), (1, 2)):
        check(second, schedule, {"image": whole(shape)}, device=device, tolerance=0)


def test_a_sliced_layer_has_two_barriers_and_outlasting_accumulators(device):
    schedule = S.tile(f=16, y=23, x=20).per_thread(f=16).slice(c=8).stage("image", "shared", vector=1)
    text = source(layer(64, 64), schedule.stage("weights", "shared"))
    assert all(part in text for part in ("460 threads", "image_tile[8][25][22]", "weights_tile[16][8][3][3]"))
    assert text.count("__syncthreads") == 2 and text.index("act_sum[16]") < text.index("for (int c_slice")
    check(layer(), SLICED, device=device, tolerance=0)


def test_interleaved_bytes_move_in_words(device):
    H, W = sc.sizes("H W")
    y, x, c, ky, kx = sc.axes(y=H, x=W, c=3, ky=5, kx=5)
    padded = sc.border(sc.Input("image", (H, W, 3), "uint8"), ("reflect", "reflect", None))
    total = sc.sum(padded[y + ky - 2, x + kx - 2, c] * sc.Input("weights", (5, 5), "float32")[ky, kx], (ky, kx))
    blur = sc.Func("blur")
    blur[y, x, c] = sc.cast(total, "uint8", saturate=True)
    schedule = S.tile(y=16, x=32, c=3).per_thread(y=2, x=4, c=3).stage("image", "shared", vector=4)
    schedule = schedule.slide(y, ky, into="row").unroll(kx).stage("image", "registers", at="row")
    schedule = schedule.fuse(x, c, into="byte").vectorize("byte")
    text = source(blur, schedule)
    assert all(part in text for part in ("image_tile[20][40][3]", "image_window[12][3]", "*(uchar4*)&blur["))
    check(blur, schedule, device=device)


def test_traffic_is_counted_by_memory():
    data, elements = arguments((56, 56)), 56 * 56
    runs = {
        name: sc.compile(correlation(mode="wrap"), s, device="simulator").simulate(**data) for name, s in LADDER.items()
    }
    assert runs["basic"].loaded["global"] == elements * 25 * 8
    assert runs["constant"].loaded["global"] == runs["constant"].loaded["constant"] == elements * 25 * 4
    assert runs["input tile"].loaded["global"] == runs["input tile"].stored["shared"] == 4 * 32 * 32 * 4
    assert runs["input tile"].loaded["shared"] == elements * 25 * 4
    assert runs["output tile"].loaded["global"] < runs["cached halo"].loaded["global"] < elements * 25
    assert {run.stored["global"] for run in runs.values()} == {elements * 4}


def test_the_loops_and_the_ir_are_text():
    kernel = sc.compile(layer(), SLICED, device="simulator")
    lines = [line.strip() for line in kernel.loops.splitlines()]
    assert lines.index("for c_slice in range(3):") < lines.index("for c in range(2):")
    assert "threads f_thread in range(2), y in range(3), x in range(8):" in lines
    assert kernel.ir.count("barrier") == 2


def test_a_cached_halo_is_as_large_as_the_tile_after_a_slide():
    schedule = S.tile(y=16, x=16).per_thread(y=4).slide("y", "ky", into="row").stage("image", "shared")
    assert "image_tile[16][16]" in source(correlation(), schedule.cache_halo("image"))


def test_fusing_loops_keeps_what_was_asked_of_them():
    assert "#pragma unroll 1\n" in source(correlation(), S.unroll("ky").unroll("kx", by=1).fuse("ky", "kx", into="k"))
    assert "#pragma unroll\n" in source(correlation(), S.unroll("kx").fuse("ky", "kx", into="k"))


def test_an_unrolled_outer_loop_leaves_the_others_to_the_grid():
    assert "256 threads" in source(correlation(), S.unroll("y", by=2))


def test_a_fused_chain_whose_border_elements_would_never_finish_is_refused():
    H, W = sc.sizes("H W")
    y, x, ky, kx = sc.axes(y=H, x=W, ky=3, kx=3)
    func, schedule = sc.Input("image", (H, W), "float32"), S.tile(y=16, x=32)
    for n in range(12):
        padded, func = sc.border(func, ("reflect", "wrap")[n % 2]), sc.Func(f"f{n}")
        func[y, x] = sc.sum(padded[y + ky - 1, x + kx - 1], (ky, kx))
        schedule = schedule.on(func).compute_at("shared") if n < 11 else schedule
    with pytest.raises(sc.ScheduleError, match=r"past a folding border.*compute_root"):
        source(func, schedule)


def test_the_inner_loop_of_a_fused_stencil_holds_no_fold():
    H, W = sc.sizes("H W")
    y, x, ky, kx = sc.axes(y=H, x=W, ky=3, kx=3)
    first, second = sc.Func("first"), sc.Func("second")
    for func, read in ((first, sc.Input("image", (H, W), "float32")), (second, first)):
        func[y, x] = sc.sum(sc.border(read, "reflect")[y + ky - 1, x + kx - 1], (ky, kx))
    text = source(second, S.tile(y=8, x=32).on(first).compute_at("shared").stage("image", "shared"))
    assert "first_sum += image_tile[" in text and "elements of first past its edge" in text
    assert "past its edge" not in source(separable(25), FUSED)


def test_slide_looks_through_an_inlined_border(device):
    (N,) = sc.sizes("N")
    i, k = sc.axes(i=N, k=3)
    square, energy = sc.Func("square"), sc.Func("energy")
    square[i] = sc.Input("a", (N,), "float32")[i] ** 2
    energy[i] = sc.sum(sc.border(square, "mirror")[i + k - 1], k)
    schedule = S.tile(i=32).per_thread(i=4).slide(i, k, into="at").stage("a", "registers", at="at")
    assert "a_window[1]" in source(energy, schedule)
    check(energy, schedule, device=device, tolerance=0)


@pytest.mark.parametrize("length", [3, 40])
def test_stages_inside_a_dilated_slide_stay_in_bounds_in_its_dead_steps(device, length):
    x, k = sc.axes(x=(length + 1) // 2, k=3)
    line, weights, strided = sc.Input("a", (length,), "float32"), sc.Input("w", (3,), "float32"), sc.Func("strided")
    strided[x] = sc.sum(sc.border(line, "constant")[2 * x + 3 * k - 3] * weights[k], k)
    schedule = S.tile(x=32).per_thread(x=3).slide(x, k, into="row").stage(weights, "shared", at="row")
    check(strided, schedule.stage(weights, "registers", at="x"), device=device, tolerance=0)


def test_sums_that_share_a_nest_work_out_a_common_term_once(device):
    a, b = (sc.Input(name, (8, 50), "float16") for name in "ab")
    (i, k), gated, plain, weighted = sc.axes(i=8, k=50), sc.Func("gated"), sc.Func("plain"), sc.Func("weighted")
    gated[i, k] = sc.cast(sc.cast(sc.cast(sc.abs(a[i, k]), "float16"), "float32"), "float16")
    plain[i], weighted[i] = sc.sum(gated[i, k], k), sc.sum(gated[i, k] * b[i, k], k)
    text = source((plain, weighted), S).split("__global__")[1]
    assert text.count("abs") == 1 and text.count("to_half(") == 1
    testing.check((plain, weighted), S, device=device)

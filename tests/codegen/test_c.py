"""The C for CPUs: one text for every instruction set, its functions and conversions, and its export."""

import ctypes
import errno
import re
import subprocess

import numpy as np
import pytest
from filters import correlation
from scipy import special

import schedconv as sc
from schedconv import library
from schedconv.codegen.c import FLAGS
from schedconv.ir.ops import BFLOAT16
from schedconv.lang.algorithm.types import REAL_NAMES
from schedconv.runtime.cpu import compiler as compilers

pytestmark = pytest.mark.cpu
(N,) = sc.sizes("N")
(I,) = sc.axes(i=N)  # noqa: E741
S = sc.Schedule()
BLOCK = S.tile(y=12, x=128).per_thread(y=3, x=32).vectorize("x").stage("image", "shared")
NEAR_ZERO = "expm1", "log1p", "erf"
EXACT = {"rsqrt": lambda a: 1 / np.sqrt(a), "erf": lambda a: special.erf(a.astype("float64"))}
needs_zig = pytest.mark.skipif(not compilers._zig(), reason="the extra [cpu] is not installed")


def mapped(function, *arrays):
    """The function of each element, by vectors. It must give the same lane by lane."""
    func = sc.Func("f")
    func[I] = function(*(sc.Input(name, (N,), array.dtype)[I] for name, array in zip("ab", arrays)))
    inputs, kernel = dict(zip("ab", arrays)), sc.compile(func, S, device="cpu")
    assert "LANES" in kernel.source
    alone = sc.compile(func, S.split("i", 64, outer="block").blocks("block"), device="cpu")
    assert "LANES" not in alone.source
    with np.errstate(all="ignore"):
        return kernel(**inputs), alone(**inputs), sc.reference(func, **inputs)


@needs_zig
@pytest.mark.parametrize(
    ("target", "multiply_add"),
    [
        (("x86_64-linux-gnu", "-mcpu=haswell"), r"vfmadd\w+ps.*ymm"),
        (("x86_64-linux-gnu", "-mcpu=skylake_avx512", "-mprefer-vector-width=512"), r"vfmadd\w+ps.*zmm"),
        (("aarch64-linux-gnu",), r"fmla\s+v\d+\.4s"),
        (("x86_64-windows-gnu", "-mcpu=haswell"), r"vfmadd\w+ps.*ymm"),
    ],
    ids=["avx2", "avx512", "neon", "windows"],
)
def test_one_text_takes_the_widest_vectors_of_each_processor(target, multiply_add, tmp_path):
    image, weights = sc.Input("image", sc.sizes("H W"), "float16"), sc.Input("weights", (5, 5), "float32")
    func = library.correlate(image, weights, then=lambda v: sc.cast(sc.tanh(v) * 255, "uint8"))
    (tmp_path / "k.c").write_text(sc.compile(func, BLOCK, device="cpu", arch="avx2").source)
    command = [compilers._zig(), "cc", "-target", *target, *FLAGS, "-Werror", "-S", "k.c", "-o", "k.s"]
    subprocess.run([*command, "-Wno-unused-command-line-argument"], cwd=tmp_path, check=True)
    assert len(re.findall(multiply_add, (tmp_path / "k.s").read_text())) >= 6


@pytest.mark.parametrize("other", ["narrow", pytest.param("zig", marks=needs_zig)])
def test_narrower_vectors_and_the_other_compiler_give_the_same(other, monkeypatch):
    if other == "narrow" and not compilers._X86:
        pytest.skip("this processor has vectors of one width")
    asked = f"{compilers._zig()} cc" if other == "zig" else " ".join(compilers.compiler().command) + " -mno-avx"
    monkeypatch.setenv("CC", asked)
    found = compilers.find_compiler.__wrapped__()
    monkeypatch.setattr(compilers, "find_compiler", lambda: found)
    assert "__clang__" in compilers.compiler().macros if other == "zig" else str(compilers.compiler().isa) == "sse"
    sc.testing.check(correlation(5), BLOCK, device="cpu", arch="avx512")
    got, _, want = mapped(lambda a: sc.cast(sc.sin(a) * 100, "int8"), np.linspace(0, 1e5, 99, dtype="float32"))
    assert np.abs(got.astype(int) - want).max() <= 1


def wide_range(dtype, seed):
    """Numbers of every size, many near 1, and the special ones."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    sizes = np.exp2(random.uniform(info.minexp - info.nmant, info.maxexp - 0.01, 6000))
    unusual = [0.0, 1, 2, 0.5, 3, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    values = np.r_[sizes, random.uniform(0, 8, 6000), random.uniform(0, 800, 3000), np.arange(999) * np.pi / 2]
    return random.permutation(np.r_[values, np.repeat(unusual, 200)] * random.choice([-1, 1], 17999)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "sqrt", "atan2", "pow", *NEAR_ZERO, "rsqrt"])
def test_a_function_is_within_a_few_last_places(name, dtype):
    arrays = [wide_range(dtype, seed) for seed in range(1 + (name in ("atan2", "pow")))]
    function, exact = (lambda a, b: a**b) if name == "pow" else getattr(sc, name), EXACT.get(name) or getattr(np, name)
    got, alone, _ = mapped(function, *arrays)
    with np.errstate(all="ignore"):
        want = exact(*(array.astype(np.longdouble) for array in arrays)).astype(dtype)
    finite = np.isfinite(want)
    for result in (got, alone):
        np.testing.assert_array_equal(result[~finite], want[~finite])
        assert np.max(np.abs(result[finite] - want[finite]) / np.spacing(np.abs(want[finite]) / 2)) <= 2 * 6
        np.testing.assert_array_equal(np.signbit(result[finite]), np.signbit(want[finite]))


@pytest.mark.parametrize("source", REAL_NAMES)
def test_a_type_converts_to_every_other_as_in_the_reference(source):
    dtype, random = np.dtype(source), np.random.default_rng(0)
    if dtype.itemsize == 2:
        values = np.arange(1 << 16, dtype="uint16").view(dtype)
    elif dtype.kind == "f":
        halves = [np.arange(1 << 16, dtype="uint16").view(kind) for kind in ("float16", BFLOAT16)]
        with np.errstate(all="ignore"):
            ties = np.concatenate([(h[1:].astype(dtype) + h[:-1].astype(dtype)) / 2 for h in halves])
            ends = np.ldexp([[1], [-1]], [7, 8, 15, 16, 31, 32, 63, 64]).ravel()
            values = np.r_[wide_range(dtype, 0), ties, np.nextafter(ties, 0), ends].astype(dtype)
    else:
        bits = random.integers(0, 2**64, 9999, "uint64") >> random.integers(0, 64, 9999, "uint64")
        values = np.r_[bits, ~bits].astype(dtype) if dtype.kind != "b" else bits % 2 == 0
    a, funcs = sc.Input("a", (N,), dtype), tuple(sc.Func(f"as_{name}") for name in REAL_NAMES)
    schedule = S
    for func, name in zip(funcs, REAL_NAMES):
        func[I] = sc.cast(a[I], name)
        schedule = schedule.on(func).tile(i=64)  # each in a kernel of its own, with its own lanes
    kernel = sc.compile(funcs, schedule, device="cpu")
    with np.errstate(all="ignore"):
        for part in (values, values[5::1013][:3]):  # the second is too short for a vector
            for name, got, want in zip(REAL_NAMES, kernel(a=part), sc.reference(funcs, a=part)):
                wide = "float64" if "float" in name else name
                np.testing.assert_array_equal(got.astype(wide), want.astype(wide), name)


@pytest.mark.parametrize("device", ["cpu", pytest.param("host", marks=pytest.mark.host)])
def test_a_remainder_of_zero_has_the_divisors_sign(device):
    a, b = np.tile(np.float32([[-2, 2, -0.0, 0, -3, 3], [1, -1, np.inf, -2, 2, -2]]), 4)
    func = library.elementwise(lambda a, b: a % b, *(sc.Input(name, (N,), "float32") for name in "ab"))
    assert sc.compile(func, S, device=device)(a=a, b=b).tobytes() == (a % b).tobytes()


def test_numpys_print_options_change_no_literal():
    func = library.elementwise(lambda a: sc.exp(a * (1 / 3)), sc.Input("a", (N,), "float32"))
    with np.printoptions(legacy="1.13"):
        source = sc.compile(func, S, device="cpu").source
    assert "0.33333334f" in source and source == sc.compile(func, S, device="cpu").source


def built(folder, name, *flags):
    command = [*compilers.compiler().command, *FLAGS, "-Wall", "-Werror", "-Wno-unknown-pragmas", "-shared", "-fPIC"]
    subprocess.run([*command, *flags, f"{name}.c", "-o", f"{name}.so", "-lm"], cwd=folder, check=True)
    function = ctypes.CDLL(str(folder / f"{name}.so"))[f"{name}_launch"]

    def call(*values):
        kinds = {int: ctypes.c_int64, float: ctypes.c_float, type(None): ctypes.c_void_p}
        return function(*(kinds[type(v)](v) if type(v) in kinds else ctypes.c_void_p(v.ctypes.data) for v in values))

    return call


@pytest.mark.parametrize("flags", [(), ("-fopenmp",)], ids=["alone", "openmp"])
def test_an_export_runs_from_c_and_refuses_bad_calls(flags, tmp_path):
    if flags and "__clang__" in compilers.compiler().macros:
        pytest.skip("Clang's OpenMP is a package of its own")
    image, taps = sc.Input("memory", sc.sizes("H W"), "float32"), sc.Input("taps", (5,), "float32")
    func = library.separable(image, taps, then=lambda v: v * sc.Input("run", (), "float32")[()], name="blur")
    schedule = S.tile(y=8, x=64).on("blur_x").tile(y=4, x=64).stage(image, "shared")
    kernel = sc.compile(func, schedule, device="cpu").bind(taps=[1, 2, 3, 4, 5])
    assert [path.name for path in kernel.export(tmp_path)] == ["blur.c", "blur.h"]
    assert re.search(r"int blur_launch\(const float\* \w+, float \w+, float\* blur,", (tmp_path / "blur.h").read_text())
    blur, a = built(tmp_path, "blur", *flags), np.random.default_rng(0).integers(0, 9, (37, 131)).astype("float32")
    out = np.empty_like(a)
    assert blur(a, 2.0, out, 37, 131) == 0
    np.testing.assert_array_equal(out, sc.reference(func, memory=a, taps=[1, 2, 3, 4, 5], run=2))
    assert [blur(a, 2.0, a, 37, 131), blur(None, 2.0, out, 37, 131), blur(a, 2.0, out, -1, 5)] == [errno.EINVAL] * 3
    assert blur(None, 2.0, None, 0, 131) == 0


def test_an_export_takes_complex_numbers_interleaved(tmp_path):
    a = (np.arange(24) * (1 + 2j)).reshape(2, 12)
    sc.compile(library.fft(sc.Input("a", a.shape, "complex128")), device="cpu").export(tmp_path)
    assert "int fft_launch(const double* a, double* fft)" in (tmp_path / "fft.h").read_text()
    out = np.empty_like(a)
    assert built(tmp_path, "fft")(a, out) == 0
    np.testing.assert_allclose(out, np.fft.fft(a), atol=1e-12)
    scaled = library.elementwise(
        lambda z, gain: z * gain, sc.Input("a", (N,), "complex64"), sc.Input("g", (), "complex64")
    )
    with pytest.raises(sc.ArgumentError, match="g is a complex scalar"):
        sc.compile(scaled, device="cpu").export(tmp_path)


def test_an_export_keeps_a_long_sum_accurate(tmp_path):
    total = sc.Func("total")
    total[()] = sc.sum(sc.Input("a", (N,), "float32")[I], I)
    sc.compile(total, S, device="cpu").export(tmp_path)
    function, out = built(tmp_path, "total"), np.zeros(1, "float32")
    for count in (100, 3_000_000):
        assert function(np.full(count, 0.1, "float32"), out, count) == 0
        assert out[0] == pytest.approx(count / 10, rel=1e-5)


def test_an_export_takes_its_number_of_bins_at_the_call(tmp_path):
    counts, (b,) = sc.Func("counts"), sc.axes(b=sc.sizes("B")[0])
    counts[b] = sc.sum(sc.Input("w", (N,), "float32")[I], I, where=sc.Input("a", (N,), "int32")[I] == b)
    schedule = S.scatter("b", bins="global")
    for device in ("simulator", "cpu"):
        source, _ = sc.compile(counts, schedule, device=device).export(tmp_path)
        assert "if (!(B <= 2147483647)) return" in source.read_text()
    a, out = np.arange(100, dtype="int32") % 7, np.empty(5, "float32")
    assert built(tmp_path, "counts")(a, a.astype("float32"), out, 100, 5) == 0
    np.testing.assert_array_equal(out, np.bincount(a, a)[:5])


def test_no_name_can_be_one_of_the_files_own():
    names = ["idx", "LANES", "f32v", "lane", "task", "scratch", "exp_f32v", "mask", "EACH_LANE", "half", "reflect"]
    func, (x,) = sc.Func("sizes"), sc.axes(lane=sc.sizes("first")[0])
    inputs = [sc.Input(name, (x.extent,), "float32") for name in names]
    func[x] = sum(sc.exp(sc.border(each, "reflect")[3 * x - 1]) for each in inputs)
    sc.testing.check(func, S.tile(lane=16).stage("task", "shared"), device="cpu")


@pytest.mark.parametrize(("shape", "prefetches"), [(sc.sizes("H W"), True), ((60, 300), False)])
def test_the_next_box_of_a_large_array_is_prefetched(shape, prefetches):
    blur = library.correlate(sc.Input("image", shape, "float32"), sc.Input("weights", (5, 5), "float32"))
    assert ("__builtin_prefetch(&image[" in sc.compile(blur, BLOCK, device="cpu").source) == prefetches
    sc.testing.check(blur, BLOCK, device="cpu")


def test_rows_that_would_crowd_the_cache_are_padded():
    blur = library.separable(sc.Input("image", sc.sizes("H W"), "float32"), sc.Input("taps", (5,), "float32"))
    schedule = S.tile(y=4, x=256).on("separable_x").compute_at("shared")
    assert sc.compile(blur, schedule, device="cpu").report(H=99, W=999).launches[0].scratch_bytes == 8 * (1024 + 64)
    sc.testing.check(blur, schedule, device="cpu")


@pytest.mark.parametrize("width", [5, 32, 33, 70, 127, 129, 161])
def test_a_rows_last_block_moves_back_inside_it(width):
    kernel, random = sc.compile(correlation(5), BLOCK, device="cpu"), np.random.default_rng(width)
    inputs = {"image": random.integers(-9, 9, (7, width)), "weights": random.integers(-9, 9, (5, 5))}
    inputs = {name: array.astype("float32") for name, array in inputs.items()}
    assert "const idx shift" in kernel.source
    np.testing.assert_array_equal(kernel(**inputs), sc.reference(correlation(5), **inputs))


def test_persistent_kernels_are_counted_when_they_are_copies_or_come_from_disk():
    last, schedule = sc.Input("a", (N,), "float32"), S
    for n in range(12):
        func = sc.Func(f"step{n}")
        func[I] = last[I] + 1
        last, schedule = func, schedule.on(func).compute_root().tile(i=64).persist()
    for _ in range(2):
        launches = sc.compile(last, schedule, device="cpu").report(N=1 << 16).launches
        assert [(each.tasks, each.executed_flops) for each in launches] == [(256, 1 << 16)] * 12


def test_registers_that_are_filled_between_barriers_are_not_all_moved_at_each():
    image, (x, c) = sc.Input("image", (N, 40), "float32"), sc.axes(x=N, c=40)
    squares, total = sc.Func("squares"), sc.Func("total")
    squares[x, c] = image[x, c] * image[x, c]
    total[x] = sc.sum(squares[x, c], c)
    schedule = S.tile(x=32).on(squares).compute_at("registers").stage(image, "shared", at="c")
    assert "&squares_window_saved[c][x] = " in sc.compile(total, schedule, device="cpu").source
    sc.testing.check(total, schedule, device="cpu")


def test_steps_that_share_only_a_rows_padding_keep_nothing():
    doubled = sc.Func("doubled")
    doubled[I] = sc.Input("values", (N,), "float32")[I] * 2
    schedule = S.split("i", 96, outer="block").blocks("block").split("i", 24, outer="step").threads("i")
    schedule = schedule.stage("values", "shared", at="step", copy="async", keep=True).pipeline("step", 2)
    sc.testing.check(doubled, schedule, device="cpu")


def test_a_block_that_also_fills_past_the_edge_stays_where_it_is():
    image, (y, x, k) = sc.Input("image", (N, 6), "float32"), sc.axes(y=N, x=4, k=3)
    inner, outer = sc.Func("inner"), sc.Func("outer")
    inner[y, x] = sc.sum(image[y, x + k], k)
    outer[y, x] = sc.sum(sc.border(inner, "constant", 7)[y, x + k - 1], k)
    schedule = S.tile(y=4, x=4).on(inner).compute_at("shared").per_thread(x=4).vectorize("x")
    sc.testing.check(outer, schedule, device="cpu")


@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
@pytest.mark.parametrize("wide", ["int32", "int64"])
def test_a_condition_on_a_looked_up_index_counts_as_one(dtype, wide):
    """GCC 12 makes a mask of a vector that is put together from comparisons. A wide type halves the lanes."""
    a, (r, y, x), counts = sc.Input("a", (3, N), dtype), sc.axes(r=3, y=5, x=N), sc.Func("counts")
    counts[y, x] = sc.sum(sc.select(y != 2, 1, 0), r, where=sc.cast(a[r, x], wide) == y)
    values = np.random.default_rng(0).integers(0, 7, (3, 40)).astype(dtype)
    kernel = sc.compile(counts, S.split("y", 7, outer="part").scatter("y", bins="shared"), device="cpu")
    np.testing.assert_array_equal(kernel(a=values), sc.reference(counts, a=values))

"""No sum wraps unasked, a long one stays accurate, and `where=` leaves terms out, under any schedule."""

import numpy as np
import pytest
import torch
from filters import S
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_models import Graph
from products import ARCHS, skip_unless_runs

import schedconv as sc
from schedconv import library, nn, testing
from schedconv.ir.ranges import value_range

M, K = sc.sizes("M K")


def define(value, *axes, name="result"):
    func = sc.Func(name)
    func[axes] = value
    return func


def summed(formula, *dtypes, length=K, **options):
    (k,) = sc.axes(k=length)
    elements = (sc.Input(name, (length,), dtype)[k] for name, dtype in zip("abc", dtypes))
    return define(sc.sum(formula(*elements), k, **options))


def product(dtype, length=K, rows=8, columns=8, then=lambda total: total):
    i, j, k = sc.axes(i=rows, j=columns, k=length)
    a, b = sc.Input("a", (rows, length), dtype), sc.Input("b", (columns, length), dtype)
    return define(then(sc.sum(a[i, k] * b[j, k], k)), i, j)


def same(a):
    return a


@pytest.mark.parametrize(
    "formula, dtypes, length, expected",
    [
        (same, ["uint16"], 32768, "int32"),
        (same, ["uint16"], 32769, "int64"),
        (same, ["int16"], 65536, "int32"),
        (same, ["int16"], 65537, "int64"),
        (same, ["bool"], K, "int64"),
        (same, ["uint8"], K % 100, "int32"),
        (same, ["int32"], 1, "int32"),
        (same, ["int32"], 2, "int64"),
        (same, ["uint32"], 2, "uint64"),
        (lambda a, b: a * a + b, ["uint32", "uint8"], 2, "uint64"),
        (lambda a, b: a * b, ["uint32", "int8"], 2, "int64"),
        (lambda a, b: a - b, ["uint32", "uint32"], 2, "int64"),
        (same, ["float16"], K, "float32"),
        (lambda a, b: a * b, ["int8", "int8"], 131071, "int32"),
        (lambda a, b: a * b, ["int8", "int8"], 131072, "int64"),
        (lambda a, b: a * b, ["uint16", "uint16"], 1, "int64"),
        (lambda a: a >> 8, ["int32"], 256, "int32"),
        (lambda a: a & 255, ["uint32"], 1000, "uint32"),
        (lambda a: a % 10 + a // 2**24, ["int32"], 1000, "int32"),
        (lambda a: sc.minimum(sc.maximum(a, -9), 9), ["int32"], 1000, "int32"),
        (lambda a: sc.cast(a, "uint8", saturate=True), ["float32"], 1000, "int32"),
        (lambda a: sc.select(a > 0, 1, 0), ["float32"], 1000, "int32"),
    ],
)
def test_a_sum_keeps_32_bits_just_where_it_must_fit(formula, dtypes, length, expected):
    assert summed(formula, *dtypes, length=length).dtype == expected


def test_ranges_pass_through_funcs_and_their_borders():
    x, k = sc.axes(x=K, k=100)
    rows = define(sc.sum(sc.border(sc.Input("a", (K,), "uint8"), "wrap")[x + k], k), x, name="rows")
    assert sc.sum(sc.border(rows, "wrap")[x + k], k).dtype == "int32"
    assert sc.sum(sc.border(rows, "constant", 2**30)[x + k], k).dtype == "int64"
    assert sc.sum(rows[x] * rows[x], k).dtype == "int64"


SHARED = S.split("k", 64, inner="lane").threads("lane")


@pytest.mark.parametrize("schedule", [S, SHARED, None], ids=["serial", "shared", "automatic"])
@pytest.mark.parametrize(
    "formula, values",
    [
        (same, {"int32": -(2**31)}),
        (same, {"uint32": 2**32 - 1}),
        (lambda a, b: a * b, {"uint16": 65535, "int32": -(2**31)}),
        (lambda a: (a - 1) ** 2, {"uint16": 65535}),
        (lambda a, b, c: a * b + a * c, {"uint32": 2**31, "int8": -1, "int16": 3}),
        (lambda a, b: -(a * a * b), {"int16": 30000, "int8": 100}),
    ],
)
def test_a_sum_of_large_integers_is_exact(formula, values, schedule, device):
    func = summed(formula, *values)
    inputs = {name: np.full(100, value, dtype) for name, (dtype, value) in zip("abc", values.items())}
    want = 100 * formula(*values.values())
    assert int(sc.compile(func, schedule, device=device)(**inputs)) == want == int(sc.reference(func, **inputs))


def test_the_mean_of_an_image_is_right_on_both_sides_of_32_bits(device):
    H, W = sc.sizes("H W")
    image, (y, x) = sc.Input("image", (H, W), "uint16"), sc.axes(y=H, x=W)
    kernel = sc.compile(define(sc.sum(image[y, x], (y, x)) / (H * W)), device=device)
    assert [kernel(image=np.full((rows, 256), 65535, "uint16")) for rows in (128, 129, 256)] == [65535] * 3
    assert "int result_sum" in kernel.source


def test_a_count_of_sizes_past_32_bits_divides_and_casts_exactly(device):
    area, sizes = M * K, {"M": 2**20, "K": 2**20}
    funcs = define(2.0**41 / area), define(sc.cast(area, "int64"), name="wide"), define(area + 5, name="wrapped")
    for results in (sc.compile(funcs, device=device)(sizes=sizes), sc.reference(funcs, sizes=sizes)):
        assert results == (2, 2**40, 5)


def test_dtype_asks_for_a_type():
    a = np.full(3, 2**30, "int32")
    for dtype, want in {"int32": -(2**30), "uint32": 3 * 2**30, "int64": 3 * 2**30, "float64": 3 * 2**30}.items():
        result = sc.reference(summed(same, "int32", dtype=dtype), a=a)
        assert (result.dtype, result) == (dtype, want)
    assert sc.reference(summed(lambda a: a * a, "int32", dtype="float64"), a=a) == 3 * 2**60
    with pytest.raises(sc.AlgorithmError, match="32 or 64 bits, and uint8"):
        summed(same, "uint8", dtype="uint8")


@pytest.mark.of_cuda
def test_a_sum_that_is_only_cut_to_32_bits_is_made_in_32(device):
    cut = product("int32", then=lambda total: sc.cast(sc.select(M > 0, total * 3 - 2**30, 7), "int16"))
    kept = product("int32", then=lambda total: sc.cast(total + (total >> 32), "int32"))
    assert ["long long result_sum" in sc.compile(func, S, device=device).source for func in (cut, kept)] == [
        False,
        True,
    ]
    a = np.random.default_rng(0).integers(-(2**31), 2**31, (8, 5), "int32")
    testing.check(cut, S, {"a": a, "b": a, "sizes": {"M": 1}}, device=device)
    testing.check(kept, S, {"a": a, "b": a}, device=device)


@pytest.mark.parametrize(
    "then",
    [
        lambda total: library.relu(total) * 0.5,
        lambda total: total * 0.5,
        lambda total: sc.cast(total >> 24, "int8", saturate=True),
        lambda total: sc.cast(total, "int32", saturate=True),
        lambda total: sc.minimum(library.relu(total), 2**31 - 1) + total,
    ],
)
def test_a_short_sum_and_its_bias_may_pass_32_bits_together(then, device):
    a, bias = np.int8([[127] * 9, [-128] * 9]), np.int32([2**31 - 1, -(2**31)])
    rows, weights = sc.Input("a", (2, K), "int8"), sc.Input("b", (2, K), "int8")
    func = library.fully_connected(rows, weights, sc.Input("bias", (2,), "int32"), then=then)
    testing.check(func, S, {"a": a, "b": abs(a.clip(-127)), "bias": bias}, device=device, tolerance=0)


OPERATIONS = [
    *(eval(f"lambda a, b: a {sign} b") for sign in ("+", "-", "*", "//", "%", "&", "|", "^", "<<", ">>")),
    sc.maximum,
    sc.minimum,
    lambda a, b: sc.select(a < b, abs(a), ~b),
    lambda a, b: sc.cast(-a, b.dtype),
]
ELEMENTS = {
    dtype: np.resize(np.array([low, low + 1, low // 3, 0, 1, 2, 31, high // 3, high], dtype), 9)
    for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64")
    for low, high in [(np.iinfo(dtype).min, np.iinfo(dtype).max)]
}


@settings(max_examples=150)
@given(st.data())
def test_a_range_holds_every_value_and_unused_bits_change_none(data):
    axes, dtypes = sc.axes(i=9, j=9), data.draw(st.lists(st.sampled_from(list(ELEMENTS)), min_size=2, max_size=2))
    values = [sc.Input(name, (9,), dtype)[axis] for name, dtype, axis in zip("ab", dtypes, axes)]
    values += [values[0] * 0 + values[1] * 0 + data.draw(st.sampled_from([-3, 0, 5, 255])), sc.sum(values[1], axes[1])]
    values[-1] = define(values[-1], name="total") + sc.sum(values[0] * 3, sc.axes(k=2))
    for _ in range(data.draw(st.integers(1, 4))):
        values.append(data.draw(st.sampled_from(OPERATIONS))(*(data.draw(st.sampled_from(values)) for _ in "ab")))
    value, inputs = values[-1], {name: ELEMENTS[dtype] for name, dtype in zip("ab", dtypes)}
    funcs = define(value, *axes), define(sc.cast(value, "int32"), *axes, name="cut"), define(values[2], *axes, name="c")
    (low, high), (want, *_) = value_range(value._node), sc.reference(funcs, **inputs)
    assert low <= int(want.min()) and int(want.max()) <= high
    testing.check(funcs, S, inputs, device="simulator")


TILED = S.tile(i=8, j=8).per_thread(i=2, j=2)
TILES = {
    "inside": TILED,
    "sliced": TILED.slice(k=24).unroll("k").stage("a", "shared").stage("b", "shared").pipeline("k_slice", 2),
    "between": TILED.split("k", 300, outer="run").reorder("run", "i", "k", "j"),
    "shared": S.split("k", 64, inner="lane").threads("lane").split("j", 4, outer="pair").reorder("pair", "k", "j"),
}


@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.host), pytest.param("cuda", marks=pytest.mark.gpu)])
def compiled(request):
    """The devices that are quick on long loops."""
    return request.param


@pytest.mark.parametrize("schedule", [S, None, *TILES.values()], ids=["serial", "automatic", *TILES])
def test_a_long_sum_is_right_under_each_schedule(schedule, compiled):
    floats, whole = (sc.compile(product(dtype), schedule, device=compiled) for dtype in ("float32", "uint8"))
    for length in (32769, 70001):
        a = np.full((8, length), 0.1, "float32")
        a[1], a[2, 0] = 1, 2**24  # which swallows each later term of a plain float32 sum
        np.testing.assert_allclose(floats(a=a, b=a), a.astype(float) @ a.T.astype(float), rtol=1e-5)
        full = np.full((8, length), 255, "uint8")
        np.testing.assert_array_equal(whole(a=full, b=full), np.full((8, 8), 255 * 255 * length))
    first = [kernel.source.split("__global__")[1] for kernel in (floats, whole)]  # a second adds up partial results
    assert "double" not in first[0] and "long long result_sum" not in first[1]


def test_a_long_sum_is_right_where_it_is_inlined_or_fused(compiled):
    i, k = sc.axes(i=4, k=K)
    total = define(sc.sum(sc.Input("a", (4, K), "float32")[i, k], k), i, name="total")
    mean, a = define(total[i] / K, i), np.full((4, 200_000), 0.1, "float32")
    a[3, 5] = np.inf
    for schedule in (S.on(total).inline(), *(S.tile(i=2).on(total).compute_at(at) for at in ("shared", "registers"))):
        np.testing.assert_allclose(sc.compile(mean, schedule, device=compiled)(a=a), [0.1] * 3 + [np.inf], rtol=1e-5)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ARCHS)
def test_tensor_cores_sum_integers_past_32_bits(arch, device):
    skip_unless_runs(device, arch)
    schedule = S.tile(i=64, j=8).slice(k=128).tensorize("i", "j", "k").stage("b", "shared").pipeline("k_slice", 3)
    kernel = sc.compile(product("uint8", rows=64), schedule, device=device, arch=arch)
    assert "mma" in kernel.source and "long long result_sum" not in kernel.source
    a = np.random.default_rng(0).integers(250, 256, (64, 36_000), "uint8")
    want = a.astype(float) @ a[:8].T.astype(float)
    assert want.min() > 2**31
    np.testing.assert_array_equal(kernel(a=a, b=a[:8]), want)


def test_where_leaves_a_term_out_even_a_nan(device):
    a, (i, k) = sc.Input("a", (2, K), "float32"), sc.axes(i=2, k=K)
    kinds = sc.sum, sc.max, sc.min
    funcs = [define(kind(a[i, k], k, where=(a[i, k] < 9) & (k > 0)), i, name=kind.__name__) for kind in kinds]
    values = np.float32([[5, np.nan, 1, 2, 10], [1, 9, 9, np.inf, 9]])
    for results in (sc.compile(funcs, device=device)(a=values), sc.reference(funcs, a=values)):
        assert np.array(results).tolist() == [[3, 0], [2, -np.inf], [1, np.inf]]
    with pytest.raises(sc.AlgorithmError, match="where= is float32, not bool"):
        sc.sum(a[i, k], k, where=a[i, k])


def scattered(image, weights, stride=1, padding=0, dilation=1):
    """A transposed layer as it is defined: each pixel adds its filters to the result, and nothing else does."""
    (N, _, H, W), (_, F, KH, KW) = image.shape, weights.shape
    result = np.zeros((N, F, (H - 1) * stride + (KH - 1) * dilation + 1, (W - 1) * stride + (KW - 1) * dilation + 1))
    with np.errstate(invalid="ignore"):
        for ky, kx in np.ndindex(KH, KW):
            part = (image[:, :, None].astype(float) * weights[:, :, ky, kx, None, None]).sum(axis=1)
            result[:, :, ky * dilation :: stride, kx * dilation :: stride][:, :, :H, :W] += part
    return result[:, :, padding : result.shape[2] - padding, padding : result.shape[3] - padding]


def spoiled(channels, dtype):
    """Small whole numbers, with a NaN and an infinity among the pixels, and an infinity among the weights."""
    random = np.random.default_rng(0)
    image, weights = random.integers(1, 4, (1, channels, 6, 7)), random.integers(1, 3, (channels, channels, 3, 3))
    image, weights = image.astype(dtype), weights.astype(dtype)
    image[0, 0, 1, 1], image[0, 1, 4, 5], weights[1, 1, 0, 2] = np.nan, np.inf, np.inf
    return image, weights


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("options", [{"stride": 2}, {"stride": 1}, {"stride": 3, "dilation": 2, "padding": 1}], ids=str)
def test_a_transposed_layer_keeps_nan_and_infinity_where_they_fall(dtype, options, device):
    image, weights = spoiled(16, "float32")
    tensors = (torch.from_numpy(a).to(getattr(torch, dtype.replace("tf", "float"))) for a in (image, weights))
    with nn.watch(device=device) as kernels:
        result = nn.conv_transpose2d(*tensors, **options, tf32=dtype == "tf32")
    want = torch.from_numpy(scattered(image, weights, **options)).to(result.dtype)
    torch.testing.assert_close(result, want, rtol=0, atol=0, equal_nan=True)
    assert ("mma" in kernels[0].source) == (dtype != "float32" and device != "cpu")


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_models_transposed_layer_does_too(dtype):
    g, (image, weights) = Graph(), spoiled(16, "float32")
    weights[np.isinf(weights)] = 1
    model = g.model(g.ConvTranspose(g.input(*image.shape), weights, strides=[2, 2]))
    result = sc.onnx.load(model, dtype, device="simulator")(image)
    np.testing.assert_array_equal(result, scattered(image, weights, stride=2))


@pytest.mark.parametrize("plain", [False, True])
@settings(max_examples=12)
@given(data=st.data())
def test_no_schedule_spreads_a_nan_in_a_transposed_layer(plain, data):
    image, weights = spoiled(2, "float32")
    source = library.elementwise(abs, sc.Input("image", image.shape, "float32"))
    layer = library.conv_transpose(source, sc.Input("weights", weights.shape, "float32"), stride=2, plain=plain)
    func = library.max_pool(layer, 1)
    kernel = sc.compile(func, data.draw(testing.schedules(func)), device="simulator")
    np.testing.assert_array_equal(kernel(image=image, weights=weights), scattered(image, weights, stride=2))

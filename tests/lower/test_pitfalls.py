"""The faults that convolution software keeps shipping. Those of streams are in test_gpu, of the cache in test_cache."""

from math import inf, nan

import numpy as np
import pytest
from filters import LADDER, MODES, SLICED, TILED, S, arguments, correlation, layer, pointwise, rolled, sliding, whole

import schedconv as sc
from schedconv.codegen.cuda import print_cuda
from schedconv.ir.hardware import ARCHS
from schedconv.ir.index import Size
from schedconv.ir.program import Call
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.lower import lower
from schedconv.testing import check

BLUR = correlation(5, "reflect")


def placed(array, device):
    """Where the device uses it with no copy."""
    return pytest.importorskip("cupy").asarray(array) if device == "cuda" else array


def fetched(array):
    return array.get() if hasattr(array, "get") else array


@pytest.mark.parametrize(
    "schedule",
    [
        S.tile(y=8, x=8).stage("image", "shared"),
        S.split("x", 8, outer="block").split("x", 3, outer="part").blocks("y", "block").threads("part"),
        S.tile(y=8, x=8).split("kx", 2, outer="pair").stage("image", "shared", at="pair"),
        sliding(8, 8),
    ],
    ids=["tiled", "split of a split", "split taps", "vectors"],
)
def test_tails(device, schedule):
    kernel = sc.compile(BLUR, schedule, device=device)
    for shape in ((1, 1), (7, 9), (9, 7), (13, 31), (9, 12)):
        data, elements = arguments(shape), shape[0] * shape[1]
        sentinels = placed(np.full(elements + 128, 77, "float32"), device)
        out = sentinels[64:-64].reshape(shape)
        assert kernel(**data, out=out) is out
        np.testing.assert_array_equal(fetched(out), sc.reference(BLUR, **data))
        assert (sentinels[:64] == 77).all() and (sentinels[-64:] == 77).all()


def test_barriers(device):
    check(BLUR, TILED, arguments((33, 33)), device=device, tolerance=0)
    check(layer(5), SLICED, {"image": whole((5, 5, 9)), "weights": whole((4, 5, 3, 3))}, device=device, tolerance=0)


@pytest.mark.parametrize("schedule", [sliding(8, 16), rolled(8, 24)], ids=["async", "bulk"])
@pytest.mark.parametrize(("width", "shift"), [(80, 1), (80, 2), (5, 0), (78, 0)])
def test_alignment(device, schedule, width, shift):
    data, kernel = arguments((30, width)), sc.compile(BLUR, schedule, device=device)
    image, out = (placed(np.zeros(30 * width + shift, "float32"), device)[shift:].reshape(30, width) for _ in "io")
    image[...] = placed(data["image"], device)
    want = sc.reference(BLUR, **data)
    np.testing.assert_array_equal(fetched(kernel(image=image, weights=data["weights"])), want)
    np.testing.assert_array_equal(fetched(kernel(**data, out=out)), want)


def test_negative_indices(device):
    (i,) = sc.axes(i=4)
    a, func = sc.Input("a", (4,), "int32"), sc.Func("f")
    func[i] = a[(i - 1) % 4] * 100 + a[(i - 3) // 4 + 1] * 10 + (i - 3) // 4
    assert sc.compile(func, device=device)(a=[0, 1, 2, 3]).tolist() == [299, -1, 99, 210]


@pytest.mark.parametrize("mode", MODES)
def test_filter_larger_than_the_image(device, mode):
    numpys = {"constant": "constant", "nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}
    data = {"image": np.array([[1, 10]], "float32"), "weights": whole((17, 17))}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(data["image"], 8, numpys[mode]), (17, 17))
    for schedule in (S, S.tile(y=4, x=4).stage("image", "shared")):
        got = sc.compile(correlation(17, mode), schedule, device=device)(**data)
        np.testing.assert_array_equal(got, (windows * data["weights"]).sum(axis=(2, 3)))


@pytest.mark.parametrize(
    "placement",
    [
        S.on("once").compute_root(),
        S.on("once").inline(),
        *(S.on("once").compute_at(m) for m in ("shared", "registers")),
    ],
)
def test_fusion(device, placement):
    (N,) = sc.sizes("N")
    i, k = sc.axes(i=N, k=3)
    once, twice = sc.Func("once"), sc.Func("twice")
    once[i] = sc.sum(sc.border(sc.Input("a", (N,), "int32"), "constant")[i + k - 1], k)
    twice[i] = sc.sum(sc.border(once, "constant")[i + k - 1], k)
    assert sc.compile(twice, placement.on().tile(i=2), device=device)(a=[1, 2, 3]).tolist() == [9, 14, 11]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_literals(device, dtype):
    literals = [1 / 3, nan, -inf, inf, -0.0, 1e-7, 60000.0]

    def choose(a):
        value = sc.cast(0, dtype)
        for n, literal in enumerate(literals):
            value = sc.select(a == n, literal, value)
        return value

    got = sc.compile(pointwise(choose, "int32"), device=device)(a=list(range(len(literals))))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(float), np.array(literals, dtype).astype(float))
    assert np.signbit(got[4])


NAMES = [
    "int",
    "max",
    "threadIdx",
    "größe",
    "thread",
    "top",
    "reflect",
    "float4",
    "my_int",
    "self",
    "2 b",
    "__x",
    "NULL",
]
NAMES += [
    "名",
    "a */ b \\",
    "x\n#error",
    "image_tile",
    "cudaStreamDefault",
    "sqrtf",
    "y0",
    "at",
    "main",
    "CUDART_VERSION",
]


@pytest.mark.parametrize("first", range(0, len(NAMES), 4))
def test_names(device, first):
    image_name, weights_name, func_name, size, y_name, k_name = (NAMES * 2)[first : first + 6]
    (N,) = sc.sizes(size if size.isidentifier() else "row")
    y, k = sc.axes(**{y_name: N, k_name: 3})
    image, weights, func = (
        sc.Input(image_name, (N,), "float32"),
        sc.Input(weights_name, (3,), "float32"),
        sc.Func(func_name),
    )
    func[y] = sc.sum(sc.sqrt(sc.border(image, "reflect")[y + k - 1] ** 2) * weights[k], k)
    schedule = S.tile(**{y_name: 8}).stage(image, "shared").place(weights, "constant" if first % 8 else "parameter")
    check(func, schedule, device=device)


def test_long_names_that_differ_only_at_the_end(device):
    first, second = (sc.Input("a" * 70 + end, (3,), "float32") for end in "12")
    (i,), func = sc.axes(i=3), sc.Func("f")
    func[i] = first[i] - second[i]
    check(func, S, device=device)
    assert "a" * 50 + "_2" in sc.compile(func, device=device).source


def test_scalars(device):
    (i,) = sc.axes(i=2)
    func = sc.Func("f")
    func[i] = sc.Input("gain", (), "float32") * i + sc.Input("offset", (), "uint8")[()]
    kernel = sc.compile(func, device=device)
    for gain in (2, 2.0, np.float64(2), np.array(2, "float32"), placed(np.array(2, "float32"), device)):
        np.testing.assert_array_equal(fetched(kernel(gain=gain, offset=255)), np.float32([255, 257]), strict=True)
    for offset in (256, -1, 0.5):
        with pytest.raises(sc.ArgumentError, match=f"declared uint8, which cannot hold {offset}"):
            kernel(gain=1, offset=offset)


def test_more_elements_than_32_bits_count():
    def text(side):
        call = Call({Size("H"): side, Size("W"): side}, {}, frozenset())
        return print_cuda(lower(pipeline_of(BLUR), TILED, ARCHS["sm_90"], call)).text

    assert "long long" not in text(46000)
    assert "long long H" in text(46341) and "const int" not in text(46341)


def test_index_arithmetic_past_32_bits(device):
    (N,) = sc.sizes("N")
    (i,) = sc.axes(i=N)
    func = sc.Func("f")
    func[i] = sc.border(sc.Input("a", (N,), "int32"), "wrap")[i * 1_000_000_007 // 3]
    want = np.arange(50) * 1_000_000_007 // 3 % 50
    np.testing.assert_array_equal(sc.compile(func, device=device)(a=np.arange(50, dtype="int32")), want)


def test_more_blocks_than_y_or_z_hold(device):
    sizes = sc.sizes("D H W")
    axes = sc.axes(**dict(zip("zyx", sizes)))
    func = sc.Func("f")
    func[axes] = sc.Input("a", sizes, "float32")[axes] + axes[0] - axes[1]
    for shape in ((70000, 2, 3), (2, 70000, 3)):
        check(func, S.tile(x=2), {"a": whole(shape)}, device=device, tolerance=0)


@pytest.mark.of_cuda
def test_a_filter_past_64_kilobytes(device):
    (N,) = sc.sizes("N")
    i, k = sc.axes(i=N, k=17000)
    weights, func = sc.Input("weights", (17000,), "float32"), sc.Func("f")
    func[i] = sc.sum(sc.border(sc.Input("a", (N,), "float32"), "wrap")[i + k] * weights[k], k)
    schedule = S if device == "simulator" else None  # on which a whole tile of this takes long
    check(func, schedule, {"a": whole(7), "weights": whole(17000)}, device=device, tolerance=0)
    with pytest.raises(sc.ScheduleError, match="68000 bytes"):
        sc.compile(func, S.place(weights, "constant"), device=device)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "sliced": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f4"),
    "read-only": read_only,
    "off its own boundary": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(device, layout):
    data = {name: LAYOUTS[layout](array) for name, array in arguments((12, 20)).items()}
    want = sc.reference(BLUR, **{name: np.array(array.tolist(), "float32") for name, array in data.items()})
    kernel = sc.compile(BLUR, sliding(8, 8), device=device)
    np.testing.assert_array_equal(kernel(**data), want, strict=True)
    if (out := LAYOUTS[layout](np.zeros((12, 20), "float32"))).flags.writeable:
        np.testing.assert_array_equal(kernel(**data, out=out), want)


@pytest.mark.parametrize("shape", [(0, 7), (7, 0), (0, 0)])
def test_empty(device, shape):
    for func, tuned in ((BLUR, rolled()), (correlation(shape=shape), TILED)):
        for schedule in (None, S, LADDER["input tile"], tuned):
            assert sc.compile(func, schedule, device=device)(**arguments(shape)).shape == shape


def test_an_empty_reduction_gives_its_identity_and_an_empty_axis_cannot_repeat(device):
    (N,) = sc.sizes("N")
    i, k = sc.axes(i=2, k=N)
    a, nothing = sc.Input("a", (N,), "float32"), np.zeros(0, "float32")
    top, filled, repeated = sc.Func("top"), sc.Func("filled"), sc.Func("repeated")
    top[i], filled[i], repeated[i] = sc.max(a[k], k), sc.border(a, "constant", 3)[i], sc.border(a, "wrap")[i]
    for func, want in ((top, -inf), (filled, 3)):
        assert (
            sc.compile(func, device=device)(a=nothing).tolist() == sc.reference(func, a=nothing).tolist() == [want] * 2
        )
    with pytest.raises(sc.ArgumentError, match="'wrap' has nothing to repeat"):
        sc.compile(repeated, device=device)(a=nothing)


@pytest.mark.parametrize("kind", ["fold", "fixed fold", "lookup", "remainder"])
def test_an_empty_func_is_its_border_where_it_is_fused(device, kind):
    N = 0 if kind == "fixed fold" else sc.sizes("N")[0]
    a, (i, k), (x, j) = sc.Input("a", (N,), "int32"), sc.axes(i=N, k=3), sc.axes(x=N + 2, j=2)
    taps, inner, out = sc.Input("taps", (3,), "int32"), sc.Func("inner"), sc.Func("out")
    if kind == "lookup":
        term = a[sc.clamp(taps[k], 0, N - 1)]
    else:
        term = a[(i + k) % N] if kind == "remainder" else sc.border(a, "wrap")[i + k]
    inner[i] = sc.max(term + sc.border(a, "constant")[i], k)
    out[x] = sc.sum(sc.border(inner, "constant", 4)[x - j], j)
    fused = S.tile(x=8).on(inner).compute_at("shared")
    for schedule in (fused, *[fused.stage(a, "shared", copy="async")] * ("fold" in kind)):
        inputs = {"a": np.zeros(0, "int32")} | ({"taps": np.arange(3, dtype="int32")} if kind == "lookup" else {})
        assert sc.compile(out, schedule, device=device)(**inputs).tolist() == [8, 8]


@pytest.mark.parametrize(
    "view", [lambda m: m[:-3], lambda m: m[3:], lambda m: m[::-1][3:]], ids=["same", "shifted", "reversed"]
)
def test_aliasing(device, view):
    data = arguments((203, 100))
    want = sc.reference(BLUR, image=data["image"][:-3], weights=data["weights"])
    memory = placed(data["image"], device)
    sc.compile(BLUR, S.tile(y=4, x=32), device=device)(image=memory[:-3], weights=data["weights"], out=view(memory))
    np.testing.assert_array_equal(fetched(view(memory)), want)


@pytest.mark.parametrize("space", ["constant", "parameter"])
def test_weights_changed_in_place_between_calls(device, space):
    kernel, data = sc.compile(BLUR, S.place("weights", space), device=device), arguments((9, 9))
    want = sc.reference(BLUR, **data)
    for weights in (data["weights"].copy(), placed(data["weights"].copy(), device)):
        results = []
        for _ in range(3):
            results.append(kernel(image=placed(data["image"], device), weights=weights))
            weights *= 2
        np.testing.assert_array_equal([fetched(result) for result in results], [want, 2 * want, 4 * want])

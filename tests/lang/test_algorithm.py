"""The algorithm language: its types, its reference and its refusals."""

import pickle

import numpy as np
import pytest
from filters import MODES, S, correlation, pointwise, whole
from scipy import ndimage

import schedconv as sc

H, W = sc.sizes("H W")
y, x, k = sc.axes(y=H, x=W, k=3)
image = sc.Input("image", (H, W), "float32")


def define(axes, value, name="f"):
    func = sc.Func(name)
    func[axes] = value
    return func


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "taps"), [((20,), (5,)), ((7, 9), (4, 3)), ((5, 6, 7), (3, 2, 5)), ((2, 3, 4, 3), (3,) * 4)]
)
def test_the_reference_is_scipys_correlation(mode, shape, taps):
    sizes = sc.sizes(" ".join("ABCD"[: len(shape)]))
    at, over = sc.axes(**dict(zip("abcd", sizes))), sc.axes(**dict(zip("pqrs", taps)))
    padded = sc.border(sc.Input("data", sizes, "float32"), mode, 2)
    element = padded[tuple(a + t - n // 2 for a, t, n in zip(at, over, taps))]
    func = define(at, sc.sum(element * sc.Input("weights", taps, "float32")[over], over))
    data, weights = whole(shape), whole(taps, seed=1)
    want = ndimage.correlate(data, weights, mode=mode, cval=2)
    np.testing.assert_array_equal(sc.reference(func, data=data, weights=weights), want, strict=True)


def test_the_reference_takes_a_long_sum_in_parts():
    a = whole((1100, 1000))
    np.testing.assert_array_equal(sc.reference(define((), sc.sum(image[y, x], (y, x))), image=a), a.sum(), strict=True)


def test_constant_wins_in_a_corner(device):
    v, u = sc.axes(v=H + 2, u=W + 2)
    func = define((v, u), sc.border(image, ("wrap", "constant"), 7)[v - 1, u - 1])
    a = whole((3, 4))
    want = np.pad(np.pad(a, ((1, 1), (0, 0)), "wrap"), ((0, 0), (1, 1)), constant_values=7)
    np.testing.assert_array_equal(sc.compile(func, device=device)(image=a), want)


@pytest.mark.parametrize(
    ("formula", "dtypes", "want"),
    [
        (lambda a: a, ["uint8"], "uint8"),
        (lambda a, b: a + b, ["uint8", "uint8"], "int32"),
        (lambda a, b: a + b, ["bool", "bool"], "int32"),
        (lambda a, b: a * b, ["float16", "float16"], "float32"),
        (lambda a, b: a * b, ["int64", "float16"], "float32"),
        (lambda a, b: a - b, ["uint32", "int32"], "uint32"),
        (lambda a, b: a - b, ["uint32", "int64"], "int64"),
        (lambda a, b: a - b, ["float32", "float64"], "float64"),
        (lambda a, b: a / b, ["int32", "int32"], "float32"),
        (lambda a: a * 0.5, ["int16"], "float32"),
        (lambda a: np.float64(0.5) * a, ["float32"], "float32"),
        (lambda a: np.int64(2) + a, ["int8"], "int32"),
        (lambda a: a + 2**40, ["int64"], "int64"),
        (lambda a: a**2, ["int8"], "int32"),
        (abs, ["int8"], "int32"),
        (lambda a, b: sc.cast(a, b.dtype) + b, [np.dtype("int64"), np.dtype("float64")], "float64"),
        (lambda a: a + 2**60, ["int64"], "int64"),
        (sc.sqrt, ["uint16"], "float32"),
        (sc.exp, ["float64"], "float64"),
        (lambda a: sc.maximum(a, 0), ["float16"], "float16"),
        (lambda a: sc.maximum(a, 3), ["uint8"], "uint8"),
        (lambda a: sc.maximum(a, -1), ["uint8"], "int32"),
        (lambda a, b: sc.select(a > 0, a, b), ["uint8", "int8"], "int16"),
        (lambda a: (a > 0) & (a < 9), ["float32"], "bool"),
        (lambda a: sc.sum(a, k), ["float16"], "float32"),
        (lambda a, b: a * b, ["bfloat16", "bfloat16"], "float32"),
        (lambda a: sc.maximum(a, 0.5), ["bfloat16"], "bfloat16"),
        (sc.maximum, ["bfloat16", "float16"], "float32"),
        (lambda a: sc.max(a, k), ["bfloat16"], "bfloat16"),
        (lambda a: sc.cast(a, "tf32"), ["float64"], "float32"),
        (lambda a: sc.sum(a, k), ["bool"], "int32"),
        (lambda a: sc.max(a, k), ["uint8"], "uint8"),
    ],
)
def test_type_rules(formula, dtypes, want):
    assert pointwise(formula, *dtypes).dtype == want


def twice():
    func = define((y, x), 0)
    func[y, x] = 1


def recursive():
    func = sc.Func("f")
    func[y, x] = func[y, x] + 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: max(image[y, x], 0), "sc.select"),
        (lambda: 0 < x < 5, "sc.select"),
        (lambda: range(H), "sc.axes"),
        (lambda: image[y], "takes 2 indices, not 1"),
        (lambda: image + 1, "takes 2 indices, not 0"),
        (lambda: image[y, x / 2], "cannot index image"),
        (lambda: image[y, 0.5], "cannot index image"),
        (lambda: image[y, :], "cannot index image"),
        (lambda: image[y, x // 0], "divided by zero"),
        (lambda: x * 2**30 * 2**30, "too large for an index"),
        (lambda: round(image[y, x]), "sc.cast"),
        (lambda: sum(image), "sc.sum"),
        (lambda: image[y, x] * np.ones(3), "sc.Input"),
        (lambda: define((y, x), image[y, x + k]), "uses k"),
        (lambda: define((y, y), 0), "y twice"),
        (lambda: define((y, x + 1), 0), "plain axes"),
        (lambda: define((y, x), sc.sum(image[y, x], x)), "reduces over x"),
        (twice, "already defined"),
        (recursive, "before it is defined"),
        (lambda: sc.Input("out", (H,), "float32"), "cannot be named 'out'"),
        (lambda: sc.Input("a", (H,), complex), "the types are bool"),
        (lambda: sc.Input("a", (H,), float), "unknown type"),
        (lambda: sc.Input("a", (H,), "tf32"), 'declare it "float32", and read it as sc.cast'),
        (lambda: sc.cast(image[y, x], "tf32", saturate=True), "cannot saturate"),
        (lambda: sc.cast(image[y, x], "bfloat16") & 1, "bool or integers"),
        (lambda: sc.Input("a", (-1,), "int8"), "negative"),
        (lambda: sc.Input("a", (x,), "int8"), "sc.sizes"),
        (lambda: sc.Input("a", 5, "int8"), r"\(5,\)"),
        (lambda: sc.axes(i=2.5), "whole number"),
        (lambda: sc.sizes("H H"), "distinct"),
        (lambda: sc.border(image, "symmetric"), "constant, nearest, reflect, mirror, wrap"),
        (lambda: sc.border(image, ("wrap",)), "2 axes, but its border has 1"),
        (lambda: sc.border(sc.Input("a", (H,), "uint8"), "constant", -1), "uint8"),
        (lambda: sc.select(image[y, x], 1, 0), "not bool"),
        (lambda: image[y, x] & 1, "bool or integers"),
        (lambda: sc.cast(image[y, x], "int32") + 2**40, "does not fit int32"),
        (lambda: image[y, x] * 1e300, "does not fit float32"),
        (lambda: sc.compile(image), "an sc.Func"),
        (lambda: sc.compile(define((y, x), image[y, x], "image")), "named 'image'"),
        (lambda: sc.compile(define((y, x), image[y, x + 1])), r"image\[y, x \+ 1\].*reaches W.*sc.border"),
        (lambda: sc.compile(define((y, x), sc.sum(image[y - k, x], k))), "reaches -2"),
        (lambda: sc.compile(define(k, sc.Input("a", (2,), "int8")[(k + 1) % 3])), "reaches 2"),
    ],
)
def test_a_bad_algorithm_is_refused_with_its_cause(mistake, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        mistake()


def test_a_read_that_only_looks_out_of_bounds_is_accepted():
    (i,) = sc.axes(i=6)
    func = define(i, sc.Input("a", (4,), "int32")[i - i // 2])
    assert sc.compile(func, device="simulator")(a=[5, 6, 7, 8]).tolist() == [5, 6, 6, 7, 7, 8]


def test_an_index_is_exact_until_it_is_cast(device):
    (i,) = sc.axes(i=4)
    exact, wrapped = (define(i, (value * 1103515245 + 12345) % 1000) for value in (i, sc.cast(i, "int32")))
    assert sc.compile(exact, device=device)().tolist() == [345, 590, 835, 80]
    assert sc.compile(wrapped, device=device)().tolist() == [345, 590, 539, 784]


@pytest.mark.of_cuda
def test_reductions_side_by_side_share_a_nest_and_others_are_lifted(device):
    (j,) = sc.axes(j=2)
    padded = sc.border(image, "nearest")
    shared = define((y, x), sc.max(padded[y, x + k], k) - sc.min(padded[y, x + k], k))
    lifted = define((y, x), sc.max(sc.sum(padded[y + j, x + k], j), k) + sc.sum(padded[y, x - j], j))
    a = whole((6, 7))
    for func, kernels in ((shared, 1), (lifted, 3)):
        assert sc.compile(func, sc.Schedule(), device=device).source.count("__global__") == kernels
        np.testing.assert_array_equal(sc.compile(func, device=device)(image=a), sc.reference(func, image=a))


def test_a_sum_of_thousands_of_terms_written_out_compiles():
    padded = sc.border(image, "wrap")
    func = define((y, x), sum(padded[y, x + n % 7] for n in range(2100)))
    a = whole((3, 7))
    want = np.broadcast_to(a.sum(axis=1, keepdims=True) * 300, a.shape)
    np.testing.assert_array_equal(sc.compile(func, device="simulator")(image=a), want)
    np.testing.assert_array_equal(sc.reference(func, image=a), want)


def test_a_long_chain_of_stencils_does_not_blow_up():
    func = image
    for n in range(50):
        padded = sc.border(func, "reflect")
        func = define((y, x), sc.maximum(padded[y, x - 1], padded[y + 1, x]) - padded[y, x + 1] * 0, f"f{n}")
    kernel, a = sc.compile(func, S, device="simulator"), whole((5, 60))
    assert len(kernel.source.splitlines()) < 5000
    np.testing.assert_array_equal(kernel(image=a), sc.reference(func, image=a))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": whole((4, 4), "float64")}, "image is float64, but image is declared float32"),
        ({"image": whole((4,))}, r"shape \(4,\), but is declared \(H, W\)"),
        ({"weights": whole((3, 5))}, r"shape \(3, 5\), but is declared \(5, 5\)"),
        ({"weights": "sharpen"}, "is a str"),
        ({"weights": None}, "is a NoneType"),
        ({"weights": [[1, 2], [3]]}, "cannot hold"),
        ({"weights": [np.zeros((2, 2)), np.zeros((2, 3))]}, "ragged"),
        ({"image": np.ma.masked_array(whole((4, 4)))}, "masked"),
        ({"wieghts": 0}, "unknown input 'wieghts'; the inputs of blur are image, weights"),
        ({"sizes": {"H": 9}}, r"H = 9 \(from sizes=\)"),
        ({"sizes": {"Q": 9}}, "the sizes of blur are H, W"),
        ({"sizes": {"H": -1}}, "0 or more"),
        ({"out": np.zeros((4, 5), "float32")}, r"out has shape \(4, 5\), but the result has shape \(4, 4\)"),
        ({"out": np.zeros((4, 4), "int32")}, "out is int32"),
        ({"out": np.broadcast_to(np.float32(0), (4, 4))}, "read-only"),
        ({"stream": 7}, "stream="),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(device, change, message):
    kernel = sc.compile(correlation(), device=device)
    with pytest.raises(sc.ArgumentError, match=message):
        kernel(**{"image": whole((4, 4)), "weights": whole((5, 5))} | change)


def test_inputs_are_all_given_by_name():
    kernel = sc.compile(correlation(), device="simulator")
    with pytest.raises(sc.ArgumentError, match="missing input weights"):
        kernel(image=whole((4, 4)))
    with pytest.raises(sc.ArgumentError, match=r"image=\.\.\., weights=\.\.\."):
        kernel(whole((4, 4)), whole((5, 5)))


def test_what_only_the_sizes_decide_is_checked_at_the_call(device):
    (K,) = sc.sizes("K")
    i, t = sc.axes(i=W - K + 1, t=K)
    valid = sc.compile(define((y, i), sc.sum(image[y, i + t], t)), device=device)
    assert valid(image=np.ones((1, 5), "float32"), sizes={K: 3}).tolist() == [[3, 3, 3]]
    with pytest.raises(sc.ArgumentError, match=r"exactly K; pass sizes="):
        valid(image=whole((1, 5)))
    with pytest.raises(sc.ArgumentError, match=r"extent W - K \+ 1 = -3"):
        valid(image=whole((1, 5)), sizes={"K": 9})
    transposed = sc.compile(define((y, x), image[y, x] + image[x, y]), device=device)
    with pytest.raises(
        sc.ArgumentError, match=r"image\[x, y\], whose index x reaches 4, outside dimension 0 of length 2"
    ):
        transposed(image=whole((2, 5)))


def test_bfloat16_as_a_border_a_scalar_and_a_bound_input(device):
    padded = sc.border(sc.Input("a", (H, W), "bfloat16"), "constant", -2.5)
    weights, floor = sc.Input("w", (3,), "bfloat16"), sc.Input("floor", (), "bfloat16")
    func = define((y, x), sc.maximum(sc.max(sc.minimum(padded[y, x + k - 1], weights[k]), k), floor))
    a, w = np.array([[-9, -8, -7], [5, -4, -4]], "bfloat16"), np.array([1, 2, 3], "bfloat16")
    want = np.array([[-2.5, -3, -2.5], [2, 1, -2.5]], "bfloat16")
    np.testing.assert_array_equal(sc.reference(func, a=a, w=w, floor=-3), want, strict=True)
    for schedule in (S.tile(x=8).stage("a", "shared").place("w", "parameter"), S.stage("w", "global", pad=1)):
        kernel = sc.compile(func, schedule, device=device).bind(w=w)
        np.testing.assert_array_equal(kernel(a=a, floor=-3), want, strict=True)


@pytest.mark.of_cuda
def test_bind_holds_its_own_copy(device):
    blur, a, w = correlation(), whole((9, 9)), whole((5, 5), seed=1)
    want = sc.reference(blur, image=a, weights=w)
    for schedule in (S, S.place("weights", "constant"), S.place("weights", "parameter")):
        kernel, changing = sc.compile(blur, schedule, device=device), w.copy()
        fixed = kernel.bind(weights=changing)
        changing[...] = 0
        for _ in range(2):
            np.testing.assert_array_equal(fixed(image=a), want)
            assert not kernel(image=a, weights=changing).any()
        np.testing.assert_array_equal(fixed.simulate(image=a).output, want)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(fixed))(image=a), want)
    with pytest.raises(sc.ArgumentError, match="already bound"):
        fixed(image=a, weights=w)
    with pytest.raises(sc.ArgumentError, match=r"declared \(5, 5\)"):
        kernel.bind(weights=a)

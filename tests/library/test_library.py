"""The ready algorithms against SciPy and plain NumPy loops, and fused into one another."""

import itertools

import numpy as np
import pytest
from filters import MODES, S, whole
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, special

import schedconv as sc
from schedconv import library, testing

LAYOUTS = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}


def run(make, *arrays, **options):
    """The library's algorithm on the arrays, by the reference and by a kernel, which must agree."""
    inputs = {f"a{n}": np.ascontiguousarray(array) for n, array in enumerate(arrays)}
    func = make(*(sc.Input(name, array.shape, array.dtype) for name, array in inputs.items()), **options)
    testing.check(func, inputs=inputs, device="simulator")
    return sc.reference(func, **inputs)


def windows(images, size, stride, dilation=(1, 1)):
    spans = [(n - 1) * d + 1 for n, d in zip(size, dilation)]
    return sliding_window_view(images, spans, (2, 3))[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("shape", "taps"), [((11,), (4,)), ((6, 9), (3, 2)), ((4, 5, 6), (2, 3, 4))])
def test_filters_match_scipy(mode, shape, taps):
    image, weights = whole(shape), whole(taps, seed=1)
    for name in ("correlate", "convolve"):
        got = run(getattr(library, name), image, weights, mode=mode, value=2)
        np.testing.assert_array_equal(got, getattr(ndimage, name)(image, weights, mode=mode, cval=2))
    rows = [whole(n, seed=n) for n in taps]
    want = image
    for axis in reversed(range(image.ndim)):
        want = ndimage.correlate1d(want, rows[axis], axis, mode=mode, cval=2)
    got = run(lambda a, *t: library.separable(a, t, mode, value=2), image, *rows)
    np.testing.assert_array_equal(got, want)


def test_a_layout_carries_axes_along():
    image, weights = whole((6, 7, 3), "uint8"), whole((3, 3), seed=1) / 4
    got = run(library.correlate, image, weights, layout="yxc", then=lambda v: sc.cast(v, "uint8", saturate=True))
    want = ndimage.correlate(image.astype(float), weights[:, :, None])
    np.testing.assert_array_equal(got, np.rint(want).clip(0, 255))


OPTIONS = [((1, 1), (1, 1), (1, 1), 1), ((2, 3), (0, 2), (1, 2), 2), ((2, 2), (3, 1), (3, 2), 4)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), OPTIONS)
def test_the_layer(layout, stride, padding, dilation, groups):
    images, weights, bias = whole((2, 4, 9, 8)), whole((8, 4 // groups, 3, 2), seed=1), whole(8, seed=2)
    patches = windows(np.pad(images, [(0, 0), (0, 0), *zip(padding, padding)]), (3, 2), stride, dilation)
    parts = zip(np.split(patches, groups, 1), np.split(weights, groups))
    want = np.concatenate([np.einsum("ncyxij,fcij->nfyx", *part) for part in parts], 1) + bias[:, None, None]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "then": library.relu}
    images, weights, want = (array.transpose(LAYOUTS[layout]) for array in (images, weights, want.clip(0)))
    np.testing.assert_array_equal(run(library.conv_layer, images, weights, bias, layout=layout, **options), want)
    single = run(library.conv_layer, images[1], weights, bias, layout=layout[1:], **options)
    np.testing.assert_array_equal(single, want[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), OPTIONS)
def test_the_transposed_layer_scatters_each_pixel(layout, stride, padding, dilation, groups):
    images, weights, extra = whole((2, 4, 5, 4)), whole((4, 2, 3, 2), seed=1), (stride[0] - 1, 0)
    images[0, 1, 2, 2] = np.nan
    (sy, sx), (dy, dx), (py, px) = stride, dilation, padding
    want = np.zeros((2, 2 * groups, 4 * sy + 2 * dy + 1 + extra[0], 3 * sx + dx + 1), "float32")
    for c, f, ky, kx in np.ndindex(weights.shape):
        reached = want[:, c // (4 // groups) * 2 + f, ky * dy :: sy, kx * dx :: sx]
        reached[:, :5, :4] += images[:, c] * weights[c, f, ky, kx]
    want = want[:, :, py : want.shape[2] - py, px : want.shape[3] - px]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "output_padding": extra}
    images, weights, want = (array.transpose(LAYOUTS[layout]) for array in (images, weights, want))
    np.testing.assert_array_equal(run(library.conv_transpose, images, weights, layout=layout, **options), want)


@pytest.mark.parametrize(
    ("options", "largest", "mean"),
    [
        ({"size": (1, 2)}, [-1, -3], [-1.5, -3.5]),
        ({"size": (1, 2), "ceil_mode": True}, [-1, -3, -5], [-1.5, -3.5, -5]),
        ({"size": (1, 3), "stride": 2, "padding": (0, 1)}, [-1, -2, -4], [-1, -3, -3]),
        ({"size": (1, 2), "padding": (0, 1), "ceil_mode": True}, [-1, -2, -4], [-0.5, -2.5, -4.5]),
        ({"size": (1, 4), "stride": 2, "padding": (0, 1), "ceil_mode": True}, [-1, -2, -4], [-1.5, -3.5, -3]),
    ],
)
def test_pooling_pads_and_counts_as_pytorch_does(options, largest, mean):
    row = -np.arange(1, 6).reshape(1, 1, 1, 5)
    for dtype in ("float32", "int8"):
        assert run(library.max_pool, row.astype(dtype), **options).ravel().tolist() == largest
        assert run(library.average_pool, row.astype(dtype), **options).ravel().tolist() == mean


def test_an_average_may_leave_the_padding_out():
    got = run(library.average_pool, np.ones((5, 6, 2), "f4"), size=3, padding=1, count_include_pad=False, layout="HWC")
    np.testing.assert_array_equal(got, np.ones((2, 2, 2)))


@pytest.mark.parametrize("size", [3, 4])
def test_local_response_norm(size):
    images = whole((2, 6, 3, 4))
    squares = ndimage.correlate1d(images**2, np.ones(size), axis=1, mode="constant")
    got = run(library.local_response_norm, images, size=size, alpha=0.5, k=2)
    np.testing.assert_allclose(got, images / (2 + 0.5 / size * squares) ** 0.75, rtol=1e-5)


@pytest.mark.parametrize("shape", [(24,), (5, 24), (5, 2, 3, 4)])
def test_fully_connected_flattens_a_row(shape):
    values, weights, bias = whole(shape), whole((7, 24), seed=1), whole(7)
    want = values.reshape(*shape[: len(shape) > 1], 24) @ weights.T + bias
    np.testing.assert_array_equal(run(library.fully_connected, values, weights, bias), want)


@pytest.mark.parametrize(("shape", "axis"), [((9,), 0), ((3, 9), -1), ((2, 5, 3), 1)])
def test_softmax_stays_finite(shape, axis):
    values = whole(shape) + 1000
    np.testing.assert_allclose(run(library.softmax, values, axis=axis), special.softmax(values, axis), rtol=1e-5)


@pytest.mark.parametrize("values", [np.uint32([1, 2, 3]), np.int32([-(2**31), 2, 3])])
def test_softmax_of_integers_does_not_wrap(values):
    np.testing.assert_allclose(run(library.softmax, values), special.softmax(values.astype(float)), rtol=1e-5)


def test_a_mode_for_each_axis_a_global_average_and_a_scalar_operand():
    image, weights = whole((1, 2, 5, 6)), whole((3, 3), seed=1)
    want = ndimage.correlate(np.pad(image[0, 0], ((1, 1), (0, 0)), "wrap"), weights, mode="nearest")[1:-1]
    np.testing.assert_array_equal(run(library.correlate, image[0, 0], weights, mode=("wrap", "nearest")), want)
    np.testing.assert_allclose(run(library.global_average_pool, image), image.mean((2, 3), keepdims=True), rtol=1e-6)
    scaled = library.elementwise(lambda a, s: a * s, sc.Input("a", (2,), "int32"), sc.Input("s", (), "int32"))
    assert sc.reference(scaled, a=[1, 2], s=3).tolist() == [3, 6]


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_layers_match_pytorch(ceil_mode):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    images, weights, functional = whole((2, 4, 9, 8)), whole((4, 2, 3, 2), seed=1), torch.nn.functional
    layer = {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}
    pool = {"stride": (2, 3), "padding": 1, "ceil_mode": ceil_mode}
    a, w = torch.from_numpy(images), torch.from_numpy(weights)
    for got, want in (
        (run(library.conv_layer, images, weights, **layer), functional.conv2d(a, w, **layer)),
        (run(library.conv_transpose, images, weights, **layer), functional.conv_transpose2d(a, w, **layer)),
        (run(library.max_pool, images, size=(4, 2), **pool), functional.max_pool2d(a, (4, 2), **pool)),
        (run(library.average_pool, images, size=(4, 2), **pool), functional.avg_pool2d(a, (4, 2), **pool)),
        (run(library.local_response_norm, images, size=4, alpha=1), functional.local_response_norm(a, 4, 1)),
    ):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def arranged(array, letters, usual):
    return array.transpose([usual.index(letter) for letter in letters])


@pytest.mark.parametrize(
    ("layout", "weights_layout", "output_layout"),
    [("NCW", "WIO", "NWC"), ("NHWC", "OIHW", "NCHW"), ("NCDHW", "ODHWI", "NCDHW"), ("NDHWC", "OIDHW", "NDHWC")],
)
def test_a_layer_of_any_rank_layouts_and_uneven_padding(layout, weights_layout, output_layout):
    space = "DHW"[-(rank := len(layout) - 2) :]
    images, weights = whole((2, 3, *(4, 5, 7)[-rank:])), whole((4, 3, *(2, 2, 3)[-rank:]), seed=1)
    padding, axes = [(1, 0), (0, 1), (0, 2)][-rank:], "zyx"[-rank:]
    patches = sliding_window_view(np.pad(images, [(0, 0), (0, 0), *padding]), weights.shape[2:], range(2, rank + 2))
    want = np.einsum(f"nc{axes}{space},fc{space}->nf{axes}", patches, weights)
    arrays = arranged(images, layout, f"NC{space}"), arranged(weights, weights_layout, f"OI{space}")
    layouts = {"layout": layout, "weights_layout": weights_layout, "output_layout": output_layout}
    got = run(library.conv_layer, *arrays, padding=padding, **layouts)
    np.testing.assert_array_equal(got, arranged(want, output_layout, f"NC{space}"))


@pytest.mark.parametrize(("stride", "dilation"), list(itertools.product([1, 2, 3, 4], [1, 2, 3, 6])))
def test_a_transposed_layer_meets_every_tap_once(stride, dilation):
    row, weights = whole((2, 7)), whole((2, 3, 3), seed=1)
    want = np.zeros((3, 6 * stride + 2 * dilation + 1))
    for k in range(3):
        want[:, k * dilation :: stride][:, :7] += weights[:, :, k].T @ row
    options = {"stride": stride, "dilation": dilation, "padding": [(1, 2)], "layout": "CW"}
    for plain in (False, True):
        np.testing.assert_array_equal(run(library.conv_transpose, row, weights, **options, plain=plain), want[:, 1:-2])


def test_pools_take_dilation_uneven_padding_and_a_divisor():
    row, options = np.float32([[1, 5, 2, 4, 3]]), {"size": 2, "stride": 1, "dilation": 2, "layout": "CW"}
    assert run(library.max_pool, row, padding=[(0, 2)], **options).tolist() == [[2, 5, 3, 4, 3]]
    assert run(library.average_pool, row, padding=[(0, 2)], **options).tolist() == [[1.5, 4.5, 2.5, 2, 1.5]]
    assert run(library.average_pool, row, padding=1, count_include_pad=False, **options).tolist() == [
        [5, 1.5, 4.5, 2.5, 4]
    ]
    assert run(library.average_pool, row, divisor=-1, **options).tolist() == [[-3, -9, -5]]


def test_an_index_is_of_the_first_maximum_or_the_last_nan_and_never_of_the_padding():
    pool = library.max_pool_with_indices(sc.Input("a", (1, 10), "float32"), 3, 3, 1, layout="CW")
    row = np.float32([[-np.inf, -np.inf, 1, 7, 7, np.nan, np.nan, 9, 0, 0]])
    assert sc.reference(pool, a=row)[1].tolist() == [[0, 3, 6, 8]]
    gap = library.max_pool_with_indices(sc.Input("a", (1, 1), "float32"), 2, 1, 1, dilation=2, layout="CW")
    assert [each.tolist() for each in sc.reference(gap, a=[[5]])] == [[[-np.inf]], [[-1]]]


def weights_for(name, *shape):
    return sc.Input(f"{name}_weights", shape, "float32")


# Each keeps the shape (batch, 4 channels, rows, columns), but for the rows and columns.
STEPS = {
    "filter": lambda a, name: library.convolve(a, weights_for(name, 2, 3), "wrap", layout="ncyx", name=name),
    "separable": lambda a, name: library.separable(a, weights_for(name, 3), layout="ncyx", name=name),
    "conv": lambda a, name: library.conv_layer(a, weights_for(name, 4, 2, 3, 3), padding=1, groups=2, name=name),
    "transposed": lambda a, name: library.conv_transpose(a, weights_for(name, 4, 4, 3, 3), stride=2, name=name),
    "max": lambda a, name: library.max_pool(a, 3, 2, 1, name=name),
    "average": lambda a, name: library.average_pool(a, 2, name=name),
    "norm": lambda a, name: library.local_response_norm(a, 3, name=name),
    "softmax": lambda a, name: library.softmax(a, 1, name=name),
}
LAST = {"dense": lambda a, name: library.fully_connected(a, weights_for(name, 3, np.prod(a.shape[1:])), name=name)}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(STEPS, STEPS | LAST)))
def test_any_fuses_into_any(first, second):
    func = (STEPS | LAST)[second](STEPS[first](sc.Input("image", (2, 4, 6, 8), "float32"), "a"), "b")
    schedule = S.tile(**{axis.name: 3 for axis in func.axes[-2:]}).on("a").compute_at("shared")
    parts = {"separable": ["x"], "softmax": ["top", "total"]}
    for name in (f"{stem}_{part}" for stem, step in (("a", first), ("b", second)) for part in parts.get(step, ())):
        schedule = schedule.on(name).compute_at("shared")
    assert sc.compile(func, schedule, device="simulator").source.count("__global__") == 1
    testing.check(func, schedule, device="simulator")


def test_a_second_layer_gets_a_name_of_its_own():
    weights = weights_for("w", 2, 2, 1, 1)
    first = library.conv_layer(sc.Input("image", (1, 2, 4, 4), "float32"), weights)
    assert (first.name, library.conv_layer(first, weights).name) == ("conv", "conv2")


IMAGE, FILTERS = sc.Input("image", (1, 6, 8, 8), "float32"), weights_for("w", 4, 3, 3, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: library.conv_layer(IMAGE, FILTERS), "3 is not 6"),
        (lambda: library.conv_layer(IMAGE, weights_for("w", 4, 2, 3, 3), groups=3), "filters that they divide, not 4"),
        (lambda: library.conv_layer(IMAGE, FILTERS, weights_for("b", 5), groups=2), "5 is not 4"),
        (lambda: library.conv_layer(IMAGE, FILTERS, stride=0), "stride must be a whole number"),
        (lambda: library.conv_layer(IMAGE, FILTERS, padding=(1, 2, 3)), "one for the rows"),
        (lambda: library.conv_layer(IMAGE, FILTERS, layout="nchw"), "NCHW, NHWC, CHW, HWC"),
        (lambda: library.conv_layer(IMAGE, FILTERS, padding=[(1, 2, 3), 0]), "two for before and after"),
        (lambda: library.conv_layer(IMAGE, FILTERS, weights_layout="NCHW"), "the letters OIHW"),
        (lambda: library.conv_layer(IMAGE, FILTERS, groups=2, output_layout="HWC"), "the axes of the image"),
        (lambda: library.conv_layer(np.zeros((1, 6, 8, 8)), FILTERS), "sc.Input or an sc.Func, not ndarray"),
        (lambda: library.correlate(IMAGE, FILTERS), "4 distinct letters"),
        (lambda: library.correlate(IMAGE, FILTERS, layout="ncyx"), "must have 2 axes"),
        (lambda: library.separable(IMAGE, [weights_for("t", 3)], layout="ncyx"), "2 axes are filtered"),
        (lambda: library.correlate(IMAGE, weights_for("w", 3), ["wrap"] * 2, layout="nchx"), "2 modes are given"),
        (lambda: library.separable(IMAGE, 3, layout="ncyx"), "an sc.Func or an array, not int"),
        (lambda: library.max_pool(IMAGE, 2, then="relu"), "then= must be a function of 1"),
        (lambda: library.elementwise(library.relu, IMAGE, IMAGE), "function of 2"),
        (lambda: library.relu(IMAGE), r"elementwise\(relu, image\)"),
        (lambda: library.local_response_norm(IMAGE, 3, "a"), "str cannot be part"),
        (lambda: library.max_pool(IMAGE, 3, padding=2), "more than half"),
        (lambda: library.fully_connected(IMAGE, weights_for("w", 2, 100)), "100 is not 384"),
        (lambda: library.softmax(IMAGE, 4), "axis= cannot be 4"),
        (lambda: library.max_pool(sc.Input("z", (1, 1, 2, 2), "complex64"), 2), "takes real numbers"),
        (lambda: library.fully_connected(sc.Input("s", (), "float32"), [[1]]), "s is a scalar"),
        (lambda: library.elementwise(sc.maximum, IMAGE, FILTERS), "4 is not 1"),
    ],
)
def test_bad_arguments_are_refused(mistake, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        mistake()


@pytest.mark.parametrize(
    ("dtype", "weights"), [("uint32", [1, 0, -1]), ("uint8", [2**40, 0, -1]), ("int16", np.array([2**40, 0, -1]))]
)
def test_integer_filters_are_exact_whatever_the_weights_signs_and_sizes(dtype, weights):
    line = np.array([0, 1, np.iinfo(dtype).max, 3], dtype)
    got = run(lambda image: library.correlate(image, weights, "constant"), line)
    assert got.tolist() == np.correlate(line.astype("int64"), weights, "same").tolist()

"""Each operator, with random attributes and in random company, gives what ONNX Runtime gives."""

import os

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import Graph, assert_close, check, expected

import schedconv as sc
import schedconv.onnx

EXAMPLES = settings(max_examples=int(os.environ.get("SCHEDCONV_ONNX_EXAMPLES", 30)))
TYPES = st.sampled_from([None, "float16"])
AUTO_PADS = st.sampled_from(["NOTSET", "NOTSET", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"])


def numbers(draw, count, low, high):
    return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


def window(draw, dilated=True):
    """An image's lengths, and attributes that fit it."""
    rank, mode = draw(st.integers(1, 3)), draw(AUTO_PADS)
    taps = numbers(draw, rank, 1, 4 if rank < 3 else 3)
    # ONNX Runtime refuses or ignores a dilation beside SAME.
    gaps = numbers(draw, rank, 1, 2 if dilated and "SAME" not in mode else 1)
    attributes = {"kernel_shape": taps, "strides": numbers(draw, rank, 1, 3), "auto_pad": mode}
    attributes |= {"dilations": gaps} if dilated else {}
    if mode == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, count - 1)) for count in taps * 2]
    return [gap * (count - 1) + draw(st.integers(1, 24 // rank**2 + 1)) for gap, count in zip(gaps, taps)], attributes


def image(draw, g, channels, lengths):
    """As it comes in, or with its channels last behind a layer."""
    x = g.input(draw(st.integers(1, 3)), channels, *lengths, open_batch=draw(st.booleans()))
    return g.Conv(x, g.filters(channels, channels, *[1] * len(lengths))) if draw(st.booleans()) else x


@EXAMPLES
@given(st.data(), TYPES)
def test_conv(data, dtype):
    draw, g = data.draw, Graph()
    (lengths, attributes), groups = window(draw), draw(st.sampled_from([1, 1, 2, 3]))
    channels, filters = (draw(st.sampled_from([1, 3, 8, 16])) for _ in range(2))
    x, shape = image(draw, g, groups * channels, lengths), (groups * filters, channels, *attributes["kernel_shape"])
    weights = g.input(*shape) if draw(st.integers(0, 4)) == 4 else g.filters(*shape)
    y = g.Conv(x, weights, *[g.normal(shape[0])] * draw(st.booleans()), group=groups, **attributes)
    check(g, g.norm(y, shape[0], epsilon=0.1) if draw(st.booleans()) else y, dtype=dtype)


@EXAMPLES
@given(st.data(), TYPES)
def test_conv_transpose(data, dtype):
    draw, g = data.draw, Graph()
    (lengths, attributes), groups = window(draw), draw(st.sampled_from([1, 1, 2]))
    channels, filters = (draw(st.sampled_from([1, 3, 16])) for _ in range(2))
    taps, strides, gaps = (attributes[name] for name in ("kernel_shape", "strides", "dilations"))
    attributes["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in strides]
    if draw(st.integers(0, 3)) == 3:
        attributes.pop("pads", None)
        whole = [(n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(lengths, strides, gaps, taps)]
        attributes["output_shape"] = [max(n + draw(st.integers(-3, s - 1)), 1) for n, s in zip(whole, strides)]
    x, weights = image(draw, g, groups * channels, lengths), g.filters(groups * channels, filters, *taps)
    y = g.ConvTranspose(x, weights, *[g.normal(groups * filters)] * draw(st.booleans()), group=groups, **attributes)
    check(g, g.norm(y, groups * filters) if draw(st.booleans()) else y, dtype=dtype)


@EXAMPLES
@given(st.data(), TYPES, st.sampled_from(["MaxPool", "AveragePool"]), st.sampled_from([9, 12, 19, 22]))
def test_a_pool(data, dtype, operator, opset):
    draw, g = data.draw, Graph(opset)
    lengths, attributes = window(draw, dilated=opset >= (10 if operator == "MaxPool" else 19))
    if "SAME" in attributes["auto_pad"]:  # ONNX Runtime lets the padding go below zero
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    attributes |= {"ceil_mode": draw(st.integers(0, 1))} if opset >= 10 else {}
    attributes |= {"count_include_pad": draw(st.integers(0, 1))} if operator == "AveragePool" else {}
    y = getattr(g, operator)(image(draw, g, draw(st.sampled_from([1, 5, 8])), lengths), **attributes)
    check(g, g.Flatten(y) if draw(st.booleans()) else y, dtype=dtype)


@EXAMPLES
@given(st.data(), st.sampled_from(["float32", "int8"]), st.integers(0, 1))
def test_the_places_of_maxima(data, dtype, order):
    g, (lengths, attributes) = Graph(), window(data.draw)
    assume("SAME" not in attributes["auto_pad"])
    elements = g.random.integers(-3, 4, (2, 3, *lengths)).astype(dtype)  # with ties
    g.MaxPool(
        g.input(*elements.shape, dtype=dtype, elements=elements, open_batch=True),
        outputs=2,
        storage_order=order,
        **attributes,
    )
    check(g)


@pytest.mark.parametrize("operator", ["Conv", "MaxPool"])
@pytest.mark.parametrize(("mode", "pads"), [("SAME_UPPER", [1, 2]), ("SAME_LOWER", [2, 1])])
def test_same_padding_counts_the_dilation(operator, mode, pads):
    def graph(**padding):
        g, options = Graph(), {"kernel_shape": [3], "dilations": [2], "strides": [2]}
        getattr(g, operator)(g.input(1, 2, 10), *[g.filters(3, 2, 3)] * (operator == "Conv"), **options, **padding)
        return g

    same, stated = graph(auto_pad=mode), graph(pads=pads)
    assert_close(
        schedconv.onnx.load(same.model(), device="simulator")(*same.arrays), expected(stated.model(), *same.arrays)
    )


@EXAMPLES
@given(st.data(), TYPES, st.sampled_from([9, 13]))
def test_gemm(data, dtype, opset):
    draw, g = data.draw, Graph(opset)
    n, k, f = (draw(st.sampled_from([1, 3, 16, 70])) for _ in range(3))
    turned = {name: draw(st.integers(0, 1)) for name in ("transA", "transB")}
    a = g.input(*(n, k)[:: 1 - 2 * turned["transA"]])
    b = draw(st.sampled_from([g.input, g.normal]))(*(k, f)[:: 1 - 2 * turned["transB"]])
    shapes = [(), (1,), (f,), (1, f), (n, 1), (n, f)] + [None] * (opset > 10)
    c = [draw(st.sampled_from([g.input, g.normal]))(*s) for s in [draw(st.sampled_from(shapes))] if s is not None]
    y = g.Gemm(a, b, *c, **turned, **{name: draw(st.sampled_from([1.0, 0.0, -0.5])) for name in ("alpha", "beta")})
    check(g, g.norm(y, f) if draw(st.booleans()) else y, dtype=dtype)


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="this onnx has no Gemm of any rank")
def test_a_gemm_of_any_rank_is_normalised_along_its_second_axis():
    g, gain = Graph(29), np.float32([1, 2, 3])
    x, weights = g.input(2, 5, 3), g.normal(5, 3)
    g.BatchNormalization(g.Gemm(x, weights, transA=1), gain, gain * 0, gain * 0, gain**0, epsilon=0.0)
    want = g.arrays[0].transpose(0, 2, 1) @ weights * gain[:, None]
    assert_close(schedconv.onnx.load(g.model(), device="simulator")(*g.arrays), [want])


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("a", "b"),
    [((20,), (20,)), ((20,), (2, 20, 3)), ((2, 5, 20), (20,)), ((2, 7, 32), (32, 24)), ((2, 1, 4, 9), (3, 9, 5))],
)
def test_matmul(a, b, constant, dtype):
    g = Graph()
    g.MatMul(g.input(*a, open_batch=len(a) > 1), g.normal(*b) if constant else g.input(*b))
    check(g, dtype=dtype)


@EXAMPLES
@given(st.data(), TYPES, st.sampled_from([9, 11, 13, 18]), st.sampled_from(["ReduceMean", "Softmax", "Global"]))
def test_a_reduction(data, dtype, opset, operator):
    draw, g = data.draw, Graph(opset)
    lengths = numbers(draw, draw(st.integers(1, 3)), 1, 6)
    x, rank = image(draw, g, draw(st.sampled_from([1, 4, 50])), lengths), len(lengths) + 2
    x = x if operator == "Softmax" else g.Sigmoid(x)  # a mean that cancels has no relative error to speak of
    axis = st.integers(-rank if opset > 10 else 0, rank - 1)
    if operator == "ReduceMean":
        axes, options = draw(st.lists(axis, unique_by=lambda n: n % rank)), {"keepdims": draw(st.integers(0, 1))}
        if opset < 18:
            g.ReduceMean(x, **options, **({"axes": axes} if axes else {}))
        else:
            g.ReduceMean(x, np.array(axes, "int64"), noop_with_empty_axes=draw(st.integers(0, 1)), **options)
    elif operator == "Softmax":
        g.Softmax(x, **({"axis": draw(axis)} if draw(st.booleans()) else {}))
    else:
        g.GlobalAveragePool(x)
    check(g, dtype=dtype)


@pytest.mark.parametrize(("size", "bias"), [(1, 1.0), (3, 2.0), (5, 0.0), (9, 1.0)])
def test_lrn(size, bias):
    g = Graph()
    g.LRN(g.Conv(g.input(2, 3, 4, 5), g.filters(7, 3, 1, 1)), size=size, alpha=0.7, beta=0.6, bias=bias + 1e-30)
    check(g)


def test_an_even_lrn_reaches_further_up_than_down():
    g = Graph()
    g.LRN(g.input(1, 3, 1, elements=np.float32([[[1], [2], [3]]])), size=2, alpha=2.0, beta=1.0, bias=0.0)
    found = schedconv.onnx.load(g.model(), device="simulator")(*g.arrays)
    np.testing.assert_allclose(found.ravel(), [1 / (1 + 4), 2 / (4 + 9), 3 / 9], rtol=1e-6)


def any_node(draw, g, shapes):
    """Adds a node that reads some of the values so far, and returns its name."""
    x = draw(st.sampled_from(list(shapes)[::-1]))
    shape, rank = shapes[x], len(shapes[x])
    alike = st.sampled_from([name for name in shapes if shapes[name] == shape])
    part = [draw(st.sampled_from([1, length])) for length in shape[draw(st.integers(1, max(rank, 1))) :]]
    makers = [
        lambda: getattr(g, draw(st.sampled_from(["Relu", "Sigmoid", "Identity", "Dropout"])))(x),
        lambda: g.Clip(x, *(draw(st.sampled_from(["", np.float32(n)])) for n in (-0.3, 0.7))),
        lambda: getattr(g, draw(st.sampled_from(["Add", "Mul"])))(*draw(st.permutations([x, g.normal(*part)]))),
        lambda: getattr(g, draw(st.sampled_from(["Add", "Mul"])))(x, draw(alike)),
        lambda: g.Sum(x, *draw(st.lists(alike, max_size=2))),
        lambda: g.Concat(x, *draw(st.lists(alike, max_size=2)), axis=draw(st.integers(1, rank - 1))),
        lambda: g.Reshape(x, np.int64([0, *draw(st.permutations([-1, shape[-1], 1]))])),
        lambda: g.Gemm(g.Flatten(x), g.filters(9, int(np.prod(shape[1:]))), g.normal(9), transB=1),
        lambda: g.MatMul(x, g.filters(8, shape[-1]).T.copy()),
        lambda: g.norm(x, shape[1]),
        lambda: g.Softmax(x, axis=draw(st.integers(1, rank - 1))),
    ]
    if rank > 2:
        taps, pads = [3] * (rank - 2), [1] * 2 * (rank - 2)
        makers += [
            lambda: g.Conv(x, g.filters(draw(st.sampled_from([shape[1], 16])), shape[1], *taps), pads=pads),
            lambda: g.Conv(x, g.filters(shape[1], shape[1], *[1] * len(taps)), g.normal(shape[1])),
            lambda: getattr(g, draw(st.sampled_from(["MaxPool", "AveragePool"])))(x, kernel_shape=taps, pads=pads),
            lambda: g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))),
        ]
    return draw(st.sampled_from(makers[::-1]))()


@EXAMPLES
@given(st.data(), TYPES, st.sampled_from(["sm_75", "sm_86", "sm_90"]))
def test_a_random_graph(data, dtype, arch):
    draw, g = data.draw, Graph()
    x = g.input(draw(st.sampled_from([1, 2, 5])), draw(st.sampled_from([3, 8])), 4, 6, open_batch=draw(st.booleans()))
    shapes = {x: g.arrays[0].shape}
    for _ in range(draw(st.integers(2, 8))):
        name = any_node(draw, g, shapes)
        shapes[name] = expected(g.model(name), *g.arrays)[0].shape
        assume(np.prod(shapes[name]) < 5000)
    others = draw(st.lists(st.sampled_from(list(shapes)[1:-1]), max_size=2, unique=True))
    check(g, name, *others, dtype=dtype, arch=arch)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [((2, 3, 4), [-1]), ((2, 3, 4), [-1, 2]), ((2, 3, 4), [0, 0, 2, 2]), ((2, 3, 4), [3, -1]), ((2, 3, 4), [4, 0, -1])],
)
def test_a_reshape_may_move_an_open_batch(shape, wanted):
    g = Graph()
    g.Reshape(g.Conv(g.input(*shape, open_batch=True), g.filters(3, 3, 1)), np.int64(wanted))
    check(g)


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -3])
def test_flatten_and_concat_at_any_axis(axis):
    g = Graph()
    x = g.Conv(g.input(2, 3, 4, open_batch=True), g.filters(3, 3, 1))
    g.Flatten(g.Concat(x, g.Relu(x), x, axis=axis % 3), axis=axis)
    check(g)


def test_clip_in_old_opsets_and_with_bounds_that_are_inputs():
    old, new = Graph(9), Graph(13)
    x = old.input(3, 5)
    check(old, old.Clip(x, min=-0.5, max=0.25), old.Clip(x, max=0.0), old.Clip(x))
    x, low = new.input(3, 5), new.input()
    check(new, new.Clip(x, low), new.Clip(x, np.float32(1), np.float32(-1)))


def test_statistics_that_are_inputs_are_not_folded():
    g = Graph(15)
    x = g.Conv(g.input(2, 3, 4), g.filters(5, 3, 1))
    g.BatchNormalization(x, g.input(5), g.normal(5), g.input(5), g.input(5, elements=np.float32([1, 2, 3, 4, 5])))
    check(g)


def test_a_layer_that_is_also_read_before_its_norm_keeps_its_weights():
    g, weights = Graph(), Graph().filters(4, 3, 1)
    x, shared = g.input(2, 3, 4), g.constant(weights)
    first, second = g.Conv(x, shared), g.Conv(x, shared)
    check(g, g.Add(g.norm(first, 4), first), g.norm(g.norm(second, 4), 4))


def test_dropout_keeps_everything():
    g = Graph(13)
    g.Dropout(g.input(2, 3, open_batch=True), np.float32(0.9), np.False_, outputs=2)
    check(g)


def test_constants_however_they_are_written():
    g = Graph(13)
    x = g.input(2, 3, 4)
    column = g.Unsqueeze(g.Constant(value_floats=[1.0, 2.0, 3.0]), g.Constant(value_ints=[1]))
    filled = g.ConstantOfShape(np.int64([4]), value=numpy_helper.from_array(np.float32([0.5])))
    weights = g.Transpose(g.Squeeze(g.Identity(g.normal(5, 1, 4))))
    y = g.MatMul(g.Sum(x, column, filled, g.Constant(value_float=0.25)), weights)
    shape = g.Concat(np.int64([2]), g.Reshape(g.Constant(value_int=-1), np.int64([1])), axis=0)
    check(g, g.Reshape(y, shape), filled, x, g.Relu(g.normal(3)))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_other_types_keep_theirs(dtype):
    g = Graph(14)
    x, weights = g.input(3, 4, dtype=dtype), (g.normal(4, 5) * 9).astype(dtype)
    y = g.Clip(g.Add(g.MatMul(x, weights), np.array(3, dtype)), np.array(-99, dtype))
    net = schedconv.onnx.load(model := g.model(g.Mul(y, y)), "float16", device="simulator")
    assert_close(net(*g.arrays), expected(model, *g.arrays), 1e-12)


def test_narrow_integers_wrap_at_each_node():
    g = Graph(14)
    x = g.input(3, dtype="int8", elements=np.int8([100, -100, 3]))
    assert schedconv.onnx.load(g.model(g.Relu(g.Add(x, x))), device="simulator")(*g.arrays).tolist() == [0, 56, 6]


def test_a_float16_model_runs_as_it_is():
    g = Graph()
    x = g.Conv(g.input(2, 16, 5, 5, dtype="float16"), g.filters(16, 16, 3, 3).astype("float16"))
    statistics = (np.abs(g.normal(16, dtype="float16")) + np.float16(0.5) for _ in range(4))
    net = schedconv.onnx.load(model := g.model(g.Relu(g.BatchNormalization(x, *statistics))), device="simulator")
    assert_close(net(*g.arrays), ReferenceEvaluator(model).run(None, {"input0": g.arrays[0]}), 1e-2)
    assert "wgmma" in net.kernel.source and isinstance(net.schedule, sc.Schedule)


@pytest.mark.parametrize(("mode", "at_nan"), [("linear", np.nan), ("cubic", np.nan), ("nearest", 0)])
def test_grid_sample_reads_no_pixel_at_a_coordinate_that_is_not_finite(mode, at_nan):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 20]>
    g (float[1, 1, 4, 4] a, float[1, 1, 4, 2] at) => (float[1, 1, 1, 4] b)
    {{ b = GridSample <mode = "{mode}"> (a, at) }}""")
    points = np.array([[[[np.nan, 0], [np.inf, 0], [0, -np.inf], [0.1, 0]]]], "float32")
    found = sc.onnx.load(model)(np.ones((1, 1, 4, 4), "float32"), points)
    np.testing.assert_allclose(found.ravel(), [at_nan, 0, 0, 1], rtol=1e-5)

"""Integers stay exact and keep their types, and what a node leaves out takes the default of its opset."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_models import Graph, assert_close, check, expected

import schedconv as sc
import schedconv.onnx

WIDE = ["int32", "int64", "uint32", "uint64"]


def given(g, elements, dtype=None, **options):
    elements = np.asarray(elements, dtype)
    return g.input(*elements.shape, dtype=elements.dtype, elements=elements, **options)


def anywhere(g, dtype, *shape):
    """Integers from the whole range of the type."""
    return g.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def ours(g, device="simulator"):
    return schedconv.onnx.load(g.model(), device=device)(*g.arrays)


def reference(g):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(g.model()).run(None, {i.name: array for i, array in zip(g.inputs, g.arrays)})[0]


def assert_same(found, want):
    np.testing.assert_array_equal(found, want, strict=True)


@pytest.mark.parametrize("dtype", WIDE)
def test_an_integer_mean_is_exact_and_rounds_towards_zero(device, dtype):
    g, low, high = Graph(), np.iinfo(dtype).min, np.iinfo(dtype).max
    columns = [[high] * 3, [low] * 3, [high, high, high - 1], [low, low, low + 1], [2**24 + 1] * 3, [low, high, 0]]
    columns += [[-3, -4, -4], [-3, -3, -3], [-1, 0, 0]] * (low < 0) + anywhere(g, dtype, 20, 3).tolist()
    g.ReduceMean(given(g, np.array(columns, dtype).T, open_batch=True), axes=[0], keepdims=0)
    want = [abs(total) // 3 * (1 if total > 0 else -1) for total in map(sum, columns)]
    assert_same(ours(g, device), np.array(want, dtype))


def test_an_integer_mean_is_whole_before_the_next_node_reads_it():
    g = Graph(18)
    mean = g.ReduceMean(given(g, anywhere(g, "int32", 3, 5, 70)), np.int64([0, -1]))
    g.Relu(g.Mul(mean, np.int32(1001)))
    check(g)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (3, -2), (-1, 0), (2**40, 2**70)])
def test_an_integer_gemm_with_whole_factors_is_exact(device, dtype, alpha, beta):
    g = Graph()
    a, b, c = (anywhere(g, dtype, *shape) for shape in [(3, 5), (5, 4), (4,)])
    g.Gemm(given(g, a), b, c, alpha=float(alpha), beta=float(beta))
    want = alpha * (a.astype(object) @ b.astype(object)) + beta * c.astype(object)
    assert_same(ours(g, device), (want % 2**64).astype("uint64").astype(dtype))


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 0.5), (1.0, 0.25), (0.1, 0.0)])
def test_an_integer_gemm_with_fractions_truncates_once(dtype, alpha, beta):
    g, low = Graph(), -(2**13) * (dtype[0] == "i")
    a, b, c = (g.random.integers(low, 2**14, shape).astype(dtype) for shape in [(6, 5), (5, 4), (6, 1)])
    g.Clip(g.Gemm(given(g, a), b, given(g, c), alpha=alpha, beta=beta), np.array(low, dtype))
    assert_same(ours(g), reference(g))


@pytest.mark.parametrize("dtype", [*WIDE, "int8", "uint8"])
@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Conv"])
def test_a_product_wraps_before_the_next_node_reads_it(dtype, operator):
    g, middle = Graph(), np.array(np.iinfo(dtype).max // 2, dtype)
    a, b, pixel = anywhere(g, dtype, 6, 5), anywhere(g, dtype, 5, 4), (..., *[None] * (operator == "Conv"))
    g.Clip(getattr(g, operator)(given(g, a[pixel]), b.T[pixel] if operator == "Conv" else b), middle)
    assert_same(ours(g), np.maximum(a @ b, middle)[pixel])


@pytest.mark.parametrize("dtype", [*WIDE, "int8", "uint8", "int16", "uint16"])
def test_constants_and_pointwise_nodes_keep_every_bit(dtype):
    g = Graph(14)
    x, one = given(g, anywhere(g, dtype, 2, 6)), anywhere(g, dtype, 1)
    filled = g.ConstantOfShape(np.int64([2]), value=numpy_helper.from_array(one))
    row = g.Concat(filled, g.Squeeze(g.Transpose(anywhere(g, dtype, 1, 4))), axis=0)
    y = g.Clip(g.Add(g.Mul(x, anywhere(g, dtype)), row), *np.sort(anywhere(g, dtype, 2)))
    g.Reshape(g.Concat(y, g.Clip(x), anywhere(g, dtype, 1, 6), axis=0), np.int64([-1]))
    assert_same(ours(g), reference(g))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (lambda g, x: g.Sigmoid(x), "takes floats"),
        (lambda g, x: g.Softmax(x), "takes floats"),
        (lambda g, x: g.LRN(x, size=1), "takes floats"),
        (lambda g, x: g.GlobalAveragePool(x), "takes floats"),
        (lambda g, x: g.AveragePool(x, kernel_shape=[2]), "takes floats"),
        (lambda g, x: g.norm(g.Conv(x, np.ones((2, 2, 1), "int32")), 2), "takes floats"),
        (lambda g, x: g.MatMul(x, g.normal(2)), "int32, float32"),
        (lambda g, x: g.Conv(x, np.ones((2, 2, 1), "int32"), g.normal(2)), "int32, float32"),
        (lambda g, x: g.Gemm(g.Flatten(x), np.ones((4, 2), "int32"), np.int64([1])), "int32, int64"),
        (lambda g, x: g.Concat(np.int64([1]), np.uint64([1]), axis=0), "int64, uint64"),
    ],
)
def test_types_that_onnx_forbids_are_not_converted(node, message):
    g = Graph()
    node(g, g.input(1, 2, 2, dtype="int32"))
    with pytest.raises(sc.AlgorithmError, match=message):
        ours(g)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bounds", [{}, {"min": 0.0}, {"max": 0.0}])
@pytest.mark.parametrize("opset", [9, 10, 13])
def test_the_bounds_that_a_clip_leaves_out(opset, bounds, dtype):
    g = Graph(opset)
    x = given(g, [np.inf, -np.inf, np.nan, np.finfo(dtype).max, np.finfo(dtype).min, 1], dtype)
    if opset < 11:
        g.Clip(x, **bounds)
    else:
        g.Clip(x, *(np.array(bounds[name], dtype) if name in bounds else "" for name in ("min", "max")))
    # ONNX Runtime lacks the old float64, and the reference overlooks the new defaults.
    assert_same(ours(g), reference(g) if opset < 11 else expected(g.model(), *g.arrays)[0])


def test_a_default_is_a_float32_in_a_float64_model_too():
    g, one = Graph(15), np.ones(1)
    g.BatchNormalization(g.input(2, 1, dtype="float64"), one, one, one, one * 0)
    assert_close(ours(g), expected(g.model(), *g.arrays), 1e-13)


def test_a_bias_that_counts_for_nothing_is_not_folded_into_a_norm():
    g = Graph()
    g.norm(g.Gemm(g.input(2, 3), g.normal(3, 2), np.float32([np.inf, np.nan]), beta=0.0), 2)
    assert_close(ours(g), [reference(g)])
    assert np.isfinite(ours(g)).all()


def cast(g, value, dtype):
    return g.Cast(value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@pytest.mark.parametrize(
    ("narrow", "fill"), [("uint8", np.int64(-100)), ("bool", np.int32(7)), ("float16", np.float32(-1e9))]
)
def test_padding_after_a_cast_has_the_wider_type(narrow, fill):
    g = Graph()
    g.Pad(cast(g, given(g, [0, 1], narrow), fill.dtype), np.int64([1, 1]), fill)
    assert_same(ours(g), np.array([fill, 0, 1, fill], fill.dtype))


def test_what_is_cast_to_float64_and_stored_is_still_computed_in_that():
    g = Graph()
    wide = cast(g, g.Neg(g.input(5)), "float64")
    g.Concat(g.Mul(wide, wide), g.Exp(wide), axis=0)
    np.testing.assert_allclose(ours(g), reference(g), rtol=1e-14)


def test_integers_that_are_widened_and_joined_keep_their_values():
    g = Graph()
    chains = (-1, "int8", "uint16"), (2**32 - 1, "uint32", "uint32"), (-1, "int32", "int32")
    g.Concat(*(cast(g, cast(g, given(g, [n], first), second), "int64") for n, first, second in chains), axis=0)
    assert_same(ours(g), np.int64([65535, 2**32 - 1, -1]))


def test_an_early_resize_rounds_up_where_it_shrinks():
    g = Graph(10)
    g.Resize(g.input(1, 1, 2, 4), np.float32([1, 1, 1.6, 0.8]))
    check(g)


def test_a_scale_is_folded_into_tf32_layers_with_long_names():
    g = Graph()
    layer = g.Mul(g.Conv(g.input(1, 2, 2, 2), g.filters(2, 2, 1, 1), name="a" * 80), g.normal(2, 1, 1))
    g.Mul(g.MatMul(layer, g.filters(2, 3), name="b" * 80), g.normal(3))
    check(g, dtype="tf32")


def test_a_shift_after_a_widening_cast_is_not_folded_into_the_narrow_layer():
    g = Graph()
    wide = cast(g, g.MatMul(given(g, [[1, 2]], "float16"), np.eye(2, dtype="float16")), "float32")
    g.ReduceMax(g.Add(wide, np.float32([0.5, 70000.5])), keepdims=0)
    assert_same(ours(g), np.float32(70002.5))


def test_constant_weights_may_be_quantized_in_blocks():
    g = Graph(21)
    integers, zeros = anywhere(g, "int8", 7, 3), anywhere(g, "int8", 2, 3)
    g.MatMul(g.input(2, 7), g.DequantizeLinear(integers, g.normal(2, 3), zeros, axis=0, block_size=4))
    check(g)

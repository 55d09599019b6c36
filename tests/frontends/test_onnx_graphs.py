"""What the operator graph makes of a model: views in place, chains in a store, open sizes, and 8-bit layers."""

import io
import warnings

import architectures
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx_models import Graph, assert_close, check, expected

import schedconv as sc
from schedconv.onnx import load

ints = np.int64


def kernels(net, *arrays):
    return [row.name for row in net.profile(*arrays).rows]


def behind_a_layer(channels=16, side=8):
    g = Graph(20)
    return g, g.Conv(g.input(2, 16, side, side), g.filters(channels, 16, 1, 1), g.normal(channels), name="first")


CHAINS = {
    "SiLU": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "Mish, written out": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "GELU, written out": lambda g, x: g.Mul(
        g.Mul(x, g.Add(g.Erf(g.Div(x, np.float32(2**0.5))), np.float32(1))), np.float32(0.5)
    ),
    "a choice": lambda g, x: g.Where(g.Greater(x, np.float32(0)), x, g.Mul(x, g.normal(16, 1, 1))),
    "between transposes": lambda g, x: g.Transpose(
        g.Gelu(g.Mul(g.Transpose(x, perm=[0, 2, 3, 1]), g.normal(16))), perm=[0, 3, 1, 2]
    ),
    "between reshapes": lambda g, x: g.Reshape(g.HardSwish(g.Reshape(x, ints([2, -1]))), g.Shape(x)),
}


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_of_pointwise_nodes_joins_the_store(chain):
    g, x = behind_a_layer()
    g.Conv(CHAINS[chain](g, x), g.filters(16, 16, 3, 3), name="second")
    assert kernels(check(g, dtype="float16"), *g.arrays) == ["input0_arranged", "first", "second"]


VIEWS = {
    "a slice of channels": lambda g, x: g.Slice(x, ints([16]), ints([32]), ints([1])),
    "a crop": lambda g, x: g.Slice(x, ints([1, 2, 8]), ints([-1, 7, 24]), ints([2, 3, 1])),
    "a split": lambda g, x: g.Split(x, axis=1, num_outputs=2, outputs=2)[0],
    "zeros": lambda g, x: g.Pad(g.Slice(x, ints([0]), ints([16]), ints([1])), ints([0, 0, 0, 1, 0, 0, 2, 0])),
    "a reflection": lambda g, x: g.Pad(
        g.Slice(x, ints([0]), ints([16]), ints([1])), ints([0, 0, 1, 1, 0, 0, 1, 1]), mode="reflect"
    ),
    "a transpose": lambda g, x: g.Transpose(g.Slice(x, ints([0]), ints([16]), ints([1])), perm=[0, 1, 3, 2]),
}


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("view", VIEWS)
def test_a_layer_reads_a_view_in_place_on_tensor_cores(view, padding):
    g, x = behind_a_layer(32)
    g.Conv(VIEWS[view](g, x), g.filters(16, 16, 3, 3), pads=[padding] * 4, name="second")
    net = check(g, dtype="float16")
    # A border needs the array's own edge, and a halo its rows.
    copied = (padding and view in ("a crop", "zeros", "a reflection")) or view == "a transpose"
    assert len(kernels(net, *g.arrays)) == 3 + copied
    assert str(net.schedule).count("tensorize") == 2


def test_a_scale_folds_into_weights_only_where_16_bits_hold_them():
    for scale, folded in ((0.5, True), (1e-7, False)):
        g, x = behind_a_layer()
        g.Mul(x, np.full((16, 1, 1), scale, "float32") * np.arange(1, 17, dtype="float32")[:, None, None])
        assert (len(check(g, dtype="float16").weights) == 2) == folded


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("operator", ["InstanceNormalization", "LayerNormalization"])
def test_a_norm_of_a_large_mean_is_close_to_float64(operator, dtype):
    g = Graph()
    values = (1000 + g.normal(2, 8, 200) * 3).astype("float16").astype("float32")
    x = g.Conv(g.input(2, 8, 200, elements=values), np.eye(8, dtype="float32")[..., None])
    getattr(g, operator)(x, *(np.full(8 if operator[0] == "I" else 200, n, "float32") for n in (1, 0)))
    want = (values - values.mean(2, float, keepdims=True)) / values.std(2, float, keepdims=True)
    np.testing.assert_allclose(load(g.model(), dtype, device="simulator")(values), want, atol=2e-3 if dtype else 1e-4)


def test_gelu_in_16_bits_is_right_to_their_last_bit():
    g, values = Graph(20), np.arange(1 << 16, dtype="uint16").view("float16")
    g.Gelu(g.input(len(values), dtype="float16"))
    found = sc.reference(load(g.model()).outputs[0], input0=values)
    want = torch.nn.functional.gelu(torch.from_numpy(values).double()).numpy()
    np.testing.assert_allclose(found, np.where(values == np.inf, np.inf, want), rtol=2**-10, atol=2e-5)


def any_view(draw, g, x, shape):
    rank, axis = len(shape), draw(st.integers(0, len(shape) - 1))
    some = st.integers(-shape[axis] - 1, shape[axis] + 1)
    makers = [
        lambda: g.Transpose(x, perm=draw(st.permutations(range(rank)))),
        lambda: g.Slice(
            x,
            ints([draw(some)]),
            ints([draw(st.sampled_from([-99, 99]) | some)]),
            ints([axis]),
            ints([draw(st.sampled_from([1, 1, 2, -1, -3]))]),
        ),
        lambda: g.Pad(
            x,
            ints([draw(st.integers(0, 2)), 1]),
            np.float32(3),
            ints([axis]),
            mode=draw(st.sampled_from(["constant", "edge", "wrap"])),
        ),
        lambda: g.Reshape(x, ints([*draw(st.permutations([-1, shape[axis], 1]))])),
        lambda: g.Reshape(g.Neg(g.Flatten(x, axis=axis)), g.Shape(x)),
        lambda: g.Concat(x, g.Abs(x), axis=axis),
        lambda: g.Tile(x, ints([1 + (d == axis) for d in range(rank)])),
        lambda: g.Expand(g.Unsqueeze(x, ints([axis])), ints([2] + [1] * (rank - axis))),
        lambda: g.Gather(
            x, ints(draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), min_size=1, max_size=4))), axis=axis
        ),
        lambda: g.Sub(x, g.ReduceMax(x, ints([axis]))),
        lambda: g.Mul(x, g.Sigmoid(x)),
        lambda: g.MatMul(x, g.filters(3, shape[-1]).T.copy()) if rank > 1 else g.Relu(x),
    ]
    return draw(st.sampled_from(makers))()


@settings(max_examples=60)
@given(st.data())
def test_a_random_chain_of_views(data):
    g = Graph(19)
    x, shape = g.Conv(g.input(2, 3, 4, 6, open_batch=data.draw(st.booleans())), g.filters(4, 3, 1, 1)), (2, 4, 4, 6)
    made = [x]
    for _ in range(data.draw(st.integers(2, 6))):
        if 0 < np.prod(shape) < 2000 and len(shape) < 6:
            made.append(x := any_view(data.draw, g, x, shape))
            shape = expected(g.model(x), *g.arrays)[0].shape
    model = g.model(x, *data.draw(st.lists(st.sampled_from(made[:-1]), max_size=1)))
    try:
        net = load(model, device="simulator")
    except sc.AlgorithmError:  # it does not fit a batch of 1
        net = load(model, shapes={"input0": (2, 3, 4, 6)}, device="simulator")
    assert_close(net(*g.arrays), expected(model, *g.arrays))


def exported(module, example, **axes):
    with warnings.catch_warnings(action="ignore"):
        open_axes = {"x": {int(axis[1]): name for axis, name in axes.items()}}
        torch.onnx.export(
            module, (example,), file := io.BytesIO(), dynamo=False, input_names=["x"], dynamic_axes=open_axes
        )
    return file.getvalue()


SMALL = {
    "U-Net": (lambda: architectures.UNet(4, 2), [(1, 16, 16), (2, 21, 18), (2, 19, 23)]),
    "detector": (lambda: architectures.Detector(2, 3), [(1, 64, 64)]),
    "super-resolver": (lambda: architectures.SuperResolver(8, 1), [(1, 6, 7), (3, 5, 9)]),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SMALL)
def test_a_model_with_open_sizes_matches_pytorch(name):
    torch.manual_seed(0)
    module = architectures.settled(SMALL[name][0](), torch.randn(2, 3, 64, 64))
    net = load(exported(module, torch.randn(2, 3, 32, 32), d0="batch", d2="H", d3="W"), device="cpu")
    for batch, *plane in SMALL[name][1]:
        images = torch.randn(batch, 3, *plane)
        torch.testing.assert_close(net(images), module(images).detach(), rtol=1e-4, atol=1e-4)
    assert name == "detector" or len(net._algorithms) == 1


def test_a_call_that_breaks_a_guard_is_written_anew_or_refused_by_node():
    g = Graph()
    x = g.input(1, 2, 8)
    g.inputs[0].type.tensor_type.shape.dim[2].dim_param = "time"
    half = g.MaxPool(g.Slice(x, ints([0]), ints([12]), ints([2])), kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER")
    whole = g.Add(g.Resize(g.MaxPool(x, kernel_shape=[2], strides=[2]), "", np.float32([1, 1, 2])), x, name="join")
    net = load(model := g.model(half, whole), device="simulator")
    for length in (20, 14, 8, 6):
        assert_close(net(signal := g.normal(1, 2, length)), expected(model, signal))
    assert len(net._algorithms) == 2
    with pytest.raises(sc.AlgorithmError, match=r"node Add 'join'.*do not broadcast, where time is 7"):
        net(g.normal(1, 2, 7))


def test_a_length_that_is_needed_as_a_number_is_fixed_for_each_call():
    g = Graph()
    x = g.input(2, 3, open_batch=True)
    net = load(
        model := g.model(g.Div(x, g.Cast(g.Gather(g.Shape(x), ints(0)), to=TensorProto.FLOAT))), device="simulator"
    )
    for batch in (2, 5, 2):
        assert_close(net(rows := g.normal(batch, 3)), expected(model, rows))


def test_tf32_truncates_the_factors_for_tensor_cores():
    g, x = behind_a_layer()
    g.Gemm(g.Flatten(x), g.filters(24, 1024), transB=1)
    net = load(g.model(), "tf32", device="simulator")
    assert_close(found := net(*g.arrays), wanted := expected(g.model(), *g.arrays), 5e-3)
    assert "tf32" in net.kernel.source and "tensorize" in str(net.schedule) and abs(found - wanted[0]).max() > 1e-5


@pytest.mark.parametrize(("kind", "zero"), [("int8", 0), ("int8", -20), ("uint8", 131)])
def test_a_quantized_layer_runs_on_8_bit_tensor_cores(device, kind, zero):
    g, scale, zero = Graph(), np.float32(1 / 32), np.array(zero, kind)

    def rounded(x):
        return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)

    def weights(*shape):
        integers = g.random.integers(-127, 128, shape).astype("int8")
        return g.DequantizeLinear(integers, np.float32(2.0 ** -g.random.integers(10, 13, shape[0])), axis=0)

    x = rounded(g.Relu(g.Conv(rounded(g.input(2, 32, 6, 6)), weights(32, 32, 3, 3), pads=[1] * 4, name="first")))
    x = rounded(g.Conv(x, weights(32, 32, 1, 1), np.float32(np.arange(32) / 16), name="second"))
    g.Gemm(rounded(g.Flatten(x)), weights(10, 1152), transB=1, name="scores")
    net = check(g, device=device)
    assert {name: str(array.dtype) for name, array in net.weights.items() if "weights" in name} == {
        f"{name}_weights": "int8" for name in ("first", "second", "scores")
    }
    assert net.funcs["first"].dtype == kind and (device == "cpu" or str(net.schedule).count("tensorize") >= 2)


def test_load_takes_what_pytorchs_exporter_returns():
    pytest.importorskip("onnxscript")
    module, images = architectures.SuperResolver(8, 1).eval(), torch.randn(1, 3, 5, 6)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, (images,), dynamo=True, verbose=False)
    torch.testing.assert_close(load(program, device="simulator")(images), module(images).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_concatenation_for_a_layer_is_stored_in_place(device, swapped):
    g, x = behind_a_layer(32)
    left, right = (g.Slice(x, ints([n]), ints([n + 16]), ints([1])) for n in (0, 16))
    deep = g.Relu(g.Conv(right, g.filters(16, 16, 3, 3), pads=[1] * 4, name="deep"))
    parts = (right, left, deep) if swapped else (left, right, deep)
    g.Conv(g.Concat(*parts, axis=1), g.filters(16, 48, 1, 1), name="last")
    net = load(model := g.model(), "float16", device=device)
    assert_close(net(*g.arrays), expected(model, *g.arrays), 1e-2)
    if not swapped and device != "cpu":
        assert kernels(net, *g.arrays) == ["input0_arranged", "first", "deep", "last"]


@pytest.mark.matrix
@pytest.mark.parametrize("growth", [16, 6])
def test_a_concatenation_that_extends_another_reads_it_whole(device, growth):
    g, x = behind_a_layer()
    features, channels = [x], 16
    for n in range(5):
        scaled = g.Relu(g.Mul(g.Concat(*features, axis=1), g.normal(channels, 1, 1)))
        features.append(g.Conv(scaled, g.filters(growth, channels, 3, 3), pads=[1] * 4, name=f"grown{n}"))
        channels += growth
    g.MaxPool(g.Concat(*features, axis=1), kernel_shape=[2, 2])
    net = load(model := g.model(), "float16", device=device)
    assert_close(net(*g.arrays), expected(model, *g.arrays), 2e-2)
    if growth == 16 and device != "cpu":  # no kernel tells more than two parts of the whole apart
        program = net.kernel._variants.usual
        assert max(sum(array in program.parts for array in launch.arrays) for launch in program.launches) == 2
        assert {f"grown{n}" for n in range(3)} <= {part.name for part in program.parts}

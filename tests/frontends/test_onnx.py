"""Whole networks: their results, what is fused, their schedules and their profile."""

import pickle
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx_models import Graph, alexnet_in_small, assert_close, check, expected, residual_network

import schedconv as sc
from schedconv.onnx import load
from schedconv.runtime.cuda import nvrtc
from schedconv.runtime.kernel import _on_host

S = sc.Schedule()


def lenet_in_small(batch=3):
    g = Graph()
    x = g.input(batch, 1, 24, 24, open_batch=True)
    for n, shape in enumerate(((20, 1, 5, 5), (24, 20, 3, 3))):
        x = g.Conv(x, g.filters(*shape), g.normal(shape[0]), name=f"conv{n}")
        x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], name=f"pool{n}")
    x = g.Relu(g.Gemm(g.Flatten(x), g.filters(40, 384), g.normal(40), transB=1, name="hidden"))
    g.Softmax(g.Gemm(x, g.filters(10, 40), g.normal(10), transB=1, name="scores"), name="shares")
    return g


def kernels(net, *arrays):
    return [row.name for row in net.profile(*arrays).rows]


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("network", [lenet_in_small, alexnet_in_small, residual_network])
def test_a_network_gives_what_onnx_runtime_gives(device, network, dtype):
    check(network(batch=5), dtype=dtype, device=device)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90"])
@pytest.mark.parametrize("network", [lenet_in_small, alexnet_in_small, residual_network])
def test_each_kernel_builds_alone_for_any_card(network, arch):
    if reason := nvrtc.why_no_compiler(arch):
        pytest.skip(reason)
    variants = check(network(), dtype="float16", arch=arch).kernel._variants
    source, wanted = variants.source(variants.usual), variants.usual.live({variants.pipeline.sizes[0]: 1}, ())
    codes = nvrtc.compile_kernels(source, variants.usual.target(arch), wanted)
    built = {n: code for numbers, code in codes.items() for n in numbers}
    assert all(source.function(n).encode() in built[n] for n in range(len(source.kernels)))


def test_norms_biases_activations_and_residuals_need_no_kernel():
    g = residual_network()
    net = load(g.model(), "float16", device="simulator")
    layers = [node.name for node in g.nodes if node.op_type in ("Conv", "MaxPool", "GlobalAveragePool", "Gemm")]
    assert sorted(kernels(net, *g.arrays)) == sorted(["input0_arranged", *layers])
    assert sorted(net.weights) == sorted(
        f"{name}_{role}" for name in {*layers} - {"pool", "mean"} for role in ("weights", "bias")
    )
    assert str(net.schedule).count("tensorize") == 11 and '.stage("shortcut", "registers")' in str(net.schedule)
    assert all(func.dtype == "float16" for func in net.funcs.values() if func is not net.outputs[0])


def test_small_layers_share_a_kernel_with_their_pools_and_softmax_has_one():
    g = lenet_in_small()
    net = load(g.model(), "float16", device="simulator")
    assert kernels(net, g.arrays[0].astype("float16")) == ["pool0", "pool1", "hidden", "scores", "shares"]


def test_an_activation_before_a_layer_is_computed_once_and_keeps_the_tensor_cores():
    g = Graph()
    x = g.Conv(g.input(1, 16, 8, 8), g.filters(16, 16, 3, 3), name="first")
    both = g.Concat(x, g.Sigmoid(g.norm(x, 16)), axis=1, name="both")
    g.Conv(both, g.filters(16, 32, 3, 3), name="second")
    net = check(g, dtype="float16")
    assert kernels(net, *g.arrays) == ["input0_arranged", "first", "both", "second"]
    assert str(net.schedule).count("tensorize") == 2


def test_an_open_batch_takes_any_length_with_a_schedule_for_its_class(device):
    g = alexnet_in_small(batch=7)
    net, (images,) = load(g.model(), "float16", device=device), g.arrays
    (want,) = expected(g.model(), images)
    for count in (7, 1, 0, 6):
        assert_close(net(images[:count]), [want[:count]], 1e-2)
    assert len(net._kernels) == 2 and net.for_batch(4096).schedule != net.schedule
    assert_close(net.for_batch(1)(images), [want], 1e-2)


@pytest.mark.parametrize(("dtype", "kind"), [("float16", np.float16), (torch.bfloat16, ml_dtypes.bfloat16)])
def test_arrays_of_the_narrow_type_give_results_of_it(dtype, kind):
    g = residual_network()
    net, narrow = load(g.model(), dtype, device="simulator"), g.arrays[0].astype(kind)
    result = net(narrow)
    assert result.dtype == kind
    assert_close(result.astype("float32"), expected(g.model(), narrow.astype("float32")), 3e-2)
    np.testing.assert_array_equal(net.with_schedule(net.schedule)(narrow).shape, result.shape)


def test_several_inputs_and_outputs_keep_the_models_order_and_the_callers_kind():
    g = Graph()
    unused, a, b = g.input(4), g.input(2, 3, open_batch=True), g.input(2, 3, open_batch=True)
    total = g.Add(a, b)
    net = load(model := g.model(g.Mul(total, a), total, total, b), device="simulator")
    results, wanted = net(*map(torch.from_numpy, g.arrays)), expected(model, *g.arrays)
    assert_close(tuple(result.numpy() for result in results), wanted)
    assert [tensor.name for tensor in net.inputs] == [unused, a, b]
    out = np.zeros((2, 3), "float32")
    assert net(*g.arrays, out=(None, out, None, None))[1] is out and (out == wanted[1]).all()


def test_the_funcs_and_the_schedule_are_ordinary():
    g = alexnet_in_small()
    net = load(g.model(), device="simulator")
    inputs, want = {net.inputs[0].name: g.arrays[0], **net.weights}, expected(g.model(), *g.arrays)
    assert_close(sc.reference(net.outputs, **inputs), want)
    assert_close(sc.compile(net.outputs, sc.Schedule.parse(str(net.schedule)), device="simulator")(**inputs), want)
    assert eval(str(net.schedule), {"sc": sc}) == net.schedule and '\n    .on("grouped")' in str(net.schedule)
    assert (
        sc.reference(net.funcs["first"], **{k: v for k, v in inputs.items() if k.startswith(("first", "in"))}).min()
        == 0
    )
    assert_close(pickle.loads(pickle.dumps(net))(*g.arrays), want)


def test_a_schedule_can_be_edited_whole_or_by_the_layer():
    g = alexnet_in_small()
    net, want = load(g.model(), "float16", device="simulator"), expected(g.model(), *g.arrays)
    before = net.schedule
    edited = net.with_schedule(S.tile(x=7, f=16).unroll("kx"), layer="grouped")
    edited = edited.with_schedule("sc.Schedule().tile(c=3)", layer=net.funcs["input0_arranged"])
    edited = edited.with_schedule(S.inline(), layer="norm").with_schedule(S.tile(c=4), layer="pool")
    assert '.on("grouped").compute_root().tile(x=7, f=16).unroll("kx")\n' in str(edited.schedule)
    assert {*kernels(net, *g.arrays)} - {*kernels(edited, *g.arrays)} <= {"norm"} and net.schedule == before
    assert "norm" not in kernels(edited, *g.arrays)
    for each in (edited, net.with_schedule(S), net.with_schedule(str(before).replace("by=4", "by=2"))):
        assert_close(each(*g.arrays), want, 1e-2)
    with pytest.raises(sc.ScheduleError, match="unknown layer 'second'; the Funcs are input0_arranged, first"):
        net.with_schedule(S, layer="second")
    with pytest.raises(sc.ScheduleError, match=r"test_onnx.py:\d+: tile\(w=3\)"):
        net.with_schedule(S.tile(w=3), layer="first")


def test_an_edit_that_upsets_a_reader_says_how_to_edit_that_too():
    g = lenet_in_small()
    net = load(g.model(), device="simulator")
    with pytest.raises(sc.ScheduleError, match=r'replace them too, by going on with .on\("conv0"\)'):
        net.with_schedule(S, layer="input0_arranged")
    edited = net.with_schedule(S.on("conv0").tile(x=8), layer="input0_arranged")
    assert_close(edited(*g.arrays), expected(g.model(), *g.arrays))
    assert "input0_arranged" in kernels(edited, *g.arrays)


def test_a_softmax_over_channels_repacks_nothing():
    g = Graph()
    g.Softmax(g.Conv(g.input(1, 8, 40, 40), g.filters(21, 8, 1, 1), name="scores"), axis=1, name="shares")
    assert kernels(check(g), *g.arrays) == ["scores", "shares"]


def test_a_layer_and_the_func_that_feeds_it_can_be_taken_apart_at_either_end():
    g = Graph()
    spread = g.Conv(g.input(1, 16, 16, 16), g.filters(16, 1, 3, 3), group=16, pads=[1] * 4, name="spread")
    g.GlobalAveragePool(g.Conv(spread, g.filters(24, 16, 1, 1), name="mix"))
    net, want = load(g.model(), "float16", device="simulator"), expected(g.model(), *g.arrays)
    assert "spread" not in kernels(net, *g.arrays)
    for layer in ("spread", "mix"):
        assert_close((edited := net.with_schedule(S.tile(x=8), layer))(*g.arrays), want, 1e-2)
        assert ("tensorize" in str(edited.schedule)) == (layer == "spread")


def test_a_fused_pair_can_be_taken_apart_at_either_end():
    g = lenet_in_small()
    net, want = load(g.model(), "float16", device="simulator"), expected(g.model(), *g.arrays)
    for layer, edit in (("conv0", S.tile(x=8)), ("pool0", S.tile(x=5, c=4)), ("shares", S)):
        assert_close(net.with_schedule(edit, layer)(*g.arrays), want, 1e-2)


def test_the_kernels_for_all_batches_hold_one_copy_of_the_weights(device):
    net = load(alexnet_in_small().model(), "float16", device=device)
    one, many = (net.for_batch(batch).kernel._bound for batch in (1, 4))
    apart = [name for name in one.keys() & many.keys() if one[name] is not many[name]]
    assert one is not many and "first_weights_packed" in one.keys() & many.keys() - set(apart)
    for name in apart:  # which only a repack for another tile may be
        first, second = (_on_host(each)[name] for each in (one, many))
        assert name.endswith("_packed") and not np.array_equal(first, second)


@pytest.mark.gpu
def test_a_call_of_even_a_short_network_is_one_graph_launch(monkeypatch):
    import cupy as cp

    from schedconv.runtime.cuda import graph

    g, calls, call = Graph(), [], graph.call_driver
    g.GlobalAveragePool(g.Conv(g.input(2, 16, 6, 6, dtype="float16"), g.filters(16, 16, 3, 3).astype("float16")))
    net, images = load(g.model()), cp.asarray(g.arrays[0])
    net(images)
    monkeypatch.setattr(graph, "call_driver", lambda name, *given: calls.append(name) or call(name, *given))
    out = net(images)
    assert calls.count("cuGraphLaunch") == 1 and "cuGraphCreate" not in calls
    assert_close(out.get(), expected(g.model(), *g.arrays), 1e-2)


def test_the_profile_counts_each_layers_work(device):
    g = Graph()
    x = g.Relu(g.Conv(g.input(2, 16, 10, 10), g.filters(32, 16, 3, 3), strides=[2, 2], name="layer"))
    g.Gemm(g.Flatten(g.MaxPool(x, kernel_shape=[2, 2], name="pool")), g.filters(7, 288), transB=1, name="dense")
    profile = load(g.model(), "float16", device=device).profile(*g.arrays)
    _, layer, _, dense = profile.rows
    assert (layer.name, layer.shape, layer.flops) == ("layer", (2, 4, 4, 32), 2 * 16 * 32 * (2 * 144 + 1))
    assert (dense.bytes, dense.bound) == (7 * 288 * 2 + 2 * 288 * 2 + 2 * 7 * 4, "memory")
    assert dense.floor_microseconds == pytest.approx(dense.bytes / profile.card.gigabytes_per_second / 1e3)
    assert re.search(r"\ndense +2 x 7 +memory", str(profile)) and profile.bound_bytes >= 2 * (7 * 288 + 32 * 144)
    if device in ("cuda", "cpu"):
        assert all(0 < row.share == row.floor_microseconds / row.microseconds < 1 for row in profile.rows)
        assert profile.microseconds == pytest.approx(sum(row.microseconds for row in profile.rows))
    else:
        assert profile.microseconds is dense.share is None and "times need a GPU" in str(profile)


def test_names_stay_text(device):
    g = Graph()
    names = ['a"); evil(); //\n#define x', "int", "größe/層", "a_evil_define_x", "out", "", "N", "f", "9" * 300]
    x = g.input(2, 4, name="stream", open_batch=True)
    for name in names:
        x = g.Gemm(x, g.filters(4, 4), g.normal(4), name=name)
    net = check(g, device=device)
    assert len(net.funcs) == len(names) and all(re.fullmatch(r"[A-Za-z]\w{,70}", name, re.ASCII) for name in net.funcs)
    assert "evil(" not in net.kernel.source and "#define x" not in net.kernel.source and net.kernel.source.isascii()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, x: net(), r"takes input0 \(N, 1, 24, 24\), and was given 0 arrays"),
        (lambda net, x: net(x[0]), r"input0 has shape \(1, 24, 24\), but is declared \(N, 1, 24, 24\)"),
        (lambda net, x: net(x.astype("float64")), "input0 is float64, but input0 is declared float32"),
        (lambda net, x: net(x.astype("int16")), "input0 is int16, but input0 is declared float32"),
        (lambda net, x: net("digit.png"), "input0 is a str"),
        (lambda net, x: net([[1], [1, 2]]), "input0"),
        (lambda net, x: net.profile([[1], [1, 2]]), "input0"),
        (lambda net, x: net.for_batch(0), "a batch is a whole number"),
        (lambda net, x: net.with_schedule(3), "expected an sc.Schedule"),
    ],
)
def test_a_wrong_call_is_named(call, message):
    g = lenet_in_small()
    with pytest.raises(sc.Error, match=message):
        call(load(g.model(), "float16", device="simulator"), *g.arrays)


def test_pytorchs_exporter_and_its_results(tmp_path):
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(3, 2, ceil_mode=True)
    layers += nn.ConvTranspose2d(8, 8, 3, 2, 1, 1), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    module, images = nn.Sequential(*layers, nn.Linear(8, 4), nn.Softmax(1)), torch.randn(3, 3, 10, 10)
    module(images)  # which moves the statistics
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": [0]}}
    with pytest.warns():
        torch.onnx.export(module.eval(), (images[:1],), tmp_path / "model.onnx", **options)
    torch.testing.assert_close(load(tmp_path / "model.onnx", device="simulator")(images), module(images).detach())


def test_without_the_extra_load_says_what_to_install():
    program = "import sys; sys.modules['onnx'] = None; import schedconv; schedconv.onnx.load('model.onnx')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "schedconv's extra [onnx] adds it" in done.stderr

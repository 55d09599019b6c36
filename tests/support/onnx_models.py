"""Builds small ONNX models, and holds what they give to ONNX Runtime's results."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import schedconv.onnx

onnxruntime.set_default_logger_severity(4)


class Graph:
    """`g.Relu(x, ...)` adds a node, and returns its output's name. An array among its inputs becomes a constant."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.arrays = [], [], [], []

    def normal(self, *shape, scale=1.0, dtype="float32"):
        return np.asarray(self.random.normal(0, scale, shape), dtype)

    def filters(self, *shape):
        return self.normal(*shape, scale=np.prod(shape[1:]) ** -0.5)

    def input(self, *shape, open_batch=False, dtype="float32", name=None, elements=None):
        name, kind = name or f"input{len(self.inputs)}", helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, ("batch", *shape[1:]) if open_batch else shape))
        spread = 1 if np.dtype(dtype).kind == "f" else 40
        self.arrays.append(self.normal(*shape, scale=spread).astype(dtype) if elements is None else elements)
        return name

    def constant(self, elements):
        self.constants.append(numpy_helper.from_array(np.asarray(elements), f"elements{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, operator):
        def node(*inputs, name=None, outputs=1, **attributes):
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            made = [f"{operator.lower()}{len(self.nodes)}{'_more' * n}" for n in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, made, name, **attributes))
            return made if outputs > 1 else made[0]

        return node

    def norm(self, value, channels, **options):
        gain, variance = (self.random.uniform(0.5, 2, channels).astype("float32") for _ in range(2))
        return self.BatchNormalization(value, gain, self.normal(channels), self.normal(channels), variance, **options)

    def model(self, *outputs):
        ends = [helper.make_empty_tensor_value_info(name) for name in outputs or self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "test", self.inputs, ends, self.constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self.opset)])


def expected(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return session.run(None, {given.name: array for given, array in zip(session.get_inputs(), arrays)})


def assert_close(results, wanted, tolerance=1e-4):
    """Relative to the largest value of each output."""
    results = results if isinstance(results, tuple) else (results,)
    assert [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in wanted]
    for found, want in zip(results, wanted):
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(found, want)
        else:
            np.testing.assert_allclose(found, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0))


def check(graph, *outputs, dtype=None, device="simulator", **options):
    net = schedconv.onnx.load(model := graph.model(*outputs), dtype, device=device, **options)
    assert_close(net(*graph.arrays), expected(model, *graph.arrays), {None: 1e-4, "float16": 1e-2}.get(dtype, 5e-2))
    return net


def residual_network(batch=2, seed=0):
    g = Graph(seed=seed)
    x = g.Conv(
        g.input(batch, 3, 18, 18, open_batch=True), g.filters(16, 3, 5, 5), strides=[2, 2], pads=[2] * 4, name="stem"
    )
    x = g.MaxPool(g.Relu(g.norm(x, 16)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, name="pool")
    for n, (channels, stride) in enumerate(((16, 2), (32, 1), (32, 1))):
        y = g.Relu(g.norm(g.Conv(x, g.filters(16, channels, 1, 1), name=f"narrow{n}"), 16))
        y = g.Relu(
            g.norm(g.Conv(y, g.filters(16, 16, 3, 3), pads=[1] * 4, strides=[stride] * 2, name=f"middle{n}"), 16)
        )
        y = g.norm(g.Conv(y, g.filters(32, 16, 1, 1), name=f"wide{n}"), 32)
        if stride > 1:
            x = g.norm(g.Conv(x, g.filters(32, channels, 1, 1), strides=[2, 2], name="shortcut"), 32)
        x = g.Relu(g.Add(y, x))
    g.Gemm(g.Flatten(g.GlobalAveragePool(x, name="mean")), g.filters(10, 32), g.normal(10), transB=1, name="scores")
    return g


def alexnet_in_small(batch=2):
    g = Graph(opset=9)
    x = g.input(batch, 3, 35, 35, open_batch=True)
    x = g.Relu(g.Conv(x, g.filters(16, 3, 7, 7), g.normal(16), strides=[2, 2], name="first"))
    x = g.MaxPool(g.LRN(x, size=5, alpha=0.5, name="norm"), kernel_shape=[3, 3], strides=[2, 2], name="pool")
    x = g.Relu(g.Conv(x, g.filters(32, 8, 3, 3), g.normal(32), group=2, pads=[1] * 4, name="grouped"))
    x = g.Reshape(g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], name="last_pool"), np.int64([0, -1]))
    x = g.Dropout(g.Relu(g.Gemm(x, g.filters(48, 288), g.normal(48), transB=1, name="hidden")), ratio=0.5)
    g.Softmax(g.Gemm(x, g.filters(10, 48), g.normal(10), transB=1, name="scores"), name="shares")
    return g

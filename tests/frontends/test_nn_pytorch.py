"""`schedconv.nn` inside PyTorch: Parameters that change, `torch.compile`, `torch.export`, and version counters."""

import copy
import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filters import whole

import schedconv as sc
from schedconv import ndimage, nn

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F, Parameter = torch.nn.functional, torch.nn.Parameter
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """The device of the tensors."""
    with nn.watch(device="cuda" if request.param == "cuda" else "simulator"):
        yield request.param


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    with nn.watch(device="simulator"):
        yield


def tensor(*shape, seed=0, last=False, device="cpu"):
    values = torch.from_numpy(whole(shape, seed=seed)).float().to(device)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values


def plain(seed=0, device="cpu"):
    module = torch.nn.Conv2d(2, 3, 2, device=device)
    module.load_state_dict({"weight": tensor(3, 2, 2, 2, seed=seed), "bias": tensor(3, seed=seed + 1)})
    return module


def patched(seed=0, device="cpu"):
    module = plain(seed, device)
    module.forward = nn.Conv2d(module.weight, module.bias)
    return module


@torch.no_grad()
def run(module, layer=None):
    """Checks the layer against the weights that the module has now."""
    values = tensor(1, 2, 4, 5).to(module.bias)
    got = (layer or module)(values)
    want = F.conv2d(*(each.cpu().double() for each in (values, module.weight, module.bias)))
    torch.testing.assert_close(got, want.to(values), rtol=0, atol=0)
    return got


def step(module):
    module.weight.grad = torch.ones_like(module.weight)
    torch.optim.SGD([module.weight], lr=1).step()


def converted_into_new_parameters(module):
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        module.float()
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    module.weight.data = -module.weight.data


def prune(module):
    pytest.importorskip("torch.nn.utils.prune").l1_unstructured(module, "weight", 0.9)


def parametrize(module):
    torch.nn.utils.parametrize.register_parametrization(module, "weight", torch.nn.ReLU())


CHANGES = {
    "loaded": lambda m: m.load_state_dict(plain(5).state_dict()),
    "assigned": lambda m: m.load_state_dict(plain(5, m.weight.device).state_dict(), assign=True),
    "stepped": step,
    "through data": lambda m: m.weight.data.neg_(),
    "new data": lambda m: setattr(m.bias, "data", m.bias.data + 1),
    "new Parameter": lambda m: setattr(m, "weight", Parameter(m.weight + 1)),
    "swapped": lambda m: torch.utils.swap_tensors(m.weight, Parameter(m.weight.detach() + 1)),
    "half": lambda m: m.half().weight.data.neg_(),
    "channels last": lambda m: m.to(memory_format=torch.channels_last).weight.data.neg_(),
    "overwritten": converted_into_new_parameters,
    "pruned": prune,
    "parametrized": parametrize,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_follows_its_parameters(where, change):
    module = patched(device=where)
    before, _old = run(module), list(module.parameters())  # as an optimiser keeps them
    CHANGES[change](module)
    assert not torch.equal(run(module).float(), before)


def test_a_layer_made_on_the_meta_device_follows_its_module_off_it(where):
    module = torch.nn.Conv2d(2, 3, 2, device="meta")
    module.forward = nn.Conv2d(module.weight, module.bias)
    with pytest.raises(RuntimeError, match="input is on the meta device"):
        run(module)
    module.to_empty(device=where).load_state_dict(plain().state_dict())
    run(module)


@pytest.mark.gpu
def test_a_layer_follows_its_module_to_the_gpu_and_into_a_graph():
    with nn.watch(device="cuda"), torch.no_grad():
        run(module := patched())
        before, values = run(module.cuda()), tensor(1, 2, 4, 5, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = module(values)
        module.weight.data.neg_()
        graph.replay()
        assert torch.equal(captured, run(module)) and not torch.equal(captured, before)


@torch.no_grad()
def test_a_functional_call_uses_the_tensors_that_it_is_given():
    module, other, values = patched(), plain(5), tensor(1, 2, 4, 5)
    assert torch.equal(torch.func.functional_call(module, other.state_dict(), values), other(values))
    run(module)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_module_follows_its_own_parameters(copied):
    before = run(module := patched())
    twin = copied(torch.nn.Sequential(module))[0]
    for change in ("through data", "assigned"):
        CHANGES[change](twin)
        assert not torch.equal(run(twin), before) and torch.equal(run(module), before)
    run(module, copied(module.forward))


def test_modules_that_shared_a_parameter_each_keep_their_own():
    first, second = plain(), plain(5)
    second.weight = first.weight
    loose = nn.Conv2d(first.weight, first.bias)
    for module in (first, second):
        module.forward = nn.Conv2d(module.weight, module.bias)
    run(first, loose)
    CHANGES["new Parameter"](second)
    run(first), run(second), run(copy.deepcopy(second))
    with pytest.raises(RuntimeError, match="several modules shared"):
        run(first, loose)


def test_a_parameter_is_followed_before_a_module_takes_it_and_after():
    module, weight = plain(), Parameter(tensor(3, 2, 2, 2, seed=7))
    layer, values = nn.Conv2d(weight, module.bias), tensor(1, 2, 4, 5)
    with torch.no_grad():
        layer(values), weight.data.neg_()
        assert torch.equal(layer(values), F.conv2d(values, weight, module.bias))
    module.weight = weight
    CHANGES["assigned"](module)
    run(module, layer)


def test_a_module_that_the_collector_does_not_list_is_followed():
    module = plain()
    gc.freeze()
    try:
        module.forward = nn.Conv2d(module.weight, module.bias)
    finally:
        gc.unfreeze()
    CHANGES["assigned"](module)
    run(module)


@pytest.mark.parametrize("followed", ["weight", "bias"])
@torch.no_grad()
def test_a_plain_array_beside_a_parameter_is_still_copied(where, followed):
    module, arrays = plain(device=where), plain(device=where).state_dict()
    layer = nn.Conv2d(**{**arrays, followed: getattr(module, followed)})
    for array in (*arrays.values(), getattr(module, followed)):
        array.add_(1)
        run(module, layer)


def test_a_compiled_layer_trains_the_parameters_that_are_not_frozen():
    module, theirs, values = patched(), plain(), tensor(1, 2, 4, 5)
    module.weight.requires_grad_(False)
    for model in (torch.compile(module, fullgraph=True, backend="aot_eager"), theirs):
        model(values).square().sum().backward()
    assert module.weight.grad is None
    torch.testing.assert_close(module.bias.grad, theirs.bias.grad)


# The call, and the shapes of its arrays.
CALLS = {
    "conv1d": (lambda f, x, w: f.conv1d(x, w, padding="same", dilation=2), (2, 3, 9), (4, 3, 2)),
    "conv2d": (lambda f, x, w, b: f.conv2d(x, w, b, (2, 1), [1], groups=2), (2, 4, 7, 9), (6, 2, 3, 2), (6,)),
    "pointwise": (lambda f, x, w: f.conv2d(x, w), (2, 4, 7, 9), (6, 4, 1, 1)),
    "unbatched": (lambda f, x, w: f.conv2d(x, w, padding="valid"), (4, 7, 9), (6, 4, 2, 2)),
    "conv3d": (lambda f, x, w: f.conv3d(x, w), (2, 3, 4, 5, 6), (4, 3, 2, 1, 2)),
    "conv_transpose1d": (lambda f, x, w: f.conv_transpose1d(x, w, stride=3, groups=2), (2, 4, 5), (4, 3, 4)),
    "conv_transpose2d": (lambda f, x, w: f.conv_transpose2d(x, w, None, 2, 1, 1), (2, 3, 4, 5), (3, 4, 3, 3)),
    "conv_transpose3d": (lambda f, x, w: f.conv_transpose3d(x, w, stride=2), (2, 3, 3, 4, 5), (3, 2, 2, 2, 2)),
    "max_pool1d": (lambda f, x: f.max_pool1d(x, 2, 2, 1, ceil_mode=True), (2, 3, 7)),
    "max_pool2d": (lambda f, x: f.max_pool2d(x, 2, dilation=(1, 2), return_indices=True), (2, 3, 7, 9)),
    "max_pool3d": (lambda f, x: f.max_pool3d(x, (1, 2, 3), ceil_mode=True), (2, 3, 4, 5, 7)),
    "avg_pool1d": (lambda f, x: f.avg_pool1d(x, 3, 2, 1, True, False), (3, 8)),
    "avg_pool2d": (lambda f, x: f.avg_pool2d(x, 2, [], divisor_override=3), (2, 3, 7, 9)),
    "avg_pool3d": (lambda f, x: f.avg_pool3d(x, 2, 1), (2, 3, 4, 5, 6)),
    "linear": (lambda f, x, w, b: f.linear(x, w, b), (2, 3, 5), (4, 5), (4,)),
    "local_response_norm": (lambda f, x: f.local_response_norm(x, 3, 0.5, k=2), (2, 5, 3, 4)),
    "batch_norm": (lambda f, x, b: f.batch_norm(x, None, None, None, b, True), (2, 3, 4, 5), (3,)),
    "instance_norm": (lambda f, x, w: f.instance_norm(x, weight=w), (2, 3, 7), (3,)),
    "group_norm": (lambda f, x, w: f.group_norm(x, 2, w), (2, 4, 3, 5), (4,)),
    "layer_norm": (lambda f, x: f.layer_norm(x, x.shape[1:]), (2, 3, 5)),
    "softmax": (lambda f, x: f.softmax(x, 1, dtype=torch.float64), (2, 5, 3, 4)),
}


def arrays_of(name, last=False, device="cpu"):
    shapes = enumerate(CALLS[name][1:])
    return [tensor(*shape, seed=n, last=last and len(shape) > 2, device=device) for n, shape in shapes]


def test_every_function_is_traced_here():
    assert set(nn.__all__) - set(CALLS) == {"Conv2d", "watch"}


@pytest.mark.matrix
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_operator_whose_fake_kernel_is_right(where, name, last):
    graphs, call, arrays = [], CALLS[name][0], arrays_of(name, last, where)
    compiled = torch.compile(call, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    got = compiled(nn, *arrays)
    torch.testing.assert_close(got, call(nn, *arrays), rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(got, call(F, *(array.cpu() for array in arrays)), check_device=False)
    (node,) = (node for node in graphs[0].graph.nodes if str(node.target).startswith("schedconv."))
    given = iter(arrays)
    arguments = tuple(next(given) if isinstance(each, torch.fx.Node) else each for each in node.args)
    overload = "padding" if node.target is torch.ops.schedconv.convolution and isinstance(arguments[5], str) else None
    torch.library.opcheck(getattr(node.target, overload or "default"), arguments)


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_call_has_pytorchs_gradients(where, name):
    arrays = [array.requires_grad_() for array in arrays_of(name, len(name) % 2 == 0, where)]
    compiled = torch.compile(CALLS[name][0], fullgraph=True, backend="aot_eager", dynamic=len(name) % 3 == 0)

    def gradients(result):
        result = result[0] if isinstance(result, tuple) else result
        return torch.autograd.grad(result, arrays, tensor(*result.shape, seed=7).to(result))

    want = gradients(CALLS[name][0](F, *(array.cpu() for array in arrays)))
    torch.testing.assert_close(gradients(compiled(nn, *arrays)), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose1d", "linear", "instance_norm", "group_norm", "max_pool1d"])
def test_autocast_gives_pytorchs_types_and_gradients(where, name, traced):
    call, arrays = CALLS[name][0], [array.requires_grad_() for array in arrays_of(name, device=where)]
    ours = torch.compile(call, fullgraph=True, backend="aot_eager") if traced else call
    with torch.autocast(where, torch.bfloat16):
        got, want = (each(module, arrays[0].bfloat16(), *arrays[1:]) for each, module in ((ours, nn), (call, F)))
    adjoint = tensor(*want.shape, seed=7).to(want)
    found = ([each, *torch.autograd.grad(each, arrays, adjoint)] for each in (got, want))
    torch.testing.assert_close(*found, rtol=0.03, atol=0.1)


def test_a_layer_follows_autocast(where):
    module, image = torch.nn.Conv2d(4, 6, 3, device=where), tensor(1, 4, 5, 5, device=where)
    with torch.autocast(where, torch.bfloat16):
        result = nn.Conv2d(module.weight, module.bias)(image)
    result.sum().backward()
    assert result.dtype is torch.bfloat16 and module.bias.grad.tolist() == [9] * 6


@pytest.mark.parametrize("last", [False, True])
def test_the_backward_operators_fake_kernel_is_right(last):
    arguments = *arrays_of("conv2d", last), 2, [2, 1], [1], [1], 2, False
    adjoint = torch.ops.schedconv.convolution(*arguments)
    torch.library.opcheck(torch.ops.schedconv.convolution_backward.default, ([adjoint], [0, 1], *arguments))


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_other_sizes(name):
    graphs, call, last = [], CALLS[name][0], len(name) % 2 == 0
    values, *weights = arrays_of(name, last)
    compiled = torch.compile(call, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    free = [axis for axis in range(values.ndim) if not weights or axis != {"linear": 2, "unbatched": 0}.get(name, 1)]
    for growth in (0, 1):
        shape = [length + growth * (9 - 2 * axis) * (axis in free) for axis, length in enumerate(values.shape)]
        other = tensor(*shape, last=last and values.ndim > 2)
        torch._dynamo.mark_dynamic(other, free)
        torch.testing.assert_close(compiled(nn, other, *weights), call(F, other, *weights))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["conv2d", "max_pool2d", "local_response_norm"])
def test_options_may_be_symbolic_too(name):
    call, arrays = CALLS[name][0], arrays_of(name)
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(nn, *arrays), call(F, *arrays))


def test_options_may_come_from_the_shape():
    def call(values):
        return nn.softmax(nn.avg_pool2d(values, values.shape[2:]))

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for values in (tensor(2, 3, 4, 5), tensor(2, 3, 6, 7)):
        torch.testing.assert_close(compiled(values), values.mean((2, 3), keepdim=True).softmax(1))


@torch.no_grad()
def test_compiled_layers_do_not_take_each_others_parameters():
    first, second, values = plain(), plain(5), tensor(1, 2, 4, 5)
    second.weight = first.weight
    for module in (first, second):
        module.forward = nn.Conv2d(module.weight, module.bias)
    for _ in range(2):
        for module in (first, second):
            assert torch.equal(torch.compile(module, fullgraph=True, backend="eager")(values), run(module))
        CHANGES["new Parameter"](second)


class Model(torch.nn.Module):
    """With a followed layer, a copied one and functions, among PyTorch's own operators."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.first, self.dense = patched(device=device), Parameter(tensor(4, 5, device=device))
        self.second = nn.Conv2d(tensor(5, 3, 1, 1, last=True, device=device), activation="relu")

    def forward(self, image):
        pooled = nn.max_pool2d(self.second(self.first(image + 1) - 1) * 2, 2)
        return nn.linear(pooled.amax((2, 3)), self.dense), pooled + 1


@pytest.mark.host
@torch.no_grad()
def test_inductor_compiles_a_model_that_still_follows_its_parameters(where):
    model, image = Model(where), tensor(2, 2, 7, 9, device=where)
    compiled = torch.compile(model, fullgraph=True)
    for change in ("through data", "assigned"):
        before = compiled(image)
        CHANGES[change](model.first)
        torch.testing.assert_close(got := compiled(image), model(image), rtol=0, atol=0, check_stride=True)
        assert not torch.equal(got[1], before[1])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_has_its_parameters_and_open_sizes(where, strict, tmp_path):
    model, image = Model(where), tensor(3, 2, 12, 7, device=where)
    batch, rows = torch.export.Dim("batch", max=64), 2 * torch.export.Dim("rows", min=3, max=64)
    with torch.set_grad_enabled(hasattr(torch.compiler, "is_exporting")):
        program = torch.export.export(
            model, (tensor(2, 2, 8, 7, device=where),), dynamic_shapes=({0: batch, 2: rows},), strict=strict
        )
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    with torch.no_grad():
        for each in (model, loaded):
            each.get_parameter("first.weight").neg_()
        torch.testing.assert_close(loaded(image), model(image), rtol=0, atol=0)
    found = []
    for each in (loaded, model):
        weight = each.get_parameter("first.weight")
        (slope,) = torch.autograd.grad(each(image)[0].square().sum(), weight, create_graph=True)
        found.append((slope, *torch.autograd.grad(slope.square().sum(), weight)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_a_module_whose_forward_is_a_layer_exports_on_its_own(strict):
    if strict and torch.__version__ < "2.11":
        pytest.skip("this PyTorch takes the Parameters for inputs")
    module, values = patched(), tensor(1, 2, 4, 5)
    exported = torch.export.export(module, (values,), strict=strict).module()
    for each in (module, exported):
        each.load_state_dict(plain(5).state_dict(), assign=True)
    assert torch.equal(exported(values), run(module))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@torch.no_grad()
def test_other_tracers_see_the_calls_too():
    make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
    model, image, other = Model(), tensor(2, 2, 7, 9), tensor(2, 2, 7, 9, seed=3)
    for traced in (torch.jit.trace(model, image), make_fx(model)(image)):
        torch.testing.assert_close(traced(other), model(other))


def test_numpys_arrays_pass_through_a_compiled_function():
    values, weight = tensor(1, 2, 4, 5), tensor(3, 2, 2, 2)
    layer, want = nn.Conv2d(weight.numpy()), F.conv2d(values, weight)
    assert torch.equal(torch.compile(lambda x: layer(x), fullgraph=True, backend="eager")(values), want)
    got = torch.compile(lambda x, w: nn.conv2d(x, w), backend="eager")(values.numpy(), weight.numpy())
    assert isinstance(got, np.ndarray) and np.array_equal(got, want)
    one = np.int64(1)
    assert torch.equal(torch.compile(lambda x: nn.conv2d(x, weight, stride=(one, 1)), backend="eager")(values), want)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_mistake_keeps_its_message_when_compiled(fullgraph):
    compiled = torch.compile(lambda x, w: nn.conv2d(x, w), fullgraph=fullgraph, backend="eager")
    with pytest.raises(RuntimeError, match="takes 4 channels"):
        compiled(tensor(1, 2, 4, 5), tensor(3, 4, 2, 2))


def test_an_eager_call_skips_the_dispatcher():
    values = tensor(1, 2, 4, 4)
    with torch.autograd.profiler.profile() as profile:
        nn.avg_pool2d(values, 2), torch.ops.schedconv.softmax(values, 1, None)
    assert [event.name for event in profile.function_events if "schedconv::" in event.name] == ["schedconv::softmax"]


PROGRAMS = {
    "PyTorch comes later": """
from schedconv import nn
assert "torch" not in sys.modules and importlib.util.find_spec("torch").loader.is_package("torch")
import torch
assert type(torch.__loader__) is type(torch.__spec__.loader) is type(np.__loader__)
assert torch.ops.schedconv.softmax(torch.ones(2), 0, None).tolist() == [0.5, 0.5]""",
    "no PyTorch": """
sys.modules["torch"] = None
from schedconv import nn
assert nn.Conv2d(np.ones((1, 1, 2, 2)))(np.ones((1, 2, 2))).item() == 4""",
    "an old PyTorch": """
sys.modules["torch"] = type(sys)("torch")
import schedconv.nn""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_any_order_of_imports_works(name):
    program = "import importlib.util, sys, numpy as np" + PROGRAMS[name]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def doubling(where, count=1, outputs=1):
    """A chain of `count` kernels."""
    (x,), links, schedule = sc.axes(x=8), [sc.Input("values", (8,), "float32")], sc.Schedule()
    for n in range(count):
        links.append(link := sc.Func(f"link{n}"))
        link[x] = 2 * links[-2][x]
        schedule = schedule.on(link).compute_root()
    funcs = tuple(links[-outputs:]) if outputs > 1 else links[-1]
    return sc.compile(funcs, schedule, device="cuda" if where == "cuda" else "simulator")


def assert_autograd_notices(write, out):
    """On each of several calls, since a repeated one takes a shorter way."""
    for _ in range(3):
        loss = (torch.ones_like(out, requires_grad=True) * out).abs().sum()
        write(out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("count", [1, 6], ids=["a launch", "a graph"])
@pytest.mark.parametrize("stride", [1, 2])
def test_out_has_its_version_bumped(where, count, stride):
    kernel, values = doubling(where, count), tensor(8, device=where)
    assert_autograd_notices(lambda out: kernel(values=values, out=out), tensor(8 * stride, device=where)[::stride])
    assert values._version == 0


def test_each_of_several_outs_has_its_version_bumped(where):
    kernel, values = doubling(where, 2, outputs=2), tensor(8, device=where)
    assert_autograd_notices(lambda out: kernel(values=values, out=[None, out]), tensor(8, device=where))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("turned", [False, True])
def test_a_filters_output_has_its_version_bumped(where, dtype, turned):
    image, output = (tensor(2, 3, 4, 4, device=where).to(dtype) for _ in range(2))
    assert_autograd_notices(lambda out: ndimage.uniform_filter1d(image, 3, output=out), output.mT if turned else output)


@pytest.mark.parametrize("inside", [False, True])
def test_an_inference_tensor_has_no_version_to_bump(where, inside):
    kernel, values = doubling(where), tensor(8, device=where)
    with torch.inference_mode():
        out = torch.zeros(8, device=where)
    with torch.inference_mode(inside):
        assert torch.equal(kernel(values=values, out=out), 2 * values)

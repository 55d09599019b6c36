"""`torch.compile(backend="schedconv")` on whole modules: training, changing weights and shapes, and its options."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import schedconv as sc
from schedconv.frontends.torch.backend import compile_graph, partition


class Small(nn.Module):
    """A stem, a gated depthwise block with a residual, and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU6(), nn.MaxPool2d(2)
        )
        self.spread = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.BatchNorm2d(16), nn.SiLU())
        self.gate, self.mix, self.scores = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1), nn.Linear(16, 5)

    def forward(self, x):
        y = self.spread(x := self.stem(x))
        x = x + self.mix(y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid())
        return self.scores(F.dropout(x.mean((2, 3)), 0.2, self.training))


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


def ours(model, dynamic=None, **options):
    return torch.compile(model, backend="schedconv", options={"strict": True} | options, dynamic=dynamic)


def close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def launches(kernel):
    program = kernel._variants.usual
    return [program.launches[n].output.name for n in program.live({}, kernel._bound)]


@pytest.mark.cpu
def test_it_needs_no_import():
    program = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='schedconv')(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[3.0, 3.0]\n"


@pytest.mark.parametrize("narrow", [False, True])
def test_training_follows_eager_pytorch(place, narrow, monkeypatch):
    monkeypatch.setattr(partition, "_WORTH_FREEING", 0)
    start, images, labels = Small().to(place), torch.randn(8, 3, 16, 16).to(place), (torch.arange(8) % 5).to(place)

    def trained(wrap):
        model, losses = copy.deepcopy(start), []
        call, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.2)
        torch.manual_seed(1)
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast(place, torch.bfloat16, enabled=narrow):
                losses.append(F.cross_entropy(call(images), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses), model.state_dict()

    with sc.nn.watch() as kernels:
        found = trained(ours)
    close(found, wanted := trained(lambda model: model), 3e-2 if narrow else 1e-4)
    assert wanted[1]["stem.1.num_batches_tracked"] == 4 and sum("d_stem_0" in k.source for k in kernels) == 1
    assert len(kernels) > 4  # on each side of the dropout, and the way back in parts


def test_the_kernels_for_tensor_cores_train_too():
    model, images = (
        nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)),
        torch.randn(2, 16, 6, 6),
    )
    results = []
    for call in (ours(model), model):
        with sc.nn.watch(device="simulator") as kernels, torch.autocast("cpu", torch.bfloat16):
            results.append(torch.autograd.grad(call(images).float().square().mean(), [model[0].weight, model[1].bias]))
        assert call is model or ["wgmma(" in kernel.source for kernel in kernels] == [True, True]
    close(*results, 5e-3)


@pytest.mark.parametrize("freeze", [False, True])
def test_each_call_sees_its_own_weights(place, freeze):
    first, second, images = Small().to(place).eval(), Small().to(place).eval(), torch.randn(2, 3, 16, 16).to(place)
    call = ours(lambda model, x: model(x), freeze=freeze)
    with torch.no_grad():
        for model in (first, second, first):
            close(call(model, images), model(images))
        first.stem[1].running_mean.add_(0.5)
        close(call(first, images), first(images))


def test_a_frozen_model_follows_the_training_that_pytorch_does_not_count():
    model, images = nn.BatchNorm1d(3), torch.randn(4, 3) + 5
    call, optimizer = ours(model, freeze=True), torch.optim.SGD(model.parameters(), lr=1, fused=True)
    for step in (lambda: None, lambda: model.train()(images).sum().backward(), optimizer.step):
        step()
        model.eval()
        with torch.no_grad(), sc.nn.watch() as kernels:
            close(call(images), model(images))
            call(images)
        assert len(kernels) == 1


def test_frozen_weights_take_in_their_norms_and_no_activation_has_a_kernel():
    model, images = Small().eval().half(), torch.randn(2, 3, 16, 16).half().to(memory_format=torch.channels_last)
    with torch.inference_mode(), sc.nn.watch(device="simulator") as kernels:
        close(ours(model, freeze=True)(images), model(images), 5e-3)
    (kernel,) = kernels
    assert len(kernel._unbound) == 1 and "rsqrt" not in str(kernel.ir).split("spread_0")[0]
    assert {*launches(kernel)} <= {"stem_0", "stem_3", "spread_0", "mean", "gate", "mul", "mix", "mean_2", "scores"}


@pytest.mark.parametrize("training", [False, True])
def test_changing_shapes_share_a_kernel(place, training):
    model = Small().to(place).eval()
    call = ours(model, dynamic=True)
    with sc.nn.watch() as kernels, torch.set_grad_enabled(training):
        # Some releases of PyTorch trace anew for a pool's input of the other parity.
        for shape in ((5, 3, 20, 18), (6, 3, 23, 21), (4, 3, 27, 17)):
            images = torch.randn(shape).to(place).requires_grad_(training)
            close(found := call(images), wanted := model(images))
            if training:
                close(
                    *(torch.autograd.grad(each.square().sum(), (images, model.mix.weight)) for each in (found, wanted))
                )
    assert len(kernels) == 1 + training


@pytest.mark.cpu
def test_lengths_and_numbers_that_follow_from_open_sizes():
    def function(x, scale):
        grown = F.interpolate(x, scale_factor=2, mode="bilinear")
        return grown[:, :, 1:].flatten(2) * scale + x.shape[2], F.adaptive_avg_pool2d(x, 3) / x.shape[3]

    call = ours(function, dynamic=True)
    for shape, scale in (((2, 4, 5, 7), 3), ((3, 4, 6, 8), 5)):
        close(call(x := torch.randn(shape), scale), function(x, scale))


def test_results_lie_and_share_memory_as_in_eager_pytorch(place):
    def function(x, total):
        y = F.conv2d(x, x[:, :, :2, :2])
        total.add_(y.sum())
        return y, y.transpose(0, 3), x[:, 1], x.clone(), (x + 1).permute(2, 0, 3, 1), y.clone()

    for layout in (torch.contiguous_format, torch.channels_last):
        x, totals = torch.randn(2, 3, 4, 5).to(place, memory_format=layout), torch.zeros(2).to(place)
        found, wanted = ours(function, dynamic=False)(x, totals[0]), function(x, totals[1])
        close((*found, totals[0]), (*wanted, totals[1]))
        assert [each.stride() for each in found] == [each.stride() for each in wanted]
        for results in (found, wanted):
            results[0].zero_()
            x.add_(1)
        close(found[1:3], wanted[1:3])
        close(found[5], wanted[5])
        assert found[3].data_ptr() != x.data_ptr()


def test_inputs_with_gaps_repeats_or_odd_starts(place):
    whole, call = torch.randn(400).to(place), ours(lambda x: (x * 2).sum(1), dynamic=False)
    for x in (whole[:96].view(8, 12), whole[1:97].view(8, 12), whole[:192:2].view(8, 12), whole[:12].expand(8, 12)):
        close(call(x), (x * 2).sum(1))


@pytest.mark.cpu
def test_an_operator_that_we_lack_stays_with_pytorch_and_is_named():
    def function(x):
        y = F.conv2d(x, x[:, :, :2, :2]).relu()
        return y.sort(3)[0].cumsum(2).view(2, -1).sin() + y.flatten(1).sort(1)[0]

    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        found = torch.compile(function, backend="schedconv")(x)
        close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(function(x).sum(), x))
    close(found, function(x))
    (line,) = [str(each.message) for each in said if "forward graph" in str(each.message)]
    assert line.endswith("stay with PyTorch: aten.sort.default (2 nodes), aten.cumsum.default (1 node)")
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"aten.sort.default \(2 nodes\)"):
        ours(function)(x)


@pytest.mark.cpu
def test_a_node_that_cannot_be_written_says_why():
    def function(x):
        return F.max_pool2d(x * 2, 2).view(torch.int32) + 1

    with pytest.warns(UserWarning, match="max_pool2d_with_indices.default .1 node: its input has no batch axis"):
        close(torch.compile(function, backend="schedconv")(x := torch.randn(3, 4, 4)), function(x))


def test_a_layers_schedule_can_be_replaced():
    model, images = Small().eval(), torch.randn(1, 3, 8, 8)
    with torch.no_grad(), sc.nn.watch(device="simulator") as kernels:
        close(ours(model, schedules={"stem_0": "sc.Schedule().tile(x=3, f=5)"})(images), model(images))
    assert (
        '.on("stem_0").compute_root().tile(x=3, f=5)' in str(kernels[0].schedule) and "stem_0_sum" in kernels[0].source
    )
    with (
        torch.no_grad(),
        sc.nn.watch(device="simulator"),
        pytest.warns(UserWarning, match="no Func named 'stem_9'.*stem_0"),
    ):
        ours(model, schedules={"stem_9": sc.Schedule()})(images)


def test_inputs_have_the_names_of_the_model():
    with sc.nn.watch(device="simulator") as kernels:
        ours(Small())(torch.randn(2, 3, 16, 16)).sum().backward()
    names = {name for kernel in kernels for name in kernel._unbound}
    assert {"x", "stem_0_weight", "stem_1_running_mean", "stem_0_convolution"} <= names
    assert not [name for name in names if name.startswith("primals")]


def test_an_old_pytorch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    with pytest.raises(sc.AlgorithmError, match=r"needs PyTorch 2\.6 or later, and this is 2\.5\.1"):
        compile_graph(None, [])


@pytest.mark.parametrize("options", [{"fast": True}, {"strict": "yes"}, {"schedules": {"stem": 3}}])
def test_a_wrong_option_is_named(options):
    with pytest.raises(
        torch._dynamo.exc.BackendCompilerFailed, match=r"no option 'fast'|takes a bool|schedule of 'stem'"
    ):
        ours(torch.nn.ReLU(), **options)(torch.ones(2))


@pytest.mark.gpu
def test_a_step_can_be_captured_in_a_cuda_graph():
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    model, images = Small().cuda().eval(), torch.randn(4, 3, 16, 16, device="cuda")
    call = ours(model)

    def step(call):
        return torch.autograd.grad(call(images).square().sum(), list(model.parameters()))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step(call)
    images.normal_()
    model.mix.weight.data.mul_(2)
    graph.replay()
    close(found, step(model))

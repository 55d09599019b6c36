"""Kernels in PyTorch's autograd."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import schedconv as sc
from schedconv import library, ndimage, nn
from schedconv.runtime import autograd

IMAGE, TAPS = sc.Input("image", sc.sizes("H W"), "float64"), sc.Input("taps", (2, 3), "float64")
BLUR = library.correlate(IMAGE, TAPS, "reflect", then=sc.tanh)


def tensors(device, *shapes):
    random, place = np.random.default_rng(0), "cuda" if device == "cuda" else "cpu"
    return [torch.tensor(random.normal(size=shape), device=place, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_first_and_second_derivatives(device):
    kernel, given = sc.compile(BLUR, device=device), tensors(device, (3, 4), (2, 3))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda image, taps: kernel(image=image, taps=taps), given)


def test_only_the_gradients_that_are_asked_for_are_made(device):
    kernel, (image, taps) = sc.compile(BLUR, device=device), tensors(device, (3, 4), (2, 3))
    (want,) = torch.autograd.grad(kernel(image=image, taps=taps.detach()).sum(), image)
    assert {each.kernel._pipeline.name for each in autograd._BACKWARDS[kernel].values()} == {"d_image"}
    weights = taps.detach().cpu().numpy().copy()
    results = kernel(image=image, taps=weights), kernel.bind(taps=weights)(image=image)
    weights[...] = 0
    for result in results:
        torch.testing.assert_close(torch.autograd.grad(result.sum(), image)[0], want)


def test_integer_results_carry_no_gradient(device):
    (y, x), total, place = sc.axes(y=IMAGE.shape[0], x=IMAGE.shape[1]), sc.Func("total"), sc.Func("place")
    total[y], place[y] = sc.sum(IMAGE[y, x] ** 2, x), sc.argmax(IMAGE[y, x], x)
    (image,) = tensors(device, (2, 5))
    places, totals = sc.compile((place, total), device=device)(image=image)
    totals.sum().backward()
    assert not places.requires_grad and torch.allclose(image.grad, 2 * image)


def test_out_is_refused_while_a_gradient_is_wanted(device):
    kernel, (image, taps) = sc.compile(BLUR, device=device), tensors(device, (3, 4), (2, 3))
    with pytest.raises(sc.ArgumentError, match="out= cannot carry"):
        kernel(image=image, taps=taps, out=(out := torch.empty_like(image)))
    with torch.no_grad():
        assert kernel(image=image, taps=taps, out=out) is out


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused_and_never_dropped():
    kernel, (image, taps) = sc.compile(library.correlate(IMAGE, TAPS)), torch.ones(2, 2, 3, dtype=torch.float64)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(taps, taps)
        for call in (
            lambda: kernel(image=image, taps=dual),
            lambda: ndimage.correlate(image, dual),
            lambda: nn.conv2d(image[None, None], dual[None, None]),
        ):
            with pytest.raises(sc.ArgumentError, match="no forward mode"):
                call()
        assert (kernel(image=image, taps=taps) == 6).all()
    assert (torch.autograd.functional.jvp(lambda each: kernel(image=image, taps=each), taps, 2 * taps)[1] == 12).all()


def rectifier():
    text = '<ir_version: 8, opset_import: ["" : 17]> g (double[N, 3] a) => (double[N, 3] b) { b = Relu (a) }'
    return sc.onnx.load(pytest.importorskip("onnx.parser").parse_model(text))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_networks_short_path_refuses_a_tangent(monkeypatch):
    net, image = rectifier(), torch.ones(2, 3, dtype=torch.float64)
    monkeypatch.setattr("schedconv.frontends.onnx.network.on_device", lambda array: True)
    assert (net(image) == 1).all()
    with forward_ad.dual_level(), pytest.raises(sc.ArgumentError, match="no forward mode"):
        net(forward_ad.make_dual(image, image))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracers_and_transforms_are_refused_and_other_modes_are_not():
    kernel, image = sc.compile(BLUR), torch.ones(2, 3, dtype=torch.float64)
    net = rectifier()
    for call in (lambda a: kernel(image=a, taps=a), lambda a: ndimage.correlate(a, np.ones((2, 3))), lambda a: net(a)):
        for tracer in (torch.jit.trace, lambda f, a: make_fx(f)(a), lambda f, a: make_fx(f, tracing_mode="fake")(a)):
            with pytest.raises(sc.ArgumentError, match="cannot record"):
                tracer(call, image)
        for transform in (torch.vmap, torch.func.jacrev, torch.func.functionalize):
            with pytest.raises(sc.ArgumentError, match="do not run under"):
                transform(call)(image)
    with FlopCounterMode(display=False):
        assert (kernel(image=image, taps=0 * image) == 0).all()


def test_a_dask_array_makes_the_result_lazy_in_any_order_of_the_inputs():
    image, taps = pytest.importorskip("dask.array").ones((4, 4), chunks=2), torch.ones(2, 3).double().requires_grad_()
    assert (sc.compile(library.correlate(IMAGE, TAPS))(taps=taps, image=image).compute() == 6).all()


def layer(channels, dtype="float64", taps=3):
    """A convolution with a tanh and a residual."""
    image, residual = (sc.Input(name, (1, 3, 4, channels), dtype) for name in ("image", "residual"))
    conv = library.conv_layer(
        image, sc.Input("weights", (channels, taps, taps, channels), dtype), padding=taps // 2, layout="NHWC"
    )
    here, result = sc.axes(n=1, y=3, x=4, f=channels), sc.Func("result")
    result[here] = sc.cast(sc.tanh(conv[here] / channels) + residual[here], dtype)
    return result


def both_ways(kernel, given, **options):
    result = kernel(**dict(zip(("image", "weights", "residual"), given)))
    return result, *torch.autograd.grad(result, given, torch.ones_like(result) / 3, **options)


def test_a_costly_sum_is_kept_unless_the_user_wrote_the_schedule(device):
    given = tensors(device, (1, 3, 4, 16), (16, 3, 3, 16), (1, 3, 4, 16))
    kernels = [sc.compile(layer(16), schedule, device=device) for schedule in (None, sc.Schedule())]
    torch.testing.assert_close(*(both_ways(kernel, given) for kernel in kernels))
    keeping, plain = (next(iter(autograd._BACKWARDS[kernel].values())) for kernel in kernels)
    assert keeping.kept == ["conv_kept"] and "conv_kept" in keeping.kernel._unbound and plain.forward is None
    assert keeping.forward.source.count("__global__") <= kernels[0].source.count("__global__")
    # A second derivative passes through that sum.
    seconds = [torch.autograd.grad(both_ways(k, given, create_graph=True)[1].sum(), given[:2]) for k in kernels]
    torch.testing.assert_close(*seconds)


def test_a_cheap_sum_is_made_again_and_a_residuals_adjoint_is_passed_on(device):
    kernel, given = (
        sc.compile(layer(2, taps=1), device=device),
        tensors(device, (1, 3, 4, 2), (2, 1, 1, 2), (1, 3, 4, 2)),
    )
    assert torch.all(both_ways(kernel, given)[3] == 1 / 3)
    back = next(iter(autograd._BACKWARDS[kernel].values()))
    assert (back.kept, back.names) == ([], ["image", "weights"])


@pytest.mark.parametrize("training", [False, True])
def test_under_autocast_tensors_take_the_declared_types(device, training):
    kernel = sc.compile(layer(2, "float32"), device=device)
    given = [each.detach().bfloat16().requires_grad_(training) for each in tensors(device, (1, 3, 4, 2), (2, 3, 3, 2))]
    with pytest.raises(sc.ArgumentError, match="bfloat16"):
        kernel(image=given[0], weights=given[1], residual=given[0])
    with torch.autocast(given[0].device.type, torch.bfloat16):
        got = kernel(image=given[0], weights=given[1], residual=given[0])
    want = kernel(image=given[0].float(), weights=given[1].float(), residual=given[0].float())
    assert torch.equal(got, want)
    if training:
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), given) for each in (got, want)))


def test_a_kernel_trains_inside_a_compiled_function(device):
    kernel, given = sc.compile(BLUR, device=device), tensors(device, (3, 4), (2, 3))

    def loss(image, taps):
        return kernel(image=image * 2, taps=taps).square().sum()

    losses = loss(*given), torch.compile(loss, backend="aot_eager")(*given)
    torch.testing.assert_close(*(torch.autograd.grad(each, given) for each in losses))


@pytest.mark.gpu
def test_a_step_forward_and_back_replays_in_a_cuda_graph():
    kernel = sc.compile(layer(16), device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        both_ways(kernel, given := tensors("cuda", (1, 3, 4, 16), (16, 3, 3, 16), (1, 3, 4, 16)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        got = both_ways(kernel, given)
    for each in given:
        each.detach().mul_(0.5)
    graph.replay()
    torch.testing.assert_close(got, both_ways(kernel, [each.detach().requires_grad_() for each in given]))


@pytest.mark.parametrize("keeps", [False, True])
def test_the_way_back_through_a_float16_layer_is_on_tensor_cores(keeps):
    kernel = sc.compile(layer(128, "float16"), device="simulator", arch="sm_90")
    back = autograd._Backward(kernel, ("image", "weights"), sc.compile, keeps)
    assert bool(back.kept) == keeps and str(back.kernel.schedule).count("tensorize") == 3 - keeps

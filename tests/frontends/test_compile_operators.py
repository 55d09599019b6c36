"""Each of ATen's operators under `torch.compile` gives eager PyTorch's values, strides and gradients."""

import pytest
import torch
import torch.nn.functional as F

from schedconv import nn

pytestmark = pytest.mark.cpu
STRICT = {"backend": "schedconv", "options": {"strict": True}, "fullgraph": True}


def weights(*shape):
    return torch.linspace(-1, 1, torch.Size(shape).numel()).mul(37).sin().view(shape)


def places(x, count):
    return (x.detach().abs() * 100).long() % count


W, T, G, V = weights(6, 2, 3, 3), weights(4, 3, 3, 2), weights(2, 3, 5, 2), weights(4)
# Functions of an image of shape (2, 4, 6, 8). Several share a case, since each compilation takes a second.
SMOOTH = {
    "arithmetic": lambda x: (torch.add(x, x[:1], alpha=3) * 2 - 1 / (x * x + 2), 3 - x / V[:, None, None], -x.abs()),
    "powers": lambda x: (x**2, (x * x + 1) ** 0.3, (x * x + 1).rsqrt(), (x.abs() + 1).sqrt().log1p(), 2**x, x.expm1()),
    "curves": lambda x: (x.sin() * x.cos(), x.erf(), x.tanh(), x.atan(), torch.atan2(x, x[:1] + 3), x.exp().log2()),
    "activations": lambda x: [f(x) for f in (F.relu, F.relu6, F.silu, F.gelu, F.elu, F.selu, F.mish, F.leaky_relu)],
    "more activations": lambda x: (F.hardswish(3 * x), F.softplus(x), F.gelu(x, approximate="tanh"), F.prelu(x, V)),
    "choices": lambda x: (
        torch.where(x > 0.1, x, 2.0),
        x.clamp(-0.3, 0.5),
        x.maximum(x.flip(0)),
        x.masked_fill(x < 0, 1),
    ),
    "transposes": lambda x: (x.permute(3, 0, 2, 1) + 1, x.transpose(1, 2).reshape(12, -1) * 2, x.flatten(1).t() * 2),
    "slices": lambda x: (x[:, 1:3, ::2, -3:] + 1, x[1, :, -1] * 2, *(2 * y for y in x.split([1, 3], 1)), x.flip(1, 3)),
    "joins": lambda x: (torch.cat([x, x[:, :1] * 2, x.relu()], 1), torch.stack([x, -x], 2), x.repeat(1, 2, 1, 3)),
    "shuffles": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.channel_shuffle(x.detach(), 2),
        x.roll(3, 3),
    ),
    "pads": lambda x: [F.pad(x, (2, 1, 0, 3), m) for m in ("reflect", "replicate")] + [F.pad(x, (-1, 2), value=7)],
    "cropping pads": lambda x: F.pad(x, (-6, 3, 4, -3), "reflect"),
    "reductions": lambda x: (
        x.sum(),
        x.mean((0, 2), True),
        x.amax(3),
        x.var(1),
        *torch.var_mean(x, (2, 3)),
        x.norm(dim=1),
    ),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(2)),
    "norms": lambda x: (F.layer_norm(x, (6, 8)), F.group_norm(x, 2, V, V), F.instance_norm(x), F.normalize(x)),
    "batch norms": lambda x: (F.batch_norm(x, None, None, V, V, True), F.batch_norm(x, V, V * V, V, None, False)),
    "products": lambda x: (
        F.linear(x, weights(5, 8), weights(5)).relu(),
        x @ x.mT,
        torch.addmm(x[0, 0], x[0, 1], weights(8, 8), beta=2),
    ),
    "convolutions": lambda x: (
        F.conv2d(x, W, weights(6), (2, 1), 1, (1, 2), 2),
        F.conv1d(x[0], x[1, :3, :, :2].mT.mT[:, :6].repeat(1, 1, 1), padding=1),
    ),
    "transposed": lambda x: F.conv_transpose2d(x, T * x.mean(), weights(6), 2, 1, 1, 2),
    "volumes": lambda x: (
        F.conv3d(x[None], x[None, :, :2, :3, :3]),
        F.max_pool3d(x[None], 2),
        F.avg_pool3d(x[None], 2),
    ),
    "pools": lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "adaptive pools": lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (4, 5), (7, 9))],
    "nearest": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 5))),
    "bilinear": lambda x: [F.interpolate(x, (12, 5), mode="bilinear", align_corners=each) for each in (False, True)],
    "indexing": lambda x: (x[:, torch.tensor([2, -1, 2])], x[..., places(x[0, 0, 0], 8)]),
}
ROUGH = {
    "rounding": lambda x: (
        (5 * x).floor(),
        (5 * x).ceil(),
        (5 * x).round(),
        (5 * x).trunc(),
        x.sign(),
        x % 0.3,
        x.fmod(0.3),
    ),
    "integers": lambda x: (
        lambda n: (n // 3, n % -3, n.div(4, rounding_mode="trunc"), n**2, n / 2, n & 6, n * 0.5, n.sum(1))
    )((9 * x).int()),
    "logic": lambda x: (
        (x > 0) & ~(x > 1),
        torch.logical_or(x.relu(), x.flip(0) < 0),
        x.isnan(),
        (x / 0).isinf(),
        (x > 2).any(1),
        (x > 0).sum(),
    ),
    "casts": lambda x: (
        x.half(),
        x.bfloat16().float() * 3,
        x.double() / 3,
        (x.abs() * 9).to(torch.uint8),
        x.relu().bool(),
    ),
    "places": lambda x: (
        x.argmax(1),
        x.argmin(),
        *x.max(2),
        x.min(),
        x.gather(2, places(x, 6)),
        F.embedding(places(x, 4), T[:, 0, 0]),
    ),
    "pool places": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "made": lambda x: (
        torch.arange(8) * x,
        torch.arange(1, 3, 0.25) + x,
        torch.full_like(x, 3),
        torch.zeros(3, dtype=torch.int16),
    ),
    "sampling": lambda x: [
        F.grid_sample(x, 1.2 * G, mode, padding, corners)
        for mode, padding, corners in (
            ("bilinear", "zeros", False),
            ("nearest", "border", True),
            ("bicubic", "reflection", False),
        )
    ],
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "corners of types": lambda x: (
        (x.abs() * 9).to(torch.uint8).any(1),
        torch.div(x, torch.tensor([0, torch.inf, -torch.inf, 0.1] * 2), rounding_mode="floor"),
        x.clamp(max=0.1) == torch.tensor(0.1, dtype=torch.float64),
        torch.tensor(0.1) > torch.full_like(x, 0.1).half(),
    ),
    "mixed comparisons": lambda x: (
        lambda n: (n == -1, n > torch.tensor(300), n.int() * 8 + 9 > (n * 8.0 + 8).half(), n.char() == n, n > 0.5)
    )((x * 200).clamp(0, 255).byte()),
    "whole logarithms": lambda x: [
        whole(log((base ** torch.arange(last, dtype=torch.float64)).to(dtype)))
        for log, base, last in ((torch.log2, 2, 60), (torch.log10, 10, 11))
        for dtype in (torch.float32, torch.float64)
        for whole in (torch.floor, torch.ceil)
    ],
    "reflected ties": lambda x: F.grid_sample(x, (G * 24).round() / 8, "nearest", "reflection", False),
    "empty": lambda x: (x[:0] + 1, x[:, :0].sum(1), torch.cat([x[:0], x])),
}


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


def compare(function, x, **options):
    def results(call):
        found = call(x)
        found = [found] if isinstance(found, torch.Tensor) else list(found)
        if x.requires_grad:
            loss = sum((each * weights(*each.shape)).sum() for each in found)
            found += torch.autograd.grad(loss, x)
        return found

    with nn.watch() as kernels:
        ours = results(torch.compile(function, **STRICT | options))
    assert kernels
    torch.testing.assert_close(ours, wanted := results(function), rtol=1e-4, atol=1e-4)
    return ours, wanted


@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_gradients(name):
    last = len(name) % 2
    compare(
        SMOOTH[name],
        torch.randn(2, 4, 6, 8).to(memory_format=[torch.contiguous_format, torch.channels_last][last]).requires_grad_(),
    )


@pytest.mark.parametrize("name", ROUGH)
def test_values(name):
    compare(ROUGH[name], torch.randn(2, 4, 6, 8))


@pytest.mark.filterwarnings("ignore:schedconv", "ignore:indexing with dtype")
def test_what_stays_with_pytorch_reads_the_memory_that_it_expects():
    def function(x):
        masked = x.index_put(((x[:, 0] > 0).byte(),), x.new_ones(()), accumulate=True)
        return (x * 2)[:, 1:].unfold(1, 2, 1) + 1, (x * 3).split(2, 1)[1][1:].diagonal() + 1, masked

    compare(function, torch.randn(4, 5), options={})


@pytest.mark.filterwarnings("ignore:schedconv")
def test_attention_has_its_gradient():
    x = torch.randn(1, 2, 4, 8, requires_grad=True)
    compare(lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1), x, options={})

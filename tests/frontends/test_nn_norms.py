"""The normalisations of `schedconv.nn` against PyTorch's in float64."""

import numpy as np
import pytest

from schedconv import nn

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F = torch.nn.functional
# Each takes the layers, the input, the weight and bias, and the running mean and variance.
NORMS = {
    "training": lambda f, x, w, b, m, v: f.batch_norm(x, m, v, w, b, True, 0.3),
    "untracked": lambda f, x, w, b, m, v: f.batch_norm(x, None, None, None, b, True),
    "evaluation": lambda f, x, w, b, m, v: f.batch_norm(x, m, v, w, b, eps=0.5),
    "instance": lambda f, x, w, b, m, v: f.instance_norm(x, m, v, w),
    "instance by running": lambda f, x, w, b, m, v: f.instance_norm(x, m, v, use_input_stats=False),
    "group": lambda f, x, w, b, m, v: f.group_norm(x, 2, w, b),
    "layer": lambda f, x, w, b, m, v: f.layer_norm(x, x.shape[-2:]),
    "affine layer": lambda f, x, w, b, m, v: f.layer_norm(x.movedim(1, -1), [6], w, b),
}


@pytest.fixture(autouse=True)
def simulated():
    with nn.watch(device="simulator"):
        yield


def arrays(*shape, dtype=torch.float32, last=False):
    random = np.random.default_rng(0)
    values = torch.tensor(random.normal(2, 3, shape)).to(dtype)
    others = torch.tensor(random.uniform(0.5, 2, (4, shape[1]))).to(torch.promote_types(dtype, torch.float32))
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values, *(row.clone() for row in others)


def agree(name, given, device, tolerance):
    """In the result, and in the running statistics after it."""
    ours, theirs = [a.cuda() if device == "cuda" else a for a in given], [a.double().clone() for a in given]
    with nn.watch(device=device):
        got = NORMS[name](nn, *ours)
    assert got.dtype == given[0].dtype
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False, "check_device": False, "equal_nan": True}
    torch.testing.assert_close([got, *ours], [NORMS[name](F, *theirs), *theirs], **close)


@pytest.mark.matrix
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 6, 5, 7), torch.float32), ((2, 6, 37), torch.float16)])
def test_values_and_running_statistics(device, name, shape, dtype):
    last = (len(name) + len(shape)) % 2
    agree(name, arrays(*shape, dtype=dtype, last=last), device, 1e-5 if dtype == torch.float32 else 1e-3)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["training", "instance", "group", "layer"])
@pytest.mark.parametrize("deviation", [0, 0.01])
def test_a_large_mean_does_not_drown_the_variance(name, deviation):
    values, *others = arrays(4, 6, 120, 130)
    agree(name, [values * deviation + 12345.678, *others], "cpu", 1e-3)


def test_a_nan_reaches_its_own_channel_and_its_statistics():
    given = arrays(4, 6)
    given[0][1, 2] = torch.nan
    agree("training", given, "simulator", 1e-5)
    assert given[4].isnan().tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize("name", ["training", "evaluation", "group", "layer"])
def test_an_empty_batch_changes_no_statistic(name):
    agree(name, arrays(0, 6, 3), "simulator", 0)


def test_open_sizes_count_their_own_terms():
    for length in range(2, 9):
        agree("instance", arrays(length % 3 + 1, 6, length), "simulator", 1e-4)


def test_numpy_statistics_are_updated_in_place():
    ours, theirs = [array.numpy() for array in arrays(3, 6, 2)], arrays(3, 6, 2)
    got, want = NORMS["training"](nn, *ours), NORMS["training"](F, *theirs)
    torch.testing.assert_close([torch.from_numpy(array) for array in (got, *ours)], [want, *theirs])


@pytest.mark.parametrize("name", ["training", "instance"])
def test_a_compiled_call_trains_and_updates_the_statistics(name):
    ours, theirs = arrays(3, 6, 2, 2, last=True), arrays(3, 6, 2, 2)
    found, compiled = [], torch.compile(NORMS[name], fullgraph=True, backend="aot_eager")
    for call, layers, given in (compiled, nn, ours), (NORMS[name], F, theirs):
        wanted = [array.requires_grad_() for array in given[:2]]
        found.append([result := call(layers, *given), *torch.autograd.grad(result.sin().sum(), wanted), *given])
    torch.testing.assert_close(*found)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["training", "evaluation", "instance", "group", "affine layer"])
def test_first_and_second_derivatives(name):
    *wanted, mean, variance = arrays(2, 6, 3, dtype=torch.float64)
    with nn.watch(device="cpu"):
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda *a: NORMS[name](nn, *a, mean, variance), [a.requires_grad_() for a in wanted])
    assert not mean.requires_grad and not variance.requires_grad


X, W, *_ = arrays(2, 6, 3)
MISTAKES = [
    (lambda f: f.batch_norm(X, None, None), "are needed"),
    (lambda f: f.batch_norm(X[:1, :, :1], W, W, training=True), "more than 1 value"),
    (lambda f: f.batch_norm(X, W, W[:5]), r"running_var must have shape \(6,\)"),
    (lambda f: f.batch_norm(X, W, W, W.double()), "weight is float64"),
    (lambda f: f.instance_norm(X[..., :1]), "more than 1 value"),
    (lambda f: f.group_norm(X, 4), "does not divide"),
    (lambda f: f.group_norm(W, 2), "a batch axis"),
    (lambda f: f.layer_norm(X, 3), "a tuple or a list"),
    (lambda f: f.layer_norm(X, (6,)), "not the last axes"),
    (lambda f: f.layer_norm(X, (3,), W), "weight must have shape"),
    (lambda f: f.layer_norm(X.long(), (3,)), "int64"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistakes_raise_what_pytorch_raises(mistake, message):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
        mistake(F)
    with pytest.raises(theirs.type, match=message):
        mistake(nn)


def test_running_statistics_come_in_pairs():
    with pytest.raises(ValueError, match="must both be given"):
        nn.batch_norm(X, W, None, training=True)

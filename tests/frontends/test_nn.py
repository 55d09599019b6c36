"""`schedconv.nn` against PyTorch on the CPU: values, types, formats, errors, and the kernels behind the calls."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filters import whole
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import schedconv as sc
from schedconv import nn
from schedconv.frontends.torch.plans import FIXED_SHAPES

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
FLOATS = ["float32", "float16", "bfloat16", "float64"]
LONGEST = {1: [300], 2: [21, 70], 3: [6, 10, 36]}  # of each spatial axis; past one tile


@pytest.fixture(autouse=True)
def simulated():
    with nn.watch(device="simulator"):
        yield


def tensor(*shape, dtype="float32", seed=0, last=False):
    """Small whole numbers. `last` lays the second axis out last."""
    values = torch.from_numpy(whole(shape, seed=seed)).to(getattr(torch, dtype))
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values


def on(device, value):
    return value.cuda() if device == "cuda" and torch.is_tensor(value) else value


def agree(device, name, *arrays, close=False, **options):
    """Exactly, but for one rounding to the input's type, unless the result need only be `close`."""
    with nn.watch(device=device):
        got = getattr(nn, name)(*(on(device, array) for array in arrays), **options)
    options.pop("tf32", None)
    # Channels last, PyTorch's max_pool3d leaves the depth out of the index of a window that is all -inf.
    planar = (a if a is None else a.double().clone(memory_format=torch.contiguous_format) for a in arrays)
    want = getattr(F, name)(*planar, **options)
    if options.get("return_indices"):
        torch.testing.assert_close(got[1].cpu(), want[1])
        got, want = got[0], want[0]
    assert got.is_cuda == (device == "cuda")
    tolerance = (
        {"rtol": max(torch.finfo(got.dtype).eps, 1e-5 if got.itemsize == 4 else 1e-13), "atol": 1e-7}
        if close
        else {"rtol": 0, "atol": 0}
    )
    torch.testing.assert_close(got.cpu(), want.to(arrays[0].dtype), equal_nan=True, **tolerance)
    return got


def cases(device, simulator):
    """Each case is a compilation, and on the host a slow one. Shrinking a failure would take hundreds."""
    return settings(
        max_examples={"cuda": 15, "host": 1, "cpu": 3, "simulator": simulator}[device], phases=[Phase.generate]
    )


def each(draw, rank, low, high):
    """The first case, which is the simplest, takes the highest."""
    return tuple(high - draw(st.integers(0, high - low)) for _ in range(rank))


def image(draw, channels, least, dtype):
    """Of at least these spatial lengths, batched or not, in any of the ways in which tensors usually lie."""
    longest = LONGEST[len(least)]
    lengths = [max(low, high - draw(st.integers(0, high))) for low, high in zip(least, longest)]
    way = draw(st.sampled_from(["planar", "last", "unbatched", "sliced"]))
    batch = tensor(draw(st.integers(1, 2)), channels + 1, *lengths, dtype=dtype, last=draw(st.booleans()))[:, 1:]
    if way == "sliced":
        return batch
    return (
        batch.movedim(1, -1).contiguous().movedim(-1, 1)
        if way == "last"
        else batch.contiguous()[0 if way == "unbatched" else ...]
    )


def layer(draw, device, dtype, rank, transposed=False):
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    counts = st.sampled_from([3, 1, 2, 8] + [16, 24, 40, 64] * (device == "cuda"))
    channels, filters, taps = (
        groups * draw(counts),
        groups * draw(counts),
        each(draw, rank, 1, 5 - rank // 2 - rank // 3),
    )
    shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    weight = tensor(*shape, *taps, dtype=dtype, seed=1, last=draw(st.booleans()))
    bias = None if draw(st.booleans()) else tensor(filters, dtype=dtype, seed=2)
    options = {"stride": each(draw, rank, 1, 3), "padding": each(draw, rank, 0, 2), "dilation": each(draw, rank, 1, 3)}
    spans = [gap * (n - 1) + 1 for gap, n in zip(options["dilation"], taps)]
    return channels, spans, weight, bias, options | {"groups": groups, "tf32": draw(st.booleans())}


@pytest.mark.matrix
@pytest.mark.parametrize("dtypes", [["float32", "float64"], ["float16", "bfloat16"]], ids=["wide", "narrow"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(device, rank, dtypes):
    @cases(device, 4)
    @given(st.data())
    def check(data):
        dtype = data.draw(st.sampled_from(dtypes))
        channels, spans, weight, bias, options = layer(data.draw, device, dtype, rank)
        if word := data.draw(st.sampled_from([None, None, "same", "valid"])):
            options |= {"padding": word, "stride": 1}
        least = spans if word else [max(span - 2 * pad, 1) for span, pad in zip(spans, options["padding"])]
        agree(device, f"conv{rank}d", image(data.draw, channels, least, dtype), weight, bias, **options)

    check()


@pytest.mark.matrix
@pytest.mark.parametrize("dtypes", [["float32", "float64"], ["float16", "bfloat16"]], ids=["wide", "narrow"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolutions(device, rank, dtypes):
    @cases(device, 4 if rank < 3 else 2)
    @given(st.data())
    def check(data):
        dtype = data.draw(st.sampled_from(dtypes))
        channels, _, weight, bias, options = layer(data.draw, device, dtype, rank, transposed=True)
        extra = [data.draw(st.integers(0, max(pair) - 1)) for pair in zip(options["stride"], options["dilation"])]
        values = image(data.draw, channels, [5] * rank, dtype)
        agree(device, f"conv_transpose{rank}d", values, weight, bias, output_padding=extra, **options)

    check()


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools(device, rank, kind):
    @cases(device, 6)
    @given(st.data())
    def check(data):
        draw, size = data.draw, each(data.draw, rank, 1, 4)
        options = {"kernel_size": size, "padding": [draw(st.integers(0, n // 2)) for n in size]}
        options |= {"stride": None if draw(st.booleans()) else each(draw, rank, 1, 3), "ceil_mode": draw(st.booleans())}
        if kind == "max":
            options |= {"dilation": each(draw, rank, 1, 2), "return_indices": draw(st.booleans())}
        else:
            options |= {"count_include_pad": draw(st.booleans())}
            options |= {"divisor_override": draw(st.sampled_from([None, None, 3, -2]))} if rank > 1 else {}
        values = image(draw, draw(st.sampled_from([3, 1, 8])), [2 * n for n in size], draw(st.sampled_from(FLOATS)))
        if draw(st.booleans()):
            values[values == 4], values[values < -1] = np.nan, -np.inf
        agree(device, f"{kind}_pool{rank}d", values, close=kind == "avg", **options)

    check()


def test_linear(device):
    @cases(device, 8)
    @given(
        st.sampled_from([(70,), (), (3, 45), (0,)]),
        st.sampled_from([72, 1, 5, 131]),
        st.sampled_from([67, 1, 16]),
        st.sampled_from(FLOATS),
        st.data(),
    )
    def check(batch, inputs, outputs, dtype, data):
        shape = data.draw(st.sampled_from([(outputs,), None, (), (1,)]))
        weight = tensor(outputs, inputs, dtype=dtype, seed=1)
        weight = weight.T.contiguous().T if data.draw(st.booleans()) else weight
        bias = None if shape is None else tensor(*shape, dtype=dtype, seed=2)
        agree(device, "linear", tensor(*batch, inputs, dtype=dtype), weight, bias, tf32=data.draw(st.booleans()))

    check()


def test_local_response_norm(device):
    @cases(device, 6)
    @given(st.integers(1, 3), st.sampled_from([7, 1, 18]), st.integers(1, 6), st.sampled_from(FLOATS), st.data())
    def check(rank, channels, size, dtype, data):
        values = image(data.draw, channels, [1] * rank, dtype)
        assume(values.ndim > 2)
        numbers = data.draw(st.sampled_from([{"alpha": 0.3, "beta": 0.6, "k": 2}, {}, {"alpha": 1, "beta": 2}]))
        agree(device, "local_response_norm", values, close=True, size=size, **numbers)

    check()


def test_softmax(device):
    @cases(device, 8)
    @given(
        st.sampled_from([(70, 300), (2, 19, 5, 33), (1100,), (2, 3, 4, 5, 6), ()]), st.sampled_from(FLOATS), st.data()
    )
    def check(shape, dtype, data):
        values = tensor(*shape, dtype=dtype, last=len(shape) > 2 and data.draw(st.booleans())) + 100
        dim = data.draw(st.integers(-max(len(shape), 1), max(len(shape), 1) - 1))
        assert agree(device, "softmax", values, close=True, dim=dim).is_contiguous()

    check()


@pytest.mark.parametrize(("source", "target"), [("float16", "float32"), ("float32", "bfloat16"), ("int64", "float64")])
def test_softmax_casts_before_it_computes(source, target):
    values, dtype = (tensor(3, 9) * 1.01 + 300).to(getattr(torch, source)), getattr(torch, target)
    torch.testing.assert_close(nn.softmax(values, 1, dtype=dtype), F.softmax(values, 1, dtype=dtype))


def test_softmax_of_masked_rows_and_with_no_dim():
    agree("simulator", "softmax", torch.tensor([[0, -np.inf, 1], [-np.inf] * 3, [np.inf, 0, 0]]), close=True, dim=1)
    with pytest.warns(UserWarning, match="dim=0") as caught:
        torch.testing.assert_close(nn.softmax(tensor(2, 3, 4)), F.softmax(tensor(2, 3, 4), 0))
    assert caught[0].filename == __file__


def test_the_conventions_that_are_easy_to_miss():
    row = -torch.arange(1.0, 6).reshape(1, 1, 5)
    assert (
        nn.conv1d(row, torch.tensor([[[1.0, 0]]]), padding="same").tolist() == row.tolist()
    )  # an even filter's centre
    assert nn.max_pool1d(row, 3, 2, 1).tolist() == [[[-1, -2, -4]]]  # the padding is not zero
    assert nn.max_pool1d(row, 2, 2, 1, ceil_mode=True).tolist() == [[[-1, -2, -4]]]  # no window starts in the padding
    assert nn.avg_pool1d(row, 4, 2, 1, ceil_mode=True).tolist() == [[[-1.5, -3.5, -3]]]  # the overhang does not count
    agree("simulator", "conv2d", tensor(1, 4, 3, 3), tensor(4, 2, 1, 1, seed=1), groups=2)  # is not depthwise


def test_the_index_of_a_window_of_minus_infinity_is_its_first_element():
    volume = tensor(1, 2, 4, 2, 2, last=True).fill_(-np.inf)
    assert nn.max_pool3d(volume, 2, return_indices=True)[1][0, 0].flatten().tolist() == [0, 8]


def test_integers_wrap_and_empty_arrays_pass():
    values, weight = tensor(1, 2, 4, 5, dtype="int8") * 9, tensor(3, 2, 2, 2, dtype="int8", seed=1) * 5
    assert torch.equal(nn.conv2d(values, weight), F.conv2d(values, weight))
    assert torch.equal(nn.Conv2d(weight, activation="relu")(values), F.conv2d(values, weight).relu())
    assert torch.equal(nn.max_pool2d(values, 3, 1, 1), F.max_pool2d(values, 3, 1, 1))
    agree("simulator", "conv2d", tensor(0, 2, 4, 5), weight.float())
    agree("simulator", "avg_pool2d", tensor(0, 2, 4, 5), kernel_size=2)
    agree("simulator", "softmax", tensor(3, 0), dim=1)
    agree("simulator", "linear", tensor(3, 0), tensor(2, 0), tensor(2))
    agree("simulator", "linear", tensor(2, 3, 4), tensor(4))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_layers_wrap_in_their_own_type_whatever_that_of_the_sum(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    values, weight, bias = (random.integers(limits.min, limits.max, s, dtype) for s in [(6, 5), (4, 5), (4,)])
    want, pixels = values @ weight.T + bias, (..., None, None)
    for got, wanted in [
        (nn.linear(values, weight, bias), want),
        (nn.Conv2d(weight[pixels], bias, activation="relu")(values[pixels]), np.maximum(want, 0)[pixels]),
        (nn.conv_transpose2d(values[pixels], weight.T[pixels], bias), want[pixels]),
    ]:
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.matrix
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("taps", "dilation"), [(2, 1), (3, 1), (4, 1), (3, 2)])
def test_a_strided_transposed_layer_is_a_product_on_tensor_cores(device, taps, dilation, last):
    values, weight = tensor(2, 32, 9, 11, dtype="float16", last=last), tensor(32, 24, taps, taps, dtype="float16")
    with nn.watch(device=device) as kernels:
        got = nn.conv_transpose2d(on(device, values), on(device, weight), stride=2, padding=1, dilation=dilation)
    assert torch.equal(got.cpu(), F.conv_transpose2d(values.float(), weight.float(), None, 2, 1, 0, 1, dilation).half())
    assert ("tensorize" in str(kernels[0].schedule)) == (device != "cpu")


def test_float32_is_strict_unless_tf32_is_asked_for(device):
    values, weight = on(device, torch.full((1, 16, 8, 8), 1 + 2.0**-12)), on(device, torch.ones(16, 16, 1, 1))
    with nn.watch(device=device):
        assert (nn.conv2d(values, weight) == 16 + 2.0**-8).all()
        assert (nn.conv2d(values, weight, tf32=True) == 16).all()


FORMATS = {
    "conv2d": lambda layers, a, w: layers.conv2d(a, w, padding=1),
    "conv_transpose2d": lambda layers, a, w: layers.conv_transpose2d(a, w, stride=2),
    "max_pool2d": lambda layers, a, w: layers.max_pool2d(a, 2, return_indices=True)[1],
    "avg_pool2d": lambda layers, a, w: layers.avg_pool2d(a, 2),
    "local_response_norm": lambda layers, a, w: layers.local_response_norm(a, 3),
    "softmax": lambda layers, a, w: layers.softmax(a, 1),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("last", "weight_last"), [(False, False), (True, False), (False, True)])
def test_a_result_has_pytorchs_format(name, last, weight_last):
    arrays = tensor(2, 3, 4, 6, last=last), tensor(3, 3, 3, 3, last=weight_last)
    got, want = (FORMATS[name](layers, *arrays) for layers in (nn, F))
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("weight_last", [False, True])
def test_dense_arrays_reach_the_kernel_as_they_lie(monkeypatch, last, weight_last):
    arrays, seen = (tensor(2, 3, 4, 5, last=last), tensor(2, 3, 2, 2, last=weight_last)), []
    monkeypatch.setattr(sc.Kernel, "__call__", lambda self, **inputs: seen.extend(inputs.values()) or seen[0])
    nn.conv2d(*arrays)
    assert [(view.data_ptr(), view.is_contiguous()) for view in seen] == [(array.data_ptr(), True) for array in arrays]


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_libraries_arrays(library):
    xp, arrays = pytest.importorskip(library), (tensor(2, 3, 4, 6, last=True), tensor(3, 3, 3, 3))
    values, weight = (
        xp.asarray(arrays[0].permute(0, 2, 3, 1).numpy()).transpose(0, 3, 1, 2),
        xp.asarray(arrays[1].numpy()),
    )
    with nn.watch(device="cuda" if library == "cupy" else "simulator"):
        pairs = [(call(nn, values, weight), call(F, *arrays)) for call in FORMATS.values()]
        pairs.append((nn.Conv2d(weight)(values), F.conv2d(*arrays)))
    for got, want in pairs:
        assert isinstance(got, xp.ndarray) and got.flags.c_contiguous == want.is_contiguous()
        np.testing.assert_allclose(got.tolist(), want, rtol=1e-5)


def test_a_function_sees_changed_weights_and_a_layer_keeps_its_own(device):
    values, weight, bias = (
        on(device, tensor(*shape, dtype="float16")) for shape in [(1, 16, 9, 20), (16, 16, 3, 3), (16,)]
    )
    with nn.watch(device=device):
        fused, before = (
            nn.Conv2d(weight, bias, padding="same", activation="relu"),
            nn.conv2d(values, weight, bias, padding=1),
        )
        weight.neg_(), bias.neg_()
        assert before.any() and torch.equal(nn.conv2d(values, weight, bias, padding=1), -before)
        for same in (fused, pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
            assert torch.equal(same(values), before.relu())
        assert torch.equal(fused(values.contiguous(memory_format=torch.channels_last)), before.relu())


def test_a_stream_of_sizes_takes_few_kernels_and_binds_each_once(device):
    weight = tensor(3, 2, 2, 3, dtype="float16")
    convolve = nn.Conv2d(on(device, weight), stride=(1, 2))
    with nn.watch(device=device) as kernels:
        for n in [*range(12), 0, 7]:
            values = tensor(1, 2, 3 + n % 3, 4 + n, dtype="float16")
            assert torch.equal(
                convolve(on(device, values)).cpu().float(), F.conv2d(values.float(), weight.float(), stride=(1, 2))
            )
    assert len(kernels) == FIXED_SHAPES + 1


@pytest.mark.parametrize("name", FORMATS)
def test_every_layer_runs_with_its_sizes_left_open(name):
    with nn.watch() as kernels:
        for n in range(FIXED_SHAPES + 3):
            arrays = tensor(1 + n % 2, 5, 2 + n, 9 - n, last=True), tensor(5, 5, 2, 3)
            torch.testing.assert_close(FORMATS[name](nn, *arrays), FORMATS[name](F, *arrays))
    assert len(kernels) <= FIXED_SHAPES + 1


def test_watches_nest_and_stay_in_their_thread():
    def pool(size):
        with nn.watch(device="simulator"):
            return nn.max_pool1d(tensor(1, 9), size)

    with nn.watch() as outer:
        with nn.watch() as inner:
            pool(2), pool(2)
        pool(3)
        with ThreadPoolExecutor(2) as threads:
            assert all(torch.equal(got, F.max_pool1d(tensor(1, 9), 4)) for got in threads.map(pool, [4] * 4))
    assert len(outer) == 2 and inner == outer[:1] and isinstance(inner[0].schedule, sc.Schedule)
    with pytest.raises(sc.ArgumentError, match="unknown device"), nn.watch(device="gpu"):
        pass


def test_a_layer_on_parameters_trains_as_pytorchs_does():
    module, values = torch.nn.Conv2d(2, 3, 2), tensor(1, 2, 4, 4).requires_grad_()
    held, followed = nn.Conv2d(module.weight.detach(), module.bias.detach()), nn.Conv2d(module.weight, module.bias)
    for layer, wanted in (followed, (values, module.weight, module.bias)), (held, (values,)):
        got, want = (torch.autograd.grad(each(values).square().sum(), wanted) for each in (layer, module))
        torch.testing.assert_close(got, want)
    with torch.inference_mode():
        assert not followed(values).requires_grad
    with pytest.raises(RuntimeError, match="bias requires a gradient, and Conv2d would copy it"):
        nn.Conv2d(module.weight, module.bias * 2)


DIFFERENTIATED = {
    "conv1d": ([(2, 4, 7), (6, 2, 3), (6,)], {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
    "conv2d": ([(1, 2, 4, 5), (3, 2, 2, 3), (3,)], {"stride": (1, 2), "padding": 1}),
    "conv3d": ([(2, 3, 3, 3), (2, 1, 2, 2, 2)], {"groups": 2}),
    "conv_transpose1d": ([(2, 4, 3), (4, 1, 4), (2,)], {"stride": 3, "padding": 1, "groups": 2}),
    "conv_transpose2d": ([(1, 2, 3, 2), (2, 2, 3, 2), (2,)], {"stride": 2, "padding": (1, 0), "output_padding": 1}),
    "conv_transpose3d": ([(1, 2, 2, 2), (1, 2, 2, 1, 2)], {"stride": (2, 1, 3), "dilation": (1, 1, 2)}),
    "linear": ([(2, 3, 4), (2, 4), (2,)], {}),
    "max_pool2d": ([(1, 2, 5, 4)], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "avg_pool2d": ([(1, 2, 5, 4)], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    "max_pool1d": ([(2, 7)], {"kernel_size": 2, "stride": 1, "dilation": 2}),
    "max_pool3d": ([(1, 3, 2, 4)], {"kernel_size": 2, "stride": (1, 1, 2)}),
    "avg_pool1d": ([(2, 7)], {"kernel_size": 3, "stride": 2, "padding": 1, "count_include_pad": False}),
    "avg_pool3d": ([(1, 3, 2, 4)], {"kernel_size": 2, "stride": 1, "divisor_override": 3}),
    "local_response_norm": ([(1, 4, 3)], {"size": 3, "alpha": 0.5}),
    "softmax": ([(2, 3, 2)], {"dim": 1}),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_first_and_second_derivatives(name):
    (shapes, options), random = DIFFERENTIATED[name], np.random.default_rng(0)
    given = [torch.tensor(random.normal(size=shape), requires_grad=True) for shape in shapes]
    with nn.watch(device="cpu"):
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda *arrays: getattr(nn, name)(*arrays, **options), given)


X, W = tensor(2, 4, 8, 8), tensor(6, 4, 3, 3)
MISTAKES = [
    (lambda f: f.conv2d(X, W, stride=1.0), "stride takes whole"),
    (lambda f: f.conv2d(X, W, groups=True), "groups takes whole"),
    (lambda f: f.conv2d(X, W, stride=(1, 1, 1)), "each of the 2"),
    (lambda f: f.conv2d(X, W, stride=0), "stride must be 1"),
    (lambda f: f.conv2d(X, W, padding=-1), "padding must be 0"),
    (lambda f: f.conv2d(X, W, padding="full"), "'full'"),
    (lambda f: f.conv2d(X, W, padding="same", stride=2), "stride of 1"),
    (lambda f: f.conv2d(X, W, groups=2), "takes 8 channels"),
    (lambda f: f.conv2d(X, W[:, :1], groups=4), "does not divide"),
    (lambda f: f.conv2d(X, W, dilation=4), r"size \(0, 0\)"),
    (lambda f: f.conv2d(X, W, tensor(1)), r"shape \(6,\)"),
    (lambda f: f.conv2d(X, W.double()), "one type"),
    (lambda f: f.conv2d(X, W[0]), "weight must have 4"),
    (lambda f: f.conv2d(X[0, 0], W), "input must have 4"),
    (lambda f: f.conv2d(X[:, :, :0], W, padding=2), "only the batch"),
    (lambda f: f.conv2d(X, [1]), "not list"),
    (lambda f: f.conv2d(X.to_sparse(), W), "dense"),
    (lambda f: f.conv2d(X.bool(), W.bool()), "is bool"),
    (lambda f: f.conv_transpose2d(X, W[:4], output_padding=1), "less than the stride"),
    (lambda f: f.conv_transpose2d(X, W[:4], padding="same"), "padding takes whole"),
    (lambda f: f.conv_transpose2d(X, W), "takes 6 channels"),
    (lambda f: f.max_pool2d(X, 3, 1, 2), "half of kernel_size"),
    (lambda f: f.max_pool2d(X, 9), "does not fit"),
    (lambda f: f.max_pool2d(X, 2, 0), "stride must be 1"),
    (lambda f: f.max_pool2d(X, 2, ceil_mode=1), "True or False"),
    (lambda f: f.max_pool2d(X[:, :0], 2), "only the batch"),
    (lambda f: f.avg_pool2d(X, 2, divisor_override=0), "cannot be 0"),
    (lambda f: f.avg_pool3d(X, 5, 1, 2), "does not fit"),
    (lambda f: f.avg_pool2d(X.int(), 2), "is int32"),
    (lambda f: f.linear(X, W[0, 0]), "cannot be multiplied"),
    (lambda f: f.linear(X, X[0, 0], tensor(3)), "row of 8"),
    (lambda f: f.local_response_norm(X[0, 0], 2), "batch axis"),
    (lambda f: f.local_response_norm(X, 0), "size must be 1"),
    (lambda f: f.local_response_norm(X, 2, "1"), "alpha must be a number"),
    (lambda f: f.softmax(X, 4), "from -4 to 3"),
    (lambda f: f.softmax(X.int(), 1), "is int32"),
    (lambda f: f.softmax(X, 1, dtype=torch.int32), "dtype is int32"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_a_mistake_raises_what_pytorch_raises(mistake, message):
    nn.conv2d(X, W)  # a right call like it is no excuse
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as theirs:
        mistake(F)
    with pytest.raises(theirs.type, match=message):
        mistake(nn)


def test_a_layer_is_checked_when_it_is_made():
    with pytest.raises(ValueError, match="'gelu'"):
        nn.Conv2d(W, activation="gelu")
    with pytest.raises(RuntimeError, match="stride of 1"):
        nn.Conv2d(W, stride=2, padding="same")


def test_the_signatures_are_pytorchs():
    """PyTorch's overrides have those of its built-in functions, but not always their defaults."""
    overrides = torch.overrides.get_testing_overrides()
    for name in set(nn.__all__) - {"Conv2d", "watch"}:
        theirs = inspect.signature(getattr(F, f"{name}_with_indices", None) or overrides[getattr(F, name)])
        assert [p for p in inspect.signature(getattr(nn, name)).parameters if p != "tf32"] == list(theirs.parameters)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
def test_repeated_calls_can_be_captured_in_a_graph(last):
    values, weight = (
        tensor(2, 16, 12, 20, dtype="float16", last=last).cuda(),
        tensor(16, 16, 3, 3, dtype="float16").cuda(),
    )
    held = nn.Conv2d(weight)

    def calls():
        return [held(values), *(call(nn, values, weight) for call in FORMATS.values())]

    with nn.watch(device="cuda"):
        calls()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = calls()
        values.neg_(), weight.add_(1)
        graph.replay()
        assert all(map(torch.equal, captured, calls()))


@pytest.mark.gpu
def test_host_tensors_go_to_the_gpu_and_back_but_do_not_mix_with_its_own():
    with nn.watch(device="cuda"):
        torch.testing.assert_close(nn.conv2d(X, W), F.conv2d(X, W))
        with pytest.raises(RuntimeError, match="weight on cpu"):
            nn.conv2d(X.cuda(), W)

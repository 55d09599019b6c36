"""Gradients, against finite differences, PyTorch's conventions, and what a person would derive."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_algorithms import MODES, Builder, algorithms
from random_products import products

import schedconv as sc
from schedconv import library, testing
from schedconv.ir.text import show_expr
from schedconv.lang.algorithm.pipeline import pipeline_of
from schedconv.library import activations
from schedconv.tools import checking
from schedconv.transforms.gradient import rules

H, W = sc.sizes("H W")
IMAGE, LINE = sc.Input("image", (H, W), "float32"), sc.Input("line", (W,), "float64")
(x,) = sc.axes(x=W)


def defined(value, axes=(x,)):
    func = sc.Func("f")
    func[axes] = value
    return func


def slopes(func, values, adjoint=None, source=LINE):
    made = sc.gradient(func, source, sc.Input("adjoint", func.shape, func.dtype))
    arrays = {source.name: np.asarray(values, source.dtype)}
    arrays["adjoint"] = np.ones_like(sc.reference(func, **arrays)) if adjoint is None else adjoint
    read = {each.name: arrays[each.name] for each in pipeline_of(made).given}
    return sc.reference(made, **read, sizes={"W": len(values)}).tolist()


def drawn_inputs(func, seed):
    """Small, and with floats that lie on no kink."""
    pipeline, random = pipeline_of(func), np.random.default_rng(seed)
    made = checking.make_inputs(pipeline, {size: int(random.integers(2, 9)) for size in pipeline.sizes}, {}, seed)
    floats = (each.name for each in pipeline.given if rules.is_continuous(each.dtype))
    return made | {name: random.normal(size=made[name].shape) for name in floats}


@pytest.mark.parametrize("more", [(), ("lookup",), ("recurrence",), ("histogram",), ("rank", "place"), None], ids=str)
def test_random_algorithms_agree_with_finite_differences(more):
    @settings(max_examples=15 if more is None else 70)
    @given(products() if more is None else algorithms(more), st.integers(0, 99))
    def check(func, seed):
        testing.check_gradient(func, drawn_inputs(func, seed))

    check()


@pytest.mark.matrix
@pytest.mark.parametrize("seed", range(6))
def test_random_gradients_run_with_no_schedule(device, seed):
    more = ("lookup", "recurrence", "histogram", "rank")[seed : seed + 1]
    funcs = (Builder(Random(f"{seed} {n}").randrange, more).algorithm() for n in range(99))
    func = next(f for f in funcs if all(b.dtype.kind == "f" for b in (*pipeline_of(f).inputs, *pipeline_of(f).funcs)))
    testing.check_gradient(func, drawn_inputs(func, seed), device=device)


@pytest.mark.parametrize(
    "value",
    [
        *(sc.abs, sc.exp, sc.expm1, sc.sin, sc.cos, sc.tanh, sc.erf, sc.sigmoid),
        *(lambda v, f=f: f(v * v + 0.5) for f in (sc.sqrt, sc.rsqrt, sc.log, sc.log1p)),
        lambda v: sc.atan2(v, sc.cos(v)) - v / (2 + v * v),
        lambda v: (v * v + 1) ** v + v % (3 + sc.sin(v)),
        lambda v: abs(sc.exp(sc.complex(v, v * v)) / sc.complex(1, v)) + sc.imag(sc.conj(1j * v) ** 3),
    ],
)
def test_each_rule_holds_twice_over(value):
    func = defined(value(LINE[x]))
    testing.check_gradient(func)
    testing.check_gradient(sc.gradient(func, LINE, sc.Input("adjoint", (W,), func.dtype)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1, 2), (3, 11)])
def test_a_border_folds_back_as_often_as_it_must(mode, shape):
    random, func = np.random.default_rng(0), library.correlate(IMAGE, sc.Input("w", (8, 5), "float32"), mode)
    testing.check_gradient(func, {"image": random.normal(size=shape), "w": random.normal(size=(8, 5))})


@pytest.mark.parametrize(
    "make",
    [
        lambda: library.fft_convolve(IMAGE, sc.Input("w", (2, 3), "float32"), tile=(4, 6)),
        lambda: library.fft(sc.Input("z", (20,), "complex64")),
        lambda: library.resize(IMAGE, (13, 9)),
        lambda: library.iir(IMAGE, [[0.5, 0.2, 0.1, 1, -0.5, 0.1]]),
        lambda: library.softmax(IMAGE),
    ],
)
def test_the_library_has_gradients(make):
    testing.check_gradient(func := make(), drawn_inputs(func, 0))


def test_the_check_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(rules._RULES, "sin", lambda g, r, a: (g * sc.cos(a) * 1.001,))
    with pytest.raises(AssertionError, match="change of line"):
        testing.check_gradient(defined(sc.sin(LINE[x])))


def test_ties_and_overflows_go_as_in_pytorch():
    assert slopes(defined(sc.maximum(LINE[x], 0)), [-1, 0, 1]) == [0, 0, 1]
    assert slopes(defined(sc.max(LINE[x], x), ()), [1, 7, 7]) == [0, 1, 0]
    assert slopes(defined(sc.median(LINE[x], x), ()), [3, 3, 9, 1, 3]) == [1, 0, 0, 0, 0]
    assert slopes(defined(sc.sigmoid(LINE[x])), [-1e4, 0, 1e4]) == [0, 0.25, 0]
    z = sc.Input("z", (W,), "complex128")
    np.testing.assert_allclose(slopes(defined(abs(z[x])), [1 + 1j, 0], source=z), [(1 + 1j) / 2**0.5, 0])
    assert slopes(defined(2j * z[x]), [5], source=z) == [-2j]


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (activations.sigmoid, [0, 0.25, 0]),
        (lambda v: activations.sigmoid(v, short=True), [0, 0.25, 0]),
        (lambda v: activations.gelu(v, approximate=True), [0, 0.5, 1]),
        (activations.softplus, [0, 0.5, 1]),
        (activations.sign, [0, 0, 0]),
        (lambda v: activations.truncated_remainder(v, sc.cast(7, v.dtype)), [1, 1, 1]),
    ],
)
def test_a_networks_activations_have_their_slopes_at_zero_and_far_from_it(function, want):
    func = defined(function(LINE[x]))
    np.testing.assert_allclose(slopes(func, [-1e4, 0, 1e4]), want)
    testing.check_gradient(func, {"line": np.array([-1.5, 0.3, 2.5])})


def test_a_nan_on_the_side_that_is_not_chosen_stays_there():
    root = sc.Func("root")
    root[x] = sc.sqrt(LINE[x])
    for side in (sc.sqrt(LINE[x]), root[x]):
        assert slopes(defined(sc.select(LINE[x] > 0, side, 2 * LINE[x])), [-1, 0, 4]) == [2, 2, 0.25]


def test_a_strided_layers_gradient_is_a_transposed_layer_on_tensor_cores():
    image, weights = sc.Input("image", (8, 56, 56, 64), "float16"), sc.Input("w", (64, 4, 4, 64), "float16")
    layer = library.conv_layer(image, weights, stride=2, layout="NHWC", then=lambda v: sc.cast(v, "float16"))
    d_image, d_w = sc.gradient(layer, (image, weights), sc.Input("g", layer.shape, "float16"))
    assert (d_image.name, d_image.shape, d_image.dtype) == ("d_image", image.shape, image.dtype)
    text = show_expr(d_image._buffer.body)
    assert "g[n, y // 2 - ky, x // 2 - kx, f]" in text and "w[f, y % 2 + ky * 2, x % 2 + kx * 2, c]" in text
    for each in (d_image, d_w):
        assert "tensorize" in str(sc.compile(each, arch="sm_90", device="simulator").schedule)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sc.gradient(defined(LINE[x]), LINE), "needs an adjoint"),
        (lambda: sc.gradient(defined(LINE[x]), LINE, IMAGE), r"of shape \(H, W\)"),
        (lambda: sc.gradient(defined(sc.sum(sc.floor(2 * LINE[x]), x), ()), LINE), r"through floor\(.*no derivative"),
        (lambda: sc.gradient(defined(sc.sum(LINE[x], x), ()), IMAGE), "does not depend on image"),
        (lambda: sc.gradient(defined(LINE[x] > 0), LINE, LINE), "f is bool"),
        (lambda: sc.gradient(defined(LINE[x]), "line", LINE), "must be an sc.Input"),
        (lambda: sc.gradient(defined(LINE[x]), LINE, (LINE, LINE)), "one adjoint for each"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sc.AlgorithmError, match=message):
        call()


def test_the_adjoint_of_an_fft_takes_as_many_butterflies():
    values = sc.Input("z", (4, 256), "complex64")
    transform = library.fft(values)
    back = sc.gradient(transform, values, sc.Input("adjoint", transform.shape, "complex64"))
    rounds = [[each for each in pipeline_of(func).definitions.values() if each.mixed] for func in (transform, back)]
    assert len(rounds[0]) == len(rounds[1]) and not any(d.reductions for d in pipeline_of(back).definitions.values())
    adjoint = np.exp(1j * np.arange(1024.0)).reshape(4, 256).astype("complex64")
    np.testing.assert_allclose(sc.reference(back, adjoint=adjoint), np.fft.ifft(adjoint) * 256, atol=1e-3)

"""The drop-ins for SciPy in PyTorch's autograd."""

import numpy as np
import pytest
import torch

from schedconv import ndimage, signal

SOS = [[0.2, 0.3, 0.1, 1, -0.4, 0.2], [1, -0.5, 0.2, 1, 0.3, 0.1]]
CROSS = ndimage.generate_binary_structure(2, 1)
# Each takes an image of 5 x 6, and an array of 2 x 3.
CALLS = {
    "correlate": lambda a, w: ndimage.correlate(a, w),
    "convolve": lambda a, w: ndimage.convolve(a, w, mode="constant", cval=2),
    "correlate1d": lambda a, w: ndimage.correlate1d(a, w[0], 0, mode="wrap"),
    "convolve1d, long": lambda a, w: ndimage.convolve1d(a, w.flatten().repeat(12), mode="mirror"),
    "gaussian_filter": lambda a, w: ndimage.gaussian_filter(a, 0.7, mode="nearest"),
    "uniform_filter": lambda a, w: ndimage.uniform_filter(a[None], (1, 2, 3)),
    "maximum_filter": lambda a, w: ndimage.maximum_filter(a, footprint=CROSS),
    "median_filter": lambda a, w: ndimage.median_filter(a, 3),
    "sobel": lambda a, w: ndimage.sobel(a),
    "gaussian_laplace": lambda a, w: ndimage.gaussian_laplace(a, 0.5),
    "gaussian_gradient_magnitude": lambda a, w: ndimage.gaussian_gradient_magnitude(a, 0.5),
    "white_tophat": lambda a, w: ndimage.white_tophat(a, 2),
    "spline_filter": lambda a, w: ndimage.spline_filter(a),
    "zoom": lambda a, w: ndimage.zoom(a, 1.5, order=1),
    "shift": lambda a, w: ndimage.shift(a, (0, 0.3), mode="reflect"),
    "rotate": lambda a, w: ndimage.rotate(a, 20, order=1),
    "map_coordinates": lambda a, w: ndimage.map_coordinates(a, w + 2, order=1, mode="nearest"),
    "convolve2d": lambda a, w: signal.convolve2d(a, w, boundary="symm"),
    "correlate2d, swapped": lambda a, w: signal.correlate2d(w, a, "valid"),
    "signal.correlate": lambda a, w: signal.correlate(a, w, "same"),
    "fftconvolve": lambda a, w: signal.fftconvolve(a[0], w[0]),
    "medfilt": lambda a, w: signal.medfilt(a[0] + 9),
    "lfilter": lambda a, w: torch.cat(signal.lfilter([1, 0.5], [1, -0.3, 0.1], a.T, 0, zi=w[:, :1]), 0),
    "sosfilt": lambda a, w: signal.sosfilt(SOS, a),
    "sosfiltfilt": lambda a, w: signal.sosfiltfilt(SOS[:1], a, padlen=2),
    "upfirdn": lambda a, w: signal.upfirdn([1.0, 2, 3, 4], a, 3, 2),
    "resample_poly, unchanged": lambda a, w: signal.resample_poly(a, 2, 2),
}
DEVICES = [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.gpu)]


def tensors(device="cpu"):
    random = np.random.default_rng(0)
    return [torch.tensor(random.normal(size=shape), device=device, requires_grad=True) for shape in ((5, 6), (2, 3))]


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_gradients_match_finite_differences(name, where):
    with ndimage.watch(device=where):
        assert CALLS[name](*tensors(where)).requires_grad
        assert torch.autograd.gradcheck(CALLS[name], tensors(where), fast_mode=True)


def test_second_derivatives():
    assert torch.autograd.gradgradcheck(CALLS["convolve"], tensors(), fast_mode=True)


@pytest.mark.parametrize("image", [np.ones((4, 4)), torch.ones(4, 4, dtype=torch.float64)], ids=["numpy", "torch"])
@pytest.mark.parametrize("function", [ndimage.correlate, lambda a, w: signal.convolve(a, w, "valid") * 4])
def test_weights_that_are_zero_have_a_gradient(function, image):
    weights = torch.nn.Parameter(torch.zeros(3, 3, dtype=torch.float64))
    function(image, weights).sum().backward()
    assert torch.all(weights.grad == 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, w: ndimage.gaussian_filter(a, w[0, 0]),
        lambda a, w: ndimage.laplace(a, mode="constant", cval=w[0, 0]),
        lambda a, w: ndimage.rotate(a, w[0, 0]),
        lambda a, w: ndimage.shift(a, w[:, 0]),
        lambda a, w: ndimage.grey_erosion(a, structure=w),
        lambda a, w: signal.lfilter(w[0], [1], a),
        lambda a, w: ndimage.correlate(a.detach(), w, np.empty((5, 6))),
        lambda a, w: ndimage.zoom(a, 1, torch.empty(5, 6)),
        lambda a, w: ndimage.map_coordinates(a.detach(), w, torch.empty(3)),
    ],
)
def test_no_gradient_is_lost_in_silence(call):
    with pytest.raises(RuntimeError, match="detach"):
        call(*tensors())


def test_binary_morphology_takes_a_tensor_that_requires_a_gradient():
    image, _ = tensors()
    assert torch.equal(ndimage.binary_erosion(image), ndimage.binary_erosion(image.detach()))


def test_autocast_widens_narrow_tensors():
    image = tensors()[0].detach().bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        blurred = ndimage.uniform_filter(image)
    blurred.sum().backward()
    assert blurred.dtype is torch.float32 and torch.allclose(image.grad, torch.ones_like(image))


@pytest.mark.parametrize("name", ["gaussian_filter", "sosfilt", "zoom"])
def test_a_filter_trains_inside_a_compiled_function(name):
    def loss(image, weights):
        return CALLS[name](image * 2, weights).square().sum()

    given = tensors()
    losses = loss(*given), torch.compile(loss, backend="aot_eager")(*given)
    torch.testing.assert_close(*(torch.autograd.grad(each, given[0]) for each in losses))

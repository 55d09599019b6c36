"""Kernels in PyTorch's autograd."""

import numpy as np
import pytest
import torch

import schedconv as sc
from schedconv import library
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
    assert [each.kernel._pipeline.name for each in autograd._BACKWARDS[kernel].values()] == ["d_image"]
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

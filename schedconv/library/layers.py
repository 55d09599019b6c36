"""The layers of a network that multiply by weights, with PyTorch's conventions. Sums are in 32 bits or more."""

from collections.abc import Callable

import schedconv as sc

from .parts import (
    Layout,
    Length,
    Source,
    Then,
    Weights,
    applied,
    as_tensor,
    check_alike,
    check_equal,
    define,
    product,
    shape_of,
    unused_name,
    whole,
)
from .windows import Padding, Slide, Steps, slides_of


def conv_layer(
    image: Source,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "NCHW",
    weights_layout: str | None = None,
    output_layout: str | None = None,
    then: Then = None,
    name: str | None = None,
) -> sc.Func:
    """A convolutional layer.

    Axes n, f, y and x, summed over c, ky and kx; in one dimension x alone, and in three z too.
    The weights are (filters, channels of a group, rows, columns), "OIHW", with the channels last if the image's are.
    """
    order, (weights, bias) = Layout(layout), parameters(image, weights, bias, name)
    filters = order.of_weights(weights_layout, "O", "I")
    (N, C, *lengths), (F, CG, *counts) = order.shape(image), filters.shape(weights, "weights")
    slides = slides_of(lengths, counts, stride, padding, dilation)
    check_equal(CG * whole(groups, "groups"), C, f"the channels of {weights.name} times groups, and of {image.name}")
    (n, f), points = sc.axes(n=N, f=F), order.axes(slide.windows for slide in slides)
    (c,), taps = sc.axes(c=CG), order.axes(counts, "k")

    channel = f // share(F, groups, "filters") * CG + c if groups > 1 else c
    reached = map(Slide.position, slides, points, taps)
    element = sc.border(image, "constant")[order.at(n, channel, *reached)]
    total = biased(sc.sum(element * weights[filters.at(f, c, *taps)], order.terms(c, *taps)), bias, f)
    axes = order.of_output(output_layout).at(n, f, *points)
    return define(name or unused_name("conv", image, weights, bias), axes, total, then)


def fully_connected(
    values: Source, weights: Weights, bias: Weights | None = None, *, then: Then = None, name: str | None = None
) -> sc.Func:
    """A dense layer.

    Axes n and f, summed over k, or k0, k1 and so on. The weights are (outputs, inputs).
    A single row of values has no n. Otherwise all the axes after the first count as the inputs, in their order.
    """
    weights, bias = parameters(values, weights, bias, name)
    shape, (F, K) = shape_of(values, "the values"), shape_of(weights, "the weights", 2)
    if not shape:
        raise sc.AlgorithmError(f"{values.name} is a scalar, and fully_connected takes a row of values or several")
    batch, lengths = (sc.axes(n=shape[0]), shape[1:]) if len(shape) > 1 else ((), shape)
    (f,) = sc.axes(f=F)
    inputs = sc.axes(**{f"k{d if len(lengths) > 1 else ''}": length for d, length in enumerate(lengths)})
    k: Length = 0
    for axis in inputs:
        k = k * axis.extent + axis
    check_equal(K, product(lengths), f"the inputs of {weights.name}, and the values in a row of {values.name}")
    total = biased(sc.sum(weights[f, k] * values[(*batch, *inputs)], inputs), bias, f)
    return define(name or unused_name("dense", values, weights, bias), (*batch, f), total, then)


def elementwise(function: Callable[..., sc.Expr], first: Source, *others: Source, name: str | None = None) -> sc.Func:
    """`function` of the elements at each point of tensors of one shape, or scalars. It has the first Func's axes."""
    shape = shape_of(first, "each operand")
    for other in (other for other in others if shape_of(other, "each operand")):
        check_alike(other, first, "each operand")
    named = (tensor.axes for tensor in (first, *others) if isinstance(tensor, sc.Func) and tensor.shape)
    axes = next(named, None) or sc.axes(**{f"i{d}": length for d, length in enumerate(shape)})
    elements = (tensor[axes if tensor.shape else ()] for tensor in (first, *others))
    value = applied(function, "the first argument", *elements)
    return define(name or unused_name("elementwise", first, *others), axes, value)


def relu(value: sc.Expr) -> sc.Expr:
    """The larger of a value and 0, for `then=` or `elementwise`."""
    if isinstance(value, sc.Tensor) and value.shape:
        raise sc.AlgorithmError(f"relu takes one value; use elementwise(relu, {value.name}), or then=relu")
    return sc.maximum(value, 0)


def parameters(image: Source, weights: Weights, bias: Weights | None, name: str | None) -> tuple[Source, Source | None]:
    filters = as_tensor(weights, "weights", name, image, bias if isinstance(bias, sc.Input | sc.Func) else None)
    return filters, None if bias is None else as_tensor(bias, "bias", name, image, filters)


def biased(total: sc.Expr, bias: Source | None, f: sc.Axis) -> sc.Expr:
    if bias is None:
        return total
    check_equal(shape_of(bias, "the bias", 1)[0], f.extent, f"the length of {bias.name}, and the count of outputs")
    return total + bias[f]


def share(count: Length, groups: int, what: str) -> int:
    if not isinstance(count, int) or count % groups or not count:
        raise sc.AlgorithmError(f"{groups} groups need a fixed number of {what} that they divide, not {count}")
    return count // groups

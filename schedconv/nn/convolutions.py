"""Convolutions, as functions and as a layer that holds its weights."""

import functools
from typing import Any, Literal
from weakref import WeakValueDictionary

from ..algorithm.arguments import is_torch
from ..dropins.using import Recent, place
from ..kernel import Kernel
from .geometry import Layer, convolution, transposed
from .options import Ints, integers
from .plans import Plan, call, plan_for
from .tensors import Array, signature

_MOST_PLANS = 64


def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    tf32: bool = False,
) -> Array:
    """As `torch.nn.functional.conv1d`. `tf32` lets tensor cores read float32 with 10 bits of its significand."""
    return call(convolution, (input, weight, bias), 1, stride, padding, dilation, groups, tf32)


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    tf32: bool = False,
) -> Array:
    """As `torch.nn.functional.conv2d`. `tf32` lets tensor cores read float32 with 10 bits of its significand."""
    return call(convolution, (input, weight, bias), 2, stride, padding, dilation, groups, tf32)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    tf32: bool = False,
) -> Array:
    """As `torch.nn.functional.conv3d`. `tf32` lets tensor cores read float32 with 10 bits of its significand."""
    return call(convolution, (input, weight, bias), 3, stride, padding, dilation, groups, tf32)


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    tf32: bool = False,
) -> Array:
    """As `torch.nn.functional.conv_transpose2d`, with `tf32` as in `conv2d`."""
    return call(transposed, (input, weight, bias), 2, stride, padding, output_padding, groups, dilation, tf32)


class Conv2d:
    """`conv2d` with its own copy of the weights, which it packs once for each kernel. A ReLU is part of that kernel."""

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        activation: Literal["relu"] | None = None,
        *,
        tf32: bool = False,
    ) -> None:
        if activation is not None and not (isinstance(activation, str) and activation == "relu"):
            raise ValueError(f'activation must be None or "relu", not {activation!r}')
        layer = Layer(weight, bias, 2, stride, dilation, groups, tf32, transposed=False)
        layer.margins(padding)
        padding = padding if isinstance(padding, str) else integers(padding, "padding", 2, 0)
        self._options = layer.strides, padding, layer.gaps, layer.groups
        self._activation, self._tf32 = activation, tf32
        self._held = _snapshot(weight), None if bias is None else _snapshot(bias)
        self._plans: Recent[Plan] = Recent(_MOST_PLANS)
        self._bound: WeakValueDictionary[Kernel, Kernel] = WeakValueDictionary()  # as long as a plan uses one

    def __repr__(self) -> str:
        names = "stride", "padding", "dilation", "groups", "activation", "tf32"
        options = (f"{name}={value!r}" for name, value in zip(names, (*self._options, self._activation, self._tf32)))
        return f"<Conv2d {tuple(self._held[0].shape)}, {', '.join(options)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Conv2d, tf32=self._tf32), (*self._held, *self._options, self._activation)

    def __call__(self, input: Array) -> Array:
        key = place(), signature(input)
        return (self._plans.get(key) or self._plans.add(key, self._plan(input))).run(input)

    def _plan(self, input: Array) -> Plan:
        (weight, bias), relu = self._held, self._activation == "relu"
        plan = plan_for(convolution(input, weight, bias, 2, *self._options, self._tf32, relu))
        if (bound := self._bound.get(plan.kernel)) is None:
            held = {name: view.of(array) for (name, view), array in zip(plan.views[1:], self._held)}
            bound = self._bound[plan.kernel] = plan.kernel.bind(**held)
        return Plan(bound, plan.views[:1], plan.result)


def _snapshot(array: Array) -> Array:
    return array.detach().clone() if is_torch(array) else array.copy(order="K")

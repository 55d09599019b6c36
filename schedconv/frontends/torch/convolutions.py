"""Convolutions, as functions and as a layer that holds its weights."""

from typing import Any, Literal
from weakref import WeakValueDictionary

from ...lang.arrays import autocast_type, copied, signature
from ...runtime.kernel import Kernel
from ...runtime.recent import Recent
from ..kernel_cache import place
from . import tracing
from .geometry import LayerGeometry, convolution, transposed
from .options import Ints, flag, integers
from .parameters import Followed, all_modules, is_parameter
from .plans import LayerPlan, call, plan_for
from .tensors import Array, check_readable, refuse_gradients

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


def conv_transpose1d(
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
    """As `torch.nn.functional.conv_transpose1d`, with `tf32` as in `conv2d`."""
    return call(transposed, (input, weight, bias), 1, stride, padding, output_padding, groups, dilation, tf32)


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


def conv_transpose3d(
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
    """As `torch.nn.functional.conv_transpose3d`, with `tf32` as in `conv2d`."""
    return call(transposed, (input, weight, bias), 3, stride, padding, output_padding, groups, dilation, tf32)


class Conv2d:
    """`conv2d` with its weights, and with a ReLU as part of its kernel if one is asked for.

    It follows a `torch.nn.Parameter`, which it reads at each call. Any other array it copies, and packs once for each
    kernel.
    """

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
        layer = LayerGeometry(weight, bias, 2, stride, dilation, groups, tf32, transposed=False)
        layer.margins(padding)
        copies = [None, *(None if is_parameter(array) else array for array in (weight, bias))]
        refuse_gradients(copies, "and Conv2d would copy it; pass a Parameter, or detach() it")
        check_readable(copies)
        padding = padding if isinstance(padding, str) else integers(padding, "padding", 2, 0)
        options = 2, layer.strides, padding, layer.gaps, layer.groups, flag(tf32, "tf32"), activation == "relu"
        modules = all_modules() if is_parameter(weight) or is_parameter(bias) else []
        held = tuple(Followed(a, modules, self) if is_parameter(a) else _snapshot(a) for a in (weight, bias))
        self.__setstate__((options, held))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._options, self._held

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._options, self._held = state
        self._followed = [held for held in self._held if isinstance(held, Followed)]
        self._plans: Recent[LayerPlan] = Recent(_MOST_PLANS)
        self._bound: WeakValueDictionary[Kernel, Kernel] = WeakValueDictionary()  # as long as a plan uses one

    def __repr__(self) -> str:
        _, stride, padding, dilation, groups, tf32, relu = self._options
        activation, shape = "relu" if relu else None, tuple(self._weights()[0].shape)
        return f"<Conv2d {shape}, {stride=}, {padding=}, {dilation=}, {groups=}, {activation=}, {tf32=}>"

    def __call__(self, input: Array) -> Array:
        if tracing.is_on() or (tracing.autocasts() and autocast_type(input)):
            weight, bias = self._weights()
            return call(convolution, (input, weight, bias), *self._options)
        key: tuple[object, ...] = place(), signature(input)
        arrays: tuple[Array, ...] = (input,)
        for followed in self._followed:
            array = followed.value()
            key, arrays = (*key, signature(array)), (*arrays, array)
        return (self._plans.get(key) or self._plans.add(key, self._plan(input))).run(*arrays)

    __code__ = __call__.__code__  # `torch.export` takes a module's `forward` for a function

    def _weights(self) -> list[Array]:
        return [held.value() if isinstance(held, Followed) else held for held in self._held]

    def _plan(self, input: Array) -> LayerPlan:
        """The plan of a call, which takes the input and the arrays that are followed."""
        weight, bias = self._weights()
        check_readable((input, weight, bias))
        plan = plan_for(convolution(input, weight, bias, *self._options))
        views = list(zip(plan.views[1:], self._held))
        if (bound := self._bound.get(plan.kernel)) is None:
            copies = {name: view.of(held) for (name, view), held in views if not isinstance(held, Followed)}
            bound = self._bound[plan.kernel] = plan.kernel.bind(**copies)
        return LayerPlan(
            bound, (plan.views[0], *(view for view, held in views if isinstance(held, Followed))), plan.results
        )


def _snapshot(array: Array | None) -> Array | None:
    return None if array is None else copied(array)

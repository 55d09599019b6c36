"""Makes a kernel's call a node of PyTorch's autograd. The way back is another kernel, so it is a node too."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from ..lang import arrays
from ..lang.algorithm.pipeline import pipeline_of
from ..lang.algorithm.shapes import by_name
from ..lang.algorithm.tensors import Func
from ..transforms.gradient import gradients_of
from ..transforms.gradient.rules import is_continuous

if TYPE_CHECKING:
    from .kernel import Kernel


class _Backward:
    """The gradients of one kernel with respect to some of its inputs."""

    def __init__(self, kernel: Kernel, names: tuple[str, ...], compile: Callable[..., Kernel]) -> None:
        pipeline = kernel._pipeline
        outputs = [output for output in pipeline.outputs if is_continuous(output.dtype)]
        wanted = {buffer.name: buffer for buffer in pipeline.given}
        seeds, found = gradients_of(outputs, [wanted[name] for name in names])
        self.adjoints = {seed.name: pipeline.outputs.index(output) for seed, output in zip(seeds, outputs)}
        self.names, self.kernel = [name for name, each in zip(names, found) if each], None
        if funcs := tuple(map(Func._of, filter(None, found))):
            own = pipeline_of(funcs).sizes
            sizes = {size.name: n for size, n in kernel._code.sizes.items() if size in own}
            made = compile(funcs, device=kernel._asked, sizes=sizes)
            bound = {name: value for name, value in kernel._bound_inputs().items() if name in made._unbound}
            self.kernel = made.bind(**bound)

    def __call__(self, inputs: Mapping[str, Any], adjoints: Sequence[Any], sizes: Mapping[str, int]) -> dict[str, Any]:
        if self.kernel is None:
            return {}
        values = {**inputs, **{name: adjoints[n] for name, n in self.adjoints.items()}}
        own = {size.name: sizes[size.name] for size in self.kernel._pipeline.sizes}
        return dict(zip(self.names, self.kernel(**{name: values[name] for name in self.kernel._unbound}, sizes=own)))


_BACKWARDS: WeakKeyDictionary[Kernel, dict[tuple[str, ...], _Backward]] = WeakKeyDictionary()


def gradients(
    kernel: Kernel,
    wanted: tuple[str, ...],
    inputs: Mapping[str, Any],
    adjoints: Sequence[Any],
    compile: Callable[..., Kernel],
    sizes: Any = None,
) -> dict[str, Any]:
    """As tensors, for those of the `wanted` inputs of a call that an adjoint reaches. There is one for each output."""
    if wanted not in (known := _BACKWARDS.setdefault(kernel, {})):
        known[wanted] = _Backward(kernel, wanted, compile)
    found = known[wanted](inputs, adjoints, by_name(kernel._sizes(sizes, inputs=inputs)))
    return {name: sys.modules["torch"].as_tensor(each).to(inputs[name].device) for name, each in found.items()}


def call_with_autograd(
    kernel: Kernel, inputs: Mapping[str, Any], stream: Any, sizes: Any, compile: Callable[..., Kernel]
) -> Any:
    tensors = {name: value for name, value in inputs.items() if arrays.is_torch(value)}
    # Autograd notices no change to another library's array, so the way back has its own copy.
    others = {name: copy.copy(value) for name, value in inputs.items() if name not in tensors}
    results = _function().apply((kernel, tuple(tensors), others, stream, sizes, compile), *tensors.values())
    return results if kernel._pipeline.several else results[0]


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    def forward(context: Any, call: Any, *tensors: Any) -> tuple[Any, ...]:
        kernel, names, others, stream, sizes, _ = context.call = call
        inputs = others | dict(zip(names, tensors))
        results = kernel(**inputs, stream=stream, sizes=sizes)
        context.sizes = by_name(kernel._sizes(sizes, inputs=inputs))
        context.save_for_backward(*tensors)
        return tuple(map(torch.as_tensor, results if kernel._pipeline.several else [results]))

    def backward(context: Any, *adjoints: Any) -> tuple[Any, ...]:
        kernel, names, others, _, _, compile = context.call
        wanted = tuple(name for name, needed in zip(names, context.needs_input_grad[1:]) if needed)
        inputs = others | dict(zip(names, context.saved_tensors))
        return None, *map(gradients(kernel, wanted, inputs, adjoints, compile, context.sizes).get, names)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods)

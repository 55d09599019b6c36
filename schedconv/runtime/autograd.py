"""Makes a kernel's call a node of PyTorch's autograd. The way back is another kernel, so it is a node too."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

from ..analysis.cards import Card, tensor_peak
from ..errors import ArgumentError
from ..ir.expr import Buffer, Reduce, free_axes
from ..ir.hardware import ARCHS
from ..ir.ops import is_float
from ..lang import arrays
from ..lang.algorithm.conditions import count_of
from ..lang.algorithm.pipeline import pipeline_of, reads, tensors_behind
from ..lang.algorithm.shapes import by_name
from ..lang.algorithm.tensors import Func
from ..transforms.gradient import gradients_of
from ..transforms.gradient.backward import copy_of
from ..transforms.gradient.kept import reading, with_sums_apart
from ..transforms.gradient.rules import is_continuous

if TYPE_CHECKING:
    from .kernel import Kernel


_SLOWER = 1.7  # than the peak, for arithmetic


class _Backward:
    """The gradients of one kernel with respect to some of its inputs.

    One that `keeps` has a `forward` kernel too, whose first outputs are the costly sums that the gradients read.
    """

    def __init__(self, kernel: Kernel, names: tuple[str, ...], compile: Callable[..., Kernel], keeps: bool) -> None:
        pipeline, code, self._compile = kernel._pipeline, kernel._code, compile
        # Not the kernel itself, which is a weak key.
        self._device, self._sizes, self._bound = kernel._asked, code.sizes, kernel._bound_inputs()
        every, sums = list(pipeline.outputs), list[Buffer]()
        if keeps:
            costly = functools.partial(_is_costly, card=code.target.card(code.running.arch))
            every, sums = with_sums_apart(every, costly)
        outputs, wanted = [each for each in every if is_continuous(each.dtype)], {b.name: b for b in pipeline.given}
        seeds, found = gradients_of(outputs, [wanted[name] for name in names])
        self.adjoints = {seed.name: every.index(output) for seed, output in zip(seeds, outputs)}
        made = {name: each for name, each in zip(names, found) if each}
        self.passed = {name: source.name for name, each in made.items() if (source := copy_of(each)) in seeds}
        self.names = [name for name in made if name not in self.passed]
        self._funcs = reading([made[name] for name in self.names], sums)
        read = {tensor.name for tensor in tensors_behind(self._funcs)}
        kept = [each for each in sums if each.name in read]
        self.kept = [each.name for each in kept]
        self.forward = self._compiled([*kept, *every]) if kept else None

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self._compiled(self._funcs)

    def _compiled(self, outputs: Sequence[Any]) -> Kernel:
        own = pipeline_of(funcs := tuple(map(Func._of, outputs))).sizes
        made = self._compile(funcs, device=self._device, sizes={s.name: n for s, n in self._sizes.items() if s in own})
        return made.bind(**{name: value for name, value in self._bound.items() if name in made._unbound})

    def __call__(self, inputs: Mapping[str, Any], adjoints: Sequence[Any], sizes: Mapping[str, int]) -> dict[str, Any]:
        values = {**inputs, **{name: adjoints[n] for name, n in self.adjoints.items()}}
        found = {name: values[seed] for name, seed in self.passed.items()}
        if self.names:
            own = {size.name: sizes[size.name] for size in self.kernel._pipeline.sizes}
            found |= zip(self.names, self.kernel(**{name: values[name] for name in self.kernel._unbound}, sizes=own))
        return {name: sys.modules["torch"].as_tensor(each).to(inputs[name].device) for name, each in found.items()}


def _is_costly(total: Reduce, card: Card) -> bool:
    """Whether a sum of products takes longer to make than to store and load again."""
    factors = [read for read in reads(total.term) if read.indices]
    outputs = [{*free_axes(read)} - {*total.axes} for read in factors]
    if total.op != "add" or not is_continuous(total.dtype) or len(factors) != 2 or outputs[0] == outputs[1]:
        return False
    narrow = card.arch in ARCHS and ARCHS[card.arch].has_mma and all(read.dtype.itemsize == 2 for read in factors)
    seconds = 2 * count_of(total.axes) * _SLOWER / (tensor_peak(card) if narrow else card.teraflops) / 1e12
    return seconds > 2 * total.dtype.itemsize / card.gigabytes_per_second / 1e9


_BACKWARDS: WeakKeyDictionary[Kernel, dict[tuple[tuple[str, ...], bool], _Backward]] = WeakKeyDictionary()


def _backward(kernel: Kernel, wanted: tuple[str, ...], compile: Callable[..., Kernel], keeps: bool) -> _Backward:
    known = _BACKWARDS.setdefault(kernel, {})
    if (wanted, keeps) not in known:
        known[wanted, keeps] = made = _Backward(kernel, wanted, compile, keeps)
        known.setdefault((wanted, bool(made.kept)), made)
    return known[wanted, keeps]


def gradients(
    kernel: Kernel,
    wanted: tuple[str, ...],
    inputs: Mapping[str, Any],
    adjoints: Sequence[Any],
    compile: Callable[..., Kernel],
) -> dict[str, Any]:
    """The gradients, as new tensors, of those `wanted` inputs that an adjoint reaches. Each output has an adjoint."""
    back = _backward(kernel, wanted, compile, keeps=False)
    found = back(inputs, adjoints, by_name(kernel._sizes(None, inputs=inputs)))
    return found | {
        name: found[name].clone(memory_format=sys.modules["torch"].contiguous_format) for name in back.passed
    }


def autocast(kernel: Kernel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Under `torch.autocast`, the float tensors that are not of their declared types, cast to those."""
    floats = (b for b in kernel._pipeline.given if is_float(b.dtype) and arrays.autocast_type(inputs.get(b.name)))
    types = {buffer.name: arrays.torch_type(buffer.dtype) for buffer in floats}
    return {name: inputs[name].to(dtype) for name, dtype in types.items() if inputs[name].dtype != dtype}


def call_with_autograd(
    kernel: Kernel, inputs: Mapping[str, Any], stream: Any, sizes: Any, compile: Callable[..., Kernel]
) -> Any:
    tensors = {name: value for name, value in inputs.items() if arrays.is_torch(value)} | autocast(kernel, inputs)
    # Autograd notices no change to another library's array, so the way back has its own copy.
    others = {name: copy.copy(value) for name, value in inputs.items() if name not in tensors}
    results = _function().apply((kernel, tuple(tensors), others, stream, sizes, compile), *tensors.values())
    return results if kernel._pipeline.several else results[0]


@functools.cache
def _function() -> Any:
    torch = sys.modules["torch"]

    def forward(context: Any, call: Any, *tensors: Any) -> tuple[Any, ...]:
        kernel, names, others, stream, sizes, compile = call
        inputs = others | dict(zip(names, tensors))
        wanted = tuple(name for name, needed in zip(names, context.needs_input_grad[1:]) if needed)
        # A schedule that the user wrote runs as it is.
        back = _backward(kernel, wanted, compile, keeps=kernel._code.schedule is None)
        results = (back.forward or kernel)(**inputs, stream=stream, sizes=sizes)
        results = tuple(map(torch.as_tensor, results if back.forward or kernel._pipeline.several else [results]))
        context.call = kernel, names, others, wanted, compile, back
        context.sizes = by_name(kernel._sizes(sizes, inputs=inputs))
        context.save_for_backward(*tensors, *results[: len(back.kept)])
        return results[len(back.kept) :]

    def backward(context: Any, *adjoints: Any) -> tuple[Any, ...]:
        kernel, names, others, wanted, compile, back = context.call
        inputs = others | dict(zip((*names, *back.kept), context.saved_tensors))
        if torch.is_grad_enabled():  # a second derivative must reach the inputs through what was kept
            back = _backward(kernel, wanted, compile, keeps=False)
        return None, *map(back(inputs, adjoints, context.sizes).get, names)

    def jvp(context: Any, *tangents: Any) -> NoReturn:
        raise ArgumentError("an input has a tangent, and kernels have no forward mode; use autograd.functional.jvp")

    methods = {"forward": forward, "backward": arrays.untraced(backward), "jvp": jvp}
    return type("Kernel", (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})

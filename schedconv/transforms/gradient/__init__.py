"""Gradients by reverse mode, from Funcs to Funcs. See Li and others (2018) for how scatters become gathers."""

from collections.abc import Sequence
from typing import Any

from ...errors import AlgorithmError, listing
from ...ir import expr as ir
from ...ir.expr import Buffer
from ...ir.text import show_expr, show_indices
from ...lang.algorithm.pipeline import Outputs, pipeline_of, tensors_behind
from ...lang.algorithm.tensors import Defined, Func, Input
from .backward import Backward
from .rules import is_continuous, operation

Source = Input | Func


def gradient(func: Outputs, inputs: Source | Sequence[Source], adjoint: Source | Sequence[Source] | None = None) -> Any:
    """The gradient of the sum of `adjoint * func` with respect to each of `inputs`, as a Func or a tuple of them.

    The adjoint has the Func's shape, and may be left out for a scalar. Several Funcs take as many adjoints.
    """
    outputs, wanted = pipeline_of(func).outputs, _buffers(inputs, "inputs")
    seeds = [None] * len(outputs) if adjoint is None else _buffers(adjoint, "adjoint")
    if len(seeds) != len(outputs):
        raise AlgorithmError(f"sc.gradient takes one adjoint for each of {listing(each.name for each in outputs)}")
    for tensor in (*outputs, *wanted):
        if not is_continuous(tensor.dtype):
            raise AlgorithmError(f"{tensor.name} is {tensor.dtype}, and only floats and complex numbers have gradients")
    for output, seed in zip(outputs, seeds):
        _check_adjoint(output, seed)
    backward = Backward(outputs, wanted, list(filter(None, seeds)))
    found = [
        Func._of(made or _refuse(outputs, tensor)) for tensor, made in zip(wanted, backward.run(zip(outputs, seeds)))
    ]
    return tuple(found) if isinstance(inputs, tuple | list) else found[0]


def gradients_of(outputs: Sequence[Buffer], wanted: Sequence[Buffer]) -> tuple[list[Buffer], list[Defined | None]]:
    """A new input for each output's adjoint, and each gradient, or None where it is zero throughout."""
    backward = Backward(outputs, wanted, ())
    seeds = [Buffer(backward.name(f"{output.name}_adjoint"), output.dtype, output.shape) for output in outputs]
    return seeds, backward.run(zip(outputs, seeds))


def _buffers(given: object, what: str) -> list[Buffer]:
    tensors: Sequence[Any] = given if isinstance(given, tuple | list) else [given]
    if not tensors or not all(isinstance(each, Input | Func) for each in tensors):
        raise AlgorithmError(
            f"the {what} of sc.gradient must be an sc.Input or sc.Func, or a tuple of them, not {given!r}"
        )
    return [each._buffer for each in tensors]


def _check_adjoint(output: Buffer, seed: Buffer | None) -> None:
    advice = f'give sc.Input("adjoint", {output.name}.shape, "{output.dtype}")'
    if seed is None and (output.shape or output.dtype.kind == "c"):
        raise AlgorithmError(f"{output.name} is no real scalar, so its gradient needs an adjoint; {advice}")
    if seed and (seed.shape != output.shape or (seed.dtype.kind == "c" and output.dtype.kind != "c")):
        raise AlgorithmError(
            f"the adjoint {seed.name} is {seed.dtype} of shape ({show_indices(seed.shape)}), and {output.name} is "
            f"{output.dtype} of shape ({show_indices(output.shape)}); {advice}"
        )


def _refuse(outputs: Sequence[Buffer], tensor: Buffer) -> Defined:
    """Names the first expression that takes a smooth function of the tensor and has no derivative."""
    smooth: set[object] = {tensor}
    for func in (each for each in tensors_behind(outputs) if isinstance(each, Defined)):
        for node in ir.nodes(func.body):
            passes = is_continuous(node.dtype) and (operation(node)[1] or not isinstance(node, ir.Op))
            if getattr(node, "buffer", None) in smooth or not smooth.isdisjoint(ir.children(node)):
                if not passes:
                    raise AlgorithmError(
                        f"there is no gradient with respect to {tensor.name}: {func.name} takes it through "
                        f"{show_expr(node, depth=4)}, which has no derivative"
                    )
                smooth.add(node)
        smooth |= {func} if func.body in smooth else set()
    raise AlgorithmError(f"{listing(each.name for each in outputs)} does not depend on {tensor.name}")

"""Checks an algorithm's gradients against finite differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.expr import Buffer
from ...lang.algorithm.pipeline import Outputs, pipeline_of
from ...lang.algorithm.reference import reference
from ...lang.algorithm.shapes import by_name, find_sizes
from ...lang.algorithm.tensors import Defined, Func
from ...runtime.target import Device
from ...transforms.gradient import gradients_of
from ...transforms.gradient.rules import is_continuous
from ...transforms.precision import in_double_precision
from .. import checking
from .checks import check

_STEPS = 1e-6, 1e-7, 1e-8  # a longer one may cross a kink
_DIRECTIONS = 3


def check_gradient(
    func: Outputs, inputs: Mapping[str, Any] | None = None, *, device: Device | None = None, tolerance: float = 1e-5
) -> None:
    """Raises AssertionError unless `sc.gradient` agrees with finite differences, for each input of floats.

    Both are taken by the reference in float64, along random directions, and may differ by `tolerance` of their scale.
    With no `inputs`, the floats are random, and so lie on no kink.
    With a `device`, the gradients' own kernel must also give its reference there, as in `check`.
    """
    pipeline, random = pipeline_of(func), np.random.default_rng(0)

    def drawn(like: Any) -> Any:
        real, imag = random.normal(size=(2, *like.shape))
        return real + 1j * imag if like.dtype.kind == "c" else real

    given = dict(inputs or checking.usual_inputs(pipeline, {})[-1])
    given |= (
        {} if inputs else {b.name: drawn(np.asarray(given[b.name])) for b in pipeline.given if is_continuous(b.dtype)}
    )
    wide = in_double_precision(pipeline.outputs)
    arrays = {each.name: np.asarray(given[each.name], wide[each].dtype) for each in pipeline.given}
    shapes = {name: array.shape for name, array in (arrays | pipeline.constants).items()}
    sizes = by_name(find_sizes(pipeline, shapes, given.get("sizes")))
    outputs = [output for output in pipeline.outputs if is_continuous(output.dtype)]
    wanted = [each for each in pipeline.given if is_continuous(each.dtype)]
    seeds, found = gradients_of([wide[each] for each in outputs], [wide[each] for each in wanted])

    def values(tensors: Sequence[Buffer], arrays: Mapping[str, Any]) -> Any:
        own = pipeline_of(funcs := tuple(Func._of(each) for each in tensors if isinstance(each, Defined)))
        known = {size.name: sizes[size.name] for size in own.sizes}
        return reference(funcs, sizes=known, **{each.name: arrays[each.name] for each in own.given})

    def loss(**moved: Any) -> tuple[float, float]:
        """With the sum of its terms' magnitudes."""
        terms = [
            np.conj(adjoints[s.name]) * v for s, v in zip(seeds, values([wide[o] for o in outputs], arrays | moved))
        ]
        terms = [np.where(np.isfinite(each), each, 0) for each in terms]
        return sum(each.real.sum() for each in terms), sum(abs(each).sum() for each in terms)

    results = values([wide[each] for each in outputs], arrays) if outputs else ()
    adjoints = {seed.name: drawn(result) * np.isfinite(result) for seed, result in zip(seeds, results)}
    for tensor, made in zip(wanted, found if outputs else ()):
        point = arrays[tensor.name]
        slopes = values([made], arrays | adjoints)[0] if made else np.zeros_like(point)
        for direction in (drawn(point) for _ in range(_DIRECTIONS)):
            terms = (np.conj(slopes) * direction).real
            for step in _STEPS:
                (after, scale), (before, _) = (loss(**{tensor.name: point + n * direction}) for n in (step, -step))
                measured = (after - before) / (2 * step)
                if abs(measured - terms.sum()) <= tolerance * abs(terms).sum() + 1e-14 * scale / step:
                    break
            else:
                raise AssertionError(
                    f"along a random change of {tensor.name}, the gradient gives the slope {terms.sum():.9g}, and "
                    f"finite differences {measured:.9g}"
                )
    if device and outputs and (funcs := tuple(Func._of(each) for each in gradients_of(outputs, wanted)[1] if each)):
        check(funcs, device=device)

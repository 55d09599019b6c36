"""A model's constants. They are converted last, so that a normalisation can be folded into them first."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...lang.algorithm.types import widened
from .model import Array, Node, NodeError

_LEAST = 16  # times the least normal number: below that, the largest weight would leave the others few bits


@dataclass(frozen=True)
class Constant:
    elements: Array
    dtype: DType  # that it is held in
    node: Node | None  # that needs it

    def values(self) -> Array:
        try:
            with np.errstate(over="raise", under="ignore", invalid="ignore"):
                values = self.elements.astype(self.dtype, order="C")
        except FloatingPointError:
            largest = np.abs(self.elements[np.isfinite(self.elements)]).max()
            cause = f'a weight of {largest:.3g} is too large for {self.dtype}; use dtype="bfloat16", or a float32 model'
            raise NodeError(self.node, cause) if self.node else AlgorithmError(cause) from None
        values.flags.writeable = False
        return values

    def scaled(self, factors: Array) -> "Constant | None":
        """None if its type would then hold it less well."""
        wide, limits = widened(self.dtype), ml_dtypes.finfo(self.dtype)  # type: ignore[no-untyped-call]
        with np.errstate(all="ignore"):
            elements = self.elements.astype(wide, copy=False) * factors.astype(wide)
        largest = float(max(elements.max(initial=0), -elements.min(initial=0)))
        fits = largest == 0 or _LEAST * float(limits.tiny) <= largest <= float(limits.max)
        return replace(self, elements=elements) if fits else None

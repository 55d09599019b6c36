"""The grey morphology of `schedconv.ndimage`, with SciPy's signatures. Each function is one pipeline."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...lang.arrays import untraced
from . import ndimage_filters
from .calls import filtered
from .ndimage import warn_if_both
from .scipy_arguments import on_host


def _operation(name: str, plan: str, about: str) -> Callable[..., Any]:
    def function(
        input: Any,
        size: Any = None,
        footprint: Any = None,
        structure: Any = None,
        output: Any = None,
        mode: Any = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Any:
        warn_if_both(size, footprint)
        footprint, heights = on_host(footprint), on_host(structure)
        options = size, heights, mode, cval, origin, axes, plan
        return filtered(ndimage_filters.morphology, input, output, footprint, *options)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = about
    return untraced(function)


grey_erosion = _operation("grey_erosion", "e", "The least in each window of the data less `structure`.")
grey_dilation = _operation("grey_dilation", "d", "The greatest in each flipped window of the data plus `structure`.")
grey_opening = _operation("grey_opening", "ed", "An erosion, and then a dilation.")
grey_closing = _operation("grey_closing", "de", "A dilation, and then an erosion.")
white_tophat = _operation("white_tophat", "-ed", "The input less its opening.")
black_tophat = _operation("black_tophat", "de-", "The input's closing less the input.")
morphological_gradient = _operation("morphological_gradient", "d-e", "The dilation less the erosion.")


def generate_binary_structure(rank: int, connectivity: int) -> NDArray[np.bool_]:
    """A footprint 3 long on each axis, of the neighbours that lie off the centre on at most `connectivity` axes."""
    offsets = np.indices((3,) * max(rank, 0)) != 1
    return np.asarray(offsets.sum(0) <= max(connectivity, 1))

"""Runs over Dask arrays, a piece at a time. Dask is imported only once one of its arrays is in hand.

A kernel's call comes to `call_lazily`. A drop-in, which does more to a piece than call one kernel, takes two steps:

    if chunks.is_lazy(array):
        halo = chunks.reaches(func, "image", {"H": 4000, "W": 3000, "K": 5})
        return chunks.map_pieces(functools.partial(eager_filter, weights=weights.copy()), array, halo, dtype)

`reaches` gives a `Reach` for each axis of the Func's input. The drop-in arranges them by the axes of its own array,
with `Reach()` for one that it does not filter, and `first + second` for two passes along one axis. It needs to lower
nothing for that. `map_pieces` hands the function pieces that keep the array's true edges, so the function applies its
borders just as it does to a whole array.
"""

from .calls import call_lazily, is_lazy, map_pieces, reaches, refuse_lazy_out, unlabelled
from .reach import Reach

__all__ = ["Reach", "call_lazily", "is_lazy", "map_pieces", "reaches", "refuse_lazy_out", "unlabelled"]

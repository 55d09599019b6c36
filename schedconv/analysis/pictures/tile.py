"""Draws one block: its input tile with halo and ghost elements, beside the outputs of each thread."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...ir.hardware import WARP
from ..tile import Box, Reads, Tile
from .canvas import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

KINDS = {
    "not loaded": "#ffffff",
    "tile, in shared memory": "#4f8fc9",
    "tile, from global memory": "#b7d3ec",
    "halo, in shared memory": "#f0a03c",
    "halo, from global memory": "#fbdcb0",
    "ghost: outside the array": "#c9c9c9",
    "loaded, not needed": "#b9dfb0",
}
_WARPS = ("#ffffff", "#d9d3ee", "#f1effa")
_CHOSEN = "#c81e3c"
_WIDTH, _LARGEST_ELEMENT, _TALLEST = 10.0, 0.36, 5.0  # in inches
_FINEST_GRID, _THINNEST = 0.045, 0.4


def draw_tile(tile: Tile) -> Figure:
    windows = [tile.reads.window, tile.window] if tile.reads else [tile.window]
    rows, columns = zip(*([high - low + 1 for low, high in window] for window in windows))
    stacked = max(columns) > 2 * max(rows)
    down, across = (sum(rows), max(columns)) if stacked else (max(rows), sum(columns))
    element = min(_LARGEST_ELEMENT, (_WIDTH - 1.4) / across, _TALLEST / down)
    heights, widths = ([max(length * element, _THINNEST) for length in lengths] for lengths in (rows, columns))
    figure = new_figure(_WIDTH, sum(heights) + 2.8 if stacked else max(heights) + 1.9)
    layout: dict[str, Any] = {"nrows": len(rows), "height_ratios": heights}
    layout = layout if stacked else {"ncols": len(rows), "width_ratios": widths}
    panels = figure.subplots(squeeze=False, **layout).flat
    handles = _draw_reads(panels[0], tile.reads, element) if tile.reads else []
    outline = _draw_outputs(panels[-1], tile, element)
    panels[-1].set(ylabel=literal(tile.axes[0]), xlabel=literal(tile.axes[1]))
    figure.legend(handles=[*handles, outline], loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def kinds_of(reads: Reads) -> NDArray[Any]:
    """Each element's place in `KINDS`."""
    rows, columns = np.ix_(*(np.arange(low, high + 1) for low, high in reads.window))

    def within(box: Box) -> Any:
        return (rows >= box[0][0]) & (rows <= box[0][1]) & (columns >= box[1][0]) & (columns <= box[1][1])

    needed, loaded = within(reads.needed), reads.staged | reads.direct
    kinds = np.where(within(reads.middle), 1, 3) + ~reads.staged
    return np.select([~within(reads.array), ~loaded, ~needed], [5, 0, 6], kinds)


def _draw_reads(axes: Axes, reads: Reads, element: float) -> list[Any]:
    from matplotlib.patches import Patch

    kinds = kinds_of(reads)
    _show(axes, kinds, list(KINDS.values()), reads.window, element)
    _outline(axes, reads.by_thread)
    plain = len(reads.extents) <= 2 and reads.plane != (1, 0)
    down, across = ("" if d is None or plain else f"axis {d}" for d in reads.plane)
    axes.set(ylabel=down, xlabel=across)
    axes.set_title(
        f"{literal(reads.name)}: the block needs {' x '.join(map(str, reads.extents))} elements", fontsize=10
    )
    used = ((label, colour) for n, (label, colour) in enumerate(KINDS.items()) if (kinds == n).any())
    return [Patch(facecolor=colour, edgecolor="#888888", label=label) for label, colour in used]


def _draw_outputs(axes: Axes, tile: Tile, element: float) -> Any:
    """Draws a block's outputs.

    Neighbouring warps get different shades, and a line goes between elements of different threads.
    """
    threads, (top, _), (left, _) = tile.threads, *tile.window
    _show(axes, np.where(threads < 0, 0, 1 + threads // WARP % 2), list(_WARPS), tile.window, element)
    style: dict[str, Any] = {"color": "#55506e", "linewidth": min(element * 6, 0.8)}
    rows, columns = np.nonzero(np.diff(threads, axis=0))
    axes.hlines(top + rows + 1, left + columns, left + columns + 1, **style)
    rows, columns = np.nonzero(np.diff(threads, axis=1))
    axes.vlines(left + columns + 1, top + rows, top + rows + 1, **style)
    for thread in np.unique(threads[threads >= 0]):
        rows, columns = np.nonzero(threads == thread)
        box = [(top + rows.min(), top + rows.max()), (left + columns.min(), left + columns.max())]
        height, width = (high - low + 1 for low, high in box)
        y, x = ((low + high + 1) / 2 for low, high in box)
        if len(rows) < height * width:  # its elements lie apart, so the first takes the label
            height, width, y, x = 1, 1, top + rows[0] + 0.5, left + columns[0] + 0.5
        size = min(9, 72 * element * min(height * 0.8, 1.35 * width / len(str(threads.max()))))
        if size >= 4.5:
            axes.text(x, y, str(thread), ha="center", va="center_baseline", fontsize=size, in_layout=False)
        if thread == tile.chosen:
            outline = _outline(axes, box)
    outline.set_label(f"thread {tile.chosen}: its outputs and its reads")
    axes.set_title(
        f"{literal(tile.name)}: {tile.outputs:,} outputs\n{tile.launched} threads, shaded by warp", fontsize=10
    )
    return outline


def _show(axes: Axes, elements: NDArray[Any], colours: list[str], window: Box, element: float) -> None:
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator, NullLocator

    (top, bottom), (left, right) = ((low, high + 1) for low, high in window)
    shades: dict[str, Any] = {"cmap": ListedColormap(colours), "vmin": -0.5, "vmax": len(colours) - 0.5}
    thin = element * min(bottom - top, right - left) < _THINNEST / 2
    axes.imshow(
        elements, extent=(left, right, bottom, top), interpolation="nearest", aspect="auto" if thin else 1, **shades
    )
    if element >= _FINEST_GRID:
        axes.hlines(range(top + 1, bottom), left, right, color="white", linewidth=0.5)
        axes.vlines(range(left + 1, right), top, bottom, color="white", linewidth=0.5)
    for axis, length in ((axes.xaxis, right - left), (axes.yaxis, bottom - top)):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 8]) if length > 1 else NullLocator())
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.tick_params(labelsize=8)


def _outline(axes: Axes, box: Box) -> Any:
    from matplotlib.patches import Rectangle

    (top, bottom), (left, right) = box
    frame = Rectangle(
        (left, top), right - left + 1, bottom - top + 1, fill=False, color=_CHOSEN, linewidth=1.8, zorder=4
    )
    return axes.add_patch(frame)

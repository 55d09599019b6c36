"""Draws schedules under a card's ceilings."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...errors import Error
from ..report import Report
from .canvas import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>ph"


def teraflops(report: Report, microseconds: float | None) -> float:
    """The rate of a schedule that took so long; with no time, the most that the ceilings allow it with no caches."""
    most = min(report.flops_per_byte * report.card.gigabytes_per_second / 1e3, report.peak_teraflops)
    return report.executed_flops / microseconds / 1e6 if microseconds else most


def draw_roofline(points: Mapping[str, tuple[Report, float | None]]) -> Figure:
    """Draws reports under the card's ceilings.

    Each report has its time, or None: then it is drawn hollow, where the ceilings would hold it with no caches.
    """
    points = {name: point for name, point in points.items() if 0 < point[0].flops_per_byte < math.inf}
    if not points:
        raise Error("a roofline needs a schedule that compiles and does some arithmetic, and there is none")
    figure, first = new_figure(8.5, 4.6), next(iter(points.values()))[0]
    axes, card = figure.subplots(), first.card
    slope = card.gigabytes_per_second / 1e3
    peaks = sorted({report.peak_teraflops for report, _ in points.values()})  # with tensor cores, and with none
    marks = [*(peak / slope for peak in peaks), *(report.flops_per_byte for report, _ in points.values())]
    marks.append(first.ideal_flops_per_byte or marks[0])
    left, right = min(marks) / 2, max(marks) * 2
    for peak in peaks:
        axes.loglog([left, peak / slope, right], [left * slope, peak, peak], color="#333333")
    axes.axvline(first.ideal_flops_per_byte, color="#999999", linestyle=":", label="each byte moved once")
    for n, ((name, (report, time)), marker) in enumerate(zip(points.items(), itertools.cycle(_MARKERS))):
        fill = f"C{n}" if time else "none"
        style = {"color": f"C{n}", "markerfacecolor": fill, "markersize": 8, "markeredgewidth": 1.5}
        axes.plot(report.flops_per_byte, teraflops(report, time), marker, label=f" {literal(name)}", **style)  # type: ignore[arg-type]
    timed = any(time for _, time in points.values())
    ceilings = f"{card.gigabytes_per_second:,.0f} GB/s and {' or '.join(f'{peak:,.1f}' for peak in peaks)} TFLOP/s"
    axes.set_title(f"{literal(first.name)} on the {literal(card.name)}: {ceilings}", fontsize=11)
    axes.set_xlabel("FLOP per byte of global memory, with no caches" + " (caches lift a point above the roof)" * timed)
    axes.set_ylabel("TFLOP/s, measured" if timed else "TFLOP/s at most, with no caches")
    axes.set_xlim(left, right)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{value:g}")
        axis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
    axes.grid(which="both", color="#eeeeee")
    figure.legend(loc="outside right center", frameon=False)
    return figure

"""The page's data: for each prefix of each schedule, its code, its figures and its kernels, or why it is refused."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ...codegen.variants import Variants
from ...errors import printable
from ...ir.index import Size
from ...ir.program import Launch, Program
from ...lang.schedule.directives import OnDirective
from ...lang.schedule.schedule import Schedule
from ...progress import counted
from ..cpu_report import CpuLaunchReport, CpuReport
from ..display import amount, share
from ..launches import funcs_of
from ..pictures.roofline import teraflops
from ..profile import Profile
from ..report import LaunchReport, Report
from ..tile import storing_at_once
from .block import block_data, thumbnail
from .listing import Line, changed, differing


@dataclass(frozen=True)
class Study:
    """What is known of one legal schedule. The kernels of the `ready` arrays do not run."""

    variants: Variants
    ready: Collection[str]
    report: Report | CpuReport
    profile: Profile
    microseconds: float | None


class Explorer:
    """Gathers steps. `study` gives a schedule's `Study`, or why it is refused. Common prefixes are shared."""

    def __init__(
        self,
        study: Callable[[Schedule], Study | str],
        sizes: Mapping[Size, int],
        tensor: str | None,
        arrays: Mapping[str, NDArray[Any]],
    ) -> None:
        self._study, self._sizes, self._tensor, self._arrays = study, sizes, tensor, arrays
        self._steps: list[dict[str, Any]] = []
        self._numbers: dict[Schedule, int] = {}
        self._pictures: dict[str, tuple[int, dict[str, Any] | str]] = {}  # by the kernel's text
        self._helpers: dict[str, int] = {}

    def data(self, schedules: Mapping[str, Schedule], output: str, stepwise: bool) -> dict[str, Any]:
        """The page's data. Unless it is `stepwise`, each schedule has only its last step."""
        ends = {name: range(0 if stepwise else len(each), len(each) + 1) for name, each in schedules.items()}
        prefixes = {Schedule(each._directives[:end]): None for name, each in schedules.items() for end in ends[name]}
        for prefix in counted("exploring", prefixes):
            self._steps.append(self._step(prefix, stepwise))
            self._numbers[prefix] = len(self._steps) - 1
        listed = [
            {
                "name": printable(name),
                "directives": list(_directives(each, output)),
                "steps": [self._numbers[Schedule(each._directives[:end])] for end in ends[name]],
            }
            for name, each in schedules.items()
        ]
        lasts = (self._steps[self._numbers[each]].get("code", ()) for each in schedules.values())
        codes = [[line for line in code if line.mark != "-"] for code in lasts]
        return {
            "schedules": listed,
            "steps": self._steps,
            "stepwise": stepwise,
            "pictures": [picture for _, picture in self._pictures.values()],
            "thumbnails": self._thumbnails(),
            "helpers": list(self._helpers),
            "differing": {
                f"{a} {b}": differing(codes[a], codes[b]) for a, b in itertools.combinations(range(len(codes)), 2)
            },
        }

    def _thumbnails(self) -> list[tuple[str, str | None]]:
        """Those of the given arrays that pictures show, each with its name."""
        pictures = (picture for _, picture in self._pictures.values() if not isinstance(picture, str))
        planes = {panel["name"]: panel["plane"] for each in pictures for panel in each["panels"] if "needs" in panel}
        return [(name, thumbnail(array, planes[name])) for name, array in self._arrays.items() if name in planes]

    def _step(self, prefix: Schedule, stepwise: bool) -> dict[str, Any]:
        if isinstance(study := self._study(prefix), str):
            return {"refusal": printable(study)}
        program = study.variants.program(study.variants.plain_call(self._sizes))
        source, live = study.variants.source(program), program.live(self._sizes, study.ready)
        names = _names(program)
        outlines = re.split(r"^(?=blocks |one block:)", program.outline, flags=re.MULTILINE)[1:]
        brief = [text for text in source.declarations if "\n" not in text]
        helpers = "\n".join([*source.helpers.values(), *(text for text in source.declarations if text not in brief)])
        listings = {
            "loops": [Line(text, names[n]) for n in live for text in printable(outlines[n]).splitlines()],
            "code": [Line(text, None) for text in brief]
            + [Line(text, names[n]) for n in live for text in source.definitions[n].splitlines()],
        }
        earlier = (Schedule(prefix._directives[:end]) for end in reversed(range(len(prefix) * stepwise)))
        before = next((each for each in earlier if "code" in self._steps[self._numbers[each]]), None)
        if before is not None:
            old, since = self._steps[self._numbers[before]], range(len(before), len(prefix))
            causes = [n for n in since if not isinstance(prefix._directives[n], OnDirective)]
            listings = {key: changed(old[key], lines, causes) for key, lines in listings.items()}
        return listings | {
            "before": None if before is None else self._numbers[before],
            "helpers": self._helpers.setdefault(helpers, len(self._helpers)),
            "figures": dict(_figures(study)),
            "warnings": list(map(printable, study.report.warnings)),
            "point": _point(study),
            "kernels": list(self._kernels(study, program, live, names)),
        }

    def _kernels(self, study: Study, program: Program, live: list[int], names: list[str]) -> Iterator[dict[str, Any]]:
        pipeline, makers = study.variants.pipeline, dict[object, list[int]]()
        drawn = storing_at_once(study.variants)
        reports: Sequence[LaunchReport | CpuLaunchReport] = study.report.launches
        for n, (number, row, report) in enumerate(zip(live, study.profile.rows, reports)):
            launch = program.launches[number]
            read = [array for array in launch.arrays if array not in launch.outputs or launch.in_place]
            funcs = reversed(funcs_of(pipeline, program, launch).definitions)
            yield {
                "name": names[number],
                "funcs": [printable(func.name) for func in funcs],
                "after": sorted({maker for array in read for maker in makers.get(program.home(array), ())}),
                "shape": row.shape,
                "floor": row.floor_microseconds,
                "time": row.microseconds,
                "cost": f"{amount(row.flops / 1e6)} MFLOP, {amount(row.bytes / 1e6)} MB, bound by {row.bound}",
                "launch": ", ".join(f"{label} {value}" for label, value in _launch_figures(report)),
                "picture": self._picture(drawn, launch),
            }
            for output in launch.outputs:
                makers.setdefault(program.home(output), []).append(n)

    def _picture(self, variants: Variants, launch: Launch) -> int | None:
        if variants.arch.simd_bytes:
            return None
        program = variants.program(variants.plain_call(self._sizes))
        number = max(n for n, each in enumerate(program.launches) if each.output.name == launch.output.name)
        if (text := variants.source(program).definitions[number]) not in self._pictures:
            own = program.launches[number]
            picture = block_data(program, variants.pipeline, own, self._sizes, self._tensor)
            self._pictures[text] = len(self._pictures), picture
        return self._pictures[text][0]


def _names(program: Program) -> list[str]:
    """A name of its own for each launch, though one that clears bins has the output of the next."""
    clears = [*(launch.in_place for launch in program.launches[1:]), False]
    return [launch.output.name + ", cleared" * each for launch, each in zip(program.launches, clears)]


def _directives(schedule: Schedule, output: str) -> Iterator[tuple[str, str]]:
    """Each as text, with the Func that it is aimed at."""
    return ((printable(str(directive)), printable(aim)) for aim, directive in schedule._aims(output))


def _figures(study: Study) -> Iterator[tuple[str, str]]:
    report = study.report
    if study.microseconds:
        yield "measured", f"{amount(study.microseconds)} µs"
    yield "floor", f"{amount(report.floor_microseconds)} µs, by {report.bound}"
    if isinstance(report, Report):
        moved = {memory: report.loaded[memory] + report.stored[memory] for memory in ("global", "shared")}
        yield "with no caches", f"{amount(report.uncached_microseconds)} µs"
        yield from ((f"{memory} traffic", f"{amount(count / 1e6)} MB") for memory, count in moved.items())
        yield "FLOP per byte", amount(report.flops_per_byte)
        yield from _launch_figures(report)
    else:
        yield "least traffic", f"{amount(report.ideal_bytes / 1e6)} MB"
        yield from _launch_figures(max(report.launches, key=lambda launch: launch.executed_flops))
    if len(report.launches) > 1:
        yield "kernels", str(len(report.launches))


def _launch_figures(report: LaunchReport | CpuLaunchReport) -> list[tuple[str, str]]:
    if isinstance(report, CpuLaunchReport):
        counts = {"tasks": report.tasks, "lanes": report.lanes, "accumulators": report.accumulators}
        figures = [(label, amount(count)) for label, count in counts.items()]
        return [*figures, ("scratch", f"{report.scratch_bytes:,} bytes"), ("in vectors", share(report.vectorized))]
    spills = f", {report.spilled_bytes} bytes spilled" * bool(report.spilled_bytes)
    return [
        ("blocks", f"{report.blocks:,} of {report.threads} threads"),
        ("shared memory", f"{report.shared_bytes:,} bytes"),
        ("registers", "need NVRTC" if report.registers is None else f"{report.registers}{spills}"),
        ("occupancy", share(report.occupancy)),
    ]


def _point(study: Study) -> dict[str, float] | None:
    """Its place on the roofline. A CPU's report counts no traffic, so there each byte is taken to move once."""
    report, time, slope = study.report, study.microseconds, study.report.card.gigabytes_per_second / 1e3
    if isinstance(report, Report):
        intensity, rate, peak = report.flops_per_byte, teraflops(report, time), report.peak_teraflops
    else:
        intensity, peak = report.flops / max(report.ideal_bytes, 1), report.card.teraflops
        rate = report.flops / time / 1e6 if time else min(intensity * slope, peak)
    return {"intensity": intensity, "rate": rate, "peak": peak} if 0 < intensity < math.inf and rate > 0 else None

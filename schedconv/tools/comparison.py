"""`compare`: several schedules of one algorithm, checked, reported and timed, in one table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..analysis.cards import Card, find_card
from ..analysis.cpu_report import CpuReport
from ..analysis.display import Printable, amount, paragraphs, share, table, text
from ..analysis.pictures.roofline import draw_roofline
from ..analysis.report import Report
from ..errors import ArgumentError, ScheduleError
from ..lang.algorithm.pipeline import Outputs, pipeline_of
from ..lang.algorithm.reference import reference
from ..lang.algorithm.shapes import by_name
from ..lang.schedule.schedule import Schedule, named_schedules
from ..runtime.bench import Bench, steady_inputs
from ..runtime.devices import checking_device
from ..runtime.kernel import compile
from ..runtime.target import Device
from .checking import fault, quick_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType


@dataclass(frozen=True)
class ComparisonRow:
    """One schedule. `right` is None if it was not checked, and `problem` says why it was refused or is wrong."""

    name: str
    schedule: Schedule
    right: bool | None = None
    problem: str | None = None
    report: Any = field(default=None, repr=False)
    microseconds: float | None = None
    share_of_limit: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Printable):
    """What `sc.compare` found. `limit_microseconds` is None where nothing was timed."""

    rows: tuple[ComparisonRow, ...]
    limit_microseconds: float | None

    def __iter__(self) -> Iterator[ComparisonRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> ComparisonRow:
        return {row.name: row for row in self.rows}[name]

    def __contains__(self, name: object) -> bool:
        return any(row.name == name for row in self.rows)

    def roofline(self) -> Figure:
        if self._of_a_cpu:
            raise ArgumentError('the roofline is of a GPU; compare without device="cpu"')
        return draw_roofline({row.name: (row.report, row.microseconds) for row in self.rows if row.report})

    @property
    def _of_a_cpu(self) -> bool:
        return any(isinstance(row.report, CpuReport) for row in self.rows)

    def __rich__(self) -> RenderableType:
        own = ["tasks", "scratch", "lanes", "accumulators"] * self._of_a_cpu
        header = [
            "schedule",
            "result",
            *(own or ["threads", "shared", "registers", "occupancy", "FLOP/byte"]),
            "warnings",
        ]
        header += ["microseconds", "of the limit"] if self.limit_microseconds else ["us, no caches"]
        lines = [[row.name, *self._cells(row), *[""] * len(header)][: len(header)] for row in self.rows]
        notes = [text(f"{row.name}: {row.problem}", "red") for row in self.rows if row.problem]
        if report := _lowest_floor(self.rows):
            limit = f"{amount(report.floor_microseconds)} microseconds, bound by {report.bound}"
            limit += ", with tensor cores at their rated peak" * bool(not self._of_a_cpu and report.tensor_flops)
            rates = "as measured" if self.limit_microseconds else "by its ratings"
            untimed = " Nothing was timed." * (not self.limit_microseconds)
            notes.insert(0, text(f"The limit on the {report.card.name}, {rates}, is {limit}.{untimed}"))
        return paragraphs([table(header, lines, words=2), *notes])

    def _cells(self, row: ComparisonRow) -> list[object]:
        if (report := row.report) is None:
            return ["refused"]
        cells: list[object] = [{True: "right", False: "WRONG", None: "unchecked"}[row.right]]
        if self._of_a_cpu:
            main = max(report.launches, key=lambda launch: launch.executed_flops)
            cells += map(amount, (main.tasks, main.scratch_bytes, main.lanes, main.accumulators))
        else:
            cells += [report.threads, amount(report.shared_bytes), amount(report.registers), share(report.occupancy)]
            cells.append(amount(report.flops_per_byte))
        cells.append(len(report.warnings))
        if self.limit_microseconds is None:
            return [*cells, amount(report.uncached_microseconds)]
        return [*cells, amount(row.microseconds), share(row.share_of_limit) if row.share_of_limit else "-"]


def compare(
    func: Outputs,
    schedules: Mapping[str, Schedule] | Sequence[Schedule],
    /,
    *,
    device: Device | None = None,
    arch: str | None = None,
    card: Card | str | None = None,
    check: bool = True,
    tolerance: float | None = None,
    sizes: Mapping[Any, int] | None = None,
    **named: Any,
) -> Comparison:
    """Checks, reports on and times several schedules of an algorithm.

    Give sizes, or inputs that tell them, by name. The values used are small whole numbers, whose sums are exact. Each
    schedule is checked against the reference, at sizes cut down until that is quick. On a GPU, or with
    `device="cpu"`, it is also checked at full size, against the empty schedule, and timed.
    Naming a `card` asks for reports on that card, and no GPU.
    """
    if card is not None:
        device, arch = device or "simulator", arch or find_card(card).arch
    pipeline, schedules = pipeline_of(func), named_schedules(schedules)
    plain = compile(func, Schedule(), device=checking_device(device), arch=arch)
    lengths = {name: value for name, value in named.items() if name not in plain._unbound}
    full = plain._sizes(sizes, lengths, inputs=named)
    cases = [(case, reference(func, **case)) for case in (quick_inputs(pipeline, full, list(full)) if check else ())]
    target = plain._code.shown_on  # a CPU's time says nothing of the CUDA that it stands in for
    bench = Bench(pipeline, full, target.timing()) if target.timing and card is None else None
    if bench:
        card = bench.measure(target.card(plain._variants.arch))
    whole = bench.result(plain) if bench and check else None

    def row(name: str, schedule: Schedule) -> ComparisonRow:
        try:
            kernel = compile(func, schedule, device=plain.device, arch=plain.arch)
        except ScheduleError as error:
            return ComparisonRow(name, schedule, problem=str(error))
        bound = bench.bind(kernel, steady_inputs(schedule)) if bench else kernel
        report = bound.report(card=card, sizes=by_name(full))
        problem = next(filter(None, (fault(kernel, case, want, tolerance) for case, want in cases)), None)
        if bench and check and not problem:
            found = fault(kernel, bench.inputs | {"sizes": by_name(full)}, whole, tolerance)
            problem = found and f"at full size, with the empty schedule for a reference, {found}"
        time = bench.microseconds(bound) if bench and not problem else None
        right = not problem if check else None
        return ComparisonRow(name, schedule, right, problem, report, time)

    rows = tuple(row(name, schedule) for name, schedule in schedules.items())
    if not (bench and (lowest := _lowest_floor(rows))):
        return Comparison(rows, None)
    limit = lowest.floor_microseconds
    return Comparison(tuple(replace(r, share_of_limit=r.microseconds and limit / r.microseconds) for r in rows), limit)


def _lowest_floor(rows: Sequence[ComparisonRow]) -> Report | None:
    """The one limit that all schedules are held to, which is that of tensor cores if any uses them."""
    return min((row.report for row in rows if row.report), key=lambda report: report.floor_microseconds, default=None)

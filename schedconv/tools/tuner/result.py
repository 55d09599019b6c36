"""What `tune` returns, and how it prints."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...analysis.cards import Card
from ...analysis.display import Printable, amount, paragraphs, table, text
from ...lang.schedule.schedule import Schedule
from ...runtime.kernel import Kernel

if TYPE_CHECKING:
    from rich.console import RenderableType


@dataclass(frozen=True, repr=False)
class Tuning(Printable):
    """What `sc.tune` found. The times are None where nothing was measured, and `speedup` is then the model's."""

    schedule: Schedule
    kernel: Kernel
    card: Card
    sizes: dict[str, int]
    microseconds: float | None
    automatic_microseconds: float | None
    speedup: float | None  # over the automatic schedule
    checked: bool
    counts: dict[str, int]  # of the candidates that were "ranked", "pruned", "refused" and "wrong"
    problems: tuple[str, ...]
    path: Path | None  # of the record, if one was written

    def __rich__(self) -> RenderableType:
        sizes = "".join(f", {name} = {length}" for name, length in self.sizes.items())
        rows = {}
        if self.microseconds is None:
            rows["ranked by"] = "the model, which is rough; nothing was timed" if self.counts["ranked"] else "nothing"
        else:
            rows["best"] = f"{amount(self.microseconds)} microseconds"
            rows["automatic"] = amount(self.automatic_microseconds, " microseconds")
        if self.speedup:
            rows["speed-up"] = f"{self.speedup:.2f}" + ", by the model" * (self.microseconds is None)
        rows["candidates"] = ", ".join(f"{count} {fate}" for fate, count in self.counts.items())
        rows["checked"] = "on a crop, against the reference" if self.checked else "no"
        rows["stored"] = str(self.path or "no")
        title = text(f"{self.kernel._pipeline.name}{sizes}, for the {self.card.name}", "bold")
        problems = (text(problem, "red") for problem in self.problems)
        return paragraphs([title, table(None, rows.items(), words=2), text(self.schedule), *problems])

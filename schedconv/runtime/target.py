"""The record of all that differs between devices, and what a device's runner must do."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, Protocol, TypeAlias

from ..analysis.cards import Card, default_card
from ..codegen.variants import Variants
from ..ir.expr import Buffer
from ..ir.hardware import Arch, find_arch

Device: TypeAlias = Literal["cuda", "cpu", "simulator", "host"]


class Kept(dict[str, Any]):
    """The bound arrays of one kernel, by name. They never change, so its runner may note here how calls repeat."""

    repeats: Any = None


class Runner(Protocol):
    """Builds the variants of one kernel, allocates for its calls, and launches them."""

    def __call__(self, inputs: Mapping[str, Any], kept: Kept, out: Any, stream: Any, sizes: Any) -> Any:
        """Makes a call, with the bound inputs in `kept`."""

    def keep(self, value: Any, buffer: Buffer, unread: bool = False) -> Any:
        """A private copy of an input, for `bind`. An `unread` one is read only through its repack."""

    def time_launches(self, inputs: Mapping[str, Any], kept: Mapping[str, Any], sizes: Any) -> list[float]:
        """The microseconds of each launch of a call, in order. None are given if none mean anything."""

    def expect_repeats(self) -> None:
        """Takes the hint that calls will repeat, mostly with the same addresses."""


@dataclass(frozen=True)
class Target:
    """A device, as the rest of the package knows it. The defaults suit one that only stands in for a GPU."""

    device: Device
    runner: Callable[[Variants], Runner]
    why_missing: Callable[[], str | None] = lambda: None
    # Reads an `arch=`. The architecture decides which passes lower a kernel, and which printer writes it.
    find_arch: Callable[[object], Arch] = find_arch
    # The architecture of the hardware in use. `quick_arch` remembers it, for the keys of repeated calls.
    arch: Callable[[], str | None] = lambda: None
    quick_arch: Callable[[], str | None] = lambda: None
    # The card whose rates serve reports and automatic schedules.
    card: Callable[[Arch], Card] = default_card
    # Where a machine has several: the number of the one that some arrays lie on, and a way to make it the current one.
    locate: Callable[[Iterable[Any]], int | None] = lambda arrays: None
    select: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    # Imports the module that `compare` and `tune` time calls with. With none, they rank schedules by the model.
    timing: Callable[[], ModuleType] | None = None

"""An algorithm as `sc.compile` lowers it: the variants that a kernel shows, those that it runs, and their runner."""

from collections.abc import Mapping
from functools import cached_property

from ..analysis.cards import Card
from ..codegen.pickling import children_first
from ..codegen.variants import Variants
from ..ir.hardware import Arch
from ..ir.index import Size
from ..lang.algorithm.fingerprint import digest
from ..lang.algorithm.pipeline import Pipeline
from ..lang.schedule.schedule import Schedule
from ..search.auto import automatic
from ..search.auto.choices import Goal
from ..search.records import tuned
from .binding import Binder
from .devices import SIMULATOR
from .target import Runner, Target


class Code:
    """What the bound copies of a kernel share.

    Where a CPU only stands in for a missing GPU, it is `split`: it shows CUDA and runs C, and makes each when asked.
    """

    def __init__(
        self, pipeline: Pipeline, schedule: Schedule | None, sizes: Mapping[Size, int], target: Target, arch: Arch
    ) -> None:
        self.pipeline, self.schedule, self.sizes, self.target, self.arch = pipeline, schedule, sizes, target, arch
        self.split = target.device == "cpu" and not arch.simd_bytes
        self.shown_on = SIMULATOR if self.split else target

    @staticmethod
    def of(variants: Variants, target: Target) -> "Code":
        code = Code(variants.pipeline, variants.schedule, {}, target, variants.arch)
        code.shown = variants
        return code

    def checked(self) -> "Code":
        """Returns itself, but raises now for a schedule that is refused, or a device that cannot run it."""
        if not self.split:
            _ = self.runner
        elif self.schedule is not None:
            _ = self.shown
        return self

    @cached_property
    def shown(self) -> Variants:
        return self._lowered(self.shown_on, self.arch)

    @cached_property
    def running(self) -> Variants:
        return self._lowered(self.target, self.target.find_arch(self.target.arch())) if self.split else self.shown

    @cached_property
    def runner(self) -> Runner:
        return self.target.runner(self.running)

    @cached_property
    def binder(self) -> Binder:
        return Binder(self.running, self.runner, self.target)

    @property
    def card(self) -> Card:
        """The card that the shown variants are for."""
        return self.shown_on.card(self.arch)

    def _lowered(self, target: Target, arch: Arch) -> Variants:
        if self.schedule is not None:
            return Variants(self.pipeline, self.schedule, arch)
        card = target.card(arch)
        return tuned(self.pipeline, arch, card, self.sizes) or automatic(self.pipeline, Goal(arch, card, self.sizes))


class Recipe:
    """A Code as it is pickled. Two are equal if their structure is, wherever each was written."""

    def __init__(self, code: Code) -> None:
        self._nodes = children_first(code.pipeline)  # set first, so that pickle and `digest` meet them first
        self.pipeline, self.arch, self.sizes = code.pipeline, code.arch, dict(code.sizes)
        # A split one may have made no search yet, and makes none only to be sent.
        self.schedule = code.schedule if code.split else code.shown.schedule
        self.automatic = code.schedule is None
        self.digest = digest(self._nodes, self.pipeline, self.schedule, self.arch, self.automatic and self.sizes)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.digest == other.digest

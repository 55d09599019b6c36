"""The schedules that the tuner has stored."""

from collections.abc import Mapping

from .algorithm.pipeline import Pipeline
from .cards import Card
from .hardware import Arch
from .ir.index import Size
from .runtime.variants import Variants


def tuned(pipeline: Pipeline, arch: Arch, card: Card, sizes: Mapping[Size, int]) -> Variants | None:
    """The algorithm, lowered by the schedule that is stored for it, if there is one."""
    return None

"""The target of the machine's own processor."""

import importlib

from ...analysis.cards import cpu_card
from ...ir.hardware import find_isa
from ..target import Target
from .compiler import find_compiler, why_no_compiler
from .pool import get_threads
from .runner import CpuRunner


def _arch() -> str | None:
    return str(found.isa) if (found := find_compiler()) else None


CPU = Target(
    "cpu",
    CpuRunner,
    why_missing=why_no_compiler,
    find_arch=find_isa,
    arch=_arch,
    card=lambda arch: cpu_card(arch, get_threads()),
    timing=lambda: importlib.import_module(".timing", __package__),
)

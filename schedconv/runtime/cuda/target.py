"""The target of an NVIDIA GPU. What needs CuPy is imported only when it is used."""

import functools
import importlib
import sys

from ...codegen.variants import Variants
from ...lang.arrays import gpu_of
from ..target import Runner, Target
from .device import card_arch, present_card, why_no_gpu


def _runner(variants: Variants) -> Runner:
    from .gpu import GpuRunner

    return GpuRunner(variants)


def _quick_arch() -> str | None:
    return None if why_no_gpu() else _arch_of_current(sys.modules["cupy"].cuda.runtime.getDevice())


@functools.cache
def _arch_of_current(gpu: int) -> str:
    return card_arch()


CUDA = Target(
    "cuda",
    _runner,
    why_missing=why_no_gpu,
    arch=card_arch,
    quick_arch=_quick_arch,
    card=lambda arch: present_card(),
    locate=gpu_of,
    select=lambda gpu: importlib.import_module("cupy").cuda.Device(gpu),
    timing=lambda: importlib.import_module(".timing", __package__),
)

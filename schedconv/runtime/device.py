"""Finds the GPU."""

import functools
import importlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ..cards import Card, tensor_peak
from ..hardware import ARCHS


@functools.cache
def why_no_gpu() -> str | None:
    """None if there is one to use."""
    try:
        import cupy
    except ImportError:
        return 'CuPy is not installed; add it with pip install "schedconv[cuda13]", or [cuda12] for an older driver'
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no GPU"
    except RuntimeError as error:
        return f"CUDA finds no usable GPU ({error})"


def gpu_of(arrays: Iterable[Any]) -> int:
    """That of the first array that is on one, or else the current one."""
    import cupy

    for array in arrays:
        if isinstance(array, cupy.ndarray):
            return int(array.data.device_id)
        if getattr(array, "is_cuda", False):
            return int(array.get_device())
    return int(cupy.cuda.runtime.getDevice())


def on_gpu(number: int | None) -> AbstractContextManager[Any]:
    """Makes it the current one meanwhile, if there is one."""
    return nullcontext() if number is None else importlib.import_module("cupy").cuda.Device(number)


def card_arch() -> str:
    """Of the current device."""
    import cupy

    return f"sm_{cupy.cuda.Device().compute_capability}"


def present_card() -> Card | None:
    """The current device, at its rated clocks; None if its architecture is unknown."""
    import cupy

    if (arch := ARCHS.get(card_arch())) is None:
        return None
    device = cupy.cuda.Device()
    facts, name = device.attributes, cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode()
    count = facts["MultiProcessorCount"]
    gigabytes = 2 * facts["MemoryClockRate"] * facts["GlobalMemoryBusWidth"] / 8e6  # clocks are in kHz
    card = Card(name, str(arch), count, gigabytes, 2 * count * arch.float_lanes * facts["ClockRate"] / 1e9)
    return replace(card, tensor_teraflops=tensor_peak(card))

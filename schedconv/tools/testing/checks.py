"""Checks kernels against the reference, and cuts a failing schedule down to the directives that matter."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from ...errors import Error, listing
from ...ir.hardware import DEFAULT_ARCH
from ...lang.algorithm.pipeline import Outputs, pipeline_of
from ...lang.algorithm.reference import reference
from ...lang.schedule.schedule import Schedule
from ...runtime.devices import checking_device
from ...runtime.kernel import compile
from ...runtime.target import Device
from .. import checking
from . import data
from .strategies import schedules


def check(
    func: Outputs,
    schedule: Schedule | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    device: Device | None = None,
    arch: str | None = None,
    tolerance: float | None = None,
) -> None:
    """Raises AssertionError, with the shortest schedule that still fails, unless the kernel gives the reference.

    Floats may differ by `tolerance` times the largest finite value of the result; integers must be equal. With no
    `inputs`, it makes an aligned and a ragged set of small whole numbers, and then one of real values, on which
    only rounding may part the two.
    """
    device = checking_device(device)
    schedule = compile(func, device=device, arch=arch).schedule if schedule is None else schedule
    checker = _Checker(func, device, arch, tolerance)
    if inputs is not None:
        return checker.check(schedule, inputs)
    sets = checking.usual_inputs(pipeline := pipeline_of(func), {})
    for arguments in sets:
        checker.check(schedule, arguments)
    replace(checker, real=True).check(schedule, checking.real_inputs(pipeline, sets[0]))


@dataclass(frozen=True)
class _Checker:
    func: Outputs
    device: Device | None
    arch: str | None
    tolerance: float | None
    real: bool = False  # whether results are held to the bounds of rounding, and not to the tolerance

    def check(self, schedule: Schedule, arguments: Mapping[str, Any]) -> None:
        if self.fault(schedule, arguments):
            raise self.report(schedule, arguments)

    def fault(self, schedule: Schedule, arguments: Mapping[str, Any]) -> str | None:
        kernel = compile(self.func, schedule, device=self.device, arch=self.arch)
        if self.real:
            return checking.lost_precision(kernel, arguments)
        return checking.fault(kernel, arguments, reference(self.func, **arguments), self.tolerance)

    def report(self, schedule: Schedule, arguments: Mapping[str, Any]) -> AssertionError:
        """Drops directives, one at a time, for as long as the kernel stays wrong."""
        fault, position = self.fault(schedule, arguments), len(schedule)
        while (position := position - 1) >= 0:
            shorter = Schedule(schedule._directives[:position] + schedule._directives[position + 1 :])
            with contextlib.suppress(Error):
                if still := self.fault(shorter, arguments):
                    schedule, fault, position = shorter, still, len(shorter)
        shapes = listing(f"{name} {tuple(np.shape(value))}" for name, value in arguments.items() if name != "sizes")
        return AssertionError(
            f"{pipeline_of(self.func).name} is wrong: {fault or 'only on some runs'}\n"
            f"with inputs {shapes} and the schedule\n    {schedule}"
        )


def check_schedules(
    func: Outputs,
    *,
    examples: int = 50,
    seed: int = 0,
    sizes: Mapping[Any, int] | None = None,
    device: Device | None = None,
    arch: str | None = None,
    tolerance: float | None = None,
    progress: Callable[[Schedule], object] | None = None,
) -> None:
    """Runs `check` on random schedules and sizes; the same ones for the same `seed`. `progress` sees each schedule."""
    arch = compile(func, device=(device := checking_device(device)), arch=arch).arch
    checker = _Checker(func, device, arch, tolerance)

    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    cases = st.tuples(schedules(func, arch=DEFAULT_ARCH if device == "cpu" else arch), data.inputs(func, sizes=sizes))

    def fails(case: tuple[Schedule, dict[str, Any]]) -> bool:
        found = checker.fault(*case)
        if progress:
            progress(case[0])
        return bool(found)

    try:
        case = hypothesis.find(cases, fails, settings=settings, random=Random(seed))
    except NoSuchExample:
        return
    raise checker.report(*case)

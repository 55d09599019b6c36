"""Checks kernels against the reference, and cuts a failing schedule down to the directives that matter."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from ..algorithm.arguments import host_view
from ..algorithm.pipeline import Outputs, pipeline_of
from ..algorithm.reference import reference
from ..errors import Error, listing
from ..kernel import Device, compile
from ..schedule.schedule import Schedule
from ..simulator.memory import SimulationFault
from . import data
from .strategies import schedules

_TOLERANCES = {2: 2e-3, 4: 1e-5, 8: 1e-12}  # by the bytes of a float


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

    With no `inputs`, it makes an aligned set and a ragged one. Floats may differ by `tolerance` times the
    largest finite value of the result; integers must be equal.
    """
    schedule = compile(func, device=device, arch=arch).schedule if schedule is None else schedule
    checker = _Checker(func, device, arch, tolerance)
    for arguments in [inputs] if inputs is not None else data.usual_inputs(func):
        if checker.fault(schedule, arguments):
            raise checker.report(schedule, arguments)


@dataclass(frozen=True)
class _Checker:
    func: Outputs
    device: Device | None
    arch: str | None
    tolerance: float | None

    def fault(self, schedule: Schedule, arguments: Mapping[str, Any]) -> str | None:
        try:
            got = compile(self.func, schedule, device=self.device, arch=self.arch)(**arguments)
        except SimulationFault as fault:
            return str(fault)
        pipeline, want = pipeline_of(self.func), reference(self.func, **arguments)
        results = zip(pipeline.outputs, got, want) if pipeline.several else [(pipeline.output, got, want)]
        for output, found, expected in results:
            if difference := _difference(host_view(found, "the result", output), expected, self.tolerance):
                return f"in {output.name}, {difference}" if pipeline.several else difference
        return None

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


def _difference(got: Any, want: Any, tolerance: float | None) -> str | None:
    if got.shape != want.shape:
        return f"its shape is {got.shape}, and the reference's {want.shape}"
    wrong = got != want
    if want.dtype.kind == "f":
        tolerance = _TOLERANCES[want.itemsize] if tolerance is None else tolerance
        scale = float(np.max(np.abs(want), initial=0, where=np.isfinite(want)))
        wrong = ~np.isclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * scale, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} of {wrong.size} cells differ, the first at {at}: {got[at]}, and the reference has {want[at]}"


def check_schedules(
    func: Outputs,
    *,
    examples: int = 50,
    seed: int = 0,
    sizes: Mapping[Any, int] | None = None,
    device: Device | None = None,
    arch: str | None = None,
    tolerance: float | None = None,
) -> None:
    """Runs `check` on random schedules and sizes; the same ones for the same `seed`."""
    arch = compile(func, device=device, arch=arch).arch
    checker = _Checker(func, device, arch, tolerance)

    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    cases = st.tuples(schedules(func, arch=arch), data.inputs(func, sizes=sizes))
    try:
        case = hypothesis.find(cases, lambda case: bool(checker.fault(*case)), settings=settings, random=Random(seed))
    except NoSuchExample:
        return
    raise checker.report(*case)

"""Runs a candidate on the device at full size: checks a crop of its result, and then times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from ...cache import in_hand
from ...lang.arrays import to_host
from ...lang.schedule.schedule import Schedule
from ...runtime.bench import Bench
from .build import Built, Job
from .crop import Crop

HOPELESS = 3  # times the best so far, for which a rough time will do
_SAMPLES = 3
_LAUNCH_MICROSECONDS = 500  # more than the host adds to one call


@dataclass
class Entry:
    """A candidate that passed its check. With no stopwatch, the time is the model's or a rough one."""

    schedule: Schedule
    built: Built
    microseconds: float
    stopwatch: Callable[[], float] | None = None
    seconds: float = 0  # that the stopwatch takes


class Judge:
    def __init__(self, job: Job, timing: ModuleType) -> None:
        self._job, self._timing, self._bench = job, timing, Bench(job.pipeline, job.sizes, timing)
        self.shares_cores = bool(job.arch.simd_bytes)  # with the workers
        self._crop = Crop(job.pipeline, job.sizes, {name: to_host(array) for name, array in self._bench.inputs.items()})

    def admit(self, schedule: Schedule, built: Built, best: float) -> Entry | Built:
        """Checks a candidate, and gives it back with its time, or else says what is the matter."""
        bench, timing = self._bench, self._timing
        try:
            with in_hand(built.codes):
                kernel = bench.bind(self._job.kernel(schedule, built), self._job.steady(schedule))
                for out in bench.outs[0]:
                    timing.scribble(out)
                (call := bench.call(kernel, 0))()
            if problem := self._crop.fault(bench.outs[0], self._job.tolerance, timing.elements_at):
                return Built("wrong", problem)
            if (once := timing.sample_microseconds(call)) > HOPELESS * best + _LAUNCH_MICROSECONDS:
                return Entry(schedule, built, once)
            stopwatch, start = partial(bench.microseconds, kernel, _SAMPLES), time.monotonic()
            return Entry(schedule, built, stopwatch(), stopwatch, time.monotonic() - start)
        except Exception as error:
            try:
                timing.wait()
            except Exception:  # nothing more can run in this process
                error.add_note(f"The tuner was running {schedule}")
                raise error from None
            return Built("refused", f"{type(error).__name__}: {error}")

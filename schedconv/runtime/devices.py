"""The table of targets, and the choice of one for a `device=`."""

import functools
import warnings

from ..errors import ArgumentError, listing
from .cpu.target import CPU
from .cuda.target import CUDA
from .simulator.runner import SimulatedRunner
from .target import Device, Target

SIMULATOR = Target("simulator", functools.partial(SimulatedRunner, build=False))
HOST = Target("host", functools.partial(SimulatedRunner, build=True))
TARGETS = {target.device: target for target in (CUDA, CPU, SIMULATOR, HOST)}
PREFERRED: list[Device] = ["cuda", "cpu"]  # where `device=` is left out


def target_of(device: Device | None) -> Target:
    """The target of that name, which may be missing here. With no name, a preferred one or else the simulator."""
    if device is None:
        return next((TARGETS[name] for name in PREFERRED if not TARGETS[name].why_missing()), SIMULATOR)
    if not isinstance(device, str) or device not in TARGETS:
        raise ArgumentError(f"unknown device {device!r}; the devices are {listing(TARGETS)}")
    return TARGETS[device]


def checking_device(device: Device | None) -> Device:
    """Where schedules are checked and tuned for a GPU, unless a device is named: on one, or else on the simulator."""
    return device or ("simulator" if TARGETS["cuda"].why_missing() else "cuda")


def usable_target(device: Device | None) -> Target:
    """The target to run on. It refuses a missing one, and warns if it falls back on the simulator."""
    target = target_of(device)
    if reason := target.why_missing():
        needs = "needs a GPU, but" if device == "cuda" else "cannot run, since"
        raise ArgumentError(f'device="{device}" {needs} {reason}; device="simulator" needs none')
    if device is None and target is SIMULATOR:
        _say_simulated(", and ".join(str(TARGETS[name].why_missing()) for name in PREFERRED))
    return target


@functools.cache
def _say_simulated(reason: str) -> None:
    warnings.warn(f"kernels run on the simulator, which is slow: {reason}", RuntimeWarning, stacklevel=4)

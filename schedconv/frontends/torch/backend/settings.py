"""The `options` of `torch.compile`, and what the graphs of one compilation share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ....errors import ArgumentError, listing
from ....lang.schedule.schedule import Schedule
from ...kernel_cache import Watching, watching

_OPTIONS = {"strict": bool, "freeze": bool, "schedules": Mapping}


@dataclass
class Settings:
    strict: bool
    freeze: bool
    schedules: Mapping[str, Schedule]  # by the Func that each starts at
    tf32: tuple[str, ...]  # the kinds of product that PyTorch would make in it on a GPU
    watching: Watching = field(default_factory=watching)  # at the last forward call. Autograd's threads have none

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Settings":
        for name, value in options.items():
            if name not in _OPTIONS:
                raise ArgumentError(f"schedconv has no option {name!r}; its options are {listing(_OPTIONS)}")
            if not isinstance(value, _OPTIONS[name]):
                raise ArgumentError(f"the option {name!r} takes a {_OPTIONS[name].__name__.lower()}, not {value!r}")
        texts = options.get("schedules", {}).items()
        schedules = {layer: Schedule.parse(each) if isinstance(each, str) else each for layer, each in texts}
        if wrong := [layer for layer, each in schedules.items() if not isinstance(each, Schedule)]:
            raise ArgumentError(f"the schedule of {wrong[0]!r} must be an sc.Schedule, or the text of one")
        return Settings(options.get("strict", False), options.get("freeze", False), schedules, _tf32())


def _tf32() -> tuple[str, ...]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from PyTorch 2.9
        allowed = {"conv": cudnn.conv.fp32_precision == "tf32", "matmul": matmul.fp32_precision == "tf32"}
    else:
        allowed = {"conv": cudnn.allow_tf32, "matmul": matmul.allow_tf32}
    return tuple(kind for kind in allowed if allowed[kind])
